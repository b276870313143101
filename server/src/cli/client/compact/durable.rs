//! Reads only the durable messages of a stream, so that a snapshot does not make ephemeral ones last.
//!
//! A page does not mark its ephemeral messages. But only durable ones have numbers, and a read of the
//! messages before an offset has no others.

use serde_json::value::RawValue;
use tailwater_producer::{Batch, Reader, Result, Start, StreamHandle};

type Messages = Vec<Box<RawValue>>;

pub enum Next {
    Page(Batch<Messages>),
    End,
    /// The page was trimmed before its durable messages were known.
    Trimmed,
}

pub async fn next_page(stream: &StreamHandle, reader: &mut Reader<Messages>) -> Result<Next> {
    let Some(mut page) = reader.next_batch().await? else { return Ok(Next::End) };
    if page.data.is_empty() {
        return Ok(Next::Page(page));
    }
    let last = async |count| {
        let read = stream.read().start(Start::LastBefore(count, page.offset.clone()));
        read.json::<Box<RawValue>>().next_batch().await
    };
    let end = last(1).await?.and_then(|last| Some(last.first_message? + last.data.len() as u64));
    let Some(count) = end.and_then(|end| end.checked_sub(page.first_message?)) else {
        return Ok(Next::Trimmed);
    };
    if count == 0 {
        page.data.clear();
    } else if count != page.data.len() as u64 {
        match last(count).await? {
            Some(durable) if durable.data.len() as u64 == count => page.data = durable.data,
            _ => return Ok(Next::Trimmed),
        }
    }
    Ok(Next::Page(page))
}

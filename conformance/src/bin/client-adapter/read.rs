//! Collects a reader's batches as the suite's chunks.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::{Value, json, value::RawValue};
use tailwater_producer::{Batch, ReadMode, Start, StreamHandle};
use tokio::time::{Instant, timeout_at};

use crate::command::Read;
use crate::failure::{Failure, Result};

struct Chunk {
    text: String,
    state: Value,
    up_to_date: bool,
}

pub async fn read(stream: &StreamHandle, is_json: bool, command: &Read) -> Result {
    let mode = match &command.live {
        Value::Null | Value::Bool(false) => ReadMode::CatchUp,
        live if live == "long-poll" => ReadMode::LongPoll,
        // `true` asks for catching up and then following by any means. Every live mode catches up first.
        _ => ReadMode::Sse,
    };
    let start = match command.offset.as_deref() {
        None | Some("-1") => Start::Beginning,
        Some("now") => Start::Now,
        Some(offset) => Start::Offset(offset.into()),
    };
    let read = stream.read().start(start).mode(mode);
    let mut batches: BoxStream<'_, _> = if is_json {
        read.json::<Box<RawValue>>().map_ok(|batch| chunk(&batch, json_array(&batch.data))).boxed()
    } else {
        read.bytes().map_ok(|batch| chunk(&batch, String::from_utf8_lossy(&batch.data).into_owned())).boxed()
    };

    // A live read has no end of its own, so the suite says how long to listen.
    let live = mode != ReadMode::CatchUp;
    let deadline = Instant::now() + Duration::from_millis(command.timeout_ms.unwrap_or(5000));
    let (mut chunks, mut result) = (Vec::new(), None);
    loop {
        let next = if live {
            timeout_at(deadline, batches.next()).await.ok().flatten()
        } else {
            batches.next().await
        };
        let Some(Chunk { text, state, up_to_date }) = next.transpose()? else { break };
        if !text.is_empty() {
            chunks.push(json!({ "data": text, "offset": state["offset"] }));
        }
        result = Some(state);
        if command.max_chunks.is_some_and(|max| chunks.len() >= max)
            || (command.wait_for_up_to_date && up_to_date)
        {
            break;
        }
    }
    let mut result = result.ok_or_else(|| Failure::new("TIMEOUT", "the reader gave no batch in time"))?;
    result["chunks"] = chunks.into();
    Ok(result)
}

fn chunk<T>(batch: &Batch<T>, text: String) -> Chunk {
    let Batch { offset, up_to_date, closed, .. } = batch;
    let state = json!({ "status": 200, "offset": offset, "upToDate": up_to_date, "streamClosed": closed });
    Chunk { text, state, up_to_date: *up_to_date }
}

fn json_array(messages: &[Box<RawValue>]) -> String {
    let texts: Vec<_> = messages.iter().map(|message| message.get()).collect();
    if texts.is_empty() { String::new() } else { format!("[{}]", texts.join(",")) }
}

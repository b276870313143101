//! A page's bytes as a client gets them: as stored, or for JSON as one array.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;

use crate::{
    http::compression::Compressor,
    model::Format,
    streams::{Budget, Failure, Page, Reader, Slices},
};

/// Up to this size a body is sent as one piece.
const SMALL: i64 = 32 << 10;
/// A reader that takes nothing for a while is cut off, so no piece may need long to send.
const MAX_PIECE: usize = 512 << 10;

pub fn len(page: &Page) -> i64 {
    match page.head.format() {
        // Two brackets, in place of the last comma.
        Format::Json => page.len.max(1) + 1,
        _ => page.len,
    }
}

/// The same as [`Content`] gives, for stored bytes that are all in memory.
pub fn pieces(stored: &[u8], format: Format) -> [&[u8]; 3] {
    match format {
        Format::Json => [b"[", stored.strip_suffix(b",").unwrap_or(stored), b"]"],
        _ => [b"", stored, b""],
    }
}

pub struct Content {
    slices: Slices,
    /// Stored bytes yet to be given out, less the last comma of JSON.
    left: usize,
    current: Bytes,
    opening: Option<Bytes>,
    closing: Option<Bytes>,
}

impl Content {
    /// Fetches the first slice, so that the likeliest failure comes before anything has been sent.
    pub async fn open(reader: &Reader, page: &Arc<Page>) -> Result<Self, Failure> {
        let (mut slices, is_json) = (reader.slices(page), page.head.format() == Format::Json);
        Ok(Self {
            current: slices.next().await.transpose()?.unwrap_or_default(),
            slices,
            left: (page.len as usize).saturating_sub(is_json.into()),
            opening: is_json.then_some(Bytes::from_static(b"[")),
            closing: is_json.then_some(Bytes::from_static(b"]")),
        })
    }

    /// At most `max_len` bytes, and never none.
    pub async fn next(&mut self, max_len: usize) -> Result<Option<Bytes>, Failure> {
        if self.opening.is_some() {
            return Ok(self.opening.take());
        }
        if self.left == 0 {
            return Ok(self.closing.take());
        }
        if self.current.is_empty() {
            self.current = self.slices.next().await.ok_or(Failure::Vanished)??;
        }
        let len = self.current.len().min(self.left).min(max_len);
        self.left -= len;
        // Even an empty rest would keep the slice's memory.
        Ok(Some(if len == self.current.len() {
            std::mem::take(&mut self.current)
        } else {
            self.current.split_to(len)
        }))
    }
}

/// A failure after the headers aborts the response: ended cleanly, it would pass for a whole page.
pub async fn body(reader: &Reader, page: &Arc<Page>, places: &Budget) -> Result<Body, Failure> {
    let mut content = Content::open(reader, page).await?;
    if page.len <= SMALL {
        let mut whole = Vec::with_capacity(len(page) as usize);
        while let Some(piece) = content.next(MAX_PIECE).await? {
            whole.extend_from_slice(&piece);
        }
        return Ok(whole.into());
    }
    let place = places.try_take(1).ok_or(Failure::Overloaded("it is sending too many pages"))?;
    Ok(Body::from_stream(futures_util::stream::try_unfold((content, place), async |(mut content, place)| {
        Ok::<_, Failure>(content.next(MAX_PIECE).await?.map(|piece| (piece, (content, place))))
    })))
}

/// As [`body`], but compressed.
pub async fn compressed_body(
    reader: &Reader,
    page: &Arc<Page>,
    compressor: Compressor,
) -> Result<Body, Failure> {
    let content = Content::open(reader, page).await?;
    Ok(Body::from_stream(futures_util::stream::try_unfold(Some((content, compressor)), async |rest| {
        let Some((mut content, compressor)) = rest else { return Ok::<_, Failure>(None) };
        let (mut pieces, mut room) = (Vec::new(), MAX_PIECE);
        while room > 0
            && let Some(piece) = content.next(room).await?
        {
            room -= piece.len();
            pieces.push(piece);
        }
        let (compressor, bytes) = compressor.push(pieces, room > 0).await?;
        Ok(Some((bytes, (room == 0).then_some((content, compressor)))))
    })))
}

//! Holds the body of a read to its caller's limit on bytes a second.

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use crate::access::Caller;

/// Pieces are cut to this part of a second's bytes, so that no client takes a pause for a dead connection.
const PIECES_PER_SECOND: usize = 8;

pub fn paced(body: Body, caller: &Caller) -> Body {
    let Some(rate) = caller.allowance.send_rate() else { return body };
    let state = (body.into_data_stream(), Bytes::new(), caller.allowance.clone());
    Body::from_stream(stream::try_unfold(state, move |(mut body, mut rest, allowance)| async move {
        while rest.is_empty() {
            let Some(next) = body.next().await else { return Ok::<_, axum::Error>(None) };
            rest = next?;
        }
        let piece = rest.split_to(rest.len().min(rate.div_ceil(PIECES_PER_SECOND)));
        allowance.send(piece.len()).await;
        // Even an empty rest would keep the piece's memory.
        Ok(Some((piece, (body, if rest.is_empty() { Bytes::new() } else { rest }, allowance))))
    }))
}

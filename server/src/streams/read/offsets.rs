//! Judges the offsets that a head alone cannot: those older than its history, and those past its tail.

use super::Data;
use crate::{
    model::{Head, Mark, Offset, Point, Refusal},
    store::{self, Shards},
    streams::{Failure, failure::patiently},
};

/// The same place with a token that the head knows, if the offset's is a good one that no longer has room there.
pub async fn with_current_token(shards: &Shards, head: &Head, offset: Offset) -> store::Result<Offset> {
    let Point { position, tick } = offset.point;
    if head.history.covers(offset.token, position) {
        return Ok(offset);
    }
    let sharing =
        head.lineage().iter().filter(|ancestor| position <= ancestor.end).map(|ancestor| ancestor.id);
    let found = shards.old_token(offset.token, &Vec::from_iter(sharing.chain([head.id()]))).await?;
    // A source's ticks count ephemeral messages that its forks do not inherit.
    let tick = if position <= head.fork_position() { 0 } else { tick };
    let is_good = found.iter().any(|(_, upto)| position <= *upto);
    Ok(if is_good { head.offset(Mark { position, tick, messages: 0 }) } else { offset })
}

impl Data {
    /// See [`with_current_token`].
    pub async fn with_current_token(&self, head: &Head, offset: Offset) -> Result<Offset, Failure> {
        patiently(self.wait, || with_current_token(&self.shards, head, offset)).await
    }

    /// The point that a client's offset names.
    pub(super) async fn resolve(&self, head: &Head, offset: Offset) -> Result<Point, Failure> {
        let resolved = match head.resolve(offset) {
            Err(Refusal::StaleOffset) => head.resolve(self.with_current_token(head, offset).await?),
            // Only the next append notes in the history that data past the tail may have been lost.
            Err(Refusal::InvalidOffset(_))
                if patiently(self.wait, || self.shards.of(head.id()).boot()).await? != head.boot =>
            {
                Err(Refusal::StaleOffset)
            }
            resolved => resolved,
        };
        Ok(resolved?)
    }
}

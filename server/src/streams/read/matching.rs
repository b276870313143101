//! Makes a page of only the messages that match a filter.

use std::sync::Arc;

use super::{Data, Page, PageLimits, Slices, data::SMALL_READ};
use crate::{
    model::Filter,
    streams::{Failure, failure::off_thread},
};

/// How much one page looks through.
const SCAN_BYTES: usize = 1 << 20;

impl Data {
    /// The limits for the page that [`Self::matching`] is given.
    pub fn scan_limits(&self) -> PageLimits {
        let bytes = if self.budget.free() > 4 * SCAN_BYTES { SCAN_BYTES } else { SMALL_READ } as i64;
        PageLimits { bytes, messages: bytes, hold_unfinished: false }
    }

    /// The matches in `scanned`. If they are more than `limits` allow, the page ends before the first that is left out.
    pub async fn matching(
        self: &Arc<Self>,
        mut scanned: Arc<Page>,
        filter: &Arc<Filter>,
        limits: PageLimits,
    ) -> Result<Arc<Page>, Failure> {
        loop {
            let (len, filter) = (scanned.len as usize, filter.clone());
            let permit = self.budget.try_take(len);
            if permit.is_none() && len > SMALL_READ {
                return Err(Failure::Overloaded("its memory for responses is full"));
            }
            let mut data = Slices::new(self.clone(), scanned.clone()).all().await?;
            let sift = move || (keep_matches(&mut data, &filter, limits), data, permit);
            match if len > SMALL_READ { off_thread(sift).await? } else { sift() } {
                // One large message is fetched again in slices, so that a slow reader does not hold all of it.
                (Sifted::Kept(_), data, _) if data.len() == len && len > SCAN_BYTES => return Ok(scanned),
                (Sifted::Kept(messages), data, Some(permit)) if data.len() > SMALL_READ => {
                    return Ok(scanned.with_only(permit.attach(data), messages).into());
                }
                (Sifted::Kept(messages), data, _) => {
                    return Ok(scanned.with_only(data.into(), messages).into());
                }
                // Only a plan can say which offset follows a message, since some may be ephemeral.
                (Sifted::StopAfter(messages), ..) => {
                    let shorter = PageLimits { bytes: scanned.len, messages, hold_unfinished: false };
                    scanned = Arc::new(self.plan(&scanned.head, scanned.from, shorter).await?);
                }
            }
        }
    }
}

enum Sifted {
    /// So many matches are now all that the data holds.
    Kept(i64),
    /// The match that follows so many messages has no room.
    StopAfter(i64),
}

fn keep_matches(data: &mut Vec<u8>, filter: &Filter, limits: PageLimits) -> Sifted {
    let (mut kept, mut len) = (Vec::new(), 0);
    for (messages_before, range) in filter.matches(data) {
        len += range.len();
        if !kept.is_empty() && (len as i64 > limits.bytes || kept.len() as i64 == limits.messages) {
            return Sifted::StopAfter(messages_before);
        }
        kept.push(range);
    }
    let (messages, mut end) = (kept.len() as i64, 0);
    for range in kept {
        data.copy_within(range.clone(), end);
        end += range.len();
    }
    data.truncate(len);
    data.shrink_to_fit();
    Sifted::Kept(messages)
}

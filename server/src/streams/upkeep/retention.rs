//! Trims streams that hold more, or older, data than their rules allow.

use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{steps::Upkeep, turn::Turn};
use crate::{
    model::{Format, Head, Mark, Micros, Op, Policy, Trim, micros},
    streams::{failure::Failure, read::Data},
};

/// A cut within an archived segment needs the bucket, and the turn's other trims wait for it no longer than this.
const SEARCH_TIME: Duration = Duration::from_secs(3);
const RETRY_LATER: Duration = Duration::from_secs(30);

/// The trims that this node has lately put off: their entries lose their time, so the queue shows no lag.
/// It holds how late the oldest was, and when one was last put off.
#[derive(Default)]
pub(super) struct PutOff(Mutex<Option<(Micros, Instant)>>);

impl PutOff {
    fn lag(&self) -> Option<Micros> {
        let (lag, at) = self.0.lock().filter(|(_, at)| at.elapsed() < 2 * RETRY_LATER)?;
        Some(lag + micros(at.elapsed()))
    }

    fn note(&self, late: Micros) {
        let lag = late.max(self.lag().unwrap_or(0));
        *self.0.lock() = Some((lag, Instant::now()));
    }

    /// As in [`crate::store::Due`].
    pub fn wait(&self) -> Option<Micros> {
        self.lag().map(|lag| -lag)
    }
}

pub(super) async fn trim(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    let (heads, now) = (upkeep.store.heads_by_id(&turn.ids).await?.heads, turn.now);
    // All are found before any is submitted, so that they share a commit.
    let find = |head| timeout(SEARCH_TIME, find_trim(&upkeep.data, head, upkeep.policy(head), now));
    let trims = join_all(heads.iter().map(find)).await;
    let results = join_all(heads.iter().zip(trims).map(|(head, trim)| async move {
        let Some(trim) = trim.unwrap_or(Err(Failure::Overloaded("the search for a trim took too long")))?
        else {
            return Ok(false);
        };
        upkeep.writes.submit(&head.spec.path, Op::Trim(trim)).await.map(|_| true)
    }));
    for (head, trimmed) in heads.iter().zip(results.await) {
        let policy = upkeep.policy(head);
        match trimmed {
            // Its last append alone may be over the limit, and stays so until another comes.
            Ok(false) if !head.is_queued || head.closed => {
                turn.again(head.id(), head.trim_time(policy).filter(|time| *time > now));
            }
            // A refusal, or vanished rows, means that another node was first or that the stream has gone.
            Ok(_) | Err(Failure::Refused(_) | Failure::Vanished) => {
                turn.again(head.id(), head.retention_due(policy, now))
            }
            // To the back of the queue, so that a bucket's outage holds up no stream that does not need it.
            Err(Failure::Archive(_) | Failure::Overloaded(_)) => {
                upkeep.node.metrics.upkeep_failures.increment(1);
                // Other nodes may have made the earlier tries. Only a trim by age shows when it came due.
                upkeep.trims_put_off.note(head.trim_time(policy).map_or(0, |due| now - due));
                turn.again(head.id(), Some(now + micros(RETRY_LATER)));
            }
            Err(failure) => turn.failed(head.id(), &failure),
        }
    }
    Ok(())
}

async fn find_trim(data: &Data, head: &Head, policy: &Policy, now: Micros) -> Result<Option<Trim>, Failure> {
    let kept = head.kept();
    let max_bytes = policy.retention.max_bytes.filter(|_| head.is_over_size(policy));
    let max_age = policy.retention.max_age.filter(|_| head.trim_time(policy).is_some_and(|time| time <= now));
    if head.has_ended(now) || (max_bytes.is_none() && max_age.is_none()) {
        return Ok(None);
    }

    let mut position = kept.start;
    if let Some(max_bytes) = max_bytes {
        let target = (kept.end - max_bytes).min(kept.end - 1);
        let append = data.append_around(head, target).await?;
        // Size never removes the newest append, which its readers may not have seen yet.
        let boundary =
            if append.start == target || append.end == kept.end { append.start } else { append.end };
        position = position.max(boundary);
    }
    if let Some(max_age) = max_age {
        position = data.first_committed_since(head, position, now - micros(max_age)).await?;
    }

    let (oldest_at, messages) = match position < kept.end {
        true => {
            data.chunk_at(head, position).await.map(|row| (row.committed_at, row.floor(position).messages))?
        }
        false => (now, head.tail.messages),
    };
    let start = match position == kept.start {
        true if oldest_at == head.oldest_at => return Ok(None),
        true => head.start,
        false => {
            let messages = if head.format() == Format::Json { messages } else { 0 };
            Mark { position, tick: data.tick_before(head, position).await?, messages }
        }
    };
    Ok(Some(Trim { stream: head.id(), start: head.offset(start), messages: start.messages, oldest_at }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::SECOND;

    #[test]
    fn the_lag_counts_from_when_the_oldest_trim_came_due_and_ends_with_the_tries() {
        let put_off = PutOff::default();
        put_off.note(100 * SECOND);
        put_off.note(0);
        assert!(put_off.wait().unwrap() <= -100 * SECOND);
        put_off.0.lock().as_mut().unwrap().1 -= 2 * RETRY_LATER;
        assert_eq!(put_off.wait(), None);
    }
}

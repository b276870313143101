//! One transaction of the drainer: take the first messages, decide them, and save them as they are removed.
//!
//! The outbox is the only record of progress, so a round that fails at any point is simply done again.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::{task::spawn_blocking, time::Instant};

use crate::{
    config::Limits,
    model::{Batch, Changes, ContentType, Publish, StreamPath, Verdict},
    store::{IfBusy, OutboxWriter, Published, StoreError},
    streams::{
        Streams,
        write::lane::{MAX_BATCH_BYTES, MAX_BATCH_JOBS, in_time, settle},
    },
};

/// How long streams whose heads were busy are passed over: at least, and at most while others have a backlog.
const LEAST_ASIDE: Duration = Duration::from_millis(100);
const MOST_ASIDE: Duration = Duration::from_secs(1);
const MAX_PATHS_ASIDE: usize = 4 * MAX_BATCH_JOBS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Empty,
    /// Messages were moved, and no more could be.
    Moved,
    /// Another round can do more at once.
    More,
    /// All that is left waits for a busy head.
    Waiting,
    NotOurTurn,
}

/// A message's id, and what to append or why nothing can be.
type Message = (i64, Result<Publish, String>);

pub struct Drainer<'a> {
    streams: &'a Streams,
    writer: Box<dyn OutboxWriter>,
    /// Streams whose heads another transaction holds. All their messages stay, which keeps their order.
    aside: HashSet<StreamPath>,
    aside_since: Instant,
    if_busy: IfBusy,
    /// When a wait for a head last ran out.
    waited_at: Instant,
    /// The sources of expired forks whose paths are to be used again.
    also_needs: HashSet<StreamPath>,
    /// Halves when the database rejects a batch, until the message at fault is alone.
    max_messages: usize,
    /// That message, and the reason to record for it.
    rejected: Option<(i64, String)>,
    /// Whether the last round saw the end of the outbox.
    is_caught_up: bool,
}

impl<'a> Drainer<'a> {
    pub fn new(streams: &'a Streams, writer: Box<dyn OutboxWriter>) -> Self {
        Self {
            streams,
            writer,
            aside: HashSet::default(),
            aside_since: Instant::now(),
            if_busy: IfBusy::Wait,
            waited_at: Instant::now(),
            also_needs: HashSet::default(),
            max_messages: MAX_BATCH_JOBS,
            rejected: None,
            is_caught_up: true,
        }
    }

    pub async fn round(&mut self) -> Result<Round, StoreError> {
        if self.aside_since.elapsed() >= if self.is_caught_up { LEAST_ASIDE } else { MOST_ASIDE } {
            self.aside.clear();
            // A head that writers take in turn is never found free: only waiting joins the queue for it.
            if self.waited_at.elapsed() >= MOST_ASIDE {
                self.if_busy = IfBusy::Wait;
            }
        }
        let aside: Vec<_> = self.aside.iter().map(StreamPath::as_str).collect();
        let taken =
            in_time(self.deadline(), self.writer.take(&aside, self.max_messages, MAX_BATCH_BYTES)).await?;
        let Some(taken) = taken else { return Ok(Round::NotOurTurn) };
        let (count, bytes) = (taken.len(), taken.iter().map(|message| message.data.len()).sum::<usize>());
        self.is_caught_up = count < self.max_messages && bytes < MAX_BATCH_BYTES;
        let Some(first) = taken.first().map(|message| message.id) else { return Ok(Round::Waiting) };

        let (config, rejected) = (self.streams.config.clone(), self.rejected.clone());
        let prepare = move |message: Published| match &rejected {
            Some((id, reason)) if *id == message.id => (*id, Err(reason.clone())),
            _ => (message.id, parse(message, &config.limits)),
        };
        let messages = spawn_blocking(move || taken.into_iter().map(prepare).collect()).await;
        let messages = messages.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        match self.deliver(messages).await {
            Ok(moved) => {
                self.max_messages = MAX_BATCH_JOBS.min(self.max_messages * 2);
                if self.aside.is_empty() {
                    self.if_busy = IfBusy::Wait;
                }
                let has_room = self.aside.len() < MAX_PATHS_ASIDE;
                return Ok(match (moved > 0, self.is_caught_up && self.also_needs.is_empty()) {
                    (true, true) => Round::Moved,
                    (true, false) => Round::More,
                    (false, false) if has_room => Round::More,
                    (false, _) => Round::Waiting,
                });
            }
            Err(StoreError::Contended) => (self.if_busy, self.waited_at) = (IfBusy::Skip, Instant::now()),
            Err(StoreError::Rejected(_)) if count > 1 => self.max_messages = count / 2,
            Err(error @ StoreError::Rejected(_))
                if self.rejected.as_ref().is_none_or(|(id, _)| *id != first) =>
            {
                self.rejected = Some((first, error.to_string()));
            }
            Err(error) => return Err(error),
        }
        Ok(Round::More)
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.streams.config.database_wait
    }

    /// Ends the transaction. Returns how many messages left the outbox.
    async fn deliver(&mut self, messages: Vec<Message>) -> Result<usize, StoreError> {
        let (changes, done) = self.lock_and_decide(messages).await?;
        in_time(self.deadline(), self.writer.remove(&done)).await?;
        let sent_at = Instant::now();
        if let Err(error) = in_time(self.deadline(), self.writer.commit(&changes)).await {
            if matches!(error, StoreError::Contended) {
                // Under lock, only a create can have waited: for another that is taking the same path.
                let created = changes.streams.iter().filter(|change| change.before.is_none());
                created.for_each(|change| self.set_aside(&change.head.spec.path));
            }
            if !self.writer.in_doubt() || !self.took_effect().await? {
                return Err(error);
            }
        }
        self.streams.after_commit(&changes, sent_at);

        let failed: Vec<_> = done.iter().filter_map(|(id, reason)| Some((id, reason.as_deref()?))).collect();
        self.streams.metrics.published.increment((done.len() - failed.len()) as u64);
        self.streams.metrics.publish_failures.increment(failed.len() as u64);
        if let Some((id, reason)) = failed.first() {
            let count = failed.len();
            tracing::warn!(count, id, reason, "published messages were moved to tailwater.outbox_failures");
        }
        Ok(done.len())
    }

    /// The messages of a cut commit are safe either way. This is for the live readers and the counters.
    async fn took_effect(&mut self) -> Result<bool, StoreError> {
        let deadline = self.deadline();
        let settled = settle(&mut *self.writer, deadline).await.inspect_err(|error| {
            tracing::warn!(%error, "the outcome of a commit is unknown; the outbox keeps what it did not store");
        });
        Ok(settled?.is_some())
    }

    /// Also returns the messages that leave the outbox, each with its reason if it failed.
    async fn lock_and_decide(
        &mut self,
        messages: Vec<Message>,
    ) -> Result<(Changes, Vec<(i64, Option<String>)>), StoreError> {
        let mut paths = std::mem::take(&mut self.also_needs);
        paths.extend(messages.iter().filter_map(|(_, publish)| Some(publish.as_ref().ok()?.path.clone())));
        let paths: Vec<_> = paths.into_iter().collect();
        let locked = in_time(self.deadline(), self.writer.lock(&paths, self.if_busy)).await?;
        let busy: HashSet<_> = locked.busy.into_iter().collect();
        let mut heads: HashMap<_, _> = locked.heads.into_iter().map(|h| (h.spec.path.clone(), h)).collect();
        let mut batch = Batch::new(self.streams.rules(), locked.moment, crate::random::number());
        for path in paths.into_iter().filter(|path| !busy.contains(path)) {
            let head = heads.remove(&path);
            batch.load(path, head);
        }

        let mut done = Vec::with_capacity(messages.len());
        for (id, publish) in messages {
            match publish.map(|publish| (batch.publish(&publish), publish.path)) {
                Ok((Ok(()) | Err(Verdict::Accepted(_)), _)) => done.push((id, None)),
                Err(reason) => done.push((id, Some(reason))),
                Ok((Err(Verdict::Refused(refusal)), _)) => done.push((id, Some(refusal.to_string()))),
                // Every later message for the path meets the same, so none overtakes this one.
                Ok((Err(Verdict::AlsoNeeds(needed)), path)) if busy.contains(&needed) => {
                    self.set_aside(&path)
                }
                Ok((Err(Verdict::AlsoNeeds(needed)), _)) => drop(self.also_needs.insert(needed)),
            }
        }
        // A failure that is recorded must stay recorded.
        Ok((Changes { must_flush: !done.is_empty(), ..batch.finish() }, done))
    }

    fn set_aside(&mut self, path: &StreamPath) {
        if self.aside.is_empty() {
            self.aside_since = Instant::now();
        }
        if self.aside.len() < MAX_PATHS_ASIDE {
            self.aside.insert(path.clone());
        }
    }
}

/// The size is not checked again: the call has promised delivery.
fn parse(message: Published, limits: &Limits) -> Result<Publish, String> {
    let path =
        StreamPath::new(&message.path, limits.max_path_bytes).map_err(|refusal| refusal.to_string())?;
    let content_type = ContentType::parse(&message.content_type)
        .ok_or("the content type must be a media type, such as text/plain")?;
    Publish::new(path, content_type, message.data, limits.max_json_depth)
        .map_err(|refusal| refusal.to_string())
}

//! The first step of a commit: getting the heads, with or without a lock.

use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt, HashSet};
use tokio::time::Instant;

use super::{
    memory::Memory,
    queue::{Job, MAX_BATCH_BYTES},
};
use crate::{
    model::{Change, Head, Micros, Moment, Op, ProducerState, StreamId, StreamPath, UsedKey, Way, way},
    store::{Lock, Result, Shard, StoreError, Writer},
};

/// A stream with more new bytes than this is read whole, which fetches no data.
const NEW_BYTES: usize = 16 << 10;

/// All that a batch is decided against.
pub(super) struct State {
    pub moment: Moment,
    pub other_clocks: Vec<(usize, Micros)>,
    /// `None` for a path that is free.
    pub heads: HashMap<StreamPath, Option<Head>>,
    pub producers: Vec<(StreamId, Bytes, ProducerState)>,
    pub keys: Vec<(StreamId, UsedKey)>,
    pub has_standby: bool,
}

/// Takes heads from memory where it can, and reads the rest. Also returns the paths that were read. Moves the jobs of
/// streams that need a lock to `passed_on`.
pub(super) async fn unlocked(
    store: &dyn Shard,
    writer: &mut dyn Writer,
    memory: &mut Memory,
    jobs: &mut Vec<Job>,
    passed_on: &mut Vec<Job>,
) -> Result<(State, HashSet<StreamPath>)> {
    move_streams(jobs, passed_on, |job| way(&job.op, None, memory.is_contested(&job.path)) == Way::Locked);

    let mut heads = recall(store, memory, jobs).await?;
    let unknown: Vec<_> =
        heads.iter().filter(|(_, head)| head.is_none()).map(|(path, _)| path.clone()).collect();
    let (moment, has_standby) = match memory.moment().filter(|_| unknown.is_empty()) {
        Some(moment) => (moment, false),
        None if jobs.is_empty() => (Moment { now: 0, boot: 0 }, false),
        None => {
            let asked_at = Instant::now();
            let loaded = writer.load(&unknown, Lock::None).await?;
            if !memory.set_clock(loaded.moment, asked_at) && unknown.len() < heads.len() {
                return Err(StoreError::Outdated);
            }
            for head in loaded.heads {
                memory.note_found(&head);
                heads.insert(head.spec.path.clone(), Some(head));
            }
            (loaded.moment, loaded.has_standby)
        }
    };

    let loaded = |job: &Job| heads[&job.path].as_ref().map(|head| (head, moment));
    move_streams(jobs, passed_on, |job| way(&job.op, loaded(job), false) == Way::Locked);
    Ok((
        State {
            moment,
            other_clocks: Vec::new(),
            heads,
            producers: Vec::new(),
            keys: Vec::new(),
            has_standby,
        },
        unknown.into_iter().collect(),
    ))
}

/// The remembered heads, each brought up to date with what other nodes have appended if they have lately done so.
/// That costs half as much as reading a head whole.
async fn recall(
    store: &dyn Shard,
    memory: &mut Memory,
    jobs: &[Job],
) -> Result<HashMap<StreamPath, Option<Head>>> {
    let (mut heads, mut shared) = (HashMap::with_capacity(jobs.len()), HashMap::new());
    for Job { path, .. } in jobs {
        heads.entry(path.clone()).or_insert_with(|| match memory.recall(path)? {
            (head, false) => Some(head),
            (head, true) => shared.insert(head.id(), head).and(None),
        });
    }
    if !shared.is_empty() {
        let tails: Vec<_> = shared.values().map(|head| (head.id(), head.tail.position)).collect();
        for new in
            store.new_rows(&tails, MAX_BATCH_BYTES.div_ceil(tails.len()).min(NEW_BYTES) as i64).await?.1
        {
            let known = shared.get(&new.stream).filter(|known| known.version == new.version);
            if let Some(Change { head, .. }) =
                known.zip(new.rows).and_then(|(known, rows)| Change::of_rows(known, rows))
            {
                memory.note_found(&head);
                heads.insert(head.spec.path.clone(), Some(head));
            }
        }
    }
    Ok(heads)
}

/// Locks the heads, waiting for at most `patience`. Moves the jobs of streams that are still busy to `passed_on`.
pub(super) async fn locked(
    writer: &mut dyn Writer,
    patience: Duration,
    more_jobs: impl FnOnce(&mut Vec<Job>, &dyn Fn(&Job) -> bool),
    jobs: &mut Vec<Job>,
    passed_on: &mut Vec<Job>,
) -> Result<State> {
    let mut heads: HashMap<_, _> =
        jobs.iter().flat_map(Job::paths).map(|path| (path.clone(), None)).collect();
    let paths = Vec::from_iter(heads.keys().cloned());
    let loaded = match writer.load(&paths, Lock::Wait(patience)).await {
        Err(StoreError::Contended) => writer.load(&paths, Lock::SkipBusy).await?,
        loaded => loaded?,
    };
    heads.extend(loaded.heads.into_iter().map(|head| (head.spec.path.clone(), Some(head))));
    loaded.busy.iter().for_each(|path| drop(heads.remove(path)));
    move_streams(jobs, passed_on, |job| !job.paths().all(|path| heads.contains_key(path)));
    // Jobs that came during the wait need not wait for another turn. But no lock keeps a path free, so a job for one
    // must be decided on a later look.
    more_jobs(jobs, &|job| job.paths().all(|path| heads.get(path).is_some_and(Option::is_some)));

    let (mut producer_ids, mut key_names) = (Vec::new(), Vec::new());
    for job in jobs.iter() {
        let (Op::Append(append), Some(head)) = (&job.op, &heads[&job.path]) else { continue };
        let may_have_row = |id: &&Bytes| head.has_producer_rows && head.producers.get(id).is_none();
        let producer = append.producer.as_ref().map(|producer| &producer.id).filter(may_have_row);
        producer_ids.extend(producer.map(|id| (head.id(), id.clone())));
        key_names.extend(append.key.as_ref().map(|key| (head.id(), key.name)));
    }
    let producers =
        if producer_ids.is_empty() { Vec::new() } else { writer.producers(&producer_ids).await? };
    let keys = if key_names.is_empty() { Vec::new() } else { writer.keys(&key_names).await? };
    Ok(State {
        moment: loaded.moment,
        other_clocks: loaded.other_clocks,
        heads,
        producers,
        keys,
        has_standby: loaded.has_standby,
    })
}

/// Moves all the jobs of each stream that has a chosen one, which keeps their order.
fn move_streams(from: &mut Vec<Job>, to: &mut Vec<Job>, is_chosen: impl Fn(&Job) -> bool) {
    let paths: HashSet<_> = from.iter().filter(|job| is_chosen(job)).map(|job| job.path.clone()).collect();
    if !paths.is_empty() {
        to.extend(from.extract_if(.., |job| paths.contains(&job.path)));
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;
    use crate::{model::testing::path, store::sqlite::Sqlite};

    #[tokio::test]
    async fn a_late_job_is_not_decided_on_an_earlier_look_at_a_free_path() {
        let job = || Job {
            path: path("free"),
            op: Op::Delete,
            also_needs: Vec::new(),
            quota_room: None,
            deadline: Instant::now(),
            reply: oneshot::channel().0,
            _memory: None,
            _counted: Default::default(),
        };
        let directory = tempfile::tempdir().unwrap();
        let mut writer = Sqlite::open(directory.path(), 0).await.unwrap().writer();
        let (mut jobs, mut may_join) = (vec![job()], None);
        let more_jobs = |_: &mut _, fits: &dyn Fn(&Job) -> bool| may_join = Some(fits(&job()));
        locked(&mut *writer, Duration::ZERO, more_jobs, &mut jobs, &mut Vec::new()).await.unwrap();
        assert_eq!((jobs.len(), may_join), (1, Some(false)));
    }
}

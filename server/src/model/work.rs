//! When a stream next needs background work.
//!
//! An entry in the queue only says when to look. Whoever takes it reads the stream afresh, does what is due, and queues
//! the next look. So an entry too many does no harm, and a save adds one only where no look would come in time.

use std::time::Duration;

use super::{Change, Head, Micros, Policy, Rules, SECOND, micros};

/// The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// And idle close.
    Expiry = 0,
    Retention = 1,
    /// Forgetting those that are idle.
    Producers = 2,
    Packing = 3,
    Archiving = 4,
    /// Rewriting and deleting them. Its entries name an object, where those before name a stream.
    Objects = 5,
    /// Its entries name an erasure.
    Erasure = 6,
}

impl Task {
    pub const ALL: [Self; 7] = [
        Self::Expiry,
        Self::Retention,
        Self::Producers,
        Self::Packing,
        Self::Archiving,
        Self::Objects,
        Self::Erasure,
    ];
}

/// An entry in the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work {
    pub id: i64,
    pub task: Task,
    pub due_at: Micros,
}

/// The first multiple of `step` that is past `time`. Entries that are rounded alike are one entry, and work that comes
/// due at about the same time is done together.
pub fn round_up(time: Micros, step: Micros) -> Micros {
    (time / step + 1) * step
}

impl Head {
    pub fn expiry_due(&self, now: Micros) -> Option<Micros> {
        let waits_for_forks = self.deadline == Some(Self::TOMBSTONE) && self.forks > 0;
        let first = [self.deadline, self.idle_at()].into_iter().flatten().min();
        first.filter(|_| !waits_for_forks).map(|time| time.max(now))
    }

    pub fn is_over_size(&self, policy: &Policy) -> bool {
        policy.retention.max_bytes.is_some_and(|max| self.tail.position - self.start.position > max)
    }

    /// When the oldest data is to be trimmed. A little late, which spares a busy stream a trim each second.
    pub fn trim_time(&self, policy: &Policy) -> Option<Micros> {
        let age = micros(policy.retention.max_age.filter(|_| !self.kept().is_empty())?);
        Some(round_up(self.oldest_at + age, (age / 100).clamp(SECOND, 60 * SECOND)))
    }

    pub fn retention_due(&self, policy: &Policy, now: Micros) -> Option<Micros> {
        let due = if self.is_over_size(policy) { now } else { self.trim_time(policy)? };
        Some(if due > now { due } else { now + SECOND }).filter(|_| !self.has_ended(now))
    }

    /// With `has_rows`, the table of producers is to be searched, which happens only a few times in a producer's life.
    pub fn producers_due(&self, policy: &Policy, has_rows: bool, now: Micros) -> Option<Micros> {
        let life =
            micros(policy.producer_max_age.filter(|_| self.may_forget_producers() && !self.has_ended(now))?);
        let due = if has_rows { now } else { self.producers.oldest_use()? + life };
        Some(round_up(due.max(now), (life / 10).clamp(SECOND, 3600 * SECOND)))
    }
}

impl Policy {
    /// When data from `committed_at` is to be archived. A little late, so that many streams share an object.
    pub fn archiving_due(&self, committed_at: Micros, now: Micros) -> Option<Micros> {
        let after = micros(self.archive_after?);
        let step = (after / 12).clamp(SECOND, micros(Duration::from_secs(24 * 3600)));
        Some(round_up(committed_at + after, step).max(now))
    }
}

impl Change {
    /// Adds the entries that the change calls for.
    pub(super) fn queue_work(&mut self, rules: &Rules, now: Micros) {
        let Self { before, head, work, .. } = self;
        let policy = rules.policy(&head.spec.path);
        if before.is_none() {
            work.extend(head.expiry_due(now).map(|due_at| (Task::Expiry, due_at)));
        }
        let mut add_if_sooner = |task, before: Option<&Head>, due: &dyn Fn(&Head) -> Option<Micros>| {
            let is_sooner = |after: &Micros| before.and_then(due).is_none_or(|before| *after < before);
            work.extend(due(head).filter(is_sooner).map(|due_at| (task, due_at)));
        };
        add_if_sooner(Task::Producers, before.as_ref(), &|head| head.producers_due(policy, false, now));
        // Retention stops looking at a quiet stream whose last append alone is over the limit.
        let watched = before.as_ref().filter(|before| before.is_queued || !before.is_over_size(policy));
        add_if_sooner(Task::Retention, watched, &|head| head.retention_due(policy, now));

        if !self.chunks.is_empty() && !self.head.is_queued {
            self.head.is_queued = true;
            self.work.push((Task::Packing, now + rules.packing.period()));
        }
    }
}

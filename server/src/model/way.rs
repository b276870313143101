//! Chooses between the two ways to save a stream's writes.

use super::{Create, Head, Moment, Op};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Decide on a head that is remembered or has just been read, and save in one statement, which skips the stream
    /// if it has moved on. Only for writes that change nothing but the one stream's head and data.
    Unlocked,
    /// Lock the head, load, decide and save, in one transaction. Always right, and three round trips longer.
    Locked,
}

/// A stream is saved under lock if any of its writes asks for that. `loaded` is `None` for a path that is free, or
/// that has not been looked at yet. A stream is contested if it has lately moved on between a read and a save.
pub fn way(op: &Op, loaded: Option<(&Head, Moment)>, is_contested: bool) -> Way {
    // A fork also changes its source, and an ended stream must first be removed.
    let is_hard_to_create =
        |create: &Create| create.fork.is_some() || loaded.is_some_and(|(head, at)| head.has_ended(at.now));
    let needs_lock = match op {
        Op::Create(create) => is_hard_to_create(create),
        Op::Append(append) if append.key.is_some() || append.trim.is_some() => true,
        Op::Append(append) if append.create.as_deref().is_some_and(is_hard_to_create) => true,
        Op::Append(append) => loaded.is_some_and(|(head, at)| {
            let uses_producer_rows = append.producer.as_ref().is_some_and(|producer| {
                head.producers.is_full()
                    || (head.has_producer_rows && head.producers.get(&producer.id).is_none())
            });
            uses_producer_rows || (head.boot != at.boot && head.history.is_full())
        }),
        Op::Renew => false,
        Op::Publish(_)
        | Op::Delete
        | Op::DeleteIf(_)
        | Op::Erase(_)
        | Op::Reap
        | Op::Rest(..)
        | Op::Trim(_)
        | Op::Forget(_) => true,
    };
    if needs_lock || is_contested { Way::Locked } else { Way::Unlocked }
}

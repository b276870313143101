//! Replays a stream of updates and snapshots, and judges it by what had been acknowledged. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// Each key's version. A key's updates count up from 1, so that a later one cannot hide the loss of an earlier one.
pub type State = BTreeMap<String, u64>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Message {
    Update { key: String, version: u64 },
    Snapshot { number: u64, state: State },
}

#[derive(Debug, Clone, Default)]
pub struct Acknowledged {
    pub state: State,
    /// The latest one's number. They count up from 1.
    pub snapshot: u64,
}

/// The state that a read from the start gives, and the rules that it breaks. `due` is from before the read began.
pub fn replay(messages: &[Message], is_trimmed: bool, due: &Acknowledged) -> (State, BTreeSet<&'static str>) {
    let (mut state, mut snapshot, mut broken) = (State::new(), 0, BTreeSet::new());
    if is_trimmed && !matches!(messages.first(), Some(Message::Snapshot { .. })) {
        broken.insert("a trim without its snapshot");
    }
    for (index, message) in messages.iter().enumerate() {
        match message {
            Message::Update { key, version } => {
                if state.insert(key.clone(), *version).unwrap_or(0) + 1 != *version {
                    broken.insert("an update is skipped or repeated");
                }
            }
            Message::Snapshot { number, state: summed_up } => {
                if index > 0 {
                    broken.insert("a snapshot without its trim");
                }
                (state, snapshot) = (summed_up.clone(), *number);
            }
        }
    }
    if due.state.iter().any(|(key, version)| state.get(key) < Some(version)) {
        broken.insert("an acknowledged update is lost");
    }
    if snapshot < due.snapshot {
        broken.insert("an acknowledged snapshot is lost");
    }
    (state, broken)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(version: u64) -> State {
        State::from([("a".into(), version)])
    }

    fn update(version: u64) -> Message {
        Message::Update { key: "a".into(), version }
    }

    fn snapshot(number: u64, version: u64) -> Message {
        Message::Snapshot { number, state: state(version) }
    }

    fn broken(messages: &[Message], is_trimmed: bool, version: u64, snapshot: u64) -> Vec<&'static str> {
        Vec::from_iter(replay(messages, is_trimmed, &Acknowledged { state: state(version), snapshot }).1)
    }

    #[test]
    fn a_replay_may_be_ahead_of_what_was_acknowledged() {
        let due = Acknowledged { state: state(5), snapshot: 1 };
        assert_eq!(replay(&[snapshot(2, 5), update(6)], true, &due), (state(6), BTreeSet::new()));
        assert_eq!(broken(&[update(1), update(2)], false, 1, 0), [""; 0]);
    }

    #[test]
    fn an_update_that_a_snapshot_left_out_is_found_even_behind_a_later_one() {
        assert_eq!(broken(&[snapshot(1, 5)], true, 6, 1), ["an acknowledged update is lost"]);
        assert_eq!(broken(&[], false, 1, 0), ["an acknowledged update is lost"]);
        assert_eq!(broken(&[snapshot(1, 5), update(7)], true, 7, 1), ["an update is skipped or repeated"]);
    }

    #[test]
    fn an_update_that_is_stored_again_after_a_trim_is_found() {
        assert_eq!(broken(&[snapshot(1, 5), update(5)], true, 5, 1), ["an update is skipped or repeated"]);
    }

    #[test]
    fn half_of_a_compaction_is_found() {
        assert_eq!(broken(&[update(1)], true, 1, 0), ["a trim without its snapshot"]);
        assert!(broken(&[], true, 1, 0).contains(&"a trim without its snapshot"));
        assert_eq!(broken(&[update(1), snapshot(1, 1)], false, 1, 1), ["a snapshot without its trim"]);
    }

    #[test]
    fn a_lost_snapshot_is_found() {
        assert_eq!(broken(&[snapshot(1, 5), update(6)], true, 6, 2), ["an acknowledged snapshot is lost"]);
    }
}

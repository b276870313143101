//! Each rule for idle closes, broken in a record that is otherwise right.

use std::time::{Duration, SystemTime};

use super::checker::Kind::{self, Heartbeat, Last, Message};
use super::checker::{Append, Closed, Reading, Record, check};
use crate::suite::history::Fate::{self, NotStored, Unknown};

const STORED: Fate = Fate::Stored(None);
const NONE: [&str; 0] = [];

fn at(millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis)
}

/// With an idle time of 1,000 ms.
fn record(appends: &[(Kind, u64, Fate)], closes: &[(u64, &str)], readings: &[&[usize]]) -> Record {
    let append = |(kind, millis, fate)| Append { kind, sent_at: at(millis), fate };
    let close = |&(millis, reason): &(u64, &str)| Closed { seen_at: at(millis), reason: Some(reason.into()) };
    Record {
        path: "idle".into(),
        idle: Duration::from_secs(1),
        began_at: at(0),
        appends: appends.iter().cloned().map(append).collect(),
        closes: closes.iter().map(close).collect(),
        readings: readings.iter().map(|it| Reading { messages: it.to_vec(), is_closed: true }).collect(),
    }
}

#[test]
fn a_lost_message_is_found_but_a_heartbeat_may_go() {
    let appends = [(Message, 0, STORED), (Heartbeat, 10, STORED), (Message, 20, Unknown)];
    assert_eq!(check(&record(&appends, &[(2000, "idle")], &[&[0, 1], &[0]])), NONE);
    assert_eq!(check(&record(&appends, &[(2000, "idle")], &[&[1, 2]])), ["lost"]);
}

#[test]
fn a_repeated_refused_or_invented_message_is_found() {
    let appends = [(Message, 0, STORED), (Message, 10, NotStored)];
    for stored in [[0, 0], [0, 1], [0, 2]] {
        assert_eq!(
            check(&record(&appends, &[(2000, "idle")], &[&stored])),
            ["stored twice, though refused, or never written"]
        );
    }
}

#[test]
fn an_append_after_the_close_is_found() {
    let after = [
        record(&[(Heartbeat, 2001, STORED)], &[(2000, "idle")], &[&[]]),
        record(&[(Message, 0, Unknown)], &[(2000, "idle")], &[&[], &[0]]),
        record(&[(Message, 0, Unknown), (Last, 10, STORED)], &[(20, "done")], &[&[1, 0]]),
        record(&[(Last, 2001, Unknown)], &[(2000, "done")], &[&[0]]),
    ];
    for record in after {
        assert_eq!(check(&record), ["stored after the close"], "{record:?}");
    }
}

#[test]
fn a_stream_that_stays_open_or_opens_again_is_found() {
    let mut reopened = record(&[], &[(2000, "idle")], &[&[], &[]]);
    reopened.readings[1].is_closed = false;
    assert_eq!(check(&reopened), ["not closed"]);
    assert_eq!(check(&record(&[], &[], &[])), ["not closed"]);
}

#[test]
fn a_reason_that_is_not_the_first_closes_is_found() {
    let closed = |closes: &[_], stored: &[_]| check(&record(&[(Last, 0, Unknown)], closes, &[stored]));
    assert_eq!(closed(&[(2000, "done")], &[0]), NONE);
    assert_eq!(closed(&[(2000, "idle")], &[]), NONE);
    assert_eq!(closed(&[(2000, "idle")], &[0]), ["closed for the wrong reason"]);
    assert_eq!(closed(&[(2000, "done")], &[]), ["closed for the wrong reason"]);
    assert_eq!(closed(&[(2000, "idle"), (3000, "late")], &[]), ["closed for the wrong reason"]);
}

#[test]
fn a_close_within_the_idle_time_of_the_creation_a_message_or_a_heartbeat_is_found() {
    assert_eq!(check(&record(&[], &[(900, "idle")], &[&[]])), ["closed early"]);
    for kind in [Message, Heartbeat] {
        let closed_at = |millis| check(&record(&[(kind, 500, STORED)], &[(millis, "idle")], &[&[0]]));
        assert_eq!(closed_at(1400), ["closed early"]);
        assert_eq!(closed_at(1500), NONE);
    }
}

#[test]
fn a_heartbeat_that_a_crash_has_lost_need_not_keep_a_stream_open() {
    assert_eq!(check(&record(&[(Heartbeat, 500, STORED)], &[(1100, "idle")], &[&[]])), NONE);
}

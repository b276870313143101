//! Each rule of the checker, broken in a history that is otherwise right.

use std::ops::Range;

use super::checker::check;
use super::history::{Checkpoint, Fate, Id, Reading, StreamHistory, Time, Write};

const STORED: Fate = Fate::Stored(None);

fn write(writer: &str, ids: Range<Id>, time: Range<Time>, fate: Fate) -> Write {
    Write { writer: writer.into(), ids, is_atomic: true, began: time.start, ended: time.end, fate }
}

fn reading(messages: &[Id], checkpoints: &[(&str, usize, Option<Time>)]) -> Reading {
    let checkpoints = checkpoints.iter().map(|&(offset, count, tail_asked_at)| Checkpoint {
        offset: offset.into(),
        count,
        tail_asked_at,
    });
    Reading { reader: "reader".into(), messages: messages.into(), checkpoints: checkpoints.collect() }
}

fn broken(writes: &[Write], stored: &[Id], readings: &[Reading]) -> Vec<&'static str> {
    let history = StreamHistory { writes: writes.into(), stored: stored.into(), readings: readings.into() };
    check(&history).iter().map(|violation| violation.rule).collect()
}

#[test]
fn an_unanswered_write_may_be_missing_in_place_or_late() {
    let writes = [write("a", 0..2, 1..2, Fate::Unknown), write("a", 2..3, 3..4, STORED)];
    for stored in [&[2][..], &[0, 1, 2], &[2, 0, 1]] {
        assert_eq!(broken(&writes, stored, &[reading(stored, &[])]), [""; 0]);
    }
}

#[test]
fn concurrent_writes_may_come_in_either_order() {
    let writes = [write("a", 0..1, 1..3, STORED), write("b", 1..2, 2..4, STORED)];
    assert_eq!(broken(&writes, &[0, 1], &[]), [""; 0]);
    assert_eq!(broken(&writes, &[1, 0], &[]), [""; 0]);
}

#[test]
fn a_lost_message_is_found() {
    let burst = Write { is_atomic: false, ..write("a", 0..3, 1..2, STORED) };
    assert_eq!(broken(&[burst], &[0, 2], &[]), ["lost"]);
    assert_eq!(broken(&[write("a", 0..1, 1..2, STORED)], &[], &[]), ["lost"]);
}

#[test]
fn a_repeat_is_found_even_of_an_unanswered_write() {
    for fate in [STORED, Fate::Unknown] {
        assert_eq!(broken(&[write("a", 0..1, 1..2, fate)], &[0, 0], &[]), ["stored twice"]);
    }
}

#[test]
fn a_message_that_nobody_wrote_to_this_stream_is_found() {
    for stranger in [0, Id::MAX] {
        assert_eq!(broken(&[write("a", 1..2, 1..2, STORED)], &[1, stranger], &[]), ["never written"]);
    }
}

#[test]
fn a_refused_write_that_was_stored_is_found() {
    assert_eq!(broken(&[write("a", 0..1, 1..2, Fate::NotStored)], &[0], &[]), ["stored though refused"]);
}

#[test]
fn an_append_that_is_partly_stored_or_split_is_found() {
    let writes = [write("a", 0..2, 1..4, Fate::Unknown), write("b", 2..3, 2..3, STORED)];
    for stored in [&[0, 2][..], &[1, 2], &[0, 2, 1], &[1, 0, 2]] {
        assert_eq!(broken(&writes, stored, &[]), ["torn"]);
    }
}

#[test]
fn a_producers_messages_that_overtook_each_other_are_found() {
    let burst = |ids, time| Write { is_atomic: false, ..write("a", ids, time, STORED) };
    for stored in [[2, 3, 0, 1], [0, 2, 1, 3], [1, 0, 2, 3]] {
        assert_eq!(
            broken(&[burst(0..2, 1..3), burst(2..4, 2..4)], &stored, &[]),
            ["out of the writer's order"]
        );
    }
}

#[test]
fn a_write_stored_before_an_earlier_acknowledged_one_is_found() {
    let writes = [
        write("a", 0..1, 2..3, STORED),
        write("b", 1..2, 1..4, STORED),
        write("c", 2..3, 5..6, Fate::Unknown),
    ];
    assert_eq!(broken(&writes, &[1, 2, 0], &[]), ["out of time order"]);
}

#[test]
fn a_reader_that_skipped_repeated_or_stopped_early_is_found() {
    for seen in [&[0, 2][..], &[0, 1, 1, 2], &[0, 1], &[0, 1, 2, 3]] {
        let readings = [reading(&[0, 1, 2], &[]), reading(seen, &[])];
        assert_eq!(broken(&[write("a", 0..3, 1..2, STORED)], &[0, 1, 2], &readings), ["readers differ"]);
    }
}

#[test]
fn an_offset_with_two_meanings_or_out_of_order_is_found() {
    for other in [("b", 2, None), ("a", 2, None)] {
        let readings = [reading(&[0, 1], &[("b", 1, None)]), reading(&[0, 1], &[other])];
        assert_eq!(broken(&[write("a", 0..2, 1..2, STORED)], &[0, 1], &readings), ["offset changed meaning"]);
    }
}

#[test]
fn an_acknowledgement_with_an_offset_before_its_data_is_found() {
    let readings = [reading(&[0, 1], &[("a", 1, None), ("b", 2, None)])];
    let at = |offset: &str| [write("a", 0..2, 1..2, Fate::Stored(Some(offset.into())))];
    assert_eq!(broken(&at("b"), &[0, 1], &readings), [""; 0]);
    assert_eq!(broken(&at("a"), &[0, 1], &readings), ["acknowledged at an early offset"]);
}

#[test]
fn a_read_that_misses_an_acknowledged_write_is_found() {
    let writes = [write("a", 0..1, 1..3, STORED)];
    assert_eq!(broken(&writes, &[0], &[reading(&[0], &[("a", 0, Some(2))])]), [""; 0]);
    assert_eq!(broken(&writes, &[0], &[reading(&[0], &[("a", 0, Some(4))])]), ["stale read"]);
}

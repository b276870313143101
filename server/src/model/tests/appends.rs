use super::*;
use crate::model::testing::JSON;

fn seq(seq: &'static str) -> Append {
    Append { stream_seq: Some(seq.into()), ..text("x") }
}

fn if_at(precondition: Precondition) -> Append {
    Append { precondition: Some(precondition), ..text("x") }
}

fn state(epoch: i64, seq: i64) -> Option<ProducerState> {
    Some(ProducerState { epoch, seq })
}

#[test]
fn appends_of_one_batch_share_a_row_and_keep_their_boundaries() {
    let mut world = World::with_stream(JSON);
    let version = world.head("s").version;
    world.batch(&[("s", append(JSON, "[1, 2]").into()), ("s", append(JSON, "33").into())]);
    assert_eq!(world.rows(), ["1,2,33,"]);
    assert_eq!(world.head("s").tail, Mark { position: 7, tick: 0, messages: 3 });
    assert_eq!(world.head("s").version, version);

    let Chunk { start, block, .. } = world.change().chunks[0].clone();
    let index = ChunkIndex { start, committed_at: NOW, bounds: block.bounds };
    assert_eq!([0, 3, 4].map(|position| index.append_around(position)), [0..4, 0..4, 4..7]);
}

#[test]
fn a_large_append_has_rows_of_its_own_that_each_know_its_extent() {
    let mut world = World::with_stream(TEXT);
    world.batch(&[("s", text("a").into()), ("s", text(&"€".repeat(6000)).into()), ("s", text("z").into())]);
    assert_eq!(world.rows().iter().map(|row| row.len()).collect::<Vec<_>>(), [1, 7998, 7998, 2004, 1]);
    for Chunk { start, block, .. } in world.change().chunks[1..4].iter().cloned() {
        let index = ChunkIndex { start, committed_at: NOW, bounds: block.bounds };
        assert_eq!(index.append_around(start.position), 1..18_001);
    }
}

#[test]
fn a_bad_body_is_refused_after_what_outranks_it() {
    assert_eq!(World::new("").append(append(JSON, "{")), Err(Refusal::NotFound));
    let mut world = World::with_stream(JSON);
    assert!(matches!(world.append(text("1")), Err(Refusal::ContentTypeMismatch { .. })));
    assert!(matches!(world.append(append(JSON, "{")), Err(Refusal::InvalidJson(_))));
    assert_eq!(world.append(append(JSON, "[]")), Err(Refusal::EmptyArray));

    let tail = world.append(close()).unwrap().tail;
    for late in [text("1"), append(JSON, "{")] {
        assert_eq!(world.append(late), Err(Refusal::Closed { tail, reason: None, producer: None }));
    }
}

#[test]
fn a_refusal_leaves_the_rest_of_its_batch_alone() {
    let mut world = World::with_stream(TEXT);
    let refused = Append { close: true, stream_seq: Some("9".into()), ..append(JSON, "1").by("p", 0, 0) };
    let verdicts =
        world.batch_holding(&[], &[("s", text("a").into()), ("s", refused.into()), ("s", seq("1").into())]);
    assert!(matches!(verdicts[..], [Verdict::Accepted(_), Verdict::Refused(_), Verdict::Accepted(_)]));
    assert_eq!(world.rows(), ["ax"]);
    assert!(world.head("s").producers == Producers::default() && !world.head("s").closed);
}

#[test]
fn stream_seq_must_rise_as_bytes() {
    let mut world = World::with_stream(TEXT);
    world.append(seq("2")).unwrap();
    world.append(text("without one")).unwrap();
    for stale in ["2", "10", "1"] {
        assert_eq!(world.append(seq(stale)), Err(Refusal::SeqConflict));
    }
    world.append(seq("20")).unwrap();
}

#[test]
fn an_idle_producer_is_forgotten_unless_it_closed_the_stream() {
    let mut world = World::with_stream(TEXT);
    let forget = |cutoff| Op::Forget(IdleProducers { cutoff, ids: Vec::new() });
    world.batch(&[("s", text("x").by("p", 0, 0).into()), ("s", text("x").by("q", 0, 0).into())]);
    world.run("s", forget(NOW)).unwrap();
    assert!(world.saved.is_empty());

    world.moment.now += 1;
    world.append(text("x").by("q", 0, 1)).unwrap();
    world.run("s", forget(NOW + 1)).unwrap();
    assert_eq!(world.append(text("x").by("p", 0, 1)), Err(Refusal::SeqGap { expected: 0, received: 1 }));
    world.append(Append { close: true, ..text("x").by("q", 0, 2) }).unwrap();

    world.run("s", forget(NOW + 2)).unwrap();
    assert!(world.append(Append { close: true, ..text("x").by("q", 0, 2) }).unwrap().duplicate);
}

#[test]
fn producers_that_the_list_has_no_room_for_move_to_rows_and_back() {
    let mut world = World::with_stream(TEXT);
    let by = |number: usize, seq| {
        let producer =
            Producer { id: format!("{number:0100}").into(), state: ProducerState { epoch: 0, seq } };
        Append { producer: Some(producer), ..text("x") }
    };
    for seq in 0..3 {
        for number in 0..400 {
            world.moment.now += 1;
            assert!(!world.append(by(number, seq)).unwrap().duplicate);
            assert!(world.append(by(number / 2, seq)).unwrap().duplicate);
            assert!(world.head("s").producers.size() < 17 << 10);
        }
    }
    assert!(world.head("s").has_producer_rows);

    // The last is listed, and also has an older row.
    world.run("s", Op::Forget(IdleProducers { cutoff: Micros::MAX, ids: Vec::new() })).unwrap();
    assert_eq!(world.append(by(399, 2)), Err(Refusal::SeqGap { expected: 0, received: 2 }));
}

#[test]
fn a_producers_batches_are_taken_once_and_in_order() {
    let mut world = World::with_stream(TEXT);
    assert_eq!(world.append(text("x").by("p", 4, 1)), Err(Refusal::SeqGap { expected: 0, received: 1 }));
    world.append(seq("a").by("p", 4, 0)).unwrap();
    let stored = world.append(seq("b").by("p", 4, 1)).unwrap();
    assert_eq!((stored.duplicate, stored.producer), (false, state(4, 1)));
    assert_eq!(world.append(text("x").by("p", 4, 3)), Err(Refusal::SeqGap { expected: 2, received: 3 }));

    // Its Stream-Seq is stale too, but the repeat is recognised first.
    assert_eq!(world.append(seq("a").by("p", 4, 0)), Ok(Appended { duplicate: true, ..stored }));
    assert!(world.saved.is_empty());
    assert!(!world.append(text("x").by("another", 0, 0)).unwrap().duplicate);
}

#[test]
fn a_new_epoch_starts_at_zero_and_fences_the_old_one() {
    let mut world = World::with_stream(TEXT);
    world.append(text("x").by("p", 1, 0)).unwrap();
    assert_eq!(world.append(text("x").by("p", 2, 1)), Err(Refusal::EpochStart { received: 1 }));
    assert_eq!(world.append(text("x").by("p", 2, 0)).unwrap().producer, state(2, 0));
    assert_eq!(world.append(text("x").by("p", 1, 1)), Err(Refusal::Fenced { current: 2 }));
    world.append(close()).unwrap();
    assert_eq!(world.append(text("x").by("p", 1, 1)), Err(Refusal::Fenced { current: 2 }));
}

#[test]
fn batches_that_overtook_each_other_are_put_in_order() {
    let mut world = World::with_stream(TEXT);
    for epoch in [0, 1] {
        world.batch(&[2, 1, 0, 0, 2].map(|seq| ("s", text(&seq.to_string()).by("p", epoch, seq).into())));
        assert_eq!(world.rows(), ["012"]);
    }
}

#[test]
fn only_the_request_that_closed_a_stream_may_be_repeated() {
    let mut world = World::with_stream(TEXT);
    world.append(text("a").by("other", 0, 0)).unwrap();
    world.append(text("b").by("p", 0, 0)).unwrap();
    let last = || Append { close: true, ..text("c").by("p", 0, 1) };
    let closed = world.append(last()).unwrap();
    assert!(closed.closed && closed.tail.point.position == 3);

    assert_eq!(world.append(last()), Ok(Appended { duplicate: true, ..closed }));
    assert!(world.append(close()).unwrap().duplicate);
    for (late, producer) in [
        (text("b").by("p", 0, 0), state(0, 1)),
        (text("d").by("p", 0, 2), state(0, 1)),
        (close().by("other", 0, 0), state(0, 0)),
        (close().by("new", 0, 0), None),
    ] {
        assert_eq!(world.append(late), Err(Refusal::Closed { tail: closed.tail, reason: None, producer }));
    }
}

#[test]
fn a_condition_holds_at_the_end_of_the_durable_data() {
    let mut world = World::with_stream(TEXT);
    let first = world.append(if_at(Precondition::Empty).by("p", 0, 0)).unwrap().tail;
    assert!(world.append(if_at(Precondition::Empty).by("p", 0, 0)).unwrap().duplicate);
    let tail = world.append(text("typing").ephemeral()).unwrap().tail;

    let other_life = Offset { token: !first.token, ..first };
    for wrong in [Precondition::Empty, Precondition::EndsAt(other_life)] {
        assert_eq!(world.append(if_at(wrong)), Err(Refusal::OffsetMismatch { tail }));
    }
    let at_first = || if_at(Precondition::EndsAt(first));
    assert_eq!(world.append(at_first().ephemeral()), Err(Refusal::NeedsDurable("If-Match")));
    let verdicts = world.batch_holding(&[], &[("s", at_first().into()), ("s", at_first().into())]);
    assert!(matches!(verdicts[..], [Verdict::Accepted(_), Verdict::Refused(Refusal::OffsetMismatch { .. })]));
}

#[test]
fn offsets_of_data_that_a_restore_lost_never_fit_again() {
    let mut world = World::with_stream(TEXT);
    let kept = world.append(text("kept")).unwrap().tail;
    let backup = world.heads.clone();
    let lost = world.append(text("lost")).unwrap().tail;

    (world.heads, world.moment.boot) = (backup, 2);
    let new = world.append(text("anew")).unwrap().tail;
    assert_eq!(new.point, lost.point);
    let resolved = [kept, lost, new].map(|offset| world.head("s").resolve(offset));
    assert_eq!(resolved, [Ok(kept.point), Err(Refusal::StaleOffset), Ok(new.point)]);
    assert_eq!(world.append(text("on")).unwrap().tail.token, new.token);
}

use super::*;

#[test]
fn a_write_is_saved_under_lock_only_if_it_must_be() {
    use Way::{Locked, Unlocked};
    let mut world = World::with_stream(TEXT);
    world.append(text("x").by("listed", 0, 0)).unwrap();
    let plain = world.head("s").clone();
    let ended = Head { deadline: Some(NOW), ..plain.clone() };
    let with_rows = Head { has_producer_rows: true, ..plain.clone() };
    let restarted = Head { boot: 0, ..plain.clone() };
    let history = (1..16).fold(plain.history.clone(), |history, token| history.resume(1, token));
    let often_restarted = Head { history, ..restarted.clone() };
    let mut crowded = plain.clone();
    crowded.producers.set(&[b'p'; 20_000], ProducerState { epoch: 0, seq: 0 }, NOW);

    let forget = Op::Forget(IdleProducers { cutoff: NOW, ids: Vec::new() });
    let keyed = Append { key: Some(Box::new(Key { name: [0; 32], request: [0; 32] })), ..text("x") };
    let snapshot = Append { trim: Some(Box::new(TrimBefore::Now)), ..text("x") };
    let creating = |create| Op::from(Append { create: Some(Box::new(create)), ..text("x") });
    let table: [(&str, Op, Option<&Head>, bool, Way); 26] = [
        ("append", text("x").into(), Some(&plain), false, Unlocked),
        ("append, contested", text("x").into(), Some(&plain), true, Locked),
        ("append to nothing", text("x").into(), None, false, Unlocked),
        ("append to an ended stream", text("x").into(), Some(&ended), false, Unlocked),
        ("ephemeral append", text("x").ephemeral().into(), Some(&plain), false, Unlocked),
        ("close", close().into(), Some(&plain), false, Unlocked),
        ("new producer", text("x").by("new", 0, 0).into(), Some(&plain), false, Unlocked),
        ("listed producer", text("x").by("listed", 0, 1).into(), Some(&with_rows), false, Unlocked),
        ("producer that may have a row", text("x").by("new", 0, 0).into(), Some(&with_rows), false, Locked),
        ("full list of producers", text("x").by("listed", 0, 1).into(), Some(&crowded), false, Locked),
        ("append after a restart", text("x").into(), Some(&restarted), false, Unlocked),
        ("the same with a full history", text("x").into(), Some(&often_restarted), false, Locked),
        ("append with a key", keyed.into(), Some(&plain), false, Locked),
        ("append with a trim", snapshot.into(), Some(&plain), false, Locked),
        ("append that creates", creating(create(TEXT)), None, false, Unlocked),
        ("the same over an ended stream", creating(create(TEXT)), Some(&ended), false, Locked),
        ("the same as a fork", creating(world.fork_of("s")), None, false, Locked),
        ("create", create(TEXT).into(), None, false, Unlocked),
        ("create over an ended stream", create(TEXT).into(), Some(&ended), false, Locked),
        ("fork", world.fork_of("s").into(), None, false, Locked),
        ("renewal", Op::Renew, Some(&plain), false, Unlocked),
        ("publish", Op::Publish([].into()), Some(&plain), false, Locked),
        ("delete", Op::Delete, Some(&plain), false, Locked),
        ("trim", world.trim_to(plain.tail_offset()), Some(&plain), false, Locked),
        ("rest", Op::Rest(plain.id(), 1), Some(&plain), false, Locked),
        ("forget", forget, Some(&plain), false, Locked),
    ];
    for (case, op, head, is_contested, expected) in table {
        assert_eq!(way(&op, head.map(|head| (head, world.moment)), is_contested), expected, "{case}");
    }
}

#[test]
fn only_a_change_that_rows_cannot_tell_rewrites_the_head() {
    let mut world = World::new("");
    world.create("s", lasting(Lifetime::Idle(60))).unwrap();
    for (case, append, rewrites) in [
        ("first", text("x"), false),
        ("producer", text("x").by("p", 0, 0), false),
        ("another producer", text("x").by("q", 0, 0), false),
        ("Stream-Seq", Append { stream_seq: Some("1".into()), ..text("x") }, false),
        ("ephemeral", text("x").ephemeral(), true),
        ("after ephemeral", text("x"), false),
        ("close", Append { close: true, ..text("x") }, true),
    ] {
        world.moment.now += 10 * SECOND;
        let before = world.head("s").clone();
        world.append(append).unwrap();
        assert_eq!(
            (world.change().rewrites_head, world.head("s").version != before.version),
            (rewrites, rewrites),
            "{case}"
        );
        assert!(world.head("s").deadline > before.deadline, "{case}");
        assert_eq!(Some(world.saved.save_by), before.deadline);
    }
}

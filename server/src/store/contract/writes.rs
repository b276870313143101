use super::*;

on_each_store!(
    every_field_of_a_head_is_kept,
    nothing_is_seen_before_the_commit_or_without_it,
    producers_are_kept_by_stream_and_exact_id,
    a_key_is_kept_by_stream_until_it_has_expired,
    a_path_can_end_and_begin_in_one_batch,
    a_large_batch_is_saved_whole,
    a_rejected_batch_saves_nothing,
    rows_alone_tell_the_state_after_plain_appends,
    a_save_without_a_lock_skips_each_stream_that_has_moved_on,
    a_save_that_is_late_or_from_before_a_restart_does_nothing,
);

async fn assert_saved(subject: &Subject, changes: Changes) {
    assert!(!changes.streams.is_empty());
    for change in changes.streams {
        assert_eq!(subject.head(change.head.spec.path.as_str()).await, change.head);
    }
}

async fn every_field_of_a_head_is_kept(mut subject: Subject) {
    let last = Append {
        close: true,
        close_reason: Some("é \"why\"".into()),
        stream_seq: Some(b"\0\xFF"[..].into()),
        ..bytes("z").by("p\0é", 1, 0)
    };
    for (name, op) in [
        (
            "s",
            Create { mode: Some(Mode::Ephemeral), idle_close: Some(60), ..lasting(Lifetime::Idle(3600)) }
                .into(),
        ),
        ("until", Create { closed: true, ..lasting(Lifetime::Until(1 << 60)) }.into()),
        ("s", Append { mode: Some(Mode::Durable), ..bytes("abc") }.into()),
        ("s", bytes("typing").into()),
        ("s", Append { mode: Some(Mode::Durable), ..bytes("d").by("p\0é", 0, 0) }.into()),
        ("s", Append { mode: Some(Mode::Durable), ..bytes("e").by("p\0é", 0, 1) }.into()),
        ("s", Op::Forget(IdleProducers { cutoff: Micros::MAX, ids: Vec::new() })),
        ("s", Op::from(last)),
    ] {
        let changes = subject.run(name, op).await;
        assert_saved(&subject, changes).await;
    }
    for (name, source) in [("child", "s"), ("grandchild", "child")] {
        let changes = subject.fork(name, source, 2).await;
        assert_saved(&subject, changes).await;
    }
    let changes = subject.trim("s", 3).await;
    assert_saved(&subject, changes).await;
    let changes = subject.run("child", Op::Delete).await;
    assert_saved(&subject, changes).await;
}

async fn rows_alone_tell_the_state_after_plain_appends(mut subject: Subject) {
    let version =
        subject.run("s", Create { idle_close: Some(60), ..lasting(Lifetime::Idle(3600)) }).await.streams[0]
            .head
            .version;
    let ids = ["a", "b", "c", "d", "e", "f\0é"];
    for step in 0..40 {
        let append = match step % 10 {
            0 => Append { stream_seq: Some(format!("{step:02}").into()), ..bytes("x") },
            3 => bytes("x".repeat(20_000)),
            6 => bytes("x"),
            _ => bytes("x").by(ids[step % ids.len()], step as i64, 0),
        };
        let changes = subject.run("s", append).await;
        assert_eq!(changes.streams[0].head.version, version);
        assert_saved(&subject, changes).await;
    }
}

async fn nothing_is_seen_before_the_commit_or_without_it(mut subject: Subject) {
    let stream = subject.stream("s", &["a"]).await;
    let before = subject.head("s").await;
    let changes = subject.decide(LOCKED, &[("s", bytes("b").into())]).await;
    assert_eq!(subject.head("s").await, before);

    // Dropping a writer frees what it held.
    subject.writer = subject.shard.writer();
    let paths = [path("s"), path("free")];
    let lock = async || {
        subject.writer.load(&paths, Lock::SkipBusy).await.ok().filter(|loaded| loaded.busy.is_empty())
    };
    let loaded = tailwater_conformance::eventually_some("the head is free", lock).await;
    assert_eq!((loaded.heads, loaded.moment.boot), (vec![before], changes.moment.boot));
    assert_eq!(subject.data(stream).await, "a");

    subject.writer.save(&changes).await.unwrap();
    assert!(!subject.writer.in_doubt());
    assert_eq!(subject.data(stream).await, "ab");
}

async fn producers_are_kept_by_stream_and_exact_id(mut subject: Subject) {
    let (a, b) = (subject.stream("a", &[]).await, subject.stream("b", &[]).await);
    for (name, id, epoch, seq) in
        [("a", "p", 1, 0), ("a", "p\0é", 2, 0), ("b", "p", 3, 0), ("a", "p", 1 << 53, 1)]
    {
        subject.add_producer_rows(name, &[id], ProducerState { epoch, seq }).await;
    }
    for (stream, id, state) in
        [(a, "p", Some((1 << 53, 1))), (a, "p\0é", Some((2, 0))), (b, "p", Some((3, 0))), (b, "P", None)]
    {
        assert_eq!(
            subject.producer(stream, id).await,
            state.map(|(epoch, seq)| ProducerState { epoch, seq })
        );
    }
}

async fn a_key_is_kept_by_stream_until_it_has_expired(mut subject: Subject) {
    let (a, b) = (subject.stream("a", &[]).await, subject.stream("b", &[]).await);
    let keyed = |name, request| Append {
        key: Some(Box::new(Key { name: [name; 32], request: [request; 32] })),
        ..bytes("x")
    };
    subject.age = 25 * HOUR;
    subject.save(&[("a", keyed(1, 0).into()), ("a", keyed(2, 0).into())]).await;
    subject.age = 0;
    let used_again = subject.run("a", Append { close: true, ..keyed(2, 9) }).await.streams[0].keys[0];

    assert!(subject.shard.due().await.unwrap().receipts_and_keys < Some(0));
    assert_eq!(subject.shard.free_receipts_and_keys(10).await.unwrap(), 1);
    subject.writer.load(&[path("a"), path("b")], LOCKED).await.unwrap();
    let found = subject.writer.keys(&[(a, [1; 32]), (a, [2; 32]), (b, [2; 32])]).await.unwrap();
    assert_eq!(found, [(a, used_again)]);
}

async fn a_path_can_end_and_begin_in_one_batch(mut subject: Subject) {
    let old = subject.stream("s", &["old"]).await;
    subject.run("s", bytes("typing").ephemeral()).await;
    subject.save(&[("s", Op::Delete), ("s", create(BYTES).into()), ("s", bytes("new").into())]).await;
    let new = subject.head("s").await.id();
    assert_ne!(new, old);
    assert_eq!(subject.data(new).await, "new");
    assert!(subject.window("s").await.is_empty());
}

async fn a_large_batch_is_saved_whole(mut subject: Subject) {
    let names: Vec<_> = (0..301).map(|number| format!("{number:03}")).collect();
    let each =
        |op: &dyn Fn(&str) -> Op| names.iter().map(|name| (name.as_str(), op(name))).collect::<Vec<_>>();
    subject.save(&each(&|_| create(BYTES).into())).await;
    let by = |id| each(&move |name| bytes(name).by(id, 0, 0).into());
    let mut changes = subject.save(&[by("p"), by("q")].concat()).await;
    changes.streams.sort_by_key(|change| change.head.spec.path.clone());
    let heads = subject.shard.scan("", 999).await.unwrap().heads;
    assert!(heads.iter().eq(changes.streams.iter().map(|change| &change.head)));
    for head in &heads {
        assert_eq!(subject.data(head.id()).await, head.spec.path.as_str().repeat(2));
    }
    subject.save(&each(&|_| Op::Delete)).await;
    assert!(subject.shard.scan("", 999).await.unwrap().heads.is_empty());
    assert_eq!(subject.shard.claim_garbage(0, 999).await.unwrap().len(), names.len());
}

async fn a_rejected_batch_saves_nothing(mut subject: Subject) {
    let stream = subject.stream("s", &["a"]).await;
    let before = subject.head("s").await;
    let ops = [
        ("new", create(BYTES).into()),
        ("s", bytes("lost").ephemeral().into()),
        ("s", bytes("b").by("p", 0, 0).into()),
    ];
    for lock in [LOCKED, Lock::None] {
        let mut changes = subject.decide(lock, &ops).await;
        // The key of the row that is there.
        changes
            .streams
            .iter_mut()
            .flat_map(|change| &mut change.chunks)
            .for_each(|row| row.start.position = 0);
        assert!(subject.writer.save(&changes).await.is_err());
        assert!(!subject.writer.in_doubt());
        assert_eq!(subject.shard.scan("", 9).await.unwrap().heads, std::slice::from_ref(&before));
    }
    assert_eq!(subject.data(stream).await, "a");
    subject.run("s", bytes("next").ephemeral()).await;
    assert_eq!(subject.window("s").await, ["next"]);
}

async fn a_save_without_a_lock_skips_each_stream_that_has_moved_on(mut subject: Subject) {
    let close = || Append { close: true, ..Append::default() };
    let large = || vec![bytes("z".repeat(20_000)).by("p", 0, 0).into(), bytes("typing").ephemeral().into()];
    let cases: [(&str, Vec<Op>, Option<Op>); 9] = [
        ("still", large(), None),
        ("appended to", large(), Some(bytes("b").into())),
        ("appended to before a close", vec![close().into()], Some(bytes("b").into())),
        ("given an ephemeral message", large(), Some(bytes("b").ephemeral().into())),
        ("closed", large(), Some(close().into())),
        ("deleted", large(), Some(Op::Delete)),
        ("trimmed and freed", large(), Some(bytes("b").into())),
        ("packed", large(), Some(bytes("b").into())),
        ("created", vec![create(BYTES).into(), bytes("z").into()], Some(create(BYTES).into())),
    ];
    for (name, ..) in &cases[..8] {
        subject.stream(name, &["a"]).await;
    }
    let ops: Vec<_> =
        cases.iter().flat_map(|(name, ops, _)| ops.iter().map(|op| (*name, op.clone()))).collect();
    let changes = subject.decide(Lock::None, &ops).await;
    for (name, _, meanwhile) in &cases[1..] {
        subject.run(name, meanwhile.clone().unwrap()).await;
    }
    // So that no row stands where the stale append would go.
    let freed = subject.trim("trimmed and freed", 2).await.streams[0].head.id();
    let claims = subject.shard.claim_garbage(0, 9).await.unwrap();
    let (claim, _) = claims.iter().find(|(claim, _)| claim.stream == freed).unwrap();
    subject.free(claim.clone(), 0..2).await;
    subject.run("packed", bytes("c")).await;
    let packed = subject.head("packed").await.id();
    assert_eq!(subject.pack(&[&subject.packed(packed, 0..2).await]).await.unwrap(), [packed]);

    let mut expected = subject.shard.scan("", 99).await.unwrap().heads;
    let mut missed = subject.writer.save(&changes).await.unwrap().missed;
    missed.sort_unstable();
    missed.dedup();
    let [still, moved @ ..] = &changes.streams[..] else { panic!("no changes") };
    assert_eq!(missed, Vec::from_iter(moved.iter().map(|change| change.head.id())));
    *expected.iter_mut().find(|head| head.id() == still.head.id()).unwrap() = still.head.clone();
    assert_eq!(subject.shard.scan("", 99).await.unwrap().heads, expected);
    for change in moved {
        assert!(!subject.data(change.head.id()).await.contains(&b'z'), "{:?}", change.head.spec.path);
    }
    assert_eq!(subject.window("still").await, ["typing"]);
    assert_eq!(subject.window("given an ephemeral message").await, ["b"]);
}

async fn a_save_that_is_late_or_from_before_a_restart_does_nothing(mut subject: Subject) {
    let stream = subject.stream("s", &[]).await;
    for (lock, is_late) in [(Lock::None, true), (Lock::None, false), (LOCKED, true)] {
        let mut changes = subject.decide(lock, &[("s", bytes("x").into())]).await;
        match is_late {
            true => changes.save_by = changes.moment.now,
            false => changes.moment.boot ^= 1,
        }
        assert!(matches!(subject.writer.save(&changes).await, Err(StoreError::Outdated)));
        assert!(!subject.writer.in_doubt() && subject.data(stream).await.is_empty());
    }
}

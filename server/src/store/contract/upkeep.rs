use super::*;

on_each_store!(
    garbage_is_leased_until_it_is_finished,
    a_claim_that_another_node_has_taken_does_nothing,
    a_claim_that_is_given_up_goes_on_where_it_stopped,
    garbage_that_a_fork_needs_waits_until_the_fork_is_gone,
    the_due_work_is_told_by_kind,
    inherited_ranges_follow_forks_at_any_depth,
    only_rows_wholly_within_a_range_are_freed,
    a_deleted_streams_producers_are_freed_with_its_rows,
    rows_that_are_packed_between_two_steps_are_freed_too,
    only_idle_producers_are_forgotten,
    only_ephemeral_rows_outside_their_window_are_freed,
);

impl Subject {
    /// The only entry that is due, or that would be but for a lease.
    async fn seize(&self) -> Garbage {
        let mut due = self.shard.claim_garbage(-Garbage::LEASE, 9).await.unwrap();
        assert_eq!(due.len(), 1, "{due:?}");
        due.remove(0).0
    }
}

async fn garbage_is_leased_until_it_is_finished(mut subject: Subject) {
    let (trimmed, deleted) = (subject.stream("a", &["1", "2", "3"]).await, subject.stream("b", &[]).await);
    for (position, hours) in [(1, 5), (2, 4), (3, 3)] {
        subject.age = hours * HOUR;
        subject.trim("a", position).await;
    }
    subject.age = 0;
    subject.run("b", Op::Delete).await;
    let claim = async |grace, limit| {
        let due = subject.shard.claim_garbage(grace, limit).await.unwrap();
        let mut due: Vec<_> = due.iter().map(|(entry, _)| (entry.position, entry.stream)).collect();
        due.sort_unstable();
        due
    };
    assert_eq!(claim(HOUR, 2).await, [(1, trimmed), (2, trimmed)]);
    let (last, _) = subject.shard.claim_garbage(HOUR, 9).await.unwrap().remove(0);
    assert_eq!(claim(0, 9).await, [(Garbage::WHOLE_STREAM, deleted)]);

    subject.shard.finish_garbage(&[last]).await.unwrap();
    // A grace below zero looks past the leases.
    let left = [(1, trimmed), (2, trimmed), (Garbage::WHOLE_STREAM, deleted)];
    assert_eq!(claim(-Garbage::LEASE, 9).await, left);
}

async fn a_claim_that_another_node_has_taken_does_nothing(mut subject: Subject) {
    let stream = subject.stream("s", &["a", "b", "c"]).await;
    subject.run("s", Op::Delete).await;
    let (late, current) = (subject.seize().await, subject.seize().await);
    let store = &subject.shard;
    let free =
        async |claim: &Garbage| store.free(&[(claim.clone(), 0..claim.position)], 2, SECOND).await.unwrap();
    assert_eq!(free(&late).await, []);
    store.finish_garbage(std::slice::from_ref(&late)).await.unwrap();
    store.put_off_garbage(&late).await.unwrap();
    assert_eq!(subject.data(stream).await, "abc");

    let renewed = free(&current).await.remove(0);
    assert!(renewed.freed_to <= 2 && renewed.lease > current.lease, "{renewed:?}");
    assert_eq!((free(&current).await, subject.data(stream).await), (vec![], "c".into()));
}

async fn a_claim_that_is_given_up_goes_on_where_it_stopped(mut subject: Subject) {
    subject.stream("s", &["a", "b", "c"]).await;
    subject.run("s", Op::Delete).await;
    let (store, claim) = (&subject.shard, subject.free(subject.seize().await, 0..2).await);
    assert_eq!(store.claim_garbage(0, 9).await.unwrap(), []);
    store.give_up_garbage(&[claim], HOUR).await.unwrap();
    assert_eq!(store.claim_garbage(HOUR, 9).await.unwrap()[0].0.freed_to, 2);
}

async fn garbage_that_a_fork_needs_waits_until_the_fork_is_gone(mut subject: Subject) {
    let source = subject.stream("source", &["a", "b", "c"]).await;
    subject.fork("fork", "source", 2).await;
    for position in [1, 2] {
        subject.trim("source", position).await;
        let (claim, has_forks) = subject.shard.claim_garbage(0, 9).await.unwrap().remove(0);
        assert!(has_forks);
        subject.shard.put_off_garbage(&claim).await.unwrap();
    }
    assert_eq!(subject.shard.claim_garbage(-HOUR, 9).await.unwrap(), []);

    subject.run("fork", Op::Delete).await;
    let due = subject.shard.claim_garbage(0, 9).await.unwrap();
    let of_source = due.iter().filter(|(entry, _)| entry.stream == source);
    assert_eq!(of_source.map(|(entry, _)| entry.position).collect::<Vec<_>>(), [2]);
}

async fn the_due_work_is_told_by_kind(mut subject: Subject) {
    let idle = subject.shard.due().await.unwrap();
    assert_eq!(idle, Due { writes: idle.writes, boot: idle.boot, rules: Some(-1), ..Due::default() });

    subject.run("expiring", lasting(Lifetime::Idle(3 * 3600))).await;
    subject.run("expiring", bytes("x").ephemeral()).await;
    subject.stream("deleted", &[]).await;
    subject.run("deleted", Op::Delete).await;
    let due = subject.shard.due().await.unwrap();
    let hours = [due.garbage, due.ephemeral, subject.queued(Task::Expiry).await.pop()]
        .map(|wait| wait.map(|wait| (wait + HOUR / 2) / HOUR));
    assert_eq!(hours, [Some(0), Some(2), Some(3)]);
    assert_ne!(due.writes, idle.writes);
}

async fn inherited_ranges_follow_forks_at_any_depth(mut subject: Subject) {
    let source = subject.stream("source", &["0123456789"]).await;
    let ranges = async |subject: &Subject, limit| -> Vec<_> {
        let ranges = subject.shard.inherited_ranges(source, limit).await.unwrap();
        ranges.into_iter().map(|range| (range.start, range.end)).collect()
    };
    assert_eq!(ranges(&subject, 9).await, []);

    subject.fork("child", "source", 6).await;
    subject.run("child", bytes("own")).await;
    subject.fork("early", "child", 3).await;
    subject.fork("late", "child", 8).await;
    assert_eq!(ranges(&subject, 9).await, [(0, 6)]);
    subject.run("child", Op::Delete).await;
    subject.trim("early", 1).await;
    subject.trim("late", 4).await;
    assert_eq!(ranges(&subject, 9).await, [(1, 3), (4, 6)]);
    assert_eq!(ranges(&subject, 1).await, [(1, 3)]);
    subject.trim("late", 6).await;
    assert_eq!(ranges(&subject, 9).await, [(1, 3)]);
    subject.run("early", Op::Delete).await;
    assert_eq!(ranges(&subject, 9).await, []);
}

async fn only_rows_wholly_within_a_range_are_freed(mut subject: Subject) {
    let parts = ["\0a", "\0b", "\0c", "\0d", "é"];
    let (stream, other) = (subject.stream("s", &parts).await, subject.stream("other", &parts).await);
    subject.trim("s", 9).await;
    let mut claim = subject.seize().await;
    for (range, left) in [(1..7, "\0a\0dé"), (6..9, "\0aé")] {
        claim = subject.free(claim, range).await;
        assert_eq!(subject.data(stream).await, left);
        // Never the rows after a hole, as if they followed those before it.
        assert!(b"\0a".starts_with(&subject.read(stream, 0..10).await));
    }
    assert!(subject.read(stream, 3..7).await.is_empty());
    assert_eq!(subject.data(other).await, parts.concat());
}

async fn a_deleted_streams_producers_are_freed_with_its_rows(mut subject: Subject) {
    let stream = subject.stream("s", &["a", "b", "c"]).await;
    subject.add_producer_rows("s", &["1", "2", "3", "4", "5"], FIRST).await;
    subject.run("s", Op::Delete).await;
    subject.free(subject.seize().await, 0..Garbage::WHOLE_STREAM).await;
    assert_eq!(subject.data(stream).await, "");
    assert_eq!(subject.shard.idle_producers(&[(stream, Micros::MAX)], b"", 9).await.unwrap(), []);
}

async fn rows_that_are_packed_between_two_steps_are_freed_too(mut subject: Subject) {
    let stream = subject.stream("s", &["a", "b", "c", "d", "e", "f", "g"]).await;
    subject.trim("s", 5).await;
    let claim = subject.shard.free(&[(subject.seize().await, 0..5)], 2, SECOND).await.unwrap().remove(0);
    for range in [2..4, 4..6] {
        subject.pack(&[&subject.packed(stream, range).await]).await.unwrap();
    }
    subject.free(claim.clone(), claim.freed_to..5).await;
    let left = subject.shard.unarchived(&[(stream, Micros::MAX)], 9, 9).await.unwrap();
    assert_eq!(Vec::from_iter(left.iter().map(|segment| (segment.range.start, segment.range.end))), [(4, 6)]);
}

async fn only_idle_producers_are_forgotten(mut subject: Subject) {
    let (a, b) = (subject.stream("a", &[]).await, subject.stream("b", &[]).await);
    subject.age = HOUR;
    subject.add_producer_rows("a", &["1", "2", "3", "busy"], FIRST).await;
    subject.add_producer_rows("b", &["1"], FIRST).await;
    subject.age = 0;
    let now = subject.store.now().await.unwrap() - SECOND;
    subject.add_producer_rows("a", &["busy"], FIRST).await;

    let idle = subject.shard.idle_producers(&[(a, now), (b, now - 2 * HOUR)], b"", 9).await.unwrap();
    assert_eq!(idle, ["1", "2", "3"].map(|id| (a, Bytes::from(id))));
    let next = subject.shard.idle_producers(&[(a, now), (b, now)], b"2", 2).await.unwrap();
    assert_eq!(next, [(a, "3".into()), (b, "1".into())]);

    // One that was used after it was found stays. Other nodes notice by the head's version.
    let version = subject.head("a").await.version;
    subject.run("a", Op::Forget(IdleProducers { cutoff: now, ids: vec!["1".into(), "busy".into()] })).await;
    assert_ne!(subject.head("a").await.version, version);
    assert!(subject.producer(a, "1").await.is_none());
    assert!(subject.producer(a, "busy").await.is_some() && subject.producer(b, "1").await.is_some());
}

async fn only_ephemeral_rows_outside_their_window_are_freed(mut subject: Subject) {
    let mut ids = Vec::new();
    for (name, age) in [("expired", 3 * HOUR), ("kept", HOUR), ("small/over", HOUR), ("small/new", -HOUR)] {
        ids.push(subject.stream(name, &[]).await);
        subject.age = age;
        for body in ["aa", "bb", "cc", "dd"] {
            subject.run(name, bytes(body).ephemeral()).await;
        }
    }
    for freed in [5, 1, 0] {
        assert_eq!(subject.shard.free_ephemeral(&ids[1..], 5).await.unwrap(), freed);
    }
    assert_eq!(subject.window("small/over").await, ["cc", "dd"]);
    assert_eq!([subject.window("kept").await.len(), subject.window("small/new").await.len()], [4, 4]);

    let head = subject.head("kept").await;
    subject.run("kept", Op::Delete).await;
    subject.shard.free_ephemeral(&[head.id()], 9).await.unwrap();
    assert_eq!(subject.shard.ephemeral(&head, Point::default(), 99, 99).await.unwrap(), []);
}

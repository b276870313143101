use super::*;

on_each_store!(
    ended_streams_are_listed_longest_overdue_first,
    garbage_is_leased_until_it_is_finished,
    inherited_ranges_follow_forks_at_any_depth,
    only_rows_wholly_within_a_range_are_freed,
    only_idle_producers_are_freed,
    only_ephemeral_rows_outside_their_window_are_freed,
);

async fn ended_streams_are_listed_longest_overdue_first(mut subject: Subject) {
    subject.age = 3 * HOUR;
    for (name, hours) in [("later", 2), ("first", 1), ("alive", 4)] {
        subject.run(name, lasting(Lifetime::Idle(hours * 3600 - 60))).await;
    }
    subject.stream("source", &["a"]).await;
    subject.fork("fork", "source", 1).await;
    subject.run("source", Op::Delete).await;

    let ended = async |subject: &Subject, limit| -> Vec<_> {
        subject
            .store
            .ended(limit)
            .await
            .unwrap()
            .into_iter()
            .map(|(path, late)| (path, late / HOUR))
            .collect()
    };
    assert_eq!(ended(&subject, 9).await, [(path("first"), 2), (path("later"), 1)]);
    subject.run("fork", Op::Delete).await;
    assert_eq!(ended(&subject, 2).await, [(path("source"), 0), (path("first"), 2)]);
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
        let due = subject.store.claim_garbage(grace, limit).await.unwrap();
        let mut due: Vec<_> =
            due.iter().map(|(entry, late)| (entry.position, entry.stream, late / HOUR)).collect();
        due.sort_unstable();
        due
    };
    assert_eq!(claim(HOUR, 2).await, [(1, trimmed, 4), (2, trimmed, 3)]);
    assert_eq!(claim(HOUR, 9).await, [(3, trimmed, 2)]);
    assert_eq!(claim(0, 1).await, [(Garbage::WHOLE_STREAM, deleted, 0)]);

    subject.store.finish_garbage(Garbage { stream: trimmed, position: 2 }).await.unwrap();
    // A grace below zero looks past the leases.
    assert_eq!(claim(-GARBAGE_LEASE, 9).await, [(3, trimmed, 0), (Garbage::WHOLE_STREAM, deleted, 0)]);
}

async fn inherited_ranges_follow_forks_at_any_depth(mut subject: Subject) {
    let source = subject.stream("source", &["0123456789"]).await;
    let ranges = async |subject: &Subject, limit| -> Vec<_> {
        let ranges = subject.store.inherited_ranges(source, limit).await.unwrap();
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
    for (freed, left) in [(2, "\0a\0dé"), (1, "\0aé"), (0, "\0aé")] {
        assert_eq!(subject.store.free_chunks(stream, 1..9, 2).await.unwrap(), freed);
        let mut rows = Vec::new();
        for start in (0..10).step_by(2) {
            rows.extend(subject.store.read(stream, start..start + 2).await.unwrap());
        }
        assert_eq!(rows, left.as_bytes());
        assert!(subject.store.read(stream, 0..10).await.unwrap().len() <= left.len());
    }
    assert!(subject.store.read(stream, 3..7).await.unwrap().is_empty());
    assert_eq!(subject.store.free_chunks(stream, 0..Garbage::WHOLE_STREAM, 9).await.unwrap(), 2);
    assert_eq!(subject.data(other).await, parts.concat());
}

async fn only_idle_producers_are_freed(mut subject: Subject) {
    let (a, b) = (subject.stream_with_resident("a").await, subject.stream_with_resident("b").await);
    subject.age = HOUR;
    let old = [("a", "1"), ("a", "2"), ("a", "3"), ("a", "busy"), ("b", "1")];
    subject.save(&old.map(|(name, id)| (name, bytes("x").by(id, 0, 0).into()))).await;
    subject.age = 0;
    let now = subject.run("a", bytes("x").by("busy", 1, 0)).await.moment.now;

    for freed in [2, 1, 0] {
        assert_eq!(subject.store.free_producers(&[(a, now), (b, now - 2 * HOUR)], 2).await.unwrap(), freed);
    }
    assert!(subject.producer(a, "busy").await.is_some() && subject.producer(b, "1").await.is_some());
    assert_eq!(subject.store.free_producers(&[(a, Micros::MAX), (b, Micros::MAX)], 9).await.unwrap(), 2);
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
        assert_eq!(subject.store.free_ephemeral(&ids[1..], 5).await.unwrap(), freed);
    }
    assert_eq!(subject.window("small/over").await, ["cc", "dd"]);
    assert_eq!([subject.window("kept").await.len(), subject.window("small/new").await.len()], [4, 4]);

    let head = subject.head("kept").await;
    subject.run("kept", Op::Delete).await;
    subject.store.free_ephemeral(&[head.id()], 9).await.unwrap();
    assert_eq!(subject.store.ephemeral(&head, Point::default(), 99, 99).await.unwrap(), []);
}

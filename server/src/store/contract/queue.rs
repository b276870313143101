use super::*;

on_each_store!(
    an_id_is_claimed_by_one_node_with_all_its_entries,
    an_entry_that_is_scheduled_again_outlasts_its_claim,
    only_a_node_with_the_queues_rules_claims,
    a_sweep_queues_each_stream_once,
    a_streams_entries_go_with_its_garbage,
);

/// As stored, before any node has started.
const NO_RULES: i64 = -1;

impl Subject {
    async fn claim(&self, task: Task, limit: usize, lease: Micros) -> Claim {
        let mut claim = self.shard.claim(task, NO_RULES, limit, lease).await.unwrap();
        claim.entries.sort();
        claim
    }
}

fn packing(id: i64, due_at: Micros) -> Work {
    Work { id, task: Task::Packing, due_at }
}

async fn an_id_is_claimed_by_one_node_with_all_its_entries(subject: Subject) {
    let later = subject.store.now().await.unwrap() + HOUR;
    let other_task = Work { task: Task::Retention, ..packing(2, 1) };
    let entries =
        [packing(1, 30), packing(2, 10), packing(2, 10), packing(2, later), packing(3, later), other_task];
    subject.shard.schedule(&entries).await.unwrap();

    let first = subject.claim(Task::Packing, 1, HOUR).await;
    assert_eq!(first.entries, [packing(2, 10), packing(2, later)]);
    subject.shard.schedule(&[packing(2, 20)]).await.unwrap();
    // A lease that has run out at once.
    for _ in 0..2 {
        assert_eq!(subject.claim(Task::Packing, 9, -SECOND).await.entries, [packing(1, 30)]);
    }
    let due = subject.shard.due().await.unwrap();
    assert_eq!(due.of(Task::Packing).zip(due.of(Task::Retention)).map(|(a, b)| a - b), Some(9));

    subject.shard.finish(&first).await.unwrap();
    assert_eq!(subject.claim(Task::Packing, 9, HOUR).await.entries, [packing(1, 30), packing(2, 20)]);
    assert_eq!(subject.claim(Task::Retention, 9, HOUR).await.entries, [other_task]);
}

async fn an_entry_that_is_scheduled_again_outlasts_its_claim(subject: Subject) {
    subject.shard.schedule(&[packing(1, 10), packing(2, 10), packing(3, 10)]).await.unwrap();
    let lapsed = subject.claim(Task::Packing, 9, -SECOND).await;
    let claim = subject.claim(Task::Packing, 9, HOUR).await;
    subject.shard.finish(&lapsed).await.unwrap();
    subject.shard.schedule(&[packing(2, 10)]).await.unwrap();
    subject.shard.finish(&claim).await.unwrap();
    let left = subject.claim(Task::Packing, 9, HOUR).await;
    assert_eq!((claim.entries.len(), &left.entries[..]), (3, &[packing(2, 10)][..]));
    subject.shard.finish(&left).await.unwrap();
    assert_eq!(subject.shard.due().await.unwrap().of(Task::Packing), None);
}

async fn only_a_node_with_the_queues_rules_claims(subject: Subject) {
    let store = &subject.shard;
    store.schedule(&[packing(1, 10)]).await.unwrap();
    for (rules, turn, is_adopted) in [(7, HOUR, true), (7, 0, false), (8, HOUR, false), (8, 0, true)] {
        assert_eq!(store.adopt_rules(rules, turn).await.unwrap(), is_adopted);
    }
    assert_eq!(store.due().await.unwrap().rules, Some(8));
    for (rules, count) in [(7, 0), (8, 1)] {
        assert_eq!(store.claim(Task::Packing, rules, 9, HOUR).await.unwrap().entries.len(), count);
    }
}

async fn a_sweep_queues_each_stream_once(mut subject: Subject) {
    let mut streams = Vec::new();
    for name in ["a", "b", "c", "d"] {
        streams.push(subject.stream(name, &[]).await);
    }
    subject.age = HOUR;
    let ended = subject.run("ended", lasting(Lifetime::Idle(1))).await.streams[0].head.id();
    subject.shard.finish(&subject.claim(Task::Expiry, 9, HOUR).await).await.unwrap();
    streams.insert(0, ended);

    let store = &subject.shard;
    assert!(!store.sweep(2).await.unwrap() && store.adopt_rules(7, 0).await.unwrap());
    for expected in streams.chunks(2) {
        assert!(store.due().await.unwrap().sweep.is_some() && store.sweep(2).await.unwrap());
        let mut ids = Vec::from_iter(
            store.claim(Task::Packing, 7, 9, HOUR).await.unwrap().entries.iter().map(|it| it.id),
        );
        ids.sort_unstable();
        assert_eq!(ids, expected);
    }
    assert!(store.due().await.unwrap().sweep.is_none() && !store.sweep(2).await.unwrap());
    let expiring = store.claim(Task::Expiry, 7, 9, HOUR).await.unwrap().entries;
    assert!(matches!(expiring[..], [Work { id, .. }] if id == ended));
}

async fn a_streams_entries_go_with_its_garbage(mut subject: Subject) {
    subject.run("s", lasting(Lifetime::Idle(3600))).await;
    subject.run("s", bytes("ab")).await;
    let counts =
        async |it: &Subject| (it.queued(Task::Expiry).await.len(), it.queued(Task::Packing).await.len());
    for op in [None, Some(Op::Delete)] {
        assert_eq!(counts(&subject).await, (1, 1));
        match op {
            Some(op) => subject.run("s", op).await,
            None => subject.trim("s", 1).await,
        };
        let (claim, _) = subject.shard.claim_garbage(0, 9).await.unwrap().remove(0);
        subject.shard.finish_garbage(&[claim]).await.unwrap();
    }
    assert_eq!(counts(&subject).await, (0, 0));
}

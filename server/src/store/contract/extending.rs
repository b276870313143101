//! Appends that are saved at whatever tail they find, which only a store with several writers does.

use tailwater_conformance::eventually;

use super::{sharing::cut, *};

/// A stream that an append only grows: it has data, and `p` is its resident.
async fn begun(subject: &mut Subject, name: &str) -> StreamId {
    subject.run(name, lasting(Lifetime::Idle(3600))).await;
    subject.run(name, bytes("a").by("p", 0, 0)).await.streams[0].head.id()
}

fn end_of(head: &Head) -> Extent {
    Extent { bytes: head.tail.position, messages: head.tail.messages }
}

#[tokio::test]
async fn each_stream_is_extended_at_its_own_tail_unless_its_terms_have_changed() {
    let mut subject = Subject::postgres().await;
    let names = ["overtaken", "closed", "still", "overtaken twice"];
    for name in names {
        begun(&mut subject, name).await;
    }
    let large = "z".repeat(20_000);
    let ops: Vec<_> =
        names.iter().flat_map(|name| [(*name, bytes("y").into()), (*name, bytes(&large).into())]).collect();
    let mut changes = subject.guess(&ops).await;
    subject.run("overtaken", bytes("b").by("p", 0, 1)).await;
    subject.run("closed", Append { close: true, ..bytes("b") }).await;
    subject.save(&[("overtaken twice", bytes("b").into()), ("overtaken twice", bytes("cd").into())]).await;

    let receipt = subject.writer.extend(&changes).await.unwrap();
    let closed = changes.streams.remove(1).head.id();
    assert_eq!((&receipt.missed[..], subject.data(closed).await), (&[closed][..], "ab".into()));
    assert_eq!(receipt.ends.len(), 3);
    for ((mut change, end), first) in changes.streams.into_iter().zip(receipt.ends).zip(["ab", "a", "abcd"]) {
        let (stream, stored) = (change.head.id(), subject.head(change.head.spec.path.as_str()).await);
        assert!(subject.data(stream).await == format!("{first}y{large}"));
        change.move_to(end);
        assert_eq!(
            stored,
            Head { resident: stored.resident.clone(), deadline: stored.deadline, ..change.head }
        );
        for chunk in change.chunks {
            let row = subject.store.chunk_at(stream, chunk.start.position).await.unwrap().unwrap();
            assert_eq!((row.start, Some(row.committed_at)), (chunk.start, receipt.now));
        }
    }
    assert_eq!(
        subject.head("overtaken").await.resident_state(b"p"),
        Some(ProducerState { epoch: 0, seq: 1 })
    );
}

#[tokio::test]
async fn a_residents_batch_is_extended_only_directly_after_its_last() {
    let mut subject = Subject::postgres().await;
    for (name, meanwhile, is_next) in [
        ("next", bytes("b"), true),
        ("repeated", bytes("b").by("p", 0, 1), false),
        ("fenced", bytes("b").by("p", 1, 0), false),
    ] {
        let (stream, bystander) = (begun(&mut subject, name).await, format!("beside {name}"));
        begun(&mut subject, &bystander).await;
        let changes =
            subject.guess(&[(name, bytes("c").by("p", 0, 1).into()), (&bystander, bytes("c").into())]).await;
        subject.run(name, meanwhile).await;
        let before = [subject.head(name).await, subject.head(&bystander).await];

        let receipt = subject.writer.extend(&changes).await.unwrap();
        assert_eq!(receipt.missed, if is_next { vec![] } else { vec![stream] }, "{name}");
        assert_eq!(subject.data(stream).await, if is_next { "abc" } else { "ab" });
        let expected = if is_next { &changes.streams[0].head } else { &before[0] };
        assert_eq!(subject.head(name).await.resident, expected.resident);
        assert_eq!(subject.head(&bystander).await.resident, before[1].resident);
    }
}

#[tokio::test]
async fn an_extension_moves_a_deadline_only_forward() {
    let mut subject = Subject::postgres().await;
    subject.age = HOUR / 2;
    begun(&mut subject, "s").await;
    subject.age = HOUR / 4;
    let early = subject.guess(&[("s", bytes("x").into())]).await;
    subject.age = 0;
    let late = subject.guess(&[("s", bytes("x").into())]).await;
    assert!(early.streams[0].head.deadline < late.streams[0].head.deadline);
    for changes in [&late, &early] {
        assert!(subject.writer.extend(changes).await.unwrap().missed.is_empty());
        assert_eq!(subject.head("s").await.deadline, late.streams[0].head.deadline);
    }
}

#[tokio::test]
async fn an_extension_misses_after_a_restart_an_expiry_a_delete_or_its_time() {
    let mut subject = Subject::postgres().await;
    for name in ["restarted", "expired", "deleted", "late"] {
        subject.age = if name == "expired" { 2 * HOUR } else { 0 };
        let stream = begun(&mut subject, name).await;
        let mut changes = subject.guess(&[(name, bytes("x").into())]).await;
        changes.moment.boot += i64::from(name == "restarted");
        if name == "late" {
            changes.save_by = changes.moment.now;
        }
        if name == "deleted" {
            subject.run(name, Op::Delete).await;
        }
        let receipt = subject.writer.extend(&changes).await.unwrap();
        assert_eq!((receipt.missed, receipt.ends), (vec![stream], vec![]), "{name}");
        assert_eq!(subject.data(stream).await, "a");
    }
}

#[tokio::test]
async fn a_cut_extension_that_had_committed_is_settled_with_its_tails() {
    let mut subject = Subject::postgres().await;
    let stream = begun(&mut subject, "s").await;
    let changes = subject.guess(&[("s", bytes("c").into())]).await;
    subject.run("s", bytes("b")).await;
    let at_commit = "CONSTRAINT TRIGGER gate AFTER INSERT ON tailwater.chunks INITIALLY DEFERRED";
    drop(cut(&mut subject, at_commit, async |writer| writer.extend(&changes).await).await);
    eventually("the batch is committed", async || subject.data(stream).await == "abc").await;

    let end = end_of(&subject.head("s").await);
    assert_eq!(subject.writer.settle().await.unwrap().unwrap().ends, [end]);
}

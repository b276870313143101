//! What only a store with several nodes, and a network between, can meet.

use tailwater_conformance::{eventually, within};

use super::*;

#[tokio::test]
async fn a_held_head_is_waited_for_read_past_or_skipped() {
    let mut subject = Subject::postgres().await;
    let (held, other) = (subject.stream("held", &[]).await, subject.stream("other", &[]).await);
    let changes =
        subject.decide(Lock::None, &[("held", bytes("x").into()), ("other", bytes("x").into())]).await;
    let mut holder = subject.shard.writer();
    holder.load(&[path("held")], LOCKED).await.unwrap();

    assert_eq!(subject.writer.save(&changes).await.unwrap().missed, [held]);
    assert_eq!(subject.data(other).await, "x");
    let (writer, paths) = (&mut subject.writer, ["held", "other", "free"].map(path));
    assert!(matches!(writer.load(&paths, LOCKED).await, Err(StoreError::Contended)));
    let mut seen = writer.load(&paths, Lock::None).await.unwrap().heads;
    seen.sort_by_key(|head| head.spec.path.clone());
    assert_eq!(names(&seen), ["held", "other"]);
    let loaded = writer.load(&paths, Lock::SkipBusy).await.unwrap();
    assert_eq!((names(&loaded.heads), loaded.busy), (vec!["other"], vec![path("held")]));
}

#[tokio::test]
async fn a_load_that_has_waited_for_its_lock_sees_what_was_appended_meanwhile() {
    let mut subject = Subject::postgres().await;
    subject.stream("s", &[]).await;
    let changes = subject.decide(LOCKED, &[("s", bytes("x").by("p", 0, 0).into())]).await;
    let (mut other, database, paths) =
        (subject.shard.writer(), subject.database.clone().unwrap(), [path("s")]);
    let save = async {
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually("the load waits", async || database.count(waiting).await == 1).await;
        subject.writer.save(&changes).await.unwrap();
    };
    let (loaded, ()) = tokio::join!(other.load(&paths, Lock::Wait(Duration::from_secs(60))), save);
    assert_eq!(loaded.unwrap().heads, [changes.streams[0].head.clone()]);
}

#[tokio::test]
async fn of_two_writers_that_create_one_path_under_lock_the_second_must_try_again() {
    let mut subject = Subject::postgres().await;
    let first = subject.decide(LOCKED, &[("s", create(BYTES).into()), ("t", create(BYTES).into())]).await;
    let mut slow = std::mem::replace(&mut subject.writer, subject.shard.writer());
    subject.run("s", create(BYTES)).await;
    assert!(matches!(slow.save(&first).await, Err(StoreError::Contended)));
    assert_eq!(names(&subject.shard.scan("", 9).await.unwrap().heads), ["s"]);
}

/// Drops a save while a trigger holds it up, either before it has left its receipt or at its commit.
async fn cut(subject: &mut Subject, trigger: &str, changes: &Changes) -> sqlx::PgConnection {
    let database = subject.database.clone().unwrap();
    let function = "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
                    AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN new; END'";
    database.execute(&format!("{function}; CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION gate()")).await;
    let mut gate = database.connect().await;
    sqlx::raw_sql("SELECT pg_advisory_lock(1)").execute(&mut gate).await.unwrap();
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    tokio::select! {
        result = subject.writer.save(changes) => panic!("the save was not held up: {result:?}"),
        () = eventually("the save is held up", async || database.count(waiting).await == 1) => {}
    }
    assert!(subject.writer.in_doubt());
    gate
}

#[tokio::test]
async fn a_cut_batch_that_had_committed_is_settled_as_stored() {
    let mut subject = Subject::postgres().await;
    let (still, moved) = (subject.stream("still", &[]).await, subject.stream("moved", &[]).await);
    let changes =
        subject.decide(Lock::None, &[("still", bytes("x").into()), ("moved", bytes("x").into())]).await;
    subject.run("moved", bytes("first")).await;
    let at_commit = "CONSTRAINT TRIGGER gate AFTER INSERT ON tailwater.chunks INITIALLY DEFERRED";
    drop(cut(&mut subject, at_commit, &changes).await);
    eventually("the batch is committed", async || subject.data(still).await == "x").await;

    assert_eq!(subject.writer.settle().await.unwrap().unwrap().missed, [moved]);
    assert!(!subject.writer.in_doubt());
}

#[tokio::test]
async fn a_cut_batch_that_is_settled_as_not_stored_never_commits() {
    let mut subject = Subject::postgres().await;
    let stream = subject.stream("s", &[]).await;
    let changes = subject.decide(Lock::None, &[("s", bytes("cut").into())]).await;
    let at_start = "TRIGGER gate BEFORE INSERT ON tailwater.chunks";
    let gate = cut(&mut subject, at_start, &changes).await;
    assert_eq!(within("the batch is settled", subject.writer.settle()).await.unwrap(), None);
    assert!(!subject.writer.in_doubt());

    drop(gate);
    let database = subject.database.clone().unwrap();
    // Waits for any transaction that has touched a row.
    database.execute("DROP TRIGGER gate ON tailwater.chunks").await;
    subject.run("s", bytes("next")).await;
    assert_eq!(subject.data(stream).await, "next");
}

#[tokio::test]
async fn a_connection_that_died_while_idle_leaves_no_doubt() {
    let mut subject = Subject::postgres().await;
    let stream = subject.stream("s", &[]).await;
    let changes = subject.decide(Lock::None, &[("s", bytes("x").into())]).await;
    // The connection of that load goes back to the pool.
    subject.save(&[]).await;
    let end = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
               WHERE datname = current_database() AND application_name = 'tailwater'";
    subject.database.as_ref().unwrap().execute(end).await;
    // Longer than a connection is trusted for without a test.
    tokio::time::sleep(Duration::from_millis(50)).await;

    assert!(matches!(subject.writer.save(&changes).await, Err(StoreError::Unavailable(_))));
    assert!(!subject.writer.in_doubt());
    assert!(subject.writer.save(&changes).await.unwrap().missed.is_empty());
    assert_eq!(subject.data(stream).await, "x");
}

#[tokio::test]
async fn receipts_are_freed_once_they_are_too_old_to_be_asked_for() {
    let mut subject = Subject::postgres().await;
    subject.stream("s", &["a", "b"]).await;
    let age = "UPDATE tailwater.receipts SET save_by = save_by - 2 * 3600000000
               WHERE save_by < (SELECT max(save_by) FROM tailwater.receipts)";
    subject.database.as_ref().unwrap().execute(age).await;
    assert!(subject.shard.due().await.unwrap().receipts_and_keys < Some(0));
    assert_eq!(subject.shard.free_receipts_and_keys(9).await.unwrap(), 2);
    assert!(subject.shard.due().await.unwrap().receipts_and_keys > Some(0));
}

#[tokio::test]
async fn a_message_whose_transaction_commits_late_is_found_and_delivered_once() {
    let mut subject = Subject::postgres().await;
    let (database, store) = (subject.database.clone().unwrap(), subject.store.clone());
    let waiting = async || {
        let messages = store.outbox().unwrap().waiting(&[], &[], 9, 999).await.unwrap().messages;
        Vec::from_iter(messages.iter().map(|message| message.id))
    };
    let publish =
        |id| [("s", Op::Publish([Publish::new(id, ContentType::default(), vec![1], 9).unwrap()].into()))];
    let mut late = database.connect().await;
    sqlx::raw_sql("BEGIN; SELECT tailwater.publish_bytes('s', 'x')").execute(&mut late).await.unwrap();
    database.execute("SELECT tailwater.publish_bytes('s', 'x')").await;
    assert_eq!(waiting().await, [2]);
    subject.save(&publish(2)).await;
    assert_eq!((waiting().await, subject.shard.due().await.unwrap().published), (vec![], None));

    sqlx::raw_sql("COMMIT").execute(&mut late).await.unwrap();
    assert!(subject.shard.due().await.unwrap().published.is_some());
    assert_eq!(waiting().await, [1]);
    let again = subject.decide(LOCKED, &publish(2)).await;
    assert!(matches!(subject.writer.save(&again).await, Err(StoreError::Contended)));
    assert_eq!(subject.head("s").await.tail.position, 1);
}

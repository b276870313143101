//! What a dead or frozen node leaves behind is finished from stored state.

use sqlx::Executor;
use tailwater_conformance::{Database, Deployment, JSON, Setup, on_each_store};

use crate::kit::{
    LONG, Receiver, SHORT, Subscription, done, node, pull_wake, start, subscribe_to_pull, wake_event,
};

on_each_store!(a_lease_and_a_retry_schedule_survive_a_restart);

async fn a_lease_and_a_retry_schedule_survive_a_restart(setup: Setup) {
    let mut server = start(setup).await;
    let (pull, _) = subscribe_to_pull(&server, LONG).await;
    let (hook, mut receiver) = (Subscription::at(&server, "hook"), Receiver::start().await);
    hook.put(&receiver.definition(10 * SHORT)).await.expect(201);
    server.create("events/a", JSON).await.append("1").await;
    let wake = pull.claim().await;
    drop(receiver.next().await);
    hook.until("a retry is scheduled", |state| state["status"] == "failed").await;

    server.nodes[0].stop().await;
    server.nodes[0].restart().await;
    let (pull, hook) = (pull.via(&server), hook.via(&server));
    pull.try_claim().await.expect_error(409, "ALREADY_CLAIMED");
    pull.report("ack", &wake, done(&wake)).await.expect(200);
    let retry = receiver.next().await;
    assert_eq!(hook.get().await["status"], "failed");
    assert!(retry.wake["generation"].as_u64() > Some(1));
}

/// Takes every subscription's row, as a node would that stopped in the middle of saving them.
async fn hold_subscriptions(database: &Database, application: &str) -> sqlx::PgConnection {
    let mut connection = database.connect().await;
    let name = sqlx::query("SELECT set_config('application_name', $1, false)").bind(application);
    name.execute(&mut connection).await.unwrap();
    connection.execute("BEGIN; SELECT FROM tailwater.subscriptions FOR UPDATE").await.unwrap();
    connection
}

#[tokio::test]
async fn an_append_whose_node_died_before_the_wake_is_found_by_another() {
    let mut server = start(Setup::Cluster).await;
    let (_, wakes) = subscribe_to_pull(server.node(1), LONG).await;
    let held = hold_subscriptions(server.database.as_ref().unwrap(), "test").await;
    server.node(0).create("events/a", JSON).await.append("1").await;
    server.nodes[0].kill().await;
    assert!(wakes.messages().await.is_empty());
    drop(held);
    assert_eq!(wake_event(&wakes, 1).await["stream"], "events/a");
}

#[tokio::test]
async fn a_row_that_a_frozen_node_holds_is_taken_back() {
    let server = start(Setup::Postgres).await;
    let (_, wakes) = subscribe_to_pull(&server, LONG).await;
    let _held = hold_subscriptions(server.database.as_ref().unwrap(), "tailwater").await;
    server.create("events/a", JSON).await.append("1").await;
    wake_event(&wakes, 1).await;
}

#[tokio::test]
async fn a_webhook_that_a_frozen_node_was_sending_is_sent_by_another() {
    let mut server = Deployment::on_database(Database::fresh().await, 1, node()).await;
    let (subscription, mut receiver) = Receiver::subscribed(&server, SHORT).await;
    server.create("events/a", JSON).await.append("1").await;
    let stale = receiver.next().await;
    server.node(0).freeze();
    server.nodes.push(node().database(server.database.as_ref().unwrap()).start().await);
    let fresh = receiver.next().await;
    assert!(fresh.wake["generation"].as_u64() > stale.wake["generation"].as_u64());

    let stale = stale.done();
    server.node(0).thaw();
    subscription.report("callback", &stale, done(&stale)).await.expect_error(409, "FENCED");
    drop(fresh);
    assert_eq!(receiver.next().await.wake["streams"], stale["streams"]);
}

#[tokio::test]
async fn a_backfill_that_was_cut_short_is_finished() {
    let server = start(Setup::Postgres).await;
    let stream = server.create("events/a", JSON).await;
    let tail = stream.append("1").await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let undo = r#"DELETE FROM tailwater.links; UPDATE tailwater.subscriptions SET due_at = 0, version = 0,
                  state = replace(state, '"is":"idle"', '"is":"backfilling","from":""')"#;
    let database = server.database.as_ref().unwrap();
    database.execute(undo).await;
    let idle = "SELECT count(*) FROM tailwater.subscriptions WHERE due_at IS NULL AND state LIKE '%idle%'";
    tailwater_conformance::eventually("the backfill is over", async || database.count(idle).await == 1).await;
    subscription.put(&pull_wake(LONG)).await.expect(200);
    stream.append("2").await;
    assert_eq!(subscription.claim().await["streams"][0]["acked_offset"], tail);
}

//! Citus's workers: one that is down, slow, restored or on another clock, and what they are asked.

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};
use sqlx::AssertSqlSafe;
use tailwater_conformance::{
    Citus, Database, Deployment, JSON, Node, Postgres, SHARDS, Stream, TEXT, eventually,
};

use crate::kit::{database, erase, fork_in, name, path_in, read_in_sql, stream_in};

const SUBSCRIPTION: &str = "/v1/stream/__ds/subscriptions/s";

async fn deploy(citus: &Citus, toml: &str) -> Deployment {
    Deployment::on_database(
        citus.database().await.with_shards(SHARDS, &[]).await,
        1,
        Node::builder().config(toml),
    )
    .await
}

/// A shard of the first worker, and one of the second.
async fn one_of_each(citus: &Citus, database: &Database) -> [i64; 2] {
    let workers = join_all((0..SHARDS as i64).map(|shard| citus.worker_of(database, shard))).await;
    [0, 1].map(|worker| workers.iter().position(|found| *found == worker).unwrap() as i64)
}

/// To `e/*`, with its wake stream in the shard.
async fn subscribe(server: &Deployment, shard: i64) {
    let wakes = server.create(&path_in(database(server), shard, "wakes").await, JSON).await;
    let definition = json!({ "type": "pull-wake", "pattern": "e/*", "wake_stream": name(&wakes) });
    server.request(Method::PUT, SUBSCRIPTION).body(definition.to_string()).await.expect(201);
}

async fn claim(server: &Deployment) -> Value {
    let claim = server.request(Method::POST, &format!("{SUBSCRIPTION}/claim")).body(r#"{"worker":"w"}"#);
    claim.await.expect(200).json()
}

/// For the first worker.
async fn synchronous_standby(citus: &Citus, database: &Database) -> Postgres {
    let (standby, on_worker) =
        (Citus::server().standby_of(&citus.workers[0]).await, database.at(citus.workers[0].address()));
    on_worker.execute("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    on_worker.execute("SELECT pg_reload_conf()").await;
    let is_synchronous = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'";
    eventually("the standby counts", async || on_worker.count(is_synchronous).await == 1).await;
    standby
}

async fn until_a_commit_waits(on_worker: &Database) {
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually("a commit waits for the standby", async || on_worker.count(waiting).await > 0).await;
}

/// `stopped` is a standby of it.
async fn replace_first_worker(citus: &mut Citus, database: &Database, stopped: &mut Postgres) {
    let id = Citus::id_of(database, &citus.workers[0]).await;
    citus.workers[0].crash().await;
    stopped.restart().await;
    stopped.promote().await;
    database
        .execute(&format!("SELECT citus_update_node({id}, '127.0.0.1', {})", stopped.address().port()))
        .await;
}

async fn until_ready_says(server: &Deployment, text: &str) {
    eventually(&format!("/readyz says {text:?}"), async || {
        server.get("/readyz").await.expect(200).text() == text
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn a_silent_worker_holds_up_only_its_own_streams_and_is_named() {
    let citus = Citus::start(2).await;
    // Whatever waited for the silent worker would outlast the test.
    let mut server =
        deploy(&citus, "database_wait = '10m'\nquotas = [{ each = 'e', max_streams = 99 }]").await;
    let database = database(&server).clone();
    let [silent, healthy] = one_of_each(&citus, &database).await;
    let id = Citus::id_of(&database, &citus.workers[0]).await;
    subscribe(&server, healthy).await;
    let (stuck, free) =
        (stream_in(&server, silent, "e/stuck", "a").await, stream_in(&server, healthy, "e/free", "").await);
    eventually("it has pending work", async || server.rows("links WHERE path LIKE 'e/stuck%'").await == 1)
        .await;

    citus.workers[0].freeze();
    let waiting = Vec::from_iter((0..50).map(|_| tokio::spawn(stuck.post("b").into_future())));
    let reading = Vec::from_iter((0..50).map(|_| tokio::spawn(stuck.get("offset=-1").into_future())));
    let publish = async |stream: &Stream| {
        database.execute(&format!("SELECT tailwater.publish_text('{}', '!')", name(stream))).await
    };
    publish(&stuck).await;
    let down = format!("ok\nworker {id} is down, with 2 of 4 shards\n");
    until_ready_says(&server, &down).await;
    let metrics = server.get("/metrics").await;
    assert!(metrics.text().contains(&format!("tailwater_worker_up{{worker=\"{id}\"}} 0")));
    assert_eq!(
        metrics
            .text()
            .lines()
            .filter(|line| line.starts_with("tailwater_worker_up") && line.ends_with(" 1"))
            .count(),
        1
    );

    let mut reader = free.sse("now").await;
    free.append("served").await;
    assert_eq!(reader.next_data().await.0.data, "served");
    publish(&free).await;
    assert_eq!(reader.next_data().await.0.data, "!");
    fork_in(&server, healthy, "e/fork", &free).await.delete().await.expect(204);
    eventually("its garbage is freed", async || {
        database.count(&format!("SELECT count(*) FROM tailwater_{healthy}.garbage")).await == 0
    })
    .await;
    assert_eq!(claim(&server).await["streams"][0]["path"], name(&free));
    let late = Node::builder().database(&database).start().await;
    assert_eq!(free.via(&late).text().await, "served!");

    citus.workers[0].thaw();
    for reply in join_all(waiting.into_iter().chain(reading)).await {
        assert!(matches!(reply.unwrap().status, 200 | 204));
    }
    eventually("the published message arrives", async || stuck.text().await.len() == 52).await;
    server.nodes[0].stop().await;
    server.nodes[0].restart().await;
    until_ready_says(&server, "ok\n").await;
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn a_worker_whose_commits_wait_is_called_slow_and_a_failover_keeps_what_was_acknowledged() {
    let mut citus = Citus::start(2).await;
    let server = deploy(&citus, "database_wait = '2s'").await;
    let database = database(&server);
    let [slow, healthy] = one_of_each(&citus, database).await;
    let (id, stream) =
        (Citus::id_of(database, &citus.workers[0]).await, stream_in(&server, slow, "s", "safe").await);
    let mut standby = synchronous_standby(&citus, database).await;
    let acknowledged = stream.append(" too").await;

    standby.crash().await;
    stream.post(" never").await.expect(504);
    until_ready_says(&server, &format!("ok\nworker {id} is slow, with 2 of 4 shards\n")).await;
    stream_in(&server, healthy, "other", "served").await;

    replace_first_worker(&mut citus, database, &mut standby).await;
    eventually("the new primary takes appends", async || {
        stream.post(" again").producer("p", 0, 0).await.status < 300
    })
    .await;
    assert_eq!(stream.text().await, "safe too again");
    assert_eq!(stream.get(&format!("offset={acknowledged}")).await.expect(200).text(), " again");
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn a_published_message_survives_the_failover_of_a_worker_that_does_not_flush_by_default() {
    let lax = Citus::server().setting("synchronous_commit", "off");
    let mut citus = Citus::with_workers([lax, Citus::server()]).await;
    let server = deploy(&citus, "").await;
    let database = database(&server);
    let stream = stream_in(&server, one_of_each(&citus, database).await[0], "s", "").await;
    let mut standby = synchronous_standby(&citus, database).await;
    stream.append("a").await;

    standby.crash().await;
    database.execute(&format!("SELECT tailwater.publish_text('{}', 'b')", name(&stream))).await;
    until_a_commit_waits(&database.at(citus.workers[0].address())).await;
    assert_eq!(server.rows("outbox").await, 1);
    replace_first_worker(&mut citus, database, &mut standby).await;
    eventually("it arrives", async || stream.get("offset=-1").await.text() == "ab").await;
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn a_stalled_worker_that_still_answers_probes_holds_up_no_quota() {
    let citus = Citus::start(2).await;
    let server = deploy(&citus, "database_wait = '10m'\nquotas = [{ each = 'e', max_streams = 9 }]").await;
    let database = database(&server);
    let [stalled, healthy] = one_of_each(&citus, database).await;
    let (stuck, on_worker) =
        (stream_in(&server, stalled, "s", "").await, database.at(citus.workers[0].address()));
    synchronous_standby(&citus, database).await.crash().await;
    let _waiting = tokio::spawn(stuck.post("a").into_future());
    until_a_commit_waits(&on_worker).await;

    // As with a stalled disk, neither commits nor reads end. The lock queues behind the commit, and reads behind the lock.
    let mut locker = on_worker.connect().await;
    let lock = AssertSqlSafe(format!("BEGIN; LOCK tailwater_{stalled}.streams"));
    let _locking =
        tokio::spawn(async move { sqlx::raw_sql(lock).execute(&mut locker).await.map(|_| locker) });
    let queued = "SELECT count(*) FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted";
    eventually("the lock is queued", async || on_worker.count(queued).await > 0).await;
    assert_eq!(stream_in(&server, healthy, "e/tenant/s", "served").await.text().await, "served");
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn a_backlog_on_a_worker_that_is_down_hides_no_other_work_from_a_subscription() {
    let mut citus = Citus::start(2).await;
    let server = deploy(&citus, "").await;
    let database = database(&server);
    let [down, healthy] = one_of_each(&citus, database).await;
    subscribe(&server, healthy).await;
    // More than a wake lists, and more than a claim looks through by path.
    for n in 0..260 {
        stream_in(&server, down, &format!("e/backlog-{n}-"), "a").await;
        stream_in(&server, healthy, &format!("e/empty-{n}-"), "").await;
    }
    let pending = async || server.rows(&format!("links WHERE pending_since < {}", i64::MAX)).await;
    eventually("the backlog is pending", async || pending().await == 260).await;
    let last = stream_in(&server, healthy, "e/last", "a").await;
    eventually("the last is pending", async || pending().await == 261).await;

    citus.workers[0].crash().await;
    assert_eq!(claim(&server).await["streams"][0]["path"], name(&last));
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn the_restore_of_one_worker_voids_its_lost_offsets_and_no_others() {
    let mut citus = Citus::start(2).await;
    let server = deploy(&citus, "").await;
    let [restored, other] = one_of_each(&citus, database(&server)).await;
    let (stream, bystander) =
        (stream_in(&server, restored, "s", "").await, stream_in(&server, other, "b", "").await);
    let kept = stream.append("kept ").await;
    let mut backup = Citus::server().standby_of(&citus.workers[0]).await;
    backup.stop().await;
    let (lost, unharmed) = (stream.append("lost").await, bystander.append("unharmed").await);
    let fork = fork_in(&server, other, "f", &stream).await;

    replace_first_worker(&mut citus, database(&server), &mut backup).await;
    fork.get("offset=-1").await.expect(500);
    fork.get("from-byte=6").await.expect(500);
    stream.append("other data").await;
    assert_eq!(stream.get(&format!("offset={kept}")).await.expect(200).text(), "other data");
    stream.get(&format!("offset={lost}")).await.expect(410);
    fork.get("offset=-1").await.expect(500);
    bystander.append("!").await;
    assert_eq!(bystander.get(&format!("offset={unharmed}")).await.expect(200).text(), "!");
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn lifetimes_and_erasures_go_by_each_workers_own_clock() {
    let citus = Citus::with_workers([3600, -3600].map(Citus::server_ahead_by)).await;
    let server = deploy(&citus, "").await;
    Citus::skew_clocks(database(&server)).await;
    let shards = one_of_each(&citus, database(&server)).await;
    let time_in = async |shard| {
        database(&server).count(&format!("SELECT now / 1000000 FROM tailwater_{shard}.run")).await
    };
    assert!(time_in(shards[0]).await - time_in(shards[1]).await > 7000);

    for (shard, other) in [(shards[0], shards[1]), (shards[1], shards[0])] {
        let with_ttl = async |prefix, seconds| {
            let stream = server.stream(&path_in(database(&server), shard, prefix).await, TEXT);
            stream.put().header("stream-ttl", seconds).body("a").await.expect(201);
            stream
        };
        let (brief, lasting) = (with_ttl("brief", 1).await, with_ttl("lasting", 600).await);
        eventually("the brief one ends", async || brief.head().await.status == 404).await;
        assert_eq!(read_in_sql(&server, &lasting).await.unwrap(), "a");
        assert!(server.get("/v1/streams").await.expect(200).text().contains(name(&lasting)));
        assert_eq!(fork_in(&server, other, "fork", &lasting).await.text().await, "a");

        let before = stream_in(&server, shard, "t/before", "a").await;
        server.request(Method::DELETE, "/v1/streams?prefix=t/").await.expect(202);
        let after = stream_in(&server, shard, "t/after", "a").await;
        eventually("the erasure ends", async || server.rows("erasures").await == 0).await;
        assert_eq!([before.head().await.status, after.head().await.status], [404, 200]);
        erase(&server, "prefix=t/").await;
    }
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn appends_bypass_the_coordinator_on_few_connections_and_only_a_publish_takes_two_phases() {
    let logging = || Citus::server().setting("log_statement", "all");
    let mut citus = Citus::with_workers([logging(), logging()]).await;
    let database = citus.database().await.with_shards(48, &[]).await;
    let server = Deployment::on_database(database.clone(), 1, Node::builder()).await;
    let prepared = |citus: &Citus| {
        citus.workers.iter().map(|it| it.logs().matches("PREPARE TRANSACTION").count()).sum::<usize>()
    };
    let before = prepared(&citus);

    citus.coordinator.stop().await;
    let life = async |number| {
        let stream = server.create(&format!("s/{number}"), TEXT).await;
        stream.append("a").await;
        stream.post("b").header("idempotency-key", "k").await.expect(204);
        assert_eq!(stream.text().await, "ab");
    };
    join_all((0..300).map(life)).await;
    assert_eq!(prepared(&citus), before);
    for worker in &citus.workers {
        let connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'tailwater'";
        // 8 for reads, 6 for writes, and the probe.
        assert!((2..=15).contains(&database.at(worker.address()).count(connections).await));
    }

    citus.coordinator.restart().await;
    database.execute("SELECT tailwater.publish_text('s/0', 'c')").await;
    eventually("it arrives", async || server.stream("s/0", TEXT).text().await == "abc").await;
    assert_eq!(prepared(&citus), before + 1);
}

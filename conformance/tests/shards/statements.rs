//! What the database is asked. A statement that named two shards would need two workers.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use tailwater_conformance::{Deployment, Node, Postgres, SHARDS};

use crate::kit::{fork_in, stream_in};

/// The shards that each transaction in the log has named, and whether it saved a batch.
fn transactions(log: &str) -> Vec<(BTreeSet<&str>, bool)> {
    let schema = Regex::new(r"tailwater_(\d+)\.").unwrap();
    let at_home = Regex::new(r"tailwater\.(save|lock_heads|heads|chunks|segments|run\b.*heads)").unwrap();
    let mut transactions = BTreeMap::<_, (BTreeSet<_>, bool)>::new();
    for (id, entry) in log.split("@@").filter_map(|entry| entry.split_once(" LOG: ")) {
        let shards = BTreeSet::from_iter(schema.captures_iter(entry).map(|found| found.extract::<1>().1[0]));
        assert!(shards.len() <= 1 && !at_home.is_match(entry), "{entry}");
        let transaction = transactions.entry(id).or_default();
        transaction.0.extend(shards);
        transaction.1 |= entry.contains(".save(");
    }
    transactions.into_values().collect()
}

#[tokio::test]
async fn each_statement_names_one_shard_and_only_a_fork_takes_two_in_a_transaction() {
    let postgres = Postgres::builder().setting("log_line_prefix", "@@%v ").start().await;
    let database = postgres.database().await.with_shards(SHARDS, &["--test-without-citus"]).await;
    database.execute(&format!("ALTER DATABASE {} SET log_statement = 'all'", database.name())).await;
    let server = Deployment::on_database(database, 2, Node::builder().config("packing.after = '0s'")).await;
    let started = postgres.logs().len();

    let life = async |shard| {
        let stream = stream_in(&server, shard, "s/", "a").await;
        let mut reader = stream.via(server.node(1)).sse("now").await;
        stream.via(server.node(0)).append("b").await;
        reader.next_data().await;
        stream.post("c").producer("p", 0, 0).await.expect(200);
        stream.post("d").header("idempotency-key", "k").await.expect(204);
        stream.post("e").header("stream-durability", "ephemeral").await.expect(204);
        stream.append("f".repeat(300_000)).await;
        assert!(stream.text().await.starts_with("abcd"));
        stream.post("").header("stream-trim-before", "now").await.expect(204);
        stream.close().await;
        stream.delete().await.expect(204);
    };
    futures_util::future::join_all((0..SHARDS as i64).map(life)).await;
    let log = postgres.logs();
    let saves = Vec::from_iter(transactions(&log[started..]).into_iter().filter(|(_, saved)| *saved));
    assert!(saves.iter().all(|(shards, _)| shards.len() == 1), "{saves:?}");
    assert_eq!(BTreeSet::from_iter(saves.iter().map(|(shards, _)| shards)).len(), SHARDS);

    fork_in(&server, 1, "fork/", &stream_in(&server, 0, "source/", "a").await).await;
    assert!(transactions(&postgres.logs()[log.len()..]).contains(&(["0", "1"].into(), true)));
}

//! The faults that bear on archived data. Each makes sure that it really hit, and repairs what it broke.

use tailwater_conformance::{AT_ONCE, Database, HURRY, JSON, Node, Port, Trouble, eventually};

use super::cluster::Cluster;
use super::load::Load;

const DUMP: &str = "--format=custom --compress=0 --file=backup";
/// The streams that are written throughout and never trimmed, and their forks.
const LASTING: &str = "FROM tailwater.streams WHERE path !~ 'manager/|^idle/|^compacted$'";

pub async fn outage(cluster: &Cluster, load: &Load, mut random: fastrand::Rng) {
    let (bucket, acknowledged) = (&cluster.bucket, || load.history().totals.acknowledged);
    let troubled = bucket.troubled();
    bucket.set_trouble(random.choice([Trouble::Away, Trouble::Refusing, Trouble::Hanging]).unwrap());
    eventually("a node needs the bucket", async || bucket.troubled() > troubled).await;
    let before = acknowledged();
    eventually("appends go on", async || acknowledged() > before + 2000).await;
    bucket.set_trouble(Trouble::None);
}

async fn until_some_is_archived(database: &Database) {
    let sql = format!(
        "SELECT count(*) FROM tailwater.segments WHERE object_id IS NOT NULL AND stream_id IN (SELECT id {LASTING})"
    );
    eventually("some data is archived", async || database.count(&sql).await > 0).await;
}

/// Deletes the lasting streams through a node of its own, until it has given up an object that they had.
async fn delete_all(cluster: &Cluster, database: &Database, config: &str) {
    let mut connection = database.connect().await;
    let sql = format!(
        "SELECT array_agg(DISTINCT object_id) FROM tailwater.segments WHERE stream_id IN (SELECT id {LASTING}) AND object_id IS NOT NULL"
    );
    let objects: Vec<i64> =
        sqlx::query_scalar(sqlx::AssertSqlSafe(sql)).fetch_one(&mut connection).await.unwrap();
    let paths = sqlx::query_scalar(sqlx::AssertSqlSafe(format!("SELECT path {LASTING}")));
    let paths: Vec<String> = paths.fetch_all(&mut connection).await.unwrap();

    let mut node = cluster.bucket.attach(Node::builder()).database(database).config(config).start().await;
    for path in paths {
        node.stream(&path, JSON).delete().await.expect(204);
    }
    let dead = format!("FROM tailwater.objects WHERE id = ANY (ARRAY{objects:?}) AND dead_at IS NOT NULL");
    eventually("an object of theirs is dead", async || {
        database
            .execute(&format!(
                "{HURRY}; UPDATE tailwater.garbage SET due_at = 0 WHERE due_at < tailwater.micros(now())"
            ))
            .await;
        database.count(&format!("SELECT count(*) {dead}")).await > 0
    })
    .await;
    // A long run has thousands of objects, and looking at them all would take minutes.
    database
        .execute(&format!(
            "DELETE FROM tailwater.work WHERE task = 5 AND id NOT IN (SELECT id {dead} LIMIT 100)"
        ))
        .await;
    // As if its grace were over. A node that would delete it now does so.
    database.execute(&format!("UPDATE tailwater.objects SET dead_at = dead_at - 60000000; {HURRY}")).await;
    let waiting = "SELECT count(*) FROM tailwater.work WHERE task = 5 AND due_at < 0";
    eventually("it has looked at each object", async || database.count(waiting).await == 0).await;
    node.stop().await;
}

/// No client is served between the backup and the restore, so all that was acknowledged must be there afterwards.
pub async fn restore(cluster: &mut Cluster) {
    let address = cluster.primary.postgres.address();
    let (database, nowhere) = (cluster.database.at(address), Port::claim());
    until_some_is_archived(&database).await;
    cluster.true_address.lead_to(nowhere.address());
    cluster.true_address.cut_connections();
    for node in &mut cluster.nodes {
        node.stop().await;
    }
    cluster.primary.postgres.run(&database, "pg_dump", DUMP).await;
    delete_all(cluster, &database, "packing.after = '0s'\narchive.after = '0s'").await;
    cluster.primary.postgres.run(&database, "pg_restore", "--clean --single-transaction backup").await;
    cluster.true_address.lead_to(address);
    for node in &mut cluster.nodes {
        node.restart().await;
    }
}

pub async fn second_database(cluster: &Cluster) {
    let postgres = &cluster.primary.postgres;
    until_some_is_archived(&cluster.database).await;
    let copy = postgres.database().await;
    postgres.run(&cluster.database, "pg_dump", DUMP).await;
    postgres.run(&copy, "pg_restore", "--single-transaction backup").await;
    delete_all(cluster, &copy, AT_ONCE).await;
    cluster.database.execute(&format!("DROP DATABASE {} WITH (FORCE)", copy.name())).await;
}

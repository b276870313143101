//! What the tests of this suite share.

use serde_json::Value;
use sqlx::Row;
use tailwater_conformance::{Database, Deployment, Endpoint, SHARDS, Stream, TEXT, eventually};

/// A path that begins with `prefix` and lies in the shard.
pub async fn path_in(database: &Database, shard: i64, prefix: &str) -> String {
    let sql =
        "SELECT $1 || n FROM generate_series(0, 999) AS n WHERE tailwater.shard_of($1 || n, $2) = $3 LIMIT 1";
    let query = sqlx::query_scalar(sql).bind(prefix).bind(SHARDS as i64).bind(shard);
    query.fetch_one(&mut database.connect().await).await.unwrap()
}

pub async fn stream_in(server: &Deployment, shard: i64, prefix: &str, text: &str) -> Stream {
    let stream = server.stream(&path_in(database(server), shard, prefix).await, TEXT);
    stream.put().body(text.to_owned()).await.expect(201);
    stream
}

/// At the source's tail.
pub async fn fork_in(server: &Deployment, shard: i64, prefix: &str, source: &Stream) -> Stream {
    let fork = server.stream(&path_in(database(server), shard, prefix).await, TEXT);
    fork.put().header("stream-forked-from", source.path()).await.expect(201);
    fork
}

pub fn database(server: &Deployment) -> &Database {
    server.database.as_ref().unwrap()
}

pub fn name(stream: &Stream) -> &str {
    stream.path().trim_start_matches("/v1/stream/")
}

/// All of the stream, or the error's message.
pub async fn read_in_sql(server: &Deployment, stream: &Stream) -> Result<String, String> {
    let query =
        sqlx::query("SELECT convert_from(message, 'UTF8') FROM tailwater.read_bytes($1)").bind(name(stream));
    let rows =
        query.fetch_all(&mut database(server).connect().await).await.map_err(|error| error.to_string())?;
    Ok(rows.iter().map(|row| row.get::<&str, _>(0)).collect())
}

pub async fn erase(server: &Endpoint, query: &str) {
    server.request(http::Method::DELETE, &format!("/v1/streams?{query}")).await.expect(202);
    eventually("the erasure ends", async || {
        erasure(server, query.split('&').next().unwrap()).await["running"] == false
    })
    .await;
}

pub async fn erasure(server: &Endpoint, query: &str) -> Value {
    server.get(&format!("/v1/erasures?{query}")).await.expect(200).json()
}

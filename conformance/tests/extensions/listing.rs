//! `GET /v1/streams`.

use serde_json::{Value, json};
use sqlx::AssertSqlSafe;
use tailwater_conformance::{
    Deployment, Endpoint, JSON, Request, Setup, TEXT, on_each_setup, on_each_store, output_of, tailwater,
};
use url::form_urlencoded::byte_serialize;

on_each_setup!(streams_are_described, pages_follow_the_bytes_of_paths, callers_see_what_they_may_read);
on_each_store!(hidden_streams_cost_pages_but_show_no_path, bad_requests_are_refused);

const KEY: &str = "the-service-key";
const SECRET: &str = "a secret of more than thirty-two bytes";

fn guarded(rules: &str) -> String {
    format!("api_key = [{KEY:?}]\njwt_secret = [{SECRET:?}]\n{rules}")
}

async fn token(allow: &str, globs: &[&str]) -> String {
    let mut command = tailwater();
    command.args(["token", "--jwt-secret", SECRET, "--allow", allow]);
    command.args(globs.iter().flat_map(|glob| ["--stream", glob]));
    output_of(command).await.trim().to_owned()
}

fn signed(request: Request, credential: Option<&str>) -> Request {
    credential.iter().fold(request, |request, text| request.header("authorization", format!("Bearer {text}")))
}

fn escaped(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}

async fn create_all(server: &Endpoint, paths: &[&str]) {
    for path in paths {
        signed(server.stream(&escaped(path), TEXT).put(), Some(KEY)).await.expect(201);
    }
}

async fn page(node: &Endpoint, credential: Option<&str>, query: &str) -> Value {
    signed(node.get(&format!("/v1/streams?{query}")), credential).await.expect(200).json()
}

/// Every page, from the nodes in turn.
async fn pages(server: &Deployment, credential: Option<&str>, query: &str) -> Vec<Value> {
    let mut pages = vec![page(server.node(0), credential, query).await];
    while let Some(next) = pages[pages.len() - 1]["next"].as_str() {
        assert!(pages.len() < 50, "the listing does not end");
        let query = format!("{query}&after={}", escaped(next));
        pages.push(page(server.node(pages.len()), credential, &query).await);
    }
    pages
}

fn paths(pages: &[Value]) -> Vec<&str> {
    let streams = pages.iter().flat_map(|page| page["streams"].as_array().unwrap());
    streams.map(|stream| stream["path"].as_str().unwrap()).collect()
}

async fn streams_are_described(setup: Setup) {
    let server = Deployment::start(setup).await;
    let node = server.node(0);
    let log = node.stream("a/log", "text/plain; charset=utf-8");
    log.put().header("stream-ttl", 3600).body("hello").await.expect(201);
    let end = log.close().await;
    let cursors = node.stream("b", JSON).put().header("stream-durability", "ephemeral");
    let tail = cursors.header("stream-expires-at", "2999-01-31T12:00:00Z").await.expect(201).offset();

    node.create("deleted", TEXT).await.delete().await.expect(204);
    node.stream("expired", TEXT).put().header("stream-expires-at", "2001-01-01T00:00:00Z").await.expect(201);
    let source = node.create("kept-for-its-fork", TEXT).await;
    node.stream("z", TEXT).put().header("stream-forked-from", source.path()).await.expect(201);
    source.delete().await.expect(204);

    let reply = server.node(1).get("/v1/streams?limit=2").await.expect_header("cache-control", "no-store");
    let streams = json!([
        {"path": "a/log", "content_type": "text/plain; charset=utf-8", "durability": "durable", "size": 5,
         "next_offset": end, "closed": true, "ttl_seconds": 3600, "expires_at": null,
         "close_reason": null, "idle_close_seconds": null, "forked_from": null},
        {"path": "b", "content_type": JSON, "durability": "ephemeral", "size": 0,
         "next_offset": tail, "closed": false, "ttl_seconds": null, "expires_at": "2999-01-31T12:00:00Z",
         "close_reason": null, "idle_close_seconds": null, "forked_from": null},
    ]);
    assert_eq!(reply.json(), json!({"streams": streams, "next": "b"}));
    assert_eq!(paths(&pages(&server, None, "after=b").await), ["z"]);
}

async fn pages_follow_the_bytes_of_paths(setup: Setup) {
    let server = Deployment::start(setup).await;
    assert_eq!(pages(&server, None, "").await, [json!({"streams": [], "next": null})]);
    let all = ["B", "a", "a\u{1}", "a%", "a-b", "a/1", "a/10", "a/2", "a_", "ab", "é", "\u{10FFFF}"];
    create_all(&server, &all).await;

    for limit in [1, 5, 12, 1_000_000] {
        let pages = pages(&server, None, &format!("limit={limit}")).await;
        assert_eq!((paths(&pages), pages.len()), (all.to_vec(), all.len().div_ceil(limit)));
    }
    for prefix in ["a", "a/", "a/1", "a%", "a_", "b", "\u{10FFFF}"] {
        for after in ["", "a", "a/10", "a/11", "z"] {
            let listed = [page(&server, None, &format!("prefix={}&after={after}", escaped(prefix))).await];
            let wanted: Vec<_> =
                all.into_iter().filter(|path| path.starts_with(prefix) && *path > after).collect();
            assert_eq!(paths(&listed), wanted, "{prefix:?} after {after:?}");
        }
    }
}

async fn callers_see_what_they_may_read(setup: Setup) {
    let rules = r#"
        [[streams.rules]]
        name = "news/drafts"
        public_read = false
        [[streams.rules]]
        glob = "news/**"
        public_read = true
        [[streams.rules]]
        regex = "^status-[0-9]$"
        public_read = true
    "#;
    let server = Deployment::with_config(setup, &guarded(rules)).await;
    let all =
        ["news/drafts", "news/today", "status-1", "status-x", "u/1", "u/1/a", "u/10/a", "u/2/a", "u/2/b"];
    create_all(&server, &all).await;

    let (reader, writer) = (token("read", &["u/1/**", "u/*/b"]).await, token("append,create", &["**"]).await);
    let public = ["news/today", "status-1"];
    for (credential, wanted) in [
        (Some(KEY), &all[..]),
        (None, &public),
        (Some(&writer), &public),
        (Some(&reader), &["news/today", "status-1", "u/1", "u/1/a", "u/2/b"]),
    ] {
        let pages = pages(&server, credential, "limit=1").await;
        assert_eq!((paths(&pages), pages.len()), (wanted.to_vec(), wanted.len()));
        assert!(pages.iter().filter_map(|page| page["next"].as_str()).all(|next| wanted.contains(&next)));
    }
}

/// Copies the head of `seed` to `u/1/secret`, `u/2/secret` and so on.
async fn add_secrets(server: &Deployment, count: usize) {
    let table = if server.database.is_some() { "tailwater.streams" } else { "streams" };
    let same = "version, has_producer_rows, tail, tail_tick, tail_messages, start, start_tick, start_messages, oldest_at, \
                ephemeral_bytes, forks, boot, closed, history, content_type, ephemeral, created_at, lifetime_implied";
    let sql = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
         INSERT INTO {table} (id, path, {same})
         SELECT n, 'u/' || n || '/secret', {same} FROM numbers, {table} WHERE path = 'seed'"
    );
    match &server.database {
        Some(database) => database.execute(&sql).await,
        None => drop(sqlx::query(AssertSqlSafe(sql)).execute(&mut server.sqlite().await).await.unwrap()),
    }
}

async fn hidden_streams_cost_pages_but_show_no_path(setup: Setup) {
    let server = Deployment::with_config(setup, &guarded("")).await;
    create_all(&server, &["seed", "u/1/open", "u/9999/open"]).await;
    add_secrets(&server, 25_000).await;

    let narrow = pages(&server, Some(&token("read", &["u/1/**", "u/9999/open"]).await), "").await;
    assert_eq!((paths(&narrow), narrow.len()), (vec!["u/1/open", "u/1/secret", "u/9999/open"], 1));

    let scattered = token("read", &["**/open"]).await;
    let listed = pages(&server, Some(&scattered), "").await;
    assert_eq!(paths(&listed), ["u/1/open", "u/9999/open"]);
    assert!(listed.len() > 2, "one request went through too many streams");
    assert!(!json!(listed).to_string().contains("secret"), "{listed:?}");

    // The listing survives the removal of the hidden stream at which a page stopped.
    let next = listed[1]["next"].as_str().unwrap();
    let stopped_at = format!("u/{}/secret", next.strip_prefix("u/1/open//").unwrap());
    signed(server.stream(&stopped_at, TEXT).delete(), Some(KEY)).await.expect(204);
    let mut after = next.to_owned();
    let last = loop {
        let page = page(&server, Some(&scattered), &format!("after={after}")).await;
        match page["next"].as_str() {
            Some(next) => after = next.to_owned(),
            None => break page,
        }
    };
    assert_eq!(paths(&[last]), ["u/9999/open"]);
}

async fn bad_requests_are_refused(setup: Setup) {
    let server = Deployment::with_config(setup, &guarded("")).await;
    for credential in [None, Some("wrong")] {
        signed(server.get("/v1/streams"), credential).await.expect_error(401, "UNAUTHORIZED");
    }
    for query in ["limit=0", "limit=-1", "limit=x", "prefix=%00", "after=a%00", "after=a&after=b"] {
        signed(server.get(&format!("/v1/streams?{query}")), Some(KEY))
            .await
            .expect_error(400, "INVALID_QUERY");
    }
}

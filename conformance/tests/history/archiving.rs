//! What goes to the bucket, and how it is read from there.

use futures_util::future::join_all;
use object_store::ObjectStoreExt;
use serde_json::json;
use tailwater_conformance::{
    AT_ONCE, BINARY, Bucket, Deployment, JSON, Node, Setup, TEXT, eventually, on_each_store,
};

use crate::kit::{
    PACK_AT_ONCE, UNARCHIVED, archiving, finished, metric, noise, until_archived, until_rows, verify,
};

on_each_store!(
    small_streams_share_an_object_and_a_large_one_has_its_own,
    verify_names_what_is_missing_or_damaged
);

async fn small_streams_share_an_object_and_a_large_one_has_its_own(setup: Setup) {
    let bucket = Bucket::start().await;
    let rules = "streams.rules = [{ glob = 'kept/*', archive_after = 'never' }, { glob = 'new/*', archive_after = '1h' }]";
    let mut server = archiving(setup, &bucket, rules).await;
    // Nothing is archived until all is packed, so that it all comes due together.
    server.restart_with(PACK_AT_ONCE).await;
    let large = noise(0, 5 << 20);
    finished(&server, "large", &large).await;
    join_all(["kept/a", "new/a"].map(|path| finished(&server, path, b"stays"))).await;
    for number in 0..20 {
        let answer = server.create(&format!("answers/{number}"), JSON).await;
        answer.append(json!([number, "token"]).to_string()).await;
    }
    until_rows(&server, "chunks", 0).await;
    assert_eq!(bucket.objects().await, []);

    server.restart_with(&format!("{AT_ONCE}{rules}")).await;
    until_rows(&server, UNARCHIVED, 2).await;
    let mut sizes = Vec::from_iter(bucket.objects().await.into_iter().map(|(_, size)| size));
    sizes.sort_unstable();
    assert!(matches!(sizes[..], [100..2000, 5_242_880..5_300_000]), "{sizes:?}");
    assert_eq!(metric(&server, r#"stored_bytes{age="objects"}"#).await, sizes.iter().sum::<u64>() as f64);

    for (number, query, expected) in [(3, "offset=-1", json!([3, "token"])), (4, "last=1", json!(["token"]))]
    {
        let reads = bucket.reads();
        assert_eq!(
            server.stream(&format!("answers/{number}"), JSON).get(query).await.expect(200).json(),
            expected
        );
        assert_eq!(bucket.reads(), reads + 1, "{query}");
    }
    let reads = bucket.reads();
    assert!(server.stream("large", BINARY).bytes().await == large);
    assert_eq!(bucket.reads(), reads + 4);

    let (source, fork) = (server.stream("answers/5", JSON), server.stream("fork", JSON));
    let start = source.get("offset=-1&limit=1").await.offset();
    fork.put()
        .header("stream-forked-from", source.path())
        .header("stream-fork-offset", start)
        .await
        .expect(201);
    fork.append("0").await;
    assert_eq!(fork.sse("-1").await.next_data().await.0.json(), json!([5, 0]));
}

async fn verify_names_what_is_missing_or_damaged(setup: Setup) {
    let bucket = Bucket::start().await;
    let mut server = archiving(setup, &bucket, "").await;
    let mut keys = Vec::new();
    for path in ["sound", "missing", "damaged"] {
        finished(&server, path, &noise(1, 100)).await;
        until_archived(&server).await;
        let (new, _) = bucket.objects().await.into_iter().find(|(key, _)| !keys.contains(key)).unwrap();
        keys.push(new);
    }
    server.nodes[0].stop().await;
    assert_eq!(verify(&bucket, &server).await, (0, "sound: 3 objects, 3 segments, 300 B of data\n".into()));

    let mut bytes = bucket.direct().get(&keys[2]).await.unwrap().bytes().await.unwrap().to_vec();
    bytes[50] ^= 1;
    bucket.direct().put(&keys[2], bytes.into()).await.unwrap();
    bucket.direct().rename(&keys[1], &"tests/0000000000000007.zst".into()).await.unwrap();
    let (code, report) = verify(&bucket, &server).await;
    assert!(
        code == 1 && report.contains("0000000000000007.zst (") && report.contains("sound: 1 objects"),
        "{report}"
    );

    server.nodes[0].restart().await;
    for (key, path) in keys[1..].iter().zip(["missing", "damaged"]) {
        let names_it = |text: &str| {
            text.lines().any(|line| line.contains(key.filename().unwrap()) && line.contains(path))
        };
        assert!(names_it(&report) && report.contains(&format!("bytes 0 to 100 of {path:?}")), "{report}");
        for query in ["offset=-1", "offset=-1&live=long-poll", "offset=-1&live=sse"] {
            assert!(names_it(
                &server.stream(path, BINARY).get(query).await.expect_error(503, "UNAVAILABLE").error().1
            ));
        }
        eventually("the log names it", async || names_it(&server.node(0).logs())).await;
    }
    assert_eq!(server.stream("sound", BINARY).bytes().await, noise(1, 100));
}

#[tokio::test]
async fn a_directory_serves_as_a_bucket_and_a_node_without_it_says_so() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("file://{}", directory.path().display());
    let server =
        Deployment::with_nodes(Setup::Postgres, Node::builder().flag("--archive-url", url).config(AT_ONCE))
            .await;
    let stream = server.create("log", TEXT).await;
    let tail = stream.append("old").await;
    until_archived(&server).await;
    assert_eq!(stream.text().await, "old");

    let other = Node::builder().database(server.database.as_ref().unwrap()).start().await;
    eventually("it says so", async || other.logs().contains("archived data, which this node cannot serve"))
        .await;
    assert!(stream.via(&other).get("offset=-1").await.expect(503).error().1.contains("no archive URL"));
    stream.via(&other).append("new").await;
    assert!(!server.node(0).logs().contains("cannot serve") && stream.tail().await > tail);
}

#[tokio::test]
async fn an_archive_that_cannot_work_stops_the_node_with_the_cause() {
    for (url, config, cause) in [
        ("file:///no/such/place", "", "there is no such directory"),
        ("file://relative/path", "", "is not a URL such as"),
        ("bucket/prefix", "", "is not a URL such as s3://"),
        ("http://127.0.0.1:9000/bucket", "", "AWS_ENDPOINT_URL"),
        ("s3://key:hidden@bucket", "", "takes no credentials"),
        ("file:///", "packing.after = 'never'", "only packed data is archived"),
        ("file:///", "archive.after = 'off'", "or \"never\""),
    ] {
        let refusal = Node::builder().flag("--archive-url", url).config(config).refusal().await;
        assert!(refusal.contains(cause) && !refusal.contains("hidden"), "{url}: {refusal}");
    }
}

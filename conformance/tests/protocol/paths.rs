//! Which paths name the same stream, and which name none.

use tailwater_conformance::{Deployment, Setup, TEXT, on_each_setup, on_each_store};

use crate::wire;

on_each_setup!(spellings_of_one_path_are_one_stream, different_paths_are_different_streams);
on_each_store!(malformed_paths_are_refused);

async fn spellings_of_one_path_are_one_stream(setup: Setup) {
    let server = Deployment::start(setup).await;
    let spellings = [
        ("a:b", "a%3Ab"),
        ("c/d", "c%2Fd"),
        ("two%20words", "two%20w%6frds"),
        ("%F0%9F%8C%8A", "%f0%9f%8c%8a"),
        ("1+1", "1%2B1"),
        ("what%3F%23%25", "wh%61t%3f%23%25"),
        ("it's;--", "it%27s%3B--"),
    ];
    for (n, (one, other)) in spellings.into_iter().enumerate() {
        let created = server.stream(one, TEXT).put().body(one).await.expect(201);
        let other = server.stream(other, TEXT);
        assert_eq!(other.text().await, one);

        let location = created.header("location").unwrap().strip_prefix(server.url()).unwrap();
        assert_eq!(server.get(location).await.expect(200).text(), one);

        let fork = server.stream(&format!("fork-{n}"), TEXT);
        fork.put().header("stream-forked-from", other.path()).await.expect(201);
        assert_eq!(fork.text().await, one);
    }
}

async fn different_paths_are_different_streams(setup: Setup) {
    let server = Deployment::start(setup).await;
    let longest = "%C3%A9".repeat(512);
    let paths = [
        "caf%C3%A9",
        "cafe%CC%81",
        "cafe",
        "CAFE",
        "cafe%20",
        "a/b",
        "a",
        "a%252Fb",
        "a%5Cb",
        "a%20b",
        "a+b",
        "a%0Ab",
        "...",
        "a/__ds",
        "__dsx",
        &longest,
    ];
    for path in paths {
        server.stream(path, TEXT).put().body(path.to_owned()).await.expect(201);
    }
    for path in paths {
        assert_eq!(server.stream(path, TEXT).text().await, path);
    }
}

async fn malformed_paths_are_refused(setup: Setup) {
    let server = Deployment::start(setup).await;
    let too_long = format!("{}x", "%C3%A9".repeat(512));
    let cases = [
        ("a%00b", "NUL"),
        ("a/../b", ".."),
        ("a/./b", ".."),
        ("a/%2E%2E/b", ".."),
        ("a%2F..%2Fb", ".."),
        ("..", ".."),
        ("a//b", "empty"),
        ("a%2F%2Fb", "empty"),
        ("a/", "empty"),
        ("/a", "empty"),
        ("%FF", "UTF-8"),
        ("%5F_ds/x", "reserved"),
        (&too_long, "1024"),
    ];
    for (path, cause) in cases {
        let target = format!("/v1/stream/{path}");
        let mut replies = vec![server.stream("fork", TEXT).put().header("stream-forked-from", &target).await];
        for method in ["PUT", "POST", "GET", "DELETE"] {
            let request = http::Request::builder().method(method).uri(&target).header("content-type", TEXT);
            replies.push(wire::send(&server, request, b"x").await);
        }
        for reply in replies {
            assert!(
                matches!(reply.status, 400 | 414) && reply.error().1.contains(cause),
                "{path}: {reply:?}"
            );
        }
    }
    for path in ["", "__ds", "__ds/x"] {
        let reply = server.stream(path, TEXT).put().await;
        assert!((400..500).contains(&reply.status), "{path}: {reply:?}");
        reply.error();
    }
    assert_eq!(server.rows("streams").await, 0);
}

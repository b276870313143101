//! Where keys and tokens come from, and how they are replaced.

use std::fs;

use tailwater_conformance::{Endpoint, Node, Port, TEXT, javascript, output_of, tailwater};

use crate::support::{Bearer, KEY, SECRET, claims, guarded, now, sign};

/// Whether the credential may read the stream `a`, which does not exist.
async fn is_accepted(server: &Endpoint, credential: &str) -> bool {
    let reply = server.get("/v1/stream/a").bearer(credential).await;
    assert!(matches!(reply.status, 401 | 404), "{reply:?}");
    reply.status == 404
}

#[tokio::test]
async fn the_command_prints_a_token_with_just_what_was_asked_for() {
    let config = "jwt_issuer = 'app'\njwt_audience = 'streams'";
    let server = guarded().config(config).start().await;
    let mut command = tailwater();
    command.args(["token", "--allow", "read,append", "--stream", "chat/42/**", "--ttl", "1h"]);
    command.args(["--jwt-issuer", "app", "--jwt-audience", "streams"]).env("TAILWATER_JWT_SECRET", SECRET);
    let (began, output) = (now(), output_of(command).await);
    let token = output.strip_suffix('\n').unwrap();

    let found: serde_json::Value = jsonwebtoken::dangerous::insecure_decode(token).unwrap().claims;
    assert_eq!(found["grants"], claims("chat/42/**", "read append")["grants"]);
    assert!((began + 3600..=now() + 3601).contains(&found["exp"].as_u64().unwrap()), "{found}");
    for (path, status) in [("chat/42", 204), ("chat/42/a/b", 204), ("chat/421", 403), ("chat", 403)] {
        let stream = server.stream(path, TEXT);
        stream.put().bearer(KEY).await.expect(201);
        stream.post("x").bearer(token).await.expect(status);
        stream.delete().bearer(token).await.expect(403);
    }
}

#[tokio::test]
async fn the_manuals_back_end_mints_a_token_for_one_stream() {
    let manual = include_str!("../../../docs/access.md");
    let example = manual.split("```js\n").nth(1).unwrap().split("```").next().unwrap();
    let mut node = javascript("--input-type=module");
    node.args(["--eval", &format!("{example} console.log(readToken('a'))")])
        .env("TAILWATER_JWT_SECRET", SECRET);
    let (token, server) = (output_of(node).await, guarded().start().await);
    assert!(is_accepted(&server, token.trim()).await);
    server.get("/v1/stream/b").bearer(token.trim()).await.expect(403);
}

#[test]
fn the_command_names_what_is_wrong() {
    for (arguments, cause) in [
        ("--allow read --stream a", "--jwt-secret"),
        ("--allow write --stream a --jwt-secret hunter2", "write"),
        ("--allow read --stream a* --jwt-secret hunter2", "whole segments"),
        ("--allow read --stream a --ttl 0s --jwt-secret hunter2", "--ttl"),
        ("--allow read --stream a --ttl 60 --jwt-secret hunter2", "unit"),
        ("--allow read --jwt-secret hunter2", "--stream"),
    ] {
        let output = tailwater().arg("token").args(arguments.split(' ')).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}");
        assert!(error.contains(cause) && !error.contains("hunter2"), "{arguments}: {error}");
    }
}

#[tokio::test]
async fn old_and_new_credentials_overlap_during_a_rotation() {
    const NEW_SECRET: &str = "the-next-secret-of-thirty-two-bytes";
    let new = || Node::builder().flag("--api-key", "new-key").flag("--jwt-secret", NEW_SECRET);
    let during = new().flag("--api-key", KEY).flag("--jwt-secret", SECRET).start().await;
    let by_variables = Node::builder()
        .env("TAILWATER_API_KEY", format!("new-key, {KEY}"))
        .env("TAILWATER_JWT_SECRET", format!("{NEW_SECRET},{SECRET}"));
    let (by_variables, after) = (by_variables.start().await, new().start().await);

    let mut command = tailwater();
    command.args("token --allow read --stream a --jwt-secret".split(' ')).args([
        NEW_SECRET,
        "--jwt-secret",
        SECRET,
    ]);
    let (new_token, old_token) = (output_of(command).await, sign(&claims("a", "read"), SECRET));
    for (credential, is_new) in
        [("new-key", true), (new_token.trim(), true), (KEY, false), (&old_token, false)]
    {
        assert!(is_accepted(&during, credential).await, "{credential}");
        assert!(is_accepted(&by_variables, credential).await, "{credential}");
        assert_eq!(is_accepted(&after, credential).await, is_new, "{credential}");
    }
}

#[tokio::test]
async fn a_key_file_works_however_windows_saved_it() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("keys.txt");
    let text = "\u{FEFF}first\r\n\r\n#retired\r\n  second \r\nthird";
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        fs::write(&file, bytes).unwrap();
        let server = Node::builder().flag("--api-key-file", &file).start().await;
        for (key, works) in
            [("first", true), ("second", true), ("third", true), ("#retired", false), ("", false)]
        {
            assert_eq!(is_accepted(&server, key).await, works, "{key:?}");
        }
    }
}

#[tokio::test]
async fn a_mistake_in_the_credentials_never_leaves_a_server_open() {
    let directory = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(directory.path().join(name), text).unwrap();
        Node::builder().flag("--api-key-file", directory.path().join(name))
    };
    for (node, cause) in [
        (file("empty", "\u{FEFF}# none yet\r\n"), "holds no API key"),
        (file("spaced", "hunter2 # mine"), "without spaces"),
        (Node::builder().flag("--api-key-file", directory.path().join("absent")), "cannot read"),
        (Node::builder().flag("--api-key", ""), "empty"),
        (Node::builder().flag("--jwt-secret", " "), "empty"),
        (Node::builder().flag("--jwt-issuer", "app"), "--jwt-secret"),
        (Node::builder().flag("--api-key", "hunter2").arg("--allow-anonymous"), "contradicts"),
    ] {
        let error = node.refusal().await;
        assert!(error.contains(cause) && !error.contains("hunter2"), "expected {cause} in: {error}");
    }
}

#[tokio::test]
async fn off_loopback_it_needs_credentials_or_a_gateway() {
    for address in ["0.0.0.0:0", "[::]:0"] {
        let error = Node::builder().flag("--listen", address).refusal().await;
        assert!(error.contains("--api-key") && error.contains("--allow-anonymous"), "{error}");
    }
    let anonymous = Node::builder().arg("--allow-anonymous");
    for (node, status) in [(guarded(), 401), (anonymous, 404)] {
        let port = Port::claim();
        let mut process = node.flag("--listen", format!("0.0.0.0:{}", port.address().port())).spawn();
        process.wait_until_ready(|process| process.stdout().contains("is listening on")).await;
        Endpoint::new(&format!("http://{}", port.address())).get("/v1/stream/a").await.expect(status);
    }
}

//! Which mode applies: the POST's header, then the PUT's, then the first matching rule, then the default.

use tailwater_conformance::{Deployment, Request, Setup, Stream, TEXT, on_each_store};

use crate::kit::{DURABILITY, read};

on_each_store!(
    the_strongest_choice_wins,
    the_first_rule_that_matches_the_decoded_path_wins,
    a_mode_is_fixed_at_creation,
    only_the_two_modes_are_accepted,
);

const CHOICES: [Option<&str>; 3] = [None, Some("durable"), Some("ephemeral")];

fn asking(request: Request, mode: Option<&str>) -> Request {
    match mode {
        Some(mode) => request.header(DURABILITY, mode),
        None => request,
    }
}

/// Appends, and checks the mode that is stated against what the store did with the message.
async fn check_append(server: &Deployment, stream: &Stream, asked: Option<&str>, expected: &str) {
    let (tail, rows) = (stream.tail().await, server.rows("chunks").await);
    asking(stream.post("x"), asked).await.expect(204).expect_header(DURABILITY, expected);
    assert_eq!(server.rows("chunks").await - rows, i64::from(expected == "durable"), "{}", stream.path());
    assert_eq!(read(stream, &tail).await.text(), "x");
}

async fn the_strongest_choice_wins(setup: Setup) {
    let rules =
        r#"rules = [{ glob = "durable/*", mode = "durable" }, { glob = "ephemeral/*", mode = "ephemeral" }]"#;
    for default in CHOICES {
        let line = default.map(|mode| format!("default_mode = {mode:?}")).unwrap_or_default();
        let server = Deployment::with_config(setup, &format!("[streams]\n{line}\n{rules}")).await;
        for (rule, put) in CHOICES.into_iter().flat_map(|rule| CHOICES.map(|put| (rule, put))) {
            let mode = put.or(rule).or(default).unwrap_or("durable");
            let stream =
                server.stream(&format!("{}/{}", rule.unwrap_or("none"), put.unwrap_or("none")), TEXT);
            asking(stream.put(), put).await.expect(201).expect_header(DURABILITY, mode);
            // The plain append comes last, to show that a header counts for its own append alone.
            for post in CHOICES.into_iter().rev() {
                check_append(&server, &stream, post, post.unwrap_or(mode)).await;
            }
            stream.head().await.expect(200).expect_header(DURABILITY, mode);
        }
    }
}

async fn the_first_rule_that_matches_the_decoded_path_wins(setup: Setup) {
    let config = r#"
        [streams]
        rules = [
            { name = "orders:kept", mode = "durable" },
            { regex = "^orders:", mode = "ephemeral" },
            { name = "orders:shadowed", mode = "durable" },
            { name = "café au lait", mode = "ephemeral" },
            { glob = "rooms/*/typing", mode = "ephemeral" },
            { glob = "presence/**", mode = "ephemeral" },
        ]"#;
    let server = Deployment::with_config(setup, config).await;
    for (path, mode) in [
        ("orders%3Akept", "durable"),
        ("orders:kept/more", "ephemeral"),
        ("orders:shadowed", "ephemeral"),
        ("old/orders:1", "durable"),
        ("caf%C3%A9%20au%20lait", "ephemeral"),
        ("rooms/1/typing", "ephemeral"),
        ("rooms%2F2%2Ftyping", "ephemeral"),
        ("rooms/1/2/typing", "durable"),
        ("presence", "ephemeral"),
        ("presence/a/b/c", "ephemeral"),
        ("presences", "durable"),
    ] {
        let created = server.stream(path, TEXT).put().await.expect(201);
        assert_eq!(created.header(DURABILITY), Some(mode), "{path}");
    }
}

async fn a_mode_is_fixed_at_creation(setup: Setup) {
    let config = |ephemeral: &str| format!("[[streams.rules]]\nname = {ephemeral:?}\nmode = \"ephemeral\"");
    let mut server = Deployment::with_config(setup, &config("cursors")).await;
    for path in ["orders", "cursors"] {
        server.stream(path, TEXT).put().body("first").await.expect(201);
    }
    assert_eq!(server.rows("chunks").await, 1, "the body of a PUT has the stream's mode");

    server.restart_with(&config("orders")).await;
    for (path, mode, other) in [("orders", "durable", "ephemeral"), ("cursors", "ephemeral", "durable")] {
        let stream = server.stream(path, TEXT);
        stream.put().await.expect(200).expect_header(DURABILITY, mode);
        stream.put().header(DURABILITY, mode).await.expect(200).expect_header(DURABILITY, mode);
        let conflict = stream.put().header(DURABILITY, other).await.expect_error(409, "STREAM_EXISTS");
        assert!(conflict.error().1.contains(mode), "{conflict:?}");
        check_append(&server, &stream, None, mode).await;
    }

    let again = server.stream("orders", TEXT);
    again.delete().await.expect(204);
    again.put().await.expect(201).expect_header(DURABILITY, "ephemeral");
}

async fn only_the_two_modes_are_accepted(setup: Setup) {
    let server = Deployment::start(setup).await;
    let (stream, missing) = (server.create("a", TEXT).await, server.stream("b", TEXT));
    let tail = stream.tail().await;
    for value in ["true", "volatile", "ephemera", "durable, ephemeral"] {
        for request in [stream.post("x"), stream.put(), missing.put()] {
            let message = request.header(DURABILITY, value).await.expect(400).error().1;
            assert!(message.to_lowercase().contains(DURABILITY), "{message}");
        }
    }
    stream.post("x").header(DURABILITY, "durable").header(DURABILITY, "ephemeral").await.expect(400);
    assert_eq!(stream.tail().await, tail);
    missing.head().await.expect(404);
}

#[tokio::test]
async fn words_in_the_file_may_have_any_letter_case() {
    let config = "log_format = 'JSON'\n[streams]\ndefault_mode = 'EPHEMERAL'\nrules = [{ name = 'kept', mode = 'Durable' }]";
    let server = Deployment::with_config(Setup::Sqlite, config).await;
    for (path, mode) in [("kept", "durable"), ("other", "ephemeral")] {
        server.stream(path, TEXT).put().await.expect(201).expect_header("stream-durability", mode);
    }
}

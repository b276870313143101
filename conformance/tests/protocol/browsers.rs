//! CORS, the security headers, and a real browser.

use http::Method;
use tailwater_conformance::{Deployment, Reply, Setup, TEXT, javascript, output_of};

const ORIGIN: &str = "http://localhost:5173";

const REQUEST_HEADERS: &str = "authorization content-type if-match if-none-match last-event-id producer-epoch \
    producer-id producer-seq stream-closed stream-durability stream-expires-at stream-fork-offset \
    stream-fork-sub-offset stream-forked-from stream-seq stream-ttl";

const RESPONSE_HEADERS: &str = "etag location producer-epoch producer-expected-seq producer-max-age \
    producer-received-seq producer-seq retry-after stream-closed stream-cursor stream-durability \
    stream-expires-at stream-fork-source stream-gap stream-next-offset stream-sse-data-encoding stream-start-offset stream-ttl \
    stream-up-to-date";

#[track_caller]
fn assert_lists(reply: &Reply, header: &str, names: &str) {
    let listed: Vec<_> = reply.header(header).unwrap_or_default().split(',').map(str::trim).collect();
    for name in names.split_whitespace() {
        assert!(
            listed.iter().any(|item| item.eq_ignore_ascii_case(name)),
            "{header} lacks {name}: {reply:?}"
        );
    }
}

#[track_caller]
fn assert_allows_origin(reply: &Reply) {
    assert!(matches!(reply.header("access-control-allow-origin"), Some(ORIGIN | "*")), "{reply:?}");
}

#[tokio::test]
async fn cors_covers_every_header_of_the_protocol() {
    let server = Deployment::start(Setup::Sqlite).await;
    let stream = server.create("log", TEXT).await;
    let preflight = |origin| {
        let request = stream.request(Method::OPTIONS).header("origin", origin);
        request.header("access-control-request-method", "POST")
    };

    let own = preflight(ORIGIN).await;
    assert_allows_origin(&own);
    assert_lists(&own, "access-control-allow-headers", REQUEST_HEADERS);
    assert_lists(&own, "access-control-allow-methods", "GET HEAD PUT POST DELETE");
    assert_lists(
        &preflight("https://foreign.example").await,
        "access-control-allow-headers",
        REQUEST_HEADERS,
    );

    for request in [stream.get("offset=-1"), stream.post("x"), stream.get("offset=nonsense")] {
        let reply = request.header("origin", ORIGIN).await;
        assert_allows_origin(&reply);
        assert_lists(&reply, "access-control-expose-headers", RESPONSE_HEADERS);
    }
}

#[tokio::test]
async fn stream_contents_are_sandboxed_in_every_read_mode() {
    let server = Deployment::start(Setup::Sqlite).await;
    for content_type in ["text/html", "image/svg+xml"] {
        let stream = server.create(content_type, content_type).await;
        stream.append("<script>alert(1)</script>").await;
        for reply in [stream.get("").await, stream.long_poll("-1").await] {
            let policy = reply.header("content-security-policy").unwrap_or_default();
            assert!(policy.split(';').any(|directive| directive.trim() == "sandbox"), "{reply:?}");
            reply.expect(200).expect_header("x-content-type-options", "nosniff");
        }
    }
}

#[tokio::test]
async fn chromium_runs_no_script_from_a_stream_and_its_event_source_resumes() {
    let server = Deployment::with_config(Setup::Cluster, r#"sse_max_age = "300ms""#).await;
    let mut script = javascript("clients/browser.js");
    script.arg(server.url());
    assert_eq!(output_of(script).await, "ok\n");
}

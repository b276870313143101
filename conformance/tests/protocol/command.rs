//! `tailwater serve`: its settings, what it prints, and what it speaks.

use std::net::TcpListener;

use tailwater_conformance::{
    Database, Deployment, Endpoint, Node, NodeBuilder, Port, Setup, TEXT, on_each_store,
};
use url::Url;

on_each_store!(it_prints_one_line_and_answers_health_checks, it_speaks_cleartext_http2);

/// Stderr of a node that must refuse to start: one line, with all of `causes` in it.
pub async fn expect_refusal(node: NodeBuilder, causes: &[&str]) -> String {
    let error = node.refusal().await;
    assert_eq!(error.lines().count(), 1, "{error}");
    assert!(causes.iter().all(|cause| error.contains(cause)), "expected {causes:?} in: {error}");
    error
}

async fn it_prints_one_line_and_answers_health_checks(setup: Setup) {
    let mut server = Deployment::start(setup).await;
    server.get("/healthz").await.expect(200);
    server.get("/readyz").await.expect(200);
    server.nodes[0].stop().await;

    let (line, logs) = (server.node(0).stdout(), server.node(0).logs());
    assert_eq!(line.lines().count(), 1, "{line}");
    assert!(line.starts_with(&format!("tailwater is listening on {} (store: ", server.url())), "{line}");
    match &server.database {
        Some(database) => {
            let url = Url::parse(database.url()).unwrap();
            assert!(line.contains(database.name()), "{line}");
            assert!(!format!("{line}{logs}").contains(url.password().unwrap()), "{line}{logs}");
        }
        None => assert!(line.contains("tailwater-data"), "{line}"),
    }
}

async fn it_speaks_cleartext_http2(setup: Setup) {
    let server = Deployment::start(setup).await;
    let url = server.stream("log", TEXT).url();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).http2_prior_knowledge();
    let client = client.build().unwrap();

    let created = client.put(&url).header("content-type", TEXT).send().await.unwrap();
    assert_eq!((created.status().as_u16(), created.version()), (201, http::Version::HTTP_2));
    assert_eq!(created.headers()["location"], url);

    // Both share one connection.
    let live = client.get(format!("{url}?offset=-1&live=sse")).send().await.unwrap();
    let append = client.post(&url).header("content-type", TEXT).header("stream-closed", "true").body("hello");
    assert_eq!(append.send().await.unwrap().status(), 204);
    assert!(live.text().await.unwrap().contains("data:hello\n"));
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = Node::builder().config(r#"public_url = "https://file.example/streams/""#);
    let variable = file.clone().env("TAILWATER_PUBLIC_URL", "https://variable.example");
    let flag = variable.clone().flag("--public-url", "https://flag.example");
    for (node, base) in
        [(file, "file.example/streams"), (variable, "variable.example"), (flag, "flag.example")]
    {
        let created = node.start().await.stream("log", TEXT).put().await.expect(201);
        created.expect_header("location", &format!("https://{base}/v1/stream/log"));
    }
}

#[tokio::test]
async fn each_flag_is_also_a_variable_and_a_key() {
    let database = Database::fresh().await;
    let dir = tempfile::tempdir().unwrap();
    let stores = [("database_url", database.url(), database.name()), ("data_dir", "elsewhere", "elsewhere")];
    for (store_key, store, shown) in stores {
        let port = Port::claim();
        let address = port.address().to_string();
        let settings = [("listen", &*address), ("long_poll_timeout", "10ms"), (store_key, store)];

        let variables = settings.iter().fold(Node::builder(), |node, (key, value)| {
            node.env(&format!("TAILWATER_{}", key.to_uppercase()), value)
        });
        let file = dir.path().join("settings.toml");
        std::fs::write(&file, settings.map(|(key, value)| format!("{key} = {value:?}\n")).concat()).unwrap();

        for node in [variables, Node::builder().env("TAILWATER_CONFIG", &file)] {
            let mut process = node.spawn();
            process.wait_until_ready(|process| process.stdout().ends_with('\n')).await;
            assert!(process.stdout().contains(shown), "{}", process.stdout());
            let stream = Endpoint::new(&format!("http://{address}")).stream("log", TEXT);
            stream.put().await;
            let poll = tokio::time::timeout(std::time::Duration::from_secs(15), stream.long_poll("now"));
            poll.await.expect("the default long-poll timeout applies").expect(204);
        }
    }
}

#[tokio::test]
async fn database_url_counts_only_when_no_store_is_named() {
    let database = Database::fresh().await;
    let ambient = Node::builder().env("DATABASE_URL", database.url());
    assert!(ambient.clone().start().await.stdout().contains(database.name()));

    let named = [
        ambient.clone().flag("--data-dir", "named"),
        ambient.clone().env("TAILWATER_DATA_DIR", "named"),
        ambient.config(r#"data_dir = "named""#),
        // The two name one setting, the store, so the stronger source decides.
        Node::builder().env("TAILWATER_DATABASE_URL", database.url()).flag("--data-dir", "named"),
    ];
    for node in named {
        let line = node.start().await.stdout();
        assert!(line.contains("named") && !line.contains(database.name()), "{line}");
    }
}

#[tokio::test]
async fn a_wrong_setting_gets_one_line() {
    let flag = |name, value| Node::builder().flag(name, value);
    let file = |toml| Node::builder().config(toml);
    let cases: [(NodeBuilder, &[&str]); 11] = [
        (flag("--long-poll-timeout", "20"), &["long-poll-timeout", "20"]),
        (flag("--listen", "nonsense"), &["listen", "nonsense"]),
        (flag("--public-url", "no scheme"), &["public", "no scheme"]),
        (flag("--config", "missing.toml"), &["missing.toml"]),
        (flag("--data-dir", "/dev/null/data"), &["/dev/null/data"]),
        (
            flag("--data-dir", "data").flag("--database-url", "postgres://127.0.0.1:1/x"),
            &["data", "database"],
        ),
        (Node::builder().env("TAILWATER_LONG_POLL_TIMEOUT", "soon"), &["soon"]),
        (file("long_pol_timeout = \"1s\""), &["tailwater.toml", "long_pol_timeout"]),
        (file("[limits]\nmax_append_bytes = \"lots\""), &["tailwater.toml", "lots"]),
        (file("[limits]\npage_messages = 0"), &["page_messages"]),
        (file("listen = "), &["tailwater.toml"]),
    ];
    for (node, causes) in cases {
        expect_refusal(node, causes).await;
    }
}

#[tokio::test]
async fn a_taken_port_gets_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    expect_refusal(Node::builder().flag("--listen", &address), &[&address, "in use"]).await;
}

#[tokio::test]
async fn a_database_that_cannot_be_used_gets_one_line_with_no_password() {
    let database = Database::fresh().await;
    let good = Url::parse(database.url()).unwrap();
    let password = good.password().unwrap();
    let closed = Port::claim();
    let closed = closed.address().to_string();

    let cases = [
        (format!("postgres://app:{password}@{closed}/app"), &*closed),
        (format!("postgres://{closed}/app?user=app&password={password}"), "refused"),
        (database.url().replace(password, &format!("{password}x")), "authentication failed"),
        (database.url().replace(database.name(), "absent"), "does not exist"),
        (format!("postgres://app:{password}@127.0.0.1:port/app"), "URL"),
        (format!("mysql://app:{password}@{closed}/app"), "postgres://"),
    ];
    for (url, cause) in cases {
        let node = Node::builder().flag("--database-url", &url).config(r#"database_wait = "1s""#);
        let error = expect_refusal(node, &[cause]).await;
        assert!(!error.contains(password), "{error}");
    }

    // A TOML parser likes to quote the line that it could not read.
    let unclosed = Node::builder().config(&format!("database_url = \"{}", database.url()));
    let error = expect_refusal(unclosed, &["tailwater.toml"]).await;
    assert!(!error.contains(password), "{error}");
}

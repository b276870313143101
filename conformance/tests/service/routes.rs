//! Every route against every kind of credential.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::Method;
use serde_json::{Value, json};
use tailwater_conformance::{Endpoint, JSON, Reply, Request};

use crate::openapi::Description;
use crate::provider::{AUDIENCE, ISSUER, Key, Provider, user, with};
use crate::support::{Bearer, KEY, SECRET, claims, now, sign};

const PERMISSIONS: [&str; 5] = ["read", "append", "create", "delete", "admin"];
/// A provider's token names its place in one of these claims.
const GRANTS: &str = "access.grants = [
    { stream = '{sub}/**', allow = ['read', 'append', 'create'] },
    { stream = '{org.admin_of}/**', allow = ['read', 'append', 'create', 'delete', 'admin'] },
]";

const SUBSCRIPTION: &str = "/v1/stream/__ds/subscriptions/{}";
const TERMS: &str = r#"{"type":"pull-wake","pattern":"t/{}","wake_stream":"t/wakes"}"#;
const CLAIM: &str = r#"{"worker":"w"}"#;

#[derive(Debug, Clone, Copy)]
enum Need {
    Nothing,
    AnyCredential,
    /// All of these, on the streams under `t/`.
    Grants(&'static [&'static str]),
    /// This, on any streams.
    Somewhere(&'static str),
    Everywhere(&'static str),
    /// That of the subscription's current wake, which no credential here is.
    WakeToken,
}

struct Route {
    method: Method,
    /// `{}` is a name that each credential gets for itself. The stream `t/{}` exists, and so does a
    /// subscription `{}` to it, with work pending.
    target: &'static str,
    headers: &'static [(&'static str, &'static str)],
    body: &'static str,
    need: Need,
    success: u16,
}

fn routes() -> Vec<Route> {
    use Method as M;
    use Need::*;
    let route =
        |method, target, need, success| Route { method, target, headers: &[], body: "", need, success };
    let stream = "/v1/stream/t/{}";
    let (read, append) = (Grants(&["read"]), Grants(&["append"]));
    let producer = &[("producer-id", "p"), ("producer-epoch", "0"), ("producer-seq", "0")];
    let preflight = &[("origin", "https://app.example"), ("access-control-request-method", "POST")];
    let (admin, progress) = (Grants(&["admin"]), r#"{"wake_id":"w","generation":1,"done":true}"#);
    let post = |target, body, need, success| Route { body, ..route(M::POST, target, need, success) };
    vec![
        route(M::GET, "/healthz", Nothing, 200),
        route(M::GET, "/readyz", Nothing, 200),
        route(M::GET, "/openapi.json", Nothing, 200),
        route(M::GET, "/", Nothing, 200),
        route(M::GET, "/ui", Nothing, 200),
        route(M::GET, "/ui/", Nothing, 200),
        route(M::GET, "/ui/main.js", Nothing, 200),
        Route { headers: preflight, ..route(M::OPTIONS, stream, Nothing, 200) },
        route(M::GET, "/metrics", Everywhere("admin"), 200),
        route(M::GET, "/v1/streams", AnyCredential, 200),
        route(M::GET, "/v1/usage?prefix=t/", read, 200),
        route(M::GET, "/v1/usage?prefix=t", Everywhere("read"), 200),
        route(M::GET, "/v1/usage", Everywhere("read"), 200),
        route(M::GET, "/v1/erasures?prefix=t/", Grants(&["delete"]), 200),
        route(M::DELETE, "/v1/streams?prefix=t/{}/", Grants(&["delete"]), 202),
        route(M::DELETE, "/v1/streams?prefix=t/{}/&forks=delete", Everywhere("delete"), 202),
        route(M::GET, "/v1/stream/__ds/subscriptions", Somewhere("admin"), 200),
        route(M::HEAD, stream, read, 200),
        route(M::GET, stream, read, 200),
        route(M::GET, "/v1/stream/t/{}?offset=-1&live=long-poll", read, 200),
        route(M::GET, "/v1/stream/t/{}?offset=-1&live=sse", read, 200),
        Route { body: "2", ..route(M::POST, stream, append, 204) },
        Route { body: "2", headers: producer, ..route(M::POST, stream, append, 200) },
        Route { headers: &[("stream-closed", "true")], ..route(M::POST, stream, append, 204) },
        route(M::PUT, stream, Grants(&["create"]), 200),
        route(M::PUT, "/v1/stream/t/{}/new", Grants(&["create"]), 201),
        Route {
            headers: &[("stream-forked-from", "/v1/stream/t/{}")],
            ..route(M::PUT, "/v1/stream/t/{}/fork", Grants(&["create", "read"]), 201)
        },
        route(M::DELETE, stream, Grants(&["delete"]), 204),
        route(M::GET, "/v1/stream/__ds/jwks.json", Nothing, 200),
        post("/v1/stream/__ds/keys/rotate", "", Everywhere("admin"), 200),
        Route { body: TERMS, ..route(M::PUT, "/v1/stream/__ds/subscriptions/{}-new", admin, 201) },
        route(M::GET, SUBSCRIPTION, admin, 200),
        route(M::DELETE, SUBSCRIPTION, admin, 204),
        post("/v1/stream/__ds/subscriptions/{}/streams", r#"{"streams":["t/more"]}"#, admin, 204),
        route(M::DELETE, "/v1/stream/__ds/subscriptions/{}/streams/t/more", admin, 204),
        post("/v1/stream/__ds/subscriptions/{}/claim", CLAIM, admin, 200),
        post("/v1/stream/__ds/subscriptions/{}/ack", progress, WakeToken, 200),
        post("/v1/stream/__ds/subscriptions/{}/callback", progress, WakeToken, 200),
        post("/v1/stream/__ds/subscriptions/{}/release", progress, WakeToken, 204),
    ]
}

#[derive(Debug, Clone)]
enum Holds {
    Nothing,
    SomethingBad,
    Key,
    Token { stream: &'static str, allow: String },
}

#[derive(Debug, Clone)]
struct Credential {
    holds: Holds,
    text: String,
    /// What comes before it in `Authorization`. `None` puts it in the query.
    scheme: Option<&'static str>,
}

fn credentials(other_wake: String, keys: &[Key; 3]) -> Vec<Credential> {
    let all = PERMISSIONS.join(" ");
    let full = |stream, allow: &str| {
        let mut claims = claims(stream, allow);
        (claims["iss"], claims["aud"]) = (ISSUER.into(), AUDIENCE.into());
        claims
    };
    let changed = |name: &str, value: Value| {
        let mut claims = full("**", &all);
        claims[name] = value;
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        sign(&claims, SECRET)
    };
    let encoded = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let modest = sign(&full("elsewhere", "read"), SECRET);
    let [header, _, signature] = modest.split('.').collect::<Vec<_>>()[..] else { panic!("not a JWT") };
    let bad = [
        format!("{KEY}x"),
        KEY[..KEY.len() - 1].to_owned(),
        SECRET.to_owned(),
        other_wake,
        sign(&full("**", &all), "another-secret-of-thirty-two-bytes"),
        format!("{header}.{}.{signature}", encoded(full("**", &all))),
        format!("{}.{}.", encoded(json!({ "alg": "none" })), encoded(full("**", &all))),
        changed("exp", (now() - 1).into()),
        changed("exp", Value::Null),
        changed("exp", "never".into()),
        changed("nbf", (now() + 1800).into()),
        changed("iss", "https://other.example".into()),
        changed("iss", Value::Null),
        changed("aud", "other".into()),
        changed("aud", Value::Null),
        changed("grants", json!([{ "stream": "t*", "allow": ["read"] }])),
        changed("grants", json!([{ "stream": "**", "allow": ["everything"] }])),
        keys[0].sign(&with(user("t"), json!({ "exp": now() - 1 }))),
        keys[1].sign(&with(user("t"), json!({ "iss": "https://other.example" }))),
        keys[2].sign(&with(user("t"), json!({ "aud": "other" }))),
        Key::new(keys[1].id, keys[1].algorithm).sign(&user("t")),
        keys[1].sign_under(&json!({ "alg": keys[1].algorithm, "kid": keys[0].id }), &user("t")),
    ];

    let mut scopes =
        vec![("**", all.clone()), ("**", "admin".into()), ("**", "read append create delete".into())];
    scopes.extend([("t/**", "create read".into()), ("t/**", String::new()), ("elsewhere/**", all.clone())]);
    scopes.extend(PERMISSIONS.map(|permission| ("t/**", permission.to_owned())));
    let tokens = scopes.into_iter().map(|(stream, allow)| {
        let text = sign(&full(stream, &allow), SECRET);
        (Holds::Token { stream, allow }, text)
    });
    let admin_of = |place| with(user("nobody"), json!({ "org": { "admin_of": place } }));
    let provided = [
        ("t/**", "read append create", keys[0].sign(&user("t"))),
        ("t/**", "read append create", keys[1].sign(&with(user("t"), full("**", &all)))),
        ("t/**", &all, keys[2].sign(&admin_of("t"))),
        ("elsewhere/**", &all, keys[0].sign(&admin_of("**"))),
    ];
    let provided = provided.map(|(stream, allow, text)| (Holds::Token { stream, allow: allow.into() }, text));
    let texts = tokens
        .chain(provided)
        .chain([(Holds::Key, KEY.into())])
        .chain(bad.map(|text| (Holds::SomethingBad, text)));
    let both_ways = texts.flat_map(|(holds, text)| {
        [Some("Bearer"), None].map(|scheme| Credential { holds: holds.clone(), text: text.clone(), scheme })
    });
    let others = [
        Credential { holds: Holds::Nothing, text: String::new(), scheme: None },
        Credential { holds: Holds::Key, text: KEY.into(), scheme: Some("bearer") },
        Credential { holds: Holds::SomethingBad, text: KEY.into(), scheme: Some("Basic") },
    ];
    both_ways.chain(others).collect()
}

/// What `docs/access.md` promises.
fn expected(route: &Route, credential: &Credential) -> u16 {
    let is_read = matches!(route.method, Method::GET | Method::HEAD);
    let is_granted = match (route.need, &credential.holds) {
        (Need::Nothing, _) => true,
        (Need::WakeToken, _) | (_, Holds::Nothing | Holds::SomethingBad) => return 401,
        _ if credential.scheme.is_none() && !is_read => return 401,
        (Need::AnyCredential, _) | (_, Holds::Key) => true,
        (Need::Somewhere(needed), Holds::Token { allow, .. }) => allow.contains(needed),
        (Need::Everywhere(needed), Holds::Token { stream, allow }) => {
            *stream == "**" && allow.contains(needed)
        }
        (Need::Grants(needed), Holds::Token { stream, allow }) => {
            *stream != "elsewhere/**" && needed.iter().all(|permission| allow.contains(permission))
        }
    };
    match is_granted {
        true => route.success,
        false if route.headers.iter().any(|(name, _)| *name == "producer-id") => 401,
        // An administrator of other streams is answered as if the subscription did not exist.
        false
            if is_stranger(credential)
                && route.target.starts_with(SUBSCRIPTION)
                && route.method != Method::PUT =>
        {
            if (&route.method, route.target) == (&Method::DELETE, SUBSCRIPTION) { 204 } else { 404 }
        }
        false => 403,
    }
}

fn is_stranger(credential: &Credential) -> bool {
    matches!(credential.holds, Holds::Token { stream: "elsewhere/**", .. })
}

fn request(server: &Endpoint, route: &Route, name: &str, credential: &Credential) -> Request {
    let mut target = route.target.replace("{}", name);
    if credential.scheme.is_none() && !credential.text.is_empty() {
        target +=
            &format!("{}access_token={}", if target.contains('?') { '&' } else { '?' }, credential.text);
    }
    let mut request = server.request(route.method.clone(), &target).header("content-type", JSON);
    for (header, value) in route.headers {
        request = request.header(header, value.replace("{}", name));
    }
    if let Some(scheme) = credential.scheme {
        request = request.header("authorization", format!("{scheme} {}", credential.text));
    }
    request.body(route.body.replace("{}", name))
}

/// Without the body of an event stream, which does not end.
async fn send(request: Request) -> Reply {
    let response = request.open().await.unwrap();
    let (status, mut headers) = (response.status().as_u16(), response.headers().clone());
    let is_endless = headers.get("content-type").is_some_and(|kind| kind == "text/event-stream");
    let body = if is_endless { Default::default() } else { response.bytes().await.unwrap() };
    headers.remove("date");
    headers.remove("x-request-id");
    Reply { status, headers, body }
}

async fn prepare(server: &Endpoint, name: &str) {
    let subscribe = server.request(Method::PUT, &SUBSCRIPTION.replace("{}", name));
    subscribe.bearer(KEY).body(TERMS.replace("{}", name)).await.expect(201);
    for path in [format!("t/{name}"), format!("t/{name}/below")] {
        server.stream(&path, JSON).put().bearer(KEY).body("1").await.expect(201);
    }
}

/// All that a request could have changed.
async fn state(server: &Endpoint, name: &str) -> Value {
    let get = async |target: String| server.get(&target).bearer(KEY).await;
    let streams = get(format!("/v1/streams?prefix=t/{name}")).await.expect(200).json();
    let subscription = get(SUBSCRIPTION.replace("{}", name)).await.expect(200).json();
    let new = get(SUBSCRIPTION.replace("{}", &format!("{name}-new"))).await.status;
    let erasure = get(format!("/v1/erasures?prefix=t/{name}/")).await.expect(200).json();
    json!([
        streams,
        erasure,
        subscription["holder"],
        subscription["streams"].to_string().contains("t/more"),
        new
    ])
}

/// The next test shows that each row is served, and who may call it.
#[test]
fn the_table_has_exactly_the_operations_of_the_openapi_description() {
    let (description, mut found) = (Description::load(), BTreeSet::new());
    for route in routes().iter().filter(|route| route.method != Method::OPTIONS) {
        let (method, path) = (&route.method, description.path_of(route.target));
        let operation = description.operation(method, path);
        assert!(operation.is_object(), "{method} {path} is not described");
        found.insert((path, method.to_string()));

        // The client follows redirects.
        let has = |status: u16| operation["responses"].get(status.to_string()).is_some();
        assert!(has(route.success) || has(307), "{method} {path} lacks {}", route.success);
        let is_open = matches!(route.need, Need::Nothing);
        assert_eq!(operation["security"] == json!([]), is_open, "{method} {path}");
        assert!(is_open || (has(401) && has(403)), "{method} {path} lacks a refusal");
        let takes_query_token = operation["security"].to_string().contains("accessToken");
        assert_eq!(takes_query_token, !is_open && method.is_safe(), "{method} {path}");
    }
    assert_eq!(found, description.operations().map(|(path, method)| (path, method.to_string())).collect());
}

#[tokio::test]
async fn every_route_against_every_kind_of_credential() {
    let keys = [Key::new("r", "RS256"), Key::new("e", "ES256"), Key::new("o", "EdDSA")];
    let provider = Provider::start(&keys.each_ref()).await;
    let node = provider.node().flag("--api-key", KEY).flag("--jwt-secret", SECRET).config(GRANTS);
    let mut server = node.flag("--log-level", "debug").start().await;
    server.stream("t/wakes", JSON).put().bearer(KEY).await.expect(201);
    prepare(&server, "other").await;
    let claim = server.request(Method::POST, "/v1/stream/__ds/subscriptions/other/claim").body(CLAIM);
    let other_wake = claim.bearer(KEY).await.expect(200).json()["token"].as_str().unwrap().to_owned();
    let (credentials, mut said) = (credentials(other_wake, &keys), String::new());
    for (row, route) in routes().iter().enumerate() {
        // Refusals change nothing, so they can share one name.
        let shared = format!("r{row}-refused");
        prepare(&server, &shared).await;
        let before = state(&server, &shared).await;
        for (column, credential) in credentials.iter().enumerate() {
            let expected = expected(route, credential);
            let is_refused = expected != route.success || (expected == 204 && is_stranger(credential));
            let mut name = shared.clone();
            if !is_refused && !route.method.is_safe() {
                name = format!("r{row}-c{column}");
                prepare(&server, &name).await;
            }
            let reply = send(request(&server, route, &name, credential)).await;
            let cell = format!("{} {} with {credential:?}: {reply:?}", route.method, route.target);
            assert_eq!(reply.status, expected, "{cell}");
            said += &format!("{:?}{}", reply.headers, String::from_utf8_lossy(&reply.body));
            if is_refused {
                assert_eq!(reply.header("www-authenticate"), (expected == 401).then_some("Bearer"), "{cell}");
                let absent = send(request(&server, route, "absent", credential)).await;
                assert_eq!(
                    (absent.status, absent.headers, absent.body),
                    (expected, reply.headers, reply.body)
                );
            } else if route.method == Method::GET && !matches!(route.need, Need::Nothing) {
                let caching = reply.header("cache-control").unwrap_or_default();
                assert!(caching.starts_with("private") || caching == "no-store", "{cell}");
            }
        }
        assert_eq!(state(&server, &shared).await, before, "{} {}", route.method, route.target);
    }

    said += server.get("/metrics").bearer(KEY).await.expect(200).text();
    server.stop().await;
    assert!(server.logs().contains("/v1/stream/t/absent"), "requests were not logged");
    said += &(server.logs() + &server.stdout());
    for part in credentials.iter().flat_map(|credential| credential.text.split('.')) {
        assert!(part.len() < 8 || !said.contains(part), "{part} was given away");
    }
}

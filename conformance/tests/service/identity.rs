//! Tokens from an identity provider, the grants that the file gives them, and SIGHUP.

use std::time::Duration;

use futures_util::future::join_all;
use jsonwebtoken::{EncodingKey, Header};
use serde_json::{Value, json};
use tailwater_conformance::{Endpoint, Nginx, Node, Reply, TEXT, eventually};

use crate::provider::{AUDIENCE, ISSUER, Key, Provider, user, with};
use crate::support::{Bearer, KEY, SECRET, claims, now, sign};

const GRANTS: &str = "[[access.grants]]\nstream = 'users/{sub}/**'\nallow = ['create', 'append', 'read']\n";

/// 404 if the token may read there.
async fn look(server: &Endpoint, path: &str, token: &str) -> Reply {
    server.stream(path, TEXT).get("").bearer(token).await
}

async fn as_ann(server: &Endpoint, key: &Key) -> Reply {
    look(server, "users/ann/chat", &key.sign(&user("ann"))).await
}

#[track_caller]
fn expect_cause(reply: Reply, cause: &str) {
    assert!(reply.expect_error(401, "UNAUTHORIZED").error().1.contains(cause), "no {cause:?}");
}

#[tokio::test]
async fn the_tokens_of_common_providers_get_the_grants_of_the_file() {
    let [rsa, ec, for_encryption] =
        [("r", "RS256"), ("e", "ES256"), ("x", "RS256")].map(|(id, alg)| Key::new(id, alg));
    let provider = Provider::start(&[]).await;
    provider.publish([
        with(for_encryption.jwk(), json!({ "use": "enc", "alg": "RSA-OAEP" })),
        json!({ "kty": "future", "kid": 7 }),
        with(
            rsa.jwk(),
            json!({ "use": "sig", "alg": "RS256", "x5c": ["MIID"], "x5t": "a", "x5t#S256": "b" }),
        ),
        with(ec.jwk(), json!({ "use": "sig", "alg": "ES256", "key_ops": ["verify"], "ext": true })),
    ]);
    let grants = ["sub", "https://app.example/org", "o.id", "app_metadata.team"]
        .map(|claim| format!("[[access.grants]]\nstream = 'of/{{{claim}}}/**'\nallow = 'READ'\n"));
    let server = provider.node().config(&grants.concat()).start().await;

    let header = |key: &Key, more| with(json!({ "alg": key.algorithm, "kid": key.id }), more);
    let auth0 =
        json!({ "aud": [AUDIENCE, "https://app.example/userinfo"], "https://app.example/org": "acme" });
    let clerk =
        json!({ "azp": "https://app.example", "nbf": now(), "fva": [7, -1], "o": { "id": "org_1" }, "v": 2 });
    let supabase =
        json!({ "app_metadata": { "team": "red" }, "amr": [{ "method": "otp" }], "is_anonymous": false });
    let keycloak =
        json!({ "aud": ["account", AUDIENCE], "typ": "Bearer", "realm_access": { "roles": ["a"] } });
    for (key, more, sub, shape, own) in [
        (&rsa, json!({ "typ": "at+jwt" }), "auth0|65f1", auth0, "acme"),
        (&rsa, json!({ "typ": "JWT", "cat": "cl_B7d4", "oiat": now() }), "user_2ab", clerk, "org_1"),
        (&ec, json!({ "typ": "JWT" }), "123e4567-e89b", supabase, "red"),
        (&rsa, json!({ "typ": "JWT" }), "f:1c:ann", keycloak, "f:1c:ann"),
    ] {
        let token = key.sign_under(&header(key, more), &with(user(sub), shape));
        for (name, status) in [(sub, 404), (own, 404), ("another", 403)] {
            look(&server, &format!("of/{name}/chat"), &token).await.expect(status);
        }
    }
    expect_cause(as_ann(&server, &for_encryption).await, "(kid) is not among");
}

#[tokio::test]
async fn a_claim_grants_only_its_own_segment() {
    let key = Key::new("k", "EdDSA");
    let provider = Provider::start(&[&key]).await;
    let server = provider.node().flag("--jwt-secret", SECRET).config(GRANTS).start().await;
    let of = |sub: Value| key.sign(&with(user(sub), json!({})));
    for name in ["ann", "*"] {
        server.stream(&format!("users/{name}/chat"), TEXT).put().bearer(&of(name.into())).await.expect(201);
    }
    for sub in
        [json!("*"), json!("**"), json!(""), json!("ann/chat"), json!(null), json!(["ann"]), json!("an")]
    {
        let reply = look(&server, "users/ann/chat", &of(sub.clone())).await;
        assert!(matches!(reply.status, 401 | 403), "{sub}: {reply:?}");
    }
    let listed = server.get("/v1/streams").bearer(&of("*".into())).await.expect(200).json();
    assert_eq!(
        (&listed["streams"][0]["path"], &listed["streams"][1]),
        (&json!("users/*/chat"), &Value::Null)
    );

    let everything = with(user("bob"), claims("**", "read"));
    look(&server, "users/ann/chat", &key.sign(&everything)).await.expect(403);
    // Under the secret, a token has its own grants or else the file's, and never both.
    look(&server, "users/ann/chat", &sign(&user("ann"), SECRET)).await.expect(200);
    look(&server, "users/ann/chat", &sign(&with(user("ann"), claims("other", "read")), SECRET))
        .await
        .expect(403);
}

#[tokio::test]
async fn a_refusal_says_what_was_wrong() {
    let [rsa, ec, stranger] =
        [("r", "RS256"), ("e", "ES256"), ("r", "RS256")].map(|(id, alg)| Key::new(id, alg));
    let provider = Provider::start(&[&rsa, &ec]).await;
    let server = provider.node().config(GRANTS).start().await;
    let (ann, changed) = (user("ann"), |members| rsa.sign(&with(user("ann"), members)));
    let public_as_secret = EncodingKey::from_secret(rsa.public_bytes()).unwrap();
    let confused = Header { kid: Some("r".into()), ..Header::default() };
    for (token, cause) in [
        (changed(json!({ "exp": now() - 1 })), "has expired"),
        (changed(json!({ "exp": null })), "no expiry"),
        (changed(json!({ "nbf": now() + 1800 })), "not valid yet"),
        (changed(json!({ "iss": format!("{ISSUER}/") })), "issuer (iss) is not exactly"),
        (changed(json!({ "aud": ["account"] })), "does not include"),
        (changed(json!({ "aud": null })), "no audience"),
        (stranger.sign(&ann), "signature does not fit"),
        (ec.sign_under(&json!({ "alg": "ES256", "kid": "r" }), &ann), "not for its algorithm"),
        (rsa.sign_under(&json!({ "alg": "PS256", "kid": "r" }), &ann), "algorithm (alg) is not one of"),
        (rsa.sign_under(&json!({ "alg": "none" }), &ann), "nor a signed JWT"),
        (jsonwebtoken::encode(&confused, &ann, &public_as_secret).unwrap(), "has no --jwt-secret"),
    ] {
        expect_cause(look(&server, "users/ann/chat", &token).await, cause);
    }
    look(&server, "users/ann/chat", &ec.sign_under(&json!({ "alg": "ES256" }), &ann)).await.expect(404);

    let without = Node::builder().flag("--jwt-secret", SECRET).start().await;
    expect_cause(as_ann(&without, &rsa).await, "has no --jwks-url");
}

#[tokio::test]
async fn a_rotation_is_followed_and_unknown_keys_do_not_flood_the_provider() {
    let [old, new, unknown] = ["old", "new", "unknown"].map(|id| Key::new(id, "ES256"));
    let provider = Provider::start(&[&old]).await;
    let server = provider.node().config(GRANTS).start().await;
    as_ann(&server, &old).await.expect(404);
    provider.publish([new.jwk()]);
    as_ann(&server, &new).await.expect(404);

    let before = provider.asked_at().len();
    for reply in join_all((0..50).map(|n| as_ann(&server, [&old, &unknown][n % 2]))).await {
        expect_cause(reply, "(kid) is not among");
    }
    let asked_at = provider.asked_at();
    // They are 2 s apart, less any delay on the way.
    let allowed = 2
        + (asked_at[asked_at.len() - 1] - asked_at[before]).div_duration_f64(Duration::from_secs(2)) as usize;
    assert!((1..=allowed).contains(&(asked_at.len() - before)), "{asked_at:?}");
    as_ann(&server, &new).await.expect(404);
    assert_eq!(provider.asked_at().len(), asked_at.len(), "a known key is not asked for");
}

#[tokio::test]
async fn keys_are_kept_while_the_provider_is_slow_or_answers_nonsense() {
    let [old, new] = ["old", "new"].map(|id| Key::new(id, "EdDSA"));
    let huge = json!({ "keys": [new.jwk()], "padding": " ".repeat(1 << 20) }).to_string();
    let secret = json!({ "keys": [{ "kty": "oct", "kid": "new", "k": "c2VjcmV0" }] }).to_string();
    let troubles = [
        (None, "did not answer in time"),
        (Some((500, "")), "it answered 500"),
        (Some((302, "")), "it answered 302"),
        (Some((200, "<html>")), "is not JSON"),
        (Some((200, "{}")), "has no keys"),
        (Some((200, &*secret)), "no key for RS256"),
        (Some((200, &*huge)), "length limit"),
    ];
    let endure = async |(answer, cause): (Option<(u16, &str)>, &str)| {
        let provider = Provider::start(&[&old]).await;
        let server = provider.node().config(GRANTS).start().await;
        as_ann(&server, &old).await.expect(404);
        answer.map_or_else(|| provider.hang(), |(status, body)| provider.answer(status, body));
        let meanwhile = async {
            eventually("the provider is asked", async || provider.asked_at().len() > 1).await;
            as_ann(&server, &old).await.expect(404);
        };
        tokio::join!(as_ann(&server, &new), meanwhile).0.expect_error(503, "UNAVAILABLE");
        eventually("the log has the cause", async || server.logs().contains(cause)).await;
        assert!(server.reload(GRANTS).await.contains("again"));
        as_ann(&server, &old).await.expect(404);
        provider.publish([old.jwk(), new.jwk()]);
        eventually("the new key is taken", async || as_ann(&server, &new).await.status == 404).await;
    };
    join_all(troubles.map(endure)).await;
}

#[tokio::test]
async fn over_https_the_providers_certificate_must_be_trusted() {
    let key = Key::new("k", "EdDSA");
    let provider = Provider::start(&[&key]).await;
    let (nginx, url) = Nginx::with_tls([provider.address]).await;
    let node = Node::builder().flag("--jwt-issuer", ISSUER).flag("--jwt-audience", AUDIENCE).config(GRANTS);
    let node = node.flag("--jwks-url", format!("{url}/jwks.json"));
    as_ann(&*node.clone().env("SSL_CERT_FILE", nginx.certificate()).start().await, &key).await.expect(404);
    as_ann(&*node.start().await, &key).await.expect(503);
}

#[tokio::test]
async fn settings_that_cannot_be_safe_stop_the_node() {
    let named = "jwt_issuer = 'i'\njwt_audience = 'a'\n";
    let grant = |text| format!("jwt_secret = '{SECRET}'\n[[access.grants]]\n{text}");
    for (config, cause) in [
        (
            "jwks_url = 'http://127.0.0.1:1'\njwt_issuer = 'i'".to_owned(),
            "needs --jwt-issuer and --jwt-audience",
        ),
        (format!("{named}jwks_url = 'http://id.invalid/keys'"), "must start with https://"),
        (format!("api_key = '{KEY}'\n{GRANTS}"), "need a --jwks-url or a --jwt-secret"),
        (grant("stream = 'u-{sub}'\nallow = ['read']"), "line 3: stream: \"u-{sub}\" is not a valid pattern"),
        (grant("stream = 'a'\nallow = ['write']"), "\"write\" is not one of read"),
        (grant("stream = 'a'"), "allow"),
        ("[access.grants]\nstream = 'a'".to_owned(), "[[access.grants]]"),
    ] {
        let refusal = Node::builder().config(&config).refusal().await;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn sighup_reads_keys_secrets_and_grants_again_unless_they_are_wrong() {
    let directory = tempfile::tempdir().unwrap();
    let (file, other) = (directory.path().join("keys"), "another-secret-of-thirty-two-bytes");
    std::fs::write(&file, "first").unwrap();
    let config = |secret| format!("api_key_file = {file:?}\njwt_secret = '{secret}'\n");
    let server = Node::builder().config(&config(SECRET)).start().await;
    let credentials =
        ["first".into(), "second".into(), sign(&user("ann"), SECRET), sign(&user("ann"), other)];
    let statuses = async || {
        join_all(
            credentials.iter().map(async |credential| look(&server, "users/ann/a", credential).await.status),
        )
        .await
    };
    assert_eq!(statuses().await, [404, 401, 403, 401]);

    std::fs::write(&file, "second\r\n").unwrap();
    assert!(server.reload(&(config(other) + GRANTS)).await.contains("again"));
    assert_eq!(statuses().await, [401, 404, 401, 404]);
    for (wrong, cause) in
        [("jwt_secret = ", "line 1"), ("", "it takes a restart"), ("api_key_file = 'gone'", "gone")]
    {
        let said = server.reload(wrong).await;
        assert!(said.contains("stay as they were") && said.contains(cause), "{said}");
        assert_eq!(statuses().await, [401, 404, 401, 404]);
    }
}

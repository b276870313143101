//! Webhooks over HTTPS, and signing keys that the database holds only encrypted.

use http::Method;
use tailwater_conformance::{Deployment, JSON, Nginx, Setup, on_each_store};
use tailwater_producer::Client;

use crate::kit::{LONG, Receiver, Subscription, node};

on_each_store!(signing_keys_are_encrypted_in_place_and_outlast_a_change_of_secret);

const KEYS: &str = "/v1/stream/__ds/jwks.json";

#[tokio::test]
async fn a_webhook_goes_over_https_only_to_a_trusted_certificate() {
    let mut receiver = Receiver::start().await;
    let (nginx, url) = Nginx::with_tls([receiver.address]).await;
    receiver.url = format!("{url}/hook");
    let wake = async |server: &tailwater_conformance::Node, receiver: &Receiver| {
        let subscription = Subscription::at(server, "s");
        subscription.put(&receiver.definition(LONG)).await.expect(201);
        server.create("events/a", JSON).await.append("1").await;
        subscription
    };

    let wary = node().start().await;
    let failed = wake(&wary, &receiver).await.until("it fails", |state| state["status"] == "failed").await;
    assert!(
        failed["last_error"].as_str().unwrap().contains("certificate") && receiver.is_quiet(),
        "{failed}"
    );

    let trusting =
        node().env("SSL_CERT_FILE", nginx.certificate()).flag("--signing-key-secret", "s").start().await;
    let (subscription, call) = (wake(&trusting, &receiver).await, receiver.next().await);
    let keys = Client::new(trusting.url()).unwrap().webhook_keys().await.unwrap();
    keys.verify(&call.signature, &call.body).unwrap();
    call.done();
    subscription.caught_up().await;
}

async fn signing_keys_are_encrypted_in_place_and_outlast_a_change_of_secret(setup: Setup) {
    let mut server = Deployment::with_config(setup, "no_ui = true").await;
    let published = server.get(KEYS).await.expect(200).json();
    let in_the_clear = "signing_keys WHERE length(seed) = 32";
    assert_eq!(server.rows(in_the_clear).await, 1);

    server.restart_with("signing_key_secret = 'old'").await;
    assert_eq!(server.rows(in_the_clear).await, 0);
    for secrets in ["['new', 'old']", "'new'"] {
        server.node(0).reload(&format!("signing_key_secret = {secrets}")).await;
    }
    assert_eq!(server.get(KEYS).await.expect(200).json(), published);
    let rotate = |body| server.request(Method::POST, "/v1/stream/__ds/keys/rotate").body(body);
    rotate("").await.expect(200);
    assert_eq!([server.rows("signing_keys").await, server.rows(in_the_clear).await], [2, 0]);

    server.node(0).reload("signing_key_secret = 'the others are lost'").await;
    assert!(server.node(0).logs().contains("--signing-key-secret"));
    server.get(KEYS).await.expect_error(500, "INTERNAL");
    let new = rotate(r#"{"revoke":true}"#).await.expect(200).json();
    assert_eq!(server.get(KEYS).await.expect(200).json()["keys"][0]["kid"], new["kid"]);
}

//! Receives a subscription's webhooks on 127.0.0.1:8080, checks each signature, and prints what is new.
//!
//! `cargo run -p tailwater-producer --example webhook_receiver -- http://127.0.0.1:4437 SUBSCRIPTION`

use std::error::Error;

use axum::{Router, body::Bytes, http::HeaderMap, http::StatusCode, routing::post};
use serde::Deserialize;
use serde_json::Value;
use tailwater_producer::{Client, Offset};

#[derive(Deserialize)]
struct Wake {
    subscription_id: String,
    streams: Vec<Cursor>,
}

#[derive(Deserialize)]
struct Cursor {
    path: String,
    acked_offset: Offset,
    has_pending: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, subscription] = &arguments[..] else {
        return Err("usage: webhook_receiver URL SUBSCRIPTION".into());
    };
    let (client, subscription) = (Client::new(url)?, subscription.clone());

    let hook = async move |headers: HeaderMap, body: Bytes| {
        match receive(&client, &subscription, &headers, &body).await {
            // Acknowledges every stream up to the tail that the wake named.
            Ok(()) => (StatusCode::OK, r#"{"done":true}"#),
            Err(error) => {
                eprintln!("refused a webhook: {error}");
                (StatusCode::BAD_REQUEST, "")
            }
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
    Ok(axum::serve(listener, Router::new().route("/", post(hook))).await?)
}

async fn receive(client: &Client, id: &str, headers: &HeaderMap, body: &[u8]) -> Result<(), Box<dyn Error>> {
    // A busy receiver keeps the keys for up to five minutes.
    let keys = client.webhook_keys().await?;
    keys.verify(headers.get("webhook-signature").ok_or("there is no signature")?, body)?;
    let wake: Wake = serde_json::from_slice(body)?;
    if wake.subscription_id != id {
        return Err("it is for another subscription".into());
    }
    for cursor in wake.streams.into_iter().filter(|cursor| cursor.has_pending) {
        let mut reader = client.stream(&cursor.path)?.read().start(cursor.acked_offset).json::<Value>();
        while let Some(batch) = reader.next_batch().await? {
            batch.data.iter().for_each(|message| println!("{}: {message}", cursor.path));
        }
    }
    Ok(())
}

//! Shorthand for subscriptions, and a receiver of webhooks.

use axum::{Router, body::Bytes, response::Response, routing::any};
use http::{HeaderMap, Method};
use serde_json::{Value, json};
use tailwater_conformance::{
    Deployment, Endpoint, JSON, Node, NodeBuilder, Request, Setup, Stream, eventually_some, within,
};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

/// For leases that no test waits out, however busy the machine is.
pub const LONG: u64 = 600_000;
pub const SHORT: u64 = 1000;

pub fn node() -> NodeBuilder {
    Node::builder().arg("--allow-loopback-webhooks")
}

pub async fn start(setup: Setup) -> Deployment {
    Deployment::with_nodes(setup, node()).await
}

pub fn pull_wake(lease_ttl_ms: u64) -> Value {
    json!({ "type": "pull-wake", "pattern": "events/*", "wake_stream": "wake", "lease_ttl_ms": lease_ttl_ms })
}

/// A wake stream, and a subscription to `events/*` that wakes into it.
pub async fn subscribe_to_pull(server: &Endpoint, lease_ttl_ms: u64) -> (Subscription, Stream) {
    let (subscription, wakes) = (Subscription::at(server, "s"), server.create("wake", JSON).await);
    subscription.put(&pull_wake(lease_ttl_ms)).await.expect(201);
    (subscription, wakes)
}

/// Waits for the event of this generation, or of a later one.
pub async fn wake_event(wakes: &Stream, generation: u64) -> Value {
    let is_it = |event: &Value| event["generation"].as_u64() >= Some(generation);
    eventually_some("a wake event is written", async || wakes.messages().await.into_iter().find(is_it)).await
}

#[derive(Clone)]
pub struct Subscription {
    endpoint: Endpoint,
    path: String,
}

impl Subscription {
    pub fn at(endpoint: &Endpoint, id: &str) -> Self {
        Self { endpoint: endpoint.clone(), path: format!("/v1/stream/__ds/subscriptions/{id}") }
    }

    pub fn via(&self, endpoint: &Endpoint) -> Self {
        Self { endpoint: endpoint.clone(), ..self.clone() }
    }

    pub fn request(&self, method: Method, rest: &str) -> Request {
        self.endpoint.request(method, &format!("{}{rest}", self.path))
    }

    pub fn put(&self, body: &Value) -> Request {
        self.request(Method::PUT, "").body(body.to_string())
    }

    pub fn post(&self, action: &str, body: &Value) -> Request {
        self.request(Method::POST, &format!("/{action}")).body(body.to_string())
    }

    pub async fn get(&self) -> Value {
        self.request(Method::GET, "").await.expect(200).json()
    }

    pub async fn acked(&self, path: &str) -> Value {
        cursor(&self.get().await, path)["acked_offset"].clone()
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually_some(what, async || Some(self.get().await).filter(&holds)).await
    }

    pub async fn caught_up(&self) {
        let is_idle = |cursor: &Value| cursor["has_pending"] == false;
        self.until("nothing is pending", |state| state["streams"].as_array().unwrap().iter().all(is_idle))
            .await;
    }

    pub fn try_claim(&self) -> Request {
        self.post("claim", &json!({ "worker": "tester" }))
    }

    pub async fn claim(&self) -> Value {
        self.try_claim().await.expect(200).json()
    }

    /// An ack, a callback or a release, with the wake's token and identity added to `body`.
    pub fn report(&self, action: &str, wake: &Value, mut body: Value) -> Request {
        body["wake_id"] = wake["wake_id"].clone();
        body["generation"] = wake["generation"].clone();
        let token = wake["token"].as_str().or(wake["callback_token"].as_str()).unwrap();
        self.post(action, &body).header("authorization", format!("Bearer {token}"))
    }
}

/// The body that acknowledges all of a wake and ends it.
pub fn done(wake: &Value) -> Value {
    let ack = |cursor: &Value| json!({ "stream": cursor["path"], "offset": cursor["tail_offset"] });
    json!({ "acks": wake["streams"].as_array().unwrap().iter().map(ack).collect::<Value>(), "done": true })
}

pub fn ack(stream: &str, offset: &str) -> Value {
    json!({ "acks": [{ "stream": stream, "offset": offset }] })
}

/// Null if the stream is not listed.
pub fn cursor<'a>(listing: &'a Value, path: &str) -> &'a Value {
    listing["streams"]
        .as_array()
        .unwrap()
        .iter()
        .find(|cursor| cursor["path"] == path)
        .unwrap_or(&Value::Null)
}

pub struct Receiver {
    pub url: String,
    pub address: std::net::SocketAddr,
    calls: mpsc::UnboundedReceiver<Call>,
    _serving: AbortOnDropHandle<()>,
}

/// A webhook that waits for its answer. Dropping it answers 500.
pub struct Call {
    pub wake: Value,
    pub body: Bytes,
    pub signature: String,
    reply: oneshot::Sender<Response>,
}

impl Call {
    pub fn answer(self, response: impl axum::response::IntoResponse) -> Value {
        self.reply.send(response.into_response()).ok();
        self.wake
    }

    pub fn done(self) -> Value {
        self.answer(r#"{"done":true}"#)
    }
}

impl Receiver {
    pub async fn start() -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let hook = async move |headers: HeaderMap, body: Bytes| {
            let (reply, answer) = oneshot::channel();
            let signature =
                headers.get("webhook-signature").map_or("", |value| value.to_str().unwrap()).into();
            sender
                .send(Call {
                    wake: serde_json::from_slice(&body).unwrap_or_default(),
                    body,
                    signature,
                    reply,
                })
                .ok();
            answer.await.map_err(|_| http::StatusCode::INTERNAL_SERVER_ERROR)
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let router = Router::new().route("/hook", any(hook));
        let serving = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self {
            url: format!("http://{address}/hook"),
            address,
            calls,
            _serving: AbortOnDropHandle::new(serving),
        }
    }

    pub fn definition(&self, lease_ttl_ms: u64) -> Value {
        let webhook = json!({ "url": self.url });
        json!({ "type": "webhook", "pattern": "events/*", "webhook": webhook, "lease_ttl_ms": lease_ttl_ms })
    }

    /// A receiver, and a subscription to `events/*` that calls it.
    pub async fn subscribed(server: &Endpoint, lease_ttl_ms: u64) -> (Subscription, Self) {
        let (subscription, receiver) = (Subscription::at(server, "s"), Self::start().await);
        subscription.put(&receiver.definition(lease_ttl_ms)).await.expect(201);
        (subscription, receiver)
    }

    pub async fn next(&mut self) -> Call {
        within("a webhook arrives", self.calls.recv()).await.unwrap()
    }

    pub fn is_quiet(&self) -> bool {
        self.calls.is_empty()
    }
}

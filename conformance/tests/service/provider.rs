//! An identity provider on loopback, which signs without any of Tailwater's code or its JWT library.

use std::net::SocketAddr;
use std::sync::Arc;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RSA_PKCS1_SHA256, RsaKeyPair,
};
use axum::{Router, response::IntoResponse};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tailwater_conformance::{Node, NodeBuilder};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::support::now;

pub const ISSUER: &str = "https://app.example";
pub const AUDIENCE: &str = "streams";

enum Pair {
    Rsa(RsaKeyPair),
    Ec(EcdsaKeyPair),
    Ed(Ed25519KeyPair),
}

pub struct Key {
    pub id: &'static str,
    pub algorithm: &'static str,
    pair: Pair,
}

impl Key {
    pub fn new(id: &'static str, algorithm: &'static str) -> Self {
        let pair = match algorithm {
            "RS256" => Pair::Rsa(RsaKeyPair::generate(KeySize::Rsa2048).unwrap()),
            "ES256" => Pair::Ec(EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap()),
            _ => Pair::Ed(Ed25519KeyPair::generate().unwrap()),
        };
        Self { id, algorithm, pair }
    }

    pub fn public_bytes(&self) -> &[u8] {
        match &self.pair {
            Pair::Rsa(pair) => pair.public_key().as_ref(),
            Pair::Ec(pair) => pair.public_key().as_ref(),
            Pair::Ed(pair) => pair.public_key().as_ref(),
        }
    }

    pub fn jwk(&self) -> Value {
        let part = |range: std::ops::Range<usize>| BASE64.encode(&self.public_bytes()[range]);
        let mut jwk = match self.pair {
            // In DER, nine bytes come before the modulus.
            Pair::Rsa(_) => json!({ "kty": "RSA", "n": part(9..265), "e": "AQAB" }),
            Pair::Ec(_) => json!({ "kty": "EC", "crv": "P-256", "x": part(1..33), "y": part(33..65) }),
            Pair::Ed(_) => json!({ "kty": "OKP", "crv": "Ed25519", "x": part(0..32) }),
        };
        jwk["kid"] = self.id.into();
        jwk
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_under(&json!({ "alg": self.algorithm, "typ": "JWT", "kid": self.id }), claims)
    }

    pub fn sign_under(&self, header: &Value, claims: &Value) -> String {
        let message = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let (bytes, random) = (message.as_bytes(), SystemRandom::new());
        let signature = match &self.pair {
            Pair::Rsa(pair) => {
                let mut signature = [0; 256];
                pair.sign(&RSA_PKCS1_SHA256, &random, bytes, &mut signature).unwrap();
                BASE64.encode(signature)
            }
            Pair::Ec(pair) => BASE64.encode(pair.sign(&random, bytes).unwrap()),
            Pair::Ed(pair) => BASE64.encode(pair.sign(bytes)),
        };
        format!("{message}.{signature}")
    }
}

/// Good for an hour.
pub fn user(sub: impl Into<Value>) -> Value {
    json!({ "iss": ISSUER, "aud": AUDIENCE, "exp": now() + 3600, "sub": sub.into() })
}

/// `other` with these members added or replaced.
pub fn with(mut other: Value, members: Value) -> Value {
    other.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    other.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    other
}

#[derive(Default)]
struct State {
    /// `None` never answers.
    answer: Option<(StatusCode, String)>,
    asked_at: Vec<Instant>,
}

pub struct Provider {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _serving: AbortOnDropHandle<()>,
}

impl Provider {
    pub async fn start(keys: &[&Key]) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let answer = async move || {
            shared.lock().asked_at.push(Instant::now());
            let answer = shared.lock().answer.clone();
            let Some((status, body)) = answer else { return std::future::pending().await };
            (status, [("location", "/moved")], body).into_response()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let serving =
            tokio::spawn(async { axum::serve(listener, Router::new().fallback(answer)).await.unwrap() });
        let provider = Self { address, state, _serving: AbortOnDropHandle::new(serving) };
        provider.publish(keys.iter().map(|key| key.jwk()));
        provider
    }

    pub fn url(&self) -> String {
        format!("http://{}/jwks.json", self.address)
    }

    /// A node that believes it.
    pub fn node(&self) -> NodeBuilder {
        Node::builder()
            .flag("--jwks-url", self.url())
            .flag("--jwt-issuer", ISSUER)
            .flag("--jwt-audience", AUDIENCE)
    }

    pub fn publish(&self, keys: impl IntoIterator<Item = Value>) {
        self.answer(200, json!({ "keys": Vec::from_iter(keys) }).to_string());
    }

    pub fn answer(&self, status: u16, body: impl Into<String>) {
        self.state.lock().answer = Some((StatusCode::from_u16(status).unwrap(), body.into()));
    }

    pub fn hang(&self) {
        self.state.lock().answer = None;
    }

    pub fn asked_at(&self) -> Vec<Instant> {
        self.state.lock().asked_at.clone()
    }
}

//! The suite's commands. Those that the library has no means for are left out, and so are refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Command {
    Init { server_url: String },
    Create(Create),
    Connect(Target),
    Head(Target),
    Delete(Target),
    Append(Append),
    Close(Close),
    Read(Read),
    IdempotentAppend(Produce),
    IdempotentAppendBatch(Produce),
    IdempotentClose(Produce),
    IdempotentDetach(Produce),
    SetDynamicHeader { name: String, value_type: ValueType, initial_value: Option<String> },
    ClearDynamic,
    Validate { target: Validate },
    Shutdown,
}

#[derive(Deserialize)]
pub struct Target {
    pub path: String,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(flatten)]
    pub target: Target,
    pub content_type: Option<String>,
    pub ttl_seconds: Option<u64>,
    pub expires_at: Option<String>,
    #[serde(default)]
    pub closed: bool,
    pub data: Option<String>,
}

#[derive(Deserialize)]
pub struct Append {
    #[serde(flatten)]
    pub target: Target,
    pub data: String,
    /// Whether `data` is base64.
    #[serde(default)]
    pub binary: bool,
    pub seq: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Close {
    #[serde(flatten)]
    pub target: Target,
    pub data: Option<String>,
    pub content_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Read {
    #[serde(flatten)]
    pub target: Target,
    pub offset: Option<String>,
    /// A boolean, `long-poll` or `sse`.
    #[serde(default)]
    pub live: Value,
    pub timeout_ms: Option<u64>,
    pub max_chunks: Option<usize>,
    #[serde(default)]
    pub wait_for_up_to_date: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Produce {
    #[serde(flatten)]
    pub target: Target,
    pub producer_id: String,
    pub epoch: u64,
    #[serde(default)]
    pub auto_claim: bool,
    pub max_in_flight: Option<usize>,
    pub data: Option<String>,
    #[serde(default)]
    pub items: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ValueType {
    Counter,
    Timestamp,
    Token,
}

#[derive(Deserialize)]
#[serde(tag = "target", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Validate {
    IdempotentProducer { producer_id: String, epoch: Option<i64>, max_batch_bytes: Option<i64> },
}

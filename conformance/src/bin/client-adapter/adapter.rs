//! One library call for each command. The suite wants `status: 200` for a success that is not a creation.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use serde_json::json;
use tailwater_producer::{Client, Message, Producer, RetryPolicy, StreamHandle};

use crate::command::{Append, Close, Command, Create, Produce, Target, Validate};
use crate::dynamic::DynamicHeaders;
use crate::failure::{Failure, Result};
use crate::read::read;

/// The library's own deadlines are longer than the 30 s for which the suite waits.
const DEADLINE: Duration = Duration::from_secs(5);

const DEFAULT_TYPE: &str = "application/octet-stream";

#[derive(Default)]
pub struct Adapter {
    server_url: String,
    /// By path. The suite states a stream's type only when it creates it.
    content_types: HashMap<String, String>,
    /// By path and producer id.
    producers: HashMap<(String, String), Producer>,
    dynamic: Arc<Mutex<DynamicHeaders>>,
}

impl Adapter {
    pub async fn run(&mut self, command: Command) -> Result {
        let result = self.dispatch(command).await;
        let sent = mem::take(&mut self.dynamic.lock().sent);
        let mut result = result?;
        result["headersSent"] = json!((!sent.is_empty()).then_some(sent));
        Ok(result)
    }

    async fn dispatch(&mut self, command: Command) -> Result {
        match command {
            Command::Init { server_url } => {
                *self = Self { server_url, ..Self::default() };
                Ok(json!({
                    "clientName": "tailwater-producer",
                    "clientVersion": env!("CARGO_PKG_VERSION"),
                    "features": {
                        "batching": true, "sse": true, "longPoll": true, "auto": true, "streaming": true,
                        "dynamicHeaders": true, "strictZeroValidation": true,
                        "retryOptions": false, "batchItems": false,
                    },
                }))
            }
            Command::Create(command) => self.create(command).await,
            Command::Connect(target) | Command::Head(target) => self.head(target).await,
            Command::Delete(target) => {
                self.stream(&target)?.delete().await?;
                Ok(json!({ "status": 200 }))
            }
            Command::Append(command) => self.append(command).await,
            Command::Close(command) => self.close(command).await,
            Command::Read(command) => {
                let is_json = self.content_type(&command.target).starts_with("application/json");
                read(&self.stream(&command.target)?, is_json, &command).await
            }
            Command::IdempotentAppend(command) => {
                let message = Message::bytes(command.data.clone().unwrap_or_default());
                let ack = self.running_producer(&command)?.append(message).await?.await?;
                Ok(json!({ "status": 200, "offset": ack.offset }))
            }
            Command::IdempotentAppendBatch(command) => {
                let producer = self.new_producer(&command)?;
                for item in command.items {
                    producer.append(Message::bytes(item)).await?;
                }
                producer.close().await?;
                Ok(json!({ "status": 200 }))
            }
            Command::IdempotentClose(command) => {
                let ack =
                    self.running_producer(&command)?.close_stream(command.data.map(Message::bytes)).await?;
                Ok(json!({ "status": 200, "finalOffset": ack.offset }))
            }
            Command::IdempotentDetach(command) => {
                self.running_producer(&command)?.close().await?;
                self.producers.remove(&(command.target.path, command.producer_id));
                Ok(json!({ "status": 200 }))
            }
            Command::SetDynamicHeader { name, value_type, initial_value } => {
                self.dynamic.lock().set(name, value_type, initial_value);
                Ok(json!({}))
            }
            Command::ClearDynamic => {
                *self.dynamic.lock() = DynamicHeaders::default();
                Ok(json!({}))
            }
            Command::Validate { target } => self.validate(target),
            Command::Shutdown => Ok(json!({})),
        }
    }

    fn content_type(&self, target: &Target) -> &str {
        self.content_types.get(&target.path).map_or(DEFAULT_TYPE, String::as_str)
    }

    fn stream(&self, target: &Target) -> Result<StreamHandle> {
        let dynamic = self.dynamic.clone();
        let mut client = Client::builder(&self.server_url)
            .retry(RetryPolicy::default().deadline(DEADLINE))
            .headers_with(move |_| std::future::ready(Ok(dynamic.lock().compute())));
        for (name, value) in &target.headers {
            client = client.header(name, value);
        }
        let stream = client.build()?.stream_at(format!("{}{}", self.server_url, target.path))?;
        Ok(stream.content_type(self.content_type(target)))
    }

    async fn create(&mut self, command: Create) -> Result {
        let content_type = command.content_type.unwrap_or_else(|| DEFAULT_TYPE.to_owned());
        let mut create = self.stream(&command.target)?.content_type(&content_type).create();
        if let Some(seconds) = command.ttl_seconds {
            create = create.ttl(Duration::from_secs(seconds));
        }
        if let Some(time) = command.expires_at {
            create = create.expires_at(humantime::parse_rfc3339(&time).map_err(Failure::invalid)?);
        }
        if command.closed {
            create = create.closed();
        }
        let created = create.messages(command.data.map(Message::bytes)).await?;
        self.content_types.insert(command.target.path, content_type);
        Ok(json!({ "status": if created.is_new { 201 } else { 200 }, "offset": created.next_offset }))
    }

    async fn head(&mut self, target: Target) -> Result {
        let info = self.stream(&target)?.head().await?;
        self.content_types.insert(target.path, info.content_type.clone());
        Ok(json!({
            "status": 200,
            "offset": info.next_offset,
            "contentType": info.content_type,
            "streamClosed": info.closed,
            "ttlSeconds": info.ttl.map(|ttl| ttl.as_secs()),
            "expiresAt": info.expires_at.map(|time| humantime::format_rfc3339(time).to_string()),
        }))
    }

    async fn append(&self, command: Append) -> Result {
        let data = match command.binary {
            true => BASE64_STANDARD.decode(command.data).map_err(Failure::invalid)?,
            false => command.data.into_bytes(),
        };
        let mut append = self.stream(&command.target)?.append(Message::bytes(data));
        if let Some(seq) = command.seq {
            append = append.seq(seq.to_string());
        }
        Ok(json!({ "status": 200, "offset": append.await?.offset }))
    }

    async fn close(&self, command: Close) -> Result {
        let mut stream = self.stream(&command.target)?;
        if let Some(content_type) = command.content_type {
            stream = stream.content_type(content_type);
        }
        let offset = match command.data {
            Some(data) => stream.append(Message::bytes(data)).and_close().await?.offset,
            None => Some(stream.close().await?),
        };
        Ok(json!({ "status": 200, "finalOffset": offset }))
    }

    fn new_producer(&self, command: &Produce) -> Result<Producer> {
        let mut producer =
            self.stream(&command.target)?.producer(&command.producer_id).delivery_deadline(DEADLINE);
        if !command.auto_claim {
            producer = producer.epoch(command.epoch);
        }
        if let Some(batches) = command.max_in_flight {
            producer = producer.max_in_flight(batches);
        }
        // The cases about pipelining have small items, which would all share one batch.
        if command.max_in_flight > Some(1) {
            producer = producer.max_batch_bytes(1);
        }
        Ok(producer.build()?)
    }

    fn running_producer(&mut self, command: &Produce) -> Result<Producer> {
        let key = (command.target.path.clone(), command.producer_id.clone());
        if let Some(producer) = self.producers.get(&key) {
            return Ok(producer.clone());
        }
        let producer = self.new_producer(command)?;
        self.producers.insert(key, producer.clone());
        Ok(producer)
    }

    fn validate(&self, target: Validate) -> Result {
        let Validate::IdempotentProducer { producer_id, epoch, max_batch_bytes } = target;
        let mut producer = Client::new(&self.server_url)?.stream("unused")?.producer(producer_id);
        if let Some(epoch) = epoch {
            producer = producer.epoch(unsigned("epoch", epoch)?);
        }
        if let Some(bytes) = max_batch_bytes {
            producer = producer.max_batch_bytes(unsigned("maxBatchBytes", bytes)?);
        }
        match producer.build() {
            Ok(_) => Ok(json!({})),
            Err(error) => {
                Err(Failure::invalid(error.to_string().replace("max_batch_bytes", "maxBatchBytes")))
            }
        }
    }
}

/// The library's parameters are unsigned, so a negative number cannot even be passed to it.
fn unsigned<T: TryFrom<i64>>(name: &str, value: i64) -> Result<T> {
    T::try_from(value).map_err(|_| Failure::invalid(format!("{name} is unsigned, and cannot be {value}")))
}

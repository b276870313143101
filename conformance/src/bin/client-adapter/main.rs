//! Lets the protocol's client conformance suite drive `tailwater-producer`.
//!
//! The suite writes a JSON command on each line of stdin, and reads a JSON result for each from stdout.
//! Every request is made by the library. This only translates names and shapes, and adds no retry, check
//! or feature of its own. See `docs/development.md`.

mod adapter;
mod command;
mod dynamic;
mod failure;
mod read;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, stdin, stdout};

use crate::{adapter::Adapter, failure::Failure};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut adapter = Adapter::default();
    let (mut lines, mut stdout) = (BufReader::new(stdin()).lines(), stdout());
    while let Some(line) = lines.next_line().await? {
        let command: Value = serde_json::from_str(&line)?;
        let kind = command["type"].clone();
        let outcome = match serde_json::from_value(command) {
            Ok(command) => adapter.run(command).await,
            Err(error) => Err(Failure::unsupported(error)),
        };
        let mut result = match outcome {
            Ok(mut fields) => {
                (fields["type"], fields["success"]) = (kind.clone(), json!(true));
                fields
            }
            Err(failure) => failure.into_result(&kind),
        };
        // The suite tells a missing field from a null one.
        if let Some(fields) = result.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        stdout.write_all(format!("{result}\n").as_bytes()).await?;
        stdout.flush().await?;
        if kind == "shutdown" {
            break;
        }
    }
    Ok(())
}

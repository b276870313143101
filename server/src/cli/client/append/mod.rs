//! `append`: one request for an argument or a guarded append, and a producer for a flow of lines.

mod delivery;
mod input;
mod interrupts;
mod json;
mod nesting;
mod split;

use std::ffi::OsString;

use clap::{Args, builder::NonEmptyStringValueParser};
use tailwater_producer::{Create, Durability, ErrorKind, Message, Novelty, Offset, StreamHandle};

pub use self::split::Format;
use self::{
    delivery::Delivery,
    input::Input,
    interrupts::Interrupts,
    split::{MAX_MESSAGE_BYTES, Piece},
};
use super::{
    connect::{Patience, Target, require_extension},
    failure::{Exit, Failure, Result},
    manage::{self, Lifetime},
    output::{Verbosity, print, warn},
};

#[derive(Args)]
pub struct Append {
    #[command(flatten)]
    target: Target,

    /// One JSON value, or the bytes for a stream of another type [default: read standard input]
    #[arg(allow_negative_numbers = true, help_heading = None)]
    message: Option<OsString>,

    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
#[command(next_help_heading = None::<&str>)]
struct Options {
    /// Store these messages as durable or ephemeral [default: the stream's mode]
    #[arg(long, value_name = "MODE")]
    durability: Option<Durability>,

    /// An idempotency key: of all appends under it, from any process, only the first is stored
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,

    /// Like --key, but other data under the same key is an error, and the key expires (Idempotency-Key)
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new(), conflicts_with = "key")]
    request_key: Option<String>,

    /// Append only if no durable data follows this offset
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    if_match: Option<Offset>,

    /// Remove all that comes before this offset in the same step; `now` makes the input a snapshot
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    trim_before: Option<Offset>,

    /// Write as this producer, which stops any earlier run with the same id [default: a new id]
    #[arg(long, value_name = "ID", conflicts_with_all = ["key", "request_key", "if_match", "trim_before"])]
    producer_id: Option<String>,

    /// While waiting for input, end as soon as someone else closes the stream or takes the producer id
    #[arg(long, conflicts_with_all = ["key", "request_key", "if_match", "trim_before"])]
    stop_on_close: bool,

    /// Close the stream once everything is stored
    #[arg(long)]
    close: bool,

    /// Tell readers and writers why it is closed
    #[arg(long, value_name = "TEXT", requires = "close", value_parser = close_reason)]
    close_reason: Option<String>,

    /// The stream's type, for --create or a token that may not read it [default: ask the server]
    #[arg(short = 't', long, value_name = "TYPE")]
    content_type: Option<String>,

    #[command(flatten)]
    verbosity: Verbosity,

    /// Create the stream if it is missing
    #[arg(long)]
    create: bool,

    #[command(flatten, next_help_heading = "A stream that --create makes")]
    lifetime: Lifetime,
}

impl Append {
    pub async fn run(self) -> Result {
        let Self { target, message, options } = self;
        if options.lifetime.is_given() && !options.create {
            return Err(Failure::new(Exit::Usage, "--ttl, --expires-at and --idle-close need --create"));
        }
        let content_type = options.content_type(&target).await?;
        let stream = target.stream(Patience::Long)?.content_type(&content_type);
        let format = Format::of(&content_type);

        let argument = message.filter(|message| message != "-");
        let in_one_step =
            options.one_step_flag().is_some() || (argument.is_some() && options.producer_id.is_none());
        let input = match argument {
            Some(argument) => Input::argument(argument.into_encoded_bytes(), format, options.durability)?,
            None => Input::stdin(format, options.durability, &options.verbosity),
        };

        let mut interrupts = Interrupts::catch()?;
        let (mut offset, closed) = if in_one_step {
            options.append_in_one_step(&stream, input, &mut interrupts).await?
        } else {
            let deadline = target.connection.retry_for(Patience::Long);
            let (id, create) = (options.producer_id.as_deref(), options.create(&stream));
            let delivery = Delivery::new(&stream, id, create, options.stop_on_close, deadline, format)?;
            (delivery.run(input, &mut interrupts, &options.verbosity).await?, false)
        };
        // An empty input has no first append to create the stream.
        if let Some(create) = options.create(&stream).filter(|_| offset.is_none()) {
            interrupts.or_write(create_if_missing(create)).await?;
        }
        if options.close && !closed {
            let closing = interrupts.or_write(manage::close(&stream, options.close_reason.as_deref())).await;
            offset = Some(
                closing.map_err(|failure| failure.and("the messages are stored: only the close failed"))?,
            );
        }
        let line = offset.map(|offset| format!("{offset}\n")).unwrap_or_default();
        interrupts.or(print(line)).await.unwrap_or(Ok(()))
    }
}

impl Options {
    /// A flag that makes the whole input one append.
    fn one_step_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--key or --if-match", self.key.is_some() || self.if_match.is_some()),
            ("--request-key", self.request_key.is_some()),
            ("--trim-before", self.trim_before.is_some()),
        ];
        flags.into_iter().find_map(|(flag, given)| given.then_some(flag))
    }

    fn create(&self, stream: &StreamHandle) -> Option<Create> {
        self.create.then(|| self.lifetime.create(stream))
    }

    /// Also finds a wrong address or a missing stream before any input is consumed.
    async fn content_type(&self, target: &Target) -> Result<String> {
        let stated = self.content_type.clone();
        match target.stream(Patience::Brief)?.head().await {
            Ok(info) => {
                let extensions = [
                    ("--if-match", self.if_match.is_some()),
                    ("--durability ephemeral", self.durability == Some(Durability::Ephemeral)),
                    ("--request-key", self.request_key.is_some()),
                    ("--trim-before", self.trim_before.is_some()),
                    ("--close-reason", self.close_reason.is_some()),
                ];
                for (flag, _) in extensions.into_iter().filter(|(_, given)| *given) {
                    require_extension(&info, flag)?;
                }
                Ok(stated.unwrap_or(info.content_type))
            }
            // The token may be allowed to write all the same. The server refuses a wrong guess.
            Err(error)
                if error.kind() == ErrorKind::Forbidden || (self.create && error.status() == Some(404)) =>
            {
                Ok(stated.unwrap_or_else(|| "application/json".to_owned()))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Failure::from(error).and("`tailwater create` makes a stream"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Stores all of the input or none of it. Gives the offset after it, and whether this closed the stream.
    async fn append_in_one_step(
        &self,
        stream: &StreamHandle,
        input: Input,
        interrupts: &mut Interrupts,
    ) -> Result<(Option<Offset>, bool)> {
        let format = input.format();
        let flag = self.one_step_flag().unwrap_or("an argument");
        let pieces = interrupts.or(whole(input, flag)).await.unwrap_or_else(|| Err(Failure::interrupted()));
        let pieces = pieces.map_err(|failure| failure.and("nothing was stored"))?;
        let amount = format.amount(pieces.len() as u64, pieces.iter().map(|piece| piece.len as u64).sum());
        let messages: Vec<Message> = pieces.into_iter().map(|piece| piece.message).collect();

        let mut append = match &self.request_key {
            Some(key) => stream.append_all(messages).request_key(key),
            // A key of its own makes it safe to send the request again when the answer is lost.
            None => stream.append_all(messages).idempotency_key(self.key.clone().unwrap_or_else(unique_id)),
        };
        if let Some(offset) = &self.if_match {
            append = append.if_match(offset.clone());
        }
        if let Some(offset) = &self.trim_before {
            append = append.trim_before(offset.clone());
        }
        if let Some(create) = self.create(stream) {
            append = append.or_create(create);
        }
        if self.close {
            append = append.and_close();
        }
        if let Some(reason) = &self.close_reason {
            append = append.and_close_with_reason(reason);
        }
        let appended = interrupts.or_write(append).await?;

        match appended.novelty {
            Novelty::Repeat => warn("this key was used before, so nothing was added"),
            Novelty::Unknown if self.key.is_some() || self.request_key.is_some() => {
                warn("the key's one append is stored, but a lost answer hides whether it was this one");
            }
            _ => {
                self.verbosity.confirm(format_args!("stored {amount}"));
                return Ok((appended.offset, self.close));
            }
        }
        // The append that took a `--key` may have left the stream open. Under a request key it was the same.
        Ok((appended.offset, self.close && self.request_key.is_some()))
    }
}

/// Checked here, since the close comes only after all of the input is stored. Only the server knows how long it may be.
fn close_reason(text: &str) -> Result<String, &'static str> {
    let is_valid = !text.is_empty() && text.trim() == text && !text.contains(char::is_control);
    is_valid.then(|| text.to_owned()).ok_or("it is empty, has spaces at an end, or has a control character")
}

async fn create_if_missing(create: Create) -> tailwater_producer::Result<()> {
    match create.await {
        Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
        _ => Ok(()),
    }
}

async fn whole(mut input: Input, flag: &str) -> Result<Vec<Piece>> {
    let (mut pieces, mut size) = (Vec::new(), 0);
    while let Some(piece) = input.next().await? {
        size += piece.len + usize::from(input.format() == Format::Json && !pieces.is_empty());
        if size > MAX_MESSAGE_BYTES {
            let reason = format!("with {flag} the input is one append, and this is over its 16 MiB");
            return Err(Failure::new(Exit::BadMessage, reason));
        }
        pieces.push(piece);
    }
    if pieces.is_empty() {
        return Err(Failure::new(Exit::BadMessage, "the input has no message"));
    }
    Ok(pieces)
}

pub fn unique_id() -> String {
    format!("cli-{}", uuid::Uuid::new_v4().simple())
}

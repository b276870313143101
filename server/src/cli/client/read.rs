//! `read` and `tail`.

use std::{num::NonZeroU64, path::PathBuf, time::SystemTime};

use bytesize::ByteSize;
use clap::Args;
use serde_json::value::RawValue;
use tailwater_producer::{Offset, ReadMode, Start, StreamHandle, StreamInfo};

use super::{
    append::Format,
    checkpoint,
    connect::{Patience, Target, has_extensions, require_extension, time},
    failure::{Exit, Failure, Result},
    output::{self, print, warn},
};

/// A page is held whole before it is printed, so the server's default of 64 MiB is slow to start.
const PAGE_BYTES: u64 = 4 << 20;

/// As many as `tail` shows of a file.
const TAIL_MESSAGES: u64 = 10;

#[derive(Args)]
pub struct Read {
    /// Stop after one page of at most this size, such as 64KiB, but never less than a message
    #[arg(long, value_name = "SIZE")]
    max_bytes: Option<ByteSize>,

    /// With --last: print the messages before this offset, and say where older ones end; `now` is the tail
    #[arg(long, value_name = "OFFSET", requires = "last", conflicts_with_all = ["checkpoint", "limit", "offset", "from_message", "since"])]
    before: Option<Offset>,

    #[command(flatten)]
    selection: Selection,
}

impl Read {
    pub async fn run(self) -> Result {
        let max_bytes = self.max_bytes.map(|size| size.as_u64());
        match self.before.zip(self.selection.last) {
            Some((before, count)) => self.selection.print_older(count, before, max_bytes).await,
            None => self.selection.print(ReadMode::CatchUp, max_bytes).await,
        }
    }
}

#[derive(Args)]
pub struct Tail {
    /// Follow with long polls, for proxies that hold back server-sent events
    #[arg(long)]
    long_poll: bool,

    /// Accepted out of habit: it always follows
    #[arg(short = 'f', long = "follow", hide = true)]
    _follow: bool,

    #[command(flatten)]
    selection: Selection,
}

impl Tail {
    pub async fn run(self) -> Result {
        let mode = if self.long_poll { ReadMode::LongPoll } else { ReadMode::Sse };
        tokio::select! {
            result = self.selection.print(mode, None) => result,
            () = output::closed() => Err(Failure::output_closed()),
        }
    }
}

#[derive(Args)]
struct Selection {
    /// Start at this offset; -1 is the beginning, and `now` the tail
    #[arg(long, allow_negative_numbers = true, group = "start")]
    offset: Option<Offset>,

    /// Start this many durable messages before the tail of a JSON stream
    #[arg(short = 'n', long, value_name = "N", group = "start")]
    last: Option<u64>,

    /// Start at the durable message of a JSON stream with this number; the first is 0
    #[arg(long, value_name = "N", group = "start")]
    from_message: Option<u64>,

    /// Start at the first durable data committed at this time or later, such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time, group = "start")]
    since: Option<SystemTime>,

    /// Print only the JSON messages with these top-level fields, such as '{"name":"approval"}'
    #[arg(long = "match", value_name = "OBJECT")]
    matching: Option<String>,

    /// Stop after this many messages of a JSON stream
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroU64>,

    /// Resume from the offset in this file, if it has one, and keep it up to date
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,

    #[command(flatten)]
    target: Target,
}

impl Selection {
    /// With `max_bytes`, prints only the first page that has data.
    async fn print(&self, mode: ReadMode, max_bytes: Option<u64>) -> Result {
        let info = self.target.stream(Patience::Brief)?.head().await?;
        self.check(&info, max_bytes)?;
        let stream = self.target.stream(Patience::Long)?;
        let open = |start: Start, limit: Option<u64>| {
            let read = self.read(&stream).start(start).mode(mode).max_bytes(max_bytes.unwrap_or(PAGE_BYTES));
            limit.into_iter().fold(read, tailwater_producer::Read::limit).bytes()
        };

        let is_json = Format::of(&info.content_type) == Format::Json;
        let mut remaining = self.limit.map(NonZeroU64::get);
        let mut reader = open(self.start(&info, mode).await?, remaining);
        while let Some(batch) = reader.next_batch().await? {
            if batch.gap {
                warn(format_args!("gap: ephemeral or trimmed data before offset {} is gone", batch.offset));
            }
            let has_data = !batch.data.is_empty();
            if has_data && is_json {
                let (lines, count) = json_lines(&batch.data)?;
                remaining = remaining.map(|remaining| remaining.saturating_sub(count));
                print(lines).await?;
            } else {
                print(&batch.data).await?;
            }
            if let Some(reason) = &batch.close_reason {
                warn(format_args!("closed: {reason}"));
            }
            if let Some(path) = &self.checkpoint {
                checkpoint::save(path, &batch.offset).await?;
            }

            if remaining == Some(0) || (has_data && max_bytes.is_some()) {
                if !batch.up_to_date && self.checkpoint.is_none() {
                    warn(format_args!("more follows: go on with --offset {}", batch.offset));
                }
                break;
            }
            // The server's limit is on each page. Only a page that ends where the output does gives the
            // offset to resume from, so the next must ask for no more than is left.
            let ends = batch.closed || (batch.up_to_date && mode == ReadMode::CatchUp);
            if has_data && remaining.is_some() && !ends {
                reader = open(batch.offset.into(), remaining);
            }
        }
        Ok(())
    }

    async fn print_older(&self, count: u64, before: Offset, max_bytes: Option<u64>) -> Result {
        let info = self.target.stream(Patience::Brief)?.head().await?;
        self.check(&info, max_bytes)?;
        let before = if before.as_str() == "now" { info.next_offset } else { before };
        let read =
            self.read(&self.target.stream(Patience::Long)?).start(Start::LastBefore(count, before.clone()));
        let read = max_bytes.into_iter().fold(read, tailwater_producer::Read::max_bytes);
        let Some(batch) = read.bytes().next_batch().await? else { return Ok(()) };
        if !batch.data.is_empty() {
            print(json_lines(&batch.data)?.0).await?;
        }
        // A page with no match may still move back, and then has no number.
        let has_older = batch.first_offset != Some(before) && batch.first_message != Some(0);
        if batch.gap {
            warn("gap: older messages were trimmed");
        } else if let Some(first) = batch.first_offset.filter(|_| has_older) {
            warn(format_args!("for older messages, go on with --before {first}"));
        }
        Ok(())
    }

    fn read(&self, stream: &StreamHandle) -> tailwater_producer::Read {
        self.matching.iter().fold(stream.read(), tailwater_producer::Read::matching)
    }

    fn check(&self, info: &StreamInfo, max_bytes: Option<u64>) -> Result {
        let for_json = [
            ("--last", "counts", self.last.is_some_and(|count| count > 0)),
            ("--limit", "counts", self.limit.is_some()),
            ("--from-message", "counts", self.from_message.is_some()),
            ("--match", "selects", self.matching.is_some()),
        ];
        for (flag, verb, _) in for_json.into_iter().filter(|(.., given)| *given) {
            require_extension(info, flag)?;
            if Format::of(&info.content_type) != Format::Json {
                let reason = format!("{flag} {verb} JSON messages, and this stream is {}", info.content_type);
                return Err(Failure::new(Exit::Usage, reason));
            }
        }
        match max_bytes {
            Some(0) => Err(Failure::new(Exit::Usage, "--max-bytes must be above zero")),
            Some(_) => require_extension(info, "--max-bytes"),
            None => Ok(()),
        }
    }

    async fn start(&self, info: &StreamInfo, mode: ReadMode) -> Result<Start> {
        if let Some(path) = &self.checkpoint
            && let Some(saved) = checkpoint::load(path).await?
        {
            return Ok(start_at(saved));
        }
        if let Some(start) = self.from_message.map(Start::Message).or(self.since.map(Start::Since)) {
            return Ok(start);
        }
        Ok(match (&self.offset, self.last) {
            (Some(offset), _) => start_at(offset.clone()),
            (None, Some(0)) => Start::Now,
            (None, Some(count)) => Start::Last(count),
            // A first run with a checkpoint must not skip what is there already.
            _ if mode == ReadMode::CatchUp || self.checkpoint.is_some() => Start::Beginning,
            _ if Format::of(&info.content_type) == Format::Json && has_extensions(info) => {
                Start::Last(TAIL_MESSAGES)
            }
            _ => Start::Now,
        })
    }
}

fn start_at(offset: Offset) -> Start {
    match offset.as_str() {
        "-1" => Start::Beginning,
        "now" => Start::Now,
        _ => Start::Offset(offset),
    }
}

/// Puts each message of a JSON array on a line of its own, with its digits and key order as stored.
fn json_lines(array: &[u8]) -> Result<(String, u64)> {
    let messages: Vec<&RawValue> = serde_json::from_slice(array)
        .map_err(|error| Failure::new(Exit::Other, format!("the server sent invalid JSON: {error}")))?;
    let mut lines = String::with_capacity(array.len());
    for message in &messages {
        // A string cannot hold a raw line break, so the spaces around one are never data.
        lines.extend(message.get().split(['\n', '\r']).map(str::trim_ascii));
        lines.push('\n');
    }
    Ok((lines, messages.len() as u64))
}

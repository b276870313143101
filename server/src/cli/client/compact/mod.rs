//! `compact`: replaces the history of a State Protocol stream with a snapshot.

mod durable;
mod event;
mod state;

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use tailwater_producer::{Durability, Error, ErrorKind, Message, Offset, Outcome, StreamHandle};
use tokio::time::{Instant, sleep};

use self::{event::Event, state::State};
use super::{
    append::{Format, unique_id},
    connect::{Patience, Target, require_extension},
    failure::{Exit, Failure, Result},
    output::{Verbosity, print},
};

const PAGE_BYTES: u64 = 4 << 20;

/// No server can be set to take a larger append. The memory in use is a few times the state.
const MAX_STATE: ByteSize = ByteSize::mib(512);

/// The pause after a lost race grows by a step each time.
const PAUSE_STEP: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Compact {
    #[command(flatten)]
    verbosity: Verbosity,

    #[command(flatten)]
    target: Target,
}

impl Compact {
    pub async fn run(self) -> Result {
        let info = self.target.stream(Patience::Brief)?.head().await?;
        require_extension(&info, "compact")?;
        if Format::of(&info.content_type) != Format::Json {
            let reason = format!("compact needs a JSON stream, and this one is {}", info.content_type);
            return Err(Failure::new(Exit::Usage, reason));
        }
        if info.closed {
            return Err(closed());
        }
        let stream = self.target.stream(Patience::Long)?.content_type(&info.content_type);
        let mut history = History { start: info.start_offset, ..History::default() };
        let (mut first_loss, mut pause) = (None, Duration::ZERO);
        loop {
            if let Some(tail) = self.attempt(&stream, &mut history).await? {
                return print(format!("{tail}\n")).await;
            }
            if first_loss.get_or_insert_with(Instant::now).elapsed()
                >= self.target.connection.retry_for(Patience::Long)
            {
                let failure = Failure::new(Exit::OffsetMismatch, "other writers came first at every attempt");
                return Err(unchanged(
                    failure.and("try again when the stream is quieter, or with a longer --retry-for"),
                ));
            }
            sleep(pause).await;
            pause = MAX_PAUSE.min(pause + PAUSE_STEP);
        }
    }

    /// Gives the tail once the stream is compact, and `None` if another writer came first.
    async fn attempt(&self, stream: &StreamHandle, history: &mut History) -> Result<Option<Offset>> {
        let end = history.read_on(stream).await.map_err(unchanged)?;
        // Another's trim removes keys that have been read, and the snapshot must not bring them back.
        let start = stream.head().await.map_err(|error| unchanged(error.into()))?.start_offset;
        let Some(end) = end.filter(|_| start == history.start) else {
            *history = History { start, ..History::default() };
            return Ok(None);
        };
        let snapshot = history.state.snapshot();
        let (read, kept) = (Format::Json.amount(history.messages, 0), snapshot.len());
        if history.messages == kept as u64 {
            self.verbosity.confirm(format_args!("already compact: {read}"));
            return Ok(Some(end));
        }
        // With a comma after each, and the brackets in place of the last.
        let size = ByteSize(snapshot.iter().map(|event| event.len() as u64 + 1).sum::<u64>() + 1);
        let request = if snapshot.is_empty() {
            // Whatever follows an empty state stands by itself, so there is no race to lose.
            stream.trim_before(end.clone())
        } else {
            let messages =
                snapshot.into_iter().map(|event| Message::bytes(event).durability(Durability::Durable));
            stream.append_all(messages).trim_before("now").if_match(end.clone()).request_key(unique_id())
        };
        match request.await {
            Ok(stored) => {
                self.verbosity.confirm(format_args!("compacted {read} into {kept}"));
                Ok(Some(stored.offset.unwrap_or(end)))
            }
            Err(error) if matches!(error.kind(), ErrorKind::OffsetMismatch | ErrorKind::OffsetGone) => {
                Ok(None)
            }
            Err(error) => Err(refused(error, size)),
        }
    }
}

/// What has been read so far.
#[derive(Default)]
struct History {
    /// Where the stream started before the first page was read, if it had been trimmed.
    start: Option<Offset>,
    state: State,
    messages: u64,
    end: Option<Offset>,
}

impl History {
    /// Reads up to the tail, and gives it. `None` if a trim took unread messages, which may have deleted keys.
    async fn read_on(&mut self, stream: &StreamHandle) -> Result<Option<Offset>> {
        let mut reader = stream.read().start(self.end.clone()).max_bytes(PAGE_BYTES).json();
        loop {
            let page = match durable::next_page(stream, &mut reader).await {
                Ok(durable::Next::Page(page)) => page,
                Ok(durable::Next::End) => return Ok(self.end.clone()),
                Ok(durable::Next::Trimmed) => return Ok(None),
                Err(error) if error.kind() == ErrorKind::OffsetGone => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            for (message, number) in page.data.iter().zip(page.first_message.unwrap_or(0)..) {
                self.state.apply(Event::parse(message.get()).map_err(|cause| {
                    Failure::new(
                        Exit::BadMessage,
                        format!("message {number} is not a State Protocol event: {cause}"),
                    )
                })?);
                self.messages += 1;
            }
            if self.state.bytes() > MAX_STATE.as_u64() {
                let reason = format!("the state is over {MAX_STATE}, more than any append may have");
                return Err(Failure::new(Exit::BadMessage, reason));
            }
            self.end = Some(page.offset);
        }
    }
}

fn refused(error: Error, size: ByteSize) -> Failure {
    match error.kind() {
        _ if error.outcome() != Outcome::NotStored => Failure::of_write(error),
        ErrorKind::StreamClosed => closed(),
        ErrorKind::TooLarge => {
            let reason =
                format!("the snapshot has {size}, which is over the server's limits.max_append_bytes");
            unchanged(Failure::new(Exit::BadMessage, reason))
        }
        ErrorKind::Forbidden => {
            unchanged(Failure::from(error).and("compact needs the read, append and delete grants"))
        }
        _ => unchanged(error.into()),
    }
}

fn closed() -> Failure {
    unchanged(Failure::new(Exit::Conflict, "the stream is closed, so it cannot take a snapshot"))
}

fn unchanged(failure: Failure) -> Failure {
    failure.and("nothing was changed")
}

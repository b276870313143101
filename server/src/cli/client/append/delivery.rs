//! Feeds a flow of input to a producer, and tells in the input's own terms how far it got.

use std::{collections::VecDeque, future::pending, io::IsTerminal, time::Duration};

use indicatif::{HumanBytes, HumanCount, ProgressBar};
use tailwater_producer::{Create, Error, ErrorKind, Offset, Producer, ProducerBuilder, StreamHandle, Ticket};
use tokio::time::MissedTickBehavior;

use super::{
    input::Input,
    interrupts::Interrupts,
    split::{Format, Piece, name_message},
    unique_id,
};
use crate::cli::client::{
    failure::{Exit, Failure, Result},
    output::{Verbosity, warn},
};

const BATCH_BYTES: usize = 1 << 20;
const REDRAW: Duration = Duration::from_millis(100);

/// A shorter `--retry-for` would give up on a first attempt that is merely slow.
const MIN_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Stored {
    messages: u64,
    bytes: u64,
    /// Where the last of them ends in the input.
    end: u64,
}

pub struct Delivery {
    /// Whether to keep asking the server about the stream while there is no input.
    stops_on_close: bool,
    format: Format,
    stream: StreamHandle,
    /// No other run has the producer's id, so none can have fenced it.
    has_own_id: bool,
    settings: ProducerBuilder,
    batch_bytes: usize,
    producer: Producer,
    /// Read and not known to be stored, oldest first. The producer's buffer bounds it.
    unsettled: VecDeque<Piece>,
    /// How many of `unsettled` this producer has taken.
    taken: usize,
    /// How many of this producer's messages have moved from `unsettled` to `stored`.
    settled: u64,
    newest: Option<Ticket>,
    stored: Stored,
}

impl Delivery {
    /// Without a `producer_id`, it makes up one of its own.
    pub fn new(
        stream: &StreamHandle,
        producer_id: Option<&str>,
        create: Option<Create>,
        stops_on_close: bool,
        deadline: Duration,
        format: Format,
    ) -> Result<Self> {
        let mut settings = stream.producer(producer_id.map_or_else(unique_id, str::to_owned));
        if let Some(create) = create {
            settings = settings.or_create(create);
        }
        // Depth is left to the server, whose limit may be any: `recover` singles out the line.
        let settings = settings.delivery_deadline(deadline.max(MIN_DEADLINE)).max_json_depth(usize::MAX);
        Ok(Self {
            stops_on_close,
            format,
            stream: stream.clone(),
            has_own_id: producer_id.is_none(),
            producer: settings.clone().max_batch_bytes(BATCH_BYTES).build()?,
            settings,
            batch_bytes: BATCH_BYTES,
            unsettled: VecDeque::new(),
            taken: 0,
            settled: 0,
            newest: None,
            stored: Stored::default(),
        })
    }

    /// Gives the offset after the last message, if there was one.
    pub async fn run(
        mut self,
        mut input: Input,
        interrupts: &mut Interrupts,
        verbosity: &Verbosity,
    ) -> Result<Option<Offset>> {
        // A spinner would be drawn over what a person types.
        let hidden = verbosity.quiet || std::io::stdin().is_terminal();
        let progress = if hidden { ProgressBar::hidden() } else { ProgressBar::new_spinner() };

        let mut input_fault = None;
        let mut delivered = interrupts.or(self.pump(Some(&mut input), &mut input_fault, &progress)).await;
        if delivered.is_none() {
            progress
                .suspend(|| warn("waiting for the answers to what was read. Interrupt again to stop now"));
            input_fault.get_or_insert_with(Failure::interrupted);
            delivered = interrupts.or(self.pump(None, &mut input_fault, &progress)).await;
        }
        progress.finish_and_clear();

        let failure = match (delivered, input_fault) {
            (Some(Ok(offset)), None) => {
                verbosity.confirm(format_args!("stored {}", self.amount()));
                return Ok(offset);
            }
            (Some(Err(error)), _) => self.blame(error),
            (_, fault) => fault.unwrap_or_else(Failure::interrupted),
        };
        Err(self.account(failure))
    }

    /// Runs until all that was read is stored. A fault of the input ends only the reading. Cancel safe.
    async fn pump(
        &mut self,
        mut input: Option<&mut Input>,
        input_fault: &mut Option<Failure>,
        progress: &ProgressBar,
    ) -> Result<Option<Offset>, Error> {
        let mut redraw = tokio::time::interval(REDRAW);
        redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The last offset that was seen, and how many messages come before it.
        let (mut offset, mut covered) = (None, 0);
        loop {
            let waiting = self.unsettled.get(self.taken).map(|piece| piece.message.clone());
            let all_taken = waiting.is_none();
            if all_taken && input.is_none() && self.newest.is_none() {
                self.settle();
                return Ok(offset);
            }
            let watches = self.stops_on_close && all_taken && self.newest.is_none();
            let step = tokio::select! {
                biased;
                _ = redraw.tick() => {
                    self.settle();
                    let Stored { messages, bytes, .. } = self.stored;
                    progress.set_message(match self.format {
                        Format::Json => format!("{} messages stored, {}", HumanCount(messages), HumanBytes(bytes)),
                        _ => format!("{} stored", HumanBytes(bytes)),
                    });
                    progress.tick();
                    Ok(())
                }
                ticket = when(waiting.map(|message| self.producer.append(message))) => ticket.map(|ticket| {
                    self.taken += 1;
                    self.newest = Some(ticket);
                }),
                piece = when(input.as_deref_mut().filter(|_| all_taken).map(Input::next)) => {
                    match piece {
                        Ok(Some(piece)) => self.unsettled.push_back(piece),
                        Ok(None) => input = None,
                        Err(fault) => (input, *input_fault) = (None, Some(fault)),
                    }
                    Ok(())
                }
                // Watched so that a failure ends the command even while the input is silent.
                ack = when(self.newest.as_mut()) => {
                    self.newest = None;
                    ack.map(|ack| (offset, covered) = (ack.offset, self.stored.messages + self.taken as u64))
                }
                cause = self.producer.stopped(), if watches => Err(cause),
            };
            if let Err(error) = step {
                self.recover(error, offset.as_ref(), covered).await?;
            }
        }
    }

    /// A server refuses a batch as a whole: for its size, or for one message that is over a limit. Ever
    /// smaller batches get past the first, and single out the second.
    ///
    /// A producer that the server has forgotten is replaced, if all that it stored is still there. The offset
    /// `acknowledged` can show that for the first `covered` messages.
    async fn recover(
        &mut self,
        error: Error,
        acknowledged: Option<&Offset>,
        covered: u64,
    ) -> Result<(), Error> {
        let error = self.producer.close().await.err().unwrap_or(error);
        if self.in_doubt() > 0 {
            return Err(error);
        }
        if is_about_content(&error) && self.batch_bytes > 1 {
            self.batch_bytes = self.batch_bytes.div_ceil(16);
        } else if error.kind() != ErrorKind::ProducerExpired
            || !self.has_own_id
            || covered < self.stored.messages
            || !self.still_holds(acknowledged).await
        {
            return Err(error);
        }
        self.producer = self.settings.clone().max_batch_bytes(self.batch_bytes).build()?;
        (self.taken, self.settled, self.newest) = (0, 0, None);
        Ok(())
    }

    /// The server checks an offset against the stream's history before it looks for the data.
    async fn still_holds(&self, offset: Option<&Offset>) -> bool {
        let Some(offset) = offset else { return false };
        let read = self.stream.read().start(offset.clone()).max_bytes(1).bytes().next_batch().await;
        read.err().is_none_or(|error| error.code() == Some("OFFSET_TRIMMED"))
    }

    fn settle(&mut self) {
        self.settle_up_to(self.producer.progress().stored);
    }

    fn settle_up_to(&mut self, stored: u64) {
        while self.settled < stored
            && let Some(piece) = self.unsettled.pop_front()
        {
            self.settled += 1;
            self.taken -= 1;
            self.stored.messages += 1;
            self.stored.bytes += piece.len as u64;
            self.stored.end = piece.end;
        }
    }

    /// How many of the unsettled messages may be stored.
    fn in_doubt(&mut self) -> usize {
        let progress = self.producer.progress();
        self.settle_up_to(progress.stored);
        (progress.unknown + progress.pending) as usize
    }

    fn amount(&self) -> String {
        self.format.amount(self.stored.messages, self.stored.bytes)
    }

    fn blame(&self, error: Error) -> Failure {
        match self.unsettled.front() {
            Some(piece)
                if is_about_content(&error) && self.batch_bytes == 1 && self.format != Format::Binary =>
            {
                let name = name_message(piece.first_line, piece.end);
                Failure::new(Exit::BadMessage, format!("the server refused {name}: {error}"))
            }
            _ => error.into(),
        }
    }

    /// Adds what is stored, what may be, and what is not.
    fn account(&mut self, mut failure: Failure) -> Failure {
        let last_in_doubt = self.in_doubt().checked_sub(1).and_then(|last| self.unsettled.get(last));
        let (unit, end) = (self.format.unit(), self.stored.end);
        if end > 0 {
            failure = failure.and(format!("stored: {}, up to and including {unit} {end}", self.amount()));
        }
        if let Some(last) = last_in_doubt {
            failure.exit = Exit::OutcomeUnknown;
            failure = failure.and(format!("may be stored: {unit}s {} to {}", end + 1, last.end));
        }
        failure.and(match last_in_doubt.map_or(end, |last| last.end) {
            0 => "nothing was stored".to_owned(),
            end => format!("not stored: from {unit} {} on", end + 1),
        })
    }
}

fn is_about_content(error: &Error) -> bool {
    error.status() == Some(413) || error.code() == Some("INVALID_JSON")
}

/// Never resolves for `None`.
async fn when<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

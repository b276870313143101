use std::{sync::Arc, time::Duration};

use super::{
    Handle, Producer,
    batcher::Batcher,
    driver::{Driver, Shared},
    machine::{Machine, Settings},
};
use crate::{Create, Error, Result, StreamHandle, append::ONCE_PREFIX, create::OrCreate, wire};

const MAX_BUFFER_BYTES: usize = if usize::BITS < 64 { 1 << 28 } else { u32::MAX as usize };

/// The settings of a [`Producer`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ProducerBuilder {
    stream: StreamHandle,
    id: String,
    create: Option<Create>,
    settings: Settings,
    linger: Duration,
    max_batch_bytes: usize,
    max_message_bytes: usize,
    max_json_depth: usize,
    buffer_bytes: usize,
}

impl ProducerBuilder {
    pub(crate) fn new(stream: StreamHandle, id: String) -> Self {
        let retry = stream.transport.retry;
        Self {
            stream,
            id,
            create: None,
            settings: Settings { epoch: None, max_in_flight: 5, deadline: Duration::from_secs(120), retry },
            linger: Duration::from_millis(5),
            max_batch_bytes: 1 << 20,
            // Tailwater's default limit on a request, less the brackets around a JSON batch.
            max_message_bytes: (16 << 20) - 2,
            max_json_depth: 128,
            buffer_bytes: 32 << 20,
        }
    }

    /// Uses this epoch, and does not claim a fresh one. It is at most 2^53 - 1.
    ///
    /// It must be higher than every epoch used before under this id, and no other process may have it.
    /// A lower one gives [`Fenced`](crate::ErrorKind::Fenced), and a used one
    /// [`EpochReused`](crate::ErrorKind::EpochReused).
    pub fn epoch(mut self, epoch: u64) -> Self {
        self.settings.epoch = Some(epoch);
        self
    }

    /// Creates the stream with the first batch if it is missing, as [`Append::or_create`](crate::Append::or_create)
    /// does. A stream that is deleted after that batch is not created again.
    pub fn or_create(mut self, create: Create) -> Self {
        self.create = Some(create);
        self
    }

    /// How many batches may be on their way at once. The default is 5.
    pub fn max_in_flight(mut self, batches: usize) -> Self {
        self.settings.max_in_flight = batches;
        self
    }

    /// How long a batch that is not full waits for more messages. The default is 5 ms.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.linger = linger;
        self
    }

    /// The size at which a batch is full. The default is 1 MiB. A larger message travels alone.
    pub fn max_batch_bytes(mut self, bytes: usize) -> Self {
        self.max_batch_bytes = bytes;
        self
    }

    /// The largest message taken. The default, 16 MiB less 2 bytes, is what Tailwater takes by default.
    ///
    /// Keep it within the server's limit: a batch that the server refuses stops the producer.
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.max_message_bytes = bytes;
        self
    }

    /// How many arrays and objects a JSON message may nest. The default, 128, is Tailwater's too.
    ///
    /// Keep it within the server's limit: a batch that the server refuses stops the producer.
    pub fn max_json_depth(mut self, levels: usize) -> Self {
        self.max_json_depth = levels;
        self
    }

    /// How much may be unacknowledged before appending waits. The default is 32 MiB.
    ///
    /// Each message counts as its length plus 64 bytes. One that is longer than the buffer is refused.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.buffer_bytes = bytes;
        self
    }

    /// How long after its first attempt a batch is given up, which stops the producer.
    ///
    /// The default is 120 s. `Duration::MAX` never gives up.
    pub fn delivery_deadline(mut self, deadline: Duration) -> Self {
        self.settings.deadline = deadline;
        self
    }

    /// Checks the settings, and starts the producer's task on the current Tokio runtime.
    ///
    /// Nothing is sent, and no other producer is fenced, until the first message.
    pub fn build(self) -> Result<Producer> {
        self.check()?;
        let id = wire::value("the producer id", &self.id)?;
        let (content_type, framing) = self.stream.write_format()?;
        let create = self.create.map(|create| OrCreate::new(&create, &self.stream)).transpose()?;
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| Error::invalid_input("a producer must be built inside a Tokio runtime"))?;
        let batcher = Batcher::new(framing, self.max_batch_bytes, self.linger);
        let machine = Machine::new(batcher, self.settings, random_seed()?);
        let shared = Arc::new(Shared::new(machine, self.buffer_bytes));
        runtime.spawn(Driver { shared: shared.clone(), stream: self.stream, id, content_type, create }.run());
        Ok(Producer(Arc::new(Handle {
            shared,
            id: self.id,
            framing,
            max_message_bytes: self.max_message_bytes.min(self.buffer_bytes),
            max_json_depth: self.max_json_depth,
            buffer_bytes: self.buffer_bytes,
        })))
    }

    fn check(&self) -> Result<()> {
        let problem = if self.id.starts_with(ONCE_PREFIX) {
            format!("producer ids that start with {ONCE_PREFIX:?} are kept for idempotency keys")
        } else if self.settings.epoch > Some(wire::MAX_NUMBER) {
            format!("epoch must be at most {}", wire::MAX_NUMBER)
        } else if self.buffer_bytes > MAX_BUFFER_BYTES {
            format!("buffer_bytes must be at most {MAX_BUFFER_BYTES}")
        } else {
            let zeros = [
                ("max_in_flight", self.settings.max_in_flight == 0),
                ("max_batch_bytes", self.max_batch_bytes == 0),
                ("max_message_bytes", self.max_message_bytes == 0),
                ("buffer_bytes", self.buffer_bytes == 0),
                ("delivery_deadline", self.settings.deadline.is_zero()),
            ];
            let Some((name, _)) = zeros.iter().find(|(_, is_zero)| *is_zero) else { return Ok(()) };
            format!("{name} must be above zero")
        };
        Err(Error::invalid_input(problem))
    }
}

/// From the system, since rivals that share a seed would claim the same epoch.
fn random_seed() -> Result<u64> {
    let mut seed = [0; 8];
    aws_lc_rs::rand::fill(&mut seed)
        .map_err(|_| Error::invalid_input("the system gives no random numbers"))?;
    Ok(u64::from_ne_bytes(seed))
}

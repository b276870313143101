//! A set of streams on one server, and the account of what was appended to them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tailwater_conformance::{JSON, TEXT};

use crate::http::{Connection, Target};
use crate::mix::{self, Mix};
use crate::records::{self, Audit, RECORD};
use crate::servers::{Kind, Server};

/// In a larger set, only this many streams are read back.
pub const MOST_AUDITED: usize = 5000;
pub const MIB: usize = 1 << 20;

/// One writer of one stream, with at most one append on its way. With producer headers it is a producer.
#[derive(Debug)]
pub struct Lane {
    pub id: usize,
    /// In records.
    pub acknowledged: usize,
}

/// The parts of an append that do not change, encoded once.
#[derive(Debug)]
pub struct Appends {
    before_stream: String,
    after_stream: String,
    streams: usize,
    producers: bool,
    /// What stands before and after a body's records.
    quote: &'static [u8],
    pub mix: Option<Mix>,
}

impl Appends {
    /// Appends the lane's next `count` records. `request` is only a buffer.
    pub async fn send(
        &self,
        connection: &mut Connection,
        lane: &mut Lane,
        count: usize,
        request: &mut Vec<u8>,
    ) -> Result<()> {
        request.clear();
        let stream = lane.id % self.streams;
        let length = count * RECORD + 2 * self.quote.len();
        write!(request, "{}{stream}{}{length}\r\n", self.before_stream, self.after_stream)?;
        if self.producers {
            let (id, seq) = (lane.id, lane.acknowledged);
            write!(request, "producer-id: p{id}\r\nproducer-epoch: 0\r\nproducer-seq: {seq}\r\n")?;
        }
        request.extend_from_slice(b"\r\n");
        request.extend_from_slice(self.quote);
        (0..count).for_each(|index| records::put(request, lane.id, lane.acknowledged + index));
        request.extend_from_slice(self.quote);
        // A producer's 204 would mean a duplicate.
        connection.exchange(request, if self.producers { 200 } else { 204 }).await.context("an append")?;
        lane.acknowledged += count;
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// Appends of text.
    Plain,
    /// Appends of text to streams with a TTL, and the other requests of a [`Mix`] among them.
    Mixed,
    /// Each append is one JSON string. The workload reads these streams back itself.
    Json,
}

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub streams: usize,
    /// How many appends may be on their way at once.
    pub writers: usize,
    pub producers: bool,
    pub traffic: Traffic,
}

impl Shape {
    pub const SINGLE: Self = Self::plain(1, 1);

    pub const fn plain(streams: usize, writers: usize) -> Self {
        Self { streams, writers, producers: false, traffic: Traffic::Plain }
    }
}

pub struct Streams {
    pub server: Server,
    pub shape: Shape,
    pub appends: Arc<Appends>,
    /// In the order of their next turn.
    pub lanes: VecDeque<Lane>,
    prefix: String,
}

impl Streams {
    pub async fn create(server: Server, shape: Shape) -> Result<Self> {
        Self::create_at(server, shape, fresh_path()).await
    }

    /// The paths are `prefix`, a dash and a number.
    pub async fn create_at(server: Server, shape: Shape, prefix: String) -> Result<Self> {
        let (before, after) = server.target().around_path("POST");
        let durability = if server.kind == Kind::Ephemeral { "stream-durability: ephemeral\r\n" } else { "" };
        let (content_type, quote) = if shape.traffic == Traffic::Json { (JSON, "\"") } else { (TEXT, "") };
        let appends = Arc::new(Appends {
            before_stream: format!("{before}{prefix}-"),
            after_stream: format!("{after}{durability}content-type: {content_type}\r\ncontent-length: "),
            streams: shape.streams,
            producers: shape.producers,
            quote: quote.as_bytes(),
            mix: (shape.traffic == Traffic::Mixed).then(Mix::new),
        });
        let mut lanes: Vec<_> =
            (0..shape.streams.max(shape.writers)).map(|id| Lane { id, acknowledged: 0 }).collect();
        // Streams are not written in the order of their rows.
        fastrand::Rng::with_seed(1).shuffle(&mut lanes);
        let streams = Self { server, shape, appends, lanes: lanes.into(), prefix };
        let create = async |connection: &mut Connection, n| match shape.traffic {
            Traffic::Mixed => connection.create_with_ttl(&streams.path(n), content_type, mix::TTL).await,
            Traffic::Plain | Traffic::Json => connection.create(&streams.path(n), content_type).await,
        };
        for_each(streams.server.target(), 0..shape.streams, create).await?;
        Ok(streams)
    }

    pub fn path(&self, stream: usize) -> String {
        format!("{}-{stream}", self.prefix)
    }

    /// Appends batches of 1 MiB to the first lane, and returns the offset before each.
    pub async fn fill(&mut self, mib: usize) -> Result<Vec<String>> {
        let (mut connection, mut request) = (self.server.target().connect().await?, Vec::new());
        let mut offsets = vec![connection.tail(&self.path(0)).await?];
        for _ in 0..mib {
            self.appends.send(&mut connection, &mut self.lanes[0], MIB / RECORD, &mut request).await?;
            offsets.push(connection.next_offset()?);
        }
        offsets.pop();
        Ok(offsets)
    }

    /// Reads one stream, which must hold just what was acknowledged. `counts` is from [`Self::counts`].
    pub async fn audit(&self, connection: &mut Connection, stream: usize, counts: &[usize]) -> Result<()> {
        let lanes = (stream..counts.len()).step_by(self.shape.streams);
        let mut audit = Audit::new(lanes.map(|lane| (lane, counts[lane])));
        connection.catch_up(&self.path(stream), |piece| audit.read(piece)).await?;
        audit.finish().with_context(|| format!("in {}", self.path(stream)))
    }

    /// The acknowledged records, by lane.
    pub fn counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.shape.streams.max(self.shape.writers)];
        self.lanes.iter().for_each(|lane| counts[lane.id] = lane.acknowledged);
        counts
    }

    /// Reads the streams back. A server that stays up is then rid of them.
    pub async fn verify(self) -> Result<()> {
        let (all, counts) = (0..self.shape.streams, self.counts());
        if self.server.kind != Kind::Nothing {
            let sample = all.clone().step_by(all.len().div_ceil(MOST_AUDITED));
            let audit = async |connection: &mut Connection, n| self.audit(connection, n, &counts).await;
            let audited = for_each(self.server.other_target(), sample, audit).await;
            audited.with_context(|| format!("reading back from {}", self.server.kind))?;
        }
        if let Some(mix) = &self.appends.mix {
            mix.verify(self.server.other_target()).await?;
        }
        if self.server.kind == Kind::Url {
            let delete = async |connection: &mut Connection, n| connection.delete(&self.path(n)).await;
            for_each(self.server.target(), all, delete).await?;
        }
        Ok(())
    }
}

/// A name that no earlier run has used.
pub fn fresh_path() -> String {
    format!("bench-{:08x}", fastrand::u32(..))
}

/// Works through `items` on several connections, for what is not measured.
pub async fn for_each(
    target: &Target,
    items: impl ExactSizeIterator<Item = usize>,
    work: impl AsyncFn(&mut Connection, usize) -> Result<()>,
) -> Result<()> {
    let connections = items.len().min(100);
    let items = RefCell::new(items);
    let next = || items.borrow_mut().next();
    let worker = async |_| {
        let mut connection = target.connect().await?;
        while let Some(item) = next() {
            work(&mut connection, item).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..connections).map(worker)).await.map(drop)
}

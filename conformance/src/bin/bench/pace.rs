//! Appends at a fixed rate. Latency runs from when an append was due, not from when it was sent, so a
//! stall counts against every append that it held up.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::streams::Streams;

/// A sleep ends late by about this much, which would count as the server's latency.
const SPIN: Duration = Duration::from_micros(200);

#[derive(Debug, Clone, Copy)]
pub struct Pace {
    interval: Duration,
    /// How many of the first appends do not count.
    pub warm_up: usize,
    pub total: usize,
}

impl Pace {
    pub fn new(per_second: u32, window: Duration) -> Self {
        let counted = (window.as_secs_f64() * f64::from(per_second)).ceil() as usize;
        let warm_up = counted.div_ceil(10);
        Self { interval: Duration::from_secs(1) / per_second, warm_up, total: warm_up + counted }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub due: Instant,
    pub acknowledged: Instant,
}

/// Appends on one connection to the first node, and returns every timing, those of the warm-up too.
pub async fn append(streams: &mut Streams, pace: Pace) -> Result<Vec<Timing>> {
    let (target, appends) = (streams.server.target().clone(), streams.appends.clone());
    let mut lane = streams.lanes.pop_front().context("no lane")?;
    let run = async move {
        let (mut connection, mut request) = (target.connect().await?, Vec::new());
        let mut timings = Vec::with_capacity(pace.total);
        let mut due = Instant::now();
        for _ in 0..pace.total {
            due += pace.interval;
            block_until(due);
            appends.send(&mut connection, &mut lane, 1, &mut request).await?;
            timings.push(Timing { due, acknowledged: Instant::now() });
        }
        anyhow::Ok((lane, timings))
    };
    // On a thread that may block, since tokio's timers have steps of 1 ms.
    let (done, outcome) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    std::thread::spawn(move || done.send(runtime.block_on(run)));
    let (lane, timings) = outcome.await??;
    streams.lanes.push_front(lane);
    Ok(timings)
}

/// The time from due to acknowledged.
pub async fn latency(streams: &mut Streams, pace: Pace) -> Result<Latencies> {
    let timings = append(streams, pace).await?;
    Ok(timings[pace.warm_up..].iter().map(|timing| timing.acknowledged - timing.due).collect())
}

fn block_until(due: Instant) {
    std::thread::sleep(due.saturating_duration_since(Instant::now() + SPIN));
    while Instant::now() < due {
        std::hint::spin_loop();
    }
}

/// Sorted.
#[derive(Debug)]
pub struct Latencies(Vec<Duration>);

impl Latencies {
    /// In milliseconds, by nearest rank.
    pub fn percentile(&self, percent: usize) -> f64 {
        let rank = (self.0.len() * percent).div_ceil(100).max(1);
        self.0.get(rank - 1).map_or(f64::NAN, |latency| latency.as_secs_f64() * 1000.0)
    }
}

impl FromIterator<Duration> for Latencies {
    fn from_iter<T: IntoIterator<Item = Duration>>(latencies: T) -> Self {
        let mut latencies = Vec::from_iter(latencies);
        latencies.sort_unstable();
        Self(latencies)
    }
}

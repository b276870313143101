//! The benchmark. Run it with `conformance/bench`; `docs/performance.md` gives the method.

mod answers;
mod chart;
mod chats;
mod http;
mod load;
mod machine;
mod mix;
mod options;
mod pace;
mod proxy;
mod records;
mod report;
mod servers;
mod sse;
mod streams;
mod workloads;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use options::{Options, Sizes};
use report::Report;
use servers::{Kind, Servers};

const MEANINGLESS: &str = "This was a smoke test or an unoptimised build: the figures mean nothing.";

/// What every workload is given.
struct Bench {
    rounds: usize,
    /// The length of one measurement.
    window: Duration,
    /// How long `held-snapshot` holds its snapshot, and how long `steady-chats` runs.
    hold: Duration,
    sizes: Sizes,
    smoke: bool,
    servers: Servers,
    report: Report,
}

impl Bench {
    /// Keeps one server's unwritten pages out of the next one's measurement.
    async fn settle(&self) {
        if !self.smoke {
            machine::flush_disk().await;
        }
    }

    fn is_meaningless(&self) -> bool {
        self.smoke || cfg!(debug_assertions)
    }

    fn write_chart(&self, file: &Path) -> Result<()> {
        let title = format!("Appends a second: 256 B each, from {} connections", self.sizes.connections);
        let (rounds, window) = (self.rounds, self.window);
        let mut captions = vec![
            format!(
                "A bar is the median round, and its line runs from the lowest to the highest. Rounds: {rounds}, of {window:?} each."
            ),
            format!("Machine: {}.", machine::description()),
        ];
        captions.extend(self.is_meaningless().then(|| MEANINGLESS.to_owned()));
        let svg = chart::svg(&title, &self.report.bars(), &captions);
        std::fs::write(file, svg).with_context(|| format!("cannot write the chart to {}", file.display()))
    }
}

/// One thread, so that the load takes at most one core from the servers.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: Options) -> Result<()> {
    options.check_chart()?;
    let started = Instant::now();
    let mut bench = Bench {
        rounds: options.rounds(),
        window: options.window(),
        hold: options.hold(),
        sizes: if options.smoke { Sizes::SMOKE } else { Sizes::FULL },
        smoke: options.smoke,
        servers: Servers::new(&options).await?,
        report: Report::default(),
    };
    let mut failed = Vec::new();
    for workload in options.workloads() {
        let began = Instant::now();
        // One timer for all, since one for each request would slow the load.
        let patience = workload.time_limit(&bench);
        let outcome = tokio::time::timeout(patience, workload.run(&mut bench)).await;
        let outcome = outcome.context("it did not finish").flatten();
        bench.servers.drop_databases().await;
        match outcome {
            Ok(()) => {
                bench.report.confirm();
                eprintln!("{workload}: done in {:.1?}", began.elapsed());
            }
            Err(error) => {
                bench.report.retract(&workload.to_string(), &error);
                failed.push(workload.to_string());
            }
        }
    }

    println!("\n{}", bench.report.table());
    println!("- Machine: {}.", machine::description());
    if let Some(description) = bench.servers.describe_postgres().await? {
        println!("- {description}.");
    }
    println!(
        "- Rounds: {}, of {:?} each. The run took {:.0?}.",
        bench.rounds,
        bench.window,
        started.elapsed()
    );
    for note in bench.report.notes() {
        println!("- {note}");
    }
    if bench.is_meaningless() {
        println!("- {MEANINGLESS}");
    }
    ensure!(failed.is_empty(), "these workloads failed: {}", failed.join(", "));
    options.chart.map_or(Ok(()), |file| bench.write_chart(&file))
}

//! What Linux tells about the machine and its processes.

use std::fs::read_to_string;
use std::process::Command;

use tailwater_conformance::output_of;

/// The unit of processor time in /proc.
const TICK_MICROS: f64 = 10_000.0;

pub fn description() -> String {
    let field = |file: &str, name: &str| {
        let text = read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    let model = field("/proc/cpuinfo", "model name").unwrap_or_else(|| "an unknown processor".to_owned());
    let kib = field("/proc/meminfo", "MemTotal").and_then(|total| total.trim_end_matches(" kB").parse().ok());
    format!("{cores} cores of {model}, {:.0} GiB of memory", kib.unwrap_or(f64::NAN) / f64::from(1 << 20))
}

/// Writes out the file system that the servers' directories are on.
pub async fn flush_disk() {
    let mut sync = Command::new("sync");
    sync.arg("--file-system").arg(std::env::temp_dir());
    output_of(sync).await;
}

fn numbers(text: &str) -> Vec<f64> {
    text.split_whitespace().map(|field| field.parse().unwrap_or(0.0)).collect()
}

fn sum(numbers: &[f64], fields: &[usize]) -> f64 {
    fields.iter().filter_map(|at| numbers.get(*at)).sum()
}

/// User and system time, with that of children which have ended.
fn ticks_of(process: &str) -> f64 {
    let stat = read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    // Counted from after the program's name.
    sum(&numbers(stat.rsplit(')').next().unwrap_or_default()), &[11, 12, 13, 14])
}

/// The processor time that these processes have taken so far.
pub fn micros_of(pids: &[u32]) -> f64 {
    pids.iter().map(|pid| ticks_of(&pid.to_string()) * TICK_MICROS).sum()
}

/// In ticks.
#[derive(Debug)]
pub struct CpuTime {
    load: f64,
    server: f64,
    busy: f64,
    idle: f64,
}

impl CpuTime {
    /// The calling thread is the load.
    pub fn now(server: &[u32]) -> Self {
        let machine =
            numbers(read_to_string("/proc/stat").unwrap_or_default().lines().next().unwrap_or_default());
        Self {
            load: ticks_of("thread-self"),
            server: server.iter().map(|pid| ticks_of(&pid.to_string())).sum(),
            busy: sum(&machine, &[1, 2, 3, 6, 7]),
            idle: sum(&machine, &[4, 5]),
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            load: self.load - earlier.load,
            server: self.server - earlier.server,
            busy: self.busy - earlier.busy,
            idle: self.idle - earlier.idle,
        }
    }

    /// For the whole machine.
    pub fn busy_seconds(&self) -> f64 {
        self.busy * TICK_MICROS / 1e6
    }

    pub fn describe(&self, appends: f64) -> String {
        let each = |ticks: f64| ticks.max(0.0) * TICK_MICROS / appends;
        format!(
            "CPU µs an append: load {:.1}, server {:.1}, database and all else {:.1}; {:.0}% idle",
            each(self.load),
            each(self.server),
            each(self.busy - self.load - self.server),
            100.0 * self.idle / (self.idle + self.busy)
        )
    }
}

//! A bash session that blocks are typed into.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use regex::Regex;
use rustix::process::Signal;
use tailwater_conformance::Process;

/// Runs what is appended to `input`, in the folder $1, with all output in the log. A command that fails ends
/// the session. Its process group is its own, so `kill 0` ends just what the session started.
const SESSION: &str = r#"
trap 'kill -KILL 0' TERM
tail -s 0.02 -n +1 -f input | { cd "$1" && bash -e -o pipefail >&2; kill -KILL 0; } &
wait
"#;

pub struct Terminal {
    process: Process,
    input: File,
    /// How many bytes of the output have been compared with the guide.
    compared: usize,
}

impl Terminal {
    /// `bash` brings the session's environment.
    pub fn open(name: &str, mut bash: Command, folder: &Path) -> Self {
        let mut process = Process::new(&format!("terminal-{name}"), Signal::TERM);
        let input = File::create(process.dir().join("input")).unwrap();
        process.spawn(bash.args(["-c", SESSION, name]).arg(folder).process_group(0));
        Self { process, input, compared: 0 }
    }

    pub fn process_group(&self) -> u32 {
        self.process.pid()
    }

    /// Returns at once.
    pub fn start(&mut self, commands: &str) {
        let busy = self.process.dir().join("busy");
        File::create(&busy).unwrap();
        writeln!(self.input, "{{\n{commands}\n}} < /dev/null; rm '{}'", busy.display()).unwrap();
    }

    pub async fn run(&mut self, commands: &str) {
        self.start(commands);
        self.process.wait_until_ready(is_idle).await;
    }

    /// Waits until this is all that was printed since the last call. `…` stands for any part of a line.
    pub async fn shows(&mut self, expected: &str) {
        let pattern = format!(r"\A{}\z", regex::escape(&tidy(expected)).replace('…', ".+"));
        let (pattern, from) = (Regex::new(&pattern).unwrap(), self.compared);
        let matches = |output: &str| pattern.is_match(&tidy(&output[from..]));
        self.process.wait_until_ready(|process| is_idle(process) || matches(&process.logs())).await;
        let output = self.process.logs();
        assert!(matches(&output), "the guide shows:\n{expected}\nbut the terminal has:\n{}", &output[from..]);
        self.compared = output.len();
    }
}

fn is_idle(process: &Process) -> bool {
    !process.dir().join("busy").exists()
}

/// Without the white space that a reader cannot see.
fn tidy(text: &str) -> String {
    Vec::from_iter(text.lines().map(str::trim_end)).join("\n").trim_matches('\n').to_owned()
}

//! Runs `tailwater` with pipes, as a shell would.

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tailwater_conformance::{Node, tailwater, within};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};

/// A shell whose `TAILWATER_URL` is set.
pub struct Shell {
    url: String,
}

/// A node on SQLite, and a shell that points at it.
pub async fn start() -> (Node, Shell) {
    start_with("").await
}

pub async fn start_with(config: &str) -> (Node, Shell) {
    let node = Node::builder().config(config).start().await;
    let shell = Shell::new(node.url());
    (node, shell)
}

impl Shell {
    pub fn new(url: &str) -> Self {
        Self { url: url.to_owned() }
    }

    /// The words of `line` are split at spaces, with no quoting.
    pub fn command(&self, line: &str) -> Command {
        let mut command = tailwater();
        command.args(line.split(' ')).env("TAILWATER_URL", &self.url).env("no_proxy", "127.0.0.1");
        command
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::spawn(self.command(line))
    }

    pub async fn run(&self, line: &str) -> Ended {
        self.pipe("", line).await
    }

    pub async fn pipe(&self, input: impl AsRef<[u8]>, line: &str) -> Ended {
        let mut running = self.spawn(line);
        running.write(input).await;
        running.finish().await
    }

    /// The output of a command that must succeed, without its last line break.
    pub async fn output(&self, line: &str) -> String {
        self.run(line).await.exits(0).text().trim_end().to_owned()
    }
}

pub struct Running {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Option<BufReader<ChildStdout>>,
    stderr: BufReader<ChildStderr>,
}

impl Running {
    pub fn spawn(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        let (stdin, stdout) = (child.stdin.take(), child.stdout.take().map(BufReader::new));
        Self { stdin, stdout, stderr: BufReader::new(child.stderr.take().unwrap()), child }
    }

    /// A command that has failed does not read the rest of its input, so a broken pipe is no error.
    pub async fn write(&mut self, input: impl AsRef<[u8]>) {
        let _ = within("the input is read", self.stdin.as_mut().unwrap().write_all(input.as_ref())).await;
    }

    pub async fn line(&mut self) -> String {
        let mut line = String::new();
        within("a line is printed", self.stdout.as_mut().unwrap().read_line(&mut line)).await.unwrap();
        line.trim_end().to_owned()
    }

    pub async fn warning(&mut self) -> String {
        let mut line = String::new();
        within("a warning is printed", self.stderr.read_line(&mut line)).await.unwrap();
        line
    }

    pub fn close_stdout(&mut self) {
        self.stdout = None;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    /// Ends the input, and waits.
    pub async fn finish(mut self) -> Ended {
        self.stdin = None;
        self.wait().await
    }

    /// Waits with the input still open.
    pub async fn wait(mut self) -> Ended {
        let (mut stdout, mut stderr) = (Vec::new(), String::new());
        let read_stdout = async {
            if let Some(pipe) = &mut self.stdout {
                pipe.read_to_end(&mut stdout).await.unwrap();
            }
        };
        let all =
            async { tokio::join!(self.child.wait(), self.stderr.read_to_string(&mut stderr), read_stdout) };
        let (status, ..) = within("the command ends", all).await;
        Ended { code: status.unwrap().code(), stdout, stderr }
    }
}

pub struct Ended {
    code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stderr: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "{words:?} is not in: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says_nothing(self) -> Self {
        assert_eq!(self.stderr, "");
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert_eq!(self.text(), text, "stderr: {}", self.stderr);
        self
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }
}

/// A number on each line.
pub fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

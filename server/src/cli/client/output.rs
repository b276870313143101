//! Writing to stdout and stderr. `println!` would panic on a closed pipe.

use std::{
    fmt::Display,
    io::{self, Write as _},
};

use clap::Args;
use tokio::io::AsyncWriteExt;

use super::failure::{Exit, Failure, Result};

pub async fn print(data: impl AsRef<[u8]>) -> Result {
    let mut stdout = tokio::io::stdout();
    let written = async {
        stdout.write_all(data.as_ref()).await?;
        stdout.flush().await
    };
    written.await.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::output_closed(),
        _ => Failure::new(Exit::Other, format!("cannot write to standard output: {error}")),
    })
}

pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "tailwater: {}", printable(&message.to_string()));
}

#[derive(Args)]
pub struct Verbosity {
    /// Show only warnings and errors on stderr
    #[arg(short, long)]
    pub quiet: bool,
}

impl Verbosity {
    /// Tells a person what was done.
    pub fn confirm(&self, message: impl Display) {
        if !self.quiet {
            let _ = writeln!(io::stderr(), "{message}");
        }
    }
}

/// Escapes control characters, so that a name cannot fake a line or steer the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown
}

/// Resolves when stdout is a pipe that has lost its reader, which a write would show only at the next message.
pub async fn closed() {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;

        use tokio::{io::Interest, net::unix::pipe};
        // Nothing is written through it, so it need not be made non-blocking. A file cannot be watched.
        if let Ok(stdout) =
            io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked)
            && stdout.ready(Interest::ERROR).await.is_ok()
        {
            return;
        }
    }
    std::future::pending().await
}

//! The `tailwater` command.

mod archive;
mod check_config;
mod client;
mod completions;
mod copy;
mod migrate;
mod serve;
mod token;

use std::{error::Error, io::Write, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::config::ServeFlags;

type Outcome = Result<(), Box<dyn Error>>;

/// A Durable Streams server on PostgreSQL or SQLite, and its client.
#[derive(Parser)]
#[command(name = "tailwater", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a server
    Serve(Box<ServeFlags>),
    #[command(flatten)]
    Client(Box<client::Command>),
    /// Bring the database's schema up to date, for servers whose role may not change it, or make shards on Citus
    Migrate(migrate::Arguments),
    /// Copy a stopped deployment from SQLite to PostgreSQL, or from either to Citus
    Copy(copy::Arguments),
    /// Look after the bucket that holds old data
    #[command(subcommand)]
    Archive(archive::Command),
    /// Validate a configuration file, and show which rule each path gets
    CheckConfig(check_config::Arguments),
    /// Print a token that grants access to some streams for a while
    Token(token::Arguments),
    /// Print a script that gives a shell tab completion
    Completions(completions::Arguments),
}

/// The whole of the binary. Not part of the library's interface.
pub fn main() -> ExitCode {
    // Where the system gives huge pages unasked, they make the unused part of each connection's buffers resident.
    #[cfg(target_os = "linux")]
    rustix::thread::disable_transparent_huge_pages(true).ok();
    let command = Cli::parse().command;
    let runtime = match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return report(Err(error.into())),
    };
    let code = runtime.block_on(run(command));
    // A read of standard input may still be blocking a thread.
    runtime.shutdown_background();
    code
}

async fn run(command: Command) -> ExitCode {
    report(match command {
        Command::Serve(flags) => serve::serve(*flags).await,
        Command::Client(command) => return command.run().await,
        Command::Migrate(arguments) => migrate::run(arguments).await,
        Command::Copy(arguments) => copy::run(arguments).await,
        Command::Archive(command) => archive::run(command).await,
        Command::CheckConfig(arguments) => check_config::run(&arguments),
        Command::Token(arguments) => token::run(arguments),
        Command::Completions(arguments) => completions::run(&arguments),
    })
}

fn report(outcome: Outcome) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    writeln!(std::io::stderr(), "tailwater: {error}").ok();
    ExitCode::FAILURE
}

/// Unlike `println!`, does not panic when nobody reads.
fn print(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").ok();
}

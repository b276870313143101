//! The commands that talk to a server, built on the client library.
//!
//! Standard output carries what a script would use: data, offsets and listings. All else goes to stderr.

mod append;
mod checkpoint;
mod compact;
mod connect;
mod describe;
mod failure;
mod manage;
mod output;
mod read;
mod tenants;

use std::process::ExitCode;

use clap::Subcommand;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create a stream, or a fork of one, and print its tail offset
    Create(manage::Create),
    /// Append a message, or all of standard input, exactly once
    Append(append::Append),
    /// Print a stream up to its present end
    Read(read::Read),
    /// Follow a stream until it is closed, starting with its last 10 JSON messages
    Tail(read::Tail),
    /// Show a stream's settings and state
    Info(describe::Info),
    /// Close a stream for good, and print its final offset
    Close(manage::Close),
    /// Remove the data before an offset, and print the earliest offset kept
    Trim(manage::Trim),
    /// Replace a State Protocol stream's history with the latest state of each key
    Compact(compact::Compact),
    /// Delete a stream and its data, or erase all under a prefix
    Delete(tenants::Delete),
    /// List streams in the order of their paths
    List(describe::List),
    /// Count the streams under a prefix, and their bytes
    Usage(tenants::Usage),
}

impl Command {
    pub(super) async fn run(self) -> ExitCode {
        let result = match self {
            Self::Create(command) => command.run().await,
            Self::Append(command) => command.run().await,
            Self::Read(command) => command.run().await,
            Self::Tail(command) => command.run().await,
            Self::Info(command) => command.run().await,
            Self::Close(command) => command.run().await,
            Self::Trim(command) => command.run().await,
            Self::Compact(command) => command.run().await,
            Self::Delete(command) => command.run().await,
            Self::List(command) => command.run().await,
            Self::Usage(command) => command.run().await,
        };
        result.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
    }
}

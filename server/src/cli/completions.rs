//! `tailwater completions`.

use std::{
    io::{self, Write},
    sync::LazyLock,
};

use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;

use super::{Cli, Outcome};

#[derive(Args)]
#[command(after_help = "For bash, put this in ~/.bashrc: eval \"$(tailwater completions bash)\"")]
pub(super) struct Arguments {
    /// The shell that will run the script
    shell: Shell,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    static COMMAND: LazyLock<Command> = LazyLock::new(Cli::command);
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut without_hidden(&COMMAND), COMMAND.get_name(), &mut script);
    match io::stdout().write_all(&script) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// The generator offers hidden flags too, and clap cannot remove one from a command.
fn without_hidden(command: &'static Command) -> Command {
    Command::new(command.get_name())
        .version(command.get_version())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments().filter(|argument| !argument.is_hide_set()))
        .subcommands(command.get_subcommands().map(without_hidden))
}

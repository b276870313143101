//! `tailwater token`.

use clap::Args;

use super::{Outcome, print};
use crate::{
    access::mint,
    config::{
        ConfigFlag, TokenFlags,
        values::{Positive, Setting},
    },
    model::{Glob, Grant, Permission},
};

#[derive(Args)]
#[group(id = "token")]
pub(super) struct Arguments {
    /// What the token may do; none implies another
    #[arg(long, required = true, ignore_case = true, value_delimiter = ',', value_name = "PERMISSIONS")]
    allow: Vec<Permission>,
    /// The streams it may do that to: * is one segment, ** any number; may be repeated
    #[arg(long, required = true, value_name = "GLOB", value_parser = Glob::new)]
    stream: Vec<Glob>,
    /// How long the token lasts
    #[arg(long, default_value = "1h", value_name = "DURATION")]
    ttl: String,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    signing: TokenFlags,
}

pub(super) fn run(arguments: Arguments) -> Outcome {
    let Positive(ttl) = Positive::parse(&arguments.ttl).map_err(|cause| format!("--ttl: {cause}"))?;
    let mut config = arguments.config.load()?;
    arguments.signing.apply(&mut config)?;
    let grant = |stream| Grant { stream, allow: arguments.allow.clone() };
    print(mint(&config, &arguments.stream.into_iter().map(grant).collect::<Vec<_>>(), ttl)?);
    Ok(())
}

//! `tailwater copy`.

use clap::Args;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use super::{Outcome, print};
use crate::{
    config::Config,
    store::{self, Progress},
};

#[derive(Args)]
pub(super) struct Arguments {
    /// The data directory, or the PostgreSQL URL, of a deployment that has been stopped
    #[arg(long, value_name = "DIR|URL")]
    from: String,
    /// A PostgreSQL database, with or without shards, that holds no streams or an unfinished copy
    #[arg(long, value_name = "URL")]
    to: String,
}

pub(super) async fn run(Arguments { from, to }: Arguments) -> Outcome {
    let style = ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} rows, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let report = |progress: Progress| {
        bar.set_length(progress.all_rows);
        bar.set_position(progress.verified_rows);
    };
    let copied = store::copy(&from, &to, Config::default().database_wait, report).await;
    bar.finish_and_clear();
    let Progress { streams, verified_rows, written_rows, .. } = copied?;
    let [streams, verified, written] = [streams, verified_rows, written_rows].map(HumanCount);
    print(format_args!(
        "the copy is complete (streams: {streams}, rows written: {written}, rows verified: {verified})"
    ));
    Ok(())
}

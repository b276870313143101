//! `tailwater check-config`.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;

use super::{Outcome, print};
use crate::{
    config::ConfigFlag,
    model::{Mode, Policy, Quota, Rules, StreamPath, Window},
};

#[derive(Args)]
#[group(id = "check")]
pub(super) struct Arguments {
    #[command(flatten)]
    config: ConfigFlag,
    /// Stream paths, as they are after /v1/stream/ once decoded
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let config = arguments.config.load()?;
    let count = config.rules.rules.len();
    match arguments.config.path()? {
        Some(file) => print(format_args!(
            "{} is valid, with {count} rule{}",
            file.display(),
            if count == 1 { "" } else { "s" }
        )),
        None => print("no file was given, so the defaults apply"),
    }
    for text in &arguments.paths {
        let path = StreamPath::new(text, config.limits.max_path_bytes);
        let path = path.map_err(|cause| format!("{text:?} is not a stream's path: {cause}"))?;
        let quotas = Quota::for_path(&config.quotas, &path).into_iter().map(describe_quota);
        print(format_args!(
            "{}: {}{}",
            text.escape_debug(),
            explain(&config.rules, &path),
            String::from_iter(quotas)
        ));
    }
    Ok(())
}

fn describe_quota((tenant, Quota { max, .. }): (&str, &Quota)) -> String {
    let streams = (max.streams < i64::MAX).then(|| format!("{} streams", max.streams));
    let bytes = (max.bytes < i64::MAX).then(|| ByteSize(max.bytes as u64).to_string());
    format!("; {tenant:?} has a quota of {}", Vec::from_iter(streams.into_iter().chain(bytes)).join(" and "))
}

fn explain(rules: &Rules, path: &StreamPath) -> String {
    let source = match rules.find(path) {
        Some((index, rule)) => format!("rule {} ({})", index + 1, rule.matcher),
        None => "default_mode (no rule matches)".to_owned(),
    };
    let policy = rules.policy(path);
    [format!("{} by {source}", policy.mode.as_str())]
        .into_iter()
        .chain(details(policy, &rules.fallback))
        .collect::<Vec<_>>()
        .join("; ")
}

fn details(policy: &Policy, fallback: &Policy) -> impl Iterator<Item = String> {
    let age = |age: Duration| match age.as_secs() % 86_400 {
        // The library would write 90 days as months, days, hours and minutes.
        0 if age.as_secs() > 0 => format!("{}d", age.as_secs() / 86_400),
        _ => humantime::format_duration(age).to_string(),
    };
    let size = |bytes: i64| ByteSize(bytes as u64);
    let (window, retention) = (policy.window, policy.retention);
    [
        (policy.mode == Mode::Ephemeral || window != Window::default())
            .then(|| format!("window {} and {}", age(window.max_age), size(window.max_bytes))),
        retention.max_age.map(|max_age| format!("trimmed after {}", age(max_age))),
        retention.max_bytes.map(|max_bytes| format!("trimmed to {}", size(max_bytes))),
        policy.ttl_seconds.map(|ttl| format!("ttl {}", age(Duration::from_secs(ttl as u64)))),
        policy.idle_close.map(|idle| format!("closed after {} idle", age(Duration::from_secs(idle as u64)))),
        (policy.key_max_age != fallback.key_max_age)
            .then(|| format!("idempotency keys kept for {}", age(policy.key_max_age))),
        policy.producer_max_age.map(|max_age| format!("producers forgotten after {}", age(max_age))),
        (policy.archive_after != fallback.archive_after).then(|| {
            policy
                .archive_after
                .map_or("never archived".to_owned(), |after| format!("archived after {}", age(after)))
        }),
        policy.public_read.then(|| "publicly readable".to_owned()),
    ]
    .into_iter()
    .flatten()
}

//! `tailwater migrate`.

use clap::Args;

use super::{Outcome, print};
use crate::{config::StoreFlags, model::Sharding, server::open_store, store::postgres};

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    store: StoreFlags,
    /// On Citus, spread an empty schema's streams over this many shards. The number cannot be changed later
    #[arg(long, value_name = "N", value_parser = sharding)]
    shards: Option<Sharding>,
    /// Makes the shards on plain PostgreSQL. For Tailwater's own tests, and not part of its interface.
    #[arg(long, hide = true, requires = "shards")]
    test_without_citus: bool,
}

fn sharding(text: &str) -> Result<Sharding, String> {
    text.trim()
        .parse()
        .ok()
        .and_then(Sharding::new)
        .ok_or(format!("expected a number from 1 to {}", Sharding::MAX))
}

pub(super) async fn run(Arguments { store, shards, test_without_citus }: Arguments) -> Outcome {
    let config = store.load()?;
    if let Some(sharding) = shards {
        let url = config
            .database_url
            .as_ref()
            .ok_or("--shards needs --database-url, of a database that has Citus")?;
        postgres::distribute(&url.0, config.database_wait, sharding, !test_without_citus).await?;
    }
    let store = open_store(&config).await?;
    store.close().await;
    print(format_args!("the schema is up to date (store: {})", store.describe()));
    Ok(())
}

//! What callers ask about all streams under a prefix: their usage, and their erasure.

use std::sync::Arc;

use super::{
    budget::Budget,
    failure::{Failure, patiently},
    node::Node,
};
use crate::{
    model::{Prefix, Usage},
    store::{self, Forks, Leftovers, Reach},
};

const MAX_FORKS_NAMED: usize = 1000;

/// All that an erasure has yet to remove, or would remove.
pub struct Remaining {
    pub usage: Usage,
    pub forks: Forks,
    pub leftovers: Leftovers,
}

pub struct Tenants {
    node: Arc<Node>,
    /// These statements take as long as the prefix has streams, so they leave most connections to reads.
    at_once: Budget,
}

impl Tenants {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), at_once: Budget::new(node.config.database.pool_size.div_ceil(4)) }
    }

    pub async fn usage(&self, prefix: &Prefix) -> Result<Usage, Failure> {
        let ranges = [prefix.range()];
        self.in_turn(|| self.node.shards.usage(Reach::All, &ranges)).await
    }

    /// Returns once the erasure is recorded. Upkeep does the rest, on any node.
    pub async fn erase(&self, prefix: &Prefix, with_forks: bool) -> Result<(), Failure> {
        let begun =
            patiently(self.node.config.database_wait, || self.node.store.begin_erasure(prefix, with_forks));
        begun.await.map_err(Failure::of_a_write)
    }

    pub async fn remaining(&self, prefix: &Prefix) -> Result<Remaining, Failure> {
        // First, so that once an erasure is said to be over, the other figures are from after it.
        let leftovers = self.in_turn(|| self.node.store.leftovers(prefix, None)).await?;
        let forks = self.in_turn(|| self.node.store.forks_outside(prefix, None, MAX_FORKS_NAMED)).await?;
        Ok(Remaining { usage: self.usage(prefix).await?, forks, leftovers })
    }

    async fn in_turn<T, F>(&self, statement: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = store::Result<T>>,
    {
        patiently(self.node.config.database_wait, || async {
            let _place = self.at_once.take(1).await;
            statement().await
        })
        .await
    }
}

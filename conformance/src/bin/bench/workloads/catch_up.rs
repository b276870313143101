//! Reading a long stream from its start.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use super::{on_each, verify};
use crate::Bench;
use crate::Kind::{Peer, Postgres, Sqlite, Url};
use crate::records::RECORD;
use crate::report::{Reach, Row, Unit};
use crate::streams::{Shape, Streams};

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (mib, many) = (bench.sizes.catch_up_mib, bench.sizes.catch_up_readers);
    let mut sets = on_each(bench, &[Peer, Postgres, Sqlite, Url], Shape::SINGLE).await?;
    for set in &mut sets {
        set.fill(mib).await?;
    }
    // A node caches a range when it is read again, so the second case still loads it from the store.
    let cases = [
        (1, "from the store".to_owned(), 0.25),
        (many, format!("{many} readers at once"), 0.8),
        (many, format!("{many} readers again, from the cache"), 0.8),
    ];
    for _ in 0..bench.rounds {
        for set in &mut sets {
            let kind = set.server.kind;
            set.server.forget().await;
            bench.settle().await;
            for (readers, how, reach) in &cases {
                let row = Row::new(format!("catch-up of {mib} MiB, {how}"), kind, Unit::GigabytesPerSecond);
                let reach = (kind == Postgres).then_some(Reach::AtLeastTimes(*reach));
                bench.report.record(row.against(Peer).reach(reach), read(set, *readers).await?);
            }
        }
    }
    // Comparing every byte would slow the timed reads, so reads that share their loads are checked here.
    for set in &mut sets {
        set.server.forget().await;
        let audit = async |_| set.audit(&mut set.server.target().connect().await?, 0, &set.counts()).await;
        try_join_all((0..3).map(audit)).await?;
    }
    verify(sets).await
}

/// In GB/s, for all readers together. It checks only the length.
pub async fn read(set: &Streams, readers: usize) -> Result<f64> {
    let (path, expected) = (set.path(0), set.lanes[0].acknowledged * RECORD);
    let mut connections = try_join_all((0..readers).map(|_| set.server.target().connect())).await?;
    let start = Instant::now();
    let lengths = try_join_all(connections.iter_mut().map(|it| it.catch_up(&path, |_| Ok(())))).await?;
    let elapsed = start.elapsed();
    ensure!(lengths.iter().all(|length| *length == expected), "read {lengths:?} bytes of {expected}");
    Ok((readers * expected) as f64 / 1e9 / elapsed.as_secs_f64())
}

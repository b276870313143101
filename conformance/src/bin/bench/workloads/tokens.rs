//! A stream as one slow writer leaves it, with a commit and so a row for each token, once it has been packed.

use std::time::Instant;

use anyhow::{Result, ensure};
use tailwater_conformance::TEXT;

use crate::Bench;
use crate::Kind::{Peer, Postgres, Url};
use crate::report::{Reach, Row, Unit, grouped};
use crate::servers::Server;
use crate::streams::{MIB, fresh_path};

const TOKEN: usize = 10;
/// Token `n` in SQL.
const TOKEN_SQL: &str = "convert_to(lpad(n::text, 9, '0') || ' ', 'UTF8')";

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (tokens, real) = (bench.sizes.tokens, bench.sizes.real_tokens);
    let name = format!("{} single tokens of {TOKEN} B", grouped(tokens));
    let text: Vec<u8> = (0..tokens).flat_map(|n| format!("{n:09} ").into_bytes()).collect();
    let path = fresh_path();
    let mut servers = bench.servers.start(&[Peer, Postgres, Url]).await?;
    for server in &mut servers {
        if server.kind == Postgres {
            write(server, &path, text.chunks(TOKEN).take(real)).await?;
            extend_in_database(server, real, tokens).await?;
            server.target().connect().await?.close_stream(&path).await?;
            server.pack().await?;
            let stored =
                server.database()?.count("SELECT pg_total_relation_size('tailwater.segments')").await;
            let row = Row::new(format!("{name}, bytes stored per byte"), Postgres, Unit::Plain);
            bench.report.record(row, stored as f64 / text.len() as f64);
            bench.report.note(format!(
                "On `postgres` each token had a row until it was packed. The first {} were appended over HTTP, one at a time. SQL \
                 added the rest in the same form, which was checked against the server's own rows.",
                grouped(real)
            ));
        } else {
            write(server, &path, text.chunks(MIB / TOKEN * TOKEN)).await?;
            let kind = server.kind;
            bench.report.note(format!("On `{kind}` the tokens were appended in batches of 1 MiB."));
        }
    }

    for _ in 0..bench.rounds {
        for server in &mut servers {
            server.forget().await;
            bench.settle().await;
            // A node caches a range only once it has been asked for twice, so both come from the store.
            for (how, reach) in [
                ("while a new node connects to its database", None),
                ("again", Some(Reach::AtMostTimes(5.0))),
            ] {
                let row =
                    Row::new(format!("{name}, catch-up {how}"), server.kind, Unit::Millis).against(Peer);
                let millis = catch_up(server, &path, &text).await?;
                bench.report.record(row.reach(reach.filter(|_| server.kind == Postgres)), millis);
            }
        }
    }
    for server in servers {
        server.target().connect().await?.delete(&path).await?;
    }
    Ok(())
}

/// In milliseconds.
async fn catch_up(server: &Server, path: &str, text: &[u8]) -> Result<f64> {
    let mut connection = server.target().connect().await?;
    let (start, mut rest) = (Instant::now(), text);
    let compare = |piece: &[u8]| {
        ensure!(rest.split_off(..piece.len()) == Some(piece), "other tokens came back");
        Ok(())
    };
    let length = connection.catch_up(path, compare).await?;
    ensure!(length == text.len(), "read {length} bytes of {}", text.len());
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

async fn write(server: &Server, path: &str, appends: impl Iterator<Item = &[u8]>) -> Result<()> {
    let mut connection = server.target().connect().await?;
    connection.create(path, TEXT).await?;
    for append in appends {
        let status = connection.write("POST", path, TEXT, append).await?;
        connection.expect(status, 204).await?;
    }
    Ok(())
}

/// Adds tokens to the database's only stream.
///
/// A million commits, one after another, would take a quarter of an hour.
async fn extend_in_database(server: &mut Server, real: usize, tokens: usize) -> Result<()> {
    server.nodes[0].stop().await;
    let database = server.database()?;
    let rows = |from: usize, to: usize| {
        format!(
            "SELECT stream_id, n * {TOKEN}, tick, n, committed_at, bounds, {TOKEN_SQL}
             FROM (SELECT * FROM tailwater.chunks WHERE position = {last} * {TOKEN}) AS last,
                  generate_series({from}::bigint, {to} - 1) AS n",
            last = real - 1
        )
    };
    let alike = format!(
        "SELECT count(*) FROM tailwater.chunks
         JOIN ({}) AS made (stream_id, position, tick, messages, committed_at, bounds, data)
         USING (stream_id, position, tick, messages, bounds, data)",
        rows(0, real)
    );
    ensure!(
        database.count(&alike).await == real as i64,
        "the server stores tokens otherwise than this SQL does"
    );
    database
        .execute(&format!(
            "INSERT INTO tailwater.chunks (stream_id, position, tick, messages, committed_at, bounds, data) {}",
            rows(real, tokens)
        ))
        .await;
    server.nodes[0].restart().await;
    Ok(())
}

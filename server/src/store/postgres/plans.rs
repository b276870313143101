//! Checks the plan of every statement in `sql/`.

use std::{fs, path::Path};

use sqlx::{AssertSqlSafe, Executor, Row};
use tailwater_conformance::Database;
use tailwater_migrations::SHARD_TABLES;

use super::{connect::SESSION, shards::in_shard};

/// Judges the second of three lines of a plan.
fn is_whole_scan([parent, scan, next]: &[String; 3]) -> bool {
    // As `min` does. From PostgreSQL 17 on, that has no condition on a column that cannot be null.
    let takes_first_entry =
        parent.contains("Limit") && scan.contains("Index Only") && !next.contains("Filter");
    let is_on_index = scan.contains(" using ") && !scan.contains(" on pg_");
    // That table has one row.
    (scan.contains("Seq Scan") && !scan.contains("restore_marker"))
        || (is_on_index && !takes_first_entry && !next.contains("Index Cond"))
}

#[tokio::test]
async fn no_statement_scans_a_whole_table_that_the_statistics_call_empty() {
    let database = Database::fresh().await;
    database.execute("CREATE SCHEMA tailwater").await;
    for script in tailwater_migrations::POSTGRES {
        database.execute(script.sql).await;
    }
    // For its table `forks`.
    database.execute(&in_shard(SHARD_TABLES, 0).replace(":shard", "tailwater_0")).await;
    database.execute("ALTER TABLE tailwater_0.forks SET SCHEMA tailwater; ANALYZE").await;
    let mut session = database.connect().await;
    for (name, value) in SESSION {
        session.execute(AssertSqlSafe(format!("SET {name} = '{value}'"))).await.unwrap();
    }

    let parameter = regex::Regex::new(r"\$(\d+)").unwrap();
    let (mut lookups, mut scans) = (0, Vec::new());
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/store/postgres/sql")).unwrap() {
        let path = file.unwrap().path();
        let sql = fs::read_to_string(&path).unwrap();
        // Those about the catalogue of Citus cannot be prepared here.
        let Some(count) = parameter
            .captures_iter(&sql)
            .map(|found| found[1].parse().unwrap())
            .max()
            .filter(|_| !sql.contains("pg_dist_"))
        else {
            continue;
        };
        let nulls = vec!["NULL"; count].join(", ");
        let explain = format!("PREPARE it AS {sql}\n; EXPLAIN EXECUTE it({nulls}); DEALLOCATE it");
        let plan: Vec<String> =
            session.fetch_all(AssertSqlSafe(explain)).await.unwrap().iter().map(|row| row.get(0)).collect();
        lookups += plan.iter().filter(|line| line.contains("Index Cond")).count();
        let plan = [vec![String::new()], plan, vec![String::new()]].concat();
        scans.extend(
            plan.array_windows()
                .filter(|lines| is_whole_scan(lines))
                .map(|[_, scan, _]| format!("{path:?}: {scan}")),
        );
    }
    assert!(lookups > 0);
    assert_eq!(scans, [""; 0]);
}

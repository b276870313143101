//! Applications that publish from SQL, and commit or roll back.

use std::ops::Range;
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tailwater_conformance::Database;
use tokio::time::sleep;

use super::history::{Fate, Id, Write};
use super::load::{Actor, Load};

const PACE: Duration = Duration::from_millis(40);
const DISK_FULL: &str = "53100";
const POLL: Duration = Duration::from_millis(10);

/// Runs a few transactions in a row, and then waits until the outbox has none of their messages. Only then
/// do they count as acknowledged, since the checker expects readers to see what is.
pub async fn publisher(load: &mut Load, name: &str, database: &Database, path: &'static str) {
    database.execute("CREATE TABLE IF NOT EXISTS ledger (id bigint PRIMARY KEY, committed boolean)").await;
    // With two phases, the outbox lets go of a message a moment before its stream has it. The head is locked until then.
    let barrier = match database.count("SELECT count(*) FROM pg_extension WHERE extname = 'citus'").await {
        0 => None,
        _ => {
            let shard = database
                .count(&format!("SELECT tailwater.shard_of('{path}', count) FROM tailwater.shards"))
                .await;
            Some(format!("SELECT 1 FROM tailwater_{shard}.streams WHERE path = '{path}' FOR SHARE"))
        }
    };
    let mut application = Application { url: database.url().into(), connection: None };
    load.writer(name.into(), async move |mut actor| {
        let mut rolled_back = 0;
        while actor.goes_on_after(PACE).await {
            let (mut committed, mut outbox_ids) = (Vec::new(), Vec::new());
            for _ in 0..actor.random.u8(1..=3) {
                let messages = actor.random.u64(1..=4);
                let write = actor.history().begin_write(&actor.name, messages, false);
                if application.transact(&mut actor, path, write.ids.clone(), &mut outbox_ids).await {
                    committed.push(write);
                } else {
                    // Not among the totals: faults wait for those to show refusals by a node.
                    actor.history().stream(path).writes.push(Write { fate: Fate::NotStored, ..write });
                    rolled_back += 1;
                }
            }
            let waiting = "SELECT EXISTS (SELECT FROM tailwater.outbox WHERE id = ANY($1))";
            while application.ask(waiting, &outbox_ids).await {
                sleep(POLL).await;
            }
            if let Some(barrier) = &barrier {
                application.insist(barrier).await;
            }
            committed
                .into_iter()
                .for_each(|write| actor.history().end_write(path, write, Fate::Stored(None)));
        }
        assert!(rolled_back > 0, "{} never rolled back", actor.name);
    });
}

/// Connects straight to PostgreSQL, so only its crashes cut a transaction.
struct Application {
    url: String,
    connection: Option<PgConnection>,
}

impl Application {
    async fn connection(&mut self) -> PgConnection {
        loop {
            if let Some(connection) = self.connection.take() {
                return connection;
            }
            self.connection = PgConnection::connect(&self.url).await.ok();
            sleep(POLL).await;
        }
    }

    /// Returns whether the transaction committed, by the row that it wrote beside its messages.
    async fn transact(
        &mut self,
        actor: &mut Actor,
        path: &str,
        ids: Range<Id>,
        outbox_ids: &mut Vec<i64>,
    ) -> bool {
        let (mut connection, first) = (self.connection().await, ids.start as i64);
        let result = async {
            let mut transaction = connection.begin().await?;
            sqlx::query("INSERT INTO ledger VALUES ($1, true)")
                .bind(first)
                .execute(&mut *transaction)
                .await?;
            for id in ids {
                let call = sqlx::query_scalar("SELECT tailwater.publish($1, to_jsonb($2::bigint))");
                outbox_ids.push(call.bind(path).bind(id as i64).fetch_one(&mut *transaction).await?);
            }
            // Lets messages with higher ids be drained first.
            sleep(Duration::from_millis(actor.random.u64(..20))).await;
            if actor.random.u8(..3) == 0 { transaction.rollback().await } else { transaction.commit().await }
        };
        match result.await {
            Ok(()) => self.connection = Some(connection),
            Err(error) => expect_crash(&error),
        }
        let outcome = "INSERT INTO ledger VALUES (($1::bigint[])[1], false)
                       ON CONFLICT (id) DO UPDATE SET id = excluded.id RETURNING committed";
        self.ask(outcome, &[first]).await
    }

    /// Repeats a statement that needs a worker until it succeeds.
    async fn insist(&mut self, sql: &str) {
        loop {
            let mut connection = self.connection().await;
            if sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.is_ok() {
                return self.connection = Some(connection);
            }
        }
    }

    /// Repeats a question until the database answers it.
    async fn ask(&mut self, sql: &'static str, ids: &[i64]) -> bool {
        loop {
            let mut connection = self.connection().await;
            match sqlx::query_scalar(sql).bind(ids).fetch_one(&mut connection).await {
                Ok(answer) => {
                    self.connection = Some(connection);
                    return answer;
                }
                Err(error) => expect_crash(&error),
            }
        }
    }
}

/// No fault of a node may fail the application's own transaction.
fn expect_crash(error: &sqlx::Error) {
    let is_shutdown = error
        .as_database_error()
        .and_then(|error| error.code())
        .is_some_and(|code| code.starts_with("57P") || code == DISK_FULL);
    assert!(is_shutdown || matches!(error, sqlx::Error::Io(_)), "a publisher failed: {error}");
}

//! The node's connections. Reads, writes and upkeep all borrow from here, first come first served, so
//! that each gets its turn however few connections the database allows.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, Row,
    postgres::{PgArguments, PgDatabaseError, PgRow, PgSeverity},
};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use super::connect::{Connector, Session};
use crate::store::{PoolUse, Result, StoreError};

/// Left free on the server for other nodes, their listeners and the operator, as long as this node has one.
const SPARE_SLOTS: i64 = 2;
/// How soon after the server was short of slots one more connection is tried.
const GROW_AFTER: Duration = Duration::from_secs(5);
/// A pooler that has no connection left keeps a new client waiting, so each try costs [`POOLED_CONNECT_WAIT`].
const POOLED_GROW_AFTER: Duration = Duration::from_secs(60);
const POOLED_CONNECT_WAIT: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a connection may take to finish an abandoned read, or to close.
const TIDY_TIMEOUT: Duration = Duration::from_secs(1);

/// For background work, whose commit waits for no disk and no standby.
pub(super) const NO_FLUSH: &str = "SET LOCAL synchronous_commit = off";

pub(super) type Query<'q> = sqlx::query::Query<'q, sqlx::Postgres, PgArguments>;

/// The row of a statement that returns one.
pub(super) fn only(rows: &[PgRow]) -> Result<&PgRow> {
    Ok(rows.first().ok_or(sqlx::Error::RowNotFound)?)
}

pub(super) fn two_numbers(row: &PgRow) -> Result<(i64, i64)> {
    Ok((row.try_get(0)?, row.try_get(1)?))
}

/// Who borrows a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Borrower {
    /// Any number may ask at once, so only some join the queue, and the rest wait for those.
    Reader,
    /// One of the node's few loops that write. It goes straight to the queue.
    Writer,
}

pub(super) struct Pool {
    pub connector: Connector,
    /// Random.
    pub id: i64,
    /// Set when another transaction has kept this node from something, so that the holder is looked at.
    pub was_blocked: AtomicBool,
    /// Behind a pooler, what a direct connection has set and checked once.
    for_pooler: String,
    readers: Arc<Semaphore>,
    slots: Arc<Semaphore>,
    max_size: usize,
    state: Mutex<State>,
}

struct State {
    /// Each with the time it came back, oldest first.
    idle: VecDeque<(Session, Instant)>,
    borrowed: usize,
    /// How many connections the node should have at most.
    size: usize,
    /// When to try for one more.
    grow_at: Instant,
    /// How many permits `slots` has in all. It follows `size` down as they come back.
    permits: usize,
    /// Connections from before the last change of this are not used again.
    generation: u64,
    server: i64,
}

impl State {
    fn close_idle(&mut self) {
        self.idle.drain(..).for_each(|(session, _)| close(session));
    }

    fn start_afresh(&mut self) {
        self.generation += 1;
        self.close_idle();
    }
}

impl Pool {
    pub fn new(connector: Connector, readers: usize, writers: usize) -> Arc<Self> {
        let max_size = readers + writers;
        let settings =
            connector.settings.map(|(name, value)| format!("set_config('{name}', '{value}', true)"));
        Arc::new(Self {
            for_pooler: format!(
                "SELECT current_setting('transaction_read_only')::boolean, {};",
                settings.join(", ")
            ),
            connector,
            id: crate::random::number() as i64,
            was_blocked: AtomicBool::new(false),
            readers: Arc::new(Semaphore::new(readers)),
            slots: Arc::new(Semaphore::new(max_size)),
            max_size,
            state: Mutex::new(State {
                idle: VecDeque::new(),
                borrowed: 0,
                size: max_size,
                grow_at: Instant::now(),
                permits: max_size,
                generation: 0,
                server: 0,
            }),
        })
    }

    /// Runs one statement that changes nothing, or that commits by itself.
    pub async fn fetch(self: &Arc<Self>, query: Query<'_>) -> Result<Vec<PgRow>> {
        let mut checkout = self.for_statements(Borrower::Reader).await?;
        let rows = query.fetch_all(checkout.connection()).await;
        checkout.finish(rows).await
    }

    /// [`Self::fetch`], with each row decoded.
    pub async fn rows<T>(
        self: &Arc<Self>,
        query: Query<'_>,
        decode: fn(&PgRow) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.fetch(query).await?.iter().map(decode).collect()
    }

    /// Runs one statement of background work.
    pub async fn upkeep(self: &Arc<Self>, query: Query<'_>) -> Result<Vec<PgRow>> {
        let mut checkout = self.begin(Borrower::Reader, NO_FLUSH).await?;
        let rows = query.fetch_all(checkout.connection()).await;
        checkout.finish(rows).await
    }

    /// Runs SQL without parameters, which is one message even behind a pooler.
    pub async fn fetch_plain(self: &Arc<Self>, borrower: Borrower, sql: &str) -> Result<Vec<PgRow>> {
        let mut checkout = self.borrow(borrower).await?;
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(checkout.connection()).await;
        checkout.finish(rows).await
    }

    /// Behind a pooler this begins a transaction, since the driver sends a statement and its parameters apart.
    pub async fn for_statements(self: &Arc<Self>, borrower: Borrower) -> Result<Checkout> {
        let checkout = self.borrow(borrower).await?;
        if checkout.is_pooled { checkout.begin(self, "").await } else { Ok(checkout) }
    }

    /// Begins a transaction, with these `SET LOCAL` commands.
    pub async fn begin(self: &Arc<Self>, borrower: Borrower, settings: &str) -> Result<Checkout> {
        self.borrow(borrower).await?.begin(self, settings).await
    }

    async fn borrow(self: &Arc<Self>, borrower: Borrower) -> Result<Checkout> {
        let closed = |_| StoreError::Unavailable("the node is stopping".into());
        let reader = match borrower {
            Borrower::Reader => Some(self.readers.clone().acquire_owned().await.map_err(closed)?),
            Borrower::Writer => None,
        };
        loop {
            self.grow();
            let slot = self.slots.clone().acquire_owned().await.map_err(closed)?;
            let mut loan = Loan { pool: self.clone(), slot: Some(slot), reader: None, generation: 0 };
            let (session, since) = match loan.take_idle() {
                Some(idle) => idle,
                None => match loan.connect().await {
                    Err(StoreError::NoSlots(_)) if self.usage().open > 1 => continue,
                    connected => (connected?, Instant::now()),
                },
            };
            loan.reader = reader;
            let (idle_for, is_pooled) = (since.elapsed(), session.is_pooled);
            return Ok(Checkout { held: Some((session, loan)), idle_for, is_pooled, in_transaction: false });
        }
    }

    fn grow(&self) {
        let state = &mut *self.state.lock();
        if state.size < self.max_size && state.grow_at <= Instant::now() {
            (state.size, state.grow_at) = (state.size + 1, Instant::now() + GROW_AFTER);
            self.slots.add_permits(state.size.saturating_sub(state.permits));
            state.permits = state.permits.max(state.size);
        }
    }

    /// Makes do with fewer connections, if the server has too few slots left beside those that are borrowed.
    fn leave_spare(&self, state: &mut State, free_slots: i64) {
        let size = ((state.borrowed + state.idle.len()) as i64 + free_slots - SPARE_SLOTS).max(1) as usize;
        if size < state.size {
            if state.size == self.max_size {
                tracing::warn!(
                    connections = size,
                    "the database is short of connections, so this node uses fewer"
                );
            }
            let pause = if self.connector.is_pooled() { POOLED_GROW_AFTER } else { GROW_AFTER };
            (state.size, state.grow_at) = (size, Instant::now() + pause);
            state.permits -= self.slots.forget_permits(state.permits.saturating_sub(size));
        }
    }

    pub fn is_short_of_slots(&self) -> bool {
        self.state.lock().size < self.max_size
    }

    /// For a server that turned out to be read-only.
    pub fn abandon_server(&self) -> StoreError {
        let error = StoreError::read_only(false);
        self.state.lock().start_afresh();
        error
    }

    /// Succeeds if the server answers and takes writes.
    pub async fn ping(self: &Arc<Self>) -> Result<()> {
        let rows = self.fetch_plain(Borrower::Reader, "SHOW transaction_read_only").await?;
        if only(&rows)?.try_get::<&str, _>(0)? == "off" { Ok(()) } else { Err(self.abandon_server()) }
    }

    pub fn usage(&self) -> PoolUse {
        let state = self.state.lock();
        PoolUse { open: state.borrowed + state.idle.len(), idle: state.idle.len() }
    }

    pub async fn close(&self) {
        self.slots.close();
        let idle = std::mem::take(&mut self.state.lock().idle);
        for (session, _) in idle {
            session.connection.close().await.ok();
        }
    }
}

fn close(session: Session) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(timeout(TIDY_TIMEOUT, session.connection.close()));
    }
}

/// The right to one connection.
struct Loan {
    pool: Arc<Pool>,
    /// `None` only while dropping.
    slot: Option<OwnedSemaphorePermit>,
    reader: Option<OwnedSemaphorePermit>,
    generation: u64,
}

impl Loan {
    /// Must be called once, first. Takes the newest, so that those which are not needed grow old.
    fn take_idle(&mut self) -> Option<(Session, Instant)> {
        let mut state = self.pool.state.lock();
        state.borrowed += 1;
        self.generation = state.generation;
        while let Some((session, _)) = state.idle.pop_front_if(|(_, since)| since.elapsed() > IDLE_TIMEOUT) {
            close(session);
        }
        state.idle.pop_back()
    }

    async fn connect(&mut self) -> Result<Session> {
        let pool = &self.pool;
        let connected = match pool.connector.is_pooled() && pool.usage().open > 1 {
            true => (timeout(POOLED_CONNECT_WAIT, pool.connector.connect()).await)
                .unwrap_or_else(|_| Err(StoreError::NoSlots("the pooler has none free".into()))),
            false => pool.connector.connect().await,
        };
        let state = &mut *pool.state.lock();
        match &connected {
            Ok(session) => {
                pool.connector.report(None);
                // The address leads elsewhere now, and the server before may still answer with old data.
                if std::mem::replace(&mut state.server, session.server) != session.server {
                    state.start_afresh();
                }
                self.generation = state.generation;
                session.free_slots.inspect(|free| pool.leave_spare(state, *free));
            }
            Err(StoreError::NoSlots(_)) if state.borrowed + state.idle.len() > 1 => {
                pool.leave_spare(state, -1)
            }
            Err(error) => pool.connector.report(Some(error)),
        }
        connected
    }

    fn give_back(self, session: Session) {
        let mut state = self.pool.state.lock();
        if self.generation == state.generation && state.borrowed + state.idle.len() <= state.size {
            state.idle.push_back((session, Instant::now()));
        } else {
            close(session);
        }
    }

    /// The connection itself has failed, and what ended it has likely ended the idle ones too.
    fn broke(self) {
        let mut state = self.pool.state.lock();
        if self.generation == state.generation {
            state.close_idle();
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.borrowed -= 1;
        if let Some(slot) = self.slot.take_if(|_| state.permits > state.size) {
            slot.forget();
            state.permits -= 1;
        }
    }
}

/// A borrowed connection, to be returned by [`Checkout::finish`] or [`Checkout::fail`].
pub(super) struct Checkout {
    /// `None` only once it has been returned.
    held: Option<(Session, Loan)>,
    pub idle_for: Duration,
    is_pooled: bool,
    pub in_transaction: bool,
}

impl Checkout {
    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.held.as_mut().expect("taken only by methods that consume it").0.connection
    }

    /// Whether the connection may lead to the server that started at this time.
    pub fn may_be_on(&self, server: i64) -> bool {
        self.is_pooled || self.held.as_ref().is_some_and(|(session, _)| session.server == server)
    }

    async fn begin(mut self, pool: &Pool, settings: &str) -> Result<Self> {
        let checks = if self.is_pooled { &*pool.for_pooler } else { "" };
        let sql = format!("BEGIN ISOLATION LEVEL READ COMMITTED; {checks} {settings}");
        self.in_transaction = true;
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(self.connection()).await;
        match rows.and_then(|rows| rows.first().map_or(Ok(false), |row| row.try_get(0))) {
            Ok(false) => Ok(self),
            Ok(true) => Err(self
                .held
                .take()
                .map_or(StoreError::read_only(false), |(_, loan)| loan.pool.abandon_server())),
            Err(error) => Err(self.fail(error).await),
        }
    }

    /// Commits the transaction, if there is one and `result` is a success.
    pub async fn finish<T>(self, result: sqlx::Result<T>) -> Result<T> {
        match result {
            Ok(value) => self.end("COMMIT").await.map(|()| value),
            Err(error) => Err(self.fail(error).await),
        }
    }

    /// With `COMMIT` or `ROLLBACK`.
    pub async fn end(mut self, command: &'static str) -> Result<()> {
        if self.in_transaction
            && let Err(error) = self.connection().execute(command).await
        {
            return Err(self.fail(error).await);
        }
        self.held.take().into_iter().for_each(|(session, loan)| loan.give_back(session));
        Ok(())
    }

    /// Keeps the connection if the server only refused a statement.
    pub async fn fail(mut self, error: sqlx::Error) -> StoreError {
        let code = error.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned();
        let was_refused = is_refusal(&error);
        let error = StoreError::from(error);
        let Some((mut session, loan)) = self.held.take() else { return error };
        loan.pool.was_blocked.fetch_or(matches!(error, StoreError::Contended), Relaxed);
        if matches!(error, StoreError::ReadOnly(_)) {
            return loan.pool.abandon_server();
        }
        // A prepared statement is there twice, or not at all.
        if code == "42P05" || code == "26000" {
            loan.pool.connector.found_pooler();
            loan.pool.state.lock().start_afresh();
        } else if was_refused && reset(&mut session, self.in_transaction).await.is_ok() {
            loan.give_back(session);
        } else {
            loan.broke();
        }
        error
    }
}

/// Whether the server itself turned a statement down. Any other failure may have come after a commit.
pub(super) fn is_refusal(error: &sqlx::Error) -> bool {
    let error = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
    // A pooler reports the loss of its own connection in class 08.
    error.is_some_and(|error| error.severity() == PgSeverity::Error && !error.code().starts_with("08"))
}

async fn reset(session: &mut Session, in_transaction: bool) -> sqlx::Result<()> {
    match in_transaction {
        true => session.connection.execute("ROLLBACK").await.map(drop),
        false => session.connection.ping().await,
    }
}

impl Drop for Checkout {
    /// Clients abandon reads all the time, and that should not cost a connection. A writer gives up only
    /// on one that does not answer.
    fn drop(&mut self) {
        let Some((mut session, loan)) = self.held.take() else { return };
        let in_transaction = self.in_transaction;
        if let (Some(_), Ok(runtime)) = (&loan.reader, Handle::try_current()) {
            runtime.spawn(async move {
                match timeout(TIDY_TIMEOUT, reset(&mut session, in_transaction)).await {
                    Ok(Ok(())) => loan.give_back(session),
                    _ => loan.broke(),
                }
            });
        } else {
            loan.broke();
        }
    }
}

//! The seeded suite on Citus: clients -> lossy proxy -> nginx -> nodes -> a coordinator, and workers whose clocks differ.
//! The first worker has a synchronous standby. A third worker joins on the way. All data is packed and archived at once.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tailwater_conformance::{
    AT_ONCE, Bucket, Citus, Database, Endpoint, LossyProxy, Nginx, Node, Postgres, PostgresBuilder,
    eventually,
};
use tokio::time::sleep;

use super::cluster::CONFIG;
use super::load::Load;
use super::{Plan, forks, run, setting, start_clients};

const SHARDS: i64 = 6;
/// In seconds, for each worker.
const CLOCK_OFFSETS: [i64; 3] = [20, -20, 5];

#[derive(Debug, Clone, Copy)]
enum Fault {
    NodeKill,
    NodeFreeze,
    RollingRestart,
    DroppedReplies,
    WorkerCrash,
    /// SIGSTOP of all its processes, until the nodes call it down.
    WorkerFreeze,
    /// The first worker's standby is lost, then that worker, and the standby is promoted without the commits that waited.
    WorkerFailover,
    TerminatedBackEnds,
    CoordinatorCrash,
    /// One shard is copied while its writes wait.
    Move,
    /// One shard is copied by logical replication, while its writes go on.
    LiveMove,
    /// A worker crashes during a move from it or to it.
    BrokenMove,
    /// The third worker is added, or else some worker is drained. Then the rebalancer evens the shards out.
    Rebalance,
}

const ALL: &[Fault] = {
    use Fault::*;
    &[
        NodeKill,
        NodeFreeze,
        RollingRestart,
        DroppedReplies,
        WorkerCrash,
        WorkerCrash,
        WorkerFreeze,
        WorkerFailover,
        TerminatedBackEnds,
        CoordinatorCrash,
        Move,
        LiveMove,
        BrokenMove,
        Rebalance,
    ]
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Citus: run conformance/citus"]
async fn every_fault_on_citus_leaves_a_true_history() {
    let plan = Plan {
        seed: setting("FAULTS_SEED", 1),
        kinds: ALL,
        faults: setting("FAULTS_COUNT", 200),
        messages: 20_000,
    };
    let (mut cluster, mut load) = (Cluster::start(plan.seed).await, Load::new(plan.seed));
    let routes = start_clients(&mut load, &cluster.front, &cluster.nodes, &cluster.database).await;
    for n in 0..2 {
        forks::forker(&mut load, &format!("forker-{n}"), &routes);
    }
    let node = Endpoint::clone(&cluster.nodes[0]);
    run(&plan, &node, load, async |fault, load, random| cluster.inject(fault, load, random).await).await;

    // Each source goes only if every transaction across shards was whole.
    let forked = "SELECT count(*) FROM tailwater.streams WHERE path LIKE 'forked/%'";
    eventually("the deleted sources have gone", async || cluster.database.count(forked).await == 0).await;
}

struct Cluster {
    front: LossyProxy,
    _balancer: Nginx,
    nodes: Vec<Node>,
    database: Database,
    citus: Citus,
    standby: Postgres,
    _bucket: Bucket,
}

fn worker(index: usize) -> PostgresBuilder {
    let server = Citus::server_ahead_by(CLOCK_OFFSETS[index]).setting("wal_keep_size", "64MB");
    // By name, since logical replication must not count as the standby.
    server
        .setting("cluster_name", if index == 0 { "mirrored" } else { "other" })
        .setting("wal_retrieve_retry_interval", "200ms")
}

impl Cluster {
    async fn start(seed: u64) -> Self {
        let (citus, bucket) = tokio::join!(Citus::with_workers([worker(0), worker(1)]), Bucket::start());
        let database = citus.database().await.with_shards(SHARDS as usize, &[]).await;
        Citus::skew_clocks(&database).await;
        let first = database.at(citus.workers[0].address());
        first.execute("ALTER SYSTEM SET synchronous_standby_names = 'mirrored'").await;
        let standby = worker(0).standby_of(&citus.workers[0]).await;
        first.execute("SELECT pg_reload_conf()").await;

        // The worst default: a crash then loses whatever a node did not itself ask to have flushed.
        let url = format!("{}?options[synchronous_commit]=off", database.url());
        let node =
            bucket.attach(Node::builder()).config(&format!("{AT_ONCE}{CONFIG}")).flag("--database-url", url);
        let nodes = join_all((0..3).map(|_| node.clone().start())).await;
        let balancer = Nginx::start(nodes.iter().map(|node| node.address())).await;
        let front = LossyProxy::start(balancer.address(), seed).await;
        Self { front, _balancer: balancer, nodes, database, citus, standby, _bucket: bucket }
    }

    async fn inject(&mut self, fault: Fault, load: &Load, mut random: fastrand::Rng) {
        let (node, shard) = (random.usize(..self.nodes.len()), random.i64(0..SHARDS));
        let (victim, pause) =
            (self.citus.worker_of(&self.database, shard).await, Duration::from_millis(random.u64(..1500)));
        let other = (victim + random.usize(1..self.citus.workers.len())) % self.citus.workers.len();
        match fault {
            Fault::NodeKill => {
                self.nodes[node].kill().await;
                self.nodes[node].restart().await;
            }
            Fault::NodeFreeze => {
                self.nodes[node].freeze();
                sleep(3 * pause).await;
                self.nodes[node].thaw();
            }
            Fault::RollingRestart => {
                for node in &mut self.nodes {
                    node.stop().await;
                    node.restart().await;
                }
            }
            Fault::DroppedReplies => {
                let (before, usual) = (self.front.cut_replies(), self.front.set_cut_percent(25));
                eventually("replies are dropped", async || self.front.cut_replies() >= before + 20).await;
                self.front.set_cut_percent(usual);
            }
            Fault::WorkerCrash => crash(&mut self.citus.workers[victim], 2 * pause).await,
            Fault::CoordinatorCrash => crash(&mut self.citus.coordinator, 2 * pause).await,
            Fault::WorkerFreeze => {
                self.citus.workers[victim].freeze();
                eventually("it is called down", async || {
                    self.nodes[node].get("/readyz").await.text().contains("is down")
                })
                .await;
                sleep(pause).await;
                self.citus.workers[victim].thaw();
            }
            Fault::WorkerFailover => self.fail_over(load).await,
            Fault::TerminatedBackEnds => {
                let terminate = "SELECT count(*) FILTER (WHERE pg_terminate_backend(pid) AND xact_start IS NOT NULL) FROM pg_stat_activity
                                 WHERE application_name = 'tailwater' OR application_name LIKE 'citus_internal%'";
                let on_worker = self.database.at(self.citus.workers[victim].address());
                eventually("a back end is ended in a transaction", async || {
                    on_worker.count(terminate).await > 0
                })
                .await;
            }
            Fault::Move => self.insist(&self.move_sql(shard, victim, other, "block_writes")).await,
            Fault::LiveMove => {
                self.insist(&format!("ALTER TABLE tailwater_{shard}.ephemeral SET LOGGED")).await;
                self.insist(&self.move_sql(shard, victim, other, "force_logical")).await;
                self.insist(&format!("ALTER TABLE tailwater_{shard}.ephemeral SET UNLOGGED")).await;
            }
            Fault::BrokenMove => {
                let (sql, url) =
                    (self.move_sql(shard, victim, other, "block_writes"), self.database.url().to_owned());
                let strike = async {
                    sleep(pause / 2).await;
                    crash(&mut self.citus.workers[if random.bool() { victim } else { other }], pause).await;
                };
                let (outcome, ()) = tokio::join!(attempt(&url, &sql), strike);
                println!("          the move ended with {outcome:?}");
            }
            Fault::Rebalance => self.rebalance(victim).await,
        }
        if matches!(fault, Fault::Move | Fault::LiveMove) {
            assert_eq!(self.citus.worker_of(&self.database, shard).await, other);
        }
    }

    fn move_sql(&self, shard: i64, from: usize, to: usize, mode: &str) -> String {
        let [from, to] = [from, to].map(|worker| self.citus.workers[worker].address().port());
        format!(
            "SELECT citus_move_shard_placement(shardid, '127.0.0.1', {from}, '127.0.0.1', {to}, '{mode}')
             FROM pg_dist_shard WHERE logicalrelid = 'tailwater_{shard}.streams'::regclass"
        )
    }

    /// Citus refuses some things for a while after a fault, until it has tidied up.
    async fn insist(&self, sql: &str) {
        let succeeds = async || {
            attempt(self.database.url(), sql).await.inspect_err(|error| println!("          {error}")).is_ok()
        };
        eventually(sql, succeeds).await;
    }

    async fn rebalance(&mut self, victim: usize) {
        let port = self.citus.workers[victim].address().port();
        if self.citus.workers.len() == 2 {
            let third = worker(2).beside(&self.citus.coordinator).start().await;
            Citus::add(&self.database, &third).await;
            self.citus.workers.push(third);
        } else {
            self.insist(&format!("SELECT citus_drain_node('127.0.0.1', {port}, 'block_writes')")).await;
            self.insist(&format!(
                "SELECT citus_set_node_property('127.0.0.1', {port}, 'shouldhaveshards', true)"
            ))
            .await;
        }
        self.insist("SELECT rebalance_table_shards(shard_transfer_mode => 'block_writes', rebalance_strategy => 'by_shard_count')").await;
        let workers = join_all((0..SHARDS).map(|shard| self.citus.worker_of(&self.database, shard))).await;
        assert!(
            (0..3).all(|worker| workers.iter().filter(|found| **found == worker).count() == 2),
            "{workers:?}"
        );
    }

    async fn fail_over(&mut self, load: &Load) {
        let (id, unanswered) =
            (Citus::id_of(&self.database, &self.citus.workers[0]).await, load.history().totals.unanswered());
        let has_shards =
            join_all((0..SHARDS).map(|shard| self.citus.worker_of(&self.database, shard))).await.contains(&0);
        self.standby.crash().await;
        eventually("a write waits in vain", async || {
            !has_shards || load.history().totals.unanswered() > unanswered
        })
        .await;
        self.citus.workers[0].crash().await;
        self.standby.restart().await;
        self.standby.promote().await;
        let standby = worker(0).standby_of(&self.standby).await;
        self.citus.workers[0] = std::mem::replace(&mut self.standby, standby);
        let port = self.citus.workers[0].address().port();
        self.insist(&format!(
            "SELECT citus_update_node({id}, '127.0.0.1', {port}, force => true, lock_cooldown => 500)"
        ))
        .await;
    }
}

async fn attempt(url: &str, sql: &str) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut PgConnection::connect(url).await?).await.map(drop)
}

async fn crash(server: &mut Postgres, pause: Duration) {
    let recoveries = |server: &Postgres| server.logs().matches("automatic recovery in progress").count();
    let before = recoveries(server);
    server.crash().await;
    sleep(pause).await;
    server.restart().await;
    assert_eq!(recoveries(server), before + 1, "PostgreSQL did not recover from its log");
}

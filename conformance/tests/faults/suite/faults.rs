//! The faults. Each makes sure that it really hit, and repairs what it broke.

use std::time::Duration;

use tailwater_conformance::{Caught, JSON, Step, eventually, eventually_some};
use tokio::time::{sleep, timeout};

use super::archive;
use super::cluster::Cluster;
use super::load::Load;
use super::outages::Outage;
use crate::frozen::freeze_at;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// `kill -9` of a node that has just sent a COMMIT.
    Kill,
    /// SIGSTOP of a node that holds locks, until another node has ended its transaction.
    Freeze,
    Database(Outage),
    /// An outage, while clients lose replies and a node is dead, frozen or cut off in mid-commit.
    Overlap,
    /// The database commits, and the connection is cut before the reply.
    CutAfter(Step),
    /// The node's connection is cut, and what it sent reaches the database a moment later.
    Delayed(Step),
    /// A commit's reply is lost, and the node cannot reach the database to ask about it.
    Partition,
    /// Clients lose requests and replies.
    DroppedReplies,
    RollingRestart,
    /// The bucket is away, refuses or hangs.
    BucketOutage,
    /// A backup is restored after its streams have been deleted.
    Restore,
    /// A copy of the database, on the same bucket, deletes its streams.
    SecondDatabase,
}

impl Fault {
    pub const ALL: &[Self] = &[
        Self::Kill,
        Self::Freeze,
        Self::Database(Outage::Crash),
        Self::Database(Outage::TerminatedBackEnds),
        Self::Database(Outage::StandbyLoss),
        Self::Database(Outage::Failover),
        Self::Database(Outage::ReadOnlyFormerPrimary),
        Self::Database(Outage::PoolerRestart),
        Self::Database(Outage::FullWalDisk),
        Self::Overlap,
        Self::CutAfter(Step::Commit),
        Self::CutAfter(Step::Unlocked),
        Self::Delayed(Step::Save),
        Self::Delayed(Step::Commit),
        Self::Delayed(Step::Unlocked),
        Self::Partition,
        Self::DroppedReplies,
        Self::RollingRestart,
        Self::BucketOutage,
        Self::Restore,
        Self::SecondDatabase,
    ];

    pub async fn inject(self, cluster: &mut Cluster, load: &Load, mut random: fastrand::Rng) {
        let victim = match self {
            // Through a pooler, every save is a transaction, and the pooler stands between a frozen node and its locks.
            Self::CutAfter(Step::Unlocked) | Self::Delayed(Step::Unlocked) | Self::Freeze | Self::Overlap => {
                random.usize(..cluster.pooled())
            }
            _ => random.usize(..cluster.nodes.len()),
        };
        let moment = Duration::from_millis(random.u64(..50));
        match self {
            Self::Kill => kill(cluster, victim, random.bool()).await,
            Self::Freeze => freeze(cluster, load, victim, random.bool()).await,
            Self::Database(outage) => outage.inject(cluster, load, victim, random).await,
            Self::Overlap => overlap(cluster, load, victim, random).await,
            // Several, since a batch that held only producers' appends could be repeated without harm.
            Self::CutAfter(step) => {
                for _ in 0..3 {
                    // One that the database refuses is no commit, so another is caught.
                    let commits = async || cluster.links[victim].catch(step).await.deliver().await;
                    eventually("a commit loses its reply", commits).await;
                }
            }
            Self::Delayed(step) => {
                let mut caught = cluster.links[victim].catch(step).await;
                caught.hang_up_on_node().await;
                sleep(moment).await;
                caught.deliver().await;
            }
            Self::Partition => partition(cluster, load, victim).await,
            Self::DroppedReplies => {
                let (front, before) = (&cluster.front, cluster.front.cut_replies());
                let usual = front.set_cut_percent(25);
                eventually("replies are dropped", async || front.cut_replies() >= before + 20).await;
                front.set_cut_percent(usual);
            }
            Self::BucketOutage => archive::outage(cluster, load, random).await,
            Self::Restore => archive::restore(cluster).await,
            Self::SecondDatabase => archive::second_database(cluster).await,
            Self::RollingRestart => {
                for node in &mut cluster.nodes {
                    node.stop().await;
                    node.restart().await;
                }
            }
        }
    }
}

async fn kill(cluster: &mut Cluster, victim: usize, commit_arrives: bool) {
    let mut caught = cluster.links[victim].catch(Step::Commit).await;
    cluster.nodes[victim].kill().await;
    if commit_arrives {
        caught.deliver().await;
    }
    drop(caught);
    cluster.nodes[victim].restart().await;
}

async fn freeze(cluster: &Cluster, load: &Load, victim: usize, in_mid_message: bool) {
    const ENDED: &str = "ended the database connection of a node that stalled";
    /// From the end of a transaction to its line in the log.
    const LOG_DELAY: Duration = Duration::from_secs(3);
    eventually("a frozen transaction is ended", async || {
        let ended_before = cluster.logged(ENDED);
        let (caught, held) = catch_holding_a_head(cluster, load, victim).await;
        let stalled = freeze_at(&cluster.nodes[victim], caught, in_mid_message).await;
        // A fork needs its source's head, and must get it while the victim is still frozen.
        let other = &cluster.nodes[(victim + 1) % cluster.nodes.len()];
        let (name, source) = (format!("forks/{}", load.history().now()), other.stream(&held, JSON));
        let fork = || other.stream(&name, JSON).put().header("stream-forked-from", source.path());
        eventually("another node gets the head", async || matches!(fork().await.status, 200 | 201)).await;
        // If none is ended, the head was held by another node that was slow, and the fault has missed.
        let is_logged = eventually("the end is logged", async || cluster.logged(ENDED) > ended_before);
        let has_hit = timeout(LOG_DELAY, is_logged).await.is_ok();
        cluster.nodes[victim].thaw();
        stalled.into_iter().for_each(|caught| caught.resume());
        has_hit
    })
    .await;
}

/// Also returns the lasting stream whose head one transaction has held all the while.
async fn catch_holding_a_head(cluster: &Cluster, load: &Load, victim: usize) -> (Caught, String) {
    const HELD: &str = "SELECT path, xmax::text FROM tailwater.streams WHERE path = ANY($1) AND path NOT IN
                        (SELECT path FROM tailwater.streams WHERE path = ANY($1) FOR UPDATE SKIP LOCKED)";
    let paths: Vec<_> = load.history().streams.keys().cloned().collect();
    let mut connection = cluster.database.connect().await;
    eventually_some("the node holds the head of a lasting stream", async || {
        let caught = cluster.links[victim].catch(Step::Save).await;
        let mut look = async || sqlx::query_as(HELD).bind(&paths).fetch_all(&mut connection).await.unwrap();
        // Other nodes hold heads too, but each of their transactions only for a moment.
        let mut held: Vec<(String, String)> = look().await;
        for _ in 0..10 {
            if held.is_empty() {
                break;
            }
            sleep(Duration::from_millis(10)).await;
            let still = look().await;
            held.retain(|head| still.contains(head));
        }
        match held.pop() {
            Some((path, _)) => return Some((caught, path)),
            None => caught.resume(),
        }
        None
    })
    .await
}

async fn overlap(cluster: &mut Cluster, load: &Load, victim: usize, mut random: fastrand::Rng) {
    let usual = cluster.front.set_cut_percent(10);
    let (outage, outage_random) = (*random.choice(Outage::OVERLAPPING).unwrap(), random.fork());
    let strike =
        async |cluster: &mut Cluster| outage.inject(cluster, load, cluster.pooled(), outage_random).await;
    let mut caught = cluster.links[victim].catch(Step::Commit).await;
    match random.u8(..3) {
        0 => {
            cluster.nodes[victim].kill().await;
            caught.resume();
            strike(cluster).await;
            cluster.nodes[victim].restart().await;
        }
        1 => {
            freeze_at(&cluster.nodes[victim], caught, false).await;
            strike(cluster).await;
            cluster.nodes[victim].thaw();
        }
        _ => {
            cluster.links[victim].disconnect();
            caught.deliver().await;
            drop(caught);
            strike(cluster).await;
            cluster.links[victim].reconnect();
        }
    }
    cluster.front.set_cut_percent(usual);
}

async fn partition(cluster: &Cluster, load: &Load, victim: usize) {
    const UNKNOWN: &str = "the outcome of a commit is unknown";
    let link = &cluster.links[victim];
    let (unknown, refused) = (cluster.logged(UNKNOWN), load.history().totals.refused);
    let mut caught = link.catch(Step::Commit).await;
    link.disconnect();
    caught.deliver().await;
    drop(caught);
    eventually("the node gives up on its commit", async || cluster.logged(UNKNOWN) > unknown).await;
    eventually("a write is refused", async || load.history().totals.refused > refused).await;
    link.reconnect();
}

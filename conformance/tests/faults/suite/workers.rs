//! Workers that compete for one subscription while faults strike: some crash, and one comes back too late.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::select_all;
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tailwater_conformance::{Endpoint, JSON, Reply, eventually};
use tailwater_producer::{Client, Error, ReadMode, Work};
use tokio::time::{sleep, timeout};

use super::history::Id;
use super::outages::Outage;
use super::{Cluster, Fault, Load, Plan, run, setting, workloads};

const SUBSCRIPTION: &str = "/v1/stream/__ds/subscriptions/jobs";
const STREAMS: [&str; 3] = ["jobs/a", "jobs/b", "jobs/c"];
const LEASE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Record {
    processed: BTreeMap<String, BTreeSet<Id>>,
    holders: BTreeMap<u64, String>,
    fenced: usize,
}

impl Record {
    fn workers(&self) -> usize {
        BTreeSet::from_iter(self.holders.values()).len()
    }

    fn holds(&mut self, generation: u64, worker: &str) {
        let holder = self.holders.entry(generation).or_insert_with(|| worker.to_owned());
        assert_eq!(holder, worker, "generation {generation} had two holders");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_message_is_processed_and_no_stale_worker_moves_a_cursor() {
    let kinds = &[
        Fault::Kill,
        Fault::Database(Outage::Crash),
        Fault::Database(Outage::Failover),
        Fault::DroppedReplies,
        Fault::RollingRestart,
    ];
    let plan =
        Plan { seed: setting("FAULTS_SEED", 1), kinds, faults: setting("FAULTS_COUNT", 15), messages: 2000 };
    let (mut cluster, mut load) = (Cluster::start(3, plan.seed).await, Load::new(plan.seed));
    let front = Endpoint::new(cluster.front.url());

    front.create("wakes", JSON).await;
    let definition = json!({ "type": "pull-wake", "pattern": "jobs/*", "wake_stream": "wakes", "lease_ttl_ms": LEASE.as_millis() });
    front.request(Method::PUT, SUBSCRIPTION).body(definition.to_string()).await.expect(201);
    for path in STREAMS {
        load.create(&front, path).await;
        workloads::producer(&mut load, &format!("{path}-producer"), &front, path, 10);
        workloads::plain_writer(&mut load, &format!("{path}-writer"), &front, path);
        workloads::reader(&mut load, &front, path, ReadMode::LongPoll);
    }

    let record = Mutex::new(Record::default());
    let workers =
        select_all((0..3).map(|number| Box::pin(crashing_worker(&front, &record, plan.seed + number))));
    let judged = async {
        let faults = async {
            eventually("the workers compete, and a stale one has been fenced", async || {
                let record = record.lock();
                record.fenced > 0 && record.workers() > 2
            })
            .await;
            let node = Endpoint::clone(&cluster.nodes[0]);
            run(&plan, &node, load, async |fault, load, random| {
                fault.inject(&mut cluster, load, random).await
            })
            .await;
        };
        tokio::select! {
            () = faults => {}
            never = late_worker(&front, &record) => match never {},
        }
        // Nothing is appended any more, so only stored state can bring the wakes that are still owed.
        eventually("nothing is pending", async || {
            let state = cluster.nodes[0].get(SUBSCRIPTION).await.expect(200).json();
            state["streams"].as_array().unwrap().iter().all(|cursor| cursor["has_pending"] == false)
        })
        .await;
    };
    tokio::select! {
        () = judged => {}
        (never, ..) = workers => match never {},
    }

    let record = std::mem::take(&mut *record.lock());
    for path in STREAMS {
        let stored = cluster.nodes[0].stream(path, JSON).messages().await;
        let stored: BTreeSet<Id> = serde_json::from_value(stored.into()).unwrap();
        let wrong: Vec<_> = stored.symmetric_difference(&record.processed[path]).take(10).collect();
        assert!(wrong.is_empty(), "{path}: these were stored or processed, but not both: {wrong:?}");
    }
    println!(
        "{} generations, {} workers, {} stale acks fenced",
        record.holders.len(),
        record.workers(),
        record.fenced
    );
}

/// The library's worker, dropped without warning every so often.
async fn crashing_worker(front: &Endpoint, record: &Mutex<Record>, seed: u64) -> Infallible {
    let (client, mut random) = (Client::new(front.url()).unwrap(), fastrand::Rng::with_seed(seed));
    let mut life = 0;
    loop {
        life += 1;
        let name = &format!("worker-{seed}-{life}");
        let worker = client.worker("jobs", name).unwrap();
        let working = worker.run_json(|work: Work<Vec<Id>>| async move {
            record.lock().holds(work.generation, name);
            sleep(Duration::from_millis(5)).await;
            record.lock().processed.entry(work.stream).or_default().extend(work.data);
            Ok::<_, Error>(())
        });
        if let Ok(error) = timeout(Duration::from_millis(random.u64(500..4000)), working).await {
            panic!("{name} failed: {error}");
        }
    }
}

/// Claims, processes nothing, outstays its lease, and then acknowledges everything. Were that ever
/// accepted, messages would also be missing at the end.
async fn late_worker(front: &Endpoint, record: &Mutex<Record>) -> Infallible {
    let post = |action: &str, body: &Value| {
        front.request(Method::POST, &format!("{SUBSCRIPTION}/{action}")).body(body.to_string())
    };
    let answered = |sent: reqwest::Result<Reply>| sent.ok().filter(|reply| reply.status < 500);
    loop {
        sleep(Duration::from_millis(10)).await;
        let claimed = answered(post("claim", &json!({ "worker": "late" })).try_send().await);
        let Some(mut wake) = claimed.filter(|reply| reply.status == 200).map(|reply| reply.json()) else {
            continue;
        };
        record.lock().holds(wake["generation"].as_u64().unwrap(), "late");
        sleep(LEASE + LEASE / 20).await;

        let mut acks = Vec::new();
        for path in STREAMS {
            let head = answered(front.stream(path, JSON).head().try_send().await);
            acks.extend(head.map(|head| json!({ "stream": path, "offset": head.offset() })));
        }
        wake["acks"] = acks.into();
        let ack =
            post("ack", &wake).header("authorization", format!("Bearer {}", wake["token"].as_str().unwrap()));
        if let Some(reply) = answered(ack.try_send().await) {
            reply.expect_error(409, "FENCED");
            record.lock().fenced += 1;
        }
        sleep(LEASE).await;
    }
}

//! The seeded suite: clients record a history while faults strike a real cluster, and a checker judges it.
//!
//! The seed fixes the faults, their order and their victims. Timing is the machine's.

mod archive;
mod checker;
mod checker_tests;
mod citus;
mod cluster;
mod faults;
mod forks;
mod history;
mod idle;
mod keys;
mod lives;
mod load;
mod outages;
mod publisher;
mod routes;
mod snapshots;
mod workers;
mod workloads;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use cluster::Cluster;
use faults::Fault;
use load::Load;
use routes::Routes;
use tailwater_conformance::{Database, Endpoint, Node};
use tailwater_producer::ReadMode::{CatchUp, LongPoll, Sse};

/// A run goes on until it has reached both numbers.
struct Plan<F: 'static> {
    seed: u64,
    kinds: &'static [F],
    faults: u64,
    messages: u64,
}

/// `conformance/faults` sets these for the long form.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_fault_leaves_a_true_history() {
    let plan = Plan {
        seed: setting("FAULTS_SEED", 1),
        kinds: Fault::ALL,
        faults: setting("FAULTS_COUNT", Fault::ALL.len() as u64),
        messages: setting("FAULTS_MESSAGES", 20_000),
    };
    let (mut cluster, mut load) = (Cluster::start(3, plan.seed).await, Load::new(plan.seed));
    let routes = start_clients(&mut load, &cluster.front, &cluster.nodes, &cluster.database).await;
    for n in 0..4 {
        idle::writer(&mut load, &format!("quiet-writer-{n}"), &routes);
    }
    let node = Endpoint::clone(&cluster.nodes[0]);
    run(&plan, &node, load, async |fault, load, random| fault.inject(&mut cluster, load, random).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_million_messages_from_eight_producers_arrive_once_and_in_order() {
    let plan =
        Plan { seed: setting("FAULTS_SEED", 1), kinds: &[Fault::Kill], faults: 6, messages: 1_000_000 };
    let (mut cluster, mut load) = (Cluster::start(2, plan.seed).await, Load::new(plan.seed));
    let front = &cluster.front;

    load.create(front, "orders").await;
    front.set_cut_percent(2);
    for n in 0..8 {
        workloads::producer(&mut load, &format!("producer-{n}"), front, "orders", 1000);
    }
    for mode in [LongPoll, Sse] {
        workloads::reader(&mut load, front, "orders", mode);
    }
    let node = Endpoint::clone(&cluster.nodes[0]);
    run(&plan, &node, load, async |fault, load, random| fault.inject(&mut cluster, load, random).await).await;
    assert!(cluster.front.cut_requests() > 0 && cluster.front.cut_replies() > 0);
}

async fn start_clients(load: &mut Load, front: &Endpoint, nodes: &[Node], database: &Database) -> Routes {
    for path in ["orders", "events"] {
        load.create(front, path).await;
        for n in 0..2 {
            workloads::producer(load, &format!("{path}-producer-{n}"), front, path, 100);
            workloads::plain_writer(load, &format!("{path}-writer-{n}"), front, path);
        }
        for mode in [CatchUp, LongPoll, Sse] {
            workloads::reader(load, front, path, mode);
        }
    }
    // Seldom written by two nodes at once, so each reads its head and saves without a lock.
    load.create(front, "turns").await;
    workloads::producer(load, "turns-producer", front, "turns", 2);
    workloads::plain_writer(load, "roaming-writer", front, "turns");
    workloads::reader(load, front, "turns", Sse);
    load.create(front, "published").await;
    workloads::reader(load, front, "published", Sse);
    for (n, path) in ["orders", "published", "published"].into_iter().enumerate() {
        publisher::publisher(load, &format!("{path}-publisher-{n}"), database, path).await;
    }
    // A stream that only one node writes is decided from memory, and is read through all of them.
    for (n, (node, mode)) in nodes.iter().zip([CatchUp, LongPoll, Sse]).enumerate() {
        let path = format!("pinned-{n}");
        load.create(front, &path).await;
        workloads::plain_writer(load, &format!("{path}-writer"), node, &path);
        workloads::reader(load, front, &path, mode);
        workloads::manager(load, &format!("pinned-{n}-manager"), vec![Endpoint::clone(node)]);
    }
    workloads::manager(load, "roaming-manager", nodes.iter().map(|node| Endpoint::clone(node)).collect());
    let routes = Routes::new(front, nodes);
    load.create(front, "keyed").await;
    workloads::reader(load, front, "keyed", LongPoll);
    for n in 0..2 {
        keys::writer(load, &format!("keyed-writer-{n}"), &routes, "keyed");
    }
    snapshots::writers_and_compactor(load, &routes, "compacted");
    routes
}

/// `inject` strikes with one fault, and repairs what that broke.
async fn run<F: Copy + Debug>(
    plan: &Plan<F>,
    node: &Endpoint,
    mut load: Load,
    mut inject: impl AsyncFnMut(F, &Load, fastrand::Rng),
) {
    println!("seed {}", plan.seed);
    let (mut random, started) = (fastrand::Rng::with_seed(plan.seed), Instant::now());
    // Dealt like cards, so that each kind comes once before any comes again.
    let (mut deck, mut hits) = (Vec::new(), BTreeMap::<String, u64>::new());
    let mut clients_ran = load.flows().await;
    while clients_ran
        && (hits.values().sum::<u64>() < plan.faults || load.history().totals.acknowledged < plan.messages)
    {
        if deck.is_empty() {
            deck = plan.kinds.to_vec();
            random.shuffle(&mut deck);
        }
        let fault = deck.pop().unwrap();
        tokio::time::sleep(Duration::from_millis(random.u64(..100))).await;
        println!("{:6.1} s  {fault:?}", started.elapsed().as_secs_f64());
        inject(fault, &load, random.fork()).await;
        *hits.entry(format!("{fault:?}")).or_default() += 1;
        clients_ran = load.flows().await;
    }

    let (history, clients_ended_well) = load.finish(node).await;
    println!("{} faults in {:.0?}: {hits:?}", hits.values().sum::<u64>(), started.elapsed());
    println!("messages: {:?}; {} paths created, closed or deleted", history.totals, history.lives.len());
    println!("cases: {:?}", history.cases);
    let mut broken = history.violations.clone();
    for (path, stream) in &history.streams {
        for checker::Violation { rule, examples } in checker::check(stream) {
            broken.push(format!("{path}: {rule}, {} times, first: {}", examples.len(), examples[0]));
        }
    }
    for (path, calls) in &history.lives {
        broken.extend(lives::first_untrue(calls).map(|index| format!("{path}: answer {index} of {calls:?}")));
    }
    assert!(broken.is_empty(), "seed {} gave violations:\n{}", plan.seed, broken.join("\n"));
    assert!(
        clients_ran && clients_ended_well,
        "with seed {}, a client failed: see its panic above",
        plan.seed
    );
    assert!(
        plan.kinds.iter().all(|kind| hits.contains_key(&format!("{kind:?}"))),
        "some kind of fault never hit"
    );
    assert!(!history.cases.values().any(|count| *count == 0), "some case never came up: {:?}", history.cases);
    println!("no violation");
}

//! Scenarios for one subscription, with its streams and its store in memory.

use std::collections::BTreeMap;

use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::*;
use crate::model::{
    Batch, Head, Moment, Offset, Op, Refusal, Rules, SECOND, Trim,
    testing::{self, TEXT, path, seeded},
};

struct World {
    now: Micros,
    random: fastrand::Rng,
    heads: BTreeMap<StreamPath, Head>,
    links: BTreeMap<StreamPath, Link>,
    subscription: Subscription,
}

fn define(body: Value) -> Result<Definition, Rejection> {
    Definition::parse(body.to_string().as_bytes(), 1024, false)
}

fn proof(wake: &Wake) -> Proof {
    Proof { token: wake.token.clone(), wake_id: wake.wake_id.clone(), generation: wake.generation }
}

fn tails(wake: &Wake) -> Vec<Ack> {
    let ack =
        |cursor: &Cursor| Ack { stream: path(&cursor.path), offset: Offset::parse(&cursor.tail_offset) };
    wake.streams.iter().map(ack).collect()
}

impl World {
    fn new(mut body: Value) -> Self {
        body["pattern"] = json!("e/*");
        body["lease_ttl_ms"] = json!(10_000);
        let mut view =
            View::create(Name::stored("s"), &define(body).unwrap(), "".into(), "key".into(), (1, 1));
        view.backfilled(None);
        let (subscription, random) = (view.finish().unwrap().subscription, fastrand::Rng::with_seed(1));
        Self { now: SECOND, random, heads: BTreeMap::new(), links: BTreeMap::new(), subscription }
    }

    fn pull() -> Self {
        Self::new(json!({ "type": "pull-wake", "wake_stream": "e/wake" }))
    }

    fn webhook() -> Self {
        Self::new(json!({ "type": "webhook", "webhook": { "url": "https://worker.example" } }))
    }

    fn write(&mut self, name: &str, op: impl Into<Op>) {
        let rules = Rules::default();
        let mut batch = Batch::new(&rules, Moment { now: self.now, boot: 1 }, self.random.u64(..));
        batch.load(path(name), self.heads.get(&path(name)).cloned());
        batch.decide(&path(name), &op.into());
        let changes = batch.finish();
        self.heads.retain(|_, head| !changes.removed.contains(&head.id()));
        self.heads.extend(changes.streams.into_iter().map(|change| (path(name), change.head)));
    }

    fn append(&mut self, name: &str) -> Offset {
        self.write(name, testing::create(TEXT));
        self.write(name, testing::append(TEXT, "x"));
        self.heads[&path(name)].tail_offset()
    }

    /// Loads everything, decides, and saves unless the decision is a refusal.
    fn decide<T, E>(&mut self, decide: impl FnOnce(&mut View) -> Result<T, E>) -> Result<T, E> {
        let mut view = View::new(self.subscription.clone(), self.now, self.random.u64(..));
        for path in self.heads.keys().chain(self.links.keys()) {
            view.load(path.clone(), self.links.get(path).cloned(), self.heads.get(path).cloned());
        }
        let answer = decide(&mut view)?;
        if let Some(revision) = view.finish() {
            self.subscription = revision.subscription;
            for (path, link) in revision.links {
                self.links.remove(&path);
                self.links.extend(link.map(|link| (path, link)));
            }
        }
        Ok(answer)
    }

    fn with<T>(&mut self, decide: impl FnOnce(&mut View) -> T) -> T {
        self.decide(|view| Ok::<_, ()>(decide(view))).unwrap()
    }

    fn advance(&mut self) -> Option<Signal> {
        self.with(|view| view.advance(|| true))
    }

    fn deliver(&mut self) -> Wake {
        let Some(Signal::Webhook(wake)) = self.advance() else { panic!("no webhook was issued") };
        wake
    }

    fn claim(&mut self) -> Result<Option<Wake>, Rejection> {
        self.decide(|view| view.claim("w"))
    }

    fn finish(&mut self, wake: &Wake) -> Result<bool, Refusal> {
        self.decide(|view| view.ack(&proof(wake), &tails(wake), true))
    }

    fn acked(&mut self, name: &str) -> i64 {
        self.with(|_| ());
        self.links[&path(name)].acked.unwrap().1.point.position
    }
}

#[test]
fn only_durable_data_of_matching_streams_is_pending() {
    let mut world = World::pull();
    world.append("other");
    world.append("e/wake");
    world.write("e/a", testing::create(TEXT));
    world.write("e/a", testing::append(TEXT, "x").ephemeral());
    assert_eq!((world.advance(), world.claim()), (None, Ok(None)));
    world.append("e/a");
    assert_eq!(world.advance(), Some(Signal::Event { stream: "e/a".into(), at: world.now }));
}

#[test]
fn an_offer_keeps_its_generation_until_it_is_claimed() {
    let mut world = World::pull();
    world.append("e/a");
    assert!(world.advance().is_some() && world.advance().is_none());
    // The node died before it wrote the event.
    world.now += 3 * SECOND;
    assert!(world.advance().is_some());
    assert_eq!(world.claim().unwrap().unwrap().generation, 1);
    assert_eq!(world.claim(), Err(Rejection::AlreadyClaimed { holder: "w".into(), generation: 1 }));
}

#[test]
fn a_claim_that_finds_nothing_withdraws_the_offer() {
    let mut world = World::pull();
    world.append("e/a");
    world.advance();
    world.write("e/a", Op::Delete);
    assert_eq!(world.claim(), Ok(None));
    world.append("e/b");
    assert!(world.advance().is_some());
}

#[test]
fn a_lease_lasts_from_the_last_heartbeat() {
    let mut world = World::pull();
    world.append("e/a");
    let wake = world.claim().unwrap().unwrap();
    world.now += 10 * SECOND - 1;
    assert_eq!(world.decide(|view| view.ack(&proof(&wake), &[], false)), Ok(false));
    world.now += 10 * SECOND - 1;
    assert!(world.claim().is_err());
    world.now += 1;
    assert_eq!(world.finish(&wake), Err(Rejection::Fenced.into()));
    assert_eq!(world.claim().unwrap().unwrap().generation, 2);
}

#[test]
fn a_token_serves_its_own_wake_only() {
    let mut world = World::pull();
    world.append("e/a");
    let old = world.claim().unwrap().unwrap();
    world.now += 10 * SECOND;
    let new = world.claim().unwrap().unwrap();
    let admit = |proof| world.subscription.admit(&proof, world.now);
    assert_eq!(admit(proof(&new)), Ok(()));
    assert_eq!(admit(Proof { token: old.token.clone(), ..proof(&new) }), Err(Rejection::Fenced));
    assert_eq!(admit(Proof { wake_id: old.wake_id, ..proof(&new) }), Err(Rejection::Fenced));
    assert_eq!(admit(Proof { generation: 1, ..proof(&new) }), Err(Rejection::Fenced));
    let signature = old.token.rsplit('.').next().unwrap();
    for token in [format!("2.{}.{signature}", new.wake_id), "".into()] {
        assert_eq!(admit(Proof { token, ..proof(&new) }), Err(Rejection::BadToken));
    }
}

#[test]
fn a_cursor_follows_its_stream_through_a_trim_and_a_new_life() {
    let mut world = World::pull();
    world.append("e/a");
    let wake = world.claim().unwrap().unwrap();
    let (start, stream) = (world.append("e/a"), world.heads[&path("e/a")].id());
    world.append("e/a");
    world.write("e/a", Op::Trim(Trim { stream, start, messages: 0, oldest_at: 0 }));
    assert_eq!((world.finish(&wake), world.acked("e/a")), (Ok(true), 2));

    let wake = world.claim().unwrap().unwrap();
    world.write("e/a", Op::Delete);
    (0..5).for_each(|_| _ = world.append("e/a"));
    assert_eq!((world.finish(&wake), world.acked("e/a")), (Ok(true), 0));
}

#[test]
fn an_explicit_link_starts_at_the_tail_and_yields_to_the_pattern() {
    let mut world = World::pull();
    let paths = ["e/a", "other"].map(path);
    world.append("e/a");
    world.append("other");
    assert_eq!(world.decide(|view| view.add(&paths, MAX_EXPLICIT - 1)), Err(Rejection::TooManyStreams));
    world.decide(|view| view.add(&paths, 0)).unwrap();
    assert_eq!((world.acked("e/a"), world.acked("other")), (0, 1));
    world.with(|view| paths.iter().for_each(|path| view.remove(path)));
    assert_eq!(Vec::from_iter(world.links.iter().map(|(p, l)| (p.as_str(), l.explicit))), [("e/a", false)]);
}

#[test]
fn streams_take_turns_when_a_wake_cannot_list_them_all() {
    let mut world = World::pull();
    let names: Vec<_> = (0..=MAX_LISTED).map(|number| format!("e/{number:03}")).collect();
    names.iter().for_each(|name| _ = world.append(name));
    let wake = world.claim().unwrap().unwrap();
    assert_eq!(wake.streams.len(), MAX_LISTED);
    names.iter().for_each(|name| _ = world.append(name));
    world.now += 1;
    assert_eq!(world.finish(&wake), Ok(true));
    assert_eq!(world.claim().unwrap().unwrap().streams[0].path, names[MAX_LISTED]);
}

#[test]
fn failed_webhooks_back_off_from_a_second_to_a_minute() {
    let mut world = World::webhook();
    world.append("e/a");
    for (attempt, seconds) in (1..).zip([1, 2, 4, 8, 16, 32, 60, 60]) {
        let wake = world.deliver();
        assert_eq!(wake.generation, attempt);
        world.with(|view| view.sent(&wake.wake_id, Err("no".into())));
        assert_eq!(world.finish(&wake), Err(Rejection::Fenced.into()));
        let wait = world.subscription.due_at.unwrap() - world.now;
        assert!((wait - seconds * SECOND).abs() <= seconds * SECOND / 5, "{wait}");
        world.now += wait - 1;
        world.append("e/a");
        assert_eq!(world.advance(), None);
        world.now += 1;
    }
    let wake = world.deliver();
    world.with(|view| view.finish_wake(&proof(&wake), &tails(&wake)));
    assert_eq!((world.subscription.state.failures, world.subscription.due_at), (0, None));
}

#[test]
fn postponements_are_spread_over_two_to_six_seconds_and_are_no_failures() {
    let mut world = World::webhook();
    world.append("e/a");
    let mut waits = std::collections::BTreeSet::new();
    for _ in 0..20 {
        assert_eq!(world.with(|view| view.advance(|| false)), None);
        let due_at = world.subscription.due_at.unwrap();
        waits.insert(due_at - std::mem::replace(&mut world.now, due_at));
    }
    assert_eq!(waits.range(2 * SECOND..=6 * SECOND).count(), 20);
    assert_eq!((world.subscription.state.failures, world.deliver().generation), (0, 1));
}

#[test]
fn a_callback_proves_delivery_and_silence_is_a_failure() {
    let mut world = World::webhook();
    world.append("e/a");
    assert_eq!(world.with(|view| view.advance(|| false)), None);
    world.now += 6 * SECOND;
    let wake = world.deliver();
    world.decide(|view| view.ack(&proof(&wake), &[], false)).unwrap();
    world.with(|view| view.sent(&wake.wake_id, Err("cut".into())));
    assert_eq!(world.subscription.admit(&proof(&wake), world.now), Ok(()));

    world.now += 10 * SECOND;
    world.deliver();
    world.now += 10 * SECOND;
    assert_eq!((world.advance(), world.subscription.state.failures), (None, 1));
}

#[test]
fn the_stored_forms_are_fixed() {
    let body = json!({ "type": "pull-wake", "wake_stream": "w", "streams": ["b", "a", "b"] });
    assert_eq!(define(body).unwrap().digest(), "6GLy1jJdNriQ3Ng5cgLyDH2PD8P-Yg0Kuiy0aE6Z79U");
    let spec = json!({
        "terms": {
            "delivery": { "type": "pull-wake", "wake_stream": "w" },
            "pattern": "e/*", "lease_ttl_ms": 1000, "description": null,
        },
        "digest": "d", "secret": "s", "created_at": 1,
    });
    let state = json!({
        "phase": { "is": "held", "worker": "w" },
        "generation": 1, "wake_id": "w_1", "failures": 0, "last_error": null, "base_url": "b",
    });
    assert_eq!(json!(serde_json::from_value::<Spec>(spec.clone()).unwrap()), spec);
    assert_eq!(json!(serde_json::from_value::<State>(state.clone()).unwrap()), state);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn work_is_never_left_unscheduled_and_only_the_latest_holder_is_let_in(steps in vec((0..7, 0..3usize), 0..60)) {
        let (mut world, mut wakes) = (World::pull(), Vec::<Wake>::new());
        for (step, which) in steps {
            match (step, wakes.iter().rev().nth(which).cloned()) {
                (0 | 1, _) => _ = world.append(&format!("e/{which}")),
                (2, _) => world.write(&format!("e/{which}"), Op::Delete),
                (3, _) => world.now += 4 * SECOND,
                (4, _) => wakes.extend(world.claim().ok().flatten()),
                (5, Some(wake)) => prop_assert!(world.finish(&wake).is_err() || which == 0),
                _ => _ = world.advance(),
            }
            let has_pending = world.with(|view| view.has_pending());
            prop_assert!(!has_pending || world.subscription.due_at.is_some());
        }
        prop_assert!(wakes.is_sorted_by(|a, b| a.generation < b.generation));
    }
}

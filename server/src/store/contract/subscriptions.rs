//! Subscriptions, their links and the signing keys.

use serde_json::json;

use super::*;
use crate::model::subscription::{Definition, KeyChange, Link, Name, Revision, View};
use crate::{model::subscription::StoredKey, store::subscriptions::Patterns};

on_each_store!(
    a_revision_is_saved_whole_and_only_over_its_version,
    subscriptions_are_found_by_due_time_by_pattern_and_by_name,
    links_are_found_by_turn_by_path_and_by_kind,
    only_links_that_nothing_needs_are_freed,
    a_key_is_added_only_if_its_number_is_free,
);

fn new(name: &str, pattern: &str, links: &[(&str, Link)]) -> Revision {
    let body = json!({ "type": "pull-wake", "wake_stream": "w", "pattern": pattern, "description": "\0\"€" });
    let definition = Definition::parse(body.to_string().as_bytes(), 1024, false).unwrap();
    let view =
        View::create(Name::stored(name), &definition, "b".into(), "s".into(), (1, crate::random::number()));
    let links = links.iter().map(|(name, link)| (path(name), Some(link.clone()))).collect();
    Revision { links, ..view.finish().unwrap() }
}

fn next(last: &Revision, links: &[(&str, Option<Link>)]) -> Revision {
    let mut subscription = last.subscription.clone();
    subscription.version = crate::random::number() as i64;
    subscription.state.generation += 1;
    let links = links.iter().map(|(name, link)| (path(name), link.clone())).collect();
    Revision { was: Some(last.subscription.version), subscription, links }
}

fn link(stream: StreamId, pending_since: Option<Micros>) -> Link {
    let offset = Offset { point: Point { position: 3, tick: 4 }, token: u64::MAX };
    Link { explicit: false, acked: Some((stream, offset)), pending_since }
}

const WAITING: Link = Link { explicit: true, acked: None, pending_since: None };

impl Subject {
    async fn revise(&self, revisions: &[&Revision]) -> Vec<bool> {
        let owned: Vec<_> = revisions.iter().copied().cloned().collect();
        let saved = self.store.revise(&owned).await.unwrap();
        revisions.iter().map(|revision| saved.contains(&revision.subscription.id)).collect()
    }

    async fn linked(&self, of: &Revision) -> Vec<StreamPath> {
        self.store.linked_paths(of.subscription.id, "", 100).await.unwrap()
    }
}

async fn a_revision_is_saved_whole_and_only_over_its_version(subject: Subject) {
    let (first, other) = (new("1'", "a/*", &[("a/1", link(1, None)), ("7", WAITING)]), new("2", "*", &[]));
    assert_eq!(subject.revise(&[&first, &other]).await, [true, true]);
    let same_name = new("1'", "*", &[("x", WAITING)]);
    assert_eq!(subject.revise(&[&same_name]).await, [false]);
    assert_eq!(subject.linked(&same_name).await, []);

    let second = next(&first, &[("a/1", Some(link(i64::MAX, Some(5)))), ("7", None)]);
    let rival = next(&first, &[("a/1", None), ("a/2", Some(WAITING))]);
    assert_eq!(subject.revise(&[&second]).await, [true]);
    assert_eq!(subject.revise(&[&rival, &next(&other, &[])]).await, [false, true]);

    let id = first.subscription.id;
    let (stored, now) = subject.store.subscription(&Name::stored("1'")).await.unwrap().unwrap();
    assert_eq!(stored, second.subscription);
    assert!((0..HOUR).contains(&(subject.store.now().await.unwrap() - now)));
    assert_eq!(
        subject.store.links(&[], &[id], 9).await.unwrap(),
        [(id, path("a/1"), link(i64::MAX, Some(5)))]
    );

    subject.store.delete_subscription(id).await.unwrap();
    assert_eq!(subject.revise(&[&next(&second, &[])]).await, [false]);
    assert_eq!(subject.store.subscriptions(&[id, other.subscription.id]).await.unwrap().len(), 1);
}

async fn subscriptions_are_found_by_due_time_by_pattern_and_by_name(subject: Subject) {
    assert!(!subject.shard.due().await.unwrap().has_subscriptions);
    let mut ids = Vec::new();
    for (pattern, due_at) in [("a/b/*", Some(2)), ("**", Some(1)), ("a", None), ("ab/*", Some(i64::MAX))] {
        let mut revision = new(pattern, pattern, &[]);
        revision.subscription.due_at = due_at;
        subject.revise(&[&revision]).await;
        ids.push(revision.subscription.id);
    }
    assert_eq!(subject.store.due_subscriptions(9).await.unwrap(), [ids[1], ids[0]]);
    assert_eq!(subject.store.due_subscriptions(1).await.unwrap(), [ids[1]]);
    let found = subject.store.patterns(&["*", "a", "a/b/c"]).await.unwrap();
    assert_eq!(found, Patterns { whole: vec![(ids[2], "a".into())], continued: vec!["a".into()] });
    assert_eq!(subject.store.patterns(&["ab", "b"]).await.unwrap().continued, ["ab"]);
    let page = subject.store.subscriptions_after("**", 2).await.unwrap();
    assert_eq!(Vec::from_iter(page.iter().map(|it| it.id)), [ids[2], ids[0]]);
    for (limit, count) in [(3, 3), (9, 4)] {
        assert_eq!(subject.store.count_subscriptions(limit).await.unwrap(), count);
    }
}

async fn links_are_found_by_turn_by_path_and_by_kind(subject: Subject) {
    let links = [("B", link(1, None)), ("a", link(1, Some(9))), ("c", WAITING), ("é", link(1, Some(8)))];
    let (mine, other) = (new("1", "*", &links), new("2", "*", &links[..2]));
    subject.revise(&[&mine, &other]).await;
    let (store, id, other) = (&subject.store, mine.subscription.id, other.subscription.id);

    let found = store.links(&[(id, path("c")), (other, path("c"))], &[id, other], 1).await.unwrap();
    let mut found: Vec<_> = found.iter().map(|(of, path, _)| (path.as_str(), *of)).collect();
    found.sort_unstable();
    assert_eq!(found, [("a", other), ("c", id), ("é", id)]);
    assert_eq!(store.links_to(&["a", "c"].map(path), 9).await.unwrap().len(), 3);
    assert_eq!(store.links_to(&["a", "c"].map(path), 2).await.unwrap().len(), 2);
    assert_eq!(store.linked_paths(id, "a", 2).await.unwrap(), ["a", "c"].map(path));
    assert_eq!(store.explicit_paths(id).await.unwrap(), [path("c")]);
}

async fn only_links_that_nothing_needs_are_freed(mut subject: Subject) {
    let alive = subject.stream("a", &[]).await;
    subject.stream("b", &[]).await;
    assert_eq!(subject.shard.paths("a".."b", 9).await.unwrap(), [path("a")]);
    assert_eq!(subject.shard.paths("".."z", 1).await.unwrap(), [path("a")]);
    let links = [("a", link(alive, None)), ("b", link(1, None)), ("c", WAITING), ("z", link(1, None))];
    let revision = new("1", "*", &links);
    subject.revise(&[&revision]).await;
    assert_eq!(subject.store.free_links("a".."z", 9).await.unwrap(), 1);
    assert_eq!(subject.linked(&revision).await, ["a", "c", "z"].map(path));

    subject.store.delete_subscription(revision.subscription.id).await.unwrap();
    assert_eq!(subject.store.free_links("".."zz", 2).await.unwrap(), 2);
    assert!(subject.shard.due().await.unwrap().has_subscriptions);
    assert_eq!(subject.store.free_links("".."zz", 2).await.unwrap(), 1);
    assert!(!subject.shard.due().await.unwrap().has_subscriptions);
}

async fn a_key_is_added_only_if_its_number_is_free(subject: Subject) {
    let add = async |number, signs_from, keep_from| {
        subject
            .store
            .add_signing_key(&KeyChange {
                key: StoredKey { number, signs_from, seed: vec![1; 32] },
                keep_from,
            })
            .await
            .unwrap();
        let keys = subject.store.signing_keys().await.unwrap();
        keys.iter().map(|key| key.signs_from).collect::<Vec<_>>()
    };
    assert_eq!(add(1, 10, 1).await, [10]);
    assert_eq!(add(2, 20, 1).await, [10, 20]);
    assert_eq!(add(2, 21, 2).await, [10, 20]);
    assert_eq!(add(3, 30, 2).await, [20, 30]);
}

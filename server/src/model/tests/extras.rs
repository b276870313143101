//! What a POST can ask for beside its append, where it depends on the clock or on the rest of a batch.

use super::*;

fn keyed(body: &str) -> Append {
    Append { key: Some(Box::new(Key { name: [1; 32], request: [body.as_bytes()[0]; 32] })), ..text(body) }
}

#[test]
fn a_stream_is_closed_only_once_its_last_append_is_old_enough() {
    let mut world = World::new("streams.rules = [{ glob = '**', idle_close = '10s', ttl = '1h' }]");
    world.create("s", create(TEXT)).unwrap();
    let mut is_closed_after = |seconds, op: Op| {
        world.moment.now += seconds * SECOND;
        world.run("s", op).unwrap();
        world.run("s", Op::Reap).unwrap();
        let head = world.head("s");
        assert_eq!(world.change().work, [(Task::Expiry, head.idle_at().or(head.deadline).unwrap())]);
        head.closed
    };
    assert!(!is_closed_after(9, text("x").by("p", 0, 0).into()));
    assert!(!is_closed_after(9, text("beat").ephemeral().into()));
    assert!(!is_closed_after(10, Op::Renew));
    assert!(is_closed_after(1, text("x").by("p", 0, 0).into()));
    assert!(world.saved.must_flush);
    assert_eq!(world.append(close()).unwrap().close_reason.as_deref(), Some("idle"));
}

#[test]
fn writers_get_time_to_come_back_after_an_outage() {
    for (idle_close, writable_for, closes) in
        [(10, 9, false), (10, 10, true), (3600, 29, false), (3600, 30, true)]
    {
        let mut world = World::new("");
        world.create("s", Create { idle_close: Some(idle_close), ..create(TEXT) }).unwrap();
        let now = NOW + 2 * idle_close * SECOND;
        let mut batch = Batch::new(&world.rules, Moment { now, ..world.moment }, 0);
        batch.writable_for = writable_for * SECOND;
        batch.load(path("s"), Some(world.head("s").clone()));
        batch.decide(&path("s"), &Op::Reap);
        let Change { head, work, .. } = batch.finish().streams.remove(0);
        assert_eq!(
            (head.closed, work),
            (closes, Vec::from_iter((!closes).then_some((Task::Expiry, now + SECOND))))
        );
    }
}

#[test]
fn a_key_that_comes_twice_in_one_batch_is_stored_once() {
    let mut world = World::with_stream(TEXT);
    let ops = [keyed("a"), text("b"), keyed("a"), keyed("c")].map(|append| ("s", Op::from(append)));
    use {Outcome::Appended, Verdict::*};
    let [Accepted(Appended(first)), _, Accepted(Appended(repeat)), Refused(Refusal::KeyConflict)] =
        &world.batch_holding(&[], &ops)[..]
    else {
        panic!("other verdicts")
    };
    assert_eq!((first.replayed, repeat.replayed, repeat.tail), (false, true, first.tail));
    assert_eq!((world.rows(), world.change().keys.len()), (vec!["ab"], 1));
}

#[test]
fn an_append_that_is_refused_creates_no_stream_and_no_fork() {
    let mut world = World::with_stream(TEXT);
    for create in [create(TEXT), world.fork_of("s")] {
        let early = Append { create: Some(Box::new(create)), ..text("x").by("p", 0, 1) };
        assert_eq!(world.run("new", early).unwrap_err(), Refusal::SeqGap { expected: 0, received: 1 });
    }
}

#[test]
fn rows_that_are_trimmed_in_the_batch_that_creates_their_stream_are_freed() {
    let mut world = World::new("");
    let snapshot = Append { trim: Some(Box::new(TrimBefore::Now)), ..text("new") };
    world.batch(&[("s", with_body("old", create(TEXT)).into()), ("s", snapshot.into())]);
    assert_eq!((world.head("s").kept(), world.change().trimmed()), (3..6, Some(0..3)));
}

use super::*;
use crate::model::testing::JSON;

fn conflicts(world: &mut World, name: &str, create: Create) -> bool {
    matches!(world.create(name, create), Err(Refusal::Exists(_)))
}

#[test]
fn a_repeated_request_matches_and_stores_nothing() {
    let mut world = World::new("");
    assert_eq!(world.create("s", with_body("first", create(TEXT))), Ok(true));
    assert_eq!(world.rows(), ["first"]);
    assert_eq!(world.create("s", with_body("again", create("TEXT/plain"))), Ok(false));
    assert!(world.saved.is_empty());
}

#[test]
fn any_difference_is_a_conflict() {
    let mut world = World::with_stream(TEXT);
    world.create("other", create(TEXT)).unwrap();
    for different in [
        create(JSON),
        Create { content_type: None, ..create(TEXT) },
        Create { closed: true, ..create(TEXT) },
        Create { mode: Some(Mode::Ephemeral), ..create(TEXT) },
        lasting(Lifetime::Idle(5)),
        world.fork_of("other"),
    ] {
        assert!(conflicts(&mut world, "s", different));
    }
    world.create("ttl", lasting(Lifetime::Idle(5))).unwrap();
    for different in [create(TEXT), lasting(Lifetime::Idle(6)), lasting(Lifetime::Until(NOW + 5 * SECOND))] {
        assert!(conflicts(&mut world, "ttl", different));
    }
}

#[test]
fn a_bad_body_creates_nothing() {
    let bad = Create { body: Payload::parse("{".into(), Format::Json, 9), ..create(JSON) };
    assert!(matches!(World::new("").create("s", bad), Err(Refusal::InvalidJson(_))));
}

#[test]
fn a_stream_can_be_created_closed() {
    let mut world = World::new("");
    world.create("s", Create { closed: true, ..with_body("all", create(TEXT)) }).unwrap();
    assert_eq!(world.rows(), ["all"]);
    assert!(matches!(world.append(text("more")), Err(Refusal::Closed { .. })));
}

#[test]
fn a_path_that_is_used_again_in_one_batch_starts_afresh() {
    let mut world = World::with_stream(TEXT);
    let old = world.append(text("old").by("p", 7, 0)).unwrap().tail;
    let id = world.head("s").id();
    let again = || [("s", Op::Delete), ("s", create(TEXT).into()), ("s", text("new").by("p", 0, 0).into())];
    world.batch(&[again(), again()].concat());

    assert_eq!((&world.saved.removed, world.rows()), (&vec![id], vec!["new"]));
    assert!(world.change().before.is_none());
    assert_eq!(world.head("s").resolve(old), Err(Refusal::StaleOffset));
}

#[test]
fn a_fork_is_decided_only_with_its_source_in_hand() {
    let mut world = World::with_stream(TEXT);
    let verdicts = world.batch_holding(&[], &[("fork", world.fork_of("s").into())]);
    assert!(matches!(&verdicts[..], [Verdict::AlsoNeeds(source)] if *source == path("s")));
    assert!(world.saved.is_empty());
}

#[test]
fn a_fork_takes_data_type_and_lifetime_but_no_state_of_writers() {
    let mut world = World::new("");
    world.create("s", lasting(Lifetime::Idle(60))).unwrap();
    world.append(Append { stream_seq: Some("9".into()), ..text("abc") }).unwrap();
    let end = world.append(Append { close: true, ..text("typing").ephemeral() }).unwrap().tail;
    world.create("fork", with_body("de", world.fork_of("s"))).unwrap();

    let (source, fork) = (world.head("s"), world.head("fork"));
    assert_eq!((source.forks, fork.lineage()), (1, &[Ancestor { id: source.id(), end: 3 }][..]));
    assert_eq!(
        (&fork.spec.content_type, fork.spec.lifetime),
        (&source.spec.content_type, source.spec.lifetime)
    );
    assert_eq!(
        (fork.tail.point(), fork.closed, &fork.stream_seq),
        (Point { position: 5, tick: 0 }, false, &None)
    );
    assert_eq!(fork.resolve(end), Ok(Point { position: 3, tick: 0 }));
    assert_eq!(source.resolve(fork.tail_offset()), Err(Refusal::StaleOffset));
}

#[test]
fn a_repeated_fork_matches_even_after_its_source_has_moved_on() {
    let mut world = World::with_stream(TEXT);
    let [first, repeat, mut at_tail, mut sub_offset] = [(); 4].map(|()| world.fork_of("s"));
    world.create("fork", first).unwrap();
    world.append(text("more")).unwrap();
    at_tail.fork.as_mut().unwrap().from = Start::Now;
    sub_offset.fork.as_mut().unwrap().sub_offset = 1;

    for different in [world.fork_of("s"), sub_offset, create(TEXT)] {
        assert!(conflicts(&mut world, "fork", different));
    }
    world.run("s", Op::Delete).unwrap();
    assert_eq!([repeat, at_tail].map(|request| world.create("fork", request)), [Ok(false), Ok(false)]);
    assert_eq!(world.head("s").forks, 1);
}

#[test]
fn a_fork_is_refused_if_its_source_changed_after_the_point_was_found() {
    let mut world = World::with_stream(TEXT);
    let [trimmed, removed, replaced] = [(); 3].map(|()| world.fork_of("s"));
    let start = world.append(text("old")).unwrap().tail;
    world.run("s", world.trim_to(start)).unwrap();
    assert_eq!(world.create("fork", trimmed), Err(Refusal::Trimmed { start }));
    world.run("s", Op::Delete).unwrap();
    assert_eq!(world.create("fork", removed), Err(Refusal::SourceNotFound));
    world.create("s", create(TEXT)).unwrap();
    assert_eq!(world.create("fork", replaced), Err(Refusal::SourceNotFound));
}

#[test]
fn a_fork_needs_the_same_type_a_point_and_a_short_chain() {
    let mut world = World::with_stream(TEXT);
    let json = Create { content_type: ContentType::parse(JSON), ..world.fork_of("s") };
    assert!(matches!(world.create("a", json), Err(Refusal::ContentTypeMismatch { .. })));
    let mut overshoots = world.fork_of("s");
    overshoots.fork.as_mut().unwrap().point = Err(Refusal::SubOffsetOvershoots);
    assert_eq!(world.create("a", overshoots), Err(Refusal::SubOffsetOvershoots));

    world.create("a", world.fork_of("s")).unwrap();
    world.create("b", world.fork_of("a")).unwrap();
    assert_eq!(world.create("c", world.fork_of("b")), Err(Refusal::ForkTooDeep { max_depth: 2 }));
}

#[test]
fn a_new_stream_never_takes_the_id_of_an_earlier_one() {
    let mut world = World::new("");
    let mut last = 0;
    for _ in 0..100 {
        world.batch(&[("a", create(TEXT).into()), ("b", create(TEXT).into())]);
        let [a, b] = ["a", "b"].map(|name| world.heads[&path(name)].id());
        assert!(last < a && a < b);
        last = b;
        world.batch(&[("a", Op::Delete), ("b", Op::Delete)]);
        world.moment.now += 2;
    }
}

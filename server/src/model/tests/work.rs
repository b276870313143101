use super::*;

impl World {
    /// The entries of the last batch, each with the whole seconds until it is due.
    fn queued(&self) -> Vec<(Task, i64)> {
        self.saved
            .rows(|change| &change.work)
            .map(|(_, (task, at))| (*task, (at - self.moment.now) / SECOND))
            .collect()
    }

    fn queued_by(&mut self, name: &str, op: impl Into<Op>) -> Vec<(Task, i64)> {
        self.run(name, op).unwrap();
        self.queued()
    }

    fn rest(&self) -> Op {
        Op::Rest(self.head("s").id(), self.head("s").tail.position)
    }
}

#[test]
fn only_the_first_append_after_a_rest_is_queued_for_packing() {
    let mut world = World::with_stream(TEXT);
    assert_eq!((world.queued(), world.queued_by("s", text("x").ephemeral())), (vec![], vec![]));
    for _ in 0..2 {
        assert_eq!(world.queued_by("s", text("x")), [(Task::Packing, 20)]);
        assert!(!world.change().rewrites_head);
        let late = world.rest();
        assert_eq!(world.queued_by("s", text("x")), []);
        assert!(world.run("s", late).is_err());
        assert_eq!(world.queued_by("s", world.rest()), []);
    }
    assert_eq!(world.queued_by("whole", with_body("x", create(TEXT))), [(Task::Packing, 20)]);
}

#[test]
fn expiry_is_queued_at_creation_and_when_the_last_fork_has_gone() {
    let mut world = World::new("");
    assert_eq!(world.queued_by("s", lasting(Lifetime::Idle(60))), [(Task::Expiry, 60)]);
    world.moment.now += 50 * SECOND;
    assert_eq!(world.queued_by("s", Op::Renew), []);
    assert_eq!(world.queued_by("s", Op::Reap), [(Task::Expiry, 60)]);

    assert_eq!(world.queued_by("fork", world.fork_of("s")), [(Task::Expiry, 60)]);
    assert_eq!(world.queued_by("s", Op::Delete), []);
    assert_eq!(world.queued_by("fork", Op::Delete), [(Task::Expiry, 0)]);
    assert_eq!(world.change().head.spec.path, path("s"));
}

#[test]
fn a_source_that_is_reaped_together_with_its_last_fork_is_queued_again() {
    let mut world = World::new("");
    world.create("s", lasting(Lifetime::Until(NOW + 1))).unwrap();
    world.create("fork", world.fork_of("s")).unwrap();
    world.moment.now += SECOND;
    world.batch(&[("s", Op::Reap), ("fork", Op::Reap)]);
    assert_eq!((world.queued(), world.heads.len()), (vec![(Task::Expiry, 0)], 1));
}

#[test]
fn retention_is_queued_when_it_comes_due_sooner() {
    let mut world =
        World::new("streams.rules = [{ glob = '*', retention = { max_age = '1h', max_bytes = 2 } }]");
    assert_eq!(world.queued_by("s", create(TEXT)), []);
    let [(Task::Retention, 3600..=3636), (Task::Packing, _)] = world.queued_by("s", text("a"))[..] else {
        panic!("{:?}", world.queued())
    };
    assert_eq!(world.queued_by("s", text("b")), []);
    assert_eq!(world.queued_by("s", text("large")), [(Task::Retention, 1)]);
    assert_eq!(world.queued_by("s", text("large")), []);
    assert_eq!(world.queued_by("s", world.rest()), []);
    assert_eq!(world.queued_by("s", text("c")), [(Task::Retention, 1), (Task::Packing, 20)]);
    assert_eq!(world.queued_by("fork", world.fork_of("s")), [(Task::Retention, 1)]);
}

#[test]
fn a_streams_first_producer_is_queued_to_be_forgotten() {
    let mut world = World::new("streams.rules = [{ glob = '*', producer_max_age = '100s' }]");
    world.create("s", create(TEXT)).unwrap();
    assert_eq!(world.queued_by("s", text("x").ephemeral().by("p", 0, 0)), [(Task::Producers, 110)]);
    world.moment.now += SECOND;
    assert_eq!(world.queued_by("s", text("x").ephemeral().by("q", 0, 0)), []);
}

#[test]
fn a_busy_stream_is_packed_behind_its_tail_once_that_is_worthwhile() {
    let mut head = World::with_stream(TEXT).head("s").clone();
    head.tail.position = 100_000;
    for (position, age, is_at_rest, is_on, target) in [
        (0, 0, false, true, Some(99_000)),
        (90_000, 0, false, true, None),
        (90_000, 600, false, true, Some(99_000)),
        (99_000, 600, false, true, None),
        (99_000, 0, true, true, Some(100_000)),
        (0, 600, true, false, None),
    ] {
        let rows = Some(Unpacked { position, messages: 0, oldest_at: NOW - age * SECOND, newest_at: NOW });
        let layout = Layout {
            stream: 1,
            rows,
            packable_to: 99_000,
            last_segment: None,
            unarchived: None,
            has_producer_rows: false,
        };
        let packing = Packing { is_on, ..Packing::default() };
        assert_eq!(packing.target(&head, &layout, is_at_rest, NOW), target, "{rows:?}");
        assert_eq!([59, 60].map(|quiet| packing.is_quiet(&layout, NOW + quiet * SECOND)), [false, true]);
    }
}

#[test]
fn only_settings_that_change_background_work_change_the_fingerprint() {
    let of = |config: &str, has_bucket| World::new(config).rules.fingerprint(has_bucket);
    let trimming = "{ glob = 'a/*', retention.max_age = '1h' }";
    let different = [
        of("", false),
        of("", true),
        of("archive.after = '1h'", true),
        of("packing.after = 'never'", false),
        of(&format!("streams.rules = [{trimming}]"), false),
        of(&format!("streams.rules = [{{ name = 'a/b' }}, {trimming}]"), false),
        of("streams.rules = [{ glob = 'a/*', archive_after = 'never' }]", true),
    ];
    assert_eq!(foldhash::HashSet::from_iter(different).len(), different.len());
    assert_eq!(
        of("archive.after = '1h'\nstreams.rules = [{ glob = '*', ttl = '1h' }]", false),
        of("", false)
    );
}

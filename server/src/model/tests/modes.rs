use super::*;
use crate::model::testing::JSON;

fn zeros(count: usize) -> Append {
    append(JSON, format!("[{}0]", "0,".repeat(count - 1))).ephemeral()
}

fn ticks(world: &World) -> Vec<i64> {
    world.change().ephemeral.iter().flat_map(|row| row.pieces().map(|(tick, _)| tick)).collect()
}

#[test]
fn the_append_then_the_stream_then_the_rule_choose_the_mode() {
    let choices = [None, Some(Mode::Durable), Some(Mode::Ephemeral)];
    for (config, ruled) in [("", Mode::Durable), ("streams.default_mode = 'ephemeral'", Mode::Ephemeral)] {
        for (stream, sent) in choices.into_iter().flat_map(|stream| choices.map(|sent| (stream, sent))) {
            let mut world = World::new(config);
            world.create("s", Create { mode: stream, ..create(TEXT) }).unwrap();
            world.rules = Rules::default();
            let mode = world.append(Append { mode: sent, ..text("x") }).unwrap().mode;
            assert_eq!(mode, sent.or(stream).unwrap_or(ruled));
            let rows = (world.change().chunks.len(), world.change().ephemeral.len());
            assert_eq!(rows, if mode == Mode::Durable { (1, 0) } else { (0, 1) });
        }
    }
}

#[test]
fn a_batch_skips_the_flush_only_if_it_holds_nothing_but_ephemeral_messages() {
    let plain = || text("x").ephemeral();
    let world = || {
        let mut world = World::with_stream(TEXT);
        world.append(text("old")).unwrap();
        world.create("ttl", lasting(Lifetime::Idle(10))).unwrap();
        world.create("expired", lasting(Lifetime::Idle(1))).unwrap();
        world.moment.now += 5 * SECOND;
        world
    };
    let sample = world();
    for (name, op, must_flush) in [
        ("s", plain().into(), false),
        ("ttl", plain().into(), false),
        ("s", Op::Renew, false),
        ("s", text("x").into(), true),
        ("s", plain().by("p", 0, 0).into(), true),
        ("s", Append { stream_seq: Some("1".into()), ..plain() }.into(), true),
        ("s", Append { close: true, ..plain() }.into(), true),
        ("new", Create { mode: Some(Mode::Ephemeral), ..create(TEXT) }.into(), true),
        ("s", Op::Delete, true),
        ("ttl", Op::Renew, true),
        ("expired", Op::Reap, true),
        ("s", sample.trim_to(sample.head("s").tail_offset()), true),
    ] {
        let mut world = world();
        world.create("busy", create(TEXT)).unwrap();
        world.batch(&[("busy", plain().into()), (name, op.clone()), ("busy", plain().into())]);
        assert_eq!(world.saved.must_flush, must_flush, "{op:?}");
    }
}

#[test]
fn ticks_rise_even_if_the_clock_goes_back_and_are_then_flushed() {
    let mut world = World::with_stream(TEXT);
    let first = world.append(text("x").ephemeral()).unwrap().tail;
    assert_eq!(first.point, Point { position: 0, tick: NOW });
    world.moment.now -= SECOND;
    assert_eq!(world.append(text("x").ephemeral()).unwrap().tail.point.tick, NOW + 1);
    assert!(world.saved.must_flush, "after a crash the clock would hand this tick out again");
}

#[test]
fn no_tick_is_handed_out_again_after_a_crash() {
    let mut world = World::with_stream(JSON);
    let flushed = world.heads.clone();
    let lost = world.append(zeros(1)).unwrap().tail.point.tick;

    // More messages in one append than microseconds have passed.
    (world.heads, world.moment.now) = (flushed, NOW + 20_000);
    world.append(zeros(30_000)).unwrap();
    let ticks = ticks(&world);
    assert!(ticks[0] > lost && ticks.len() == 30_000 && ticks.is_sorted_by(|a, b| a < b));
    assert!(world.saved.must_flush);
}

#[test]
fn rows_record_the_one_order_of_both_kinds() {
    let mut world = World::with_stream(JSON);
    let durable = || append(JSON, "1");
    world.batch(
        &[durable(), zeros(2), zeros(1), durable(), durable(), zeros(1)].map(|append| ("s", append.into())),
    );
    let at = |position, tick| Point { position, tick };
    let change = world.change();
    assert_eq!(
        change.chunks.iter().map(|row| row.start.point()).collect::<Vec<_>>(),
        [at(0, 0), at(2, NOW + 2)]
    );
    assert_eq!(
        change.ephemeral.iter().map(|row| row.start.point()).collect::<Vec<_>>(),
        [at(2, 0), at(6, NOW + 2)]
    );
    assert_eq!(ticks(&world), [NOW, NOW + 1, NOW + 2, NOW + 3]);
    assert_eq!(change.head.tail, Mark { position: 6, tick: NOW + 3, messages: 3 });
}

#[test]
fn a_row_stays_for_its_window_and_for_two_seconds_at_least() {
    let row = |window: &str| {
        let mut world = World::new(&format!("streams.rules = [{{ name = 's', window = {{ {window} }} }}]"));
        world.create("s", create(TEXT)).unwrap();
        world.append(text("four").ephemeral()).unwrap();
        world.change().ephemeral[0].clone()
    };
    let brief = row("max_age = '1ms', max_bytes = 1");
    assert!(brief.is_kept(NOW + 2 * SECOND, 1 << 40) && !brief.is_kept(NOW + 3 * SECOND, 4));
    let sized = row("max_age = '10s', max_bytes = 100");
    assert!(sized.is_kept(NOW + 10 * SECOND - 1, 100) && !sized.is_kept(NOW + 10 * SECOND, 4));
    assert!(!sized.is_kept(NOW + 3 * SECOND, 101));
    let default = row("");
    assert_eq!((default.expires_at, default.kept_until_bytes), (NOW + 60 * SECOND, 1 << 20));
}

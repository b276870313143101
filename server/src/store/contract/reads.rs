use super::*;
use crate::model::testing::JSON;

on_each_store!(
    a_store_describes_itself_and_answers_until_it_is_closed,
    paths_are_exact_and_sort_as_bytes,
    new_rows_are_given_for_many_streams_within_limits,
    a_position_finds_its_row,
    any_range_of_any_bytes_comes_back_exactly,
    ephemeral_rows_are_read_between_two_points_within_limits,
    ephemeral_rows_leave_their_window_before_they_are_freed,
);

async fn a_store_describes_itself_and_answers_until_it_is_closed(subject: Subject) {
    let Subject { store, database, .. } = &subject;
    store.ping().await.unwrap();
    let pool = store.pool_use();
    assert!(pool.open >= 1 && pool.idle <= pool.open, "{pool:?}");
    assert_eq!(store.peers().is_some(), database.is_some());
    match database {
        Some(database) => {
            let url = url::Url::parse(database.url()).unwrap();
            assert!(
                store.describe().contains(database.name())
                    && !store.describe().contains(url.password().unwrap())
            );
        }
        None => assert!(store.describe().starts_with("SQLite in ")),
    }
    store.close().await;
    assert!(matches!(store.ping().await, Err(StoreError::Unavailable(_))));
}

async fn paths_are_exact_and_sort_as_bytes(mut subject: Subject) {
    let sorted =
        ["1", "B", "NULL", "a", "a \"b\" \\ 'c' {d,e}", "a%", "a/b", "a_", "e\u{301}", "é", "\u{FFFD}", "🌊"];
    let changes = subject.save(&sorted.map(|name| (name, create(BYTES).into()))).await;
    for name in sorted {
        let found = subject.shard.heads(&[path(name), path("missing"), path(name)]).await.unwrap();
        assert_eq!(names(&found.heads), [name]);
        assert_eq!(subject.shard.path_of(found.heads[0].id()).await.unwrap(), Some(path(name)));
        assert!((changes.moment.now..changes.moment.now + HOUR).contains(&found.now));
    }
    assert_eq!(subject.shard.path_of(7).await.unwrap(), None);
    assert_eq!(names(&subject.shard.scan("", 99).await.unwrap().heads), sorted);
    assert_eq!(names(&subject.shard.scan("a%", 3).await.unwrap().heads), sorted[5..8]);
    assert!(subject.shard.scan("🌊\u{1}", 9).await.unwrap().heads.is_empty());
}

async fn new_rows_are_given_for_many_streams_within_limits(mut subject: Subject) {
    let (few, many) =
        (subject.stream("few", &["ab", "c", "def"]).await, subject.stream("many", &["x"; 70]).await);
    let found = async |stream, position, max_bytes| {
        let (now, mut found) =
            subject.shard.new_rows(&[(7, 0), (stream, position), (many, 69)], max_bytes).await.unwrap();
        assert!(now > 0 && found.len() == 2 || stream == many);
        let rows = found.remove(0).rows?;
        Some(Vec::from_iter(
            rows.into_iter().map(|(row, _)| (row.start.position, String::from_utf8(row.block.data).unwrap())),
        ))
    };
    assert_eq!(found(few, 2, 99).await, Some(vec![(2, "c".into()), (3, "def".into())]));
    assert_eq!([found(few, 6, 99).await, found(few, 6, 1).await], [Some(vec![]), Some(vec![])]);
    assert_eq!(
        [found(few, 2, 4).await, found(few, 2, 1).await, found(many, 0, 99).await],
        [None, None, None]
    );

    let head = subject.head("few").await;
    subject.run("few", Append { stream_seq: Some("1".into()), ..bytes("g").by("p", 0, 0) }).await;
    let NewRows { version, rows, .. } = subject.shard.new_rows(&[(few, 6)], 99).await.unwrap().1.remove(0);
    assert_eq!(
        (version, Change::of_rows(&head, rows.unwrap()).unwrap().head),
        (head.version, subject.head("few").await)
    );
}

async fn a_position_finds_its_row(mut subject: Subject) {
    let stream = subject.stream("s", &["abc"]).await;
    let other = subject.stream("other", &[]).await;
    let changes = subject.save(&[("s", bytes("-").ephemeral().into()), ("s", bytes("de").into())]).await;
    let Chunk { start, block, .. } = changes.streams[0].chunks[0].clone();
    let second =
        Some(Located::Row(ChunkIndex { start, committed_at: changes.moment.now, bounds: block.bounds }));

    let places = [(stream, 2), (stream, 99), (other, 0), (stream, 3), (stream, 4)];
    let found = subject.shard.locate(&places).await.unwrap();
    assert!(matches!(&found[0], Some(Located::Row(row)) if row.start == Mark::default()));
    assert_eq!(found[1..], [second.clone(), None, second.clone(), second]);
}

async fn any_range_of_any_bytes_comes_back_exactly(mut subject: Subject) {
    let mut random = fastrand::Rng::with_seed(4437);
    let mut noise = vec![0; 40_000];
    random.fill(&mut noise);
    let parts = [&b"\0"[..], b"\0\0a\0", b"\xFF\xFE", b"\xE2\x82", &noise, b"\\x00", &[0; 9000]];
    let binary = subject.stream("binary", &[]).await;
    for part in parts {
        subject.run("binary", bytes(part)).await;
    }
    // One message is one row, however large.
    let large: String = (0..200_000).map(|_| random.choice(['a', 'b', 'é', '🌊']).unwrap()).collect();
    let body = format!("[1,\"{large}\",2]");
    subject.save(&[("json", create(JSON).into()), ("json", append(JSON, body).into())]).await;
    let json = subject.head("json").await.id();

    for (stream, data) in [(binary, parts.concat()), (json, format!("1,\"{large}\",2,").into_bytes())] {
        assert!(subject.data(stream).await == data);
        let len = data.len();
        let edges = (0..10).flat_map(|start| [start..start + 1, start..10, len - 10 + start..len]);
        let anywhere: Vec<_> = (0..30).map(|_| (random.usize(..len), random.usize(1..30_000))).collect();
        for range in edges.chain(anywhere.into_iter().map(|(start, size)| start..len.min(start + size))) {
            let read = subject.read(stream, range.start as i64..range.end as i64).await;
            assert!(read == data[range.clone()], "{range:?}");
        }
        assert!(subject.read(stream, len as i64 + 5..len as i64 + 9).await.is_empty());
    }
    assert!(subject.data(7).await.is_empty());
}

async fn ephemeral_rows_are_read_between_two_points_within_limits(mut subject: Subject) {
    subject.stream("s", &[]).await;
    let mut rows = Vec::new();
    for _ in 0..4 {
        let changes =
            subject.save(&[("s", bytes(b"\0\xFF\0").ephemeral().into()), ("s", bytes("d").into())]).await;
        rows.extend_from_slice(&changes.streams[0].ephemeral);
    }
    let head = subject.head("s").await;
    // Past the head that the reader holds.
    subject.run("s", bytes("later").ephemeral()).await;

    let start = Point::default();
    for (after, max_bytes, max_rows, expected) in [
        (start, 99, 99, 0..4),
        (Point { position: 0, tick: rows[0].last_tick }, 99, 99, 1..4),
        (Point { position: 2, tick: 0 }, 99, 99, 2..4),
        (head.tail.point(), 99, 99, 0..0),
        (start, 99, 3, 0..3),
        (start, 1, 99, 0..1),
        (start, 6, 99, 0..2),
        (start, 7, 99, 0..3),
    ] {
        assert_eq!(subject.shard.ephemeral(&head, after, max_bytes, max_rows).await.unwrap(), rows[expected]);
    }
}

async fn ephemeral_rows_leave_their_window_before_they_are_freed(mut subject: Subject) {
    let streams = ["large", "small/a"];
    subject.save(&streams.map(|name| (name, create(BYTES).into()))).await;
    for (age, body) in [(3 * HOUR, "aa"), (HOUR, "bb"), (HOUR, "cc"), (HOUR, "dd")] {
        subject.age = age;
        subject.save(&streams.map(|name| (name, bytes(body).ephemeral().into()))).await;
    }
    assert_eq!(subject.window("large").await, ["bb", "cc", "dd"]);
    assert_eq!(subject.window("small/a").await, ["cc", "dd"]);
    // Dated ahead, it stays within its first two seconds however slow the test is.
    subject.age = -HOUR;
    subject.run("small/a", bytes("too large").ephemeral()).await;
    assert_eq!(subject.window("small/a").await, ["too large"]);
}

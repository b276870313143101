use super::*;

on_each_store!(
    packed_rows_are_found_and_read_in_their_segments,
    rows_that_the_head_needs_are_not_packed,
    rows_are_swapped_all_or_not_at_all,
    a_small_last_segment_is_replaced_with_its_rows,
    trimmed_rows_are_laid_out_only_for_a_fork,
    a_node_that_is_behind_is_not_told_that_nothing_is_new,
);

impl Subject {
    async fn layout(&self, stream: StreamId) -> Layout {
        self.shard.layouts(&[7, stream]).await.unwrap().remove(0)
    }
}

async fn packed_rows_are_found_and_read_in_their_segments(mut subject: Subject) {
    let large = "ab".repeat(SEGMENT_BYTES as usize / 2);
    let stream = subject.stream("s", &["\0x", &large, "y", "z"]).await;
    let (packed, end) = (subject.packed(stream, 0..SEGMENT_BYTES + 3).await, SEGMENT_BYTES + 3);
    let before = subject.shard.stored_bytes().await.unwrap().segments;
    assert_eq!(subject.pack(&[&packed]).await.unwrap(), [stream]);
    assert!((1..100_000).contains(&(subject.shard.stored_bytes().await.unwrap().segments - before)));

    let [first, second] = &packed.segments[..] else { panic!("not two segments") };
    let with_data = |(segment, contents): &(Segment, Contents)| (segment.clone(), contents.data.clone());
    for (range, segments) in [(1..end + 1, &packed.segments[..]), (0..SEGMENT_BYTES, &packed.segments[..1])] {
        assert_eq!(
            subject.shard.read(stream, range).await.unwrap(),
            Stored::Segments(segments.iter().map(with_data).collect())
        );
    }
    assert_eq!(
        (subject.read(stream, end..end + 1).await, subject.data(stream).await),
        ("z".into(), "z".into())
    );

    let found = subject.shard.locate(&[(stream, 0), (stream, end - 1), (stream, end)]).await.unwrap();
    assert_eq!(
        found[..2],
        [first, second].map(|(it, contents)| Some(Located::Segment(it.clone(), contents.index.clone())))
    );
    assert!(matches!(&found[2], Some(Located::Row(row)) if row.start.position == end));
    assert_eq!(subject.shard.contents(&[first.0.clone(), second.0.clone()]).await.unwrap(), packed.segments);

    let layout = subject.layout(stream).await;
    assert_eq!((layout.rows.map(|rows| rows.position), layout.packable_to), (Some(end), end));
    assert_eq!(
        (layout.last_segment, layout.unarchived),
        (Some(second.0.clone()), Some((0, first.0.newest_at)))
    );
}

async fn rows_that_the_head_needs_are_not_packed(mut subject: Subject) {
    let stream = subject.stream("s", &["a"]).await;
    // The last of these rows hold only what changed in the list of producers.
    for (id, seq) in [("first of three", 0), ("second of three", 0), ("third", 0), ("third", 1)] {
        subject.run("s", bytes("x").by(id, 0, seq)).await;
    }
    let (head, needed) = (subject.head("s").await, subject.layout(stream).await.packable_to);
    assert!((1..4).contains(&needed));
    for (upto, packed) in [(5, vec![]), (needed + 1, vec![]), (needed, vec![stream])] {
        assert_eq!(subject.pack(&[&subject.packed(stream, 0..upto).await]).await.unwrap(), packed);
        assert_eq!(subject.head("s").await, head);
    }

    let rested = subject.run("s", Op::Rest(stream, 5)).await.streams.remove(0).head;
    assert_eq!(subject.pack(&[&subject.packed(stream, needed..5).await]).await.unwrap(), [stream]);
    assert_eq!((subject.head("s").await, subject.layout(stream).await.rows), (rested, None));
}

async fn rows_are_swapped_all_or_not_at_all(mut subject: Subject) {
    let mut packed = Vec::new();
    for name in ["kept", "deleted", "taken", "taken in part"] {
        let stream = subject.stream(name, &["a", "b", "c"]).await;
        packed.push(subject.packed(stream, 0..2).await);
    }
    let [kept, deleted, taken, in_part] = &packed[..] else { unreachable!() };
    subject.run("deleted", Op::Delete).await;
    subject.pack(&[taken, &subject.packed(in_part.stream, 0..1).await]).await.unwrap();

    let other_boot = subject.shard.boot().await.unwrap() ^ 1;
    assert_eq!(subject.shard.pack(other_boot, vec![kept.clone()]).await.unwrap(), [0; 0]);
    assert!(matches!(subject.pack(&[kept, in_part]).await, Err(StoreError::Contended)));
    assert_eq!([subject.data(kept.stream).await, subject.data(in_part.stream).await], ["abc", "bc"]);
    assert_eq!(subject.pack(&[kept, deleted, taken]).await.unwrap(), [kept.stream]);
    assert_eq!([subject.data(kept.stream).await, subject.data(deleted.stream).await], ["c", "abc"]);
}

async fn a_small_last_segment_is_replaced_with_its_rows(mut subject: Subject) {
    let stream = subject.stream("s", &["a", "b", "c"]).await;
    let first = subject.packed(stream, 0..1).await;
    subject.pack(&[&first]).await.unwrap();
    let (last, contents) = &first.segments[0];
    assert_eq!(subject.layout(stream).await.segment_to_extend(), Some(last));

    let (mut run, (_, row, data)) = (
        Run::extending(last, contents).unwrap(),
        subject.shard.rows(&[(stream, 1..2)], 9).await.unwrap().remove(0),
    );
    assert!(run.push(row, &data));
    let mut second = Packed {
        stream,
        range: 1..2,
        rows: 1,
        extended: Some(last.clone()),
        segments: run.into_segments(stream),
    };
    second.extended.as_mut().unwrap().checksum ^= 1;
    assert!(matches!(subject.pack(&[&second]).await, Err(StoreError::Contended)));
    second.extended = Some(last.clone());
    assert_eq!(subject.pack(&[&second]).await.unwrap(), [stream]);
    assert_eq!(
        subject.shard.read(stream, 0..2).await.unwrap(),
        Stored::Segments(vec![(second.segments[0].0.clone(), "ab".into())])
    );
    assert_eq!(subject.shard.contents(std::slice::from_ref(last)).await.unwrap(), []);
}

async fn trimmed_rows_are_laid_out_only_for_a_fork(mut subject: Subject) {
    let stream = subject.stream("s", &["a", "bc", "d"]).await;
    subject.trim("s", 2).await;
    assert_eq!(subject.layout(stream).await.rows.map(|rows| (rows.position, rows.messages)), Some((1, 1)));
    subject.fork("fork", "s", 3).await;
    subject.run("s", Op::Delete).await;
    assert_eq!(subject.layout(stream).await.rows.map(|rows| rows.position), Some(0));
}

async fn a_node_that_is_behind_is_not_told_that_nothing_is_new(mut subject: Subject) {
    let stream = subject.stream("s", &["a"]).await;
    let known = subject.head("s").await;
    for part in ["b", "c"] {
        subject.run("s", bytes(part)).await;
    }
    subject.pack(&[&subject.packed(stream, 0..2).await]).await.unwrap();
    for max_bytes in [1, 99] {
        let NewRows { version, rows, .. } =
            subject.shard.new_rows(&[(stream, 1)], max_bytes).await.unwrap().1.remove(0);
        assert!(version == known.version && rows.and_then(|rows| Change::of_rows(&known, rows)).is_none());
    }
}

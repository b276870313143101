use super::*;

on_each_store!(
    segments_move_to_an_object_and_from_it_to_another,
    an_object_is_either_used_or_marked_dead,
    freeing_a_segment_queues_its_object,
    the_hold_is_never_shortened_nor_saved_for_another_run,
);

impl Subject {
    /// A stream with two segments in the database.
    async fn segments(&mut self, name: &str) -> Vec<Segment> {
        let stream = self.stream(name, &["a", "b", "c"]).await;
        for range in [0..1, 1..2] {
            self.pack(&[&self.packed(stream, range).await]).await.unwrap();
        }
        self.shard.unarchived(&[(stream, Micros::MAX)], 9, 9).await.unwrap()
    }

    /// Gives each segment ten bytes of a new object.
    async fn archive(&self, object: ObjectId, segments: &[Segment]) {
        self.shard.record_upload(object, 100).await.unwrap();
        let frames = segments
            .iter()
            .zip(0..)
            .map(|(segment, number)| (segment.clone(), 10 * number..10 * number + 10));
        self.shard.point_at(object, &Vec::from_iter(frames)).await.unwrap();
    }

    async fn object(&self, object: ObjectId) -> Object {
        self.shard.objects(&[object]).await.unwrap().remove(0)
    }
}

async fn segments_move_to_an_object_and_from_it_to_another(mut subject: Subject) {
    let segments = subject.segments("s").await;
    let (store, stream) = (&subject.shard, segments[0].stream);
    assert_eq!(store.unarchived(&[(stream, segments[0].newest_at)], 9, 9).await.unwrap(), segments[..1]);
    assert!(!store.has_archived_segments().await.unwrap());

    subject.archive(1, &[Segment { checksum: 7, ..segments[0].clone() }, segments[1].clone()]).await;
    let archived = Segment { frame: Some(Frame { object: 1, range: 10..20 }), ..segments[1].clone() };
    assert_eq!(store.segments_in(1).await.unwrap(), std::slice::from_ref(&archived));
    assert_eq!(
        store.read(stream, 1..2).await.unwrap(),
        Stored::Segments(vec![(archived.clone(), Bytes::new())])
    );
    assert!(
        store.has_archived_segments().await.unwrap()
            && store.contents(&segments[1..]).await.unwrap().is_empty()
    );

    // A node that is late finds the second segment moved.
    subject.archive(2, &segments).await;
    subject.archive(3, &[archived]).await;
    let live =
        [subject.object(1).await, subject.object(2).await, subject.object(3).await].map(|it| it.live_bytes);
    assert_eq!((live, store.object_ids(1, 1).await.unwrap()), ([0, 10, 10], vec![2]));
    assert_eq!(store.stored_bytes().await.unwrap().objects, 300);
}

async fn an_object_is_either_used_or_marked_dead(mut subject: Subject) {
    let frames = Vec::from_iter(subject.segments("s").await.into_iter().map(|segment| (segment, 0..10)));
    let store = &subject.shard;
    for object in [1, 2] {
        store.record_upload(object, 10).await.unwrap();
    }
    let due = subject.queued(Task::Objects).await[0];
    assert!((Object::UPLOAD_TIME / 2..=Object::UPLOAD_TIME).contains(&due));
    let (abandoned, in_time) = (subject.object(1).await, subject.object(2).await);

    store.mark_dead(&abandoned).await.unwrap();
    store.point_at(1, &frames).await.unwrap();
    store.point_at(2, &frames[..1]).await.unwrap();
    store.point_at(2, &frames[1..]).await.unwrap();
    store.mark_dead(&in_time).await.unwrap();
    let states =
        [subject.object(1).await, subject.object(2).await].map(|it| (it.dead_at.is_some(), it.live_bytes));
    assert_eq!(states, [(true, 0), (false, 10)]);

    for object in [1, 2] {
        store.forget_object(object).await.unwrap();
    }
    assert_eq!(store.object_ids(0, 9).await.unwrap(), [2]);
}

async fn freeing_a_segment_queues_its_object(mut subject: Subject) {
    let segments = subject.segments("s").await;
    subject.archive(1, &segments).await;
    subject.trim("s", 1).await;
    let (claim, _) = subject.shard.claim_garbage(0, 9).await.unwrap().remove(0);
    subject.free(claim, 0..1).await;
    assert!(subject.shard.due().await.unwrap().of(Task::Objects).is_some_and(|wait| wait <= SECOND));
    assert_eq!(subject.object(1).await.live_bytes, 10);
}

async fn the_hold_is_never_shortened_nor_saved_for_another_run(subject: Subject) {
    let (store, first) = (&subject.shard, subject.shard.marker().await.unwrap());
    let boot = store.boot().await.unwrap();
    assert_eq!((first.written, first.moment.boot), (None, boot));
    assert!(matches!(store.save_marker(boot ^ 1, 99).await, Err(StoreError::Outdated)));
    assert_eq!(
        [store.save_marker(boot, 20).await.unwrap(), store.save_marker(boot, 10).await.unwrap()],
        [20, 20]
    );
    let second = store.marker().await.unwrap();
    assert_eq!((second.database, second.written, second.held_until), (first.database, Some(boot), 20));
}

//! Moves a stream's data on to segments and objects at random, and checks that no answer changes by it.

use fastrand::Rng;

use super::{
    model::{Model, size},
    *,
};
use crate::store::Packed;

/// Does nothing where the node's own upkeep is in the way.
async fn pack_some(node: &Node, head: &Head, random: &mut Rng) {
    let (store, stream) = (&node.streams.node.shards.with_home[0], head.id());
    if random.bool() {
        node.streams.writes.submit(&head.spec.path, Op::Rest(stream, head.tail.position)).await.unwrap();
    }
    let layout = store.layouts(&[stream]).await.unwrap().remove(0);
    let Some(Unpacked { position, .. }) = layout.rows else { return };
    let rows = store.rows(&[(stream, position..layout.packable_to)], random.usize(1..60)).await.unwrap();
    let extended = layout.segment_to_extend().cloned();
    let mut run = match &store.contents(extended.as_slice()).await.unwrap()[..] {
        [(segment, contents)] => Run::extending(segment, contents).unwrap(),
        _ => Run::at(position),
    };
    if let rows @ 1.. = rows.into_iter().take_while(|(_, row, data)| run.push(row.clone(), data)).count() {
        let packed = Packed {
            stream,
            range: position..run.end(),
            rows,
            extended,
            segments: run.into_segments(stream),
        };
        store.pack(store.boot().await.unwrap(), vec![packed]).await.ok();
    }
}

/// Any of the segments, in any order.
async fn archive_some(node: &Node, stream: StreamId, random: &mut Rng) {
    let (store, object) = (&node.streams.node.shards.with_home[0], random.i64(1..));
    let mut segments = store.unarchived(&[(stream, Micros::MAX)], 99, 99).await.unwrap();
    segments.retain(|_| random.u8(..4) > 0);
    if random.bool() {
        segments.reverse();
    }
    let (mut bytes, mut frames) = (Vec::new(), Vec::new());
    for (segment, contents) in store.contents(&segments).await.unwrap() {
        let start = bytes.len() as i64;
        bytes.extend(contents.to_frame().unwrap());
        frames.push((segment, start..bytes.len() as i64));
    }
    store.record_upload(object, bytes.len() as i64).await.unwrap();
    node.streams.node.bucket.as_ref().unwrap().upload(object, bytes.into()).await.unwrap();
    store.point_at(object, &frames).await.unwrap();
}

/// All that a client or retention can learn from some places in the stream.
async fn answers(node: &Node, model: &Model, mut random: Rng) -> Vec<String> {
    let (data, stream, mut answers) = (&node.streams.data, path(&model.name), Vec::new());
    let head = data.head(&stream).await.unwrap().head;
    for _ in 0..3 {
        let start = match random.u8(..4) {
            0 if model.content_type == JSON => Start::Last(size(&mut random) as i64),
            _ => Start::At(random.choice(&model.places).unwrap().0),
        };
        let limits = PageLimits {
            bytes: 10 * size(&mut random) as i64,
            messages: size(&mut random) as i64,
            hold_unfinished: random.bool(),
        };
        let Ok(mut reader) = node.streams.readers.open(&stream, start).await else { continue };
        let (Delivery { page, next, gap }, bytes) = next_page(&mut reader, limits).await;
        answers.push(format!(
            "{:?}",
            (page.from, page.next, page.up_to_date, next, gap, crc32fast::hash(&bytes))
        ));
        answers.push(format!("{:?}", data.fork_point(&stream, start, random.i64(0..4)).await.unwrap()));
    }
    if !head.kept().is_empty() {
        let row = data.chunk_at(&head, random.i64(head.kept())).await.unwrap();
        let since =
            data.first_committed_since(&head, head.start.position, row.committed_at + random.i64(0..2)).await;
        answers.push(format!("{:?}", (row, since.unwrap())));
    }
    answers
}

/// `models` are a stream and its relatives, which may read its data.
pub async fn age(node: &Node, models: &[Model], random: &mut Rng) {
    let (aged, asked, questions) =
        (random.choice(models).unwrap(), random.choice(models).unwrap(), random.fork());
    let before = answers(node, asked, questions.clone()).await;
    let head = node.streams.data.head(&path(&aged.name)).await.unwrap().head;
    pack_some(node, &head, random).await;
    if random.bool() {
        archive_some(node, head.id(), random).await;
    }
    assert_eq!(
        answers(node, asked, questions).await,
        before,
        "{} after {} was packed",
        asked.name,
        aged.name
    );
}

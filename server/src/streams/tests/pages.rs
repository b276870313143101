//! Whatever was written, wherever it is kept and however it is paged, the pages join to the model's data.

use fastrand::Rng;
use tailwater_conformance::eventually;

use super::{
    model::{Kind, Model, size},
    *,
};

const FAMILIES: u64 = 16;
const STEPS: usize = 14;
/// An ephemeral append that is not JSON can be cut only this often, since each piece needs a tick.
const PIECE_BYTES: i64 = 8000;

/// A stream and its forks, and the seeded source of all that happens to them.
struct Family {
    random: Rng,
    streams: Vec<Model>,
    born: usize,
    seed: u64,
}

impl Family {
    async fn step(&mut self, node: &Node) {
        let Self { random, streams, born, seed } = self;
        let mut chosen = random.usize(..streams.len()).max(random.usize(..streams.len()));
        match random.u8(..12) {
            0 | 1 => {
                *born += 1;
                let fork = streams[chosen].fork(node, format!("seed-{seed}/{born}"), random).await;
                chosen = streams.len();
                streams.push(fork);
            }
            2 => streams[chosen].trim(node, random).await,
            3 if streams.len() > 2 => {
                node.streams.writes.delete(&path(&streams.remove(0).name), None).await.unwrap();
                chosen = 0;
            }
            _ => streams[chosen].append(node, random).await,
        }
        if random.u8(..3) == 0 {
            super::ages::age(node, streams, random).await;
        }
        read_somewhere(node, &streams[chosen], random).await;
    }
}

async fn read_somewhere(node: &Node, model: &Model, random: &mut Rng) {
    let (offset, index) = model.places[random.usize(..model.places.len())];
    let count = size(random) - 1;
    let (start, index) = match random.u8(..4) {
        0 => (Start::Beginning, None),
        1 if model.content_type == JSON => (Start::Last(count as i64), model.last(count)),
        _ if index < model.start => {
            let refused = node.streams.readers.open(&path(&model.name), Start::At(offset)).await.err();
            return assert!(
                matches!(refused, Some(Failure::Refused(Refusal::Trimmed { .. }))),
                "{refused:?}"
            );
        }
        _ => (Start::At(offset), Some(index)),
    };
    read_to_end(node, model, start, index, random).await;
}

/// `index` is the first entry that is due, or `None` for all that is kept.
async fn read_to_end(node: &Node, model: &Model, start: Start, index: Option<usize>, random: &mut Rng) {
    let entries = &model.entries[index.unwrap_or(model.start)..];
    let (mut expected, mut ends, mut ephemeral) = (Vec::new(), Vec::new(), Vec::new());
    let mut holes = Vec::from_iter((index.is_none() && model.start > 0).then_some(0));
    for entry in entries {
        let at = expected.len();
        if entry.kind == Kind::Lost {
            holes.push(at);
            continue;
        }
        expected.extend_from_slice(&entry.data);
        ends.push(expected.len());
        ephemeral.extend((entry.kind == Kind::Ephemeral).then_some(at..expected.len()));
    }
    let is_json = model.content_type == JSON;
    // A sub-offset can leave half a character.
    let is_valid_text =
        model.content_type == TEXT && entries.iter().all(|entry| str::from_utf8(&entry.data).is_ok());

    let mut reader = node.streams.readers.open(&path(&model.name), start).await.unwrap();
    let mut previous = if let Start::At(sent) = start { Some(sent) } else { None };
    previous = previous.filter(|sent| !reader.head().inherited(*sent));
    let (mut at, mut untold) = (0, holes.clone());
    loop {
        let (bytes, messages) = (size(random) * [1, 1, 10, 100][random.usize(..4)], size(random));
        let hold_unfinished = is_valid_text && random.bool();
        let limits = PageLimits { bytes: bytes as i64, messages: messages as i64, hold_unfinished };
        let (Delivery { page, next, gap }, data) = next_page(&mut reader, limits).await;
        let end = at + data.len();
        let context =
            format!("{} from {start:?}: bytes {at}..{end} of {}, {limits:?}", model.name, expected.len());

        assert!(expected.get(at..end) == Some(&data[..]), "wrong data: {context}");
        assert!(page.up_to_date || end > at, "no progress: {context}");
        assert!(page.up_to_date || end < expected.len() || !untold.is_empty(), "not up to date: {context}");
        assert_eq!(
            page.has_ephemeral,
            ephemeral.iter().any(|part| part.start < end && at < part.end),
            "{context}"
        );
        assert!(!gap || holes.iter().any(|hole| (at..=end).contains(hole)), "false gap: {context}");
        untold.retain(|hole| !(gap && (at..=end).contains(hole)));
        assert!(previous.is_none_or(|was| was.point < next.point || (was == next && end == at)), "{context}");

        if is_json {
            let count = ends.iter().filter(|message_end| (at + 1..=end).contains(message_end)).count();
            assert!(end == at || ends.contains(&end), "half a message: {context}");
            assert_eq!(page.messages, count as i64, "{context}");
            assert!(count <= messages && (data.len() <= bytes || count == 1), "too large: {context}");
        } else {
            let smallest = if page.has_ephemeral {
                PIECE_BYTES
            } else if model.content_type == TEXT {
                4
            } else {
                1
            };
            assert!(page.len <= limits.bytes.max(smallest), "too large: {context}");
            assert!(!is_valid_text || str::from_utf8(&data).is_ok(), "half a character: {context}");
        }

        (at, previous) = (end, Some(next));
        if page.up_to_date {
            assert!(at == expected.len() && untold.is_empty(), "data or a gap is missing: {context}");
            return assert_eq!(next.point.position, page.head.tail.position, "{context}");
        }
        // As a new request would, with nothing but the offset.
        if random.bool() {
            reader = node.streams.readers.open(&path(&model.name), Start::At(next)).await.unwrap();
        }
    }
}

async fn collect_garbage(node: &Node) {
    // Once the second round has been claimed, the first is finished.
    for _ in 0..2 {
        node.execute("UPDATE garbage SET due_at = 0").await;
        let unclaimed = "UPDATE garbage SET due_at = 0 WHERE due_at = 0";
        eventually("all garbage is claimed", async || node.execute(unclaimed).await == 0).await;
    }
}

async fn pages_join_to_the_model(mut node: Node, content_type: &'static str) {
    let mut families = Vec::new();
    for seed in 0..FAMILIES {
        let streams = vec![Model::create(&node, format!("seed-{seed}/0"), content_type).await];
        families.push(Family { random: Rng::with_seed(seed), streams, born: 0, seed });
    }
    for restarts in [false, true] {
        if restarts {
            node = node.restart().await;
            families.iter_mut().flat_map(|family| &mut family.streams).for_each(Model::lose_ephemeral);
        }
        for family in &mut families {
            for _ in 0..STEPS {
                family.step(&node).await;
            }
        }
    }
    collect_garbage(&node).await;
    for kept in [
        "chunks SET tick = tick",
        "segments SET upto = upto WHERE data IS NULL",
        "segments SET upto = upto WHERE data IS NOT NULL",
    ] {
        assert!(node.execute(&format!("UPDATE {kept}")).await >= 10, "too few {kept}");
    }
    for Family { random, streams, .. } in &mut families {
        for model in streams {
            read_to_end(&node, model, Start::Beginning, None, random).await;
        }
    }
}

on_each_store!(json, text, bytes);

async fn json(node: Node) {
    pages_join_to_the_model(node, JSON).await;
}

async fn text(node: Node) {
    pages_join_to_the_model(node, TEXT).await;
}

async fn bytes(node: Node) {
    pages_join_to_the_model(node, "application/octet-stream").await;
}

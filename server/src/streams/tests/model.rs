//! A stream as a plain list, and random writes that change the list and the real stream alike.

use fastrand::Rng;

use super::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Durable,
    Ephemeral,
    Lost,
}

/// A JSON message with its comma, or a whole append of another type.
#[derive(Clone)]
pub struct Entry {
    pub data: Vec<u8>,
    pub kind: Kind,
    ends_append: bool,
}

pub struct Model {
    pub name: String,
    pub content_type: &'static str,
    pub entries: Vec<Entry>,
    /// The first entry that retention has kept.
    pub start: usize,
    /// Offsets that were handed out, by this stream or an ancestor, each with the entry that follows it.
    pub places: Vec<(Offset, usize)>,
}

fn durable(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| entry.kind == Kind::Durable)
}

/// Mostly small, and otherwise near the size of a row or several times that.
pub fn size(random: &mut Rng) -> usize {
    match random.u8(..10) {
        0 => random.usize(7990..8010),
        1 => random.usize(1..30_000),
        2 | 3 => random.usize(1..300),
        _ => random.usize(1..8),
    }
}

fn text(random: &mut Rng, len: usize) -> String {
    let mut text = String::new();
    while text.len() < len {
        text.push(if random.bool() {
            random.alphanumeric()
        } else {
            ['é', '€', '🌊', ','][random.usize(..4)]
        });
    }
    text
}

impl Model {
    pub async fn create(node: &Node, name: String, content_type: &'static str) -> Self {
        let places = vec![(node.create(&name, create(content_type)).await, 0)];
        Self { name, content_type, entries: Vec::new(), start: 0, places }
    }

    /// Several appends at once, so that they share a batch and perhaps a row.
    pub async fn append(&mut self, node: &Node, random: &mut Rng) {
        let (mut appends, mut ends) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..5) {
            let (kind, mode) =
                [(Kind::Durable, Mode::Durable), (Kind::Ephemeral, Mode::Ephemeral)][random.usize(..5) / 3];
            let (body, parts) = self.body(random);
            let count = parts.len();
            let entry = |(index, data)| Entry { data, kind, ends_append: index + 1 == count };
            self.entries.extend(parts.into_iter().enumerate().map(entry));
            ends.push(self.entries.len());
            appends.push(
                node.append(&self.name, Append { mode: Some(mode), ..append(self.content_type, body) }),
            );
        }
        let offsets = futures_util::future::join_all(appends).await;
        self.places.extend(offsets.into_iter().zip(ends));
    }

    fn body(&self, random: &mut Rng) -> (Vec<u8>, Vec<Vec<u8>>) {
        // Now and then most of a segment, but not so much that it would take the queue for large writes.
        let len = if random.u8(..60) == 0 { 200_000 } else { size(random) };
        let body = match self.content_type {
            JSON => {
                let messages: Vec<_> = match random.u8(..8) {
                    0 => (0..len.min(3000)).map(|_| random.u32(..).to_string()).collect(),
                    _ => [len, size(random), 1][..random.usize(1..4)]
                        .iter()
                        .map(|len| format!("\"{}\"", text(random, *len)))
                        .collect(),
                };
                let stored = messages.iter().map(|message| format!("{message},").into()).collect();
                return (format!("[{}]", messages.join(",")).into(), stored);
            }
            TEXT => text(random, len).into_bytes(),
            _ => (0..len).map(|_| random.u8(..)).collect(),
        };
        (body.clone(), vec![body])
    }

    fn kept_places(&self) -> Vec<(Offset, usize)> {
        self.places.iter().copied().filter(|(_, index)| *index >= self.start).collect()
    }

    pub async fn fork(&self, node: &Node, name: String, random: &mut Rng) -> Self {
        let (from, index) = random.choice(self.kept_places()).unwrap();
        let mut entries: Vec<_> = durable(&self.entries[..index]).cloned().collect();
        let following: Vec<_> = durable(&self.entries[index..]).cloned().collect();
        let mut sub_offset = 0;
        if let Some(next) =
            following.split_inclusive(|entry| entry.ends_append).next().filter(|_| random.bool())
        {
            if self.content_type == JSON {
                sub_offset = random.usize(1..=next.len());
                entries.extend_from_slice(&next[..sub_offset]);
            } else {
                sub_offset = random.usize(1..=next[0].data.len());
                entries.push(Entry { data: next[0].data[..sub_offset].into(), ..next[0] });
            }
            entries.last_mut().unwrap().ends_append = true;
        }
        let in_fork = |index: usize| durable(&self.entries[..index]).count();
        let inherited = self.places.iter().filter(|place| place.1 <= index);
        let mut places: Vec<_> = inherited.map(|(offset, index)| (*offset, in_fork(*index))).collect();
        places.push((node.fork(&name, &self.name, from, sub_offset as i64).await, entries.len()));
        Self { name, content_type: self.content_type, entries, start: in_fork(self.start), places }
    }

    pub async fn trim(&mut self, node: &Node, random: &mut Rng) {
        let ends_durable =
            |(_, index): &(_, usize)| *index > self.start && self.entries[index - 1].kind == Kind::Durable;
        let candidates: Vec<_> = self.places.iter().copied().filter(ends_durable).take(4).collect();
        let Some((start, index)) = random.choice(candidates) else { return };
        let stream = node.streams.data.head(&path(&self.name)).await.unwrap().head.id();
        let messages = durable(&self.entries[..index]).count() as i64;
        let trim = Op::Trim(Trim { stream, start, messages, oldest_at: 0 });
        node.streams.writes.submit(&path(&self.name), trim).await.unwrap();
        self.start = index;
    }

    pub fn lose_ephemeral(&mut self) {
        self.entries
            .iter_mut()
            .filter(|entry| entry.kind == Kind::Ephemeral)
            .for_each(|entry| entry.kind = Kind::Lost);
    }

    /// Where a read of the last `count` durable messages begins, if that many are kept.
    pub fn last(&self, count: usize) -> Option<usize> {
        let starts =
            (self.start..self.entries.len()).filter(|index| self.entries[*index].kind == Kind::Durable);
        starts.chain([self.entries.len()]).nth_back(count)
    }
}

//! Every decision of a batch, as scenarios against a store that is a map and a clock that is a number.

mod appends;
mod creates;
mod extras;
mod lifetimes;
mod modes;
mod ways;
mod work;

use bytes::Bytes;
use foldhash::HashMap;

use super::{
    testing::{TEXT, append, create, path},
    *,
};
use crate::config::Config;

const NOW: Micros = 1_800_000_000 * SECOND;

struct World {
    rules: Rules,
    moment: Moment,
    heads: HashMap<StreamPath, Head>,
    producers: HashMap<(StreamId, Bytes), ProducerState>,
    /// What the last batch asked to have saved.
    saved: Changes,
    batches: u64,
}

impl World {
    fn new(config: &str) -> Self {
        let moment = Moment { now: NOW, boot: 1 };
        Self {
            rules: Config::from_toml(config, "test").unwrap().rules,
            moment,
            heads: HashMap::default(),
            producers: HashMap::default(),
            saved: Batch::new(&Rules::default(), moment, 0).finish(),
            batches: 0,
        }
    }

    /// With one empty stream, `s`.
    fn with_stream(content_type: &str) -> Self {
        let mut world = Self::new("");
        world.create("s", create(content_type)).unwrap();
        world
    }

    /// Like a writer, loads only the streams that are named.
    fn batch_holding(&mut self, also: &[StreamPath], ops: &[(&str, Op)]) -> Vec<Verdict> {
        self.batches += 1;
        let paths: Vec<_> = ops.iter().map(|(name, _)| path(name)).collect();
        let mut batch = Batch::new(&self.rules, self.moment, self.batches);
        for path in paths.iter().chain(also) {
            batch.load(path.clone(), self.heads.get(path).cloned());
        }
        for ((stream, id), state) in &self.producers {
            batch.load_producer(*stream, id.clone(), *state);
        }
        let verdicts =
            batch.decide_all(&paths.iter().zip(ops).map(|(path, (_, op))| (path, op)).collect::<Vec<_>>());
        self.saved = batch.finish();
        self.heads.retain(|_, head| !self.saved.removed.contains(&head.id()));
        for Change { head, evicted, forgotten, .. } in &self.saved.streams {
            self.heads.insert(head.spec.path.clone(), head.clone());
            self.producers
                .extend(evicted.iter().map(|known| ((head.id(), known.id.to_vec().into()), known.state)));
            forgotten.iter().for_each(|(id, _)| _ = self.producers.remove(&(head.id(), id.clone())));
        }
        verdicts
    }

    /// Operations that must all be accepted.
    fn batch(&mut self, ops: &[(&str, Op)]) {
        let verdicts = self.batch_holding(&[], ops);
        assert!(verdicts.iter().all(|verdict| matches!(verdict, Verdict::Accepted(_))), "{verdicts:?}");
    }

    /// One operation in a batch of its own. Also checks that a refusal changes nothing.
    fn run(&mut self, name: &str, op: impl Into<Op>) -> Result<Outcome, Refusal> {
        let (ops, mut also) = ([(name, op.into())], Vec::new());
        loop {
            match self.batch_holding(&also, &ops).remove(0) {
                Verdict::Accepted(outcome) => return Ok(outcome),
                Verdict::AlsoNeeds(path) => also.push(path),
                Verdict::Refused(refusal) => {
                    assert!(self.saved.is_empty(), "{refusal:?} saved {:?}", self.saved);
                    return Err(refusal);
                }
            }
        }
    }

    /// Returns whether the stream is new.
    fn create(&mut self, name: &str, create: Create) -> Result<bool, Refusal> {
        let Outcome::Created { new, .. } = self.run(name, create)? else { panic!("not a creation") };
        Ok(new)
    }

    /// Appends to `s`.
    fn append(&mut self, append: Append) -> Result<Appended, Refusal> {
        let Outcome::Appended(appended) = self.run("s", append)? else { panic!("not an append") };
        Ok(appended)
    }

    fn head(&self, name: &str) -> &Head {
        &self.heads[&path(name)]
    }

    /// The one stream that the last batch changed.
    fn change(&self) -> &Change {
        let [change] = &self.saved.streams[..] else { panic!("not one change: {:?}", self.saved) };
        change
    }

    /// The data of the durable rows of the last batch.
    fn rows(&self) -> Vec<&str> {
        self.change().chunks.iter().map(|chunk| str::from_utf8(&chunk.block.data).unwrap()).collect()
    }

    /// A request to fork a stream at its present tail.
    fn fork_of(&self, source: &str) -> Create {
        let head = self.head(source);
        let (at, messages) = (head.tail_offset(), head.tail.messages);
        let point = Ok(ForkPoint { source_id: head.id(), anchor: at.point.position, at, messages });
        let fork = Fork { source: path(source), from: Start::At(at), sub_offset: 0, max_depth: 2, point };
        Create { content_type: None, fork: Some(fork), ..create(TEXT) }
    }

    fn trim_to(&self, start: Offset) -> Op {
        Op::Trim(Trim { stream: self.head("s").id(), start, messages: 1, oldest_at: self.moment.now })
    }
}

fn text(body: &str) -> Append {
    append(TEXT, body)
}

fn close() -> Append {
    Append { close: true, ..Append::default() }
}

fn lasting(lifetime: Lifetime) -> Create {
    Create { lifetime: Some(lifetime), ..create(TEXT) }
}

fn with_body(body: &str, create: Create) -> Create {
    Create { body: Payload::parse(body.into(), Format::Text, 1), ..create }
}

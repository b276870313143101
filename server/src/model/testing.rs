//! Shorthand for tests.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use super::{Append, ContentType, Create, Mode, Op, Payload, Producer, ProducerState, StreamPath};

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain";

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4437), failure_persistence: None, ..Config::default() }
}

pub fn path(text: &str) -> StreamPath {
    StreamPath::new(text, 1024).unwrap()
}

pub fn create(content_type: &str) -> Create {
    Create::plain(ContentType::parse(content_type))
}

pub fn append(content_type: &str, body: impl AsRef<[u8]>) -> Append {
    let content_type = ContentType::parse(content_type).unwrap();
    let payload = Payload::parse(body.as_ref().to_vec(), content_type.format(), 128);
    Append { body: Some((content_type, payload)), ..Append::default() }
}

impl Append {
    pub fn by(self, id: &'static str, epoch: i64, seq: i64) -> Self {
        Self { producer: Some(Producer { id: id.into(), state: ProducerState { epoch, seq } }), ..self }
    }

    pub fn ephemeral(self) -> Self {
        Self { mode: Some(Mode::Ephemeral), ..self }
    }
}

impl From<Append> for Op {
    fn from(append: Append) -> Self {
        Self::Append(Arc::new(append))
    }
}

impl From<Create> for Op {
    fn from(create: Create) -> Self {
        Self::Create(Arc::new(create))
    }
}

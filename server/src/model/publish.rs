//! Messages published from SQL: each is one durable append, to a stream that is created if it is missing.

use super::{Append, Batch, ContentType, Create, Mode, Payload, Refusal, StreamPath, Verdict};

#[derive(Debug)]
pub struct Publish {
    /// In the outbox.
    pub id: i64,
    content_type: ContentType,
    append: Append,
}

/// A message that leaves the outbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delivered {
    pub id: i64,
    /// Why it goes to the table of failures, and not to its stream.
    pub failure: Option<String>,
}

impl Publish {
    pub fn new(id: i64, content_type: ContentType, data: Vec<u8>, max_depth: usize) -> Result<Self, Refusal> {
        let payload = Payload::message(data, content_type.format(), max_depth)?;
        let body = Some((content_type.clone(), Ok(payload)));
        Ok(Self { id, content_type, append: Append { body, mode: Some(Mode::Durable), ..Append::default() } })
    }

    pub fn len(&self) -> usize {
        self.append.len()
    }
}

impl Batch<'_> {
    pub(super) fn publish(
        &mut self,
        path: &StreamPath,
        messages: &[Publish],
    ) -> Result<Vec<Delivered>, Verdict> {
        let mut delivered = Vec::with_capacity(messages.len());
        for message in messages {
            let failure = match self.publish_one(path, message) {
                Ok(()) => None,
                Err(Verdict::Refused(refusal)) => Some(refusal.to_string()),
                // Only the first can need another stream, to clear its path.
                Err(needs_more) => return Err(needs_more),
            };
            delivered.push(Delivered { id: message.id, failure });
        }
        self.delivered.extend_from_slice(&delivered);
        // A failure that is recorded must stay recorded.
        self.must_flush = true;
        Ok(delivered)
    }

    fn publish_one(&mut self, path: &StreamPath, message: &Publish) -> Result<(), Verdict> {
        // The call has promised delivery.
        let has_quota = false;
        if self.is_missing(path) {
            self.create(path, &Create::plain(Some(message.content_type.clone())), has_quota)?;
        }
        self.append(path, &message.append, has_quota)?;
        Ok(())
    }
}

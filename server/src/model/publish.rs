//! Messages published from SQL: each is one durable append, to a stream that is created if it is missing.

use super::{Append, Batch, ContentType, Create, Mode, Payload, Refusal, StreamPath, Verdict};

#[derive(Debug)]
pub struct Publish {
    pub path: StreamPath,
    content_type: ContentType,
    append: Append,
}

impl Publish {
    pub fn new(
        path: StreamPath,
        content_type: ContentType,
        data: Vec<u8>,
        max_depth: usize,
    ) -> Result<Self, Refusal> {
        let payload = Payload::message(data, content_type.format(), max_depth)?;
        let body = Some((content_type.clone(), Ok(payload)));
        Ok(Self {
            path,
            content_type,
            append: Append { body, mode: Some(Mode::Durable), ..Append::default() },
        })
    }
}

impl Batch<'_> {
    /// Never fails with [`Verdict::Accepted`].
    pub fn publish(&mut self, publish: &Publish) -> Result<(), Verdict> {
        let path = &publish.path;
        if !self.holds(path) {
            return Err(Verdict::AlsoNeeds(path.clone()));
        }
        if self.head(path).is_none_or(|head| head.check_alive(self.moment.now) == Err(Refusal::NotFound)) {
            let create = Create {
                content_type: Some(publish.content_type.clone()),
                mode: None,
                lifetime: None,
                closed: false,
                body: Ok(Payload::default()),
                fork: None,
            };
            self.create(path, &create)?;
        }
        self.append(path, &publish.append)?;
        Ok(())
    }
}

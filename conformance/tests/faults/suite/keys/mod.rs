//! Writers that repeat each append under its `Idempotency-Key` until it is acknowledged, and again later.

mod checker;

use std::time::Duration;

use futures_util::future::join_all;
use tailwater_conformance::{Reply, Request, Stream};

use super::history::{Fate, Write};
use super::load::{Actor, Load};
use super::routes::{Routes, pause, send};
use checker::{Answer, Resend};

const PACE: Duration = Duration::from_millis(60);
const AT_ONCE: &str = "keys acknowledged by two nodes at once";
const REPEATED: &str = "keys repeated";
const REUSED: &str = "keys used with another body";

/// An append that was acknowledged.
struct Used {
    key: String,
    body: String,
    offset: String,
}

/// Its writes go into the stream's history, so the stream's checker shows that each is stored exactly once.
pub fn writer(load: &mut Load, name: &str, routes: &Routes, path: &'static str) {
    load.require(&[AT_ONCE, REPEATED, REUSED]);
    let routes = routes.clone();
    load.writer(name.into(), async move |actor| {
        let (mut writer, mut used) = (Writer { actor, routes, path }, Vec::new());
        while writer.actor.goes_on_after(PACE).await {
            used.push(writer.append().await);
            // An old key has been through restores and failovers.
            let oldest = if writer.actor.random.bool() { 0 } else { used.len() - 1 };
            let earlier = writer.actor.random.choice(&used[oldest..]).unwrap();
            match writer.actor.random.u8(..6) {
                0 | 1 => writer.repeat(earlier).await,
                2 => writer.reuse(earlier).await,
                _ => {}
            }
        }
    });
}

struct Writer {
    actor: Actor,
    routes: Routes,
    path: &'static str,
}

impl Writer {
    async fn append(&mut self) -> Used {
        let (write, body) = self.begin_write();
        let key = format!("key-{}", write.ids.start);
        let mut answers = Vec::new();
        loop {
            let streams = match self.actor.random.u8(..4) {
                0 => self.routes.two_nodes(&mut self.actor, self.path).into(),
                _ => vec![self.routes.any(&mut self.actor, self.path)],
            };
            let sent = streams.iter().map(|stream| send(&self.actor, post(stream, &key, &body), &[204]));
            answers.extend(join_all(sent).await.iter().flatten().map(answer));
            if !answers.is_empty() {
                break;
            }
            pause().await;
        }
        if answers.len() > 1 {
            self.actor.count(AT_ONCE);
        }
        for rule in checker::check_first(&answers) {
            self.actor.report(format!("{rule}: {key} got {answers:?}"));
        }
        let offset = answers[0].offset().to_owned();
        self.actor.history().end_write(self.path, write, Fate::Stored(Some(offset.clone())));
        Used { key, body, offset }
    }

    async fn repeat(&mut self, used: &Used) {
        self.resend(used, Resend::SameBody, &used.body, REPEATED).await;
    }

    async fn reuse(&mut self, used: &Used) {
        let (write, body) = self.begin_write();
        // Whatever the answer. Not among the totals: faults wait for those to show that they have hit.
        self.actor.history().stream(self.path).writes.push(Write { fate: Fate::NotStored, ..write });
        self.resend(used, Resend::OtherBody, &body, REUSED).await;
    }

    async fn resend(&mut self, used: &Used, resend: Resend, body: &str, case: &'static str) {
        let stream = self.routes.any(&mut self.actor, self.path);
        let Ok(reply) = send(&self.actor, post(&stream, &used.key, body), &[204, 409]).await else { return };
        self.actor.count(case);
        if let Some(rule) = checker::check_later(&used.offset, resend, &answer(&reply)) {
            self.actor
                .report(format!("{rule}: {} was stored at {}, and got {reply:?}", used.key, used.offset));
        }
    }

    fn begin_write(&mut self) -> (Write, String) {
        let messages = self.actor.random.u64(1..=4);
        let write = self.actor.history().begin_write(&self.actor.name, messages, true);
        let body = format!("{:?}", Vec::from_iter(write.ids.clone()));
        (write, body)
    }
}

fn post(stream: &Stream, key: &str, body: &str) -> Request {
    stream.post(body.to_owned()).header("idempotency-key", key)
}

fn answer(reply: &Reply) -> Answer {
    match (reply.status, reply.header("idempotent-replayed")) {
        (409, _) => Answer::Refused(reply.error().0),
        (_, Some("true")) => Answer::Replayed(reply.offset()),
        _ => Answer::Stored(reply.offset()),
    }
}

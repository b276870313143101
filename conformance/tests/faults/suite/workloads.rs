//! The kinds of client. Each records what it did and saw, and leaves the judging to the checker.

use std::time::Duration;

use tailwater_conformance::{Endpoint, JSON, Stream};
use tailwater_producer::{ReadMode, Result, Ticket};
use tokio::sync::mpsc;

use super::history::{Checkpoint, Fate, Id, Reading, Write};
use super::lives::{Action, Answer, Call};
use super::load::{Load, handle};

const PACE: Duration = Duration::from_millis(40);
/// How many of a producer's bursts may queue for their acknowledgement. That keeps several batches in flight, and the
/// next fault waits for them all.
const BACKLOG: usize = 3;
/// The statuses that promise that nothing was stored: unavailable, and a full disk.
pub const NOT_STORED: [u16; 2] = [503, 507];

/// Our library's producer, which no fault may stop. It appends about `burst` messages at a time, in several
/// batches, and now and then starts again under the same id.
pub fn producer(load: &mut Load, name: &str, endpoint: &Endpoint, path: &'static str, burst: u64) {
    let settings = handle(endpoint, path).producer(name).max_batch_bytes(burst as usize * 6);
    load.writer(name.into(), async move |mut actor| {
        let (sender, mut bursts) = mpsc::channel::<(Write, Result<Ticket>)>(BACKLOG);
        let recorder = actor.clone();
        let record = async move {
            let mut outcome = Ok(());
            while let Some((write, ticket)) = bursts.recv().await {
                let ack = async { ticket?.await }.await;
                let fate = match &ack {
                    Ok(ack) => Fate::Stored(ack.offset.as_ref().map(|offset| offset.as_str().to_owned())),
                    Err(_) => Fate::Unknown,
                };
                recorder.history().end_write(path, write, fate);
                outcome = outcome.and(ack.map(drop));
            }
            outcome.unwrap_or_else(|error| panic!("{} stopped: {error:?}", recorder.name));
        };
        let append = async move {
            let (mut producer, mut works) = (settings.clone().build().unwrap(), true);
            while works && actor.goes_on_after(PACE).await {
                let messages = actor.random.u64(1..2 * burst);
                let write = actor.history().begin_write(&actor.name, messages, false);
                // A ticket speaks for all earlier messages too.
                let mut ticket = producer.append_json(&write.ids.start).await;
                for id in write.ids.clone().skip(1) {
                    ticket = producer.append_json(&id).await;
                }
                works = ticket.is_ok();
                sender.send((write, ticket)).await.unwrap();
                if actor.random.u8(..50) == 0 && producer.close().await.is_ok() {
                    producer = settings.clone().build().unwrap();
                }
            }
        };
        tokio::join!(append, record);
    });
}

/// One POST at a time, never repeated.
pub fn plain_writer(load: &mut Load, name: &str, endpoint: &Endpoint, path: &str) {
    let (stream, path) = (endpoint.stream(path, JSON), path.to_owned());
    load.writer(name.into(), async move |mut actor| {
        while actor.goes_on_after(PACE).await {
            let messages = actor.random.u64(1..=4);
            let write = actor.history().begin_write(&actor.name, messages, true);
            let body = format!("{:?}", write.ids.clone().collect::<Vec<_>>());
            let fate = match stream.post(body).try_send().await {
                Ok(reply) if reply.status == 204 => Fate::Stored(Some(reply.offset())),
                Ok(reply) if NOT_STORED.contains(&reply.status) => Fate::NotStored,
                Ok(reply) if matches!(reply.status, 502 | 504) => Fate::Unknown,
                Ok(reply) => panic!("{} was answered {reply:?}", actor.name),
                Err(error) if error.is_connect() => Fate::NotStored,
                Err(_) => Fate::Unknown,
            };
            actor.history().end_write(&path, write, fate);
        }
    });
}

/// Creates, closes, deletes and looks at one path after another, through any of `nodes`. A load balancer would
/// repeat some of these calls unseen.
pub fn manager(load: &mut Load, name: &str, nodes: Vec<Endpoint>) {
    const ACTIONS: [Action; 5] =
        [Action::Create, Action::Create, Action::Close, Action::Delete, Action::Look];
    load.writer(name.into(), async move |mut actor| {
        let mut calls = 0;
        while actor.goes_on_after(2 * PACE).await {
            let path = format!("{}/{}", actor.name, calls / 6);
            calls += 1;
            let stream = actor.random.choice(&nodes).unwrap().stream(&path, JSON);
            let began = actor.history().now();
            let (action, answer) = call(&stream, actor.random.choice(ACTIONS).unwrap()).await;
            let mut history = actor.history();
            history.lives.entry(path).or_default().push((action, answer));
            if matches!(answer, Answer::Status(_)) {
                history.progress.insert(actor.name.clone(), began);
            }
        }
    });
}

pub async fn call(stream: &Stream, action: Action) -> Call {
    let request = match action {
        Action::Create => stream.put().body("0"),
        Action::Close => stream.post("").header("stream-closed", true),
        Action::Delete => stream.delete(),
        Action::Look => stream.head(),
    };
    let answer = match request.try_send().await {
        Ok(reply) if NOT_STORED.contains(&reply.status) => Answer::Refused,
        Ok(reply) if reply.status == 504 => Answer::Unknown,
        Ok(reply) if action == Action::Look && reply.header("stream-closed").is_some() => Answer::IsClosed,
        Ok(reply) => Answer::Status(reply.status),
        Err(error) if error.is_connect() => Answer::Refused,
        Err(_) => Answer::Unknown,
    };
    (action, answer)
}

/// Reads from the start until the stream is closed. In catch-up mode it keeps coming back for more.
pub fn reader(load: &mut Load, endpoint: &Endpoint, path: &str, mode: ReadMode) {
    let (stream, path) = (handle(endpoint, path), path.to_owned());
    load.reader(format!("the {mode:?} reader of {path}"), async move |mut actor| {
        let mut reading = Reading { reader: actor.name.clone(), ..Reading::default() };
        let (mut offset, mut is_closed) = (None, false);
        while !is_closed {
            let asked_at = actor.history().now();
            let mut batches = stream.read().start(offset.clone()).mode(mode).json::<Id>();
            let stopped = |error| panic!("{} stopped: {error:?}", actor.name);
            while let Some(batch) = batches.next_batch().await.unwrap_or_else(stopped) {
                reading.messages.extend(batch.data);
                reading.checkpoints.push(Checkpoint {
                    offset: batch.offset.as_str().into(),
                    count: reading.messages.len(),
                    tail_asked_at: (mode == ReadMode::CatchUp && batch.up_to_date).then_some(asked_at),
                });
                (offset, is_closed) = (Some(batch.offset), batch.closed);
            }
            assert!(is_closed || mode == ReadMode::CatchUp, "{} ended before the stream did", actor.name);
            actor.goes_on_after(2 * PACE).await;
        }
        actor.history().stream(&path).readings.push(reading);
    });
}

//! Issues wakes, sends them once they are saved, and records what became of them.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    load::Wanted,
    shared::{BATCH, COALESCE, Report, Subscriptions, cost, step},
    webhook::{NO_ANSWER, Slot},
};
use crate::{
    model::{
        Append, ContentType, Format, Micros, Mode, Offset, Payload, StreamPath,
        subscription::{Ack, KeyRing, Phase, Proof, Signal, Subscription, SubscriptionId, View, Wake},
    },
    random,
    streams::Failure,
};

pub struct Advanced {
    /// Subscriptions that changed meanwhile, and must be looked at again.
    pub missed: HashSet<SubscriptionId>,
    pub cost: f64,
}

pub async fn attend_to_due(subscriptions: Arc<Subscriptions>) {
    loop {
        let round = async {
            let due = subscriptions.node.store.due_subscriptions(BATCH).await?;
            let due: Vec<_> = due.into_iter().map(|id| (id, Vec::new())).collect();
            Ok(if due.is_empty() { None } else { Some(subscriptions.advance(&due).await?.cost) })
        };
        match step(&subscriptions, "waking subscriptions", round).await.flatten() {
            Some(cost) => subscriptions.pace.pay(cost).await,
            None => tokio::select! {
                () = subscriptions.due.notified() => {}
                () = subscriptions.node.until_due(subscriptions.node.home(), |due| due.subscription) => {}
            },
        }
    }
}

impl Subscriptions {
    /// Updates each subscription's links to the streams beside it, and does whatever is due.
    pub(super) async fn advance(
        self: &Arc<Self>,
        batch: &[(SubscriptionId, Vec<StreamPath>)],
    ) -> Result<Advanced, Failure> {
        let mut paths: HashMap<_, _> = batch.iter().cloned().collect();
        let mut wanted = Vec::new();
        let mut views = Vec::new();
        // A backfill needs every shard, and is put off while one is down.
        let may_backfill = self.node.store.workers().iter().all(|worker| worker.is_up);
        let mut postponed = HashSet::default();
        for (subscription, now) in
            self.node.store.subscriptions(&Vec::from_iter(paths.keys().copied())).await?
        {
            let (listed, paths) =
                (subscription.may_wake(now), paths.remove(&subscription.id).unwrap_or_default());
            let is_crowded_out = listed && self.is_crowded_out(&subscription);
            let mut view = View::new(subscription, now, random::number());
            match listed && view.backfill_from().is_some() {
                // One a round, since a page is large.
                true if views.is_empty() && may_backfill => views.push(self.backfill(view, &paths).await?),
                true if may_backfill => {}
                true => {
                    view.backfilled(view.backfill_from().map(str::to_owned));
                    wanted.push(Wanted { view, paths: Vec::new(), listed: false });
                }
                false if is_crowded_out => {
                    view.postpone();
                    postponed.insert(view.subscription.id);
                    wanted.push(Wanted { view, paths, listed: false });
                }
                false => wanted.push(Wanted { view, paths, listed }),
            }
        }
        views.extend(self.fill(wanted).await?);

        let (mut revisions, mut signals, mut cost) = (Vec::new(), Vec::new(), 0.0);
        for mut view in views {
            let (url, mut slot) = (view.subscription.spec.terms.webhook_url().map(str::to_owned), None);
            let signal = view.advance(|| {
                slot = url.and_then(|url| self.courier.slot(&url));
                slot.is_some()
            });
            // A slow receiver's backlog must not use up the pace that all share.
            cost += if postponed.contains(&view.subscription.id) { cost::ROW } else { cost::WAKE };
            cost += view.loaded().saturating_sub(1) as f64 * cost::ROW;
            signals.extend(signal.map(|signal| (view.subscription.clone(), signal, slot)));
            revisions.extend(view.finish());
        }
        let has_webhooks = signals.iter().any(|(.., slot)| slot.is_some());
        let keys = if has_webhooks { Some(Arc::new(self.key_ring().await?)) } else { None };
        let missed = self.save(&revisions).await?;

        for (subscription, signal, slot) in signals {
            if missed.contains(&subscription.id) {
                continue;
            }
            let (subscriptions, sending) = (self.clone(), slot.zip(keys.clone()));
            self.node.spawn(async move {
                let report = match (signal, &sending) {
                    (Signal::Event { stream, at }, _) => {
                        subscriptions.write_event(&subscription, &stream, at).await
                    }
                    (Signal::Webhook(wake), Some((slot, keys))) => {
                        subscriptions.call(&subscription, wake, slot, keys).await
                    }
                    (Signal::Webhook(_), None) => return,
                };
                subscriptions.node.metrics.wake(report.outcome.is_ok());
                if let Err(cause) = &report.outcome {
                    tracing::debug!(
                        subscription = subscription.name.as_str(),
                        cause,
                        "a wake was not delivered"
                    );
                }
                subscriptions.reports.send(report).await.ok();
            });
        }
        Ok(Advanced { missed, cost })
    }

    /// Whether this is an idle webhook that could not be sent now.
    fn is_crowded_out(&self, subscription: &Subscription) -> bool {
        subscription.state.phase == Phase::Idle
            && subscription.spec.terms.webhook_url().is_some_and(|url| self.courier.slot(url).is_none())
    }

    async fn write_event(&self, subscription: &Subscription, stream: &str, at: Micros) -> Report {
        let event = json!({
            "type": "wake",
            "subscription_id": subscription.name,
            "stream": stream,
            "generation": subscription.state.generation,
            "ts": at / 1000,
        });
        let payload = Payload::parse(event.to_string().into_bytes(), Format::Json, 2);
        let body = ContentType::parse("application/json").map(|content_type| (content_type, payload));
        let append = Append { body, mode: Some(Mode::Durable), ..Append::default() };
        let path = StreamPath::stored(subscription.spec.terms.wake_stream().unwrap_or_default());
        let outcome = self.writes.append(&path, append, None).await.map(drop);
        let outcome = outcome.map_err(|failure| format!("cannot append to the wake stream: {failure}"));
        Report { id: subscription.id, wake_id: subscription.state.wake_id.clone(), outcome, finished: None }
    }

    async fn call(&self, subscription: &Subscription, wake: Wake, slot: &Slot, keys: &KeyRing) -> Report {
        let base =
            self.node.config.public_url.as_ref().map_or(&*subscription.state.base_url, |url| url.base());
        let body = json!({
            "subscription_id": subscription.name,
            "wake_id": wake.wake_id,
            "generation": wake.generation,
            "streams": wake.streams,
            "callback_url": format!("{base}/v1/stream/__ds/subscriptions/{}/callback", subscription.name.to_url()),
            "callback_token": wake.token,
        });
        let body = body.to_string();
        let signature = keys.signer().map(|key| key.sign(&body, keys.now)).unwrap_or_default();
        let lease = Duration::from_millis(wake.lease_ttl_ms as u64);
        let proof = Proof { token: wake.token, wake_id: wake.wake_id.clone(), generation: wake.generation };
        let answer = tokio::select! {
            answer = self.courier.post(slot, body, signature) => answer,
            () = self.outlast(subscription.id, &proof, lease) => Err(NO_ANSWER.into()),
        };

        let finished = (answer == Ok(true)).then(|| {
            let pending = wake.streams.iter().filter(|cursor| cursor.has_pending);
            let acks = pending.map(|cursor| Ack {
                stream: StreamPath::stored(&cursor.path),
                offset: Offset::parse(&cursor.tail_offset),
            });
            (proof, acks.collect())
        });
        Report { id: subscription.id, wake_id: wake.wake_id, outcome: answer.map(drop), finished }
    }

    /// Returns once the wake's lease, which callbacks may extend, is over or cannot be confirmed.
    async fn outlast(&self, id: SubscriptionId, proof: &Proof, mut left: Duration) {
        let ids = [id];
        loop {
            sleep(left).await;
            let Ok(Ok(found)) =
                timeout(self.node.config.database_wait, self.node.store.subscriptions(&ids)).await
            else {
                return;
            };
            let live = found.into_iter().find(|(subscription, now)| subscription.admit(proof, *now).is_ok());
            let Some((Subscription { due_at: Some(due_at), .. }, now)) = live else { return };
            left = Duration::from_micros((due_at - now).unsigned_abs());
        }
    }

    /// Returns the subscriptions that changed meanwhile.
    async fn record(&self, reports: &[Report]) -> Result<HashSet<SubscriptionId>, Failure> {
        let of = |id| reports.iter().filter(move |report| report.id == id);
        let ids: Vec<_> = reports.iter().map(|report| report.id).collect();
        let want = |(subscription, now): (Subscription, Micros)| {
            let acks =
                of(subscription.id).filter_map(|report| report.finished.as_ref()).flat_map(|(_, acks)| acks);
            let paths: Vec<_> = acks.map(|ack| ack.stream.clone()).collect();
            Wanted { view: View::new(subscription, now, random::number()), listed: !paths.is_empty(), paths }
        };
        let wanted = self.node.store.subscriptions(&ids).await?.into_iter().map(want).collect();
        let decide = |mut view: View| {
            for report in of(view.subscription.id) {
                match &report.finished {
                    Some((proof, acks)) => view.finish_wake(proof, acks),
                    None => view.sent(&report.wake_id, report.outcome.clone()),
                }
            }
            view.finish()
        };
        let revisions: Vec<_> = self.fill(wanted).await?.into_iter().filter_map(decide).collect();
        Ok(self.save(&revisions).await?)
    }
}

/// Reports that cannot be saved yet stay for the next round. Losing one would cost only a repeated wake.
pub async fn record_reports(subscriptions: Arc<Subscriptions>, mut receiver: mpsc::Receiver<Report>) {
    let mut reports = Vec::new();
    while !reports.is_empty() || receiver.recv_many(&mut reports, BATCH).await > 0 {
        reports.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(BATCH - reports.len()));
        if let Some(missed) = step(&subscriptions, "recording wakes", subscriptions.record(&reports)).await {
            reports.retain(|report| missed.contains(&report.id));
        }
        sleep(COALESCE).await;
    }
}

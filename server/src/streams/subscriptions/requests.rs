//! What clients and workers ask of subscriptions.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::time::{Instant, sleep, timeout_at};

use super::{load::next_page, shared::Subscriptions};
use crate::{
    model::{
        Micros, StreamPath,
        subscription::{
            Ack, Cursor, Definition, MAX_LISTED, Name, Proof, Rejection, Subscription, SubscriptionId, View,
            Wake,
        },
    },
    random,
    store::{Reach, StoreError},
    streams::{Bookmark, Failure, failure::patiently},
};

const LINKS_PER_PAGE: usize = 1000;

impl From<Rejection> for Failure {
    fn from(rejection: Rejection) -> Self {
        Self::Refused(rejection.into())
    }
}

fn view_of((subscription, now): (Subscription, Micros)) -> View {
    View::new(subscription, now, random::number())
}

impl Subscriptions {
    pub async fn get(&self, name: &Name) -> Result<Subscription, Failure> {
        let found = patiently(self.node.config.database_wait, || self.node.store.subscription(name)).await?;
        Ok(found.ok_or(Rejection::NotFound)?.0)
    }

    /// The next `limit` in the order of their names. The bookmark's id is that of a subscription.
    pub async fn page(&self, passed: &Bookmark, limit: usize) -> Result<Vec<Subscription>, Failure> {
        patiently(self.node.config.database_wait, || async {
            let hidden = self.node.store.subscriptions(passed.hidden.as_slice()).await?;
            let after = hidden.iter().map(|(found, _)| found.name.as_str()).fold(&*passed.after, Ord::max);
            self.node.store.subscriptions_after(after, limit).await
        })
        .await
    }

    pub async fn explicit_streams(&self, id: SubscriptionId) -> Result<Vec<StreamPath>, Failure> {
        patiently(self.node.config.database_wait, || self.node.store.explicit_paths(id)).await
    }

    /// Returns the subscription once its backfill is complete, and whether it is new.
    pub async fn create(
        &self,
        name: &Name,
        definition: &Definition,
        base_url: &str,
    ) -> Result<(Subscription, bool), Failure> {
        let create_or_confirm = || async {
            let (view, is_new) = match self.node.store.subscription(name).await? {
                Some(found) => {
                    let mut view = view_of(found);
                    view.confirm(definition, base_url)?;
                    (self.backfill(view, &[]).await?, false)
                }
                None => {
                    let max = self.node.config.limits.subscriptions;
                    if max > 0 && self.node.store.count_subscriptions(max).await? == max {
                        return Err(Rejection::TooMany(max).into());
                    }
                    let secret = BASE64_STANDARD.encode(random::secret());
                    let moment = (self.node.store.now().await?, random::number());
                    let view = View::create(name.clone(), definition, base_url.into(), secret, moment);
                    let mut view = self.backfill(view, &definition.streams).await?;
                    view.add(&definition.streams, 0)?;
                    (view, true)
                }
            };
            let outcome = (view.subscription.clone(), is_new, view.backfill_from().is_none());
            Ok((view, outcome))
        };
        let mut created = false;
        loop {
            let (subscription, is_new, is_complete) = self.revise(create_or_confirm).await?;
            created |= is_new;
            if is_complete {
                return Ok((subscription, created));
            }
        }
    }

    /// For an answer that tells of an earlier change, such as that a subscription is gone.
    pub async fn wait_until_safe(&self) -> Result<(), Failure> {
        patiently(self.node.config.database_wait, || self.node.store.wait_until_safe()).await
    }

    pub async fn delete(&self, id: SubscriptionId) -> Result<(), Failure> {
        let deleted =
            patiently(self.node.config.database_wait, || self.node.store.delete_subscription(id)).await;
        deleted.map_err(Failure::of_a_write)
    }

    /// A page of the subscription's streams, and the path from which the next one runs.
    pub async fn cursors(
        &self,
        subscription: &Subscription,
        from: &str,
    ) -> Result<(Vec<Cursor>, Option<String>), Failure> {
        patiently(self.node.config.database_wait, || async {
            // A stream has no stored link until something is appended to it.
            let pattern = subscription.spec.terms.pattern.as_ref();
            let (mut paths, next_match) = self.matching(Reach::All, pattern, from, LINKS_PER_PAGE).await?;
            let linked = self.node.store.linked_paths(subscription.id, from, LINKS_PER_PAGE).await?;
            let next = next_page(&linked, LINKS_PER_PAGE).into_iter().chain(next_match).min();
            paths.extend(linked);
            paths.retain(|path| next.as_deref().is_none_or(|next| path.as_str() < next));
            let view = view_of((subscription.clone(), self.node.store.now().await?));
            Ok((self.fill_one(view, paths, false).await?.cursors(), next))
        })
        .await
    }

    pub async fn link(&self, id: SubscriptionId, paths: &[StreamPath]) -> Result<(), Failure> {
        self.revise(|| async {
            let mut view = self.fill_one(view_of(self.by_id(id).await?), paths.to_vec(), false).await?;
            view.add(paths, self.node.store.explicit_paths(id).await?.len())?;
            Ok((view, ()))
        })
        .await
    }

    pub async fn unlink(&self, id: SubscriptionId, path: &StreamPath) -> Result<(), Failure> {
        self.revise(|| async {
            let mut view = self.fill_one(view_of(self.by_id(id).await?), vec![path.clone()], false).await?;
            view.remove(path);
            Ok((view, ()))
        })
        .await
    }

    pub async fn claim(&self, id: SubscriptionId, worker: &str) -> Result<Wake, Failure> {
        let claimed = self.revise(|| async {
            let (subscription, now) = self.by_id(id).await?;
            subscription.check_claimable(now)?;
            let mut view = self.fill_thoroughly(view_of((subscription, now)), Vec::new()).await?;
            let wake = view.claim(worker)?;
            if wake.is_none() && view.is_partial {
                return Err(Failure::Unavailable);
            }
            Ok((view, wake))
        });
        Ok(claimed.await?.ok_or(Rejection::NoPendingWork)?)
    }

    /// A callback, an ack or a release, for a subscription of this `kind`. Returns whether a wake follows.
    pub async fn ack(
        &self,
        (name, kind): (&Name, &'static str),
        proof: &Proof,
        acks: &[Ack],
        done: bool,
    ) -> Result<bool, Failure> {
        self.revise(|| async {
            let (subscription, now) = self.node.store.subscription(name).await?.ok_or(Rejection::NotFound)?;
            subscription.admit(proof, now)?;
            subscription.check_type(kind)?;
            let view = view_of((subscription, now));
            let paths = acks.iter().map(|ack| ack.stream.clone()).collect();
            let mut view = match done {
                true => self.fill_thoroughly(view, paths).await?,
                false => self.fill_one(view, paths, false).await?,
            };
            let mut acks = acks.to_vec();
            for ack in &mut acks {
                if let Some((head, offset)) = view.head(&ack.stream).zip(ack.offset.as_mut()) {
                    *offset = self.data.with_current_token(head, *offset).await?;
                }
            }
            let next_wake = view.ack(proof, &acks, done)?;
            for ack in &acks {
                // No read could ever start from a cursor inside a message.
                if let Some((head, offset)) = view.head(&ack.stream).zip(ack.offset)
                    && let Ok(point) = head.resolve(offset)
                {
                    self.data.messages_before(head, point.position).await?;
                }
            }
            Ok((view, next_wake))
        })
        .await
    }

    async fn by_id(&self, id: SubscriptionId) -> Result<(Subscription, Micros), Failure> {
        Ok(self.node.store.subscriptions(&[id]).await?.pop().ok_or(Rejection::NotFound)?)
    }

    /// Also looks for streams that no node has noticed yet, so that a worker sees what was just appended.
    async fn fill_thoroughly(&self, view: View, mut paths: Vec<StreamPath>) -> Result<View, StoreError> {
        let pattern = view.subscription.spec.terms.pattern.as_ref();
        paths.extend(self.matching(Reach::ThoseUp, pattern, "", MAX_LISTED).await?.0);
        self.fill_one(view, paths, true).await
    }

    /// Loads, decides and saves, and starts again if the subscription changed or the database failed.
    async fn revise<T, F>(&self, decide: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<(View, T), Failure>>,
    {
        let deadline = Instant::now() + self.node.config.database_wait;
        // The id and version of a save that was cut, and the answer if it turns out to have been made.
        let mut in_doubt = None::<(SubscriptionId, i64, T)>;
        let (mut attempts, mut unanswered_saves) = (0u32, 0u32);
        loop {
            let attempt = async {
                if let Some((id, version)) = in_doubt.as_ref().map(|(id, version, _)| (*id, *version))
                    && self
                        .node
                        .store
                        .subscriptions(&[id])
                        .await?
                        .iter()
                        .any(|(found, _)| found.version == version)
                {
                    self.node.store.wait_until_safe().await?;
                    return Ok(in_doubt.take().map(|(.., answer)| answer));
                }
                let (view, answer) = decide().await?;
                let Some(revision) = view.finish() else {
                    self.node.store.wait_until_safe().await?;
                    return Ok(Some(answer));
                };
                in_doubt = Some((revision.subscription.id, revision.subscription.version, answer));
                unanswered_saves += 1;
                let is_saved = self.save(&[revision]).await?.is_empty();
                unanswered_saves -= 1;
                Ok(in_doubt.take().filter(|_| is_saved).map(|(.., answer)| answer))
            };
            match timeout_at(deadline, attempt).await.unwrap_or(Err(Failure::Unavailable)) {
                Ok(Some(answer)) => return Ok(answer),
                Ok(None) | Err(Failure::Unavailable | Failure::Vanished) => {}
                Err(failure) => return Err(failure),
            }
            if Instant::now() >= deadline {
                return Err(if unanswered_saves > 0 {
                    Failure::OutcomeUnknown
                } else {
                    Failure::Unavailable
                });
            }
            attempts += 1;
            sleep(Duration::from_micros(fastrand::u64(..500 << attempts.min(8)))).await;
        }
    }
}

//! A client that forks a stream and the fork, reads what they inherit, and deletes all three.

use std::time::Duration;

use super::load::{Actor, Load};
use super::routes::{Routes, pause};

const PACE: Duration = Duration::from_millis(40);

/// With shards, nearly every create and delete is a transaction across two of them.
pub fn forker(load: &mut Load, name: &str, routes: &Routes) {
    let routes = routes.clone();
    load.writer(name.into(), async move |mut actor| {
        let mut number = 0;
        while actor.goes_on_after(PACE).await {
            let (began, paths) = (
                actor.history().now(),
                [0, 1, 2].map(|depth| format!("forked/{}/{number}/{depth}", actor.name)),
            );
            for (depth, path) in paths.iter().enumerate() {
                let create = |stream: &tailwater_conformance::Stream| match depth {
                    0 => stream.put().body("0"),
                    _ => stream
                        .put()
                        .header("stream-forked-from", format!("/v1/stream/{}", paths[depth - 1]))
                        .body(depth.to_string()),
                };
                routes.insist(&mut actor, path, &[200, 201], create).await;
            }
            // A repeat finds it gone, or kept for its fork.
            for path in &paths[..2] {
                routes.insist(&mut actor, path, &[204, 410], |stream| stream.delete()).await;
            }
            check(&mut actor, &routes, &paths[2]).await;
            routes.insist(&mut actor, &paths[2], &[204, 404], |stream| stream.delete()).await;
            actor.history().progress.insert(actor.name.clone(), began);
            number += 1;
        }
    });
}

async fn check(actor: &mut Actor, routes: &Routes, path: &str) {
    let pages = loop {
        match routes.read::<u8>(actor, path).await {
            Some(pages) => break pages,
            None => pause().await,
        }
    };
    let messages = Vec::from_iter(pages.into_iter().flat_map(|page| page.messages));
    if messages != [0, 1, 2] {
        actor.report(format!("{path} has {messages:?}"));
    }
}

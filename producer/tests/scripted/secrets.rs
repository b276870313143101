//! Credentials go with every request, are renewed once, and are shown nowhere.

use std::{
    fmt::{Debug, Write},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use tailwater_producer::{Client, ErrorKind, StreamHandle};
use tracing::{Event, Metadata, Subscriber, field::Field, span};

use crate::mock::{Mock, number, quick_retries, refusing_port, soon, spawn};

fn with_counted_tokens(mock: &Mock) -> StreamHandle {
    let count = AtomicU32::new(0);
    let client = mock.client().bearer_token("static").header("x-team", "blue").headers_with(move |request| {
        let count = count.fetch_add(1, Ordering::Relaxed);
        async move {
            match count {
                0 => Err("the token service is down".into()),
                _ => Ok(vec![("Authorization".into(), format!("{count} {}", request.refused))]),
            }
        }
    });
    client.build().unwrap().stream("s").unwrap()
}

#[tokio::test]
async fn a_401_gets_one_more_try_with_fresh_headers() {
    let mock = Mock::start().await;
    for user in ["head", "reader", "producer"] {
        let stream = with_counted_tokens(&mock);
        let result = spawn(async move {
            match user {
                "head" => stream.head().await.map(drop),
                "reader" => stream.read().bytes().next_batch().await.map(drop),
                _ => stream.producer("p").build()?.append(number(1)).await?.await.map(drop),
            }
        });
        for token in ["1 false", "2 true"] {
            let call = mock.next().await;
            assert_eq!((&*call.headers["authorization"], &*call.headers["x-team"]), (token, "blue"));
            call.reply(401, &[], "").await;
        }
        assert_eq!(result.await.unwrap().unwrap_err().kind(), ErrorKind::Unauthorized, "{user}");
    }
}

#[tokio::test]
async fn no_credential_is_shown_or_logged() {
    let log = Log::default();
    tracing::subscriber::set_global_default(log.clone()).unwrap();
    // Another test may have reached a log line while there was no subscriber.
    tracing::callsite::rebuild_interest_cache();
    let mock = Mock::start().await;
    let (_held, refusing) = refusing_port();
    let mut shown = String::new();
    for address in [mock.url.trim_start_matches("http://"), &refusing] {
        let builder = Client::builder(format!("http://me:hunter2-pw@{address}/?key=hunter2%2Bquery"))
            .header("x-api-key", "Token hunter2-static")
            .headers_with(|_| async { Ok(vec![("x-session".into(), "hunter2-computed".into())]) })
            .retry(quick_retries().deadline(Duration::from_millis(20)));
        write!(shown, "{builder:?}").unwrap();
        let client = builder.build().unwrap();
        let stream = client.stream("s").unwrap();
        let producer = stream.producer("p");
        write!(
            shown,
            "{client:?} {:?} {producer:?} {:?} {:?}",
            client.list(),
            stream.read(),
            stream.create()
        )
        .unwrap();
        let error = if address == refusing {
            soon(stream.head()).await.unwrap_err()
        } else {
            let producer = producer.build().unwrap();
            let ticket = producer.try_append(number(1)).unwrap();
            for status in [500, 403] {
                let call = mock.next().await;
                assert_eq!(call.query(), "key=hunter2%2Bquery");
                let echo = format!("{} {:?} hunter2-pw hunter2+query", call.target, call.headers);
                call.reply(status, &[], &echo).await;
            }
            soon(ticket).await.unwrap_err()
        };
        write!(shown, "{error} {error:?}").unwrap();
    }
    for error in [Client::new("http://me:hunter2@"), mock.client().header("x", "hunter2\n").build()] {
        write!(shown, "{error:?}").unwrap();
    }
    let log = log.0.lock().unwrap();
    assert!(shown.contains("[hidden]") && log.contains("[hidden]"));
    // The second is how reqwest sends the URL's user and password.
    for secret in ["hunter2", "bWU6aHVudGVyMi1wdw"] {
        assert!(!shown.contains(secret) && !log.contains(secret), "{shown}\n{log}");
    }
}

/// Keeps the fields of every event.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            write!(self.0.lock().unwrap(), "{value:?} ").unwrap()
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

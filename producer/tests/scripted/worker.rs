//! The pull worker.

use tailwater_producer::Error;

use crate::mock::{Mock, spawn};

#[tokio::test]
async fn a_claim_token_that_the_server_quotes_is_hidden() {
    let mock = Mock::start().await;
    let worker = mock.client().build().unwrap().worker("s", "w").unwrap();
    let ended = spawn(async move { worker.run_bytes(|_| async { Ok::<_, Error>(()) }).await });
    let claim = r#"{"wake_id":"w","generation":1,"token":"claim-secret","lease_ttl_ms":600000,
        "streams":[{"path":"a","acked_offset":"-1","tail_offset":"1","has_pending":true}]}"#;
    mock.next().await.reply(200, &[], r#"{"wake_stream":"wake"}"#).await;
    mock.next().await.reply(404, &[], "").await;
    mock.next().await.reply(200, &[], claim).await;
    mock.next().await.page("1", &[], "[1]").await;
    mock.next().await.reply(400, &[], "cannot use claim-secret").await;
    mock.next().await.reply(200, &[], "").await;
    let error = ended.await.unwrap();
    let shown = format!("{error} {error:?}");
    assert!(shown.contains("cannot use [hidden]") && !shown.contains("claim-secret"), "{shown}");
}

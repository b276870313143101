//! JSON is validated and split, and never rewritten.

use serde_json::{Value, json};
use tailwater_conformance::{Deployment, JSON, Setup, on_each_store};

on_each_store!(the_same_digits_come_back, json_as_editors_save_it_is_accepted, pages_hold_whole_messages);

async fn the_same_digits_come_back(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("orders", JSON).await;
    let order = r#"{"id":9007199254740993,"p":1.10}"#;
    let oddities = r#"1e400,-0.0,{"z":1,"a":2,"z":3},"\u0000\u00e9\/""#;
    stream.append(order).await;
    stream.append(format!("[{oddities}]")).await;

    let expected = format!("[{order},{oddities}]");
    assert_eq!(stream.get("offset=-1").await.text(), expected);
    assert_eq!(stream.long_poll("-1").await.text(), expected);
    assert_eq!(stream.sse("-1").await.next_data().await.0.data, expected);
}

async fn json_as_editors_save_it_is_accepted(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("saved", JSON).await;
    let pretty = "[\r\n  {\r\n    \"a\": 1\r\n  },\r\n  \"b\"\r\n]\r\n";
    stream.append(pretty).await;
    stream.append(format!("\u{FEFF}{pretty}")).await;
    server.stream("saved", "Application/JSON; charset=UTF-8").append(pretty).await;

    let expected = json!([{"a": 1}, "b", {"a": 1}, "b", {"a": 1}, "b"]);
    assert_eq!(stream.get("offset=-1").await.json(), expected);
    assert_eq!(stream.sse("-1").await.next_data().await.0.json(), expected);

    let spelled = server.create("spelled", "Application/JSON; charset=UTF-8").await;
    spelled.append("[1,2]").await;
    spelled.append("3").await;
    assert_eq!(spelled.messages().await, [1, 2, 3]);
}

async fn pages_hold_whole_messages(setup: Setup) {
    let server = Deployment::with_config(setup, "[limits]\npage_bytes = \"1KiB\"\npage_messages = 7").await;
    let stream = server.create("mixed", JSON).await;
    let messages: Vec<Value> =
        (0..100).map(|n| json!("x,".repeat(if n % 20 == 9 { 2000 } else { n }))).collect();
    for batch in messages.chunks(30) {
        stream.append(json!(batch).to_string()).await;
    }

    for page in stream.pages().await {
        let count = page.messages().len();
        // The brackets of the array are not the stream's bytes.
        assert!(count == 1 || (count <= 7 && page.body.len() <= 1024 + 2), "{count} in {page:?}");
    }
    assert_eq!(stream.messages().await, messages);
}

//! `tailwater.read` and `tailwater.read_bytes`.

use serde_json::Value;
use sqlx::postgres::PgDatabaseError;
use sqlx::{AssertSqlSafe, PgConnection};
use tailwater_conformance::{BINARY, JSON, Node, Postgres, Setup, TEXT, eventually, eventually_some};

use crate::kit::{Age, EPHEMERAL, Server};
use crate::samples::{MESSAGES, assert_messages, samples};

/// A message as bytes, and its `next_offset`.
type Row = (Vec<u8>, String);

struct Session(PgConnection);

impl Session {
    async fn open(server: &Server) -> Self {
        Self(server.database.as_ref().unwrap().connect().await)
    }

    async fn run(&mut self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.0).await.unwrap();
    }

    /// `call` is such as `read('chat')`.
    async fn try_rows(&mut self, call: &str) -> sqlx::Result<Vec<Row>> {
        let message =
            if call.starts_with("read_bytes") { "message" } else { "convert_to(message::text, 'UTF8')" };
        let sql = format!("SELECT {message}, next_offset FROM tailwater.{call}");
        sqlx::query_as(AssertSqlSafe(sql)).fetch_all(&mut self.0).await
    }

    async fn rows(&mut self, call: &str) -> Vec<Row> {
        self.try_rows(call).await.unwrap_or_else(|error| panic!("{call}: {error}"))
    }

    /// Returns the error's hint.
    async fn expect_error(&mut self, call: &str, sqlstate: &str) -> String {
        let Err(sqlx::Error::Database(error)) = self.try_rows(call).await else {
            panic!("{call} was not refused")
        };
        let error = error.downcast::<PgDatabaseError>();
        assert_eq!(error.code(), sqlstate, "{call}: {error}");
        error.hint().unwrap_or_default().to_owned()
    }
}

fn messages(rows: &[Row]) -> Vec<Value> {
    rows.iter().map(|(message, _)| serde_json::from_slice(message).unwrap()).collect()
}

fn offsets(rows: &[Row]) -> Vec<String> {
    rows.iter().map(|(_, offset)| offset.clone()).collect()
}

#[tokio::test]
async fn it_gives_the_messages_and_offsets_of_http_for_all_that_is_not_archived() {
    let (server, samples) = samples(Setup::Cluster).await;
    let mut session = Session::open(&server).await;
    for (sample, first) in samples.iter().zip([0, 0, MESSAGES, 9, 9]) {
        let (name, at) = (sample.name, &sample.offsets);
        if first > 0 {
            for call in [format!("read('{name}')"), format!("read_bytes('{name}', '{}')", at[first - 1])] {
                let hint = session.expect_error(&call, "55000").await;
                assert!(hint.contains(&at[first]), "{call}: {hint} lacks {}", at[first]);
            }
        } else {
            assert_messages(&messages(&session.rows(&format!("read('{name}')")).await), 0..MESSAGES, name);
            assert_eq!(offsets(&session.rows(&format!("read('{name}', '-1', 2)")).await), at[1..3]);
        }
        for start in first..=MESSAGES {
            let (call, end) = (format!("read('{name}', '{}', 2)", at[start]), MESSAGES.min(start + 2));
            let rows = session.rows(&call).await;
            assert_messages(&messages(&rows), start..end, &call);
            assert_eq!(offsets(&rows), at[start + 1..end + 1], "{call}");
        }
        let rest = format!("('{name}', '{}')", at[first]);
        assert!(
            session.rows(&format!("read{rest}")).await == session.rows(&format!("read_bytes{rest}")).await
        );

        // `since` takes in an append at its very time, and leaves it out a microsecond later.
        let as_text =
            r#"to_char((committed_at + later) AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"#;
        let sql = format!(
            "SELECT {as_text}, (message ->> 'number')::int / 3 * 3 + skipped
             FROM tailwater.read{rest}, (VALUES (interval '0', 0), ('1 microsecond', 3)) AS shift (later, skipped)"
        );
        let times: Vec<(String, i32)> =
            sqlx::query_as(AssertSqlSafe(sql)).fetch_all(&mut session.0).await.unwrap();
        assert_eq!(times.len(), 2 * (MESSAGES - first));
        for (time, number) in times {
            let page = sample.get(&format!("since={time}&limit=1")).await;
            page.expect_header("stream-first-offset", &at[number as usize]);
        }

        let fork = server.fork(&format!("{name}-fork"), name, &at[first.max(17)]).await;
        let tail = fork.append("0").await;
        let rows = session.rows(&format!("read('{name}-fork', '{}')", at[first])).await;
        let (own, inherited) = rows.split_last().unwrap();
        assert_messages(&messages(inherited), first..first.max(17), name);
        assert_eq!(own, &(b"0".to_vec(), tail));
        let walked = fork.get(&format!("offset={}&limit=1", at[first])).await.offset();
        assert_eq!(rows[0].1, walked, "{name}");

        let start = first.max(11);
        sample.post("").header("stream-trim-before", &at[start]).await.expect(204);
        assert_messages(&messages(&session.rows(&format!("read('{name}')")).await), start..MESSAGES, name);
        session.expect_error(&format!("read('{name}', '{}')", at[start - 1]), "22023").await;
    }
}

#[tokio::test]
async fn messages_come_as_they_were_sent_and_bytes_by_the_append() {
    let mut server = Server::start(Setup::Cluster).await;
    let (chat, file) = (server.create("chat/é", JSON).await, server.create("file", BINARY).await);
    let sent = [r#"{ "b": 1.10, "a": "\u0000,é" }"#, "9007199254740993", "[1, [2]]", "null"];
    let mut expected_chat = Vec::new();
    for message in sent {
        expected_chat.push((message.into(), chat.append(format!("[{message}]")).await));
        chat.post(r#""typing""#).headers(&[EPHEMERAL]).await.expect(204);
    }
    let appends = [vec![0, 255], Vec::from_iter((0..300_000).map(|index| (index % 251) as u8)), vec![b',']];
    let mut ends = Vec::new();
    for append in &appends {
        ends.push(file.append(append.clone()).await);
    }

    let mut session = Session::open(&server).await;
    for age in [Age::Rows, Age::Packed] {
        server.age_to(age).await;
        server.assert_ages("file", &[age]).await;
        server.assert_ages("chat/é", &[age]).await;
        assert_eq!(session.rows("read('chat/é')").await, expected_chat, "{age:?}");
        let after_ephemeral = server.stream("chat/é", JSON).get("offset=-1&limit=2").await.offset();
        assert_eq!(session.rows(&format!("read('chat/é', '{after_ephemeral}')")).await, expected_chat[1..]);

        let (rows, file) = (session.rows("read_bytes('file')").await, server.stream("file", BINARY));
        let [first, pieces @ .., last] = &rows[..] else { panic!("{rows:?}") };
        assert_eq!(
            [first, last],
            [0, 2].map(|index| (appends[index].clone(), ends[index].clone())).each_ref()
        );
        assert!(pieces.iter().all(|(piece, _)| piece.len() <= 8000), "{age:?}");
        assert!(pieces.iter().flat_map(|(piece, _)| piece).eq(&appends[1]), "{age:?}");
        let next = format!("offset={}&max-bytes={}", pieces[33].1, pieces[34].0.len());
        assert!(file.get(&next).await.body == pieces[34].0);
        let inside = file.get("offset=-1&max-bytes=1").await.offset();
        assert_eq!(
            session.rows(&format!("read_bytes('file', '{inside}', 1)")).await,
            [(vec![255], rows[0].1.clone())]
        );
    }
}

#[tokio::test]
async fn offsets_hold_across_restarts_of_the_database_and_no_node_is_needed() {
    let mut postgres = Postgres::start().await;
    let mut server = Server::on(Some(postgres.database().await), Age::Rows, Node::builder()).await;
    let (stream, mut appended) = (server.create("log", JSON).await, Vec::new());
    for seq in 0..6 {
        match seq {
            2 => postgres.stop().await,
            4 => postgres.crash().await,
            _ => {}
        }
        if matches!(seq, 2 | 4) {
            postgres.restart().await;
        }
        let append = async || {
            Some(stream.post(seq.to_string()).producer("p", 0, seq).await).filter(|it| it.status < 300)
        };
        appended.push(eventually_some("the append is stored", append).await.offset());
    }
    let (mut over_http, mut offset) = (Vec::new(), "-1".to_owned());
    for number in 0..6 {
        offset = stream.get(&format!("offset={offset}&limit=1")).await.expect(200).offset();
        over_http.push((number.to_string().into_bytes(), offset.clone()));
    }

    let mut session = Session::open(&server).await;
    assert_eq!(session.rows("read('log')").await, over_http);
    server.age_to(Age::Packed).await;
    for node in &mut server.deployment.nodes {
        node.stop().await;
    }
    session.run("SET default_transaction_read_only = on").await;
    assert_eq!(session.rows("read('log')").await, over_http);
    for (index, offset) in appended.iter().enumerate() {
        assert_eq!(session.rows(&format!("read('log', '{offset}')")).await, over_http[index + 1..]);
    }
}

#[tokio::test]
async fn each_error_has_its_sqlstate() {
    let server = Server::start(Setup::Cluster).await;
    let mut session = Session::open(&server).await;
    let chat = server.create("chat", JSON).await;
    let of_an_earlier_life = chat.append("1").await;
    chat.delete().await.expect(204);
    let tail = chat.put().body("[1, 2]").await.expect(201).offset();
    let past_the_tail = server.fork("fork", "chat", &tail).await.append("3").await;
    for after in ["nonsense", "", "0", &of_an_earlier_life, &past_the_tail, &format!("{tail}0")] {
        session.expect_error(&format!("read('chat', '{after}')"), "22023").await;
    }
    session.expect_error("read('chat', '-1', -1)", "22023").await;
    assert_eq!(session.rows("read('chat', max_messages => 0)").await, []);
    server.create("log", TEXT).await;
    session.expect_error("read('log')", "22023").await;
    assert_eq!(session.rows("read_bytes('log')").await, []);

    chat.delete().await.expect(204);
    assert_eq!(messages(&session.rows("read('fork')").await), [1, 2, 3]);
    server.stream("brief", JSON).put().header("stream-ttl", 1).await.expect(201);
    eventually("reads have not renewed the TTL", async || session.try_rows("read('brief')").await.is_err())
        .await;
    for call in ["read('missing')", "read_bytes('missing')", "read('chat')", "read('brief')"] {
        session.expect_error(call, "P0002").await;
    }
}

#[tokio::test]
async fn a_role_needs_a_grant_of_its_own_and_gets_nothing_else() {
    const DENIED: &str = "42501";
    let server = Server::start(Setup::Cluster).await;
    server.create("chat", JSON).await.append("1").await;
    let (database, mut session) = (server.database.as_ref().unwrap(), Session::open(&server).await);
    let role = format!("analyst_{}", database.name());
    let setup = format!(
        "CREATE ROLE {role}; GRANT USAGE ON SCHEMA tailwater TO {role}; CREATE SCHEMA own AUTHORIZATION {role};
         GRANT EXECUTE ON FUNCTION tailwater.publish_text, tailwater.publish_bytes TO {role};
         SET ROLE {role}; SET search_path = own, pg_catalog;
         CREATE FUNCTION own.convert_from(bytea, name) RETURNS text RETURN '\"the wrong function\"'"
    );
    session.run(&setup).await;
    let calls = ["read('chat')", "read_bytes('chat')"];
    for call in calls {
        session.expect_error(call, DENIED).await;
    }
    database
        .execute(&format!("GRANT EXECUTE ON FUNCTION tailwater.read, tailwater.read_bytes TO {role}"))
        .await;
    for call in calls {
        assert_eq!(messages(&session.rows(call).await), [1]);
    }
    let table = sqlx::query("SELECT FROM tailwater.chunks").execute(&mut session.0).await;
    assert!(table.unwrap_err().to_string().contains("permission denied"));
    let open_to_all = "SELECT count(*) FROM pg_proc WHERE pronamespace = 'tailwater'::regnamespace
                       AND prosecdef AND has_function_privilege('public', oid, 'EXECUTE')";
    assert_eq!(database.count(open_to_all).await, 0);
}

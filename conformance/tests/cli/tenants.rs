//! `usage` and `delete --prefix`.

use crate::shell::{start, start_with};

#[tokio::test]
async fn an_erasure_shows_what_will_go_and_asks() {
    let (_node, shell) = start().await;
    for line in ["create u/4/a", "append u/4/a 1234", "create u/42/a", "create shared --fork u/4/a"] {
        shell.output(line).await;
    }
    assert_eq!(shell.output("usage /u/4/").await, "1 stream, 5 B");
    assert!(shell.output("info shared").await.contains("fork of       u/4/a"));
    for answer in ["", "\n", "no\n", "yess\n"] {
        let asked = shell.pipe(answer, "delete --prefix u/4").await.exits(1).says("nothing was erased");
        asked
            .says("2 streams, 5 B\n  u/4/a\n  u/42/a\n")
            .says("does not end in /")
            .says("1 fork elsewhere will keep");
    }
    assert_eq!(shell.output("usage --json").await, r#"{"bytes":5,"streams":3}"#);

    shell
        .pipe("Y\r\n", "delete --prefix u/4/")
        .await
        .exits(5)
        .says("still held by 1 fork")
        .says("tailwater: shared");
    shell.run("delete --prefix u/4/ --forks --yes").await.exits(0).says("erased");
    assert_eq!(shell.output("list").await, "u/42/a");
    for wrong in ["delete", "delete a --prefix u/", "delete u/42/a --forks", "delete --yes --prefix /"] {
        shell.run(wrong).await.exits(2);
    }
}

#[tokio::test]
async fn a_write_past_a_quota_has_an_exit_code_of_its_own() {
    let (_node, shell) = start_with("quotas = [{ each = '*', max_bytes = 2 }]").await;
    shell.output("create a").await;
    shell.run("append a 123").await.exits(11).says("past its quota of 2 B");
}

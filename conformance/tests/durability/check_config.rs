//! `tailwater check-config`, and the same errors at the start of a server.

use std::fs;

use tailwater_conformance::{Node, tailwater};

const RULES: &str = r#"[streams]
default_mode = "durable"

[[streams.rules]]
name = "café"
mode = "ephemeral"

[[streams.rules]]
regex = "^orders:"
retention = { max_age = "30d", max_bytes = "10GiB" }
producer_max_age = "7d"

[[streams.rules]]
glob = "presence/**"
mode = "ephemeral"
window = { max_age = "10s", max_bytes = "256KiB" }
ttl = "1h"
"#;

const PATHS: [&str; 4] = ["café", "orders:eu", "presence/a/b", "other"];

const REPORT: &str = r#"rules.toml is valid, with 3 rules
café: ephemeral by rule 1 (name = "café"); window 1m and 1.0 MiB
orders:eu: durable by rule 2 (regex = "^orders:"); trimmed after 30d; trimmed to 10.0 GiB; producers forgotten after 7d
presence/a/b: ephemeral by rule 3 (glob = "presence/**"); window 10s and 256.0 KiB; ttl 1h
other: durable by default_mode (no rule matches)
"#;

/// Stdout if the command succeeds, and stderr if not.
fn check(file: impl AsRef<[u8]>, paths: &[&str]) -> Result<String, String> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("rules.toml"), file).unwrap();
    let mut command = tailwater();
    command.current_dir(&directory).args(["check-config", "--config", "rules.toml"]).args(paths);
    let output = command.output().unwrap();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1, "checking opened a store");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn each_path_gets_its_rule_and_mode() {
    assert_eq!(check(RULES, &PATHS).unwrap(), REPORT);
    assert!(check(RULES, &["a//b"]).unwrap_err().contains("\"a//b\""));

    let output = tailwater().args(["check-config", "a"]).output().unwrap();
    assert!(
        String::from_utf8(output.stdout).unwrap().ends_with("a: durable by default_mode (no rule matches)\n")
    );
}

#[test]
fn files_saved_on_windows_work() {
    let text = format!("\u{FEFF}{}", RULES.replace('\n', "\r\n"));
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [text.as_bytes(), &utf16] {
        assert_eq!(check(file, &PATHS).unwrap(), REPORT);
    }
    // Which legacy code page it is cannot be known, and a guess would make the rule match another path.
    let latin1: Vec<_> = RULES.chars().map(|character| character as u8).collect();
    assert!(check(latin1, &PATHS).unwrap_err().contains("line 5 is not UTF-8"));
}

#[tokio::test]
async fn errors_stop_the_start_and_name_the_file_the_line_and_the_value() {
    for (file, line, value) in [
        (RULES.replace("^orders:", "^orders:("), 9, "^orders:("),
        (RULES.replace("producer_max_age", "producer_age"), 11, "producer_age"),
        (RULES.replace("max_age = \"10s\"", "age = \"10s\""), 16, "`age`"),
        (RULES.replace("\"durable\"", "\"lasting\""), 2, "lasting"),
        (RULES.replacen("\"ephemeral\"", "\"volatile\"", 1), 6, "volatile"),
        (RULES.replace("10GiB", "lots"), 10, "lots"),
        (RULES.replace("regex = \"^orders:\"", ""), 8, "no matcher"),
        (RULES.replace("ttl = \"1h\"", "name = \"x\""), 13, "name = \"x\" and glob = \"presence/**\""),
        ("\n[streams.rules]\nname = \"a\"".into(), 2, "[[streams.rules]]"),
        ("[streams]\nrules = \"chat\"".into(), 2, "chat"),
    ] {
        let checked = check(file.replace('\n', "\r\n"), &[]).unwrap_err();
        let refused = Node::builder().config(&file).refusal().await;
        for (error, name) in [(checked, "rules.toml"), (refused, "tailwater.toml")] {
            assert!(error.contains(&format!("{name}, line {line}: ")) && error.contains(value), "{error}");
            assert_eq!(error.lines().count(), 1, "{error}");
        }
    }
}

//! `completions`.

use std::{io, process::Command};

use tailwater_conformance::{output_of, tailwater};

/// Loads the script as `docs/install.md` says, and calls its function as bash does on Tab.
const PRESS_TAB: &str = r#"
eval "$("$0" completions bash)"
[[ $(complete -p tailwater) =~ -F\ ([^ ]+) ]]
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
"${BASH_REMATCH[1]}" "$1" "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
echo "${COMPREPLY[*]}""#;

#[tokio::test]
async fn bash_completes_commands_flags_and_values_but_no_hidden_flag() {
    for (typed, offered) in [
        ("tailwater ap", "append"),
        ("tailwater --v", "--version"),
        ("tailwater append orders --close", "--close --close-reason"),
        ("tailwater serve --drain", "--drain-delay"),
        ("tailwater check-config --c", "--config"),
        ("tailwater completions z", "zsh"),
        ("tailwater tail --f", "--from-message"),
        ("tailwater migrate --t", ""),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", PRESS_TAB]).arg(tailwater().get_program()).args(typed.split(' '));
        assert_eq!(output_of(bash).await.trim_end(), offered, "after {typed:?}");
    }
}

#[tokio::test]
async fn the_other_shells_get_a_script() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        let mut command = tailwater();
        command.args(["completions", shell]);
        assert!(output_of(command).await.contains("drain-delay"), "{shell}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = tailwater().args(["completions", "bash"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr).as_ref()), (Some(0), ""));
}

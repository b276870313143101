//! Finds the programs that the tests run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

const CONFORMANCE: &str = env!("CARGO_MANIFEST_DIR");
const BUILD_HINT: &str = "run `cargo build --workspace --all-targets`, or set TAILWATER_BIN";

static TAILWATER: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(path) = env::var_os("TAILWATER_BIN") {
        return fs::canonicalize(path).expect("TAILWATER_BIN names no file");
    }
    built("tailwater")
});

/// A program of this workspace, by its path under `target/PROFILE`.
fn built(name: &str) -> PathBuf {
    // Tests are in target/PROFILE/deps, and binaries one level up.
    let this = env::current_exe().expect("cannot find this executable");
    let binary = this.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|path| path.is_file());
    let binary = binary.unwrap_or_else(|| panic!("{name} is not built: {BUILD_HINT}"));
    if let Some(source) = newer_source(&binary) {
        panic!("the binary {name} is older than {source}: {BUILD_HINT}");
    }
    binary
}

/// Cargo does not rebuild one package's binary for another's tests, which would then test old code.
fn newer_source(binary: &Path) -> Option<String> {
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let built = modified(binary)?;
    let workspace = Path::new(CONFORMANCE).parent()?;
    let sources = fs::read_to_string(binary.with_extension("d")).ok()?;
    let is_newer = |source: &Path| source.starts_with(workspace) && modified(source) > Some(built);
    sources.split_whitespace().find(|source| is_newer(source.as_ref())).map(str::to_owned)
}

/// The `tailwater` command, without any setting from the developer's environment.
pub fn tailwater() -> Command {
    let mut command = Command::new(&*TAILWATER);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if ["TAILWATER_", "PG", "AWS_"].iter().any(|prefix| text.starts_with(prefix))
            || text == "DATABASE_URL"
        {
            command.env_remove(&name);
        }
    }
    command
}

/// One of the programs in `producer/examples`.
pub fn example(name: &str) -> Command {
    Command::new(built(&format!("examples/{name}")))
}

/// Node.js in `conformance/`, where it finds the pinned npm packages.
pub fn javascript(script: &str) -> Command {
    installed("node_modules");
    let mut command = Command::new("node");
    command.current_dir(CONFORMANCE).arg(script);
    command
}

/// The Python of `conformance/.venv`, in `conformance/`.
pub fn python(script: &str) -> Command {
    let mut command = Command::new(installed(".venv/bin/python"));
    command.current_dir(CONFORMANCE).env("no_proxy", "127.0.0.1").arg(script);
    command
}

fn installed(path: &str) -> PathBuf {
    let path = Path::new(CONFORMANCE).join(path);
    assert!(path.exists(), "{} is missing: run `conformance/run setup`", path.display());
    path
}

/// Runs a command that must succeed within ten minutes, and returns its stdout.
pub async fn output_of(command: Command) -> String {
    let program = command.get_program().to_string_lossy().into_owned();
    let mut command = tokio::process::Command::from(command);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(600), output)
        .await
        .unwrap_or_else(|_| panic!("{program} did not finish"))
        .unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{program} failed ({}):\n{stdout}\n{stderr}", output.status);
    stdout
}

/// A program on PATH or, failing that, in one of the directories where packages put it.
pub(crate) fn find(program: &str, elsewhere: impl IntoIterator<Item = PathBuf>) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).chain(elsewhere).map(|dir| dir.join(program)).find(|at| at.is_file());
    found.unwrap_or_else(|| panic!("{program} is not installed: run `conformance/run setup`"))
}

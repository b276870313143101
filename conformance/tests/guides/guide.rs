//! Follows a guide as its reader would, on ports and in a folder of its own.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use regex::{Captures, Regex};
use tailwater_conformance::{Port, Postgres, tailwater};
use tempfile::TempDir;

use crate::markdown::{Block, blocks};
use crate::terminal::Terminal;

const DEFAULT_PORT: &str = "4437";
const POSTGRES_PORT: &str = "5432";
/// The terminal of the blocks that name none.
const MAIN: &str = "main";

pub fn repository_file(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

pub struct Guide {
    /// First, so that their programs stop before their folder and their database go.
    terminals: HashMap<String, Terminal>,
    page: String,
    folder: TempDir,
    /// By the number that the page has.
    ports: HashMap<String, Port>,
    postgres: Option<Postgres>,
}

impl Guide {
    /// Moves each loopback port of the page to a free one, and starts a PostgreSQL if the page uses one.
    pub async fn open(path: &str) -> Self {
        let page = repository_file(path);
        let address = Regex::new(r"127\.0\.0\.1:(\d+)").unwrap();
        let numbers = address.captures_iter(&page).map(|found| found[1].to_owned());
        let ports = numbers.map(|number| (number, Port::claim())).collect();
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("bin")).unwrap();
        symlink(tailwater().get_program(), folder.path().join("bin/tailwater")).unwrap();
        // On a real terminal, curl leaves it out by itself.
        fs::write(folder.path().join(".curlrc"), "no-progress-meter\n").unwrap();

        let mut guide = Self { terminals: HashMap::new(), page, folder, ports, postgres: None };
        if guide.ports.contains_key(POSTGRES_PORT) {
            let postgres = Postgres::start().await;
            let url = url::Url::parse(postgres.database().await.url()).unwrap();
            guide.replace("postgres:PASSWORD", &format!("{}:{}", url.username(), url.password().unwrap()));
            guide.postgres = Some(postgres);
        }
        let number = Regex::new(r"\b\d{4}\b").unwrap();
        let moved = number.replace_all(&guide.page, |found: &Captures| guide.port(&found[0])).into_owned();
        Self { page: moved, ..guide }
    }

    /// What stands for this port of the page. Any other number stays as it is.
    pub fn port(&self, number: &str) -> String {
        let address = match &self.postgres {
            Some(postgres) if number == POSTGRES_PORT => Some(postgres.address()),
            _ => self.ports.get(number).map(Port::address),
        };
        address.map_or(number.to_owned(), |address| address.port().to_string())
    }

    pub fn replace(&mut self, text: &str, with: &str) {
        assert!(self.page.contains(text), "the page no longer has {text:?}");
        self.page = self.page.replace(text, with);
    }

    pub fn blocks(&self) -> Vec<Block> {
        blocks(&self.page)
    }

    /// Runs or checks every block, in order. The crate's documentation lists the kinds.
    pub async fn follow(&mut self) {
        for block in self.blocks() {
            let (attribute, value) = (&*block.attribute.0, &*block.attribute.1);
            match (&*block.language, attribute) {
                ("sh", "") => {
                    self.terminal(MAIN).shows("").await;
                    self.terminal(MAIN).run(&block.text).await;
                }
                ("text", "") => self.terminal(MAIN).shows(&block.text).await,
                ("sh", "terminal") => self.terminal(value).start(&block.text),
                ("text", "terminal") => self.terminal(value).shows(&block.text).await,
                (_, "file") => fs::write(self.folder.path().join(value), &block.text).unwrap(),
                (_, "from") => self.assert_excerpt(&block.text, value),
                (_, "skip") if !value.is_empty() => println!("skipped a block: {value}"),
                _ => panic!("this block is neither run nor checked: {block:#?}"),
            }
        }
        self.terminal(MAIN).shows("").await;
    }

    fn assert_excerpt(&self, excerpt: &str, path: &str) {
        let unindented =
            |text: &str| String::from_iter(text.lines().flat_map(|line| ["\n", line.trim()])) + "\n";
        let file = repository_file(path).replace(DEFAULT_PORT, &self.port(DEFAULT_PORT));
        assert!(unindented(&file).contains(&unindented(excerpt)), "{path} does not have:\n{excerpt}");
    }

    /// Opens it if it is new.
    pub fn terminal(&mut self, name: &str) -> &mut Terminal {
        let (bash, folder) = (self.bash(), self.folder.path());
        self.terminals.entry(name.to_owned()).or_insert_with(|| Terminal::open(name, bash, folder))
    }

    fn bash(&self) -> Command {
        let mut bash = Command::new("bash");
        for (developers_setting, _) in tailwater().get_envs() {
            bash.env_remove(developers_setting);
        }
        let mut path = vec![self.folder.path().join("bin")];
        // pg_dump must be of the server's version.
        let psql =
            self.postgres.as_ref().map(|postgres| PathBuf::from(postgres.command("psql").get_program()));
        path.extend(psql.map(|psql| psql.with_file_name("")));
        path.extend(env::split_paths(&env::var_os("PATH").unwrap()).chain(["/usr/sbin".into()]));
        bash.env("PATH", env::join_paths(path).unwrap());

        // Where a command relies on the default address, these move it too.
        let address = self.ports[DEFAULT_PORT].address();
        bash.env("TAILWATER_LISTEN", address.to_string()).env("TAILWATER_URL", format!("http://{address}"));
        bash.env("CURL_HOME", self.folder.path()).env("PSQLRC", "/dev/null").env("no_proxy", "127.0.0.1");
        bash
    }
}

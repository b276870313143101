//! `/openapi.json` against the server's source and its answers. `routes.rs` holds it against the table of routes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use http::Method;
use regex::Regex;
use serde_json::Value;
use tailwater_conformance::{Node, output_of, python};

use crate::support::{KEY, guarded};

const SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../server");
const METHODS: [Method; 7] =
    [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::DELETE, Method::PATCH, Method::TRACE];

pub struct Description(Value);

impl Description {
    pub fn load() -> Self {
        Self(serde_json::from_slice(&fs::read(format!("{SERVER}/openapi.json")).unwrap()).unwrap())
    }

    fn paths(&self) -> impl Iterator<Item = &str> {
        self.0["paths"].as_object().unwrap().keys().map(String::as_str)
    }

    /// Null if there is none.
    pub fn operation(&self, method: &Method, path: &str) -> &Value {
        &self.0["paths"][path][method.as_str().to_lowercase()]
    }

    pub fn operations(&self) -> impl Iterator<Item = (&str, Method)> {
        let all = self.paths().flat_map(|path| METHODS.map(|method| (path, method)));
        all.filter(|(path, method)| self.operation(method, path).is_object())
    }

    /// The described path that a request's target falls under.
    pub fn path_of(&self, target: &str) -> &str {
        let target = target.split('?').next().unwrap();
        let matches = |path: &&str| {
            let pattern = path.replace("{path}", ".+").replace("{id}", "[^/]+").replace("{file}", "[^/]+");
            path.contains("/__ds/") == target.contains("/__ds/")
                && Regex::new(&format!("^{pattern}$")).unwrap().is_match(target)
        };
        self.paths().find(matches).unwrap_or_else(|| panic!("{target} is not described"))
    }

    /// Every object in the document, at any depth.
    fn objects(&self) -> Vec<&Value> {
        let (mut found, mut left) = (Vec::new(), vec![&self.0]);
        while let Some(value) = left.pop() {
            left.extend(value.as_array().into_iter().flatten());
            left.extend(value.as_object().into_iter().flat_map(|object| object.values()));
            found.extend(value.is_object().then_some(value));
        }
        found
    }

    /// The names of the parameters that are sent in `place`, in lower case.
    fn parameters(&self, place: &str) -> BTreeSet<String> {
        let parameters = self.objects().into_iter().filter(|object| object["in"] == place);
        parameters.map(|parameter| parameter["name"].as_str().unwrap().to_lowercase()).collect()
    }
}

/// The code in a file or a folder of `server/src/http`, without its unit tests.
fn source(name: impl AsRef<Path>) -> String {
    let path = Path::new(SERVER).join("src/http").join(name);
    match fs::read_dir(&path) {
        Ok(entries) => entries.map(|entry| source(entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(&path).unwrap().split("#[cfg(test)]").next().unwrap().to_owned(),
    }
}

/// What the pattern's first group matches in [`source`].
fn in_source(name: &str, pattern: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(&source(name)).map(|found| found[1].to_owned()).collect()
}

#[track_caller]
fn assert_same(server: &BTreeSet<String>, described: &BTreeSet<String>) {
    let (missing, extra) = (server - described, described - server);
    assert!(
        missing.is_empty() && extra.is_empty(),
        "not described: {missing:?}; not in the server: {extra:?}"
    );
}

#[tokio::test]
async fn the_description_is_served_to_anyone_and_an_unknown_route_leads_to_it() {
    let server = guarded().arg("--no-ui").start().await;
    let reply =
        server.get("/openapi.json").await.expect(200).expect_header("content-type", "application/json");
    assert!(reply.json() == Description::load().0, "the server was built with another description");
    assert_eq!(reply.json()["info"]["version"], env!("CARGO_PKG_VERSION"));
    let (_, message) = server.get("/v2").await.expect_error(404, "NOT_FOUND").error();
    assert!(message.contains("/openapi.json"), "{message}");
}

#[tokio::test]
async fn a_path_takes_exactly_the_methods_that_are_described() {
    let (server, description) = (Node::builder().start().await, Description::load());
    for path in description.paths() {
        let target = path.replace("{path}", "a/b").replace("{id}", "a").replace("{file}", "style.css");
        let is_listed = |method: &Method| description.operation(method, path).is_object();
        for method in METHODS {
            // The description says once that HEAD works wherever GET does.
            let is_described = is_listed(&method) || (method == Method::HEAD && is_listed(&Method::GET));
            let reply = server.request(method.clone(), &target).await;
            assert_eq!(reply.status != 405, is_described, "{method} {path}: {reply:?}");
        }
    }
}

#[test]
fn the_paths_in_the_source_are_those_that_are_described() {
    let mut routed = in_source("", r#"\.route\(\s*"([^"]+)""#);
    // These two are not routed by a literal path.
    routed.extend(["/v1/stream/{path}", "/ui/{file}"].map(String::from));
    routed.extend(in_source("ui.rs", r#"\("(/ui/)","#));
    // It leads to a match, whose arms are like `("POST", ["subscriptions", _, "claim"])`.
    assert!(routed.remove("/v1/stream/__ds/{*rest}"));
    for arm in in_source("subscriptions/mod.rs", r#"[A-Z]", \[([^\]]+)\]\)"#) {
        let segments = arm.split(", ").map(|segment| match segment {
            "_" => "{id}",
            "path" => "{path}",
            literal => literal.trim_matches('"'),
        });
        routed.insert(format!("/v1/stream/__ds/{}", Vec::from_iter(segments).join("/")));
    }
    assert_same(&routed, &Description::load().paths().map(String::from).collect());
}

#[test]
fn the_error_codes_in_the_source_are_those_that_are_described() {
    let server_errors = Regex::new(r"= 5\d\d").unwrap();
    let codes = in_source("error.rs", r"(?m)^ +([A-Z_]+ = \d+),$");
    let codes = codes.iter().map(|code| server_errors.replace(code, "= 5XX").into_owned()).collect();

    let (description, mut described) = (Description::load(), BTreeSet::new());
    for (status, response) in description.0["components"]["responses"].as_object().unwrap() {
        let code =
            &response["content"]["application/json"]["schema"]["properties"]["error"]["properties"]["code"];
        let names = code["enum"].as_array().into_iter().flatten();
        described.extend(names.map(|name| format!("{} = {status}", name.as_str().unwrap())));
    }
    assert_same(&codes, &described);
}

#[test]
fn the_headers_and_query_parameters_in_the_source_are_those_that_are_described() {
    let description = Description::load();
    assert_same(&in_source("", r#"\.(?:text|number|bound)\("([^"]+)""#), &description.parameters("query"));

    let mut described = description.parameters("header");
    let responses = description.objects().into_iter().filter(|object| object["description"].is_string());
    let in_responses = responses.filter_map(|response| response["headers"].as_object());
    described.extend(in_responses.flat_map(|headers| headers.keys().map(|name| name.to_lowercase())));
    let is_own = Regex::new("^(stream|producer|idempoten|last-event)").unwrap();
    let mut headers = in_source("headers.rs", r#"name\("([^"]+)"\)"#);
    [&mut headers, &mut described].into_iter().for_each(|names| names.retain(|name| is_own.is_match(name)));
    assert_same(&headers, &described);
}

#[test]
fn every_reference_leads_somewhere_and_every_error_is_under_its_own_status() {
    let description = Description::load();
    for object in description.objects() {
        if let Some(reference) = object["$ref"].as_str() {
            assert!(description.0.pointer(&reference[1..]).is_some(), "{reference}");
        }
    }
    for (path, method) in description.operations() {
        let responses = description.operation(&method, path)["responses"].as_object().unwrap();
        for (status, response) in responses.iter().filter(|(status, _)| status.as_str() >= "400") {
            assert_eq!(response["$ref"], format!("#/components/responses/{status}"), "{method} {path}");
        }
    }
}

#[tokio::test]
async fn schemathesis_gets_only_answers_that_are_described() {
    let node = guarded().arg("--allow-loopback-webhooks").flag("--long-poll-timeout", "20ms");
    let server = node.config("sse_max_age = '20ms'").start().await;
    let mut schemathesis = python("clients/openapi.py");
    schemathesis.args([server.url(), KEY]);
    output_of(schemathesis).await;
}

//! `examples/kubernetes`, held against the real server. No cluster takes part.

use std::{fs, time::Duration};

use rustix::process::Signal;
use serde_json::Value;
use tailwater_conformance::{
    Database, DatabaseProxy, Endpoint, JSON, Port, Process, eventually, javascript, output_of, tailwater,
};

/// The API key, and every other secret but the database's URL.
const SECRET: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// What a stopping node may need beyond `drain_delay` and `database_wait`, as `docs/install.md` gives it.
const SHUTDOWN_MARGIN: Duration = Duration::from_secs(10);

/// How long `/readyz` waits for the database.
const READY_TIMEOUT: Duration = Duration::from_secs(2);

struct Manifest {
    pod: Value,
    container: Value,
    service: Value,
    config: String,
}

impl Manifest {
    async fn read() -> Self {
        let mut to_json = javascript("node_modules/js-yaml/bin/js-yaml.js");
        to_json.arg("../examples/kubernetes/tailwater.yaml");
        let objects: Vec<Value> = serde_json::from_str(&output_of(to_json).await).unwrap();
        let object = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
        let pod = object("Deployment")["spec"]["template"]["spec"].clone();
        Self {
            container: pod["containers"][0].clone(),
            pod,
            service: object("Service")["spec"].clone(),
            config: text(&object("ConfigMap")["data"]["tailwater.toml"]).to_owned(),
        }
    }

    fn duration(&self, key: &str) -> Duration {
        let value = self.config.lines().find_map(|line| line.strip_prefix(&format!("{key} = "))).unwrap();
        humantime::parse_duration(value.trim_matches('"')).unwrap()
    }
}

/// The container's command, with a loopback port for each of its own and a directory for its volume.
struct Pod {
    process: Process,
    ports: Vec<(Value, Port)>,
}

impl Pod {
    async fn start(manifest: &Manifest, database_url: &str) -> Self {
        let container = &manifest.container;
        let mut process = Process::new("pod", Signal::KILL);
        fs::write(process.dir().join("tailwater.toml"), &manifest.config).unwrap();
        let ports = Vec::from_iter(list(&container["ports"]).map(|port| (port.clone(), Port::claim())));

        let mut command = tailwater();
        for argument in list(&container["args"]) {
            let mut argument = text(argument).replace(text(&container["volumeMounts"][0]["mountPath"]), ".");
            for (port, local) in &ports {
                let address = format!("0.0.0.0:{}", port["containerPort"]);
                argument = argument.replace(&address, &local.address().to_string());
            }
            assert!(!argument.contains("0.0.0.0"), "{argument} is not one of the container's ports");
            command.arg(argument);
        }
        for variable in list(&container["env"]) {
            let is_url = variable["valueFrom"]["secretKeyRef"]["key"] == "database-url";
            command.env(text(&variable["name"]), if is_url { database_url } else { SECRET });
        }
        process.spawn(&mut command);
        process.wait_until_ready(|process| process.stdout().contains("is listening on")).await;
        Self { process, ports }
    }

    fn port(&self, name: &Value) -> Endpoint {
        let (_, local) = self.ports.iter().find(|(port, _)| port["name"] == *name).unwrap();
        Endpoint::new(&format!("http://{}", local.address()))
    }

    async fn passes(&self, probe: &Value) -> bool {
        self.port(&probe["httpGet"]["port"]).get(text(&probe["httpGet"]["path"])).await.status == 200
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn seconds(value: &Value) -> Duration {
    Duration::from_secs(value.as_u64().unwrap())
}

#[tokio::test]
async fn a_pod_serves_and_only_its_readiness_fails_in_an_outage_or_a_drain() {
    let (manifest, database) = tokio::join!(Manifest::read(), Database::fresh());
    let proxy = DatabaseProxy::start(&database).await;
    let pod = Pod::start(&manifest, proxy.url()).await;
    let [startup, liveness, readiness] =
        ["startupProbe", "livenessProbe", "readinessProbe"].map(|name| &manifest.container[name]);
    let service = pod.port(&manifest.service["ports"][0]["targetPort"]);
    let create =
        |path: &str| service.stream(path, JSON).put().header("authorization", format!("Bearer {SECRET}"));

    service.stream("a", JSON).put().await.expect(401);
    create("a").await.expect(201);
    assert!(pod.passes(readiness).await);

    proxy.disconnect();
    eventually("the pod is unready", async || !pod.passes(readiness).await).await;
    assert!(pod.passes(startup).await && pod.passes(liveness).await);
    proxy.reconnect();
    eventually("the pod is ready", async || pod.passes(readiness).await).await;

    pod.process.signal(Signal::TERM);
    eventually("the pod drains", async || !pod.passes(readiness).await).await;
    create("b").await.expect(201);
}

#[tokio::test]
async fn the_cluster_waits_longer_than_the_server() {
    let manifest = Manifest::read().await;
    let database_wait = manifest.duration("database_wait");
    let shutdown = manifest.duration("drain_delay") + database_wait + SHUTDOWN_MARGIN;
    assert!(seconds(&manifest.pod["terminationGracePeriodSeconds"]) >= shutdown);

    let readiness = &manifest.container["readinessProbe"];
    assert!(seconds(&readiness["timeoutSeconds"]) > READY_TIMEOUT);
    let further_failures = readiness["failureThreshold"].as_u64().unwrap() as u32 - 1;
    assert!(seconds(&readiness["periodSeconds"]) * further_failures > database_wait);
}

//! A bucket on a throwaway Garage, which is a real S3 server.

use std::fs;
use std::ops::Deref;
use std::path::Path;
use std::process::Command;

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, path::Path as Key};
use rustix::process::Signal;
use uuid::Uuid;

use crate::bucket_proxy::BucketProxy;
use crate::{NodeBuilder, Port, Process, eventually_some, output_of, tailwater, tools};

/// Settings that pack, archive and delete without waiting. They come first in a TOML file.
pub const AT_ONCE: &str = "packing.after = '0s'\narchive = { after = '0s', keep_deleted = '0s' }\n";

const NAME: &str = "history";
const PREFIX: &str = "tests";

/// It dereferences to the proxy through which nodes reach it.
#[derive(Debug)]
pub struct Bucket {
    proxy: BucketProxy,
    /// The credentials are always given, or a client would ask the machine's cloud for some.
    variables: [(&'static str, String); 4],
    direct: AmazonS3,
    _garage: (Process, [Port; 2]),
}

fn garage(process: &Process, arguments: &str) -> Command {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join(".garage/bin");
    let mut command = process.command(&tools::find("garage", [installed]));
    command.env("RUST_LOG", "warn").args(["--config", "garage.toml"]).args(arguments.split(' '));
    command
}

impl Bucket {
    pub async fn start() -> Self {
        let (mut process, ports) = (Process::new("garage", Signal::KILL), [Port::claim(), Port::claim()]);
        let (rpc, api, random) =
            (ports[0].address(), ports[1].address(), || Uuid::new_v4().simple().to_string());
        let (key, secret) = (format!("GK{}", &random()[..24]), random() + &random());
        let config = format!(
            "metadata_dir = 'meta'\ndata_dir = 'data'\nreplication_factor = 1\ncompression_level = 'none'\n\
             rpc_bind_addr = '{rpc}'\nrpc_public_addr = '{rpc}'\nrpc_secret = '{}{}'\n\
             [s3_api]\ns3_region = 'garage'\napi_bind_addr = '{api}'\n",
            random(),
            random()
        );
        fs::write(process.dir().join("garage.toml"), config).expect("cannot write Garage's settings");
        process.spawn(&mut garage(&process, "server"));
        process.wait_until_ready(|_| std::net::TcpStream::connect(api).is_ok()).await;
        let node = eventually_some("Garage answers", async || {
            let status = tokio::process::Command::from(garage(&process, "status")).output().await.ok()?;
            let rows = String::from_utf8(status.stdout).ok()?;
            Some(rows.lines().find(|line| line.contains(&rpc.to_string()))?.split(' ').next()?.to_owned())
        })
        .await;
        for step in [
            format!("layout assign --zone here --capacity 100G {node}"),
            "layout apply --version 1".into(),
            format!("bucket create {NAME}"),
            format!("key import --yes {key} {secret}"),
            format!("bucket allow --read --write {NAME} --key {key}"),
        ] {
            output_of(garage(&process, &step)).await;
        }

        let proxy = BucketProxy::start(api).await;
        let variables = [
            ("AWS_ENDPOINT_URL", format!("http://{}", proxy.address())),
            ("AWS_REGION", "garage".into()),
            ("AWS_ACCESS_KEY_ID", key),
            ("AWS_SECRET_ACCESS_KEY", secret),
        ];
        let direct = client(&variables, &format!("http://{api}"));
        Self { proxy, variables, direct, _garage: (process, ports) }
    }

    pub fn url(&self) -> String {
        format!("s3://{NAME}/{PREFIX}")
    }

    /// Has the node archive here.
    pub fn attach(&self, node: NodeBuilder) -> NodeBuilder {
        let node = self.variables.iter().fold(node, |node, (name, value)| node.env(name, value));
        node.flag("--archive-url", self.url())
    }

    /// `tailwater archive verify`, which still needs its store.
    pub fn verify(&self) -> Command {
        let mut command = tailwater();
        command.args(["archive", "verify", "--archive-url", &self.url()]).envs(self.variables.clone());
        command
    }

    /// A client that no trouble reaches.
    pub fn direct(&self) -> &AmazonS3 {
        &self.direct
    }

    /// A client that fares as the nodes do.
    pub fn through_proxy(&self) -> AmazonS3 {
        client(&self.variables, &self.variables[0].1)
    }

    /// The keys and sizes of the objects that hold segments.
    pub async fn objects(&self) -> Vec<(Key, u64)> {
        let listed: Vec<_> =
            self.direct.list(Some(&PREFIX.into())).try_collect().await.expect("cannot list the bucket");
        listed
            .into_iter()
            .filter(|it| it.location.extension() == Some("zst"))
            .map(|it| (it.location, it.size))
            .collect()
    }
}

fn client(variables: &[(&str, String)], endpoint: &str) -> AmazonS3 {
    let with = |builder: AmazonS3Builder, (name, value): &(&str, String)| {
        builder.with_config(name.to_lowercase().parse().expect("not a setting"), value)
    };
    let builder = variables.iter().fold(AmazonS3Builder::new(), with).with_bucket_name(NAME);
    builder.with_endpoint(endpoint).with_allow_http(true).build().expect("cannot make an S3 client")
}

impl Deref for Bucket {
    type Target = BucketProxy;

    fn deref(&self) -> &BucketProxy {
        &self.proxy
    }
}

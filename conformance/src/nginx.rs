//! A real nginx, running the file that docker-compose.yml uses.

use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::{Endpoint, Port, Process, tools};

const CONFIG: &str = include_str!("../../server/nginx.conf");

/// A round-robin load balancer. It dereferences to its [`Endpoint`].
#[derive(Debug)]
pub struct Nginx {
    process: Process,
    endpoint: Endpoint,
    _port: Port,
}

impl Nginx {
    pub async fn start(nodes: impl IntoIterator<Item = SocketAddr>) -> Self {
        let port = Port::claim();
        let mut process = Process::new("nginx", Signal::TERM);
        let dir = process.dir().to_owned();
        fs::write(dir.join("nginx.conf"), config(port.address(), nodes)).expect("cannot write nginx.conf");
        let mut command = Command::new(tools::find("nginx", [PathBuf::from("/usr/sbin")]));
        command.arg("-p").arg(dir).args(["-e", "stderr", "-c", "nginx.conf", "-g", "daemon off;"]);
        process.spawn(&mut command);
        // It writes this file once it has bound its port.
        process.wait_until_ready(|process| !process.read("nginx.pid").is_empty()).await;
        Self { process, endpoint: Endpoint::new(&format!("http://{}", port.address())), _port: port }
    }

    pub fn logs(&self) -> String {
        self.process.logs()
    }
}

impl Deref for Nginx {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

/// Changes addresses and nothing else: the line of node1 stands for each node.
fn config(listen: SocketAddr, nodes: impl IntoIterator<Item = SocketAddr>) -> String {
    let line = |text: &str| {
        CONFIG.lines().find(|line| line.contains(text)).unwrap_or_else(|| panic!("no {text:?} in nginx.conf"))
    };
    let (first, second, listener) = (line("node1:4437"), line("node2:4437"), line("listen 4437"));
    let servers: Vec<_> =
        nodes.into_iter().map(|node| first.replace("node1:4437", &node.to_string())).collect();
    CONFIG
        .replace(first, &servers.join("\n"))
        .replace(second, "")
        .replace(listener, &listener.replace("4437", &listen.to_string()))
}

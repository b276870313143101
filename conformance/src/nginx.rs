//! A real nginx, running the file that docker-compose.yml uses.

use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::{Endpoint, Port, Process, output_of, tools};

const CONFIG: &str = include_str!("../../server/nginx.conf");
const TLS_CONFIG: &str = include_str!("../../server/nginx-tls.conf");

/// A round-robin load balancer. It dereferences to its [`Endpoint`].
#[derive(Debug)]
pub struct Nginx {
    process: Process,
    endpoint: Endpoint,
    _ports: Vec<Port>,
}

impl Nginx {
    pub async fn start(nodes: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self::start_in(Process::new("nginx", Signal::TERM), nodes).await
    }

    /// Also returns the URL at which it speaks TLS and HTTP/2, with a certificate that it has signed itself.
    pub async fn with_tls(nodes: impl IntoIterator<Item = SocketAddr>) -> (Self, String) {
        let (process, port) = (Process::new("nginx", Signal::TERM), Port::claim());
        let (dir, address) = (process.dir().join("tls"), port.address().to_string());
        fs::create_dir(&dir).expect("cannot make a directory");
        fs::write(dir.join("nginx-tls.conf"), TLS_CONFIG.replace("4443", &address)).expect("cannot write");
        let mut openssl = Command::new(tools::find("openssl", []));
        openssl.args("req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
        openssl.args("-keyout key.pem -out certificate.pem -subj /CN=127.0.0.1".split(' ')).current_dir(dir);
        openssl.args("-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE".split(' '));
        output_of(openssl).await;
        let mut nginx = Self::start_in(process, nodes).await;
        nginx._ports.push(port);
        (nginx, format!("https://{address}"))
    }

    async fn start_in(mut process: Process, nodes: impl IntoIterator<Item = SocketAddr>) -> Self {
        let port = Port::claim();
        let dir = process.dir().to_owned();
        fs::write(dir.join("nginx.conf"), config(port.address(), nodes)).expect("cannot write nginx.conf");
        let mut command = Command::new(tools::find("nginx", [PathBuf::from("/usr/sbin")]));
        command.arg("-p").arg(dir).args(["-e", "stderr", "-c", "nginx.conf", "-g", "daemon off;"]);
        process.spawn(&mut command);
        // It writes this file once it has bound its port.
        process.wait_until_ready(|process| !process.read("nginx.pid").is_empty()).await;
        Self { process, endpoint: Endpoint::new(&format!("http://{}", port.address())), _ports: vec![port] }
    }

    /// The certificate of [`Self::with_tls`], for `SSL_CERT_FILE`.
    pub fn certificate(&self) -> PathBuf {
        self.process.dir().join("tls/certificate.pem")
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

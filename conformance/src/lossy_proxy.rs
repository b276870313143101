//! A TCP relay that cuts connections, so that requests and replies are lost at any byte.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::Endpoint;

#[derive(Debug, Default)]
struct Losses {
    percent: AtomicU8,
    requests: AtomicUsize,
    replies: AtomicUsize,
}

/// Stands in front of a node or a load balancer. It dereferences to its [`Endpoint`].
#[derive(Debug)]
pub struct LossyProxy {
    endpoint: Endpoint,
    losses: Arc<Losses>,
    _task: AbortOnDropHandle<()>,
}

impl LossyProxy {
    /// It cuts nothing until told to.
    pub async fn start(target: SocketAddr, seed: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("cannot listen");
        let endpoint = Endpoint::new(&format!("http://{}", listener.local_addr().expect("no address")));
        let losses = Arc::new(Losses::default());
        let task = tokio::spawn(accept(listener, target, losses.clone(), fastrand::Rng::with_seed(seed)));
        Self { endpoint, losses, _task: AbortOnDropHandle::new(task) }
    }

    /// Sets the share of packets that end their connection, and returns what it was.
    pub fn set_cut_percent(&self, percent: u8) -> u8 {
        self.losses.percent.swap(percent, Relaxed)
    }

    pub fn cut_requests(&self) -> usize {
        self.losses.requests.load(Relaxed)
    }

    pub fn cut_replies(&self) -> usize {
        self.losses.replies.load(Relaxed)
    }
}

impl Deref for LossyProxy {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

async fn accept(listener: TcpListener, target: SocketAddr, losses: Arc<Losses>, mut random: fastrand::Rng) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else { continue };
        let (losses, up, down) = (losses.clone(), random.fork(), random.fork());
        tokio::spawn(async move {
            let Ok(mut server) = TcpStream::connect(target).await else { return };
            let _ = client.set_nodelay(true).and(server.set_nodelay(true));
            let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
            tokio::select! {
                () = relay(from_client, to_server, &losses.percent, &losses.requests, up) => {}
                () = relay(from_server, to_client, &losses.percent, &losses.replies, down) => {}
            }
        });
    }
}

async fn relay(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    percent: &AtomicU8,
    cuts: &AtomicUsize,
    mut random: fastrand::Rng,
) {
    let mut packet = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut packet).await {
        let is_cut = random.u8(..100) < percent.load(Relaxed);
        let passed = if is_cut { random.usize(..length) } else { length };
        cuts.fetch_add(is_cut.into(), Relaxed);
        if to.write_all(&packet[..passed]).await.is_err() || is_cut {
            return;
        }
    }
}

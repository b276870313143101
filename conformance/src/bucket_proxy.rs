//! Stands between the nodes and their bucket, to count requests and to make trouble.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, copy_buf};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const BUFFER: usize = 256 << 10;
const REFUSAL: &[u8] = b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    None,
    /// Each request waits this long.
    Slow(Duration),
    /// Each request's connection is cut.
    Away,
    Refusing,
    /// Requests wait until the trouble ends.
    Hanging,
    /// The same for reads of objects alone. So an upload is stored, and then its check hangs.
    HangingOnReads,
}

#[derive(Debug)]
struct State {
    trouble: watch::Sender<Trouble>,
    reads: AtomicUsize,
    troubled: AtomicUsize,
}

#[derive(Debug)]
pub struct BucketProxy {
    address: SocketAddr,
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

impl BucketProxy {
    pub(crate) async fn start(bucket: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("cannot listen");
        let state = Arc::new(State {
            trouble: watch::Sender::new(Trouble::None),
            reads: 0.into(),
            troubled: 0.into(),
        });
        let (address, shared) = (listener.local_addr().expect("no address"), state.clone());
        let task = tokio::spawn(async move {
            loop {
                let Ok((client, _)) = listener.accept().await else { continue };
                tokio::spawn(relay(client, bucket, shared.clone()));
            }
        });
        Self { address, state, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn set_trouble(&self, trouble: Trouble) {
        self.state.trouble.send_replace(trouble);
    }

    /// How many GETs of objects that hold segments there have been.
    pub fn reads(&self) -> usize {
        self.state.reads.load(Relaxed)
    }

    /// How many requests were cut, refused or left hanging.
    pub fn troubled(&self) -> usize {
        self.state.troubled.load(Relaxed)
    }
}

async fn relay(client: TcpStream, bucket: SocketAddr, state: Arc<State>) -> io::Result<()> {
    let server = TcpStream::connect(bucket).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut requests, mut replies), (from_server, mut to_server)) =
        (client.into_split(), server.into_split());
    let mut from_server = BufReader::with_capacity(BUFFER, from_server);
    let is_refused = tokio::select! {
        is_refused = pass_requests(&mut requests, &mut to_server, &state) => is_refused?,
        _ = copy_buf(&mut from_server, &mut replies) => false,
    };
    if is_refused { replies.write_all(REFUSAL).await } else { Ok(()) }
}

/// Returns whether it ended because a request is to be refused. Clients wait for each reply, so a request begins a read.
async fn pass_requests(from: &mut OwnedReadHalf, to: &mut OwnedWriteHalf, state: &State) -> io::Result<bool> {
    let mut buffer = vec![0; BUFFER];
    while let len @ 1.. = from.read(&mut buffer).await? {
        let bytes = &buffer[..len];
        if ["GET /", "PUT /", "POST /", "DELETE /"].iter().any(|method| bytes.starts_with(method.as_bytes()))
        {
            let is_read = bytes.starts_with(b"GET") && memchr::memmem::find(bytes, b".zst HTTP/").is_some();
            state.reads.fetch_add(is_read.into(), Relaxed);
            let trouble = *state.trouble.borrow();
            match trouble {
                Trouble::None => {}
                Trouble::HangingOnReads if !is_read => {}
                Trouble::Slow(delay) => tokio::time::sleep(delay).await,
                _ => {
                    state.troubled.fetch_add(1, Relaxed);
                    if matches!(trouble, Trouble::Away | Trouble::Refusing) {
                        return Ok(trouble == Trouble::Refusing);
                    }
                    state.trouble.subscribe().wait_for(|now| *now != trouble).await.ok();
                }
            }
        }
        to.write_all(bytes).await?;
    }
    Ok(false)
}

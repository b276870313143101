//! A TCP proxy in front of PostgreSQL that adds delay and counts transactions.
//!
//! It runs on threads, which sleep to within about 0.1 ms. Tokio's timers have steps of 1 ms.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// ReadyForQuery outside a transaction, with which PostgreSQL ends its answer to each one.
const TRANSACTION_END: &[u8] = b"Z\0\0\0\x05I";

#[derive(Debug, Default)]
struct Shared {
    transactions: AtomicUsize,
    stopped: AtomicBool,
}

#[derive(Debug)]
pub struct Proxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Proxy {
    /// Half of `round_trip` is added in each direction.
    pub fn start(database: SocketAddr, round_trip: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Self { address: listener.local_addr()?, shared: Arc::default() };
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !shared.stopped.load(Ordering::Relaxed)) {
                if let Err(error) = client.and_then(|client| join(client, database, round_trip / 2, &shared))
                {
                    eprintln!("the proxy dropped a connection: {error}");
                }
            }
        });
        Ok(proxy)
    }

    /// So far. PostgreSQL's own statistics come up to 10 s late.
    pub fn transactions(&self) -> usize {
        self.shared.transactions.load(Ordering::Relaxed)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

fn join(client: TcpStream, database: SocketAddr, delay: Duration, shared: &Arc<Shared>) -> io::Result<()> {
    let database = TcpStream::connect(database)?;
    let shared = shared.clone();
    relay(client.try_clone()?, database.try_clone()?, delay, |_| {})?;
    relay(database, client, delay, move |bytes| {
        shared.transactions.fetch_add(usize::from(bytes.ends_with(TRANSACTION_END)), Ordering::Relaxed);
    })
}

/// Reading goes on while earlier bytes wait, so the delay limits no bandwidth.
fn relay(
    mut from: TcpStream,
    mut to: TcpStream,
    delay: Duration,
    inspect: impl Fn(&[u8]) + Send + 'static,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, waiting) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            inspect(&buffer[..length]);
            if sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in waiting {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
    Ok(())
}

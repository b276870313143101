//! A TCP relay that cuts connections, so that requests and answers are lost at any byte.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use tailwater_producer::StreamHandle;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::servers::{Server, client};

#[derive(Default)]
struct Weather {
    cut_percent: AtomicU8,
    cuts: AtomicUsize,
}

pub struct Lossy {
    url: String,
    weather: Arc<Weather>,
    _task: AbortOnDropHandle<()>,
}

impl Lossy {
    pub async fn start(server: &Server, cut_percent: u8) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let weather = Arc::new(Weather { cut_percent: cut_percent.into(), ..Weather::default() });
        let target = server.url.trim_start_matches("http://").to_owned();
        let task = AbortOnDropHandle::new(tokio::spawn(accept(listener, target, weather.clone())));
        Self { url, weather, _task: task }
    }

    pub fn stream(&self, path: &str) -> StreamHandle {
        client(&self.url).stream(path).unwrap()
    }

    /// The share of packets that end their connection.
    pub fn set_cut_percent(&self, percent: u8) {
        self.weather.cut_percent.store(percent, Relaxed);
    }

    pub fn cuts(&self) -> usize {
        self.weather.cuts.load(Relaxed)
    }
}

async fn accept(listener: TcpListener, target: String, weather: Arc<Weather>) {
    let mut rng = fastrand::Rng::with_seed(1);
    loop {
        let (mut near, _) = listener.accept().await.unwrap();
        let mut far = TcpStream::connect(&target).await.unwrap();
        near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
        let (weather, up, down) = (weather.clone(), rng.fork(), rng.fork());
        tokio::spawn(async move {
            let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
            tokio::select! {
                () = relay(near_in, far_out, &weather, up) => {}
                () = relay(far_in, near_out, &weather, down) => {}
            }
        });
    }
}

async fn relay(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    weather: &Weather,
    mut rng: fastrand::Rng,
) {
    let mut packet = vec![0; 64 * 1024];
    while let Ok(length @ 1..) = from.read(&mut packet).await {
        let cut = rng.u8(..100) < weather.cut_percent.load(Relaxed);
        let passed = if cut { rng.usize(..length) } else { length };
        if to.write_all(&packet[..passed]).await.is_err() || cut {
            weather.cuts.fetch_add(cut.into(), Relaxed);
            return;
        }
    }
}

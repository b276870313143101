//! Compresses pages for clients that accept it, within a share of the node's processors and memory.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::write::GzEncoder;
use http::{HeaderMap, HeaderValue, header};

use crate::streams::{Budget, Failure, Permit, off_thread};

/// A compressor holds about 1 MiB for as long as its page is being sent.
const PAGES_AT_ONCE: usize = 32;
/// Fast levels. Higher ones take several times as long, for little.
const GZIP_LEVEL: u32 = 3;
const ZSTD_LEVEL: i32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Zstd,
    Gzip,
}

impl Encoding {
    /// The one that `Accept-Encoding` ranks highest, unless it ranks none at all higher.
    pub fn accepted(request: &HeaderMap) -> Option<Self> {
        let lists =
            request.get_all(header::ACCEPT_ENCODING).into_iter().filter_map(|list| list.to_str().ok());
        let entries = Vec::from_iter(lists.flat_map(|list| list.split(',')).map(|entry| {
            let (name, weight) = entry.split_once(';').unwrap_or((entry, "q=1"));
            let weight = weight.split_once('=').and_then(|(_, weight)| weight.trim().parse().ok());
            (name.trim(), weight.unwrap_or(0.0_f32))
        }));
        let find = |wanted: &str| entries.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        let weight = |name| find(name).or(find("*")).map_or(0.0, |(_, weight)| *weight);
        let best = if weight("zstd") >= weight("gzip") { Self::Zstd } else { Self::Gzip };
        (weight(best.name()) > 0.0 && weight(best.name()) >= weight("identity")).then_some(best)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
        }
    }

    pub fn header(self) -> HeaderValue {
        HeaderValue::from_static(self.name())
    }
}

pub struct Compression {
    pages: Budget,
    threads: Budget,
}

impl Compression {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { pages: Budget::new(PAGES_AT_ONCE), threads: Budget::new((cores / 2).max(1)) }
    }

    /// `None` if too many pages are being compressed already.
    pub fn start(&self, encoding: Encoding) -> Option<Compressor> {
        let _place = self.pages.try_take(1)?;
        let encoder = match encoding {
            Encoding::Zstd => Encoder::Zstd(zstd::Encoder::new(Vec::new(), ZSTD_LEVEL).ok()?),
            Encoding::Gzip => Encoder::Gzip(GzEncoder::new(Vec::new(), flate2::Compression::new(GZIP_LEVEL))),
        };
        Some(Compressor { encoder: Box::new(encoder), threads: self.threads.clone(), _place })
    }
}

enum Encoder {
    Zstd(zstd::Encoder<'static, Vec<u8>>),
    Gzip(GzEncoder<Vec<u8>>),
}

impl Encoder {
    fn encode(&mut self, pieces: &[Bytes], is_last: bool) -> io::Result<Vec<u8>> {
        let writer: &mut dyn Write = match self {
            Self::Zstd(encoder) => encoder,
            Self::Gzip(encoder) => encoder,
        };
        pieces.iter().try_for_each(|piece| writer.write_all(piece))?;
        Ok(std::mem::take(match self {
            Self::Zstd(encoder) if is_last => encoder.do_finish().map(|()| encoder.get_mut())?,
            Self::Gzip(encoder) if is_last => encoder.try_finish().map(|()| encoder.get_mut())?,
            Self::Zstd(encoder) => encoder.get_mut(),
            Self::Gzip(encoder) => encoder.get_mut(),
        }))
    }
}

/// For one page.
pub struct Compressor {
    encoder: Box<Encoder>,
    threads: Budget,
    _place: Permit,
}

impl Compressor {
    /// Waits for a turn on a thread, and returns what there is to send.
    pub async fn push(mut self, pieces: Vec<Bytes>, is_last: bool) -> Result<(Self, Bytes), Failure> {
        let turn = self.threads.take(1).await;
        let encoding = off_thread(move || {
            let _turn = turn;
            self.encoder.encode(&pieces, is_last).map(|bytes| (self, bytes.into()))
        });
        encoding.await?.map_err(|_| Failure::Unavailable)
    }
}

#[cfg(test)]
mod tests {
    use super::{Encoding::*, *};

    #[test]
    fn the_encoding_with_the_highest_weight_is_chosen() {
        for (accepted, chosen) in [
            ("gzip, deflate, br, zstd", Some(Zstd)),
            ("GZIP", Some(Gzip)),
            ("zstd;q=0.5, gzip ; Q=0.8", Some(Gzip)),
            ("*", Some(Zstd)),
            ("*, zstd;q=0", Some(Gzip)),
            ("gzip;q=0", None),
            ("gzip;q=0.5, identity", None),
            ("gzip;q=NaN, br", None),
        ] {
            let request =
                HeaderMap::from_iter([(header::ACCEPT_ENCODING, HeaderValue::from_static(accepted))]);
            assert_eq!(Encoding::accepted(&request), chosen, "{accepted}");
        }
    }

    #[test]
    fn pages_past_the_limit_are_not_compressed() {
        let compression = Compression::new();
        let mut started = Vec::from_iter(std::iter::from_fn(|| compression.start(Gzip)));
        assert_eq!(started.len(), PAGES_AT_ONCE);
        started.pop();
        assert!(compression.start(Zstd).is_some());
    }
}

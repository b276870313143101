//! The messages to append, as they arrive.

use std::{
    collections::VecDeque,
    io::{self, IsTerminal, Read},
};

use tailwater_producer::Durability;
use tokio::sync::mpsc;

use super::split::{Format, Piece, Splitter};
use crate::cli::client::{
    failure::{Exit, Failure, Result},
    output::{Verbosity, warn},
};

const CHUNK_BYTES: usize = 64 << 10;

pub struct Input {
    splitter: Splitter,
    durability: Option<Durability>,
    ready: VecDeque<Piece>,
    /// `None` once the input has ended, or has turned out bad.
    chunks: Option<mpsc::Receiver<io::Result<Vec<u8>>>>,
    /// Reported only after the good messages before it.
    fault: Option<Failure>,
}

impl Input {
    pub fn argument(data: Vec<u8>, format: Format, durability: Option<Durability>) -> Result<Self> {
        let piece = format.whole(data).map_err(|reason| Failure::new(Exit::BadMessage, reason))?;
        Ok(Self {
            splitter: Splitter::new(format),
            durability,
            ready: [piece].into(),
            chunks: None,
            fault: None,
        })
    }

    pub fn stdin(format: Format, durability: Option<Durability>, verbosity: &Verbosity) -> Self {
        if io::stdin().is_terminal() {
            verbosity.confirm("Type one message a line. Ctrl-D ends.");
        }
        let (sender, chunks) = mpsc::channel(4);
        // Not Tokio's stdin: a read there cannot be abandoned, and would keep the process from exiting.
        std::thread::spawn(move || read_chunks(&sender));
        let ready = VecDeque::new();
        Self { splitter: Splitter::new(format), durability, ready, chunks: Some(chunks), fault: None }
    }

    pub fn format(&self) -> Format {
        self.splitter.format()
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            if let Some(mut piece) = self.ready.pop_front() {
                // A file that is one indented array is more often meant as a list of messages.
                if piece.first_line == Some(1) && piece.starts_with_bracket {
                    warn("an array is one message. For a message of each element, use `jq -c '.[]'`");
                }
                if let Some(durability) = self.durability {
                    piece.message = piece.message.durability(durability);
                }
                return Ok(Some(piece));
            }
            let Some(chunks) = &mut self.chunks else { return self.fault.take().map_or(Ok(None), Err) };
            let bad = |reason: String| Failure::new(Exit::BadMessage, reason);
            let chunk = chunks.recv().await;
            self.fault = match &chunk {
                Some(Ok(chunk)) => self.splitter.feed(chunk, &mut self.ready).err().map(bad),
                Some(Err(error)) => {
                    Some(Failure::new(Exit::Other, format!("cannot read the input: {error}")))
                }
                None => self.splitter.finish(&mut self.ready).err().map(bad),
            };
            if chunk.is_none() || self.fault.is_some() {
                self.chunks = None;
            }
        }
    }
}

fn read_chunks(sender: &mpsc::Sender<io::Result<Vec<u8>>>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let chunk = match io::stdin().read(&mut buffer) {
            Ok(0) => return,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read.map(|length| buffer[..length].to_vec()),
        };
        if sender.blocking_send(chunk).is_err() {
            return;
        }
    }
}

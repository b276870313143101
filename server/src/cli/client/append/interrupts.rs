//! Ctrl-C and SIGTERM, caught so that `append` can still say what became of its input.

use tokio::sync::mpsc;

use crate::cli::client::failure::{Exit, Failure, Result};

pub struct Interrupts(mpsc::Receiver<()>);

impl Interrupts {
    /// From here on the signals no longer end the process, so every wait must go through [`Self::or`].
    pub fn catch() -> Result<Self> {
        #[cfg(unix)]
        let sources = {
            use tokio::signal::unix::{SignalKind, signal};
            [signal(SignalKind::interrupt()), signal(SignalKind::terminate())]
        };
        #[cfg(windows)]
        let sources = [tokio::signal::windows::ctrl_c()];

        let (sender, signals) = mpsc::channel(2);
        for source in sources {
            let cannot = |error| Failure::new(Exit::Other, format!("cannot watch for signals: {error}"));
            let (mut source, sender) = (source.map_err(cannot)?, sender.clone());
            tokio::spawn(
                async move { while source.recv().await.is_some() && sender.send(()).await.is_ok() {} },
            );
        }
        Ok(Self(signals))
    }

    /// Gives `None` if a signal comes before `work` is done.
    pub async fn or<T>(&mut self, work: impl IntoFuture<Output = T>) -> Option<T> {
        tokio::select! {
            // Ctrl-C also ends the command that feeds this one, which must not pass for the input's end.
            biased;
            _ = self.0.recv() => None,
            done = work => Some(done),
        }
    }

    /// Awaits a request that changes something, and so cannot be taken back once it has left.
    pub async fn or_write<T>(
        &mut self,
        request: impl IntoFuture<Output = tailwater_producer::Result<T>>,
    ) -> Result<T> {
        match self.or(request).await {
            Some(answer) => answer.map_err(Failure::of_write),
            None => Err(Failure::interrupted().in_doubt()),
        }
    }
}

//! A file that keeps a reader's offset from one run to the next.

use std::{
    io,
    path::{Path, PathBuf},
};

use tailwater_producer::Offset;
use tokio::{
    fs::{self, File},
    io::{AsyncReadExt, AsyncWriteExt},
};

use super::failure::{Exit, Failure, Result};

/// The protocol asks servers to keep offsets shorter than this.
const MAX_OFFSET_BYTES: usize = 256;

/// Gives `None` if the file is missing or empty.
pub async fn load(path: &Path) -> Result<Option<Offset>> {
    let mut content = Vec::new();
    let read =
        async { File::open(path).await?.take(2 * MAX_OFFSET_BYTES as u64).read_to_end(&mut content).await };
    match read.await {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failure("read", path, &error)),
        _ => {}
    }
    let text = String::from_utf8_lossy(&content);
    let text = text.trim_start_matches('\u{FEFF}').trim();
    // The file is about to be replaced, so one that was named by mistake must be refused.
    if text.len() > MAX_OFFSET_BYTES || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Failure::new(Exit::Usage, format!("{} does not hold an offset", path.display())));
    }
    Ok((!text.is_empty()).then(|| text.into()))
}

/// Replaces the file in one step, so that a crash leaves the old offset or the new.
pub async fn save(path: &Path, offset: &Offset) -> Result {
    let draft: PathBuf = path.with_added_extension("tailwater-new");
    let saved = async {
        let mut file = File::create(&draft).await?;
        file.write_all(format!("{offset}\n").as_bytes()).await?;
        file.flush().await?;
        file.sync_data().await?;
        fs::rename(&draft, path).await
    };
    saved.await.map_err(|error| failure("write", path, &error))
}

fn failure(verb: &str, path: &Path, error: &io::Error) -> Failure {
    Failure::new(Exit::Other, format!("cannot {verb} the checkpoint {}: {error}", path.display()))
}

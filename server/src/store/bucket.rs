//! The bucket that holds archived segments.

use std::{
    ops::Range,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use object_store::{
    ObjectStore, ObjectStoreExt, PutPayload, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder,
    local::LocalFileSystem,
    path::Path,
};
use url::Url;

use super::OpenError;
use crate::model::ObjectId;

/// The messages are shown to clients, so they hold no address. The log has the cause.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    #[error("the object {0} is missing from the archive")]
    Missing(String),
    #[error("the object {0} in the archive is damaged")]
    Damaged(String),
    #[error("the archive cannot be reached for the object {0}; try again")]
    Unavailable(String),
    #[error("the data is archived, and this node has no archive URL")]
    NotConfigured,
}

type Result<T, E = BucketError> = std::result::Result<T, E>;

pub struct Bucket {
    objects: Box<dyn ObjectStore>,
    prefix: Path,
    url: Url,
    /// Whether the last write failed, or any request since. A failure is logged only when this changes.
    is_failing: AtomicBool,
}

fn client(url: &Url) -> Result<(Box<dyn ObjectStore>, Path), Box<dyn std::error::Error + Send + Sync>> {
    // A reader is waiting, and upkeep tries again by itself.
    let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(5), ..Default::default() };
    let objects: Box<dyn ObjectStore> = match url.scheme() {
        "s3" => {
            let builder = AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry);
            let is_plain = |key| builder.get_config_value(&key).is_some_and(|at| at.starts_with("http://"));
            match is_plain(AmazonS3ConfigKey::Endpoint) || is_plain(AmazonS3ConfigKey::S3Endpoint) {
                true => Box::new(builder.with_allow_http(true).build()?),
                false => Box::new(builder.build()?),
            }
        }
        "gs" => {
            Box::new(GoogleCloudStorageBuilder::from_env().with_url(url.as_str()).with_retry(retry).build()?)
        }
        "az" => Box::new(MicrosoftAzureBuilder::from_env().with_url(url.as_str()).with_retry(retry).build()?),
        // It is not created, since a volume that failed to mount would then be replaced by the local disk.
        _ => {
            let directory =
                directory(url).filter(|path| path.is_dir()).ok_or("there is no such directory")?;
            return Ok((
                Box::new(LocalFileSystem::new_with_prefix(directory)?.with_fsync(true)),
                Path::default(),
            ));
        }
    };
    Ok((objects, Path::from_url_path(url.path())?))
}

fn directory(url: &Url) -> Option<PathBuf> {
    url.to_file_path().ok().filter(|_| url.scheme() == "file")
}

impl Bucket {
    /// Sends no request, so a node starts while the bucket is away.
    pub async fn open(url: &Url) -> Result<Self, OpenError> {
        let owned = url.clone();
        let built = tokio::task::spawn_blocking(move || client(&owned))
            .await
            .unwrap_or_else(|error| Err(error.into()));
        let (objects, prefix) =
            built.map_err(|error| OpenError(format!("cannot use the archive {url}: {error}")))?;
        Ok(Self { objects, prefix, url: url.clone(), is_failing: AtomicBool::new(false) })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Under the prefix.
    pub fn name(object: ObjectId) -> String {
        format!("{object:016x}.zst")
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    fn key(&self, name: &str) -> Path {
        self.prefix.clone().join(name)
    }

    /// Logs the cause, if it is the first failure in a row.
    pub fn unavailable(&self, name: String, cause: impl std::fmt::Display) -> BucketError {
        if !self.is_failing.swap(true, Relaxed) {
            tracing::warn!(object = name, cause = cause.to_string(), "cannot use the archive {}", self.url);
        }
        BucketError::Unavailable(name)
    }

    async fn get(&self, name: String, range: Option<Range<i64>>) -> Result<Bytes> {
        let key = self.key(&name);
        let got = match range {
            Some(range) => self.objects.get_range(&key, range.start as u64..range.end as u64).await,
            None => async { self.objects.get(&key).await?.bytes().await }.await,
        };
        match got {
            Ok(bytes) => Ok(bytes),
            Err(object_store::Error::NotFound { .. }) => Err(BucketError::Missing(name)),
            Err(error) => Err(self.unavailable(name, error)),
        }
    }

    async fn put(&self, name: String, bytes: Bytes) -> Result<()> {
        let put = self.objects.put(&self.key(&name), PutPayload::from(bytes)).await;
        put.map_err(|error| self.unavailable(name, error))?;
        if self.is_failing.swap(false, Relaxed) {
            tracing::info!("the archive {} works again", self.url);
        }
        Ok(())
    }

    /// Fewer bytes than asked for if the object ends early.
    pub async fn read(&self, object: ObjectId, range: Option<Range<i64>>) -> Result<Bytes> {
        self.get(Self::name(object), range).await
    }

    /// Also reads the object back.
    pub async fn upload(&self, object: ObjectId, bytes: Bytes) -> Result<()> {
        self.put(Self::name(object), bytes.clone()).await?;
        match self.read(object, None).await {
            Ok(stored) if stored == bytes => Ok(()),
            Err(error @ BucketError::Unavailable(_)) => Err(error),
            _ => Err(self.unavailable(Self::name(object), "it was not read back as it was written")),
        }
    }

    /// Succeeds if there is no such object.
    pub async fn delete(&self, object: ObjectId) -> Result<()> {
        let name = Self::name(object);
        // What an upload to a directory leaves when its node is killed.
        if let Some(directory) = directory(&self.url) {
            tokio::fs::remove_file(directory.join(format!("{name}#1"))).await.ok();
        }
        match self.objects.delete(&self.key(&name)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.unavailable(name, error)),
        }
    }

    /// Writes a database's [marker](crate::model::Marker), and returns the boot that it held before.
    pub async fn swap_marker(&self, database: i64, boot: i64) -> Result<Option<i64>> {
        let name = format!("{database:016x}.in-use");
        let found = match self.get(name.clone(), None).await {
            Err(BucketError::Missing(_)) => None,
            found => str::from_utf8(&found?).ok().and_then(|text| text.parse().ok()),
        };
        self.put(name, boot.to_string().into()).await.map(|()| found)
    }

    /// The objects directly under the prefix whose names [`Self::name`] could have made, with their sizes.
    pub fn list(&self) -> impl Stream<Item = Result<(ObjectId, u64)>> {
        self.objects.list(Some(&self.prefix)).filter_map(async |listed| match listed {
            Ok(found) => {
                let id =
                    ObjectId::from_str_radix(found.location.filename()?.strip_suffix(".zst")?, 16).ok()?;
                (found.location == self.key(&Self::name(id))).then_some(Ok((id, found.size)))
            }
            Err(error) => Some(Err(self.unavailable("list".into(), error))),
        })
    }
}

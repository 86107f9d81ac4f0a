//! Where packs live: a local folder or S3. A store knows nothing of what it holds.

mod cache;
mod local;
mod s3;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use url::Url;

use self::cache::Cached;
use self::local::LocalStore;
use self::s3::S3Store;
use crate::config::Config;
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::aws::Account;
use crate::support::error::ErrorKind;

/// The largest object that is read. It is more than any pack, and keeps a foreign object from exhausting memory.
const OBJECT_BYTES: u64 = 64 << 20;

/// Opens the store that `store.url` names. A folder is made if it is missing. S3 is not contacted yet.
pub async fn open(config: &Config) -> Result<Arc<dyn Store>, StorageError> {
    open_as(config, &Account::Ambient).await
}

pub async fn open_as(config: &Config, account: &Account) -> Result<Arc<dyn Store>, StorageError> {
    let invalid = || StorageErrorKind::Misconfigured.because("store.url must be s3://bucket/prefix or a folder");
    let Some(location) = config.store.url.strip_prefix("s3://") else {
        let folder = Url::parse(&config.store.url).ok().and_then(|url| url.to_file_path().ok()).ok_or_else(invalid)?;
        return Ok(Arc::new(LocalStore::open(folder).await?));
    };
    let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
    if bucket.is_empty() {
        return Err(invalid());
    }
    let store = S3Store::open(&config.store, account, bucket, prefix).await?;
    Ok(match config.store.cache_size.0 {
        0 => Arc::new(store),
        capacity => {
            let name = store.description().to_owned();
            Arc::new(Cached::open(Box::new(store), name, config.data_dir.join("cache"), capacity).await?)
        }
    })
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0} is not in the store")]
    Missing(String),
    #[error("{0} is shorter than it should be")]
    Truncated(String),
    #[error("{0}")]
    Full(String),
    /// Retrying for `store.retry_for` did not help, or cannot. A write may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
}

impl StoreError {
    fn oversized(key: &str) -> Self {
        Self::Unavailable(format!("{key} is larger than any object that Cairn writes; put it back from a backup"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    pub size: u64,
    pub modified: SystemTime,
}

/// Keys are relative paths of plain ASCII, such as `packs/1f0c…`. What a key holds never changes.
#[async_trait]
pub trait Store: Send + Sync {
    /// Returns once the store is proven to hold exactly these bytes, durably.
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError>;

    /// Exactly the bytes in `range`, which is not empty. They may come from a cache.
    async fn get(&self, key: &str, range: Range<u64>) -> Result<Bytes, StoreError>;

    /// The whole object, from the store itself and never from a cache.
    async fn fetch(&self, key: &str) -> Result<Bytes, StoreError>;

    /// Drops any cached copy, after a reader found it wrong.
    async fn forget(&self, _key: &str) {}

    /// Succeeds if the key is already gone.
    async fn delete(&self, key: &str) -> Result<(), StoreError>;

    /// The next page of the objects in `folder` (such as `packs`), in order of key. An empty page is the end.
    async fn list(&self, folder: &str, after: Option<&str>) -> Result<Vec<Listed>, StoreError>;

    /// Removes the temporary files of writes that never finished, if they are older than `before`.
    async fn remove_unfinished(&self, _before: SystemTime) -> Result<(), StoreError> {
        Ok(())
    }
}

/// `range` of `bytes`, if they reach that far. A small part is copied, so that it does not keep the rest in memory.
fn slice(bytes: &Bytes, range: Range<u64>) -> Option<Bytes> {
    let part = bytes.get(usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?)?;
    Some(if part.len() < bytes.len() / 2 { Bytes::copy_from_slice(part) } else { bytes.slice_ref(part) })
}

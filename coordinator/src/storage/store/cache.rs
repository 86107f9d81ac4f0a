//! Whole objects of a remote store, cached on local disk. The least recently used is evicted first.
//!
//! The cache is never synced to disk and never trusted: readers hash what they get, and call `forget` on a wrong copy.
//! When it cannot be read or written, the store is asked instead.

use std::collections::HashMap;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;
use std::{fs, io};

use async_trait::async_trait;
use bytes::Bytes;
use cairn_shared::sync::lock;
use lru::LruCache;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::{Listed, Store, StoreError, local};
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::error::ErrorKind;

/// A read of at least this size downloads the whole pack into the cache, which is called a fill. It probably belongs to
/// a restore or an export, which will want the rest too.
const FILLING_READ_BYTES: u64 = 1 << 20;
/// The smallest cache that reads may fill. A smaller one would evict a pack before its reader had finished, and fetch
/// it again and again.
const FILLING_CAPACITY: u64 = 64 << 20;
const BLOCK_BYTES: u64 = 4096;

type Fill = OnceCell<Result<Bytes, StoreError>>;

pub struct Cached {
    store: Box<dyn Store>,
    /// Part of every file's name, so that nothing is served from a store that this folder cached before.
    store_name: String,
    folder: Arc<CacheFolder>,
    /// Downloads under way, which parallel readers of one object share.
    fills: Mutex<HashMap<String, Weak<Fill>>>,
}

/// The folder of copies. Its methods block.
struct CacheFolder {
    path: PathBuf,
    capacity: u64,
    index: Mutex<Index>,
}

struct Index {
    sizes: LruCache<String, u64>,
    total: u64,
}

impl Cached {
    pub async fn open(
        store: Box<dyn Store>,
        store_name: String,
        folder: PathBuf,
        capacity: u64,
    ) -> Result<Self, StorageError> {
        let shown = folder.display().to_string();
        let folder = spawn_blocking(move || CacheFolder::open(folder, capacity)).await?.map_err(|error| {
            let remedy = "make data_dir writable, or set store.cache_size = \"0B\"";
            StorageErrorKind::Misconfigured
                .because(format!("cannot keep a cache in {shown}"))
                .caused_by(error)
                .with_remedy(remedy)
        })?;
        Ok(Self { store, store_name, folder: Arc::new(folder), fills: Mutex::default() })
    }

    /// Calls `work` on a blocking thread, with the file name of `key`'s cached copy.
    async fn in_folder<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&CacheFolder, &str) -> T + Send + 'static,
    ) -> Option<T> {
        let folder = self.folder.clone();
        let name = hex::encode(Sha256::digest(format!("{}\n{key}", self.store_name)));
        spawn_blocking(move || work(&folder, &name)).await.ok()
    }

    async fn keep(&self, key: &str, bytes: Bytes) {
        if let Some(Err(error)) = self.in_folder(key, move |folder, name| folder.write(name, &bytes)).await {
            tracing::warn!(key, %error, "cannot write to the cache in {}", self.folder.path.display());
        }
    }

    fn join_fill(&self, key: &str) -> Arc<Fill> {
        let mut fills = lock(&self.fills);
        fills.retain(|_, fill| fill.strong_count() > 0);
        let fill = fills.get(key).and_then(Weak::upgrade).unwrap_or_default();
        fills.insert(key.to_owned(), Arc::downgrade(&fill));
        fill
    }

    async fn fill(&self, key: &str) -> Result<Bytes, StoreError> {
        let bytes = self.store.fetch(key).await?;
        self.keep(key, bytes.clone()).await;
        Ok(bytes)
    }
}

#[async_trait]
impl Store for Cached {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        self.store.put(key, bytes.clone()).await?;
        self.keep(key, bytes).await;
        Ok(())
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        let is_large = range.end.saturating_sub(range.start) >= FILLING_READ_BYTES;
        // Join the fill before looking in the cache. Otherwise one that ended between the two steps would be repeated.
        let fill = (is_large && self.folder.capacity >= FILLING_CAPACITY).then(|| self.join_fill(key));
        let (wanted, buffer) = (range.clone(), local::buffer_for(&range));
        if let Some(bytes) = self.in_folder(key, move |folder, name| folder.read(name, wanted, buffer)).await.flatten()
        {
            return Ok(bytes);
        }
        let Some(fill) = fill else { return self.store.get(key, range).await };
        let whole = fill.get_or_init(|| self.fill(key)).await.clone()?;
        super::slice(&whole, range).ok_or_else(|| StoreError::Truncated(key.to_owned()))
    }

    async fn fetch(&self, key: &str) -> Result<Bytes, StoreError> {
        self.store.fetch(key).await
    }

    async fn forget(&self, key: &str) {
        lock(&self.fills).remove(key);
        self.in_folder(key, CacheFolder::remove).await;
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.forget(key).await;
        self.store.delete(key).await
    }

    async fn list(&self, folder: &str, after: Option<&str>) -> Result<Vec<Listed>, StoreError> {
        self.store.list(folder, after).await
    }

    async fn remove_unfinished(&self, before: SystemTime) -> Result<(), StoreError> {
        self.store.remove_unfinished(before).await
    }
}

impl CacheFolder {
    fn open(path: PathBuf, capacity: u64) -> io::Result<Self> {
        make_folder(&path)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(&path)? {
            let entry = entry?;
            // The folder may hold what is not ours, and that must not be evicted.
            let name =
                entry.file_name().into_string().ok().filter(|name| hex::decode(name).is_ok_and(|d| d.len() == 32));
            if let (Some(name), Ok(metadata)) = (name, entry.metadata()) {
                found.push((metadata.modified()?, name, metadata.len()));
            }
        }
        found.sort();
        let folder = Self { path, capacity, index: Mutex::new(Index { sizes: LruCache::unbounded(), total: 0 }) };
        for (_, name, size) in found {
            folder.make_room(&name, size);
        }
        Ok(folder)
    }

    /// Reads a range of a cached copy. If the copy is still being written or was cut short, a range past its end
    /// misses.
    fn read(&self, name: &str, range: Range<u64>, buffer: Vec<u8>) -> Option<Bytes> {
        lock(&self.index).sizes.promote(name);
        local::read(&self.path.join(name), Some(range), buffer).ok()
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        // A new file, so that those who have the old one open do not see it change.
        self.remove(name);
        let size = bytes.len() as u64;
        if size > self.capacity {
            return Ok(());
        }
        make_folder(&self.path)?;
        let mut file = match File::options().write(true).create_new(true).mode(0o600).open(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            file => file?,
        };
        self.make_room(name, size);
        file.write_all(bytes).inspect_err(|_| self.remove(name))
    }

    /// Counts a copy, and evicts until the total fits.
    fn make_room(&self, name: &str, size: u64) {
        let size = size.max(1).next_multiple_of(BLOCK_BYTES);
        let mut evicted = Vec::new();
        let mut index = lock(&self.index);
        index.total += size;
        index.total -= index.sizes.put(name.to_owned(), size).unwrap_or(0);
        while index.total > self.capacity
            && let Some((name, size)) = index.sizes.pop_lru()
        {
            index.total -= size;
            evicted.push(name);
        }
        drop(index);
        for name in evicted {
            let _ = fs::remove_file(self.path.join(name));
        }
    }

    fn remove(&self, name: &str) {
        let mut index = lock(&self.index);
        index.total -= index.sizes.pop(name).unwrap_or(0);
        drop(index);
        let _ = fs::remove_file(self.path.join(name));
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

//! Reads the objects of one lineage, in batches, and records any damage that it finds.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cairn_shared::format::{Body, Digest, Entry, Link, Node, Object};
use cairn_shared::limits::{BATCH_BYTES, KIB};
use cairn_shared::sync::lock;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{Storage, compute, pack};
use crate::db::{Location, Pack, Pin, retry_while_down};
use crate::model::PackId;
use crate::storage::store::StoreError;
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::error::ErrorKind;

/// Objects this close together are read in one request, since reading the gap is cheaper than another request.
const GAP_BYTES: u64 = 64 * KIB as u64;
const PARALLEL_READS: usize = 4;

/// Reads a lineage's objects under a pin. Clones share the pin.
#[derive(Clone)]
pub struct Reader {
    pub(super) storage: Storage,
    pub(super) pin: Arc<Pin>,
    /// A cache of each pack's key in the store.
    keys: Arc<Mutex<HashMap<PackId, String>>>,
    uses_cache: bool,
}

/// The result of hashing a whole pack: which objects are damaged, and the error to report if one is needed.
pub(super) struct Audit {
    pub damaged: HashSet<Digest>,
    pub error: StorageError,
}

impl Reader {
    pub(super) fn new(storage: Storage, pin: Pin) -> Self {
        Self { storage, pin: Arc::new(pin), keys: Arc::default(), uses_cache: false }
    }

    pub fn pin(&self) -> &Pin {
        &self.pin
    }

    /// A reader that may answer from memory, and so cannot be relied on to notice damage.
    pub fn cached(&self) -> Self {
        Self { uses_cache: true, ..self.clone() }
    }

    /// The entry at a path of names separated by `/`. Links are not followed. An empty path is `root` itself.
    pub async fn find(&self, root: &Entry, path: &[u8]) -> Result<Option<Entry>, StorageError> {
        let mut entry = root.clone();
        for name in path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
            let Body::Directory(listing) = entry.body else { return Ok(None) };
            match self.entries(&listing, |other| other >= name, 1).await?.pop() {
                Some(found) if found.name == name => entry = found,
                _ => return Ok(None),
            }
        }
        Ok(Some(entry))
    }

    /// Up to `limit` entries of a directory whose names come after `after`. It reads only the pages that hold them.
    pub async fn list(&self, listing: &Link, after: &[u8], limit: usize) -> Result<Vec<Entry>, StorageError> {
        self.entries(listing, |name| name > after, limit).await
    }

    async fn entries(
        &self,
        listing: &Link,
        is_wanted: impl Fn(&[u8]) -> bool,
        limit: usize,
    ) -> Result<Vec<Entry>, StorageError> {
        let (mut pages, mut found) = (vec![*listing], Vec::new());
        while found.len() < limit
            && let Some(page) = pages.pop()
        {
            match self.node(&page).await? {
                Node::Directory(entries) => found.extend(entries.into_iter().filter(|entry| is_wanted(&entry.name))),
                Node::DirectoryIndex(index) => {
                    pages.extend(index.iter().rev().filter(|page| is_wanted(&page.last)).map(|page| page.link));
                }
                Node::Extents(_) => return Err(StorageError::internal("a file was read as a directory")),
            }
        }
        found.truncate(limit);
        Ok(found)
    }

    pub async fn node(&self, link: &Link) -> Result<Node, StorageError> {
        let content = self.contents(&[link.digest]).await?.remove(&link.digest).unwrap_or_default();
        Ok(Node::decode(link.kind, &content)?)
    }

    /// Reads and verifies the content of each object. The caller must bound their total size.
    pub async fn contents(&self, digests: &[Digest]) -> Result<HashMap<Digest, Bytes>, StorageError> {
        let cache = self.uses_cache.then_some(&self.storage.cache);
        let cached = |digest: &Digest| Some((*digest, cache?.get(digest)?));
        let mut contents: HashMap<_, _> = digests.iter().filter_map(cached).collect();
        let wanted: Vec<_> = digests.iter().filter(|digest| !contents.contains_key(digest)).copied().collect();
        let mut batches = stream::iter(read_groups(self.locate(&wanted).await?))
            .map(|group| self.read_verified(group, |object, content| (object.digest, content)))
            .buffer_unordered(PARALLEL_READS);
        while let Some(batch) = batches.try_next().await? {
            if let Some(cache) = cache {
                batch.iter().for_each(|(digest, content)| cache.put(*digest, content));
            }
            contents.extend(batch);
        }
        Ok(contents)
    }

    /// Finds one copy of each object, undamaged if possible, ordered by pack and offset. Fails if any has none.
    pub(super) async fn locate(&self, digests: &[Digest]) -> Result<Vec<Location>, StorageError> {
        let mut found = retry_while_down(|| self.storage.db.locate(&self.pin, digests)).await?;
        found.sort_unstable_by_key(|location| (location.digest, location.damaged));
        found.dedup_by_key(|location| location.digest);
        let is_found = |digest: &&Digest| found.binary_search_by_key(*digest, |location| location.digest).is_ok();
        if let Some(missing) = digests.iter().find(|digest| !is_found(digest)) {
            return Err(StorageErrorKind::Missing.with_recovery(format!("the database has no object {missing}")));
        }
        found.sort_unstable_by_key(|location| (location.pack, location.start));
        Ok(found)
    }

    /// The objects as they are stored, a batch at a time. Their content is for the receiver to check.
    pub(super) fn stored(
        &self,
        locations: Vec<Location>,
    ) -> impl Stream<Item = Result<Vec<Object>, StorageError>> + use<> {
        let reader = self.clone();
        let read = move |group: Vec<Location>| {
            let reader = reader.clone();
            async move {
                match reader.read(&group).await? {
                    Some(objects) => Ok(objects),
                    None => reader.read_verified(group, |object, _| object).await,
                }
            }
        };
        stream::iter(read_groups(locations)).map(read).buffered(PARALLEL_READS)
    }

    /// Reads one of the groups that [`read_groups`] makes, and verifies each object. `keep` picks what the caller needs
    /// of an object and its content. If the read fails, this finds out whether the pack was repacked or is damaged.
    pub(super) async fn read_verified<T: Send + 'static>(
        &self,
        group: Vec<Location>,
        keep: fn(Object, Bytes) -> T,
    ) -> Result<Vec<T>, StorageError> {
        let Some(pack) = group.first().map(|first| first.pack) else { return Ok(Vec::new()) };
        for _ in 0..2 {
            if let Some(objects) = self.read(&group).await? {
                let open = move |object: Object| object.open().ok().map(|content| keep(object, content));
                if let Some(kept) = compute(move || objects.into_iter().map(open).collect()).await? {
                    return Ok(kept);
                }
            }
            if retry_while_down(|| self.storage.db.pack(pack)).await?.is_none() {
                return Box::pin(self.read_moved(group, keep)).await;
            }
            // The fault may be in a cached copy, or in a part of the pack that these objects do not use.
            let audit = self.audit(pack).await?;
            if group.iter().any(|location| audit.damaged.contains(&location.digest)) {
                return Err(audit.error);
            }
        }
        Err(StorageErrorKind::StoreUnavailable
            .because("the store answers the same request with different bytes; check it"))
    }

    /// Locates and reads objects again after their pack was repacked. They may come back in another order.
    async fn read_moved<T: Send + 'static>(
        &self,
        group: Vec<Location>,
        keep: fn(Object, Bytes) -> T,
    ) -> Result<Vec<T>, StorageError> {
        let (digests, mut kept): (Vec<_>, _) = (group.iter().map(|location| location.digest).collect(), Vec::new());
        for group in read_groups(self.locate(&digests).await?) {
            kept.extend(self.read_verified(group, keep).await?);
        }
        Ok(kept)
    }

    /// Reads a group in one request, without hashing it. `None` if the pack is gone or the records are not these
    /// objects'.
    async fn read(&self, group: &[Location]) -> Result<Option<Vec<Object>>, StorageError> {
        let (Some(first), Some(last)) = (group.first(), group.last()) else { return Ok(Some(Vec::new())) };
        let Some(key) = self.key(first.pack).await? else { return Ok(None) };
        match self.storage.store.get(&key, first.start..last.start + last.size).await {
            Ok(bytes) => Ok(group.iter().map(|location| pack::object_at(&bytes, first.start, location).ok()).collect()),
            Err(StoreError::Missing(_) | StoreError::Truncated(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Hashes every object of a pack, as the store itself has it, and records which are damaged.
    pub(super) async fn audit(&self, id: PackId) -> Result<Audit, StorageError> {
        let Storage { db, store, .. } = &self.storage;
        let Some(key) = self.key(id).await? else {
            return Ok(Audit { damaged: HashSet::new(), error: StorageError::internal("cannot audit a dropped pack") });
        };
        store.forget(&key).await;
        let (bytes, error) = match store.fetch(&key).await {
            Ok(bytes) => (bytes, StorageErrorKind::Damaged.with_recovery(format!("{key} in the store is damaged"))),
            Err(error @ StoreError::Missing(_)) => (Bytes::new(), error.into()),
            Err(error) => return Err(error.into()),
        };
        let objects = db.objects_in(&[id]).await?;
        let marked: Vec<_> = objects.iter().filter(|object| object.damaged).map(|object| object.digest).collect();
        let is_damaged = move |at: &Location| pack::object_at(&bytes, 0, at).and_then(|object| object.open()).is_err();
        let damaged: Vec<_> =
            compute(move || objects.into_iter().filter(is_damaged).map(|at| at.digest).collect()).await?;
        if damaged != marked {
            tracing::warn!(pack = key, objects = damaged.len(), "recording damage");
            db.record_damage(id, &damaged).await?;
        }
        Ok(Audit { damaged: damaged.into_iter().collect(), error })
    }

    /// Caches the keys of these packs, which saves a query when each is first read.
    pub(super) fn remember_keys(&self, packs: &[Pack]) {
        lock(&self.keys).extend(packs.iter().map(|it| (it.id, pack::key(it))));
    }

    /// The pack's key in the store. `None` if the key is not cached and the pack has been dropped.
    async fn key(&self, pack: PackId) -> Result<Option<String>, StorageError> {
        if let Some(key) = lock(&self.keys).get(&pack) {
            return Ok(Some(key.clone()));
        }
        let key = retry_while_down(|| self.storage.db.pack(pack)).await?.as_ref().map(pack::key);
        lock(&self.keys).extend(key.clone().map(|key| (pack, key)));
        Ok(key)
    }
}

/// Splits locations, which must be ordered by pack and offset, into groups of neighbours that one request can read.
pub(super) fn read_groups(locations: Vec<Location>) -> Vec<Vec<Location>> {
    let mut groups: Vec<Vec<Location>> = Vec::new();
    for next in locations {
        let continues = |group: &&mut Vec<Location>| {
            group.first().zip(group.last()).is_some_and(|(first, last)| {
                last.pack == next.pack
                    && next.start <= last.start + last.size + GAP_BYTES
                    && next.start + next.size <= first.start + BATCH_BYTES as u64
            })
        };
        match groups.last_mut().filter(continues) {
            Some(group) => group.push(next),
            None => groups.push(vec![next]),
        }
    }
    groups
}

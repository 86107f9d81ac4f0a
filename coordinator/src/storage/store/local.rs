//! A store in a folder. An object appears under its key whole and flushed, or not at all.

use std::collections::{BinaryHeap, HashSet};
use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{fs, io};

use async_trait::async_trait;
use bytes::Bytes;
use cairn_shared::sync::lock;
use uuid::Uuid;

use super::{Listed, OBJECT_BYTES, Store, StoreError};

/// Where objects are written before they get their names.
const UNFINISHED: &str = "unfinished";
/// The size of a page of a listing. It is large because each page has to read all of the folder's names.
const PAGE_OBJECTS: usize = 10_000;
const READ: &str = "read";

pub struct LocalStore(Arc<Root>);

struct Root {
    path: PathBuf,
    /// Folders whose entries in their parents this process has synced, which saves later puts an fsync.
    durable_folders: Mutex<HashSet<PathBuf>>,
}

impl LocalStore {
    pub async fn open(path: PathBuf) -> Result<Self, StoreError> {
        let store = Self(Arc::new(Root { path, durable_folders: Mutex::default() }));
        store.run("open", "the store", |root, _| root.create()).await?;
        Ok(store)
    }

    /// Does blocking `work` on `subject`, and explains its failure.
    async fn run<T: Send + 'static>(
        &self,
        verb: &'static str,
        subject: &str,
        work: impl FnOnce(&Root, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (root, subject) = (self.0.clone(), subject.to_owned());
        tokio::task::spawn_blocking(move || work(&root, &subject).map_err(|error| root.explain(verb, &subject, &error)))
            .await
            .map_err(|error| StoreError::Unavailable(format!("cannot {verb} in the store: {error}")))?
    }
}

#[async_trait]
impl Store for LocalStore {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        self.run("write", key, move |root, key| root.put(key, &bytes)).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        let buffer = buffer_for(&range);
        self.run(READ, key, |root, key| read(&root.path.join(key), Some(range), buffer)).await
    }

    async fn fetch(&self, key: &str) -> Result<Bytes, StoreError> {
        self.run(READ, key, |root, key| read(&root.path.join(key), None, Vec::new())).await
    }

    // Not flushed: an object that comes back after a power cut is collected again.
    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.run("delete", key, |root, key| unless_gone(fs::remove_file(root.path.join(key))).map(drop)).await
    }

    async fn list(&self, folder: &str, after: Option<&str>) -> Result<Vec<Listed>, StoreError> {
        let after = after.unwrap_or_default().to_owned();
        self.run("list", folder, move |root, folder| root.list(folder, &after)).await
    }

    async fn remove_unfinished(&self, before: SystemTime) -> Result<(), StoreError> {
        self.run("clear", UNFINISHED, move |root, _| root.remove_unfinished(before)).await
    }
}

impl Root {
    fn create(&self) -> io::Result<()> {
        let missing = self.path.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        self.path.ancestors().skip(1).take(missing).try_for_each(flush_folder)
    }

    fn explain(&self, verb: &str, subject: &str, error: &io::Error) -> StoreError {
        let cause = format!("cannot {verb} {subject} in {}: {error}", self.path.display());
        match error.kind() {
            ErrorKind::NotFound if verb == READ && self.path.is_dir() => StoreError::Missing(subject.into()),
            ErrorKind::FileTooLarge if verb == READ => StoreError::oversized(subject),
            ErrorKind::UnexpectedEof => StoreError::Truncated(subject.into()),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StoreError::Full(format!(
                "{cause}; free some space on that disk, or remove sessions and collect the garbage"
            )),
            _ => StoreError::Unavailable(format!(
                "{cause}; check that the folder is mounted and that this user may write to it, or change store.url"
            )),
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let target = self.path.join(key);
        let folder = target.parent().unwrap_or(&self.path);
        let unfinished = self.path.join(UNFINISHED);
        self.ensure_folder(folder)?;
        self.ensure_folder(&unfinished)?;

        let draft = unfinished.join(Uuid::new_v4().simple().to_string());
        let written = File::options().write(true).create_new(true).mode(0o600).open(&draft).and_then(|mut file| {
            file.write_all(bytes)?;
            file.sync_data()?;
            fs::rename(&draft, &target)
        });
        if written.is_err() {
            // If this fails too, `remove_unfinished` gets the file.
            let _ = fs::remove_file(&draft);
        }
        written?;
        flush_folder(folder)
    }

    /// Creates a folder and its parents durably. It never creates the store's root: if that is gone, its disk is
    /// probably not mounted.
    fn ensure_folder(&self, folder: &Path) -> io::Result<()> {
        let known = || lock(&self.durable_folders);
        let is_known = known().contains(folder);
        let Some(parent) = folder.parent().filter(|_| folder != self.path) else { return Ok(()) };
        if is_known && folder.is_dir() {
            return Ok(());
        }
        self.ensure_folder(parent)?;
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => flush_folder(parent)?,
        }
        known().insert(folder.to_owned());
        Ok(())
    }

    fn list(&self, folder: &str, after: &str) -> io::Result<Vec<Listed>> {
        let mut page = Vec::new();
        let mut after = after.to_owned();
        // An empty page means the end, so go on if all of a page's objects were deleted meanwhile.
        while page.is_empty() {
            let keys = self.next_keys(folder, &after)?;
            let Some(last) = keys.last() else { break };
            after.clone_from(last);
            for key in keys {
                if let Some(metadata) = unless_gone(fs::metadata(self.path.join(&key)))? {
                    page.push(Listed { key, size: metadata.len(), modified: metadata.modified()? });
                }
            }
        }
        Ok(page)
    }

    fn next_keys(&self, folder: &str, after: &str) -> io::Result<Vec<String>> {
        let mut smallest = BinaryHeap::new();
        for entry in unless_gone(fs::read_dir(self.path.join(folder)))?.into_iter().flatten() {
            let entry = entry?;
            let Ok(key) = Path::new(folder).join(entry.file_name()).into_os_string().into_string() else { continue };
            if key.as_str() > after && unless_gone(entry.file_type())?.is_some_and(|kind| !kind.is_dir()) {
                smallest.push(key);
            }
            if smallest.len() > PAGE_OBJECTS {
                smallest.pop();
            }
        }
        Ok(smallest.into_sorted_vec())
    }

    fn remove_unfinished(&self, before: SystemTime) -> io::Result<()> {
        for entry in unless_gone(fs::read_dir(self.path.join(UNFINISHED)))?.into_iter().flatten() {
            let entry = entry?;
            let modified = unless_gone(entry.metadata().and_then(|metadata| metadata.modified()))?;
            if modified.is_some_and(|modified| modified < before) {
                unless_gone(fs::remove_file(entry.path()))?;
            }
        }
        Ok(())
    }
}

/// Allocates the buffer for a read. Call it outside the blocking pool, where the allocator would keep the freed memory
/// for each of many threads.
pub(super) fn buffer_for(range: &Range<u64>) -> Vec<u8> {
    Vec::with_capacity(range.end.saturating_sub(range.start).min(OBJECT_BYTES).try_into().unwrap_or(0))
}

/// Reads `range` of a file, or all of it. Fails with `UnexpectedEof` if the file is too short.
pub(super) fn read(path: &Path, range: Option<Range<u64>>, mut bytes: Vec<u8>) -> io::Result<Bytes> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    let range = range.unwrap_or(0..size);
    if range.end > size {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let length = Some(range.end.saturating_sub(range.start)).filter(|length| *length <= OBJECT_BYTES);
    bytes.resize(length.and_then(|length| length.try_into().ok()).ok_or(ErrorKind::FileTooLarge)?, 0);
    file.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes.into())
}

fn flush_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

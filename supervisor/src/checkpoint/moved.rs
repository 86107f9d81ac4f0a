//! Finds a renamed folder's mirror again, so that nothing in it need be read.
//!
//! A folder is recognised by its watch. That follows it wherever it goes, and goes on reporting changes in it. Unlike an
//! inode's number, a watch's number is not given to another folder once this one is removed.

use std::collections::HashMap;
use std::sync::Mutex;

use cairn_shared::sync::lock;

use super::changes::Changes;
use super::tree::{Folder, Item};
use super::watch::WatchId;

/// The folders that may no longer be where the mirror had them. Those that a walk does not find are gone.
#[derive(Default)]
pub struct MovedFolders(Mutex<HashMap<WatchId, Item>>);

impl MovedFolders {
    /// Takes the contents of each folder whose name has changed out of the mirror.
    pub fn detach(&self, folder: &mut Folder, changes: &Changes) {
        for name in changes.subfolders(folder.watch) {
            if let Some(subfolder) = folder.child_mut(name).and_then(|child| child.folder.as_mut()) {
                self.detach(subfolder, changes);
            }
        }
        for name in changes.names(folder.watch) {
            if let Some(child) = folder.child_mut(name)
                && let Some(watch) = child.folder.as_ref().and_then(|subfolder| subfolder.watch)
            {
                lock(&self.0).insert(watch, child.take());
            }
        }
    }

    pub fn take(&self, watch: WatchId) -> Option<Item> {
        lock(&self.0).remove(&watch)
    }
}

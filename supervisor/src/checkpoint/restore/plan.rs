//! Works out from a checkpoint's nodes what to keep of the files that are there, and where each chunk goes.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;

use cairn_shared::Failure;
use cairn_shared::format::{Body, Digest, Entry, FormatError, Kind, Link, Node};

use crate::checkpoint::tree::{Folder, Item};

pub type Nodes = HashMap<Digest, Node>;

/// An index into [`Plan::names`].
pub type NameId = usize;

/// One directory entry of the checkpoint, with its position in the tree.
pub struct Name<'a> {
    pub entry: &'a Entry,
    /// An index into the three roots.
    pub root: usize,
    pub parent: Option<NameId>,
    pub children: Vec<NameId>,
    pub action: Action,
}

pub enum Action {
    Create,
    /// It is already there, with all that is below it.
    Keep,
    /// The folder is there with this mode, and these names must be removed from it.
    Update {
        mode: u32,
        outdated: Vec<Vec<u8>>,
    },
}

impl Action {
    /// What to do about `entry`, given the item that has its path now.
    pub fn for_entry(entry: &Entry, old: Option<&Item>) -> Self {
        match old {
            Some(old) if old.entry == *entry => Self::Keep,
            Some(old) if old.folder.is_some() && matches!(entry.body, Body::Directory(_)) => {
                Self::Update { mode: old.stamp.permissions(), outdated: Vec::new() }
            }
            _ => Self::Create,
        }
    }
}

/// A chunk that the checkpoint needs.
#[derive(Default)]
pub struct PlannedChunk {
    pub length: u64,
    /// Each file and offset at which the chunk must be written.
    pub destinations: Vec<(NameId, u64)>,
    pub is_written: AtomicBool,
}

#[derive(Default)]
pub struct Plan<'a> {
    /// Every entry, breadth first. The three roots come first, so a root's index is also its `NameId`.
    pub names: Vec<Name<'a>>,
    pub chunks: HashMap<Digest, PlannedChunk>,
    /// The names of each hard-linked inode, by root and [`Entry::inode_key`]. The data is written to the first name.
    pub hard_links: HashMap<(usize, Entry), Vec<NameId>>,
}

impl<'a> Plan<'a> {
    /// `mirrors` has what is in each root now. A root without one is emptied.
    pub fn new(roots: [&'a Entry; 3], mirrors: [Option<&Item>; 3], nodes: &'a Nodes) -> Result<Self, Failure> {
        let (mut plan, mut old_folders) = (Self::default(), HashMap::new());
        for (root, (entry, old)) in roots.into_iter().zip(mirrors).enumerate() {
            let action = Action::for_entry(entry, old);
            plan.names.push(Name { entry, root, parent: None, children: Vec::new(), action });
            old_folders.extend(old.and_then(|old| Some((root, old.folder.as_deref()?))));
        }
        let mut id = 0;
        while let Some(&Name { entry, root, ref action, .. }) = plan.names.get(id) {
            let is_written = !matches!(action, Action::Keep)
                && entry.inode_key().is_none_or(|key| {
                    let names = plan.hard_links.entry((root, key)).or_default();
                    names.push(id);
                    names.len() == 1
                });
            match &entry.body {
                Body::Directory(listing) if is_written => {
                    plan.add_entries(id, listing, nodes)?;
                    if let Some(old) = old_folders.remove(&id) {
                        old_folders.extend(plan.compare(id, old));
                    }
                }
                Body::File(Some(content)) if is_written => plan.add_content(id, 0, content, nodes)?,
                _ => {}
            }
            id += 1;
        }
        Ok(plan)
    }

    /// Decides what to do about each entry of a folder that exists. Returns the subfolders that need updating.
    fn compare<'m>(&mut self, id: NameId, old: &'m Folder) -> Vec<(NameId, &'m Folder)> {
        let (mut stays, mut updated) = (vec![false; old.children.len()], Vec::new());
        for child in self.names[id].children.clone() {
            let name = &mut self.names[child];
            let Some(at) = old.position(&name.entry.name) else { continue };
            name.action = Action::for_entry(name.entry, Some(&old.children[at]));
            stays[at] = !matches!(name.action, Action::Create);
            if let (Action::Update { .. }, Some(folder)) = (&name.action, &old.children[at].folder) {
                updated.push((child, &**folder));
            }
        }
        if let Action::Update { outdated, .. } = &mut self.names[id].action {
            let gone = old.children.iter().zip(stays).filter(|(_, stays)| !stays);
            *outdated = gone.map(|(child, _)| child.entry.name.clone()).collect();
        }
        updated
    }

    /// The components of an entry's path, starting below its root.
    pub fn steps(&self, id: NameId) -> Vec<&'a [u8]> {
        let upwards = std::iter::successors(Some(&self.names[id]), |name| name.parent.map(|id| &self.names[id]));
        let mut steps: Vec<_> = upwards.filter(|name| name.parent.is_some()).map(|name| &*name.entry.name).collect();
        steps.reverse();
        steps
    }

    fn add_entries(&mut self, folder: NameId, listing: &Link, nodes: &'a Nodes) -> Result<(), FormatError> {
        let entries = match node(listing, nodes)? {
            Node::Directory(entries) => entries,
            Node::DirectoryIndex(pages) => {
                return pages.iter().try_for_each(|page| self.add_entries(folder, &page.link, nodes));
            }
            Node::Extents(_) => return Err(FormatError("a folder's link leads to a file's content")),
        };
        for entry in entries {
            let (id, Name { root, children, .. }) = (self.names.len(), &self.names[folder]);
            if children.last().is_some_and(|last| self.names[*last].entry.name >= entry.name) {
                return Err(FormatError("entries are repeated or out of order"));
            }
            let (root, action) = (*root, Action::Create);
            self.names.push(Name { entry, root, parent: Some(folder), children: Vec::new(), action });
            self.names[folder].children.push(id);
        }
        Ok(())
    }

    fn add_content(&mut self, file: NameId, mut offset: u64, content: &Link, nodes: &Nodes) -> Result<(), FormatError> {
        match content.kind {
            Kind::Hole => {}
            Kind::Chunk => {
                let length = content.data_bytes;
                let planned = self
                    .chunks
                    .entry(content.digest)
                    .or_insert_with(|| PlannedChunk { length, ..PlannedChunk::default() });
                if planned.length != content.length() {
                    return Err(FormatError("a chunk has two lengths"));
                }
                planned.destinations.push((file, offset));
            }
            _ => {
                for part in node(content, nodes)?.links() {
                    self.add_content(file, offset, &part, nodes)?;
                    offset = offset.saturating_add(part.length());
                }
            }
        }
        Ok(())
    }
}

pub fn node<'a>(link: &Link, nodes: &'a Nodes) -> Result<&'a Node, FormatError> {
    let node = nodes.get(&link.digest).ok_or(FormatError("a node did not arrive before the chunks"))?;
    if node.link(link.digest) == *link { Ok(node) } else { Err(FormatError("a link does not match its node")) }
}

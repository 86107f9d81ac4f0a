//! Gathers an archive's members, which may come in any order, into one root of a checkpoint.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;

use cairn_shared::Failure;
use cairn_shared::archive::{Member, failure, invalid, quoted, split, steps};
use cairn_shared::format::{Body, Entry, MAX_HEIGHT, Mtime, build_directory};

use super::batcher::Batcher;

pub struct Tree {
    /// The root is first, and a folder comes after its parent.
    folders: Vec<Folder>,
    inodes: Vec<Inode>,
    /// The modification time for folders that appear in paths but have no member of their own.
    now: Mtime,
}

struct Folder {
    mode: u32,
    mtime: Mtime,
    children: BTreeMap<Vec<u8>, Child>,
}

#[derive(Clone, Copy)]
enum Child {
    Folder(usize),
    Inode(usize),
}

struct Inode {
    entry: Entry,
    /// How many paths lead to it. More than one makes it a hard link.
    names: usize,
}

impl Tree {
    pub fn new(now: Mtime) -> Self {
        Self { folders: vec![Folder { mode: 0o755, mtime: now, children: BTreeMap::new() }], inodes: Vec::new(), now }
    }

    /// The number of folders below the root, including those with no member of their own.
    pub fn folder_count(&self) -> usize {
        self.folders.len() - 1
    }

    pub fn add_folder(&mut self, path: &[u8], member: &Member) -> Result<(), Failure> {
        // A later folder replaces a file. It does not replace a symbolic link: the archive may mean to write through
        // the link, so `make_folder` refuses it.
        let (parent, name) = split(path);
        if let (Some(Child::Folder(parent)), Some(Child::Inode(replaced))) = (self.find(parent), self.find(path))
            && !matches!(self.inodes[replaced].entry.body, Body::Symlink(_))
        {
            self.folders[parent].children.remove(name);
            self.inodes[replaced].names -= 1;
        }
        let index = self.make_folder(path)?;
        (self.folders[index].mode, self.folders[index].mtime) = (member.mode, member.mtime);
        Ok(())
    }

    pub fn add_inode(&mut self, path: &[u8], member: &Member, body: Body) -> Result<(), Failure> {
        let entry = Entry { name: Vec::new(), mode: member.mode, mtime: member.mtime, link_group: 0, body };
        self.inodes.push(Inode { entry, names: 0 });
        self.add_name(path, self.inodes.len() - 1)
    }

    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<(), Failure> {
        match self.find(target) {
            Some(Child::Inode(inode)) => self.add_name(path, inode),
            _ => Err(invalid(format!(
                "{} is a hard link to {}, which is excluded or is no earlier file of the archive; \
                 exclude both, or archive with `tar --hard-dereference`",
                quoted(path),
                quoted(target)
            ))),
        }
    }

    pub fn body(&self, path: &[u8]) -> Option<&Body> {
        if let Child::Inode(inode) = self.find(path)? { Some(&self.inodes[inode].entry.body) } else { None }
    }

    /// Drops a folder of the root if there is nothing in it.
    pub fn remove_if_empty(&mut self, name: &[u8]) {
        if matches!(self.find(name), Some(Child::Folder(index)) if self.folders[index].children.is_empty()) {
            self.folders[0].children.remove(name);
        }
    }

    pub async fn build(self, sink: &Batcher) -> Result<Entry, Failure> {
        let mut built = BTreeMap::new();
        for (index, Folder { mode, mtime, children }) in self.folders.into_iter().enumerate().rev() {
            let entries = children.into_iter().filter_map(|(name, child)| match child {
                Child::Folder(index) => Some(Entry { name, ..built.remove(&index)? }),
                Child::Inode(index) => {
                    let Inode { entry, names } = &self.inodes[index];
                    Some(Entry { name, link_group: if *names > 1 { index as u64 + 1 } else { 0 }, ..entry.clone() })
                }
            });
            let listing = build_directory(sink, entries).map_err(failure)?;
            sink.flush_if_full().await?;
            if listing.height > MAX_HEIGHT {
                return Err(too_deep());
            }
            built.insert(index, Entry { name: Vec::new(), mode, mtime, link_group: 0, body: Body::Directory(listing) });
        }
        built.remove(&0).ok_or_else(|| Failure::internal("a tree has no root"))
    }

    fn find(&self, path: &[u8]) -> Option<Child> {
        steps(path).try_fold(Child::Folder(0), |parent, name| match parent {
            Child::Folder(index) => self.folders[index].children.get(name).copied(),
            Child::Inode(_) => None,
        })
    }

    /// Gives an inode the name `path`. It replaces an earlier file or an empty folder there, as when tar unpacks.
    fn add_name(&mut self, path: &[u8], inode: usize) -> Result<(), Failure> {
        let (parent, name) = split(path);
        let parent = self.make_folder(parent)?;
        self.inodes[inode].names += 1;
        match self.folders[parent].children.insert(name.to_vec(), Child::Inode(inode)) {
            Some(Child::Inode(replaced)) => self.inodes[replaced].names -= 1,
            Some(Child::Folder(replaced)) if self.folders[replaced].children.is_empty() => {}
            None if !name.is_empty() => {}
            _ => return Err(invalid(format!("{} is both a folder and a file in the archive", quoted(path)))),
        }
        Ok(())
    }

    fn make_folder(&mut self, path: &[u8]) -> Result<usize, Failure> {
        let mut index = 0;
        for (depth, name) in (0..).zip(steps(path)) {
            let next = self.folders.len();
            index = match self.folders[index].children.entry(name.to_vec()) {
                _ if depth >= MAX_HEIGHT => return Err(too_deep()),
                Slot::Vacant(slot) => {
                    slot.insert(Child::Folder(next));
                    self.folders.push(Folder { mode: 0o755, mtime: self.now, children: BTreeMap::new() });
                    next
                }
                Slot::Occupied(slot) => match *slot.get() {
                    Child::Folder(index) => index,
                    Child::Inode(_) => {
                        return Err(invalid(format!("{} in the archive leads through a file or a link", quoted(path))));
                    }
                },
            };
        }
        Ok(index)
    }
}

fn too_deep() -> Failure {
    invalid(format!("folders are nested about {MAX_HEIGHT} deep or more; flatten or exclude them"))
}

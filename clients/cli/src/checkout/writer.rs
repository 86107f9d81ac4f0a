//! Changes files in the user's checkout. Paths are opened one name at a time and never through a link, and each file is
//! replaced in one step.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cairn_shared::archive::{split, steps};
use cairn_shared::{Failure, Reason};
use rustix::fs::{AtFlags, FileType, OFlags, fchmod, mkdirat, openat, renameat, statat, symlinkat, unlinkat};
use rustix::io::Errno;

use super::git::{Git, os};
use super::guard::folders_of;
use super::server::Mode;
use crate::files::pack::joined;
use crate::files::shown;

pub struct Edit {
    pub path: Vec<u8>,
    /// Whether git knows of no file there yet.
    pub is_added: bool,
    /// The new mode, and a file with the content. `None` deletes the path.
    pub new: Option<(Mode, PathBuf)>,
}

impl Git {
    /// The first file that is in the way of an edit, and that the edits do not delete.
    pub fn obstacle(&self, edits: &[Edit]) -> Option<Vec<u8>> {
        let deleted: HashSet<_> = edits.iter().filter(|edit| edit.new.is_none()).map(|edit| &edit.path[..]).collect();
        edits.iter().filter(|edit| edit.new.is_some()).find_map(|edit| {
            let is_no_folder = |folder: &&[u8]| self.path(folder).symlink_metadata().is_ok_and(|found| !found.is_dir());
            match folders_of(&edit.path).find(is_no_folder) {
                Some(file) => Some(file.to_vec()).filter(|_| !deleted.contains(file)),
                None if edit.is_added => self.file_within(edit.path.clone(), &deleted),
                None => None,
            }
        })
    }

    fn file_within(&self, path: Vec<u8>, deleted: &HashSet<&[u8]>) -> Option<Vec<u8>> {
        if !self.path(&path).symlink_metadata().ok()?.is_dir() {
            return Some(path).filter(|path| !deleted.contains(&path[..]));
        }
        let mut names = fs::read_dir(self.path(&path)).ok()?.flatten();
        names.find_map(|name| self.file_within(joined(&path, name.file_name().as_encoded_bytes()), deleted))
    }

    pub fn write(&self, edits: &[Edit]) -> Result<(), Failure> {
        let (deletions, writes): (Vec<_>, Vec<_>) = edits.iter().partition(|edit| edit.new.is_none());
        for Edit { path, new, .. } in deletions.into_iter().chain(writes) {
            let done = match new {
                None => self.delete(path),
                Some((mode, content)) => self.replace(path, *mode, content),
            };
            done.map_err(|error| {
                Reason::FileError.because(format!("cannot change {}: {error}; mend that, and apply again", shown(path)))
            })?;
        }
        Ok(())
    }

    /// Like git, it also removes the folders that this leaves empty, except the one that the user is in.
    fn delete(&self, path: &[u8]) -> io::Result<()> {
        let (folder, name) = split(path);
        match self.open_folder(folder, false).and_then(|folder| unlinkat(folder, name, AtFlags::empty())) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        let current = std::env::current_dir().unwrap_or_default();
        let _ = folders_of(path)
            .rev()
            .map(|folder| self.path(folder))
            .take_while(|folder| *folder != current)
            .try_for_each(fs::remove_dir);
        Ok(())
    }

    fn replace(&self, path: &[u8], mode: Mode, content: &Path) -> io::Result<()> {
        let ((folder, name), unfinished) = (split(path), format!(".cairn-{}", cairn_client::new_id()));
        let folder = self.open_folder(folder, true)?;
        let old = statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .map(|old| (FileType::from_raw_mode(old.st_mode), old.st_mode & 0o777));
        let write = || -> io::Result<()> {
            if mode == Mode::Link {
                symlinkat(os(&fs::read(content)?), &folder, &unfinished)?;
            } else {
                let (flags, usual) = (
                    OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                    if mode == Mode::Executable { 0o777 } else { 0o666 },
                );
                let mut file = File::from(openat(&folder, &unfinished, flags, rustix::fs::Mode::from_raw_mode(usual))?);
                io::copy(&mut File::open(content)?, &mut file)?;
                // The user's choice of who may read it stays.
                if let Some((FileType::RegularFile, bits)) = old {
                    let run = if mode == Mode::Executable { (bits & 0o444) >> 2 } else { 0 };
                    fchmod(&file, rustix::fs::Mode::from_raw_mode(bits & 0o666 | run))?;
                }
            }
            if let Some((FileType::Directory, _)) = old {
                remove_empty_folders(&self.path(path))?;
            }
            Ok(renameat(&folder, &unfinished, &folder, name)?)
        };
        write().inspect_err(|_| _ = unlinkat(&folder, &unfinished, AtFlags::empty()))
    }

    fn open_folder(&self, path: &[u8], creates: bool) -> Result<OwnedFd, Errno> {
        let (flags, none) = (OFlags::DIRECTORY | OFlags::CLOEXEC, rustix::fs::Mode::empty());
        steps(path).try_fold(rustix::fs::open(&self.root, flags, none)?, |parent, name| {
            if creates {
                mkdirat(&parent, name, rustix::fs::Mode::from_raw_mode(0o777))
                    .or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
            }
            openat(&parent, name, flags | OFlags::NOFOLLOW, none)
        })
    }
}

fn remove_empty_folders(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        remove_empty_folders(&entry.path())?;
    }
    fs::remove_dir(folder)
}

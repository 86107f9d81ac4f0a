//! The files that frozen processes can write without opening them again. Such writes may leave no event and no time.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::makedev;
use rustix::io::Errno;

use crate::procfs;

#[derive(Default)]
pub struct Writers {
    files: Vec<OpenFile>,
    /// A process would not be inspected, so it could be writing anything.
    pub are_unknown: bool,
}

struct OpenFile {
    device: u64,
    inode: u64,
    path: PathBuf,
}

impl Writers {
    pub fn find(processes: &[u32]) -> Self {
        let mut writers = Self::default();
        for process in processes {
            let outcome = writers.add_process(&procfs::path(process.to_string()));
            writers.are_unknown |= outcome.is_err_and(|error| !is_gone(&error));
        }
        writers
    }

    /// The inode numbers within one root. Either test alone can miss: overlays report another device than `stat` does,
    /// and a hard link may have been opened elsewhere.
    pub fn within(&self, root: &Path, device: u64) -> HashSet<u64> {
        let is_within = |file: &&OpenFile| file.device == device || file.path.starts_with(root);
        self.files.iter().filter(is_within).map(|file| file.inode).collect()
    }

    fn add_process(&mut self, process: &Path) -> io::Result<()> {
        // The first thread may have exited while others live on.
        for thread in fs::read_dir(process.join("task"))? {
            let thread = thread?.path();
            match fs::read(thread.join("maps")) {
                Ok(maps) if !maps.is_empty() => {
                    self.files.extend(maps.split(|byte| *byte == b'\n').filter_map(shared_mapping));
                    return self.add_descriptors(&thread.join("fd"));
                }
                Err(error) if !is_gone(&error) && !has_exited(&thread) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn add_descriptors(&mut self, folder: &Path) -> io::Result<()> {
        for descriptor in fs::read_dir(folder)? {
            match writable_file(&descriptor?.path()) {
                Ok(file) => self.files.extend(file),
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn writable_file(descriptor: &Path) -> io::Result<Option<OpenFile>> {
    // The link's own mode says how the file was opened.
    if descriptor.symlink_metadata()?.mode() & 0o200 == 0 {
        return Ok(None);
    }
    let file = descriptor.metadata()?;
    // The link cannot be read if the path is very long.
    Ok(Some(OpenFile { device: file.dev(), inode: file.ino(), path: descriptor.read_link().unwrap_or_default() }))
}

/// Reads `address perms offset major:minor inode path`. A read-only mapping counts, since `mprotect` can change that.
fn shared_mapping(line: &[u8]) -> Option<OpenFile> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    fields.nth(1).filter(|permissions| permissions.ends_with(b"s"))?;
    let (major, minor) = str::from_utf8(fields.nth(1)?).ok()?.split_once(':')?;
    Some(OpenFile {
        device: makedev(u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?),
        inode: str::from_utf8(fields.next()?).ok()?.parse().ok()?,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}

fn has_exited(thread: &Path) -> bool {
    fs::read(thread.join("stat")).is_ok_and(|stat| {
        stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" Z") || rest.starts_with(b" X"))
    })
}

fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::SRCH))
}

//! Finds the files that frozen processes can write without opening them by name. Such a write may cause no inotify
//! event and update no timestamp, so a capture reads these files regardless.
//!
//! A process can do that through a descriptor that is open for writing, or through a shared mapping. It can also reopen
//! any of its descriptors for writing through `/proc`. If the name by which that descriptor was opened has been
//! deleted, no event leads to the file's remaining names.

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
    /// Whether the list may be incomplete, because a process could not be inspected or holds files in a socket or an
    /// io_uring. Any file could then have been written.
    pub are_unknown: bool,
    /// The sockets that have been inspected, to avoid doing so again for each thread that shares them.
    sockets: HashSet<PathBuf>,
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

    /// The inode numbers of the files that may be in one root. A file counts if its device or its path matches, since
    /// either test alone can miss it: overlayfs reports a different device here than in `stat`, and a hard link may
    /// have been opened by a path outside the root.
    pub fn within(&self, root: &Path, device: u64) -> HashSet<u64> {
        let is_within = |file: &&OpenFile| file.device == device || file.path.starts_with(root);
        self.files.iter().filter(is_within).map(|file| file.inode).collect()
    }

    fn add_process(&mut self, process: &Path) -> io::Result<()> {
        let mut has_mappings = false;
        // The first thread may have exited while others live on, and each may have descriptors of its own.
        for thread in fs::read_dir(process.join("task"))? {
            let thread = thread?.path();
            match self.add_thread(&thread, &mut has_mappings) {
                Err(error) if !is_gone(&error) && !has_exited(&thread) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn add_thread(&mut self, thread: &Path, has_mappings: &mut bool) -> io::Result<()> {
        if !*has_mappings {
            let maps = fs::read(thread.join("maps"))?;
            *has_mappings = !maps.is_empty();
            self.files.extend(maps.split(|byte| *byte == b'\n').filter_map(shared_mapping));
            self.add_descriptor(thread, &thread.join("exe"))?;
        }
        fs::read_dir(thread.join("fd"))?.try_for_each(|descriptor| self.add_descriptor(thread, &descriptor?.path()))
    }

    fn add_descriptor(&mut self, thread: &Path, link: &Path) -> io::Result<()> {
        let added = match link.read_link() {
            Ok(target) if target.is_absolute() => self.add_file(link, target),
            Ok(target) => self.look_inside(&thread.join("fdinfo").join(link.file_name().unwrap_or_default()), target),
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NAMETOOLONG) => {
                self.add_file(link, PathBuf::new())
            }
            Err(error) => Err(error),
        };
        added.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
    }

    /// `path` is empty if it is too long to be read.
    fn add_file(&mut self, link: &Path, path: PathBuf) -> io::Result<()> {
        let may_be_nameless = path.as_os_str().is_empty() || path.as_os_str().as_bytes().ends_with(b" (deleted)");
        // The permission bits of a link in `/proc/<pid>/fd` show whether it is open for writing. `exe` is skipped,
        // because a running program cannot be open for writing.
        if may_be_nameless || (!link.ends_with("exe") && link.symlink_metadata()?.mode() & 0o200 != 0) {
            let file = link.metadata()?;
            if file.is_file() && file.nlink() > 0 {
                self.files.push(OpenFile { device: file.dev(), inode: file.ino(), path });
            }
        }
        Ok(())
    }

    /// Sets `are_unknown` if a socket has descriptors in its queue, or an io_uring has registered files or buffers. The
    /// kernel's counts of those do not say which files they are.
    fn look_inside(&mut self, info: &Path, target: PathBuf) -> io::Result<()> {
        let counters: &[&str] = match target.as_os_str().as_bytes() {
            b"anon_inode:[io_uring]" => &["UserFiles:", "UserBufs:"],
            name if name.starts_with(b"socket:") && self.sockets.insert(target.clone()) => &["scm_fds:"],
            _ => return Ok(()),
        };
        let holds_any =
            |line: &str| counters.iter().filter_map(|name| line.strip_prefix(name)).any(|it| it.trim() != "0");
        self.are_unknown |= String::from_utf8_lossy(&fs::read(info)?).lines().any(holds_any);
        Ok(())
    }
}

/// Parses a line of `/proc/<pid>/maps` (`address perms offset major:minor inode path`), if the mapping is shared. A
/// read-only mapping counts too, since `mprotect` can make it writable.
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

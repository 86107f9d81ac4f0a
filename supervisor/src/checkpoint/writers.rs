//! Finds the files that frozen processes can write without opening them by name. Such a write may cause no inotify
//! event and update no timestamp, so a capture reads these files regardless.
//!
//! A process can do that through a descriptor that is open for writing, or through a shared mapping. It can also reopen
//! any of its descriptors for writing through `/proc`. If the name by which that descriptor was opened has been
//! deleted, no event leads to the file's remaining names.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, makedev, readlinkat};
use rustix::io::Errno;

use crate::procfs;

#[derive(Default)]
pub struct Writers {
    files: Vec<OpenFile>,
    /// The paths of the shared mappings whose files could not be found by name.
    nameless_mappings: Vec<PathBuf>,
    /// Whether the list may be incomplete, because a process could not be inspected or holds files in a socket or an
    /// io_uring. Any file could then have been written.
    pub are_unknown: bool,
}

/// What the earlier threads of a process have shown. Threads nearly always share their descriptors, but a sandbox may
/// not ask the kernel whether they do. So each thread's are listed, and only the new ones are inspected.
#[derive(Default)]
struct Seen {
    has_mappings: bool,
    /// The number and the target of each descriptor that needs no second look.
    settled: HashSet<(PathBuf, PathBuf)>,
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

    /// The files that this process has mapped.
    pub fn own_mappings() -> io::Result<Self> {
        let mut writers = Self::default();
        writers.add_mappings(&fs::read(procfs::path("self/maps"))?);
        Ok(writers)
    }

    /// The inode numbers of the files that may be in one root. A file counts if its device or its path matches, since
    /// either test alone can miss it: overlayfs reports a different device here than in `stat`, and a hard link may
    /// have been opened by a path outside the root.
    pub fn within(&self, root: &Path, device: u64) -> HashSet<u64> {
        let is_within = |file: &&OpenFile| file.device == device || file.path.starts_with(root);
        self.files.iter().filter(is_within).map(|file| file.inode).collect()
    }

    /// Whether a file of this root is mapped that could not be found by name. On an overlay such a file could be any,
    /// since some kernels give its mapping another inode number than `stat` does.
    pub fn map_nameless_file(&self, root: &Path) -> bool {
        self.nameless_mappings.iter().any(|path| path.starts_with(root))
    }

    fn add_mappings(&mut self, maps: &[u8]) {
        maps.split(|byte| *byte == b'\n').filter_map(shared_mapping).for_each(|it| self.add_mapping(it));
    }

    fn add_mapping(&mut self, mapping: OpenFile) {
        // A line break in a path is shown as `\012`, which a name could also contain.
        let is_exact = !may_be_nameless(&mapping.path) && !mapping.path.as_os_str().as_bytes().contains(&b'\\');
        match Some(&mapping.path).filter(|_| is_exact).and_then(|path| path.symlink_metadata().ok()) {
            Some(file) => {
                self.files.push(OpenFile { device: file.dev(), inode: file.ino(), path: mapping.path.clone() })
            }
            None => self.nameless_mappings.push(mapping.path.clone()),
        }
        self.files.push(mapping);
    }

    fn add_process(&mut self, process: &Path) -> io::Result<()> {
        let mut seen = Seen::default();
        // The first thread may have exited while others live on, and each may have descriptors of its own.
        for thread in fs::read_dir(process.join("task"))? {
            let thread = thread?.path();
            match self.add_thread(&thread, &mut seen) {
                Err(error) if !is_gone(&error) && !has_exited(&thread) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn add_thread(&mut self, thread: &Path, seen: &mut Seen) -> io::Result<()> {
        if !seen.has_mappings {
            let maps = fs::read(thread.join("maps"))?;
            seen.has_mappings = !maps.is_empty();
            self.add_mappings(&maps);
            let program = thread.join("exe");
            // A running program cannot be open for writing, so it counts only once it has lost its name.
            unless_gone(
                link_target(CWD, &program)
                    .and_then(|target| if may_be_nameless(&target) { self.add_file(&program, target) } else { Ok(()) }),
            )?;
        }
        let folder = File::open(thread.join("fd"))?;
        for entry in fs::read_dir(thread.join("fd"))? {
            let number = PathBuf::from(entry?.file_name());
            unless_gone(link_target(&folder, &number).and_then(|target| {
                let descriptor = (number, target);
                if !seen.settled.contains(&descriptor) && self.add_descriptor(thread, &descriptor.0, &descriptor.1)? {
                    seen.settled.insert(descriptor);
                }
                Ok(())
            }))?;
        }
        Ok(())
    }

    /// Returns whether the descriptor is settled: another thread's, with this number and target, can add nothing.
    fn add_descriptor(&mut self, thread: &Path, number: &Path, target: &Path) -> io::Result<bool> {
        let link = thread.join("fd").join(number);
        if !target.is_absolute() && !may_be_nameless(target) {
            return self.look_inside(&thread.join("fdinfo").join(number), target);
        }
        // The permission bits of a link in `/proc/<pid>/fd` show whether it is open for writing.
        if !may_be_nameless(target) && link.symlink_metadata()?.mode() & 0o200 == 0 {
            return Ok(false);
        }
        self.add_file(&link, target.to_owned())?;
        Ok(!may_be_nameless(target))
    }

    fn add_file(&mut self, link: &Path, path: PathBuf) -> io::Result<()> {
        let file = link.metadata()?;
        if file.is_file() && file.nlink() > 0 {
            self.files.push(OpenFile { device: file.dev(), inode: file.ino(), path });
        }
        Ok(())
    }

    /// Sets `are_unknown` if a socket has descriptors in its queue, or an io_uring has registered files or buffers. The
    /// kernel's counts of those do not say which files they are. Returns whether the descriptor is settled.
    fn look_inside(&mut self, info: &Path, target: &Path) -> io::Result<bool> {
        // Every socket has a name of its own, but all rings have the same.
        let (counters, is_settled): (&[&str], _) = match target.as_os_str().as_bytes() {
            b"anon_inode:[io_uring]" => (&["UserFiles:", "UserBufs:"], false),
            name if name.starts_with(b"socket:") => (&["scm_fds:"], true),
            _ => return Ok(true),
        };
        let holds_any =
            |line: &str| counters.iter().filter_map(|name| line.strip_prefix(name)).any(|it| it.trim() != "0");
        self.are_unknown |= String::from_utf8_lossy(&fs::read(info)?).lines().any(holds_any);
        Ok(is_settled)
    }
}

/// Where a link in `/proc` leads. The path is empty if it is too long to be read.
fn link_target(folder: impl AsFd, link: &Path) -> io::Result<PathBuf> {
    match readlinkat(folder, link, Vec::new()) {
        Err(Errno::NAMETOOLONG) => Ok(PathBuf::new()),
        target => Ok(OsString::from_vec(target?.into_bytes()).into()),
    }
}

fn may_be_nameless(target: &Path) -> bool {
    target.as_os_str().is_empty() || target.as_os_str().as_bytes().ends_with(b" (deleted)")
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

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
}

fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::SRCH))
}

//! Finds out, by trying it, whether a write through `mmap` can be noticed in a root.
//!
//! On tmpfs such a write moves no timestamp. A capture then relies on three signs: `/proc` lists the mapping while it
//! lasts, inotify reports the file once it is closed and unmapped, and a hard link that it could have been mapped through
//! moves its change time. Linux gives them all, but gVisor lacks the last. If any is missing, every capture reads every
//! file.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::root::Root;
use super::watch::Watcher;
use super::writers::Writers;

const NAME: &str = ".cairn-trial";
/// The clock of timestamps ticks at least this often.
const TICK_MILLIS: usize = 10;

/// Call it before the root has a mirror. It leaves the root as it was.
pub fn shows_mapped_writes(root: &Root, watcher: &Watcher) -> io::Result<bool> {
    let (folder, path) = (File::open(&root.path)?, root.path.join(NAME));
    let times = FileTimes::new().set_modified(folder.metadata()?.modified()?);
    let watch = watcher.add(folder.as_fd()).ok_or(io::ErrorKind::QuotaExceeded)?;
    let is_sized = File::create_new(&path)?.set_len(1);
    // The events of making the file are dropped.
    watcher.take(root.kind);
    watcher.locate(watch, root.kind, None, b"");
    let is_listed = is_sized.and_then(|()| is_listed_while_mapped(&path, &root.path));
    let is_reported = watcher.take(root.kind).names(Some(watch)).any(|name| name == NAME.as_bytes());
    // It is the kernel's habit and not the root's, and trying it may take a tick.
    static STAMPS_LINKS: OnceLock<bool> = OnceLock::new();
    let stamps_links = *STAMPS_LINKS.get_or_init(|| does_link_move_change_time(&path).unwrap_or(false));
    fs::remove_file(path)?;
    folder.set_times(times)?;
    watcher.take(root.kind);
    watcher.forget(watch);
    Ok(is_listed? && is_reported && stamps_links)
}

fn does_link_move_change_time(path: &Path) -> io::Result<bool> {
    let changed_at = || path.metadata().map(|facts| (facts.ctime(), facts.ctime_nsec()));
    let (before, alias) = (changed_at()?, path.with_extension("link"));
    for _ in 0..2 * TICK_MILLIS {
        fs::hard_link(path, &alias)?;
        fs::remove_file(&alias)?;
        if changed_at()? != before {
            return Ok(true);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(false)
}

#[allow(unsafe_code, reason = "no safe call maps a file")]
fn is_listed_while_mapped(path: &Path, root: &Path) -> io::Result<bool> {
    let file = File::options().read(true).write(true).open(path)?;
    let (facts, access) = (file.metadata()?, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses an unused address, and nothing reads or writes through it.
    let mapping = unsafe { mmap(std::ptr::null_mut(), 1, access, MapFlags::SHARED, file, 0)? };
    let writers = Writers::own_mappings();
    // SAFETY: this is the whole mapping that was made above, and nothing refers to it.
    unsafe { munmap(mapping, 1)? };
    Ok(writers?.within(root, facts.dev()).contains(&facts.ino()))
}

//! Reads files and folders for a capture, even if their permissions forbid it, and without updating their access times.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use cairn_shared::format::{ContentBuilder, Sink};
use rustix::fs::{AtFlags, Mode, OFlags, RawDir, SeekFrom, chmodat, fchmod, openat, seek, statat};
use rustix::io::Errno;

use super::tree::{Stamp, Time};

/// No file system has holes smaller than this, so a file of this size that occupies a block has none.
const SMALLEST_BLOCK: u64 = 512;

/// The `stat` of `name` in `parent`, without following a symlink. `None` if there is no such name.
pub fn stamp(parent: BorrowedFd<'_>, name: &[u8], clock: Time) -> io::Result<Option<Stamp>> {
    match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(stat) => Ok(Some(Stamp::new(&stat, clock))),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub fn open(parent: BorrowedFd<'_>, name: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
    match openat(parent, name, flags | OFlags::NOATIME, Mode::empty()) {
        // `O_NOATIME` is allowed only on files that belong to our uid.
        Err(Errno::PERM) => Ok(openat(parent, name, flags, Mode::empty())?),
        opened => Ok(opened?),
    }
}

/// An open file or folder. If permissions had to be added to read it, dropping this restores the original mode.
pub struct Opened {
    file: File,
    original_mode: Option<Mode>,
}

impl Opened {
    pub fn file(parent: BorrowedFd<'_>, name: &[u8], stamp: &Stamp) -> io::Result<Self> {
        Self::new(parent, name, stamp, Mode::RUSR, OFlags::RDONLY)
    }

    pub fn folder(parent: BorrowedFd<'_>, name: &[u8], stamp: &Stamp) -> io::Result<Self> {
        Self::new(parent, name, stamp, Mode::RUSR | Mode::XUSR, OFlags::DIRECTORY)
    }

    fn new(parent: BorrowedFd<'_>, name: &[u8], stamp: &Stamp, needed: Mode, flags: OFlags) -> io::Result<Self> {
        let mode = Mode::from_raw_mode(stamp.permissions());
        let is_mode_changed = !mode.contains(needed) && chmodat(parent, name, mode | needed, AtFlags::empty()).is_ok();
        let opened = open(parent, name, flags);
        if is_mode_changed && opened.is_err() {
            chmodat(parent, name, mode, AtFlags::empty())?;
        }
        Ok(Self { file: opened?.into(), original_mode: is_mode_changed.then_some(mode) })
    }

    /// The names in a folder, sorted. It is never inlined, so that its buffer is not part of each recursive frame of a
    /// walk.
    #[inline(never)]
    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut listing = RawDir::new(&self.file, &mut buffer);
        let mut names = Vec::new();
        while let Some(entry) = listing.next() {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => names.push(name.to_vec()),
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    /// Splits a range of a file into chunks and holes. Returns the number of bytes that were read.
    pub fn read_into(
        &self,
        builder: &mut ContentBuilder<'_, impl Sink>,
        Range { start: mut offset, end }: Range<u64>,
        stamp: &Stamp,
    ) -> io::Result<u64> {
        let mut read_bytes = 0;
        while offset < end {
            let is_dense = stamp.size <= SMALLEST_BLOCK && stamp.has_blocks;
            let hole = if is_dense { end } else { self.seek(SeekFrom::Hole(offset), end)? };
            builder.data(At { file: &self.file, offset }, hole - offset)?;
            read_bytes += hole - offset;
            offset = if hole < end { self.seek(SeekFrom::Data(hole), end)? } else { hole };
            builder.hole(offset - hole);
        }
        Ok(read_bytes)
    }

    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn seek(&self, to: SeekFrom, size: u64) -> io::Result<u64> {
        match seek(&self.file, to) {
            Ok(offset) => Ok(offset.min(size)),
            // There is no more data, or the file system cannot report holes.
            Err(Errno::NXIO | Errno::INVAL) => Ok(size),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for Opened {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(mode) = self.original_mode {
            // The error is ignored, because changing this inode's mode succeeded when it was opened.
            let _ = fchmod(&self.file, mode);
        }
    }
}

/// Reads a file from an offset with `pread`, whatever the descriptor's own position is.
struct At<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

//! Random edits, with a taste for those that are easy to miss.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cairn_tests::files::noise;
use rand::prelude::*;
use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, fallocate, linkat, mknodat, renameat_with,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::in_flight::InFlight;

const NAMES: [&[u8]; 10] = [b"a", b"b", b"c", b"d", b"e\xff", b"f\n", b"g\\ h", b"x.o", b"out", b".cache"];

/// The first byte of a file, mapped shared. The descriptor is closed at once.
pub struct Mapping(*mut u8);

#[allow(unsafe_code, reason = "mmap has no safe form")]
impl Mapping {
    pub fn new(path: &Path) -> io::Result<Self> {
        // So that not even the access time tells of it.
        let file =
            File::options().read(true).write(true).custom_flags(OFlags::NOATIME.bits().cast_signed()).open(path)?;
        if file.metadata()?.len() == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no memory in use is replaced.
        Ok(Self(unsafe { mmap(std::ptr::null_mut(), 1, access, MapFlags::SHARED, &file, 0) }?.cast()))
    }

    /// Reads before it writes, which on tmpfs leaves the file's times alone.
    pub fn change(&self) {
        // SAFETY: the byte is mapped, and no edit here empties a file.
        unsafe { self.0.write_volatile(self.0.read_volatile().wrapping_add(1)) }
    }
}

#[allow(unsafe_code, reason = "munmap has no safe form")]
impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's only owner.
        unsafe { munmap(self.0.cast(), 1) }.unwrap();
    }
}

pub struct Editor {
    pub random: StdRng,
    pub log: Vec<String>,
    mappings: Vec<Mapping>,
    descriptors: Vec<File>,
    /// Not open for writing, and perhaps without a name.
    handles: Vec<OwnedFd>,
    in_flight: Vec<InFlight>,
}

impl Editor {
    pub fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            log: vec![format!("seed {seed}")],
            mappings: Vec::new(),
            descriptors: Vec::new(),
            handles: Vec::new(),
            in_flight: Vec::new(),
        }
    }

    pub fn end_processes(&mut self) {
        self.mappings.clear();
        self.descriptors.clear();
        self.handles.clear();
        self.in_flight.clear();
    }

    /// Adds something new.
    pub fn grow(&mut self, root: &Path) {
        let choice = self.random.random_range(0..8);
        self.apply(root, choice);
    }

    pub fn edit(&mut self, root: &Path) {
        let choice = self.random.random_range(0..46);
        self.apply(root, choice);
    }

    /// An edit that the file system refuses is as good a test as any.
    fn apply(&mut self, root: &Path, choice: u32) {
        let paths = list(root);
        let mut pick = |is_wanted: fn(&fs::FileType) -> bool| {
            let wanted = paths.iter().filter(|(_, kind)| is_wanted(kind)).map(|(path, _)| path.clone());
            wanted.choose(&mut self.random).unwrap_or_else(|| root.join("absent"))
        };
        let (file, other, folder) =
            (pick(fs::FileType::is_file), pick(fs::FileType::is_file), pick(fs::FileType::is_dir));
        let (any, unlinked) = (pick(|_| true), pick(|kind| !kind.is_symlink()));
        let any = if any == root { root.join("absent") } else { any };
        let new = folder.join(OsStr::from_bytes(NAMES.choose(&mut self.random).unwrap()));
        let size = *[1, 40, 40, 600, 5_000, 5_000, 150_000].choose(&mut self.random).unwrap();
        // Few seeds, so that contents repeat and old ones come back.
        let data = noise(self.random.random_range(0..6), size);
        let mode =
            *[0, 0o200, 0o444, 0o500, 0o600, 0o755, 0o755, 0o777, 0o4755, 0o1700].choose(&mut self.random).unwrap();
        let time =
            SystemTime::UNIX_EPOCH + Duration::from_nanos(self.random.random_range(0..4_000_000_000_000_000_000));
        let (alias, second) = (folder.join("alias"), folder.join("second"));
        let outside = root.with_file_name("outside");

        let create = |path: &Path| File::options().write(true).create_new(true).open(path);
        let open = |path: &Path| File::options().write(true).open(path);
        let poke = |path: &Path| Mapping::new(path).map(|mapping| mapping.change());
        let through_alias = |then: &dyn Fn() -> io::Result<()>| {
            fs::hard_link(&file, &alias)?;
            poke(&alias).and(then())
        };
        let mut attempt = || match choice {
            0..=2 => create(&new)?.write_all(&data),
            3 | 4 => fs::create_dir(&new),
            5 => fs::hard_link(&any, &new),
            6 => symlink(["../..", "a", "/absent"][size % 3], &new),
            7 if size < 600 => Ok(mknodat(CWD, &new, FileType::Fifo, Mode::RWXU, 0)?),
            7 => create(&new).and_then(|file| file.write_all_at(&data, 65_536).and(file.set_len(300_000))),
            8 => File::options().append(true).open(&file)?.write_all(&data),
            9 => open(&file)?.set_len(size as u64),
            10 => {
                let file = open(&file)?;
                let times = FileTimes::new().set_modified(file.metadata()?.modified()?);
                file.write_all_at(&data[..1], 0).and(file.set_times(times))
            }
            11..=13 => poke(&file),
            14 => Mapping::new(&file).map(|mapping| self.mappings.push(mapping)),
            15 | 16 => {
                self.mappings.iter().for_each(Mapping::change);
                self.mappings.truncate(size % 3);
                Ok(())
            }
            17 => open(&file).map(|file| self.descriptors.push(file)),
            18 => self.descriptors.pop().map_or(Ok(()), |file| file.write_all_at(&data, 0)),
            19 => through_alias(&|| fs::remove_file(&alias)),
            20 => through_alias(&|| create(&second).and_then(|_| fs::rename(&second, &alias))),
            21 => through_alias(&|| fs::rename(&alias, &second).and_then(|()| fs::remove_file(&second))),
            22 => through_alias(&|| exchange(&alias, &other).and_then(|()| fs::remove_file(&other))),
            23 => fs::hard_link(&file, &outside).or_else(|_| poke(&outside).and(fs::remove_file(&outside))),
            24 => create(&second)?.write_all(&data).and_then(|()| fs::rename(&second, &file)),
            25 => fs::rename(&any, &new),
            26 => exchange(&any, &new),
            27 => poke(&file).and(fs::remove_file(&file)),
            28 => fs::remove_dir_all(&any).and_then(|()| create(&any)?.write_all(&data)),
            29 => fs::remove_file(&any).and_then(|()| fs::create_dir(&any)),
            30 => fs::set_permissions(&unlinked, Permissions::from_mode(mode)),
            31 => File::open(if size < 600 { &folder } else { &file })?.set_modified(time),
            32 | 33 => {
                fs::hard_link(&file, &alias)?;
                let flags = if size < 600 { OFlags::PATH } else { OFlags::RDONLY };
                let handle = rustix::fs::open(&alias, flags, Mode::empty());
                fs::remove_file(&alias)?;
                self.handles.push(handle?);
                Ok(())
            }
            34 => {
                let nameless = File::from(rustix::fs::open(&folder, OFlags::TMPFILE | OFlags::RDWR, Mode::RWXU)?);
                nameless.write_all_at(&data, 0)?;
                linkat(CWD, reopened(&nameless), CWD, &new, AtFlags::SYMLINK_FOLLOW)?;
                self.handles.push(File::open(reopened(&nameless))?.into());
                Ok(())
            }
            35..=38 => {
                let write = |handle: &OwnedFd| match size % 3 {
                    0 => open(&reopened(handle))?.write_all_at(&data, 0),
                    _ => poke(&reopened(handle)),
                };
                let written = self.handles.iter().try_for_each(write);
                self.handles.truncate(size % 3);
                written
            }
            39 => self.handles.pop().map_or(Ok(()), |handle| InFlight::send(handle).map(|it| self.in_flight.push(it))),
            40 => self.in_flight.pop().map_or(Ok(()), |it| poke(&reopened(&it.receive()?))),
            41 => {
                let source = File::open(&other)?;
                Ok(rustix::fs::copy_file_range(source, None, open(&file)?, None, size).map(drop)?)
            }
            42 => Ok(fallocate(open(&file)?, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, size as u64)?),
            // A name among what may be excluded, where nothing is watched.
            43 | 44 => {
                let hidden = root.join(if size < 600 { "out" } else { ".cache" });
                fs::create_dir_all(&hidden)?;
                fs::hard_link(&file, hidden.join("twin")).or_else(|_| poke(&hidden.join("twin")))
            }
            _ => fs::read(&file).map(drop),
        };
        let outcome = attempt().map_err(|error| error.kind());
        let [file, other, new, any] = [file, other, new, any].map(|path| path.strip_prefix(root).unwrap().to_owned());
        self.log.push(format!(
            "edit {choice} in {root:?}: file {file:?}, other {other:?}, new {new:?}, any {any:?}: {outcome:?}"
        ));
    }
}

/// The path that opens a descriptor's file again, whatever has become of its name.
pub fn reopened(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)?)
}

/// All that can be reached, in a fixed order.
fn list(root: &Path) -> Vec<(PathBuf, fs::FileType)> {
    let (mut found, mut pending) = (Vec::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if metadata.is_dir() {
            pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        found.push((path, metadata.file_type()));
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found
}

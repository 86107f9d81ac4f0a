//! Searches the files that a capture would take for secrets.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::MAX_HEIGHT;
use cairn_shared::limits::{LISTED_ITEMS, MIB};
use cairn_shared::proto::supervisor::v1::Secret;
use cairn_shared::sync::lock;
use memchr::memmem;
use rustix::fs::{CWD, FileType, readlinkat};

use super::access::{self, Opened};
use super::paths::shown;
use super::tree::Time;

/// Each list has at most [`LISTED_ITEMS`] lines.
#[derive(Default)]
pub struct Findings {
    /// Which secret is in which file.
    pub leaks: Vec<String>,
    /// The paths that were not searched, because they are excluded.
    pub excluded: Vec<String>,
}

pub struct Search<'a> {
    pub secrets: &'a [Secret],
    pub exclusions: Exclusions,
    pub root: &'a Path,
    pub findings: &'a Mutex<Findings>,
}

impl Search<'_> {
    pub fn run(&self) -> io::Result<()> {
        self.visit(CWD, self.root.as_os_str().as_bytes(), b"", 0)
    }

    fn visit(&self, parent: BorrowedFd<'_>, name: &[u8], path: &[u8], depth: u32) -> io::Result<()> {
        let Some(stamp) = access::stamp(parent, name, Time::coarse())? else { return Ok(()) };
        let is_folder = stamp.file_type() == FileType::Directory;
        if depth > 0 && self.exclusions.excludes(path, is_folder) {
            let excluded = &mut lock(self.findings).excluded;
            excluded.extend((excluded.len() < LISTED_ITEMS).then(|| self.show(path)));
            return Ok(());
        }
        self.look_in(name, path);
        match stamp.file_type() {
            // Anything deeper fails the capture.
            FileType::Directory if depth <= MAX_HEIGHT => {
                let folder = Opened::folder(parent, name, &stamp)?;
                for name in folder.names()? {
                    let below = if depth == 0 { name.clone() } else { [path, b"/", &name].concat() };
                    self.visit(folder.as_fd(), &name, &below, depth + 1)?;
                }
            }
            FileType::Symlink => self.look_in(readlinkat(parent, name, Vec::new())?.as_bytes(), path),
            FileType::RegularFile if !self.secrets.is_empty() => {
                let (file, mut window) = (Opened::file(parent, name, &stamp)?, Vec::new());
                // Windows overlap, so that a secret is found across their edge.
                let overlap = self.secrets.iter().flat_map(|secret| &secret.forms).map(Vec::len).max().unwrap_or(0);
                for start in (0..stamp.size).step_by(MIB) {
                    window.resize(usize::try_from(stamp.size - start).unwrap_or(usize::MAX).min(MIB + overlap), 0);
                    file.read_exact_at(&mut window, start)?;
                    self.look_in(&window, path);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn look_in(&self, bytes: &[u8], path: &[u8]) {
        for secret in self.secrets.iter().filter(|it| it.forms.iter().any(|form| memmem::find(bytes, form).is_some())) {
            let (leak, leaks) = (format!("{} in {}", secret.name, self.show(path)), &mut lock(self.findings).leaks);
            if leaks.len() < LISTED_ITEMS && !leaks.contains(&leak) {
                leaks.push(leak);
            }
        }
    }

    fn show(&self, path: &[u8]) -> String {
        format!("{}/{}", self.root.display(), shown(path))
    }
}

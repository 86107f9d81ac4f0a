//! Finds the paths that a session's changes must never touch in the user's checkout.

use std::collections::{BTreeMap, HashSet};

use cairn_shared::Failure;
use cairn_shared::archive::{normalize, steps};

use super::git::{Git, records, terminated};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Barred {
    Ignored,
    /// In a git folder, in a submodule or in another repository.
    NotThisRepositorys,
}

impl Git {
    pub fn barred<'a>(&self, paths: impl Iterator<Item = &'a [u8]>) -> Result<BTreeMap<Vec<u8>, Barred>, Failure> {
        let (mut barred, mut asked) = (BTreeMap::new(), Vec::new());
        for path in paths {
            let is_plain = normalize(path).is_some_and(|plain| !plain.is_empty() && plain == path)
                && !steps(path).any(may_be_git_folder);
            match is_plain.then(|| self.reachable_part(path)).flatten() {
                // With `./`, a name that begins with a colon is not read as a special kind of path.
                Some(part) => asked.push((path, [b"./", part].concat())),
                None => _ = barred.insert(path.to_vec(), Barred::NotThisRepositorys),
            }
        }
        if !asked.is_empty() {
            let command = ["check-ignore", "-z", "--stdin"];
            let ignored = self
                .attempt(&command, &terminated(asked.iter().map(|(_, part)| part)))?
                .unless_failed(&command, &[0, 1])?;
            let ignored: HashSet<_> = records(&ignored).collect();
            barred.extend(
                asked
                    .iter()
                    .filter(|(_, part)| ignored.contains(&part[..]))
                    .map(|(path, _)| (path.to_vec(), Barred::Ignored)),
            );
        }
        Ok(barred)
    }

    /// `path` up to its first link, since git answers nothing about what lies beyond one. `None` if it leads into
    /// another repository.
    fn reachable_part<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        for part in folders_of(path).chain([path]) {
            match self.path(part).symlink_metadata() {
                Ok(found) if found.is_symlink() => return Some(part),
                Ok(found) if found.is_dir() && self.path(part).join(".git").symlink_metadata().is_ok() => return None,
                _ => {}
            }
        }
        Some(path)
    }
}

/// The folders on the way to a path, outermost first.
pub fn folders_of(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (1..path.len()).filter(|at| path[*at] == b'/').map(|end| &path[..end])
}

/// Whether some file system would take the name for `.git`. They may ignore case, invisible characters, or the end of it.
fn may_be_git_folder(name: &[u8]) -> bool {
    let is_invisible =
        |c: char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name = String::from_utf8_lossy(name).replace(is_invisible, "").to_ascii_lowercase();
    name.split('\\')
        .any(|part| matches!(part.split(':').next().unwrap_or(part).trim_end_matches(['.', ' ']), ".git" | "git~1"))
}

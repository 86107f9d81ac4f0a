//! Builds, compares and merges git trees in the user's repository, leaving its index and its files alone.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};

use cairn_shared::Failure;
use tempfile::TempDir;

use super::git::{Git, os, records, scratch_error, terminated};
use super::server::{Mode, Version};

/// A path's state in a tree: its mode and its blob, or `None` for no file.
pub type Entry = (Vec<u8>, Option<(Mode, String)>);

pub struct Difference {
    pub path: Vec<u8>,
    pub before: Option<(Mode, String)>,
    pub after: Option<(Mode, String)>,
}

pub struct Merge {
    /// It has conflict markers where there are conflicts.
    pub tree: String,
    /// Each side of each conflict, as `git update-index --index-info` takes it, with its path.
    pub stages: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Git with an index of its own.
struct Scratch {
    git: Git,
    folder: TempDir,
}

impl Scratch {
    fn new(git: &Git) -> Result<Self, Failure> {
        let folder = TempDir::new().map_err(scratch_error)?;
        Ok(Self { git: git.with("GIT_INDEX_FILE", folder.path().join("index")), folder })
    }
}

impl Git {
    /// The working tree, as `git add --all` would take it. Of the files whose edits the user hides from git, it has the
    /// edits only to those in `revealed`.
    pub fn snapshot(&self, revealed: &HashSet<&[u8]>) -> Result<String, Failure> {
        self.snapshot_with(&self.untracked()?, revealed)
    }

    /// What is neither tracked nor ignored, as records. Another repository is named with a slash at its end.
    pub fn untracked(&self) -> Result<Vec<u8>, Failure> {
        self.run(&["ls-files", "-z", "--others", "--exclude-standard"])
    }

    /// The same as `snapshot`, for a caller that has already searched for the untracked files.
    pub fn snapshot_with(&self, untracked: &[u8], revealed: &HashSet<&[u8]>) -> Result<String, Failure> {
        let Scratch { git, folder } = &Scratch::new(self)?;
        let (index, copy) = (self.folder.join("index"), folder.path().join("index"));
        if let Ok(written_at) = index.metadata().and_then(|found| found.modified()) {
            // Git trusts a file's recorded state only if the file is older than the index.
            fs::copy(&index, &copy).and_then(|_| File::open(&copy)?.set_modified(written_at)).map_err(scratch_error)?;
        }
        if !revealed.is_empty() {
            let hidden = terminated(git.hidden_files()?.into_iter().filter(|path| revealed.contains(&path[..])));
            for option in ["--no-assume-unchanged", "--no-skip-worktree"].into_iter().filter(|_| !hidden.is_empty()) {
                git.feed(&["update-index", option, "-z", "--stdin"], &hidden)?;
            }
        }
        let changed = git.run(&["diff-files", "-z", "--name-status", "--ignore-submodules=all"])?;
        let changed: Vec<_> = records(&changed).collect();
        let (deleted, edited): (Vec<&[&[u8]; 2]>, Vec<_>) =
            changed.as_chunks::<2>().0.iter().partition(|[status, _]| *status == b"D");
        if !deleted.is_empty() {
            git.feed(
                &["update-index", "--force-remove", "-z", "--stdin"],
                &terminated(deleted.iter().map(|[_, path]| path)),
            )?;
        }
        let present = terminated(
            edited.iter().map(|[_, path]| *path).chain(records(untracked).filter(|path| !path.ends_with(b"/"))),
        );
        if !present.is_empty() {
            git.feed(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
        }
        git.text(&["write-tree"])
    }

    /// The files that are there, and that git has been told not to look at.
    pub fn hidden_files(&self) -> Result<Vec<Vec<u8>>, Failure> {
        let tagged = self.run(&["ls-files", "-z", "-v"])?;
        let hidden =
            records(&tagged).filter(|line| line.len() > 2 && (line[0] == b'S' || line[0].is_ascii_lowercase()));
        Ok(hidden.map(|line| line[2..].to_vec()).filter(|path| self.path(path).symlink_metadata().is_ok()).collect())
    }

    /// The commit's tree, or with no commit the empty one.
    pub fn committed_tree(&self, commit: Option<&str>) -> Result<String, Failure> {
        commit.map_or_else(|| self.text(&["mktree"]), |commit| self.text(&["rev-parse", &format!("{commit}^{{tree}}")]))
    }

    pub fn tree_with(&self, tree: &str, mut entries: Vec<Entry>) -> Result<String, Failure> {
        if entries.is_empty() {
            return Ok(tree.to_owned());
        }
        let Scratch { git, .. } = &Scratch::new(self)?;
        git.run(&["read-tree", tree])?;
        entries.sort_by_key(|(_, state)| state.is_some());
        let line = |(path, state): Entry| {
            let (mode, blob) =
                state.map_or_else(|| ("0", "0".repeat(tree.len())), |(mode, blob)| (mode.in_git(), blob));
            [format!("{mode} {blob}\t").into_bytes(), path].concat()
        };
        git.feed(&["update-index", "-z", "--index-info"], &terminated(entries.into_iter().map(line)))?;
        git.text(&["write-tree"])
    }

    /// Stores each version as git would store a file at that path of this checkout.
    pub fn store(&self, versions: &[(&[u8], Option<&Version>)]) -> Result<Vec<Entry>, Failure> {
        let present: Vec<_> = versions.iter().filter_map(|(path, version)| Some((*path, (*version)?))).collect();
        let filtered =
            self.with_attribute(present.iter().map(|(path, _)| *path), &["filter", "ident", "working-tree-encoding"])?;
        let listing: Vec<_> = present
            .iter()
            .flat_map(|(_, version)| [version.content.as_os_str().as_encoded_bytes(), b"\n"].concat())
            .collect();
        let raw = self.feed(&["hash-object", "-w", "--no-filters", "--stdin-paths"], &listing)?;
        let mut raw = str::from_utf8(&raw).unwrap_or_default().lines();
        let mut entries = Vec::new();
        for (path, version) in versions {
            let Some(Version { mode, content, has_carriage_return }) = version else {
                entries.push((path.to_vec(), None));
                continue;
            };
            let mut blob = raw.next().unwrap_or_default().to_owned();
            if *mode != Mode::Link
                && (filtered.contains(*path) || (*has_carriage_return && !self.is_committed_with_crlf(path)?))
            {
                let converted = self.run(&[os(b"hash-object"), os(b"-w"), &path_option(path), content.as_os_str()])?;
                blob = String::from_utf8_lossy(converted.trim_ascii()).into_owned();
            }
            entries.push((path.to_vec(), Some((*mode, blob))));
        }
        Ok(entries)
    }

    /// Those of `paths` that have any of these attributes.
    pub fn with_attribute<'a>(
        &self,
        paths: impl Iterator<Item = &'a [u8]>,
        names: &[&str],
    ) -> Result<BTreeSet<Vec<u8>>, Failure> {
        let found = self.feed(&[&["check-attr", "-z", "--stdin"], names].concat(), &terminated(paths))?;
        let fields: Vec<_> = found.split(|byte| *byte == 0).collect();
        let set = fields.as_chunks::<3>().0.iter().filter(|[.., value]| !matches!(*value, b"unspecified" | b"unset"));
        Ok(set.map(|[path, ..]| path.to_vec()).collect())
    }

    /// `git add` leaves such a file's line ends alone unless it is declared text, and `git hash-object` does not know that.
    fn is_committed_with_crlf(&self, path: &[u8]) -> Result<bool, Failure> {
        let found =
            self.with("GIT_LITERAL_PATHSPECS", "1").run(&[os(b"ls-files"), os(b"--eol"), os(b"--"), os(path)])?;
        let found = String::from_utf8_lossy(&found);
        Ok((found.starts_with("i/crlf") || found.starts_with("i/mixed")) && !found.contains("attr/text "))
    }

    /// A blob as it would be in a file at `path`.
    pub fn checked_out(&self, path: &[u8], mode: Mode, blob: &str) -> Result<Vec<u8>, Failure> {
        match mode {
            Mode::Link => self.run(&["cat-file", "blob", blob]),
            _ => self.run(&[os(b"cat-file"), os(b"--filters"), &path_option(path), blob.as_ref()]),
        }
    }

    /// It leaves out submodules.
    pub fn differences(&self, older: &str, newer: &str) -> Result<Vec<Difference>, Failure> {
        let listed = self.run(&["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=all", older, newer])?;
        let read = |[states, path]: &[&[u8]; 2]| {
            let states: Vec<_> = str::from_utf8(states).ok()?.trim_start_matches(':').split(' ').collect();
            let [old_mode, new_mode, old_blob, new_blob, _] = states[..] else { return None };
            let side = |mode, blob: &str| Some((Mode::from_git(mode)?, blob.to_owned()));
            Some(Difference { path: path.to_vec(), before: side(old_mode, old_blob), after: side(new_mode, new_blob) })
        };
        Ok(records(&listed).collect::<Vec<_>>().as_chunks::<2>().0.iter().filter_map(read).collect())
    }

    /// Each side is a tree, and the name that its conflict markers get after `cairn/`.
    pub fn merge(&self, base: &str, ours: (&str, &str), theirs: (&str, &str)) -> Result<Merge, Failure> {
        let mut git = self.clone();
        for name in ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"] {
            git = git.with(name, "cairn");
        }
        let base = git.text(&["commit-tree", "--no-gpg-sign", "-m", "base", base])?;
        let mut refs = String::new();
        for (tree, name) in [ours, theirs] {
            refs += &format!(
                "update refs/cairn/{name} {}\n",
                git.text(&["commit-tree", "--no-gpg-sign", "-m", name, "-p", &base, tree])?
            );
        }
        git.feed(&["update-ref", "--stdin"], refs.as_bytes())?;
        let command = [
            "merge-tree",
            "--write-tree",
            "-z",
            "--no-messages",
            &format!("cairn/{}", ours.1),
            &format!("cairn/{}", theirs.1),
        ];
        // A branch of the same name would only draw a warning, since refs/ is searched first.
        let merged = git.attempt(&command, b"");
        git.feed(
            &["update-ref", "--stdin"],
            format!("delete refs/cairn/{}\ndelete refs/cairn/{}\n", ours.1, theirs.1).as_bytes(),
        )?;
        let merged = merged?.unless_failed(&command, &[0, 1])?;
        let mut lines = records(&merged);
        let tree = String::from_utf8_lossy(lines.next().unwrap_or_default()).into_owned();
        let with_path = |line: &[u8]| Some((line.to_vec(), line.splitn(2, |byte| *byte == b'\t').nth(1)?.to_vec()));
        Ok(Merge { tree, stages: lines.filter_map(with_path).collect() })
    }
}

impl Merge {
    pub fn conflicts(&self) -> BTreeSet<Vec<u8>> {
        self.stages.iter().map(|(_, path)| path.clone()).collect()
    }
}

fn path_option(path: &[u8]) -> OsString {
    os(&[b"--path=", path].concat()).to_owned()
}

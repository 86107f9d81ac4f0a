//! A checkpoint's workspace as git would see it. Git itself never runs on the coordinator, so this reads the plain
//! files that decide it: the ignore rules, the attributes, the paths in the index, and two settings.

mod index;
mod pattern;
mod rules;

use cairn_shared::archive::{below, split};
use cairn_shared::format::{Body, Entry};
use cairn_shared::limits::MIB;
use cairn_shared::{Failure, Reason};

use self::rules::{Attributes, Rules, Text};
use super::content::read_whole;
use crate::storage::Reader;

/// All the rules that apply to one path together. A file that does not fit is left out.
const MAX_RULE_BYTES: u64 = MIB as u64;
const MAX_INDEX_BYTES: u64 = 128 * MIB as u64;
/// A few seconds' work.
const MAX_MATCH_STEPS: u64 = 2_000_000_000;

/// It is quickest when it is asked about paths in the order of a walk.
pub struct GitView {
    reader: Reader,
    root: Option<Entry>,
    /// From `.git/info`.
    private: Rules,
    /// The folders around the last path, outermost first.
    folders: Vec<Folder>,
    /// Sorted. The index is read only if an ignored path has changed.
    tracked: Option<Vec<Box<[u8]>>>,
    /// `core.autocrlf`: whether checkouts have CRLF, or `None` if line ends are left alone.
    auto_crlf: Option<bool>,
    id_bytes: usize,
    steps: u64,
}

struct Folder {
    path: Vec<u8>,
    entry: Option<Entry>,
    is_ignored: bool,
    rules: Rules,
    /// What is left of `MAX_RULE_BYTES` for the folders inside it.
    room: u64,
}

/// What git does to a file's content before it stores that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conversion {
    None,
    /// CRLF becomes LF.
    LineEnds,
    /// The same, if it looks like text, and unless it was committed with CRLF.
    LineEndsOfText {
        checks_out_crlf: bool,
    },
    Lfs,
}

impl GitView {
    /// `root` is `None` for an empty workspace.
    pub async fn new(reader: &Reader, root: Option<Entry>) -> Result<Self, Failure> {
        let (reader, private, folders) = (reader.cached(), Rules::default(), Vec::new());
        let mut view = Self { reader, root, private, folders, tracked: None, auto_crlf: None, id_bytes: 20, steps: 0 };
        let read = async |path: &str| view.read(view.root.as_ref(), path, MAX_RULE_BYTES).await;
        let (exclude, attributes) = (read(".git/info/exclude").await?, read(".git/info/attributes").await?);
        let config = String::from_utf8_lossy(&read(".git/config").await?).to_ascii_lowercase();
        view.private = Rules::parse(&exclude, &attributes);
        for (key, value) in config.lines().filter_map(|line| line.split_once('=')) {
            match (key.trim(), value.trim().trim_matches('"')) {
                ("autocrlf", "true" | "yes" | "on" | "1") => view.auto_crlf = Some(true),
                ("autocrlf", value) => view.auto_crlf = (value == "input").then_some(false),
                ("objectformat", "sha256") => view.id_bytes = 32,
                _ => {}
            }
        }
        Ok(view)
    }

    /// Whether git would track the file, or anything in the folder.
    pub async fn sees(&mut self, path: &[u8], is_folder: bool) -> Result<bool, Failure> {
        self.require_steps_left()?;
        self.enter(split(path).0).await?;
        Ok(!self.is_ignored(path, is_folder)? || self.tracks(path, is_folder).await?)
    }

    /// Whether the folder is a submodule or another repository, whose files git leaves to that.
    pub async fn is_repository(&mut self, path: &[u8], folder: &Entry) -> Result<bool, Failure> {
        Ok(self.reader.find(folder, b".git").await?.is_some() && !self.tracks(path, true).await?)
    }

    pub async fn conversion(&mut self, path: &[u8]) -> Result<Conversion, Failure> {
        self.enter(split(path).0).await?;
        let mut found = Attributes::default();
        for folder in &self.folders {
            found = folder.rules.apply(relative(path, &folder.path), found, &mut self.steps);
        }
        let Attributes { text, wants_crlf, is_lfs } = self.private.apply(path, found, &mut self.steps);
        self.require_steps_left()?;
        let of_text = Conversion::LineEndsOfText { checks_out_crlf: wants_crlf.or(self.auto_crlf) == Some(true) };
        Ok(match text.unwrap_or(Text::Unspecified) {
            _ if is_lfs == Some(true) => Conversion::Lfs,
            Text::Always => Conversion::LineEnds,
            Text::IfItLooksSo => of_text,
            Text::Unspecified if wants_crlf.is_some() => Conversion::LineEnds,
            Text::Unspecified if self.auto_crlf.is_some() => of_text,
            Text::Unspecified | Text::Never => Conversion::None,
        })
    }

    /// `folders` must end with the path's own folder.
    fn is_ignored(&mut self, path: &[u8], is_folder: bool) -> Result<bool, Failure> {
        let steps = &mut self.steps;
        let is_ignored = self.folders.last().is_some_and(|parent| parent.is_ignored)
            || (self
                .folders
                .iter()
                .rev()
                .find_map(|folder| folder.rules.ignores(relative(path, &folder.path), is_folder, steps)))
            .or_else(|| self.private.ignores(path, is_folder, steps))
            .unwrap_or(false);
        self.require_steps_left().map(|()| is_ignored)
    }

    /// Makes `folders` the ones that lead to `path`, reading the rules of those that are new.
    async fn enter(&mut self, path: &[u8]) -> Result<(), Failure> {
        while self.folders.pop_if(|folder| !folder.path.is_empty() && below(path, &folder.path).is_none()).is_some() {}
        while self.folders.last().is_none_or(|folder| folder.path != path) {
            let (next, entry, mut room) = match self.folders.last() {
                None => (Vec::new(), self.root.clone(), MAX_RULE_BYTES),
                Some(parent) => {
                    let rest = relative(path, &parent.path);
                    let name = rest.split(|byte| *byte == b'/').next().unwrap_or(rest);
                    let entry = match &parent.entry {
                        Some(parent) => self.reader.find(parent, name).await?,
                        None => None,
                    };
                    (path[..path.len() - rest.len() + name.len()].to_vec(), entry, parent.room)
                }
            };
            let is_ignored = !next.is_empty() && self.is_ignored(&next, true)?;
            let mut texts = [Vec::new(), Vec::new()];
            for (text, name) in texts.iter_mut().zip([".gitignore", ".gitattributes"]) {
                *text = self.read(entry.as_ref(), name, room).await?;
                room -= text.len() as u64;
            }
            self.folders.push(Folder {
                path: next,
                entry,
                is_ignored,
                rules: Rules::parse(&texts[0], &texts[1]),
                room,
            });
        }
        Ok(())
    }

    async fn tracks(&mut self, path: &[u8], is_folder: bool) -> Result<bool, Failure> {
        if self.tracked.is_none() {
            self.tracked = Some(self.read_index().await?);
        }
        let (tracked, wanted) =
            (self.tracked.as_deref().unwrap_or_default(), if is_folder { &[path, b"/"].concat() } else { path });
        let first = tracked.get(tracked.partition_point(|other| **other < *wanted));
        Ok(first.is_some_and(|first| if is_folder { first.starts_with(wanted) } else { **first == *wanted }))
    }

    async fn read_index(&self) -> Result<Vec<Box<[u8]>>, Failure> {
        let (mut paths, index) = (Vec::new(), self.read(self.root.as_ref(), ".git/index", MAX_INDEX_BYTES).await?);
        index::read_paths(&index, self.id_bytes, &mut paths);
        // A split index keeps most of its entries in a file that its `link` extension names.
        let link = [&b"link"[..], &[0, 0]].concat();
        if let Some(id) = memchr::memmem::rfind(&index, &link).and_then(|at| index.get(at + 8..at + 8 + self.id_bytes))
        {
            let shared = self
                .read(self.root.as_ref(), &format!(".git/sharedindex.{}", hex::encode(id)), MAX_INDEX_BYTES)
                .await?;
            index::read_paths(&shared, self.id_bytes, &mut paths);
        }
        paths.sort_unstable();
        Ok(paths)
    }

    /// Empty if it is missing, is no regular file or has more than `limit` bytes.
    async fn read(&self, folder: Option<&Entry>, path: &str, limit: u64) -> Result<Vec<u8>, Failure> {
        let Some(folder) = folder else { return Ok(Vec::new()) };
        match self.reader.find(folder, path.as_bytes()).await?.map(|entry| entry.body) {
            Some(Body::File(Some(content))) if content.length() <= limit => {
                read_whole(&self.reader, Some(content)).await
            }
            _ => Ok(Vec::new()),
        }
    }

    fn require_steps_left(&self) -> Result<(), Failure> {
        if self.steps > MAX_MATCH_STEPS {
            return Err(Reason::CheckpointTooLarge.because(
                "the patterns in .gitignore and .gitattributes take too long to match; have fewer or simpler ones",
            ));
        }
        Ok(())
    }
}

fn relative<'a>(path: &'a [u8], folder: &[u8]) -> &'a [u8] {
    if folder.is_empty() { path } else { path.get(folder.len() + 1..).unwrap_or_default() }
}

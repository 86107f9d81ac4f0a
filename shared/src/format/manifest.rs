//! The manifest, which is a checkpoint's top-level object. It links to the three roots and says where they came from.

use prost::Message;

use super::{Body, Digest, Entry, FormatError, Link, Mtime, Node, VERSION, require};
use crate::proto::format::v1 as wire;
pub use crate::proto::format::v1::{Conversation, Origin, RepositoryPin};

/// A checkpoint's three top-level directories, as entries with empty names. `native` holds the harness's transcripts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roots {
    pub workspace: Entry,
    pub home: Entry,
    pub native: Entry,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub origin: Origin,
    pub parent: Option<Digest>,
    pub session: String,
    pub roots: Roots,
    pub run: String,
    pub generation: u64,
    pub conversation: Option<Conversation>,
    pub repository: Option<RepositoryPin>,
}

impl Roots {
    /// A root with nothing in it. Its listing is the empty directory object, which must be stored like any other.
    pub fn empty_root() -> Entry {
        let node = Node::Directory(Vec::new());
        let listing = node.link(Digest::of(node.kind(), &node.encode()));
        Entry { name: Vec::new(), mode: 0o755, mtime: Mtime::default(), link_group: 0, body: Body::Directory(listing) }
    }

    pub fn links(&self) -> impl Iterator<Item = Link> {
        [&self.workspace, &self.home, &self.native].into_iter().filter_map(Entry::link).copied()
    }

    /// Adds up one of a link's totals over the three roots.
    pub fn total(&self, of: impl Fn(Link) -> u64) -> u64 {
        self.links().map(of).fold(0, u64::saturating_add)
    }
}

impl From<&Roots> for wire::Roots {
    fn from(roots: &Roots) -> Self {
        Self {
            workspace: Some((&roots.workspace).into()),
            home: Some((&roots.home).into()),
            native: Some((&roots.native).into()),
        }
    }
}

impl TryFrom<wire::Roots> for Roots {
    type Error = FormatError;

    fn try_from(roots: wire::Roots) -> Result<Self, FormatError> {
        let root = |entry: Option<wire::Entry>| {
            let entry = Entry::try_from(entry.ok_or(FormatError("a root is missing"))?)?;
            let is_root = entry.name.is_empty() && matches!(entry.body, Body::Directory(_));
            require(is_root, "a root is not a nameless directory").map(|()| entry)
        };
        Ok(Self { workspace: root(roots.workspace)?, home: root(roots.home)?, native: root(roots.native)? })
    }
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        let manifest = wire::Manifest {
            format_version: VERSION,
            origin: self.origin.into(),
            parent: self.parent.map(|digest| digest.0.to_vec()).unwrap_or_default(),
            session: self.session.clone(),
            roots: Some((&self.roots).into()),
            total_bytes: self.roots.total(|link| link.data_bytes),
            total_entries: self.roots.total(|link| link.entries),
            run: self.run.clone(),
            generation: self.generation,
            conversation: self.conversation.clone(),
            repository: self.repository.clone(),
        };
        manifest.encode_to_vec()
    }

    pub fn decode(content: &[u8]) -> Result<Self, FormatError> {
        let manifest = wire::Manifest::decode(content)?;
        require(manifest.format_version == VERSION, "the manifest is from a newer Cairn; upgrade this one")?;
        Ok(Self {
            origin: manifest.origin(),
            parent: (!manifest.parent.is_empty()).then(|| Digest::try_from(&*manifest.parent)).transpose()?,
            session: manifest.session,
            roots: manifest.roots.ok_or(FormatError("the manifest has no roots"))?.try_into()?,
            run: manifest.run,
            generation: manifest.generation,
            conversation: manifest.conversation,
            repository: manifest.repository,
        })
    }
}

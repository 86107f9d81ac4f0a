//! What the coordinator checks of each object that it is sent.

use cairn_shared::format::{Digest, FormatError, Kind, Link, Node, Object, Page};
use prost::encoding::encode_varint;

use super::cache::Cache;

/// An object that matches its digest and, if it is a node, is well formed.
pub struct Verified {
    pub object: Object,
    /// The object's *facts*, which every link to it must agree with: its kind and totals, and for a directory its first
    /// and last names. The database keeps them, so that a link can be checked without reading its target.
    pub facts: Vec<u8>,
    /// What it says of the objects that it links to.
    pub assertions: Vec<LinkAssertion>,
}

/// What a link says about its target. It is true if the target's facts begin with `facts`: every field is
/// self-delimiting, so a matching prefix means matching fields.
pub struct LinkAssertion {
    pub digest: Digest,
    facts: Vec<u8>,
}

impl LinkAssertion {
    pub fn of_link(link: &Link) -> Self {
        Self { digest: link.digest, facts: totals(link) }
    }

    fn of_page(page: &Page) -> Self {
        Self { digest: page.link.digest, facts: with_span(&page.link, &page.first, &page.last) }
    }

    pub fn check(&self, facts: Option<&[u8]>) -> Result<(), FormatError> {
        match facts {
            Some(facts) if facts.starts_with(&self.facts) => Ok(()),
            Some(_) => Err(FormatError("a link does not describe the object that it names")),
            None => Err(FormatError("a link names an object that was not sent and is not held")),
        }
    }
}

/// Checks an object against its digest and the format. Nodes go into the cache, and chunks too if `cache_chunks`.
pub fn verify(object: Object, cache: &Cache, cache_chunks: bool) -> Result<Verified, FormatError> {
    let content = object.open()?;
    if object.kind == Kind::Chunk {
        if cache_chunks {
            cache.put(object.digest, &content);
        }
        return Ok(Verified {
            facts: totals(&Link::chunk(object.digest, content.len())),
            object,
            assertions: Vec::new(),
        });
    }
    let node = Node::decode(object.kind, &content)?;
    let assertions = match &node {
        Node::DirectoryIndex(pages) => pages.iter().map(LinkAssertion::of_page).collect(),
        _ => node.links().iter().filter(|link| link.kind != Kind::Hole).map(LinkAssertion::of_link).collect(),
    };
    cache.put(object.digest, &content);
    let (first, last) = node.span();
    Ok(Verified { facts: with_span(&node.link(object.digest), first, last), object, assertions })
}

pub fn totals(link: &Link) -> Vec<u8> {
    let mut facts = vec![link.kind as u8];
    for total in [link.data_bytes, link.hole_bytes, link.entries, link.pieces, link.height.into()] {
        encode_varint(total, &mut facts);
    }
    facts
}

fn with_span(link: &Link, first: &[u8], last: &[u8]) -> Vec<u8> {
    [&totals(link), first, b"/", last, b"/"].concat()
}

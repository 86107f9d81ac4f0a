//! Which objects the coordinator has already, and the sending of the others.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::io;
use std::sync::Mutex;

use cairn_shared::format::{Digest, Kind, Link, Node, Object, Roots, Sink};
use cairn_shared::sync::lock;

use super::Emit;

/// Objects, each with the objects that it links to.
pub type Graph = HashMap<Digest, Box<[Digest]>>;

pub fn children_of(node: &Node) -> Box<[Digest]> {
    node.links().iter().filter(|link| link.kind != Kind::Hole).map(|link| link.digest).collect()
}

/// Exactly the objects of the base. Those of older checkpoints are forgotten, since retention may drop them.
#[derive(Default)]
pub struct Known {
    roots: Vec<Digest>,
    objects: HashMap<Digest, Counted>,
}

struct Counted {
    parents: u32,
    children: Box<[Digest]>,
}

impl Known {
    /// If so, it has all that is below the link too.
    pub fn has(&self, link: Option<&Link>) -> bool {
        link.is_none_or(|link| link.kind == Kind::Hole || self.objects.contains_key(&link.digest))
    }

    /// Moves to a new base, at a cost that follows the change. `added` has the nodes that the old one lacks.
    pub fn advance(&mut self, base: &Roots, mut added: Graph) {
        let mut gained: Vec<Digest> = base.links().map(|link| link.digest).collect();
        let mut lost = std::mem::replace(&mut self.roots, gained.clone());
        while let Some(digest) = gained.pop() {
            let object = self.objects.entry(digest).or_insert_with(|| {
                let children = added.remove(&digest).unwrap_or_default();
                gained.extend(&children);
                Counted { parents: 0, children }
            });
            object.parents += 1;
        }
        while let Some(digest) = lost.pop() {
            if let Slot::Occupied(mut object) = self.objects.entry(digest) {
                object.get_mut().parents -= 1;
                if object.get().parents == 0 {
                    lost.extend(object.remove().children);
                }
            }
        }
    }
}

/// Sends each unknown object once.
pub struct Outbox<'a> {
    pub known: &'a Known,
    emit: Emit<'a>,
    sent: Mutex<Graph>,
}

impl<'a> Outbox<'a> {
    pub fn new(known: &'a Known, emit: Emit<'a>) -> Self {
        Self { known, emit, sent: Mutex::default() }
    }

    pub fn into_sent(self) -> Graph {
        std::mem::take(&mut lock(&self.sent))
    }
}

impl Sink for Outbox<'_> {
    fn put(&self, kind: Kind, digest: Digest, content: &[u8]) -> io::Result<()> {
        if self.known.objects.contains_key(&digest) || lock(&self.sent).contains_key(&digest) {
            return Ok(());
        }
        let children = match kind {
            Kind::Chunk => Box::default(),
            _ => children_of(&Node::decode(kind, content).map_err(io::Error::other)?),
        };
        let object = Object::seal(kind, digest, content);
        // Under one lock, or another thread could find it sent and get a parent out ahead of it.
        if let Slot::Vacant(slot) = lock(&self.sent).entry(digest) {
            (self.emit)(object)?;
            slot.insert(children);
        }
        Ok(())
    }
}

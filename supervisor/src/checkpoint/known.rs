//! Tracks which objects the coordinator already has, so that a capture sends only the others.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::io;
use std::sync::Mutex;

use cairn_shared::format::{Digest, Kind, Link, Node, Object, Roots, Sink};
use cairn_shared::sync::lock;

/// The callback that sends one object to the coordinator.
pub type Emit<'a> = &'a (dyn Fn(Object) -> io::Result<()> + Sync);

/// Maps each object's digest to the digests of the objects that it links to.
pub type Graph = HashMap<Digest, Box<[Digest]>>;

pub fn children_of(node: &Node) -> Box<[Digest]> {
    node.links().iter().filter(|link| link.kind != Kind::Hole).map(|link| link.digest).collect()
}

/// The objects of the base checkpoint, with reference counts. Objects that only older checkpoints have are forgotten,
/// because the garbage collector may delete them.
#[derive(Default)]
pub struct KnownObjects {
    roots: Vec<Digest>,
    objects: HashMap<Digest, RefCounted>,
}

struct RefCounted {
    parents: u32,
    children: Box<[Digest]>,
}

impl KnownObjects {
    /// Whether the base has the linked object, and therefore everything below it. A hole or an absent link needs no
    /// object.
    pub fn has(&self, link: Option<&Link>) -> bool {
        link.is_none_or(|link| link.kind == Kind::Hole || self.objects.contains_key(&link.digest))
    }

    /// Switches to a new base, in time proportional to the difference. `added` must have the nodes that the old base
    /// lacks.
    pub fn advance(&mut self, base: &Roots, mut added: Graph) {
        let mut gained: Vec<Digest> = base.links().map(|link| link.digest).collect();
        let mut lost = std::mem::replace(&mut self.roots, gained.clone());
        while let Some(digest) = gained.pop() {
            let object = self.objects.entry(digest).or_insert_with(|| {
                let children = added.remove(&digest).unwrap_or_default();
                gained.extend(&children);
                RefCounted { parents: 0, children }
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

/// Sends the objects that a capture builds, skipping those that the base has or that were already sent.
pub struct ObjectSender<'a> {
    pub known: &'a KnownObjects,
    emit: Emit<'a>,
    sent: Mutex<Graph>,
}

impl<'a> ObjectSender<'a> {
    pub fn new(known: &'a KnownObjects, emit: Emit<'a>) -> Self {
        Self { known, emit, sent: Mutex::default() }
    }

    pub fn into_sent(self) -> Graph {
        std::mem::take(&mut lock(&self.sent))
    }
}

impl Sink for ObjectSender<'_> {
    fn put(&self, kind: Kind, digest: Digest, content: &[u8]) -> io::Result<()> {
        if self.known.objects.contains_key(&digest) || lock(&self.sent).contains_key(&digest) {
            return Ok(());
        }
        let children = match kind {
            Kind::Chunk => Box::default(),
            _ => children_of(&Node::decode(kind, content).map_err(io::Error::other)?),
        };
        let object = Object::seal(kind, digest, content);
        // Hold the lock while sending. Otherwise another thread could see this object as sent, and send a parent of it
        // first.
        if let Slot::Vacant(slot) = lock(&self.sent).entry(digest) {
            (self.emit)(object)?;
            slot.insert(children);
        }
        Ok(())
    }
}

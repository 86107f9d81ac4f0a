//! Takes the objects of a new checkpoint from an untrusted sender, verifies them, and stores those that are new.

use std::collections::HashMap;
use std::mem;

use cairn_shared::format::{Digest, Entry, Kind, Link, Manifest, Node, OBJECT_BYTES, Object, Roots};
use cairn_shared::limits::MIB;
use tokio::task::JoinSet;

use super::footprint::{most_pieces, require_within_limits, too_large};
use super::pack::{FinishedPack, PackWriter};
use super::verify::{LinkAssertion, Verified, totals, verify};
use super::{Reader, compute, pack};
use crate::db::{Location, failpoint, retry_while_down};
use crate::storage::StorageError;

/// About the most content that is decompressed at once, however small its compressed form is.
const OPEN_BYTES: usize = 2 * OBJECT_BYTES;
/// The most objects whose facts (see `Verified::facts`) are kept in memory. Past this they are looked up again.
const MAX_KNOWN_OBJECTS: usize = 200_000;
/// Once an upload has this many objects, it reads the facts of all held objects in one query, provided that the lineage
/// has at most eight times as many.
const MANY_OBJECTS: usize = 1024;
const PARALLEL_PUTS: usize = 2;
/// A turn that adds less than this keeps its chunks in the cache, for the next turn's transcript check.
const SMALL_TURN_BYTES: u64 = MIB as u64;

/// A new checkpoint's objects on their way into the store. They become held only when the upload's pin is committed. If
/// it never is, the collector removes them.
pub struct Upload {
    reader: Reader,
    /// The facts of objects that are held, or that this upload has accepted.
    known: HashMap<Digest, Known>,
    /// Whether `known` has every held object, so that no lookup is needed. `None` until loading them all has been
    /// tried.
    knows_all: Option<bool>,
    /// Nodes are packed apart from chunks, so that walking a large tree reads one place.
    nodes: PackWriter,
    chunks: PackWriter,
    puts: JoinSet<Result<(), StorageError>>,
    received_bytes: u64,
    received_objects: u64,
    stored_bytes: u64,
}

struct Known {
    facts: Vec<u8>,
    /// Whether the object was found in the database, and its reuse has not been noted on the pin yet.
    is_unreported: bool,
}

impl Upload {
    /// Starts an upload to the reader's lineage, under its pin. The reader can see what has been stored so far.
    pub fn new(reader: Reader) -> Self {
        Self {
            reader,
            known: HashMap::new(),
            knows_all: None,
            nodes: PackWriter::default(),
            chunks: PackWriter::default(),
            puts: JoinSet::new(),
            received_bytes: 0,
            received_objects: 0,
            stored_bytes: 0,
        }
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// Verifies objects and stores the new ones. Each must come after all that it links to, unless those are held.
    pub async fn add(&mut self, objects: Vec<Object>) -> Result<(), StorageError> {
        self.count(&objects)?;
        let mut objects = objects.into_iter().peekable();
        while objects.peek().is_some() {
            let mut bytes = 0;
            let has_room =
                |object: &Object, bytes: &mut usize| mem::replace(bytes, *bytes + object.length as usize) < OPEN_BYTES;
            let group: Vec<_> = std::iter::from_fn(|| objects.next_if(|next| has_room(next, &mut bytes))).collect();
            let (cache, is_small) = (self.reader.storage.cache.clone(), self.received_bytes < SMALL_TURN_BYTES);
            let verify_all = move || group.into_iter().map(|object| verify(object, &cache, is_small)).collect();
            let verified: Result<Vec<_>, _> = compute(verify_all).await?;
            self.accept(verified?).await?;
        }
        Ok(())
    }

    /// If `root` is [`Roots::empty_root`], adds its listing, which no sandbox has sent.
    pub async fn add_if_empty(&mut self, root: &Entry) -> Result<(), StorageError> {
        if *root != Roots::empty_root() {
            return Ok(());
        }
        let empty = Node::Directory(Vec::new()).encode();
        self.add(vec![Object::seal(Kind::Directory, Digest::of(Kind::Directory, &empty), &empty)]).await
    }

    /// Checks the roots, adds the manifest, and returns once all is durable. The result is the bytes stored.
    pub async fn finish(mut self, manifest: &Manifest) -> Result<u64, StorageError> {
        let assertions: Vec<_> = manifest.roots.links().map(|link| LinkAssertion::of_link(&link)).collect();
        self.look_up(assertions.iter().map(|assertion| assertion.digest)).await?;
        self.check(&assertions)?;

        let content = manifest.encode();
        let link = Link::bare(Kind::Manifest, Digest::of(Kind::Manifest, &content));
        self.nodes.push(&Object::seal(link.kind, link.digest, &content), totals(&link));
        self.flush().await?;
        require_within_limits(&self.reader.cached(), &manifest.roots).await?;
        Ok(self.stored_bytes)
    }

    /// Checks the links of each object that is new, and adds it to a pack.
    async fn accept(&mut self, objects: Vec<Verified>) -> Result<(), StorageError> {
        if self.known.len() > MAX_KNOWN_OBJECTS {
            self.flush().await?;
            self.known.clear();
            self.knows_all = Some(false);
        }
        let named = objects
            .iter()
            .flat_map(|new| new.assertions.iter().map(|assertion| assertion.digest).chain([new.object.digest]));
        self.look_up(named.collect::<Vec<_>>()).await?;
        for Verified { object, facts, assertions } in objects {
            if self.rely_on(object.digest).is_none() {
                self.check(&assertions)?;
                self.known.insert(object.digest, Known { facts: facts.clone(), is_unreported: false });
                self.pack(&object, facts).await?;
            }
        }
        Ok(())
    }

    /// Adds an object that is already known to be sound.
    pub(super) async fn pack(&mut self, object: &Object, facts: Vec<u8>) -> Result<(), StorageError> {
        let writer = if object.kind == Kind::Chunk { &mut self.chunks } else { &mut self.nodes };
        writer.push(object, facts);
        if writer.is_full() {
            let full = mem::take(writer);
            self.await_puts(PARALLEL_PUTS - 1).await?;
            self.put(full);
        }
        Ok(())
    }

    /// Adds to `known` the facts of those of `digests` that are held.
    async fn look_up(&mut self, digests: impl IntoIterator<Item = Digest>) -> Result<(), StorageError> {
        let Reader { storage, pin, .. } = self.reader.clone();
        if self.knows_all.is_none() && self.received_objects >= MANY_OBJECTS as u64 {
            let all = retry_while_down(|| storage.db.locate_all(&pin, 8 * MANY_OBJECTS)).await?;
            self.knows_all = Some(all.is_some());
            self.learn(all.unwrap_or_default());
        }
        if self.knows_all == Some(true) {
            return Ok(());
        }
        let mut unknown: Vec<_> = digests.into_iter().filter(|digest| !self.known.contains_key(digest)).collect();
        unknown.sort_unstable();
        unknown.dedup();
        self.learn(retry_while_down(|| storage.db.locate(&pin, &unknown)).await?);
        Ok(())
    }

    /// Adds these copies to `known`. A damaged one is left out, so that the object is stored again.
    fn learn(&mut self, held: Vec<Location>) {
        for copy in held.into_iter().filter(|copy| !copy.damaged) {
            self.known.entry(copy.digest).or_insert(Known { facts: copy.facts, is_unreported: true });
        }
    }

    /// The object's facts, if it is held or has been accepted. The reuse of a held one is noted on the pin.
    fn rely_on(&mut self, digest: Digest) -> Option<&[u8]> {
        let known = self.known.get_mut(&digest)?;
        if mem::take(&mut known.is_unreported) {
            self.reader.pin.note_reuse(digest);
        }
        Some(&known.facts)
    }

    fn check(&mut self, assertions: &[LinkAssertion]) -> Result<(), StorageError> {
        Ok(assertions.iter().try_for_each(|assertion| assertion.check(self.rely_on(assertion.digest)))?)
    }

    /// Counts what was received, and fails once that is more than any checkpoint within the limits could need.
    fn count(&mut self, objects: &[Object]) -> Result<(), StorageError> {
        self.received_objects += objects.len() as u64;
        self.received_bytes += objects.iter().map(|object| u64::from(object.length)).sum::<u64>();
        let limits = &*self.reader.storage.limits.load_full();
        let node_bytes = most_pieces(limits).saturating_mul(128);
        if self.received_bytes > limits.checkpoint_size.0.saturating_add(node_bytes) {
            return Err(too_large("limits.checkpoint_size", limits.checkpoint_size));
        }
        if self.received_objects > most_pieces(limits) {
            return Err(too_large("limits.checkpoint_entries", limits.checkpoint_entries));
        }
        Ok(())
    }

    /// Stores the objects that are still in memory, and waits until every pack is durable.
    pub async fn flush(&mut self) -> Result<(), StorageError> {
        let (mut nodes, chunks) = (mem::take(&mut self.nodes), mem::take(&mut self.chunks));
        if nodes.size() + chunks.size() <= pack::FULL_BYTES {
            nodes.absorb(chunks);
        } else {
            self.put(chunks);
        }
        self.put(nodes);
        self.await_puts(0).await
    }

    async fn await_puts(&mut self, left: usize) -> Result<(), StorageError> {
        while self.puts.len() > left
            && let Some(put) = self.puts.join_next().await
        {
            put??;
        }
        Ok(())
    }

    fn put(&mut self, writer: PackWriter) {
        if writer.is_empty() {
            return;
        }
        self.stored_bytes += writer.size() as u64;
        let Reader { storage, pin, .. } = self.reader.clone();
        self.puts.spawn(async move {
            let FinishedPack { pack, bytes, objects } = compute(|| writer.finish()).await?;
            failpoint::hit("before_register_pack").await?;
            retry_while_down(|| storage.db.register_pack(&pin, &pack, &objects)).await?;
            failpoint::hit("before_put_pack").await?;
            storage.store.put(&pack::key(&pack), bytes).await?;
            Ok(failpoint::hit("after_put_pack").await?)
        });
    }
}

//! Finds every object below some checkpoints, level by level, so that lookups and reads go in batches.

use std::collections::{HashSet, VecDeque};

use cairn_shared::format::{Digest, Kind, Link, Manifest, Node, Object};
use cairn_shared::limits::BATCH_BYTES;
use futures::future::try_join_all;

use super::Reader;
use super::reader::read_groups;
use crate::db::Location;
use crate::storage::StorageError;

const DIGESTS_PER_LOOKUP: usize = 2048;
const PARALLEL_READS: usize = 8;

#[derive(Default)]
pub struct Traversal {
    /// Every object found so far. Once the traversal is over, all that is below one of them is in here too.
    pub found: HashSet<Digest>,
    /// The chunks found since the caller last took them.
    pub chunks: Vec<Digest>,
    /// Objects to leave out, along with all that is reached only through them.
    pub skip: HashSet<Digest>,
    unread: VecDeque<Digest>,
    located: VecDeque<Vec<Location>>,
}

impl Traversal {
    pub fn add(&mut self, digest: Digest, manifest: &Manifest) {
        self.follow(Link::bare(Kind::Manifest, digest));
        manifest.roots.links().for_each(|link| self.follow(link));
    }

    /// Reads and verifies some more nodes and manifests. `None` when all have been read.
    pub async fn next(&mut self, reader: &Reader) -> Result<Option<Vec<Object>>, StorageError> {
        if self.located.is_empty() {
            let digests: Vec<_> = self.unread.drain(..self.unread.len().min(DIGESTS_PER_LOOKUP)).collect();
            self.located = read_groups(reader.locate(&digests).await?).into();
        }
        // Each recent turn has a small pack of its own, so small groups are read together.
        let (mut reads, mut bytes) = (Vec::new(), 0);
        while reads.len() < PARALLEL_READS
            && bytes < BATCH_BYTES as u64
            && let Some(group) = self.located.pop_front()
        {
            bytes += group.iter().map(|location| location.size).sum::<u64>();
            reads.push(reader.read_verified(group, |object, _| object));
        }
        if reads.is_empty() {
            return Ok(None);
        }
        let objects: Vec<_> = try_join_all(reads).await?.into_iter().flatten().collect();
        for object in objects.iter().filter(|object| object.kind.is_node()) {
            // Decompress again, one node at a time: a whole group of well-compressed nodes might not fit in memory.
            Node::decode(object.kind, &object.open()?)?.links().into_iter().for_each(|link| self.follow(link));
            tokio::task::consume_budget().await;
        }
        Ok(Some(objects))
    }

    pub async fn finish(&mut self, reader: &Reader) -> Result<(), StorageError> {
        while self.next(reader).await?.is_some() {}
        Ok(())
    }

    fn follow(&mut self, link: Link) {
        match link.kind {
            Kind::Hole => {}
            _ if self.skip.contains(&link.digest) || !self.found.insert(link.digest) => {}
            Kind::Chunk => self.chunks.push(link.digest),
            _ => self.unread.push_back(link.digest),
        }
    }
}

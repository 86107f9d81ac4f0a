//! Supplies the objects of one checkpoint that a supervisor asks for, when it has most of the files already.

use std::collections::HashSet;

use cairn_shared::format::{Digest, FormatError, Node, Object, Roots};
use futures::Stream;

use super::{Reader, compute};
use crate::storage::StorageError;

pub struct Difference {
    reader: Reader,
    /// What the nodes that were sent link to. Nothing else is supplied, so a sandbox gets only its own checkpoint.
    offered: HashSet<Digest>,
    /// Each object is supplied once, which bounds the work that a sandbox can cause.
    sent: HashSet<Digest>,
}

impl Difference {
    pub fn new(reader: Reader, roots: &Roots) -> Self {
        Self { reader, offered: roots.links().map(|link| link.digest).collect(), sent: HashSet::new() }
    }

    /// The wanted objects, a batch at a time. Pass each batch to [`Self::note_sent`].
    pub async fn read(
        &mut self,
        wanted: &[Vec<u8>],
    ) -> Result<impl Stream<Item = Result<Vec<Object>, StorageError>> + use<>, StorageError> {
        let wanted: Vec<Digest> = wanted.iter().map(|digest| Digest::try_from(&**digest)).collect::<Result<_, _>>()?;
        if !wanted.iter().all(|digest| self.offered.remove(digest) && self.sent.insert(*digest)) {
            return Err(FormatError("the sandbox asked for an object twice, or for one of another checkpoint").into());
        }
        Ok(self.reader.stored(self.reader.locate(&wanted).await?))
    }

    /// Checks the nodes in a batch, and offers what they link to. The supervisor checks the chunks.
    pub async fn note_sent(&mut self, batch: &[Object]) -> Result<(), StorageError> {
        let nodes: Vec<_> = batch.iter().filter(|object| object.kind.is_node()).cloned().collect();
        let links = move || {
            let mut linked = HashSet::new();
            for node in nodes {
                linked.extend(Node::decode(node.kind, &node.open()?)?.links().iter().map(|link| link.digest));
            }
            Ok::<_, FormatError>(linked)
        };
        self.offered.extend(compute(links).await??);
        Ok(())
    }
}

//! Writes a checkpoint into the roots, and leaves their mirrors as a capture would have.
//!
//! Every folder on a path is one that this restore made, and no name repeats, so nothing is written through a link.

mod plan;
mod writer;

use std::sync::atomic::Ordering::Relaxed;

use cairn_shared::format::{FormatError, Kind, Node, Object, Roots};
use cairn_shared::{Failure, Reason};
use rayon::prelude::*;

use super::known::{Graph, children_of};
use super::root::Root;
use super::tree::{Item, Time};
use super::watch::Watcher;
use plan::{Nodes, Plan};
use writer::Writer;

/// Returns the checkpoint's nodes.
pub fn restore(
    roots: &mut [Root; 3],
    checkpoint: &Roots,
    mut batches: impl Iterator<Item = Vec<Object>> + Send,
    watcher: Option<&Watcher>,
) -> Result<Graph, Failure> {
    let (nodes, first_chunks) = receive_nodes(&mut batches)?;
    let plan = Plan::new([&checkpoint.workspace, &checkpoint.home, &checkpoint.native], &nodes)?;
    let writer = Writer::new(&plan, roots, watcher)?;
    (0..roots.len()).try_for_each(|root| writer.make_folders(root))?;

    let batches = std::iter::once(first_chunks).chain(batches);
    batches.par_bridge().try_for_each(|batch| batch.iter().try_for_each(|chunk| write_chunk(&plan, &writer, chunk)))?;
    if let Some((digest, _)) = plan.chunks.iter().find(|(_, wanted)| !wanted.is_written.load(Relaxed)) {
        return Err(Reason::ObjectMissing.because(format!("the restore ended before chunk {digest} had arrived")));
    }

    plan.hard_links.par_iter().try_for_each(|(_, names)| writer.make_hard_links(names))?;
    let trees = (0..roots.len()).map(|root| writer.finish(root)).collect::<Result<Vec<Item>, _>>()?;
    let tick = Time::next_tick();
    for (root, mut tree) in roots.iter_mut().zip(trees) {
        root.is_watched = settle(&mut tree, tick);
        root.has_excluded_alias = false;
        root.tree = Some(tree);
        if let Some(watcher) = watcher {
            watcher.take(root.place);
        }
    }
    drop(plan);
    let graph = nodes.into_iter().map(|(digest, node)| (digest, children_of(&node))).collect();
    tick.wait();
    Ok(graph)
}

/// Also returns the chunks that shared a batch with the last nodes.
fn receive_nodes(batches: impl Iterator<Item = Vec<Object>>) -> Result<(Nodes, Vec<Object>), Failure> {
    let mut nodes = Nodes::new();
    for batch in batches {
        let (chunks, others): (Vec<_>, Vec<_>) = batch.into_iter().partition(|object| object.kind == Kind::Chunk);
        let decode = |object: Object| Ok((object.digest, Node::decode(object.kind, &open(&object)?)?));
        nodes.extend(others.into_par_iter().map(decode).collect::<Result<Vec<_>, Failure>>()?);
        if !chunks.is_empty() {
            return Ok((nodes, chunks));
        }
    }
    Ok((nodes, Vec::new()))
}

fn write_chunk(plan: &Plan<'_>, writer: &Writer<'_>, chunk: &Object) -> Result<(), Failure> {
    let wanted = plan.chunks.get(&chunk.digest).filter(|_| chunk.kind == Kind::Chunk);
    let wanted = wanted.ok_or(FormatError("an object arrived that no file holds"))?;
    if wanted.is_written.swap(true, Relaxed) {
        return Ok(());
    }
    let content = open(chunk)?;
    if content.len() as u64 != wanted.length {
        return Err(FormatError("a link does not match its chunk").into());
    }
    let mut files = wanted.places.chunk_by(|a, b| a.0 == b.0);
    files.try_for_each(|places| writer.write(places[0].0, places.iter().map(|(_, offset)| *offset), &content))
}

fn open(object: &Object) -> Result<bytes::Bytes, Failure> {
    object.open().map_err(|error| {
        Reason::ObjectDamaged
            .because(format!("object {} is damaged: {error}; run `cairn check --read-data`", object.digest))
    })
}

/// Nothing else writes until the clock has reached `tick`, so the stamps can be trusted although they are new.
/// Returns whether every folder is watched.
fn settle(item: &mut Item, tick: Time) -> bool {
    item.stamp.settle(tick);
    let Some(folder) = &mut item.folder else { return true };
    let mut is_watched = folder.watch.is_some();
    for child in &mut folder.children {
        is_watched &= settle(child, tick);
    }
    is_watched
}

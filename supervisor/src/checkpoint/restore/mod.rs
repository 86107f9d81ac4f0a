//! Writes a checkpoint into the roots, and builds their mirrors so that the first capture need not read the files
//! again.
//!
//! The steps are:
//!
//! 1. Receive all nodes, and work out from them where each chunk goes (`plan`). If the roots already hold a checkpoint,
//!    only the objects of what differs are asked for (`difference`).
//! 2. Remove what is outdated, and create the folders.
//! 3. Write the chunks as they arrive, in parallel. Each is checked against its digest first.
//! 4. Create the hard links and the entries that have no data, set modes and times, and watch each folder.
//!
//! A restore runs before any of the agent's processes exist, so its own threads are the only writers. They cannot
//! conflict: each chunk has its own ranges of the files, and an atomic flag gives a chunk that arrives twice to one
//! thread. Nothing can be written outside the roots, because every folder on a path is one that a restore created,
//! and a checkpoint that repeats a name in a folder is refused, so no symlink can stand in for a folder. A restore that
//! fails leaves partial files behind, and no turn is accepted on them.

mod difference;
pub mod layer;
mod plan;
mod writer;

use std::sync::atomic::Ordering::Relaxed;

use cairn_shared::format::{Entry, FormatError, Kind, Node, Object, Roots};
use cairn_shared::{Failure, Reason};
pub use difference::{Supplier, restore_difference};
use plan::{Nodes, Plan};
use rayon::prelude::*;
use writer::Writer;

use super::known::{Graph, children_of};
use super::paths::RootKind;
use super::root::Root;
use super::tree::{Item, Time};
use super::watch::{WatchId, Watcher};

/// Restores `checkpoint`, and returns the graph of its nodes.
pub fn restore(
    roots: &mut [Root; 3],
    checkpoint: &Roots,
    mut batches: impl Iterator<Item = Vec<Object>> + Send,
    watcher: Option<&Watcher>,
) -> Result<Graph, Failure> {
    let (nodes, first_chunks) = receive_nodes(&mut batches)?;
    let plan = Plan::new(entries(checkpoint), [None; 3], &nodes)?;
    carry_out(plan, roots, std::iter::once(first_chunks).chain(batches), watcher)?;
    Ok(graph_of(&nodes))
}

fn entries(checkpoint: &Roots) -> [&Entry; 3] {
    [&checkpoint.workspace, &checkpoint.home, &checkpoint.native]
}

fn graph_of(nodes: &Nodes) -> Graph {
    nodes.iter().map(|(digest, node)| (*digest, children_of(node))).collect()
}

fn carry_out(
    plan: Plan<'_>,
    roots: &mut [Root; 3],
    batches: impl Iterator<Item = Vec<Object>> + Send,
    watcher: Option<&Watcher>,
) -> Result<(), Failure> {
    let old = roots.each_mut().map(|root| root.tree.take());
    let writer = Writer::new(&plan, roots, watcher)?;
    (0..roots.len()).try_for_each(|root| writer.make_folders(root))?;

    batches.par_bridge().try_for_each(|batch| batch.iter().try_for_each(|chunk| write_chunk(&plan, &writer, chunk)))?;
    if let Some((digest, _)) = plan.chunks.iter().find(|(_, planned)| !planned.is_written.load(Relaxed)) {
        return Err(Reason::ObjectMissing.because(format!("the restore ended before chunk {digest} had arrived")));
    }

    plan.hard_links.par_iter().try_for_each(|(_, names)| writer.make_hard_links(names))?;
    let trees = (0..).zip(old).map(|(root, old)| writer.finish(root, old)).collect::<Result<Vec<Item>, _>>()?;
    let tick = Time::next_tick();
    roots.iter_mut().zip(trees).for_each(|(root, tree)| adopt(root, tree, tick, watcher));
    drop(plan);
    tick.wait();
    Ok(())
}

/// Makes `tree` the root's mirror. Nothing may write to the root until the clock has reached `tick`.
fn adopt(root: &mut Root, mut tree: Item, tick: Time, watcher: Option<&Watcher>) {
    root.is_watched = settle(&mut tree, tick, watcher.map(|watcher| (watcher, root.kind)), None);
    root.tree = Some(tree);
    if let Some(watcher) = watcher {
        // Discard the events that the restore itself caused.
        watcher.take(root.kind);
    }
}

/// Reads batches up to the first that has a chunk. Returns the nodes, and the chunks of that batch.
fn receive_nodes(batches: impl Iterator<Item = Vec<Object>>) -> Result<(Nodes, Vec<Object>), Failure> {
    // A layer has no transcripts, and nobody sends the listing of their empty root.
    let empty = Roots::empty_root().link().map(|link| (link.digest, Node::Directory(Vec::new())));
    let mut nodes = Nodes::from_iter(empty);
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
    let planned = plan.chunks.get(&chunk.digest).filter(|_| chunk.kind == Kind::Chunk);
    let planned = planned.ok_or(FormatError("the restore received an object that is not part of any file"))?;
    if planned.is_written.swap(true, Relaxed) {
        return Ok(());
    }
    let content = open(chunk)?;
    if content.len() as u64 != planned.length {
        return Err(FormatError("a link does not match its chunk").into());
    }
    let mut files = planned.destinations.chunk_by(|a, b| a.0 == b.0);
    files.try_for_each(|destinations| {
        writer.write(destinations[0].0, destinations.iter().map(|(_, offset)| *offset), &content)
    })
}

fn open(object: &Object) -> Result<bytes::Bytes, Failure> {
    object.open().map_err(|error| {
        Reason::ObjectDamaged.because(format!(
            "object {} is damaged: {error}; check the store for damage, and rewind to an intact turn",
            object.digest
        ))
    })
}

/// Marks the stamps in a restored tree as settled, although its files were only just written, and records where each
/// watch is. Returns whether every folder is watched.
fn settle(item: &mut Item, tick: Time, watcher: Option<(&Watcher, RootKind)>, parent: Option<WatchId>) -> bool {
    item.stamp.settle(tick);
    let Some(folder) = &mut item.folder else { return true };
    if let Some(((watcher, root_kind), watch)) = watcher.zip(folder.watch) {
        watcher.locate(watch, root_kind, parent, &item.entry.name);
    }
    let mut is_watched = folder.watch.is_some();
    for child in &mut folder.children {
        is_watched &= settle(child, tick, watcher, folder.watch);
    }
    is_watched
}

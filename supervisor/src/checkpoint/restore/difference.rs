//! Turns the checkpoint that the roots hold into another, asking only for the objects of what differs.

use std::collections::HashSet;

use cairn_shared::Failure;
use cairn_shared::format::{Digest, Entry, Link, Node, Object, Roots};

use super::plan::{Action, Nodes, Plan, node};
use super::{carry_out, entries, graph_of, receive_nodes};
use crate::checkpoint::known::Graph;
use crate::checkpoint::root::Root;
use crate::checkpoint::tree::{Folder, Item};
use crate::checkpoint::watch::Watcher;

/// The most objects that are asked for at once.
const ROUND_OBJECTS: usize = 32_768;

/// Where a restore gets the objects that it asks for. Both calls block.
pub trait Supplier: Send {
    fn ask(&mut self, wanted: &[Digest]);

    /// Some more of the objects that were last asked for. `None` once all have come.
    fn receive(&mut self) -> Option<Vec<Object>>;
}

/// Restores `checkpoint` over the roots, whose mirrors must be up to date. Returns the graph of the nodes that it needed.
pub fn restore_difference(
    roots: &mut [Root; 3],
    checkpoint: &Roots,
    supplier: &mut dyn Supplier,
    watcher: Option<&Watcher>,
) -> Result<Graph, Failure> {
    let mut nodes = Nodes::new();
    let mut plan = fetch_and_plan(roots, checkpoint, &mut nodes, supplier)?;
    // The names of one inode are all made together, so none of them can be kept if one is new.
    let relinked: HashSet<(usize, Entry)> = plan.hard_links.keys().cloned().collect();
    if !relinked.is_empty() {
        for (index, tree) in roots.iter_mut().enumerate().filter_map(|(index, root)| Some((index, root.tree.as_mut()?)))
        {
            outdate(tree, &|entry| entry.inode_key().is_some_and(|key| relinked.contains(&(index, key))));
        }
        plan = fetch_and_plan(roots, checkpoint, &mut nodes, supplier)?;
    }
    let chunks: Vec<Digest> = plan.chunks.keys().copied().collect();
    carry_out(plan, roots, fetch(supplier, &chunks), watcher)?;
    Ok(graph_of(&nodes))
}

/// Fetches the nodes of what differs into `nodes`, one level of the tree at a time.
fn fetch_and_plan<'a>(
    roots: &[Root; 3],
    checkpoint: &'a Roots,
    nodes: &'a mut Nodes,
    supplier: &mut dyn Supplier,
) -> Result<Plan<'a>, Failure> {
    let (wanted, mirrors) = (entries(checkpoint), roots.each_ref().map(|root| root.tree.as_ref()));
    let mut level: Vec<_> =
        wanted.into_iter().zip(mirrors).filter_map(|(entry, old)| unless_kept(entry, old)).collect();
    nodes.extend(receive_nodes(std::iter::empty())?.0);
    while !level.is_empty() {
        let lacking: HashSet<_> =
            level.iter().map(|(link, _)| link.digest).filter(|it| !nodes.contains_key(it)).collect();
        nodes.extend(receive_nodes(fetch(supplier, &Vec::from_iter(lacking)))?.0);
        let mut next = Vec::new();
        for (link, old) in level {
            match node(&link, nodes)? {
                Node::Directory(entries) => next.extend(
                    entries.iter().filter_map(|entry| unless_kept(entry, old.and_then(|old| old.child(&entry.name)))),
                ),
                other => next.extend(other.links().into_iter().filter(|it| it.kind.is_node()).map(|it| (it, old))),
            }
        }
        level = next;
    }
    Plan::new(wanted, mirrors, nodes)
}

/// The node that an entry links to, with the folder that is at its path now. `None` if no node is needed.
fn unless_kept<'m>(entry: &Entry, old: Option<&'m Item>) -> Option<(Link, Option<&'m Folder>)> {
    let link =
        entry.link().filter(|link| link.kind.is_node() && !matches!(Action::for_entry(entry, old), Action::Keep));
    Some((*link?, old.and_then(|old| old.folder.as_deref())))
}

fn fetch(supplier: &mut dyn Supplier, digests: &[Digest]) -> impl Iterator<Item = Vec<Object>> + Send {
    let (mut rounds, mut is_asked) = (digests.chunks(ROUND_OBJECTS), false);
    std::iter::from_fn(move || {
        loop {
            if !is_asked {
                supplier.ask(rounds.next()?);
            }
            let batch = supplier.receive();
            is_asked = batch.is_some();
            if is_asked {
                return batch;
            }
        }
    })
}

/// Gives the chosen items, and the folders above them, a mode that no entry has, so that they are not kept. Returns
/// whether `item` is one of those.
fn outdate(item: &mut Item, is_chosen: &impl Fn(&Entry) -> bool) -> bool {
    let mut is_outdated = is_chosen(&item.entry);
    for child in item.folder.iter_mut().flat_map(|folder| &mut folder.children) {
        is_outdated |= outdate(child, is_chosen);
    }
    if is_outdated {
        item.entry.mode = u32::MAX;
    }
    is_outdated
}

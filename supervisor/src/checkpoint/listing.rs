//! Builds a folder's listing. Of a large folder, only the pages that have changed are built again.

use std::io;

use cairn_shared::format::{Link, Page, build_page, join_pages};

use super::known::ObjectSender;
use super::tree::Item;

/// The pages of a smaller folder are not remembered, since building them all takes under a millisecond.
const LARGE_FOLDER_ENTRIES: usize = 1024;

/// The pages of a large folder's last listing, each with its number of entries. The final page is left out, because
/// only the end of the folder closed it.
#[derive(Default)]
pub struct Pages(Vec<(Page, usize)>);

impl Pages {
    /// Forgets the pages that span a name whose entry was added, changed or removed.
    pub fn forget(&mut self, mut names: Vec<Vec<u8>>) {
        names.sort_unstable();
        let next_name = |page: &Page| names.get(names.partition_point(|name| *name < page.first));
        self.0.retain(|(page, _)| next_name(page).is_none_or(|name| *name > page.last));
    }

    pub fn build(&mut self, sender: &ObjectSender<'_>, children: &[Item]) -> io::Result<Link> {
        let (mut old, mut rest) = (std::mem::take(&mut self.0).into_iter().peekable(), children);
        while let Some(first) = rest.first().map(|child| &child.entry.name) {
            while old.next_if(|(page, _)| page.first < *first).is_some() {}
            let built = match old.next_if(|(page, _)| page.first == *first && sender.known.has(Some(&page.link))) {
                Some(unchanged) => unchanged,
                None => {
                    let mut entries = rest.iter().map(|child| child.entry.clone());
                    let Some(page) = build_page(sender, &mut entries)? else { break };
                    (page, rest.len() - entries.len())
                }
            };
            rest = &rest[built.1..];
            self.0.push(built);
        }
        let pages = self.0.iter().map(|(page, _)| page.clone()).collect();
        self.0.pop();
        self.0 = if children.len() < LARGE_FOLDER_ENTRIES { Vec::new() } else { std::mem::take(&mut self.0) };
        join_pages(sender, pages)
    }
}

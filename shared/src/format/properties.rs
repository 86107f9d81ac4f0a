//! Property tests: what is built decodes to the same thing, and damaged input is refused or is still valid.

use std::cell::RefCell;
use std::collections::HashMap;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

#[derive(Default)]
struct Objects(RefCell<HashMap<Digest, Vec<u8>>>);

impl Sink for Objects {
    fn put(&self, _: Kind, digest: Digest, content: &[u8]) -> std::io::Result<()> {
        self.0.borrow_mut().insert(digest, content.to_vec());
        Ok(())
    }
}

impl Objects {
    fn entries(&self, link: &Link) -> Vec<Entry> {
        let node = Node::decode(link.kind, &self.0.borrow()[&link.digest]).unwrap();
        assert_eq!(node.link(link.digest), *link);
        match node {
            Node::Directory(entries) => entries,
            index => index.links().iter().flat_map(|page| self.entries(page)).collect(),
        }
    }
}

fn entries(most: usize) -> impl Strategy<Value = Vec<Entry>> {
    btree_set(any::<u32>(), 1..most).prop_map(|numbers| {
        let body = |number: u32| match number % 4 {
            0 => Body::File(Some(Link::hole(u64::from(number) + 1))),
            1 => Body::File(Some(Link::chunk(Digest([7; 32]), 100))),
            2 => Body::Symlink(b"target".to_vec()),
            _ => Body::Fifo,
        };
        let entry = |number: u32| Entry {
            name: format!("{number:010}").into_bytes(),
            mode: number & 0o7777,
            mtime: Mtime { seconds: number.cast_signed().into(), nanos: number % 1000 },
            link_group: (number % 3).into(),
            body: body(number),
        };
        numbers.into_iter().map(entry).collect()
    })
}

proptest! {
    #[test]
    fn a_folder_lists_what_it_was_built_from(entries in entries(150)) {
        let objects = Objects::default();
        let listing = build_directory(&objects, entries.clone()).unwrap();
        prop_assert_eq!(listing.entries, entries.len() as u64);
        prop_assert_eq!(objects.entries(&listing), entries);
    }

    #[test]
    fn a_damaged_node_is_refused_or_obeys_every_rule(entries in entries(6), edits in vec(any::<(Index, u8)>(), 1..4)) {
        let mut bytes = Node::Directory(entries).encode();
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        prop_assert!(Manifest::decode(&bytes).is_err());
        for kind in [Kind::Directory, Kind::DirectoryIndex, Kind::Extents] {
            let Ok(node) = Node::decode(kind, &bytes) else { continue };
            prop_assert_eq!(&Node::decode(kind, &node.encode()).unwrap(), &node);
            if let Node::Directory(entries) = node {
                prop_assert!(entries.iter().all(|entry| is_valid_name(&entry.name) && entry.mode <= 0o7777));
            }
        }
    }

    #[test]
    fn a_damaged_object_never_opens_as_other_content(content in vec(0..4_u8, 1..2000), at: Index, byte: u8) {
        let mut object = Object::seal(Kind::Chunk, Digest::of(Kind::Chunk, &content), &content);
        let mut payload = object.payload.to_vec();
        *at.get_mut(&mut payload) = byte;
        object.payload = payload.into();
        prop_assert!(object.open().ok().is_none_or(|opened| opened == content));
    }
}

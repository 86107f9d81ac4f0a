//! A `Disk` with a strict coordinator: it keeps the head's objects and no others.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use anyhow::Result;
use cairn_shared::format::{Body, Digest, Entry, Kind, Link, Node, Object, Roots};
use cairn_supervisor::checkpoint::{Captured, Disk, Supplier};
use cairn_supervisor::process::LinkCounter;
use rustix::time::{ClockId, clock_gettime};

static LINKS: OnceLock<LinkCounter> = OnceLock::new();

/// Gives every later machine a count of this thread's hard links, as a supervisor has wherever the kernel allows it.
pub fn count_links() {
    LINKS.get_or_init(|| LinkCounter::start().unwrap());
}

#[derive(Clone)]
pub struct Checkpoint {
    pub roots: Roots,
    pub objects: HashMap<Digest, Object>,
}

impl Checkpoint {
    /// Keeps only what the roots reach, and fails if any of that is absent.
    fn new(roots: Roots, objects: HashMap<Digest, Object>) -> Self {
        let all = Self { roots, objects };
        Self { objects: all.in_restore_order().into_iter().map(|object| (object.digest, object)).collect(), ..all }
    }

    pub fn without_transcripts(&self) -> Self {
        let (roots, mut objects) = (Roots { native: Roots::empty_root(), ..self.roots.clone() }, self.objects.clone());
        let empty = roots.native.link().unwrap().digest;
        objects.insert(empty, Object::seal(Kind::Directory, empty, &Node::Directory(Vec::new()).encode()));
        Self::new(roots, objects)
    }

    pub fn in_restore_order(&self) -> Vec<Object> {
        let (mut pending, mut nodes, mut chunks) = (self.roots.links().collect::<Vec<_>>(), Vec::new(), Vec::new());
        while let Some(link) = pending.pop() {
            match link.kind {
                Kind::Hole => {}
                Kind::Chunk => chunks.push(self.objects[&link.digest].clone()),
                _ => {
                    pending.extend(decode(&self.objects[&link.digest]).links());
                    nodes.push(self.objects[&link.digest].clone());
                }
            }
        }
        chunks.sort_by_key(|chunk| chunk.digest);
        [nodes, chunks].concat()
    }

    /// The workspace and home, in a form that does not depend on how link groups were numbered or holes were cut.
    pub fn flatten(&self) -> BTreeMap<PathBuf, String> {
        let mut flat = BTreeMap::new();
        for (name, root) in [("workspace", &self.roots.workspace), ("home", &self.roots.home)] {
            let (mut pending, mut groups) = (vec![(PathBuf::from(name), root.clone())], HashMap::new());
            while let Some((path, entry)) = pending.pop() {
                let first = entry.inode_key().map(|key| groups.entry(key).or_insert(path.clone()).clone());
                let body = match &entry.body {
                    Body::Directory(listing) => {
                        let children = self.entries(listing).into_iter();
                        pending.extend(children.map(|child| (path.join(OsStr::from_bytes(&child.name)), child)));
                        "folder".to_owned()
                    }
                    Body::File(Some(content)) => Digest::of(Kind::Chunk, &self.content(content)).to_string(),
                    other => format!("{other:?}"),
                };
                let first = first.filter(|first| *first != path);
                flat.insert(path, format!("{body} {:o} {:?} {first:?}", entry.mode, entry.mtime));
            }
        }
        flat
    }

    fn entries(&self, listing: &Link) -> Vec<Entry> {
        match decode(&self.objects[&listing.digest]) {
            Node::Directory(entries) => entries,
            index => index.links().iter().flat_map(|page| self.entries(page)).collect(),
        }
    }

    fn content(&self, link: &Link) -> Vec<u8> {
        match link.kind {
            Kind::Hole => vec![0; link.hole_bytes.try_into().unwrap()],
            Kind::Chunk => self.objects[&link.digest].open().unwrap().to_vec(),
            _ => decode(&self.objects[&link.digest])
                .links()
                .iter()
                .map(|part| self.content(part))
                .collect::<Vec<_>>()
                .concat(),
        }
    }
}

fn decode(object: &Object) -> Node {
    Node::decode(object.kind, &object.open().unwrap()).unwrap()
}

/// Answers a restore from one checkpoint's objects.
struct Store<'a> {
    checkpoint: &'a Checkpoint,
    asked: Vec<Digest>,
    sent_bytes: usize,
}

impl Supplier for Store<'_> {
    fn ask(&mut self, wanted: &[Digest]) {
        self.asked = wanted.to_vec();
    }

    fn receive(&mut self) -> Option<Vec<Object>> {
        let object = self.checkpoint.objects[&self.asked.pop()?].clone();
        self.sent_bytes += object.payload.len();
        Some(vec![object])
    }
}

pub struct Machine {
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub native: PathBuf,
    pub disk: Disk,
    pub head: Option<Checkpoint>,
    pub exclude: Vec<String>,
    /// The bytes of objects that the last capture or change of checkpoint sent.
    pub sent_bytes: usize,
}

impl Machine {
    pub fn new(folder: &Path) -> Self {
        let (workspace, home, native) =
            (folder.join("workspace"), folder.join("home"), folder.join("state/transcripts"));
        let disk = Disk::new(workspace.clone(), home.clone(), LINKS.get().cloned());
        Self { workspace, home, native, disk, head: None, exclude: Vec::new(), sent_bytes: 0 }
    }

    pub fn restored(folder: &Path, head: Checkpoint) -> Result<Self> {
        let mut machine = Self::new(folder);
        let objects = head.in_restore_order();
        machine.disk.restore(&machine.native, &head.roots, objects.chunks(7).map(<[Object]>::to_vec))?;
        Ok(Self { head: Some(head), ..machine })
    }

    /// Restores only what differs between the machine's files and `head`.
    pub fn changed_to(mut self, head: Checkpoint) -> Result<Self> {
        let mut store = Store { checkpoint: &head, asked: Vec::new(), sent_bytes: 0 };
        self.disk.restore_difference(&self.native, &head.roots, &mut store)?;
        Ok(Self { sent_bytes: store.sent_bytes, head: Some(head), ..self })
    }

    pub fn begin(&mut self) -> Result<()> {
        Ok(self.disk.begin_turn(self.head.as_ref().map(|head| &head.roots), &self.exclude)?)
    }

    /// This process plays the frozen agent.
    pub fn capture(&mut self, full: bool) -> Result<(Captured, Checkpoint)> {
        let held = self.head.iter().filter(|_| !full).flat_map(|head| head.objects.clone());
        let received = Mutex::new((held.collect::<HashMap<_, _>>(), 0));
        let captured = self.disk.capture(&self.native, &[std::process::id()], full, &|object| {
            let (objects, bytes) = &mut *received.lock().unwrap();
            if object.kind.is_node() {
                let is_held = |link: &Link| link.kind == Kind::Hole || objects.contains_key(&link.digest);
                assert!(decode(&object).links().iter().all(is_held), "a node came before its child");
            }
            *bytes += object.payload.len();
            assert!(objects.insert(object.digest, object).is_none(), "an object was sent that is held");
            Ok(())
        })?;
        let objects;
        (objects, self.sent_bytes) = received.into_inner()?;
        let checkpoint = Checkpoint::new(captured.roots.clone(), objects);
        Ok((captured, checkpoint))
    }

    pub fn commit(&mut self) -> Result<Captured> {
        let (captured, head) = self.capture(false)?;
        self.head = Some(head);
        Ok(captured)
    }

    /// A whole turn. It lets the clock move on before the capture, so that no stamp is too new to be trusted.
    pub fn turn(&mut self, edit: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<Captured> {
        self.begin()?;
        edit(&self.workspace)?;
        wait_for_tick();
        self.commit()
    }

    pub fn head(&self) -> Checkpoint {
        self.head.clone().unwrap()
    }
}

pub fn wait_for_tick() {
    let now = clock_gettime(ClockId::Realtime);
    for _ in (0..100).take_while(|_| clock_gettime(ClockId::RealtimeCoarse) <= now) {
        std::thread::sleep(std::time::Duration::from_micros(500));
    }
}

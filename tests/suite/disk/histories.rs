//! Seeded histories: whatever is edited, every shortcut agrees with a full rehash, and the result restores identically.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_tests::files::{assert_same, describe};
use rand::prelude::*;

use super::edits::Editor;
use super::layers::{self, UPPER_IN_MEMORY, UPPER_ON_DISK};
use super::machine::{Checkpoint, Machine, count_links, wait_for_tick};
use super::mounts::{PLAIN_FOLDERS, TMPFS, TMPFS_WITHOUT_ATIME, VOLUMES, WITHOUT_WATCHES, as_root, with_mounts};

const TURNS_PER_MACHINE: usize = 12;
const EXCLUSIONS: [&[&str]; 3] = [&[], &["*.o"], &["*.o", "out/", "~/a"]];

#[test]
fn on_tmpfs() -> Result<()> {
    check(TMPFS, 0, [true; 2])
}

#[test]
fn on_tmpfs_without_access_times() -> Result<()> {
    check(TMPFS_WITHOUT_ATIME, 1, [true; 2])
}

#[test]
fn on_volumes() -> Result<()> {
    check(VOLUMES, 2, [true; 2])
}

#[test]
fn in_plain_folders() -> Result<()> {
    check(PLAIN_FOLDERS, 3, [false, true])
}

#[test]
fn on_tmpfs_with_no_watch_to_be_had() -> Result<()> {
    check(&format!("{TMPFS}; {WITHOUT_WATCHES}"), 4, [false; 2])
}

#[test]
fn on_tmpfs_with_neither_access_times_nor_inotify() -> Result<()> {
    check(&format!("{TMPFS_WITHOUT_ATIME}; echo 0 > /proc/sys/user/max_inotify_instances"), 5, [false; 2])
}

#[test]
fn on_overlays_in_memory() -> Result<()> {
    as_root(|folders| search(&folders, 6, [true; 2], Some(UPPER_IN_MEMORY)))
}

#[test]
fn on_overlays_on_disk() -> Result<()> {
    as_root(|folders| search(&folders, 7, [true; 2], Some(UPPER_ON_DISK)))
}

/// A test of another engine runs this in its container, whose kernel may allow no shortcut.
#[test]
#[ignore = "for other engines: make test-engines"]
fn on_given_mounts() -> Result<()> {
    with_mounts(TMPFS, |folders| {
        (8 << 32..).take(40).map(Editor::new).try_for_each(|mut editor| {
            history(&folders, &mut editor, None).map(drop).with_context(|| editor.log.join("\n"))
        })
    })
}

fn check(mount: &str, series: u64, is_tracked: [bool; 2]) -> Result<()> {
    with_mounts(mount, |folders| search(&folders, series, is_tracked, None))
}

/// `is_tracked` says whether captures can do without a scan, before and after links are counted. With `upper`, every
/// machine is on a layer. `CAIRN_TEST_HISTORIES` asks for a longer search.
fn search(folders: &[PathBuf; 2], series: u64, is_tracked: [bool; 2], upper: Option<&str>) -> Result<()> {
    let count = std::env::var("CAIRN_TEST_HISTORIES").map_or(Ok(12), |count| count.parse())?;
    let mut unscanned = [0, 0];
    for (number, seed) in (series << 32..).take(count).enumerate() {
        let counts_links = number >= count / 3;
        if counts_links {
            count_links();
        }
        let mut editor = Editor::new(seed);
        unscanned[usize::from(counts_links)] +=
            history(folders, &mut editor, upper).with_context(|| editor.log.join("\n"))?;
    }
    assert_eq!(unscanned.map(|it| it > count / 3), is_tracked, "{unscanned:?} captures did without a scan");
    Ok(())
}

/// Returns how many captures did without a scan.
fn history([here, there]: &[PathBuf; 2], editor: &mut Editor, upper: Option<&str>) -> Result<usize> {
    let mut machine = Machine::new(here);
    machine.begin()?;
    for _ in 0..25 {
        editor.grow(&machine.workspace);
    }
    machine.commit()?;
    let mut past = vec![machine.head()];
    if let Some(upper) = upper {
        layers::fill(here, &past[0])?;
        machine = layers::open(here, upper)?.changed_to(machine.head())?;
    }

    let mut unscanned = 0;
    for (from, to) in [(here, there), (there, here)] {
        if upper.is_some() {
            // The witness copies unreadable files up, which can fill their holes. Between turns that would be tampering.
            machine.begin()?;
            Machine::new(from).capture(true)?;
            machine.commit()?;
        }
        for _ in 0..TURNS_PER_MACHINE {
            unscanned += usize::from(!turn(&mut machine, editor)?);
            let mut witness = Machine::new(from);
            witness.disk.begin_turn(None, &machine.exclude)?;
            assert_same(&machine.head().flatten(), &witness.capture(true)?.1.flatten(), &editor.log.join("\n"));
            past.push(machine.head());
        }
        machine.exclude.clear();
        machine.begin()?;
        editor.end_processes();
        machine.commit()?;
        let (rehashed, head) = (machine.capture(true)?.0.roots, machine.head());
        assert_eq!(
            (&rehashed.workspace, &rehashed.home),
            (&head.roots.workspace, &head.roots.home),
            "{}",
            editor.log.join("\n")
        );

        let older = past.choose(&mut editor.random).filter(|_| upper.is_some() || editor.random.random());
        editor.log.push(format!("moving, by way of an older checkpoint: {}", older.is_some()));
        // The first copy is spoilt by being described.
        let copy = bring(to, older, &head, upper)?;
        assert_same(&describe(&copy.workspace)?, &describe(&machine.workspace)?, &editor.log.join("\n"));
        let mut home = describe(&machine.home)?;
        home.retain(|path, _| !path.starts_with(".cache"));
        assert_eq!(Vec::from_iter(describe(&copy.home)?.keys()), Vec::from_iter(home.keys()));
        machine = bring(to, older, &head, upper)?;
        let first = machine.turn(|_| Ok(()))?;
        assert_eq!(first.roots, head.roots);
        clear(from)?;
    }
    clear(here)?;
    Ok(unscanned)
}

/// A machine that holds `head`. With `older`, it had that first, on a layer if there is an `upper`.
fn bring(folder: &Path, older: Option<&Checkpoint>, head: &Checkpoint, upper: Option<&str>) -> Result<Machine> {
    match (older, upper) {
        (None, _) => Machine::restored(folder, head.clone()),
        (Some(older), None) => Machine::restored(folder, older.clone())?.changed_to(head.clone()),
        (Some(older), Some(upper)) => {
            layers::fill(folder, older)?;
            layers::open(folder, upper)?.changed_to(head.clone())
        }
    }
}

/// Returns whether it scanned.
fn turn(machine: &mut Machine, editor: &mut Editor) -> Result<bool> {
    if editor.random.random_ratio(1, 8) {
        let patterns = EXCLUSIONS.choose(&mut editor.random).unwrap();
        machine.exclude = patterns.iter().map(|pattern| pattern.to_string()).collect();
    }
    editor.log.push(format!("turn, excluding {:?}", machine.exclude));
    machine.begin()?;
    for _ in 0..editor.random.random_range(0..4) {
        let root = if editor.random.random_ratio(1, 8) { &machine.home } else { &machine.workspace };
        editor.edit(root);
    }
    if editor.random.random_ratio(3, 4) {
        wait_for_tick();
    }
    let hang_up = |_| Err(std::io::ErrorKind::BrokenPipe.into());
    match editor.random.random_range(0..16) {
        0 | 1 => drop(machine.capture(false)?),
        2 => drop(machine.disk.capture(&machine.native, &[std::process::id()], false, &hang_up)),
        _ => {}
    }
    Ok(machine.commit()?.scanned)
}

fn clear(folder: &Path) -> Result<()> {
    for root in ["workspace", "home"].map(|root| folder.join(root)) {
        describe(&root)?;
        for entry in fs::read_dir(root)? {
            let path = entry?.path();
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
    }
    Ok(())
}

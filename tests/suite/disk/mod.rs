//! The supervisor's capture and restore, in process.

mod edits;
mod histories;
mod in_flight;
mod layers;
mod machine;
mod mounts;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use cairn_shared::format::Kind;
use cairn_shared::{Failure, Reason};
use cairn_tests::files::{assert_same, noise};
use rand::prelude::*;
use rustix::fs::{Mode, OFlags, mkdirat, openat};

use edits::{Mapping, reopened};
use in_flight::InFlight;
use machine::{Machine, count_links, wait_for_tick};
use mounts::{TMPFS, WITHOUT_WATCHES, with_mounts};

fn reason<T>(outcome: Result<T>) -> Option<Reason> {
    Some(outcome.err()?.downcast::<Failure>().ok()?.reason)
}

fn plant(workspace: &Path) -> io::Result<()> {
    fs::create_dir(workspace.join("src"))?;
    (0..2000).try_for_each(|number| fs::write(workspace.join(format!("src/{number}")), noise(number, 100)))
}

#[test]
fn a_turn_reads_and_sends_only_its_edit() -> Result<()> {
    with_mounts(TMPFS, |[here, there]| {
        let mut first = Machine::new(&here);
        assert_eq!(first.turn(plant)?.read_bytes, 200_000);
        for mut machine in [Machine::restored(&there, first.head())?, first] {
            let idle = machine.turn(|_| Ok(()))?;
            assert_eq!((idle.read_bytes, idle.scanned, machine.sent_bytes), (0, false, 0));

            let like_sed = machine.turn(|root| {
                fs::write(root.join("src/sed1234"), "edited")?;
                fs::rename(root.join("src/sed1234"), root.join("src/7"))
            })?;
            assert_eq!((like_sed.read_bytes, like_sed.scanned), (6, false));
            assert!(machine.sent_bytes < 16_000, "{}", machine.sent_bytes);

            let with_folder = machine.turn(|root| fs::create_dir(root.join("new")))?;
            assert_eq!((with_folder.read_bytes, with_folder.scanned), (0, true));
        }
        Ok(())
    })
}

#[test]
fn folders_come_move_and_go_without_a_scan_unless_a_link_was_made() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        count_links();
        let mut machine = Machine::new(&here);
        machine.turn(plant)?;
        type Edit = fn(&Path) -> io::Result<()>;
        let edits: [(Edit, _); 5] = [
            (|root| fs::create_dir_all(root.join("a/b")).and(fs::write(root.join("a/b/c"), "new")), (3, false)),
            (|root| fs::rename(root.join("src"), root.join("a/b/src")), (0, false)),
            (|root| fs::write(root.join("a/b/src/7"), "edited"), (6, false)),
            (|root| fs::write(root.join("lock"), "").and(fs::remove_file(root.join("lock"))), (0, false)),
            (
                |root| {
                    fs::create_dir(root.join("hidden"))?;
                    fs::hard_link(root.join("a/b/c"), root.join("hidden/alias"))?;
                    fs::write(root.join("hidden/alias"), "newer")?;
                    fs::remove_dir_all(root.join("hidden"))
                },
                (5, true),
            ),
        ];
        for (edit, expected) in edits {
            let captured = machine.turn(edit)?;
            assert_eq!((captured.read_bytes, captured.scanned), expected);
            assert_same(&machine.head().flatten(), &Machine::new(&here).capture(true)?.1.flatten(), "");
        }
        Ok(())
    })
}

/// Both are built in part from what the last capture remembered.
#[test]
fn a_large_folder_and_a_long_transcript_come_out_as_if_read_afresh() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        let (mut machine, mut random) = (Machine::new(&here), StdRng::seed_from_u64(0));
        fs::create_dir_all(&machine.native)?;
        let log = File::create(machine.native.join("log"))?;
        machine.turn(|root| plant(root).and(log.write_all_at(&noise(0, 3_000_000), 0)))?;
        for turn in 0..40 {
            machine.begin()?;
            for _ in 0..random.random_range(0..60) {
                let path = machine.workspace.join(format!("src/{}", random.random_range(0..2500)));
                if random.random() { fs::write(path, noise(turn, 9))? } else { _ = fs::remove_file(path) }
            }
            let length = log.metadata()?.len();
            match turn % 8 {
                3 => log.write_all_at(b"rewritten", random.random_range(0..length))?,
                6 => log.set_len(length - random.random_range(0..100_000))?,
                _ => log.write_all_at(&noise(turn, random.random_range(0..100_000)), length)?,
            }
            if turn % 5 == 0 {
                machine.capture(false)?;
            }
            assert_eq!(machine.commit()?.roots, Machine::new(&here).capture(true)?.0.roots, "turn {turn}");
        }
        Ok(())
    })
}

#[test]
fn a_write_through_mmap_survives_an_overflow_of_events() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        let mut machine = Machine::new(&here);
        machine.turn(plant)?;
        let before = machine.head().flatten();
        let captured = machine.turn(|root| {
            for number in 0..101_000 {
                File::create(root.join(number.to_string()))?;
                fs::remove_file(root.join(number.to_string()))?;
            }
            Mapping::new(&root.join("src/7")).map(|mapping| mapping.change())
        })?;
        assert_eq!((captured.scanned, captured.read_bytes), (true, 200_000));
        let path = Path::new("workspace/src/7");
        assert_ne!(machine.head().flatten()[path], before[path]);
        Ok(())
    })
}

#[test]
fn a_write_through_a_removed_name_is_captured_wherever_its_descriptor_waited() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        let mut machine = Machine::new(&here);
        let (file, alias) = (machine.workspace.join("file"), machine.workspace.join("alias"));
        for is_sent_away in [false, true] {
            machine.turn(|_| fs::write(&file, "old").and(fs::hard_link(&file, &alias)))?;
            machine.begin()?;
            let handle = OwnedFd::from(File::open(&alias)?);
            let kept = if is_sent_away { Err(InFlight::send(handle)?) } else { Ok(handle) };
            fs::remove_file(&alias)?;
            wait_for_tick();
            machine.commit()?;
            let before = machine.turn(|_| Ok(()))?.roots;
            let after =
                machine.turn(|_| Mapping::new(&reopened(&kept.or_else(InFlight::receive)?)).map(|it| it.change()))?;
            assert_ne!(after.roots, before, "sent away: {is_sent_away}");
        }
        Ok(())
    })
}

#[test]
fn transcripts_are_read_only_when_they_change() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        let mut machine = Machine::new(&here);
        let log = machine.native.join("log");
        fs::create_dir_all(&machine.native)?;
        let first = machine.turn(|_| fs::write(&log, "turn 1"))?;
        assert_eq!(machine.turn(|_| Ok(()))?.read_bytes, 0);
        assert_ne!(machine.turn(|_| Mapping::new(&log).map(|mapping| mapping.change()))?.roots, first.roots);
        Ok(())
    })
}

#[test]
fn a_mapping_that_outlives_its_turn_is_followed_to_its_last_write() -> Result<()> {
    with_mounts(TMPFS, follow_a_mapping)
}

/// Nothing at all reports the end of the mapping here.
#[test]
fn a_mapping_is_followed_with_no_watch_too() -> Result<()> {
    with_mounts(&format!("{TMPFS}; {WITHOUT_WATCHES}"), follow_a_mapping)
}

fn follow_a_mapping([here, _]: [PathBuf; 2]) -> Result<()> {
    let mut machine = Machine::new(&here);
    machine.turn(|root| fs::write(root.join("file"), "a"))?;
    machine.begin()?;
    let mapping = Mapping::new(&machine.workspace.join("file"))?;
    wait_for_tick();
    let first = machine.commit()?.roots;
    machine.begin()?;
    mapping.change();
    let second = machine.commit()?.roots;
    machine.begin()?;
    mapping.change();
    drop(mapping);
    assert!(first != second && second != machine.commit()?.roots);
    Ok(())
}

#[test]
fn a_process_that_cannot_be_inspected_forces_a_rehash_but_a_zombie_does_not() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        let mut machine = Machine::new(&here);
        machine.turn(plant)?;
        let mut zombie = std::process::Command::new("true").spawn()?;
        let exited = rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(rustix::process::WaitId::Pid(rustix::process::Pid::from_child(&zombie)), exited)?;
        // The shell that started this test has capabilities, and so is closed to it.
        for (process, read_bytes) in [(zombie.id(), 0), (std::os::unix::process::parent_id(), 200_000)] {
            machine.begin()?;
            assert_eq!(machine.disk.capture(&machine.native, &[process], false, &|_| Ok(()))?.read_bytes, read_bytes);
        }
        assert_eq!(machine.turn(|_| Ok(()))?.read_bytes, 200_000);
        assert_eq!(machine.turn(|_| Ok(()))?.read_bytes, 0);
        zombie.wait()?;
        Ok(())
    })
}

#[test]
fn a_change_between_turns_makes_the_sandbox_stale() -> Result<()> {
    with_mounts(TMPFS, |[here, there]| {
        let mut machine = Machine::new(&here);
        fs::create_dir_all(machine.home.join(".cache"))?;
        fs::create_dir_all(&machine.native)?;
        fs::write(machine.native.join("log"), "turn 1")?;
        machine.turn(|root| {
            fs::write(root.join("file"), "text")?;
            fs::write(root.join("secret"), "text")?;
            fs::set_permissions(root.join("secret"), Permissions::from_mode(0o000))
        })?;
        fs::write(machine.home.join(".cache/anything"), "is excluded")?;
        machine.begin()?;
        assert_eq!(machine.commit()?.roots, machine.head().roots);

        let changes: [fn(&Machine) -> io::Result<()>; 5] = [
            |machine| Mapping::new(&machine.workspace.join("file")).map(|mapping| mapping.change()),
            |machine| fs::set_permissions(machine.workspace.join("file"), Permissions::from_mode(0o700)),
            |machine| fs::remove_file(machine.workspace.join("secret")),
            |machine| fs::write(machine.home.join("new"), ""),
            |machine| fs::write(machine.native.join("log"), "turn 2"),
        ];
        for change in changes {
            let mut copy = Machine::restored(&there, machine.head())?;
            copy.begin()?;
            change(&copy)?;
            assert_eq!(reason(copy.begin()), Some(Reason::SandboxStale));
            assert_eq!(reason(copy.begin()), Some(Reason::SandboxStale));
        }

        fs::write(machine.workspace.join("file"), "never committed")?;
        machine.capture(false)?;
        assert_eq!(reason(machine.begin()), Some(Reason::SandboxStale));
        assert_eq!(
            reason(Machine { head: machine.head.clone(), ..Machine::new(&there) }.begin()),
            Some(Reason::SandboxStale)
        );
        Ok(())
    })
}

#[test]
fn transcripts_get_fresh_times_and_still_count_as_the_base() -> Result<()> {
    with_mounts(TMPFS, |[here, there]| {
        let mut machine = Machine::new(&here);
        fs::create_dir_all(&machine.native)?;
        fs::write(machine.native.join("log"), "turn 1")?;
        File::open(machine.native.join("log"))?.set_modified(SystemTime::UNIX_EPOCH)?;
        let roots = machine.turn(|_| Ok(()))?.roots;

        let mut copy = Machine::restored(&there, machine.head())?;
        assert!(copy.native.join("log").metadata()?.mtime() > 1_000_000_000);
        assert_eq!(copy.turn(|_| Ok(()))?.roots, roots);
        Ok(())
    })
}

#[test]
fn sockets_are_listed_for_as_long_as_they_exist() -> Result<()> {
    with_mounts(TMPFS, |[here, _]| {
        let mut machine = Machine::new(&here);
        fs::create_dir(machine.workspace.join("run"))?;
        // Relative, since a socket's path must be short.
        UnixListener::bind("a/workspace/run/db.sock")?;
        UnixListener::bind("a/home/agent.sock")?;
        for _ in 0..2 {
            let captured = machine.turn(|root| fs::write(root.join("run/pid"), "1"))?;
            assert_eq!(captured.skipped_paths, [&b"run/db.sock"[..], b"~/agent.sock"]);
        }
        assert_eq!(machine.turn(|root| fs::remove_file(root.join("run/db.sock")))?.skipped_paths, [b"~/agent.sock"]);
        Ok(())
    })
}

fn nest(top: OwnedFd, levels: usize) -> io::Result<OwnedFd> {
    (0..levels).try_fold(top, |folder, _| {
        mkdirat(&folder, "deeper", Mode::RWXU)?;
        Ok(openat(&folder, "deeper", OFlags::DIRECTORY, Mode::empty())?)
    })
}

#[test]
fn thousands_of_levels_are_kept_and_more_than_the_format_holds_are_refused() -> Result<()> {
    with_mounts(TMPFS, |[here, there]| {
        let mut machine = Machine::new(&here);
        let bottom = nest(File::open(&machine.workspace)?.into(), 4000)?;
        rustix::io::write(openat(&bottom, "file", OFlags::CREATE | OFlags::WRONLY, Mode::RWXU)?, b"deep")?;
        rustix::fs::linkat(&bottom, "file", &bottom, "link", rustix::fs::AtFlags::empty())?;
        let roots = machine.turn(|_| Ok(()))?.roots;
        assert_eq!(Machine::restored(&there, machine.head())?.capture(true)?.0.roots.workspace, roots.workspace);

        assert_eq!(reason(machine.turn(|_| nest(bottom, 100).map(drop))), Some(Reason::CheckpointTooLarge));
        Ok(())
    })
}

#[test]
fn a_restore_refuses_damage_and_names_the_setting_when_it_does_not_fit() -> Result<()> {
    with_mounts(&format!("{TMPFS}; [ $root = a/workspace ] || mount -o remount,size=1m $root"), |[here, there]| {
        let mut machine = Machine::new(&here);
        machine.turn(|root| fs::write(root.join("file"), noise(1, 500_000)))?;
        let (head, objects) = (machine.head(), machine.head().in_restore_order());
        let restore = |objects: Vec<_>| {
            let mut copy = Machine::new(&there);
            copy.disk.restore(&copy.native, &head.roots, [objects].into_iter()).map_err(|failure| failure.reason)
        };
        let chunk = objects.iter().position(|object| object.kind == Kind::Chunk).unwrap();
        assert_eq!(restore([&objects[..], &objects[chunk..]].concat()), Ok(()));
        assert_same(&Machine::new(&there).capture(true)?.1.flatten(), &head.flatten(), "with every chunk sent twice");
        assert_eq!(restore(objects[..objects.len() - 1].to_vec()), Err(Reason::ObjectMissing));
        assert_eq!(restore(objects[chunk..].to_vec()), Err(Reason::CheckpointInvalid));
        for at in [chunk - 1, chunk] {
            let mut damaged = objects.clone();
            damaged[at].payload = damaged[at].payload.iter().map(|byte| byte ^ 1).collect();
            assert_eq!(restore(damaged), Err(Reason::ObjectDamaged));
        }

        machine.turn(|root| fs::write(root.join("file"), noise(1, 2_000_000)))?;
        let failure = Machine::restored(&there, machine.head()).err().unwrap().downcast::<Failure>()?;
        assert!(failure.reason == Reason::WorkspaceFull && failure.message.contains("workspace_size"), "{failure}");
        Ok(())
    })
}

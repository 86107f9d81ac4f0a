//! Machines whose roots are overlays of a layer, mounted as the Docker provider has them mounted.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use cairn_shared::Reason;
use cairn_shared::format::Object;
use cairn_tests::files::assert_same;

use super::edits::Mapping;
use super::machine::{Checkpoint, Machine, count_links};
use super::mounts::as_root;
use super::{plant, reason};

const SECRET: &str = "secret";
/// Each makes the folder `upper` what it is in a sandbox with that `storage`.
pub const UPPER_IN_MEMORY: &str = "mount -t tmpfs tmpfs upper";
pub const UPPER_ON_DISK: &str = "true";
const OPTIONS: &str = "redirect_dir=on,index=on,xino=on,metacopy=off";

fn shell(folder: &Path, script: &str) -> Result<()> {
    let output = Command::new("bash").args(["-ec", script]).current_dir(folder).output()?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Gives the machine in `folder` a new layer.
pub fn fill(folder: &Path, checkpoint: &Checkpoint) -> Result<()> {
    shell(folder, "umount -lq workspace home || true; rm -rf layer; mkdir layer")?;
    let checkpoint = checkpoint.without_transcripts();
    let objects = checkpoint.in_restore_order();
    let batches = objects.chunks(7).map(<[Object]>::to_vec);
    Ok(Machine::new(folder).disk.fill_layer(&folder.join("layer"), SECRET, &checkpoint.roots, batches)?)
}

/// A machine with new overlays of its layer.
pub fn open(folder: &Path, upper: &str) -> Result<Machine> {
    open_with(folder, upper, OPTIONS)
}

fn open_with(folder: &Path, upper: &str, options: &str) -> Result<Machine> {
    let script = format!(
        "umount -lq workspace home upper || true; rm -rf upper; mkdir upper; {upper}
        for root in workspace home; do
            mkdir -p upper/$root/{{upper,work}}; top=$PWD/upper/$root
            mount -t overlay -o lowerdir=layer/locked/files/$root,upperdir=$top/upper,workdir=$top/work,{options} - $root
        done"
    );
    shell(folder, &script)?;
    let mut machine = Machine::new(folder);
    machine.disk.open_layer(&folder.join("layer"), SECRET)?;
    Ok(machine)
}

fn planted(folder: &Path) -> Result<Machine> {
    let mut machine = Machine::new(folder);
    machine.turn(|root| plant(root).and(fs::hard_link(root.join("src/1"), root.join("twin"))))?;
    Ok(machine)
}

#[test]
fn a_layer_is_neither_read_nor_sent_again() -> Result<()> {
    as_root(|[here, there]| {
        count_links();
        let mut first = planted(&here)?;
        fill(&there, &first.head())?;
        first.turn(|root| fs::write(root.join("src/7"), "edited"))?;
        for upper in [UPPER_IN_MEMORY, UPPER_ON_DISK] {
            let mut machine = open(&there, upper)?.changed_to(first.head())?;
            // The listing of the one folder that differs, and none of its 200,000 bytes of files.
            assert!(machine.sent_bytes < 80_000, "{}", machine.sent_bytes);
            let idle = machine.turn(|_| Ok(()))?;
            assert_eq!((idle.read_bytes, idle.scanned, idle.is_layered, machine.sent_bytes), (0, false, true, 0));
            let moved = machine.turn(|root| fs::rename(root.join("src"), root.join("moved")))?;
            assert_eq!((moved.read_bytes, moved.scanned), (0, false));

            // Each copies a file up, which must neither part its names nor hide the write.
            machine.turn(|root| Mapping::new(&root.join("twin")).map(|mapping| mapping.change()))?;
            machine.turn(|root| fs::hard_link(root.join("moved/2"), root.join("new")))?;
            machine.turn(|root| fs::write(root.join("new"), "through the new name"))?;
            assert_eq!(fs::read(machine.workspace.join("twin"))?, fs::read(machine.workspace.join("moved/1"))?);
            assert_eq!(fs::read(machine.workspace.join("moved/2"))?, b"through the new name");
            assert_same(&machine.head().flatten(), &Machine::new(&there).capture(true)?.1.flatten(), upper);
        }
        Ok(())
    })
}

#[test]
fn a_layer_that_was_touched_or_is_mounted_amiss_is_refused() -> Result<()> {
    as_root(|[here, there]: [PathBuf; 2]| {
        let head = planted(&here)?.head();
        for damage in [
            "touch -r workspace/src/7 time; printf x | dd of=workspace/src/7 conv=notrunc; touch -r time workspace/src/7",
            "rm workspace/src/7",
            "touch workspace/src/new",
            "touch home/new",
            "chmod 600 workspace/twin",
            "rm -r workspace/src; ln -s / workspace/src",
            "rm index",
            "truncate --size=-2000 index",
            "printf damage | dd of=index conv=notrunc bs=1 seek=9000",
        ] {
            fill(&there, &head)?;
            shell(&there.join("layer").join(SECRET), damage)?;
            assert_eq!(reason(open(&there, UPPER_IN_MEMORY)), Some(Reason::SandboxStale), "{damage}");
        }
        fill(&there, &head)?;
        for option in ["redirect_dir", "index", "xino"] {
            let options = OPTIONS.replace(&format!("{option}=on"), &format!("{option}=off"));
            assert_eq!(reason(open_with(&there, UPPER_IN_MEMORY, &options)), Some(Reason::SandboxStale), "{option}");
        }
        open(&there, UPPER_IN_MEMORY).map(drop)
    })
}

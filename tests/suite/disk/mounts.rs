//! Runs a test again in namespaces of its own, with roots mounted as in a sandbox and with no privilege over files.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

const FOLDER_VARIABLE: &str = "CAIRN_TEST_MOUNTS";

/// Each is a shell command that is run for every root, which it knows as `$root`.
pub const TMPFS: &str = "mount -t tmpfs -o strictatime,size=64m tmpfs $root";
pub const TMPFS_WITHOUT_ATIME: &str = "mount -t tmpfs -o noatime tmpfs $root";
pub const VOLUMES: &str = "mount --bind $root $root";
pub const PLAIN_FOLDERS: &str = "true";
/// The limit is that of the test's own user namespace.
pub const WITHOUT_WATCHES: &str = "echo 0 > /proc/sys/user/max_inotify_watches";

/// `test` gets two machines' worth of roots.
pub fn with_mounts(mount: &str, test: impl FnOnce([PathBuf; 2]) -> Result<()>) -> Result<()> {
    let script = format!(
        r#"set -e
        for root in {{a,b}}/{{workspace,home,state}}; do mkdir -p $root; {mount}; done
        trap 'chmod -R u+rwx .' EXIT
        setpriv --bounding-set=-all --inh-caps=-all "$@""#
    );
    run_again(&["unshare", "--map-root-user", "--mount"], &script, test)
}

/// For a test that mounts overlays, whose options only the real root can set. The test's own thread has no privilege
/// over files, and the commands that it runs do.
pub fn as_root(test: impl FnOnce([PathBuf; 2]) -> Result<()>) -> Result<()> {
    let script = r#"mkdir -p {a,b}/{workspace,home,state}
        unshare --mount "$@"; status=$?; rm -rf ./*; exit $status"#;
    let sudo = ["sudo", "--non-interactive", "--preserve-env"];
    run_again(if rustix::process::geteuid().is_root() { &["env"] } else { &sudo }, script, |folders| {
        set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..capabilities(None)? })?;
        test(folders)
    })
}

fn run_again(wrapper: &[&str], script: &str, test: impl FnOnce([PathBuf; 2]) -> Result<()>) -> Result<()> {
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE) {
        return test(["a", "b"].map(|machine| PathBuf::from(&folder).join(machine)));
    }
    // Not in /tmp, which may be a tmpfs.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let output = Command::new(wrapper[0])
        .args(&wrapper[1..])
        .args(["bash", "-c", script, "bash"])
        .arg(std::env::current_exe()?)
        .args(["--exact", std::thread::current().name().unwrap_or_default()])
        .env(FOLDER_VARIABLE, folder.path())
        .current_dir(folder.path())
        .output()?;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
    Ok(())
}

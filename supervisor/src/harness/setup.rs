//! Runs an agent's set-up script as a turn of the shell harness. Its secrets must reach neither the log, which every user
//! can read, nor the files, which become the base of every session.

use std::sync::{Arc, Mutex};

use cairn_shared::proto::supervisor::v1::Setup;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason, mask};

use super::shell::{MESSAGE_ID, whole_characters};
use crate::checkpoint::{Disk, Findings};
use crate::events::Events;
use crate::job::blocking;
use crate::layout;
use crate::process::{Environment, Reaper, Tail, tree};

/// How many paths a message names.
const NAMED_PATHS: usize = 10;

pub async fn run(
    reaper: &Reaper,
    environment: &Environment,
    script: &str,
    setup: &Setup,
    events: &Events,
) -> Result<(), Failure> {
    let revision = setup.revision.clone().unwrap_or_default();
    let spawn = async {
        let (wrapper, script) =
            (layout::generate("setup.sh", include_str!("setup.sh")).await?, layout::generate("setup", script).await?);
        let [commit, branch] = [&revision.commit, &revision.branch].map(AsRef::as_ref);
        reaper.spawn(&["bash".as_ref(), wrapper.as_os_str(), script.as_os_str(), commit, branch], environment)
    };
    let mut child =
        spawn.await.map_err(|error| Reason::HarnessFailed.because(format!("cannot start bash: {error}")))?;
    drop(child.stdin);

    let (secrets, mut doubtful, mut pending, mut tail) = (forms(setup), Vec::new(), Vec::new(), Tail::default());
    loop {
        let is_last = child.stdout.read().await.map(|bytes| doubtful.extend_from_slice(bytes)).is_none();
        pending.extend(if is_last { std::mem::take(&mut doubtful) } else { mask::release(&secrets, &mut doubtful) });
        let whole = if is_last { pending.len() } else { whole_characters(&pending) };
        events.text(MESSAGE_ID, &String::from_utf8_lossy(&pending[..whole])).await;
        tail.push(pending.drain(..whole).as_slice());
        if is_last {
            break;
        }
    }
    match child.exit.await {
        exit if exit.is_success() => Ok(()),
        exit => {
            let last_line = tail.text().lines().next_back().map(|line| format!(": {line}")).unwrap_or_default();
            Err(Reason::ScriptFailed.because(format!("the set-up script {exit}{last_line}")))
        }
    }
}

/// Kills what the script left running, and fails if the files have a secret.
pub async fn inspect(disk: &Arc<Mutex<Disk>>, setup: &Setup, events: &Events) -> Result<(), Failure> {
    let (disk, secrets) = (disk.clone(), setup.secrets.clone());
    let Findings { leaks, mut excluded } = blocking(move || {
        tree::kill_all().map_err(Failure::internal)?;
        lock(&disk).search(&secrets)
    })
    .await?;
    // A secret may be in a file's name.
    let list = |lines: &[String]| {
        let mut text = format!("{}\n", lines[..lines.len().min(NAMED_PATHS)].join(", ")).into_bytes();
        String::from_utf8_lossy(&mask::release(&forms(setup), &mut text)).trim_end().to_owned()
    };
    excluded.retain(|path| *path != format!("{}/.cache", layout::HOME));
    if !excluded.is_empty() {
        events.status(&format!("sessions will not get what the agent's `exclude` matches: {}", list(&excluded))).await;
    }
    if leaks.is_empty() {
        return Ok(());
    }
    Err(Reason::ScriptFailed.because(format!(
        "the set-up script left {}, where every session could read it; have the script remove it, or write it in /tmp",
        list(&leaks)
    )))
}

fn forms(setup: &Setup) -> Vec<Vec<u8>> {
    setup.secrets.iter().flat_map(|secret| secret.forms.clone()).collect()
}

//! A workspace as a git repository on a server, and the deployments that work on it.

use std::path::PathBuf;
use std::time::Duration;

use cairn_tests::git::GitServer;
use cairn_tests::rig::{Rig, Setup, build_image, until};

use crate::cases::Workspace;
use crate::{peers, prepared};

/// What the log says of a spare that is ready on a layer.
pub const SPARE_ON_LAYER: &str = r#""has_layer":true"#;
const REPOSITORY: &str = "project.git";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Today,
    Released,
}

impl Version {
    /// The defaults, on Postgres.
    pub async fn setup(self) -> Setup {
        let setup = Setup::postgres().config("lease = '15s'").with_metrics();
        if self == Self::Today {
            return setup.env("CAIRN_LOG", "cairn=info,cairn::engine::spares=debug");
        }
        let folder = std::env::var_os("CAIRN_TEST_RELEASE").expect("run this with `make bench`");
        let cairn = PathBuf::from(folder).join("cairn");
        setup.every_agent(&format!("image = '{}'", build_image(&cairn).await)).program(cairn)
    }

    pub fn name(self, case: &str) -> String {
        if self == Self::Today { case.to_owned() } else { format!("{case}, released") }
    }
}

pub struct Project {
    server: GitServer,
    file: &'static str,
}

impl Project {
    pub async fn serve(workspace: &Workspace) -> Self {
        let server = GitServer::start(None, None).await;
        let (source, served) = (prepared(&format!("{}.git", workspace.name)), server.folder(REPOSITORY));
        peers::shell(&format!("git clone --quiet --bare '{}' '{}'", source.display(), served.display())).await;
        Self { server, file: workspace.file }
    }

    /// Adds a commit that changes one file.
    pub async fn push(&self) {
        let script = format!(
            "cd '{}'; export GIT_INDEX_FILE=index; git read-tree trunk
            blob=$({{ git show trunk:{file}; echo $RANDOM; }} | git hash-object -w --stdin)
            git update-index --cacheinfo 100644,$blob,{file}
            git update-ref refs/heads/trunk $(git -c user.name=Bench -c user.email=bench@example.invalid \
                commit-tree -p trunk -m Edit $(git write-tree))",
            self.server.folder(REPOSITORY).display(),
            file = self.file
        );
        peers::shell(&format!("set -e; {script}")).await;
    }

    pub fn configure(&self, setup: Setup) -> Setup {
        setup.every_agent(&format!("repository.url = '{}'", self.server.url(REPOSITORY)))
    }

    /// A deployment in which `agent` has an environment that is built, and has its layer.
    pub async fn with_environment(&self, setup: Setup, agent: &str, spare: usize) -> Rig {
        let settings = format!("[agents.{agent}]\nsetup = 'python3 -m venv .venv'\nspare = {spare}");
        let rig = self.configure(setup).config(&settings).start().await;
        rig.cli_ok(&["environment", "build", agent]).await;
        rig.until_logged("a layer is ready", 1).await;
        rig.until_logged(SPARE_ON_LAYER, spare).await;
        rig
    }
}

/// Waits until there are no more sandboxes than this, and the machine has finished with what was last asked of it.
pub async fn until_quiet(rig: &Rig, sandboxes: usize) {
    until("the sandboxes to go", async || rig.containers().await.len() <= sandboxes).await;
    let is_idle = async || {
        let before = busy_ticks();
        tokio::time::sleep(Duration::from_millis(400)).await;
        busy_ticks() - before < 8
    };
    until("the machine to be idle", is_idle).await;
}

/// The hundredths of a second that the cores have spent working, or waiting for a disk.
fn busy_ticks() -> u64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).take(7).map(|field| field.parse().unwrap()).collect();
    ticks.iter().sum::<u64>() - ticks[3]
}

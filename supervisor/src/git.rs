//! Git in the sandbox: its configuration, and a session's first checkout.

use std::fmt::Write;
use std::path::PathBuf;

use cairn_shared::proto::supervisor::v1::Checkout;
use cairn_shared::{Failure, Reason, gateway};

use crate::layout;
use crate::process::{Environment, Reaper};

/// Git would otherwise put each new object in place with a hard link, after which a capture has to scan.
const DEFAULTS: &str = "\
[core]\ncreateObject = rename\n\
[user]\nname = Cairn agent\nemail = agent@cairn.invalid\n\
[init]\ndefaultBranch = main\n\
[include]\npath = /etc/gitconfig\n";
/// A restored file has another inode and change time than git's index records, so git would hash every one. With this
/// variable and value it compares only sizes and modification times, which misses a file that is swapped for one with the
/// same. So only the harness has it, for its own `git status`, and the agent's commands do not.
pub const QUICK_STATUS: (&str, &str) = ("GIT_CONFIG_PARAMETERS", "'core.checkStat=minimal' 'core.trustctime=false'");
/// Fetches are retried because one in progress loses its connection when another replica takes over the session.
const FETCH_ATTEMPTS: usize = 3;

/// Writes git's system-level configuration, which sends the repository's traffic to the gateway. The agent's global and
/// per-repository configuration override it.
pub async fn configure(gateway_url: &str, repository_url: &str) -> Result<PathBuf, Failure> {
    let mut config = DEFAULTS.to_owned();
    if !repository_url.is_empty() {
        let mut rewrite =
            |from: &str, to: &str| _ = writeln!(config, "[url {}]\ninsteadOf = {}", quote(to), quote(from));
        let url = repository_url.trim_end_matches('/');
        let url = url.strip_suffix(".git").unwrap_or(url);
        for spelling in [url.to_owned(), format!("{url}.git")] {
            rewrite(&spelling, &format!("{gateway_url}{}", gateway::GIT));
        }
        // `insteadOf` matches by prefix, so the rule for `.../app` would also rewrite `.../app-docs`. Git uses the
        // longest match, so map each longer name to itself.
        for next in ('a'..='z').chain('A'..='Z').chain('0'..='9').chain(['-', '_', '.']) {
            rewrite(&format!("{url}{next}"), &format!("{url}{next}"));
        }
    }
    let written = layout::generate("gitconfig", config).await;
    written.map_err(|error| Failure::internal(format!("cannot write git's configuration: {error}")))
}

fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', ""))
}

/// Checks out the session's revision as a clone would: on a branch that tracks the remote's, or with a detached head if
/// no branch was given. If the workspace is a base, its checkout is moved there, and untracked files stay.
pub async fn check_out(
    reaper: &Reaper,
    environment: &Environment,
    checkout: &Checkout,
    is_base: bool,
) -> Result<(), Failure> {
    let revision = checkout.pin.as_ref().ok_or_else(|| Failure::internal("the checkout names no revision"))?;
    let (url, branch, commit) = (revision.url.as_str(), revision.branch.as_str(), revision.commit.as_str());
    if !matches!(commit.len(), 40 | 64) || !commit.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Reason::RepositoryInvalid
            .because(format!("{commit:?} is not a full commit id; give all 40 or 64 hex digits")));
    }
    let mut git = Git { reaper, environment: environment.clone() };
    // Force English, because errors are recognised by their text. Leave Git LFS objects to `git lfs pull`, since
    // they may be far larger than the workspace.
    let variables = [("LC_ALL", "C"), ("GIT_LFS_SKIP_SMUDGE", "1"), QUICK_STATUS];
    git.environment.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let failed = |cause: String| {
        Reason::CheckoutFailed.because(format!("cannot check out {url}: {cause}; check the repository, then run again"))
    };

    if !is_base {
        let format = if commit.len() == 64 { "--object-format=sha256" } else { "--object-format=sha1" };
        git.run(&["init", "--quiet", format]).await.map_err(failed)?;
        git.run(&["config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"]).await.map_err(failed)?;
    }
    git.run(&["config", "--", "remote.origin.url", url]).await.map_err(failed)?;
    if !git.fetch_commit(commit, checkout.depth).await.map_err(failed)? {
        return Err(Reason::CommitNotFound.because(format!("{url} has no commit {commit}; check the id, and push it")));
    }
    // This looks only at the paths that differ. It refuses if a file of the set-up script's is in the way.
    if !is_base || git.run(&["read-tree", "-m", "-u", "HEAD", commit]).await.is_err() {
        git.run(&["checkout", "--quiet", "--force", "--detach", commit]).await.map_err(failed)?;
    }
    git.move_head(branch, commit).await.map_err(failed)
}

struct Git<'a> {
    reaper: &'a Reaper,
    environment: Environment,
}

impl Git<'_> {
    /// Fetches the commit. Returns `false` if the remote does not have it.
    async fn fetch_commit(&self, commit: &str, depth: u32) -> Result<bool, String> {
        let extent = if depth == 0 { "--tags".to_owned() } else { format!("--depth={depth}") };
        match self.fetch(&[&extent, "origin", commit]).await {
            Ok(()) => {}
            Err(cause) if cause.contains("not our ref") => return Ok(false),
            // An old server refuses to fetch a commit by id. Fetch every branch in full, and look for it there.
            Err(cause) if cause.contains("unadvertised object") => self.fetch(&["origin"]).await?,
            Err(cause) => return Err(cause),
        }
        Ok(self.run(&["cat-file", "-e", &format!("{commit}^{{commit}}")]).await.is_ok())
    }

    /// It leaves the files and the index alone.
    async fn move_head(&self, branch: &str, commit: &str) -> Result<(), String> {
        if branch.is_empty() {
            return self.run(&["update-ref", "--no-deref", "HEAD", commit]).await;
        }
        let (local, upstream) = (format!("refs/heads/{branch}"), format!("refs/remotes/origin/{branch}"));
        self.run(&["update-ref", &upstream, commit]).await?;
        self.run(&["update-ref", &local, commit]).await?;
        self.run(&["symbolic-ref", "HEAD", &local]).await?;
        self.run(&["branch", "--quiet", "--set-upstream-to", &upstream]).await
    }

    async fn fetch(&self, arguments: &[&str]) -> Result<(), String> {
        let command = [&["-c", "maintenance.auto=false", "-c", "gc.auto=0", "fetch", "--quiet"], arguments].concat();
        for _ in 1..FETCH_ATTEMPTS {
            if self.run(&command).await.is_ok() {
                return Ok(());
            }
        }
        self.run(&command).await
    }

    async fn run(&self, arguments: &[&str]) -> Result<(), String> {
        let child = self.reaper.spawn(&[&["git"], arguments].concat(), &self.environment);
        let child = child.map_err(|error| format!("cannot start git: {error}"))?;
        drop(child.stdin);
        let (exit, _, errors) = tokio::join!(child.exit, child.stdout.tail(), child.stderr.tail());
        if exit.is_success() { Ok(()) } else { Err(format!("git {exit}{}", errors.as_suffix())) }
    }
}

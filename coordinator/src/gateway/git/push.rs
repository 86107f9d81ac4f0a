//! Lets through one update of one branch, and refuses every other push with a reason that git shows.
//!
//! The commands that begin a push are read and checked here, and written afresh for the host. So the host never sees a
//! command that was read in another way. Only the pack after them is passed on as it came.

use std::io;
use std::sync::OnceLock;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio_util::io::{ReaderStream, StreamReader};

use super::Remote;
use super::refs::{packet, read_packet};
use crate::gateway::message::{self, Rejection, Request, Response};
use crate::model::repository::is_object_id;

/// Commands, and the commits at which a shallow clone's history ends.
const MAX_LINES: usize = 4096;
const MAX_LINE_BYTES: usize = 1024;
/// Push options and certificates are left out, since an option can make a host do more than move a branch.
const CAPABILITIES: [&str; 6] =
    ["report-status", "report-status-v2", "side-band-64k", "quiet", "object-format=sha1", "object-format=sha256"];
const RESULT_TYPE: &str = "application/x-git-receive-pack-result";

pub struct PushPermit {
    branch: String,
    default_branch: Option<String>,
    /// Where the branch must still be, which the host checks. `None` if it must not exist.
    old_commit: Option<String>,
    new_commit: OnceLock<String>,
}

#[derive(Default)]
struct Push {
    shallow: Vec<String>,
    commands: Vec<Command>,
    capabilities: Vec<String>,
}

struct Command {
    old: String,
    new: String,
    reference: String,
}

impl PushPermit {
    /// It allows nothing until [`Self::allow`] has named the commit.
    pub fn new(branch: String, default_branch: Option<String>, old_commit: Option<String>) -> Self {
        Self { branch, default_branch, old_commit, new_commit: OnceLock::new() }
    }

    pub fn allow(&self, commit: &str) {
        self.new_commit.get_or_init(|| commit.to_owned());
    }

    fn objection(&self, Command { old, new, reference }: &Command) -> Option<String> {
        let is_absent = |commit: &str| commit.bytes().all(|digit| digit == b'0');
        Some(match reference.strip_prefix("refs/heads/") {
            _ if is_absent(new) => "Cairn deletes nothing".to_owned(),
            None => "Cairn pushes a branch, and never a tag or any other ref".to_owned(),
            branch if branch == self.default_branch.as_deref() => "Cairn never pushes to the default branch".to_owned(),
            Some(branch) if branch != self.branch => format!("only {} is being published", self.branch),
            _ if self.old_commit.as_ref().map_or(!is_absent(old), |expected| expected != old) => {
                "somebody has pushed to the branch meanwhile".to_owned()
            }
            _ if self.new_commit.get() != Some(new) => "this is not the checkpoint's commit".to_owned(),
            _ => return None,
        })
    }
}

pub async fn forward(remote: &Remote, permit: &PushPermit, request: Request) -> Result<Response, Rejection> {
    let mut body = StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
    let malformed = || Rejection::new(StatusCode::BAD_REQUEST, "this is not a plain git push");
    let mut push = Push::default();
    while let Some(line) = read_packet(&mut body).await.map_err(|_| malformed())? {
        push.add(&line).ok_or_else(malformed)?;
    }
    match &push.commands[..] {
        // Before a large push, git sends an empty one to learn whether it needs a password.
        [] => Ok(message::whole(StatusCode::OK, RESULT_TYPE, "")),
        [command] if permit.objection(command).is_none() => {
            let Command { old, new, reference } = command;
            let shallow: String = push.shallow.iter().map(|commit| packet(&format!("shallow {commit}"))).collect();
            let command = packet(&format!("{old} {new} {reference}\0 {}", push.capabilities.join(" ")));
            let heading = stream::iter([Ok(Bytes::from(format!("{shallow}{command}0000")))]);
            super::pass_back(
                remote.receive_pack(reqwest::Body::wrap_stream(heading.chain(ReaderStream::new(body)))).await,
            )
        }
        _ => {
            // Git reads the answer only once it has sent the whole pack.
            let _ = tokio::io::copy(&mut body, &mut tokio::io::sink()).await;
            Ok(message::whole(StatusCode::OK, RESULT_TYPE, push.refusal(permit)))
        }
    }
}

impl Push {
    fn add(&mut self, line: &str) -> Option<()> {
        if line.len() > MAX_LINE_BYTES || self.shallow.len() + self.commands.len() >= MAX_LINES {
            return None;
        }
        let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        if self.commands.is_empty() {
            self.capabilities =
                capabilities.split(' ').filter(|word| CAPABILITIES.contains(word)).map(str::to_owned).collect();
        }
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", commit] if is_object_id(commit) => self.shallow.push(commit.to_owned()),
            [old, new, reference] if is_object_id(old) && is_object_id(new) => {
                self.commands.push(Command {
                    old: old.to_owned(),
                    new: new.to_owned(),
                    reference: reference.to_owned(),
                });
            }
            _ => return None,
        }
        Some(())
    }

    /// A report that rejects every command, which git prints as `[remote rejected]` with the reason.
    fn refusal(&self, permit: &PushPermit) -> String {
        let reject = |command: &Command| {
            let reason = permit.objection(command).unwrap_or_else(|| "a push may update only one branch".to_owned());
            packet(&format!("ng {} {reason}", command.reference))
        };
        let report =
            [packet("unpack ok")].into_iter().chain(self.commands.iter().map(reject)).chain(["0000".to_owned()]);
        if self.capabilities.iter().any(|name| name == "side-band-64k") {
            report.map(|line| format!("{:04x}\x01{line}", line.len() + 5)).chain(["0000".to_owned()]).collect()
        } else {
            report.collect()
        }
    }
}

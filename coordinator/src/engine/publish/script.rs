//! Runs `branch.sh` in a visit.

use std::time::{Duration, SystemTime};

use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Person, Target};
use crate::engine::Coordinator;
use crate::engine::visit::{Ended, FromVisitor, ToVisitor, Visit};

const SCRIPT: &str = include_str!("branch.sh");
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The most that is kept of the script's output, and of its errors.
const OUTPUT_BYTES: usize = 64 * KIB;
const SHOWN_ERROR_LINES: usize = 12;

pub struct Finished {
    pub ended: Ended,
    pub output: Vec<u8>,
    errors: Vec<u8>,
}

/// The script's command line. It takes `variables` beside those that come from `target`.
pub fn command(target: &Target, author: &Person, variables: &[(&str, &str)]) -> Vec<String> {
    // With a fixed date, the same checkpoint gives the same commit each time.
    let seconds =
        target.checkpoint.summary.created_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let (date, excluded) = (format!("@{seconds} +0000"), target.agent.exclude.join("\n"));
    let known = [
        ("url", &*target.revision.url),
        ("start", &target.revision.commit),
        ("branch", &target.branch),
        ("excluded", &excluded),
        ("GIT_AUTHOR_NAME", &author.name),
        ("GIT_AUTHOR_EMAIL", &author.email),
        ("GIT_AUTHOR_DATE", &date),
        ("GIT_COMMITTER_NAME", &author.name),
        ("GIT_COMMITTER_EMAIL", &author.email),
        ("GIT_COMMITTER_DATE", &date),
    ];
    let assignments = known.iter().chain(variables).map(|(name, value)| format!("{name}={value}"));
    // With `-p`, bash reads no file and no function that the image's environment names.
    ["/usr/bin/env".to_owned()]
        .into_iter()
        .chain(assignments)
        .chain(["/bin/bash", "-p", "-c", SCRIPT].map(str::to_owned))
        .collect()
}

/// If the script prints a line and waits, `consider` is given that line. An error from it ends the visit.
pub async fn run<F: Future<Output = Result<(), Failure>>>(
    coordinator: &Coordinator,
    visit: Visit,
    mut consider: Option<impl FnOnce(String) -> F>,
) -> Result<Finished, Failure> {
    let ((inputs, received), (outputs, mut produced)) = (mpsc::channel(1), mpsc::channel(2));
    let converse = async {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        while let Some(item) = produced.recv().await {
            match item {
                ToVisitor::Output(data) if output.len() < OUTPUT_BYTES => output.extend(data),
                ToVisitor::ErrorOutput(data) => {
                    errors.extend(data);
                    errors.drain(..errors.len().saturating_sub(OUTPUT_BYTES));
                }
                _ => {}
            }
            if let Some(consider) = consider.take_if(|_| output.ends_with(b"\n")) {
                consider(String::from_utf8_lossy(&output).trim().to_owned()).await?;
                let _ = inputs.send(FromVisitor::Input(b"\n".into())).await;
            }
        }
        Ok((output, errors))
    };
    let both = async {
        tokio::try_join!(Box::pin(visit.run(coordinator, ReceiverStream::new(received).map(Ok), outputs)), converse)
    };
    let too_slow = |_| Reason::PublishFailed.because("git did not finish within 30 minutes; try again");
    let (ended, (output, errors)) = tokio::time::timeout(TIMEOUT, both).await.map_err(too_slow)??;
    Ok(Finished { ended, output, errors })
}

impl Finished {
    /// A failure with git's own last words, unless the script succeeded.
    pub fn require_success(&self, what: &str) -> Result<(), Failure> {
        if self.ended.exit_code == 0 {
            return Ok(());
        }
        let errors = String::from_utf8_lossy(&self.errors);
        let lines: Vec<_> = errors.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        let last = lines[lines.len().saturating_sub(SHOWN_ERROR_LINES)..].join("\n");
        Err(Reason::PublishFailed.because(format!("cannot {what}: {last:.4000}")))
    }
}

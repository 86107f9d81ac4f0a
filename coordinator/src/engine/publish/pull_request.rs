//! Gives a published branch exactly one open pull request.
//!
//! The host is the record of whether there is one, so a crash leaves nothing to repair. Not every host refuses two that
//! are opened at the same moment, so a lock in the database lets one call for a session go ahead at a time.

use std::time::Duration;

use cairn_shared::{Failure, Reason};
use tokio::time::{sleep, timeout};

use super::{Target, fenced};
use crate::db::failpoint;
use crate::engine::Coordinator;
use crate::gateway::Rights;
use crate::gateway::forge::{Forge, NewPullRequest, PullRequest};
use crate::model::{Excerpt, Name};

const LOCK_TIMEOUT: Duration = Duration::from_secs(180);
const LOCK_POLL: Duration = Duration::from_millis(200);

/// `None` if the host has no API that Cairn knows. `title` may be empty.
pub async fn open_pull_request(
    coordinator: &Coordinator,
    target: &Target,
    base: &str,
    title: &str,
) -> Result<Option<PullRequest>, Failure> {
    let Some(forge) = Forge::find(&target.remote(coordinator, Rights::OpenPullRequests)?).await? else {
        return Ok(None);
    };
    let (db, session, lease, holder) =
        (&coordinator.db, target.checkpoint.session_id, coordinator.config().lease.0, Name::random());
    let acquire = async {
        while !db.lock_pull_requests(session, &holder, lease).await? {
            sleep(LOCK_POLL).await;
        }
        Ok::<_, Failure>(())
    };
    let busy = || Reason::ServerBusy.because("another call is opening the pull request; try again");
    timeout(LOCK_TIMEOUT, acquire).await.map_err(|_| busy())??;
    let renew = async {
        sleep(lease / 4).await;
        while db.lock_pull_requests(session, &holder, lease).await? {
            sleep(lease / 4).await;
        }
        Err(busy())
    };
    let opened = tokio::select! {
        opened = find_or_create(coordinator, &forge, target, base, title.trim()) => opened,
        lost = renew => lost,
    };
    let _ = db.lock_pull_requests(session, &holder, Duration::ZERO).await;
    opened.map(Some)
}

async fn find_or_create(
    coordinator: &Coordinator,
    forge: &Forge,
    target: &Target,
    base: &str,
    title: &str,
) -> Result<PullRequest, Failure> {
    let Target { checkpoint, branch, .. } = target;
    if let Some(open) = forge.open_pull_request(branch).await? {
        if !title.is_empty() {
            forge.rename(&open, title).await?;
        }
        return Ok(open);
    }
    let (db, name) = (&coordinator.db, &checkpoint.summary.name);
    let first_prompt = db.first_completed_run(checkpoint.session_id).await?.map(|run| run.prompt.text);
    let runs = target.latest_runs(coordinator, None).await?;
    let mut answers = runs.iter().filter_map(|run| Some(run.state.work()?.answer.text.clone()));
    let answer = answers.find(|answer| !answer.is_empty());
    let mut body = format!(
        "From the Cairn session `{}` of `{}`, first published at `{}`.",
        name.session,
        checkpoint.owner,
        name.short()
    );
    for (heading, text) in [("The task", &first_prompt), ("The agent's last answer", &answer)] {
        if let Some(text) = text.as_deref().map(str::trim).filter(|text| !text.is_empty()) {
            body += &format!("\n\n**{heading}**\n\n{}", fenced(&format!("{text:.8000}")));
        }
    }
    let usual_title =
        first_prompt.as_deref().map_or_else(|| format!("The work of {}", name.session), Excerpt::headline);
    let title = if title.is_empty() { &usual_title } else { title };
    failpoint::hit("before_pull_request").await?;
    let created = forge.create(NewPullRequest { branch, base, title, body: &body }).await?;
    failpoint::hit("after_pull_request").await?;
    Ok(created)
}

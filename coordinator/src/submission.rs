//! What a submission must pass before anything of it is written.

use cairn_shared::format::{Manifest, RepositoryPin};
use cairn_shared::limits::KIB;
use cairn_shared::proto::v1::{Repository, Submission};
use cairn_shared::{Failure, Reason, attachment};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::config::{Agent, Limits};
use crate::coordinator::Coordinator;
use crate::db::{NewRun, StoredRun, StoredSession};
use crate::name::Name;
use crate::{failpoint, repository, schema};

pub const DEFAULT_AGENT: &str = "claude";
const METADATA_PAIRS: usize = 64;
const METADATA_BYTES: usize = 16 * KIB;

/// Queues a run durably, or finds the one that this same submission made before.
pub async fn submit(coordinator: &Coordinator, owner: &Name, submission: Submission) -> Result<StoredRun, Failure> {
    let submission = normalize(submission)?;
    // Looked for first: a repeat must attach even if the session or the configuration has changed since.
    if let Some(name) = Name::parse_optional("runs", &submission.run_id)?
        && let Some(run) = coordinator.db.resubmitted(owner, &name, &digest(&submission)).await?
    {
        return Ok(run);
    }
    let new = resolve(coordinator, owner, submission).await?;
    if let Some(id) = &new.warm_sandbox {
        coordinator.sandboxes.expect_turn(id);
    }
    failpoint::hit("before_submit").await?;
    let run = coordinator.db.submit(&new, &coordinator.config.limits).await?;
    failpoint::hit("after_submit").await?;
    Ok(run)
}

/// Checks a submission, and fills in its names and its agent's settings.
pub async fn resolve(coordinator: &Coordinator, owner: &Name, submission: Submission) -> Result<NewRun, Failure> {
    check_content(&submission, &coordinator.config.limits)?;
    if !submission.output_schema.is_empty() {
        coordinator.schemas.check(&submission.output_schema).await?;
    }
    let session_name = Name::parse_optional("sessions", &submission.session)?;
    let session = match &session_name {
        Some(name) => coordinator.db.find_session(owner, name).await?,
        None => None,
    };
    let agent_name = Name::parse_optional("agents", &submission.agent)?
        .or(session.as_ref().map(|session| session.agent.clone()))
        .unwrap_or_else(|| Name::trusted(DEFAULT_AGENT.to_owned()));
    let agent = coordinator.config.agent(agent_name.as_str())?.clone();
    if let Some(session) = &session {
        require_same_harness(session, &agent)?;
    }
    let head = session.as_ref().and_then(|session| session.head.as_ref()).map(|head| &head.manifest);
    repository_for(&agent, submission.repository.as_ref(), head)?;
    Ok(NewRun {
        owner: owner.clone(),
        name: Name::parse_optional("runs", &submission.run_id)?.unwrap_or_else(Name::random),
        session: session_name.unwrap_or_else(Name::random),
        agent_name,
        agent,
        digest: digest(&submission),
        warm_sandbox: session.and_then(|session| session.warm_sandbox),
        submission,
    })
}

pub fn require_same_harness(session: &StoredSession, agent: &Agent) -> Result<(), Failure> {
    match session.head.as_ref().and_then(|head| head.harness()) {
        Some(harness) if harness != agent.harness() => Err(Reason::HarnessMismatch.because(format!(
            "session {name} is a {harness} conversation and cannot go on with {}; \
             `cairn fork {name} NEW --files-only --agent A` takes its files to another harness",
            agent.harness(),
            name = session.name,
        ))),
        _ => Ok(()),
    }
}

/// The session's pin, or what its first turn will pin. A workspace that began without a repository stays without.
pub fn repository_for(
    agent: &Agent,
    asked: Option<&Repository>,
    head: Option<&Manifest>,
) -> Result<Option<RepositoryPin>, Failure> {
    match head {
        Some(Manifest { repository: None, .. }) if asked.is_some() => Err(Reason::RepositoryPinned
            .because("the session's workspace did not start from a repository; start a new session to use one")),
        Some(Manifest { repository: None, .. }) => Ok(None),
        _ => repository::choose(agent, asked, head.and_then(|head| head.repository.as_ref())),
    }
}

fn check_prompt(prompt: &str, limits: &Limits) -> Result<(), Failure> {
    if prompt.trim().is_empty() {
        return Err(Reason::PromptEmpty.because("the prompt is empty; say what the agent should do"));
    }
    if prompt.len() > limits.prompt_size.as_usize() {
        return Err(Reason::PromptTooLarge.because(format!(
            "the prompt has {} bytes and limits.prompt_size is {}; put long text in the workspace instead",
            prompt.len(),
            limits.prompt_size
        )));
    }
    Ok(())
}

fn check_content(submission: &Submission, limits: &Limits) -> Result<(), Failure> {
    check_prompt(&submission.prompt, limits)?;
    attachment::validate(&submission.attachments, limits.for_attachments())?;
    let metadata_bytes: usize = submission.metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    if submission.metadata.len() > METADATA_PAIRS || metadata_bytes > METADATA_BYTES {
        return Err(Reason::InvalidArgument.because("metadata can have at most 64 pairs and 16 KiB; send less"));
    }
    Ok(())
}

/// Makes `sessions/a` and `a` the same request.
fn normalize(mut submission: Submission) -> Result<Submission, Failure> {
    let Submission { run_id, session, agent, .. } = &mut submission;
    for (collection, text) in [("runs", run_id), ("sessions", session), ("agents", agent)] {
        *text = Name::parse_optional(collection, text)?.map(|name| name.to_string()).unwrap_or_default();
    }
    submission.output_schema = schema::normalize(submission.output_schema);
    submission.repository.take_if(|repository| repository.encoded_len() == 0);
    Ok(submission)
}

fn digest(submission: &Submission) -> Vec<u8> {
    Sha256::digest(submission.encode_to_vec()).to_vec()
}

//! Everything in a turn that comes before the prompt: checking the files against the head, checking out the repository,
//! writing attachments and starting the harness. No model is called here, so the coordinator can retry any failure.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::attachment::{self, Attachment, AttachmentLimits};
use cairn_shared::format::Roots;
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::PrepareRequest;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};

use super::attachments;
use super::state::{RunningHarness, SandboxState};
use crate::failure::timed_out;
use crate::harness::{self, Harness, InstructionFiles, Launch, Prompt, project, transcript};
use crate::interaction::Channels;
use crate::job::blocking;
use crate::process::{Environment, tree};
use crate::{environment, git, layout, start_script};

const HARNESS_START_TIMEOUT: Duration = Duration::from_secs(120);
/// A checkout may take as long as the turn's timeout, or this long if that is shorter.
const MIN_CHECKOUT_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Prepared {
    pub running: RunningHarness,
    pub prompt: Prompt,
    pub timeout: Duration,
}

/// Checks the files against the head, and does the checkout if there is one.
pub async fn prepare_files(
    state: &SandboxState,
    request: &PrepareRequest,
) -> Result<(HarnessKind, Environment), Failure> {
    let settings = request.settings.as_ref().ok_or_else(|| Failure::internal("the turn has no settings"))?;
    let (kind, disk) = (settings.harness.parse()?, state.disk.clone());
    let base = request.base.clone().map(Roots::try_from).transpose()?;
    let (exclude, expected) = (request.exclude.clone(), request.conversation.clone());
    blocking(move || {
        lock(&disk).begin_turn(base.as_ref(), &exclude)?;
        layout::make_ready(kind).map_err(Failure::internal)?;
        expected.map_or(Ok(()), |conversation| transcript::require(kind, &conversation))
    })
    .await?;

    let environment = environment::for_agent(settings, state.gateway.url()).await?;
    if let Some(checkout) = &request.checkout {
        let checkout_timeout = Duration::from_millis(request.timeout_millis).max(MIN_CHECKOUT_TIMEOUT);
        let work = git::check_out(&state.reaper, &environment, checkout, request.base.is_some());
        tokio::time::timeout(checkout_timeout, work).await.map_err(|_| timed_out(checkout_timeout))??;
    }
    Ok((kind, environment))
}

pub async fn prepare(
    state: &SandboxState,
    mut request: PrepareRequest,
    channels: &Channels,
) -> Result<Prepared, Failure> {
    let attachments: Vec<Attachment> = request.attachments.drain(..).map(Into::into).collect();
    attachment::validate(&attachments, AttachmentLimits::CEILING)?;
    let (kind, environment) = prepare_files(state, &request).await?;
    let PrepareRequest { run, conversation, settings, .. } = request;
    let (settings, timeout) = (settings.unwrap_or_default(), Duration::from_millis(request.timeout_millis));

    // The agent's processes are still frozen, so they cannot swap a folder for a link while this writes.
    let (loads_project, asks, is_first) = (settings.project_settings, !settings.ask.is_empty(), conversation.is_none());
    let (attachments, instruction_files, remark) = blocking(move || {
        let workspace = Path::new(layout::WORKSPACE);
        let remark = if is_first { project::remark(kind, loads_project, asks) } else { None };
        Ok((attachments::stage(workspace, &run, attachments)?, InstructionFiles::inspect(kind, loads_project), remark))
    })
    .await?;
    if let Some(remark) = remark {
        channels.events.status(&remark).await;
    }
    let mode = request.mode.try_into()?;
    let prompt = Prompt { text: request.prompt, attachments, output_schema: request.output_schema, mode };
    state.client_tools.offer(&settings.client_tools, &channels.requests);

    let mut kept = lock(&state.idle_harness).take();
    let outdated =
        kept.take_if(|idle| !idle.is_reusable(&settings, &instruction_files, conversation.as_ref(), &prompt));
    // Kill an outdated harness before thawing, so that it cannot add anything to the transcript.
    let session = outdated.as_ref().and_then(|outdated| outdated.harness.unix_session());
    blocking(move || session.map_or(Ok(()), tree::kill_session).and(tree::thaw()).map_err(Failure::internal)).await?;

    if let Some(notice) = start_script::run_once(state, &settings.start, &environment).await {
        channels.events.status(&notice).await;
    }
    let running = match kept {
        Some(running) => RunningHarness { is_early: false, ..running },
        None => {
            let (reaper, gateway_url, output_schema) = (&state.reaper, state.gateway.url(), &prompt.output_schema);
            let launch = Launch { reaper, gateway_url, settings: &settings, environment, conversation, output_schema };
            RunningHarness { kind, harness: start(kind, launch).await?, settings, instruction_files, is_early: false }
        }
    };
    Ok(Prepared { running, prompt, timeout })
}

/// Starts the harness for a new conversation, which the sandbox's first turn uses if it has the same settings.
pub async fn start_early(state: Arc<SandboxState>, request: PrepareRequest) -> Result<(), Failure> {
    let PrepareRequest { base, exclude, settings, .. } = request;
    let (settings, base) = (settings.unwrap_or_default(), base.map(Roots::try_from).transpose()?);
    let (kind, disk, loads_project) = (settings.harness.parse()?, state.disk.clone(), settings.project_settings);
    let instruction_files = blocking(move || {
        lock(&disk).begin_early(base.as_ref(), &exclude)?;
        layout::make_ready(kind).map_err(Failure::internal)?;
        Ok(InstructionFiles::inspect(kind, loads_project))
    })
    .await?;
    let (reaper, gateway_url) = (&state.reaper, state.gateway.url());
    let environment = environment::for_agent(&settings, gateway_url).await?;
    let launch =
        Launch { reaper, gateway_url, settings: &settings, environment, conversation: None, output_schema: "" };
    let harness = start(kind, launch).await?;
    *lock(&state.idle_harness) = Some(RunningHarness { kind, harness, settings, instruction_files, is_early: true });
    Ok(())
}

async fn start(kind: HarnessKind, launch: Launch<'_>) -> Result<Box<dyn Harness>, Failure> {
    tokio::time::timeout(HARNESS_START_TIMEOUT, harness::start(kind, launch)).await.map_err(|_| {
        Reason::HarnessFailed.because(format!(
            "{kind} was not ready after {HARNESS_START_TIMEOUT:?}; check the image and the agent's mcp_servers"
        ))
    })?
}

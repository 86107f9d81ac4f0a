//! All of a turn that comes before the prompt. No model is called here.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use cairn_shared::attachment::{self, AttachmentLimits};
use cairn_shared::format::{Conversation, Roots};
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::{PrepareRequest, Settings};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};

use super::{Computer, attachments, environment, git, timed_out};
use crate::harness::{self, Harness, Launch, Prompt, transcript};
use crate::job::blocking;
use crate::layout;
use crate::process::tree;

const STARTUP_PATIENCE: Duration = Duration::from_secs(120);
/// A checkout gets as long as the turn, and at least this.
const CHECKOUT_PATIENCE: Duration = Duration::from_secs(600);

pub struct Prepared {
    pub running: RunningHarness,
    pub prompt: Prompt,
    pub timeout: Duration,
}

pub struct RunningHarness {
    pub kind: HarnessKind,
    pub harness: Box<dyn Harness>,
    settings: Settings,
    instruction_files: harness::InstructionFiles,
}

pub async fn prepare(computer: &Computer, request: PrepareRequest) -> Result<Prepared, Failure> {
    let PrepareRequest { run, base, conversation, settings, attachments, checkout, exclude, .. } = request;
    let settings = settings.ok_or_else(|| Failure::internal("the turn has no settings"))?;
    let kind: HarnessKind = settings.harness.parse()?;
    let timeout = Duration::from_millis(request.timeout_millis);
    attachment::validate(&attachments, AttachmentLimits::CEILING)?;

    let (disk, base, expected) = (computer.disk.clone(), base.map(Roots::try_from).transpose()?, conversation.clone());
    blocking(move || {
        lock(&disk).begin_turn(base.as_ref(), &exclude)?;
        fs::create_dir_all(layout::native_root(kind)).and(make_workspace_enterable()).map_err(Failure::internal)?;
        expected.map_or(Ok(()), |conversation| transcript::require(kind, &conversation))
    })
    .await?;

    let git_config = git::configure(computer.gateway.url(), &settings.repository_url).await?;
    let environment = environment::for_agent(&settings, computer.gateway.url(), &git_config);
    if let Some(checkout) = checkout {
        let patience = timeout.max(CHECKOUT_PATIENCE);
        let work = git::check_out(&computer.reaper, &environment, &checkout);
        tokio::time::timeout(patience, work).await.map_err(|_| timed_out(patience))??;
    }

    // The agent's processes are still frozen, so they cannot swap a folder for a link while this writes.
    let (attachments, instruction_files) = blocking(move || {
        let workspace = Path::new(layout::WORKSPACE);
        Ok((attachments::stage(workspace, &run, attachments)?, harness::InstructionFiles::inspect(workspace)))
    })
    .await?;
    let prompt = Prompt { text: request.prompt, attachments, output_schema: request.output_schema };

    let mut kept = lock(&computer.idle_harness).take();
    let dismissed = kept.take_if(|idle| !idle.suits(&settings, &instruction_files, conversation.as_ref(), &prompt));
    // A dismissed harness is killed while it is frozen, so that it adds nothing to the transcript.
    let session = dismissed.as_ref().and_then(|dismissed| dismissed.harness.session());
    blocking(move || session.map_or(Ok(()), tree::kill_session).and(tree::thaw()).map_err(Failure::internal)).await?;

    let running = match kept {
        Some(running) => running,
        None => {
            let launch = Launch {
                reaper: &computer.reaper,
                gateway_url: computer.gateway.url(),
                settings: &settings,
                environment,
                conversation,
                output_schema: &prompt.output_schema,
            };
            let harness =
                tokio::time::timeout(STARTUP_PATIENCE, harness::start(kind, launch)).await.map_err(|_| {
                    Reason::HarnessFailed.because(format!(
                        "{kind} was not ready after {STARTUP_PATIENCE:?}; check the image and the agent's mcp_servers"
                    ))
                })??;
            RunningHarness { kind, harness, settings, instruction_files }
        }
    };
    Ok(Prepared { running, prompt, timeout })
}

/// After a `chmod 0 .`, no later turn could even start.
fn make_workspace_enterable() -> io::Result<()> {
    match fs::metadata(layout::WORKSPACE)?.permissions().mode() {
        mode if mode & 0o100 == 0 => fs::set_permissions(layout::WORKSPACE, Permissions::from_mode(mode | 0o700)),
        _ => Ok(()),
    }
}

impl RunningHarness {
    /// Whether it would act just as a new one.
    fn suits(
        &self,
        settings: &Settings,
        instruction_files: &harness::InstructionFiles,
        conversation: Option<&Conversation>,
        prompt: &Prompt,
    ) -> bool {
        self.settings == *settings
            && self.instruction_files == *instruction_files
            && conversation.is_some_and(|wanted| wanted.native_id == self.harness.conversation().native_id)
            && self.harness.can_take(prompt)
    }
}

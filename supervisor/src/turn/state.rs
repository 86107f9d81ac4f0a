//! What a sandbox keeps from one turn to the next.

use std::sync::{Arc, Mutex, OnceLock};

use cairn_shared::Failure;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::Settings;
use cairn_shared::sync::lock;
use rustix::process::Pid;

use crate::checkpoint::Disk;
use crate::gateway::Gateway;
use crate::harness::{Harness, InstructionFiles, Prompt, transcript};
use crate::interaction::client_tools::ClientTools;
use crate::process::{Reaper, tree};

/// The parts of a sandbox that all of its turns share.
pub struct SandboxState {
    pub disk: Arc<Mutex<Disk>>,
    pub reaper: Reaper,
    pub gateway: Gateway,
    pub client_tools: ClientTools,
    /// The previous turn's harness, frozen, which the next turn reuses if it can.
    pub idle_harness: Mutex<Option<RunningHarness>>,
    /// The Unix session of the start script, once that has been started.
    pub start_session: OnceLock<Pid>,
}

impl SandboxState {
    /// Kills a harness that was started before its turn, because the files that it has seen will change. It blocks.
    pub fn end_early_harness(&self) -> Result<(), Failure> {
        let early = lock(&self.idle_harness).take();
        early.map_or(Ok(()), |_| tree::kill_all().map_err(Failure::internal))
    }
}

/// A harness, with the settings and instruction files that it was started with.
pub struct RunningHarness {
    pub kind: HarnessKind,
    pub harness: Box<dyn Harness>,
    pub settings: Settings,
    pub instruction_files: InstructionFiles,
    /// Whether it was started before its turn, and so has a conversation that has not begun.
    pub is_early: bool,
}

impl RunningHarness {
    /// Whether this harness would handle the next turn exactly as a newly started one would.
    pub fn is_reusable(
        &self,
        settings: &Settings,
        instruction_files: &InstructionFiles,
        conversation: Option<&Conversation>,
        prompt: &Prompt,
    ) -> bool {
        self.settings == *settings
            && self.instruction_files == *instruction_files
            && conversation.map_or(self.is_early, |wanted| wanted.native_id == self.harness.conversation().native_id)
            && self.harness.can_take(prompt)
    }

    /// After the harness was killed: its conversation, if the transcript holds part of the turn and is not torn.
    pub async fn resumable_conversation(self) -> Option<Conversation> {
        let (marker, conversation) = (self.harness.salvage_marker()?, self.harness.conversation());
        transcript::holds(self.kind, &conversation, marker, 0).await.then_some(conversation)
    }
}

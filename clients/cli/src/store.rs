//! `cairn check` and `cairn gc`.

use cairn_client::v1::check_store_response::Item;
use cairn_client::v1::{CheckStoreRequest, CheckSummary, CollectGarbageRequest, Damage};
use cairn_client::{Client, required};
use cairn_shared::Reason;

use super::text::{self, count};
use crate::error::{Error, Result};
use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Prove that every kept checkpoint is whole; exits 1 if one is not
    Check {
        /// Read and hash every byte, not just the structure
        #[arg(long)]
        read_data: bool,
    },
    /// Collect the store's garbage now; the server also does so by itself
    Gc {
        /// Report what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

impl Command {
    pub async fn run(self, client: &Client, output: Output) -> Result {
        match self {
            Self::Check { read_data } => check(client, output, CheckStoreRequest { read_data }).await,
            Self::Gc { dry_run } => collect(client, output, CollectGarbageRequest { dry_run }).await,
        }
    }
}

async fn check(client: &Client, output: Output, request: CheckStoreRequest) -> Result {
    let mut replies = client.store().check_store(request).await?.into_inner();
    let mut summary = None;
    while let Some(reply) = replies.message().await? {
        let printed = match &reply.item {
            _ if output.json => output.message(&reply),
            Some(Item::Damage(damage)) => output.line(describe_damage(damage)),
            Some(Item::Summary(summary)) => output.line(describe_summary(summary)),
            None => Ok(()),
        };
        // Read on after stdout is closed, so that `cairn check | head` still exits 1 for a damaged store.
        if !matches!(printed, Err(Error::PipeClosed)) {
            printed?;
        }
        if let Some(Item::Summary(last)) = reply.item {
            summary = Some(last);
        }
    }
    match required(summary)?.damaged_checkpoints {
        0 => Ok(()),
        damaged => {
            let remedy = "put the packs back from a backup, or rewind each session to an intact turn";
            let message = format!("{} cannot be restored; {remedy}", count(damaged, "checkpoint"));
            Err(Reason::ObjectDamaged.because(message).into())
        }
    }
}

fn describe_damage(damage: &Damage) -> String {
    let Damage { owner, checkpoint, reason, message } = damage;
    text::one_line(&format!("damaged: {} of {owner}: {message} ({reason})", text::reference(checkpoint)))
}

fn describe_summary(summary: &CheckSummary) -> String {
    format!(
        "checked {}, {} damaged; they hold {} in {} and {}",
        count(summary.checkpoints, "checkpoint"),
        summary.damaged_checkpoints,
        text::size(summary.live_bytes),
        count(summary.objects, "object"),
        count(summary.packs, "pack"),
    )
}

async fn collect(client: &Client, output: Output, request: CollectGarbageRequest) -> Result {
    let report = client.store().collect_garbage(request).await?.into_inner();
    if output.json {
        return output.message(&report);
    }
    let (drop, delete) = if request.dry_run { ("would drop", "would delete") } else { ("dropped", "deleted") };
    let (objects, packs) = (count(report.dropped_objects, "object"), count(report.dropped_packs, "pack"));
    output.line(format_args!("{drop} {objects} and {packs}, {} of them by repacking", report.repacked_packs))?;
    let (packs, size) = (count(report.deleted_packs, "pack"), text::size(report.deleted_bytes));
    output.line(format_args!("{delete} {packs} ({size}) whose gc_delay has passed"))?;
    if report.busy_lineages > 0 {
        output.note(format_args!("left {} in use for next time", count(report.busy_lineages, "lineage")));
    }
    if report.damaged_lineages > 0 {
        output
            .note(format_args!("left {} alone; see `cairn check`", count(report.damaged_lineages, "damaged lineage")));
    }
    Ok(())
}

//! `SessionService.ImportSession`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Manifest, Origin};
use cairn_shared::proto::v1::import_session_request::Part;
use cairn_shared::proto::v1::{ImportSessionRequest, ImportSessionResponse, Repository};
use cairn_shared::{Failure, Reason, exclusion};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::io::StreamReader;
use tonic::Streaming;

use super::{Api, Caller, messages};
use crate::db::{NewCheckpoint, NewSession};
use crate::engine::submission::DEFAULT_AGENT;
use crate::files::archive;
use crate::files::archive::{ImportLimits, Imported};
use crate::model::repository::{RepositoryPolicy, RepositoryRequest, Revision};
use crate::model::{CheckpointOrigin, Name};
use crate::storage::require_restorable;
use crate::support::compute::ARCHIVES;

/// The longest that an import waits for others to finish.
const SLOT_TIMEOUT: Duration = Duration::from_secs(300);

impl Api {
    pub(super) async fn import(
        &self,
        caller: &Caller,
        mut parts: Streaming<ImportSessionRequest>,
    ) -> Result<ImportSessionResponse, Failure> {
        let Some(Part::Header(header)) = next_part(&mut parts).await? else { return Err(out_of_order()) };
        let (config, db) = (caller.config(), &caller.db);
        let session = Name::parse_optional("sessions", &header.session)?.unwrap_or_else(Name::random);
        let agent_name = Name::parse("agents", if header.agent.is_empty() { DEFAULT_AGENT } else { &header.agent })?;
        let owner = &caller.owner(&session.within("sessions")).await?;
        let agent = config.agent_for(&agent_name, owner)?;
        exclusion::check_size(&header.exclude)?;
        let checkout =
            header.repository.map(|Repository { url, branch, commit }| RepositoryRequest { url, branch, commit });
        db.require_new_session(owner, &session).await?;

        // Slots are taken only once data arrives, so that an idle client cannot keep other imports waiting.
        let first = next_data(&mut parts).await?;
        let _open = self.quotas.open_imports.try_take(owner.as_str(), 1)?;
        let slot = Arc::new(self.quotas.imports.take(owner.as_str(), SLOT_TIMEOUT).await?);
        let rest = stream::try_unfold((parts, slot.clone()), async |(mut parts, slot)| {
            let data = slot.unless_stalled(next_data(&mut parts)).await??;
            Ok::<_, Failure>(data.map(|data| (data, (parts, slot))))
        });
        let pieces = stream::iter(first.map(Ok)).chain(rest).map_err(io::Error::other).fuse().boxed();

        let patterns = [&agent.exclude[..], &header.exclude].concat();
        let exclusions = ARCHIVES.run(move |_| Exclusions::for_workspace(&patterns)).await??;
        let mut upload = caller.storage.upload_to_new_lineage().await?;
        let Imported { roots, conversation, repository, files, skipped_paths } = archive::import(
            StreamReader::new(pieces),
            exclusions,
            ImportLimits::new(agent.provider.capacity(), &config.limits),
            &mut upload,
        )
        .await?;
        if let Some(foreign) =
            conversation.as_ref().filter(|conversation| conversation.harness != agent.harness.kind.name())
        {
            return Err(Reason::HarnessMismatch.because(format!(
                "the archive has a {} conversation, which cannot go on with {}; \
                 choose another agent, or remove .cairn/conversation to import the files alone",
                foreign.harness, agent.harness.kind
            )));
        }

        let (repository, refusal) = revision_of(checkout.as_ref(), repository.as_ref(), &agent.access.repository);
        let is_checkout = checkout.is_some() || repository.is_some();
        let manifest = Manifest {
            origin: Origin::Import,
            parent: None,
            session: session.to_string(),
            roots,
            run: String::new(),
            generation: 0,
            conversation,
            repository,
        };
        let reader = upload.reader().clone();
        let stored_bytes = upload.finish(&manifest).await?;
        require_restorable(&reader.cached(), &manifest, None, agent.provider.capacity()).await?;
        let checkpoint = NewCheckpoint {
            pin: reader.pin(),
            manifest: &manifest,
            stored_bytes,
            changed_files: files,
            origin: CheckpointOrigin::Import,
            edited_paths: Vec::new(),
        };
        let created =
            db.create_session(&NewSession { owner, agent: &agent_name, parent: None, checkpoint, is_checkout }).await?;
        let repository_refusal = refusal.map(|refusal| refusal.message).unwrap_or_default();
        Ok(ImportSessionResponse { session: Some(messages::session(&created, 0)), skipped_paths, repository_refusal })
    }
}

/// The new session's revision, and why it cannot use its repository, if it cannot. A checkout keeps its revision even
/// then, since the agent may be allowed it later. What an archive only claims is dropped.
fn revision_of(
    checkout: Option<&RepositoryRequest>,
    claimed: Option<&RepositoryRequest>,
    policy: &RepositoryPolicy,
) -> (Option<Revision>, Option<Failure>) {
    match checkout.or(claimed).map_or(Ok(None), RepositoryRequest::as_given) {
        Ok(Some(revision)) => {
            let refusal = policy.permit_url(&revision.url).err();
            (Some(revision).filter(|_| checkout.is_some() || refusal.is_none()), refusal)
        }
        unusable => (None, unusable.err()),
    }
}

async fn next_data(parts: &mut Streaming<ImportSessionRequest>) -> Result<Option<Bytes>, Failure> {
    match next_part(parts).await? {
        Some(Part::Data(data)) => Ok(Some(data.into())),
        Some(Part::Header(_)) => Err(out_of_order()),
        None => Ok(None),
    }
}

async fn next_part(parts: &mut Streaming<ImportSessionRequest>) -> Result<Option<Part>, Failure> {
    let broken = |status: tonic::Status| match Failure::from_status(&status) {
        Some(busy) if busy.reason == Reason::ServerBusy => busy,
        _ => Reason::ArchiveInvalid.because(format!("the archive did not arrive: {}; send it again", status.message())),
    };
    parts.message().await.map_err(broken)?.map(|message| message.part.ok_or_else(out_of_order)).transpose()
}

fn out_of_order() -> Failure {
    Reason::InvalidArgument.because("send one message with the header, and then only messages with data")
}

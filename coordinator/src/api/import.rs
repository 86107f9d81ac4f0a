//! `SessionService.ImportSession`.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Manifest, Origin};
use cairn_shared::proto::v1::ImportSessionRequest;
use cairn_shared::proto::v1::import_session_request::Part;
use cairn_shared::{Failure, Reason};
use futures::{TryStreamExt, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::Streaming;

use super::Api;
use crate::archive::{self, Imported, Room};
use crate::db::{NewCheckpoint, NewSession, StoredSession};
use crate::name::Name;
use crate::submission::DEFAULT_AGENT;

/// The longest wait for a client's next message.
const PATIENCE: Duration = Duration::from_secs(300);
const MAX_PATTERNS: usize = 1000;

impl Api {
    pub(super) async fn import(
        &self,
        owner: &Name,
        mut parts: Streaming<ImportSessionRequest>,
    ) -> Result<StoredSession, Failure> {
        let Some(Part::Header(header)) = next_part(&mut parts).await? else { return Err(out_of_order()) };
        let (config, db) = (&self.coordinator.config, &self.coordinator.db);
        let session = Name::parse_optional("sessions", &header.session)?.unwrap_or_else(Name::random);
        let agent_name = Name::parse("agents", if header.agent.is_empty() { DEFAULT_AGENT } else { &header.agent })?;
        let agent = config.agent(agent_name.as_str())?;
        if header.exclude.len() > MAX_PATTERNS {
            return Err(Reason::InvalidArgument.because(format!("give at most {MAX_PATTERNS} exclusion patterns")));
        }
        let exclusions = Exclusions::for_workspace(&[&agent.exclude[..], &header.exclude].concat())?;
        db.require_new_session(owner, &session).await?;

        let pieces = stream::try_unfold(parts, async |mut parts| match next_part(&mut parts).await? {
            Some(Part::Data(data)) => Ok(Some((Bytes::from(data), parts))),
            Some(Part::Header(_)) => Err(out_of_order()),
            None => Ok(None),
        });
        let source = SyncIoBridge::new(StreamReader::new(Box::pin(pieces.map_err(io::Error::other))));
        let source = io::BufReader::with_capacity(64 << 10, source);
        let mut upload = self.coordinator.storage.upload_to_new_lineage().await?;
        let Imported { roots, conversation, files } =
            archive::import(source, exclusions, Room::new(agent, &config.limits), &mut upload).await?;
        if let Some(foreign) =
            conversation.as_ref().filter(|conversation| conversation.harness != agent.harness().name())
        {
            return Err(Reason::HarnessMismatch.because(format!(
                "the archive has a {} conversation, which cannot go on with {}; \
                 choose another agent, or remove .cairn/conversation to import the files alone",
                foreign.harness,
                agent.harness()
            )));
        }

        let manifest = Manifest {
            origin: Origin::Import,
            parent: None,
            session: session.to_string(),
            roots,
            run: String::new(),
            generation: 0,
            conversation,
            repository: None,
        };
        let reader = upload.reader().clone();
        let stored_bytes = upload.finish(&manifest).await?;
        let checkpoint = NewCheckpoint { pin: reader.pin(), manifest: &manifest, stored_bytes, changed_files: files };
        db.create_session(&NewSession { owner, agent: &agent_name, parent: None, checkpoint }).await
    }
}

async fn next_part(parts: &mut Streaming<ImportSessionRequest>) -> Result<Option<Part>, Failure> {
    let broken =
        |cause: &str| Reason::ArchiveInvalid.because(format!("the archive did not arrive: {cause}; send it again"));
    let message =
        tokio::time::timeout(PATIENCE, parts.message()).await.map_err(|_| broken("five minutes of silence"))?;
    message.map_err(|status| broken(status.message()))?.map(|message| message.part.ok_or_else(out_of_order)).transpose()
}

fn out_of_order() -> Failure {
    Reason::InvalidArgument.because("send one message with the header, and then only messages with data")
}

//! `CheckpointService`.

use cairn_shared::proto::v1::checkpoint_service_server::CheckpointService;
use cairn_shared::proto::v1::*;
use cairn_shared::{Failure, Reason};
use tonic::Request;

use super::paging::Page;
use super::{Api, Caller, Need, Reply, ReplyStream, messages, reply};
use crate::db::Action;
use crate::files::archive::Export;
use crate::files::content::FileBytes;
use crate::files::diff::{Diff, Side};
use crate::files::lookup;
use crate::model::{Checkpoint, CheckpointRef};
use crate::storage::{Change, Reader};
use crate::support::reply::ReplyWriter;

#[tonic::async_trait]
impl CheckpointService for Api {
    type ReadFileStream = ReplyStream<ReadFileResponse>;
    type DiffCheckpointsStream = ReplyStream<DiffCheckpointsResponse>;
    type DiffSessionStream = ReplyStream<DiffSessionResponse>;
    type ExportCheckpointStream = ReplyStream<ExportCheckpointResponse>;

    async fn get_checkpoint(&self, request: Request<GetCheckpointRequest>) -> Reply<GetCheckpointResponse> {
        let (mut caller, request) = self.open(request)?;
        let (owner, reference) = caller.checkpoint(&request.name, Need::Read).await?;
        let checkpoint = caller.db.checkpoint(&owner, &reference).await?;
        reply(GetCheckpointResponse { checkpoint: Some((&checkpoint.summary).into()) })
    }

    async fn list_checkpoints(&self, request: Request<ListCheckpointsRequest>) -> Reply<ListCheckpointsResponse> {
        let (mut caller, request) = self.open(request)?;
        let (owner, name) = caller.session(&request.parent, Need::Read).await?;
        let (db, page) = (&caller.db, Page::new(request.page_size, &request.page_token)?);
        let session = db.session(&owner, &name).await?;
        let found = db.checkpoints(session.id, page.before_number()?, page.limit()).await?;
        let (checkpoints, next_page_token) =
            page.fill(found.iter().map(|it| (it.turn().unwrap_or_default().to_string(), (&it.summary).into())));
        reply(ListCheckpointsResponse { checkpoints, next_page_token })
    }

    async fn list_files(&self, request: Request<ListFilesRequest>) -> Reply<ListFilesResponse> {
        let (mut caller, request) = self.open(request)?;
        let (page, path) = (Page::new(request.page_size, &request.page_token)?, lookup::parse_path(&request.path)?);
        let (checkpoint, reader) = open_checkpoint(&mut caller, &request.checkpoint).await?;
        let found =
            lookup::list(&reader, &checkpoint.manifest.roots.workspace, &path, &page.after, page.limit()).await?;
        let (files, next_page_token) =
            page.fill(found.iter().map(|(path, entry)| (&entry.name, messages::file(path.clone(), entry))));
        reply(ListFilesResponse { files, next_page_token, checkpoint: checkpoint.summary.name.to_string() })
    }

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Reply<Self::ReadFileStream> {
        let (mut caller, request) = self.open(request)?;
        let (Ok(offset), Ok(length)) = (request.offset.try_into(), request.length.unwrap_or(i64::MAX).try_into())
        else {
            return Err(Reason::InvalidArgument.because("offset and length cannot be negative").into());
        };
        let path = lookup::parse_path(&request.path)?;
        let (checkpoint, reader) = open_checkpoint(&mut caller, &request.checkpoint).await?;
        let content = lookup::find_file(&reader, &checkpoint.manifest.roots.workspace, &path).await?;
        let size = content.map_or(0, |content| content.length());
        let message = move |data| ReadFileResponse { data, size_bytes: size.cast_signed() };
        self.stream(caller, async move |mut replies| {
            replies.take_slot().await?;
            let (mut output, mut file) =
                (ReplyWriter::new(replies, message), FileBytes::new(&reader, content, offset, length));
            while let Some(bytes) = file.next().await? {
                output.write(&bytes).await?;
            }
            // An empty read still sends one message, which tells the client the file's size.
            if offset >= size || length == 0 { output.send(message(Vec::new())).await } else { output.flush().await }
        })
    }

    async fn diff_checkpoints(&self, request: Request<DiffCheckpointsRequest>) -> Reply<Self::DiffCheckpointsStream> {
        use diff_checkpoints_response::Item;

        let (mut caller, request) = self.open(request)?;
        let path = lookup::parse_path(&request.path)?;
        let (newer, reader) = open_checkpoint(&mut caller, &request.checkpoint).await?;
        let older = match request.base.as_str() {
            "" => self.parent_side(&newer, &reader).await?,
            base => open_checkpoint(&mut caller, base).await.map(|(base, reader)| side(base, reader))?,
        };
        let mut diff = Diff::new(older, side(newer, reader), path).await?;
        (diff.summary_only, diff.include_git) = (request.summary_only, request.include_git);
        let message = |patch| DiffCheckpointsResponse { item: Some(Item::Patch(patch)) };
        let announce = |change: &Change, is_ignored| DiffCheckpointsResponse {
            item: Some(Item::Change(messages::file_change(change, is_ignored))),
        };
        self.stream(caller, async move |mut replies| {
            replies.take_slot().await?;
            let mut output = ReplyWriter::new(replies, message);
            diff.write(&mut output, announce).await?;
            output.flush().await
        })
    }

    async fn diff_session(&self, request: Request<DiffSessionRequest>) -> Reply<Self::DiffSessionStream> {
        let (caller, request) = self.open(request)?;
        self.changes(caller, request).await
    }

    async fn export_checkpoint(
        &self,
        request: Request<ExportCheckpointRequest>,
    ) -> Reply<Self::ExportCheckpointStream> {
        use export_checkpoint_response::Part;
        let (mut caller, request) = self.open(request)?;
        let path = lookup::parse_path(&request.path)?;
        let (checkpoint, reader) = open_checkpoint(&mut caller, &request.checkpoint).await?;
        let export = match request.with_conversation {
            false => Export::of_path(reader, &checkpoint.manifest, path).await,
            true if path.is_empty() => Export::with_conversation(reader, &checkpoint.manifest).await,
            true => {
                Err(Reason::InvalidArgument.because("a conversation goes with the whole workspace; leave out the path"))
            }
        }?;
        let detail = if request.with_conversation { "with its conversation" } else { "" };
        caller
            .db
            .audit(Action::CheckpointExport, Some(&checkpoint.owner), &checkpoint.summary.name.to_string(), detail)
            .await?;
        let header = ExportHeader {
            checkpoint: Some((&checkpoint.summary).into()),
            size_bytes: export.size_bytes().cast_signed(),
            resume_command: export.resume_command(),
        };
        let message = |part| ExportCheckpointResponse { part: Some(part) };
        self.stream(caller, async move |mut replies| {
            replies.take_slot().await?;
            let mut output = ReplyWriter::new(replies, move |data| message(Part::Data(data)));
            output.send(message(Part::Header(header))).await?;
            export.write(&mut output).await?;
            output.flush().await
        })
    }
}

pub(super) async fn open_checkpoint(caller: &mut Caller, name: &str) -> Result<(Checkpoint, Reader), Failure> {
    let (owner, reference) = caller.checkpoint(name, Need::Read).await?;
    Ok(caller.storage.open_checkpoint(&owner, &reference).await?)
}

impl Api {
    /// The older side of a diff that names no base: the checkpoint before `child`. `reader` is the child's.
    async fn parent_side(&self, child: &Checkpoint, reader: &Reader) -> Result<Side, Failure> {
        let Some(turn) = child.parent_turn else {
            // A first checkpoint. A fork starts with its source's files, so it is compared with itself, which works
            // even if the source is gone. Any other is compared with an empty workspace.
            let workspace = child.manifest.parent.map(|_| child.manifest.roots.workspace.clone());
            return Ok(Side { reader: reader.clone(), workspace });
        };
        let parent = CheckpointRef::Turn(child.summary.name.session.clone(), turn);
        let (parent, reader) = self.coordinator.storage.open_checkpoint(&child.owner, &parent).await?;
        Ok(side(parent, reader))
    }
}

pub(super) fn side(checkpoint: Checkpoint, reader: Reader) -> Side {
    Side { reader, workspace: Some(checkpoint.manifest.roots.workspace) }
}

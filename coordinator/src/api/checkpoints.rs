//! `CheckpointService`.

use cairn_shared::proto::v1::checkpoint_service_server::CheckpointService;
use cairn_shared::proto::v1::*;
use tonic::Request;

use super::paging::Page;
use super::{Api, Reply, ReplyStream, open, reply};
use crate::db::CheckpointRef;
use crate::name::Name;

#[tonic::async_trait]
impl CheckpointService for Api {
    type ReadFileStream = ReplyStream<ReadFileResponse>;
    type DiffCheckpointsStream = ReplyStream<DiffCheckpointsResponse>;
    type ExportCheckpointStream = ReplyStream<ExportCheckpointResponse>;

    async fn get_checkpoint(&self, request: Request<GetCheckpointRequest>) -> Reply<GetCheckpointResponse> {
        let (owner, request) = open(request)?;
        let checkpoint = self.coordinator.db.checkpoint(&owner, &CheckpointRef::parse(&request.name)?).await?;
        reply(GetCheckpointResponse { checkpoint: Some(checkpoint.summary) })
    }

    async fn list_checkpoints(&self, request: Request<ListCheckpointsRequest>) -> Reply<ListCheckpointsResponse> {
        let (owner, request) = open(request)?;
        let (db, page) = (&self.coordinator.db, Page::new(request.page_size, &request.page_token)?);
        let session = db.session(&owner, &Name::parse("sessions", &request.parent)?).await?;
        let found = db.checkpoints(session.id, page.before_number()?, page.limit()).await?;
        let (checkpoints, next_page_token) = page.fill(found.into_iter().map(|it| (it.turn.to_string(), it.summary)));
        reply(ListCheckpointsResponse { checkpoints, next_page_token })
    }

    async fn list_files(&self, _: Request<ListFilesRequest>) -> Reply<ListFilesResponse> {
        Err(tonic::Status::unimplemented("not built yet"))
    }

    async fn read_file(&self, _: Request<ReadFileRequest>) -> Reply<Self::ReadFileStream> {
        Err(tonic::Status::unimplemented("not built yet"))
    }

    async fn diff_checkpoints(&self, _: Request<DiffCheckpointsRequest>) -> Reply<Self::DiffCheckpointsStream> {
        Err(tonic::Status::unimplemented("not built yet"))
    }

    async fn export_checkpoint(&self, _: Request<ExportCheckpointRequest>) -> Reply<Self::ExportCheckpointStream> {
        Err(tonic::Status::unimplemented("not built yet"))
    }
}

//! `SessionService.ImportSession`.

use cairn_shared::Failure;
use cairn_shared::proto::v1::ImportSessionRequest;
use tonic::Streaming;

use super::Api;
use crate::db::StoredSession;
use crate::name::Name;

impl Api {
    pub(super) async fn import(
        &self,
        _owner: &Name,
        _parts: Streaming<ImportSessionRequest>,
    ) -> Result<StoredSession, Failure> {
        Err(Failure::internal("import is not built yet"))
    }
}

//! `RequestService`.

use cairn_shared::Reason;
use cairn_shared::limits::INPUT_BYTES;
use cairn_shared::proto::v1::request_service_server::RequestService;
use cairn_shared::proto::v1::{
    AnswerRequestRequest, AnswerRequestResponse, GetRequestRequest, GetRequestResponse, ListRequestsRequest,
    ListRequestsResponse,
};
use cairn_shared::request::Answer;
use tonic::Request;

use super::paging::{PAGE_BYTES, Page};
use super::{Api, Reply, author, open, reply};
use crate::db::failpoint;
use crate::model::Name;

#[tonic::async_trait]
impl RequestService for Api {
    async fn list_requests(&self, request: Request<ListRequestsRequest>) -> Reply<ListRequestsResponse> {
        let (owner, request) = open(request)?;
        let (db, page) = (&self.coordinator.db, Page::new(request.page_size, &request.page_token)?);
        let session_id = match Name::parse_optional("sessions", &request.parent)? {
            Some(session) => Some(db.session(&owner, &session).await?.id),
            None => None,
        };
        let found = db.open_requests(&owner, session_id, page.after_name()?, page.limit(), PAGE_BYTES).await?;
        let (requests, next_page_token) = page.fill(found.into_iter().map(|(key, request)| (key, request.into())));
        reply(ListRequestsResponse { requests, next_page_token })
    }

    async fn get_request(&self, request: Request<GetRequestRequest>) -> Reply<GetRequestResponse> {
        let (owner, request) = open(request)?;
        let found = self.coordinator.db.request(&owner, &Name::parse("requests", &request.name)?).await?;
        reply(GetRequestResponse { request: Some(found.into()) })
    }

    async fn answer_request(&self, request: Request<AnswerRequestRequest>) -> Reply<AnswerRequestResponse> {
        let (author, (owner, request)) = (author(&request)?, open(request)?);
        let mut asked = self.coordinator.db.request(&owner, &Name::parse("requests", &request.name)?).await?;
        let id = Name::parse_optional("answers", &request.answer_id)?.unwrap_or_else(Name::random);
        let answer = asked.accept(Answer::try_from(request.answer.unwrap_or_default())?)?;
        if answer.text().len() > INPUT_BYTES {
            return Err(Reason::PromptTooLarge.because("an answer can have at most 256 KiB; send less").into());
        }
        failpoint::hit("before_answer").await?;
        asked.resolution = Some(self.coordinator.db.answer(&owner, &asked, (answer, author), &id).await?);
        failpoint::hit("after_answer").await?;
        reply(AnswerRequestResponse { request: Some(asked.into()) })
    }
}

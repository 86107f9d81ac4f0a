//! `RequestService`.

use cairn_shared::Reason;
use cairn_shared::limits::INPUT_BYTES;
use cairn_shared::proto::v1;
use cairn_shared::proto::v1::request_service_server::RequestService;
use cairn_shared::proto::v1::{
    AnswerRequestRequest, AnswerRequestResponse, GetRequestRequest, GetRequestResponse, ListRequestsRequest,
    ListRequestsResponse,
};
use cairn_shared::request::Answer;
use tonic::Request;

use super::paging::{PAGE_BYTES, Page};
use super::{Api, Need, Reply, reply};
use crate::db::{Scope, Subject, failpoint};
use crate::model::Name;

#[tonic::async_trait]
impl RequestService for Api {
    async fn list_requests(&self, request: Request<ListRequestsRequest>) -> Reply<ListRequestsResponse> {
        let (mut caller, request) = self.open(request)?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let (scope, session_id) = if request.parent.is_empty() {
            (caller.scope("requests", request.include_shared).await?, None)
        } else {
            let (owner, name) = caller.session(&request.parent, Need::Read).await?;
            let id = caller.db.session(&owner, &name).await?.id;
            (Scope { owner: Some(owner), ..Scope::default() }, Some(id))
        };
        let found = caller.db.open_requests(&scope, session_id, page.after_name()?, page.limit(), PAGE_BYTES).await?;
        let (requests, next_page_token) = page.fill(
            found
                .into_iter()
                .map(|(key, owner, request)| (key, v1::Request { owner: owner.to_string(), ..request.into() })),
        );
        reply(ListRequestsResponse { requests, next_page_token })
    }

    async fn get_request(&self, request: Request<GetRequestRequest>) -> Reply<GetRequestResponse> {
        let (mut caller, request) = self.open(request)?;
        let name = Name::parse("requests", &request.name)?;
        let owner = caller.reach(Subject::Request(&name), Need::Read).await?;
        let found = caller.db.request(&owner, &name).await?;
        reply(GetRequestResponse { request: Some(found.into()) })
    }

    async fn answer_request(&self, request: Request<AnswerRequestRequest>) -> Reply<AnswerRequestResponse> {
        let (mut caller, request) = self.open(request)?;
        let name = Name::parse("requests", &request.name)?;
        let (owner, author) = (caller.reach(Subject::Request(&name), Need::Write).await?, caller.author().clone());
        let mut asked = caller.db.request(&owner, &name).await?;
        if caller.db.guest().is_some() {
            caller.require_open_to_guest(&caller.db.run(&owner, &asked.run).await?.agent)?;
        }
        let id = Name::parse_optional("answers", &request.answer_id)?.unwrap_or_else(Name::random);
        let answer = asked.accept(Answer::try_from(request.answer.unwrap_or_default())?)?;
        if answer.text().len() > INPUT_BYTES {
            return Err(Reason::PromptTooLarge.because("an answer can have at most 256 KiB; send less").into());
        }
        failpoint::hit("before_answer").await?;
        asked.resolution = Some(caller.db.answer(&owner, &asked, (answer, author), &id).await?);
        failpoint::hit("after_answer").await?;
        reply(AnswerRequestResponse { request: Some(asked.into()) })
    }
}

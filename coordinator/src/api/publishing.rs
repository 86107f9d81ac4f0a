//! `PublishService`.

use cairn_shared::Failure;
use cairn_shared::proto::v1::publish_service_server::PublishService;
use cairn_shared::proto::v1::*;
use tonic::Request;

use super::{Api, Reply, author, open, reply};
use crate::engine::publish::{self, Merged, Pushed, Review, Target};
use crate::gateway::forge::{self, ItemKind};
use crate::model::{CheckpointRef, Name};

#[tonic::async_trait]
impl PublishService for Api {
    async fn publish(&self, request: Request<PublishRequest>) -> Reply<PublishResponse> {
        let (sender, (owner, request)) = (author(&request)?, open(request)?);
        let (coordinator, author) = (&*self.coordinator, person(sender, request.author)?);
        publish::check_text("message", &request.message)?;
        publish::check_text("title", &request.title)?;
        let target =
            Target::find(coordinator, &owner, &CheckpointRef::parse(&request.checkpoint)?, &request.branch).await?;
        let slot = self.quotas.visits.try_take(owner.as_str(), 1)?;
        let Pushed { commit, previous_commit, is_rewritten, base } =
            publish::push(coordinator, &target, &author, &request.message).await?;
        drop(slot);
        let pull_request = match base.filter(|_| request.pull_request) {
            Some(base) => {
                publish::open_pull_request(coordinator, &target, &base, &request.title).await.map_err(|failure| {
                    failure.reason.because(format!(
                        "{} is pushed, but its pull request failed: {}",
                        target.branch, failure.message
                    ))
                })?
            }
            None => None,
        };
        reply(PublishResponse {
            checkpoint: Some((&target.checkpoint.summary).into()),
            url: target.revision.url,
            branch: target.branch,
            commit,
            previous_commit: previous_commit.unwrap_or_default(),
            rewritten: is_rewritten,
            pull_request: pull_request.map(Into::into),
        })
    }

    async fn merge_branch(&self, request: Request<MergeBranchRequest>) -> Reply<MergeBranchResponse> {
        let (sender, (owner, request)) = (author(&request)?, open(request)?);
        let target = self.head_target(&owner, &request.session, &request.branch).await?;
        let _slot = self.quotas.visits.try_take(owner.as_str(), 1)?;
        let Merged { checkpoint, conflicts } =
            publish::merge(&self.coordinator, &target, &person(sender, request.author)?).await?;
        reply(MergeBranchResponse { checkpoint: checkpoint.as_ref().map(Into::into), branch: target.branch, conflicts })
    }

    async fn address_review(&self, request: Request<AddressReviewRequest>) -> Reply<AddressReviewResponse> {
        let (owner, request) = open(request)?;
        publish::check_text("note", &request.note)?;
        let name = Name::parse_optional("runs", &request.run_id)?.unwrap_or_else(Name::random);
        let target = self.head_target(&owner, &request.session, &request.branch).await?;
        let Review { pull_request, items, prompt, run, checks_error } =
            publish::address_review(&self.coordinator, &target, &request.note, (!request.dry_run).then_some(name))
                .await?;
        let count = |kind| items.iter().filter(|item| **item == kind).count().try_into().unwrap_or(i32::MAX);
        reply(AddressReviewResponse {
            pull_request: Some(pull_request.into()),
            comments: count(ItemKind::Comment),
            failed_checks: count(ItemKind::FailedCheck),
            prompt,
            checks_error: checks_error.map(Into::into),
            run: run.as_ref().map(Into::into),
        })
    }
}

impl Api {
    async fn head_target(&self, owner: &Name, session: &str, branch: &str) -> Result<Target, Failure> {
        Target::find(&self.coordinator, owner, &CheckpointRef::Head(Name::parse("sessions", session)?), branch).await
    }
}

fn person(owner: Name, given: Option<Person>) -> Result<publish::Person, Failure> {
    let Person { name, email } = given.unwrap_or_default();
    publish::Person::new(owner, &name, &email)
}

impl From<forge::PullRequest> for PullRequest {
    fn from(pull: forge::PullRequest) -> Self {
        Self { number: pull.number, url: pull.url, created: pull.is_new }
    }
}

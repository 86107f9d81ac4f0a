//! `SignInService`. `browser.rs` explains the two halves of a sign-in's secret.

use std::time::Duration;

use cairn_shared::proto::v1::sign_in_service_server::SignInService;
use cairn_shared::proto::v1::*;
use cairn_shared::{Failure, Reason};
use tonic::{Request, Response};

use super::access::{CODE_PREFIX, Identity, digest};
use super::{Api, Reply, browser, reply};
use crate::db::SIGN_IN_LIFETIME;
use crate::model;
use crate::support::time;

#[tonic::async_trait]
impl SignInService for Api {
    async fn get_caller(&self, request: Request<GetCallerRequest>) -> Reply<GetCallerResponse> {
        let (caller, _) = self.open(request)?;
        let role = match caller.identity.role {
            model::Role::ReadOnly => Role::ReadOnly,
            model::Role::User => Role::User,
            model::Role::Admin => Role::Admin,
        };
        reply(GetCallerResponse { owner: caller.author().to_string(), role: role.into() })
    }

    async fn create_sign_in_code(&self, request: Request<CreateSignInCodeRequest>) -> Reply<CreateSignInCodeResponse> {
        let (caller, code) = (self.open(request)?.0, format!("{CODE_PREFIX}{}", new_secret()));
        let expires_at = caller.db.create_sign_in_code(&digest(&code), token_digest(&caller.identity)?).await?;
        reply(CreateSignInCodeResponse { code, expire_time: Some(time::at(expires_at).into()) })
    }

    async fn sign_in(&self, request: Request<SignInRequest>) -> Reply<SignInResponse> {
        let (caller, cookie, page_key) = (self.open(request)?.0, new_secret(), new_secret());
        let (identity, secret) = (&caller.identity, digest(&browser::join(&cookie, &page_key)));
        let subject = identity.token.as_ref().map_or("tokens".to_owned(), |token| token.within("tokens"));
        caller.db.sign_in(&secret, token_digest(identity)?, (caller.author(), &subject)).await?;
        with_cookie(SignInResponse { page_key }, identity, &cookie, SIGN_IN_LIFETIME)
    }

    async fn sign_out(&self, request: Request<SignOutRequest>) -> Reply<SignOutResponse> {
        let (caller, _) = self.open(request)?;
        if let Some(digest) = &caller.identity.sign_in {
            caller.db.sign_out(digest).await?;
        }
        with_cookie(SignOutResponse {}, &caller.identity, "", Duration::ZERO)
    }
}

/// One sign-in cannot make another, or it would never have to end.
fn token_digest(identity: &Identity) -> Result<&[u8], Failure> {
    match identity.sign_in {
        None => Ok(&identity.token_digest),
        Some(_) => Err(Reason::PermissionDenied.because("a browser cannot sign another in; use the token itself")),
    }
}

fn with_cookie<T>(message: T, identity: &Identity, value: &str, lifetime: Duration) -> Reply<T> {
    let mut response = Response::new(message);
    if let Some(site) = &identity.site {
        response.metadata_mut().insert("set-cookie", site.cookie(value, lifetime).parse().map_err(Failure::internal)?);
    }
    Ok(response)
}

fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

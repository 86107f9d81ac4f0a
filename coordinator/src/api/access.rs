//! Authentication, and the role that each RPC needs. An unlisted service needs an administrator.
//!
//! `caller.rs` then decides whose resources a call reaches.

use cairn_shared::{Failure, Reason};
use http::header::AUTHORIZATION;
use http::request::Parts;
use sha2::{Digest, Sha256};

use super::browser::{self, Site};
use crate::config::Config;
use crate::db::Database;
use crate::model::{Name, Role};

/// The owner that the server's own admin token acts as.
pub(super) const ADMIN_OWNER: &str = "admin";
const OWNER_HEADER: &str = "cairn-owner";
/// Tells a code that works once from a token.
pub(super) const CODE_PREFIX: &str = "once_";
const SIGN_IN: &str = "/cairn.v1.SignInService/SignIn";

/// Who sent a request.
#[derive(Clone)]
pub(super) struct Identity {
    /// The owner of the token.
    pub author: Name,
    /// `None` for the server's own admin token.
    pub token: Option<Name>,
    pub token_digest: Vec<u8>,
    pub role: Role,
    /// For a browser: the digest of its sign-in, and where it has reached the server.
    pub sign_in: Option<Vec<u8>>,
    pub site: Option<Site>,
    /// The owner in the `cairn-owner` header, if there is one.
    pub named_owner: Option<Name>,
    /// The RPC, such as `GetSession`.
    pub method: String,
}

pub(super) struct Access {
    db: Database,
    admin_digest: Vec<u8>,
}

pub(super) fn digest(secret: &str) -> Vec<u8> {
    Sha256::digest(secret).to_vec()
}

pub(super) fn only_reads(method: &str) -> bool {
    ["Get", "List", "Search", "Watch", "Read", "Diff", "Export"].iter().any(|verb| method.starts_with(verb))
}

/// The lowest role that may call the RPC at `path`, or `None` if it needs no token (health and reflection).
pub(super) fn role_needed(path: &str) -> Option<Role> {
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    match service {
        "grpc.health.v1.Health"
        | "grpc.reflection.v1.ServerReflection"
        | "grpc.reflection.v1alpha.ServerReflection" => None,
        "cairn.v1.SignInService" => Some(Role::ReadOnly),
        "cairn.v1.AgentService"
        | "cairn.v1.OverviewService"
        | "cairn.v1.EnvironmentService"
        | "cairn.v1.SessionService"
        | "cairn.v1.RunService"
        | "cairn.v1.RequestService"
        | "cairn.v1.VisitService"
        | "cairn.v1.PublishService"
        | "cairn.v1.CheckpointService"
        | "cairn.v1.ScheduleService"
        | "cairn.v1.UsageService"
        | "cairn.v1.WebhookService" => Some(if only_reads(method) { Role::ReadOnly } else { Role::User }),
        _ => Some(Role::Admin),
    }
}

impl Identity {
    pub fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }

    /// Whose quotas the call counts against.
    pub fn quota_name(&self) -> &Name {
        self.named_owner.as_ref().filter(|_| self.is_admin()).unwrap_or(&self.author)
    }
}

impl Access {
    pub fn new(db: Database, admin_token: &str) -> Self {
        Self { db, admin_digest: digest(admin_token) }
    }

    /// Checks that the token of a request has the `needed` role.
    pub async fn admit(&self, request: &Parts, needed: Role, config: &Config) -> Result<Identity, Failure> {
        let path = request.uri.path();
        let is_browser = path == SIGN_IN || browser::has_page_key(request);
        let site = is_browser.then(|| Site::of_call(request, config)).transpose()?;
        let (token_digest, sign_in) = self.find_token(request, site.as_ref()).await?;
        let (author, token, role) = self.authenticate(&token_digest).await?;
        let Some(role) = role.filter(|role| *role >= needed) else {
            let needed = if needed == Role::Admin { "an admin" } else { "a user or admin" };
            return Err(Reason::PermissionDenied.because(format!("this needs {needed} token; ask an administrator")));
        };
        let named = request.headers.get(OWNER_HEADER);
        let named_owner =
            named.map(|name| Name::parse("owners", &String::from_utf8_lossy(name.as_bytes()))).transpose()?;
        if let Some(other) = named_owner.as_ref().filter(|named| **named != author && role != Role::Admin)
            && !self.db.is_guest_of(&author, other).await?
        {
            return Err(Reason::PermissionDenied.because(format!(
                "only an admin token can act for another owner, and {other} shares no session with you"
            )));
        }
        let method = path.rsplit('/').next().unwrap_or_default().to_owned();
        Ok(Identity { author, token, token_digest, role, sign_in, site, named_owner, method })
    }

    /// The digest of the token that a request has or stands for, and that of its sign-in if it is a browser's.
    async fn find_token(&self, request: &Parts, site: Option<&Site>) -> Result<(Vec<u8>, Option<Vec<u8>>), Failure> {
        let header = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer =
            header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret.trim());
        let refusal = |message| Reason::Unauthenticated.because(message);
        match (bearer, site) {
            (Some(code), _) if code.starts_with(CODE_PREFIX) && request.uri.path() == SIGN_IN => {
                let token = self.db.take_sign_in_code(&digest(code)).await?;
                Ok((token.ok_or_else(|| refusal("the link has been used or has expired; get a new one"))?, None))
            }
            (Some(secret), _) => Ok((digest(secret), None)),
            (None, Some(site)) => {
                let sign_in = digest(&site.secret(request).unwrap_or_default());
                let token = self.db.signed_in_token(&sign_in).await?;
                Ok((token.ok_or_else(|| refusal("this browser is no longer signed in; sign in again"))?, Some(sign_in)))
            }
            (None, None) => Err(refusal("no token was sent; send `authorization: Bearer TOKEN`")),
        }
    }

    /// The owner, the name and the role of a token. The role is `None` if this release does not know it.
    async fn authenticate(&self, digest: &[u8]) -> Result<(Name, Option<Name>, Option<Role>), Failure> {
        // Digests are compared, so the time taken says nothing about the secret.
        if *digest == *self.admin_digest {
            return Ok((Name::trusted(ADMIN_OWNER.to_owned()), None, Some(Role::Admin)));
        }
        let unknown = || {
            Reason::Unauthenticated
                .because("the token is unknown, revoked or expired; ask an administrator for a new one")
        };
        let token = self.db.valid_token(digest).await?.ok_or_else(unknown)?;
        Ok((token.owner, Some(token.name), token.role))
    }
}

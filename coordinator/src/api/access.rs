//! Authentication, and the role that each RPC needs. An unlisted service needs an administrator.
//!
//! `caller.rs` then decides whose resources a call reaches.

use cairn_shared::{Failure, Reason};
use http::HeaderMap;
use sha2::{Digest, Sha256};

use crate::db::Database;
use crate::model::{Name, Role};

/// The owner that the server's own admin token acts as.
pub(super) const ADMIN_OWNER: &str = "admin";
const OWNER_HEADER: &str = "cairn-owner";

/// Who sent a request.
#[derive(Clone)]
pub(super) struct Identity {
    /// The owner of the token.
    pub author: Name,
    /// `None` for the server's own admin token.
    pub token: Option<Name>,
    pub is_admin: bool,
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

/// The lowest role that may call the RPC at `path`, or `None` if it needs no token (health and reflection).
pub(super) fn role_needed(path: &str) -> Option<Role> {
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    let only_reads =
        ["Get", "List", "Search", "Watch", "Read", "Diff", "Export"].iter().any(|verb| method.starts_with(verb));
    match service {
        "grpc.health.v1.Health"
        | "grpc.reflection.v1.ServerReflection"
        | "grpc.reflection.v1alpha.ServerReflection" => None,
        "cairn.v1.AgentService"
        | "cairn.v1.EnvironmentService"
        | "cairn.v1.SessionService"
        | "cairn.v1.RunService"
        | "cairn.v1.RequestService"
        | "cairn.v1.VisitService"
        | "cairn.v1.PublishService"
        | "cairn.v1.CheckpointService"
        | "cairn.v1.ScheduleService"
        | "cairn.v1.UsageService"
        | "cairn.v1.WebhookService" => Some(if only_reads { Role::ReadOnly } else { Role::User }),
        _ => Some(Role::Admin),
    }
}

impl Identity {
    /// Whose quotas the call counts against.
    pub fn quota_name(&self) -> &Name {
        self.named_owner.as_ref().filter(|_| self.is_admin).unwrap_or(&self.author)
    }
}

impl Access {
    pub fn new(db: Database, admin_token: &str) -> Self {
        Self { db, admin_digest: digest(admin_token) }
    }

    /// Checks that the token of a request for `path` has the `needed` role.
    pub async fn admit(&self, path: &str, headers: &HeaderMap, needed: Role) -> Result<Identity, Failure> {
        let (author, token, role) = self.authenticate(headers).await?;
        if role < Some(needed) {
            let needed = if needed == Role::Admin { "an admin" } else { "a user or admin" };
            return Err(Reason::PermissionDenied.because(format!("this needs {needed} token; ask an administrator")));
        }
        let named =
            headers.get(OWNER_HEADER).map(|name| Name::parse("owners", &String::from_utf8_lossy(name.as_bytes())));
        let (named_owner, is_admin) = (named.transpose()?, role == Some(Role::Admin));
        if let Some(other) = named_owner.as_ref().filter(|named| **named != author && !is_admin)
            && !self.db.is_guest_of(&author, other).await?
        {
            return Err(Reason::PermissionDenied.because(format!(
                "only an admin token can act for another owner, and {other} shares no session with you"
            )));
        }
        Ok(Identity {
            author,
            token,
            is_admin,
            named_owner,
            method: path.rsplit('/').next().unwrap_or_default().to_owned(),
        })
    }

    /// The owner, the name and the role of the bearer token. The role is `None` if this release does not know it.
    async fn authenticate(&self, headers: &HeaderMap) -> Result<(Name, Option<Name>, Option<Role>), Failure> {
        let header = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer =
            header.and_then(|value| value.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Some((_, secret)) = bearer else {
            return Err(Reason::Unauthenticated.because("no token was sent; send `authorization: Bearer TOKEN`"));
        };
        // Digests are compared, so the time taken says nothing about the secret.
        let digest = digest(secret.trim());
        if *digest == *self.admin_digest {
            return Ok((Name::trusted(ADMIN_OWNER.to_owned()), None, Some(Role::Admin)));
        }
        let unknown = || {
            Reason::Unauthenticated
                .because("the token is unknown, revoked or expired; ask an administrator for a new one")
        };
        let token = self.db.valid_token(&digest).await?.ok_or_else(unknown)?;
        Ok((token.owner, Some(token.name), token.role))
    }
}

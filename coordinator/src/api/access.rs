//! Authentication and authorization. Every call is checked here, and an unlisted service needs an administrator.

use cairn_shared::{Failure, Reason};
use http::HeaderMap;
use sha2::{Digest, Sha256};

use crate::db::Database;
use crate::model::{Name, Role};

/// The owner that the server's own admin token acts as.
const ADMIN_OWNER: &str = "admin";
const OWNER_HEADER: &str = "cairn-owner";

/// Whose resources a request sees.
#[derive(Clone)]
pub(super) struct Owner(pub Name);

/// The owner of a request's token. It differs from the `Owner` when an administrator acts for somebody else.
#[derive(Clone)]
pub(super) struct Author(pub Name);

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
    let only_reads = ["Get", "List", "Watch", "Read", "Diff", "Export"].iter().any(|verb| method.starts_with(verb));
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
        | "cairn.v1.ScheduleService" => Some(if only_reads { Role::ReadOnly } else { Role::User }),
        _ => Some(Role::Admin),
    }
}

impl Access {
    pub fn new(db: Database, admin_token: &str) -> Self {
        Self { db, admin_digest: digest(admin_token) }
    }

    /// Checks that the request's token has the `needed` role, and returns who it acts for, and who sent it.
    pub async fn admit(&self, headers: &HeaderMap, needed: Role) -> Result<(Owner, Author), Failure> {
        let (owner, role) = self.authenticate(headers).await?;
        if role < Some(needed) {
            let needed = if needed == Role::Admin { "an admin" } else { "a user or admin" };
            return Err(Reason::PermissionDenied.because(format!("this needs {needed} token; ask an administrator")));
        }
        let other =
            headers.get(OWNER_HEADER).map(|name| Name::parse("owners", &String::from_utf8_lossy(name.as_bytes())));
        match other.transpose()? {
            Some(other) if other != owner && role != Some(Role::Admin) => {
                Err(Reason::PermissionDenied.because("only an admin token can act for another owner"))
            }
            other => Ok((Owner(other.unwrap_or_else(|| owner.clone())), Author(owner))),
        }
    }

    /// The owner and role of the bearer token. The role is `None` if this release does not know it.
    async fn authenticate(&self, headers: &HeaderMap) -> Result<(Name, Option<Role>), Failure> {
        let header = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer =
            header.and_then(|value| value.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Some((_, secret)) = bearer else {
            return Err(Reason::Unauthenticated.because("no token was sent; send `authorization: Bearer TOKEN`"));
        };
        // Digests are compared, so the time taken says nothing about the secret.
        let digest = digest(secret.trim());
        if *digest == *self.admin_digest {
            return Ok((Name::trusted(ADMIN_OWNER.to_owned()), Some(Role::Admin)));
        }
        let unknown =
            || Reason::Unauthenticated.because("the token is unknown or revoked; ask an administrator for a new one");
        let token = self.db.valid_token(&digest).await?.ok_or_else(unknown)?;
        Ok((token.owner, token.role))
    }
}

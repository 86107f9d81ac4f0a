//! Browsers' sign-ins, and the codes that lead to them. Each stands for a token, and only digests are stored.

use std::time::Duration;

use super::{Action, Database, Query, one, sql};
use crate::db::DbError;
use crate::model::Name;
use crate::support::time::Millis;

pub const SIGN_IN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const CODE_LIFETIME: Duration = Duration::from_secs(15 * 60);
/// How many codes, and how many sign-ins, one token may have. A further one replaces the oldest.
const MAX_PER_TOKEN: usize = 100;

impl Database {
    /// Returns when it expires.
    pub async fn create_sign_in_code(&self, digest: &[u8], token_digest: &[u8]) -> Result<Millis, DbError> {
        let [make_room, insert] = add(digest, token_digest, true, CODE_LIFETIME);
        self.write(make_room).await?;
        one(self.write(insert).await?)?.get("expires_at")
    }

    /// Uses a code up, and returns the digest of its token.
    pub async fn take_sign_in_code(&self, digest: &[u8]) -> Result<Option<Vec<u8>>, DbError> {
        let delete = "DELETE FROM sign_ins WHERE digest = $1 AND is_code AND expires_at > {now} RETURNING token_digest";
        self.write(sql!(delete, digest)).await?.first().map(|row| row.get("token_digest")).transpose()
    }

    /// `subject` names the token, for the audit log.
    pub async fn sign_in(
        &self,
        digest: &[u8],
        token_digest: &[u8],
        (owner, subject): (&Name, &str),
    ) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        for query in add(digest, token_digest, false, SIGN_IN_LIFETIME) {
            tx.run(query).await?;
        }
        tx.audit(Action::TokenSignIn, Some(owner), subject, "").await?;
        tx.commit().await
    }

    /// The digest of the token that a sign-in stands for.
    pub async fn signed_in_token(&self, digest: &[u8]) -> Result<Option<Vec<u8>>, DbError> {
        let select = "SELECT token_digest FROM sign_ins WHERE digest = $1 AND NOT is_code AND expires_at > {now}";
        self.read(sql!(select, digest)).await?.first().map(|row| row.get("token_digest")).transpose()
    }

    pub async fn sign_out(&self, digest: &[u8]) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM sign_ins WHERE digest = $1", digest)).await.map(drop)
    }

    pub async fn expire_sign_ins(&self) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM sign_ins WHERE expires_at <= {now}")).await.map(drop)
    }
}

fn add(digest: &[u8], token_digest: &[u8], is_code: bool, lifetime: Duration) -> [Query; 2] {
    let make_room = "DELETE FROM sign_ins WHERE token_digest = $1 AND is_code = $2 AND expires_at <= (
        SELECT expires_at FROM sign_ins WHERE token_digest = $1 AND is_code = $2 ORDER BY expires_at DESC LIMIT 1 OFFSET $3)";
    let insert = "INSERT INTO sign_ins (digest, token_digest, is_code, expires_at) VALUES ($1, $2, $3, {now} + $4)
                  RETURNING expires_at";
    [sql!(make_room, token_digest, is_code, MAX_PER_TOKEN - 1), sql!(insert, digest, token_digest, is_code, lifetime)]
}

//! Bearer tokens. Only a digest of each secret is stored.

use super::stored::role_name;
use super::{Action, Database, Row, Signal, each, one, sql};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Name, Role, Token};
use crate::support::error::ErrorKind;
use crate::support::time::{self, Millis};

const COLUMNS: &str = "name, owner, role, description, created_at, revoked_at,
                       (SELECT expires_at FROM token_expiries WHERE token = name) AS expires_at";
/// A condition for queries of `tokens`.
pub(super) const IS_VALID: &str =
    "revoked_at IS NULL AND NOT EXISTS (SELECT 1 FROM token_expiries WHERE token = name AND expires_at <= {now})";

impl Database {
    /// Whether this owner has ever been given a token.
    pub async fn has_token(&self, owner: &Name) -> Result<bool, DbError> {
        Ok(!self.read(sql!("SELECT name FROM tokens WHERE owner = $1 LIMIT 1", owner)).await?.is_empty())
    }

    pub async fn create_token(
        &self,
        digest: &[u8],
        (owner, role): (&Name, Role),
        description: &str,
        expires_at: Option<Millis>,
    ) -> Result<Token, DbError> {
        let (name, mut tx) = (Name::random(), self.begin().await?);
        if let Some(time) = expires_at {
            tx.run(sql!("INSERT INTO token_expiries (token, expires_at) VALUES ($1, $2)", &name, time)).await?;
        }
        let insert = format!(
            "INSERT INTO tokens (name, digest, owner, role, description, created_at)
             VALUES ($1, $2, $3, $4, $5, {{now}}) RETURNING {COLUMNS}"
        );
        let created = token(&one(tx.run(sql!(insert, &name, digest, owner, role_name(role), description)).await?)?)?;
        let detail = role_name(role).trim_start_matches("ROLE_").to_lowercase().replace('_', "-");
        tx.audit(Action::TokenCreate, Some(owner), &name.within("tokens"), &detail).await?;
        tx.commit().await.map(|()| created)
    }

    /// The token with this digest, unless it is revoked or has expired.
    pub async fn valid_token(&self, digest: &[u8]) -> Result<Option<Token>, DbError> {
        let select = format!("SELECT {COLUMNS} FROM tokens WHERE digest = $1 AND {IS_VALID}");
        self.read(sql!(select, digest)).await?.first().map(token).transpose()
    }

    pub async fn tokens(&self, after: &str, limit: usize) -> Result<Vec<Token>, DbError> {
        let select = format!("SELECT {COLUMNS} FROM tokens WHERE name > $1 ORDER BY name LIMIT $2");
        each(&self.read(sql!(select, after, limit)).await?, token)
    }

    pub async fn revoke_token(&self, name: &Name) -> Result<Token, DbError> {
        let mut tx = self.begin().await?;
        let update = "UPDATE tokens SET revoked_at = {now} WHERE name = $1 AND revoked_at IS NULL RETURNING owner";
        if let Some(revoked) = tx.run(sql!(update, name)).await?.first() {
            tx.audit(Action::TokenRevoke, Some(&revoked.name("owner")?), &name.within("tokens"), "").await?;
            tx.signal(Signal::Grants);
        }
        let missing = || DbErrorKind::TokenNotFound.because(format!("there is no token {name}"));
        let rows = tx.run(sql!(format!("SELECT {COLUMNS} FROM tokens WHERE name = $1"), name)).await?;
        let revoked = token(rows.first().ok_or_else(missing)?)?;
        tx.commit().await.map(|()| revoked)
    }
}

fn token(row: &Row) -> Result<Token, DbError> {
    let role: String = row.get("role")?;
    Ok(Token {
        name: row.name("name")?,
        owner: row.name("owner")?,
        role: [Role::ReadOnly, Role::User, Role::Admin].into_iter().find(|known| role_name(*known) == role),
        description: row.get("description")?,
        created_at: time::at(row.get("created_at")?),
        revoked_at: row.get::<Option<i64>>("revoked_at")?.map(time::at),
        expires_at: row.get::<Option<i64>>("expires_at")?.map(time::at),
    })
}

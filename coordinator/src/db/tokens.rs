//! Bearer tokens. Only a digest of each secret is stored.

use super::stored::role_name;
use super::{Database, Row, each, one, sql};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Name, Role, Token};
use crate::support::error::ErrorKind;
use crate::support::time;

const COLUMNS: &str = "name, owner, role, description, created_at, revoked_at";

impl Database {
    pub async fn create_token(&self, digest: &[u8], owner: &Name, role: Role, note: &str) -> Result<Token, DbError> {
        let insert = format!(
            "INSERT INTO tokens (name, digest, owner, role, description, created_at)
             VALUES ($1, $2, $3, $4, $5, {{now}}) RETURNING {COLUMNS}"
        );
        token(&one(self.write(sql!(insert, &Name::random(), digest, owner, role_name(role), note)).await?)?)
    }

    /// The token with this digest, unless it is revoked.
    pub async fn valid_token(&self, digest: &[u8]) -> Result<Option<Token>, DbError> {
        let select = format!("SELECT {COLUMNS} FROM tokens WHERE digest = $1 AND revoked_at IS NULL");
        self.read(sql!(select, digest)).await?.first().map(token).transpose()
    }

    pub async fn tokens(&self, after: &str, limit: usize) -> Result<Vec<Token>, DbError> {
        let select = format!("SELECT {COLUMNS} FROM tokens WHERE name > $1 ORDER BY name LIMIT $2");
        each(&self.read(sql!(select, after, limit)).await?, token)
    }

    pub async fn revoke_token(&self, name: &Name) -> Result<Token, DbError> {
        let update =
            format!("UPDATE tokens SET revoked_at = COALESCE(revoked_at, {{now}}) WHERE name = $1 RETURNING {COLUMNS}");
        let missing = || DbErrorKind::TokenNotFound.because(format!("there is no token {name}"));
        token(self.write(sql!(update, name)).await?.first().ok_or_else(missing)?)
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
    })
}

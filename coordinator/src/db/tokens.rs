//! Bearer tokens. Only a digest of each secret is stored.

use cairn_shared::proto::v1::{Role, Token};
use cairn_shared::{Failure, Reason};

use super::{Database, Row, each, one, sql};
use crate::name::Name;
use crate::time::timestamp;

const COLUMNS: &str = "name, owner, role, description, created_at, revoked_at";

impl Database {
    pub async fn create_token(&self, digest: &[u8], owner: &Name, role: Role, note: &str) -> Result<Token, Failure> {
        let insert = format!(
            "INSERT INTO tokens (name, digest, owner, role, description, created_at)
             VALUES ($1, $2, $3, $4, $5, {{now}}) RETURNING {COLUMNS}"
        );
        token(&one(self.write(sql!(insert, &Name::random(), digest, owner, role.as_str_name(), note)).await?)?)
    }

    /// The token with this digest, unless it is revoked.
    pub async fn valid_token(&self, digest: &[u8]) -> Result<Option<Token>, Failure> {
        let select = format!("SELECT {COLUMNS} FROM tokens WHERE digest = $1 AND revoked_at IS NULL");
        self.read(sql!(select, digest)).await?.first().map(token).transpose()
    }

    pub async fn tokens(&self, after: &str, limit: usize) -> Result<Vec<Token>, Failure> {
        let select = format!("SELECT {COLUMNS} FROM tokens WHERE name > $1 ORDER BY name LIMIT $2");
        each(&self.read(sql!(select, after, limit)).await?, token)
    }

    pub async fn revoke_token(&self, name: &Name) -> Result<Token, Failure> {
        let update =
            format!("UPDATE tokens SET revoked_at = COALESCE(revoked_at, {{now}}) WHERE name = $1 RETURNING {COLUMNS}");
        let missing = || Reason::TokenNotFound.because(format!("there is no token {name}; see `cairn token list`"));
        token(self.write(sql!(update, name)).await?.first().ok_or_else(missing)?)
    }
}

fn token(row: &Row) -> Result<Token, Failure> {
    Ok(Token {
        name: format!("tokens/{}", row.name("name")?),
        owner: row.get("owner")?,
        role: Role::from_str_name(&row.get::<String>("role")?).unwrap_or_default().into(),
        description: row.get("description")?,
        create_time: Some(timestamp(row.get("created_at")?)),
        revoke_time: row.get::<Option<i64>>("revoked_at")?.map(timestamp),
    })
}

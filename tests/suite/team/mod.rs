//! Running Cairn for a team. Where a test takes both databases, its calls on Postgres go to two replicas.

mod access;
mod audit;
mod metering;
mod reload;
mod runs;
mod sharing;
mod spending;
mod webhooks;

use cairn_tests::rig::v1::{CreateTokenRequest, CreateTokenResponse, Role, Token};
use cairn_tests::rig::{Client, Replica, Rig};

/// A shell command that makes a turn wait for an answer, if its agent has `ask_hosts`. The name is never looked up.
const ASKS: &str = "curl -s http://unlisted.example.org/; true";

/// Another replica on Postgres. SQLite has only one.
async fn second_replica(rig: &Rig) -> Option<Replica> {
    if rig.postgres.is_some() { Some(rig.add_replica().await) } else { None }
}

async fn token(admin: &Client, owner: &str, role: Role) -> CreateTokenResponse {
    let token = Token { owner: owner.into(), role: role.into(), ..Token::default() };
    admin.tokens().create_token(CreateTokenRequest { token: Some(token) }).await.unwrap().into_inner()
}

//! Ends the long calls whose token or share has been withdrawn. One poll serves all of a replica's calls.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use cairn_shared::sync::lock;
use tokio::sync::watch;

use super::tokens::IS_VALID;
use super::{Database, sql};
use crate::db::DbError;
use crate::model::Grant;

const GRANTS_PER_QUERY: usize = 1024;

/// Removing a grant's sender wakes those who wait on it.
#[derive(Default)]
pub(super) struct WatchedGrants(Mutex<HashMap<Grant, watch::Sender<()>>>);

impl Database {
    /// Returns once [`Self::poll_grants`] has found that the grant no longer holds.
    pub async fn until_withdrawn(&self, grant: &Grant) {
        let mut watching = lock(&self.local.grants.0).entry(grant.clone()).or_default().subscribe();
        let _ = watching.changed().await;
    }

    pub async fn poll_grants(&self) -> Result<(), DbError> {
        let watched: Vec<Grant> = {
            let mut grants = lock(&self.local.grants.0);
            grants.retain(|_, sender| !sender.is_closed());
            grants.keys().cloned().collect()
        };
        for grants in watched.chunks(GRANTS_PER_QUERY) {
            let holding = self.holding_among(grants).await?;
            let mut watched = lock(&self.local.grants.0);
            grants.iter().filter(|grant| !holding.contains(grant)).for_each(|grant| drop(watched.remove(grant)));
        }
        Ok(())
    }

    async fn holding_among(&self, grants: &[Grant]) -> Result<HashSet<Grant>, DbError> {
        let (mut tokens, mut sessions, mut holding) = (Vec::new(), Vec::new(), HashSet::new());
        for grant in grants {
            match grant {
                Grant::Token(name) => tokens.push(name),
                Grant::Share { session_id, .. } => sessions.push(*session_id),
            }
        }
        if !tokens.is_empty() {
            let mut query = sql!(format!("SELECT name FROM tokens WHERE {IS_VALID} AND name IN "));
            query.push_list(&tokens);
            for row in self.read(query).await? {
                holding.insert(Grant::Token(row.name("name")?));
            }
        }
        for (session_id, shares) in self.shares_of(&sessions).await? {
            for share in shares {
                let grant = |needs_write| Grant::Share { session_id, guest: share.guest.clone(), needs_write };
                holding.extend([grant(false), grant(share.can_write)]);
            }
        }
        Ok(holding)
    }
}

//! A bearer token, without its secret.

use std::time::SystemTime;

use crate::model::Name;

#[derive(Clone, Debug)]
pub struct Token {
    pub name: Name,
    pub owner: Name,
    /// `None` for a role that a later release added. Such a token may do nothing here.
    pub role: Option<Role>,
    pub description: String,
    pub created_at: SystemTime,
    pub revoked_at: Option<SystemTime>,
    pub expires_at: Option<SystemTime>,
}

/// Each role may do all that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    ReadOnly,
    User,
    Admin,
}

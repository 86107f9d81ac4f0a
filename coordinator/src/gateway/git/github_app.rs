//! Gets a GitHub App's installation tokens, each narrowed to one repository and to the rights of one job.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cairn_shared::sync::lock;
use http::{Method, StatusCode};
use lru::LruCache;
use reqwest::Client;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::{RemoteError, RemoteErrorKind, Rights};
use crate::gateway::forge::{JsonApi, github_api};
use crate::model::repository::RepositoryUrl;
use crate::support::error::ErrorKind;
use crate::support::secret::Secret;

/// A token lasts an hour. It is replaced well before, so that a long fetch does not outlast it.
const REUSE_TIME: Duration = Duration::from_secs(40 * 60);
const CACHED_TOKENS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The app's id, the repository and the rights.
type Scope = (u64, String, Rights);

/// Each token, with the time at which it was asked for.
pub struct AppTokens(Mutex<LruCache<Scope, (Secret, SystemTime)>>);

impl Default for AppTokens {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(CACHED_TOKENS)))
    }
}

impl AppTokens {
    pub(super) async fn get(
        &self,
        client: &Client,
        app: u64,
        key: &Secret,
        location: &RepositoryUrl,
        rights: Rights,
    ) -> Result<Secret, RemoteError> {
        let (name, now) = ((app, location.to_string(), rights), SystemTime::now());
        let cached = lock(&self.0).get(&name).cloned();
        if let Some((token, _)) = cached.filter(|(_, made)| made.elapsed().is_ok_and(|age| age < REUSE_TIME)) {
            return Ok(token);
        }
        let signing_key = key.clone();
        let proof = tokio::task::spawn_blocking(move || signed_proof(app, &signing_key, now)).await??;
        let api = JsonApi { client: client.clone(), base: github_api(location), token: proof };
        let denied = |status: StatusCode, cause: String| {
            let remedy = match status {
                StatusCode::UNAUTHORIZED => format!("check its id, its key in {} and the server's clock", key.variable),
                StatusCode::NOT_FOUND => "install it on that repository".to_owned(),
                _ => format!("give it the permissions {}", permissions(rights)),
            };
            RemoteErrorKind::Denied
                .because(format!("the GitHub App {app} got no token for {location}: {cause}; {remedy}"))
        };
        let installation =
            api.call(Method::GET, &format!("/repos/{}/installation", location.path()), None).await?.or(denied)?;
        let repository = location.path().rsplit('/').next();
        let narrowed = json!({ "repositories": [repository], "permissions": permissions(rights) });
        let path = format!("/app/installations/{}/access_tokens", installation["id"].as_u64().unwrap_or_default());
        let granted = api.call(Method::POST, &path, Some(narrowed)).await?.or(denied)?;
        let token = key.derive(granted["token"].as_str().unwrap_or_default().to_owned());
        lock(&self.0).put(name, (token.clone(), now));
        Ok(token)
    }
}

/// None has `workflows`, since a workflow that an agent has written would run with the repository's secrets.
fn permissions(rights: Rights) -> Value {
    match rights {
        Rights::Fetch => json!({ "contents": "read" }),
        Rights::Push => json!({ "contents": "write" }),
        Rights::OpenPullRequests => json!({ "contents": "read", "metadata": "read", "pull_requests": "write" }),
        Rights::ReadReviews => {
            json!({ "checks": "read", "metadata": "read", "pull_requests": "read", "statuses": "read" })
        }
    }
}

/// The JSON Web Token with which an app proves who it is.
fn signed_proof(app: u64, key: &Secret, now: SystemTime) -> Result<Secret, RemoteError> {
    // Files of variables often hold a key on one line, with `\n` for each line end.
    let pair = match PrivateKeyDer::from_pem_slice(key.expose().replace("\\n", "\n").as_bytes()) {
        Ok(PrivateKeyDer::Pkcs1(der)) => RsaKeyPair::from_der(der.secret_pkcs1_der()).ok(),
        Ok(PrivateKeyDer::Pkcs8(der)) => RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).ok(),
        _ => None,
    };
    let unusable = || {
        RemoteErrorKind::Denied
            .because(format!("{} holds no RSA private key; set it to the text of the app's .pem file", key.variable))
    };
    let pair = pair.ok_or_else(unusable)?;
    // GitHub allows ten minutes, and advises dating it a minute back in case the clocks differ.
    let seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let claims = json!({ "iss": app, "iat": seconds.saturating_sub(60), "exp": seconds + 480 });
    let text = [json!({ "alg": "RS256", "typ": "JWT" }), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let mut signature = vec![0; pair.public().modulus_len()];
    pair.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), text.as_bytes(), &mut signature).map_err(|_| unusable())?;
    Ok(key.derive(format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))))
}

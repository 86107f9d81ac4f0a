//! Amazon Bedrock's runtime API: its paths, its signatures, and the frames of its streams.

use std::time::SystemTime;

use aws_config::Region;
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use cairn_shared::failure::chain;
use cairn_shared::limits::MIB;
use cairn_shared::{Failure, Reason};
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use url::Url;

use super::server::Endpoint;
use crate::support::aws::{Account, CachedCredentials};
use crate::support::secret::{Secret, Secrets};

/// AWS's own limit on a model's id.
const MAX_MODEL_BYTES: usize = 2048;
/// A frame has one event of the model's. A stream with a longer one is no longer read, and so is estimated.
const MAX_FRAME_BYTES: usize = 4 * MIB;

pub struct Signer {
    region: String,
    /// Keys from the server's `secrets`, which the SDK would not find, or from its environment.
    keys: Option<Credentials>,
    credentials: OnceCell<CachedCredentials>,
}

/// Takes the model's events out of an `application/vnd.amazon.eventstream` body.
#[derive(Default)]
pub struct Frames {
    decoder: MessageFrameDecoder,
    unread: BytesMut,
    is_broken: bool,
}

#[derive(Deserialize)]
struct Chunk {
    bytes: String,
}

pub fn url_in(region: Option<&str>) -> String {
    format!("https://bedrock-runtime.{}.amazonaws.com", region.unwrap_or_default())
}

/// The path is built anew, so that a model's id cannot lead to another of the service's operations.
pub fn endpoint(path: &str) -> Option<Endpoint> {
    let (model, operation) = path.strip_prefix("/model/")?.rsplit_once('/')?;
    let model = percent_decode_str(model).decode_utf8().ok()?;
    let is_plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".:_-".contains(&byte))
    };
    let is_served = ["invoke", "invoke-with-response-stream", "count-tokens"].contains(&operation);
    (is_served && model.len() <= MAX_MODEL_BYTES && model.split('/').all(is_plain)).then(|| Endpoint {
        path: format!("/model/{}/{operation}", model.replace(':', "%3A").replace('/', "%2F")),
        only_counts: operation == "count-tokens",
        model: Some(model.into_owned()),
    })
}

impl Signer {
    pub fn new(region: String, secrets: &Secrets) -> Self {
        let token = secrets.get("AWS_SESSION_TOKEN").map(|token| token.expose().to_owned());
        let keys = secrets.get("AWS_ACCESS_KEY_ID").zip(secrets.get("AWS_SECRET_ACCESS_KEY"));
        let keys = keys.map(|(id, secret)| Credentials::new(id.expose(), secret.expose(), token, None, "secrets"));
        Self { region, keys, credentials: OnceCell::new() }
    }

    /// Adds a Signature Version 4 to `headers`. Returns what AWS quotes of it when it refuses one.
    pub async fn sign(&self, url: &Url, headers: &mut HeaderMap, body: Bytes) -> Result<Vec<Secret>, Failure> {
        let credentials = self.credentials().await?;
        let quoted = [Some(credentials.access_key_id()), credentials.session_token()].into_iter().flatten();
        let quoted = quoted.map(|value| Secret::new("the AWS credentials", value)).collect();

        let digest = tokio::task::spawn_blocking(move || hex::encode(Sha256::digest(&body))).await?;
        let identity = credentials.into();
        let parameters = SigningParams::builder().identity(&identity).region(&self.region).name("bedrock");
        let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default());
        // AWS requires its own headers to be signed. A proxy may change the others.
        let signed = headers.iter().filter(|(name, _)| name.as_str().starts_with("x-amz") || *name == "content-type");
        let signed = signed.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let request = SignableRequest::new("POST", url.as_str(), signed, SignableBody::Precomputed(digest));
        let signature =
            sign(request.map_err(Failure::internal)?, &parameters.build().map_err(Failure::internal)?.into());
        for header in signature.map_err(Failure::internal)?.into_parts().0.into_parts().0 {
            let mut value = HeaderValue::try_from(header.value()).map_err(Failure::internal)?;
            value.set_sensitive(true);
            headers.insert(header.name(), value);
        }
        Ok(quoted)
    }

    async fn credentials(&self) -> Result<Credentials, Failure> {
        let missing = |cause: String| {
            Reason::ModelKeyMissing.because(format!(
                "there are no AWS credentials for Bedrock ({cause:.300}); give the server a role, \
                 or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            ))
        };
        let provider = async || match self.keys.clone() {
            Some(keys) => Some(SharedCredentialsProvider::new(keys)),
            None => Account::Ambient.settings(Some(Region::new(self.region.clone()))).await.credentials_provider(),
        };
        let cache = self.credentials.get_or_try_init(async || {
            provider().await.map(CachedCredentials::new).ok_or_else(|| missing("no provider".to_owned()))
        });
        cache.await?.get().await.map_err(|error| missing(chain(&error)))
    }
}

impl Frames {
    /// Calls `on_event` with the JSON of each event that `bytes` completes.
    pub fn read(&mut self, bytes: &[u8], mut on_event: impl FnMut(&[u8])) {
        if !self.is_broken {
            self.unread.extend_from_slice(bytes);
        }
        while !self.is_broken {
            match self.decoder.decode_frame(&mut self.unread) {
                Ok(DecodedFrame::Complete(frame)) => {
                    // A frame with an exception has no `bytes`.
                    let chunk = serde_json::from_slice::<Chunk>(frame.payload()).ok();
                    if let Some(event) = chunk.and_then(|chunk| BASE64_STANDARD.decode(chunk.bytes).ok()) {
                        on_event(&event);
                    }
                }
                Ok(DecodedFrame::Incomplete) if self.unread.len() <= MAX_FRAME_BYTES => return,
                _ => self.is_broken = true,
            }
        }
    }
}

//! A store in S3 or a compatible server. It uses only plain puts, gets, deletes and listings, which all of them have.

mod retry;
mod upload;

use std::ops::Range;
use std::time::SystemTime;

use async_trait::async_trait;
use aws_config::Region;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::types::Object;
use bytes::Bytes;
use cairn_shared::failure::chain;

use self::retry::{AttemptError, Retry, Timeouts};
use self::upload::ServerBehavior;
use super::{Listed, OBJECT_BYTES, Store, StoreError};
use crate::config::StoreConfig;
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::aws::Account;
use crate::support::error::ErrorKind;

/// A server may answer a listing with no objects and a token to go on with. This many in a row is a loop.
const EMPTY_PAGES: usize = 10_000;

pub struct S3Store {
    client: Client,
    bucket: String,
    /// Empty, or ending in a slash.
    prefix: String,
    retry: Retry,
    behavior: ServerBehavior,
}

impl S3Store {
    pub async fn open(
        config: &StoreConfig,
        account: &Account,
        bucket: &str,
        prefix: &str,
    ) -> Result<Self, StorageError> {
        let mut region = config.region.clone().map(Region::new);
        if region.is_none() && config.endpoint.is_some() {
            region = account.local_region().await.or(Some(Region::from_static("us-east-1")));
        }
        let settings = account.settings(region).await;
        if settings.region().is_none() {
            return Err(StorageErrorKind::Misconfigured
                .because("the bucket's region is unknown; set store.region or AWS_REGION"));
        }
        // Left alone, the SDK adds checksum headers and encodings that many servers refuse.
        let mut client = aws_sdk_s3::config::Builder::from(&settings)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .force_path_style(config.path_style.unwrap_or(config.endpoint.is_some()));
        let prefix: String = prefix.split('/').filter(|part| !part.is_empty()).flat_map(|part| [part, "/"]).collect();
        let mut description = format!("s3://{bucket}/{prefix}");
        if let Some(endpoint) = &config.endpoint {
            client = client.endpoint_url(endpoint.trim_end_matches('/'));
            description = format!("{description} at {endpoint}");
        }
        Ok(Self {
            client: Client::from_conf(client.build()),
            bucket: bucket.to_owned(),
            prefix,
            retry: Retry { description, retry_for: config.retry_for.0 },
            behavior: ServerBehavior::default(),
        })
    }

    /// The store's bucket, prefix and server, as text.
    pub fn description(&self) -> &str {
        &self.retry.description
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    async fn download(&self, key: &str, range: Option<&Range<u64>>, timeouts: Timeouts) -> Result<Bytes, AttemptError> {
        let asked = range.map(|range| format!("bytes={}-{}", range.start, range.end.saturating_sub(1)));
        let request = self.client.get_object().bucket(&self.bucket).key(self.full_key(key)).set_range(asked);
        let mut reply = timeouts.wait(0, request.send()).await??;

        let announced = reply.content_length.and_then(|length| u64::try_from(length).ok()).unwrap_or(0);
        let mut body = Vec::with_capacity(announced.min(OBJECT_BYTES).try_into().unwrap_or(0));
        while let Some(piece) = timeouts.wait(0, reply.body.next()).await? {
            body.extend_from_slice(&piece.map_err(|error| AttemptError::Transient(chain(&error)))?);
            if body.len() as u64 > OBJECT_BYTES {
                return Err(AttemptError::Oversized);
            }
        }
        let body = Bytes::from(body);
        let Some(range) = range else { return Ok(body) };
        let within_body = match reply.content_range {
            Some(sent) if sent.starts_with(&format!("bytes {}-", range.start)) => 0..range.end - range.start,
            Some(sent) => return Err(AttemptError::Transient(format!("asked for bytes {range:?}, and got {sent}"))),
            None => range.clone(),
        };
        super::slice(&body, within_body).ok_or(AttemptError::Truncated)
    }

    async fn remove(&self, key: &str, timeouts: Timeouts) -> Result<(), AttemptError> {
        let request = self.client.delete_object().bucket(&self.bucket).key(self.full_key(key));
        match timeouts.wait(0, request.send()).await?.map_err(AttemptError::from) {
            Ok(_) | Err(AttemptError::Missing) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    async fn page(&self, folder: &str, after: Option<&str>, timeouts: Timeouts) -> Result<Vec<Listed>, AttemptError> {
        let folder = if folder.is_empty() { self.prefix.clone() } else { self.full_key(folder) + "/" };
        let first = self.client.list_objects_v2().bucket(&self.bucket).prefix(folder).delimiter("/");
        let mut request = first.clone().set_start_after(after.map(|key| self.full_key(key)));
        for _ in 0..EMPTY_PAGES {
            let reply = timeouts.wait(0, request.send()).await??;
            let page: Vec<_> = reply.contents().iter().filter_map(|object| self.listed(object)).collect();
            match reply.next_continuation_token.filter(|_| page.is_empty() && reply.is_truncated == Some(true)) {
                Some(token) => request = first.clone().continuation_token(token),
                None => return Ok(page),
            }
        }
        Err(AttemptError::Transient("the listing does not end".to_owned()))
    }

    fn listed(&self, object: &Object) -> Option<Listed> {
        // Consoles make an empty object that ends in a slash for each folder.
        let key = object.key()?.strip_prefix(&self.prefix).filter(|key| !key.is_empty() && !key.ends_with('/'))?;
        // An object of unknown age counts as new, so that it is not collected as abandoned.
        let modified = object.last_modified.and_then(|time| time.try_into().ok()).unwrap_or_else(SystemTime::now);
        Some(Listed { key: key.to_owned(), size: object.size.unwrap_or(0).try_into().unwrap_or(0), modified })
    }
}

#[async_trait]
impl Store for S3Store {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        let hashed = bytes.clone();
        let sum = tokio::task::spawn_blocking(move || upload::checksum(&hashed)).await;
        let sum = sum.map_err(|error| StoreError::Unavailable(format!("cannot hash {key}: {error}")))?;
        self.retry.run("write", key, |timeouts| self.upload(key, &bytes, &sum, timeouts)).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Bytes, StoreError> {
        self.retry.run("read", key, |timeouts| self.download(key, Some(&range), timeouts)).await
    }

    async fn fetch(&self, key: &str) -> Result<Bytes, StoreError> {
        self.retry.run("read", key, |timeouts| self.download(key, None, timeouts)).await
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.retry.run("delete", key, |timeouts| self.remove(key, timeouts)).await
    }

    async fn list(&self, folder: &str, after: Option<&str>) -> Result<Vec<Listed>, StoreError> {
        self.retry.run("list", folder, |timeouts| self.page(folder, after, timeouts)).await
    }
}

//! Posts an event to a webhook, signed as Standard Webhooks specifies. A user chooses the URL, so it goes through the
//! same guard as a host that a sandbox chooses.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use cairn_shared::{Failure, Reason};
use http::StatusCode;
use http::header::{CONTENT_TYPE, HOST, USER_AGENT};
use http_body_util::Full;
use ring::hmac;
use tokio::sync::mpsc;
use url::{Position, Url};

use super::Gateway;
use super::egress::{self, Destination, Egress, Policy};
use super::notice::Notices;
use crate::model::{AccessPolicy, HostList, Webhook, WebhookDelivery};

/// How long a receiver has to answer.
pub const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(15);

impl Gateway {
    /// Fails if the URL's host does not resolve, or is one that webhooks may not reach.
    pub async fn check_webhook(&self, url: &Url, private_hosts: HostList) -> Result<(), Failure> {
        self.webhook_egress(private_hosts).admit(&destination(url)?).await.map(drop).map_err(|refusal| {
            let remedy = match refusal.remedy.as_str() {
                "" => "use another URL".to_owned(),
                line => format!("an administrator can allow it under [webhooks] with {line}"),
            };
            Reason::InvalidArgument.because(format!("{}; {remedy}", refusal.message))
        })
    }

    /// Returns the receiver's status, or why there is none. Redirects are not followed.
    pub async fn post_webhook(
        &self,
        webhook: &Webhook,
        delivery: &WebhookDelivery,
        private_hosts: HostList,
    ) -> Result<StatusCode, String> {
        let (url, id, timestamp) = (&webhook.url, delivery.name.as_str(), jiff::Timestamp::now().as_second());
        let key = hmac::Key::new(hmac::HMAC_SHA256, &webhook.secret);
        let signature = hmac::sign(&key, format!("{id}.{timestamp}.{}", delivery.body).as_bytes());
        let request = http::Request::post(&url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("cairn/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
            .body(Full::new(Bytes::from(delivery.body.clone())))
            .map_err(|error| error.to_string())?;
        let destination = destination(url).map_err(|failure| failure.message)?;
        let post = async {
            let mut connection = self.webhook_egress(private_hosts).open(&destination).await?;
            if url.scheme() == "https" {
                connection = egress::encrypt(connection, &destination, &self.clients.tls.clone().into()).await?;
            }
            egress::exchange(connection, &destination, request).await.map(|response| response.status())
        };
        match tokio::time::timeout(WEBHOOK_TIMEOUT, post).await {
            Ok(posted) => posted.map_err(|rejection| rejection.message),
            Err(_) => Err(format!("no answer within {} seconds", WEBHOOK_TIMEOUT.as_secs())),
        }
    }

    fn webhook_egress(&self, private_hosts: HostList) -> Egress {
        let access = AccessPolicy { public_hosts: HostList::any(), private_hosts, ..AccessPolicy::default() };
        Egress::new(Policy::of(&access), self.network.clone(), Arc::new(Notices::new(mpsc::channel(1).0)))
    }
}

fn destination(url: &Url) -> Result<Destination, Failure> {
    let parsed =
        Destination::parse(url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    parsed.map_err(|rejection| Reason::InvalidArgument.because(rejection.message))
}

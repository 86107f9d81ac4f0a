//! Downloads one page. Each redirect is checked against the agent's allowed hosts, like the first request.

use std::time::Duration;

use bytes::Bytes;
use cairn_shared::limits::{KIB, MIB};
use encoding_rs::{Encoding, UTF_8};
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, StatusCode};
use http_body_util::Empty;
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;
use url::{Position, Url};

use super::html;
use crate::gateway::egress::{Destination, Egress};
use crate::gateway::message::Rejection;
use crate::gateway::{egress, message};

pub const MAX_DOWNLOAD_BYTES: usize = 2 * MIB;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;
const MAX_URL_BYTES: usize = 8192;
/// An HTML page must declare its encoding within this many bytes.
const PROLOGUE_BYTES: usize = KIB;

pub struct Page {
    /// After any redirects.
    pub url: Url,
    pub status: StatusCode,
    pub is_truncated: bool,
    headers: HeaderMap,
    body: Vec<u8>,
}

pub async fn get(url: &str, egress: &Egress, tls: &TlsConnector) -> Result<Page, String> {
    let following = async {
        let mut url = Url::parse(url.trim());
        for _ in 0..=MAX_REDIRECTS {
            let checked = check(url.map_err(|error| format!("that is not a valid absolute URL: {error}"))?)?;
            let page = get_once(checked, egress, tls).await.map_err(|rejection| rejection.message)?;
            match page.header(LOCATION) {
                Some(next) if page.status.is_redirection() => url = page.url.join(next),
                _ => return Ok(page),
            }
        }
        Err(format!("the page redirects more than {MAX_REDIRECTS} times"))
    };
    let outcome = tokio::time::timeout(DOWNLOAD_TIMEOUT, following).await;
    outcome.unwrap_or_else(|_| Err(format!("the page did not arrive within {} seconds", DOWNLOAD_TIMEOUT.as_secs())))
}

fn check(url: Url) -> Result<Url, &'static str> {
    if !matches!(url.scheme(), "http" | "https") {
        Err("only http:// and https:// URLs can be fetched")
    } else if !url.username().is_empty() || url.password().is_some() {
        Err("a URL with credentials in it cannot be fetched")
    } else if url.as_str().len() > MAX_URL_BYTES {
        Err("the URL is too long")
    } else {
        Ok(url)
    }
}

async fn get_once(url: Url, egress: &Egress, tls: &TlsConnector) -> Result<Page, Rejection> {
    let port = url.port_or_known_default().unwrap_or_default();
    let destination = Destination::parse(url.host_str().unwrap_or_default(), port)?;
    let request = http::Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(USER_AGENT, concat!("cairn-web-fetch/", env!("CARGO_PKG_VERSION")))
        .header(ACCEPT, "text/html, text/*;q=0.9, */*;q=0.5")
        .header(ACCEPT_ENCODING, "identity")
        .body(Empty::<Bytes>::new())
        .map_err(|error| Rejection::new(StatusCode::BAD_REQUEST, format!("the URL cannot be requested: {error}")))?;
    let mut connection = egress.open(&destination).await?;
    if url.scheme() == "https" {
        connection = egress::encrypt(connection, &destination, tls).await?;
    }
    let (head, body) = egress::exchange(connection, &destination, request).await?.into_parts();
    let read = message::read_start(body, MAX_DOWNLOAD_BYTES).await;
    let (body, is_truncated) = read.map_err(|error| egress::unreachable(&destination, &error))?;
    Ok(Page { url, status: head.status, is_truncated, headers: head.headers, body })
}

impl Page {
    /// Decodes the page, and converts HTML to text. It may block for seconds, and gives up if `abandoned` is cancelled.
    pub fn text(&self, abandoned: &CancellationToken) -> Result<String, String> {
        let content_type = self.header(CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
        let (kind, parameters) = content_type.split_once(';').unwrap_or((&content_type, ""));
        let is_compressed = self.header(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity");
        let is_media = ["image/", "audio/", "video/", "font/", "application/pdf"].iter().any(|k| kind.starts_with(k));
        let refusal = || format!("{} is not plain text ({kind:.100}); download it with curl instead", self.url);
        if is_compressed || is_media {
            return Err(refusal());
        }
        let may_be_html = kind.contains("html") || kind.is_empty();
        let encoding = charset(parameters).or_else(|| may_be_html.then(|| self.meta_charset())?);
        // A byte-order mark overrides both the header and the `<meta>` tag.
        let (text, _, _) = encoding.unwrap_or(UTF_8).decode(&self.body);
        if text.contains('\0') {
            return Err(refusal());
        }
        let is_html = kind.contains("html") || kind.is_empty() && text.trim_start().starts_with('<');
        if is_html { html::to_text(&text, &self.url, abandoned) } else { Ok(text.into_owned()) }
    }

    fn meta_charset(&self) -> Option<&'static Encoding> {
        let prologue = String::from_utf8_lossy(&self.body[..self.body.len().min(PROLOGUE_BYTES)]).to_ascii_lowercase();
        let named = prologue.split("<meta").skip(1).find_map(|rest| charset(rest.split('>').next()?));
        // A tag that could be read as ASCII is not in UTF-16, whatever it says.
        named.map(Encoding::output_encoding)
    }

    fn header(&self, name: HeaderName) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }
}

fn charset(parameters: &str) -> Option<&'static Encoding> {
    let (_, value) = parameters.split_once("charset=")?;
    let label = value.split(['"', '\'', ';', ' ', '/']).find(|word| !word.is_empty())?;
    Encoding::for_label_no_replacement(label.as_bytes())
}

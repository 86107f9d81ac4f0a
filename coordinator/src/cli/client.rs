//! Finds the server, and proves who is calling.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use cairn_shared::Reason;
use cairn_shared::failure::chain;
use cairn_shared::proto::v1::agent_service_client::AgentServiceClient;
use cairn_shared::proto::v1::checkpoint_service_client::CheckpointServiceClient;
use cairn_shared::proto::v1::run_service_client::RunServiceClient;
use cairn_shared::proto::v1::schedule_service_client::ScheduleServiceClient;
use cairn_shared::proto::v1::session_service_client::SessionServiceClient;
use cairn_shared::proto::v1::store_service_client::StoreServiceClient;
use cairn_shared::proto::v1::token_service_client::TokenServiceClient;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};
use url::{Host, Url};

use super::error::{Error, Result};
use crate::config::{Config, DEFAULT_ADDRESS, TOKEN_FILE, default_data_dir};

/// The most items that the server puts in a page.
pub const PAGE_SIZE: i32 = 1000;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A stream can be quiet for an hour, so only pings reveal a server that has frozen or vanished.
const PING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server, whose token goes in CAIRN_TOKEN [default: the local one]
    #[arg(long, global = true, env = "CAIRN_SERVER", hide_env_values = true, value_name = "URL")]
    server: Option<String>,
    /// Whose sessions or token to work on (administrators only)
    #[arg(long, global = true, env = "CAIRN_OWNER", hide_env_values = true, value_name = "OWNER")]
    pub owner: Option<String>,
    /// Trust this PEM certificate authority instead of the system's
    #[arg(long, global = true, env = "CAIRN_CA_CERT", hide_env_values = true, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Present this PEM certificate to the server
    #[arg(long, global = true, env = "CAIRN_CLIENT_CERT", hide_env_values = true, value_name = "FILE")]
    client_cert: Option<PathBuf>,
    /// The PEM key of the client certificate
    #[arg(long, global = true, env = "CAIRN_CLIENT_KEY", hide_env_values = true, value_name = "FILE")]
    client_key: Option<PathBuf>,
}

pub type Transport = InterceptedService<Channel, Credentials>;

/// Connects again by itself when a call follows a lost connection.
#[derive(Clone)]
pub struct Client(Transport);

#[derive(Clone)]
pub struct Credentials {
    authorization: AsciiMetadataValue,
    owner: Option<AsciiMetadataValue>,
}

impl Connection {
    pub async fn open(&self) -> Result<Client> {
        let chosen = self.server.as_deref().filter(|server| !server.is_empty());
        let url = match chosen {
            Some(server) => parse_server(server)?,
            None => local_server()?,
        };
        let channel = self.endpoint(&url)?.connect().await.map_err(|error| {
            let remedy = match chosen {
                None => "start one with `cairn serve`, or set CAIRN_SERVER",
                Some(_) if url.scheme() == "https" => "check CAIRN_SERVER and CAIRN_CA_CERT, and that it is running",
                Some(_) => "check CAIRN_SERVER, and that it is running",
            };
            let (origin, cause) = (url.origin().ascii_serialization(), chain(&error));
            let cause = cause.trim_start_matches("transport error: ");
            Reason::ServerUnreachable.because(format!("cannot reach a server at {origin}: {cause}; {remedy}"))
        })?;
        let mut authorization = header("CAIRN_TOKEN", &format!("Bearer {}", token_for(&url)?.trim()))?;
        authorization.set_sensitive(true);
        let owner = self.owner.as_deref().filter(|owner| !owner.is_empty());
        let owner = owner.map(|owner| header("--owner", owner)).transpose()?;
        Ok(Client(InterceptedService::new(channel, Credentials { authorization, owner })))
    }

    fn endpoint(&self, url: &Url) -> Result<Endpoint> {
        let misuse = |error: tonic::transport::Error| Error::Misuse(format!("cannot use {url}: {}", chain(&error)));
        let endpoint = Endpoint::from_shared(url.to_string())
            .map_err(misuse)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL);
        if url.scheme() == "http" {
            return Ok(endpoint);
        }
        let read = |path: &Path| fs::read(path).map_err(Error::file("read", path));
        let tls = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
        let tls = match &self.ca_cert {
            Some(path) => tls.ca_certificate(Certificate::from_pem(read(path)?)),
            None => tls.with_native_roots(),
        };
        let tls = match (&self.client_cert, &self.client_key) {
            (Some(certificate), Some(key)) => tls.identity(Identity::from_pem(read(certificate)?, read(key)?)),
            (None, None) => tls,
            _ => return Err(Error::Misuse("give --client-cert and --client-key together".to_owned())),
        };
        endpoint.tls_config(tls).map_err(misuse)
    }
}

fn parse_server(text: &str) -> Result<Url> {
    let text = text.trim();
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
    let is_plain = |url: &Url| url.path() == "/" && url.username().is_empty() && url.password().is_none();
    url.ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_plain(url)).ok_or_else(|| {
        Error::Misuse("CAIRN_SERVER and --server must be http://HOST:PORT or https://HOST:PORT".to_owned())
    })
}

pub fn config_from_environment() -> Option<PathBuf> {
    env::var_os("CAIRN_CONFIG").filter(|file| !file.is_empty()).map(PathBuf::from)
}

/// The configuration that `cairn serve` would use here, if it is not the default one.
fn local_config() -> Result<Option<Config>> {
    Ok(config_from_environment().map(|file| Config::load(Some(&file))).transpose()?)
}

fn local_server() -> Result<Url> {
    let Some(config) = local_config()? else { return parse_server(DEFAULT_ADDRESS) };
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    let address = config.listen.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:");
    parse_server(&format!("{scheme}://{address}"))
}

/// The local administrator's token never leaves this machine unless it is asked for by name.
fn token_for(server: &Url) -> Result<String> {
    if let Some(token) = env::var("CAIRN_TOKEN").ok().filter(|token| !token.is_empty()) {
        return Ok(token);
    }
    let missing = |why: String| Reason::Unauthenticated.because(format!("{why}; set CAIRN_TOKEN"));
    if !is_loopback(server) {
        return Err(missing(format!("{server} is not on loopback, so the local token is not sent to it")).into());
    }
    let data_dir = local_config()?.map(|config| config.data_dir).or_else(default_data_dir);
    let file = data_dir.ok_or_else(|| missing("there is no home folder to hold a token".to_owned()))?.join(TOKEN_FILE);
    Ok(fs::read_to_string(&file).map_err(|error| missing(format!("cannot read {}: {error}", file.display())))?)
}

fn is_loopback(server: &Url) -> bool {
    match server.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => IpAddr::from(address).to_canonical().is_loopback(),
        None => false,
    }
}

fn header(source: &str, value: &str) -> Result<AsciiMetadataValue> {
    let value = value.parse().ok().filter(|_| value.is_ascii());
    value.ok_or_else(|| Error::Misuse(format!("{source} must be printable ASCII")))
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.authorization.clone());
        if let Some(owner) = &self.owner {
            request.metadata_mut().insert("cairn-owner", owner.clone());
        }
        Ok(request)
    }
}

impl Client {
    pub fn agents(&self) -> AgentServiceClient<Transport> {
        AgentServiceClient::new(self.0.clone())
    }

    pub fn sessions(&self) -> SessionServiceClient<Transport> {
        SessionServiceClient::new(self.0.clone())
    }

    pub fn runs(&self) -> RunServiceClient<Transport> {
        RunServiceClient::new(self.0.clone())
    }

    pub fn checkpoints(&self) -> CheckpointServiceClient<Transport> {
        CheckpointServiceClient::new(self.0.clone())
    }

    pub fn schedules(&self) -> ScheduleServiceClient<Transport> {
        ScheduleServiceClient::new(self.0.clone())
    }

    pub fn store(&self) -> StoreServiceClient<Transport> {
        StoreServiceClient::new(self.0.clone())
    }

    pub fn tokens(&self) -> TokenServiceClient<Transport> {
        TokenServiceClient::new(self.0.clone())
    }
}

/// Up to `limit` items of a paged list. `fetch` takes a page token, and returns that page and the next token.
pub async fn pages<T>(limit: usize, fetch: impl AsyncFn(String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut items, mut token) = (Vec::new(), String::new());
    loop {
        let (page, next) = fetch(token).await?;
        items.extend(page);
        if next.is_empty() || items.len() >= limit {
            items.truncate(limit);
            return Ok(items);
        }
        token = next;
    }
}

/// A field that the API always sets.
pub fn required<T>(field: Option<T>) -> Result<T> {
    field.ok_or_else(|| Reason::Internal.because("the server's reply is incomplete").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_servers_get_the_local_token() {
        for server in ["localhost:1", "http://127.0.0.2:1", "https://[::1]:1/", "http://[::ffff:127.0.0.1]:1"] {
            assert!(is_loopback(&parse_server(server).unwrap()), "{server}");
        }
        for server in ["localhost.example.org:1", "http://192.0.2.1:1", "https://127.0.0.1.example.org", "[::]:1"] {
            assert!(!is_loopback(&parse_server(server).unwrap()), "{server}");
        }
        assert!(parse_server("http://127.0.0.1:1@example.org").is_err());
    }
}

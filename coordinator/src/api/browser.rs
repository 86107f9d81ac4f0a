//! What a browser's request must show before it is trusted.
//!
//! A sign-in's secret has two halves. One is an HttpOnly cookie, which no script can read. The other is the *page key*,
//! which only pages of the console's own origin can read and send. So another site cannot use the cookie, and neither can
//! a server on another port of the same host, such as a visit's forwarded one, although browsers send it cookies too.

use std::net::IpAddr;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
use http::header::{COOKIE, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;

use crate::config::Config;

const PAGE_KEY_HEADER: &str = "cairn-page-key";

/// The address at which a browser has reached the server.
#[derive(Clone)]
pub struct Site {
    /// It has the port in it, so that servers on one host keep their sign-ins apart.
    cookie_name: String,
    is_https: bool,
}

impl Site {
    /// Fails if the request names a host that is not this server's. Anybody can point a name of theirs at its address,
    /// and a browser would then take their pages and the console for one origin.
    pub fn of(request: &Parts, config: &Config) -> Result<Self, Failure> {
        let named = request.uri.authority().cloned().or_else(|| header(request, HOST)?.parse::<Authority>().ok());
        let named = named.ok_or_else(|| Reason::InvalidArgument.because("the request names no host; send `Host`"))?;
        let host = named.host().to_ascii_lowercase();
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if !is_address && host != "localhost" && !config.console.hosts.iter().any(|it| it.eq_ignore_ascii_case(&host)) {
            return Err(Reason::PermissionDenied.because(format!(
                "the console is not served at {host:.200}; if that is this server's name, add it to console.hosts"
            )));
        }
        let is_https = config.tls.is_some() || header(request, ORIGIN).is_some_and(|it| it.starts_with("https:"));
        Ok(Self { cookie_name: format!("cairn-{}", named.port_u16().unwrap_or(0)), is_https })
    }

    /// The same for a call, which must also come from one of the site's own pages.
    pub fn of_call(request: &Parts, config: &Config) -> Result<Self, Failure> {
        if header(request, "sec-fetch-site").is_some_and(|site| site != "same-origin") {
            return Err(
                Reason::PermissionDenied.because("the call came from another site's page; use the console's own")
            );
        }
        Self::of(request, config)
    }

    /// The whole secret of the request's sign-in, if it has both halves.
    pub fn secret(&self, request: &Parts) -> Option<String> {
        let cookies = request.headers.get_all(COOKIE).iter().filter_map(|list| list.to_str().ok());
        let mut cookies = cookies.flat_map(|list| list.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        Some(join(cookies.find(|(name, _)| *name == self.cookie_name)?.1, header(request, PAGE_KEY_HEADER)?))
    }

    /// The value of a `Set-Cookie` header.
    pub fn cookie(&self, value: &str, lifetime: Duration) -> String {
        let (name, seconds, secure) =
            (&self.cookie_name, lifetime.as_secs(), if self.is_https { "; Secure" } else { "" });
        format!("{name}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict{secure}")
    }
}

pub fn has_page_key(request: &Parts) -> bool {
    request.headers.contains_key(PAGE_KEY_HEADER)
}

pub fn join(cookie: &str, page_key: &str) -> String {
    format!("{cookie} {page_key}")
}

fn header(request: &Parts, name: impl http::header::AsHeaderName) -> Option<&str> {
    request.headers.get(name)?.to_str().ok()
}

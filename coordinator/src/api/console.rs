//! Serves the web console's files. They are the same for everybody, so they need no token.

use std::io::Write;

use bytes::Bytes;
use cairn_console::{FILES, File, PAGE};
use cairn_shared::Failure;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use http::request::Parts;
use http::{Response, StatusCode};
use http_body_util::Full;
use sha2::{Digest, Sha256};
use tonic::body::Body;

/// The console shows what agents and repositories made. Even if it had a fault, none of that could run, load anything or
/// be framed by another site.
const HEADERS: [(&str, &str); 8] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-cache"),
    ("vary", "accept-encoding"),
];

pub struct Console {
    page: Served,
    files: Vec<Served>,
}

struct Served {
    file: &'static File,
    gzipped: Bytes,
    etag: String,
}

impl Console {
    pub fn new() -> Result<Self, Failure> {
        Ok(Self { page: Served::new(&PAGE)?, files: FILES.iter().map(Served::new).collect::<Result<_, _>>()? })
    }

    /// Any path that is not a file's gets the page, whose script knows the views.
    pub fn serve(&self, request: &Parts) -> Result<Response<Body>, Failure> {
        let served = self.files.iter().find(|it| it.file.path == request.uri.path()).unwrap_or(&self.page);
        let has = |name, word: &str| {
            request.headers.get(name).and_then(|it| it.to_str().ok()).is_some_and(|it| it.contains(word))
        };
        let response =
            HEADERS.iter().fold(Response::builder(), |response, (name, value)| response.header(*name, *value));
        let response = response.header(CONTENT_TYPE, served.file.media_type).header(ETAG, format!("W/{}", served.etag));
        let (response, content) = if has(IF_NONE_MATCH, &served.etag) {
            (response.status(StatusCode::NOT_MODIFIED), Bytes::new())
        } else if has(ACCEPT_ENCODING, "gzip") {
            (response.header(CONTENT_ENCODING, "gzip"), served.gzipped.clone())
        } else {
            (response, Bytes::from_static(served.file.content))
        };
        response.body(Body::new(Full::new(content))).map_err(Failure::internal)
    }
}

impl Served {
    fn new(file: &'static File) -> Result<Self, Failure> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        let gzipped = encoder.write_all(file.content).and_then(|()| encoder.finish()).map_err(Failure::internal)?;
        Ok(Self {
            file,
            gzipped: gzipped.into(),
            etag: format!("\"{:.16}\"", hex::encode(Sha256::digest(file.content))),
        })
    }
}

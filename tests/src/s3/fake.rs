//! An S3 server in this process, with one bucket, that misbehaves on request.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::request::Parts;
use http::{Method, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{Bucket, KEY_ID, NAME};

const SHA256_HEADER: &str = "x-amz-checksum-sha256";
const PAGE_OBJECTS: usize = 7;

/// What the server does with `x-amz-checksum-*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksums {
    Checked,
    Ignored,
    /// Returned as if they had been checked.
    Parroted,
    /// As is `aws-chunked`.
    Rejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A status and an S3 error code.
    Error(u16, &'static str),
    /// Never answers.
    Stall,
    /// Does the work, and closes the connection.
    LoseReply,
    /// Changes a byte of an upload on its way in.
    FlipByte,
    /// Acknowledges an upload, and drops it.
    Discard,
    /// Sends half of a download, and then nothing.
    StallBody,
    /// Sends half of a download, and closes the connection.
    CutBody,
    /// Sends the whole object.
    IgnoreRange,
}

#[derive(Clone, Debug)]
pub struct Logged {
    pub method: Method,
    /// With the prefix. Empty for a listing.
    pub key: String,
    pub is_ranged: bool,
    pub fault: Option<Fault>,
}

/// Stops on drop.
pub struct FakeS3 {
    pub bucket: Bucket,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<()>,
}

struct State {
    checksums: Checksums,
    objects: BTreeMap<String, (Bytes, Timestamp)>,
    /// Each is for the next request with its method.
    faults: Vec<(Method, Fault)>,
    standing_fault: Option<Fault>,
    log: Vec<Logged>,
}

impl FakeS3 {
    pub async fn start(checksums: Checksums) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let bucket = Bucket { endpoint: format!("http://{}", listener.local_addr()?) };
        let state = State { checksums, objects: BTreeMap::new(), faults: vec![], standing_fault: None, log: vec![] };
        let state = Arc::new(Mutex::new(state));
        let server = AbortOnDropHandle::new(tokio::spawn(serve(listener, state.clone())));
        Ok(Self { bucket, state, _server: server })
    }

    /// Spoils one later request with this method. Faults take their turns in order.
    pub fn inject(&self, method: Method, fault: Fault) {
        self.state().faults.push((method, fault));
    }

    /// Spoils every request, until it is set to `None`.
    pub fn set_standing_fault(&self, fault: Option<Fault>) {
        self.state().standing_fault = fault;
    }

    /// The requests since the last call.
    pub fn take_log(&self) -> Vec<Logged> {
        std::mem::take(&mut self.state().log)
    }

    /// What the bucket really holds, by full key.
    pub fn objects(&self) -> BTreeMap<String, Bytes> {
        self.state().objects.iter().map(|(key, (bytes, _))| (key.clone(), bytes.clone())).collect()
    }

    /// Changes a byte at rest.
    pub fn damage_largest_object(&self) {
        if let Some((bytes, _)) = self.state().objects.values_mut().max_by_key(|(bytes, _)| bytes.len()) {
            *bytes = flipped(bytes);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

async fn serve(listener: TcpListener, state: Arc<Mutex<State>>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let _ = socket.set_nodelay(true);
        let state = state.clone();
        let service = service_fn(move |request| answer(state.clone(), request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

async fn answer(
    state: Arc<Mutex<State>>,
    request: Request<Incoming>,
) -> io::Result<Response<UnsyncBoxBody<Bytes, io::Error>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let (fault, response) = state.lock().unwrap().handle(&head, body);
    let (mut head, body) = response.map_err(io::Error::other)?.into_parts();
    let ending = match fault {
        Some(Fault::Stall) => return std::future::pending().await,
        Some(Fault::LoseReply) => return Err(io::Error::other("lost")),
        Some(Fault::StallBody) => stream::pending().boxed(),
        Some(Fault::CutBody) => {
            // Yielding lets the first half leave.
            stream::once(async { tokio::task::yield_now().await }).map(|()| Err(io::Error::other("cut"))).boxed()
        }
        _ => return Ok(Response::from_parts(head, Full::new(body).map_err(io::Error::other).boxed_unsync())),
    };
    head.headers.insert("content-length", body.len().into());
    let half = stream::iter([Ok(Frame::data(body.slice(..body.len() / 2)))]);
    Ok(Response::from_parts(head, StreamBody::new(half.chain(ending)).boxed_unsync()))
}

type Reply = http::Result<Response<Bytes>>;

impl State {
    fn handle(&mut self, head: &Parts, body: Bytes) -> (Option<Fault>, Reply) {
        let path = head.uri.path().trim_start_matches('/');
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        let queued = self.faults.iter().position(|(method, _)| *method == head.method);
        let fault = self.standing_fault.or_else(|| queued.map(|index| self.faults.remove(index).1));
        let range = header(head, "range").filter(|_| fault != Some(Fault::IgnoreRange));
        self.log.push(Logged { method: head.method.clone(), key: key.to_owned(), is_ranged: range.is_some(), fault });

        let is_signed = header(head, "authorization").is_some_and(|value| value.contains(&format!("={KEY_ID}/")));
        let is_modern = head.headers.keys().any(|name| name.as_str().contains("checksum"))
            || header(head, "content-encoding").is_some_and(|encoding| encoding.contains("aws-chunked"));
        let reply = match (fault, &head.method) {
            (Some(Fault::Error(status, code)), _) => error(status, code),
            (Some(Fault::Stall | Fault::Discard), _) => Ok(Response::default()),
            _ if !is_signed => error(403, "InvalidAccessKeyId"),
            _ if bucket != NAME => error(404, "NoSuchBucket"),
            _ if is_modern && self.checksums == Checksums::Rejected => error(501, "NotImplemented"),
            (Some(Fault::FlipByte), &Method::PUT) => self.put(key, head, flipped(&body)),
            (_, &Method::PUT) => self.put(key, head, body),
            (_, &Method::GET) if key.is_empty() => self.list(head.uri.query().unwrap_or_default()),
            (_, &Method::GET) => self.get(key, range),
            (_, &Method::DELETE) => {
                self.objects.remove(key);
                Response::builder().status(204).body(Bytes::new())
            }
            _ => error(501, "NotImplemented"),
        };
        (fault, reply)
    }

    fn put(&mut self, key: &str, head: &Parts, body: Bytes) -> Reply {
        let mut reply = Response::builder();
        match (header(head, SHA256_HEADER), self.checksums) {
            (Some(sum), Checksums::Checked) if sum != BASE64_STANDARD.encode(Sha256::digest(&body)) => {
                return error(400, "BadDigest");
            }
            (Some(sum), Checksums::Checked | Checksums::Parroted) => reply = reply.header(SHA256_HEADER, sum),
            _ => {}
        }
        self.objects.insert(key.to_owned(), (body, Timestamp::now()));
        reply.body(Bytes::new())
    }

    fn get(&self, key: &str, range: Option<&str>) -> Reply {
        let Some((bytes, _)) = self.objects.get(key) else { return error(404, "NoSuchKey") };
        let Some(range) = range else { return Ok(Response::new(bytes.clone())) };
        let bounds = range.strip_prefix("bytes=").and_then(|bounds| bounds.split_once('-'));
        match bounds.map(|(first, last)| (first.parse::<usize>(), last.parse::<usize>())) {
            Some((Ok(first), Ok(last))) if first <= last && first < bytes.len() => {
                let last = last.min(bytes.len() - 1);
                let sent = format!("bytes {first}-{last}/{}", bytes.len());
                Response::builder().status(206).header("content-range", sent).body(bytes.slice(first..=last))
            }
            _ => error(416, "InvalidRange"),
        }
    }

    /// Every listing begins with an empty page, as S3's may after many deletions.
    fn list(&self, query: &str) -> Reply {
        let query: HashMap<_, _> = url::form_urlencoded::parse(query.as_bytes()).collect();
        let parameter = |name: &str| query.get(name).map_or("", |value| &**value);
        let (after, room) = match parameter("continuation-token").strip_prefix("after:") {
            Some(after) => (after, PAGE_OBJECTS),
            None => (parameter("start-after"), 0),
        };
        let is_listed = |key: &str| {
            let name = key.strip_prefix(parameter("prefix"));
            key > after && name.is_some_and(|name| parameter("delimiter").is_empty() || !name.contains('/'))
        };
        let mut objects = self.objects.iter().filter(|(key, _)| is_listed(key));
        let (mut xml, mut last) = (String::new(), after);
        for (key, (bytes, modified)) in objects.by_ref().take(room) {
            let size = bytes.len();
            xml += &format!("<Contents><Key>{key}</Key><Size>{size}</Size>");
            xml += &format!("<LastModified>{modified:.3}</LastModified></Contents>");
            last = key;
        }
        if objects.next().is_some() {
            xml +=
                &format!("<IsTruncated>true</IsTruncated><NextContinuationToken>after:{last}</NextContinuationToken>");
        }
        Ok(Response::new(format!("<ListBucketResult>{xml}</ListBucketResult>").into()))
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

fn error(status: u16, code: &str) -> Reply {
    Response::builder().status(status).body(format!("<Error><Code>{code}</Code></Error>").into())
}

fn flipped(bytes: &[u8]) -> Bytes {
    let mut bytes = bytes.to_vec();
    let middle = bytes.len() / 2;
    if let Some(byte) = bytes.get_mut(middle) {
        *byte ^= 1;
    }
    bytes.into()
}

//! Checks Signature Version 4, from its specification and without the SDK's signer.

use hmac::{Hmac, KeyInit, Mac};
use http::request::Parts;
use jiff::Timestamp;
use sha2::{Digest, Sha256};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const SKEW_SECONDS: i64 = 300;

pub struct Verifier<'a> {
    pub key_id: &'a str,
    pub secret: &'a str,
    pub region: &'a str,
    pub service: &'a str,
}

impl Verifier<'_> {
    /// Says why the request is not signed with these keys, if it is not.
    pub fn verify(&self, request: &Parts, body: &[u8], now: Timestamp) -> Result<(), String> {
        let header = |name: &str| {
            let values = request.headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
            let values: Vec<_> = values.map(|value| value.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            if values.is_empty() { Err(format!("there is no {name} header")) } else { Ok(values.join(",")) }
        };
        let authorization = header("authorization")?;
        let fields = authorization.strip_prefix(ALGORITHM).ok_or("the algorithm is unknown")?;
        let field = |name: &str| {
            let value = fields.split(',').find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='));
            value.ok_or(format!("the authorization has no {name}"))
        };

        let time = header("x-amz-date")?;
        let signed_at: Timestamp = time.parse().map_err(|_| "the date is malformed")?;
        if now.duration_since(signed_at).as_secs().abs() > SKEW_SECONDS {
            return Err("the signature has expired".to_owned());
        }
        let scope = [time.get(..8).unwrap_or_default(), self.region, self.service, "aws4_request"];
        if field("Credential")? != format!("{}/{}", self.key_id, scope.join("/")) {
            return Err(format!("the credential should be {}/{}", self.key_id, scope.join("/")));
        }
        let signed_names = field("SignedHeaders")?;
        let must_be_signed = |name: &&str| *name == "host" || name.starts_with("x-amz-") || name.contains("agentcore");
        let mut sensitive = request.headers.keys().map(|name| name.as_str()).filter(must_be_signed);
        // The Rust SDK leaves its own description out of the signature, and AWS lets it.
        if let Some(name) =
            sensitive.find(|name| *name != "x-amz-user-agent" && !signed_names.split(';').any(|n| n == *name))
        {
            return Err(format!("{name} is not signed"));
        }

        let mut signed_headers = String::new();
        for name in signed_names.split(';') {
            signed_headers += &format!("{name}:{}\n", header(name)?);
        }
        // For every service but S3, the path is encoded once more than it was sent.
        let path = request.uri.path().split('/').map(encode).collect::<Vec<_>>().join("/");
        let query = canonical_query(request.uri.query().unwrap_or_default());
        let canonical = [request.method.as_str(), &path, &query, &signed_headers, signed_names, &hash(body)].join("\n");
        let to_sign = [ALGORITHM, &time, &scope.join("/"), &hash(canonical.as_bytes())].join("\n");
        let secret = format!("AWS4{}", self.secret).into_bytes();
        let signature = scope.into_iter().chain([to_sign.as_str()]).fold(secret, |key, text| mac(&key, text));
        if hex::encode(signature) == field("Signature")? { Ok(()) } else { Err("the signature is wrong".to_owned()) }
    }
}

fn canonical_query(query: &str) -> String {
    let pairs = url::form_urlencoded::parse(query.as_bytes());
    let mut pairs: Vec<_> = pairs.map(|(name, value)| (encode(&name), encode(&value))).collect();
    pairs.sort();
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&")
}

pub(super) fn encode(text: &str) -> String {
    let is_unreserved = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    text.bytes()
        .map(|byte| if is_unreserved(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

fn hash(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn mac(key: &[u8], text: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(text).finalize().into_bytes().to_vec()
}

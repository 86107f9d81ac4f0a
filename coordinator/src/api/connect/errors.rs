//! gRPC's errors in Connect's form.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::Full;
use prost::Message;
use serde_json::{Value, json};
use tonic::body::Body;
use tonic::{Code, Status};
use tonic_types::StatusExt;

/// The error in gRPC's headers or trailers, if there is one.
pub fn in_headers(headers: &HeaderMap) -> Option<Status> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok)
}

pub fn response(http_status: StatusCode, status: &Status) -> Response<Body> {
    let mut response = Response::new(Body::new(Full::new(bytes::Bytes::from(describe(status).to_string()))));
    *response.status_mut() = http_status;
    let (headers, metadata) = (response.headers_mut(), status.metadata().clone().into_headers());
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.extend(
        metadata.into_iter().filter_map(|(name, value)| Some((name.filter(|it| it == "cairn-reason")?, value))),
    );
    response
}

/// `debug` has the reason as plain JSON, for a client that has no stubs to decode `value` with.
pub fn describe(status: &Status) -> Value {
    let encoded = tonic_types::Status::decode(status.details()).unwrap_or_default().details;
    let details = encoded.iter().zip(status.get_details_error_info()).map(|(detail, info)| {
        json!({
            "type": detail.type_url.rsplit('/').next(),
            "value": BASE64_STANDARD_NO_PAD.encode(&detail.value),
            "debug": { "reason": info.reason, "domain": info.domain },
        })
    });
    json!({ "code": name_and_status(status.code()).0, "message": status.message(), "details": details.collect::<Value>() })
}

/// As the Connect protocol lists them.
pub fn name_and_status(code: Code) -> (&'static str, StatusCode) {
    let (name, status) = match code {
        Code::Cancelled => ("canceled", 499),
        Code::Ok | Code::Unknown => ("unknown", 500),
        Code::InvalidArgument => ("invalid_argument", 400),
        Code::DeadlineExceeded => ("deadline_exceeded", 504),
        Code::NotFound => ("not_found", 404),
        Code::AlreadyExists => ("already_exists", 409),
        Code::PermissionDenied => ("permission_denied", 403),
        Code::ResourceExhausted => ("resource_exhausted", 429),
        Code::FailedPrecondition => ("failed_precondition", 400),
        Code::Aborted => ("aborted", 409),
        Code::OutOfRange => ("out_of_range", 400),
        Code::Unimplemented => ("unimplemented", 501),
        Code::Internal => ("internal", 500),
        Code::Unavailable => ("unavailable", 503),
        Code::DataLoss => ("data_loss", 500),
        Code::Unauthenticated => ("unauthenticated", 401),
    };
    (name, StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR))
}

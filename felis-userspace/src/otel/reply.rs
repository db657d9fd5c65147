//! What a collector's reply means. <https://opentelemetry.io/docs/specs/otlp/#failures>

use std::time::{Duration, SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderMap, StatusCode, header};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceResponse;
use percent_encoding::percent_decode;
use prost::Message;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::text::grpc_code;

pub struct ExportFailure {
    pub reason: String,
    pub kind: FailureKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// Trying again may help, after the delay if the collector has asked for one.
    Retryable { delay: Option<Duration> },
    /// The collector will never take the request.
    Rejected,
    /// The collector has taken all but this many of the items.
    PartlyRejected { items: u64 },
}

pub fn http_failure(status: StatusCode, headers: &HeaderMap) -> ExportFailure {
    let kind = match status.as_u16() {
        429 | 502..=504 => FailureKind::Retryable {
            delay: retry_after(headers),
        },
        _ => FailureKind::Rejected,
    };
    ExportFailure {
        reason: format!("it answers {status}"),
        kind,
    }
}

/// Reads `Retry-After`, which is seconds or a date (RFC 9110, section 10.2.3).
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok(),
    }
}

pub fn judge_grpc_status(trailers: &HeaderMap) -> Result<(), ExportFailure> {
    let status = grpc_status(trailers);
    let delay = status.get_details_retry_info().map(|info| info.retry_delay);
    let kind = match status.code() {
        Code::Ok => return Ok(()),
        Code::Aborted
        | Code::Cancelled
        | Code::DataLoss
        | Code::DeadlineExceeded
        | Code::OutOfRange
        | Code::Unavailable => FailureKind::Retryable {
            delay: delay.flatten(),
        },
        // Without `RetryInfo` it may mean that the request is too large.
        Code::ResourceExhausted if delay.is_some() => FailureKind::Retryable {
            delay: delay.flatten(),
        },
        _ => FailureKind::Rejected,
    };
    let reason = format!(
        "it answers {}: {}",
        grpc_code(status.code()),
        status.message()
    );
    Err(ExportFailure { reason, kind })
}

/// Reads a status. tonic's own reader panics on details that are not base64.
fn grpc_status(trailers: &HeaderMap) -> Status {
    let bytes = |name| {
        trailers
            .get(name)
            .map_or(&b""[..], |value| value.as_bytes())
    };
    let unpadded = bytes(Status::GRPC_STATUS_DETAILS)
        .split(|byte| *byte == b'=')
        .next();
    let details = BASE64_STANDARD_NO_PAD.decode(unpadded.unwrap_or_default());
    Status::with_details(
        Code::from_bytes(bytes(Status::GRPC_STATUS)),
        percent_decode(bytes(Status::GRPC_MESSAGE)).decode_utf8_lossy(),
        details.unwrap_or_default().into(),
    )
}

/// Reads a success, which may be partial. The replies of all three signals are alike on the wire.
pub fn judge_body(body: &[u8]) -> Result<(), ExportFailure> {
    let reply = ExportLogsServiceResponse::decode(body).unwrap_or_default();
    match reply.partial_success {
        Some(partial) if partial.rejected_log_records > 0 => Err(ExportFailure {
            reason: format!("it rejects some: {}", partial.error_message),
            kind: FailureKind::PartlyRejected {
                items: partial.rejected_log_records.unsigned_abs(),
            },
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        let pair = |&(name, value): &(&'static str, &str)| {
            (
                header::HeaderName::from_static(name),
                value.parse().unwrap(),
            )
        };
        pairs.iter().map(pair).collect()
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let delay = |text: &str| {
            retry_after(&headers(&[("retry-after", text)])).map(|delay| delay.as_secs())
        };
        let soon = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(100));
        assert_eq!(delay("7"), Some(7));
        assert!(matches!(delay(&soon), Some(90..=100)));
        assert_eq!(
            [delay("Sun, 06 Nov 1994 08:49:37 GMT"), delay("-1")],
            [None, None]
        );
    }

    #[test]
    fn malformed_details_say_nothing() {
        let trailers = headers(&[("grpc-status", "8"), ("grpc-status-details-bin", "!")]);
        assert_eq!(
            judge_grpc_status(&trailers).unwrap_err().kind,
            FailureKind::Rejected
        );
    }
}

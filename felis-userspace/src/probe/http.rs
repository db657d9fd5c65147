//! `http`: the status and the body match.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body;

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    http_connection::{Connection, ResponseBody},
    prober::{Attempt, Built, Prober, Probing, Weight},
    tls,
};
use crate::config::{self, HttpVersion, Unbuildable, limits};
use crate::host::tls_error::root_cause;

struct Http {
    spec: Arc<config::Http>,
    tls: Option<tls::Client>,
    kept: Option<Connection>,
}

pub(super) fn build(spec: Arc<config::Http>, cache: &mut BuildCache) -> Built {
    if let Some(filter) = &spec.jq {
        cache.jq.verify("response_jq", filter)?;
    }
    let protocol = match spec.version {
        HttpVersion::Http1 => "http/1.1",
        HttpVersion::Http2 => "h2",
        HttpVersion::Http3 if cfg!(feature = "http3") => "h3",
        HttpVersion::Http3 => {
            return Err(Unbuildable {
                key: "version",
                reason: "this felis was built without the feature `http3`".into(),
            });
        }
    };
    let tls = cache.tls.client(spec.tls.as_ref(), Some(protocol))?;
    Ok(Box::new(Http {
        spec,
        tls,
        kept: None,
    }))
}

impl Prober for Http {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.fetch(attempt))
    }

    fn weight(&self) -> Weight {
        match (&self.spec.jq, &self.tls) {
            (Some(_), _) => Weight::Helper,
            (None, Some(_)) => Weight::Handshake,
            (None, None) => Weight::Light,
        }
    }

    fn holds_connection(&self) -> bool {
        self.kept.is_some()
    }
}

impl Http {
    async fn fetch(&mut self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let kept = self.kept.take().filter(|kept| !kept.expiry.has_run_out());
        // The server may have closed a kept connection while it was idle, which is no failure.
        let reused = match kept {
            Some(kept) => kept.request(&self.spec, attempt).await.ok(),
            None => None,
        };
        let (mut connection, response) = match reused {
            Some(answered) => answered,
            None => {
                Connection::open(&self.spec, self.tls.as_ref(), attempt)
                    .await?
                    .request(&self.spec, attempt)
                    .await?
            }
        };

        let status = response.status().as_u16();
        attempt.measurements.status_code = Some(status);
        accept_status(&self.spec, status)?;
        attempt.doing = "reading the body";
        let body = response.into_body();
        if self.spec.text.is_none() && self.spec.regex.is_none() && self.spec.jq.is_none() {
            let has_ended = connection.driver.drive(discard(body, attempt)).await?;
            self.kept = (self.spec.keep_alive && has_ended).then_some(connection);
        } else {
            let body = connection.driver.drive(collect(body)).await?;
            self.kept = self.spec.keep_alive.then_some(connection);
            attempt.doing = "matching the body";
            search(&self.spec, &body, attempt).await?;
            if let Some(filter) = &self.spec.jq {
                attempt.doing = "running `response_jq`";
                let jq = &attempt.environment.jq;
                Box::pin(jq.evaluate("response_jq", filter, &body, &attempt.stopwatch)).await?;
            }
        }

        Ok(if status == 200 {
            "status 200".into()
        } else {
            format!("status {status}").into()
        })
    }
}

fn accept_status(spec: &config::Http, status: u16) -> Result<(), ProbeError> {
    if spec.codes.contains(&status) || spec.code_classes.contains(&(status / 100)) {
        return Ok(());
    }
    let codes = spec.codes.iter().map(u16::to_string);
    let classes = spec.code_classes.iter().map(|class| format!("{class}xx"));
    let expected: Vec<_> = codes.chain(classes).collect();
    failed(format!(
        "status {status}, expected {}",
        expected.join(" or ")
    ))
}

async fn collect(body: ResponseBody) -> Result<Bytes, ProbeError> {
    match Limited::new(body, limits::REPLY_BYTES)
        .collect()
        .boxed()
        .await
    {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            failed("the body is past the limit of 1 MiB")
        }
        Err(error) => failed(format!("cannot read the body: {}", root_cause(&*error))),
    }
}

/// Reads a body that nothing is matched against, to see whether it breaks off. One that may be
/// endless is given only a moment. Returns whether it ended.
async fn discard(mut body: ResponseBody, attempt: &Attempt) -> Result<bool, ProbeError> {
    let length = body.size_hint().exact();
    let is_short = length.is_some_and(|length| length <= limits::REPLY_BYTES as u64);
    let reading = async {
        let mut total = 0;
        while let Some(frame) = body.frame().await {
            let frame = frame.or_else(|error| {
                failed(format!("cannot read the body: {}", root_cause(&*error)))
            })?;
            total += frame.data_ref().map_or(0, Bytes::len);
            if total > limits::REPLY_BYTES {
                return Ok(false);
            }
        }
        Ok(true)
    };
    if is_short {
        return reading.await;
    }

    let moment = (attempt.stopwatch.time_left() / 2).min(Duration::from_millis(100));
    tokio::time::timeout(moment, reading)
        .await
        .unwrap_or(Ok(false))
}

/// Applies `response_text` and `response_regex`; to a long body, on another thread.
async fn search(
    spec: &Arc<config::Http>,
    body: &Bytes,
    attempt: &Attempt,
) -> Result<(), ProbeError> {
    fn apply(spec: &config::Http, body: &[u8], attempt: &Attempt) -> Result<(), ProbeError> {
        if let Some(text) = &spec.text
            && !String::from_utf8_lossy(body).contains(text)
        {
            let text = attempt.quote(text.as_bytes());
            let body = attempt.quote(body);
            failed(format!(
                "the body does not contain `response_text`: got {body}, expected {text}"
            ))
        } else if let Some(regex) = &spec.regex
            && !regex.is_match(body)
        {
            let mismatch = attempt.mismatch(body, regex);
            failed(format!(
                "the body does not match `response_regex`: {mismatch}"
            ))
        } else {
            Ok(())
        }
    }

    if body.len() <= 4096 || spec.text.is_none() && spec.regex.is_none() {
        return apply(spec, body, attempt);
    }
    let spec = spec.clone();
    let body = body.clone();
    let copy = attempt.clone();
    attempt
        .stopwatch
        .run_blocking(move || apply(&spec, &body, &copy))
        .await
}

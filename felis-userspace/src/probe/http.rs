//! `http`: the status and the body match.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::{
    body::{Body, Incoming},
    client::conn::http1,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, cause, failed},
    http_stream::Lenient,
    prober::{Attempt, Built, Prober, Probing, Weight},
    resolve, tls,
};
use crate::config::{self, Endpoint, Proxy, limits};

struct Http {
    spec: Arc<config::Http>,
    tls: Option<tls::Client>,
    kept: Option<Connection>,
}

pub(super) fn build(spec: Arc<config::Http>, cache: &mut BuildCache) -> Built {
    if let Some(filter) = &spec.jq {
        cache.jq.verify(filter)?;
    }
    let tls = spec
        .tls
        .as_ref()
        .map(|tls| cache.tls.client(tls, "http/1.1"))
        .transpose()?;
    Ok(Box::new(Http {
        spec,
        tls,
        kept: None,
    }))
}

struct Connection {
    sender: http1::SendRequest<Empty<Bytes>>,
    /// Moves the bytes, and never ends. It is polled only during a probe, so a timeout leaves
    /// nothing running.
    driver: BoxFuture<'static, ()>,
    retire_at: Instant,
    certificate_expiry: Option<u64>,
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
    /// About how long a connection is kept. A new one looks up the host's name and sees its
    /// certificate again.
    const CONNECTION_LIFE: Duration = Duration::from_mins(1);

    async fn fetch(&mut self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let kept = self
            .kept
            .take()
            .filter(|kept| Instant::now() < kept.retire_at);
        // The server may have closed a kept connection while it was idle, which is no failure.
        let reused = match kept {
            Some(kept) => kept.request(&self.spec, attempt).await.ok(),
            None => None,
        };
        let (mut connection, response) = match reused {
            Some(answered) => answered,
            None => {
                connect(&self.spec, self.tls.as_ref(), attempt)
                    .await?
                    .request(&self.spec, attempt)
                    .await?
            }
        };

        let status = response.status().as_u16();
        attempt.measurements.status_code = Some(status);
        if !self.spec.codes.contains(&status) {
            let expected: Vec<_> = self.spec.codes.iter().map(u16::to_string).collect();
            return failed(format!(
                "status {status}, expected {}",
                expected.join(" or ")
            ));
        }
        attempt.doing = "reading the body";
        let body = response.into_body();
        if self.spec.text.is_none() && self.spec.regex.is_none() && self.spec.jq.is_none() {
            let has_ended = drive(&mut connection.driver, discard(body, attempt)).await?;
            self.kept = (self.spec.keep_alive && has_ended).then_some(connection);
        } else {
            let body = drive(&mut connection.driver, collect(body)).await?;
            self.kept = self.spec.keep_alive.then_some(connection);
            attempt.doing = "matching the body";
            search(&self.spec, &body, attempt).await?;
            if let Some(filter) = &self.spec.jq {
                attempt.doing = "running `response_jq`";
                Box::pin(
                    attempt
                        .environment
                        .jq
                        .evaluate(filter, &body, &attempt.stopwatch),
                )
                .await?;
            }
        }

        Ok(if status == 200 {
            "status 200".into()
        } else {
            format!("status {status}").into()
        })
    }
}

async fn collect(body: Incoming) -> Result<Bytes, ProbeError> {
    match Limited::new(body, limits::REPLY_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            failed("the body is past the limit of 1 MiB")
        }
        Err(error) => failed(format!("cannot read the body: {}", cause(&*error))),
    }
}

/// Reads a body that nothing is matched against, to see whether it breaks off. One that may be
/// endless is given only a moment. Returns whether it ended.
async fn discard(mut body: Incoming, attempt: &Attempt) -> Result<bool, ProbeError> {
    let length = body.size_hint().exact();
    let is_short = length.is_some_and(|length| length <= limits::REPLY_BYTES as u64);
    let reading = async {
        let mut total = 0;
        while let Some(frame) = body.frame().await {
            let frame = frame
                .or_else(|error| failed(format!("cannot read the body: {}", cause(&error))))?;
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

async fn connect(
    spec: &config::Http,
    tls: Option<&tls::Client>,
    attempt: &mut Attempt,
) -> Result<Connection, ProbeError> {
    let mut stream = resolve::connect(
        spec.proxy
            .as_ref()
            .map_or(&spec.server, |proxy| &proxy.server),
        attempt,
    )
    .await?;
    if let (Some(proxy), Some(_)) = (&spec.proxy, tls) {
        attempt.doing = "waiting for the proxy's tunnel";
        Box::pin(tunnel(&mut stream, proxy, &spec.server)).await?;
    }

    let stream = TokioIo::new(Lenient::new(tls::secure(tls, stream, attempt).await?));
    let handshake = http1::Builder::new()
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(1000)
        .max_buf_size(300 << 10)
        .handshake(stream)
        .await;
    let (sender, driver) = handshake.map_err(|error| ProbeError::Failed(cause(&error)))?;
    let driver = Box::pin(async move {
        // Its error reaches whoever waits for the response.
        driver.await.ok();
        std::future::pending::<()>().await;
    });

    // Uneven, so that connections that were made together are not all made again together.
    let retire_at = Instant::now() + Http::CONNECTION_LIFE.mul_f64(0.5 + fastrand::f64() / 2.0);
    Ok(Connection {
        sender,
        driver,
        retire_at,
        certificate_expiry: attempt.measurements.certificate_expiry,
    })
}

impl Connection {
    async fn request(
        mut self,
        spec: &config::Http,
        attempt: &mut Attempt,
    ) -> Result<(Self, Response<Incoming>), ProbeError> {
        attempt.doing = "waiting for the response";
        attempt.measurements.certificate_expiry = self.certificate_expiry;
        let mut request = Request::new(Empty::new());
        *request.method_mut() = spec.method.clone();
        *request.uri_mut() = spec.target.clone();
        request.headers_mut().extend(spec.headers.iter().cloned());
        let exchange = async {
            self.sender.ready().await?;
            self.sender.send_request(request).await
        };
        match drive(&mut self.driver, exchange).await {
            Ok(response) => Ok((self, response)),
            Err(error) => failed(format!("no HTTP response: {}", cause(&error))),
        }
    }
}

async fn drive<T>(driver: &mut BoxFuture<'static, ()>, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| {
        let _never = driver.as_mut().poll(context);
        work.as_mut().poll(context)
    })
    .await
}

/// RFC 9110, section 9.3.6. In TLS the client speaks first, so nothing can follow the proxy's
/// reply.
async fn tunnel(
    stream: &mut TcpStream,
    proxy: &Proxy,
    server: &Endpoint,
) -> Result<(), ProbeError> {
    let credentials = proxy
        .authorization
        .as_ref()
        .and_then(|value| value.to_str().ok());
    let credentials = credentials
        .map(|value| format!("Proxy-Authorization: {value}\r\n"))
        .unwrap_or_default();
    let mut reply = Vec::new();
    let exchange = async {
        stream
            .write_all(
                format!("CONNECT {server} HTTP/1.1\r\nHost: {server}\r\n{credentials}\r\n")
                    .as_bytes(),
            )
            .await?;
        let mut head = stream.take(16 << 10);
        while !reply.windows(4).any(|end| end == b"\r\n\r\n")
            && head.read_buf(&mut reply).await? > 0
        {}
        Ok(())
    };

    exchange
        .await
        .map_err(|error| ProbeError::io("talk to the proxy", &error))?;
    match String::from_utf8_lossy(&reply)
        .split_whitespace()
        .nth(1)
        .and_then(|status| status.parse::<u16>().ok())
    {
        Some(200..300) => Ok(()),
        Some(status) => failed(format!(
            "the proxy refused a tunnel to {server} with status {status}"
        )),
        None => failed("the proxy's reply is not HTTP"),
    }
}

/// Applies `response_text` and `response_regex`; to a long body, on another thread.
async fn search(
    spec: &Arc<config::Http>,
    body: &Bytes,
    attempt: &Attempt,
) -> Result<(), ProbeError> {
    fn apply(spec: &config::Http, body: &[u8]) -> Result<(), ProbeError> {
        if spec
            .text
            .as_ref()
            .is_some_and(|text| !String::from_utf8_lossy(body).contains(text))
        {
            failed("the body does not contain `response_text`")
        } else if spec
            .regex
            .as_ref()
            .is_some_and(|regex| !regex.is_match(body))
        {
            failed("the body does not match `response_regex`")
        } else {
            Ok(())
        }
    }

    if body.len() <= 4096 || spec.text.is_none() && spec.regex.is_none() {
        return apply(spec, body);
    }
    let spec = spec.clone();
    let body = body.clone();
    attempt.aside(move || apply(&spec, &body)).await
}

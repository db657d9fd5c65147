//! `grpc`: the health service says SERVING, or a method returns one of the codes.

use std::{
    error::Error as _,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::client::conn::http2::SendRequest;
use tonic::{Code, Request, Status, body::Body, metadata::MetadataMap};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{
    cache::BuildCache,
    dialer::Dialer,
    error::{Detail, ProbeError, failed},
    http2,
    prober::{Attempt, Built, Prober, Probing, Weight},
    tls,
};
use crate::config::{self, Endpoint, GrpcCall, limits};
use crate::host::tls_error::root_cause;
use crate::text::grpc_code;

struct Grpc {
    spec: Arc<config::Grpc>,
    tls: Option<tls::Client>,
}

pub(super) fn build(spec: Arc<config::Grpc>, cache: &mut BuildCache) -> Built {
    let tls = cache.tls.client(spec.tls.as_ref(), Some("h2"))?;
    Ok(Box::new(Grpc { spec, tls }))
}

impl Prober for Grpc {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.call(attempt))
    }

    fn weight(&self) -> Weight {
        Weight::with_tls(self.tls.is_some())
    }
}

impl Grpc {
    async fn call(&self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let dialer = Dialer {
            server: &self.spec.server,
            proxy_protocol: self.spec.proxy_protocol,
            tls: self.tls.as_ref(),
            is_http2: true,
        };
        let stream = dialer.open(attempt).await?;
        attempt.doing = "waiting for the gRPC reply";
        let (sender, mut driver) = http2::handshake(stream).await?;
        driver.drive(self.exchange(sender, attempt)).await
    }

    async fn exchange(
        &self,
        sender: SendRequest<Body>,
        attempt: &mut Attempt,
    ) -> Result<Detail, ProbeError> {
        match &self.spec.call {
            GrpcCall::Health { service } => {
                let client = HealthClient::with_origin(Channel(sender), self.origin()?);
                let request = self.request(HealthCheckRequest {
                    service: service.clone(),
                });
                let reply = client
                    .max_decoding_message_size(limits::REPLY_BYTES)
                    .check(request)
                    .await;
                accept(reply.as_ref().err(), &[Code::Ok], attempt)?;
                match reply
                    .map(|reply| reply.get_ref().status())
                    .unwrap_or_default()
                {
                    ServingStatus::Serving => Ok("SERVING".into()),
                    status => failed(format!("the health service says {}", status.as_str_name())),
                }
            }
            GrpcCall::Method { path, ok_codes } => {
                let client = tonic::client::Grpc::with_origin(Channel(sender), self.origin()?);
                let codec = tonic_prost::ProstCodec::<(), ()>::default();
                let mut client = client.max_decoding_message_size(limits::REPLY_BYTES);
                let reply = client.unary(self.request(()), path.clone(), codec).await;
                accept(reply.as_ref().err(), ok_codes, attempt)
                    .map(|code| format!("code {}", grpc_code(code)).into())
            }
        }
    }

    fn origin(&self) -> Result<http::Uri, ProbeError> {
        let server = &self.spec.server;
        let tls = self.spec.tls.as_ref();
        let named = tls.map(|tls| Endpoint {
            host: tls.server_name.clone(),
            port: server.port,
        });
        let origin = named.map_or_else(
            || format!("http://{server}"),
            |named| format!("https://{named}"),
        );
        origin
            .parse()
            .or_else(|error| failed(format!("{origin}: {error}")))
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let metadata = MetadataMap::from_headers(self.spec.metadata.iter().cloned().collect());
        Request::from_parts(metadata, tonic::Extensions::new(), message)
    }
}

fn accept(
    error: Option<&Status>,
    codes: &[Code],
    attempt: &mut Attempt,
) -> Result<Code, ProbeError> {
    // tonic dresses a broken connection as a status, which must not pass for the server's own.
    if let Some(source) = error.and_then(Status::source) {
        return failed(format!("no gRPC reply: {}", root_cause(source)));
    }
    let code = error.map_or(Code::Ok, Status::code);
    attempt.measurements.status_code = i32::from(code).try_into().ok();
    if codes.contains(&code) {
        return Ok(code);
    }

    let expected: Vec<_> = codes.iter().copied().map(grpc_code).collect();
    let message = error
        .map(Status::message)
        .filter(|text| !text.is_empty())
        .map(|text| format!(" ({text})"));
    failed(format!(
        "code {}{}, expected {}",
        grpc_code(code),
        message.unwrap_or_default(),
        expected.join(" or ")
    ))
}

/// One HTTP/2 connection, as tonic wants it.
struct Channel(SendRequest<Body>);

impl tower_service::Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let response = self.0.send_request(request);
        // tonic panics on details that are not base64, and a check has no use for them.
        Box::pin(async {
            let mut response = response.await?;
            response.headers_mut().remove(Status::GRPC_STATUS_DETAILS);
            Ok(response.map(|body| {
                Body::new(body.map_frame(|mut frame| {
                    if let Some(trailers) = frame.trailers_mut() {
                        trailers.remove(Status::GRPC_STATUS_DETAILS);
                    }
                    frame
                }))
            }))
        })
    }
}

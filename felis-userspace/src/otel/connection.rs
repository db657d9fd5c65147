//! One signal's way to its collector. <https://opentelemetry.io/docs/specs/otlp/>

use std::{
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use bytes::{BufMut, Bytes};
use http::{Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    net::{TcpSocket, TcpStream},
    task::JoinSet,
};

use super::reply::{ExportFailure, FailureKind, http_failure, judge_body, judge_grpc_status};
use crate::{
    config::{Collector, Signal},
    host::{SharedNetwork, socket, threads, tls_error::TlsSetting},
    probe::{Stream, TlsConfigs},
    text::one_line,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: usize = 64 << 10;
/// The length of a gRPC message's prefix: a flag and a length.
const GRPC_PREFIX_BYTES: usize = 5;

pub struct Connection {
    collector: Collector,
    signal: Signal,
    network: SharedNetwork,
    open: Option<Open>,
}

struct Open {
    sender: Sender,
    /// The task that moves the connection's bytes. It ends when this is dropped.
    _driver: JoinSet<()>,
}

enum Sender {
    Http(http1::SendRequest<Full<Bytes>>),
    Grpc(http2::SendRequest<Full<Bytes>>),
}

impl Connection {
    pub fn new(collector: Collector, signal: Signal, network: SharedNetwork) -> Self {
        Self {
            collector,
            signal,
            network,
            open: None,
        }
    }

    pub async fn send(&mut self, body: Bytes) -> Result<(), ExportFailure> {
        let answer = tokio::time::timeout(TIMEOUT, self.exchange(body)).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer within {TIMEOUT:?}")));
        let result = answer.unwrap_or_else(|error| {
            Err(ExportFailure {
                reason: error.root_cause().to_string(),
                kind: FailureKind::Retryable { delay: None },
            })
        });
        result.map_err(|failure| ExportFailure {
            reason: format!("{}: {}", self.collector.server, one_line(&failure.reason)),
            ..failure
        })
    }

    /// Sends one request. The outer error is the connection's, which is then given up.
    async fn exchange(&mut self, body: Bytes) -> Result<Result<(), ExportFailure>> {
        let mut open = match self.open.take().filter(|open| open.sender.is_open()) {
            Some(open) => open,
            None => self.connect().await?,
        };
        let (head, reply) = open.sender.send(self.request(body)?).await?.into_parts();
        let reply = Limited::new(reply, MAX_REPLY_BYTES).collect().await;
        let reply = reply.map_err(anyhow::Error::from_boxed)?;
        self.open = Some(open);

        if !head.status.is_success() {
            return Ok(Err(http_failure(head.status, &head.headers)));
        } else if !self.collector.is_grpc {
            return Ok(judge_body(&reply.to_bytes()));
        }
        let status = judge_grpc_status(reply.trailers().unwrap_or(&head.headers));
        let reply = reply.to_bytes();
        Ok(status.and_then(|()| judge_body(reply.get(GRPC_PREFIX_BYTES..).unwrap_or_default())))
    }

    fn request(&self, body: Bytes) -> Result<http::Request<Full<Bytes>>> {
        let Collector {
            server,
            tls,
            path,
            headers,
            ..
        } = &self.collector;
        let mut request = http::Request::builder().method(http::Method::POST).header(
            header::USER_AGENT,
            concat!("felis/", env!("CARGO_PKG_VERSION")),
        );
        let body = if self.collector.is_grpc {
            let scheme = if tls.is_some() { "https" } else { "http" };
            let service = match self.signal {
                Signal::Traces => "trace.v1.TraceService",
                Signal::Metrics => "metrics.v1.MetricsService",
                Signal::Logs => "logs.v1.LogsService",
            };
            request = request
                .uri(format!(
                    "{scheme}://{server}/opentelemetry.proto.collector.{service}/Export"
                ))
                .header(header::CONTENT_TYPE, "application/grpc")
                .header(header::TE, "trailers");
            let mut framed = vec![0];
            framed.put_u32(body.len().try_into()?);
            framed.put(body);
            framed.into()
        } else {
            let default_path = format!("/v1/{}", self.signal.as_str());
            request = request
                .uri(path.as_ref().map_or(default_path, ToString::to_string))
                .header(header::HOST, server.to_string())
                .header(header::CONTENT_TYPE, "application/x-protobuf");
            body
        };

        let mut request = request.body(Full::new(body))?;
        for (name, value) in headers {
            request.headers_mut().insert(name, value.clone());
        }
        Ok(request)
    }

    async fn connect(&self) -> Result<Open> {
        let stream = self.dial().await?;
        stream.set_nodelay(true)?;
        let protocol = if self.collector.is_grpc {
            "h2"
        } else {
            "http/1.1"
        };
        let tls = TlsConfigs::default().client(self.collector.tls.as_ref(), Some(protocol));
        let stream: Box<dyn Stream> = match tls.map_err(|error| anyhow!(error.reason))? {
            Some(tls) => tls.connect(stream, key_name).await?,
            None => Box::new(stream),
        };

        let stream = TokioIo::new(stream);
        let mut driver = JoinSet::new();
        let sender = if self.collector.is_grpc {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
            driver.spawn(async { connection.await.unwrap_or_default() });
            Sender::Grpc(sender)
        } else {
            let (sender, connection) = http1::handshake(stream).await?;
            driver.spawn(async { connection.await.unwrap_or_default() });
            Sender::Http(sender)
        };
        Ok(Open {
            sender,
            _driver: driver,
        })
    }

    async fn dial(&self) -> Result<TcpStream> {
        let mut result = Err(anyhow!("the host has no address"));
        let server = self.collector.server.to_string();
        for address in threads::blocking(move || server.to_socket_addrs()).await?? {
            let dialled = tokio::time::timeout(CONNECT_TIMEOUT, self.dial_one(address)).await;
            result = dialled.ok().context("connecting has timed out").flatten();
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Connects, but not from a VIP's address: replies to that go to any node, or are dropped.
    async fn dial_one(&self, server: SocketAddr) -> Result<TcpStream> {
        let socket = if server.is_ipv4() {
            TcpSocket::new_v4()?
        } else {
            TcpSocket::new_v6()?
        };
        let default_source = socket::default_source(server)?.ip();
        let other = self.network.read(|network| {
            let is_unfit = network.is_vip(default_source) && default_source != server.ip();
            if is_unfit {
                network.plain_source(server.ip())
            } else {
                None
            }
        });
        if let Some(source) = other {
            socket.bind(SocketAddr::new(source, 0))?;
        }
        Ok(socket.connect(server).await?)
    }
}

impl Sender {
    fn is_open(&self) -> bool {
        match self {
            Self::Http(sender) => !sender.is_closed(),
            Self::Grpc(sender) => !sender.is_closed(),
        }
    }

    async fn send(
        &mut self,
        request: http::Request<Full<Bytes>>,
    ) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http(sender) => {
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Grpc(sender) => sender.send_request(request).await,
        }
    }
}

fn key_name(setting: TlsSetting) -> Option<&'static str> {
    match setting {
        TlsSetting::TrustedCas => Some("SSL_CERT_FILE"),
        TlsSetting::Insecure => Some("otel.insecure"),
        TlsSetting::ServerName => Some("otel.endpoint"),
        TlsSetting::ClientCertificate => None,
    }
}

//! The connection of an `http` check: over TCP, QUIC, a proxy or a Unix socket.

use std::{io, path::Path};

use bytes::Bytes;
use http::{Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{body::Body, client::conn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};

#[cfg(feature = "http3")]
use super::http3;
use super::{
    dialer::Dialer,
    error::{ProbeError, failed},
    http_stream::LenientStream,
    http2::{self, Driver},
    keep_alive::KeepAliveExpiry,
    prober::Attempt,
    proxy_protocol,
    tls::{self, Stream},
};
use crate::config::{Endpoint, Http, HttpVersion, Proxy, ProxyProtocol};
use crate::host::tls_error::root_cause;

pub type ResponseBody = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

pub struct Connection {
    sender: Sender,
    pub driver: Driver,
    pub expiry: KeepAliveExpiry,
}

enum Sender {
    Http1(conn::http1::SendRequest<Full<Bytes>>),
    Http2(conn::http2::SendRequest<Full<Bytes>>),
    #[cfg(feature = "http3")]
    Http3(http3::Sender),
}

impl Connection {
    pub async fn open(
        spec: &Http,
        tls: Option<&tls::Client>,
        attempt: &mut Attempt,
    ) -> Result<Self, ProbeError> {
        let (sender, driver) = match (spec.version, tls) {
            #[cfg(feature = "http3")]
            (HttpVersion::Http3, Some(tls)) => {
                let (sender, driver) = Box::pin(http3::connect(&spec.server, tls, attempt)).await?;
                (Sender::Http3(sender), driver)
            }
            _ => open_stream(spec, tls, attempt).await?,
        };
        Ok(Self {
            sender,
            driver,
            expiry: KeepAliveExpiry::new(attempt),
        })
    }

    pub async fn request(
        mut self,
        spec: &Http,
        attempt: &mut Attempt,
    ) -> Result<(Self, Response<ResponseBody>), ProbeError> {
        attempt.doing = "waiting for the response";
        self.expiry.remind(attempt);
        let mut request = Request::new(Full::new(spec.body.clone()));
        *request.method_mut() = spec.method.clone();
        *request.uri_mut() = spec.target.clone();
        request.headers_mut().extend(spec.headers.iter().cloned());

        let (protocol, response) = match &mut self.sender {
            Sender::Http1(sender) => {
                let exchange = async {
                    sender.ready().await?;
                    sender.send_request(request).await
                };
                ("HTTP", boxed(self.driver.drive(exchange).await))
            }
            Sender::Http2(sender) => {
                move_host_into_uri(&mut request, spec)?;
                let exchange = sender.send_request(request);
                ("HTTP/2", boxed(self.driver.drive(exchange).await))
            }
            #[cfg(feature = "http3")]
            Sender::Http3(sender) => {
                move_host_into_uri(&mut request, spec)?;
                let exchange = Box::pin(http3::send_request(
                    sender,
                    request.map(drop),
                    spec.body.clone(),
                ));
                ("HTTP/3", boxed(self.driver.drive(exchange).await))
            }
        };
        match response {
            Ok(response) => Ok((self, response)),
            Err(cause) => failed(format!("no {protocol} response: {cause}")),
        }
    }
}

/// A response with the one type of body that all versions share, or the cause of its absence.
fn boxed<B, E>(response: Result<Response<B>, E>) -> Result<Response<ResponseBody>, String>
where
    B: Body<Data = Bytes, Error = E> + Send + 'static,
    E: std::error::Error + Send + Sync + 'static,
{
    let response = response.map_err(|error| root_cause(&error))?;
    Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
}

async fn open_stream(
    spec: &Http,
    tls: Option<&tls::Client>,
    attempt: &mut Attempt,
) -> Result<(Sender, Driver), ProbeError> {
    let stream = LenientStream::new(match &spec.unix_socket {
        Some(path) => Box::pin(connect_locally(path, spec.proxy_protocol, tls, attempt)).await?,
        None => connect(spec, tls, attempt).await?,
    });
    if spec.version == HttpVersion::Http2 {
        let (sender, driver) = Box::pin(http2::handshake(stream)).await?;
        Ok((Sender::Http2(sender), driver))
    } else {
        let (sender, driver) = http1_handshake(stream).await?;
        Ok((Sender::Http1(sender), driver))
    }
}

/// Turns `Host` into `:authority` (RFC 9113, section 8.3.1).
fn move_host_into_uri(request: &mut Request<Full<Bytes>>, spec: &Http) -> Result<(), ProbeError> {
    let host = request.headers_mut().remove(header::HOST);
    let uri = Uri::builder()
        .scheme(if spec.tls.is_some() { "https" } else { "http" })
        .authority(host.as_ref().map_or(&[][..], |host| host.as_bytes()))
        .path_and_query(spec.target.to_string())
        .build();
    *request.uri_mut() = uri.or_else(|_| failed("the `Host` header is not a host and a port"))?;
    Ok(())
}

async fn http1_handshake(
    stream: impl Stream + 'static,
) -> Result<(conn::http1::SendRequest<Full<Bytes>>, Driver), ProbeError> {
    let handshake = conn::http1::Builder::new()
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(1000)
        .max_buf_size(300 << 10)
        .handshake(TokioIo::new(stream))
        .await;
    let (sender, connection) = handshake.map_err(|error| ProbeError::Failed(root_cause(&error)))?;
    Ok((sender, Driver::new(connection)))
}

async fn connect(
    spec: &Http,
    tls: Option<&tls::Client>,
    attempt: &mut Attempt,
) -> Result<Box<dyn Stream>, ProbeError> {
    let first_hop = spec
        .proxy
        .as_ref()
        .map_or(&spec.server, |proxy| &proxy.server);
    let dialer = Dialer {
        server: first_hop,
        proxy_protocol: spec.proxy_protocol,
        tls,
        is_http2: spec.version == HttpVersion::Http2,
    };
    let (Some(proxy), Some(_)) = (&spec.proxy, tls) else {
        return dialer.open(attempt).await;
    };
    let mut stream = dialer.connect(attempt).await?;
    attempt.doing = "waiting for the proxy's tunnel";
    Box::pin(tunnel(&mut stream, proxy, &spec.server)).await?;
    tls::secure(tls, stream, attempt).await
}

async fn connect_locally(
    path: &Path,
    proxy_protocol: Option<ProxyProtocol>,
    tls: Option<&tls::Client>,
    attempt: &mut Attempt,
) -> Result<Box<dyn Stream>, ProbeError> {
    attempt.doing = "connecting";
    attempt.is_local = true;
    let action = format!("connect to {}", path.display());
    let mut stream = UnixStream::connect(path)
        .await
        .map_err(|error| match error.kind() {
            // Here that is the server's fault, and not this host's.
            io::ErrorKind::WouldBlock => {
                ProbeError::Failed(format!("cannot {action}: its queue is full"))
            }
            _ => ProbeError::io(&action, &error),
        })?;
    if let Some(version) = proxy_protocol {
        let sent = async {
            stream
                .write_all(&proxy_protocol::header(version, None)?)
                .await
        };
        sent.await.map_err(|error| proxy_protocol::unsent(&error))?;
    }
    tls::secure(tls, stream, attempt).await
}

/// Opens a tunnel with CONNECT (RFC 9110, section 9.3.6). In TLS the client speaks first, so
/// nothing can follow the proxy's reply.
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

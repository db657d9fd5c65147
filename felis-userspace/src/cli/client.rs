//! Talking to the daemon.

use std::{
    io::ErrorKind,
    ops::ControlFlow,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    runtime::Runtime,
};

use super::{answer::UsageError, arguments, table::printable};
use crate::{config, host::threads, source::FileSource, status::view};

/// Nothing listens where the daemon should be.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotRunning(String);

/// The daemon has refused, because of the state that it or its site is in.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Conflict(String);

enum Address {
    Socket(PathBuf),
    Tcp(String),
}

impl Address {
    fn of(arguments: &arguments::Daemon) -> Result<Self> {
        if let Some(address) = &arguments.addr {
            return Self::tcp(address);
        }
        let socket = if let Some(socket) = &arguments.socket {
            socket.clone()
        } else if let Some(file) = &arguments.config {
            socket_in(file, arguments.config_format)?
        } else if Path::new(config::DEFAULT_SOCKET).exists() {
            config::DEFAULT_SOCKET.into()
        } else {
            socket_in(config::DEFAULT_PATH.as_ref(), None).unwrap_or(config::DEFAULT_SOCKET.into())
        };
        Ok(Self::Socket(socket))
    }

    fn tcp(text: &str) -> Result<Self> {
        let text = text.trim_start_matches("http://").trim_end_matches('/');
        match text
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
        {
            Some(("", port)) => Ok(Self::Tcp(format!("127.0.0.1:{port}"))),
            Some(_) => Ok(Self::Tcp(text.into())),
            None => bail!(UsageError(
                "--addr takes a host and a port, such as 127.0.0.1:59179".into()
            )),
        }
    }
}

fn socket_in(file: &Path, format: Option<config::Format>) -> Result<PathBuf> {
    let mut source = FileSource::new(file.into(), format);
    // The file may be readable by root alone, and the socket's path rarely needs it.
    source.add_unit_environment().ok();
    Ok(source.load_api()?.socket)
}

pub struct Client {
    address: Address,
    runtime: Runtime,
    is_urgent: bool,
}

impl Client {
    pub fn new(arguments: &arguments::Daemon) -> Result<Self> {
        Ok(Self {
            address: Address::of(arguments)?,
            runtime: threads::runtime()?,
            is_urgent: false,
        })
    }

    /// A client for a command that changes something, whose reads must not wait behind other
    /// readers'.
    pub fn urgent(arguments: &arguments::Daemon) -> Result<Self> {
        Ok(Self {
            is_urgent: true,
            ..Self::new(arguments)?
        })
    }

    /// The socket's path, or `None` over TCP.
    pub fn socket(&self) -> Option<&Path> {
        match &self.address {
            Address::Socket(path) => Some(path),
            Address::Tcp(_) => None,
        }
    }

    /// Sends a request, and returns the whole reply whatever its status.
    pub fn fetch(
        &self,
        method: Method,
        path: &str,
        body: Option<Vec<u8>>,
    ) -> Result<(StatusCode, Bytes)> {
        let timeout = Duration::from_secs(if method == Method::GET { 10 } else { 120 });
        let reply = self.fetch_within(timeout, method.clone(), path, body.clone())?;
        // A daemon that has just been replaced carries out no more commands, and its successor
        // does.
        if method != Method::GET && reply.0 == StatusCode::SERVICE_UNAVAILABLE {
            return self.fetch_within(timeout, method, path, body);
        }
        Ok(reply)
    }

    pub fn fetch_within(
        &self,
        timeout: Duration,
        method: Method,
        path: &str,
        body: Option<Vec<u8>>,
    ) -> Result<(StatusCode, Bytes)> {
        let exchange = async {
            let response = self
                .send(method, path, "application/json", body.unwrap_or_default())
                .await?;
            Ok((
                response.status(),
                response
                    .into_body()
                    .collect()
                    .await
                    .context("the reply was cut short")?
                    .to_bytes(),
            ))
        };

        let answered = self
            .runtime
            .block_on(async { tokio::time::timeout(timeout, exchange).await });
        answered.map_err(|_| {
            anyhow!("felis did not answer within {timeout:?}; it may be stopped or stuck")
        })?
    }

    /// A successful reply's JSON.
    pub fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<Vec<u8>>,
    ) -> Result<T> {
        let (status, body) = self.fetch(method, path, body)?;
        if status.is_success() {
            serde_json::from_slice(&body).context("the reply is not felis's")
        } else {
            Err(refusal(status, &body))
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.json(Method::GET, path, None)
    }

    /// Hands over the data of each event of a stream, until the daemon ends it, `each` has had
    /// enough, or `stop` is ready. The last two break.
    pub fn follow(
        &self,
        path: &str,
        stop: impl Future<Output = ()>,
        each: impl FnMut(&[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = stop => Ok(ControlFlow::Break(())),
                ended = self.read_events(path, each) => ended,
            }
        })
    }

    async fn read_events(
        &self,
        path: &str,
        mut each: impl FnMut(&[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let reply = self
            .send(Method::GET, path, "text/event-stream", Vec::new())
            .await?;
        let (head, mut body) = reply.into_parts();
        if !head.status.is_success() {
            return Err(refusal(head.status, &body.collect().await?.to_bytes()));
        }

        let mut buffer = Vec::new();
        while let Some(Ok(frame)) = body.frame().await {
            buffer.extend(frame.into_data().unwrap_or_default());
            let whole = buffer
                .iter()
                .rposition(|byte| *byte == b'\n')
                .map_or(0, |end| end + 1);
            let lines = buffer[..whole].split(|byte| *byte == b'\n');
            for data in lines.filter_map(|line| line.strip_prefix(b"data:")) {
                if each(data)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            buffer.drain(..whole);
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Fails unless a daemon still answers. After a take-over, the successor goes on where a stream
    /// has ended.
    pub fn ensure_there_is_more(&self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(100));
        let is_there = self.fetch(Method::GET, "/healthz", None).is_ok();
        ensure!(is_there, "felis has ended the stream; it may have stopped");
        Ok(())
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>> {
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::ACCEPT, accept);
        if self.is_urgent {
            request = request.header("priority", "u=0");
        }
        // The daemon notes who has asked for a drain.
        let user = std::env::var("SUDO_USER").or_else(|_| std::env::var("USER"));
        let user = user.unwrap_or_else(|_| format!("uid {}", rustix::process::getuid().as_raw()));
        if let Ok(user) = HeaderValue::try_from(user) {
            request = request.header(header::FROM, user);
        }
        let body = Full::new(Bytes::from(body));
        match &self.address {
            Address::Socket(path) => {
                let stream = UnixStream::connect(path)
                    .await
                    .map_err(|error| unreachable_socket(path, &error))?;
                exchange(
                    stream,
                    request.header(header::HOST, "localhost").body(body)?,
                )
                .await
            }
            Address::Tcp(address) => {
                let stream = TcpStream::connect(address).await;
                let stream = stream.map_err(|error| {
                    unreachable(
                        &error,
                        format!("cannot reach felis at {address}: {error}; see its api.listen"),
                    )
                })?;
                let mut request = request.header(header::HOST, stream.peer_addr()?.to_string());
                if let Some(token) = std::env::var("FELIS_TOKEN")
                    .ok()
                    .filter(|token| !token.is_empty())
                {
                    request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
                }
                exchange(stream, request.body(body)?).await
            }
        }
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender
        .send_request(request)
        .await
        .context("felis did not reply")
}

fn unreachable_socket(path: &Path, error: &std::io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => {
            "permission denied; use sudo, or join the group that owns the socket"
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            "it is not running there; start it, or say where it is with --config, \
             --socket or --addr"
        }
        _ => &error.to_string(),
    };
    unreachable(
        error,
        format!("cannot reach felis at {}: {advice}", path.display()),
    )
}

fn unreachable(error: &std::io::Error, message: String) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NotRunning(message).into(),
        _ => anyhow!(message),
    }
}

/// The part of a query that chooses these VIPs, with a separator before each.
pub fn choosing(vips: &[String]) -> String {
    let each = vips
        .iter()
        .map(|vip| format!("&vip={}", utf8_percent_encode(vip, NON_ALPHANUMERIC)));
    each.collect::<Vec<_>>().concat()
}

pub fn refusal(status: StatusCode, body: &[u8]) -> anyhow::Error {
    let reason = match serde_json::from_slice::<view::Error>(body) {
        Ok(refusal) => printable(&refusal.error),
        Err(_) => status.to_string(),
    };
    match status {
        StatusCode::UNAUTHORIZED => anyhow!("{reason}; set FELIS_TOKEN"),
        StatusCode::CONFLICT => Conflict(reason).into(),
        _ => anyhow!(reason),
    }
}

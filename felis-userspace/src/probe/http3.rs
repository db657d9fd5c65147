//! An HTTP/3 connection. quinn's own tasks move its packets, and end soon after it is dropped.

use std::{io, net::SocketAddr, os::fd::AsFd, sync::Arc};

use bytes::{Buf, Bytes};
use futures_util::stream;
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use quinn::{
    ClientConfig, ConnectionError, Endpoint, EndpointConfig, TokioRuntime, TransportConfig,
    crypto::rustls::QuicClientConfig,
};
use rustls::pki_types::CertificateDer;
use tokio::{io::Interest, net::UdpSocket};

use super::{
    error::{ProbeError, failed},
    http2::Driver,
    net,
    prober::Attempt,
    resolve, tls,
    tls_deferred::DeferredVerification,
};
use crate::config;
use crate::host::tls_error::root_cause;

pub type Sender = h3::client::SendRequest<h3_quinn::OpenStreams, Bytes>;
pub type Body = UnsyncBoxBody<Bytes, h3::error::StreamError>;

pub async fn connect(
    server: &config::Endpoint,
    tls: &tls::Client,
    attempt: &mut Attempt,
) -> Result<(Sender, Driver), ProbeError> {
    let address = SocketAddr::new(
        resolve::first(&server.host, None, attempt).await?,
        server.port,
    );
    let (socket, _) = net::datagrams(address, attempt)?;
    let endpoint =
        endpoint_on(&socket).map_err(|error| ProbeError::io("open a QUIC endpoint", &error))?;
    let (verification, config) = DeferredVerification::begin(tls);
    let connecting = endpoint
        .connect_with(client_config(config)?, address, &tls.name.to_str())
        .or_else(|error| failed(format!("cannot start QUIC: {error}")))?;

    attempt.doing = "in the QUIC handshake";
    let connection = tokio::select! {
        connection = connecting => connection,
        // quinn ignores ICMP errors, and would wait for a closed port until the timeout.
        Ok(_) = socket.ready(Interest::ERROR) => {
            let error = socket.take_error().ok().flatten();
            let error = error.unwrap_or(io::ErrorKind::ConnectionRefused.into());
            return Err(ProbeError::io(format_args!("reach UDP {address}"), &error));
        }
    };
    verification.finish(attempt)?;
    let connection = connection.map_err(|error| explain(&error, attempt))?;
    let chain = connection.peer_identity();
    let chain = chain.and_then(|chain| chain.downcast::<Vec<CertificateDer>>().ok());
    tls::note_expiry(chain.as_ref().and_then(|chain| chain.first()), attempt);

    let handshake = h3::client::new(h3_quinn::Connection::new(connection)).await;
    let (mut connection, sender) =
        handshake.or_else(|error| failed(format!("no HTTP/3: {}", root_cause(&error))))?;
    Ok((
        sender,
        Driver::new(async move { connection.wait_idle().await }),
    ))
}

fn endpoint_on(socket: &UdpSocket) -> io::Result<Endpoint> {
    let socket = socket.as_fd().try_clone_to_owned()?.into();
    Endpoint::new(
        EndpointConfig::default(),
        None,
        socket,
        Arc::new(TokioRuntime),
    )
}

fn client_config(tls: Arc<rustls::ClientConfig>) -> Result<ClientConfig, ProbeError> {
    let crypto = QuicClientConfig::try_from(tls);
    let crypto = crypto.map_err(|error| ProbeError::Unmade(error.to_string()))?;
    let mut transport = TransportConfig::default();
    // A probe of the MTU that is refused would look like a closed port.
    transport.mtu_discovery_config(None);
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(Arc::new(transport));
    Ok(config)
}

fn explain(error: &ConnectionError, attempt: &mut Attempt) -> ProbeError {
    let code = match error {
        ConnectionError::TransportError(ours) => ours.code,
        ConnectionError::ConnectionClosed(theirs) => theirs.error_code,
        other => return ProbeError::Failed(format!("QUIC: {other}")),
    };
    // Those from 0x100 are TLS alerts (RFC 9001, section 4.8).
    match (u64::from(code).to_be_bytes(), error) {
        ([0, 0, 0, 0, 0, 0, 1, alert], ConnectionError::ConnectionClosed(_)) => {
            tls::explain(&rustls::Error::AlertReceived(alert.into()), attempt)
        }
        _ => ProbeError::Failed(format!("QUIC: {code}")),
    }
}

pub async fn send_request(
    sender: &mut Sender,
    head: Request<()>,
    body: Bytes,
) -> Result<Response<Body>, h3::error::StreamError> {
    let mut stream = sender.send_request(head).await?;
    // A server may answer without reading the request to its end (RFC 9114, section 4.1).
    if body.is_empty() || stream.send_data(body).await.is_ok() {
        stream.finish().await.ok();
    }
    let mut response = stream.recv_response().await?;
    while response.status().is_informational() {
        response = stream.recv_response().await?;
    }

    let frames = stream::try_unfold(stream, |mut stream| async {
        let data = stream.recv_data().await?;
        let data = data.map(|mut data| data.copy_to_bytes(data.remaining()));
        Ok(data.map(|data| (Frame::data(data), stream)))
    });
    Ok(response.map(|()| StreamBody::new(frames).boxed_unsync()))
}

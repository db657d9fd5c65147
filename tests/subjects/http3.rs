//! HTTP/3 connections to a fleet's VIPs, each from a socket of its own, and a server for them.

use std::{
    error::Error,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use bytes::{Buf, Bytes};
use felis_lab::{Connections, Fleet, Host, TIMEOUT};
use futures_util::{StreamExt, stream};
use quinn::{
    ClientConfig, Endpoint, EndpointConfig, Incoming, ServerConfig, TokioRuntime, TransportConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use tokio::{
    runtime::{Builder, Runtime},
    time::timeout,
};

use crate::tls;

const AT_ONCE: usize = 32;

pub struct Http3Connections {
    open: Vec<Connection>,
    runtime: Runtime,
    /// The size of a header that pads each request.
    pub upload: usize,
}

struct Connection {
    sender: h3::client::SendRequest<h3_quinn::OpenStreams, Bytes>,
    holder: String,
}

impl Http3Connections {
    pub fn open(client: &Host, count: usize) -> Self {
        let mut tls = tls::config(client);
        tls.alpn_protocols = vec![b"h3".into()];
        let mut transport = TransportConfig::default();
        // As large as the link allows, which leaves no room for the relay's headers.
        transport
            .initial_mtu(1452)
            .min_mtu(1452)
            .mtu_discovery_config(None);
        let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        config.transport_config(Arc::new(transport));

        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let opening = stream::iter(0..count).map(|nth| {
            Connection::open(
                client,
                Fleet::endpoint(nth, 8443).parse().unwrap(),
                config.clone(),
            )
        });
        let open = runtime.block_on(opening.buffer_unordered(AT_ONCE).collect());
        Self {
            open,
            runtime,
            upload: 0,
        }
    }

    /// Has each make an exchange. Returns the holders of those that fail.
    pub fn exchange(&mut self) -> Vec<String> {
        let upload = self.upload;
        let exchanges = stream::iter(self.open.drain(..)).map(|mut connection| async move {
            let reply = timeout(TIMEOUT / 2, connection.exchange(upload)).await;
            (
                matches!(reply, Ok(Ok(name)) if name == connection.holder),
                connection,
            )
        });
        let results: Vec<_> = self
            .runtime
            .block_on(exchanges.buffer_unordered(AT_ONCE).collect());
        let mut broken = Vec::new();
        for (is_whole, connection) in results {
            if is_whole {
                self.open.push(connection);
            } else {
                broken.push(connection.holder);
            }
        }
        broken
    }

    pub fn keep_busy(mut self) -> Connections {
        Connections::in_rounds(move || self.exchange())
    }
}

impl Connection {
    async fn open(client: &Host, server: SocketAddr, config: ClientConfig) -> Self {
        let local = if server.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        };
        let quic = endpoint(client, local.parse().unwrap(), None)
            .connect_with(config, server, "example.com")
            .unwrap()
            .await
            .unwrap();
        let (mut driver, sender) = h3::client::new(h3_quinn::Connection::new(quic))
            .await
            .unwrap();
        tokio::spawn(async move { driver.wait_idle().await });
        let mut connection = Self {
            sender,
            holder: String::new(),
        };
        connection.holder = connection.exchange(0).await.unwrap();
        connection
    }

    /// Returns the reply's body.
    async fn exchange(&mut self, upload: usize) -> Result<String, Box<dyn Error>> {
        let request =
            http::Request::get("https://example.com/").header("x-upload", "~".repeat(upload));
        let mut stream = self.sender.send_request(request.body(())?).await?;
        stream.finish().await.ok();
        stream.recv_response().await?;
        let mut body = Vec::new();
        while let Some(data) = stream.recv_data().await? {
            body.extend(data.chunk());
        }
        Ok(String::from_utf8(body)?)
    }
}

fn endpoint(host: &Host, address: SocketAddr, server: Option<ServerConfig>) -> Endpoint {
    let socket = host.enter(|| UdpSocket::bind(address)).unwrap();
    Endpoint::new(
        EndpointConfig::default(),
        server,
        socket,
        Arc::new(TokioRuntime),
    )
    .unwrap()
}

/// Answers as `Fleet::serve_http3` does, until the result is dropped. Unlike Debian's Caddy, it
/// follows a client to a new port.
pub fn serve(host: &Host, with_certificate: &Host) -> Runtime {
    let mut tls = tls::server_config(with_certificate);
    tls.alpn_protocols = vec![b"h3".into()];
    let config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()));

    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let _context = runtime.enter();
    for family in 0..2 {
        let address = Fleet::endpoint(family, 8443).parse().unwrap();
        let (endpoint, name) = (
            endpoint(host, address, Some(config.clone())),
            host.name.clone(),
        );
        tokio::spawn(async move {
            while let Some(incoming) = endpoint.accept().await {
                tokio::spawn(answer(incoming, name.clone().into()));
            }
        });
    }
    runtime
}

async fn answer(incoming: Incoming, body: Bytes) -> Result<(), Box<dyn Error + Send + Sync>> {
    let quic = h3_quinn::Connection::new(incoming.await?);
    let mut connection = h3::server::Connection::new(quic).await?;
    while let Some(request) = connection.accept().await? {
        let (_, mut stream) = request.resolve_request().await?;
        stream.send_response(http::Response::new(())).await?;
        stream.send_data(body.clone()).await?;
        stream.finish().await?;
    }
    Ok(())
}

//! Opening a check's stream: TCP, the PROXY protocol's header, and TLS.

use std::io;

use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{
    error::ProbeError,
    prober::Attempt,
    proxy_protocol, resolve,
    tls::{self, Stream},
    tls_diagnosis,
};
use crate::{
    config::{Endpoint, ProxyProtocol},
    host::tls_error,
};

pub struct Dialer<'a> {
    pub server: &'a Endpoint,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub tls: Option<&'a tls::Client>,
    /// Whether the stream is for HTTP/2, whose preface and request are written apart.
    pub is_http2: bool,
}

impl Dialer<'_> {
    pub async fn open(&self, attempt: &mut Attempt) -> Result<Box<dyn Stream>, ProbeError> {
        let stream = self.connect(attempt).await?;
        let Some(tls) = self.tls else {
            return Ok(Box::new(stream));
        };
        match tls
            .handshake(tls.shared.config.clone(), stream, attempt)
            .await
        {
            Ok(stream) => Ok(stream),
            Err(error) => Err(Box::pin(self.explain(&error, tls, attempt)).await),
        }
    }

    /// Does all that comes before TLS.
    pub async fn connect(&self, attempt: &mut Attempt) -> Result<TcpStream, ProbeError> {
        let mut stream = resolve::connect(self.server, attempt).await?;
        // Or the second of two writes would wait for the acknowledgement of the first.
        if self.tls.is_some() || self.proxy_protocol.is_some() || self.is_http2 {
            stream.set_nodelay(true).ok();
        }
        if let Some(version) = self.proxy_protocol {
            let sent = async {
                let addresses = (stream.local_addr()?, stream.peer_addr()?);
                stream
                    .write_all(&proxy_protocol::header(version, Some(addresses))?)
                    .await
            };
            Box::pin(sent)
                .await
                .map_err(|error| proxy_protocol::unsent(&error))?;
        }
        Ok(stream)
    }

    async fn explain(
        &self,
        error: &io::Error,
        tls: &tls::Client,
        attempt: &mut Attempt,
    ) -> ProbeError {
        if let Some(rustls::Error::AlertReceived(alert)) = tls_error::inside(error)
            && tls_error::is_vague(*alert)
        {
            let connect = || async { self.connect(&mut attempt.clone()).await.ok() };
            let stopwatch = &attempt.stopwatch;
            let finding = tls_diagnosis::cause(tls, connect);
            if let Some(cause) = stopwatch
                .within(stopwatch.time_left(), finding)
                .await
                .flatten()
            {
                return ProbeError::Failed(cause);
            }
        }
        tls::explain_handshake(error, attempt)
    }
}

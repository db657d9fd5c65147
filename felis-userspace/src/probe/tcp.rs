//! `tcp`: the handshake completes and, if it is to be matched, the reply matches.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    cache::BuildCache,
    dialer::Dialer,
    error::{Detail, ProbeError, failed},
    prober::{Attempt, Built, Prober, Probing, Weight},
    tls::{self, Stream},
};
use crate::config::{self, Pattern};

/// The most of a reply that is read. All of it is searched again whenever it grows.
const MAX_REPLY_BYTES: usize = 64 << 10;

struct Tcp {
    spec: Arc<config::Tcp>,
    tls: Option<tls::Client>,
}

pub(super) fn build(spec: Arc<config::Tcp>, cache: &mut BuildCache) -> Built {
    let tls = cache.tls.client(spec.tls.as_ref(), None)?;
    Ok(Box::new(Tcp { spec, tls }))
}

impl Prober for Tcp {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.converse(attempt))
    }

    fn weight(&self) -> Weight {
        Weight::with_tls(self.tls.is_some())
    }
}

impl Tcp {
    async fn converse(&self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        let dialer = Dialer {
            server: &self.spec.server,
            proxy_protocol: self.spec.proxy_protocol,
            tls: self.tls.as_ref(),
            is_http2: false,
        };
        let mut stream = dialer.open(attempt).await?;
        attempt.doing = "sending";
        let sent = async {
            stream.write_all(&self.spec.send).await?;
            stream.flush().await
        };
        sent.await.map_err(|error| ProbeError::io("send", &error))?;

        match &self.spec.regex {
            Some(regex) => read_until_match(stream, regex, attempt).await,
            None if self.tls.is_some() => Ok("connected with TLS".into()),
            None => Ok("connected".into()),
        }
    }
}

async fn read_until_match(
    mut stream: Box<dyn Stream>,
    regex: &Pattern,
    attempt: &mut Attempt,
) -> Result<Detail, ProbeError> {
    attempt.doing = "waiting for a reply that matches";
    let mut reply = Vec::new();
    loop {
        reply.reserve(4096);
        let ending = match stream.read_buf(&mut reply).await {
            Ok(0) => "the server closed the connection".into(),
            Ok(_) if regex.is_match(&reply) => {
                return Ok(format!("got {}", attempt.quote(&reply)).into());
            }
            Ok(_) if reply.len() > MAX_REPLY_BYTES => {
                "the reply is past the limit of 64 KiB".into()
            }
            Ok(_) => {
                attempt.so_far = Some(attempt.mismatch(&reply, regex));
                continue;
            }
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                "the server closed the connection".into()
            }
            Err(error) => match ProbeError::io("receive", &error) {
                ProbeError::Failed(detail) => detail,
                other => return Err(other),
            },
        };
        return failed(format!("{ending}; {}", attempt.mismatch(&reply, regex)));
    }
}

//! `udp`: a reply comes in time or, unless one is required, no refusal does.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::net::UdpSocket;

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    net,
    prober::{Attempt, Built, Prober, Probing},
    resolve,
};
use crate::config;

struct Udp {
    spec: Arc<config::Udp>,
    port_state: PortState,
}

/// What is known of a port on another host. See `icmp_rate_limit`.
enum PortState {
    Unknown,
    Open,
    Refused { detail: String, until: Instant },
}

pub(super) fn build(spec: Arc<config::Udp>, _: &mut BuildCache) -> Built {
    Ok(Box::new(Udp {
        spec,
        port_state: PortState::Unknown,
    }))
}

impl Prober for Udp {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(self.send(attempt))
    }
}

impl Udp {
    async fn send(&mut self, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
        if let PortState::Refused { detail, until } = &self.port_state
            && Instant::now() < *until
        {
            return failed(detail);
        }

        let address = resolve::first(&self.spec.server.host, None, attempt).await?;
        let server = SocketAddr::new(address, self.spec.server.port);
        let (socket, path) = net::datagrams(server, attempt)?;
        // One container or router may speak for many VIPs, so those are told apart only by the
        // link, which our own address stands for.
        let host = match socket.local_addr() {
            Ok(local) if path.is_confined() => local.ip(),
            _ => address,
        };

        let sent_at = Instant::now();
        let exchange = exchange(&socket, &self.spec);
        let answer = if self.spec.require_reply {
            exchange.await
        } else if let Some(answer) = attempt.stopwatch.within(Duration::MAX, exchange).await {
            answer
        } else if path.is_local {
            return Ok("not refused".into());
        } else {
            return self.judge_silence(host, sent_at, attempt);
        };

        attempt.note_any_answer(&answer);
        let error = match answer {
            Ok(reply) => return self.judge_reply(&reply, attempt),
            Err(error) => error,
        };
        let mut error = self.explain(&error);
        if let ProbeError::Failed(detail) = &mut error
            && !path.is_local
            && !self.spec.require_reply
        {
            if let Some(caveat) = attempt.caveat.take() {
                detail.extend(["; ", caveat]);
            }
            self.port_state = PortState::Refused {
                detail: detail.clone(),
                until: attempt.environment.allowances.draw(host, sent_at),
            };
        }
        Err(error)
    }

    fn judge_reply(&mut self, reply: &[u8], attempt: &Attempt) -> Result<Detail, ProbeError> {
        self.port_state = PortState::Open;
        match &self.spec.regex {
            None => Ok("answered".into()),
            Some(regex) if regex.is_match(reply) => {
                Ok(format!("got {}", attempt.quote(reply)).into())
            }
            Some(regex) => failed(attempt.mismatch(reply, regex)),
        }
    }

    fn judge_silence(
        &mut self,
        host: IpAddr,
        sent_at: Instant,
        attempt: &mut Attempt,
    ) -> Result<Detail, ProbeError> {
        attempt.caveat = None;
        let may_be_rate_limited = attempt.environment.allowances.was_spent(host, sent_at);
        match &self.port_state {
            PortState::Refused { detail, .. } if may_be_rate_limited => failed(detail),
            PortState::Unknown if may_be_rate_limited => Err(ProbeError::Inconclusive(
                "silent so far, but the other host may be holding its refusals back",
            )),
            _ => {
                self.port_state = PortState::Open;
                Ok(
                    "not refused; a host that is down is silent too, so prefer `require_reply`"
                        .into(),
                )
            }
        }
    }

    fn explain(&self, error: &io::Error) -> ProbeError {
        let server = &self.spec.server;
        if error.kind() == io::ErrorKind::ConnectionRefused {
            ProbeError::Failed(format!("port unreachable at {server}"))
        } else {
            ProbeError::io(format_args!("send to {server}"), error)
        }
    }
}

/// Sends the payload, and returns as much of the reply as there is a use for.
async fn exchange(socket: &UdpSocket, spec: &config::Udp) -> io::Result<Vec<u8>> {
    socket.send(&spec.payload).await?;
    let mut reply = Vec::with_capacity(if spec.regex.is_some() { 64 << 10 } else { 1 });
    socket.recv_buf(&mut reply).await?;
    Ok(reply)
}

//! `udp`: no port-unreachable comes back in time.

use std::sync::Arc;

use super::{
    cache::BuildCache,
    error::{ProbeError, failed},
    net,
    prober::{Attempt, Built, Prober, Probing},
    resolve,
};
use crate::config::Udp;

pub(super) fn build(spec: Arc<Udp>, _: &mut BuildCache) -> Built {
    Ok(Box::new(spec))
}

impl Prober for Arc<Udp> {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(async {
            let address = resolve::first(&self.server.host, None, attempt).await?;
            let socket = net::datagrams((address, self.server.port).into(), attempt)?;
            let exchange = async {
                socket.send(&self.payload).await?;
                socket.recv(&mut [0]).await
            };
            match tokio::time::timeout_at(attempt.deadline.into(), exchange).await {
                Err(_) => Ok("not refused".into()),
                Ok(Ok(_)) => Ok("answered".into()),
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                    failed(format!("port unreachable at {}", self.server))
                }
                Ok(Err(error)) => Err(ProbeError::io(
                    format_args!("send to {}", self.server),
                    &error,
                )),
            }
        })
    }
}

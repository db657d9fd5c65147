//! `udp`: no port-unreachable comes back in time.

use futures_util::future::BoxFuture;

use super::{Attempt, Detail, ProbeError, Prober, failed, net, resolve};
use crate::config::Udp;

impl Prober for Udp {
    fn measure<'a>(
        &'a mut self,
        attempt: &'a mut Attempt,
    ) -> BoxFuture<'a, Result<Detail, ProbeError>> {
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

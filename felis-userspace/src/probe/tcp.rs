//! `tcp`: the handshake completes.

use futures_util::future::BoxFuture;

use super::{Attempt, Detail, ProbeError, Prober, net};
use crate::config::Endpoint;

pub struct Tcp(pub Endpoint);

impl Prober for Tcp {
    fn measure<'a>(
        &'a mut self,
        attempt: &'a mut Attempt,
    ) -> BoxFuture<'a, Result<Detail, ProbeError>> {
        Box::pin(async {
            net::connect(&self.0, attempt)
                .await
                .map(|_| "connected".into())
        })
    }
}

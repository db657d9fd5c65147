//! `tcp`: the handshake completes.

use std::sync::Arc;

use super::{
    cache::BuildCache,
    prober::{Attempt, Built, Prober, Probing},
    resolve,
};
use crate::config::Tcp;

pub(super) fn build(spec: Arc<Tcp>, _: &mut BuildCache) -> Built {
    Ok(Box::new(spec))
}

impl Prober for Arc<Tcp> {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(async {
            resolve::connect(&self.server, attempt).await?;
            Ok("connected".into())
        })
    }
}

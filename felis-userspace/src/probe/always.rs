//! `always`: for a node's own address.

use std::sync::Arc;

use super::{
    cache::BuildCache,
    prober::{Attempt, Built, Prober, Probing},
};
use crate::config::Always;

pub(super) fn build(_: Arc<Always>, _: &mut BuildCache) -> Built {
    Ok(Box::new(Always))
}

impl Prober for Always {
    fn probe<'a>(&'a mut self, _: &'a mut Attempt) -> Probing<'a> {
        Box::pin(async { Ok("always passes".into()) })
    }

    fn descriptors(&self) -> u32 {
        0
    }
}

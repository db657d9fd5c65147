//! `always`: for a node's own address.

use futures_util::future::BoxFuture;

use super::{Attempt, Detail, ProbeError, Prober};

pub struct Always;

impl Prober for Always {
    fn measure<'a>(&'a mut self, _: &'a mut Attempt) -> BoxFuture<'a, Result<Detail, ProbeError>> {
        Box::pin(async { Ok("always passes".into()) })
    }

    fn descriptors(&self) -> u32 {
        0
    }
}

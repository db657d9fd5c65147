//! `always`: for a node's own address.

use futures_util::future::BoxFuture;

use super::{Attempt, Detail, Error, Measure};

pub struct Always;

impl Measure for Always {
    fn measure<'a>(&'a mut self, _: &'a mut Attempt) -> BoxFuture<'a, Result<Detail, Error>> {
        Box::pin(async { Ok("always passes".into()) })
    }

    fn descriptors(&self) -> u32 {
        0
    }
}

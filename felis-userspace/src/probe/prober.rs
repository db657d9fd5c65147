//! What each type of check implements.

use std::{sync::Arc, time::Instant};

use futures_util::future::BoxFuture;

use super::{
    environment::Environment,
    error::{Detail, ProbeError},
};
use crate::{config::Unbuildable, engine::Measurements};

/// What a type's `build` gives.
pub type Built = Result<Box<dyn Prober>, Unbuildable>;

/// It is dropped at the timeout, wherever it is.
pub type Probing<'a> = BoxFuture<'a, Result<Detail, ProbeError>>;

pub trait Prober: Send {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a>;

    /// Whether a connection stays open until the next probe.
    fn holds_connection(&self) -> bool {
        false
    }

    /// The most descriptors that one probe has open.
    fn descriptors(&self) -> u32 {
        1
    }
}

/// One probe under way.
#[derive(Clone)]
pub struct Attempt {
    pub environment: Arc<Environment>,
    pub deadline: Instant,
    /// What a timeout would interrupt, such as "connecting".
    pub doing: &'static str,
    pub measurements: Measurements,
}

//! What each type of check implements.

use std::{io, sync::Arc, time::Instant};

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
    /// Why there may be no answer. It is added to a failure's detail.
    pub caveat: Option<&'static str>,
    /// Any node may answer that, even at a VIP's address.
    pub is_name_lookup: bool,
}

impl Attempt {
    /// Drops the caveat if the target has answered, be it with a refusal.
    pub fn note_any_answer<T>(&mut self, result: &io::Result<T>) {
        let error = result.as_ref().err().map(io::Error::kind);
        if error.is_none_or(|kind| kind == io::ErrorKind::ConnectionRefused) {
            self.caveat = None;
        }
    }
}

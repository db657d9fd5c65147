//! What each type of check implements.

use std::{io, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    environment::Environment,
    error::{Detail, ProbeError},
    stopwatch::Stopwatch,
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

    fn weight(&self) -> Weight {
        Weight::Light
    }

    /// The most descriptors that one probe has open.
    fn descriptors(&self) -> u32 {
        1
    }
}

/// What a probe costs.
#[derive(Clone, Copy)]
pub enum Weight {
    Light,
    /// TLS.
    Handshake,
    /// Work in another process.
    Helper,
}

/// One probe under way.
#[derive(Clone)]
pub struct Attempt {
    pub environment: Arc<Environment>,
    pub stopwatch: Stopwatch,
    /// What a timeout would interrupt, such as "connecting".
    pub doing: &'static str,
    pub measurements: Measurements,
    /// Why there may be no answer. It is added to a failure's detail.
    pub caveat: Option<&'static str>,
    /// Any node may answer that, even at a VIP's address.
    pub is_name_lookup: bool,
    /// Whether the last connection was to this host.
    pub is_local: bool,
}

impl Attempt {
    /// Does work of felis's own that may block, in time that is not the service's.
    pub async fn aside<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ProbeError> + Send + 'static,
    ) -> Result<T, ProbeError> {
        let done = self
            .stopwatch
            .excluding(tokio::task::spawn_blocking(work))
            .await;
        done.map_err(|error| ProbeError::Unmade(error.to_string()))?
    }
    /// Drops the caveat if the target has answered, be it with a refusal.
    pub fn note_any_answer<T>(&mut self, result: &io::Result<T>) {
        let error = result.as_ref().err().map(io::Error::kind);
        if error.is_none_or(|kind| kind == io::ErrorKind::ConnectionRefused) {
            self.caveat = None;
        }
    }
}

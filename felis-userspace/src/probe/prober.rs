//! What each type of check implements.

use std::{io, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    environment::Environment,
    error::{Detail, ProbeError},
    stopwatch::Stopwatch,
};
use crate::{
    config::{Check, Pattern, Unbuildable},
    engine::Measurements,
};

/// What a type's `build` gives.
pub type Built = Result<Box<dyn Prober>, Unbuildable>;

/// A probe under way. It is dropped at the timeout, wherever it is.
pub type Probing<'a> = BoxFuture<'a, Result<Detail, ProbeError>>;

pub trait Prober: Send {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a>;

    /// Fails if something on the host that it needs is missing now. This may wait for a file system.
    fn verify(&self) -> Result<(), Unbuildable> {
        Ok(())
    }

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
    /// TLS, or a login.
    Handshake,
    /// Work in another process.
    Helper,
}

impl Weight {
    pub const fn with_tls(has_tls: bool) -> Self {
        if has_tls {
            Self::Handshake
        } else {
            Self::Light
        }
    }
}

/// One probe under way.
#[derive(Clone)]
pub struct Attempt {
    pub check: Arc<Check>,
    pub environment: Arc<Environment>,
    pub stopwatch: Stopwatch,
    /// What a timeout would interrupt, such as "connecting".
    pub doing: &'static str,
    /// What the probe has seen so far, which the detail of a timeout adds.
    pub so_far: Option<String>,
    pub measurements: Measurements,
    /// Why there may be no answer. It is added to a failure's detail.
    pub caveat: Option<&'static str>,
    /// Whether a name is being looked up. Any node may answer that, even at a VIP's address.
    pub is_name_lookup: bool,
    /// Whether the last connection was to this host.
    pub is_local: bool,
}

impl Attempt {
    pub fn new(check: Arc<Check>, environment: Arc<Environment>, stopwatch: Stopwatch) -> Self {
        Self {
            check,
            environment,
            stopwatch,
            doing: "probing",
            so_far: None,
            measurements: Measurements::default(),
            caveat: None,
            is_name_lookup: false,
            is_local: false,
        }
    }

    /// The start of a reply, for a detail. Secrets are blanked before the cut could split one.
    pub fn quote(&self, reply: &[u8]) -> String {
        const SHOWN: usize = 100;
        let start = String::from_utf8_lossy(&reply[..reply.len().min(8 << 10)]);
        let text = self.check.redactions.blank(start);
        let text = text.trim_end();
        match text.char_indices().nth(SHOWN) {
            Some((cut, _)) => format!("\"{}…\"", &text[..cut]),
            None => format!("\"{text}\""),
        }
    }

    /// Says that a reply is not what `response_regex` asks for.
    pub fn mismatch(&self, reply: &[u8], regex: &Pattern) -> String {
        let regex = self.quote(regex.as_str().as_bytes());
        format!("got {}, expected a match of {regex}", self.quote(reply))
    }

    /// Drops the caveat if the target has answered, be it with a refusal.
    pub fn note_any_answer<T>(&mut self, result: &io::Result<T>) {
        let error = result.as_ref().err().map(io::Error::kind);
        if error.is_none_or(|kind| kind == io::ErrorKind::ConnectionRefused) {
            self.caveat = None;
        }
    }
}

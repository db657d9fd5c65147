//! Probes measure, and remember nothing but an open connection. Each type is one file behind `Prober`.

mod always;
mod dns;
mod exec;
mod grpc;
pub mod helper;
mod http;
mod jq;
mod listen;
mod net;
mod ping;
pub mod rcon;
mod resolve;
mod scheduler;
mod tcp;
mod tls;
mod udp;

use std::{borrow::Cow, io, path::PathBuf, sync::Arc, time::Instant};

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::scheduler::{ProbeResult, Scheduler};
use crate::{
    config::{self, AddressGuard, Check, Unbuildable},
    engine::{Measurements, Outcome, Report},
    host,
    text::one_line,
};

/// What a passing probe has to say.
type Detail = Cow<'static, str>;

/// One type of check.
trait Prober: Send {
    /// The future is dropped at the timeout, wherever it is.
    fn measure<'a>(
        &'a mut self,
        attempt: &'a mut Attempt,
    ) -> BoxFuture<'a, Result<Detail, ProbeError>>;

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
struct Attempt {
    environment: Arc<Environment>,
    deadline: Instant,
    /// What a timeout would interrupt, such as "connecting".
    doing: &'static str,
    measurements: Measurements,
}

#[derive(Debug)]
enum ProbeError {
    Failed(String),
    /// The fault is this host's.
    Unmade(String),
}

impl ProbeError {
    fn io(action: impl std::fmt::Display, error: &io::Error) -> Self {
        use libc::{EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM};
        let text = error.to_string();
        let cause = text
            .split(" (os error")
            .next()
            .unwrap_or_default()
            .to_lowercase();
        match error.raw_os_error() {
            Some(EADDRINUSE | EADDRNOTAVAIL) => {
                Self::Unmade(format!("cannot {action}: no local port or address is free"))
            }
            Some(EAGAIN | EMFILE | ENFILE | ENOBUFS | ENOMEM) => {
                Self::Unmade(format!("cannot {action}: {cause}"))
            }
            _ => Self::Failed(format!("cannot {action}: {cause}")),
        }
    }
}

fn failed<T>(detail: impl Into<String>) -> Result<T, ProbeError> {
    Err(ProbeError::Failed(detail.into()))
}

/// What all probes share.
pub struct Environment {
    network: host::SharedNetwork,
    procfs: PathBuf,
    /// The descriptors that probes may have open.
    budget: Arc<Semaphore>,
    jq: jq::Workers,
}

impl Environment {
    /// `descriptors` is the process's limit. Some are held back for BGP, the API and reloads.
    pub fn new(
        network: host::SharedNetwork,
        config: &config::Config,
        descriptors: u64,
    ) -> Arc<Self> {
        let descriptors = usize::try_from(descriptors)
            .unwrap_or(usize::MAX)
            .min(1 << 20);
        let reserve = (512 + 4 * config.bgp.neighbors.len()).min(descriptors / 2);
        let budget = Arc::new(Semaphore::new(descriptors - reserve));
        Arc::new(Self {
            network,
            procfs: config.paths.procfs.clone(),
            budget,
            jq: jq::Workers::default(),
        })
    }

    /// Fails, saying why, while the host lacks an address that `guard` needs.
    fn admit(&self, guard: &AddressGuard) -> Result<(), String> {
        let interface = guard.interface.as_ref();
        self.network.read(|network| {
            guard
                .prefixes
                .iter()
                .try_for_each(|prefix| network.require(*prefix, interface))
        })
    }
}

/// The one constructor of probes: at start-up, on reload, and for `validate` and `check`. It does once what many
/// probes have in common.
#[derive(Default)]
pub struct ProbeBuilder {
    tls: tls::Configs,
    jq: jq::Compiler,
}

impl ProbeBuilder {
    pub fn build(&mut self, check: &Arc<Check>) -> Result<Probe, Unbuildable> {
        Ok(Probe {
            measure: self.measure(check)?,
            check: check.clone(),
            descriptors: None,
        })
    }

    /// For `config::load`.
    pub fn verify(&mut self, check: &Check) -> Result<(), Unbuildable> {
        self.measure(check).map(drop)
    }

    fn measure(&mut self, check: &Check) -> Result<Box<dyn Prober>, Unbuildable> {
        use config::CheckSpec as Spec;
        Ok(match &check.spec {
            Spec::Http(spec) => {
                Box::new(http::Http::new(spec.clone(), &mut self.tls, &mut self.jq)?)
            }
            Spec::Tcp(server) => Box::new(tcp::Tcp(server.clone())),
            Spec::Udp(spec) => Box::new(spec.clone()),
            Spec::Dns(spec) => Box::new(spec.clone()),
            Spec::Ping(spec) => Box::new(spec.clone()),
            Spec::Grpc(spec) => Box::new(grpc::Grpc::new(spec.clone(), &mut self.tls)?),
            Spec::Listen(spec) => Box::new(spec.clone()),
            Spec::Exec(spec) => Box::new(exec::Exec::new(spec.clone())?),
            Spec::Rcon(spec) => Box::new(spec.clone()),
            Spec::Always => Box::new(always::Always),
        })
    }
}

pub struct Probe {
    pub check: Arc<Check>,
    measure: Box<dyn Prober>,
    descriptors: Option<OwnedSemaphorePermit>,
}

impl Probe {
    /// Probes once. The timeout covers everything.
    pub async fn run(&mut self, environment: &Arc<Environment>) -> Report {
        let started = Instant::now();
        let timeout = self.check.timeout;
        let report = |outcome, detail, measurements| Report {
            outcome,
            detail,
            took: started.elapsed(),
            measurements,
        };
        if let Some(Err(reason)) = self
            .check
            .guard
            .as_ref()
            .map(|guard| environment.admit(guard))
        {
            return report(
                Outcome::NoAddress,
                one_line(&reason).into(),
                Measurements::default(),
            );
        }
        let acquire = || {
            environment
                .budget
                .clone()
                .try_acquire_many_owned(self.measure.descriptors())
                .ok()
        };
        let Some(descriptors) = self.descriptors.take().or_else(acquire) else {
            let detail = "not probed: too many probes are under way for the limit on open files";
            return report(Outcome::Unmade, detail.into(), Measurements::default());
        };

        let deadline = started + timeout;
        let mut attempt = Attempt {
            environment: environment.clone(),
            deadline,
            doing: "probing",
            measurements: Measurements::default(),
        };
        let result =
            tokio::time::timeout_at(deadline.into(), self.measure.measure(&mut attempt)).await;
        self.descriptors = self.measure.holds_connection().then_some(descriptors);
        let (outcome, detail) = match result {
            Ok(Ok(detail)) => return report(Outcome::Pass, detail, attempt.measurements),
            Ok(Err(ProbeError::Failed(detail))) => (Outcome::Fail, detail),
            Ok(Err(ProbeError::Unmade(detail))) => {
                (Outcome::Unmade, format!("not probed: {detail}"))
            }
            Err(_) => (
                Outcome::Fail,
                format!("timed out after {timeout:?} while {}", attempt.doing),
            ),
        };
        report(outcome, one_line(&detail).into(), attempt.measurements)
    }
}

//! Electing one operator, with a Lease. A candidate goes by its own clock: the Lease has run out
//! when it has not changed for its whole length.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::{sync::watch, time::Instant};

use crate::source::kubernetes::{REQUEST_TIMEOUT, RequestError, answer_to};

const LENGTH_SECONDS: u8 = 15;
/// How long after its last renewal a leader stops, which leaves time for its writes to land.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);

/// An unbroken time of leading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub number: u64,
    pub until: Instant,
}

impl Term {
    pub fn time_left(self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }
}

pub struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// The Lease's version, and since when we have seen it.
    seen: Option<(Option<String>, Instant)>,
    /// The latest term, which may be over.
    pub term: watch::Sender<Option<Term>>,
}

impl Candidate {
    /// A candidate for the Lease of this class. Operators of different classes do not compete.
    pub fn new(client: &Client, class: Option<&str>, host: &str) -> Self {
        let mut name = String::from("felis-operator");
        let words = class
            .unwrap_or_default()
            .split(|c: char| !c.is_ascii_alphanumeric());
        for word in words.filter(|word| !word.is_empty()) {
            name.extend(["-", &word.to_ascii_lowercase()]);
        }
        let identity = format!("{host}_{:08x}", fastrand::u32(..));
        tracing::info!(
            identity,
            "competing for the Lease {}/{name}",
            client.default_namespace()
        );
        Self {
            api: Api::default_namespaced(client.clone()),
            name,
            identity,
            seen: None,
            term: watch::Sender::new(None),
        }
    }

    /// Acquires and renews the Lease, for ever.
    pub async fn run(&mut self) {
        let mut is_failing = false;
        loop {
            let started = Instant::now();
            match self.try_to_hold().await {
                Ok(holds) => {
                    is_failing = false;
                    self.note(holds, started);
                }
                // Another was quicker.
                Err(error) if error.status == RequestError::CONFLICT => {}
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!("cannot reach the Lease: {error}; felis keeps trying");
                    }
                }
            }
            tokio::time::sleep_until(started + INTERVAL).await;
        }
    }

    fn note(&self, holds: bool, asked_at: Instant) {
        let last = *self.term.borrow();
        let current = last.filter(|term| !term.time_left().is_zero());
        let term = match (holds, current) {
            (true, Some(term)) => Term {
                until: asked_at + TRUSTED_FOR,
                ..term
            },
            (true, None) => {
                tracing::info!("this operator leads");
                Term {
                    number: last.map_or(1, |last| last.number + 1),
                    until: asked_at + TRUSTED_FOR,
                }
            }
            (false, Some(term)) => {
                tracing::warn!("another operator has taken the Lease");
                Term {
                    until: asked_at,
                    ..term
                }
            }
            (false, None) => return,
        };
        self.term.send_replace(Some(term));
    }

    async fn try_to_hold(&mut self) -> Result<bool, RequestError> {
        let parameters = PostParams::default();
        let Some(mut lease) = answer_to(self.api.get_opt(&self.name), REQUEST_TIMEOUT).await?
        else {
            let lease = Lease {
                metadata: ObjectMeta {
                    name: Some(self.name.clone()),
                    ..ObjectMeta::default()
                },
                spec: Some(self.renewed(LeaseSpec::default())),
            };
            answer_to(self.api.create(&parameters, &lease), REQUEST_TIMEOUT).await?;
            return Ok(true);
        };

        if !self.may_take(&lease) {
            return Ok(false);
        }
        lease.spec = Some(self.renewed(lease.spec.unwrap_or_default()));
        // This fails if the version is no longer the one that we have read.
        answer_to(
            self.api.replace(&self.name, &parameters, &lease),
            REQUEST_TIMEOUT,
        )
        .await?;
        Ok(true)
    }

    fn may_take(&mut self, lease: &Lease) -> bool {
        let version = lease.metadata.resource_version.clone();
        let seen = self.seen.take().filter(|(seen, _)| *seen == version);
        let (_, since) = self.seen.insert(seen.unwrap_or((version, Instant::now())));

        let spec = lease.spec.clone().unwrap_or_default();
        let seconds = spec
            .lease_duration_seconds
            .and_then(|seconds| seconds.try_into().ok());
        let length = Duration::from_secs(seconds.unwrap_or(LENGTH_SECONDS.into()));
        let holder = spec.holder_identity.unwrap_or_default();
        holder.is_empty() || holder == self.identity || since.elapsed() > length
    }

    fn renewed(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        if spec.holder_identity.replace(self.identity.clone()).as_ref() != Some(&self.identity) {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(
                spec.lease_transitions
                    .map_or(0, |count| count.saturating_add(1)),
            );
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LENGTH_SECONDS.into());
        spec
    }

    /// Releases the Lease, so that another operator need not wait for it to run out.
    pub async fn give_up(&self) -> Result<(), RequestError> {
        let Some(mut lease) = answer_to(self.api.get_opt(&self.name), INTERVAL).await? else {
            return Ok(());
        };
        let holder = lease
            .spec
            .as_mut()
            .and_then(|spec| spec.holder_identity.take());
        if holder.as_ref() == Some(&self.identity) {
            answer_to(
                self.api.replace(&self.name, &PostParams::default(), &lease),
                INTERVAL,
            )
            .await?;
            tracing::info!("gave up the Lease");
        }
        Ok(())
    }
}

//! Follows the Services and, while this operator leads, writes their addresses.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::Instant,
};

use super::{
    allocation::{Allocation, Rules},
    lease::Term,
    servers::{ControllerStatus, Gauges},
};
use crate::{
    config::{Name, Namespaces},
    source::kubernetes::{
        Change, Notice, REQUEST_TIMEOUT, Recorder, RequestError, Service, Severity, answer_to,
        follow,
    },
    sync::lock,
};

/// With no news, the gauges are made again and failed writes are tried again this often.
const INTERVAL: Duration = Duration::from_secs(2);
const WRITES_AT_ONCE: usize = 16;
const QUEUE: usize = 1024;

pub struct Controller {
    client: Client,
    namespaces: Namespaces,
    rules: Rules,
    recorder: Arc<Recorder>,
    status: Arc<ControllerStatus>,
    term: watch::Receiver<Option<Term>>,
}

/// What is known within one term. Each starts from fresh lists, which show all that earlier leaders
/// have written.
struct TermState {
    term: Option<u64>,
    _watches: JoinSet<()>,
    changes: mpsc::Receiver<Change<Service>>,
    missing_lists: usize,
    services: BTreeMap<Name, Service>,
    /// The writes under way. A write names the version that it is for. So it is settled, one way or
    /// the other, once the Service has another; until then its addresses are nobody else's.
    writes: BTreeMap<Name, Write>,
    /// The problems that have had their Event.
    told: BTreeMap<Name, Vec<String>>,
}

struct Write {
    version: String,
    addresses: Vec<IpAddr>,
    /// When to try the write. `None` once there is nothing more to do but wait for the watch.
    due_at: Option<Instant>,
    has_failed: bool,
}

impl Controller {
    pub fn new(
        client: Client,
        namespaces: Namespaces,
        rules: Rules,
        status: Arc<ControllerStatus>,
        term: watch::Receiver<Option<Term>>,
    ) -> Self {
        let recorder = Recorder::new(client.clone(), "felis-operator", None);
        tokio::spawn(recorder.clone().run());
        Self {
            client,
            namespaces,
            rules,
            recorder,
            status,
            term,
        }
    }

    /// Returns when `stop` says so, and no write is under way.
    pub async fn run(mut self, mut stop: watch::Receiver<bool>) {
        let mut state = self.start_afresh(None);
        while !*stop.borrow() {
            self.status.heartbeat.beat();
            let mut changes = Vec::new();
            tokio::select! {
                _ = state.changes.recv_many(&mut changes, QUEUE) => {}
                _ = self.term.changed() => {}
                _ = stop.changed() => {}
                () = tokio::time::sleep(INTERVAL) => {}
            }
            for change in changes {
                state.learn(change);
            }

            let term = self.term.borrow().map(|term| term.number);
            if term != state.term {
                state = self.start_afresh(term);
            }
            if state.missing_lists == 0 {
                self.reconcile(&mut state, &stop).await;
            }
        }
    }

    fn start_afresh(&self, term: Option<u64>) -> TermState {
        let (sender, changes) = mpsc::channel(QUEUE);
        let mut watches = JoinSet::new();
        for scope in self.namespaces.scopes() {
            watches.spawn(follow::<Service, _>(
                &self.client,
                scope,
                &self.status.watch_health,
                &sender,
            ));
        }
        TermState {
            term,
            missing_lists: watches.len(),
            _watches: watches,
            changes,
            services: BTreeMap::new(),
            writes: BTreeMap::new(),
            told: BTreeMap::new(),
        }
    }

    /// How much longer writes may be made on this knowledge. `None` if none may.
    fn time_to_lead(&self, state: &TermState) -> Option<Duration> {
        let term = self
            .term
            .borrow()
            .filter(|term| Some(term.number) == state.term)?;
        Some(term.time_left()).filter(|left| !left.is_zero())
    }

    async fn reconcile(&self, state: &mut TermState, stop: &watch::Receiver<bool>) {
        let writes = state.writes.iter();
        let promised = writes.map(|(name, write)| (name.clone(), write.addresses.clone()));
        let allocation = self.rules.allocate(&state.services, &promised.collect());
        let leads = self.time_to_lead(state).is_some();
        self.publish(state, &allocation, leads);
        if !leads {
            return;
        }

        for (name, assignment) in allocation.assignments {
            let service = &state.services[&name];
            if assignment.problems.is_empty() {
                state.told.remove(&name);
            } else if state.told.get(&name) != Some(&assignment.problems) {
                self.warn(&name, service, assignment.problems.join("; "));
                state.told.insert(name.clone(), assignment.problems);
            }
            if assignment.addresses != service.addresses {
                let write = Write {
                    version: service.version.clone(),
                    addresses: assignment.addresses,
                    due_at: Some(Instant::now()),
                    has_failed: false,
                };
                state.writes.insert(name, write);
            }
        }
        self.write_all(state, stop).await;
    }

    fn publish(&self, state: &TermState, allocation: &Allocation, leads: bool) {
        let is_settled = |name: &Name, service: &Service| {
            allocation.assignments.get(name).is_some_and(|assignment| {
                assignment.problems.is_empty() && assignment.addresses == service.addresses
            })
        };
        let mut gauges = Gauges {
            leads,
            pools: self
                .rules
                .pools
                .iter()
                .cloned()
                .zip(allocation.used.clone())
                .collect(),
            ..Gauges::default()
        };
        for (name, service) in &state.services {
            if is_settled(name, service) {
                gauges.assigned += 1;
            } else if service.class == self.rules.class {
                gauges.pending += 1;
            }
        }
        *lock(&self.status.gauges) = Some(gauges);
    }

    async fn write_all(&self, state: &mut TermState, stop: &watch::Receiver<bool>) {
        let now = Instant::now();
        let due = state
            .writes
            .iter()
            .filter(|(_, write)| write.due_at.is_some_and(|at| at <= now));
        let due: Vec<_> = due.map(|(name, _)| name.clone()).collect();

        for names in due.chunks(WRITES_AT_ONCE) {
            if *stop.borrow() {
                return;
            }
            let Some(time_left) = self.time_to_lead(state) else {
                return;
            };
            self.status.heartbeat.beat();
            let timeout = time_left.min(REQUEST_TIMEOUT);
            let writing = names
                .iter()
                .map(|name| self.write(name, &state.writes[name], timeout));
            for (name, result) in names.iter().zip(join_all(writing).await) {
                if let Some(write) = state.writes.get_mut(name) {
                    self.note_result(name, &state.services[name], write, result);
                }
            }
        }
    }

    async fn write(
        &self,
        name: &str,
        write: &Write,
        timeout: Duration,
    ) -> Result<(), RequestError> {
        let (namespace, name) = name.split_once('/').unwrap_or_default();
        let api = Api::<v1::Service>::namespaced(self.client.clone(), namespace);
        let ingress: Vec<_> = write
            .addresses
            .iter()
            .map(|address| json!({ "ip": address }))
            .collect();
        let patch = Patch::Merge(json!({
            "metadata": { "resourceVersion": write.version },
            "status": { "loadBalancer": { "ingress": ingress } },
        }));
        answer_to(
            api.patch_status(name, &PatchParams::default(), &patch),
            timeout,
        )
        .await?;
        Ok(())
    }

    fn note_result(
        &self,
        name: &Name,
        service: &Service,
        write: &mut Write,
        result: Result<(), RequestError>,
    ) {
        write.due_at = None;
        match result {
            Ok(()) => {
                let addresses: Vec<_> = write.addresses.iter().map(IpAddr::to_string).collect();
                let message = match addresses.join(" and ") {
                    none if none.is_empty() => "it has no address any more".into(),
                    some => format!("it has been given {some}"),
                };
                tracing::info!(service = &**name, "{message}");
                let notice = Notice {
                    severity: Severity::Normal,
                    reason: "Allocated",
                    message,
                };
                self.recorder.post(name, service, notice);
            }
            // The watch is about to tell what has become of it.
            Err(error)
                if matches!(
                    error.status,
                    RequestError::CONFLICT | RequestError::NOT_FOUND
                ) => {}
            Err(error) => {
                self.status.failed_writes.fetch_add(1, Ordering::Relaxed);
                write.due_at = Some(Instant::now() + INTERVAL);
                if !std::mem::replace(&mut write.has_failed, true) {
                    self.warn(name, service, format!("cannot write its status: {error}"));
                }
            }
        }
    }

    fn warn(&self, name: &Name, service: &Service, message: String) {
        tracing::warn!(service = &**name, "{message}");
        let notice = Notice {
            severity: Severity::Warning,
            reason: "AllocationFailed",
            message,
        };
        self.recorder.post(name, service, notice);
    }
}

impl TermState {
    fn learn(&mut self, change: Change<Service>) {
        self.missing_lists -= usize::from(change.is_first_list());
        change.apply_to(&mut self.services);
        self.writes.retain(|name, write| {
            self.services
                .get(name)
                .is_some_and(|service| service.version == write.version)
        });
        self.told.retain(|name, _| self.services.contains_key(name));
    }
}

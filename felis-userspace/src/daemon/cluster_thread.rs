//! The Kubernetes thread: tells the engine of endpoints and of the node, hands the Services to the
//! reload thread, and posts Events.

use std::{collections::HashSet, sync::Arc};

use anyhow::Result;
use kube::Client;

use super::shared::Daemon;
use crate::{
    clock::Heartbeat,
    config::{Config, Kubernetes, LabelSelector},
    engine::{ClusterState, VipState},
    host::threads::{self, ReservedThread},
    reconcile::{EngineHandle, EngineRequest},
    source::kubernetes::{self, Decisions, Follower, Notice, Severity},
    status::{
        ClusterFeed,
        view::{self, EventKind},
    },
    sync::lock,
};

pub struct ClusterThread {
    thread: ReservedThread,
    client: Client,
    section: Kubernetes,
    node_selector: Option<LabelSelector>,
    /// What a predecessor has told the engine.
    pub told: ClusterState,
}

impl ClusterThread {
    /// Reserves the thread and makes the client. It fails without credentials, and asks the API
    /// server nothing.
    pub async fn new(config: &Config) -> Result<Option<Self>> {
        let Some(section) = config.kubernetes.clone() else {
            return Ok(None);
        };
        let thread = ReservedThread::new("felis-cluster")?;
        // For looking up the server's name.
        threads::start_blocking_thread(&thread.runtime).await?;
        // The client belongs to the runtime that it is made on.
        let (runtime, kubeconfig) = (thread.runtime.clone(), section.access.kubeconfig.clone());
        let connect = move || runtime.block_on(kubernetes::connect(kubeconfig.as_deref()));
        let client = threads::on_new_thread(connect).await??;
        Ok(Some(Self {
            thread,
            client,
            section,
            node_selector: config
                .site
                .as_ref()
                .and_then(|site| site.node_selector.clone()),
            told: ClusterState::default(),
        }))
    }

    pub fn start(self, daemon: Arc<Daemon>) {
        self.thread.run_async(async move |_| {
            let Some(feed) = &daemon.status.inputs.cluster else {
                return;
            };
            tracing::info!(
                node = feed.node_name,
                "following the Services of {}",
                self.section.access.namespaces
            );
            let network = daemon.node.network.clone();
            let is_host_address = move |address| network.read(|network| network.is_local(address));
            let follower = Follower::start(
                &self.client,
                &self.section,
                self.node_selector.as_ref(),
                &feed.watch_health,
                self.told,
                is_host_address,
            );
            let mut driver = Driver {
                daemon: &daemon,
                follower,
                feed,
                refusals: HashSet::new(),
            };
            daemon.node.lifecycle.unless_replaced(driver.run()).await;
        });
    }
}

struct Driver<'a> {
    daemon: &'a Daemon,
    follower: Follower,
    feed: &'a ClusterFeed,
    /// The refusals that have been reported.
    refusals: HashSet<view::Refusal>,
}

impl Driver<'_> {
    async fn run(&mut self) {
        let events = &self.daemon.status.events;
        let mut last_event = events.after(0).last().map_or(0, |event| event.id);
        let mut refusals = self.daemon.node.refused_services.subscribe();
        let mut ticker = Heartbeat::ticker();
        loop {
            tokio::select! {
                decisions = self.follower.next() => self.carry_out(decisions).await,
                new_events = events.wait_for_some_after(last_event) => {
                    last_event = new_events.last().map_or(last_event, |event| event.id);
                    self.post_transitions(&new_events);
                }
                _ = refusals.changed() => self.post_refusals(),
                _ = ticker.tick() => self.daemon.node.lifecycle.heartbeats.cluster.beat(),
            }
        }
    }

    async fn carry_out(&mut self, decisions: Decisions) {
        if let Some(members) = decisions.site {
            self.daemon.node.network.set_site(members);
        }
        for commands in decisions.commands.chunks(EngineHandle::BATCH) {
            self.daemon
                .node
                .engine
                .call(EngineRequest::Commands(commands.to_vec()))
                .await
                .ok();
        }
        let told = self.follower.told();
        lock(&self.feed.cordon).clone_from(&told.cordon);
        lock(&self.feed.exclusion).clone_from(&told.exclusion);
        lock(&self.feed.proxy_problem).clone_from(&told.proxy_problem);
        if let Some(services) = decisions.services {
            self.daemon.reloads.set_services(services);
        }
    }

    fn post_transitions(&self, events: &[view::Event]) {
        for event in events {
            let notice = notice_of_transition(event, &self.feed.node_name);
            let Some((name, notice)) = event.subject.as_ref().zip(notice) else {
                continue;
            };
            match self.daemon.node.engine.vips.get(name) {
                Some(vip) if !vip.definition.is_service => continue,
                Some(vip) => {
                    for sharer in vip.latest().sharers() {
                        self.follower.post(sharer, notice.clone());
                    }
                }
                None => {}
            }
            self.follower.post(name, notice);
        }
    }

    fn post_refusals(&mut self) {
        let mut refusals = HashSet::from_iter(self.daemon.node.refused_services.borrow().clone());
        refusals.retain(|refusal| !refusal.is_waiting);
        for refusal in refusals.difference(&self.refusals) {
            let message = refusal.to_string();
            tracing::warn!(vip = &*refusal.service, "{message}");
            self.daemon.status.events.record(
                EventKind::Service,
                Some(refusal.service.clone()),
                message.clone(),
            );
            let notice = Notice {
                severity: Severity::Warning,
                reason: "Refused",
                message,
            };
            self.follower.post(&refusal.service, notice);
        }
        self.refusals = refusals;
    }
}

/// The Kubernetes Event for a transition. It goes by the event alone: the VIP's status is published
/// later, and may still be the earlier one.
fn notice_of_transition(event: &view::Event, node: &str) -> Option<Notice> {
    let (state, reason) = event.to.zip(event.reason.as_ref())?;
    Some(Notice {
        severity: Severity::Normal,
        reason: match state {
            VipState::Announced => "Announced",
            VipState::Pessimized => "Pessimized",
            VipState::Withdrawn => "Withdrawn",
        },
        message: format!("{} on the node {node}: {reason}", state.as_str()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::Events;

    #[test]
    fn a_notice_tells_its_own_transition() {
        let events = Events::default();
        events.record_transition(
            "shop/web".into(),
            VipState::Announced,
            VipState::Withdrawn,
            "check http is unhealthy: status 503".into(),
        );
        events.record(
            EventKind::Hold,
            Some("shop/web".into()),
            "held down: again".into(),
        );

        let events = events.after(0);
        let notice = notice_of_transition(&events[0], "one").unwrap();
        assert_eq!(notice.reason, "Withdrawn");
        assert_eq!(
            notice.message,
            "withdrawn on the node one: check http is unhealthy: status 503"
        );
        assert!(notice_of_transition(&events[1], "one").is_none());
    }
}

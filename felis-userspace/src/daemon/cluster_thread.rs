//! The Kubernetes thread: tells the engine of endpoints and of the node, hands the Services to the
//! reload thread, and posts Events.

use std::collections::HashSet;

use anyhow::Result;
use kube::Client;
use tokio::runtime::Runtime;

use super::{handles::Handles, reload_thread::Reloads, take_over::Estate};
use crate::{
    clock::Heartbeat,
    config::{Config, Kubernetes},
    engine::{ClusterState, VipState},
    host::threads,
    reconcile::{EngineHandle, EngineRequest},
    source::kubernetes::{self, Decisions, Follower, Notice, Severity},
    status::{ClusterFeed, StatusStore, view},
    sync::lock,
};

pub struct ClusterThread {
    runtime: Runtime,
    client: Client,
    section: Kubernetes,
    /// What a predecessor has told the engine.
    told: ClusterState,
}

impl ClusterThread {
    /// Fails if there are no credentials. It does not ask the API server anything.
    pub async fn of(config: &Config) -> Result<Option<Self>> {
        let Some(section) = config.kubernetes.clone() else {
            return Ok(None);
        };
        // The client belongs to the runtime that it is made on.
        let made = threads::aside(move || {
            let runtime = threads::runtime()?;
            let client =
                runtime.block_on(kubernetes::connect(section.access.kubeconfig.as_deref()))?;
            Ok(Some(Self {
                runtime,
                client,
                section,
                told: ClusterState::default(),
            }))
        });
        made.await?
    }

    pub fn after(mut self, predecessor: Option<&Estate>) -> Self {
        if let Some(estate) = predecessor {
            self.told = estate.engine.cluster().clone();
        }
        self
    }

    pub fn spawn(self, handles: &Handles, reloads: Reloads) -> Result<()> {
        let engine = handles.engine.clone();
        let store = handles.store.clone();
        threads::spawn("felis-cluster", move || {
            let Some(feed) = &store.feeds.cluster else {
                return;
            };
            tracing::info!(
                node = feed.node_name,
                "following the Services of {}",
                self.section.access.namespaces
            );
            let network = store.network.clone();
            let is_host_address = move |address| network.read(|network| network.is_local(address));
            self.runtime.block_on(async {
                let follower = Follower::start(
                    &self.client,
                    &self.section,
                    &feed.contact,
                    self.told,
                    is_host_address,
                );
                let mut node = Node {
                    follower,
                    engine,
                    reloads,
                    store: &store,
                    feed,
                    refusals: HashSet::new(),
                };
                tokio::select! {
                    () = store.until_replaced() => {}
                    () = node.run() => {}
                }
            });
        })
    }
}

struct Node<'a> {
    follower: Follower,
    engine: EngineHandle,
    reloads: Reloads,
    store: &'a StatusStore,
    feed: &'a ClusterFeed,
    /// Those that have been told of.
    refusals: HashSet<view::Refusal>,
}

impl Node<'_> {
    async fn run(&mut self) {
        let events = &self.store.events;
        let mut last_event = events.after(0).last().map_or(0, |event| event.id);
        let mut refusals = self.feed.refusals.subscribe();
        let mut ticker = Heartbeat::ticker();
        loop {
            tokio::select! {
                decisions = self.follower.next() => self.carry_out(decisions).await,
                news = events.wait_for_some_after(last_event) => {
                    last_event = news.last().map_or(last_event, |event| event.id);
                    self.post_transitions(&news);
                }
                _ = refusals.changed() => self.post_refusals(),
                _ = ticker.tick() => self.store.heartbeats.cluster.beat(),
            }
        }
    }

    async fn carry_out(&mut self, decisions: Decisions) {
        for commands in decisions.commands.chunks(EngineHandle::BATCH) {
            self.engine
                .call(EngineRequest::Commands(commands.to_vec()))
                .await
                .ok();
        }
        let told = self.follower.told();
        lock(&self.feed.cordon).clone_from(&told.cordon);
        lock(&self.feed.embargo).clone_from(&told.embargo);
        if let Some(services) = decisions.services {
            self.reloads.set_services(services);
        }
    }

    fn post_transitions(&self, events: &[view::Event]) {
        for event in events {
            if let Some(name) = &event.subject
                && let Some(notice) = notice_of_transition(event, &self.feed.node_name)
                && self
                    .store
                    .vip(name)
                    .is_none_or(|vip| vip.definition.is_service)
            {
                self.follower.post(name, notice);
            }
        }
    }

    fn post_refusals(&mut self) {
        let mut refusals = HashSet::from_iter(self.feed.refusals.borrow().clone());
        refusals.retain(|refusal| !refusal.is_waiting);
        for refusal in refusals.difference(&self.refusals) {
            let message = refusal.to_string();
            tracing::warn!(vip = &*refusal.service, "{message}");
            self.store
                .events
                .record("service", Some(refusal.service.clone()), message.clone());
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

/// From the event alone: the VIP's status is published after it, and may still be the earlier one.
fn notice_of_transition(event: &view::Event, node: &str) -> Option<Notice> {
    let (state, reason) = event.transition()?;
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
            "check http is unhealthy: status 503",
        );
        events.record("hold", Some("shop/web".into()), "held down: again".into());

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

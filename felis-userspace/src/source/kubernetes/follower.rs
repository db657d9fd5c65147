//! Follows a cluster for one node.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Instant};

use kube::Client;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{
    cluster::{Cluster, Decisions, Update},
    endpoints::Slice,
    members::SelectedNode,
    node::Node,
    proxy::{self, ProxyQueries},
    recorder::{Notice, Recorder},
    secrets::{self, WantedSecret},
    service::Service,
    watch::follow,
};
use crate::{
    config::{Kubernetes, LabelSelector, Name},
    engine::ClusterState,
    source::WatchHealth,
};

const QUEUE: usize = 256;

pub struct Follower {
    cluster: Cluster,
    updates: mpsc::Receiver<Update>,
    proxy_queries: watch::Sender<ProxyQueries>,
    secrets: watch::Sender<BTreeSet<WantedSecret>>,
    recorder: Arc<Recorder>,
    /// The watches, which end with the follower.
    _tasks: JoinSet<()>,
}

impl Follower {
    /// Starts the watches. `told` is what the engine already believes.
    pub fn start(
        client: &Client,
        section: &Kubernetes,
        site: Option<&LabelSelector>,
        watch_health: &Arc<WatchHealth>,
        told: ClusterState,
        is_host_address: impl Fn(IpAddr) -> bool + Send + 'static,
    ) -> Self {
        let (sender, updates) = mpsc::channel(QUEUE);
        let node = section.node_name.as_deref();
        let mut tasks = JoinSet::new();
        tasks.spawn(follow::<Node, Update>(client, node, watch_health, &sender));
        for scope in section.access.namespaces.scopes() {
            tasks.spawn(follow::<Service, Update>(
                client,
                scope,
                watch_health,
                &sender,
            ));
            tasks.spawn(follow::<Slice, Update>(
                client,
                scope,
                watch_health,
                &sender,
            ));
        }
        if let Some(selector) = site.map(LabelSelector::to_string) {
            let selector = Some(selector.as_str());
            tasks.spawn(follow::<SelectedNode, Update>(
                client,
                selector,
                watch_health,
                &sender,
            ));
        }
        let lists = tasks.len();

        let proxy_queries = watch::Sender::default();
        if section.wait_for_proxy {
            tasks.spawn(proxy::poll(proxy_queries.subscribe(), sender.clone()));
        }
        let secrets = watch::Sender::default();
        tasks.spawn(secrets::read_all(
            client.clone(),
            secrets.subscribe(),
            sender,
        ));
        let recorder = Recorder::new(client.clone(), "felis", node);
        tasks.spawn(recorder.clone().run());
        Self {
            cluster: Cluster::new(section, lists, told, Box::new(is_host_address)),
            updates,
            proxy_queries,
            secrets,
            recorder,
            _tasks: tasks,
        }
    }

    /// Waits for a change, and decides. It is cancel-safe.
    pub async fn next(&mut self) -> Decisions {
        let mut batch = Vec::new();
        self.updates.recv_many(&mut batch, QUEUE).await;
        for update in batch {
            self.cluster.learn(update);
        }
        let decisions = self.cluster.decide(Instant::now());

        replace_if_other(&self.proxy_queries, self.cluster.proxy_queries());
        if decisions.services.is_some() {
            replace_if_other(&self.secrets, self.cluster.wanted_secrets());
        }
        decisions
    }

    pub fn told(&self) -> &ClusterState {
        self.cluster.told()
    }

    /// Posts an Event on a Service, if there is one of that name.
    pub fn post(&self, name: &Name, notice: Notice) {
        if let Some(service) = self.cluster.service(name) {
            self.recorder.post(name, service, notice);
        }
    }
}

fn replace_if_other<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}

//! What a node knows of its cluster, and what follows from that. There is no I/O here, and a change
//! costs only the Services that it touches.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use super::{
    endpoints::{InUse, Slice},
    members::{self, SelectedNode},
    node::Node,
    proxy::{AwaitedPath, ProxyQueries, ProxyUpdate},
    secrets::{SecretUpdate, WantedSecret},
    service::Service,
    watch::Change,
};
use crate::{
    clock,
    config::{
        Annotation, ClusterIps, Family, Kubernetes, Name, PerFamily, ProbeTarget, ProbeTargets,
        ServiceSpec, limits, namespace_of,
    },
    engine::{ClusterState, Command, Drain, EndpointState, Endpoints},
    host::SiteMembers,
};

#[allow(clippy::large_enum_variant, reason = "few wait at once")]
pub enum Update {
    Service(Change<Service>),
    Slice(Change<Slice>),
    Node(Change<Node>),
    SelectedNode(Change<SelectedNode>),
    Proxy(ProxyUpdate),
    Secret(SecretUpdate),
}

macro_rules! update_from {
    ($($variant:ident($kind:ty)),*) => {$(
        impl From<$kind> for Update {
            fn from(update: $kind) -> Self {
                Self::$variant(update)
            }
        }
    )*};
}
update_from!(
    Service(Change<Service>),
    Slice(Change<Slice>),
    Node(Change<Node>),
    SelectedNode(Change<SelectedNode>),
    Proxy(ProxyUpdate),
    Secret(SecretUpdate)
);

/// What has changed since the last decisions.
#[derive(Default)]
pub struct Decisions {
    /// With `site.node_selector`, the site's nodes, if any Node has changed.
    pub site: Option<SiteMembers>,
    /// Commands for the engine. They go first, and need not wait for a reload.
    pub commands: Vec<Command>,
    /// Every Service that should be a VIP, if any has changed.
    pub services: Option<Vec<Arc<ServiceSpec>>>,
}

/// The state machine of one node's view of its cluster.
///
/// Its driver gives it every change with `learn`, and then takes what follows with `decide`. After
/// that, `wanted_secrets` and `proxy_queries` say what it needs to be told next.
pub struct Cluster {
    node_name: String,
    class: Option<String>,
    wait_for_proxy: bool,
    ignores_exclude_label: bool,
    is_host_address: Box<dyn Fn(IpAddr) -> bool + Send>,

    missing_lists: usize,
    node: Option<Node>,
    selected_nodes: BTreeMap<Name, SelectedNode>,
    /// kube-proxy's readiness; `Err` gives the reason. `None` until there is a verdict.
    proxy: Option<Result<(), String>>,
    services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, Slice>,
    slices_of: BTreeMap<Name, BTreeSet<Name>>,
    secrets: BTreeMap<WantedSecret, Result<String, String>>,

    is_site_stale: bool,
    /// The Services that are yet to be decided on.
    stale: BTreeSet<Name>,
    /// What the engine has been told, by us or by a predecessor.
    told: ClusterState,
    /// The Services that are VIPs. `None` before the first decisions.
    specs: Option<BTreeMap<Name, Arc<ServiceSpec>>>,
    awaited: BTreeMap<(Name, Family), AwaitedPath>,
    /// The addresses that kube-proxy has a path for.
    paths: BTreeMap<(Name, Family), IpAddr>,
}

impl Cluster {
    /// `lists` is how many watches there are, each of which begins with a list.
    pub fn new(
        section: &Kubernetes,
        lists: usize,
        told: ClusterState,
        is_host_address: Box<dyn Fn(IpAddr) -> bool + Send>,
    ) -> Self {
        Self {
            node_name: section.node_name.clone().unwrap_or_default(),
            class: section.access.load_balancer_class.clone(),
            wait_for_proxy: section.wait_for_proxy,
            ignores_exclude_label: section.ignores_exclude_label,
            is_host_address,
            missing_lists: lists,
            node: None,
            selected_nodes: BTreeMap::new(),
            is_site_stale: false,
            proxy: (!section.wait_for_proxy).then_some(Ok(())),
            services: BTreeMap::new(),
            slices: BTreeMap::new(),
            slices_of: BTreeMap::new(),
            secrets: BTreeMap::new(),
            stale: told.endpoint_states.keys().cloned().collect(),
            told,
            specs: None,
            awaited: BTreeMap::new(),
            paths: BTreeMap::new(),
        }
    }

    pub fn service(&self, name: &str) -> Option<&Service> {
        self.services.get(name)
    }

    pub fn told(&self) -> &ClusterState {
        &self.told
    }

    pub fn learn(&mut self, update: Update) {
        match update {
            Update::Service(change) => self.learn_of_services(change),
            Update::Slice(change) => self.learn_of_slices(change),
            Update::Node(change) => {
                self.missing_lists -= usize::from(change.is_first_list());
                let edit = change.into_edits([].iter()).pop();
                self.node = edit.and_then(|(_, node)| node);
            }
            Update::SelectedNode(change) => self.learn_of_selected_nodes(change),
            Update::Proxy(ProxyUpdate::Ready(verdict)) => self.proxy = Some(verdict),
            Update::Proxy(ProxyUpdate::HasPath(service, path)) => {
                let key = (service.clone(), Family::of_address(path.address));
                if self.awaited.get(&key) == Some(&path) {
                    self.paths.insert(key, path.address);
                    self.stale.insert(service);
                }
            }
            Update::Secret(update) => self.learn_of_a_secret(update),
        }
    }

    fn learn_of_selected_nodes(&mut self, change: Change<SelectedNode>) {
        self.missing_lists -= usize::from(change.is_first_list());
        change.apply_to(&mut self.selected_nodes);
        self.is_site_stale = true;
    }

    fn learn_of_services(&mut self, change: Change<Service>) {
        self.missing_lists -= usize::from(change.is_first_list());
        for (name, service) in change.into_edits(self.services.keys()) {
            match service.filter(|service| service.class == self.class) {
                Some(service) => self.services.insert(name.clone(), service),
                None => self.services.remove(&name),
            };
            self.stale.insert(name);
        }
    }

    fn learn_of_slices(&mut self, change: Change<Slice>) {
        self.missing_lists -= usize::from(change.is_first_list());
        for (name, slice) in change.into_edits(self.slices.keys()) {
            if let Some(old) = self.slices.remove(&name) {
                let names = self.slices_of.entry(old.service.clone()).or_default();
                names.remove(&name);
                if names.is_empty() {
                    self.slices_of.remove(&old.service);
                }
                self.stale.insert(old.service);
            }
            if let Some(slice) = slice {
                let names = self.slices_of.entry(slice.service.clone()).or_default();
                names.insert(name.clone());
                self.stale.insert(slice.service.clone());
                self.slices.insert(name, slice);
            }
        }
    }

    fn learn_of_a_secret(&mut self, SecretUpdate { secret, value }: SecretUpdate) {
        if self.secrets.get(&secret) == Some(&value) {
            return;
        }
        let start = format!("{}/", secret.namespace);
        for (name, service) in &self.services {
            if service.annotation.is_some() && name.starts_with(&start) {
                self.stale.insert(name.clone());
            }
        }
        self.secrets.insert(secret, value);
    }

    /// Decides on what has changed. Nothing is decided before the first full lists.
    pub fn decide(&mut self, now: Instant) -> Decisions {
        let mut decisions = Decisions::default();
        if self.missing_lists > 0 {
            return decisions;
        }
        self.decide_on_the_node(now, &mut decisions.commands);
        if std::mem::take(&mut self.is_site_stale) {
            decisions.site = Some(members::choose(&self.selected_nodes, &self.node_name));
        }

        let mut has_changed = self.specs.is_none();
        let mut specs = self.specs.take().unwrap_or_default();
        for name in std::mem::take(&mut self.stale) {
            let (spec, endpoint_state) = self.decide_on_a_service(&name, now).unzip();
            if specs.get(&name).map(|old| &**old) != spec.as_ref() {
                has_changed = true;
                match spec {
                    Some(spec) => specs.insert(name.clone(), Arc::new(spec)),
                    None => specs.remove(&name),
                };
            }
            let before = match &endpoint_state {
                Some(endpoint_state) => self
                    .told
                    .endpoint_states
                    .insert(name.clone(), endpoint_state.clone()),
                None => self.told.endpoint_states.remove(&name),
            };
            if before != endpoint_state {
                decisions.commands.push(Command::EndpointState {
                    vip: name,
                    endpoint_state,
                });
            }
        }
        decisions.services = has_changed.then(|| specs.values().cloned().collect());
        self.specs = Some(specs);
        decisions
    }

    fn decide_on_the_node(&mut self, now: Instant, commands: &mut Vec<Command>) {
        let is_cordoned = self.node.as_ref().is_some_and(|node| node.is_cordoned);
        if is_cordoned != self.told.cordon.is_some() {
            self.told.cordon = is_cordoned.then(|| {
                Arc::new(Drain {
                    withdraw: false,
                    reason: Some("the node is cordoned".into()),
                    since: clock::wall(now),
                    by: Some("Kubernetes".into()),
                })
            });
            commands.push(Command::Cordon(self.told.cordon.clone()));
        }

        let exclusion = match &self.node {
            Some(node) => node.exclusion_reason(self.ignores_exclude_label),
            None => Some(format!("the cluster has no node named {}", self.node_name)),
        };
        if exclusion.as_deref() != self.told.exclusion.as_deref() {
            self.told.exclusion = exclusion.map(Into::into);
            commands.push(Command::Exclusion(self.told.exclusion.clone()));
        }

        if let Some(verdict) = &self.proxy
            && let problem = verdict.as_ref().err().map(String::as_str)
            && problem != self.told.proxy_problem.as_deref()
        {
            self.told.proxy_problem = problem.map(Into::into);
            commands.push(Command::ProxyProblem(self.told.proxy_problem.clone()));
        }
    }

    /// The state of a Service's endpoints. `None` if it should be no VIP.
    fn decide_on_a_service(
        &mut self,
        name: &Name,
        now: Instant,
    ) -> Option<(ServiceSpec, EndpointState)> {
        let service = self.services.get(name).cloned();
        let in_use = PerFamily::from_fn(|family| match &service {
            Some(service) if service.address(family).is_some() => {
                let node = service.is_local.then_some(&*self.node_name);
                InUse::among(&self.slices_of(name), family, node)
            }
            _ => InUse::default(),
        });
        let endpoints = PerFamily::from_fn(|family| {
            let condition = in_use[family].condition;
            let wanted = service.as_ref().and_then(|service| {
                if condition == Endpoints::None {
                    return None;
                }
                Some(AwaitedPath {
                    address: service.address(family)?,
                    since: now,
                    // That port says no while the endpoints are only terminating.
                    health_port: if condition == Endpoints::Ready {
                        service.health_port
                    } else {
                        None
                    },
                })
            });
            if self.awaits_path((name.clone(), family), wanted) {
                Endpoints::Unreachable
            } else {
                condition
            }
        });

        let service = service?;
        let addresses = service
            .families
            .iter()
            .filter_map(|family| service.address(*family));
        let mut spec = ServiceSpec {
            name: name.clone(),
            created: service.created,
            addresses: addresses.collect(),
            ports: service.ports.clone(),
            sharing: service.sharing.clone(),
            annotation: None,
            cluster_ips: ClusterIps::default(),
        };
        let mut targets = None;
        if let Some(text) = &service.annotation {
            spec.annotation = Some(Arc::new(self.with_secrets(name, text)));
            spec.cluster_ips = ClusterIps {
                addresses: service.cluster_ips.clone(),
                ports: service.port_numbers(),
                are_default_target: !service.is_local,
            };
            targets = self.targets(name, &service, &in_use);
        }
        let endpoint_state = EndpointState {
            is_local: service.is_local,
            may_share: service.sharing.is_some(),
            endpoints,
            targets,
        };
        (!spec.addresses.is_empty()).then_some((spec, endpoint_state))
    }

    fn slices_of(&self, service: &Name) -> Vec<&Slice> {
        let names = self.slices_of.get(service).into_iter().flatten();
        names.filter_map(|name| self.slices.get(name)).collect()
    }

    /// Notes which path an address needs, if any, and returns whether that is yet to be made.
    fn awaits_path(&mut self, key: (Name, Family), wanted: Option<AwaitedPath>) -> bool {
        let awaited = self.awaited.remove(&key);
        let made = self.paths.remove(&key);
        if !self.wait_for_proxy {
            return false;
        }
        let Some(mut wanted) = wanted else {
            return false;
        };

        let (name, family) = &key;
        let is_new = made.is_none() && awaited.is_none();
        let told = self
            .told
            .endpoint_states
            .get(name)
            .map(|endpoint_state| endpoint_state.endpoints[*family]);
        let predecessor_had_it = is_new && told.is_some_and(Endpoints::serve);
        if made == Some(wanted.address) || predecessor_had_it {
            self.paths.insert(key, wanted.address);
            return false;
        }
        if let Some(awaited) = awaited.filter(|awaited| awaited.address == wanted.address) {
            wanted.since = awaited.since;
        }
        self.awaited.insert(key, wanted);
        true
    }

    fn with_secrets(&self, service: &Name, text: &Arc<str>) -> Annotation {
        let values = secrets_in(service, text)
            .filter_map(|secret| Some((secret.key.clone(), self.secrets.get(&secret)?.clone())));
        Annotation {
            text: text.clone(),
            secrets: values.collect(),
        }
    }

    fn targets(
        &self,
        name: &Name,
        service: &Service,
        in_use: &PerFamily<InUse>,
    ) -> Option<ProbeTargets> {
        let mut targets = Vec::new();
        if service.is_local {
            let slices = self.slices_of(name);
            let ports: BTreeSet<u16> = slices
                .iter()
                .flat_map(|slice| slice.ports.clone())
                .collect();
            for family in Family::BOTH {
                for &address in in_use[family]
                    .addresses
                    .iter()
                    .take(limits::PROBED_ENDPOINTS)
                {
                    let allowed_ports =
                        (self.is_host_address)(address).then(|| ports.iter().copied().collect());
                    targets.push(ProbeTarget {
                        address,
                        allowed_ports,
                    });
                }
            }
        } else {
            for &cluster_ip in &service.cluster_ips {
                let family = Family::of_address(cluster_ip);
                if !in_use[family].addresses.is_empty()
                    && let Some(address) = self.probed_address(name, service, cluster_ip)
                {
                    targets.push(ProbeTarget {
                        address,
                        allowed_ports: Some(service.port_numbers()),
                    });
                }
            }
        }
        (!targets.is_empty()).then(|| targets.into())
    }

    /// The address at which kube-proxy takes this node's probes of a `Cluster` Service. With
    /// `internalTrafficPolicy: Local` and no endpoint here, it drops those to the cluster IP.
    fn probed_address(&self, name: &Name, service: &Service, cluster_ip: IpAddr) -> Option<IpAddr> {
        let family = Family::of_address(cluster_ip);
        let here = || InUse::among(&self.slices_of(name), family, Some(&self.node_name));
        if service.has_local_internal_policy && here().addresses.is_empty() {
            service.address(family)
        } else {
            Some(cluster_ip)
        }
    }

    pub fn proxy_queries(&self) -> ProxyQueries {
        ProxyQueries {
            paths: self.awaited.clone(),
            node_addresses: self
                .node
                .iter()
                .flat_map(|node| node.addresses.clone())
                .collect(),
        }
    }

    /// The Secrets that Services name. The values of all others are forgotten.
    pub fn wanted_secrets(&mut self) -> BTreeSet<WantedSecret> {
        let mut wanted = BTreeSet::new();
        for (name, spec) in self.specs.iter().flatten() {
            if let Some(annotation) = &spec.annotation {
                wanted.extend(secrets_in(name, &annotation.text));
            }
        }
        self.secrets.retain(|secret, _| wanted.contains(secret));
        wanted
    }
}

fn secrets_in(service: &str, annotation: &str) -> impl Iterator<Item = WantedSecret> {
    let namespace = namespace_of(service);
    let keys = Annotation::secret_keys(annotation).into_iter();
    keys.map(move |key| WantedSecret {
        namespace: namespace.into(),
        key,
    })
}

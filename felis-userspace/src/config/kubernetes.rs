//! The `kubernetes` section.

use std::path::PathBuf;

use super::{
    address::host_address,
    declare::table,
    family::Family,
    namespace::{Namespace, Namespaces},
    neighbor::NeighborSummary,
    policy::{FailAction, Policy, PolicyTable},
    pool::{Pool, PoolTableOrRange, resolve_pools},
    reader::{Key, Reader},
    vip::VipContext,
    vip_set::Vips,
};

table!(KubernetesTable {
    /// Whose Services to take. `["*"]` is all.
    namespaces: Vec<Namespace> = required,
    /// This node's name in the cluster. `felis run` needs it.
    node_name: String,
    /// The addresses for Services. Each is a prefix, a range such as 198.51.100.10-198.51.100.20, or
    /// a table.
    pools: Vec<PoolTableOrRange> = required,
    /// Take only the Services of this class. Default: only those of none.
    load_balancer_class: String,
    /// Default: the file that KUBECONFIG names, or else the pod's service account.
    kubeconfig: PathBuf,
    /// Announce an address only once this node's kube-proxy has rules for it. Default true.
    wait_for_proxy: bool,
    /// Announce even if the Node has the label
    /// node.kubernetes.io/exclude-from-external-load-balancers.
    ignore_exclude_label: bool,
    /// Let Services of different namespaces share an address.
    share_across_namespaces: bool,
    /// The default of `keep_connections` for Services. Needs `site`.
    keep_connections: bool,
    /// The defaults of the Services' VIPs. Here `fail_action` is `withdraw` by default.
    policy: PolicyTable,
});

#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each is a switch of its own in the file"
)]
pub struct Kubernetes {
    pub access: ClusterAccess,
    pub node_name: Option<String>,
    pub pools: Vec<Pool>,
    pub wait_for_proxy: bool,
    pub ignores_exclude_label: bool,
    pub shares_across_namespaces: bool,
    pub keeps_connections: bool,
    /// What the node lacks for `keep_connections`, if anything.
    pub(super) relay_lacks: Option<&'static str>,
    /// The neighbors that a Service's own policy may name.
    pub(super) neighbors: Vec<NeighborSummary>,
}

/// Which Services are ours, and how to reach them.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterAccess {
    pub namespaces: Namespaces,
    pub load_balancer_class: Option<String>,
    pub kubeconfig: Option<PathBuf>,
}

impl Kubernetes {
    pub const NEEDS_NODE_NAME: &str = "`felis run` needs `kubernetes.node_name`";

    /// How many addresses the filter makes room for, unless `xdp.max_prefixes` says.
    pub fn expected_addresses(&self) -> usize {
        const MAX_PER_FAMILY: usize = 8192;
        let of_family = |family| {
            let sizes = self.pools.iter().map(|pool| pool.size(family));
            let size = sizes.fold(0, u128::saturating_add);
            usize::try_from(size).map_or(MAX_PER_FAMILY, |size| size.min(MAX_PER_FAMILY))
        };
        Family::BOTH.into_iter().map(of_family).sum()
    }

    pub(super) fn warnings(&self, vips: &Vips) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.node_name.is_none() {
            warnings.push(Self::NEEDS_NODE_NAME.into());
        }
        for vip in vips.values() {
            let mut addresses = vip.prefixes.iter().filter_map(host_address);
            if let Some(address) =
                addresses.find(|address| Pool::holding(&self.pools, *address).is_some())
            {
                warnings.push(format!(
                    "a pool holds {address} of VIP {}; a Service that is given it gets no route",
                    vip.name
                ));
            }
        }
        warnings
    }

    /// The part that a reload cannot change.
    pub(super) fn fixed_part(&self) -> impl PartialEq {
        let Self {
            access,
            node_name,
            wait_for_proxy,
            ignores_exclude_label,
            pools: _,
            shares_across_namespaces: _,
            keeps_connections: _,
            relay_lacks: _,
            neighbors: _,
        } = self;
        (access, node_name, wait_for_proxy, ignores_exclude_label)
    }
}

impl KubernetesTable {
    pub fn resolve(self, context: &mut VipContext, reader: &mut Reader) -> Option<Kubernetes> {
        if !cfg!(feature = "kubernetes") {
            let message = "this felis was built without the feature `kubernetes`";
            return reader.refuse(self.span, message);
        }
        let mut policy = self.policy.or_empty(reader)?;
        policy.refuse_checks(reader);
        policy.fail_action.value.get_or_insert(FailAction::Withdraw);
        let policy = context.policy(policy, Policy::defaults(), None, None, reader);
        let defaults = policy.as_ref().unwrap_or(Policy::defaults());
        let pools = resolve_pools(self.pools, defaults, context, reader);
        let keeps_connections = context.keeps_connections(&self.keep_connections, reader);

        Some(Kubernetes {
            access: ClusterAccess {
                namespaces: Namespaces::resolve(self.namespaces, reader)?,
                load_balancer_class: trimmed(self.load_balancer_class),
                kubeconfig: self.kubeconfig.value,
            },
            node_name: trimmed(self.node_name),
            pools,
            wait_for_proxy: self.wait_for_proxy.or(true),
            ignores_exclude_label: self.ignore_exclude_label.is_on(),
            shares_across_namespaces: self.share_across_namespaces.is_on(),
            keeps_connections: keeps_connections.unwrap_or(false),
            relay_lacks: context.relay_lacks,
            neighbors: context.neighbors.clone(),
        })
    }
}

fn trimmed(key: Key<String>) -> Option<String> {
    key.value.map(|text| text.trim().to_owned())
}

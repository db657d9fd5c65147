//! The `kubernetes` section.

use std::{collections::BTreeSet, fmt, net::IpAddr, path::PathBuf};

use super::{
    address::host_address,
    declare::table,
    family::Family,
    neighbor::NeighborSummary,
    policy::{FailAction, Policy, PolicyTable},
    pool::Pool,
    reader::{Key, Reader},
    value::{At, Scalar},
    vip::VipContext,
    vip_set::Vips,
};

table!(KubernetesTable {
    /// Whose Services to take. `["*"]` is all.
    namespaces: Vec<Namespace> = required,
    /// This node's name in the cluster. `felis run` needs it.
    node_name: String,
    /// The addresses for Services: prefixes, or ranges such as 198.51.100.10-198.51.100.20.
    pools: Vec<At<Pool>> = required,
    /// Take only the Services of this class. Default: only those of none.
    load_balancer_class: String,
    /// Default: the file that KUBECONFIG names, or else the pod's service account.
    kubeconfig: PathBuf,
    /// Announce only while this node's kube-proxy says that it is ready. Default true.
    wait_for_proxy: bool,
    /// The defaults of the Services' VIPs. Here `fail_action` is `withdraw` by default.
    policy: PolicyTable,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Kubernetes {
    pub access: ClusterAccess,
    pub node_name: Option<String>,
    pub pools: Vec<Pool>,
    pub wait_for_proxy: bool,
    pub policy: Policy,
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

/// A namespace's name, or `*`.
#[derive(Clone, Debug)]
pub struct Namespace(String);

#[derive(Clone, Debug, PartialEq)]
pub enum Namespaces {
    All,
    Only(BTreeSet<String>),
}

impl Kubernetes {
    pub const NEEDS_NODE_NAME: &str = "`felis run` needs `kubernetes.node_name`";

    pub fn is_in_a_pool(&self, address: IpAddr) -> bool {
        self.pools.iter().any(|pool| pool.contains(address))
    }

    /// How many addresses the filter makes room for, unless `xdp.max_prefixes` says.
    pub fn expected_addresses(&self) -> usize {
        const MAX_PER_FAMILY: usize = 8192;
        let of_family = |family| {
            let pools = self.pools.iter().filter(|pool| pool.family() == family);
            let size = pools.map(Pool::size).fold(0, u128::saturating_add);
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
            if let Some(address) = addresses.find(|address| self.is_in_a_pool(*address)) {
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
            pools: _,
            policy: _,
            neighbors: _,
        } = self;
        (access, node_name, wait_for_proxy)
    }
}

impl KubernetesTable {
    pub fn resolve(self, context: &mut VipContext, reader: &mut Reader) -> Option<Kubernetes> {
        if !cfg!(feature = "kubernetes") {
            let message = "this felis was built without the feature `kubernetes`";
            return reader.refuse(self.span, message);
        }
        let pools = pools(self.pools, reader);

        let mut policy = self.policy.or_empty(reader)?;
        if let Some(span) = policy.withdraw_unless.given_at() {
            reader.error(
                span,
                "this names checks, and so belongs in a Service's `felis/vip`",
            );
        }
        policy.fail_action.value.get_or_insert(FailAction::Withdraw);
        let policy = context.policy(policy, Policy::usual(), None, None, reader);

        let namespaces = self.namespaces.value?;
        if namespaces.is_empty() {
            return reader.refuse(
                self.namespaces.span,
                r#"`namespaces` is empty; all is ["*"]"#,
            );
        }
        Some(Kubernetes {
            access: ClusterAccess {
                namespaces: Namespaces::of(namespaces),
                load_balancer_class: trimmed(self.load_balancer_class),
                kubeconfig: self.kubeconfig.value,
            },
            node_name: trimmed(self.node_name),
            pools,
            wait_for_proxy: self.wait_for_proxy.or(true),
            policy: policy?,
            neighbors: context.neighbors.clone(),
        })
    }
}

fn trimmed(key: Key<String>) -> Option<String> {
    key.value.map(|text| text.trim().to_owned())
}

fn pools(key: Key<Vec<At<Pool>>>, reader: &mut Reader) -> Vec<Pool> {
    const MAX_NAMESPACES: usize = 1024;
    if key.value.as_ref().is_some_and(Vec::is_empty) {
        reader.error(key.span, "`pools` is empty");
    }
    let mut pools: Vec<Pool> = Vec::new();
    for At { value: pool, span } in key.value.into_iter().flatten() {
        if pools.len() == MAX_NAMESPACES {
            reader.error(span, "past the limit of 1,024 pools");
            break;
        }
        if let Some(other) = pools.iter().find(|other| other.overlaps(&pool)) {
            reader.error(span, format!("this overlaps {other}"));
        }
        pools.push(pool);
    }
    pools
}

impl Scalar for Namespace {
    fn parse(text: &str) -> Result<Self, String> {
        let is_allowed = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-';
        if text == "*" || (1..64).contains(&text.len()) && text.bytes().all(is_allowed) {
            Ok(Self(text.into()))
        } else {
            Err("a namespace has up to 63 small letters, digits and hyphens; all is *".into())
        }
    }
}

impl std::str::FromStr for Namespace {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim())
    }
}

impl Namespaces {
    pub fn of(list: Vec<Namespace>) -> Self {
        let names: BTreeSet<_> = list.into_iter().map(|name| name.0).collect();
        if names.contains("*") {
            Self::All
        } else {
            Self::Only(names)
        }
    }

    /// The namespace of each list to ask for. `None` is all namespaces.
    pub fn scopes(&self) -> Vec<Option<&str>> {
        match self {
            Self::All => vec![None],
            Self::Only(names) => names.iter().map(|name| Some(name.as_str())).collect(),
        }
    }
}

impl fmt::Display for Namespaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all namespaces"),
            Self::Only(names) => {
                let names: Vec<_> = names.iter().map(String::as_str).collect();
                let plural = if names.len() == 1 { "" } else { "s" };
                write!(f, "the namespace{plural} {}", names.join(", "))
            }
        }
    }
}

//! Turns text into types that cannot be wrong. Nothing downstream validates again.
//!
//! [`load`] gives a [`Config`], or an [`InvalidConfig`] with every error and its line. It does no
//! I/O of its own: files and variables come from [`Inputs`].
//!
//! [`document`] parses each format into one kind of tree. A `…Table` declares the keys of one
//! table, and its `resolve` applies the defaults and the rules between keys. The `Reader` that they
//! all share collects the errors.

mod address;
mod address_range;
mod bfd;
mod bgp;
mod check;
mod counting;
mod declare;
mod digest;
pub mod document;
mod duration;
mod excerpt;
mod expression;
mod family;
mod file;
mod filtered_checks;
mod hook;
mod include;
mod inputs;
mod kubernetes;
#[cfg(test)]
mod kubernetes_tests;
mod label_selector;
pub mod limits;
mod load;
mod locator;
mod namespace;
mod neighbor;
mod node;
mod otel;
mod pattern;
mod policy;
mod pool;
mod priority;
mod problem;
mod protocol_ports;
mod reader;
mod route;
mod router;
mod schema;
mod secret_key;
mod service_spec;
mod service_vip;
mod sharing;
mod site;
mod source_lists;
#[cfg(test)]
pub mod tests;
mod top_level_checks;
mod transcribe;
mod validate;
mod value;
mod vip;
mod vip_checks;
mod vip_filter;
mod vip_set;
mod weight;

pub use self::{
    address::{
        Endpoint, Host, Interface, Prefixes, ScopedAddress, covering_prefixes, host_address,
        is_link_local, is_routable, parse_listen_address,
    },
    address_range::AddressRange,
    bfd::Bfd,
    bgp::Bgp,
    check::*,
    document::Format,
    duration::parse_duration,
    expression::Expression,
    family::{Family, PerFamily},
    file::{Config, schema},
    hook::Hook,
    inputs::{InMemory, Inputs},
    kubernetes::{ClusterAccess, Kubernetes},
    label_selector::LabelSelector,
    load::{
        Context, DEFAULT_PATH, Loaded, OperatorConfig, load, load_api, load_for_operator, parse,
        possible_state_dirs,
    },
    locator::Locator,
    namespace::{Namespace, Namespaces, namespace_of},
    neighbor::{Neighbor, PeerAsn},
    node::{Api, DEFAULT_SOCKET, LogFormat, LogLevel, Logging, Paths, Timeouts, Xdp, XdpMode},
    otel::{Collector, Otel, Signal},
    pattern::Pattern,
    policy::{DropAfter, FailAction, HoldDown, Policy},
    pool::{MAX_RANGES, Pool},
    priority::{Priority, PriorityRoutes},
    problem::{InvalidConfig, Problem},
    protocol_ports::ProtocolPorts,
    reader::ValidationOptions,
    route::{Additions, Attributes, Community, Origin, Route},
    router::{Asn, Router},
    secret_key::{SecretKey, SecretValues},
    service_spec::{Annotation, ClusterIps, ProbeTarget, ProbeTargets, ServiceSpec},
    service_vip::{ServiceVips, VIP_ANNOTATION},
    sharing::{AddressSharing, SharingConflict, SharingTerms},
    site::{Site, SiteSettings},
    source_lists::{SourceLists, SourcePrefix},
    transcribe::transcribe,
    validate::{Validated, validate},
    value::{Name, Secret},
    vip::Vip,
    vip_filter::{Fragments, RateLimit, SharedVipFilters, VipFilter},
    vip_set::Vips,
    weight::{Percent, Weight},
};

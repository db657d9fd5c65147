//! Everything that the engine can be told.

use std::{path::PathBuf, sync::Arc};

use ipnet::IpNet;

use super::{
    cluster_state::EndpointState, drain::Drain, health::CheckId, job::JobId, report::Report,
};
use crate::config::{Name, PerFamily, Percent, Vip};

#[derive(Clone, Debug)]
pub enum Command {
    /// A probe has ended. The result of a check that no longer runs is ignored.
    Report {
        check: CheckId,
        report: Report,
    },
    Edit(Edit),
    /// Sets or lifts a VIP's lock or, without one, the node's. Lifting also ends any hold.
    Drain {
        vip: Option<Name>,
        drain: Option<Arc<Drain>>,
    },
    /// Scales a VIP's weight or, without one, those of all.
    Weight {
        vip: Option<Name>,
        percent: Percent,
    },
    /// The endpoints of a Service's VIP, which need not have been put yet.
    EndpointState {
        vip: Name,
        endpoint_state: Option<EndpointState>,
    },
    /// Kubernetes has cordoned the node, or no longer does.
    Cordon(Option<Arc<Drain>>),
    /// Why no Service may have a route, if none may.
    Exclusion(Option<Arc<str>>),
    /// Why kube-proxy is not ready, if it is not.
    ProxyProblem(Option<Arc<str>>),
    /// A lower-priority file that the engine has claimed is there, or is not.
    PriorityFile {
        path: PathBuf,
        exists: bool,
    },
    /// The families that the host has no default route for.
    MissingDefaultRoutes(PerFamily<bool>),
    /// Whether any BGP session is established.
    HasSession(bool),
    /// An `on_change` command has ended, perhaps with an error.
    HookEnded {
        job: JobId,
        error: Option<Arc<str>>,
    },
    /// The time from `Engine::next_timeout` has come.
    Timeout,
    /// Withdraws everything for good, and closes no more of the filter.
    Stop,
}

/// One VIP's part of a reload. Each is small, so that check results can be handled in between.
#[derive(Clone, Debug)]
pub enum Edit {
    /// A prefix is about to join a VIP, and its packets have so far been those of `cover`, a prefix
    /// of `owner`. If that is being served, they pass until the new prefix has a verdict.
    Inherit {
        prefix: IpNet,
        cover: IpNet,
        owner: Name,
    },
    Remove(Name),
    /// The VIP carries on under another name, with its routes, its health and its drain.
    Rename {
        from: Name,
        to: Name,
    },
    /// Lets go of the prefixes that this definition no longer has.
    Trim(Arc<Vip>),
    /// Adds or redefines a VIP.
    Put {
        vip: Arc<Vip>,
        /// Whether its lower-priority file exists, so that it never has full priority by mistake.
        /// If another VIP has the same file, that is being watched already, and the watcher's
        /// report counts instead.
        priority_file_exists: bool,
    },
}

//! What follows from a command.

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;

use super::{
    claim::Claim,
    health::{CheckId, Health},
    job::Job,
    state::VipState,
};
use crate::config::{Check, Name, ProbeTargets, Route};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Effect {
    /// Pass this prefix's packets.
    Open(IpNet),
    /// Announce the prefix so or, with `None`, withdraw it.
    Route(IpNet, Option<Arc<Route>>),
    /// Drop this prefix's packets.
    Close(IpNet),
    Start {
        id: CheckId,
        vip: Name,
        check: Arc<Check>,
    },
    Stop(CheckId),
    /// A check that follows a Service's endpoints has other targets.
    Retarget {
        id: CheckId,
        check: Arc<Check>,
        targets: Option<ProbeTargets>,
    },
    /// A shared check has a new result.
    Probed(CheckId),
    RunHook(Arc<Job>),
    Claim(Claim),
    Release(Claim),
    Notice(Notice),
    /// The VIP's status is new, or the VIP is gone.
    Touched(Name),
}

/// Something for the log and the events.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Transition {
        vip: Name,
        from: VipState,
        to: VipState,
        reason: Arc<str>,
    },
    /// A definition has come out of shadow.
    Switched {
        vip: Name,
        health: Health,
    },
    /// The VIP has failed soon after recovering.
    HeldDown {
        vip: Name,
        length: Duration,
    },
    HookFailed {
        vip: Name,
        error: Arc<str>,
    },
    /// The VIP's queue of `on_change` commands was full.
    HookSkipped {
        vip: Name,
    },
}

//! Decides, and does no I/O.
//!
//! The [`Engine`] takes a [`Command`] and the time. It then carries out what follows from them
//! through [`Actuators`], in the order that keeps the promises. A command costs what it touches:
//! only what bears on the whole node, such as its drain, visits every VIP.
//!
//! A [`VipStatus`] is all that is known of one VIP. It has a [`CheckRun`] for each check, a
//! [`PrefixGroup`] for the prefixes of a family that joined together, and perhaps a [`Shadow`]: a
//! new definition that waits for its checks' verdicts. A change of its state may queue a [`Job`],
//! which is one run of its `on_change` command. The VIP of a Kubernetes Service also has an
//! [`EndpointState`].

mod actuators;
mod claim;
mod claim_holders;
mod cluster_state;
mod command;
mod drain;
mod effect;
mod forecast;
mod health;
mod hold;
mod hooks;
mod job;
mod machine;
mod prefix_group;
mod published;
mod quorum;
mod reason;
mod redefine;
mod report;
mod running_checks;
mod saved;
mod saved_policy;
mod state;
#[cfg(test)]
mod tests;
mod vip;
mod weight;

pub use self::{
    actuators::Actuators,
    claim::Claim,
    cluster_state::{ClusterState, EndpointState, Endpoints},
    command::{Command, Edit},
    drain::{Drain, Drains, LastRoute},
    effect::Notice,
    forecast::Forecast,
    health::{CheckId, CheckRun, Failure, Health, Latency},
    job::{HookRecord, Job, JobId},
    machine::Engine,
    prefix_group::PrefixGroup,
    published::PublishedVips,
    quorum::count_vips,
    reason::describe_missing_defaults,
    report::{Measurements, Outcome, Report},
    saved::{Definitions, SavedEngine},
    state::VipState,
    vip::{Shadow, VipStatus},
    weight::{RampStep, WeightScales},
};

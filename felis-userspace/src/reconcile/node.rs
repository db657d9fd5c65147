//! What a configuration is applied to.

use std::sync::Arc;

use tokio::sync::watch;

use super::{blocks::BlockKeeper, drain_lock::DrainLock, handle::EngineHandle, table::TableKeeper};
use crate::{
    config::Vip,
    dataplane::ManagedAddresses,
    engine::Claim,
    host::{ManagedAddress, SharedNetwork},
    lifecycle::Lifecycle,
    probe::Lanes,
    status::view::Refusal,
};

/// The parts of the running node that a reload changes. Each owns its state and has its own lock.
pub struct Node {
    pub lifecycle: Arc<Lifecycle>,
    pub network: SharedNetwork,
    pub engine: EngineHandle,
    pub lanes: Arc<Lanes>,
    /// What maintains the filter's table. `None` without the filter.
    pub table: Option<TableKeeper>,
    pub addresses: ManagedAddresses,
    pub drains: DrainLock,
    pub blocks: BlockKeeper,
    pub refused_services: watch::Sender<Vec<Refusal>>,
}

/// The addresses that a VIP wants on the host.
pub(super) fn managed_addresses(vip: &Vip) -> impl Iterator<Item = ManagedAddress> + use<> {
    Claim::of(vip).into_iter().filter_map(|claim| match claim {
        Claim::Address(interface, address) => Some(ManagedAddress { interface, address }),
        Claim::File(_) => None,
    })
}

//! `manage_address`: keeps the addresses that VIPs claim on the host.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::{Mutex, MutexGuard};

use crate::{
    host::{AddressManager, ManagedAddress, SharedNetwork},
    lifecycle::{Fault, Lifecycle},
    sync::Mailbox,
    text,
};

pub struct ManagedAddresses {
    /// What changes the addresses. `None` once they are a successor's.
    manager: Mutex<Option<AddressManager>>,
    /// Whether each address is still claimed.
    claims: Mailbox<ManagedAddress, bool>,
    /// The metric that marks an address as this daemon's.
    pub mark: u32,
    lifecycle: Arc<Lifecycle>,
}

impl ManagedAddresses {
    /// How long an address outlives its route, so that the withdrawal has arrived before packets
    /// are refused.
    const GRACE: Duration = Duration::from_millis(500);

    pub fn new(manager: AddressManager, lifecycle: Arc<Lifecycle>) -> Self {
        Self {
            mark: manager.mark,
            manager: Mutex::new(Some(manager)),
            claims: Mailbox::default(),
            lifecycle,
        }
    }

    /// Claims or releases an address, without waiting. `maintain` acts on it.
    pub fn set_claim(&self, address: ManagedAddress, is_held: bool) {
        self.claims.post_one(address, is_held);
    }

    /// Follows the claims, and adds `more` addresses ahead of theirs. `maintain` tries again what
    /// fails.
    pub async fn converge(&self, more: impl IntoIterator<Item = ManagedAddress>) -> Result<()> {
        let Some(manager) = &mut *self.manager.lock().await else {
            return Ok(());
        };
        for (address, is_held) in self.claims.take() {
            manager.keep(address, (!is_held).then(|| Instant::now() + Self::GRACE));
        }
        for address in more {
            manager.keep(address, None);
        }
        let errors = manager.converge().await;
        let result = match &errors[..] {
            [] => Ok(()),
            _ => Err(anyhow!(text::some_of(errors))),
        };
        self.lifecycle
            .faults
            .note(&Fault::ManagedAddresses, &result);
        result
    }

    /// Removes every address for good. Returns what could not be done.
    pub async fn remove_all(&self) -> Vec<String> {
        let Some(mut manager) = self.manager.lock().await.take() else {
            return Vec::new();
        };
        manager.forget_all();
        manager.converge().await
    }

    /// Stops all changes for as long as the guard is held, or for good if it is emptied.
    pub fn pause(&self) -> MutexGuard<'_, Option<AddressManager>> {
        self.manager.blocking_lock()
    }

    pub async fn is_empty(&self) -> bool {
        self.manager
            .lock()
            .await
            .as_ref()
            .is_none_or(AddressManager::is_empty)
    }

    /// Follows the claims, restores what vanishes, and tries again what has failed.
    pub async fn maintain(&self, network: &SharedNetwork) {
        let mut changes = network.changes();
        loop {
            self.lifecycle.heartbeats.managed_addresses.beat();
            tokio::select! {
                () = self.claims.posted() => {}
                _ = changes.changed() => {}
                () = tokio::time::sleep(Self::GRACE) => {}
            }
            self.converge([]).await.ok();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

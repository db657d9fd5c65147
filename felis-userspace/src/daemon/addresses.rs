//! Keeps the managed addresses as the engine claims them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Mutex;

use super::core::Claims;
use crate::{
    engine::{Claim, Plan},
    host::{self, AddressManager},
    text,
};

#[derive(Clone)]
pub struct ManagedAddresses {
    manager: Arc<Mutex<AddressManager>>,
}

impl ManagedAddresses {
    /// How long an address outlives its route, so that the withdrawal has arrived before packets are refused.
    const GRACE: Duration = Duration::from_millis(500);

    pub fn new(manager: AddressManager) -> Self {
        Self {
            manager: Arc::new(manager.into()),
        }
    }

    /// Adds a plan's addresses now, before their checks begin. Returns what could not be done.
    pub async fn hold(&self, plan: &Plan) -> Vec<String> {
        let mut manager = self.manager.lock().await;
        for claim in plan.definitions().flat_map(|vip| Claim::of(vip)) {
            if let Claim::Address(interface, address) = claim {
                manager.wanted.insert((interface, address), None);
            }
        }
        manager.converge().await
    }

    /// Removes them all.
    pub async fn clear(&self) -> Vec<String> {
        let mut manager = self.manager.lock().await;
        manager.wanted.clear();
        manager.converge().await
    }

    pub async fn any(&self) -> bool {
        !self.manager.lock().await.wanted.is_empty()
    }

    /// Follows the engine's claims, and restores what vanishes.
    pub async fn keep(self, claims: Arc<Claims>, network: host::SharedNetwork) {
        let mut changes = network.changes();
        let mut known_errors = Vec::new();
        loop {
            tokio::select! {
                () = claims.addresses.posted() => {}
                _ = changes.changed() => {}
                () = tokio::time::sleep(Self::GRACE) => {}
            }
            let mut manager = self.manager.lock().await;
            let until = |held: bool| (!held).then(|| Instant::now() + Self::GRACE);
            manager.wanted.extend(
                claims
                    .addresses
                    .take()
                    .into_iter()
                    .map(|(address, held)| (address, until(held))),
            );
            let errors = manager.converge().await;
            drop(manager);
            if errors != known_errors && !errors.is_empty() {
                tracing::error!(
                    "manage_address: {}; felis keeps trying",
                    text::some_of(&errors)
                );
            }
            known_errors = errors;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

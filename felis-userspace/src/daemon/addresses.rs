//! Keeps the managed addresses as the engine claims them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Mutex;

use super::core::Claims;
use crate::{
    engine::{Claim, Plan},
    host::{self, Keeper},
    text,
};

#[derive(Clone)]
pub struct Addresses {
    keeper: Arc<Mutex<Keeper>>,
}

impl Addresses {
    /// How long an address outlives its route, so that the withdrawal has arrived before packets are refused.
    const GRACE: Duration = Duration::from_millis(500);

    pub fn new(keeper: Keeper) -> Self {
        Self {
            keeper: Arc::new(keeper.into()),
        }
    }

    /// Adds a plan's addresses now, before their checks begin. Returns what could not be done.
    pub async fn hold(&self, plan: &Plan) -> Vec<String> {
        let mut keeper = self.keeper.lock().await;
        for claim in plan.definitions().flat_map(|vip| Claim::of(vip)) {
            if let Claim::Address(interface, address) = claim {
                keeper.wanted.insert((interface, address), None);
            }
        }
        keeper.converge().await
    }

    /// Removes them all.
    pub async fn clear(&self) -> Vec<String> {
        let mut keeper = self.keeper.lock().await;
        keeper.wanted.clear();
        keeper.converge().await
    }

    pub async fn any(&self) -> bool {
        !self.keeper.lock().await.wanted.is_empty()
    }

    /// Follows the engine's claims, and restores what vanishes.
    pub async fn keep(self, claims: Arc<Claims>, network: host::Shared) {
        let mut changes = network.changes();
        let mut known_errors = Vec::new();
        loop {
            tokio::select! {
                () = claims.addresses.posted() => {}
                _ = changes.changed() => {}
                () = tokio::time::sleep(Self::GRACE) => {}
            }
            let mut keeper = self.keeper.lock().await;
            let until = |held: bool| (!held).then(|| Instant::now() + Self::GRACE);
            keeper.wanted.extend(
                claims
                    .addresses
                    .take()
                    .into_iter()
                    .map(|(address, held)| (address, until(held))),
            );
            let errors = keeper.converge().await;
            drop(keeper);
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

//! A sign of life from every loop that can hang.

use crate::{clock::Heartbeat, text};

#[derive(Default)]
pub struct Heartbeats {
    pub engine: Heartbeat,
    pub probes: Heartbeat,
    pub routing: Heartbeat,
    pub paths: Heartbeat,
    pub site: Heartbeat,
    pub cluster: Heartbeat,
    pub reload: Heartbeat,
    pub table: Heartbeat,
    pub interfaces: Heartbeat,
    pub managed_addresses: Heartbeat,
    pub priority_files: Heartbeat,
}

impl Heartbeats {
    /// A sentence for each loop that is stuck.
    pub fn stuck_loops(&self) -> Vec<String> {
        let loops = [
            (&self.engine, "the engine"),
            (&self.probes, "the probe scheduler"),
            (&self.routing, "the BGP thread"),
            (&self.paths, "finding routers and installing default routes"),
            (&self.site, "greeting the site's other nodes"),
            (&self.cluster, "following Kubernetes"),
            (&self.reload, "reading or applying the config file"),
            (&self.table, "updating the filter's table"),
            (&self.interfaces, "following the interfaces"),
            (&self.managed_addresses, "managing addresses"),
            (&self.priority_files, "looking for lower-priority files"),
        ];
        let stuck_loops = loops.into_iter().filter_map(|(heartbeat, what)| {
            let age = text::age(heartbeat.stuck_for()?);
            Some(format!("{what} has been stuck for {age}"))
        });
        stuck_loops.collect()
    }

    /// Whether routes still follow the checks. A restart costs every route, so the watchdog waits
    /// for this to fail: it would not cure a file system that hangs.
    pub fn are_routes_maintained(&self) -> bool {
        [&self.engine, &self.probes, &self.routing]
            .iter()
            .all(|heartbeat| heartbeat.stuck_for().is_none())
    }
}

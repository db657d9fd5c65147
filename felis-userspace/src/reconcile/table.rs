//! Keeps the filter's table in line with the VIPs and with the host's own addresses. Either may
//! change at any time, and neither waits for the other's files.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::handle::{EngineHandle, EngineRequest};
use crate::{
    config::{Config, DropAfter, host_address},
    dataplane::xdp::{FilterPrefix, HostAddresses, Staged, Stager},
    lifecycle::{Fault, Lifecycle},
    sync::lock,
};

pub struct TableKeeper {
    state: Mutex<State>,
    max_prefixes: usize,
    engine: EngineHandle,
    lifecycle: Arc<Lifecycle>,
}

struct State {
    stager: Stager,
    /// The configuration that the table is for. `None` until the first is applied.
    config: Option<Arc<Config>>,
    host: HostAddresses,
    /// How often the idle bank has been filled.
    stagings: u64,
}

/// A table in the idle bank, unless another has been built there since.
pub struct PreparedTable {
    config: Arc<Config>,
    /// The new table. `None` if the one in use will do.
    staged: Option<Staged>,
    staging: u64,
}

impl TableKeeper {
    pub fn new(
        stager: Stager,
        host: HostAddresses,
        engine: EngineHandle,
        lifecycle: Arc<Lifecycle>,
    ) -> Self {
        Self {
            max_prefixes: stager.max_prefixes(),
            state: Mutex::new(State {
                stager,
                config: None,
                host,
                stagings: 0,
            }),
            engine,
            lifecycle,
        }
    }

    pub fn max_prefixes(&self) -> usize {
        self.max_prefixes
    }

    /// Builds the table for `config`, and changes nothing that a packet sees.
    pub(super) fn prepare(&self, config: Arc<Config>) -> Result<PreparedTable> {
        let mut state = lock(&self.state);
        let staged = state.stage(&config)?;
        Ok(PreparedTable {
            config,
            staged,
            staging: state.stagings,
        })
    }

    /// Puts a prepared table into use. If this fails, `catch_up` tries again.
    pub(super) fn switch_to(&self, prepared: PreparedTable) -> Result<()> {
        let mut state = lock(&self.state);
        let is_intact = prepared.staging == state.stagings;
        let staged = if is_intact {
            Ok(prepared.staged)
        } else {
            state.stage(&prepared.config)
        };
        state.config = Some(prepared.config);
        self.put_into_use(&mut state, staged)
    }

    /// Brings the table up to date, with these as the host's addresses.
    pub fn catch_up(&self, host: HostAddresses) {
        let mut state = lock(&self.state);
        state.host = host;
        if let Some(config) = state.config.clone() {
            let staged = state.stage(&config);
            // A failure is in the log and in the status.
            self.put_into_use(&mut state, staged).ok();
        } else {
            // The first table has been built for other addresses.
            state.stagings += 1;
        }
    }

    fn put_into_use(&self, state: &mut State, staged: Result<Option<Staged>>) -> Result<()> {
        let result = staged.and_then(|staged| match staged {
            Some(staged) => self.switch(&mut state.stager, &Arc::new(staged)),
            None => Ok(()),
        });
        self.lifecycle.faults.note(&Fault::FilterTable, &result);
        result
    }

    fn switch(&self, stager: &mut Stager, table: &Arc<Staged>) -> Result<()> {
        self.engine
            .call_blocking(EngineRequest::SwitchTable(table.clone()))?;
        for prefixes in table.to_relabel().chunks(EngineHandle::BATCH) {
            self.engine
                .call_blocking(EngineRequest::Relabel(prefixes.to_vec()))?;
        }
        stager.retire(table)
    }
}

impl State {
    fn stage(&mut self, config: &Config) -> Result<Option<Staged>> {
        let nodes = config.site.as_ref().map_or(&[][..], |site| &site.nodes);
        let is_node = |prefix| host_address(&prefix).is_some_and(|host| nodes.contains(&host));
        let mut prefixes = Vec::new();
        for vip in config.vips.values() {
            let starts_closed = vip.policy.drop_after != DropAfter::Never;
            prefixes.extend(vip.prefixes.iter().map(|&prefix| FilterPrefix {
                prefix,
                vip: vip.name.clone(),
                starts_closed,
                is_own_address: !vip.policy.node_drain || is_node(prefix),
                keeps_connections: vip.keeps_connections,
                quic_ports: vip.quic_ports,
                filter: vip.filter.clone(),
            }));
        }
        self.stagings += 1;
        self.stager.stage(&prefixes, &self.host)
    }
}

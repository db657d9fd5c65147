//! Sets the filter up as the file says, or goes without.

use std::sync::Arc;

use anyhow::Result;
use aya_log::EbpfLogger;
use tokio::runtime::Runtime;

use super::{
    Options,
    interfaces::{Interfaces, UplinkFinder},
};
use crate::{
    clock::Heartbeat,
    config::{Config, LogLevel, limits},
    dataplane::{
        xdp,
        xdp::{Filter, FilterPrefix, Gate, HostAddresses, Meter, Pins, Stager},
    },
};

/// The filter's parts, or none of them.
#[derive(Default)]
pub struct Parts {
    pub pins: Option<Pins>,
    pub gate: Option<Gate>,
    pub stager: Option<Stager>,
    pub meter: Option<Arc<Meter>>,
    pub interfaces: Option<Interfaces>,
    pub log: Option<EbpfLogger<&'static dyn log::Log>>,
    pub own: HostAddresses,
}

/// Loads, pins and fills it, and does not attach it yet.
pub fn load(
    options: &Options,
    config: &Config,
    finder: UplinkFinder,
    service: &Runtime,
) -> Result<Parts> {
    if !config.xdp.enabled {
        tracing::info!("xdp.enabled is false: running unfiltered");
        return Ok(Parts::default());
    } else if config.xdp.interfaces.is_none() && finder.all_are_local() {
        tracing::warn!(
            "no interface leads to a neighbor, as all are on this host: running unfiltered; see xdp.interfaces"
        );
        return Ok(Parts::default());
    }
    let wanted = wanted(config);
    let multi_buffer = xdp::Options::kernel_has_multi_buffer();
    if !multi_buffer {
        tracing::warn!(
            "this kernel lacks multi-buffer XDP (Linux 5.18): with jumbo frames, only generic mode will do"
        );
    }
    let mut filter = Filter::load(xdp::Options {
        max_prefixes: config
            .xdp
            .max_prefixes
            .unwrap_or((2 * wanted.len()).clamp(1024, limits::PREFIXES)),
        exempt: config.xdp.exempt.clone(),
        debug: options.debug || config.logging.level == LogLevel::Debug,
        multi_buffer,
    })?;
    let pins = Pins::claim(&config.xdp.pin_path)?;
    filter.pin(&pins)?;
    let interfaces =
        service.block_on(Interfaces::choose(config, filter.program.clone(), finder))?;
    filter.install(&wanted, &interfaces.own)?;
    let Filter {
        gate,
        stager,
        meter,
        log,
        ..
    } = filter;
    let own = interfaces.own.clone();
    Ok(Parts {
        pins: Some(pins),
        gate: Some(gate),
        stager: Some(stager),
        meter: Some(meter),
        interfaces: Some(interfaces),
        log,
        own,
    })
}

pub fn wanted(config: &Config) -> Vec<FilterPrefix> {
    let prefixes = config.vips.values().flat_map(|vip| {
        let starts_closed = vip.policy.drop_after.is_some();
        vip.prefixes.iter().map(move |&prefix| FilterPrefix {
            prefix,
            vip: vip.name.clone(),
            starts_closed,
        })
    });
    prefixes.collect()
}

/// Passes the XDP program's debug lines to the log.
pub async fn relay_log(mut logger: EbpfLogger<&'static dyn log::Log>) {
    let mut ticker = Heartbeat::ticker();
    loop {
        ticker.tick().await;
        logger.flush();
    }
}

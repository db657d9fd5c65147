//! Loading the filter, and attaching it with an empty table.

use std::{io, sync::Arc};

use anyhow::Result;

use super::{options::Options, resources::Resources, take_over::Offer};
use crate::{
    config::{Config, Kubernetes, LogLevel},
    dataplane::{
        AttachedFilter, Interfaces, Sessions, UplinkFinder,
        site::Keys,
        xdp::{self, BlockTableWriter, Filter, Gate, Stager},
    },
    host::{Netlink, SharedNetwork},
    status::{Events, view::EventKind},
};

/// The filter, with the handles that only the engine and the keepers of the table and the blocks have.
type LoadedFilter = (AttachedFilter, Gate, Stager, BlockTableWriter);

/// Loads and attaches the filter, if one is wanted. Call it after all else that can be refused,
/// since attaching may reset a link.
pub async fn set_up(
    options: &Options,
    config: &Config,
    netlink: &Netlink,
    network: &SharedNetwork,
    events: &Arc<Events>,
    resources: &mut Resources,
    offer: Option<&Offer>,
) -> Result<Option<LoadedFilter>> {
    let finder = UplinkFinder::new(&config.bgp, netlink.clone(), network.clone());
    if !is_wanted(config, &finder) {
        return Ok(None);
    }

    let inherited = offer.and_then(|offer| offer.interfaces.as_ref());
    let for_services = config
        .kubernetes
        .as_ref()
        .map_or(0, Kubernetes::expected_addresses);
    let default_max_prefixes =
        xdp::Options::default_max_prefixes(config.prefixes().count(), for_services);
    let Filter {
        objects,
        gate,
        stager,
        block_writer,
        meter,
        tap,
        importer,
        gap_guard,
        relay,
        log,
    } = Filter::load(xdp::Options {
        max_prefixes: config.xdp.max_prefixes.unwrap_or(default_max_prefixes),
        exempt: config.xdp.exempt.clone(),
        debug: options.log_level(config.logging.level) == LogLevel::Debug,
        multi_buffer: true,
        is_successor: inherited.is_some(),
        relay: config.site.as_ref().map(|site| {
            Keys::relay_options(site, network.read(|network| network.site.nodes.clone()))
        }),
    })?;

    let events = events.clone();
    let on_change = Box::new(move |name: &str, message| {
        events.record(EventKind::Interface, Some(name.into()), message);
    });
    let mut interfaces = Interfaces::new(
        &config.xdp,
        objects.program.clone(),
        gap_guard,
        finder,
        network.clone(),
        on_change,
    );
    resources.keep_filter(objects, interfaces.attachments());
    match resources
        .claim_pins(&config.xdp.pin_path)
        .and_then(|()| resources.pin_maps())
    {
        // The pinned maps are only for bpftool, and not worth the routes.
        Err(error) if is_beyond_our_rights(&error) => {
            tracing::warn!("{error:#}; running without pinned maps, which only bpftool needs");
        }
        pinned => pinned?,
    }

    if let Some(inherited) = inherited {
        interfaces.expect(inherited);
    }
    let sessions = offer.iter().flat_map(|offer| &offer.sessions);
    let sessions: Sessions = sessions
        .map(|(name, session)| (name.clone(), session.local_address))
        .collect();
    interfaces.attach(&sessions).await?;
    if let Some(log) = log {
        tokio::spawn(log.follow());
    }
    let attached = AttachedFilter::new(interfaces, meter, tap, relay, importer);
    Ok(Some((attached, gate, stager, block_writer)))
}

fn is_wanted(config: &Config, finder: &UplinkFinder) -> bool {
    if !config.xdp.enabled {
        tracing::info!("xdp.enabled is false: running unfiltered");
        return false;
    }
    if config.xdp.interfaces.is_none() && finder.all_are_local() {
        tracing::warn!(
            "no interface leads to a neighbor, as all are on this host: running unfiltered; \
             see xdp.interfaces"
        );
        return false;
    }
    true
}

/// Whether the file system refuses a change. sysfs, where no BPF file system is mounted on it, says
/// that a new folder is not found.
fn is_beyond_our_rights(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| {
        matches!(
            cause.kind(),
            io::ErrorKind::ReadOnlyFilesystem
                | io::ErrorKind::PermissionDenied
                | io::ErrorKind::NotFound
        )
    })
}

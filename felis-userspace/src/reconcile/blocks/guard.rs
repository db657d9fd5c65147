//! What a block must not do, and what it will leave alone.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;

use crate::{
    config::{Config, Name, Vip, VipFilter, covering_prefixes},
    dataplane::xdp::Meter,
    host::SharedNetwork,
    status::blocks::{BlockRefusal, BlockRequest},
    text::some_of,
};

/// The sources that no block touches, each with what it is.
pub(super) fn spared_sources(config: &Config, network: &SharedNetwork) -> BTreeMap<IpAddr, String> {
    let mut spared = BTreeMap::new();
    network.read(|network| {
        spared.extend(
            network
                .site
                .nodes
                .iter()
                .map(|node| (*node, "a node".into())),
        );
        for neighbor in &config.bgp.neighbors {
            if let Some(router) = network.locate(&neighbor.address) {
                spared.insert(router.ip, format!("neighbor {}", neighbor.name));
            }
        }
    });
    spared
}

/// Refuses a block on a VIP that it could not touch, or could lock the operator out of.
pub(super) fn check(
    request: &BlockRequest,
    config: &Config,
    meter: &Meter,
) -> Result<(), BlockRefusal> {
    let Some(name) = &request.vip else {
        return Ok(());
    };
    let vip = config.vips.get(name);
    let vip = vip.ok_or_else(|| BlockRefusal::NoSuchVip(name.clone()))?;
    let blockable = &vip.prefixes.to_set() - &meter.exempt_prefixes();
    let is_trusted = |filter: &VipFilter| trusts_any(filter, &sources_of(request));
    if blockable.is_empty() {
        Err(BlockRefusal::Exempt(name.clone()))
    } else if !request.force && !blockable.is_disjoint(&meter.own_addresses()) {
        Err(BlockRefusal::OwnAddress(name.clone()))
    } else if !blockable.is_disjoint(&meter.unfiltered_prefixes())
        && vip.filter.as_deref().is_some_and(is_trusted)
    {
        Err(BlockRefusal::TrustIgnored(name.clone()))
    } else {
        Ok(())
    }
}

fn sources_of(request: &BlockRequest) -> BTreeSet<IpNet> {
    request.prefixes.iter().map(|prefix| prefix.0).collect()
}

fn trusts_any(filter: &VipFilter, sources: &BTreeSet<IpNet>) -> bool {
    let mut trusted = filter.sources.trust().iter();
    trusted.any(|prefix| overlaps(sources, *prefix))
}

/// A sentence for each kind of traffic that a block seems to cover, and does not.
pub(super) fn exceptions(
    request: &BlockRequest,
    config: &Config,
    meter: &Meter,
    spared: &BTreeMap<IpAddr, String>,
) -> Vec<String> {
    let blocked = sources_of(request);
    let is_meant = |name: &Name| request.vip.as_ref().is_none_or(|meant| meant == name);
    let vips = || config.vips.values().filter(|vip| is_meant(&vip.name));
    let names_of = |prefixes: BTreeSet<IpNet>| {
        let has_one = |vip: &&Arc<Vip>| vip.prefixes.iter().any(|prefix| prefixes.contains(prefix));
        some_of(vips().filter(has_one).map(|vip| &vip.name))
    };

    let hosts = spared
        .iter()
        .filter(|(host, _)| overlaps(&blocked, (**host).into()));
    let hosts = some_of(hosts.map(|(host, what)| format!("{host} ({what})")));

    // Thousands of VIPs may share one filter.
    let mut answers = HashMap::<&VipFilter, bool>::new();
    let trusting = vips().filter(|vip| {
        let mut answer = |filter| {
            *answers
                .entry(filter)
                .or_insert_with(|| trusts_any(filter, &blocked))
        };
        vip.filter.as_deref().is_some_and(&mut answer)
    });
    let trusting = some_of(trusting.map(|vip| &vip.name));

    let exempt = meter.exempt_prefixes();
    let own = match request.vip {
        Some(_) => String::new(),
        None => names_of(&meter.own_addresses() - &exempt),
    };
    let sentences = [
        ("no block touches these sources", hosts),
        (
            "some of it is in `filter.trust`, and still reaches",
            trusting,
        ),
        ("it leaves out this node's own address", own),
        ("it leaves out what is in xdp.exempt", names_of(exempt)),
    ];
    let sentences = sentences.iter().filter(|(_, names)| !names.is_empty());
    sentences
        .map(|(what, names)| format!("{what}: {names}"))
        .collect()
}

fn overlaps(set: &BTreeSet<IpNet>, prefix: IpNet) -> bool {
    let next = set.range(prefix..).next();
    next.is_some_and(|next| prefix.contains(next))
        || covering_prefixes(prefix).any(|wide| set.contains(&wide))
}

//! `felis drain --wait`. A reboot may follow, so it succeeds only on what it has seen.

use std::{
    collections::{BTreeSet, HashSet},
    fmt,
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use super::{arguments, client::Client, sources, table::printable};
use crate::{
    config::Name,
    dataplane::xdp::{Counter, Group},
    status::view::{TrafficSample, VipTraffic},
    text::{count, quantity, some_of},
};

/// How many quiet seconds in a row end the wait. One could be a lull.
const QUIET_SECONDS: u32 = 2;

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(5);

pub fn run(client: &Client, options: &arguments::Drain, out: &mut impl Write) -> Result<()> {
    let started = Instant::now();
    let timeout = options
        .timeout
        .or(options.max_wait)
        .unwrap_or(DEFAULT_TIMEOUT);
    let mut watch = Watch {
        is_whole_node: options.vips.is_empty(),
        names: options
            .vips
            .iter()
            .map(|name| Name::from(&**name))
            .collect(),
        ..Watch::default()
    };
    let senders = || {
        let senders = sources::busiest_senders(client, &options.vips);
        senders
            .map(|senders| format!("\nstill sending: {senders}"))
            .unwrap_or_default()
    };
    let is_low = |rate: Option<f64>| rate.is_some_and(|rate| rate <= options.threshold.into());

    let mut before = watch.read(client)?;
    // For how many seconds nothing has come at all, and nothing from the routers.
    let (mut quiet, mut unrouted) = (0, 0);
    while quiet < QUIET_SECONDS {
        std::thread::sleep(Duration::from_secs(1));
        let now = watch.read(client)?;
        let rate = now.rate_since(&before, |count| count.packets);
        let routed_rate = now.rate_since(&before, |count| count.routed);
        before = now;

        let kept = watch.kept_connections(client)?;
        if let Some(rate) = rate {
            let open = kept.map(|open| format!(", {}", count(open.total(), "connection")));
            writeln!(
                out,
                "  {} packets/s{}",
                quantity(rate),
                open.unwrap_or_default()
            )?;
        }

        // An idle connection sends nothing, and would still break.
        let open = kept.filter(|open| open.total() > 0);
        quiet = if is_low(rate) && open.is_none() {
            quiet + 1
        } else {
            0
        };
        unrouted = if is_low(routed_rate) { unrouted + 1 } else { 0 };
        let has_waited = options
            .max_wait
            .is_some_and(|limit| started.elapsed() >= limit);
        if has_waited && unrouted >= QUIET_SECONDS && quiet < QUIET_SECONDS {
            writeln!(
                out,
                "the routers send nothing more, and only old connections remain"
            )?;
            return Ok(writeln!(out, "{}", watch.connections(client)?)?);
        }

        let is_ending = quiet > 0 || has_waited && unrouted > 0;
        if started.elapsed() < timeout || is_ending {
            continue;
        }
        if let Some(open) = open
            && !has_waited
        {
            bail!(
                "{open} still open after {timeout:?}, and the drain stays{}",
                senders()
            );
        } else if let Some(rate) = rate {
            let advice = if options.withdraw {
                ""
            } else {
                "; if no other node announces it, only --withdraw will stop it"
            };
            let connections = watch.connections(client).unwrap_or_default();
            bail!(
                "{} packets/s still arrive after {timeout:?}, and the drain stays{advice}; \
                 {connections}{}",
                quantity(rate),
                senders()
            );
        }
    }

    if before.packets == 0 {
        writeln!(
            out,
            "felis has never seen a packet to what is drained: either none come, \
             or they come in on an interface without the filter; see xdp.interfaces"
        )?;
    } else {
        writeln!(out, "the traffic has stopped")?;
    }
    Ok(writeln!(out, "{}", watch.connections(client)?)?)
}

/// What is being waited for. It only grows, and goes by prefix, so that a reload cannot hide any of
/// it.
#[derive(Default)]
struct Watch {
    is_whole_node: bool,
    names: HashSet<Name>,
    prefixes: BTreeSet<IpNet>,
    keeps_connections: bool,
}

impl Watch {
    fn covers(&self, vip: &VipTraffic) -> bool {
        self.is_whole_node && vip.drained != Some(false)
            || self.names.contains(&vip.name)
            || vip
                .prefixes
                .iter()
                .any(|prefix| self.prefixes.contains(prefix))
    }

    fn read(&mut self, client: &Client) -> Result<PacketCount> {
        let sample: TrafficSample = client.get("/api/v1/traffic")?;
        let blind_spot = sample
            .blind_spot
            .as_deref()
            .unwrap_or("the filter is not attached");
        ensure!(
            sample.counting,
            "cannot wait for the traffic, because {}; the drain stays",
            printable(blind_spot)
        );

        let vips: Vec<_> = sample.vips.iter().filter(|vip| self.covers(vip)).collect();
        if let Some(vip) = vips.iter().find(|vip| vip.drained == Some(false)) {
            bail!("{} is no longer drained", printable(&vip.name));
        }

        let names: HashSet<_> = vips.iter().map(|vip| vip.name.clone()).collect();
        let prefixes: BTreeSet<_> = vips.iter().flat_map(|vip| vip.prefixes.clone()).collect();
        // An older daemon gives no prefixes.
        let lost = if self.prefixes.is_empty() {
            some_of(self.names.difference(&names))
        } else {
            some_of(self.prefixes.difference(&prefixes).map(IpNet::to_string))
        };
        ensure!(
            lost.is_empty(),
            "cannot wait for the traffic, because a reload has taken {} away; the drain stays",
            printable(&lost)
        );
        self.names = names;
        self.prefixes = prefixes;
        self.keeps_connections = vips.iter().any(|vip| vip.counters.has(Group::Relayed));

        // Packets that are dropped, filtered or relayed count too: a router still sends them here.
        let (mut packets, mut relayed_in) = (0, 0);
        for vip in vips {
            packets +=
                vip.traffic.passed_packets + vip.traffic.dropped_packets + vip.counters.diverted();
            relayed_in += vip.counters[Counter::RelayedIn];
        }
        Ok(PacketCount {
            uptime_seconds: sample.uptime_seconds,
            packets,
            routed: packets.saturating_sub(relayed_in),
        })
    }

    /// The connections to the VIPs that keep them. `None` if there is no such VIP.
    fn kept_connections(&self, client: &Client) -> Result<Option<OpenConnections>> {
        if !self.keeps_connections {
            return Ok(None);
        }
        let sample: TrafficSample = client.get("/api/v1/traffic?connections=true")?;
        let keeping = sample
            .vips
            .iter()
            .filter(|vip| self.covers(vip) && vip.counters.has(Group::Relayed));
        let open = OpenConnections::to(keeping);
        open.context("the daemon cannot count the connections, and the drain stays")
            .map(Some)
    }

    fn connections(&self, client: &Client) -> Result<String> {
        let sample: TrafficSample = client.get("/api/v1/traffic?connections=true")?;
        Ok(
            match OpenConnections::to(sample.vips.iter().filter(|vip| self.covers(vip))) {
                Some(open) => format!("{open} still open"),
                None => "the daemon cannot count its TCP connections".into(),
            },
        )
    }
}

#[derive(Clone, Copy, Default)]
struct OpenConnections {
    tcp: usize,
    quic: usize,
}

impl OpenConnections {
    /// `None` if the daemon could not count them.
    fn to<'a>(vips: impl Iterator<Item = &'a VipTraffic>) -> Option<Self> {
        let mut open = Self::default();
        for vip in vips {
            open.tcp += usize::try_from(vip.connections?).ok()?;
            open.quic += usize::try_from(vip.quic_connections.unwrap_or(0)).ok()?;
        }
        Some(open)
    }

    fn total(self) -> usize {
        self.tcp + self.quic
    }
}

impl fmt::Display for OpenConnections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&count(self.tcp, "TCP connection"))?;
        if self.quic > 0 {
            write!(f, " and {}", count(self.quic, "QUIC connection"))?;
        }
        Ok(())
    }
}

struct PacketCount {
    uptime_seconds: f64,
    packets: u64,
    /// The packets that a router has sent here, rather than another node.
    routed: u64,
}

impl PacketCount {
    /// Packets a second since `before`. `None` if a restart has reset the counters.
    fn rate_since(&self, before: &Self, which: fn(&Self) -> u64) -> Option<f64> {
        let seconds = self.uptime_seconds - before.uptime_seconds;
        let has_gone_on = seconds > 0.0 && self.packets >= before.packets;
        has_gone_on.then(|| which(self).saturating_sub(which(before)) as f64 / seconds)
    }
}

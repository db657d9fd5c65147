//! `felis drain --wait`. A reboot may follow, so it succeeds only on what it has seen.

use std::{
    collections::{BTreeSet, HashSet},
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

pub fn run(client: &Client, options: &arguments::Drain, out: &mut impl Write) -> Result<()> {
    let deadline = Instant::now() + options.timeout;
    let mut watch = Watch::default();
    watch
        .names
        .extend(options.vips.iter().map(|name| Name::from(&**name)));
    watch.is_whole_node = options.vips.is_empty();

    let senders = || {
        let senders = sources::busiest_senders(client, &options.vips);
        senders
            .map(|senders| format!("\nstill sending: {senders}"))
            .unwrap_or_default()
    };

    let mut before = watch.read(client)?;
    let mut quiet = 0;
    while quiet < QUIET_SECONDS {
        std::thread::sleep(Duration::from_secs(1));
        let now = watch.read(client)?;
        let rate = now.rate_since(&before);
        before = now;

        let kept = watch.kept_connections(client)?;
        if let Some(rate) = rate {
            let open = kept.map(|open| format!(", {}", count(open, "connection")));
            writeln!(
                out,
                "  {} packets/s{}",
                quantity(rate),
                open.unwrap_or_default()
            )?;
        }

        // An idle connection sends nothing, and would still break.
        if let Some(open @ 1..) = kept {
            ensure!(
                Instant::now() < deadline,
                "{} still open after {:?}, and the drain stays{}",
                count(open, "TCP connection"),
                options.timeout,
                senders()
            );
            quiet = 0;
            continue;
        }
        let is_quiet = rate.is_some_and(|rate| rate <= options.threshold.into());
        quiet = if is_quiet { quiet + 1 } else { 0 };
        if let Some(rate) = rate
            && !is_quiet
            && Instant::now() >= deadline
        {
            let advice = if options.withdraw {
                ""
            } else {
                "; if no other node announces it, only --withdraw will stop it"
            };
            let connections = watch.connections(client).unwrap_or_default();
            bail!(
                "{} packets/s still arrive after {:?}, and the drain stays{advice}; \
                 {connections}{}",
                quantity(rate),
                options.timeout,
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
        let packets = vips.iter().map(|vip| {
            let relayed = vip.counters[Counter::RelayedOut];
            vip.traffic.passed_packets
                + vip.traffic.dropped_packets
                + relayed
                + vip.counters.sum(Group::Filtered)
        });
        Ok(PacketCount {
            uptime_seconds: sample.uptime_seconds,
            packets: packets.sum(),
        })
    }

    /// How many connections are open to the VIPs that keep them. `None` if there is no such VIP.
    fn kept_connections(&self, client: &Client) -> Result<Option<usize>> {
        if !self.keeps_connections {
            return Ok(None);
        }
        let sample: TrafficSample = client.get("/api/v1/traffic?connections=true")?;
        let keeping = sample
            .vips
            .iter()
            .filter(|vip| self.covers(vip) && vip.counters.has(Group::Relayed));
        let open: Option<u64> = keeping.map(|vip| vip.connections).sum();
        let open = open.context("the daemon cannot count the connections, and the drain stays")?;
        Ok(Some(open.try_into()?))
    }

    fn connections(&self, client: &Client) -> Result<String> {
        let sample: TrafficSample = client.get("/api/v1/traffic?connections=true")?;
        let open: Option<u64> = sample
            .vips
            .iter()
            .filter(|vip| self.covers(vip))
            .map(|vip| vip.connections)
            .sum();
        Ok(match open.and_then(|open| usize::try_from(open).ok()) {
            Some(open) => format!("{} still open", count(open, "TCP connection")),
            None => "the daemon cannot count its TCP connections".into(),
        })
    }
}

struct PacketCount {
    uptime_seconds: f64,
    packets: u64,
}

impl PacketCount {
    /// Packets a second since `before`. `None` if a restart has reset the counters.
    fn rate_since(&self, before: &Self) -> Option<f64> {
        let packets = self.packets.checked_sub(before.packets)?;
        let seconds = self.uptime_seconds - before.uptime_seconds;
        (seconds > 0.0).then(|| packets as f64 / seconds)
    }
}

//! What a packet costs.

use std::{
    fmt::Write,
    net::{IpAddr, Ipv6Addr, UdpSocket},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::{LpmTrie, lpm_trie::Key},
    programs::Xdp,
};
use felis::xdp::{self, Filter, Own, Wanted};
use felis_lab::{
    Host, Lab, Site, Usage,
    frame::{UDP, frame, program_id, test_run},
};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::Value;

use super::Report;

const DROP: u32 = 1;
const PASS: u32 = 2;
/// xdp-filter's maps hold no more.
const XDP_FILTER_LIMIT: u32 = 10_000;

fn ipv4(number: u32) -> IpAddr {
    Site::address(number).into()
}

fn ipv6(number: u32) -> IpAddr {
    Ipv6Addr::from_bits((0x2001_0db8_000f << 80) + 1 + u128::from(number)).into()
}

fn felis(prefixes: impl Iterator<Item = String>) -> Result<Filter> {
    let wanted = prefixes.map(|prefix| Ok(Wanted { prefix: prefix.parse()?, vip: "vip".into(), starts_closed: true }));
    let wanted = wanted.collect::<Result<Vec<_>>>()?;
    let max_prefixes = (2 * wanted.len()).clamp(1024, 65_536);
    let mut filter = Filter::load(xdp::Options { max_prefixes, exempt: [].into(), debug: false, multi_buffer: true })?;
    filter.install(&wanted, &Own::default())?;
    Ok(filter)
}

fn hosts(address: fn(u32) -> IpAddr, count: u32) -> impl Iterator<Item = String> {
    (0..count).map(address).map(|ip| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 }))
}

fn rival(rivals: &mut Ebpf, name: &str) -> Result<OwnedFd> {
    let program: &mut Xdp = rivals.program_mut(name).context("no such program")?.try_into()?;
    program.load()?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

/// xdp-filter with only its IP features, and without the dispatcher that libxdp would put before it.
fn xdp_filter(lab: &Lab, address: fn(u32) -> IpAddr, count: u32) -> Result<OwnedFd> {
    let host = lab.host("xdp-filter");
    host.run("mount -t bpf bpf /sys/fs/bpf");
    host.run("ip link add eth0 type veth");
    host.run("env LIBXDP_SKIP_DISPATCHER=1 xdp-filter load --features ipv4,ipv6 eth0");
    let mut updates = String::new();
    for ip in (0..count.min(XDP_FILTER_LIMIT)).map(address) {
        let (map, key) = match ip {
            IpAddr::V4(ip) => ("ipv4", ip.octets().to_vec()),
            IpAddr::V6(ip) => ("ipv6", ip.octets().to_vec()),
        };
        // 2 is "drop by destination", as `xdp-filter ip` would write it.
        let key = key.iter().map(u8::to_string).collect::<Vec<_>>().join(" ");
        writeln!(updates, "map update pinned /sys/fs/bpf/xdp-filter/filter_{map} key {key} value 2 0 0 0 0 0 0 0")?;
    }
    host.write("updates", updates);
    host.run("bpftool batch file updates");
    let id = link(&host, "eth0")["xdp"]["prog"]["id"].clone();
    let program = aya::programs::loaded_programs().flatten().find(|program| id == program.id());
    Ok(program.context("xdp-filter is not loaded")?.fd()?.as_fd().try_clone_to_owned()?)
}

fn link(host: &Host, name: &str) -> Value {
    serde_json::from_str::<Value>(&host.run(&format!("ip -json -stats link show {name}"))).unwrap_or_default()[0].take()
}

fn pin_to(processor: usize, task: Option<rustix::process::Pid>) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(processor);
    Ok(sched_setaffinity(task, &set)?)
}

/// The time a packet under `BPF_PROG_TEST_RUN`, less that of an empty program in the same round.
pub fn cost(rivals: &Path, report: &mut Report) -> Result<()> {
    const ROUNDS: u32 = 15;
    const REPEAT: u32 = 100_000;
    /// For each round, and others in the next, so that no lucky or unlucky one decides.
    const DESTINATIONS: u32 = 3;
    let (lab, mut rivals) = (Lab::new(), Ebpf::load_file(rivals)?);
    let (empty, trie) = (rival(&mut rivals, "empty")?, rival(&mut rivals, "trie")?);
    let mut compare = |measure: &str, to: &dyn Fn(u32) -> IpAddr, verdict, programs: &[(&str, &dyn AsFd)]| {
        eprintln!("{measure}");
        for round in 0..ROUNDS {
            let frames: Vec<_> =
                (0..DESTINATIONS).map(|n| frame(&[], to((round * DESTINATIONS + n) * 7919), UDP, &[], 64)).collect();
            let time = |program: &dyn AsFd, verdict| {
                let runs = frames.iter().map(|frame| test_run(program, frame, REPEAT));
                let runs = runs.inspect(|(found, _)| assert_eq!(*found, verdict, "{measure}"));
                runs.map(|(_, nanoseconds)| f64::from(nanoseconds)).sum::<f64>() / f64::from(DESTINATIONS)
            };
            let baseline = time(&empty, DROP);
            report.add("An empty program", "ns", "the harness itself", baseline);
            for (name, program) in programs {
                report.add(&format!("Own cost: {measure}"), "ns", name, time(program, verdict) - baseline);
            }
        }
    };

    for (family, address) in [("IPv4", ipv4 as fn(u32) -> IpAddr), ("IPv6", ipv6)] {
        for (count, vips) in [(1, "1 VIP"), (1000, "1,000 VIPs"), (65_536, "65,536 VIPs")] {
            let (ours, theirs) = (felis(hosts(address, count))?, xdp_filter(&lab, address, count)?);
            let programs: [(&str, &dyn AsFd); 2] = [("felis", &*ours.program), ("xdp-filter", &theirs)];
            compare(&format!("{family} drop, {vips}"), &|n| address(n % count.min(XDP_FILTER_LIMIT)), DROP, &programs);
            ensure!(
                ours.meter.read()?.grand_total().dropped_packets == u64::from(ROUNDS * DESTINATIONS * REPEAT),
                "felis miscounted"
            );
            if count == 1000 {
                compare(&format!("{family} to no VIP, {vips}"), &|n| address(70_000 + n % 50_000), PASS, &programs);
            }
        }
    }

    // 1,000 prefixes 128 addresses apart: /25, /26, /27 and /28 in turn.
    let wide = |n: u32| (std::net::Ipv4Addr::from_bits(0xc612_0000 + n * 128), 25 + n % 4);
    let mut table: LpmTrie<_, [u8; 4], u32> = rivals.map_mut("TRIE").context("no trie")?.try_into()?;
    (0..1000).try_for_each(|n| table.insert(&Key::new(wide(n).1, wide(n).0.octets()), n, 0))?;
    let ours = felis((0..1000).map(wide).map(|(address, length)| format!("{address}/{length}")))?;
    let programs: [(&str, &dyn AsFd); 2] = [("felis", &*ours.program), ("LPM trie", &trie)];
    compare("drop, 1,000 prefixes of four lengths", &|n| ipv4(n % 1000 * 128), DROP, &programs);
    Ok(())
}

/// Frames from one processor, received on another in native mode.
///
/// A socket cannot send as fast as XDP drops, so the figure is the frames for each second that the receiving thread
/// runs: what its core would manage if it were kept busy.
pub fn rate(rivals: &Path, report: &mut Report) -> Result<()> {
    let empty = rival(&mut Ebpf::load_file(rivals)?, "empty")?;
    // On a thread of its own, since it pins that.
    std::thread::scope(|scope| scope.spawn(|| Wire::new()?.measure(&empty, report)).join())
        .expect("the benchmark panicked")
}

struct Wire {
    lab: Lab,
    sender: Host,
    receiver: Host,
}

impl Wire {
    const FRAMES: usize = 100_000;

    fn new() -> Result<Self> {
        let lab = Lab::new();
        let [sender, receiver] = ["sender", "receiver"].map(|name| lab.host(name));
        // Nothing else may cross the wire, or the counts would not match.
        for host in [&sender, &receiver] {
            host.sysctl("ipv6/conf/default/disable_ipv6", "1");
        }
        lab.cable((&sender, "eth0", "192.0.2.1/24"), (&receiver, "bench0", ""));
        // GRO gives veth a receive queue even without an XDP program, as nftables needs.
        for line in [
            "ip link set bench0 address 02:00:00:00:00:02",
            "ethtool -K bench0 gro on",
            "mkdir sys",
            "mount -t sysfs sys sys",
        ] {
            receiver.run(line);
        }
        // Or frames would bypass the receive queue when there is no XDP program.
        sender.run("ethtool -K eth0 tso off");
        sender.run("ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev eth0");
        sender.run("ip route add default via 192.0.2.2");
        // A thread of its own, woken every 200 µs rather than for every frame.
        for (setting, value) in [("threaded", "1"), ("napi_defer_hard_irqs", "1000"), ("gro_flush_timeout", "200000")] {
            std::fs::write(receiver.path("sys/class/net/bench0").join(setting), value)?;
        }
        Ok(Self { lab, sender, receiver })
    }

    fn measure(self, empty: &OwnedFd, report: &mut Report) -> Result<()> {
        for (count, vips) in [(XDP_FILTER_LIMIT, "10,000"), (65_536, "65,536")] {
            let (ours, theirs) = (felis(hosts(ipv4, count))?, xdp_filter(&self.lab, ipv4, count)?);
            let elements = (0..count).map(|n| ipv4(n).to_string()).collect::<Vec<_>>().join(",");
            let chain = "chain c { type filter hook ingress device bench0 priority 0; ip daddr @vips drop; }";
            let set = format!("set vips {{ type ipv4_addr; counter; elements = {{ {elements} }}; }}");
            self.receiver.write("rules.nft", format!("flush ruleset\ntable netdev t {{ {set}; {chain}; }}\n"));
            self.receiver.run("nft -f rules.nft");

            let programs = [
                ("empty program", Some(empty.as_fd())),
                ("felis", Some(ours.program.as_fd())),
                ("xdp-filter", Some(theirs.as_fd())),
                ("nftables", None),
            ];
            for round in 1..=5 {
                eprintln!("veth, {vips} VIPs: round {round}");
                for (name, program) in
                    programs.into_iter().filter(|(name, _)| *name != "xdp-filter" || count <= XDP_FILTER_LIMIT)
                {
                    match program {
                        Some(program) => self
                            .receiver
                            .run(&format!("bpftool net attach xdpdrv id {} dev bench0 overwrite", program_id(program))),
                        None => self.receiver.run("bpftool net detach xdpdrv dev bench0"),
                    };
                    let counted = ours.meter.read()?.grand_total().dropped_packets;
                    let (delivered, seconds) = self.blast(count)?;
                    let counted = ours.meter.read()?.grand_total().dropped_packets - counted;
                    ensure!(
                        name != "felis" || counted == delivered,
                        "{delivered} frames were delivered, and felis counted {counted}"
                    );
                    report.add(
                        &format!("Dropped on veth, {vips} VIPs"),
                        "Mpps of receiver time",
                        name,
                        delivered as f64 / seconds / 1e6,
                    );
                }
            }
        }
        Ok(())
    }

    /// Returns how many frames the receiver took, and how many seconds its thread ran.
    fn blast(&self, destinations: u32) -> Result<(u64, f64)> {
        let is_ours = |task: &std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with("napi/bench0"))
        };
        let thread = std::fs::read_dir("/proc")?.flatten().find(is_ours).context("the receive queue has no thread")?;
        let thread: u32 = thread.file_name().to_string_lossy().parse()?;
        pin_to(1, rustix::process::Pid::from_raw(thread.cast_signed()))?;
        pin_to(0, None)?;
        let socket = self.sender.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        let sent = || link(&self.sender, "eth0")["stats64"]["tx"]["packets"].as_u64().unwrap_or_default();
        let before = (sent(), Usage::of(thread).cpu);
        // A stride that no cache can follow.
        for position in std::iter::successors(Some(0), |at| Some((at + 40_503) % destinations)).take(Self::FRAMES) {
            socket.send_to(&[0; 22], (ipv4(position), 9))?;
        }
        let ran = Usage::of(thread).cpu.saturating_sub(before.1);
        Ok((sent() - before.0, ran.as_secs_f64()))
    }
}

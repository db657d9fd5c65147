//! The programs that felis's is compared with, each loaded with its addresses.

use std::{
    fmt::Write,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{LpmTrie, lpm_trie::Key},
    programs::Xdp,
};
use felis_lab::{Host, Lab, frame::program_id};
use ipnet::IpNet;

/// The most addresses that xdp-filter's maps hold.
pub const XDP_FILTER_LIMIT: u32 = 10_000;

/// The kernel's LPM trie with these prefixes, which are all of one family.
pub fn trie(rivals: &Path, prefixes: &[IpNet]) -> Result<OwnedFd> {
    let mut rivals = Ebpf::load_file(rivals)?;
    for (slot, prefix) in (0_u32..).zip(prefixes) {
        let length = prefix.prefix_len().into();
        match prefix.addr() {
            IpAddr::V4(address) => LpmTrie::try_from(rivals.map_mut("TRIE").context("no trie")?)?
                .insert(&Key::new(length, address.octets()), slot, 0)?,
            IpAddr::V6(address) => LpmTrie::try_from(rivals.map_mut("TRIE6").context("no trie")?)?
                .insert(&Key::new(length, address.octets()), slot, 0)?,
        }
    }
    let is_ipv4 = prefixes[0].addr().is_ipv4();
    rival(&mut rivals, if is_ipv4 { "trie" } else { "trie6" })
}

/// One of the programs in `felis-ebpf/rivals`.
pub fn rival(rivals: &mut Ebpf, name: &str) -> Result<OwnedFd> {
    let program: &mut Xdp = rivals
        .program_mut(name)
        .context("no such program")?
        .try_into()?;
    program.load()?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

/// xdp-filter with only its IP features, and without the dispatcher that libxdp would put before
/// it.
pub fn xdp_filter(lab: &Lab, address: fn(u32) -> IpAddr, count: u32) -> Result<OwnedFd> {
    xdp_filter_by(lab, End::Destination, (0..count).map(address))
}

/// Which address xdp-filter matches. The numbers are those that `xdp-filter ip` would write.
#[derive(Clone, Copy)]
pub enum End {
    Source = 1,
    Destination = 2,
}

pub fn xdp_filter_by(
    lab: &Lab,
    end: End,
    addresses: impl Iterator<Item = IpAddr>,
) -> Result<OwnedFd> {
    let host = load_xdp_filter(lab, "ipv4,ipv6");
    let mut updates = String::new();
    for ip in addresses.take(XDP_FILTER_LIMIT as usize) {
        let (map, key) = match ip {
            IpAddr::V4(ip) => ("ipv4", ip.octets().to_vec()),
            IpAddr::V6(ip) => ("ipv6", ip.octets().to_vec()),
        };
        let key = key.iter().map(u8::to_string).collect::<Vec<_>>().join(" ");
        writeln!(
            updates,
            "map update pinned /sys/fs/bpf/xdp-filter/filter_{map} key {key} value {} 0 0 0 0 0 0 0",
            end as u8
        )?;
    }

    host.write("updates", updates);
    host.run("bpftool batch file updates");
    program_on(&host)
}

/// xdp-filter with only its port features, which drops this port for every address.
pub fn xdp_filter_by_port(lab: &Lab, port: u16) -> Result<OwnedFd> {
    let host = load_xdp_filter(lab, "tcp,udp");
    host.run(&format!("xdp-filter port {port}"));
    program_on(&host)
}

fn load_xdp_filter(lab: &Lab, features: &str) -> Host {
    let host = lab.host("xdp-filter");
    host.run("mount -t bpf bpf /sys/fs/bpf");
    host.run("ip link add eth0 type veth");
    host.run(&format!(
        "env LIBXDP_SKIP_DISPATCHER=1 xdp-filter load --features {features} eth0"
    ));
    host
}

fn program_on(host: &Host) -> Result<OwnedFd> {
    let id = host.link("eth0")["xdp"]["prog"]["id"].clone();
    let program = aya::programs::loaded_programs()
        .flatten()
        .find(|program| id == program.id());
    Ok(program
        .context("xdp-filter is not loaded")?
        .fd()?
        .as_fd()
        .try_clone_to_owned()?)
}

/// Puts a program on an interface in native mode, or takes it off.
pub fn attach(host: &Host, interface: &str, program: Option<BorrowedFd>) {
    host.run(&match program {
        Some(program) => format!(
            "bpftool net attach xdpdrv id {} dev {interface} overwrite",
            program_id(program)
        ),
        None => format!("bpftool net detach xdpdrv dev {interface}"),
    });
}

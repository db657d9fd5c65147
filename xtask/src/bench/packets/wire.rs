//! A veth in native mode, whose receiver never has to wait for a frame.
//!
//! ```text
//! sender eth0 ── in0 relay out0 ── eth0 receiver
//! ```
//! The relay gives each frame its destination and redirects it, so that the receiver gets XDP
//! frames, as from a card. No socket can send as fast as XDP drops, so the sender gets ahead in
//! another way: it shares one processor with the receiving thread, and lets that run only when its
//! ring is full. The figure is the frames for each second that the receiving thread ran.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::{Context, Result, ensure};
use aya::{Ebpf, maps::Array};
use felis_lab::{Host, Lab};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use rustix::thread::gettid;

use super::{
    napi,
    peers::{attach, rival},
};
use crate::bench::threads::{make_real_time, pin, run_time};

/// The size of veth's receive ring.
const RING: u64 = 256;
const BURSTS: u64 = 2048;
/// The kernel cuts one write into this many datagrams, of this size, which makes frames of 64
/// bytes.
const SEGMENTS: usize = 64;
const PAYLOAD: u8 = 22;

pub const IPV4_VIP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
pub const IPV6_VIP: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, 1);

pub struct Wire {
    pub ipv4: UdpSocket,
    pub ipv6: UdpSocket,
    pub receiver: Host,
    relay: Host,
    rivals: Ebpf,
    _sender: Host,
}

/// What the receiver took in one flood.
pub struct Taken {
    pub frames: u64,
    pub millions_a_second: f64,
}

impl Wire {
    pub fn new(lab: &Lab, mut rivals: Ebpf) -> Result<Self> {
        let [sender, relay, receiver] = ["sender", "relay", "receiver"].map(|name| lab.host(name));
        // Nothing else may cross the wire, or the counts would not match.
        for host in [&relay, &receiver] {
            host.sysctl("ipv6/conf/default/disable_ipv6", "1");
        }
        sender.sysctl("ipv6/conf/default/addr_gen_mode", "1");
        lab.cable(
            (&sender, "eth0", "192.0.2.1/24 2001:db8::1/64"),
            (&relay, "in0", ""),
        );
        lab.cable((&relay, "out0", ""), (&receiver, "eth0", ""));
        for gateway in ["192.0.2.2", "2001:db8::2"] {
            sender.run(&format!(
                "ip neighbour add {gateway} lladdr 02:00:00:00:00:02 dev eth0"
            ));
            sender.run(&format!("ip route add default via {gateway}"));
        }
        receiver.run("ip link set eth0 address 02:00:00:00:00:02");
        give_a_thread(&receiver, "eth0")?;
        // What the receiver sends back ends here, in time that is not the receiver's.
        give_a_thread(&relay, "out0")?;
        attach(&relay, "out0", Some(rival(&mut rivals, "empty")?.as_fd()));

        let out = relay.link("out0")["ifindex"].as_u64().context("no out0")?;
        let mut relay_to = Array::try_from(rivals.map_mut("RELAY_TO").context("no relay")?)?;
        relay_to.set(0, u32::try_from(out)?, 0)?;
        let socket = |from: &str, to: IpAddr| {
            let socket = sender.enter(|| UdpSocket::bind(from))?;
            setsockopt(&socket, UdpGsoSegment, &PAYLOAD.into())?;
            socket.connect((to, 9))?;
            anyhow::Ok(socket)
        };
        Ok(Self {
            ipv4: socket("0.0.0.0:0", IPV4_VIP.into())?,
            ipv6: socket("[::]:0", IPV6_VIP.into())?,
            receiver,
            relay,
            rivals,
            _sender: sender,
        })
    }

    /// Chooses which of the rivals makes the frames.
    pub fn make_frames_with(&mut self, name: &str) -> Result<()> {
        let program = rival(&mut self.rivals, name)?;
        attach(&self.relay, "in0", Some(program.as_fd()));
        Ok(())
    }

    /// Loads nftables rules. A set that is there keeps its elements.
    pub fn set_nftables(&self, set: &str, rules: &str) {
        let hook = "type filter hook ingress device eth0 priority 0";
        let rules = format!(
            "table netdev t {{ {set}; chain c {{ {hook}; }}; }}\nflush chain netdev t c\n\
             table netdev t {{ chain c {{ {rules}\n}}; }}\n"
        );
        self.receiver.write("rules.nft", rules);
        self.receiver.run("nft -f rules.nft");
    }

    /// Floods the wire. `next` gives each payload's first four bytes.
    pub fn flood(
        &self,
        program: Option<BorrowedFd>,
        socket: &UdpSocket,
        mut next: impl FnMut() -> u32 + Send,
    ) -> Result<Taken> {
        attach(&self.receiver, "eth0", program);
        let thread = napi::thread(&self.receiver, "eth0")?;
        let far_end = napi::thread(&self.relay, "out0")?;
        let received = || {
            self.receiver.link("eth0")["stats64"]["rx"]["packets"]
                .as_u64()
                .unwrap_or_default()
        };
        let send = || {
            // At one real-time priority, none takes the processor until another gives it up.
            for task in [thread, far_end, gettid()] {
                pin(task, 0..1)?;
                make_real_time(task)?;
            }

            let mut payloads = [[0; PAYLOAD as usize]; SEGMENTS];
            for _ in 0..BURSTS {
                for _ in (0..RING).step_by(SEGMENTS) {
                    for payload in &mut payloads {
                        payload[..4].copy_from_slice(&next().to_be_bytes());
                    }
                    socket.send(payloads.as_flattened())?;
                }
                std::thread::yield_now();
            }
            anyhow::Ok(())
        };

        let received_before = received();
        let before = run_time(thread)?;
        std::thread::scope(|scope| scope.spawn(send).join()).expect("sending does not panic")?;
        let after = run_time(thread)?;
        let frames = received() - received_before;
        let time = after.time.saturating_sub(before.time);
        let turns = after.turns - before.turns;
        ensure!(
            frames >= RING * turns * 9 / 10,
            "{frames} frames in {turns} turns: the ring was not full"
        );
        Ok(Taken {
            frames,
            millions_a_second: frames as f64 / time.as_secs_f64() / 1e6,
        })
    }
}

/// GRO gives veth a receive ring even without an XDP program, as nftables needs.
fn give_a_thread(host: &Host, interface: &str) -> Result<()> {
    host.run(&format!("ethtool -K {interface} gro on"));
    host.run("mkdir sys");
    host.run("mount -t sysfs sys sys");
    let switch = host.path(&format!("sys/class/net/{interface}/threaded"));
    Ok(fs::write(switch, "1")?)
}

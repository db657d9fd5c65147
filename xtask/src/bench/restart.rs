//! Take-overs with 10,000 VIPs.

use std::{
    net::UdpSocket,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use felis_lab::{Felis, Site, TIMEOUT, wait_until};

use super::{
    Report,
    bfd_tap::BFD,
    daemon::milliseconds,
    servers::{self, HTTP, vips},
    threads,
};

const VIPS: u32 = 10_000;
const MEASURE: &str = "A take-over with 10,000 VIPs";

pub fn run(binary: &Path, report: &mut Report) {
    eprintln!("Take-overs");
    let site = Site::new();
    let _servers = servers::start(&site);
    let bird = site.bird();
    let vips = vips(0..VIPS, &format!("interval = '1m', {HTTP}"), "");
    let mut felis = Felis::start(&site.edge, binary, &format!("{}{BFD}{vips}", Site::HEAD));
    wait_until("the routes", || bird.count("edge") == u64::from(VIPS));
    let poller = Poller::start(&site);

    for _ in 0..15 {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let polling = scope.spawn(|| poller.longest_wait(&is_over));
            let started = Instant::now();
            felis.take_over();
            report.add(MEASURE, "ms", "the whole", milliseconds(started.elapsed()));

            is_over.store(true, Relaxed);
            let wait = polling.join().expect("felis answers");
            report.add(MEASURE, "ms", "routing unattended", milliseconds(wait));
        });
    }
    assert_eq!(bird.changes("edge"), (VIPS.into(), 0));
}

/// A BFD peer that polls without rest. The routing thread answers each poll at once, so the longest
/// wait is how long neither daemon's ran.
struct Poller {
    socket: UdpSocket,
    poll: Vec<u8>,
}

impl Poller {
    fn start(site: &Site) -> Self {
        /// Version 1, Init, the poll bit, a multiplier of 3, and 24 bytes.
        const HEADER: u32 = 0x20a0_0318;

        let socket = site
            .router
            .enter(|| UdpSocket::bind("192.0.2.1:3784"))
            .expect("a free port");
        socket.set_ttl(255).expect("a socket option");
        socket.set_read_timeout(Some(TIMEOUT)).expect("a timeout");

        let mut packet = [0; 24];
        socket.recv(&mut packet).expect("felis speaks first");
        let theirs = u32::from_be_bytes(packet.as_chunks().0[1]);
        let poll = [HEADER, 7, theirs, 10_000_000, 100_000, 0]
            .map(u32::to_be_bytes)
            .concat();
        Self { socket, poll }
    }

    fn longest_wait(&self, is_over: &AtomicBool) -> Duration {
        const FINAL: u8 = 0x10;

        threads::make_real_time(rustix::thread::gettid()).expect("root may");
        let mut longest = Duration::ZERO;
        while !is_over.load(Relaxed) {
            let asked = Instant::now();
            self.socket
                .send_to(&self.poll, "192.0.2.2:3784")
                .expect("a route");
            let mut reply = [0; 24];
            while reply[1] & FINAL == 0 {
                self.socket.recv(&mut reply).expect("an answer");
            }
            longest = longest.max(asked.elapsed());
            std::thread::sleep(Duration::from_micros(500));
        }
        longest
    }
}

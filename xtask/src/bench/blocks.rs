//! How soon `felis block` takes effect, beside few blocks and beside the most.

use std::{
    fs::File,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{Felis, Finished, RawSocket, Site, frame::datagram};

use super::{Report, daemon::milliseconds};

const VIP: &str = "198.51.100.1";
const ROUNDS: u8 = 15;

pub fn run(binary: &Path, report: &mut Report) {
    eprintln!("Blocks");
    let site = Site::new();
    site.edge.run(&format!("ip address add {VIP} dev lo"));
    site.edge.run("ip route add default via 192.0.2.1");
    let file = format!("{}{}", Site::HEAD, Site::constant_vip("v", VIP));
    for round in 0..ROUNDS {
        let felis = Felis::start(&site.edge, binary, &file);
        felis.wait_for_state("v", "announced");
        time_one(&site, &felis, round, "A node's first block", report);
        felis
            .cli(&format!("unblock 203.0.113.{round}"))
            .expect(0, "lifted");
    }

    let felis = Felis::start(&site.edge, binary, &file);
    felis.wait_for_state("v", "announced");
    for (measure, lengths) in [
        ("A block beside 100,000", 32..=32),
        ("A block beside 100,000, /20 to /32", 20..=32),
    ] {
        let lines = (0..99_900_u32)
            .zip(lengths.cycle())
            .map(|(number, length)| {
                format!(
                    "{}/{length}\n",
                    Ipv4Addr::from_bits(0x1000_0000 + (number << 13))
                )
            });
        let list = site.edge.write("list", lines.collect::<String>());
        let send_list = |words| {
            let input = File::open(&list).expect("it was just written");
            Finished::of(felis.command(words).stdin(input)).expect(0, "");
        };
        let started = Instant::now();
        send_list("block -");
        report.add(
            measure,
            "ms",
            "loading those",
            milliseconds(started.elapsed()),
        );
        for round in 0..ROUNDS {
            time_one(&site, &felis, round, measure, report);
            felis
                .cli(&format!("unblock 203.0.113.{round}"))
                .expect(0, "lifted");
        }
        send_list("unblock -");
    }
}

/// Times from the start of the command to the last packet that reaches a socket.
fn time_one(site: &Site, felis: &Felis, host: u8, measure: &str, report: &mut Report) {
    let (source, vip): (IpAddr, IpAddr) =
        ([203, 0, 113, host].into(), VIP.parse().expect("an address"));
    let sink = site
        .edge
        .enter(|| UdpSocket::bind((vip, 9)))
        .expect("a free port");
    sink.set_nonblocking(true).expect("a socket option");
    let sender = RawSocket::open(&site.router, vip);
    let packet = datagram((source, 9).into(), (vip, 9).into(), &[]);

    let mut command = felis.command(&format!("block {source}"));
    let started = Instant::now();
    let running = std::thread::spawn(move || Finished::of(&mut command));
    let mut last_arrival = None;
    while !running.is_finished() {
        sender.send(&packet);
        std::thread::sleep(Duration::from_micros(200));
        while sink.recv(&mut [0]).is_ok() {
            last_arrival = Some(started.elapsed());
        }
    }
    report.add(
        measure,
        "ms",
        "the command",
        milliseconds(started.elapsed()),
    );
    running.join().expect("it ran").expect(0, "blocked");
    let last_arrival = last_arrival.expect("packets passed before the block");
    report.add(measure, "ms", "the last packet", milliseconds(last_arrival));
}

//! `filter.per_source_pps`.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Instant,
};

use felis_ebpf::{
    rate::{BUCKETS, Bucket, Rate},
    transport::Transport,
};
use felis_lab::{
    Site,
    frame::{UDP, frame, test_run},
};

use super::{DROP, PASS, install, load};

/// The program's own code on a clock of ours, since no test can send this fast.
#[test]
fn spoofed_sources_harm_no_good_one() {
    const SECOND: u64 = 1_000_000_000;
    const FLOOD: u32 = 2_000_000;
    let template = Transport::at(
        &frame(&[], [198, 51, 100, 1].into(), UDP, &[0; 8], 64)[..],
        14,
    )
    .unwrap();
    // The second begins just before the time comes round.
    for (limit, burst, start) in [(100, 10, SECOND), (5000, 1, (1 << 48) - SECOND / 2)] {
        let rate = Rate::new(limit, burst, 7, true);
        let buckets: Vec<_> = (0..BUCKETS).map(|_| Bucket::default()).collect();
        let admits = |source: u32, now| {
            let source = IpAddr::from(Ipv4Addr::from_bits(source)).into();
            let key = rate.key(&Transport { source, ..template }, 0);
            rate.admits(key, &buckets[key.bucket() as usize], now)
        };

        let mut heavy = 0;
        for nth in 0..FLOOD {
            let now = start + u64::from(nth) * SECOND / u64::from(FLOOD);
            admits(10 + nth % 1_000_000, now);
            heavy += u32::from(nth % 10 == 0 && admits(1, now));
            assert!(nth % (FLOOD / limit * 10 / 9) != 0 || admits(2, now));
        }
        assert!(
            heavy.abs_diff(limit + burst) <= limit / 50,
            "{heavy} of {limit}"
        );
    }
}

#[test]
fn all_cpus_together_hold_a_source_to_its_rate() {
    const LIMIT: f64 = 20_000.0;
    const BURST: f64 = 4000.0;
    let mut filter = load();
    let keys = format!("filter = {{ per_source_pps = {LIMIT}, burst = {BURST} }}");
    install(
        &mut filter,
        &(Site::constant_vip("v", "198.51.100.1") + &keys),
    );
    let frame = frame(&[], [198, 51, 100, 1].into(), UDP, &[0; 8], 64);

    let started = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while started.elapsed().as_secs() < 3 {
                    test_run(&*filter.objects.program, &frame, 20_000);
                }
            });
        }
    });
    let allowed = BURST + LIMIT * started.elapsed().as_secs_f64();
    let passed = filter.meter.read().unwrap().grand_total().passed_packets as f64;
    assert!(
        (0.8..1.02).contains(&(passed / allowed)),
        "{passed} of {allowed}"
    );
}

#[test]
fn allowance_per_source() {
    let mut filter = load();
    let keys = "filter = { per_source_pps = 1, burst = 30 }\n";
    let vips = [
        ("a", "198.51.100.1 198.51.100.2"),
        ("b", "198.51.100.3 2001:db8:f::3"),
        ("c", "198.51.100.4"),
    ];
    let vips = vips
        .map(|(name, prefixes)| Site::constant_vip(name, prefixes) + keys)
        .concat();
    install(&mut filter, &vips);

    // One byte of the source is changed. Returns whether 30 packets all pass.
    let is_fresh = |filter: &felis::dataplane::xdp::Filter, to: &str, byte: usize| {
        let mut frame = frame(&[], to.parse().unwrap(), UDP, &[0; 8], 80);
        frame[byte] ^= 1;
        let is_fresh = test_run(&*filter.objects.program, &frame, 30).0 == PASS;
        assert_eq!(test_run(&*filter.objects.program, &frame, 100).0, DROP);
        is_fresh
    };
    for (to, byte, expected) in [
        ("198.51.100.1", 0, true),
        ("198.51.100.2", 0, false),
        ("198.51.100.2", 29, true),
        ("198.51.100.3", 0, true),
        ("198.51.100.4", 0, true),
        ("2001:db8:f::3", 0, true),
        ("2001:db8:f::3", 30, false),
        ("2001:db8:f::3", 29, true),
    ] {
        assert_eq!(is_fresh(&filter, to, byte), expected, "{to} {byte}");
    }

    install(
        &mut filter,
        &(vips + &Site::constant_vip("d", "198.51.100.5")),
    );
    assert!(
        !is_fresh(&filter, "198.51.100.1", 0),
        "a reload forgives nothing"
    );
}

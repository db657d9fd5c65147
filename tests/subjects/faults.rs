//! The promises of `docs/architecture.md`, when things go wrong.

use std::{
    io::Read,
    os::unix::net::UnixDatagram,
    process::Stdio,
    time::{Duration, Instant},
};

use felis_lab::{Felis, Flow, Process, Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, start};

const WEB: &str = "198.51.100.10";

fn web() -> String {
    format!("{HEAD}{}", Site::vip("web", WEB))
}

#[test]
fn kill_at_any_moment() {
    let site = Site::new();
    let bird = site.bird();
    let mut random = fastrand::Rng::with_seed(1);
    let _flow = Flow::start(&site.router, WEB, Duration::from_millis(1));
    let config = |round: u32| {
        format!(
            "{}manage_address = true\n{}",
            web(),
            Site::constant_vip("churn", &Site::address(round).to_string())
        )
    };
    start(&site, &config(0))
        .cli("drain web")
        .expect(0, "drained");
    for round in 0..24 {
        let process = Process::start(
            Felis::run_command(&site.edge, binary()),
            site.edge.path("felis.log"),
        );
        let (mut process, _command) = if round % 2 == 0 {
            (process, None)
        } else {
            let felis = Felis::adopt(&site.edge, binary(), process);
            assert_eq!(
                bird.wait_for_route("edge", "198.51.100.10/32").communities,
                "(65535,0)"
            );
            Felis::configure(&site.edge, &config(round));
            let command = felis.command(["reload", "drain", "undrain"][round as usize % 3]);
            (
                felis.process,
                Some(Process::start(command, site.edge.path("command.log"))),
            )
        };
        // Not a wait for anything: this is the random moment.
        std::thread::sleep(Duration::from_micros(
            random.u64(..if round % 2 == 0 { 90_000 } else { 40_000 }),
        ));
        assert!(process.exited().is_none());
        process.signal(Signal::KILL);
        process.wait();
        wait_until("the routes and the filter to go", || {
            bird.count("edge") == 0 && !site.edge.has_xdp("eth0")
        });
    }
}

#[test]
fn stuck_engine_loses_routes() {
    let site = Site::new();
    let bird = site.bird();
    let systemd = UnixDatagram::bind(site.edge.path("notify")).unwrap();
    Felis::configure(&site.edge, &web());
    let mut command = Felis::run_command(&site.edge, binary());
    command.env("NOTIFY_SOCKET", site.edge.path("notify"));
    let felis = Felis::launch(&site.edge, binary(), command);
    let (forward, heard) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut message = [0; 512];
        while systemd.recv(&mut message).is_ok_and(|length| {
            forward
                .send(String::from_utf8_lossy(&message[..length]).into_owned())
                .is_ok()
        }) {}
    });
    let expect = |words: &str| {
        wait_until(words, || {
            heard.try_iter().any(|message| message.contains(words))
        });
    };
    expect("STATUS=VIPs: 1 announced, 0 pessimized, 0 withdrawn; neighbors: 1 of 1 established");
    felis.cli("reload").expect(0, "unchanged");
    expect("RELOADING=1");
    expect("READY=1");

    let frozen = felis.process.freeze_thread("felis-engine");
    wait_eq(|| felis.http("GET /healthz").status, 503);
    felis
        .cli("healthcheck --live")
        .expect(1, "the engine has been stuck for 1");
    heard.try_iter().count();
    wait_eq(|| bird.count("edge"), 0);
    assert!(
        heard
            .recv_timeout(Duration::from_secs(1))
            .ok()
            .is_none_or(|message| !message.contains("WATCHDOG"))
    );
    drop(frozen);
    wait_eq(|| bird.count("edge"), 1);
    expect("WATCHDOG=1");
    felis.process.signal(Signal::TERM);
    expect("STOPPING=1");
}

#[test]
fn a_stuck_bgp_thread_fails_healthz() {
    let site = Site::new();
    let felis = start(&site, &web());
    let _frozen = felis.process.freeze_thread("felis-routing");
    wait_eq(|| felis.http("GET /healthz").status, 503);
    assert_has(
        felis.http("GET /healthz").body,
        "the BGP thread has been stuck",
    );
}

#[test]
fn stuck_probes_lose_routes() {
    let site = Site::new();
    let bird = site.bird();
    let felis = start(&site, &web());
    wait_eq(|| bird.count("edge"), 1);

    let frozen = felis.process.freeze_thread("felis-probes");
    felis.cli("drain").expect(0, "drained");
    wait_eq(|| bird.changes("edge"), (2, 1));
    wait_eq(|| felis.http("GET /healthz").status, 503);
    assert_has(
        felis.http("GET /healthz").body,
        "the probe scheduler has been stuck",
    );

    drop(frozen);
    wait_eq(|| bird.count("edge"), 1);
}

#[test]
fn pause_causes_no_false_verdict() {
    let site = Site::new();
    let check = "interval = '2s', timeout = '1s', fall = 1";
    let vips: String = (0..100)
        .map(|n| Site::vip_with(&format!("v{n}"), &Site::address(n).to_string(), check, ""))
        .collect();
    // This one is always in the middle of a probe.
    let _slow = felis_lab::Service::custom(&site.edge, 81, |mut stream| {
        assert!(stream.read(&mut [0; 512]).is_ok_and(|length| length > 0));
        std::thread::sleep(Duration::from_millis(900));
        std::io::Write::write_all(&mut stream, b"HTTP/1.1 200 OK\r\n").ok();
        std::thread::sleep(Duration::from_millis(300));
        std::io::Write::write_all(&mut stream, b"\r\n").ok();
    });
    let slow = Site::vip_with(
        "slow",
        WEB,
        "interval = '2s', timeout = '1.9s', fall = 1",
        "",
    )
    .replace("url =", "port = 81, url =");
    let felis = start(&site, &format!("{HEAD}{vips}{slow}"));
    wait_eq(
        || felis.metric(r#"felis_vips{state="announced"}"#),
        Some(101.0),
    );
    felis.process.signal(Signal::STOP);
    // The fault itself: longer than every interval.
    std::thread::sleep(Duration::from_secs(3));
    let resumed = Instant::now();
    felis.process.signal(Signal::CONT);

    let since = || {
        site.service
            .requests("/v")
            .into_iter()
            .filter(|at| *at > resumed)
            .collect::<Vec<_>>()
    };
    wait_until("a round of probes", || since().len() >= 100);
    assert!(
        since()[70] - since()[0] > Duration::from_millis(500),
        "the probes came all at once"
    );
    assert_eq!(felis.metric("felis_vip_transitions_total"), Some(101.0));
}

#[test]
fn flap_or_clock_step_changes_no_verdict() {
    let site = Site::new();
    let bird = site.bird();
    Felis::configure(&site.edge, &format!("bgp.hold_time = '3s'\n{}", web()));
    let offset = site.edge.write("clock", "+0");
    let library = format!(
        "/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1",
        std::env::consts::ARCH
    );
    let mut command = Felis::run_command(&site.edge, binary());
    command
        .env("LD_PRELOAD", library)
        .env("FAKETIME_TIMESTAMP_FILE", offset)
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let felis = Felis::launch(&site.edge, binary(), command);
    wait_eq(|| bird.count("edge"), 1);
    let year = || {
        felis.status()["started_at"].as_str().unwrap()[..4]
            .parse::<i32>()
            .unwrap()
    };
    let now = year();
    for (step, years) in [("+3y", 3), ("-5y", -5)] {
        site.edge.write("clock", step);
        wait_until("the step to be seen", || (year() - now - years).abs() <= 1);
        felis.wait_for_probes("web", 6);
    }
    assert_eq!(bird.changes("edge"), (1, 0));
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));

    site.router.run("ip link set eth0 down");
    wait_eq(|| felis.metric("felis_bgp_session_up"), Some(0.0));
    site.router.run("ip link set eth0 up");
    wait_eq(|| bird.count("edge"), 1);
    assert!(felis.metric("felis_vip_transitions_total") == Some(1.0) && site.edge.has_xdp("eth0"));
}

#[test]
fn blocked_log_stops_no_routing() {
    let site = Site::new();
    let bird = site.bird();
    let (unread, blocked) = std::io::pipe().unwrap();
    let closed = std::io::pipe().unwrap().1;
    let chatty = Site::constant_vip(&"x".repeat(128), "198.51.100.11")
        .replace("'always'", "'always', interval = '10ms', timeout = '9ms'");
    Felis::configure(
        &site.edge,
        &format!("logging.level = 'debug'\n{}{chatty}", web()),
    );
    for output in [
        Stdio::from(blocked),
        closed.into(),
        std::fs::File::create("/dev/full").unwrap().into(),
    ] {
        let mut command = Felis::run_command(&site.edge, binary());
        command.stdout(output).stderr(Stdio::null());
        let mut felis = Felis::adopt(
            &site.edge,
            binary(),
            Process::start_as_is(command, site.edge.path("none")),
        );
        // More than a pipe holds.
        felis.wait_for_probes(&"x".repeat(128), 300);
        site.service.fail("/web");
        wait_eq(|| bird.count("edge"), 1);
        site.service.mend("/web");
        wait_eq(|| bird.count("edge"), 2);
        felis.process.signal(Signal::TERM);
        assert!(felis.process.wait().success());
    }
    drop(unread);
}

#[test]
fn unmade_probe_is_no_failure() {
    let site = Site::new();
    let bird = site.bird();
    let felis = start(&site, &format!("{HEAD}{}", crate::patient_vip("web", WEB)));
    wait_eq(|| bird.count("edge"), 1);
    let check = || {
        serde_json::from_str::<serde_json::Value>(&felis.cli("status --format json").text).unwrap()
            ["vips"][0]["checks"][0]
            .clone()
    };

    site.edge
        .sysctl("ipv4/ip_local_reserved_ports", "1024-65535");
    wait_eq(
        || check()["last_detail"].clone(),
        "not probed: cannot connect to 127.0.0.1:80: no local port or address is free",
    );
    site.edge.sysctl("ipv4/ip_local_reserved_ports", "\n");
    wait_eq(|| check()["last_result"].clone(), "pass");

    let requests = site.service.requests("/web").len();
    let mut events = Process::start(
        felis.command("events --follow"),
        site.edge.path("events.log"),
    );
    events.wait_for_log("announced");
    site.edge
        .run(&format!("prlimit --pid {} --nofile=1:", felis.process.id()));
    // The bound on a verdict without evidence is 30 s, which is also the lab's timeout.
    let deadline = Instant::now() + Duration::from_secs(20);
    wait_until("twenty seconds without a verdict", || {
        bird.count("edge") == 0 || Instant::now() > deadline
    });
    assert_eq!(bird.count("edge"), 1);
    events.wait_for_log(
        "check http has no verdict: not probed: cannot connect to 127.0.0.1:80: \
         too many open files",
    );
    wait_eq(|| bird.count("edge"), 0);
    site.edge.run(&format!(
        "prlimit --pid {} --nofile=4096:",
        felis.process.id()
    ));
    wait_eq(|| bird.count("edge"), 1);
    assert!(site.service.requests("/web").len() > requests && events.exited().is_none());
    assert_eq!(
        felis.metric(r#"felis_check_total{vip="web",check="http",result="fail"}"#),
        Some(0.0)
    );
}

#[test]
fn hanging_services_block_no_check() {
    let site = Site::new();
    site.router.write(
        "hole.nft",
        "table ip t { chain c { type filter hook input priority 0; tcp dport 81 drop; }; }",
    );
    site.router.run("nft -f hole.nft");

    let hanging = |n| {
        let check = "type = 'tcp', interval = '2m', timeout = '1m', \
                     tcp = { host = '192.0.2.1', port = 81 }";
        format!(
            "[[vips]]\nname = 'v{n}'\nprefix = '{}'\ncheck = {{ {check} }}\n",
            Site::address(n)
        )
    };
    Felis::configure(
        &site.edge,
        &(web() + &(0..5000).map(hanging).collect::<String>()),
    );

    // It raises the usual soft limit by itself.
    let mut command = site.edge.line("prlimit --nofile=1024:8192");
    command
        .arg(binary())
        .args(["run", "--config", "felis.toml"]);
    let bird = site.bird();
    let felis = Felis::launch(&site.edge, binary(), command);
    wait_until("all to hang", || felis.process.usage().descriptors > 5000);

    let before = site.service.requests("/web").len();
    wait_until("more probes", || {
        site.service.requests("/web").len() > before + 10
    });
    site.service.fail("/web");
    wait_eq(|| bird.changes("edge"), (1, 1));
    assert!(
        felis.process.usage().descriptors > 5000,
        "they were hanging all the while"
    );
}

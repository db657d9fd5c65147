//! Nothing slow is in the way: floods, many neighbors, and a felis that is late.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{Mutex, mpsc},
    time::Duration,
};

use felis_lab::{Crowd, Flow, Service, Site, TIMEOUT, wait_eq, wait_until};

use crate::{HEAD, assert_has, bfd, start};

#[test]
fn strangers_never_wake_routing() {
    let site = Site::new();
    for (ours, theirs, vip, stranger) in [
        ("192.0.2.2", "192.0.2.1", "198.51.100.10", "192.0.2.9"),
        (
            "2001:db8::2",
            "2001:db8::1",
            "2001:db8:f::10",
            "2001:db8::9",
        ),
    ] {
        let bird = bfd::router(&site, ours, 300);
        let head = HEAD.replace("address = '192.0.2.1'", &format!("address = '{theirs}'"));
        let felis = start(
            &site,
            &format!(
                "{head}{}{}manage_address = true",
                bfd::bfd(300),
                Site::constant_vip("web", vip)
            ),
        );
        bfd::wait_until_up(&felis, &bird, 0.9);

        // From the neighbor's own address, as anybody can claim.
        let before = felis.process.turns("felis-routing");
        let pause = Duration::from_micros(100);
        let flows = [vip, ours].map(|to| Flow::to_port(&site.router, to, 3784, pause));
        wait_until("the flood", || flows.iter().all(|flow| flow.sent() > 5000));
        drop(flows);
        assert!(felis.process.turns("felis-routing") - before < 500);

        site.router.add_to_loopback(stranger);
        let connects = |from: &str, to: &str| {
            let [from, to] =
                [(from, 0), (to, 179)].map(|(ip, port)| SocketAddr::new(ip.parse().unwrap(), port));
            let socket = site
                .router
                .enter(|| {
                    socket2::Socket::new(
                        socket2::Domain::for_address(to),
                        socket2::Type::STREAM,
                        None,
                    )
                })
                .unwrap();
            socket.bind(&from.into()).unwrap();
            socket
                .connect_timeout(&to.into(), Duration::from_secs(1))
                .is_ok()
        };
        assert_eq!(
            [
                connects(theirs, vip),
                connects(stranger, ours),
                connects(theirs, ours)
            ],
            [false, false, true]
        );
        assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
    }
}

#[test]
fn network_control_marking() {
    let site = Site::new();
    site.edge.write(
        "only.nft",
        "table ip t \
                                 { chain c { type filter hook output priority 0; ip dscp cs6 meta \
                                priority 0:7 accept; oifname eth0 meta l4proto { tcp, udp } drop; \
                                }; }",
    );
    site.edge.run("nft -f only.nft");
    let bird = bfd::router(&site, "192.0.2.2", 300);
    for keys in ["", "passive = true\n"] {
        let felis = start(
            &site,
            &format!(
                "{HEAD}{keys}{}{}",
                bfd::bfd(300),
                Site::constant_vip("web", "198.51.100.10")
            ),
        );
        bfd::wait_until_up(&felis, &bird, 0.9);
        felis.cli("drain").expect(0, "drained");
        felis.process.signal(felis_lab::Signal::TERM);
        wait_eq(|| bird.count("edge"), 0);
    }
}

fn many(count: u32) -> String {
    let prefixes: Vec<_> = (0..count).map(|n| Site::address(n).to_string()).collect();
    Site::constant_vip("many", &prefixes.join(" "))
}

#[test]
fn many_neighbors_share_memory() {
    const ROUTES: u64 = 255 * 10_001;
    let site = Site::new();
    let bird = bfd::router(&site, "192.0.2.2", 300);
    let crowd = Crowd::start(&site, 255, [198, 51, 100, 10].into());
    let vips = many(10_000) + &crate::patient_vip("web", "198.51.100.10");
    let felis = start(
        &site,
        &format!("{HEAD}{}{}{vips}", bfd::bfd(300), crowd.neighbors()),
    );
    bfd::wait_until_up(&felis, &bird, 0.9);
    let times_down_before = bfd::times_down(&felis);
    wait_eq(|| crowd.tally().announced, ROUTES);

    crowd.refresh();
    wait_eq(|| crowd.tally().announced, 2 * ROUTES);
    felis.cli("drain").expect(0, "drained");
    wait_eq(|| crowd.tally().announced, 3 * ROUTES);
    felis.cli("drain --withdraw").expect(0, "drained");
    wait_eq(|| crowd.tally().withdrawn, ROUTES);

    assert_eq!(bfd::times_down(&felis), times_down_before);
    assert!(
        felis.process.usage().heap_bytes < 10 * ROUTES,
        "less than ten bytes a route"
    );
}

#[test]
fn filter_closes_after_withdrawal() {
    let site = Site::new();
    let bird = site.bird();
    let felis = start(
        &site,
        &format!("{HEAD}{}", Site::constant_vip("web", "198.51.100.10")),
    );
    wait_eq(|| bird.count("edge"), 1);

    let frozen = felis.process.freeze_thread("felis-routing");
    felis.cli("drain --withdraw").expect(0, "drained");
    Flow::burst(&site.router, "198.51.100.10", 5, 22);
    wait_eq(|| felis.packets("web"), (5, 0));
    assert_eq!(felis.vip("web")["dropping"], false);

    drop(frozen);
    wait_eq(|| bird.count("edge"), 0);
    wait_eq(|| felis.vip("web")["dropping"].clone(), true);
    Flow::burst(&site.router, "198.51.100.10", 5, 22);
    wait_eq(|| felis.packets("web"), (5, 5));
}

#[test]
fn late_read_reply_counts() {
    let site = Site::new();
    let (requests, requested) = mpsc::channel::<TcpStream>();
    let requests = Mutex::new(requests);
    let _service = Service::custom(&site.edge, 81, move |mut stream| {
        assert!(stream.read(&mut [0; 512]).is_ok());
        requests.lock().unwrap().send(stream).ok();
    });
    let vip = Site::vip_with(
        "web",
        "198.51.100.10",
        "interval = '500ms', timeout = '490ms', fall = 1",
        "",
    );
    let felis = start(
        &site,
        &format!("{HEAD}{}", vip.replace("url =", "port = 81, url =")),
    );

    for _ in 0..3 {
        // The head comes at once. The body comes when felis has read that, long after the timeout.
        let mut stream = requested.recv_timeout(TIMEOUT).unwrap();
        let frozen = felis.process.freeze_thread("felis-probes");
        stream
            .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n")
            .unwrap();
        // The fault itself.
        std::thread::sleep(Duration::from_millis(1100));
        drop(frozen);
        std::thread::sleep(Duration::from_millis(20));
        stream.write_all(b"!").unwrap();
    }
    wait_eq(
        || felis.metric(r#"felis_check_total{vip="web",check="http",result="pass"}"#),
        Some(3.0),
    );
    assert!(felis.metric("felis_check_skipped_total") >= Some(6.0));
    felis
        .cli("status")
        .expect(0, "felis cannot keep up, and probes only");

    // From now on the service really is silent.
    felis.wait_for_state("web", "pessimized");
    assert_has(
        &felis.vip("web")["reason"],
        "timed out after 490ms while waiting for the response",
    );
    felis
        .process
        .wait_for_log("felis probes as often as asked again");
}

#[test]
fn heavy_checks_block_no_cheap_one() {
    let site = Site::new();
    let bird = site.bird();
    let heavy = "[[vips]]\nname = 'heavy'\nprefix = '198.51.100.11'\n\
                 check = { type = 'exec', timeout = '900ms', exec.command = 'true' }";
    let felis = start(
        &site,
        &format!("{HEAD}{}{heavy}", Site::vip("web", "198.51.100.10")),
    );
    wait_eq(|| bird.count("edge"), 2);

    let _frozen = felis.process.freeze_thread("felis-heavy");
    felis.wait_for_probes("web", 5);
    wait_eq(|| bird.count("edge"), 0);
    assert_has(
        felis.http("GET /healthz").body,
        "the probe scheduler has been stuck",
    );
}

#[test]
fn processor_wait_is_not_charged() {
    let site = Site::new();
    let _hog = site.edge.start("hog", "taskset -c 0 sha256sum /dev/zero");
    // Behind the hog, a few milliseconds of work take most of a second.
    let script = "i=0; while [ $i -lt 8000 ]; do i=$((i+1)); done";
    let vip = |name, number, script| {
        format!(
            "[[vips]]\nname = '{name}'\nprefix = '{}'\ncheck = {{ type = 'exec', fall = 1, \
             timeout = '150ms', exec.command = ['taskset', '-c', '0', 'nice', '-n', '{number}', \
             'sh', '-c', '{script}'] }}\n",
            Site::address(number)
        )
    };
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            vip("starved", 19, script),
            vip("spinning", 0, "while :; do :; done")
        ),
    );
    felis.wait_for_state("starved", "announced");
    assert!(felis.vip("starved")["checks"][0]["last_duration_seconds"].as_f64() > Some(0.15));
    wait_eq(
        || felis.vip("spinning")["checks"][0]["last_detail"].clone(),
        "timed out after 150ms while running the command",
    );
}

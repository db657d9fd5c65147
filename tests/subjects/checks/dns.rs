//! `dns`, and the lookup of host names.

use std::net::UdpSocket;

use felis_lab::{Host, Process, Site, wait_eq};

use super::{expect, site};
use crate::{HEAD, start};

pub(super) fn dnsmasq(host: &Host, records: &str) -> Process {
    let usual = "dnsmasq -d --no-resolv --no-hosts --conf-file=/dev/null --local=/example/ \
                 --bind-dynamic --listen-address=127.0.0.1";
    let dnsmasq = host.start("dnsmasq", &format!("{usual} {records}"));
    host.wait_for_port("127.0.0.1:53");
    dnsmasq
}

#[test]
fn dns_against_dnsmasq() {
    let site = site();
    let long = ["x", "y", "z", "w"]
        .map(|letter| format!("--txt-record=long.example,{} ", letter.repeat(250)))
        .concat();
    let _dnsmasq = dnsmasq(
        &site.edge,
        &format!("--listen-address=::1 --host-record=a.example,192.0.2.7 {long}"),
    );
    let liar = site.edge.enter(|| UdpSocket::bind("127.0.0.1:54")).unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        let (length, client) = liar.recv_from(&mut query).unwrap();
        let mut answer = [
            &query[..length],
            &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 192, 0, 2, 7],
        ]
        .concat();
        answer[2] = 0x81;
        answer[7] = 1;
        for wrong in [1, 13] {
            answer[wrong] ^= 2;
            liar.send_to(&answer, client).unwrap();
            answer[wrong] ^= 2;
        }
        query[2] = 0x81;
        query[3] = 2;
        liar.send_to(&query[..length], client).unwrap();
    });

    expect(
        &site.edge,
        "10s",
        &[
            (
                "dns",
                "names = ['a.example', 'A.example.'], resolver = '127.0.0.1'",
                "pass",
            ),
            ("dns", "names = 'a.example', resolver = '[::1]:53'", "pass"),
            ("dns", "names = 'a.example', resolver = 'localhost'", "pass"),
            (
                "dns",
                "names = ['a.example', 'b.example'], resolver = '::1'",
                "fail: b.example. A: NXDOMAIN",
            ),
            (
                "dns",
                "names = ['a.example'], resolver = '::1', query_type = 'aaaa'",
                "fail: a.example. AAAA: NOERROR with no answer",
            ),
            (
                "dns",
                "names = ['long.example'], resolver = '127.0.0.1', query_type = 'TXT'",
                "pass",
            ),
            (
                "dns",
                "names = ['a.example'], resolver = '127.0.0.1:54'",
                "fail: a.example. A: SERVFAIL",
            ),
            (
                "dns",
                "names = ['a.example'], port = 55",
                "fail: cannot query 198.18.0.8:55: connection refused",
            ),
        ],
    );
}

#[test]
fn host_names_are_looked_up_again() {
    let site = site();
    site.edge
        .write("resolv.conf", "nameserver 127.0.0.1\nsearch example\n");
    site.edge.run("mount --bind resolv.conf /etc/resolv.conf");
    let first = dnsmasq(&site.edge, "--host-record=app.example,127.0.0.1");
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}",
            Site::vip("web", "198.51.100.10").replace("127.0.0.1", "app")
        ),
    );
    felis.wait_for_state("web", "announced");
    drop(first);

    let _second = dnsmasq(&site.edge, "--host-record=app.example,2001:db8::1");
    wait_eq(
        || felis.vip("web")["checks"][0]["last_detail"].clone(),
        "cannot connect to [2001:db8::1]:80: connection refused",
    );
}

#[test]
fn lookup_survives_bad_servers() {
    let site = site();
    site.edge.run("ip address add fe80::2/64 dev eth0");
    site.router.run("ip address add fe80::1/64 dev eth0");
    site.edge.write(
        "resolv.conf",
        "nameserver 127.0.0.9\nnameserver fe80::1%eth0\nsearch broken.test example\n",
    );
    site.edge.write("hosts", "127.0.0.1 Listed\n");
    site.edge.run("mount --bind resolv.conf /etc/resolv.conf");
    site.edge.run("mount --bind hosts /etc/hosts");

    // Gives 127.0.0.1 for `app.example`, SERVFAIL under `broken.test`, and NXDOMAIN for the rest.
    let server = site.router.enter(|| UdpSocket::bind("[::]:53")).unwrap();
    server.set_read_timeout(Some(felis_lab::TIMEOUT)).unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = server.recv_from(&mut query) {
            let mut reply = query[..length].to_vec();
            reply[2] |= 0x80;
            if reply.ends_with(b"\x03app\x07example\0\0\x01\0\x01") {
                reply[7] = 1;
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
            } else {
                let is_broken = String::from_utf8_lossy(&reply).contains("broken");
                reply[3] = if is_broken { 2 } else { 3 };
            }
            server.send_to(&reply, client).unwrap();
        }
    });

    expect(
        &site.edge,
        "10s",
        &[
            ("tcp", "port = 80, host = 'app'", "pass"),
            ("tcp", "port = 80, host = 'listed'", "pass"),
            ("tcp", "port = 80, host = 'localhost'", "pass"),
            (
                "tcp",
                "port = 80, host = 'app.'",
                "fail: app. has no address",
            ),
            (
                "tcp",
                "port = 80, host = 'app.broken.test.'",
                "fail: no name server answered",
            ),
        ],
    );
}

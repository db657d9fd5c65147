//! The other types of check.

use std::{
    io::{Read, Write},
    net::{TcpStream, UdpSocket},
};

use felis_lab::{Service, wait_until};

use super::{certificates, expect, site};
use crate::{HEAD, start};

#[test]
fn grpc_against_etcd() {
    let site = site();
    certificates(&site.edge);
    let urls = "http://0.0.0.0:2379,https://0.0.0.0:2381";
    let line = format!(
        "etcd --listen-client-urls {urls} --advertise-client-urls {urls} --cert-file good.pem \
         --key-file key.pem"
    );
    let etcd = site.edge.start("etcd", &line);
    wait_until("etcd", || {
        etcd.log().matches("ready to serve client requests").count() == 2
    });
    expect(
        &site.edge,
        "10s",
        &[
            ("grpc", "port = 2379", "pass: SERVING"),
            (
                "grpc",
                "port = 2379, host = '::1', metadata = { x-probe = 'felis' }",
                "pass",
            ),
            (
                "grpc",
                "port = 2381, tls = true, tls_ca_cert = 'ca.pem', tls_server_name = 'web.example'",
                "pass",
            ),
            (
                "grpc",
                "port = 2379, service = 'shop'",
                "fail: code NOT_FOUND (unknown service), expected OK",
            ),
            (
                "grpc",
                "port = 2379, method = 'etcdserverpb.Maintenance/Status'",
                "pass: code OK",
            ),
            (
                "grpc",
                "port = 2379, method = '/etcdserverpb.KV/Range'",
                "fail: code INVALID_ARGUMENT",
            ),
            (
                "grpc",
                "port = 2379, method = 'etcdserverpb.KV/Range', ok_codes = ['OK', \
                 'INVALID_ARGUMENT']",
                "pass",
            ),
            (
                "grpc",
                "port = 80, method = 'a.B/C', ok_codes = ['Unknown', 'Unavailable', 'Internal', \
                 'Canceled']",
                "fail: no ",
            ),
        ],
    );
}

#[test]
fn malformed_grpc_details_are_ignored() {
    let site = site();
    let servers = "default_type application/grpc;
        server { listen 81 http2; add_header grpc-status 8; add_header grpc-status-details-bin !; return 200 ''; }
        server { listen 82 http2; add_trailer grpc-status 8; add_trailer grpc-status-details-bin !; return 200 ''; }";
    let _nginx = felis_lab::nginx(&site.edge, servers, "127.0.0.1:82");
    let cases =
        ["port = 81", "port = 82"].map(|keys| ("grpc", keys, "fail: code RESOURCE_EXHAUSTED"));
    expect(&site.edge, "10s", &cases);
}

#[test]
fn simple_check_types() {
    let site = site();
    let _udp = site
        .edge
        .enter(|| ["0.0.0.0:514", "[::1]:515"].map(|address| UdpSocket::bind(address).unwrap()));
    let only_ipv6 = site
        .edge
        .enter(|| socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::STREAM, None))
        .unwrap();
    let any = "[::]:82".parse::<std::net::SocketAddr>().unwrap();
    only_ipv6
        .set_only_v6(true)
        .and(only_ipv6.bind(&any.into()))
        .and(only_ipv6.listen(1))
        .unwrap();

    let _there = site
        .router
        .enter(|| UdpSocket::bind("0.0.0.0:700"))
        .unwrap();
    let process = site.router.start("sleep", "sleep 600");
    site.router.write(
        "half.nft",
        "table ip t \
                                   { chain c { type filter hook input priority 0; ip saddr \
                                192.0.2.3 icmp sequence { 1, 3 } drop; }; }",
    );
    site.router.run("nft -f half.nft");
    site.edge.run("ip address add 192.0.2.3/24 dev eth0");

    let lossy = "dst_ip = '192.0.2.1', src_ip = '192.0.2.3', count = 4, interval = '10ms'";
    for groups in ["1 0", "0 0"] {
        site.edge.sysctl("ipv4/ping_group_range", groups);
        expect(
            &site.edge,
            "1s",
            &[
                ("tcp", "port = 80", "pass"),
                ("tcp", "port = 80, host = '2001:db8::2'", "pass"),
                (
                    "tcp",
                    "port = 80, host = '192.0.2.99'",
                    "fail: timed out after 1s while connecting",
                ),
                ("udp", "port = 514, payload = 'hello'", "pass: not refused"),
                (
                    "udp",
                    "port = 515, host = '::1', payload = [0, 255]",
                    "pass",
                ),
                (
                    "udp",
                    "port = 516, host = '2001:db8::1'",
                    "fail: port unreachable at [2001:db8::1]:516",
                ),
                (
                    "udp",
                    "port = 514, require_reply = true",
                    "fail: timed out after 1s while waiting for a reply",
                ),
                (
                    "ping",
                    "dst_ip = '192.0.2.1', count = 3",
                    "pass: 3 of 3 replies",
                ),
                ("ping", "dst_ip = '2001:db8::1', privileged = true", "pass"),
                ("ping", "", "pass"),
                (
                    "ping",
                    lossy,
                    "fail: 2 of 4 replies from 192.0.2.1: 50% loss, 0% allowed",
                ),
                ("ping", &format!("{lossy}, max_loss_ratio = 0.5"), "pass"),
                (
                    "listen",
                    "proto = 'tcp', port = 80",
                    "pass: bound to [::]:80",
                ),
                (
                    "listen",
                    "proto = 'tcp', port = 82",
                    "fail: no TCP socket is bound to 198.18.0.14:82",
                ),
                ("listen", "proto = 'tcp', port = 82, host = '::1'", "pass"),
                (
                    "listen",
                    "proto = 'UDP', port = 514",
                    "pass: bound to 0.0.0.0:514",
                ),
                ("listen", "proto = 'udp', port = 514, host = '::1'", "fail"),
                ("listen", "proto = 'udp', port = 515, host = '::1'", "pass"),
                (
                    "listen",
                    &format!("proto = 'udp', port = 700, netns_pid = {}", process.id()),
                    "pass",
                ),
                ("always", "", "pass"),
            ],
        );
    }
}

#[test]
fn rcon_login() {
    fn send(stream: &mut TcpStream, id: i32, kind: i32, body: &str) {
        let head = [i32::try_from(body.len()).unwrap() + 10, id, kind]
            .map(i32::to_le_bytes)
            .concat();
        stream
            .write_all(&[&head, body.as_bytes(), &[0, 0]].concat())
            .ok();
    }

    let site = site();
    let _server = Service::custom(&site.edge, 25575, |mut stream| {
        let mut head = [0; 12];
        while stream.read_exact(&mut head).is_ok() {
            let id = i32::from(head[4]);
            let mut body = vec![0; usize::from(head[0]) - 8];
            stream.read_exact(&mut body).unwrap();
            if head[8] == 3 {
                send(&mut stream, id, 0, "");
                send(
                    &mut stream,
                    if body == b"s3cret\0\0" { id } else { -1 },
                    2,
                    "",
                );
            } else {
                send(
                    &mut stream,
                    id,
                    0,
                    &"x".repeat(if body == b"long\0\0" { 4096 } else { 0 }),
                );
                send(&mut stream, id, 0, "There are 3 players");
            }
        }
    });

    expect(
        &site.edge,
        "10s",
        &[
            ("rcon", "password = '%{SECRET}'", "pass: logged in"),
            (
                "rcon",
                "password = 'wrong', host = '::1'",
                "fail: the server refused the password",
            ),
            (
                "rcon",
                "password = 's3cret', command = 'long', response_regex = '\\d players'",
                "pass",
            ),
            (
                "rcon",
                "password = 's3cret', command = 'list', response_regex = 'online'",
                "fail: the reply does not match",
            ),
        ],
    );
}

#[test]
fn exec_is_isolated() {
    let site = site();
    let sh = |script: &str| format!("command = ['sh', '-c', '''{script}''']");
    expect(
        &site.edge,
        "3s",
        &[
            ("exec", "command = ['echo', '$HOME; *']", "pass: $HOME; *"),
            (
                "exec",
                &sh("echo first; printf 'last \\033[2J\\n\\n' >&2; exit 3"),
                "fail: exit status 3: last \\u{1b}[2J",
            ),
            (
                "exec",
                &sh("echo $FELIS_VIP $FELIS_PREFIXES :$SECRET:"),
                "pass: 002 198.18.0.3/32 ::",
            ),
            (
                "exec",
                &sh(
                    "echo $(grep -E 'Cap(Eff|Prm|Amb)' /proc/$$/status | cut -f2 | sort -u) $(ls \
                     /proc/self/fd)",
                ),
                "pass: 0000000000000000 0 1 2 3",
            ),
            (
                "exec",
                "command = 'yes'",
                "fail: the output is past the limit of 1 MiB",
            ),
            (
                "exec",
                &sh("setsid sleep 600 & echo $! > orphan; kill -9 $$"),
                "fail: killed by signal 9",
            ),
            (
                "exec",
                &sh("timeout 600 sh -c 'echo $$ > child; exec sleep 600'; true"),
                "fail: timed out after 3s while running the command",
            ),
        ],
    );
    let is_gone = |file| {
        let id = std::fs::read_to_string(site.edge.path(file)).unwrap();
        std::fs::read_to_string(format!("/proc/{}/cmdline", id.trim()))
            .unwrap_or_default()
            .is_empty()
    };
    wait_until("the process groups to die", || {
        is_gone("orphan") && is_gone("child")
    });

    let check = |script| {
        format!(
            "{{ name = '{}', type = 'exec', interval = '300ms', timeout = '250ms', \
             exec = {{ {} }} }}",
            str::len(script),
            sh(script)
        )
    };
    let checks = [
        check("timeout 600 sleep 600; true"),
        check("cat /proc/$PPID/environ"),
    ]
    .join(", ");
    let felis = start(
        &site,
        &format!("{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\nchecks = [{checks}]"),
    );
    felis.wait_for_probes("web", 16);
    wait_until("no children, living or dead, but the latest", || {
        // The daemon, two helpers, and one command of three processes.
        felis.process.family().len() <= 6
    });
    wait_until("the daemon's environment to be refused", || {
        felis.vip("web")["checks"]
            .to_string()
            .contains("Permission denied")
    });
}

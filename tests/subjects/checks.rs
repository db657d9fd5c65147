//! Every type of check, against real servers, through `felis check` and the daemon.

use std::{
    fmt::Write as _,
    io::{Read, Write},
    net::{TcpStream, UdpSocket},
    time::Duration,
};

use felis_lab::{Felis, Host, Process, Ran, Service, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, cli, start};

/// Runs checks once. Each case is a type, its table's keys, and the start of "result: detail".
#[track_caller]
fn expect(host: &Host, timeout: &str, cases: &[(&str, &str, &str)]) {
    let mut config = HEAD.to_owned();
    for (number, (kind, keys, _)) in (0..).zip(cases) {
        let check = format!("type = '{kind}', interval = '1m', timeout = '{timeout}', {kind} = {{ {keys} }}");
        writeln!(config, "[[vips]]\nname = '{number:03}'\nprefix = '{}'\ncheck = {{ {check} }}", Site::address(number))
            .unwrap();
    }
    Felis::configure(host, &config);
    let mut command = host.command(binary());
    command
        .args(["check", "--config", "felis.toml", "--format", "json"])
        .env("SECRET", "s3cret")
        .env("http_proxy", "http://127.0.0.1:1");
    let ran = Ran::of(&mut command);
    let report: serde_json::Value = serde_json::from_str(&ran.text).unwrap_or_else(|_| panic!("{}", ran.text));
    let mut wrong = String::new();
    for (vip, (kind, keys, expected)) in report["vips"].as_array().unwrap().iter().zip(cases) {
        let found = format!(
            "{}: {}",
            vip["checks"][0]["result"].as_str().unwrap(),
            vip["checks"][0]["detail"].as_str().unwrap()
        );
        if !found.starts_with(expected) {
            writeln!(wrong, "{kind} {{ {keys} }}\n  expected {expected}\n  found    {found}").unwrap();
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
    assert_eq!(ran.code == 0, cases.iter().all(|case| case.2.starts_with("pass")));
}

/// A site whose edge has all the VIPs' addresses.
fn site() -> Site {
    let site = Site::new();
    site.edge.run("ip route add local 198.18.0.0/15 dev lo");
    site
}

/// A CA, and from it `good.pem` and `expired.pem` for web.example; and the self-signed `own.pem`.
fn certificates(host: &Host) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let name = "-subj /CN=web.example -addext subjectAltName=DNS:web.example";
    host.run(&format!("openssl req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=lab"));
    host.run(&format!("openssl req {key} -keyout key.pem -out request.pem {name}"));
    host.run(&format!("openssl req -x509 -key key.pem -out own.pem {name}"));
    host.write("index.txt", "");
    host.write("ca.cnf", "[ca]\ndefault_ca=c\n[c]\ndatabase=index.txt\nunique_subject=no\nrand_serial=yes\npolicy=p\ncopy_extensions=copy\n[p]\nCN=supplied\n");
    for (file, until) in [("good", "20991231000000Z"), ("expired", "20200102030405Z")] {
        let signing =
            "ca -batch -notext -config ca.cnf -md sha256 -outdir . -cert ca.pem -keyfile ca.key -in request.pem";
        host.run(&format!("openssl {signing} -startdate 20200101000000Z -enddate {until} -out {file}.pem"));
    }
}

fn nginx(host: &Host) -> Process {
    certificates(host);
    let tls = |port, file| format!("server {{ listen {port} ssl; ssl_certificate {file}.pem; return 200 tls; }}");
    let servers = [tls(444, "expired"), tls(445, "own")].concat();
    let config = format!(
        r#"ssl_certificate_key key.pem; keepalive_timeout 300ms; {servers}
          server {{ listen 8080; listen [::]:8080; return 404; }}
          server {{ listen 8080; listen 443 ssl; listen [::]:8080; server_name web.example; ssl_certificate good.pem;
            location = /json {{ return 200 '{{"status": "ok", "lag": 3}}'; }}
            location = /moved {{ return 301 /json; }}
            location = /echo {{ return 200 "$request_method $http_x_token $http_authorization $ssl_server_name $args"; }}
          }}"#
    );
    felis_lab::nginx(host, &config, "127.0.0.1:445")
}

#[test]
fn http_against_nginx_and_through_a_proxy() {
    let site = site();
    let _nginx = nginx(&site.edge);
    site.edge.write("proxy.conf", "Port 3128\nBasicAuth probe pa55\nLogLevel Critical\n");
    let _proxy = site.edge.start("proxy", "tinyproxy -d -c proxy.conf");
    site.edge.wait_for_port("127.0.0.1:3128");
    let json = "url = 'http://web.example:8080/json'";
    let tls = "url = 'https://web.example/echo', tls_ca_cert = 'ca.pem'";
    expect(
        &site.edge,
        "10s",
        &[
            ("http", json, "pass: status 200"),
            ("http", &format!("{json}, host = '::1', method = 'head'"), "pass"),
            ("http", "url = '/json', port = 8080", "fail: status 404, expected 200"),
            ("http", "url = '/json', port = 8080, headers = { host = 'web.example' }", "pass"),
            (
                "http",
                "url = 'http://web.example:8080/moved', response_codes = [200, 204]",
                "fail: status 301, expected 200 or 204",
            ),
            ("http", "port = 81", "fail: cannot connect to 198.18.0.6:81: connection refused"),
            (
                "http",
                &format!("{json}, response_text = '\"ok\"', response_regex = 'lag.: \\d', response_jq = '.lag < 5'"),
                "pass",
            ),
            ("http", &format!("{json}, response_text = 'OK'"), "fail: the body does not contain"),
            ("http", &format!("{json}, response_regex = '^ok'"), "fail: the body does not match"),
            ("http", &format!("{json}, response_jq = '.status'"), "fail: `response_jq` gave \"ok\", expected true"),
            ("http", "response_jq = '.'", "fail: the body is not JSON"),
            (
                "http",
                &format!("{tls}, headers = {{ X-Token = '%{{SECRET}}' }}, response_text = 'GET s3cret  web.example'"),
                "pass",
            ),
            ("http", "url = 'http://a:b@web.example:8080/echo?c d', response_text = 'Basic YTpi  c%20d'", "pass"),
            ("http", "url = 'https://web.example/echo'", "fail: certificate is not from a trusted CA"),
            (
                "http",
                &format!("{tls}, tls_server_name = 'other.example'"),
                "fail: TLS: invalid peer certificate: certificate not valid for name",
            ),
            ("http", &format!("{tls}, port = 444"), "fail: certificate expired on 2020-01-02T03:04:05Z"),
            ("http", "proto = 'HTTPS', port = 444, tls_insecure = true", "pass"),
            ("http", "url = 'https://web.example:445', tls_ca_cert = 'own.pem'", "pass"),
            ("http", &format!("{tls}, port = 8080"), "fail: the server does not speak TLS"),
            (
                "http",
                "url = 'http://127.0.0.1/', proxy = 'http://probe:pa55@127.0.0.1:3128', response_text = 'edge'",
                "pass",
            ),
            ("http", "url = 'http://127.0.0.1/', proxy = 'http://127.0.0.1:3128'", "fail: status 407"),
            ("http", &format!("{tls}, host = '127.0.0.1', proxy = 'http://probe:pa55@localhost:3128'"), "pass"),
            (
                "http",
                &format!("{tls}, proxy = 'http://127.0.0.1:3128'"),
                "fail: the proxy refused a tunnel to web.example:443 with status 407",
            ),
        ],
    );
}

#[test]
fn kept_connections_are_reused_or_replaced_and_a_new_ca_file_is_picked_up() {
    let site = site();
    let _nginx = nginx(&site.edge);
    site.edge.run("cp own.pem trusted.pem");
    let vip = |name, number, keys| {
        let check = format!(
            "type = 'http', interval = '500ms', timeout = '490ms', detailed_metrics = true, http = {{ keep_alive = true, {keys} }}"
        );
        format!("[[vips]]\nname = '{name}'\nprefix = '{}'\ncheck = {{ {check} }}\n", Site::address(number))
    };
    let tls = vip("tls", 2, "url = 'https://web.example/json', tls_ca_cert = 'trusted.pem'");
    let felis = start(
        &site,
        &format!("{HEAD}{}{}{tls}", vip("kept", 0, ""), vip("closed", 1, "url = 'http://web.example:8080/json'")),
    );
    felis.wait_for_probes("closed", 4);
    assert_eq!(
        (site.service.connections(), felis.metric(r#"felis_check_total{vip="closed",check="http",result="fail"}"#)),
        ((1, 1), Some(0.0))
    );

    assert_eq!(felis.vip("tls")["state_name"], "withdrawn");
    site.edge.run("cp ca.pem trusted.pem");
    felis.cli("reload").expect(0, "changed tls");
    felis.wait_for_state("tls", "announced");
    assert_eq!(felis.metric("felis_check_certificate_expiry_timestamp_seconds"), Some(4_102_358_400.0));
}

#[test]
fn a_hostile_server_or_filter_costs_one_failed_check() {
    let site = site();
    let serve = |port, head: &'static str, filler: &'static [u8], pause| {
        Service::custom(&site.edge, port, move |mut stream| {
            let mut sent = stream.read(&mut [0; 1024]).and_then(|_| stream.write_all(head.as_bytes()));
            while sent.is_ok() {
                std::thread::sleep(Duration::from_millis(pause));
                sent = stream.write_all(filler);
            }
        })
    };
    let _servers = [
        serve(81, "HTTP/1.1 200 OK\r\nX: ", b"x", 20),
        serve(82, "HTTP/1.1 200 OK\r\n\r\n", b"x", 20),
        serve(83, "HTTP/1.1 200 OK\r\nContent-Length: 9000000000\r\n\r\n", &[b'x'; 16000], 0),
        serve(84, "HTTP/1.1 200 OK\r\nX: ", &[b'x'; 16000], 0),
        serve(85, "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n1", b"", 9000),
    ];
    expect(
        &site.edge,
        "2s",
        &[
            ("http", "port = 81", "fail: timed out after 2s while waiting for the response"),
            ("http", "port = 82", "fail: timed out after 2s while reading the body"),
            ("http", "port = 83", "fail: the body is past the limit of 1 MiB"),
            ("http", "port = 84", "fail: no HTTP response: message head is too large"),
            (
                "http",
                "port = 85, response_jq = 'last(repeat(1))'",
                "fail: timed out after 2s while running `response_jq`",
            ),
            ("grpc", "port = 82", "fail"),
            ("rcon", "port = 83, password = 'x'", "fail: the reply is not RCON"),
            ("http", "", "pass"),
        ],
    );
    expect(
        &site.edge,
        "25s",
        &[(
            "http",
            "port = 85, response_jq = '\"x\" * 1000000 | [repeat(. + \"y\")]'",
            "fail: `response_jq` ran out of memory",
        )],
    );
}

fn dnsmasq(host: &Host, records: &str) -> Process {
    let usual = "dnsmasq -d --no-resolv --no-hosts --conf-file=/dev/null --local=/example/ --bind-dynamic --listen-address=127.0.0.1";
    let dnsmasq = host.start("dnsmasq", &format!("{usual} {records}"));
    host.wait_for_port("127.0.0.1:53");
    dnsmasq
}

#[test]
fn dns_against_dnsmasq_and_a_server_that_answers_another_question_first() {
    let site = site();
    let long = ["x", "y", "z", "w"].map(|letter| format!("--txt-record=long.example,{} ", letter.repeat(250))).concat();
    let _dnsmasq = dnsmasq(&site.edge, &format!("--listen-address=::1 --host-record=a.example,192.0.2.7 {long}"));
    let liar = site.edge.enter(|| UdpSocket::bind("127.0.0.1:54")).unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        let (length, client) = liar.recv_from(&mut query).unwrap();
        let mut answer = [&query[..length], &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 192, 0, 2, 7]].concat();
        (answer[2], answer[7]) = (0x81, 1);
        for wrong in [1, 13] {
            answer[wrong] ^= 2;
            liar.send_to(&answer, client).unwrap();
            answer[wrong] ^= 2;
        }
        (query[2], query[3]) = (0x81, 2);
        liar.send_to(&query[..length], client).unwrap();
    });
    expect(
        &site.edge,
        "10s",
        &[
            ("dns", "names = ['a.example', 'A.example.'], resolver = '127.0.0.1'", "pass"),
            ("dns", "names = 'a.example', resolver = '[::1]:53'", "pass"),
            ("dns", "names = ['a.example', 'b.example'], resolver = '::1'", "fail: b.example. A: NXDOMAIN"),
            (
                "dns",
                "names = ['a.example'], resolver = '::1', query_type = 'aaaa'",
                "fail: a.example. AAAA: NOERROR with no answer",
            ),
            ("dns", "names = ['long.example'], resolver = '127.0.0.1', query_type = 'TXT'", "pass"),
            ("dns", "names = ['a.example'], resolver = '127.0.0.1:54'", "fail: a.example. A: SERVFAIL"),
            ("dns", "names = ['a.example'], port = 55", "fail: cannot query 198.18.0.7:55: connection refused"),
        ],
    );
}

#[test]
fn host_names_are_looked_up_again() {
    let site = site();
    site.edge.write("resolv.conf", "nameserver 127.0.0.1\nsearch example\n");
    site.edge.run("mount --bind resolv.conf /etc/resolv.conf");
    let first = dnsmasq(&site.edge, "--host-record=app.example,127.0.0.1");
    let felis = start(&site, &format!("{HEAD}{}", Site::vip("web", "198.51.100.10").replace("127.0.0.1", "app")));
    felis.wait_for_state("web", "announced");
    drop(first);
    let _second = dnsmasq(&site.edge, "--host-record=app.example,2001:db8::1");
    wait_eq(
        || felis.vip("web")["checks"][0]["last_detail"].clone(),
        "cannot connect to [2001:db8::1]:80: connection refused",
    );
}

#[test]
fn grpc_against_etcd() {
    let site = site();
    certificates(&site.edge);
    let urls = "http://0.0.0.0:2379,https://0.0.0.0:2381";
    let line = format!(
        "etcd --listen-client-urls {urls} --advertise-client-urls {urls} --cert-file good.pem --key-file key.pem"
    );
    let etcd = site.edge.start("etcd", &line);
    wait_until("etcd", || etcd.log().matches("ready to serve client requests").count() == 2);
    expect(
        &site.edge,
        "10s",
        &[
            ("grpc", "port = 2379", "pass: SERVING"),
            ("grpc", "port = 2379, host = '::1', metadata = { x-probe = 'felis' }", "pass"),
            ("grpc", "port = 2381, tls = true, tls_ca_cert = 'ca.pem', tls_server_name = 'web.example'", "pass"),
            ("grpc", "port = 2379, service = 'shop'", "fail: code NotFound (unknown service), expected Ok"),
            ("grpc", "port = 2379, method = 'etcdserverpb.Maintenance/Status'", "pass: code Ok"),
            ("grpc", "port = 2379, method = '/etcdserverpb.KV/Range'", "fail: code InvalidArgument"),
            ("grpc", "port = 2379, method = 'etcdserverpb.KV/Range', ok_codes = ['OK', 'INVALID_ARGUMENT']", "pass"),
            (
                "grpc",
                "port = 80, method = 'a.B/C', ok_codes = ['Unknown', 'Unavailable', 'Internal', 'Canceled']",
                "fail: no ",
            ),
        ],
    );
}

#[test]
fn tcp_udp_ping_listen_and_always() {
    let site = site();
    let _udp = site.edge.enter(|| ["0.0.0.0:514", "[::1]:515"].map(|address| UdpSocket::bind(address).unwrap()));
    let only_ipv6 =
        site.edge.enter(|| socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::STREAM, None)).unwrap();
    let any = "[::]:82".parse::<std::net::SocketAddr>().unwrap();
    only_ipv6.set_only_v6(true).and(only_ipv6.bind(&any.into())).and(only_ipv6.listen(1)).unwrap();
    let _there = site.router.enter(|| UdpSocket::bind("0.0.0.0:700")).unwrap();
    let process = site.router.start("sleep", "sleep 600");
    site.router.write("half.nft", "table ip t { chain c { type filter hook input priority 0; ip saddr 192.0.2.3 icmp sequence { 1, 3 } drop; }; }");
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
                ("tcp", "port = 80, host = '192.0.2.99'", "fail: timed out after 1s while connecting"),
                ("udp", "port = 514, payload = 'hello'", "pass: not refused"),
                ("udp", "port = 515, host = '::1', payload = [0, 255]", "pass"),
                ("udp", "port = 516, host = '2001:db8::1'", "fail: port unreachable at [2001:db8::1]:516"),
                ("ping", "dst_ip = '192.0.2.1', count = 3", "pass: 3 of 3 replies"),
                ("ping", "dst_ip = '2001:db8::1', privileged = true", "pass"),
                ("ping", "", "pass"),
                ("ping", lossy, "fail: 2 of 4 replies from 192.0.2.1: 50% loss, 0% allowed"),
                ("ping", &format!("{lossy}, max_loss_ratio = 0.5"), "pass"),
                ("listen", "proto = 'tcp', port = 80", "pass: bound to [::]:80"),
                ("listen", "proto = 'tcp', port = 82", "fail: no TCP socket is bound to 198.18.0.13:82"),
                ("listen", "proto = 'tcp', port = 82, host = '::1'", "pass"),
                ("listen", "proto = 'UDP', port = 514", "pass: bound to 0.0.0.0:514"),
                ("listen", "proto = 'udp', port = 514, host = '::1'", "fail"),
                ("listen", "proto = 'udp', port = 515, host = '::1'", "pass"),
                ("listen", &format!("proto = 'udp', port = 700, netns_pid = {}", process.id()), "pass"),
                ("always", "", "pass"),
            ],
        );
    }
}

#[test]
fn rcon_logs_in_and_matches_a_reply_in_several_packets() {
    fn send(stream: &mut TcpStream, id: i32, kind: i32, body: &str) {
        let head = [i32::try_from(body.len()).unwrap() + 10, id, kind].map(i32::to_le_bytes).concat();
        stream.write_all(&[&head, body.as_bytes(), &[0, 0]].concat()).ok();
    }
    let site = site();
    let _server = Service::custom(&site.edge, 25575, |mut stream| {
        let mut head = [0; 12];
        while stream.read_exact(&mut head).is_ok() {
            let (id, mut body) = (i32::from(head[4]), vec![0; usize::from(head[0]) - 8]);
            stream.read_exact(&mut body).unwrap();
            if head[8] == 3 {
                send(&mut stream, id, 0, "");
                send(&mut stream, if body == b"s3cret\0\0" { id } else { -1 }, 2, "");
            } else {
                send(&mut stream, id, 0, &"x".repeat(if body == b"long\0\0" { 4096 } else { 0 }));
                send(&mut stream, id, 0, "There are 3 players");
            }
        }
    });
    expect(
        &site.edge,
        "10s",
        &[
            ("rcon", "password = '%{SECRET}'", "pass: logged in"),
            ("rcon", "password = 'wrong', host = '::1'", "fail: the server refused the password"),
            ("rcon", "password = 's3cret', command = 'long', response_regex = '\\d players'", "pass"),
            (
                "rcon",
                "password = 's3cret', command = 'list', response_regex = 'online'",
                "fail: the reply does not match",
            ),
        ],
    );
}

#[test]
fn exec_inherits_nothing_and_leaves_nothing() {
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
            ("exec", &sh("echo $FELIS_VIP $FELIS_PREFIXES :$SECRET:"), "pass: 002 198.18.0.3/32 ::"),
            (
                "exec",
                &sh("echo $(grep -E 'Cap(Eff|Prm|Amb)' /proc/$$/status | cut -f2 | sort -u) $(ls /proc/self/fd)"),
                "pass: 0000000000000000 0 1 2 3",
            ),
            ("exec", "command = 'yes'", "fail: the output is past the limit of 1 MiB"),
            ("exec", &sh("sleep 600 & echo $! > orphan; kill -9 $$"), "fail: killed by signal 9"),
            ("exec", &sh("sleep 600 & echo $! > child; wait"), "fail: timed out after 3s while running the command"),
        ],
    );
    let is_gone = |file| {
        let id = std::fs::read_to_string(site.edge.path(file)).unwrap();
        std::fs::read_to_string(format!("/proc/{}/cmdline", id.trim())).unwrap_or_default().is_empty()
    };
    wait_until("the process groups to die", || is_gone("orphan") && is_gone("child"));

    let check = |script| {
        format!(
            "{{ name = '{}', type = 'exec', interval = '300ms', timeout = '250ms', exec = {{ {} }} }}",
            str::len(script),
            sh(script)
        )
    };
    let checks = [check("sleep 600"), check("cat /proc/$PPID/environ")].join(", ");
    let felis = start(&site, &format!("{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\nchecks = [{checks}]"));
    felis.wait_for_probes("web", 16);
    wait_until("no children, living or dead, but the latest", || felis.process.family().len() <= 3);
    wait_until("the daemon's environment to be refused", || {
        felis.vip("web")["checks"].to_string().contains("Permission denied")
    });
}

#[test]
fn a_withdrawn_vip_recovers_where_the_kernel_would_send_from_it() {
    let site = Site::new();
    let _remote = Service::http(&site.router, 80);
    for (vip, subnet) in [("198.51.100.10", "192.0.2.1"), ("2001:db8:f::10", "2001:db8::1")] {
        site.edge.run(&format!("ip address add {vip} dev lo"));
        site.edge.run(&format!("ip route add {subnet} dev eth0 src {vip}"));
    }
    let checks = [("a", "192.0.2.1"), ("b", "2001:db8::1")]
        .map(|(name, host)| format!("{{ name = '{name}', type = 'http', timeout = '900ms', http.host = '{host}' }}"));
    let vip = format!(
        "[[vips]]\nname = 'web'\nprefixes = ['198.51.100.10', '2001:db8:f::10']\nchecks = [{}]",
        checks.join(", ")
    );
    let felis = start(&site, &format!("{HEAD}local_address = '192.0.2.2'\n{vip}"));
    felis.wait_for_state("web", "announced");
    assert_eq!(felis.packets("web"), (0, 0));
}

#[test]
fn check_prints_each_result_and_the_verdict_of_the_policy() {
    let site = site();
    let checks =
        "[{ name = 'web', type = 'http', timeout = '900ms' }, { name = 'maintenance', type = 'tcp', tcp.port = 1 }]";
    Felis::configure(
        &site.edge,
        &format!(
            "{HEAD}[[vips]]\nname = 'v'\nprefix = '198.18.0.1'\nchecks = {checks}\nchecks_policy = 'web && !maintenance'"
        ),
    );
    let ran = cli(&site.edge, "check --config felis.toml");
    ran.expect(0, "v    (verdict)    healthy");
    assert_has(&ran.text, "v    maintenance  fail");
    cli(&site.edge, "check --config felis.toml --vip v --check maintenance --timeout 2s").expect(1, "unhealthy");
    cli(&site.edge, "check --config felis.toml --vip w").expect(2, "no VIP named `w`");
}

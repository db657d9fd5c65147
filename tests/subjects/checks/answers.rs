//! The keys that look at what a server says, against unbound, nginx, Redis and Nagios plugins.

use std::net::UdpSocket;

use felis_lab::{Felis, Host, Process};

use super::{certificates, client_certificate, expect, site};
use crate::{HEAD, cli};

const TRUST: &str = "tls_ca_cert = 'ca.pem', tls_server_name = 'web.example'";

fn unbound(host: &Host, name: &str, settings: &str) -> Process {
    let config = format!(
        "server:\nusername: ''\nchroot: ''\ndirectory: '.'\npidfile: ''\nuse-syslog: no\n\
         module-config: iterator\naccess-control: 0.0.0.0/0 allow_snoop\n{settings}"
    );
    host.write(&format!("{name}.conf"), config);
    let unbound = host.start(name, &format!("unbound -d -v -c {name}.conf"));
    unbound.wait_for_log("start of service");
    unbound
}

#[test]
fn dns_against_unbound() {
    let site = site();
    certificates(&site.edge);
    site.edge.write(
        "zone",
        "$ORIGIN zone.example.\n@ 60 SOA ns admin 1 2 3 4 5\n@ 60 NS ns\nns 60 A 192.0.2.53\n\
         cdn 60 CNAME elsewhere.test.\nwww 60 CNAME ns\n",
    );
    let _unbound = unbound(
        &site.edge,
        "full",
        r#"interface: 127.0.0.1
           interface: 127.0.0.1@853
           tls-port: 853
           tls-service-key: key.pem
           tls-service-pem: good.pem
           identity: node-1
           local-zone: lab.example. static
           local-data: "a.lab.example. A 192.0.2.7"
           local-data: "a.lab.example. A 192.0.2.8"
           local-data: "a.lab.example. AAAA 2001:db8::7"
           local-data: "a.lab.example. MX 10 mail.lab.example."
           local-data: 'a.lab.example. TXT "v=spf1 " "-all"'
           local-data: "dangling.lab.example. CNAME gone.lab.example."
           local-zone: secret.example. refuse
           auth-zone:
             name: zone.example.
             zonefile: zone"#,
    );
    let _without_tcp = unbound(
        &site.edge,
        "udp-only",
        "interface: 127.0.0.2\ndo-tcp: no\ndo-not-query-localhost: no\n\
         forward-zone:\nname: .\nforward-addr: 127.0.0.1",
    );

    let a = "names = 'a.lab.example'";
    let cases = [
        (format!("{a}, expect = ['192.0.2.8', '192.0.2.7']"), "pass: a.lab.example. A: 192.0.2."),
        (format!("{a}, query_type = 'AAAA', expect = '2001:0DB8::7'"), "pass"),
        (format!("{a}, query_type = 'AAAA', expect = '2001:db8::9'"), "fail: a.lab.example. AAAA: 2001:db8::7, expected 2001:db8::9"),
        (format!("{a}, query_type = 'MX', expect = '10 Mail.lab.example'"), "pass"),
        (format!("{a}, query_type = 'TXT', expect = ['v=spf1 -all', '\"v=spf1 \" \"-all\"']"), "pass"),
        (format!("{a}, query_type = 'TXT', expect = '%{{SECRET}}'"), "fail: a.lab.example. TXT: v=spf1 -all, expected ***"),
        (format!("{a}, expect_regex = '^192\\.0\\.2\\.8$'"), "pass"),
        (format!("{a}, query_type = 'AAAA', expect_regex = '^fd'"), "fail: a.lab.example. AAAA: 2001:db8::7, expected a match of \"^fd\""),
        ("names = 'dangling.lab.example'".into(), "fail: dangling.lab.example. A: CNAME gone.lab.example., which leads to no A record"),
        ("names = 'dangling.lab.example', query_type = 'CNAME'".into(), "pass"),
        ("names = 'cdn.zone.example', recursion_desired = false".into(), "pass: cdn.zone.example. A: CNAME elsewhere.test."),
        ("names = ['www.zone.example', 'ns.zone.example'], expect = '192.0.2.53', authoritative = true".into(), "pass: ns.zone.example. A: 192.0.2.53; and 1 more name"),
        ("names = 'no.lab.example'".into(), "fail: no.lab.example. A: NXDOMAIN, expected NOERROR"),
        ("names = 'no.lab.example', rcode = 'nxdomain'".into(), "pass: no.lab.example. A: NXDOMAIN"),
        ("names = 'secret.example', rcode = 'NXDOMAIN'".into(), "fail: secret.example. A: REFUSED, expected NXDOMAIN"),
        ("names = 'id.server', class = 'CH', query_type = 'TXT', expect = 'node-1'".into(), "pass"),
        (format!("{a}, transport = 'tcp', expect = '192.0.2.7'"), "pass"),
        (format!("{a}, transport = 'tls', {TRUST}, expect = '192.0.2.7'"), "pass"),
        (format!("{a}, transport = 'tls', tls_ca_cert = 'own.pem'"), "fail: certificate is not from a trusted CA"),
    ];
    let cases = cases.map(|(keys, result)| (format!("resolver = '127.0.0.1', {keys}"), result));
    expect(
        &site.edge,
        "10s",
        &cases
            .each_ref()
            .map(|(keys, result)| ("dns", &**keys, *result)),
    );

    let forwarder = format!("{a}, query_type = 'AAAA', resolver = '127.0.0.2'");
    expect(
        &site.edge,
        "10s",
        &[
            ("dns", &forwarder, "pass"),
            (
                "dns",
                &format!("{forwarder}, transport = 'tcp'"),
                "fail: cannot connect to 127.0.0.2:53: connection refused",
            ),
            (
                "dns",
                &format!("{forwarder}, authoritative = true"),
                "fail: a.lab.example. AAAA: 2001:db8::7, expected an authoritative answer",
            ),
        ],
    );
}

#[test]
fn http2_with_client_certificate() {
    let site = site();
    certificates(&site.edge);
    client_certificate(&site.edge, "prober");
    let socket = site.edge.path("nginx.sock");
    let socket = socket.display();
    let echo = r#"return 200 "$server_protocol $request_method $host $content_length $ssl_client_s_dn $http_authorization";"#;
    let config = format!(
        "ssl_certificate good.pem; ssl_certificate_key key.pem;
         server {{ listen 8080; listen unix:{socket}; listen 444 ssl; location / {{ {echo} }}
           location /moved {{ return 302 /; }}
           location /body {{ proxy_pass http://127.0.0.1:8081; proxy_set_header X-Body $request_body; }} }}
         server {{ listen 8081; return 200 $http_x_body; }}
         server {{ listen 8082 http2; listen 443 ssl http2; {echo} }}
         server {{ listen 445 ssl; ssl_client_certificate ca.pem; ssl_verify_client on; {echo} }}"
    );
    let _nginx = felis_lab::nginx(&site.edge, &config, "127.0.0.1:445");

    let tls = "url = 'https://web.example/', tls_ca_cert = 'ca.pem'";
    let cases = [
        (format!("{tls}, version = 2, response_text = 'HTTP/2.0 GET web.example'"), "pass"),
        (format!("{tls}, version = 1.1, response_text = 'HTTP/1.1'"), "pass"),
        (format!("{tls}, version = 2, port = 444"), "fail: the server does not offer this version of HTTP"),
        ("port = 8082, version = '2', method = 'put', body = 'abc', response_regex = '^HTTP/2.0 PUT \\S+ 3'".into(), "pass"),
        ("port = 8080, version = 2".into(), "fail: no HTTP/2"),
        ("port = 8080, method = 'POST', response_regex = 'POST \\S+ 0'".into(), "pass"),
        ("port = 8080, method = 'PROPFIND', response_text = 'PROPFIND'".into(), "pass"),
        ("port = 8080, url = '/body', method = 'POST', body = '{\"a\": 1}', response_jq = '.a == 1'".into(), "pass"),
        ("port = 8080, url = '/moved', response_codes = [200, '3xx']".into(), "pass: status 302"),
        ("port = 8080, url = '/moved', response_codes = [404, '2XX']".into(), "fail: status 302, expected 404 or 2xx"),
        ("port = 8080, url = '/body', method = 'POST', body = 'key=%{SECRET}', response_text = 'welcome'".into(), "fail: the body does not contain `response_text`: got \"key=***\", expected \"welcome\""),
        ("port = 8080, headers.Authorization = 'Bearer s3cret', response_regex = '^no'".into(), "fail: the body does not match `response_regex`: got \"HTTP/1.1 GET"),
        (format!("unix_socket = '{socket}', response_text = 'GET localhost'"), "pass"),
        (format!("unix_socket = '{socket}', url = 'http://web.example/', response_text = 'web.example'"), "pass"),
        ("unix_socket = '/run/none'".into(), "fail: cannot connect to /run/none: no such file"),
        (format!("{tls}, port = 445"), "fail: status 400"),
        (format!("{tls}, port = 445, tls_client_cert = 'client.pem', tls_client_key = 'client.key', response_text = 'CN=prober'"), "pass"),
        (format!("{tls}, port = 445, tls_client_cert = 'both.pem', tls_system_roots = true"), "pass"),
    ];
    expect(
        &site.edge,
        "10s",
        &cases
            .each_ref()
            .map(|(keys, result)| ("http", &**keys, *result)),
    );

    let vip = |keys: &str| {
        format!(
            "{HEAD}[[vips]]\nname = 'v'\nprefix = '198.18.0.1'\ncheck = {{ type = 'http', interval = '200ms', timeout = '190ms', http = {{ {keys} }} }}"
        )
    };
    for (keys, error) in [
        (
            "tls_client_cert = 'client.pem'",
            "tls_client_key: the file holds no PEM key",
        ),
        (
            "tls_client_cert = 'client.pem', tls_client_key = 'key.pem'",
            "it is not the certificate's key",
        ),
        ("tls_client_key = 'client.key'", "needs `tls_client_cert`"),
    ] {
        Felis::configure(&site.edge, &vip(&format!("{tls}, {keys}")));
        cli(&site.edge, "validate -c felis.toml").expect(2, error);
    }

    // The system's roots count only where they are asked for.
    for (keys, status) in [
        ("tls_system_roots = true", 0),
        ("tls_system_roots = false", 1),
    ] {
        Felis::configure(
            &site.edge,
            &vip(&format!(
                "url = 'https://web.example/', tls_ca_cert = 'own.pem', {keys}"
            )),
        );
        let mut command = site.edge.command(crate::binary());
        command
            .args(["check", "-c", "felis.toml", "--timeout", "10s"])
            .env("SSL_CERT_FILE", "ca.pem");
        felis_lab::Finished::of(&mut command).expect(status, "http");
    }

    let felis = crate::start(
        &site,
        &vip(&format!("{tls}, version = 2, keep_alive = true")),
    );
    felis.wait_for_state("v", "announced");
    felis.wait_for_probes("v", 5);
    felis_lab::wait_eq(
        || {
            site.edge
                .run("ss -Htn state established dport 443")
                .lines()
                .count()
        },
        1,
    );
}

#[test]
fn replies_of_tcp_or_udp() {
    let site = site();
    certificates(&site.edge);
    client_certificate(&site.edge, "prober");
    let _redis = site.edge.start(
        "redis",
        "redis-server --requirepass s3cret --tls-port 6380 --tls-cert-file good.pem \
         --tls-key-file key.pem --tls-ca-cert-file ca.pem",
    );
    site.edge.wait_for_port("127.0.0.1:6380");
    let echo = site.edge.enter(|| UdpSocket::bind("127.0.0.1:7")).unwrap();
    std::thread::spawn(move || {
        let mut datagram = [0; 2000];
        for _ in 0..2 {
            let (length, client) = echo.recv_from(&mut datagram).unwrap();
            echo.send_to(&datagram[..length], client).unwrap();
        }
    });

    let ping = r#"send = "AUTH %{SECRET}\r\nPING\r\n", response_regex = '\+PONG'"#;
    let tls = format!("port = 6380, tls = true, {TRUST}");
    expect(
        &site.edge,
        "10s",
        &[
            (
                "tcp",
                &format!("port = 6379, {ping}"),
                r#"pass: got "+OK\r\n+PONG""#,
            ),
            (
                "tcp",
                &format!("{tls}, tls_client_cert = 'both.pem', {ping}"),
                "pass",
            ),
            (
                "tcp",
                &format!("{tls}, tls_client_cert = 'both.pem'"),
                "pass: connected with TLS",
            ),
            ("tcp", &format!("{tls}, {ping}"), "fail: cannot "),
            (
                "tcp",
                r#"port = 6379, send = "NOPE %{SECRET}\r\nQUIT\r\n", response_regex = 'PONG'"#,
                "fail: the server closed the connection; got \"-ERR unknown command 'NOPE', with args beginning with: '***'",
            ),
            (
                "udp",
                "host = '127.0.0.1', port = 7, payload = [104, 105], response_regex = '^hi$'",
                "pass: got \"hi\"",
            ),
            (
                "udp",
                "host = '127.0.0.1', port = 7, payload = 'ho', response_regex = '^hi$'",
                "fail: got \"ho\", expected a match of \"^hi$\"",
            ),
        ],
    );
    expect(
        &site.edge,
        "2s",
        &[(
            "tcp",
            r#"port = 6379, send = "PING\r\n", response_regex = 'PONG'"#,
            "fail: timed out after 2s while waiting for a reply that matches; got \"-NOAUTH Authentication required.\", expected a match of \"PONG\"",
        )],
    );
}

#[test]
fn exec_detail() {
    let site = site();
    let plugins = "/usr/lib/nagios/plugins";
    let script = |text: &str| format!("command = ['sh', '-c', '''{text}''']");
    expect(
        &site.edge,
        "2s",
        &[
            (
                "exec",
                &format!("command = ['{plugins}/check_dummy', '2', \"no leader\\nnode 1: down\"]"),
                "fail: exit status 2: CRITICAL: no leader",
            ),
            (
                "exec",
                &format!("command = ['{plugins}/check_disk', '-w', '0', '-c', '0', '-p', '/run']"),
                "pass: DISK OK - free space",
            ),
            (
                "exec",
                &script("echo 'LOAD WARNING - high | load=9'; echo details; exit 1"),
                "fail: exit status 1: LOAD WARNING - high",
            ),
            (
                "exec",
                &script("echo 'step 1: OK'; echo 'no such table'; exit 1"),
                "fail: exit status 1: no such table",
            ),
            (
                "exec",
                &script("echo 'waiting for the lock'; sleep 60"),
                "fail: timed out after 2s while running the command; it had printed: waiting for the lock",
            ),
            (
                "exec",
                &format!(
                    "{}, env = {{ MODE = 'quick', KEY = '%{{SECRET}}' }}",
                    script("test $KEY = s3cret && echo $MODE $KEY")
                ),
                "pass: quick ***",
            ),
        ],
    );

    let vip = format!(
        "[[vips]]\nname = 'v'\nprefix = '198.18.0.1'\ncheck = {{ type = 'exec', timeout = '900ms', exec = {{ {} }} }}",
        script("echo 'DISK OK - 9% | used=9%'")
    );
    Felis::configure(&site.edge, &format!("{HEAD}{vip}"));
    cli(&site.edge, "check -c felis.toml --timeout 10s").expect(0, "DISK OK - 9%\n");
}

//! `http`, against nginx, a proxy, and servers that misbehave.

use std::{
    io::{Read, Write},
    time::Duration,
};

use felis_lab::{Fleet, Host, Process, Service, Site};

use super::{certificates, expect, site};
use crate::{HEAD, start};

fn nginx(host: &Host) -> Process {
    certificates(host);
    let tls = |port, file| {
        format!("server {{ listen {port} ssl; ssl_certificate {file}.pem; return 200 tls; }}")
    };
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
fn http_against_nginx() {
    let site = site();
    let _nginx = nginx(&site.edge);
    let json = "url = 'http://web.example:8080/json'";
    let tls = "url = 'https://web.example/echo', tls_ca_cert = 'ca.pem'";
    expect(
        &site.edge,
        "10s",
        &[
            ("http", json, "pass: status 200"),
            (
                "http",
                &format!("{json}, host = '::1', method = 'head'"),
                "pass",
            ),
            (
                "http",
                "url = '/json', port = 8080",
                "fail: status 404, expected 200",
            ),
            (
                "http",
                "url = '/json', port = 8080, headers = { host = 'web.example' }",
                "pass",
            ),
            (
                "http",
                "url = 'http://web.example:8080/moved', response_codes = [200, 204]",
                "fail: status 301, expected 200 or 204",
            ),
            (
                "http",
                "port = 81",
                "fail: cannot connect to 198.18.0.6:81: connection refused",
            ),
            (
                "http",
                &format!(
                    "{json}, response_text = '\"ok\"', response_regex = 'lag.: \\d', \
                     response_jq = '.lag < 5'"
                ),
                "pass",
            ),
            (
                "http",
                &format!("{json}, response_text = 'OK'"),
                "fail: the body does not contain",
            ),
            (
                "http",
                &format!("{json}, response_regex = '^ok'"),
                "fail: the body does not match",
            ),
            (
                "http",
                &format!("{json}, response_jq = '.status'"),
                "fail: `response_jq` gave \"ok\", expected true",
            ),
            ("http", "response_jq = '.'", "fail: the body is not JSON"),
            (
                "http",
                &format!(
                    "{tls}, headers = {{ X-Token = '%{{SECRET}}' }}, \
                     response_text = 'GET s3cret  web.example'"
                ),
                "pass",
            ),
            (
                "http",
                "url = 'http://a:b@web.example:8080/echo?c d', response_text = 'Basic YTpi  c%20d'",
                "pass",
            ),
        ],
    );
}

#[test]
fn https_says_what_is_wrong_with_a_certificate() {
    let site = site();
    let _nginx = nginx(&site.edge);
    let tls = "url = 'https://web.example/echo', tls_ca_cert = 'ca.pem'";
    expect(
        &site.edge,
        "10s",
        &[
            (
                "http",
                "url = 'https://web.example/echo'",
                "fail: certificate is not from a trusted CA",
            ),
            (
                "http",
                &format!("{tls}, tls_server_name = 'other.example'"),
                "fail: certificate is for web.example, and not for other.example; see `tls_server_name`",
            ),
            (
                "http",
                &format!("{tls}, port = 444"),
                "fail: certificate expired on 2020-01-02T03:04:05Z",
            ),
            (
                "http",
                "proto = 'HTTPS', port = 444, tls_insecure = true",
                "pass",
            ),
            (
                "http",
                "url = 'https://web.example:445', tls_ca_cert = 'own.pem'",
                "pass",
            ),
            (
                "http",
                &format!("{tls}, port = 8080"),
                "fail: the server does not speak TLS",
            ),
        ],
    );
}

#[test]
fn http_through_a_proxy() {
    let site = site();
    let _nginx = nginx(&site.edge);
    site.edge.write(
        "proxy.conf",
        "Port 3128\nBasicAuth probe pa55\nLogLevel Critical\n",
    );
    let _proxy = site.edge.start("proxy", "tinyproxy -d -c proxy.conf");
    site.edge.wait_for_port("127.0.0.1:3128");

    let tls = "url = 'https://web.example/echo', tls_ca_cert = 'ca.pem'";
    expect(
        &site.edge,
        "10s",
        &[
            (
                "http",
                "url = 'http://127.0.0.1/', proxy = 'http://probe:pa55@127.0.0.1:3128', \
                 response_text = 'edge'",
                "pass",
            ),
            (
                "http",
                "url = 'http://127.0.0.1/', proxy = 'http://127.0.0.1:3128'",
                "fail: status 407",
            ),
            (
                "http",
                &format!("{tls}, host = '127.0.0.1', proxy = 'http://probe:pa55@localhost:3128'"),
                "pass",
            ),
            (
                "http",
                &format!("{tls}, proxy = 'http://127.0.0.1:3128'"),
                "fail: the proxy refused a tunnel to web.example:443 with status 407",
            ),
        ],
    );
}

#[test]
fn keep_alive_connections() {
    let site = site();
    let _nginx = nginx(&site.edge);
    site.edge.run("cp own.pem trusted.pem");
    let vip = |name, number, keys| {
        let check = format!(
            "type = 'http', interval = '500ms', timeout = '490ms', detailed_metrics = true, \
             http = {{ keep_alive = true, {keys} }}"
        );
        format!(
            "[[vips]]\nname = '{name}'\nprefix = '{}'\ncheck = {{ {check} }}\n",
            Site::address(number)
        )
    };
    let tls = vip(
        "tls",
        2,
        "url = 'https://web.example/json', tls_ca_cert = 'trusted.pem'",
    );
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}{tls}",
            vip("kept", 0, ""),
            vip("closed", 1, "url = 'http://web.example:8080/json'")
        ),
    );
    felis.wait_for_probes("closed", 4);
    assert_eq!(site.service.connections(), (1, 1));
    assert_eq!(
        felis.metric(r#"felis_check_total{vip="closed",check="http",result="fail"}"#),
        Some(0.0)
    );

    assert_eq!(felis.vip("tls")["state_name"], "withdrawn");
    site.edge.run("cp ca.pem trusted.pem");
    felis.cli("reload").expect(0, "changed tls");
    felis.wait_for_state("tls", "announced");
    assert_eq!(
        felis.metric("felis_check_certificate_expiry_timestamp_seconds"),
        Some(4_102_358_400.0)
    );
}

#[test]
fn a_hostile_server_or_filter_costs_one_failed_check() {
    let site = site();
    let serve = |port, head: &'static str, filler: &'static [u8], pause| {
        Service::custom(&site.edge, port, move |mut stream| {
            let mut sent = stream
                .read(&mut [0; 1024])
                .and_then(|_| stream.write_all(head.as_bytes()));
            while sent.is_ok() {
                std::thread::sleep(Duration::from_millis(pause));
                sent = stream.write_all(filler);
            }
        })
    };

    let _servers = [
        serve(81, "HTTP/1.1 200 OK\r\nX: ", b"x", 20),
        serve(82, "HTTP/1.1 200 OK\r\n\r\n", b"x", 20),
        serve(
            83,
            "HTTP/1.1 200 OK\r\nContent-Length: 9000000000\r\n\r\n",
            &[b'x'; 16000],
            0,
        ),
        serve(84, "HTTP/1.1 200 OK\r\nX: ", &[b'x'; 16000], 0),
        serve(
            85,
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n1",
            b"",
            9000,
        ),
    ];

    expect(
        &site.edge,
        "2s",
        &[
            (
                "http",
                "port = 81",
                "fail: timed out after 2s while waiting for the response",
            ),
            (
                "http",
                "port = 82, response_text = 'y'",
                "fail: timed out after 2s while reading the body",
            ),
            (
                "http",
                "port = 83, response_text = 'y'",
                "fail: the body is past the limit of 1 MiB",
            ),
            (
                "http",
                "port = 84",
                "fail: no HTTP response: message head is too large",
            ),
            (
                "http",
                "port = 85, response_jq = 'last(repeat(1))'",
                "fail: timed out after 2s while running `response_jq`",
            ),
            ("http", "port = 82", "pass"),
            ("http", "port = 83, keep_alive = true", "pass"),
            ("grpc", "port = 82", "fail"),
            (
                "rcon",
                "port = 83, password = 'x'",
                "fail: the reply is not RCON",
            ),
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

#[test]
fn agrees_with_curl() {
    let site = site();
    let many_headers = "X-A: b\r\n".repeat(300);
    let replies = [
        ("X-A : b\r\nContent-Length: 2\r\n\r\nok", true),
        ("X-A: b\r\n folded\r\n\r\nok", true),
        ("X[A]: b\r\n\r\nok", true),
        (&format!("{many_headers}\r\nok"), true),
        ("Content-Length: 9\r\n\r\nok", false),
        ("Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", false),
    ];
    for (port, (reply, is_fine)) in (81..).zip(replies) {
        let reply = format!("HTTP/1.1 200 OK\r\n{reply}");
        // It does not wait for the request.
        let _server = Service::custom(&site.edge, port, move |mut stream| {
            stream.write_all(reply.as_bytes()).ok();
            stream.shutdown(std::net::Shutdown::Write).ok();
            stream.read_to_end(&mut Vec::new()).ok();
        });
        assert_eq!(
            site.edge
                .try_run(&format!("curl -fs 127.0.0.1:{port}"))
                .is_ok(),
            is_fine
        );

        let keys = [
            format!("port = {port}"),
            format!("port = {port}, response_text = 'ok'"),
        ];
        let expected = if is_fine {
            "pass"
        } else {
            "fail: cannot read the body"
        };
        expect(
            &site.edge,
            "10s",
            &keys.each_ref().map(|keys| ("http", &**keys, expected)),
        );
    }
}

#[test]
fn http3() {
    let site = site();
    let host = &site.edge;
    certificates(host);
    Fleet::make_certificate(host);
    let _caddy = Fleet::serve_http3(host, &["127.0.0.1"], host);
    let _tcp_only = felis_lab::listen(host, 8444);
    let _silent = host
        .enter(|| std::net::UdpSocket::bind("127.0.0.1:8445"))
        .unwrap();

    let at = |port: u16, more: &str| {
        format!("url = 'https://example.com:{port}/', host = '127.0.0.1', version = 3, {more}")
    };
    let trusted = |more: &str| format!("tls_ca_cert = 'cert.pem', {more}");
    let keys = [
        at(8443, &trusted("response_text = 'edge'")),
        at(8443, &trusted("method = 'POST', body = 'hello'")),
        at(8443, &trusted("response_codes = [204]")),
        at(8443, "tls_ca_cert = 'ca.pem'"),
        at(8444, &trusted("keep_alive = true")),
        at(8445, &trusted("keep_alive = true")),
    ];
    let expected = [
        "pass: status 200",
        "pass: status 200",
        "fail: status 200, expected 204",
        "fail: certificate is not from a trusted CA; see `tls_ca_cert`",
        "fail: cannot reach UDP 127.0.0.1:8444: connection refused",
        "fail: timed out after 3s while in the QUIC handshake",
    ];
    let cases = keys
        .iter()
        .zip(expected)
        .map(|(keys, expected)| ("http", &**keys, expected));
    expect(host, "3s", &cases.collect::<Vec<_>>());
}

//! `proxy_protocol`, against a real proxy.

use super::{certificates, expect, site};

/// Each port wants the header. The TCP ones hand on to dnsmasq and etcd without it.
const HAPROXY: &str = r#"
defaults
  timeout client 30s
  timeout server 30s
  timeout connect 30s
frontend web
  mode http
  bind :::81 v4v6 accept-proxy
  bind :::443 v4v6 accept-proxy ssl crt both.pem alpn h2,http/1.1
  bind unix@web.sock accept-proxy
  http-request return status 200 content-type text/plain lf-string "%[fc_rcvd_proxy] from %[src] to %[dst] port %[dst_port]"
listen dns
  bind :5353 accept-proxy
  bind :853 accept-proxy ssl crt both.pem
  server dnsmasq 127.0.0.1:53
listen grpc
  bind :2400 accept-proxy
  server etcd 127.0.0.1:2379
"#;

#[test]
fn haproxy_takes_both_versions() {
    let site = site();
    let host = &site.edge;
    certificates(host);
    host.write("both.pem", host.run("cat good.pem key.pem"));
    host.write("haproxy.cfg", HAPROXY);
    let _haproxy = host.start("haproxy", "haproxy -db -f haproxy.cfg");
    let _dnsmasq = super::dns::dnsmasq(host, "--host-record=a.example,192.0.2.7");
    let _etcd = host.start("etcd", "etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379");
    host.wait_for_port("127.0.0.1:2379");
    host.wait_for_port("127.0.0.1:2400");

    let tls = "tls_ca_cert = 'ca.pem', tls_server_name = 'web.example'";
    let socket = host.path("web.sock");
    let checks = [
        (
            "http",
            "host = '127.0.0.9', response_text = '1 from 127.0.0.1 to 127.0.0.9 port 81', port = 81".into(),
        ),
        (
            "http",
            "host = '::1', response_text = '1 from ::1 to ::1 port 81', port = 81".into(),
        ),
        ("http", format!("proto = 'https', {tls}")),
        ("http", format!("proto = 'https', version = 2, {tls}")),
        ("http", format!("unix_socket = '{}'", socket.display())),
        (
            "tcp",
            r#"port = 81, send = "GET / HTTP/1.0\r\n\r\n", response_regex = '200 OK'"#.into(),
        ),
        ("tcp", format!("port = 443, tls = true, {tls}")),
        (
            "dns",
            "names = 'a.example', transport = 'tcp', resolver = 'localhost:5353'".into(),
        ),
        (
            "dns",
            format!("names = 'a.example', transport = 'tls', {tls}"),
        ),
        ("grpc", "port = 2400".into()),
    ];
    for (key, result) in [
        ("proxy_protocol = 1, ", "pass"),
        ("proxy_protocol = 2, ", "pass"),
        ("", "fail"),
    ] {
        let keys = checks.each_ref().map(|(_, keys)| format!("{key}{keys}"));
        let cases = checks
            .iter()
            .zip(&keys)
            .map(|((kind, _), keys)| (*kind, &**keys, result));
        expect(host, "20s", &cases.collect::<Vec<_>>());
    }
}

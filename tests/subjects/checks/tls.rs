//! Unusual TLS servers. Each failure says what is wrong, and which key mends it.

use felis_lab::{Host, wait_until};

use super::{certificates, expect, site};
use crate::{HEAD, start};

/// Starts OpenSSL's server for each case, which is its options, a check's keys and the result.
#[track_caller]
fn expect_of_servers(host: &Host, cases: &[(&str, &str, &str)]) {
    let mut servers = Vec::new();
    let mut checks = Vec::new();
    for (port, (options, keys, result)) in (4000..).zip(cases) {
        let line =
            format!("openssl s_server -www -accept {port} -cert good.pem -key key.pem {options}");
        servers.push(host.start(&format!("server{port}"), line.trim_end()));
        host.wait_for_port(&format!("127.0.0.1:{port}"));
        checks.push((
            format!("url = 'https://web.example:{port}', {keys}"),
            *result,
        ));
    }
    let checks = checks
        .iter()
        .map(|(keys, result)| ("http", &**keys, *result));
    expect(host, "20s", &checks.collect::<Vec<_>>());
}

const CA: &str = "tls_ca_cert = 'ca.pem'";
const INSECURE: &str = "tls_insecure = true";

#[test]
fn bad_certificates_are_explained() {
    let site = site();
    let host = &site.edge;
    certificates(host);
    let signed = "openssl req -x509 -key key.pem -CA ca.pem -CAkey ca.key -subj /CN=web.example \
                  -addext basicConstraints=CA:FALSE";
    let named = format!("{signed} -addext subjectAltName=DNS:web.example");
    host.run(&format!("{signed} -out nameless.pem"));
    host.run(&format!(
        "{signed} -out other.pem -addext subjectAltName=DNS:a.example,IP:192.0.2.9"
    ));
    host.run(&format!(
        "{named} -out client.pem -addext extendedKeyUsage=clientAuth"
    ));
    host.run(&format!(
        "{named} -out critical.pem -addext 1.2.3.4=critical,DER:0500"
    ));
    host.run("openssl x509 -req -in request.pem -CA ca.pem -CAkey ca.key -out first.pem");

    expect_of_servers(
        host,
        &[
            (
                "-cert own.pem",
                CA,
                "fail: certificate is self-signed or a CA's, and so must itself be among those that are trusted; see `tls_ca_cert`",
            ),
            ("-cert own.pem", "tls_ca_cert = 'own.pem'", "pass"),
            (
                "-cert first.pem",
                CA,
                "fail: certificate is of X.509 version 1, and must be made again with a subjectAltName; see `tls_insecure`",
            ),
            ("-cert first.pem", INSECURE, "pass"),
            (
                "-cert nameless.pem",
                CA,
                "fail: certificate has no subjectAltName",
            ),
            (
                "-cert other.pem",
                CA,
                "fail: certificate is for a.example, 192.0.2.9, and not for web.example; see `tls_server_name`",
            ),
            ("-cert client.pem", CA, "fail: certificate lacks serverAuth"),
            (
                "-cert critical.pem",
                CA,
                "fail: certificate has a critical extension",
            ),
        ],
    );
}

#[test]
fn refusals_are_explained() {
    let site = site();
    let host = &site.edge;
    certificates(host);
    for (name, kind) in [
        ("p521", "ec -pkeyopt ec_paramgen_curve:P-521"),
        ("pss", "rsa-pss"),
    ] {
        host.run(&format!("openssl req -x509 -newkey {kind} -nodes -keyout {name}.key -out {name}.pem -subj /CN=lab"));
    }

    let wants_certificate = "the server wants a client certificate; see `tls_client_cert`";
    let p521 = "fail: the server has only a certificate of type P-521";
    expect_of_servers(
        host,
        &[
            ("-cert p521.pem -key p521.key", CA, p521),
            ("-cert p521.pem -key p521.key -tls1_2", CA, p521),
            ("-cert p521.pem -key p521.key", INSECURE, "pass"),
            (
                "-cert pss.pem -key pss.key",
                CA,
                "fail: the server has only a certificate of type RSA-PSS",
            ),
            ("-cert pss.pem -key pss.key", INSECURE, "pass"),
            (
                "-groups P-521",
                CA,
                "fail: the server wants the key exchange P-521",
            ),
            (
                "-groups X448",
                CA,
                "fail: the server wants the key exchange X448",
            ),
            (
                "-groups ffdhe3072",
                CA,
                "fail: the server wants the key exchange ffdhe3072",
            ),
            ("-groups X448:P-256", CA, "pass"),
            (
                "-tls1_2 -cipher ECDHE-ECDSA-AES128-SHA",
                CA,
                "fail: the server seems to have no cipher in common",
            ),
            (
                "-tls1 -cipher ALL:@SECLEVEL=0",
                CA,
                "fail: the server has neither TLS 1.2 nor 1.3",
            ),
            (
                "-tls1_2 -Verify 1",
                CA,
                "fail: the server wants a client certificate",
            ),
            (
                "-Verify 1",
                CA,
                &format!("fail: no HTTP response: {wants_certificate}"),
            ),
            (
                "-Verify 1 -alpn h2",
                &format!("{CA}, version = 2"),
                &format!("fail: no HTTP/2 response: {wants_certificate}"),
            ),
        ],
    );
}

#[test]
fn refusal_is_diagnosed_once() {
    let site = site();
    certificates(&site.edge);
    let line = "openssl s_server -www -accept 4000 -cert good.pem -key key.pem \
                -tls1_2 -cipher ECDHE-ECDSA-AES128-SHA";
    let server = site.edge.start("server", line);
    site.edge.wait_for_port("127.0.0.1:4000");
    let vip = "[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\n\
               check = { type = 'tcp', interval = '300ms', timeout = '250ms', \
               tcp = { host = '127.0.0.1', port = 4000, tls = true, tls_insecure = true } }";
    let felis = start(&site, &format!("{HEAD}{vip}"));
    let check = || felis.vip("web")["checks"][0].clone();
    let is_diagnosed = || {
        check()["last_detail"]
            .to_string()
            .contains("no cipher in common")
    };
    wait_until("the diagnosis", is_diagnosed);

    let refusals = || server.log().matches("no shared cipher").count() as u64;
    let probes = || check()["consecutive_failures"].as_u64().unwrap();
    let (probes_before, refusals_before) = (probes(), refusals());
    felis.wait_for_probes("web", 5);
    // One probe may be under way at each end.
    assert!((3..=probes() - probes_before + 2).contains(&(refusals() - refusals_before)));
    assert!(is_diagnosed());
}

#[test]
fn close_notify_is_not_needed() {
    let site = site();
    certificates(&site.edge);
    // Python closes its TLS sockets with no close_notify.
    site.edge.write(
        "server.py",
        r#"
import http.server, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("good.pem", "key.pem")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nfine")
server = http.server.HTTPServer(("", 443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"#,
    );
    let _python = site.edge.start("python", "python3 server.py");
    site.edge.wait_for_port("127.0.0.1:443");

    let keys = format!("url = 'https://web.example', {CA}, response_text = 'fine'");
    expect(&site.edge, "10s", &[("http", &keys, "pass")]);
}

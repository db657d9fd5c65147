//! No failing `sql` check gets its host blocked by `max_connect_errors`.

use felis_lab::{Felis, Process, Signal, Site, wait_until};

use super::{
    certificates,
    sql::{MARIADB, administer, mariadb},
};
use crate::{HEAD, assert_has, start};

/// MariaDB on the router, which blocks a host at its third error. It counts none for loopback.
fn server(site: &Site, options: &str) -> Process {
    certificates(&site.router);
    site.edge.write("ca.pem", site.router.run("cat ca.pem"));
    site.edge.write("own.pem", site.router.run("cat own.pem"));
    mariadb(
        &site.router,
        &format!("--max-connect-errors=3 --performance-schema {options}"),
    )
}

fn config(keys: &str) -> String {
    let sql = format!("driver = 'mysql', host = '192.0.2.1', password = 's3cret', {keys}");
    let check =
        format!("type = 'sql', interval = '200ms', timeout = '190ms', fall = 1, sql = {{ {sql} }}");
    format!("{HEAD}[[vips]]\nname = 'db'\nprefix = '198.18.0.1'\ncheck = {{ {check} }}")
}

fn counted_errors(site: &Site) -> String {
    let query = "select sum(count_handshake_errors) from performance_schema.host_cache";
    administer(&site.router, MARIADB, query)
}

#[track_caller]
fn wait_for_detail(felis: &Felis, words: &str) -> String {
    let detail = || felis.vip("db")["checks"][0]["last_detail"].to_string();
    wait_until(words, || detail().contains(words));
    detail()
}

const TLS: &str = "user = 'felis', tls = true, tls_server_name = 'web.example'";

#[test]
fn logins_that_felis_gives_up_are_not_counted() {
    let site = Site::new();
    let server = server(&site, "");
    let felis = start(&site, &config(&format!("{TLS}, tls_ca_cert = 'own.pem'")));
    wait_for_detail(&felis, "not from a trusted CA");
    felis.wait_for_probes("db", 10);
    assert_eq!(counted_errors(&site), "0");
    assert!(!server.log().contains("'felis'"), "{}", server.log());

    felis.reload(&config(&format!("{TLS}, tls_ca_cert = 'ca.pem'")));
    felis.wait_for_state("db", "announced");
}

#[test]
fn server_without_tls_counts_nothing() {
    let site = Site::new();
    let _server = server(&site, "--skip-ssl");
    let felis = start(&site, &config(&format!("{TLS}, tls_ca_cert = 'ca.pem'")));
    wait_for_detail(&felis, "does not offer TLS");
    felis.wait_for_probes("db", 10);
    assert_eq!(counted_errors(&site), "0");
}

/// Hands port 3307 on to the server, and delays its every word past the check's timeout.
const SLOW_PROXY: &str = "
import asyncio
async def copy(reader, writer, delay):
    while data := await reader.read(65536):
        await asyncio.sleep(delay)
        writer.write(data)
    writer.close()
async def serve(reader, writer):
    server = await asyncio.open_connection('192.0.2.1', 3306)
    await asyncio.gather(copy(reader, server[1], 0), copy(server[0], writer, 0.3))
async def main():
    await (await asyncio.start_server(serve, '', 3307)).serve_forever()
asyncio.run(main())
";

#[test]
fn timeouts_are_not_counted() {
    let site = Site::new();
    let _server = server(&site, "");
    site.router.write("proxy.py", SLOW_PROXY);
    let _proxy = site.router.start("proxy", "python3 proxy.py");
    wait_until("the proxy", || site.router.run("ss -ltn").contains(":3307"));
    let felis = start(&site, &config("user = 'felis', port = 3307"));
    wait_for_detail(&felis, "timed out");
    felis.wait_for_probes("db", 10);
    assert_eq!(counted_errors(&site), "0");
}

#[test]
fn a_frozen_server_is_announced_when_it_thaws() {
    let site = Site::new();
    let server = server(&site, "");
    let felis = start(&site, &config("user = 'felis'"));
    felis.wait_for_state("db", "announced");
    server.signal(Signal::STOP);
    wait_for_detail(&felis, "timed out");
    felis.wait_for_probes("db", 10);
    server.signal(Signal::CONT);
    felis.wait_for_state("db", "announced");
    assert_eq!(counted_errors(&site), "0");
}

#[test]
fn broken_handshakes_are_spaced_out() {
    let site = Site::new();
    let _server = server(
        &site,
        "--tls-version=TLSv1.2 --ssl-cipher=ECDHE-ECDSA-AES128-SHA",
    );
    let felis = start(&site, &config(&format!("{TLS}, tls_ca_cert = 'ca.pem'")));
    assert_has(
        wait_for_detail(&felis, "or MySQL would block this host"),
        "CBC ciphers",
    );
    felis.wait_for_probes("db", 5);
    assert_eq!(counted_errors(&site), "2");
}

//! `sql`, against PostgreSQL and MariaDB with their own authentication and TLS.

use felis_lab::{Host, Process, Site, wait_eq, wait_until};

use super::{certificates, client_certificate, expect, site};
use crate::{HEAD, start};

const TLS: &str = "tls = true, tls_ca_cert = 'ca.pem', tls_server_name = 'web.example'";
const LOGIN: &str = "password = '%{SECRET}'";

fn run_all(host: &Host, timeout: &str, driver: &str, cases: &[(String, &str)]) {
    let keys: Vec<_> = cases
        .iter()
        .map(|(keys, _)| format!("driver = '{driver}', {keys}"))
        .collect();
    let cases = keys
        .iter()
        .zip(cases)
        .map(|(keys, (_, result))| ("sql", &**keys, *result));
    expect(host, timeout, &cases.collect::<Vec<_>>());
}

fn query(sql: &str, jq: &str) -> String {
    format!("queries = [{{ sql = '''{sql}''', result_jq = '{jq}' }}]")
}

/// Returns what the client printed.
pub(super) fn administer(host: &Host, client: &str, sql: &str) -> String {
    let ran = felis_lab::Finished::of(host.line(client).arg(sql));
    ran.expect(0, "");
    ran.text.trim().into()
}

/// The daemon keeps one connection, and does not count its loss as a failure.
fn see_a_connection_kept(
    site: &Site,
    keys: &str,
    sessions: impl Fn() -> String,
    kill: impl Fn(&str) -> String,
) {
    let check = format!(
        "type = 'sql', interval = '1s', timeout = '990ms', sql = {{ {keys}, password = 's3cret', keep_alive = true }}"
    );
    let felis = start(
        site,
        &format!("{HEAD}[[vips]]\nname = 'db'\nprefix = '198.18.0.1'\ncheck = {{ {check} }}"),
    );
    felis.wait_for_state("db", "announced");
    wait_eq(|| sessions().lines().count(), 1);
    let session = sessions();
    let probe_now =
        || felis.http("POST /api/v1/vips/db/check").json()["checks"][0]["detail"].clone();
    assert_eq!(probe_now(), "q1 gave 1 row");
    assert_eq!(sessions(), session);

    kill(&session);
    wait_until("the session to end", || sessions() != session);
    assert_eq!(probe_now(), "q1 gave 1 row");
    assert_eq!(
        felis.vip("db")["checks"][0]["recent_failures"],
        serde_json::json!([])
    );
}

const PSQL: &str = "/usr/lib/postgresql/15/bin/psql -h /run/lab/edge/pg -U nobody -d postgres -Atc";

fn postgres(host: &Host) -> Process {
    let as_nobody = "setpriv --reuid nobody --regid nogroup --clear-groups --pdeathsig keep /usr/lib/postgresql/15/bin";
    host.run("install -d -o nobody pg");
    host.run(&format!(
        "{as_nobody}/initdb -D pg --no-sync --no-locale -E UTF8"
    ));
    host.run("install -o nobody -m 600 key.pem good.pem ca.pem pg");
    host.write(
        "pg/pg_hba.conf",
        "local all all trust\nhost all plain all password\nhost all old all md5\nhostssl all prober all cert\n\
         hostssl all secure all scram-sha-256\nhost all secure all reject\nhost all all all scram-sha-256\n",
    );
    let tls = "-c ssl=on -c ssl_cert_file=good.pem -c ssl_key_file=key.pem -c ssl_ca_file=ca.pem";
    let server = host.start("postgres", &format!("{as_nobody}/postgres -D pg -h * -k /run/lab/edge/pg -c fsync=off -c dynamic_shared_memory_type=mmap {tls}"));
    server.wait_for_log("ready to accept connections");
    administer(
        host,
        PSQL,
        "create user felis password 's3cret'; create user plain password 's3cret'; create user secure password 's3cret'; \
         create user prober; create user accent password 'Ⅸ é'; \
         set password_encryption = md5; create user old password 's3cret'",
    );
    server
}

fn postgres_logins(host: &Host) {
    let user = |name: &str| format!("user = '{name}', database = 'postgres', {LOGIN}");
    let felis = user("felis");
    run_all(
        host,
        "20s",
        "postgres",
        &[
            (felis.clone(), "pass: q1 gave 1 row"),
            (user("plain"), "pass"),
            (user("old"), "pass"),
            (
                "user = 'accent', database = 'postgres', password = 'Ⅸ é'".into(),
                "pass",
            ),
            (format!("{}, {TLS}", user("secure")), "pass"),
            (
                user("secure"),
                "fail: cannot log in: pg_hba.conf rejects connection",
            ),
            (
                format!("{}, {TLS}, tls_client_cert = 'both.pem'", user("prober")),
                "pass",
            ),
            (
                format!("{}, {TLS}", user("prober")),
                "fail: cannot log in: connection requires a valid client certificate",
            ),
            (
                format!("{felis}, tls = true, tls_ca_cert = 'own.pem'"),
                "fail: cannot log in: certificate is not from a trusted CA",
            ),
            (
                "user = 'felis', password = 'wrong'".into(),
                "fail: cannot log in: password authentication failed for user \"felis\" (28P01)",
            ),
            (
                format!("user = 'felis', {LOGIN}"),
                "fail: cannot log in: database \"felis\" does not exist",
            ),
        ],
    );
}

fn postgres_queries(host: &Host) {
    let felis = format!("user = 'felis', database = 'postgres', {LOGIN}");
    let types = "select 1::int8 a, 2.5 b, true c, null d, '7' e, pg_is_in_recovery() f";
    run_all(
        host,
        "20s",
        "postgres",
        &[
            (
                format!(
                    "{felis}, {}",
                    query(
                        types,
                        r#". == [{a: 1, b: 2.5, c: true, d: null, e: "7", f: false}]"#
                    )
                ),
                "pass",
            ),
            (
                format!("{felis}, {}", query("select 45 lag", ".[0].lag < 30")),
                r#"fail: query q1: `result_jq` gave false, expected true; the rows are "[{"lag":45}]""#,
            ),
            (
                format!(
                    "{felis}, max_rows = 3, {}",
                    query("select generate_series(1, 5000)", "length == 3")
                ),
                "pass: q1 gave 5000 rows",
            ),
            (
                format!("{felis}, {}", query("select 1 where false", ". == []")),
                "pass: q1 gave 0 rows",
            ),
            (
                format!(
                    "{felis}, queries = [{{}}, {{ name = 'orders', sql = 'select %{{SECRET}}' }}]"
                ),
                "fail: query orders: column \"***\" does not exist (42703)",
            ),
            (
                format!("{felis}, {}", query("select repeat('x', 2000000)", "true")),
                "fail: query q1: a message is past the limit of 1 MiB",
            ),
            (
                format!(
                    "{felis}, {}",
                    query(
                        "select repeat('x', 20000) from generate_series(1, 99)",
                        "true"
                    )
                ),
                "fail: query q1: the rows are past the limit of 1 MiB",
            ),
        ],
    );
    run_all(
        host,
        "3s",
        "postgres",
        &[(
            format!("{felis}, {}", query("select pg_sleep(4)", "")),
            "fail: timed out after 3s while waiting for a query's result; that is query q1",
        )],
    );
}

#[test]
fn sql_against_postgresql() {
    let site = site();
    certificates(&site.edge);
    client_certificate(&site.edge, "prober");
    let server = postgres(&site.edge);
    postgres_logins(&site.edge);
    postgres_queries(&site.edge);
    assert!(!server.log().contains("unexpected EOF"), "{}", server.log());

    see_a_connection_kept(
        &site,
        "driver = 'postgres', user = 'plain', database = 'postgres'",
        || {
            administer(
                &site.edge,
                PSQL,
                "select pid from pg_stat_activity where usename = 'plain'",
            )
        },
        |id| {
            administer(
                &site.edge,
                PSQL,
                &format!("select pg_terminate_backend({id})"),
            )
        },
    );
}

pub(super) const MARIADB: &str = "mariadb --no-defaults -S maria.sock -NBe";

pub(super) fn mariadb(host: &Host, options: &str) -> Process {
    let [data, socket, key, certificate, ca] =
        ["maria", "maria.sock", "key.pem", "good.pem", "ca.pem"]
            .map(|name| host.path(name).display().to_string());
    let usual = format!("--no-defaults --user=root --datadir={data} --innodb-log-file-size=4M");
    host.run(&format!("mariadb-install-db {usual} --skip-test-db"));
    let tls = format!("--ssl-key={key} --ssl-cert={certificate} --ssl-ca={ca}");
    let server = host.start(
        "mariadb",
        &format!("mariadbd {usual} --socket={socket} {tls} {options}"),
    );
    server.wait_for_log("ready for connections");
    administer(
        host,
        MARIADB,
        "create database shop; create user felis identified by 's3cret'; create user open; \
         create user secure identified by 's3cret' require x509; create user kept identified by 's3cret'; \
         create user local identified via unix_socket; \
         create procedure shop.delay() select 3 as seconds; grant all on shop.* to felis",
    );
    server
}

fn mariadb_queries(host: &Host) {
    let felis = format!("user = 'felis', database = 'shop', {LOGIN}");
    let types = "select 18446744073709551615 > 0 a, 2.5 b, null c, '' d, 'é' e, @@read_only f";
    run_all(
        host,
        "20s",
        "mysql",
        &[
            (felis.clone(), "pass: q1 gave 1 row"),
            ("user = 'open'".into(), "pass"),
            (
                format!(
                    "{felis}, {TLS}, {}",
                    query(
                        "show status like 'Ssl_version'",
                        r#".[0].Value == "TLSv1.3""#
                    )
                ),
                "pass",
            ),
            (
                format!(
                    "{felis}, {}",
                    query(
                        types,
                        r#". == [{a: 1, b: 2.5, c: null, d: "", e: "é", f: 0}]"#
                    )
                ),
                "pass",
            ),
            (
                format!(
                    "{felis}, queries = [{{ sql = 'call delay()', result_jq = '.[0].seconds == 3' }}, {{ sql = 'do 1' }}, {{}}]"
                ),
                "pass: q1 gave 1 row, q2 gave 0 rows, q3 gave 1 row",
            ),
            (
                format!(
                    "{felis}, max_rows = 3, {}",
                    query("select * from seq_1_to_5000", "length == 3")
                ),
                "pass: q1 gave 5000 rows",
            ),
            (
                format!("{felis}, {}", query("select * from orders", "")),
                "fail: query q1: Table 'shop.orders' doesn't exist (1146)",
            ),
            (
                format!("user = 'secure', {LOGIN}, {TLS}, tls_client_cert = 'both.pem'"),
                "pass",
            ),
        ],
    );
}

#[test]
fn sql_against_mariadb() {
    let site = site();
    certificates(&site.edge);
    client_certificate(&site.edge, "prober");
    let _server = mariadb(&site.edge, "--skip-name-resolve");
    mariadb_queries(&site.edge);
    wait_eq(
        || administer(&site.edge, MARIADB, "show global status like 'Aborted%'"),
        "Aborted_clients\t0\nAborted_connects\t0\nAborted_connects_preauth\t0",
    );

    let felis = format!("user = 'felis', database = 'shop', {LOGIN}");
    run_all(
        &site.edge,
        "20s",
        "mysql",
        &[
            (
                "user = 'felis', password = 'wrong'".into(),
                "fail: cannot log in: Access denied for user 'felis'",
            ),
            (
                format!("user = 'secure', {LOGIN}, {TLS}"),
                "fail: cannot log in: Access denied",
            ),
            (
                "user = 'local'".into(),
                "fail: cannot log in: Access denied",
            ),
            (
                format!("{felis}, {}", query("select repeat('x', 2000000)", "")),
                "fail: query q1: a message is past the limit of 1 MiB",
            ),
        ],
    );
    run_all(
        &site.edge,
        "20s",
        "postgres",
        &[(
            "user = 'felis', port = 3306".into(),
            "fail: cannot log in: ",
        )],
    );

    see_a_connection_kept(
        &site,
        "driver = 'mysql', user = 'kept'",
        || {
            administer(
                &site.edge,
                MARIADB,
                "select id from information_schema.processlist where user = 'kept'",
            )
        },
        |id| administer(&site.edge, MARIADB, &format!("kill {id}")),
    );
}

//! Every type of check, against real servers, through `felis check` and the daemon.

mod answers;
mod dns;
mod http;
mod in_common;
mod kafka;
mod mysql_blocking;
mod mysql_login;
mod others;
mod proxy_protocol;
mod sql;
mod this_node;
mod tls;

use std::fmt::Write as _;

use felis_lab::{Felis, Finished, Host, Service, Site};

use crate::{HEAD, assert_has, binary, cli, start};

/// Runs checks once. Each case is a type, its table's keys, and the start of "result: detail".
#[track_caller]
fn expect(host: &Host, timeout: &str, cases: &[(&str, &str, &str)]) {
    let mut config = HEAD.to_owned();
    for (number, (kind, keys, _)) in (0..).zip(cases) {
        let check = format!(
            "type = '{kind}', interval = '1m', timeout = '{timeout}', {kind} = {{ {keys} }}"
        );
        writeln!(
            config,
            "[[vips]]\nname = '{number:03}'\nprefix = '{}'\ncheck = {{ {check} }}",
            Site::address(number)
        )
        .unwrap();
    }

    Felis::configure(host, &config);
    let mut command = host.command(binary());
    command
        .args(["check", "--config", "felis.toml", "--format", "json"])
        .env("SECRET", "s3cret")
        .env("http_proxy", "http://127.0.0.1:1");

    let ran = Finished::of(&mut command);
    let report: serde_json::Value =
        serde_json::from_str(ran.text.split("\nwarning: ").next().unwrap())
            .unwrap_or_else(|_| panic!("{}", ran.text));
    let mut wrong = String::new();
    for (vip, (kind, keys, expected)) in report["vips"].as_array().unwrap().iter().zip(cases) {
        let found = format!(
            "{}: {}",
            vip["checks"][0]["result"].as_str().unwrap(),
            vip["checks"][0]["detail"].as_str().unwrap()
        );
        if !found.starts_with(expected) {
            writeln!(
                wrong,
                "{kind} {{ {keys} }}\n  expected {expected}\n  found    {found}"
            )
            .unwrap();
        }
    }

    assert!(wrong.is_empty(), "{wrong}");
    assert!(!ran.text.contains("s3cret"), "{}", ran.text);
    assert_eq!(
        ran.code == 0,
        cases.iter().all(|case| case.2.starts_with("pass"))
    );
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
    host.run(&format!(
        "openssl req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=lab"
    ));
    host.run(&format!(
        "openssl req {key} -keyout key.pem -out request.pem {name}"
    ));
    host.run(&format!(
        "openssl req -x509 -key key.pem -out own.pem {name}"
    ));
    host.write("index.txt", "");
    host.write(
        "ca.cnf",
        "[ca]\ndefault_ca=c\n[c]\ndatabase=index.txt\nunique_subject=no\nrand_serial=yes\n\
         policy=p\ncopy_extensions=copy\n[p]\nCN=supplied\n",
    );
    for (file, until) in [("good", "20991231000000Z"), ("expired", "20200102030405Z")] {
        let signing = "ca -batch -notext -config ca.cnf -md sha256 -outdir . \
                       -cert ca.pem -keyfile ca.key -in request.pem";
        host.run(&format!(
            "openssl {signing} -startdate 20200101000000Z -enddate {until} -out {file}.pem"
        ));
    }
}

/// After `certificates`: `client.pem` and `client.key` for `user`, and `both.pem` with the two.
fn client_certificate(host: &Host, user: &str) {
    host.run(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout client.key \
         -out client.pem -CA ca.pem -CAkey ca.key -subj /CN={user} -addext basicConstraints=CA:FALSE"
    ));
    host.write("both.pem", host.run("cat client.key client.pem"));
}

#[test]
fn withdrawn_vip_recovers() {
    let site = Site::new();
    let _remote = Service::http(&site.router, 80);
    for (vip, subnet) in [
        ("198.51.100.10", "192.0.2.1"),
        ("2001:db8:f::10", "2001:db8::1"),
    ] {
        site.edge.add_to_loopback(vip);
        site.edge
            .run(&format!("ip route add {subnet} dev eth0 src {vip}"));
    }

    let checks = [("a", "192.0.2.1"), ("b", "2001:db8::1")].map(|(name, host)| {
        format!("{{ name = '{name}', type = 'http', timeout = '900ms', http.host = '{host}' }}")
    });
    let vip = format!(
        "[[vips]]\nname = 'web'\nprefixes = ['198.51.100.10', '2001:db8:f::10']\nchecks = [{}]",
        checks.join(", ")
    );
    let felis = start(&site, &format!("{HEAD}local_address = '192.0.2.2'\n{vip}"));
    felis.wait_for_state("web", "announced");
    assert_eq!(felis.packets("web"), (0, 0));
}

#[test]
fn check_prints_results() {
    let site = site();
    let checks = "[{ name = 'web', type = 'http', timeout = '900ms' }, \
                  { name = 'maintenance', type = 'tcp', tcp.port = 1 }]";
    Felis::configure(
        &site.edge,
        &format!(
            "{HEAD}[[vips]]\nname = 'v'\nprefix = '198.18.0.1'\nchecks = {checks}\n\
             checks_policy = 'web && !maintenance'"
        ),
    );

    let ran = cli(&site.edge, "check --config felis.toml");
    ran.expect(0, "v    (verdict)    healthy");
    assert_has(&ran.text, "v    maintenance  fail");
    cli(
        &site.edge,
        "check --config felis.toml --vip v --check maintenance --timeout 2s",
    )
    .expect(1, "unhealthy");
    cli(&site.edge, "check --config felis.toml --vip w").expect(2, "no VIP named `w`");
}

//! From anycast-healthchecker. Its own code runs each service too, and the verdicts must agree.

use std::{collections::BTreeMap, fmt::Write as _};

use felis_lab::{Felis, Host, Lab, Service};
use serde_json::Value;

use super::import;
use crate::{HEAD, assert_has, binary, cli};

const SERVICES: &str = r#"
# The team's own.
[web.example]
    check_cmd = /usr/bin/curl -sSf -m 5 -o /dev/null
        -H 'Host: web.example' http://127.0.0.1/%(path)s?load=100%%25
    path: ready
    ip_prefix = 198.51.100.1/32

[dns]
check_cmd = dig +short +time=1 @127.0.0.1 example.com SOA -p 5353
Check_Timeout = 30
ip_prefix = 2001:db8:f::53/128
ip_check_disabled = yes

[script]
check_cmd = sh -c 'test "$0" = "%%"{x}' %%{x}
ip_prefix = 198.51.100.3/32

[follows]
check_cmd = curl -L http://127.0.0.1/
ip_prefix = 198.51.100.4/32

[fixed]
check_cmd = false
check_disabled = true
on_disabled = advertise
ip_prefix = 198.51.100.5/32

[retired]
check_cmd = true
check_disabled = true
ip_prefix = 198.51.100.6/32
"#;

#[test]
fn services() {
    let host = Lab::new().host("host");
    let service = Service::http(&host, 80);
    host.run("mkdir services.d");
    host.write("main.conf", "\u{feff}[DEFAULT]\r\ncheck_disabled = false\r\ncheck_timeout = 9.5\r\n[daemon]\r\nipv6 = true\r\n");
    host.write("services.d/team.conf", SERVICES);
    let (text, notes) = import(
        &host,
        "anycast-healthchecker main.conf services.d",
        "vips.toml",
    );
    for words in [
        "timeout = \"5s\"",
        "Host = \"web.example\"",
        "type = \"always\"",
        "fail_action = \"withdraw\"",
    ] {
        assert_has(&text, words);
    }
    for words in [
        "[daemon] is left out",
        "service dns: its timeout is cut to 9s",
        "service follows: its curl stays a command",
        "service dns: its dig stays a command",
        "service retired: it is left out",
    ] {
        assert_has(&notes, words);
    }

    Felis::configure(&host, &format!("include = 'vips.toml'\n{HEAD}"));
    cli(&host, "check -c felis.toml --vip web.example").expect(1, "198.51.100.1");
    cli(&host, "check -c felis.toml --skip-local-address --vip web.example --vip script --vip follows --vip fixed").expect(0, "status 200");
    assert_eq!(service.requests("/ready?load=100%25").len(), 1);

    host.write("bad.conf", "[a]\ncheck_disabled = no\ncheck_cmd = true\n");
    cli(&host, "import anycast-healthchecker bad.conf")
        .expect(2, "service a: ip_prefix is missing");
    cli(&host, "import anycast-healthchecker none.conf").expect(2, "cannot read none.conf");
}

/// Starts `servers.py`, and a DNS server.
fn servers(host: &Host) -> [felis_lab::Process; 2] {
    host.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
         -out cert.pem -subj /CN=localhost",
    );
    host.write("servers.py", include_str!("servers.py"));
    let http = host.start("http", "python3 servers.py");
    let dns = host.start(
        "dnsmasq",
        "dnsmasq -d --no-resolv --no-hosts --conf-file=/dev/null --local=/example/ \
         --host-record=a.example,192.0.2.7",
    );
    host.wait_for_port("127.0.0.1:443");
    host.wait_for_port("127.0.0.1:53");
    [http, dns]
}

/// Imports the services and runs them in both programs. Returns the notes, and for each service the
/// type of its check, anycast-healthchecker's verdict and felis's.
fn run_both(host: &Host, services: &str) -> (String, BTreeMap<String, (String, bool, bool)>) {
    let defaults = "[DEFAULT]\ncheck_disabled = false\ncheck_interval = 60\ncheck_timeout = 5\n";
    let daemon =
        "[daemon]\nipv6 = true\npidfile = ./pid\nbird_conf = ./4.conf\nbird6_conf = ./6.conf\n";
    host.write("main.conf", [defaults, daemon, services].concat());
    host.write("verdicts.py", include_str!("verdicts.py"));
    host.run("lab-python verdicts.py");
    let theirs: BTreeMap<String, bool> =
        serde_json::from_str(&host.run("cat verdicts.json")).unwrap();

    let (_, notes) = import(host, "anycast-healthchecker main.conf", "vips.toml");
    Felis::configure(host, &format!("include = 'vips.toml'\n{HEAD}"));
    let check = ["check", "-c", "felis.toml", "--format", "json"];
    let output = host.command(binary()).args(check).output().unwrap();
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let vips = report["vips"].as_array().unwrap();
    let verdicts = theirs.into_iter().map(|(name, is_up)| {
        let vip = vips.iter().find(|vip| vip["name"] == name);
        let check = vip.map_or(&Value::Null, |vip| &vip["checks"][0]);
        let kind = check["name"].as_str().unwrap_or("none").to_owned();
        (name, (kind, is_up, check["result"] == "pass"))
    });
    (notes, verdicts.collect())
}

/// Each line is the type of check that a command becomes, its verdict, and the command.
const COMMANDS: &str = include_str!("commands.txt");

#[test]
fn commands_keep_their_verdicts() {
    let host = Lab::new().host("host");
    let _servers = servers(&host);
    let cases: Vec<[&str; 3]> = COMMANDS
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| [&line[..4], line[5..9].trim_end(), &line[10..]])
        .collect();
    let mut services = String::new();
    for (number, [.., command]) in (1..).zip(&cases) {
        let keys = format!("ip_check_disabled = true\nip_prefix = 198.51.100.{number}");
        writeln!(services, "[{number:03}]\n{keys}\ncheck_cmd = {command}").unwrap();
    }

    let (_, verdicts) = run_both(&host, &services);
    assert_eq!(verdicts.len(), cases.len());
    let wrong = cases
        .iter()
        .zip(verdicts.values())
        .filter(|([kind, verdict, _], found)| {
            **found != ((*kind).to_owned(), *verdict == "up", *verdict == "up")
        });
    assert_eq!(wrong.collect::<Vec<_>>(), []);
}

#[test]
fn keys_keep_their_meaning() {
    let host = Lab::new().host("host");
    for address in [
        "198.51.100.1/32",
        "198.51.100.2/32",
        "198.51.100.64/26",
        "198.51.100.128/26",
        "2001:db8:f::1/128",
        "203.0.113.9/24",
    ] {
        host.add_to_loopback(address);
    }
    host.run("ip address add 198.51.100.3/32 dev lo label lo:1");

    let (notes, verdicts) = run_both(&host, include_str!("keys.conf"));
    assert_eq!(verdicts.len(), 18);
    for (name, (_, theirs, ours)) in verdicts {
        let differs = name.contains("differs");
        assert_eq!(
            (theirs, ours),
            (name.starts_with("up"), name.starts_with("up") != differs),
            "{name}"
        );
    }
    assert_has(
        &notes,
        "wanted that very address and length, and passed if the interface did not exist",
    );
}

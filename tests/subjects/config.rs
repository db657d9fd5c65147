//! Whole files, through the binary.

use std::fmt::Write;

use felis_lab::{Finished, Lab, Site};

use crate::{HEAD, binary, cli, repository, samples};

#[test]
fn manual_samples_are_valid() {
    let host = Lab::new().host("host");
    host.write("schema.json", cli(&host, "schema").text);
    host.run("mkdir conf.d");
    host.write("bgp.key", "x");
    host.write("site.key", felis_lab::Fleet::KEY);
    let mut files = Vec::new();
    let documents = std::fs::read_dir(repository().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for document in documents
        .chain([repository().join("README.md")])
        .filter(|path| path.extension() == Some("md".as_ref()))
    {
        for format in ["toml", "yaml"] {
            for sample in samples(&document, format) {
                // A sample of VIPs alone gets the rest of a file.
                let whole = if sample.contains("schema") {
                    sample
                } else if sample.contains("keep_connections") {
                    let site = "site = { nodes = ['192.0.2.11'], key = '%{file:site.key}' }";
                    format!("schema = 'v1'\n{site}\n{HEAD}{sample}")
                } else {
                    format!("schema = 'v1'\n{HEAD}{sample}")
                };
                files.push(host.write(
                    &format!(
                        "{}-{}.{format}",
                        document.file_stem().unwrap().display(),
                        files.len()
                    ),
                    whole,
                ));
            }
        }
    }

    assert!(files.len() >= 8, "{files:?}");
    files.extend(
        ["felis.toml", "felis.yaml"]
            .map(|name| repository().join("felis-userspace/dist").join(name)),
    );
    let script = "import json, sys, tomllib, jsonschema, yaml\n\
                  load = tomllib.load if sys.argv[1].endswith('toml') else yaml.safe_load\n\
                  jsonschema.validate(load(open(sys.argv[1], 'rb')), \
                  json.load(open('schema.json')))";
    let fits = |file: &std::path::Path| {
        Finished::of(
            host.command("/usr/bin/python3")
                .args(["-c", script])
                .arg(file),
        )
    };
    for file in &files {
        let ran = Finished::of(
            host.command(binary())
                .args(["validate", "--config"])
                .arg(file)
                .env("NODE", "192.0.2.11")
                .env("NODE6", "2001:db8:a::11")
                .env("BGP_KEY", "x")
                .env("RCON_PASSWORD", "x"),
        );
        ran.expect(0, "is valid");
        assert!(!ran.text.contains("warning"), "{}", ran.text);
        fits(file).expect(0, "");
    }

    fits(&host.write(
        "typo.toml",
        format!("schema = 'v1'\nvips = []\n{HEAD}pasive = true"),
    ))
    .expect(1, "pasive");
}

#[test]
fn validate_builds_probes() {
    let host = Lab::new().host("host");
    host.write("ca.pem", "not a certificate");
    let vip = |n, check| {
        format!("[[vips]]\nname = 'v{n}'\nprefix = '198.51.100.{n}'\ncheck = {{ {check} }}\n")
    };
    let vips = [
        vip(
            1,
            "type = 'http', http = { proto = 'https', tls_ca_cert = 'ca.pem' }",
        ),
        vip(2, "type = 'http', http.response_jq = 'nosuch(1)'"),
        vip(3, "type = 'exec', exec.command = 'curl -u a:hunter2 x'"),
    ];
    host.write("a.toml", format!("schema = 'v1'\n{HEAD}{}", vips.concat()));
    for command in ["validate", "check", "run"] {
        let ran = cli(&host, &format!("{command} --config a.toml"));
        for error in [
            "a.toml:10:66: tls_ca_cert: the file holds no PEM certificate",
            "a.toml:14:45: response_jq: jq has no `nosuch`",
            "a.toml:18:41: command: no shell splits",
        ] {
            ran.expect(2, error);
        }
        assert!(!ran.text.contains("hunter2"));
    }

    host.run("mkfifo pipe.toml");
    for (file, error) in [
        ("none.toml", "No such file"),
        ("pipe.toml", "not a regular file"),
        ("ca.pem", "must end in .toml"),
    ] {
        cli(&host, &format!("validate --config {file}")).expect(2, error);
    }
    cli(&host, "validate --confg a.toml").expect(2, "--config");
}

/// A YAML file of thirty lines that stands for nine to the thirtieth values.
fn alias_bomb() -> String {
    let mut bomb = "x-0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
    for n in 1..30 {
        writeln!(
            bomb,
            "x-{n}: &a{n} [{}]",
            format!("*a{}, ", n - 1).repeat(9)
        )
        .unwrap();
    }
    bomb
}

#[test]
fn limits_are_enforced_in_256_mb() {
    let host = Lab::new().host("host");
    let repeat =
        |count: u32, item: &dyn Fn(u32) -> String| (0..count).map(item).collect::<String>();
    let toml = |rest: String| format!("schema = 'v1'\n{HEAD}{rest}");

    let neighbor = |n| {
        format!(
            "[[bgp.neighbors]]\nname = 'n{n}'\naddress = '{}'\npeer_asn = 1\n",
            Site::address(n)
        )
    };
    let checks = repeat(33, &|n| format!("{{ type = 'always', name = 'c{n}' }},"));
    for (format, text, limit) in [
        ("toml", "#".repeat((64 << 20) + 1), "64 MiB"),
        ("toml", format!("a = {}", "[".repeat(1 << 20)), "64 levels"),
        (
            "toml",
            format!("{}a = 1", "a.".repeat(1 << 20)),
            "64 levels",
        ),
        ("yaml", "[".repeat(1 << 20), "64 levels"),
        (
            "json",
            "[".repeat(1 << 16) + &"]".repeat(1 << 16),
            "64 levels",
        ),
        (
            "json",
            format!("[{}0]", "0,".repeat(1 << 20)),
            "65,536 prefixes",
        ),
        ("yaml", "- ".repeat(1 << 20), "64 levels"),
        (
            "yaml",
            repeat(99, &|n| format!("x-{}: &a{} [*a{n}]\n", n + 1, n + 1)).replace("*a0", "x"),
            "64 levels",
        ),
        ("yaml", alias_bomb(), "alias expansion"),
        (
            "yaml",
            format!(
                "x-a: &a {}\nx-b: [{}]",
                "x".repeat(1 << 20),
                "*a, ".repeat(999)
            ),
            "alias expansion",
        ),
        (
            "toml",
            toml(repeat(65_537, &|n| {
                Site::vip(&format!("v{n}"), &Site::address(n).to_string())
            })),
            "65,536 prefixes",
        ),
        (
            "yaml",
            format!(
                "vips:\n{}",
                repeat(65_537, &|n| format!(
                    "- {{ name: v{n}, prefix: {} }}\n",
                    Site::address(n)
                ))
            ),
            "65,536 prefixes",
        ),
        ("toml", toml(repeat(256, &neighbor)), "256 neighbors"),
        (
            "toml",
            toml(format!(
                "[[vips]]\nname = 'v'\nprefix = '198.51.100.1'\nchecks = [{checks}]"
            )),
            "32 checks",
        ),
        (
            "toml",
            toml(Site::vip_with(
                "v",
                "198.51.100.1",
                "interval = '9ms', timeout = '1ms'",
                "",
            )),
            "limit of 10ms",
        ),
    ] {
        let file = host.write(&format!("big.{format}"), text);
        Finished::of(
            host.line("prlimit --data=256000000")
                .arg(binary())
                .args(["validate", "--config"])
                .arg(file),
        )
        .expect(2, limit);
    }
}

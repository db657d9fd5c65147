//! Installs what a task needs, and says so.

use std::{path::PathBuf, process::Command, thread};

use anyhow::{Result, bail};

use crate::shell::{Run, as_root, cargo, is_root, tools};

/// A Debian package.
#[derive(Clone, Copy)]
pub struct Package {
    name: &'static str,
    /// A program or a file by which to tell that it is there.
    witness: &'static str,
}

impl Package {
    pub const fn new(name: &'static str, witness: &'static str) -> Self {
        Self { name, witness }
    }
}

/// What every lab needs.
pub const LAB: &[Package] = &[
    Package::new("iproute2", "ip"),
    Package::new("util-linux", "nsenter"),
    Package::new("bird2", "bird"),
    Package::new("bpftool", "bpftool"),
    Package::new("curl", "curl"),
    Package::new("ethtool", "ethtool"),
    Package::new("nginx-light", "nginx"),
    Package::new("openssl", "openssl"),
];

/// The routers, servers and tools that the tests hold felis against.
pub const TESTS: &[Package] = &[
    Package::new("frr", "/usr/lib/frr/bgpd"),
    Package::new("gobgpd", "gobgpd"),
    Package::new("socat", "socat"),
    Package::new("libcap2-bin", "setcap"),
    Package::new("python3", "python3"),
    Package::new("dnsmasq-base", "dnsmasq"),
    Package::new("etcd-server", "etcd"),
    Package::new("tinyproxy-bin", "tinyproxy"),
    Package::new("nftables", "nft"),
    Package::new("iputils-ping", "ping"),
    Package::new("prometheus", "promtool"),
    Package::new("chromium", "chromium"),
    Package::new("chromium-driver", "chromedriver"),
    Package::new("tmux", "tmux"),
    Package::new("caddy", "caddy"),
    Package::new("tcpdump", "tcpdump"),
    Package::new("unbound", "unbound"),
    Package::new("bind9-dnsutils", "dig"),
    Package::new("redis-server", "redis-server"),
    Package::new("postgresql-15", "/usr/lib/postgresql/15/bin/postgres"),
    Package::new("mariadb-server-core", "mariadbd"),
    Package::new("mariadb-client-core", "mariadb"),
    Package::new("haproxy", "haproxy"),
    Package::new("kcat", "kcat"),
    Package::new(
        "monitoring-plugins-basic",
        "/usr/lib/nagios/plugins/check_disk",
    ),
    Package::new("strace", "strace"),
    Package::new("faketime", "faketime"),
    Package::new(
        "python3-jsonschema",
        "/usr/lib/python3/dist-packages/jsonschema",
    ),
    Package::new("python3-yaml", "/usr/lib/python3/dist-packages/yaml"),
];

/// Installing a router would start it on this machine. A policy that forbids this is laid over the
/// real one, in a mount namespace that ends with the installation, and the new units are then
/// disabled.
const INSTALL_QUIETLY: &str = r#"
set -e
units() { ls /etc/systemd/system/multi-user.target.wants 2>/dev/null || true; }
before=$(units)
policy=$(mktemp)
printf '#!/bin/sh\nexit 101\n' > "$policy"
chmod 755 "$policy"
if [ -e /usr/sbin/policy-rc.d ]; then
    mount --bind "$policy" /usr/sbin/policy-rc.d
    trap 'rm -f "$policy"' EXIT
else
    cp "$policy" /usr/sbin/policy-rc.d
    trap 'rm -f "$policy" /usr/sbin/policy-rc.d' EXIT
    trap 'exit 1' INT TERM
fi
apt-get update -qq || echo "some package lists are out of reach; trying with the others" >&2
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" > /dev/null
for unit in $(units); do
    echo "$before" | grep -qxF "$unit" || rm -f "/etc/systemd/system/multi-user.target.wants/$unit"
done
"#;

/// Installs the packages that are missing, without starting or enabling their services.
pub fn packages(wanted: &[Package]) -> Result<()> {
    let missing: Vec<_> = wanted
        .iter()
        .filter(|package| felis_lab::which(package.witness).is_none())
        .map(|package| package.name)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }

    if felis_lab::which("apt-get").is_none() {
        bail!(
            "install your distribution's counterparts of these Debian packages: {}",
            missing.join(" ")
        );
    }

    eprintln!(
        "Installing {} (their services stay off)",
        missing.join(", ")
    );
    as_root("unshare")
        .args(["--mount", "sh", "-c", INSTALL_QUIETLY, "install"])
        .args(missing)
        .run()
}

/// Installs and builds, and returns the result of each. Root does both at once. For anybody else,
/// sudo's prompt would get lost among cargo's lines.
pub fn beside<I: Send, B>(
    install: impl FnOnce() -> Result<I> + Send,
    build: impl FnOnce() -> Result<B>,
) -> Result<(I, B)> {
    if !is_root() {
        return Ok((install()?, build()?));
    }
    thread::scope(|scope| {
        let installing = scope.spawn(install);
        let product = build();
        let installed = installing.join().expect("installing does not panic");
        Ok((installed?, product?))
    })
}

/// Installs packages from `PyPI` into an environment of their own. Returns its folder of programs.
pub fn python_environment(name: &str, requirements: &[&str]) -> Result<PathBuf> {
    let environment = tools().join(name);
    let programs = environment.join("bin");
    let witness = environment.join("requirements");
    if std::fs::read_to_string(&witness).ok() != Some(requirements.join("\n")) {
        packages(&[Package::new(
            "python3-venv",
            "/usr/lib/python3.11/ensurepip",
        )])?;
        eprintln!(
            "Installing {} into {}",
            requirements.join(", "),
            environment.display()
        );
        Command::new("/usr/bin/python3")
            .args(["-m", "venv"])
            .arg(&environment)
            .run()?;
        Command::new(programs.join("pip"))
            .args(["install", "--quiet"])
            .args(requirements)
            .run()?;
        std::fs::write(witness, requirements.join("\n"))?;
    }
    Ok(programs)
}

/// The Python that the tests' OpenTelemetry receiver and anycast-healthchecker run on. Returns the
/// folder of `lab-python`.
pub fn lab_python() -> Result<PathBuf> {
    let requirements = [
        "anycast-healthchecker==0.9.10",
        "grpcio==1.86.1",
        "opentelemetry-proto==1.46.2",
    ];
    let programs = python_environment("lab", &requirements)?;
    let link = programs.join("lab-python");
    if !link.exists() {
        std::os::unix::fs::symlink("python", link)?;
    }
    Ok(programs)
}

/// Installs a tool from crates.io, unless it is there.
pub fn cargo_tool(name: &str, version: &str) -> Result<()> {
    let Some(mut install) = cargo_install(name, version) else {
        return Ok(());
    };
    install.arg("--locked").run()
}

/// The command that installs a tool from crates.io. `None` if it is there.
pub fn cargo_install(name: &str, version: &str) -> Option<Command> {
    let listed = std::fs::read_to_string(tools().join(".crates.toml")).unwrap_or_default();
    if listed.contains(&format!("\"{name} {version} ")) {
        return None;
    }
    eprintln!("Installing {name} {version} into {}", tools().display());
    let mut command = cargo();
    command
        .args(["install", "--quiet", name, "--version", version, "--root"])
        .arg(tools())
        // These tools run for seconds; an optimised build would take minutes longer.
        .arg("--debug")
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    Some(command)
}

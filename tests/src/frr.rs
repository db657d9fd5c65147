//! FRR as a router, with bfdd.

use serde_json::Value;

use crate::{Host, Process, wait_until};

pub struct Frr {
    host: Host,
    _daemons: Vec<Process>,
}

impl Frr {
    pub fn start(host: &Host, config: &str) -> Self {
        std::fs::create_dir_all("/run/frr").expect("the lab's /run");
        // FRR keeps crash logs there.
        rustix::mount::mount(
            "lab",
            "/var/tmp",
            "tmpfs",
            rustix::mount::MountFlags::empty(),
            None,
        )
        .expect("a private /var/tmp");

        // It must stay root to die with the lab, and insists on being in its own group.
        host.write("group", "root:x:0:\nfrrvty:x:1:root\n");
        host.run("mount --bind group /etc/group");
        let directory = host.path("").display().to_string();
        let daemons = ["zebra", "bfdd", "bgpd"].map(|name| {
            let places = format!(
                "--vty_socket {directory} -z {directory}zserv -i {directory}{name}.pid -f /dev/null"
            );
            let daemon = host.start(
                name,
                &format!("/usr/lib/frr/{name} -u root -g root -P 0 --log stdout {places}"),
            );
            wait_until(name, || host.path(&format!("{name}.vty")).exists());
            daemon
        });

        host.write("frr.conf", config);
        host.write("vtysh.conf", "");
        host.run("vtysh --vty_socket . --config_dir . -f frr.conf");
        Self {
            host: host.clone(),
            _daemons: daemons.into(),
        }
    }

    pub fn ask(&self, command: &str) -> String {
        let output = self
            .host
            .line("vtysh --vty_socket . --config_dir . -c")
            .arg(command)
            .output();
        String::from_utf8_lossy(&output.expect("vtysh runs").stdout).into()
    }

    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.ask(&format!("{command} json"))).unwrap_or_default()
    }

    /// FRR replaces its first BFD session once BGP has told it the interface, and that resets BGP.
    /// This waits for the session that lasts.
    pub fn wait_for_bfd(&self) {
        wait_until("FRR's BFD session", || {
            let session = &self.json("show bfd peers")[0];
            session["interface"].is_string() && session["status"] == "up"
        });
    }

    /// The first path to a prefix, or null.
    pub fn route(&self, prefix: &str) -> Value {
        let family = if prefix.contains(':') { "ipv6" } else { "ipv4" };
        self.json(&format!("show bgp {family} unicast {prefix}"))["paths"][0].clone()
    }
}

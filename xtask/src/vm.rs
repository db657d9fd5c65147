//! `cargo xtask vm`: the package on Debian 12's own kernel and systemd, provisioned as the Vagrant
//! lab's edges are.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use felis_lab::{Bird, Flow, Host, Lab, wait_eq};

use crate::{
    architecture::Architecture,
    guest::Guest,
    install::{self, Package},
    package,
    shell::{self, Run, root},
};

const VIP: &str = "198.51.100.10/32";

/// What Vagrant and its box would provide: a name, an address, and a way in. That is a shell on the
/// second serial port.
const GUEST_FILES: [(&str, &str); 3] = [
    ("etc/hostname", "edge1\n"),
    (
        "etc/systemd/network/lab.network",
        "[Match]\nType=ether\n[Network]\nAddress=192.0.2.11/24\nLinkLocalAddressing=no\n",
    ),
    (
        "etc/systemd/system/lab.service",
        "[Unit]\nAfter=multi-user.target\n[Service]\n\
         ExecStart=/bin/sh -c 'exec 0<>/dev/ttyS1 1>&0 2>&0; stty raw -echo; echo @@; \
         while read -r line; do eval \"$$line\" < /dev/null; echo; echo @@; done'\n[Install]\n\
         WantedBy=graphical.target\n",
    ),
];

pub fn run() -> Result<()> {
    let files = shell::prepare_then_be_root(|| {
        let tools = [
            Package::new("qemu-system-x86", "qemu-system-x86_64"),
            Package::new("debootstrap", "debootstrap"),
            Package::new("e2fsprogs", "mke2fs"),
        ];
        install::packages(&[install::LAB, &tools].concat())?;
        Ok(vec![
            package::deb(Architecture::Amd64)?,
            shell::target().join("vm"),
        ])
    })?;
    let deb = &files[0];
    let directory = &files[1];
    build_disk(deb, directory)?;

    let router = Lab::new().host("router");
    for line in [
        "ip tuntap add tap0 mode tap",
        "ip address add 192.0.2.254/24 dev tap0",
        "ip link set tap0 up",
    ] {
        router.run(line);
    }
    let bird = Bird::start(
        &router,
        &fs::read_to_string(root().join("vagrant/bird.conf"))?,
    );
    let mut guest = boot(&router, directory)?;
    examine(&mut guest, &bird)?;
    examine_restart(&mut guest, &bird)?;
    examine_stacked_devices(&mut guest)?;
    examine_vip_filter(&mut guest)?;
    examine_site(&mut guest)?;
    examine_crash(&mut guest)?;
    println!("\nThe package works in the virtual machine.");
    Ok(())
}

fn examine(guest: &mut Guest, bird: &Bird) -> Result<()> {
    guest.expect("export NO_COLOR=1 SYSTEMD_PAGER=; uname -r", "6.1.")?;
    guest.expect(
        "mount -o remount,ro /sys/fs/bpf; dpkg -i /root/felis.deb && echo installed; \
         mount -o remount,rw /sys/fs/bpf",
        "\ninstalled",
    )?;
    guest.expect(
        "cp /root/felis.deb /tmp; dpkg -i /tmp/felis.deb; systemctl start felis; \
         systemctl is-active felis",
        "inactive",
    )?;
    guest.expect(
        "sh /root/edge.sh 192.0.2.11 && systemctl is-active felis",
        "\nactive",
    )?;
    let main = "$(systemctl show -P MainPID felis)";
    // CAP_BPF, CAP_NET_RAW and CAP_NET_ADMIN.
    guest.expect(
        &format!("echo $(stat -c %U /proc/{main}) $(grep CapPrm /proc/{main}/status)"),
        "felis CapPrm: 0000008000003000",
    )?;
    guest.expect(
        "systemd-analyze security --threshold=29 felis > /tmp/score && tail -1 /tmp/score",
        "exposure level",
    )?;
    bird.wait_for_route("edge1", VIP);
    assert_eq!(
        bird.host.run("curl -sS -m 20 http://198.51.100.10/"),
        "edge1\n"
    );
    guest.expect("felis status", "attached  native")?;
    guest.expect("bpftool net show", "driver id")?;

    guest.run("systemctl stop nginx")?;
    wait_eq(|| bird.count("edge1"), 0);
    bird.host.run("ip route add 198.51.100.0/24 via 192.0.2.11");
    Flow::burst(&bird.host, "198.51.100.10", 25, 22);
    guest.expect(
        "bpftool map dump pinned /sys/fs/bpf/felis/vips",
        "\"action\": \"drop\"",
    )?;
    guest.expect(
        "felis status --format json | grep -m1 dropped_packets",
        "25",
    )?;
    guest.run("systemctl start nginx")?;

    let more = r#"[[vips]]\nname = "job"\nprefix = "198.51.100.11"\ncheck = { type = "exec", interval = "5s", timeout = "4s", exec.command = ["true"] }\n"#;
    guest.expect(
        &format!(
            "printf '{more}' >> /etc/felis/felis.toml; systemctl reload felis && echo reloaded"
        ),
        "reloaded",
    )?;
    wait_eq(|| bird.count("edge1"), 2);
    guest.expect(
        "echo 'typo = 1' >> /etc/felis/felis.toml; systemctl reload felis || echo refused",
        "refused",
    )?;
    guest.expect(
        "sleep 1; systemctl show -P StatusText felis",
        "2 announced, 0 pessimized, 0 withdrawn; neighbors: 1 of 1 established; the file is edited",
    )?;

    guest.expect(
        "felis drain --wait --reason kernel",
        "the traffic has stopped",
    )?;

    guest.run("systemctl reboot")?;
    guest.answer()?;
    guest.expect("felis status", "drained: kernel")?;
    // The file still has its typo.
    guest.expect("felis status", "running the last good configuration")?;
    guest.expect(
        "sed -i /typo/d /etc/felis/felis.toml; felis reload",
        "unchanged",
    )?;
    wait_eq(|| bird.count("edge1"), 2);
    assert_eq!(&*bird.routes("edge1")[VIP].communities, "(65535,0)");
    assert_eq!(bird.changes("edge1"), (2, 0));
    guest.expect("felis undrain; systemctl show -P NRestarts felis", "\n0")?;
    wait_eq(|| bird.wait_for_route("edge1", VIP).path, "65001");
    Ok(())
}

/// An upgrade of the package, which BIRD must not notice.
fn examine_restart(guest: &mut Guest, bird: &Bird) -> Result<()> {
    const MAIN: &str = "$(systemctl show -P MainPID felis)";
    wait_eq(|| bird.changes("edge1"), (4, 0));

    guest.expect("dpkg -i /root/felis.deb", "the old version still runs")?;
    guest.expect(&format!("old={MAIN}; readlink /proc/$old/exe"), "(deleted)")?;
    guest.expect("felis restart --dry-run", ": kept")?;
    guest.expect(
        "echo 'typo = 1' >> /etc/felis/felis.toml; felis restart; \
         echo status $?; sed -i /typo/d /etc/felis/felis.toml",
        "status 2",
    )?;
    guest.expect(
        "cp /etc/felis/felis.toml /root/good.toml; \
         sed -i 's/\"900ms\" }/\"900ms\", http.port = 81 }/' /etc/felis/felis.toml; \
         felis restart --safe; cp /root/good.toml /etc/felis/felis.toml",
        "would stop being healthy: web",
    )?;
    guest.expect(&format!("[ $old = {MAIN} ] && echo same"), "same")?;

    // The second is started by a main process that systemd did not start.
    for flag in ["", "--safe"] {
        guest.expect(
            &format!("old={MAIN}; felis restart {flag}; echo status $?"),
            "status 0",
        )?;
        guest.expect(
            &format!(
                "new={MAIN}; [ $old != $new ] && echo $(readlink /proc/$new/exe) \
                 $(stat -c %U /proc/$new) $(grep -E 'CapPrm|Seccomp:' /proc/$new/status)"
            ),
            "/usr/bin/felis felis CapPrm: 0000008000003000 Seccomp: 2",
        )?;
    }

    // Longer than the watchdog waits.
    guest.expect(
        "sleep 20; systemctl reload felis && \
         echo $(systemctl show -p NRestarts -p ActiveState felis)",
        "NRestarts=0 ActiveState=active",
    )?;
    guest.expect("bpftool map dump pinned /sys/fs/bpf/felis/vips", "job")?;
    assert_eq!(bird.changes("edge1"), (4, 0));

    guest.expect(
        &format!(
            "kill -STOP {MAIN}; until [ $(systemctl show -P NRestarts felis) = 1 ]; \
                  do sleep 1; done; journalctl -u felis | grep -i watchdog"
        ),
        "Watchdog timeout",
    )
}

/// A VLAN on a bond of two veths, with a router that is a namespace of the guest's. Not every
/// kernel that runs the tests has either.
fn examine_stacked_devices(guest: &mut Guest) -> Result<()> {
    let bond = |ip: &str, host: u8| {
        format!(
            "{ip} link add bond0 type bond mode balance-xor; for port in port1 port2; \
             do {ip} link set $port master bond0; done; {ip} link set bond0 up; \
             {ip} link add link bond0 name vlan7 up type vlan id 7; \
             {ip} address add 203.0.113.{host}/24 dev vlan7"
        )
    };
    guest.run(
        "systemctl stop felis systemd-networkd.socket systemd-networkd; \
         modprobe bonding max_bonds=0; ip netns add tor; for port in port1 port2; \
         do ip link add $port type veth peer name $port netns tor; done",
    )?;
    guest.run(&bond("ip", 2))?;
    guest.run(&bond("ip -n tor", 1))?;
    guest.run("ip -n tor route add default via 203.0.113.2")?;

    guest.expect(
        "sed -i s/192.0.2.254/203.0.113.1/ /etc/felis/felis.toml; systemctl start felis; \
         felis status | cat",
        "\nbond0      attached  native  up",
    )?;
    guest.run(
        "ip netns exec tor bash -c 'for n in $(seq 40); do echo > /dev/udp/198.51.100.11/9; done'",
    )?;
    guest.expect(
        "felis status --format json | grep -E -m2 '(passed|dropped)_packets'",
        ": 40",
    )
}

/// A `filter` and a capture, whose maps the daemon makes when it has given up its privileges.
fn examine_vip_filter(guest: &mut Guest) -> Result<()> {
    const DNS: &str = r#"[[vips]]\nname = "dns"\nprefix = "198.51.100.12"\ncheck = { type = "exec", interval = "5s", timeout = "4s", exec.command = ["true"] }\nfilter = { allow = "udp/53", per_source_pps = 100 }\n"#;

    guest.expect(
        &format!(
            "printf '{DNS}' >> /etc/felis/felis.toml; systemctl reload felis && echo reloaded"
        ),
        "reloaded",
    )?;
    guest.expect(
        "ip netns exec tor bash -c 'while sleep 0.2; do echo > /dev/udp/198.51.100.12/9; done' & \
         timeout 60 felis capture dns | grep -m1 'drop port'; kill $!",
        "> 198.51.100.12:9",
    )
}

/// The router's namespace becomes a second node. Their echoes cross the VLAN and the bond.
fn examine_site(guest: &mut Guest) -> Result<()> {
    const SITE: &str =
        r#"[site]\nnodes = ["203.0.113.1", "203.0.113.2"]\nkey = "a key for the lab"\n"#;
    const OTHER_NODE: &str = "schema = \"v1\"\\nvips = []\\napi.socket = \"/tmp/other.sock\"\\n\
        paths.state_dir = \"/tmp/other\"\\nxdp.pin_path = \"/sys/fs/bpf/other\"\\n\
        router = { asn = 65000, router_id = \"203.0.113.1\" }\\n\
        bgp.neighbors = [{ name = \"n\", address = \"203.0.113.2\", peer_asn = 65001 }]\\n";

    guest.run(
        "ip -n tor link set lo up; for on in '' 'ip netns exec tor'; do \
         for device in bond0 port1 port2; do $on ethtool -K $device txvlan off rxvlan off > \
         /dev/null; \
         done; done",
    )?;
    guest.run(&format!(
        "printf '{OTHER_NODE}{SITE}' > /tmp/other.toml; \
         systemd-run nsenter --net=/run/netns/tor felis run --config /tmp/other.toml"
    ))?;
    guest.expect(
        &format!("printf '{SITE}' >> /etc/felis/felis.toml; felis restart; echo status $?"),
        "status 0",
    )?;
    guest.expect(
        "timeout 60 sh -c 'until felis status | grep -q \"up *ready\"; do sleep 1; done'; \
         felis status | cat",
        "\n203.0.113.1  up     ready",
    )
}

/// With `keep_connections`, systemd holds the filter from a crash until the restart.
fn examine_crash(guest: &mut Guest) -> Result<()> {
    const KEPT: &str = r#"[[vips]]\nname = "kept"\nprefix = "198.51.100.13"\nkeep_connections = true\ncheck = { type = "always" }\n"#;
    const FILTERS: &str = "echo filters $(ip link | grep -q prog/xdp && echo on || echo off)";
    const STORED: &str = "timeout 60 sh -c 'until [ $(systemctl show -P NFileDescriptorStore felis) != 0 ]; \
                          do sleep 1; done'; echo status $?";

    guest.run(
        "mkdir -p /run/systemd/system/felis.service.d; \
         printf '[Service]\\nRestartSec=15\\n' > /run/systemd/system/felis.service.d/slow.conf; \
         systemctl daemon-reload",
    )?;
    guest.expect(
        &format!("printf '{KEPT}' >> /etc/felis/felis.toml; felis reload && {STORED}"),
        "status 0",
    )?;
    guest.expect(
        &format!("kill -9 $(systemctl show -P MainPID felis); sleep 5; systemctl is-active felis; {FILTERS}"),
        "activating\nfilters on",
    )?;
    guest.expect(
        "timeout 120 sh -c 'until felis healthcheck -q --live; do sleep 1; done' 2> /dev/null; felis status | cat",
        "attached",
    )?;
    guest.expect(STORED, "status 0")?;
    guest.expect(&format!("systemctl stop felis; {FILTERS}"), "filters off")
}

fn build_disk(deb: &Path, directory: &Path) -> Result<()> {
    let tree = directory.join("tree");
    if !directory.join("bootstrapped").exists() {
        eprintln!("Bootstrapping Debian 12 into {}", tree.display());
        fs::create_dir_all(directory)?;
        let include = "--include=linux-image-amd64,systemd-sysv,udev,dbus,iproute2,nginx-light,\
                       bpftool,ethtool";
        // In namespaces of its own, so that no mount or process of the installation outlives it.
        let mut bootstrap = Command::new("unshare");
        bootstrap
            .args([
                "--mount",
                "--pid",
                "--fork",
                "debootstrap",
                "--variant=minbase",
                include,
                "bookworm",
            ])
            .arg(&tree)
            .read()?;
        fs::write(directory.join("bootstrapped"), "")?;
    }

    for (path, content) in GUEST_FILES {
        fs::write(tree.join(path), content)?;
    }
    Command::new("chroot")
        .arg(&tree)
        .args(["systemctl", "--quiet", "enable", "lab", "systemd-networkd"])
        .run()?;
    fs::copy(deb, tree.join("root/felis.deb"))?;
    fs::copy(root().join("vagrant/edge.sh"), tree.join("root/edge.sh"))?;
    Command::new("mke2fs")
        .args(["-qF", "-t", "ext4", "-d"])
        .args([tree, directory.join("disk.img")])
        .arg("2G")
        .read()
        .map(drop)
}

/// Boots the guest. Its one network card is a tap device in the router's namespace.
fn boot(router: &Host, directory: &Path) -> Result<Guest> {
    eprintln!(
        "Booting; the console is in {}",
        directory.join("console.log").display()
    );
    let mut qemu = router.line(
        "qemu-system-x86_64 -kernel tree/vmlinuz -initrd tree/initrd.img \
         -drive file=disk.img,format=raw,if=virtio,cache=unsafe -device virtio-rng-pci \
         -netdev tap,id=lab,ifname=tap0,script=no,downscript=no \
         -device virtio-net-pci,netdev=lab -serial file:console.log",
    );
    qemu.args(["-append", "root=/dev/vda rw console=ttyS0 quiet"])
        .current_dir(directory);
    Guest::boot(router, qemu, "journalctl --no-pager -n 30 -u felis")
}

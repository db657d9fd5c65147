//! Namespaces, and the cables between them.
#![allow(unsafe_code, reason = "entering namespaces")]

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    process::{Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use crate::{Process, wait_until, which};

/// Proof that this thread is shut off from the machine's network, and has a `/run` of its own.
pub struct Lab(());

fn unshare(flags: UnshareFlags) {
    // SAFETY: only unsharing the table of descriptors could upset other threads, and that is not
    // asked for.
    unsafe { unshare_unsafe(flags) }.expect("a lab needs root: use `cargo xtask test`");
}

fn own_network() -> File {
    File::open("/proc/thread-self/ns/net").expect("this thread's network namespace")
}

fn enter(namespace: &File) -> std::io::Result<()> {
    Ok(move_into_link_name_space(
        namespace.as_fd(),
        Some(LinkNameSpaceType::Network),
    )?)
}

impl Lab {
    #[allow(
        clippy::new_without_default,
        reason = "it changes the thread, which a default should not"
    )]
    pub fn new() -> Self {
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET);
        mount_change(
            "/",
            MountPropagationFlags::REC | MountPropagationFlags::PRIVATE,
        )
        .expect("private mounts");
        mount("lab", "/run", "tmpfs", MountFlags::empty(), c"mode=0755").expect("a private /run");
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: most,
                maximum: most,
            },
        )
        .expect("the soft limit can be raised");
        Self(())
    }

    pub fn host(&self, name: &str) -> Host {
        let home = own_network();
        unshare(UnshareFlags::NEWNET);
        let host = Host {
            name: name.into(),
            namespace: own_network().into(),
            has_hostname: false,
        };
        enter(&home).expect("the way back");
        fs::create_dir_all(host.path("")).expect("a host's directory");
        host.sysctl("ipv6/conf/default/accept_dad", "0");
        host.run("ip link set lo up");
        host
    }

    /// Joins two hosts. Each end is a host, an interface's name, and its addresses.
    pub fn cable(&self, a: (&Host, &str, &str), b: (&Host, &str, &str)) {
        let (near, near_name, _) = a;
        let (far, far_name, _) = b;
        let namespace = far.namespace();
        near.run(&format!(
            "ip link add {near_name} type veth peer name {far_name} netns {}",
            namespace.display()
        ));
        for (host, interface, addresses) in [a, b] {
            for address in addresses.split_whitespace() {
                host.run(&format!("ip address add {address} dev {interface}"));
            }
            host.run(&format!("ip link set {interface} up"));
        }

        // The carrier comes up to a second late, and IPv6 is lost until then.
        for (host, interface, _) in [a, b] {
            wait_until("a link to come up", || {
                host.run(&format!("ip link show {interface}"))
                    .contains("state UP")
            });
        }
    }
}

/// A network namespace, and a directory.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    namespace: Arc<File>,
    /// Whether its commands see `name` as their host name.
    pub has_hostname: bool,
}

impl Host {
    /// The network namespace of a process, such as a container, as a host.
    pub fn of_process(name: &str, process: u32) -> Self {
        let namespace = File::open(format!("/proc/{process}/ns/net")).expect("a process");
        let host = Self {
            name: name.into(),
            namespace: namespace.into(),
            has_hostname: false,
        };
        fs::create_dir_all(host.path("")).expect("a host's directory");
        host
    }

    /// Puts an address on `lo`, and waits until it can be used. A new IPv6 address is tentative for
    /// a moment, even without duplicate address detection.
    #[track_caller]
    pub fn add_to_loopback(&self, address: impl std::fmt::Display) {
        self.run(&format!("ip address add {address} dev lo"));
        wait_until("the address to be usable", || {
            !self.run("ip address show dev lo").contains("tentative")
        });
    }

    pub fn namespace(&self) -> PathBuf {
        format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            self.namespace.as_raw_fd()
        )
        .into()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        Path::new("/run/lab").join(&self.name).join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let staged = self.path(&format!("{name}.tmp"));
        let path = self.path(name);
        fs::write(&staged, content)
            .and_then(|()| fs::rename(&staged, &path))
            .expect("a file in the lab");
        path
    }

    /// Does `work` on this host. The sockets that it opens and the threads that it starts stay
    /// there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let home = own_network();
        enter(&self.namespace).expect("a host's namespace");
        let result = work();
        enter(&home).expect("the way back");
        result
    }

    /// Sets a sysctl under `net`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("{name}: {error}"));
    }

    /// A program on this host, in its directory. It dies with the thread that starts it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let name = program.as_ref().to_string_lossy();
        let mut command = Command::new(
            which(&name).unwrap_or_else(|| panic!("no {name}: `cargo xtask test` installs it")),
        );
        command.current_dir(self.path("")).stdin(Stdio::null());
        let namespace = self.namespace.clone();
        let hostname = self.has_hostname.then(|| self.name.clone());
        // SAFETY: between fork and exec this only makes system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                if let Some(hostname) = &hostname {
                    unshare_unsafe(UnshareFlags::NEWUTS)?;
                    rustix::system::sethostname(hostname.as_bytes())?;
                }
                enter(&namespace).and(Ok(set_parent_process_death_signal(Some(Signal::KILL))?))
            });
        }
        command
    }

    /// A command from a line of words with no quoting.
    pub fn line(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().expect("a program"));
        command.args(words);
        command
    }

    /// Runs a line, and returns its output or, if it fails, its errors.
    pub fn try_run(&self, line: &str) -> Result<String, String> {
        let output = self
            .line(line)
            .output()
            .map_err(|error| error.to_string())?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(text(&output.stderr) + &text(&output.stdout))
        }
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        match self.try_run(line) {
            Ok(output) => output,
            Err(error) => panic!("`{line}` failed on {}: {error}", self.name),
        }
    }

    /// Starts a line in the background, with its output in a log of this name.
    pub fn start(&self, name: &str, line: &str) -> Process {
        Process::start(self.line(line), self.path(&format!("{name}.log")))
    }

    /// Waits until something takes connections on a TCP address.
    pub fn wait_for_port(&self, address: &str) {
        wait_until(address, || {
            self.enter(|| std::net::TcpStream::connect(address).is_ok())
        });
    }

    /// What `ip` knows of an interface, with its statistics.
    pub fn link(&self, interface: &str) -> serde_json::Value {
        let links = self.run(&format!("ip -json -stats link show {interface}"));
        serde_json::from_str::<serde_json::Value>(&links).expect("ip prints JSON")[0].take()
    }

    /// Makes one end of a veth behave as a wire does, which a filter that sends frames on needs:
    /// whole frames with their checksums go out, and XDP frames can come in.
    pub fn act_as_wire(&self, interface: &str) {
        self.run(&format!(
            "ethtool -K {interface} tx off tso off gso off gro on"
        ));
    }

    /// Has the host forward packets, and spread connections over equal paths.
    pub fn act_as_router(&self) {
        for family in ["ipv4", "ipv6"] {
            self.sysctl(&format!("{family}/conf/all/forwarding"), "1");
        }
        self.hash_five_tuples();
    }

    /// Has the host choose among equal paths as a router does.
    pub fn hash_five_tuples(&self) {
        /// Addresses, protocol and ports, and never the hash that a veth passes on from a socket.
        const FIVE_TUPLE: &str = "0x37";
        for family in ["ipv4", "ipv6"] {
            self.sysctl(&format!("{family}/fib_multipath_hash_policy"), "3");
            self.sysctl(&format!("{family}/fib_multipath_hash_fields"), FIVE_TUPLE);
        }
    }

    /// Adds nftables rules.
    pub fn load_rules(&self, rules: &str) {
        self.write("rules.nft", rules);
        self.run("nft -f rules.nft");
    }

    /// Whether an XDP program is on the interface.
    pub fn has_xdp(&self, interface: &str) -> bool {
        !self.link(interface)["xdp"].is_null()
    }
}

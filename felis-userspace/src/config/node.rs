//! The sections about the node itself: `api`, `logging`, `paths` and `xdp`.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;

use super::{
    Host, Interface, Secret,
    declare::{keywords, table},
    reader::{Key, Reader},
    value::Number,
};

pub const DEFAULT_SOCKET: &str = "/run/felis/felis.sock";
pub(super) const DEFAULT_STATE_DIR: &str = "/var/lib/felis";

table!(ApiTable {
    /// Where the status page, the metrics and the API listen; `:PORT` is every address. Default
    /// 127.0.0.1:59179.
    listen: SocketAddr,
    /// The Unix socket that commands use. Default /run/felis/felis.sock.
    socket: PathBuf,
    /// The bearer token that lets a request over TCP change things.
    token: Secret,
    /// Host names, besides the machine's own, under which the page and the API may be read.
    allowed_hosts: Vec<Host>,
    /// How long a request's head may take to arrive; 0 is for ever. Default 10s.
    read_header_timeout: Duration,
    /// How long a whole request may take to arrive. Default 30s.
    read_timeout: Duration,
    /// How long a reply may take to be made and sent. Default 60s.
    write_timeout: Duration,
    /// How long a connection may wait for its next request. Default 120s.
    idle_timeout: Duration,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Api {
    pub listen: SocketAddr,
    pub socket: PathBuf,
    pub token: Option<Secret>,
    pub allowed_hosts: BTreeSet<String>,
    pub timeouts: Timeouts,
}

/// The API's timeouts. `None` waits for ever.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeouts {
    pub read_header: Option<Duration>,
    pub read: Option<Duration>,
    pub write: Option<Duration>,
    pub idle: Option<Duration>,
}

impl ApiTable {
    pub fn resolve(self, reader: &mut Reader) -> Api {
        // The longest path that `sockaddr_un` holds.
        if self
            .socket
            .value
            .as_ref()
            .is_some_and(|path| path.as_os_str().len() > 107)
        {
            reader.error(
                self.socket.span,
                "past the limit of 107 bytes for a socket's path",
            );
        }

        if self
            .token
            .value
            .as_ref()
            .is_some_and(|token| !token.expose().bytes().all(|c| c.is_ascii_graphic()))
        {
            reader.error(self.token.span, "a token is printable ASCII with no spaces");
        }

        let timeout = |key: Key<Duration>, seconds| {
            Some(key.or(Duration::from_secs(seconds))).filter(|t| !t.is_zero())
        };
        Api {
            listen: self.listen.or((Ipv4Addr::LOCALHOST, 59179).into()),
            socket: self.socket.or(DEFAULT_SOCKET.into()),
            token: self.token.value,
            allowed_hosts: self
                .allowed_hosts
                .value
                .iter()
                .flatten()
                .map(ToString::to_string)
                .collect(),
            timeouts: Timeouts {
                read_header: timeout(self.read_header_timeout, 10),
                read: timeout(self.read_timeout, 30),
                write: timeout(self.write_timeout, 60),
                idle: timeout(self.idle_timeout, 120),
            },
        }
    }
}

keywords!(LogLevel {
    Debug = "debug",
    Info = "info",
    Warn = "warn",
    Error = "error",
});

keywords!(LogFormat {
    Text = "text",
    Json = "json",
});

table!(LoggingTable {
    /// The least severe lines to log. Default info.
    level: LogLevel,
    /// Default text.
    format: LogFormat,
    /// The least severe lines to export with `otel`. Default: as `level`.
    otel_level: LogLevel,
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logging {
    pub level: LogLevel,
    pub format: LogFormat,
    pub otel_level: LogLevel,
}

impl LoggingTable {
    pub fn resolve(self) -> Logging {
        let level = self.level.or(LogLevel::Info);
        Logging {
            level,
            otel_level: self.otel_level.or(level),
            format: self.format.or(LogFormat::Text),
        }
    }
}

table!(PathsTable {
    /// Where the drain lock is kept. Default /var/lib/felis.
    state_dir: PathBuf,
    /// Where `listen` checks read the socket tables. Default /proc.
    procfs: PathBuf,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Paths {
    pub state_dir: PathBuf,
    pub procfs: PathBuf,
}

impl PathsTable {
    pub fn resolve(self) -> Paths {
        Paths {
            state_dir: self.state_dir.or(DEFAULT_STATE_DIR.into()),
            procfs: self.procfs.or("/proc".into()),
        }
    }
}

keywords!(XdpMode {
    Auto = "auto",
    Native = "native",
    Generic = "generic",
});

table!(XdpTable {
    /// Whether to count and filter packets. Default true.
    enabled: bool,
    /// Where to attach. Default: the interfaces that lead to the neighbors.
    interfaces: Vec<Interface>,
    /// `auto` tries native mode and falls back to generic. Default auto.
    mode: XdpMode,
    /// Where the maps are pinned for bpftool. Default /sys/fs/bpf/felis.
    pin_path: PathBuf,
    /// Prefixes that are never dropped.
    exempt: Vec<IpNet>,
    /// How many prefixes reloads may grow to. Default: twice the number at start-up, with room for
    /// Kubernetes' pools, and at least 1,024.
    max_prefixes: Number<usize, 1, 65536>,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Xdp {
    pub enabled: bool,
    /// Where to attach. `None` is the interfaces that lead to the neighbors.
    pub interfaces: Option<BTreeSet<Interface>>,
    pub mode: XdpMode,
    pub pin_path: PathBuf,
    pub exempt: BTreeSet<IpNet>,
    /// The table's capacity. With `None`, it follows from the file that the daemon starts with.
    pub max_prefixes: Option<usize>,
}

impl XdpTable {
    pub fn resolve(self, prefixes: usize, reader: &mut Reader) -> Xdp {
        let enabled = self.enabled.or(true);
        let max_prefixes = self.max_prefixes.value.map(|number| number.0);
        if let Some(most) = max_prefixes.filter(|most| enabled && prefixes > *most) {
            reader.error(
                self.max_prefixes.span,
                format!("{prefixes} prefixes are more than xdp.max_prefixes ({most})"),
            );
        }

        if enabled && self.interfaces.value.as_ref().is_some_and(Vec::is_empty) {
            let remedy = "name an interface, leave the key out, or set `enabled = false`";
            reader.error(
                self.interfaces.span,
                format!("`interfaces` is empty: {remedy}"),
            );
        }

        Xdp {
            enabled,
            interfaces: self.interfaces.value.map(BTreeSet::from_iter),
            mode: self.mode.or(XdpMode::Auto),
            pin_path: self.pin_path.or("/sys/fs/bpf/felis".into()),
            exempt: self.exempt.value.into_iter().flatten().collect(),
            max_prefixes,
        }
    }
}

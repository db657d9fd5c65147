//! Commands and flags. The doc comments are the help, and the man pages.

use std::{net::SocketAddr, num::NonZeroU64, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum, builder::ArgPredicate};

use super::since::Since;
use crate::{
    config::{self, DEFAULT_PATH, parse_duration, parse_listen_address},
    status::{blocks::BlockDuration, sources::SourceGrouping},
};

/// Announces anycast VIPs over BGP while their services are healthy, and counts and filters their
/// traffic with XDP
///
/// Exit status: 0 is yes; 1 is no, or a failure at run time; 2 is bad flags or an unusable config
/// file.
#[derive(Parser)]
#[command(name = "felis", disable_help_subcommand = true)]
#[command(version = format!("{} ({})", crate::VERSION, crate::COMMIT))]
pub struct Arguments {
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run the daemon
    ///
    /// SIGHUP reloads the file. SIGTERM withdraws every route, waits for the traffic to leave, and
    /// exits; a second one cuts the wait short.
    Run {
        #[command(flatten)]
        file: File,
        /// Log everything, whatever the file says
        #[arg(long)]
        debug: bool,
        /// Take the place of the daemon that runs on the same paths, unseen by the routers
        #[arg(long)]
        take_over: bool,
        /// In Kubernetes: a folder of this pod's own. It then stands by while a newer pod serves
        #[arg(long, value_name = "FOLDER", requires = "take_over")]
        pod_dir: Option<PathBuf>,
        /// Let this pod be Ready although it has lost sessions or routes that the old one had
        #[arg(long, requires = "pod_dir")]
        force: bool,
        /// Be the daemon, and not the pod's first process
        #[arg(long, hide = true, requires = "pod_dir")]
        under_init: bool,
        /// If the file is unusable at start-up, run the last one that ran
        #[arg(long, conflicts_with = "pod_dir")]
        last_good: bool,
        /// Close standard error once that is done
        #[arg(long, hide = true, requires = "take_over")]
        awaited: bool,
        /// Also serve /metrics, and nothing else, on this address
        #[arg(long, value_name = "ADDRESS", value_parser = parse_listen_address)]
        metrics_bind_address: Option<SocketAddr>,
        /// Also serve /healthz and /readyz, and nothing else, on this address
        #[arg(long, value_name = "ADDRESS", value_parser = parse_listen_address)]
        health_probe_bind_address: Option<SocketAddr>,
    },
    /// Give a Kubernetes cluster's Services their addresses
    ///
    /// Of several, the one that holds the Lease works. SIGTERM gives that up, and exits 0.
    #[cfg(feature = "kubernetes")]
    Operator(Operator),
    /// Report every error in a config file
    Validate(Validate),
    /// Run the checks once, with no daemon and no privileges
    Check(Check),
    /// Have the daemon apply its file, all of it or nothing
    Reload(Reload),
    /// Have the service go over to the installed binary and the file as it is now, with no flap
    Restart(Restart),
    /// Show the VIPs, neighbors and interfaces, and why they are as they are
    Status {
        #[command(flatten)]
        daemon: Daemon,
        /// Show these in full instead
        #[arg(value_name = "VIP")]
        vips: Vec<String>,
        /// Show the VIPs on every node of the site
        #[arg(long)]
        site: bool,
        /// Of more than 1,000 VIPs, those whose names come after this one
        #[arg(long, value_name = "VIP", requires = "site")]
        after: Option<String>,
        #[arg(long, value_enum, ignore_case = true, default_value_t)]
        format: Format,
    },
    /// Show each route as it was sent, why any was not, and the default routes that are installed
    Routes {
        #[command(flatten)]
        daemon: Daemon,
        /// Only this neighbor's
        #[arg(long, value_name = "NAME")]
        neighbor: Option<String>,
        #[arg(long, value_enum, ignore_case = true, default_value_t)]
        format: Format,
    },
    /// Show each VIP's packets and bits a second, live
    Top {
        #[command(flatten)]
        daemon: Daemon,
        /// Show the busiest sources and ports instead, of one VIP or of all
        #[arg(long, value_name = "VIP", num_args = 0..=1)]
        sources: Option<Vec<String>>,
        /// How to group the sources. Default: the way in which one stands out
        #[arg(long, value_enum, ignore_case = true, requires = "sources")]
        by: Option<SourceGrouping>,
        /// Show every node's rates and share instead
        #[arg(long, conflicts_with = "sources")]
        site: bool,
    },
    /// Show the packets to VIPs, with what felis does to each and why
    Capture(Capture),
    /// Show recent transitions, reloads, drains and blocks
    Events(Events),
    /// Move traffic away from VIPs, or from the whole node, until `undrain`; it survives restarts
    Drain(Drain),
    /// Lift the maintenance lock of VIPs, or of the whole node, and end their hold-downs
    Undrain(Undrain),
    /// Scale the weights of VIPs, or of the whole node, to shed load; it survives restarts
    Weight(Weight),
    /// Drop the packets that some sources send to VIPs; it survives restarts
    ///
    /// No block touches the routers, the site's nodes, or a VIP's `filter.trust`.
    Block(Block),
    /// Lift the blocks of some sources
    Unblock(Unblock),
    /// Show the blocks, with the packets that each has dropped and the time that it has left
    Blocks {
        #[command(flatten)]
        daemon: Daemon,
        #[arg(long, value_enum, ignore_case = true, default_value_t)]
        format: Format,
    },
    /// Ask whether the daemon is ready
    Healthcheck(Healthcheck),
    /// Print a felis file that means what another program's configuration does
    ///
    /// Standard error lists whatever could not be carried over.
    #[command(subcommand)]
    Import(Import),
    /// Try a filter for `response_jq` or `result_jq`, and print its outputs
    JqTest {
        #[arg(allow_hyphen_values = true)]
        filter: String,
        /// The JSON to give it. Default: standard input
        #[arg(short, long, value_name = "FILE")]
        file: Option<PathBuf>,
    },
    /// Print the JSON Schema of the config file
    Schema,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages
    #[command(hide = true)]
    Manpages { directory: PathBuf },
}

#[derive(Args)]
pub(super) struct File {
    /// The config file: TOML, YAML or JSON
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_PATH)]
    pub config: PathBuf,
    /// Its format, if its name does not tell
    #[arg(long, value_name = "FORMAT", value_enum, ignore_case = true)]
    pub config_format: Option<config::Format>,
}

/// With none of these, the socket is that of the default config file, or else the default one.
#[derive(Args)]
pub(super) struct Daemon {
    /// Use the socket that this config file names
    #[arg(short, long, value_name = "FILE", group = "daemon")]
    pub config: Option<PathBuf>,
    /// That file's format, if its name does not tell
    #[arg(
        long,
        value_name = "FORMAT",
        value_enum,
        ignore_case = true,
        requires = "config"
    )]
    pub config_format: Option<config::Format>,
    /// Use this socket
    #[arg(long, value_name = "PATH", group = "daemon")]
    pub socket: Option<PathBuf>,
    /// Use TCP, with the token in `FELIS_TOKEN` if there is one
    #[arg(short, long, value_name = "HOST:PORT", group = "daemon")]
    pub addr: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(super) enum Format {
    #[default]
    Text,
    Json,
}

#[cfg(feature = "kubernetes")]
#[derive(Args)]
pub(super) struct Operator {
    #[command(flatten)]
    pub file: File,
    /// Instead of `kubernetes.namespaces`; may be repeated
    #[arg(long = "namespace", value_name = "NAME", value_delimiter = ',')]
    pub namespaces: Vec<config::Namespace>,
    /// Serve /metrics on this address
    #[arg(long, value_name = "ADDRESS", default_value = ":8080")]
    #[arg(value_parser = parse_listen_address)]
    pub metrics_bind_address: SocketAddr,
    /// Serve /healthz and /readyz on this address
    #[arg(long, value_name = "ADDRESS", default_value = ":8081")]
    #[arg(value_parser = parse_listen_address)]
    pub health_probe_bind_address: SocketAddr,
}

#[derive(Args)]
pub(super) struct Validate {
    #[command(flatten)]
    pub file: File,
    /// The file is one that another includes; what it uses of other files is taken on trust
    #[arg(long)]
    pub fragment: bool,
    /// Do not open the secrets, certificates and commands that it names
    #[arg(long)]
    pub skip_files: bool,
}

#[derive(Args)]
pub(super) struct Restart {
    #[command(flatten)]
    pub daemon: Daemon,
    /// Show which sessions would be reset, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// First try the checks, and change nothing if a healthy VIP would stop being healthy
    #[arg(long)]
    pub safe: bool,
    /// Go ahead although a card's link will be reset, and the node is not drained
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub(super) struct Check {
    #[command(flatten)]
    pub file: File,
    /// Only this VIP; may be repeated
    #[arg(long = "vip", value_name = "NAME")]
    pub vips: Vec<String>,
    /// Only checks of this name; may be repeated
    #[arg(long = "check", value_name = "NAME")]
    pub names: Vec<String>,
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub format: Format,
    /// Instead of each check's own timeout
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Probe even if this host lacks the VIP's address
    #[arg(long)]
    pub skip_local_address: bool,
}

#[derive(Args)]
pub(super) struct Events {
    #[command(flatten)]
    pub daemon: Daemon,
    /// Keep showing them as they happen, also across restarts
    #[arg(short, long)]
    pub follow: bool,
    /// Only those since a time, such as 2026-01-31T12:00:00Z, or in a last stretch, such as 10m
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub since: Option<Since>,
    /// Follow, and show none from the past
    #[arg(long, conflicts_with = "since")]
    pub new: bool,
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub format: Format,
}

#[derive(Args)]
pub(super) struct Capture {
    #[command(flatten)]
    pub daemon: Daemon,
    /// None means all
    #[arg(value_name = "VIP")]
    pub vips: Vec<String>,
    /// Only those that felis drops
    #[arg(long)]
    pub dropped: bool,
    /// Stop after this many
    #[arg(long, value_name = "N")]
    pub count: Option<NonZeroU64>,
    /// Write pcapng instead of lines; `-` is standard output
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct Reload {
    #[command(flatten)]
    pub daemon: Daemon,
    /// First try the changed checks, and change nothing if a healthy VIP would stop being healthy
    #[arg(long)]
    pub safe: bool,
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Return when no VIP is pending; exit 1 if a changed VIP was healthy and no longer is
    #[arg(long, conflicts_with = "dry_run")]
    pub wait: bool,
}

#[derive(Args)]
#[allow(clippy::struct_excessive_bools, reason = "each is a flag")]
#[command(group = clap::ArgGroup::new("waits").multiple(true))]
#[command(group = clap::ArgGroup::new("times_out").multiple(true))]
pub(super) struct Drain {
    #[command(flatten)]
    pub daemon: Daemon,
    /// None means the whole node
    #[arg(value_name = "VIP")]
    pub vips: Vec<String>,
    /// Withdraw the routes, rather than lower their priority
    #[arg(long)]
    pub withdraw: bool,
    /// Why, for whoever finds it drained
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Even if this is the site's last healthy route to a VIP
    #[arg(long)]
    pub force: bool,
    /// Return when the traffic has stopped and kept connections have ended; exit 1 if they do not,
    /// or felis cannot see
    #[arg(long, groups = ["waits", "times_out"])]
    pub wait: bool,
    /// Wait until the site can spare this node, instead of failing; for ever, without --timeout
    #[arg(long, group = "times_out", conflicts_with = "force")]
    pub wait_for_turn: bool,
    /// As --wait, but after this long exit 0 if only old connections remain
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, groups = ["waits", "times_out"])]
    pub max_wait: Option<Duration>,
    /// The packets a second that count as stopped
    #[arg(long, value_name = "RATE", default_value_t = 0, requires = "waits")]
    pub threshold: u32,
    /// When to give up each wait, and exit 1; a drain stays. With --max-wait, that is the default
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "times_out")]
    #[arg(
        default_value = "5m",
        default_value_if("max_wait", ArgPredicate::IsPresent, None)
    )]
    #[arg(default_value_if("wait_for_turn", "true", None))]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub(super) struct Undrain {
    #[command(flatten)]
    pub daemon: Daemon,
    /// None lifts the node's lock, and leaves those of single VIPs
    #[arg(value_name = "VIP")]
    pub vips: Vec<String>,
    /// Return when the VIPs are healthy and their routes are announced
    #[arg(long)]
    pub wait: bool,
    /// When to give up waiting, and exit 1; the lock stays lifted
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    #[arg(value_parser = parse_duration, requires = "wait")]
    pub timeout: Duration,
}

#[derive(Args)]
pub(super) struct Weight {
    #[command(flatten)]
    pub daemon: Daemon,
    /// How much of the file's weights to send, from 1% to 100%
    pub percent: config::Percent,
    /// None means the whole node
    #[arg(value_name = "VIP")]
    pub vips: Vec<String>,
}

#[derive(Args)]
pub(super) struct BlockArguments {
    #[command(flatten)]
    pub daemon: Daemon,
    /// Addresses or prefixes; `-` reads more from standard input
    #[arg(value_name = "PREFIX", required = true)]
    pub prefixes: Vec<String>,
    /// On every node of the site; exit 1 unless each has done it
    #[arg(long)]
    pub site: bool,
}

#[derive(Args)]
pub(super) struct Block {
    #[command(flatten)]
    pub sources: BlockArguments,
    /// Only to this VIP. Default: to all, except the node's own address
    #[arg(long, value_name = "NAME")]
    pub vip: Option<String>,
    /// How long, or `forever`
    #[arg(long = "for", value_name = "DURATION", default_value = "1h")]
    pub duration: BlockDuration,
    /// Why, for whoever finds it blocked
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Even an IPv4 /8 or an IPv6 /16, or with a --vip that is the node's own address
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub(super) struct Unblock {
    #[command(flatten)]
    pub sources: BlockArguments,
    /// Only the blocks that were made for this VIP
    #[arg(long, value_name = "NAME")]
    pub vip: Option<String>,
}

#[derive(Args)]
pub(super) struct Healthcheck {
    #[command(flatten)]
    pub daemon: Daemon,
    /// Ask only whether it is alive
    #[arg(long)]
    pub live: bool,
    /// That of `felis run`. Ready then means that a rolling update may go on
    #[arg(long, value_name = "FOLDER")]
    pub pod_dir: Option<PathBuf>,
    /// Print nothing, and only set the exit status
    #[arg(short, long)]
    pub quiet: bool,
    /// How long to wait for the answer
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub(super) enum Import {
    /// A main file, from pathosd's
    Pathosd {
        file: PathBuf,
        /// Its format, if its name does not tell
        #[arg(long, value_name = "FORMAT", value_enum, ignore_case = true)]
        config_format: Option<config::Format>,
        /// For an older pathosd, whose healthy routes have your ASN twice on the router
        #[arg(long)]
        asn_twice: bool,
    },
    /// A file to include, from anycast-healthchecker's
    AnycastHealthchecker {
        /// Its INI files, and folders of *.conf
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
    },
    /// The Helm chart's values, from MetalLB's resources
    #[cfg(feature = "kubernetes")]
    Metallb {
        /// YAML files, and folders of *.yaml and *.yml; `-` is standard input
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
    },
}

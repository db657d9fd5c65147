//! Turns the file into types that cannot be wrong. Nothing downstream validates again.
//!
//! `document` parses either format into one tree. Each `…Table` declares the keys of one table, and its `resolve`
//! applies the defaults and the rules between keys.

mod address;
mod bgp;
mod check;
mod declare;
pub mod document;
mod duration;
mod expression;
pub mod limits;
mod neighbor;
mod node;
mod policy;
mod problem;
mod reader;
mod router;
mod schema;
#[cfg(test)]
pub mod tests;
mod value;
mod vip;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use ipnet::IpNet;

pub use self::{
    address::{
        Endpoint, Host, Interface, ScopedAddress, host_address, is_link_local, parse_listen_address,
    },
    bgp::Bgp,
    check::*,
    duration::parse_duration,
    expression::Expression,
    neighbor::{Bfd, Neighbor},
    node::{Api, DEFAULT_SOCKET, LogFormat, LogLevel, Logging, Paths, Timeouts, Xdp, XdpMode},
    policy::{Attributes, Community, FailAction, Policy, Route},
    problem::{InvalidConfig, Problem},
    reader::{Context, Unbuildable},
    router::{Asn, Router},
    schema::schema,
    value::{Name, Pattern, Secret},
    vip::{AddressGuard, Prefixes, Vip},
};
use self::{
    declare::{keywords, table},
    document::{Document, Format, Kind, Malformed, Node, Span},
    problem::Excerpts,
    reader::{Reader, Value},
};

pub const DEFAULT_PATH: &str = "/etc/felis/felis.toml";

/// What a file means. Comments, order and spelled-out defaults have left no trace in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub router: Router,
    pub api: Api,
    pub logging: Logging,
    pub paths: Paths,
    pub xdp: Xdp,
    pub bgp: Bgp,
    pub vips: BTreeMap<Name, Arc<Vip>>,
}

impl Config {
    /// Every VIP's prefixes.
    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.vips
            .values()
            .flat_map(|vip| vip.prefixes.iter().copied())
    }

    /// The sections that differ in `new` and that a running daemon cannot change.
    pub fn fixed_differences(&self, new: &Self) -> Vec<&'static str> {
        let timers = |bgp: &Bgp| Bgp {
            neighbors: Vec::new(),
            ..bgp.clone()
        };
        // A neighbor inherits from the router, so a change there would be reported twice.
        let same_router = self.router == new.router;
        let sections = [
            ("router", same_router),
            ("api", self.api == new.api),
            ("logging.format", self.logging.format == new.logging.format),
            ("paths", self.paths == new.paths),
            ("xdp", self.xdp == new.xdp),
            ("bgp", timers(&self.bgp) == timers(&new.bgp)),
            (
                "bgp.neighbors",
                !same_router || self.bgp.neighbors == new.bgp.neighbors,
            ),
        ];
        sections
            .into_iter()
            .filter(|(_, same)| !same)
            .map(|(name, _)| name)
            .collect()
    }
}

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<Problem>,
}

/// Reads the file at `path`, with placeholders from this process's environment.
pub fn load(
    path: &Path,
    running: Option<&Config>,
    verify: &mut dyn FnMut(&Check) -> Result<(), Unbuildable>,
) -> Result<Loaded, InvalidConfig> {
    parse(
        path,
        &read(path)?,
        Context {
            environment: &|name| std::env::var(name).ok(),
            running,
            verify,
        },
    )
}

/// Reads only the `api` section, so that a command can find the daemon through a file that is otherwise broken.
pub fn load_api(path: &Path) -> Result<Api, InvalidConfig> {
    let context = Context {
        environment: &|name| std::env::var(name).ok(),
        running: None,
        verify: &mut |_| Ok(()),
    };
    let api = interpret(
        path,
        &read(path)?,
        context,
        |Document { root, .. }, reader| {
            let empty = Node {
                span: Span::default(),
                kind: Kind::Null,
            };
            let Some(table) = node::ApiTable::read(root.get("api").unwrap_or(&empty), reader)
            else {
                return Ok(None);
            };
            // The token's placeholder may be set only for the daemon.
            if !table.socket.is_wrong() {
                reader.errors.clear();
            }
            Ok(Some(table.resolve(reader)))
        },
    );
    Ok(api?.0)
}

/// Reads `bytes` in the format that `path`'s extension names.
pub fn parse(path: &Path, bytes: &[u8], context: Context) -> Result<Loaded, InvalidConfig> {
    let (config, warnings) = interpret(path, bytes, context, |document, reader| {
        match &document.root.kind {
            Kind::Null => Ok(reader.refuse(Span::default(), "the file is empty")),
            Kind::Table(entries) if entries.is_empty() => {
                Ok(reader.refuse(Span::default(), "the file is empty"))
            }
            _ => FileTable::read(&document.root, reader)
                .map_or(Ok(None), |file| file.resolve(document, reader)),
        }
    })?;
    Ok(Loaded { config, warnings })
}

/// Opens a file, without hanging on a FIFO or reading a device for ever.
fn open_regular_file(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, InvalidConfig> {
    let unreadable =
        |error| InvalidConfig::whole_file(path, format!("cannot read the file: {error}"));
    let file = open_regular_file(path).map_err(unreadable)?;
    let length = usize::try_from(file.metadata().map_err(unreadable)?.len()).unwrap_or(usize::MAX);
    if length > limits::FILE_BYTES {
        return Err(InvalidConfig::whole_file(path, limits::TOO_LARGE));
    }
    let mut bytes = Vec::with_capacity(length + 1);
    file.take(limits::FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(unreadable)?;
    Ok(bytes)
}

fn interpret<T>(
    file: &Path,
    bytes: &[u8],
    context: Context,
    read: impl FnOnce(&Document, &mut Reader) -> Result<Option<T>, Malformed>,
) -> Result<(T, Vec<Problem>), InvalidConfig> {
    let format = Format::of(file).ok_or_else(|| {
        InvalidConfig::whole_file(file, "the name must end in .toml, .yaml or .yml")
    })?;
    let source =
        document::decode(bytes).map_err(|message| InvalidConfig::whole_file(file, message))?;
    let mut reader = Reader::new(context);
    let value = format
        .parse(&source, |document| read(document, &mut reader))
        .flatten()
        .unwrap_or_else(|malformed| {
            // Until the syntax is right, other errors may be only its echoes.
            (reader.errors, reader.omitted) = Default::default();
            reader.hidden.push(problem::doubtful_part(
                &source,
                malformed.span.range().start,
                &schema::HARMLESS_KEYS,
            ));
            // To the end of the line, since the parser may have stopped at its start.
            let message =
                problem::with_paste_hint(malformed.message, &source, malformed.span.range().start);
            reader.refuse(
                Span {
                    end: u32::MAX,
                    ..malformed.span
                },
                message,
            )
        });
    let excerpts = Excerpts {
        file,
        source: &source,
        hidden: &reader.hidden,
    };
    match value {
        Some(value) if reader.errors.is_empty() => Ok((value, excerpts.problems(reader.warnings))),
        _ => Err(InvalidConfig {
            errors: excerpts.problems(reader.errors),
            omitted: reader.omitted,
        }),
    }
}

keywords!(Version {
    V1 = "v1",
});

table!(FileTable {
    /// The version of this format.
    schema: Version = required,
    /// Who this node is in BGP.
    router: router::RouterTable = required,
    /// The status page, the metrics and the API.
    api: node::ApiTable,
    /// What goes to standard output.
    logging: node::LoggingTable,
    /// Where felis keeps and finds things.
    paths: node::PathsTable,
    /// The packet filter.
    xdp: node::XdpTable,
    /// The sessions with the routers.
    bgp: bgp::BgpTable = required,
    /// What to announce. A node with none says `vips = []`.
    vips: vip::List,
    /// pathosd's; it has no effect.
    otel: value::Ignored,
});

impl FileTable {
    fn resolve(
        self,
        document: &Document,
        reader: &mut Reader,
    ) -> Result<Option<Config>, Malformed> {
        if self
            .otel
            .value
            .is_some_and(|otel| otel.enabled.unwrap_or(otel.has_endpoint))
        {
            reader.warn(
                self.otel.span,
                "`otel` has no effect: felis does not export OpenTelemetry; scrape /metrics",
            );
        }
        // A file that was cut short must not read as a wish to withdraw everything.
        if !self.vips.given {
            reader.error(
                self.vips.span,
                "`vips` is required; for none, give an empty list, `[]`, at the top level",
            );
        }
        let router = self.router.value.and_then(|router| router.resolve(reader));
        let neighbors = self
            .bgp
            .value
            .as_ref()
            .map(bgp::BgpTable::names)
            .unwrap_or_default();
        let bgp = self
            .bgp
            .value
            .map(|bgp| bgp.resolve(router.as_ref(), reader));
        let vips = vip::resolve(document, &neighbors, reader)?;
        let prefixes = vips.values().map(|vip| vip.prefixes.len()).sum();
        let api = self.api.or_empty(reader).map(|api| api.resolve(reader));
        let logging = self
            .logging
            .or_empty(reader)
            .map(|logging| logging.resolve(reader));
        let paths = self.paths.or_empty(reader).map(node::PathsTable::resolve);
        let xdp = self
            .xdp
            .or_empty(reader)
            .map(|xdp| xdp.resolve(prefixes, reader));
        let whole = || {
            Some(Config {
                router: router?,
                api: api?,
                logging: logging?,
                paths: paths?,
                xdp: xdp?,
                bgp: bgp?,
                vips,
            })
        };
        Ok(whole())
    }
}

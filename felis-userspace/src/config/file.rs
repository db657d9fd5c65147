//! The top level of the main file, and of the files that it includes.

use std::{collections::BTreeSet, net::IpAddr, sync::LazyLock};

use ipnet::IpNet;
use serde_json::{Value as Json, json};

use super::{
    address_range::AddressRange,
    bgp::{Bgp, BgpTable},
    check::{GivenCheck, Verify},
    declare::{keywords, table},
    digest::Digest,
    document::Document,
    include,
    kubernetes::{Kubernetes, KubernetesTable},
    node::{self, Api, Logging, Paths, Xdp},
    otel::{Otel, OtelTable},
    pattern::Patterns,
    reader::{Reader, Value},
    router::{self, Router},
    site::{Site, SiteTable},
    value::At,
    vip::VipContext,
    vip_set::{VipList, VipSet, Vips},
};

/// What the files mean. Comments, order and spelled-out defaults have left no trace in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub router: Router,
    pub api: Api,
    pub logging: Logging,
    pub otel: Option<Otel>,
    pub paths: Paths,
    pub xdp: Xdp,
    pub bgp: Bgp,
    pub site: Option<Site>,
    pub kubernetes: Option<Kubernetes>,
    pub vips: Vips,
    /// The compiled patterns, kept so that a reload need not compile them again.
    pub(super) patterns: Patterns,
}

impl Config {
    /// Every VIP's prefixes.
    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.vips
            .values()
            .flat_map(|vip| vip.prefixes.iter().copied())
    }

    /// The prefixes that the Services' pools are made of.
    pub fn pool_prefixes(&self) -> Vec<IpNet> {
        let pools = self.kubernetes.iter().flat_map(|section| &section.pools);
        let ranges = pools.flat_map(|pool| &pool.ranges);
        ranges.flat_map(AddressRange::prefixes).collect()
    }

    /// The addresses that the host must have, each with the key that gives it.
    pub fn own_addresses(&self) -> Vec<(&'static str, IpAddr)> {
        let given = [
            (
                "router.local_address",
                self.router.local_ipv4.map(IpAddr::from),
            ),
            (
                "router.local_address_ipv6",
                self.router.local_ipv6.map(IpAddr::from),
            ),
            (
                "bgp.listen_address",
                self.bgp.listen.map(|address| address.ip()),
            ),
            ("api.listen", Some(self.api.listen.ip())),
        ];
        let mut addresses: Vec<(&str, IpAddr)> = Vec::new();
        for (key, address) in given {
            if let Some(address) = address.filter(|address| !address.is_unspecified())
                && addresses.iter().all(|(_, known)| *known != address)
            {
                addresses.push((key, address));
            }
        }
        addresses
    }

    /// The sections that differ in `new` and that a running daemon cannot change.
    pub fn fixed_differences(&self, new: &Self) -> Vec<&'static str> {
        let Self {
            router,
            api,
            paths,
            xdp,
            bgp,
            site,
            kubernetes,
            logging:
                Logging {
                    format,
                    level: _,
                    otel_level: _,
                },
            // A reload applies these.
            otel: _,
            vips: _,
            patterns: _,
        } = self;
        let timers = |bgp: &Bgp| Bgp {
            neighbors: Vec::new(),
            ..bgp.clone()
        };
        // A neighbor inherits from the router, so a change there would be reported twice.
        let same_router = *router == new.router;
        let sections = [
            ("router", same_router),
            ("api", *api == new.api),
            ("logging.format", *format == new.logging.format),
            ("paths", *paths == new.paths),
            ("xdp", *xdp == new.xdp),
            (
                "site",
                site.as_ref().map(Site::fixed_part) == new.site.as_ref().map(Site::fixed_part),
            ),
            (
                "kubernetes",
                kubernetes.as_ref().map(Kubernetes::fixed_part)
                    == new.kubernetes.as_ref().map(Kubernetes::fixed_part),
            ),
            ("bgp", timers(bgp) == timers(&new.bgp)),
            (
                "bgp.neighbors",
                !same_router || bgp.neighbors == new.bgp.neighbors,
            ),
        ];

        sections
            .into_iter()
            .filter(|(_, same)| !same)
            .map(|(name, _)| name)
            .collect()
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
    bgp: BgpTable = required,
    /// The other nodes behind the same routers.
    site: SiteTable,
    /// Take the `LoadBalancer` Services of a cluster as VIPs.
    kubernetes: KubernetesTable,
    /// More files of VIPs and checks: globs such as `conf.d/*.toml`, from this file's folder.
    include: Vec<At<String>>,
    /// Checks that VIPs use by name. Each is probed once, however many do.
    checks: Vec<GivenCheck>,
    /// What to announce. A node with none says `vips = []`.
    vips: VipList,
    /// Export spans, metrics and the log to an OpenTelemetry collector.
    otel: OtelTable,
});

impl FileTable {
    /// What is missing for a VIP to keep its connections.
    fn relay_lacks(&self) -> Option<&'static str> {
        let xdp = self.xdp.value.as_ref();
        if !self.site.given {
            Some("`site`, with the nodes and their key")
        } else if xdp.is_some_and(|xdp| xdp.enabled.value == Some(false)) {
            Some("the filter, and `xdp.enabled` is false")
        } else {
            None
        }
    }

    pub fn resolve(
        self,
        document: &Document,
        running: Option<&Config>,
        verify: Verify,
        reader: &mut Reader,
    ) -> Option<Config> {
        let relay_lacks = self.relay_lacks();
        if let Some(span) =
            (self.site.value.as_ref()).and_then(|site| site.node_selector.given_at())
            && !self.kubernetes.given
        {
            reader.error(span, "`node_selector` needs `kubernetes`");
        }
        // A file that was cut short must not read as a wish to withdraw everything.
        if !self.vips.given && !self.include.given && !self.kubernetes.given {
            let message =
                "`vips` is required; for none, give an empty list, `[]`, at the top level";
            reader.error(self.vips.span, message);
        }

        let running_router = running.map(|running| &running.router);
        let router = self
            .router
            .value
            .and_then(|router| router.resolve(running_router, reader));
        let neighbors = self
            .bgp
            .value
            .as_ref()
            .map(BgpTable::neighbor_summaries)
            .unwrap_or_default();
        let bgp = self
            .bgp
            .value
            .map(|bgp| bgp.resolve(router.as_ref(), reader));

        let mut context = VipContext::new(neighbors, relay_lacks, &mut *verify);
        let kubernetes = self
            .kubernetes
            .value
            .and_then(|table| table.resolve(&mut context, reader));
        let mut vips = VipSet::new(context, running.map(|running| &running.vips));
        vips.digest = self.site.given.then(Digest::default);
        vips.add_checks(self.checks, reader);
        vips.add_all(document, reader);
        include::add_vips(&self.include.or(Vec::new()), Self::KEYS, &mut vips, reader);
        let site = (self.site.value.zip(vips.digest))
            .and_then(|(site, digest)| site.resolve(digest, reader));
        let vips = vips.finish(reader);
        for warning in kubernetes
            .iter()
            .flat_map(|section| section.warnings(&vips))
        {
            reader.warn(self.kubernetes.span, warning);
        }
        let prefixes = vips.values().map(|vip| vip.prefixes.len()).sum();

        let api = self.api.or_empty(reader).map(|api| api.resolve(reader));
        let logging = self
            .logging
            .or_empty(reader)
            .map(node::LoggingTable::resolve);
        let paths = self.paths.or_empty(reader).map(node::PathsTable::resolve);
        let xdp = self
            .xdp
            .or_empty(reader)
            .map(|xdp| xdp.resolve(prefixes, reader));
        let otel = self.otel.value.and_then(|otel| otel.resolve(reader));
        let patterns = reader.patterns.take();
        Some(Config {
            router: router?,
            api: api?,
            logging: logging?,
            otel,
            paths: paths?,
            xdp: xdp?,
            bgp: bgp?,
            site,
            kubernetes,
            vips,
            patterns,
        })
    }
}

/// The JSON Schema of the main file.
pub fn schema() -> Json {
    let mut schema = FileTable::schema();
    schema["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    schema["title"] = json!("felis configuration");
    schema
}

/// The keys under which nothing is secret.
pub(super) static HARMLESS_KEYS: LazyLock<BTreeSet<String>> =
    LazyLock::new(|| super::schema::harmless_keys(&FileTable::schema()));

//! The `site` section: the nodes behind the same routers.

use std::{collections::BTreeSet, net::IpAddr};

use felis_ebpf::site::{KEYS, NODES};

use super::{
    address::is_routable,
    declare::table,
    digest::Digest,
    label_selector::LabelSelector,
    reader::Reader,
    value::{At, Number, Secret},
};
use crate::text::count;

const MIN_KEY_BYTES: usize = 16;

table!(SiteTable {
    /// An address of each node, this one included, all of one family. Up to 64.
    nodes: Vec<At<IpAddr>>,
    /// With `kubernetes`, in place of `nodes`: the Nodes that this label selector picks.
    node_selector: LabelSelector,
    /// The nodes' shared secret, of 16 bytes or more. Of a list of up to four, the first signs and
    /// any is accepted.
    key: Vec<At<Secret>> = required,
    /// The UDP port at every node. Default 59180.
    port: Number<u16, 1024, 65535>,
    /// How many other nodes must have a healthy route before this one may be drained. Default 1.
    min_serving: Number<u8, 1, 63>,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    /// The nodes' addresses: sorted, and of one family. Empty only with a `node_selector`.
    pub nodes: Vec<IpAddr>,
    pub node_selector: Option<LabelSelector>,
    /// The keys, of which the first signs. There is at least one.
    pub keys: Vec<Secret>,
    pub port: u16,
    pub settings: SiteSettings,
}

/// What a reload can change of a site.
#[derive(Clone, Debug, PartialEq)]
pub struct SiteSettings {
    pub min_serving: usize,
    /// The same on nodes whose files differ only by their own values.
    pub config_digest: String,
}

impl Site {
    /// What only a restart can change.
    pub(super) fn fixed_part(&self) -> impl PartialEq {
        let Self {
            nodes,
            node_selector,
            keys,
            port,
            settings: _,
        } = self;
        (nodes, node_selector, keys, port)
    }
}

impl SiteTable {
    pub fn resolve(self, digest: Digest, reader: &mut Reader) -> Option<Site> {
        if self.nodes.given && self.node_selector.given {
            let message = "give `nodes` or `node_selector`, not both";
            reader.error(self.node_selector.span, message);
        } else if !self.nodes.given && !self.node_selector.given {
            reader.error(self.span, "`nodes` is required, or else `node_selector`");
        }
        let nodes = self.nodes.value.map(|nodes| {
            if nodes.is_empty() {
                reader.error(
                    self.nodes.span,
                    "`nodes` is empty; list every node, this one included",
                );
            }
            resolve_nodes(&nodes, reader)
        });
        let keys = self.key.value.map(|keys| {
            if keys.is_empty() {
                reader.error(self.key.span, "`key` is empty");
            }
            resolve_keys(keys, reader)
        });
        let (nodes, keys) = (nodes.unwrap_or_default(), keys?);
        let min_serving = self.min_serving.value.map_or(1, |number| number.0.into());
        if min_serving > 1 && (1..=min_serving).contains(&nodes.len()) {
            let message = format!(
                "with {}, this would refuse every drain",
                count(nodes.len(), "node")
            );
            reader.error(self.min_serving.span, message);
        }
        let config_digest = digest.finish(keys.first()?);
        Some(Site {
            nodes,
            node_selector: self.node_selector.value,
            keys,
            settings: SiteSettings {
                min_serving,
                config_digest,
            },
            port: self.port.or(Number(59180)).0,
        })
    }
}

fn resolve_nodes(given: &[At<IpAddr>], reader: &mut Reader) -> Vec<IpAddr> {
    if let Some(excess) = given.get(NODES) {
        reader.error(excess.span, "past the limit of 64 nodes in a site");
    }

    let mut nodes = BTreeSet::new();
    for &At { value: node, span } in given.iter().take(NODES) {
        if !is_routable(node) {
            reader.error(
                span,
                "expected an address at which the other nodes reach this one",
            );
        } else if node.is_ipv6() != given[0].value.is_ipv6() {
            reader.error(
                span,
                "the nodes' addresses must be all IPv4 or all IPv6; either carries both",
            );
        } else if !nodes.insert(node) {
            reader.error(span, "this node is listed twice");
        }
    }
    nodes.into_iter().collect()
}

fn resolve_keys(given: Vec<At<Secret>>, reader: &mut Reader) -> Vec<Secret> {
    if let Some(excess) = given.get(KEYS) {
        reader.error(excess.span, "past the limit of 4 keys");
    }
    for key in given
        .iter()
        .filter(|key| key.value.expose().len() < MIN_KEY_BYTES)
    {
        reader.error(
            key.span,
            "a key has at least 16 bytes; `openssl rand -base64 32` makes one",
        );
    }
    given.into_iter().map(|key| key.value).collect()
}

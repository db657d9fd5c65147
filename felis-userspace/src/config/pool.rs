//! The pools from which Services are given their addresses.

use std::net::IpAddr;

use super::{
    address_range::AddressRange,
    declare::table,
    document::{Kind, Node},
    family::Family,
    namespace::{Namespace, Namespaces},
    policy::{Policy, PolicyTable},
    reader::{Key, Reader, Value},
    value::{At, Name},
    vip::{self, VipContext},
};

pub const MAX_RANGES: usize = 1024;

table!(PoolTable {
    /// What a Service's `felis/pool` and the metrics call it. Default: its first range.
    name: Name,
    /// Prefixes, or ranges such as 198.51.100.10-198.51.100.20, of either family.
    addresses: Vec<At<AddressRange>> = required,
    /// Whether a Service may be given an address from here without asking. Default true.
    auto_assign: bool,
    /// Whose Services may use it. Default: all.
    namespaces: Vec<Namespace>,
    /// The names of the neighbors to announce its addresses to. Default: all.
    neighbors: Vec<At<Name>>,
    /// Keys that override those of `kubernetes.policy`.
    policy: PolicyTable,
});

/// An entry of `pools`: a table, or a range that stands for a table with only that.
pub(super) struct PoolTableOrRange(PoolTable);

impl Value for PoolTableOrRange {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if !matches!(node.kind, Kind::Text(_)) {
            return PoolTable::read(node, reader).map(Self);
        }
        let span = node.span;
        Some(Self(PoolTable {
            span,
            addresses: Key {
                span,
                given: true,
                value: Some(Vec::read(node, reader)?),
            },
            name: Key::absent(span),
            auto_assign: Key::absent(span),
            namespaces: Key::absent(span),
            neighbors: Key::absent(span),
            policy: Key::absent(span),
        }))
    }

    fn schema() -> serde_json::Value {
        let mut schema = PoolTable::schema();
        schema["type"] = serde_json::json!(["object", "null", "string"]);
        schema
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: Name,
    pub ranges: Vec<AddressRange>,
    pub auto_assign: bool,
    pub namespaces: Namespaces,
    /// The defaults of its Services' VIPs.
    pub policy: Policy,
    /// Whether it has a `policy` or `neighbors` of its own.
    has_own_routes: bool,
}

impl Pool {
    /// The one of `pools` that holds an address.
    pub fn holding(pools: &[Self], address: IpAddr) -> Option<&Self> {
        pools.iter().find(|pool| pool.contains(address))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(address))
    }

    pub fn size(&self, family: Family) -> u128 {
        let ranges = self.ranges.iter().filter(|range| range.family() == family);
        ranges.map(AddressRange::size).fold(0, u128::saturating_add)
    }

    /// Whether a Service may have one address from each. Its VIP has only one policy.
    pub fn pairs_with(&self, other: &Self) -> bool {
        self.name == other.name || !(self.has_own_routes || other.has_own_routes)
    }
}

pub(super) fn resolve_pools(
    key: Key<Vec<PoolTableOrRange>>,
    defaults: &Policy,
    context: &mut VipContext,
    reader: &mut Reader,
) -> Vec<Pool> {
    if key.value.as_ref().is_some_and(Vec::is_empty) {
        reader.error(key.span, "`pools` is empty");
    }
    let mut pools: Vec<Pool> = Vec::new();
    let mut ranges: Vec<AddressRange> = Vec::new();
    for PoolTableOrRange(table) in key.value.into_iter().flatten() {
        for At { value: range, span } in table.addresses.value.iter().flatten() {
            if ranges.len() == MAX_RANGES {
                reader.error(*span, "past the limit of 1,024 ranges in all pools");
                return pools;
            }
            if let Some(other) = ranges.iter().find(|other| other.overlaps(range)) {
                reader.error(*span, format!("this overlaps {other}"));
            }
            ranges.push(range.clone());
        }
        if pools
            .iter()
            .any(|pool| Some(&pool.name) == table.name.value.as_ref())
        {
            reader.error(table.name.span, "another pool has this name");
        }
        pools.extend(table.resolve(defaults, context, reader));
    }
    pools
}

impl PoolTable {
    fn resolve(
        self,
        defaults: &Policy,
        context: &mut VipContext,
        reader: &mut Reader,
    ) -> Option<Pool> {
        let has_own_routes = self.policy.given || self.neighbors.given;
        let audience = vip::audience(self.neighbors, &context.neighbors, reader);
        let policy = self.policy.or_empty(reader)?;
        policy.refuse_checks(reader);
        let policy = context.policy(policy, defaults, audience.as_ref(), None, reader);
        let namespaces = Namespaces::resolve(self.namespaces, reader);

        let ranges = self.addresses.value?.into_iter().map(|range| range.value);
        let ranges: Vec<_> = ranges.collect();
        let Some(first) = ranges.first() else {
            return reader.refuse(self.addresses.span, "`addresses` is empty");
        };
        Some(Pool {
            name: self.name.or(first.to_string().into()),
            auto_assign: self.auto_assign.or(true),
            namespaces: namespaces.unwrap_or(Namespaces::All),
            policy: policy?,
            ranges,
            has_own_routes,
        })
    }
}

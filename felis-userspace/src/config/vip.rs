//! The `vips` list.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    Check, Config, Expression, Interface, Name, Policy,
    check::{CheckTable, Subject},
    declare::table,
    document::{Document, Kind, Malformed, Node, Span},
    host_address, limits,
    policy::PolicyTable,
    reader::{Key, Reader, Value, nearest},
    value::At,
};

table!(VipTable {
    /// What status, logs and metrics call it.
    name: Name = required,
    /// The prefix to announce. An address without a length is a host prefix.
    prefix: At<IpNet>,
    /// Several prefixes, of either family, under one verdict.
    prefixes: Vec<At<IpNet>>,
    /// The one check.
    check: CheckTable,
    /// Several checks.
    checks: Vec<CheckTable>,
    /// `all`, `any`, or an expression over check names such as `web && !maintenance`. Default all.
    checks_policy: String,
    /// Fail the checks while this host lacks the VIP's address.
    require_local_address: bool,
    /// The interface that must have the address, or that felis puts it on.
    local_interface: Interface,
    /// Put the address on `local_interface` (default lo) and keep it there.
    manage_address: bool,
    /// The names of the neighbors to announce to. Default: all.
    neighbors: Vec<At<Name>>,
    /// What the routes carry, and what failure does to them.
    policy: PolicyTable,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Vip {
    pub name: Name,
    pub prefixes: Prefixes,
    /// In order of name.
    pub checks: Vec<Arc<Check>>,
    pub checks_policy: Expression,
    /// Where felis keeps the VIP's addresses, if it does.
    pub managed_on: Option<Interface>,
    pub policy: Policy,
}

/// Two `Arc`s of one VIP thus compare without reading it.
impl Eq for Vip {}

impl Vip {
    fn shared_with(mut self, running: Option<&Config>) -> Arc<Self> {
        let Some(before) = running.and_then(|running| running.vips.get(&self.name)) else {
            return Arc::new(self);
        };
        if self == **before {
            return before.clone();
        }
        for check in &mut self.checks {
            if let Some(same) = before.checks.iter().find(|other| *other == check) {
                check.clone_from(same);
            }
        }
        Arc::new(Self {
            name: before.name.clone(),
            ..self
        })
    }
}

/// A VIP's prefixes in the file's order, which means nothing once the default target is chosen.
#[derive(Clone, Debug)]
pub struct Prefixes(pub Arc<[IpNet]>);

impl PartialEq for Prefixes {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
            || self.iter().collect::<BTreeSet<_>>() == other.iter().collect::<BTreeSet<_>>()
    }
}

impl std::ops::Deref for Prefixes {
    type Target = [IpNet];

    fn deref(&self) -> &[IpNet] {
        &self.0
    }
}

/// The addresses without which a check fails.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressGuard {
    pub prefixes: Prefixes,
    /// `None` is any interface.
    pub interface: Option<Interface>,
}

/// Stands for the `vips` list, whose tables are left for `resolve` to read one at a time.
pub(super) struct List;

impl Value for List {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if matches!(node.kind, Kind::List(_)) {
            Some(Self)
        } else {
            Vec::<VipTable>::read(node, reader).map(|_| Self)
        }
    }

    fn schema() -> serde_json::Value {
        Vec::<VipTable>::schema()
    }
}

pub(super) fn resolve(
    document: &Document,
    neighbors: &[Name],
    reader: &mut Reader,
) -> Result<BTreeMap<Name, Arc<Vip>>, Malformed> {
    let mut vips = Vec::new();
    let mut names = HashSet::new();
    let mut owners = HashMap::new();
    document.each_vip(|node| {
        // Read even past the limit, since that is what finds its secrets.
        let Some(table) = VipTable::read(node, reader).filter(|_| owners.len() <= limits::PREFIXES)
        else {
            return;
        };
        if table
            .name
            .value
            .clone()
            .is_some_and(|name| !names.insert(name))
        {
            reader.error(table.name.span, "another VIP has this name");
        }
        let vip = table
            .resolve(neighbors, &mut owners, reader)
            .map(|vip| vip.shared_with(reader.context.running));
        vips.extend(vip.map(|vip| (vip.name.clone(), vip)));
    })?;
    Ok(vips.into_iter().collect())
}

impl VipTable {
    fn resolve(
        self,
        neighbors: &[Name],
        owners: &mut HashMap<IpNet, Name>,
        reader: &mut Reader,
    ) -> Option<Vip> {
        let name = self.name.value.unwrap_or_else(|| "?".into());
        let prefixes = one_or_more(
            self.prefix,
            self.prefixes,
            ["prefix", "prefixes"],
            self.span,
            reader,
        );
        let prefixes = prefixes
            .into_iter()
            .map(|prefix| claim(&prefix, &name, owners, reader));
        let prefixes = Prefixes(prefixes.collect());
        let audience = audience(self.neighbors, neighbors, reader);
        let policy = self
            .policy
            .or_empty(reader)
            .and_then(|policy| policy.resolve(audience.as_ref(), reader));

        let managed = self.manage_address.is_on();
        let interface = self.local_interface.value;
        if managed && prefixes.iter().any(|prefix| host_address(prefix).is_none()) {
            reader.error(
                self.manage_address.span,
                "`manage_address` needs host prefixes: /32 or /128",
            );
        }
        let guard = AddressGuard {
            prefixes: prefixes.clone(),
            interface: interface.clone(),
        };
        let guard = (managed || self.require_local_address.is_on()).then(|| Arc::new(guard));
        if interface.is_some() && guard.is_none() {
            let message = "`local_interface` has no effect without `require_local_address` or `manage_address`";
            reader.warn(self.local_interface.span, message);
        }

        let tables = one_or_more(
            self.check,
            self.checks,
            ["check", "checks"],
            self.span,
            reader,
        );
        let checks = checks(
            tables,
            &Subject {
                name: &name,
                prefixes: &prefixes,
                guard,
            },
            reader,
        )?;
        let names: Vec<_> = checks.iter().map(|check| &*check.name).collect();
        let checks_policy =
            Expression::compile(self.checks_policy.value.as_deref().unwrap_or("all"), &names);
        let checks_policy = checks_policy
            .map_err(|message| reader.error(self.checks_policy.span, message))
            .ok()?;
        let managed_on = managed.then(|| interface.unwrap_or_else(|| Interface("lo".into())));
        Some(Vip {
            name,
            prefixes,
            checks,
            checks_policy,
            managed_on,
            policy: policy?,
        })
    }
}

/// A key that has a singular and a plural form, of which exactly one is given.
fn one_or_more<T>(
    one: Key<T>,
    more: Key<Vec<T>>,
    [a, b]: [&str; 2],
    table: Span,
    reader: &mut Reader,
) -> Vec<T> {
    if one.given && more.given {
        reader.error(more.span, format!("give `{a}` or `{b}`, not both"));
    } else if !one.given && !more.given {
        reader.error(table, format!("`{a}` or `{b}` is required"));
    } else if more.value.as_ref().is_some_and(Vec::is_empty) {
        reader.error(more.span, format!("`{b}` is empty"));
    }
    more.value.unwrap_or_else(|| Vec::from_iter(one.value))
}

fn claim(
    &At(prefix, span): &At<IpNet>,
    vip: &Name,
    owners: &mut HashMap<IpNet, Name>,
    reader: &mut Reader,
) -> IpNet {
    let is_broadcast = |address| address == std::net::Ipv4Addr::BROADCAST;
    if prefix.addr().is_multicast()
        || matches!(prefix, IpNet::V4(prefix) if is_broadcast(prefix.addr()))
    {
        reader.error(span, "a VIP is a unicast prefix");
    }
    if let Some(owner) = owners.insert(prefix, vip.clone()) {
        reader.error(span, format!("VIP {owner} already has this prefix"));
    } else if owners.len() == limits::PREFIXES + 1 {
        reader.error(span, limits::TOO_MANY_PREFIXES);
    }
    prefix
}

fn audience(
    key: Key<Vec<At<Name>>>,
    neighbors: &[Name],
    reader: &mut Reader,
) -> Option<BTreeSet<Name>> {
    let names = key.value?;
    if names.is_empty() {
        reader.error(
            key.span,
            "`neighbors` is empty; leave it out to announce to all",
        );
    }
    for At(name, span) in names.iter().filter(|name| !neighbors.contains(&name.0)) {
        let nearest = nearest(name, neighbors.iter().map(|name| &**name)).unwrap_or_default();
        reader.error(
            *span,
            format!("no neighbor has this name; the nearest is `{nearest}`"),
        );
    }
    let names: BTreeSet<_> = names.into_iter().map(|name| name.0).collect();
    (names.len() != neighbors.len()).then_some(names)
}

fn checks(
    tables: Vec<CheckTable>,
    subject: &Subject,
    reader: &mut Reader,
) -> Option<Vec<Arc<Check>>> {
    if let Some(excess) = tables.get(limits::CHECKS_IN_A_VIP) {
        return reader.refuse(excess.span, "past the limit of 32 checks for a VIP");
    }
    let wanted = tables.len();
    let mut checks: Vec<Arc<Check>> = Vec::with_capacity(wanted);
    for table in tables {
        let span = table.name.span;
        let Some(check) = table.resolve(subject, reader) else {
            continue;
        };
        if checks.iter().any(|other| other.name == check.name) {
            reader.error(
                span,
                format!(
                    "this VIP has two checks named `{}`; give each its own `name`",
                    check.name
                ),
            );
        }
        checks.push(Arc::new(check));
    }
    checks.sort_by(|a, b| a.name.cmp(&b.name));
    (wanted > 0 && checks.len() == wanted).then_some(checks)
}

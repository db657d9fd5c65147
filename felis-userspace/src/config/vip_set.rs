//! All the VIPs, wherever they are written, and the rules that hold across them.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    check::GivenCheck,
    counting::CountingVips,
    digest::Digest,
    document::{Document, Kind, Node},
    limits,
    reader::{Key, Location, Reader, Value},
    value::{At, Name},
    vip::{Vip, VipContext, VipTable},
};

pub type Vips = BTreeMap<Name, Arc<Vip>>;

/// Stands for a `vips` list, whose tables are left for a `VipSet` to read one at a time.
pub(super) struct VipList;

impl Value for VipList {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if !matches!(node.kind, Kind::List(_)) {
            Vec::<VipTable>::read(node, reader)?;
        }
        Some(Self)
    }

    fn schema() -> serde_json::Value {
        Vec::<VipTable>::schema()
    }
}

struct PrefixOwner {
    vip: Name,
    location: Location,
}

pub(super) struct VipSet<'a> {
    context: VipContext<'a>,
    running: Option<&'a Vips>,
    names: HashMap<Name, Location>,
    prefixes: HashMap<IpNet, PrefixOwner>,
    counting: CountingVips,
    /// The VIPs that wait for a top-level check from a later file.
    postponed: Vec<(Location, VipTable)>,
    vips: Vec<Arc<Vip>>,
    /// The digest of the files so far, if one is wanted.
    pub digest: Option<Digest>,
}

impl<'a> VipSet<'a> {
    pub fn new(context: VipContext<'a>, running: Option<&'a Vips>) -> Self {
        Self {
            context,
            running,
            names: HashMap::new(),
            prefixes: HashMap::new(),
            counting: CountingVips::default(),
            postponed: Vec::new(),
            vips: Vec::new(),
            digest: None,
        }
    }

    /// Adds the VIPs of the file that the reader is in.
    pub fn add_all(&mut self, document: &Document, reader: &mut Reader) {
        if let Some(digest) = &mut self.digest {
            digest.add_file(&document.root);
        }
        for node in document.root.vips() {
            self.add(node, reader);
        }
    }

    /// Adds the top-level checks of the file that the reader is in.
    pub fn add_checks(&mut self, list: Key<Vec<GivenCheck>>, reader: &mut Reader) {
        self.context.add_checks(list, reader);
    }

    pub fn finish(mut self, reader: &mut Reader) -> Vips {
        for (location, table) in std::mem::take(&mut self.postponed) {
            reader.in_file_of(location, |reader| self.resolve(table, location, reader));
        }
        if !reader.validation.is_fragment {
            self.context.top_level.warn_of_unused(reader);
        }
        self.counting.verify(&self.names, reader);
        self.vips
            .into_iter()
            .map(|vip| (vip.name.clone(), vip))
            .collect()
    }

    fn add(&mut self, node: &Node, reader: &mut Reader) {
        // Read even past the limit, since that is what finds its secrets.
        let Some(table) = VipTable::read(node, reader) else {
            return;
        };
        if self.prefixes.len() > limits::PREFIXES {
            return;
        }

        let location = reader.locate(table.name.span);
        if let Some(name) = &table.name.value {
            self.claim_name(name, location, reader);
        }
        for prefix in table.given_prefixes() {
            self.claim_prefix(prefix, table.name_or_placeholder(), reader);
        }
        if table.needs_more_than(&self.context.top_level) {
            self.postponed.push((location, table));
        } else {
            self.resolve(table, location, reader);
        }
    }

    fn resolve(&mut self, table: VipTable, location: Location, reader: &mut Reader) {
        if let Some(vip) = table.resolve(&mut self.context, reader) {
            self.counting.add(&vip, location);
            let running = self.running.and_then(|running| running.get(&vip.name));
            self.vips.push(share(vip, running));
        }
    }

    fn claim_name(&mut self, name: &Name, location: Location, reader: &mut Reader) {
        match self.names.entry(name.clone()) {
            Entry::Vacant(entry) => {
                entry.insert(location);
            }
            Entry::Occupied(first) => {
                let first = reader.describe(*first.get());
                reader.error(
                    location.span,
                    format!("another VIP has this name, at {first}"),
                );
            }
        }
    }

    fn claim_prefix(&mut self, prefix: &At<IpNet>, vip: Name, reader: &mut Reader) {
        match self.prefixes.entry(prefix.value) {
            Entry::Vacant(entry) => {
                let location = reader.locate(prefix.span);
                entry.insert(PrefixOwner { vip, location });
                if self.prefixes.len() == limits::PREFIXES + 1 {
                    reader.error(prefix.span, limits::TOO_MANY_PREFIXES);
                }
            }
            Entry::Occupied(owner) => {
                let PrefixOwner { vip, location } = owner.get();
                let first = reader.describe(*location);
                reader.error(
                    prefix.span,
                    format!("VIP {vip} already has this prefix, at {first}"),
                );
            }
        }
    }
}

/// Reuses the running definition, or those of its checks that are the same.
fn share(mut vip: Vip, running: Option<&Arc<Vip>>) -> Arc<Vip> {
    let Some(running) = running else {
        return Arc::new(vip);
    };
    if vip == **running {
        return running.clone();
    }
    vip.name = running.name.clone();
    for check in &mut vip.checks {
        if let Some(same) = running.checks.iter().find(|other| *other == check) {
            check.clone_from(same);
        }
    }
    Arc::new(vip)
}

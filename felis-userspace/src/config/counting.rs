//! The rules across VIPs for `vips` checks: they name VIPs that exist, and make no circle.

use std::collections::{BTreeMap, HashMap};

use super::{
    limits,
    reader::{Location, Reader, suggestion},
    value::Name,
    vip::Vip,
};

/// The VIPs that count others.
#[derive(Default)]
pub(super) struct CountingVips(BTreeMap<Name, Counted>);

struct Counted {
    names: Vec<Name>,
    location: Location,
}

impl CountingVips {
    pub fn add(&mut self, vip: &Vip, location: Location) {
        let names = vip.checks.iter().flat_map(|check| check.counted_vips());
        let names: Vec<_> = names.cloned().collect();
        if !names.is_empty() {
            self.0.insert(vip.name.clone(), Counted { names, location });
        }
    }

    /// Reports unknown names and circles. `all` has every VIP, those with errors included.
    pub fn verify(&self, all: &HashMap<Name, Location>, reader: &mut Reader) {
        const MAX_SEARCHED_NAMES: usize = 1000;
        for Counted { names, location } in self.0.values() {
            if !reader.validation.is_fragment
                && let Some(unknown) = names.iter().find(|name| !all.contains_key(*name))
            {
                let is_worth_it = all.len() <= MAX_SEARCHED_NAMES;
                let known = all.keys().take_while(|_| is_worth_it);
                let suggestion = suggestion(unknown, known.map(|name| &**name));
                let message =
                    format!("its `vips` check names `{unknown}`, which is no VIP{suggestion}");
                reader.error_at(*location, message);
            }
        }

        let mut depths = HashMap::new();
        for (name, counted) in &self.0 {
            if let Err(message) = self.depth(name, &mut Vec::new(), &mut depths) {
                return reader.error_at(counted.location, message);
            }
        }
    }

    /// How many levels of `vips` checks a VIP stands on. `path` is the way to it.
    fn depth<'a>(
        &'a self,
        name: &'a str,
        path: &mut Vec<&'a str>,
        known: &mut HashMap<&'a str, usize>,
    ) -> Result<usize, String> {
        let Some(counted) = self.0.get(name) else {
            return Ok(0);
        };
        if let Some(start) = path.iter().position(|earlier| *earlier == name) {
            let circle = path[start..].join(" → ");
            return Err(format!("`vips` checks make a circle: {circle} → {name}"));
        }
        let known_depth = known.get(name).copied();
        if path.len() + known_depth.unwrap_or(1) > limits::COUNTING_DEPTH {
            return Err("past the limit of 16 levels of `vips` checks".into());
        }
        if let Some(depth) = known_depth {
            return Ok(depth);
        }

        path.push(name);
        let mut depth = 1;
        for other in &counted.names {
            depth = depth.max(1 + self.depth(other, path, known)?);
        }
        path.pop();
        known.insert(name, depth);
        Ok(depth)
    }
}

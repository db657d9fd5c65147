//! The `checks` at the top level of any file, which VIPs use by name.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    check::{Always, Check, CheckSpec, GivenCheck, Verify},
    limits,
    reader::{Key, Location, Reader, suggestion},
    value::{At, Name},
};

#[derive(Default)]
pub(super) struct TopLevelChecks(BTreeMap<Name, Entry>);

struct Entry {
    /// The check. `None` if it has an error.
    check: Option<Arc<Check>>,
    location: Location,
    is_used: bool,
}

impl TopLevelChecks {
    /// Adds the top-level checks of the file that the reader is in.
    pub fn add_all(&mut self, list: Key<Vec<GivenCheck>>, verify: Verify, reader: &mut Reader) {
        for given in list.value.into_iter().flatten() {
            let name = given.table.name.clone();
            if self.0.len() >= limits::TOP_LEVEL_CHECKS {
                return reader.error(name.span, "past the limit of 1,024 top-level checks");
            }
            if !name.given {
                reader.error(
                    name.span,
                    "a top-level check needs a `name`, by which VIPs use it",
                );
            }
            let entry = Entry {
                check: given.resolve(None, verify, reader).map(Arc::new),
                location: reader.locate(name.span),
                is_used: false,
            };
            if let Some(first) = name.value.and_then(|name| self.0.insert(name, entry)) {
                let first = reader.describe(first.location);
                reader.error(
                    name.span,
                    format!("another check has this name, at {first}"),
                );
            }
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&mut self, name: &At<Name>, reader: &mut Reader) -> Option<Arc<Check>> {
        let Some(entry) = self.0.get_mut(&name.value) else {
            if reader.validation.is_fragment {
                let stand_in = Check::new(name.value.clone(), CheckSpec::Always(Arc::new(Always)));
                return Some(Arc::new(Check {
                    is_shared: true,
                    ..stand_in
                }));
            }
            // Past that many, no error is shown, and the search would only take time.
            let suggestion = if reader.omitted_errors() == 0 {
                suggestion(&name.value, self.0.keys().map(|known| &**known))
            } else {
                String::new()
            };
            return reader.refuse(
                name.span,
                format!("no top-level check has this name{suggestion}"),
            );
        };
        entry.is_used = true;
        entry.check.clone()
    }

    pub fn warn_of_unused(&self, reader: &mut Reader) {
        for Entry { location, .. } in self.0.values().filter(|entry| !entry.is_used) {
            reader.in_file_of(*location, |reader| {
                reader.warn(location.span, "no VIP uses this check, so it is not probed");
            });
        }
    }
}

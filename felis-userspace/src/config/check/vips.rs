//! The `vips` table.

use std::collections::BTreeSet;

use super::scope::Scope;
use crate::config::{Name, declare::table, limits, reader::Reader, value::Number};

table!(#[derive(Clone)] QuorumTable {
    /// The VIPs to count.
    names: Vec<Name> = required,
    /// How many of them must be healthy. Default 1.
    at_least: Number<usize, 1, 1024>,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Quorum {
    /// The VIPs to count: sorted, and never empty.
    pub names: Vec<Name>,
    pub at_least: usize,
}

impl QuorumTable {
    pub fn resolve(self, _: &mut Scope, reader: &mut Reader) -> Option<Quorum> {
        let names = BTreeSet::from_iter(self.names.value?);
        let span = self.at_least.span;
        let at_least = self.at_least.or(Number(1)).0;
        if names.is_empty() {
            reader.refuse(self.names.span, "`names` is empty")
        } else if names.len() > limits::COUNTED_VIPS {
            reader.refuse(
                self.names.span,
                "past the limit of 1,024 VIPs for a `vips` check",
            )
        } else if at_least > names.len() {
            reader.refuse(span, format!("`names` has only {}", names.len()))
        } else {
            Some(Quorum {
                names: Vec::from_iter(names),
                at_least,
            })
        }
    }
}

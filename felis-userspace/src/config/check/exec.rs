//! The `exec` table.

use std::collections::BTreeMap;

use super::scope::Scope;
use crate::config::{
    Name, Prefixes, Secret,
    declare::table,
    reader::{Key, Reader},
    value::At,
};

table!(#[derive(Clone)] ExecTable {
    /// The program and its arguments, as a list. No shell is involved.
    command: Vec<Secret> = required,
    /// More variables for its environment.
    env: BTreeMap<String, At<Secret>>,
});

#[derive(Clone, Debug, PartialEq)]
pub struct CommandLine {
    pub program: String,
    /// The arguments, which may hold a password.
    pub arguments: Vec<Secret>,
}

impl CommandLine {
    pub(in crate::config) fn resolve(key: Key<Vec<Secret>>, reader: &mut Reader) -> Option<Self> {
        let mut arguments = key.value?;
        if arguments.is_empty() || arguments.iter().any(|word| word.expose().contains('\0')) {
            return reader.refuse(
                key.span,
                "a command is a program and its arguments, with no NUL in them",
            );
        }
        let program = arguments.remove(0).expose().to_owned();
        Some(Self { program, arguments })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Exec {
    pub command: CommandLine,
    pub variables: BTreeMap<String, Secret>,
    /// The VIP that the check belongs to. `None` for a top-level check.
    pub vip: Option<(Name, Prefixes)>,
}

impl ExecTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Exec> {
        scope.note_key("command", self.command.span);
        let mut variables = BTreeMap::new();
        for (name, At { value, span }) in self.env.value.into_iter().flatten() {
            if name.is_empty() || name.contains(['=', '\0']) || value.expose().contains('\0') {
                reader.error(span, "a variable has a name with no `=`, and holds no NUL");
            } else if name.starts_with("FELIS_") {
                reader.error(
                    span,
                    "felis itself sets the variables that start with FELIS_",
                );
            }
            variables.insert(name, value);
        }
        if let Some(address) = scope.address {
            variables.insert("FELIS_ADDRESS".into(), Secret::new(address.to_string()));
        }

        Some(Exec {
            command: CommandLine::resolve(self.command, reader)?,
            variables,
            vip: scope
                .vip
                .map(|vip| (vip.name.clone(), vip.prefixes.clone())),
        })
    }
}

//! The `exec` table.

use super::scope::Scope;
use crate::config::{Name, Prefixes, Secret, declare::table, reader::Reader};

table!(ExecTable {
    /// The program and its arguments, as a list. No shell is involved.
    command: Vec<Secret> = required,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Exec {
    pub program: String,
    /// These may hold a password.
    pub arguments: Vec<Secret>,
    pub vip: Name,
    pub prefixes: Prefixes,
}

impl ExecTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Exec> {
        scope.note_key("command", self.command.span);
        let mut arguments = self.command.value?;
        if arguments.is_empty() || arguments.iter().any(|word| word.expose().contains('\0')) {
            return reader.refuse(
                self.command.span,
                "a command is a program and its arguments, with no NUL in them",
            );
        }
        let program = arguments.remove(0).expose().to_owned();
        Some(Exec {
            program,
            arguments,
            vip: scope.vip.name.clone(),
            prefixes: scope.vip.prefixes.clone(),
        })
    }
}

//! The `rcon` table.

use super::scope::Scope;
use crate::config::{
    Endpoint, Host, Pattern, Secret,
    declare::table,
    reader::Reader,
    value::{Port, Positive},
};

table!(
    #[derive(Clone)]
    RconTable {
        /// Where to connect. Default: the VIP.
        host: Host,
        /// Default 25575.
        port: Port,
        /// The RCON password.
        password: Secret = required,
        /// A command to run after logging in.
        command: Secret,
        /// A regular expression that the command's reply must match.
        response_regex: Pattern,
    }
);

#[derive(Clone, Debug, PartialEq)]
pub struct Rcon {
    pub server: Endpoint,
    pub password: Secret,
    pub command: Option<Secret>,
    pub regex: Option<Pattern>,
}

impl RconTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Rcon> {
        if self.response_regex.given && !self.command.given {
            reader.error(
                self.response_regex.span,
                "`response_regex` needs a `command` whose reply it can match",
            );
        }

        for key in [&self.password, &self.command] {
            if key
                .value
                .as_ref()
                .is_some_and(|text| text.expose().len() > 4000 || text.expose().contains('\0'))
            {
                reader.error(
                    key.span,
                    "an RCON packet holds at most 4,000 bytes, and no NUL",
                );
            }
        }

        scope.redact(&self.password);
        Some(Rcon {
            server: scope.endpoint(self.host, Some(self.port.or(Positive(25575))), reader)?,
            password: self.password.value?,
            command: self.command.value,
            regex: self.response_regex.value,
        })
    }
}

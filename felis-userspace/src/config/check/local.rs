//! The `listen` and `exec` tables: checks that stay on this host.

use std::net::{IpAddr, SocketAddr};

use super::Subject;
use crate::config::{
    Name, Prefixes, Secret,
    declare::{keywords, table},
    document::Span,
    reader::Reader,
    value::{Port, Positive},
};

keywords!(Transport {
    Tcp = "tcp",
    Udp = "udp",
});

table!(ListenTable {
    /// tcp or udp.
    proto: Transport = required,
    /// The port that must be bound.
    port: Port = required,
    /// The address that must be bound, or covered by a wildcard. Default: the VIP.
    host: IpAddr,
    /// Look in this process's network namespace instead of ours.
    netns_pid: Positive<u32, 0x7fff_ffff>,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    pub transport: Transport,
    pub address: SocketAddr,
    pub pid: Option<u32>,
}

impl ListenTable {
    pub fn resolve(self, subject: &Subject, reader: &mut Reader) -> Option<Listen> {
        let address = subject.target(self.host, "host", |address| address, reader)?;
        Some(Listen {
            transport: self.proto.value?,
            address: SocketAddr::new(address, self.port.value?.0),
            pid: self.netns_pid.value.map(|pid| pid.0),
        })
    }
}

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
    pub fn resolve(
        self,
        subject: &Subject,
        places: &mut Vec<(&str, Span)>,
        reader: &mut Reader,
    ) -> Option<Exec> {
        places.push(("command", self.command.span));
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
            vip: subject.name.clone(),
            prefixes: subject.prefixes.clone(),
        })
    }
}

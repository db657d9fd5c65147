//! Checks that pass although the VIP's `filter` keeps its clients out, since a probe from the host
//! never meets the filter.

use std::net::IpAddr;

use super::{
    address::{Endpoint, Host},
    check::{CheckSpec, DnsTransport, HttpVersion, Transport},
    protocol_ports::ProtocolPorts,
    vip::Vip,
};

impl Vip {
    /// A sentence for each check that goes to a port of the VIP which `filter.allow` lacks.
    pub fn filtered_checks(&self) -> Vec<String> {
        let Some(allow) = self
            .filter
            .as_ref()
            .and_then(|filter| filter.allow.as_ref())
        else {
            return Vec::new();
        };
        let mut sentences = Vec::new();
        for check in &self.checks {
            if let Some((address, port)) = destination(&check.spec)
                && self.prefixes.iter().any(|prefix| prefix.contains(&address))
                && !allow.iter().any(|allowed| allowed.contains(port))
            {
                sentences.push(format!(
                    "`filter.allow` lacks {port}, so clients cannot reach what check {} probes",
                    check.name
                ));
            }
        }
        sentences
    }
}

/// The address and port that a check connects to, if it has both.
fn destination(spec: &CheckSpec) -> Option<(IpAddr, ProtocolPorts)> {
    let at = |protocol, server: &Endpoint| match server.host {
        Host::Address(address) => Some((address, ProtocolPorts::port(protocol, server.port))),
        Host::Name(_) => None,
    };
    match spec {
        CheckSpec::Http(http) if http.version == HttpVersion::Http3 => {
            at(ProtocolPorts::UDP, &http.server)
        }
        CheckSpec::Http(http) if http.proxy.is_none() => at(ProtocolPorts::TCP, &http.server),
        CheckSpec::Tcp(tcp) => at(ProtocolPorts::TCP, &tcp.server),
        CheckSpec::Grpc(grpc) => at(ProtocolPorts::TCP, &grpc.server),
        CheckSpec::Sql(sql) => at(ProtocolPorts::TCP, &sql.server),
        CheckSpec::Kafka(kafka) => at(ProtocolPorts::TCP, &kafka.server),
        CheckSpec::Rcon(rcon) => at(ProtocolPorts::TCP, &rcon.server),
        CheckSpec::Udp(udp) => at(ProtocolPorts::UDP, &udp.server),
        CheckSpec::Dns(dns) if dns.transport == DnsTransport::Udp => {
            at(ProtocolPorts::UDP, &dns.server)
        }
        CheckSpec::Dns(dns) => at(ProtocolPorts::TCP, &dns.server),
        CheckSpec::Listen(listen) => {
            let protocol = match listen.transport {
                Transport::Tcp => ProtocolPorts::TCP,
                Transport::Udp => ProtocolPorts::UDP,
            };
            Some((
                listen.address.ip(),
                ProtocolPorts::port(protocol, listen.address.port()),
            ))
        }
        CheckSpec::Http(_)
        | CheckSpec::Ping(_)
        | CheckSpec::Exec(_)
        | CheckSpec::Always(_)
        | CheckSpec::Quorum(_) => None,
    }
}

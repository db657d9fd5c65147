//! What a check may do when it comes from a Service, whose writer is not the node's administrator.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use http::{HeaderValue, header};

use super::{
    common::{Check, Target},
    tls::Tls,
    types::{CheckSpec, CheckType},
};
use crate::config::{ClusterIps, Endpoint, Host, ProbeTarget};

/// Stands for the target in a check that follows a Service's endpoints.
pub(super) const ANY_ENDPOINT: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// Why a Service cannot have a check of this type.
pub(super) fn why_forbidden(kind: CheckType) -> Option<&'static str> {
    match kind {
        CheckType::Exec => Some("a Service cannot run a command"),
        CheckType::Listen => Some("a Service cannot look at the node's sockets"),
        CheckType::Quorum => Some("a Service cannot count other VIPs"),
        _ => None,
    }
}

/// Refuses a check that would go anywhere but to the endpoints or a cluster IP. No message repeats
/// the host, which may have come from a Secret.
pub(super) fn admit(
    spec: &CheckSpec,
    follows_endpoints: bool,
    cluster_ips: &ClusterIps,
) -> Result<(), String> {
    let Some((host, port)) = destination(spec)? else {
        return Ok(());
    };
    let names_cluster_ip =
        matches!(host, Host::Address(address) if cluster_ips.addresses.contains(&address));
    if !follows_endpoints && !names_cluster_ip {
        let message = "a Service's checks go only to its own endpoints or its cluster IP; \
                       leave the host out";
        Err(message.into())
    } else if names_cluster_ip || cluster_ips.are_default_target {
        admit_port(port, &cluster_ips.ports, "the cluster IP")
    } else {
        Ok(())
    }
}

fn admit_port(port: Option<u16>, allowed: &[u16], place: &str) -> Result<(), String> {
    if port.is_none_or(|port| allowed.contains(&port)) {
        return Ok(());
    }
    let ports: Vec<_> = allowed.iter().map(u16::to_string).collect();
    Err(format!(
        "this check goes to {place}, and so only to the Service's ports there: {}",
        ports.join(", ")
    ))
}

impl Check {
    /// This check, aimed at a Service's present endpoints. `Err` says why it may not go there.
    pub fn at(&self, targets: &[ProbeTarget]) -> Result<Self, String> {
        let port = destination(&self.spec)?.and_then(|(_, port)| port);
        let mut each_address = Vec::new();
        for &ProbeTarget {
            address,
            ref allowed_ports,
        } in targets
        {
            if let Some(allowed) = allowed_ports {
                admit_port(port, allowed, "an address that is also the node's")?;
            }
            let spec = spec_at(&self.spec, address);
            each_address.push(Target { address, spec });
        }
        let first = each_address.first().ok_or("the Service has no endpoint")?;
        Ok(Self {
            spec: first.spec.clone(),
            each_address: each_address.into(),
            ..self.clone()
        })
    }
}

/// The template with `address` wherever it has `ANY_ENDPOINT`.
fn spec_at(template: &CheckSpec, address: IpAddr) -> CheckSpec {
    let host = Host::Address(address);
    let aim_tls = |tls: &mut Option<Tls>| {
        if let Some(tls) = tls
            && tls.server_name == Host::Address(ANY_ENDPOINT)
        {
            tls.server_name = host.clone();
        }
    };
    macro_rules! aim {
        ($spec:ident) => {{
            let spec = Arc::make_mut($spec);
            spec.server.host = host.clone();
            aim_tls(&mut spec.tls);
        }};
    }

    let mut spec = template.clone();
    match &mut spec {
        CheckSpec::Http(http) => {
            aim!(http);
            for (name, value) in &mut Arc::make_mut(http).headers {
                if *name == header::HOST {
                    aim_authority(value, address);
                }
            }
        }
        CheckSpec::Tcp(tcp) => aim!(tcp),
        CheckSpec::Grpc(grpc) => aim!(grpc),
        CheckSpec::Sql(sql) => aim!(sql),
        CheckSpec::Kafka(kafka) => aim!(kafka),
        CheckSpec::Udp(udp) => Arc::make_mut(udp).server.host = host.clone(),
        CheckSpec::Rcon(rcon) => Arc::make_mut(rcon).server.host = host.clone(),
        CheckSpec::Ping(ping) => Arc::make_mut(ping).destination = host.clone(),
        CheckSpec::Dns(dns) => aim!(dns),
        CheckSpec::Always(_) | CheckSpec::Exec(_) | CheckSpec::Listen(_) | CheckSpec::Quorum(_) => {
        }
    }
    spec
}

fn aim_authority(authority: &mut HeaderValue, address: IpAddr) {
    let text = authority.to_str().unwrap_or_default();
    if let Some(port) = text.strip_prefix(&ANY_ENDPOINT.to_string()) {
        let aimed = match address {
            IpAddr::V4(address) => format!("{address}{port}"),
            IpAddr::V6(address) => format!("[{address}]{port}"),
        };
        if let Ok(aimed) = aimed.try_into() {
            *authority = aimed;
        }
    }
}

/// The host and the port that a check connects to, if it connects at all.
fn destination(spec: &CheckSpec) -> Result<Option<(Host, Option<u16>)>, &'static str> {
    // The helpers that run jq filters are few, and shared with the node's own checks.
    const NO_JQ: &str = "a Service cannot run a jq filter";
    let server = |server: &Endpoint| Ok(Some((server.host.clone(), Some(server.port))));
    match spec {
        CheckSpec::Http(http) if http.unix_socket.is_some() => {
            Err("a Service cannot name a socket")
        }
        CheckSpec::Http(http) if http.proxy.is_some() => Err("a Service cannot name a proxy"),
        CheckSpec::Http(http) if http.jq.is_some() => Err(NO_JQ),
        CheckSpec::Http(http) => server(&http.server),
        CheckSpec::Sql(sql) if sql.queries.iter().any(|query| query.jq.is_some()) => Err(NO_JQ),
        CheckSpec::Sql(sql) => server(&sql.server),
        CheckSpec::Tcp(tcp) => server(&tcp.server),
        CheckSpec::Udp(udp) => server(&udp.server),
        CheckSpec::Grpc(grpc) => server(&grpc.server),
        CheckSpec::Rcon(rcon) => server(&rcon.server),
        CheckSpec::Kafka(kafka) => server(&kafka.server),
        CheckSpec::Dns(dns) => server(&dns.server),
        CheckSpec::Ping(ping) if ping.source.is_some() => Err("a Service cannot choose `src_ip`"),
        CheckSpec::Ping(ping) => Ok(Some((ping.destination.clone(), None))),
        CheckSpec::Always(_) => Ok(None),
        CheckSpec::Exec(_) | CheckSpec::Listen(_) | CheckSpec::Quorum(_) => {
            Err("a Service cannot have this type of check")
        }
    }
}

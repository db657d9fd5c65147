//! Host names, looked up afresh for every connection.
//!
//! Not through the C library: its lookups cannot be cut off at the timeout, and may go out from a VIP's address.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Instant,
};

use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{Name, RecordType},
};

use super::{Attempt, ProbeError, dns, failed};
use crate::config::Host;

/// The first address, of the family of `like` if that is given.
pub async fn first(
    host: &Host,
    like: Option<IpAddr>,
    attempt: &mut Attempt,
) -> Result<IpAddr, ProbeError> {
    let mut addresses = all(host, attempt).await?.into_iter();
    let found =
        addresses.find(|address| like.is_none_or(|like| like.is_ipv4() == address.is_ipv4()));
    found.ok_or_else(|| ProbeError::Failed(format!("{host} has no address of the right family")))
}

/// From `/etc/hosts`, or else from the name servers of `/etc/resolv.conf`: IPv4 if there is any, or else IPv6.
pub async fn all(host: &Host, attempt: &mut Attempt) -> Result<Vec<IpAddr>, ProbeError> {
    match host {
        Host::Address(address) => Ok(vec![*address]),
        // Boxed, so that the checks that name no host do not carry its state.
        Host::Name(name) => Box::pin(look_up(name, attempt)).await,
    }
}

async fn look_up(name: &str, attempt: &mut Attempt) -> Result<Vec<IpAddr>, ProbeError> {
    attempt.doing = "looking up the host's name";
    let read = |path| match fs::read(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(ProbeError::io(format_args!("read {path}"), &error))
        }
        content => Ok(content.unwrap_or_default()),
    };
    let bare = name.trim_end_matches('.').to_owned();
    let local = tokio::task::spawn_blocking(move || {
        Ok((
            in_hosts(&String::from_utf8_lossy(&read("/etc/hosts")?), &bare),
            read("/etc/resolv.conf")?,
        ))
    });
    let (known, resolv_conf) = local
        .await
        .map_err(|error| ProbeError::Unmade(error.to_string()))??;
    if !known.is_empty() {
        return Ok(known);
    }

    let (config, _) = resolv_conf::Config::parse_with_errors(&resolv_conf);
    let mut servers: Vec<IpAddr> = config.nameservers.iter().map(IpAddr::from).collect();
    if servers.is_empty() {
        servers.push(IpAddr::from(Ipv4Addr::LOCALHOST));
    }
    let domains = config
        .get_last_search_or_domain()
        .filter(|_| !name.ends_with('.'));
    let mut candidates: Vec<_> = domains.map(|domain| format!("{name}.{domain}")).collect();
    let is_qualified = name.matches('.').count() >= config.ndots as usize;
    candidates.insert(
        if is_qualified { 0 } else { candidates.len() },
        name.to_owned(),
    );

    for mut candidate in candidates
        .iter()
        .filter_map(|candidate| Name::from_str_relaxed(candidate).ok())
    {
        candidate.set_fqdn(true);
        for kind in [RecordType::A, RecordType::AAAA] {
            let addresses = ask(&servers, &Query::query(candidate.clone(), kind), attempt).await?;
            if !addresses.is_empty() {
                return Ok(addresses);
            }
        }
    }
    failed(format!("{name} has no address"))
}

/// Each server gets a share of the time that is left, so that a dead first one leaves some for the next.
async fn ask(
    servers: &[IpAddr],
    query: &Query,
    attempt: &mut Attempt,
) -> Result<Vec<IpAddr>, ProbeError> {
    for (server, sharers) in servers
        .iter()
        .zip((1..=u32::try_from(servers.len()).unwrap_or(1)).rev())
    {
        let share = attempt.deadline.saturating_duration_since(Instant::now()) / (sharers + 1);
        match tokio::time::timeout(
            share,
            dns::exchange(SocketAddr::new(*server, 53), query, attempt),
        )
        .await
        {
            Ok(Ok(reply))
                if matches!(
                    reply.metadata.response_code,
                    ResponseCode::NoError | ResponseCode::NXDomain
                ) =>
            {
                return Ok(reply
                    .answers
                    .iter()
                    .filter_map(|record| record.data.ip_addr())
                    .collect());
            }
            Ok(Err(unmade @ ProbeError::Unmade(_))) => return Err(unmade),
            _ => {}
        }
    }
    failed(format!("no name server answered for {}", query.name()))
}

fn in_hosts(hosts: &str, name: &str) -> Vec<IpAddr> {
    let entries = hosts.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        words
            .any(|word| word.eq_ignore_ascii_case(name))
            .then(|| address.parse().ok())?
    });
    let mut addresses: Vec<IpAddr> = entries.collect();
    if addresses.is_empty() && name == "localhost" {
        addresses.push(IpAddr::from(Ipv4Addr::LOCALHOST));
    }
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

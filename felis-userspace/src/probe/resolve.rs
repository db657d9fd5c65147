//! Host names, looked up afresh for every connection.
//!
//! The C library's lookups cannot be cut off at the timeout, and may go out from a VIP's address.
//! So hickory applies the rules of `/etc/hosts` and `/etc/resolv.conf`, and sends its questions
//! through the probes' own sockets.

use std::{
    fs, future, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use hickory_proto::{
    op::{DnsRequest, DnsResponse, Query, ResponseCode},
    rr::{Name, RecordType},
};
use hickory_resolver::{
    ConnectionProvider, Hosts, PoolContext, Resolver,
    config::{
        ConnectionConfig, LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig,
        ServerOrderingStrategy,
    },
    net::{DnsHandle, NetError, runtime::TokioRuntimeProvider},
};
use resolv_conf::ScopedIp;
use tokio::net::TcpStream;

use super::{
    dns_client::Question,
    error::{ProbeError, failed},
    net,
    prober::Attempt,
};
use crate::{
    config::{Endpoint, Host},
    host::Network,
};

/// Connects to any of the server's addresses.
pub async fn connect(server: &Endpoint, attempt: &mut Attempt) -> Result<TcpStream, ProbeError> {
    match all(&server.host, attempt).await?[..] {
        [only] => net::connect_to((only, server.port).into(), attempt).await,
        ref several => Box::pin(race(several, server.port, attempt)).await,
    }
}

/// Tries the addresses in turn, and does not let one that is silent use up the time (RFC 8305,
/// section 5).
async fn race(
    addresses: &[IpAddr],
    port: u16,
    attempt: &mut Attempt,
) -> Result<TcpStream, ProbeError> {
    attempt.doing = "connecting";
    let time_left = attempt.stopwatch.time_left();
    let head_start = time_left
        .div_f64(addresses.len() as f64 + 1.0)
        .min(Duration::from_millis(250));

    let mut untried = addresses.iter().copied();
    let mut connecting = FuturesUnordered::new();
    let mut first_error = None;
    loop {
        if let Some(address) = untried.next() {
            let mut attempt = attempt.clone();
            connecting
                .push(async move { net::connect_to((address, port).into(), &mut attempt).await });
        }
        let ended = tokio::select! {
            ended = connecting.next() => ended,
            () = tokio::time::sleep(head_start), if untried.len() > 0 => continue,
        };
        match ended {
            Some(Ok(stream)) => return Ok(stream),
            // The address that could not be tried may be the one that works.
            Some(Err(unmade @ ProbeError::Unmade(_))) => first_error = Some(unmade),
            Some(Err(error)) => first_error = first_error.or(Some(error)),
            None => return first_error.map_or_else(|| failed("the host has no address"), Err),
        }
    }
}

/// The first address, of the family of `like` if that is given.
pub async fn first(
    host: &Host,
    like: Option<IpAddr>,
    attempt: &mut Attempt,
) -> Result<IpAddr, ProbeError> {
    let is_usable = |address: &IpAddr| like.is_none_or(|like| like.is_ipv4() == address.is_ipv4());
    match all(host, attempt).await?.into_iter().find(is_usable) {
        Some(address) => Ok(address),
        None => failed(format!("{host} has no address of the right family")),
    }
}

/// All of a host's addresses: at least one, with IPv4 first.
async fn all(host: &Host, attempt: &mut Attempt) -> Result<Vec<IpAddr>, ProbeError> {
    match host {
        Host::Address(address) => Ok(vec![*address]),
        // Many hosts list only one of these (RFC 6761, section 6.3).
        Host::Name(name) if name == "localhost" => {
            Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
        }
        // Boxed, so that the checks that name no host do not carry its state.
        Host::Name(name) => Box::pin(look_up(name, attempt)).await,
    }
}

async fn look_up(text: &str, attempt: &mut Attempt) -> Result<Vec<IpAddr>, ProbeError> {
    attempt.doing = "looking up the host's name";
    let name =
        Name::from_str_relaxed(text).or_else(|_| failed(format!("{text} is not a host name")))?;
    let files = attempt.stopwatch.run_blocking(SystemFiles::read).await?;

    let listed = files.listed_addresses(&name);
    if !listed.is_empty() {
        return Ok(listed);
    }

    let transport = Transport::new(&files.resolv_conf, attempt);
    let result = match resolver(&files.resolv_conf, transport.clone()) {
        Ok(resolver) => resolver.lookup_ip(name).await,
        Err(error) => Err(error),
    };
    let addresses: Vec<_> = result.iter().flat_map(|found| found.iter()).collect();
    match (transport.unmade.get(), result) {
        _ if !addresses.is_empty() => Ok(addresses),
        (Some(reason), _) => Err(ProbeError::Unmade(reason.clone())),
        (None, Err(error)) if !error.is_no_records_found() => {
            failed(format!("no name server answered for {text}"))
        }
        (None, _) => failed(format!("{text} has no address")),
    }
}

struct SystemFiles {
    hosts: Hosts,
    resolv_conf: resolv_conf::Config,
}

impl SystemFiles {
    fn read() -> Result<Self, ProbeError> {
        let read = |path| match fs::read(path) {
            Ok(content) => Ok(content),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(ProbeError::io(format_args!("read {path}"), &error)),
        };
        let mut hosts = Hosts::default();
        let listed =
            hosts.read_hosts_conf(String::from_utf8_lossy(&read("/etc/hosts")?).as_bytes());
        listed.map_err(|error| ProbeError::io("read /etc/hosts", &error))?;
        let (resolv_conf, _bad_lines) =
            resolv_conf::Config::parse_with_errors(&read("/etc/resolv.conf")?);
        Ok(Self { hosts, resolv_conf })
    }

    /// A name's addresses in `/etc/hosts`. As in the C library, that comes before any name server,
    /// and no search domain applies to it.
    fn listed_addresses(&self, name: &Name) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        for kind in [RecordType::A, RecordType::AAAA] {
            if let Some(found) = self
                .hosts
                .lookup_static_host(&Query::query(name.clone(), kind))
            {
                addresses.extend(
                    found
                        .answers()
                        .iter()
                        .filter_map(|record| record.data.ip_addr()),
                );
            }
        }
        addresses
    }
}

fn resolver(
    resolv_conf: &resolv_conf::Config,
    transport: Transport,
) -> Result<Resolver<Transport>, NetError> {
    let search = resolv_conf
        .get_last_search_or_domain()
        .filter_map(|domain| Name::from_str_relaxed(domain).ok());
    let servers = transport
        .servers
        .iter()
        .map(|server| NameServerConfig::udp(server.ip()));
    let config = ResolverConfig::from_parts(None, search.collect(), servers.collect());

    let mut builder = Resolver::builder_with_config(config, transport);
    let options = builder.options_mut();
    options.ndots = resolv_conf.ndots as usize;
    options.ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
    options.use_hosts_file = ResolveHosts::Never;
    options.server_ordering_strategy = ServerOrderingStrategy::UserProvidedOrder;
    options.num_concurrent_reqs = 1;
    options.attempts = 0;
    options.cache_size = 0;
    builder.build()
}

/// Carries hickory's questions. Its own sockets would lose a link-local server's interface, and may
/// send from a VIP.
#[derive(Clone)]
struct Transport {
    servers: Arc<[SocketAddr]>,
    attempt: Attempt,
    /// Why a question could not be sent, if that was this host's fault.
    unmade: Arc<OnceLock<String>>,
    runtime: TokioRuntimeProvider,
}

impl Transport {
    fn new(resolv_conf: &resolv_conf::Config, attempt: &Attempt) -> Self {
        let mut servers: Vec<_> = attempt.environment.network.read(|network| {
            resolv_conf
                .nameservers
                .iter()
                .map(|server| server_address(server, network))
                .collect()
        });
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        Self {
            servers: servers.into(),
            attempt: Attempt {
                is_name_lookup: true,
                ..attempt.clone()
            },
            unmade: Arc::default(),
            runtime: TokioRuntimeProvider::new(),
        }
    }

    /// Asks one name server. Any error sends hickory on to the next server. Each gets a share of
    /// the time that is left, so that a dead one leaves some for the others.
    async fn ask(mut self, ip: IpAddr, request: DnsRequest) -> Result<DnsResponse, NetError> {
        let query = request
            .queries
            .first()
            .ok_or("a request with no question")?;
        // Link-local servers on different links may have one address.
        for (position, server) in (0..)
            .zip(self.servers.iter())
            .filter(|(_, server)| server.ip() == ip)
        {
            let servers_left = u32::try_from(self.servers.len() - position).unwrap_or(1);
            let stopwatch = self.attempt.stopwatch.clone();
            let share = stopwatch.time_left() / (servers_left + 1);
            let asking = async {
                Question::new(query, true)?
                    .ask(*server, &mut self.attempt)
                    .await
            };
            let reply = stopwatch.within(share, asking);
            match reply.await {
                Some(Ok(reply))
                    if matches!(
                        reply.metadata.response_code,
                        ResponseCode::NoError | ResponseCode::NXDomain
                    ) =>
                {
                    return Ok(DnsResponse::from_message(reply)?);
                }
                Some(Err(ProbeError::Unmade(reason))) => {
                    self.unmade.get_or_init(|| reason);
                }
                _ => {}
            }
        }
        Err(NetError::Timeout)
    }
}

const DNS_PORT: u16 = 53;

fn server_address(server: &ScopedIp, network: &Network) -> SocketAddr {
    let ScopedIp::V6(ip, Some(zone)) = server else {
        return SocketAddr::new(server.into(), DNS_PORT);
    };
    let index = network
        .link(zone)
        .map(|link| link.index)
        .or_else(|| zone.parse().ok());
    SocketAddrV6::new(*ip, DNS_PORT, 0, index.unwrap_or(0)).into()
}

impl ConnectionProvider for Transport {
    type Conn = NameServer;
    type FutureConn = future::Ready<Result<NameServer, NetError>>;
    type RuntimeProvider = TokioRuntimeProvider;

    fn new_connection(
        &self,
        ip: IpAddr,
        _: &ConnectionConfig,
        _: &PoolContext,
    ) -> Result<Self::FutureConn, NetError> {
        Ok(future::ready(Ok(NameServer {
            ip,
            transport: self.clone(),
        })))
    }

    fn runtime_provider(&self) -> &TokioRuntimeProvider {
        &self.runtime
    }
}

#[derive(Clone)]
struct NameServer {
    ip: IpAddr,
    transport: Transport,
}

impl DnsHandle for NameServer {
    type Response = BoxStream<'static, Result<DnsResponse, NetError>>;
    type Runtime = TokioRuntimeProvider;

    fn send(&self, request: DnsRequest) -> Self::Response {
        stream::once(self.transport.clone().ask(self.ip, request)).boxed()
    }
}

//! `ping`: loss is within the ratio. The filter never drops an echo reply, so any source address
//! will do.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use felis_ebpf::ip::Checksum;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    path::Path,
    prober::{Attempt, Built, Prober, Probing},
    resolve,
    stopwatch::Stopwatch,
};
use crate::config::Ping;

pub(super) fn build(spec: Arc<Ping>, _: &mut BuildCache) -> Built {
    Ok(Box::new(spec))
}

impl Prober for Arc<Ping> {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        Box::pin(ping(self, attempt))
    }
}

async fn ping(spec: &Ping, attempt: &mut Attempt) -> Result<Detail, ProbeError> {
    let target = resolve::first(&spec.destination, spec.source, attempt).await?;
    let echo = Echo::open(spec, target, attempt)?;
    let trips = echo.send_and_time(spec, &attempt.stopwatch).await?;

    let replies = u32::try_from(trips.len()).unwrap_or(0);
    let loss = f64::from(u32::from(spec.count) - replies) / f64::from(spec.count);
    attempt.measurements.loss_ratio = Some(loss);
    attempt.measurements.round_trip = trips.iter().sum::<Duration>().checked_div(replies);

    let detail = format!("{replies} of {} replies from {target}", spec.count);
    if loss <= spec.max_loss_ratio {
        return Ok(detail.into());
    }
    let percent = loss * 100.0;
    let allowed = spec.max_loss_ratio * 100.0;
    failed(format!(
        "{detail}: {percent:.0}% loss, {allowed:.0}% allowed"
    ))
}

struct Echo {
    socket: UdpSocket,
    target: IpAddr,
    /// Whether replies come with their IP header, as on a raw IPv4 socket.
    has_ip_header: bool,
    /// Tells our replies from those to every other probe.
    token: [u8; 16],
}

impl Echo {
    /// Opens whichever kind of ICMP socket this process may.
    fn open(spec: &Ping, target: IpAddr, attempt: &mut Attempt) -> Result<Self, ProbeError> {
        let remote = SocketAddr::new(target, 0);
        let protocol = if target.is_ipv4() {
            Protocol::ICMPV4
        } else {
            Protocol::ICMPV6
        };
        let open = |kind: Type| {
            let socket = Socket::new(
                Domain::for_address(remote),
                kind.nonblocking(),
                Some(protocol),
            );
            socket.map(|socket| (socket, kind))
        };

        let [first, second] = if spec.prefer_raw {
            [Type::RAW, Type::DGRAM]
        } else {
            [Type::DGRAM, Type::RAW]
        };
        let (socket, kind) = open(first)
            .or_else(|_| open(second))
            .map_err(|error| explain(&error))?;
        if let Some(source) = spec.source {
            let bound = socket.bind(&SocketAddr::new(source, 0).into());
            bound.map_err(|error| {
                ProbeError::Failed(format!("cannot send from {source}: {error}"))
            })?;
        }

        // With `src_ip`, there may be a route where there would otherwise be none.
        let confined = Path::to(remote, attempt).map_or(Ok(()), |path| path.confine(&socket));
        let socket = confined
            .and_then(|()| socket.connect(&remote.into()))
            .and_then(|()| UdpSocket::from_std(socket.into()));
        let socket =
            socket.map_err(|error| ProbeError::io(format_args!("ping {target}"), &error))?;
        let token = fastrand::u128(..).to_be_bytes();
        Ok(Self {
            socket,
            target,
            has_ip_header: kind == Type::RAW && target.is_ipv4(),
            token,
        })
    }

    /// Returns the round-trip time of each request that was answered in time.
    async fn send_and_time(
        &self,
        spec: &Ping,
        stopwatch: &Stopwatch,
    ) -> Result<Vec<Duration>, ProbeError> {
        /// When a request went, on the clock and on the stopwatch.
        struct Sent {
            at: Instant,
            time_left: Duration,
        }

        let mut unanswered = Vec::<Option<Sent>>::new();
        let mut trips = Vec::new();
        let mut buffer = [0; 128];
        for sequence in 0..spec.count {
            let time_left = stopwatch.time_left();
            unanswered.push(Some(Sent {
                at: Instant::now(),
                time_left,
            }));
            // A request that the network refuses is a request lost.
            let sent = stopwatch
                .excluding(self.socket.send(&self.request(sequence)))
                .await;
            if let Err(unmade @ ProbeError::Unmade(_)) =
                sent.map_err(|error| ProbeError::io("ping", &error))
            {
                return Err(unmade);
            }

            let wait = if sequence + 1 == spec.count {
                spec.timeout
            } else {
                spec.interval
            };
            let waited_since =
                |time_left: Duration| time_left.saturating_sub(stopwatch.time_left());
            while trips.len() < spec.count.into()
                && let Some(received) = stopwatch
                    .within(
                        wait.saturating_sub(waited_since(time_left)),
                        self.socket.recv(&mut buffer),
                    )
                    .await
            {
                if let Ok(length) = received
                    && let Some(sequence) = self.answered(&buffer[..length])
                    && let Some(sent) = unanswered
                        .get_mut(usize::from(sequence))
                        .and_then(Option::take)
                    && waited_since(sent.time_left) <= spec.timeout
                {
                    trips.push(sent.at.elapsed());
                }
            }
        }
        Ok(trips)
    }

    fn request(&self, sequence: u16) -> Vec<u8> {
        let kind = if self.target.is_ipv4() { 8 } else { 128 };
        let mut packet = [
            &[kind, 0, 0, 0],
            &self.token[..2],
            &sequence.to_be_bytes(),
            &self.token,
        ]
        .concat();

        // The kernel does this for every socket but a raw IPv4 one (RFC 1071).
        let words: Vec<_> = packet
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_ne_bytes)
            .collect();
        let checksum = !Checksum::default().with(&words).folded();
        packet[2..4].copy_from_slice(&checksum.to_ne_bytes());
        packet
    }

    /// The sequence number of the request that `packet` answers.
    fn answered(&self, packet: &[u8]) -> Option<u16> {
        let start = if self.has_ip_header {
            usize::from(packet.first()? & 0x0f) * 4
        } else {
            0
        };
        let [kind, _, _, _, _, _, high, low, token @ ..] = packet.get(start..)? else {
            return None;
        };
        let reply = if self.target.is_ipv4() { 0 } else { 129 };
        (*kind == reply && token == self.token).then(|| u16::from_be_bytes([*high, *low]))
    }
}

fn explain(open_error: &std::io::Error) -> ProbeError {
    if open_error.kind() == std::io::ErrorKind::PermissionDenied {
        let reason = "no ICMP socket is allowed; grant CAP_NET_RAW or widen \
                      net.ipv4.ping_group_range";
        return ProbeError::Unmade(reason.into());
    }
    ProbeError::io("open an ICMP socket", open_error)
}

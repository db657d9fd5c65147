//! The state machine of one TCP connection, from our OPEN on (RFC 4271, section 8).

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Code, Failure, Family, Negotiated, Notification, PerFamily, Rib, SessionState,
    adj_rib_out::{AdjRibOut, Progress},
    packet::Capabilities,
    packet::{self, Message, Open},
    received::{self, OfferedDefaults},
    retry,
    update::{Encoding, NextHop},
};
use crate::config::Neighbor;

/// This host's addresses, as far as they bear on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalAddresses {
    /// The connection's own address.
    pub local: IpAddr,
    pub ipv4: Option<Ipv4Addr>,
    /// Whether the file gave `ipv4`, which then wins over an IPv6 next hop.
    pub ipv4_is_configured: bool,
    pub ipv6: Option<Ipv6Addr>,
}

/// What the session must hear of.
pub enum ConnectionEvent {
    /// The neighbor's OPEN is acceptable.
    Opened(Open),
    Established,
    /// An UPDATE's routes were treated as withdrawn, for this reason.
    Malformed(&'static str),
}

pub(super) enum ConnectionState {
    OpenSent,
    OpenConfirm(Open),
    Established(Open, Box<AdjRibOut>),
}

/// What a session asks of each of its connections.
#[derive(Clone, Copy)]
pub struct SessionParameters {
    pub ours: Open,
    pub keepalive: Duration,
    pub reads_defaults: bool,
    /// Why no route is to be sent, if none is.
    pub suppression: Option<&'static str>,
}

/// One connection's part of a `Session`, which makes every call: `receive`, then `handle_timeout`,
/// then `transmit` and `written`. An error from either of the first two ends it.
pub struct Connection {
    pub(super) reads_defaults: bool,
    suppression: Option<&'static str>,
    pub(super) defaults: OfferedDefaults,
    pub(super) ours: Open,
    pub(super) state: ConnectionState,
    pub(super) addresses: LocalAddresses,
    /// The start of a message whose end has yet to come.
    pub(super) inbox: Vec<u8>,
    pub(super) outbox: Vec<u8>,
    /// How far the neighbor will be once the outbox has been written.
    pub(super) queued: Progress,
    pub(super) written: Progress,
    /// The negotiated hold time. Zero if there are no timers.
    hold: Duration,
    pub(super) keepalive: Duration,
    pub(super) heard_at: Instant,
    pub(super) keepalive_at: Instant,
    /// Since when the outbox has not moved.
    pub(super) stalled_since: Option<Instant>,
}

impl Connection {
    /// How long to wait for the OPEN. The four minutes of section 8.2.2 would be a long outage for
    /// one lost message.
    const OPEN_WAIT: Duration = Duration::from_secs(30);

    pub fn new(parameters: SessionParameters, addresses: LocalAddresses, now: Instant) -> Self {
        let SessionParameters {
            ours,
            keepalive,
            reads_defaults,
            suppression,
        } = parameters;
        let mut outbox = Vec::new();
        ours.encode(&mut outbox);
        Self {
            reads_defaults,
            suppression,
            defaults: OfferedDefaults::default(),
            ours,
            state: ConnectionState::OpenSent,
            addresses,
            inbox: Vec::new(),
            outbox,
            queued: Progress::default(),
            written: Progress::default(),
            hold: Self::OPEN_WAIT,
            keepalive,
            heard_at: now,
            keepalive_at: now,
            stalled_since: None,
        }
    }

    pub fn state(&self) -> SessionState {
        match self.state {
            ConnectionState::OpenSent => SessionState::OpenSent,
            ConnectionState::OpenConfirm(_) => SessionState::OpenConfirm,
            ConnectionState::Established(..) => SessionState::Established,
        }
    }

    /// Takes bytes from the neighbor, split anywhere.
    pub fn receive(
        &mut self,
        bytes: &[u8],
        neighbor: &Neighbor,
        now: Instant,
    ) -> (Vec<ConnectionEvent>, Option<Failure>) {
        let mut inbox = std::mem::take(&mut self.inbox);
        inbox.extend_from_slice(bytes);
        let mut rest = &inbox[..];
        let mut events = Vec::new();
        let failure = loop {
            match packet::decode(&mut rest).map_err(Failure::Sent) {
                Ok(None) => break None,
                Ok(Some(message)) => match self.handle(message, neighbor, now) {
                    Ok(event) => events.extend(event),
                    Err(failure) => break Some(failure),
                },
                Err(failure) => break Some(failure),
            }
        };
        self.inbox = rest.to_vec();
        (events, failure)
    }

    fn handle(
        &mut self,
        message: Message,
        neighbor: &Neighbor,
        now: Instant,
    ) -> Result<Option<ConnectionEvent>, Failure> {
        self.heard_at = now;
        let unexpected = |code: Code| Err(Failure::Sent(code.into()));
        match (&mut self.state, message) {
            (_, Message::Notification(notification)) => Err(Failure::Received(notification)),
            (ConnectionState::OpenSent, Message::Open(theirs)) => {
                self.accept(theirs, neighbor, now).map(Some)
            }
            (ConnectionState::OpenSent, _) => unexpected(Code::UNEXPECTED_IN_OPEN_SENT),
            (&mut ConnectionState::OpenConfirm(theirs), Message::Keepalive) => {
                let advertised = self.nothing_sent(&theirs, neighbor);
                self.state = ConnectionState::Established(theirs, advertised.into());
                self.set_addresses(self.addresses);
                Ok(Some(ConnectionEvent::Established))
            }
            (ConnectionState::OpenConfirm(_), _) => unexpected(Code::UNEXPECTED_IN_OPEN_CONFIRM),
            (ConnectionState::Established(..), Message::Open(_)) => {
                unexpected(Code::UNEXPECTED_IN_ESTABLISHED)
            }
            (ConnectionState::Established(_, advertised), Message::RouteRefresh(Some(family))) => {
                advertised.ask_again(family);
                Ok(None)
            }
            (ConnectionState::Established(_, advertised), Message::Update(body))
                if self.reads_defaults =>
            {
                let fault = received::apply(body, &advertised.encoding, &mut self.defaults)
                    .map_err(Failure::Sent)?;
                Ok(fault.map(ConnectionEvent::Malformed))
            }
            (ConnectionState::Established(..), _) => Ok(None),
        }
    }

    fn accept(
        &mut self,
        theirs: Open,
        neighbor: &Neighbor,
        now: Instant,
    ) -> Result<ConnectionEvent, Failure> {
        if !neighbor.may_have(theirs.asn) {
            return Err(Failure::WrongAsn(theirs.asn));
        } else if theirs.id == self.ours.id && theirs.asn == self.ours.asn {
            // RFC 6286, section 2.2.
            return Err(Failure::Sent(Code::BAD_IDENTIFIER.into()));
        }
        self.agree_on_timers(&theirs);
        self.state = ConnectionState::OpenConfirm(theirs);
        packet::encode_keepalive(&mut self.outbox);
        self.keepalive_at = now + self.keepalive;
        Ok(ConnectionEvent::Opened(theirs))
    }

    /// Negotiates the timers. The smaller hold time wins (section 4.2), and shortens the keepalive
    /// time with it.
    pub(super) fn agree_on_timers(&mut self, theirs: &Open) {
        self.hold = Duration::from_secs(theirs.hold_seconds.min(self.ours.hold_seconds).into());
        if theirs.hold_seconds < self.ours.hold_seconds {
            self.keepalive = self.keepalive.min(self.hold / 3);
        }
    }

    pub(super) fn nothing_sent(&self, theirs: &Open, neighbor: &Neighbor) -> AdjRibOut {
        let encoding = Encoding {
            additions: neighbor.additions.clone(),
            asn: self.ours.asn,
            is_internal: theirs.asn == self.ours.asn,
            four_byte_asn: theirs.capabilities.four_byte_asn
                && self.ours.capabilities.four_byte_asn,
        };
        AdjRibOut::new(neighbor.name.clone(), encoding, self.families(theirs))
    }

    /// The families that the neighbor speaks. One that names none speaks IPv4.
    pub(super) fn families(&self, theirs: &Open) -> PerFamily<bool> {
        let offers = |open: &Open, family| {
            open.capabilities
                .families
                .map_or(family == Family::Ipv4, |all| all[family])
        };
        PerFamily::from_fn(|family| offers(&self.ours, family) && offers(theirs, family))
    }

    /// Whether the router has one of the `wanted` capabilities that this connection has not offered.
    pub(super) fn could_have_more(&self, wanted: Capabilities) -> bool {
        let ConnectionState::Established(theirs, _) = &self.state else {
            return false;
        };
        let left_out = retry::refused(wanted, self.ours.capabilities);
        let mut theirs = theirs.capabilities.list().into_iter();
        theirs.any(|(name, is_offered)| is_offered && left_out.contains(&name))
    }

    /// Each family's next hop, or why its routes cannot be sent.
    fn next_hops(&self, theirs: &Open) -> PerFamily<Result<NextHop, &'static str>> {
        let LocalAddresses {
            local,
            ipv4,
            ipv4_is_configured,
            ipv6,
        } = self.addresses;
        let link_local = match local {
            IpAddr::V6(own) if own.is_unicast_link_local() => Some(own),
            _ => None,
        };
        let ipv6 = ipv6
            .or(link_local)
            .map(|global| NextHop::Ipv6 { global, link_local });
        let has_extended =
            self.ours.capabilities.extended_next_hop && theirs.capabilities.extended_next_hop;
        let extended = if has_extended { ipv6 } else { None };
        let ipv4 = ipv4.map(NextHop::Ipv4);
        let families = self.families(theirs);
        if let Some(reason) = self.suppression {
            return PerFamily::from_fn(|_| Err(reason));
        }
        let ipv4 = if ipv4_is_configured {
            ipv4
        } else {
            extended.or(ipv4)
        };
        PerFamily::from_fn(|family| match family {
            Family::Ipv4 if !families[family] => Err("the session does not carry IPv4"),
            Family::Ipv6 if !families[family] => Err("the session does not carry IPv6"),
            Family::Ipv4 => ipv4.ok_or(
                "no IPv4 next hop: set router.local_address, or enable RFC 8950 on the router",
            ),
            Family::Ipv6 => ipv6.ok_or("no IPv6 next hop: set router.local_address_ipv6"),
        })
    }

    pub fn set_addresses(&mut self, addresses: LocalAddresses) {
        self.addresses = addresses;
        let ConnectionState::Established(theirs, _) = &self.state else {
            return;
        };
        let next_hops = self.next_hops(theirs);
        if let ConnectionState::Established(_, advertised) = &mut self.state {
            advertised.set_next_hops(PerFamily::from_fn(|family| next_hops[family].ok()));
        }
    }

    pub fn set_suppression(&mut self, suppression: Option<&'static str>) {
        self.suppression = suppression;
        self.set_addresses(self.addresses);
    }

    /// The neighbor's default routes, as far as they may be used.
    pub fn defaults(&self) -> OfferedDefaults {
        let ConnectionState::Established(theirs, _) = &self.state else {
            return OfferedDefaults::default();
        };
        let families = self.families(theirs);
        PerFamily::from_fn(|family| {
            if families[family] && self.suppression.is_none() {
                self.defaults[family]
            } else {
                None
            }
        })
    }

    pub fn advertised(&self) -> Option<&AdjRibOut> {
        match &self.state {
            ConnectionState::Established(_, advertised) => Some(advertised),
            _ => None,
        }
    }

    /// Whether `transmit` may have more.
    pub fn has_more(&self, rib: &Rib) -> bool {
        match &self.state {
            _ if !self.outbox.is_empty() => true,
            ConnectionState::Established(_, advertised) => advertised.is_behind(rib),
            _ => false,
        }
    }

    pub fn progress(&self) -> Progress {
        self.written
    }

    pub fn stalled_since(&self) -> Option<Instant> {
        self.stalled_since
    }

    /// The bytes to write next. UPDATEs are made only when the last have been taken, from what is
    /// wanted by then.
    pub fn transmit(&mut self, rib: &Rib, now: Instant) -> &[u8] {
        if self.outbox.is_empty()
            && let ConnectionState::Established(_, advertised) = &mut self.state
        {
            self.queued = advertised.write(rib, self.queued, &mut self.outbox);
        }
        if self.outbox.is_empty() {
            self.written = self.queued;
            self.stalled_since = None;
        } else {
            self.stalled_since.get_or_insert(now);
        }
        &self.outbox
    }

    pub fn written(&mut self, count: usize, now: Instant) {
        self.outbox = self.outbox.split_off(count.min(self.outbox.len()));
        if count > 0 {
            self.stalled_since = (!self.outbox.is_empty()).then_some(now);
        }
        if self.outbox.is_empty() {
            self.written = self.queued;
        }
    }

    /// Queues a KEEPALIVE, unless a message is already waiting. A stalled connection thus piles
    /// nothing up.
    pub fn send_keepalive(&mut self) {
        if self.outbox.is_empty() {
            packet::encode_keepalive(&mut self.outbox);
        }
    }

    /// How long the neighbor may refuse to read. It must exceed the hold time (RFC 9687, section
    /// 4.4); the sooner after that the better, since a withdrawal may be waiting.
    pub fn send_hold(&self) -> Duration {
        if self.hold.is_zero() {
            Duration::from_mins(8)
        } else {
            2 * self.hold
        }
    }

    fn hold_deadline(&self) -> Option<Instant> {
        (!self.hold.is_zero()).then(|| self.heard_at + self.hold)
    }

    fn send_hold_deadline(&self) -> Option<Instant> {
        self.stalled_since.map(|since| since + self.send_hold())
    }

    fn keepalive_deadline(&self) -> Option<Instant> {
        let has_agreed_on_timers = !matches!(self.state, ConnectionState::OpenSent);
        (has_agreed_on_timers && !self.hold.is_zero()).then_some(self.keepalive_at)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadlines = [
            self.hold_deadline(),
            self.send_hold_deadline(),
            self.keepalive_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Runs the timers that are due. `jitter` shortens the next keepalive time (section 10).
    pub fn handle_timeout(&mut self, now: Instant, jitter: f64) -> Result<(), Failure> {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| now >= at);
        if is_due(self.hold_deadline()) {
            return Err(Failure::Sent(Code::HOLD_TIMER_EXPIRED.into()));
        }
        if is_due(self.send_hold_deadline()) {
            return Err(Failure::Sent(Code::SEND_HOLD_TIMER_EXPIRED.into()));
        }
        if is_due(self.keepalive_deadline()) {
            self.send_keepalive();
            // Never more than one a second (section 4.4).
            self.keepalive_at = now + self.keepalive.mul_f64(jitter).max(Duration::from_secs(1));
        }
        Ok(())
    }

    /// The last bytes to write: what was under way, then the notification.
    pub fn into_last_bytes(mut self, notification: Option<&Notification>) -> Vec<u8> {
        let Some(notification) = notification else {
            return Vec::new();
        };
        packet::encode_notification(notification, &mut self.outbox);
        self.outbox
    }

    /// What was agreed, and how many routes the neighbor has been sent.
    pub fn established(&self) -> Option<(Negotiated, usize)> {
        let ConnectionState::Established(theirs, advertised) = &self.state else {
            return None;
        };
        let our_capabilities = self.ours.capabilities.list();
        let their_capabilities = theirs.capabilities.list();
        let next_hops = self.next_hops(theirs);
        let negotiated = Negotiated {
            router_id: theirs.id,
            local_address: self.addresses.local,
            hold: self.hold,
            keepalive: if self.hold.is_zero() {
                Duration::ZERO
            } else {
                self.keepalive
            },
            families: self.families(theirs),
            obstacles: PerFamily::from_fn(|family| next_hops[family].err()),
            asn: theirs.asn,
            suppression: self.suppression,
            has_route_refresh: self.ours.capabilities.route_refresh
                && theirs.capabilities.route_refresh,
            capabilities: std::array::from_fn(|at| {
                let (name, is_offered) = our_capabilities[at];
                (name, is_offered && their_capabilities[at].1)
            }),
        };
        Some((negotiated, advertised.count()))
    }
}

//! One neighbor, without I/O: when to connect, which of two connections to keep, and what to report.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Code, Failure, Family, LocalAddresses, NeighborStatus, Notification, PerFamily, Rib,
    SessionState,
    adj_rib_out::AdjRibOut,
    connection::{Connection, ConnectionEvent, SessionParameters},
    failure::hint,
    packet::{Capabilities, Open},
    retry::{self, CapabilityRefusals},
};
use crate::{
    backoff::Backoff,
    config::{Bgp, Neighbor, Router},
};

/// Who opened a connection. There can be one of each until one wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Outgoing,
    Incoming,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Outgoing, Self::Incoming];

    fn other(self) -> Self {
        match self {
            Self::Outgoing => Self::Incoming,
            Self::Incoming => Self::Outgoing,
        }
    }
}

/// What the session wants of its driver.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Answer with `connected` or `dial_failed`.
    Dial,
    /// Write these bytes if that can be done soon, and close.
    Close(Side, Vec<u8>),
    Up {
        side: Side,
        send_hold: Duration,
    },
    Down(Failure),
    /// An attempt has failed, and not in the way that the last one did.
    Failed(Failure),
    /// The session's first UPDATE whose routes were treated as withdrawn.
    Malformed(&'static str),
}

/// The session as a whole. Each `Connection` has its own state from RFC 4271.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// No connection is established.
    Down,
    Established,
    /// The link is down, or our address is gone. The connection is kept, since the router may keep it
    /// too, but the session counts as down and sends nothing.
    Suspended,
    /// The path is back, and the router has yet to show that it has kept the session.
    Unconfirmed,
    /// `stop` has been called. No state follows this one.
    Stopped,
}

/// The BGP state machine for one neighbor, without sockets or a clock.
///
/// Its driver repeats these steps:
///
/// 1. Give it what has happened: `connected` or `dial_failed`, the bytes from `receive`, a lost
///    connection with `fail`, and changes of the path with `obstruct` and `resume`.
/// 2. Call `handle_timeout` if the time from `poll_timeout` has come. Reading comes first, so that a
///    KEEPALIVE that waits in a socket still counts.
/// 3. For each side, write what `transmit` gives, and report how much with `written`.
/// 4. Carry out every `poll_action`.
/// 5. Wait for a socket, for new routes, or until `poll_timeout`.
pub struct Session {
    pub(super) state: State,
    pub(super) neighbor: Neighbor,
    /// The terms of the next connection, less the capabilities that the router has refused.
    pub(super) parameters: SessionParameters,
    all_capabilities: Capabilities,
    capability_refusals: CapabilityRefusals,
    pub(super) malformed_updates: u64,
    has_reported_malformed: bool,
    pub(super) connections: [Option<Connection>; 2],
    /// Whether an `Action::Dial` awaits its answer. The router's own connection may win meanwhile.
    is_dialing: bool,
    retry_at: Instant,
    misses: Backoff,
    refusals: Backoff,

    random: fastrand::Rng,
    actions: VecDeque<Action>,

    pub(super) since: Instant,
    pub(super) flaps: u64,
    pub(super) last_failure: Option<Failure>,
    /// What is wrong with the path at this end.
    obstacle: Option<Failure>,
}

impl Session {
    /// How long a session must last for the backoff after refusals to start again.
    const STABLE: Duration = Duration::from_secs(30);
    const WITHOUT_BFD: &str = "BFD is not up, and `bfd.strict` is set";
    /// How long a router may take no byte before it counts as not reading.
    pub const STALL: Duration = Duration::from_millis(250);

    pub fn new(router: &Router, bgp: &Bgp, neighbor: Neighbor, seed: u64, now: Instant) -> Self {
        let capabilities = Capabilities {
            families: Some(neighbor.families),
            four_byte_asn: true,
            route_refresh: true,
            extended_next_hop: neighbor.address.family() == Family::Ipv6
                && neighbor.families[Family::Ipv4],
            graceful_restart: bgp.graceful_restart,
        };
        let parameters = SessionParameters {
            ours: Open {
                asn: neighbor.local_asn,
                hold_seconds: bgp.hold_seconds,
                id: router.id,
                capabilities,
            },
            keepalive: bgp.keepalive,
            reads_defaults: bgp.install_metric.is_some(),
            suppression: neighbor
                .bfd
                .is_some_and(|bfd| bfd.strict)
                .then_some(Self::WITHOUT_BFD),
        };
        Self {
            state: State::Down,
            neighbor,
            parameters,
            all_capabilities: capabilities,
            capability_refusals: CapabilityRefusals::default(),
            malformed_updates: 0,
            has_reported_malformed: false,
            connections: [None, None],
            is_dialing: false,
            retry_at: now,
            misses: retry::AFTER_MISSES,
            refusals: retry::AFTER_REFUSALS,

            random: fastrand::Rng::with_seed(seed),
            actions: VecDeque::new(),

            since: now,
            flaps: 0,
            last_failure: None,
            obstacle: None,
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Offers a new connection. If it is refused the driver closes it; if not, it replaces any on
    /// that side.
    pub fn connected(&mut self, side: Side, addresses: LocalAddresses, now: Instant) -> bool {
        if side == Side::Outgoing {
            self.is_dialing = false;
        }
        if self.state != State::Down {
            // The established one stays (RFC 4271, section 6.8). If the router has rebooted, this
            // finds out at once.
            for connection in self.connections.iter_mut().flatten() {
                connection.send_keepalive();
            }
            return false;
        }
        self.connections[side as usize] = Some(Connection::new(self.parameters, addresses, now));
        true
    }

    pub fn dial_failed(&mut self, failure: Failure, now: Instant) {
        self.is_dialing = false;
        self.record_failure(failure, false, now);
    }

    pub fn receive(&mut self, side: Side, bytes: &[u8], now: Instant) {
        let Some(connection) = &mut self.connections[side as usize] else {
            return;
        };
        let (events, failure) = connection.receive(bytes, &self.neighbor, now);
        let send_hold = connection.send_hold();
        for event in events {
            match event {
                ConnectionEvent::Opened(theirs) => self.resolve_collision(side, &theirs),
                ConnectionEvent::Established if self.is_needlessly_limited(side) => {
                    self.capability_refusals.has_reconnected_for_more = true;
                    self.parameters.ours.capabilities = self.all_capabilities;
                    self.refusals.reset();
                    return self.fail(side, Failure::Sent(Code::CONFIGURATION_CHANGE.into()), now);
                }
                ConnectionEvent::Established if self.connections[side as usize].is_some() => {
                    self.discard(side.other(), Some(&Code::COLLISION.into()));
                    self.state = State::Established;
                    self.obstacle = None;
                    self.since = now;
                    self.misses.reset();
                    self.actions.push_back(Action::Up { side, send_hold });
                }
                ConnectionEvent::Established => {}
                ConnectionEvent::Malformed(reason) => {
                    self.malformed_updates += 1;
                    if !self.has_reported_malformed {
                        self.has_reported_malformed = true;
                        self.actions.push_back(Action::Malformed(reason));
                    }
                }
            }
        }
        match failure {
            Some(failure) => self.fail(side, failure, now),
            None => self.confirm(now),
        }
    }

    /// Reports that the link is down, or that our address is gone.
    pub fn obstruct(&mut self, obstacle: Failure, now: Instant) {
        if self.is_established() {
            self.since = now;
            self.actions.push_back(Action::Down(obstacle.clone()));
        } else if self.obstacle.as_ref() != Some(&obstacle) {
            self.actions.push_back(Action::Failed(obstacle.clone()));
        }
        if self.is_connected() {
            self.state = State::Suspended;
        }
        self.last_failure = Some(obstacle.clone());
        self.obstacle = Some(obstacle);
    }

    /// Reports that the path is back, or has flapped. A KEEPALIVE brings a reset from a router that
    /// has dropped the session; otherwise the driver answers with `confirm` or `fail`.
    pub fn resume(&mut self, now: Instant) {
        if self.state == State::Suspended {
            self.state = State::Unconfirmed;
        }
        self.obstacle = None;
        self.misses.reset();
        self.retry_at = now;
        self.is_dialing = false;
        if self.is_connected() {
            for connection in self.connections.iter_mut().flatten() {
                connection.send_keepalive();
            }
        }
    }

    /// Reports that the router has been heard from, so an unconfirmed session stands.
    pub fn confirm(&mut self, now: Instant) {
        if matches!(self.state, State::Suspended | State::Unconfirmed)
            && let Some((side, connection)) = self.winner()
        {
            let send_hold = connection.send_hold();
            self.obstacle = None;
            self.state = State::Established;
            self.since = now;
            self.actions.push_back(Action::Up { side, send_hold });
        }
    }

    pub(super) fn is_established(&self) -> bool {
        self.state == State::Established
    }

    /// Whether a connection is established, be it suspended or unconfirmed.
    fn is_connected(&self) -> bool {
        !matches!(self.state, State::Down | State::Stopped)
    }

    /// The connection that carries the session.
    fn winner(&self) -> Option<(Side, &Connection)> {
        let mut all = Side::BOTH
            .into_iter()
            .filter_map(|side| Some((side, self.connections[side as usize].as_ref()?)));
        all.find(|(_, connection)| connection.state() == SessionState::Established)
    }

    fn established_connection(&self) -> Option<&Connection> {
        let (_, connection) = self.winner()?;
        self.is_established().then_some(connection)
    }

    pub fn established_side(&self) -> Option<Side> {
        self.winner().map(|(side, _)| side)
    }

    /// Up to which version the session has written every withdrawal. `None` if it is not to be
    /// waited for, because it is down or the router has stopped reading.
    pub fn withdrawals_written(&self, now: Instant) -> Option<u64> {
        let connection = self.established_connection()?;
        let has_stalled = connection
            .stalled_since()
            .is_some_and(|since| now >= since + Self::STALL);
        (!has_stalled).then_some(connection.progress().withdrawals)
    }

    /// Closes one of two connections. The one opened by the higher identifier survives (RFC 4271,
    /// section 6.8; RFC 6286, section 2.3).
    fn resolve_collision(&mut self, side: Side, theirs: &Open) {
        let other = self.connections[side.other() as usize].as_ref();
        if other.is_some_and(|other| other.state() == SessionState::OpenConfirm) {
            let we_rank_higher =
                (self.parameters.ours.id, self.parameters.ours.asn.0) > (theirs.id, theirs.asn.0);
            let loser = if we_rank_higher {
                Side::Incoming
            } else {
                Side::Outgoing
            };
            self.discard(loser, Some(&Code::COLLISION.into()));
        }
    }

    /// Ends a connection, whether the driver or the protocol found the fault.
    pub fn fail(&mut self, side: Side, failure: Failure, now: Instant) {
        if !self.discard(side, failure.notification().as_ref()) {
            return;
        }
        let was_up = self.is_connected();
        self.state = State::Down;
        if was_up {
            // The router may have been upgraded or reconfigured.
            self.forget_refusals();
            self.has_reported_malformed = false;
        } else {
            self.leave_out_refused(&failure);
        }
        self.record_failure(failure, was_up, now);
    }

    /// Has the next attempt do without the capabilities that the router has refused. If there is none
    /// left to leave out, the router may rather miss one, so all are offered again.
    fn leave_out_refused(&mut self, failure: &Failure) {
        let offered = self.parameters.ours.capabilities;
        let Some(next_offer) = retry::not_refused(offered, failure) else {
            return;
        };
        let has_family = match next_offer.families {
            Some(families) => families != PerFamily::default(),
            // An OPEN that names no family offers IPv4.
            None => self.neighbor.families[Family::Ipv4],
        };
        if has_family && next_offer != offered {
            self.capability_refusals.has_guessed |= !retry::names_capabilities(failure);
            self.parameters.ours.capabilities = next_offer;
            if !self.capability_refusals.has_offered_least {
                self.refusals.reset();
            }
        } else {
            self.parameters.ours.capabilities = self.all_capabilities;
            self.capability_refusals.has_offered_least = true;
        }
    }

    /// Whether a guess has cost a new connection a capability that the router itself offers. Its
    /// refusals then had another cause. That is believed once, so a router that does refuse its own
    /// capability still gets a session.
    fn is_needlessly_limited(&self, side: Side) -> bool {
        let connection = self.connections[side as usize].as_ref();
        self.capability_refusals.has_guessed
            && !self.capability_refusals.has_reconnected_for_more
            && connection
                .is_some_and(|connection| connection.could_have_more(self.all_capabilities))
    }

    fn forget_refusals(&mut self) {
        self.parameters.ours.capabilities = self.all_capabilities;
        self.capability_refusals = CapabilityRefusals::default();
    }

    /// Forgets all that was learned, because another router has taken the neighbor's place.
    pub fn start_over(&mut self, now: Instant) {
        for side in Side::BOTH {
            self.fail(side, Failure::Replaced, now);
        }
        self.forget_refusals();
        self.refusals.reset();
    }

    pub fn set_bfd_up(&mut self, is_up: bool) {
        if self.neighbor.bfd.is_some_and(|bfd| bfd.strict) {
            self.parameters.suppression = (!is_up).then_some(Self::WITHOUT_BFD);
            for connection in self.connections.iter_mut().flatten() {
                connection.set_suppression(self.parameters.suppression);
            }
        }
    }

    /// What the neighbor has been sent, while the session is up.
    pub fn advertised(&self) -> Option<&AdjRibOut> {
        self.established_connection()?.advertised()
    }

    fn discard(&mut self, side: Side, notification: Option<&Notification>) -> bool {
        let Some(connection) = self.connections[side as usize].take() else {
            return false;
        };
        self.actions.push_back(Action::Close(
            side,
            connection.into_last_bytes(notification),
        ));
        true
    }

    /// Sets the time of the next attempt, and tells the driver.
    fn record_failure(&mut self, failure: Failure, was_up: bool, now: Instant) {
        if was_up && now.duration_since(self.since) >= Self::STABLE {
            self.refusals.reset();
        }
        let delay = if failure.is_refusal(was_up) {
            self.refusals.next_delay()
        } else {
            self.misses.next_delay()
        };
        self.retry_at = now + delay.mul_f64(self.jitter());

        if was_up {
            self.since = now;
            self.flaps += 1;
            self.actions.push_back(Action::Down(failure.clone()));
            self.last_failure = Some(failure);
        } else if self.is_worth_reporting(&failure) {
            self.actions.push_back(Action::Failed(failure.clone()));
            self.last_failure = Some(failure);
        }
    }

    /// Whether to log a failure. It is left out if its cause has been reported, or the other
    /// connection may yet succeed.
    fn is_worth_reporting(&self, failure: &Failure) -> bool {
        let has_other_connection = self.connections.iter().any(Option::is_some);
        let last = self.last_failure.as_ref();
        let is_explained =
            self.obstacle.is_some() || last.is_some_and(|last| last.explains(failure));
        !has_other_connection && !is_explained
    }

    /// A random factor for a timer (RFC 4271, section 10).
    fn jitter(&mut self) -> f64 {
        0.75 + self.random.f64() / 4.0
    }

    /// Reports that BFD has lost the path (RFC 5882, section 4.2).
    pub fn bfd_down(&mut self, now: Instant) {
        for side in Side::BOTH {
            self.fail(side, Failure::Sent(Code::BFD_DOWN.into()), now);
        }
    }

    /// Sends a Cease, and neither dials nor accepts again.
    pub fn stop(&mut self, message: &str) {
        self.state = State::Stopped;
        for side in Side::BOTH {
            self.discard(side, Some(&Notification::shutdown(message)));
        }
    }

    pub fn set_addresses(&mut self, side: Side, addresses: LocalAddresses) {
        if let Some(connection) = &mut self.connections[side as usize] {
            connection.set_addresses(addresses);
        }
    }

    /// The bytes that wait to be written. `written` says how many were.
    pub fn transmit(&mut self, side: Side, rib: &Rib, now: Instant) -> &[u8] {
        let may_send = self.may_send();
        match &mut self.connections[side as usize] {
            Some(connection) if may_send => connection.transmit(rib, now),
            _ => &[],
        }
    }

    pub fn has_more(&self, side: Side, rib: &Rib) -> bool {
        let connection = self.connections[side as usize].as_ref();
        self.may_send() && connection.is_some_and(|connection| connection.has_more(rib))
    }

    /// Whether anything may be written. Bytes sent into an outage would put TCP into a backoff that
    /// outlasts it.
    fn may_send(&self) -> bool {
        self.state != State::Suspended
    }

    pub fn written(&mut self, side: Side, count: usize, now: Instant) {
        if let Some(connection) = &mut self.connections[side as usize] {
            connection.written(count, now);
        }
    }

    fn dial_at(&self) -> Option<Instant> {
        let is_busy = self.is_dialing || self.connections[Side::Outgoing as usize].is_some();
        (self.state == State::Down && !is_busy && !self.neighbor.passive).then_some(self.retry_at)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.connections
            .iter()
            .flatten()
            .filter_map(Connection::poll_timeout)
            .chain(self.dial_at())
            .min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        for side in Side::BOTH {
            let jitter = self.jitter();
            if let Some(connection) = &mut self.connections[side as usize]
                && let Err(failure) = connection.handle_timeout(now, jitter)
            {
                self.fail(side, failure, now);
            }
        }
        if self.dial_at().is_some_and(|at| now >= at) {
            self.is_dialing = true;
            self.actions.push_back(Action::Dial);
        }
    }

    pub fn status(&self) -> NeighborStatus {
        let waiting = if self.state == State::Stopped {
            SessionState::Idle
        } else if self.is_dialing {
            SessionState::Connect
        } else {
            SessionState::Active
        };
        let winner = self.established_connection();
        let established = winner.and_then(Connection::established);

        let furthest = self
            .connections
            .iter()
            .flatten()
            .map(Connection::state)
            .max();
        let last_failure = self.obstacle.as_ref().or(self.last_failure.as_ref());
        NeighborStatus {
            state: match self.state {
                State::Suspended | State::Unconfirmed => waiting,
                _ => furthest.unwrap_or(waiting),
            },
            since: self.since,
            flaps: self.flaps,
            routes: established.map_or(0, |(_, routes)| routes),
            written_version: winner.and_then(|connection| connection.progress().everything),
            negotiated: established.map(|(negotiated, _)| negotiated),
            last_failure: last_failure.cloned(),
            defaults: winner.map(Connection::defaults).unwrap_or_default(),
            refused_capabilities: retry::refused(
                self.all_capabilities,
                self.parameters.ours.capabilities,
            ),
            malformed_updates: self.malformed_updates,
            hint: if self.is_connected() {
                None
            } else {
                hint(last_failure, &self.neighbor, self.flaps > 0)
            },
        }
    }
}

//! One session in asynchronous mode, without I/O. Sections are those of RFC 5880.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::packet::{Diagnostic, Packet, State};
use crate::config::Bfd;

/// Why a session that was up went down. A take-over hands it on as its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum DownReason {
    #[error("the router says it is down")]
    #[serde(rename = "the router says it is down")]
    Signaled,
    #[error("no packet within the detection time")]
    #[serde(rename = "no packet within the detection time")]
    DetectionTimeExpired,
}

/// A change that the session's users must hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Up,
    /// The path has failed.
    Failed(DownReason),
    /// The router has switched BFD off, which says nothing of the path (RFC 5882, section 3.2).
    Disabled,
    /// BGP has been up for a while without it, most likely for this reason.
    NotComingUp(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub state: State,
    pub transmit_interval: Duration,
    pub detection_time: Option<Duration>,
    pub last_failure: Option<DownReason>,
    /// The router's own state. `None` while it is not heard.
    pub remote_state: Option<State>,
    /// Why BFD is not up although BGP is. The speaker fills it in.
    pub hint: Option<&'static str>,
}

/// The latest packet from the neighbor.
#[derive(Clone, Copy)]
pub(super) struct ReceivedPacket {
    pub packet: Packet,
    pub at: Instant,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Timers {
    transmit: Duration,
    receive: Duration,
}

/// The BFD state machine for one neighbor, without sockets or a clock.
///
/// Its driver repeats these steps:
///
/// 1. Give each packet that has come to `receive`.
/// 2. Call `handle_timeout`. Reading comes first, so that a packet that waits in a socket still counts.
/// 3. Send what `poll_transmit` gives, until it gives nothing.
/// 4. Wait for a packet, or until `poll_timeout`.
///
/// The first two steps may return a `Change`, which BGP must hear of.
pub struct Session {
    config: Bfd,
    /// The timers from before a take-over, until the router has confirmed the new ones.
    pub(super) former_timers: Option<Timers>,
    pub(super) discriminator: NonZeroU32,
    pub(super) state: State,
    pub(super) diagnostic: Diagnostic,
    /// The last packet, until the detection time passes.
    pub(super) remote: Option<ReceivedPacket>,
    pub(super) polling: bool,
    pub(super) owes_final: bool,
    /// When the last packet was sent. `None` if one is due at once.
    pub(super) sent_at: Option<Instant>,
    /// What share of the interval to wait before the next packet.
    pub(super) jitter: f64,
    random: fastrand::Rng,
    pub(super) last_failure: Option<DownReason>,
}

impl Session {
    /// The shortest interval of a session that is not up (section 6.8.3).
    const SLOW: Duration = Duration::from_secs(1);

    pub fn new(config: Bfd, discriminator: NonZeroU32) -> Self {
        Self {
            config,
            former_timers: None,
            discriminator,
            state: State::Down,
            diagnostic: Diagnostic::NONE,
            remote: None,
            polling: false,
            owes_final: false,
            sent_at: None,
            jitter: 1.0,
            random: fastrand::Rng::with_seed(discriminator.get().into()),
            last_failure: None,
        }
    }

    /// Takes a packet from the router (section 6.8.6).
    pub fn receive(&mut self, packet: &Packet, now: Instant) -> Option<Change> {
        let is_for_us =
            packet.your_discriminator == 0 || packet.your_discriminator == self.discriminator.get();
        if !is_for_us || self.state == State::AdminDown {
            return None;
        }

        self.remote = Some(ReceivedPacket {
            packet: *packet,
            at: now,
        });
        if packet.is_final {
            self.polling = false;
            self.former_timers = None;
        }

        if packet.poll {
            self.owes_final = true;
        }
        match (self.state, packet.state) {
            (State::Init | State::Up, State::AdminDown) => self
                .enter(State::Down, Diagnostic::NEIGHBOR_SIGNALED_DOWN)
                .then_some(Change::Disabled),
            (State::Up, State::Down) => {
                self.fail(Diagnostic::NEIGHBOR_SIGNALED_DOWN, DownReason::Signaled)
            }
            (State::Down, State::Down) => {
                self.enter(State::Init, self.diagnostic);
                None
            }
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => {
                self.enter(State::Up, Diagnostic::NONE);
                Some(Change::Up)
            }
            _ => None,
        }
    }

    /// Changes the state, and returns whether the session was up.
    fn enter(&mut self, state: State, diagnostic: Diagnostic) -> bool {
        let was_up = self.state == State::Up;
        // The neighbor hears of a new state at once.
        self.state = state;
        self.diagnostic = diagnostic;
        self.former_timers = None;
        self.sent_at = None;
        // Coming up changes our interval, and a change takes a poll sequence (section 6.8.3).
        self.polling = state == State::Up && self.config.transmit < Self::SLOW;
        was_up
    }

    fn fail(&mut self, diagnostic: Diagnostic, reason: DownReason) -> Option<Change> {
        let was_up = self.enter(State::Down, diagnostic);
        if !was_up {
            return None;
        }
        self.last_failure = Some(reason);
        Some(Change::Failed(reason))
    }

    /// Tells the router that BFD ends on purpose (section 6.8.16).
    pub fn stop(&mut self) {
        self.enter(State::AdminDown, Diagnostic::ADMINISTRATIVELY_DOWN);
    }

    fn desired_transmit(&self) -> Duration {
        if self.state == State::Up {
            self.config.transmit
        } else {
            self.config.transmit.max(Self::SLOW)
        }
    }

    /// The timers in force. While a change awaits the router's final, they are the safer of the old
    /// and the new (section 6.8.3).
    pub(super) fn timers_in_force(&self) -> Timers {
        let wanted = Timers {
            transmit: self.desired_transmit(),
            receive: self.config.receive,
        };
        self.former_timers.map_or(wanted, |former| Timers {
            transmit: wanted.transmit.min(former.transmit),
            receive: wanted.receive.max(former.receive),
        })
    }

    /// The interval between our packets. The slower side decides (section 6.8.7).
    fn transmit_interval(&self) -> Duration {
        let theirs = self.remote.map(|heard| heard.packet.required_receive);
        self.timers_in_force()
            .transmit
            .max(theirs.unwrap_or_default())
    }

    /// How long the router may be silent (section 6.8.4).
    fn detection_time(&self) -> Option<Duration> {
        self.remote.map(|ReceivedPacket { packet: remote, .. }| {
            self.timers_in_force().receive.max(remote.desired_transmit) * remote.multiplier.into()
        })
    }

    fn expires_at(&self) -> Option<Instant> {
        Some(self.remote?.at + self.detection_time()?)
    }

    /// When the next periodic packet is due. `None` while the neighbor has asked for none (section
    /// 6.8.7).
    fn periodic_at(&self) -> Option<Instant> {
        let is_quiet = self
            .remote
            .is_some_and(|ReceivedPacket { packet: remote, .. }| {
                let on_demand = remote.demand
                    && remote.state == State::Up
                    && self.state == State::Up
                    && !self.polling;
                on_demand || remote.required_receive.is_zero()
            });
        if is_quiet {
            return None;
        }
        Some(self.sent_at? + self.transmit_interval().mul_f64(self.jitter))
    }

    /// When `handle_timeout` or `poll_transmit` next has something to do, once `poll_transmit` has
    /// run dry.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.periodic_at()
            .into_iter()
            .chain(self.expires_at())
            .min()
    }

    pub fn handle_timeout(&mut self, now: Instant) -> Option<Change> {
        if now < self.expires_at()? {
            return None;
        }
        self.remote = None;
        match self.state {
            State::Init | State::Up => self.fail(
                Diagnostic::DETECTION_TIME_EXPIRED,
                DownReason::DetectionTimeExpired,
            ),
            State::Down | State::AdminDown => None,
        }
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<Packet> {
        // A final goes out at once, apart from the periodic packets, and is never also a poll
        // (section 6.8.7).
        let is_final = std::mem::take(&mut self.owes_final);
        if !is_final {
            if self.sent_at.is_some() && self.periodic_at().is_none_or(|at| now < at) {
                return None;
            }
            let max = if self.config.multiplier == 1 {
                0.9
            } else {
                1.0
            };
            self.sent_at = Some(now);
            self.jitter = 0.75 + self.random.f64() * (max - 0.75);
        }

        Some(Packet {
            diagnostic: self.diagnostic,
            state: self.state,
            poll: self.polling && !is_final,
            is_final,
            demand: false,
            multiplier: self.config.multiplier,
            my_discriminator: self.discriminator.get(),
            your_discriminator: self
                .remote
                .map_or(0, |ReceivedPacket { packet: remote, .. }| {
                    remote.my_discriminator
                }),
            desired_transmit: self.desired_transmit(),
            required_receive: self.config.receive,
        })
    }

    pub fn status(&self) -> Status {
        Status {
            state: self.state,
            transmit_interval: self.transmit_interval(),
            detection_time: self.detection_time(),
            last_failure: self.last_failure,
            remote_state: self.remote.map(|heard| heard.packet.state),
            hint: None,
        }
    }
}

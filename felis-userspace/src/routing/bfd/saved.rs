//! A session, as a successor is handed it.

use std::{num::NonZeroU32, time::Instant};

use serde::{Deserialize, Serialize};

use super::{
    packet::{Diagnostic, Packet, State},
    session::{DownReason, ReceivedPacket, Session, Timers},
};
use crate::{clock::Moment, config::Bfd, text::Base64};

#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub discriminator: NonZeroU32,
    state: State,
    diagnostic: u8,
    /// The router's last packet as it came, and when.
    heard: Option<(Base64, Moment)>,
    timers: Timers,
    polling: bool,
    owes_final: bool,
    sent_at: Option<Moment>,
    last_failure: Option<DownReason>,
}

impl SavedSession {
    pub fn of(session: &Session) -> Self {
        Self {
            discriminator: session.discriminator,
            state: session.state,
            diagnostic: session.diagnostic.0,
            heard: session
                .remote
                .map(|heard| (Base64(heard.packet.encode()), heard.at.into())),
            timers: session.timers_in_force(),
            polling: session.polling,
            owes_final: session.owes_final,
            sent_at: session.sent_at.map(Moment::from),
            last_failure: session.last_failure,
        }
    }

    /// Rebuilds the session. If `config` has other timers, it changes them with a poll sequence.
    pub fn restore(&self, config: Bfd) -> Session {
        let mut session = Session::new(config, self.discriminator);
        session.state = self.state;
        session.diagnostic = Diagnostic(self.diagnostic);
        session.remote = self.heard.as_ref().and_then(|(bytes, at)| {
            Some(ReceivedPacket {
                packet: Packet::decode(&bytes.0)?,
                at: (*at).into(),
            })
        });
        session.polling = self.polling;
        session.owes_final = self.owes_final;
        session.sent_at = self.sent_at.map(Instant::from);
        // The earliest that jitter allows, since the take-over takes time too.
        session.jitter = 0.75;
        session.last_failure = self.last_failure;

        if self.state == State::Up && self.timers != session.timers_in_force() {
            session.former_timers = Some(self.timers);
            session.polling = true;
        }
        session
    }
}

//! The sessions, as a successor is handed them.

use std::{collections::BTreeMap, time::Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    Code, Failure, Family, LocalAddresses, Rib, Session, Side,
    adj_rib_out::Progress,
    connection::{Connection, ConnectionState},
    packet::{self, Capabilities, Open},
    received::OfferedDefaults,
    saved_routes::{PageWriter, Pages, SavedAdjRibOut, SavedPages},
    session::State,
};
use crate::{
    clock::Moment,
    config::{Name, Neighbor},
    routing::NeighborChange,
    text::Base64,
};

#[derive(Serialize, Deserialize)]
pub struct SavedSessions {
    sessions: BTreeMap<Name, SavedSession>,
    /// The pages that a neighbor holds, and that are no longer wanted.
    old_pages: SavedPages,
}

#[derive(Serialize, Deserialize)]
struct SavedSession {
    offered: Capabilities,
    connections: BTreeMap<Side, SavedConnection>,
    since: Moment,
    flaps: u64,
    malformed_updates: u64,
    last_failure: Option<String>,
    /// Whether the link is or was down, and the router has not been heard since.
    #[serde(rename = "is_in_doubt")]
    is_unconfirmed: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedConnection {
    ours: Open,
    theirs: Option<Open>,
    /// What the neighbor has been sent. `None` until the connection is established.
    sent: Option<SavedAdjRibOut>,
    /// The neighbor's default routes. `None` if they were not read.
    defaults: Option<OfferedDefaults>,
    addresses: LocalAddresses,
    inbox: Base64,
    outbox: Base64,
    queued: Progress,
    written: Progress,
    heard_at: Moment,
    keepalive_at: Moment,
    stalled_since: Option<Moment>,
}

/// A connection that a take-over ends.
pub struct ClosingConnection {
    /// The neighbor's name in the old file.
    pub neighbor: Name,
    pub side: Side,
    /// What was under way, and then the NOTIFICATION.
    pub bytes: Vec<u8>,
}

impl SavedSessions {
    pub fn of<'a>(sessions: impl Iterator<Item = &'a Session>, wanted: &Rib) -> Self {
        let mut writer = PageWriter::default();
        let mut saved = BTreeMap::new();
        for session in sessions {
            saved.insert(
                session.neighbor.name.clone(),
                SavedSession::of(session, wanted, &mut writer),
            );
        }
        Self {
            sessions: saved,
            old_pages: writer.saved,
        }
    }

    /// Restores the state into `sessions`, which are the new file's and not yet started. Each
    /// carries on as its `NeighborChange` says.
    pub fn restore(
        &self,
        sessions: &mut BTreeMap<Name, Session>,
        changes: &[NeighborChange],
        wanted: &Rib,
        now: Instant,
    ) -> Result<Vec<ClosingConnection>> {
        let old = self.old_pages.restore()?;
        let pages = Pages { wanted, old: &old };
        let mut closing = Vec::new();
        for change in changes {
            let Some(before) = change.before() else {
                continue;
            };
            let Some(saved) = self.sessions.get(&before.name) else {
                continue;
            };
            match sessions.get_mut(change.name()) {
                Some(session) if change.keeps_bgp() => {
                    saved.resume(session, before, &pages, now)?;
                }
                Some(session) => {
                    saved.reset(session);
                    closing.extend(saved.closing(before, Code::CONFIGURATION_CHANGE));
                }
                None => closing.extend(saved.closing(before, Code::DECONFIGURED)),
            }
        }
        Ok(closing)
    }
}

impl SavedSession {
    fn of(session: &Session, wanted: &Rib, writer: &mut PageWriter) -> Self {
        let mut connections = BTreeMap::new();
        for side in Side::BOTH {
            if let Some(connection) = &session.connections[side as usize] {
                connections.insert(side, SavedConnection::of(connection, wanted, writer));
            }
        }
        Self {
            offered: session.parameters.ours.capabilities,
            connections,
            since: session.since.into(),
            flaps: session.flaps,
            malformed_updates: session.malformed_updates,
            last_failure: session.last_failure.as_ref().map(Failure::to_string),
            is_unconfirmed: matches!(session.state, State::Suspended | State::Unconfirmed),
        }
    }

    fn is_up(&self) -> bool {
        self.connections
            .values()
            .any(|connection| connection.sent.is_some())
    }

    fn pass_on_history(&self, session: &mut Session) {
        session.since = self.since.into();
        session.flaps = self.flaps;
        session.malformed_updates = self.malformed_updates;
        session.last_failure = self.last_failure.clone().map(Failure::Inherited);
    }

    fn resume(
        &self,
        session: &mut Session,
        before: &Neighbor,
        pages: &Pages,
        now: Instant,
    ) -> Result<()> {
        self.pass_on_history(session);
        session.parameters.ours.capabilities = self.offered;
        session.state = match (self.is_up(), self.is_unconfirmed) {
            (false, _) => State::Down,
            (true, false) => State::Established,
            (true, true) => State::Unconfirmed,
        };
        for (side, saved) in &self.connections {
            session.connections[*side as usize] = Some(saved.restore(session, before, pages, now)?);
        }
        Ok(())
    }

    fn reset(&self, session: &mut Session) {
        let since = session.since;
        self.pass_on_history(session);
        if self.is_up() {
            session.since = since;
            session.flaps += 1;
            session.last_failure = Some(Failure::Sent(Code::CONFIGURATION_CHANGE.into()));
        }
    }

    fn closing(&self, before: &Neighbor, code: Code) -> impl Iterator<Item = ClosingConnection> {
        self.connections.iter().map(move |(side, connection)| {
            let mut bytes = connection.outbox.0.clone();
            packet::encode_notification(&code.into(), &mut bytes);
            ClosingConnection {
                neighbor: before.name.clone(),
                side: *side,
                bytes,
            }
        })
    }
}

impl SavedConnection {
    fn of(connection: &Connection, wanted: &Rib, writer: &mut PageWriter) -> Self {
        let theirs = match connection.state {
            ConnectionState::OpenSent => None,
            ConnectionState::OpenConfirm(theirs) | ConnectionState::Established(theirs, _) => {
                Some(theirs)
            }
        };
        Self {
            ours: connection.ours,
            theirs,
            sent: connection
                .advertised()
                .map(|routes| SavedAdjRibOut::of(routes, wanted, writer)),
            defaults: connection.reads_defaults.then_some(connection.defaults),
            addresses: connection.addresses,
            inbox: Base64(connection.inbox.clone()),
            outbox: Base64(connection.outbox.clone()),
            queued: connection.queued,
            written: connection.written,
            heard_at: connection.heard_at.into(),
            keepalive_at: connection.keepalive_at.into(),
            stalled_since: connection.stalled_since.map(Moment::from),
        }
    }

    fn restore(
        &self,
        session: &Session,
        before: &Neighbor,
        pages: &Pages,
        now: Instant,
    ) -> Result<Connection> {
        let mut connection = Connection::new(session.parameters, self.addresses, now);
        connection.ours = self.ours;
        connection.inbox.clone_from(&self.inbox.0);
        connection.outbox.clone_from(&self.outbox.0);
        connection.queued = self.queued;
        connection.written = self.written;
        connection.heard_at = self.heard_at.into();
        connection.stalled_since = self.stalled_since.map(Instant::from);

        let Some(theirs) = self.theirs else {
            return Ok(connection);
        };
        connection.agree_on_timers(&theirs);
        // The new file may ask for keepalives more often.
        connection.keepalive_at = Instant::from(self.keepalive_at).min(now + connection.keepalive);
        connection.state = ConnectionState::OpenConfirm(theirs);

        let Some(sent) = &self.sent else {
            return Ok(connection);
        };
        let mut routes = connection.nothing_sent(&theirs, &session.neighbor);
        routes.names.former =
            Some(before.name.clone()).filter(|name| *name != session.neighbor.name);
        sent.restore(&mut routes, pages)?;
        if before.additions != session.neighbor.additions {
            for family in Family::BOTH {
                routes.resend(family);
            }
        }
        connection.state = ConnectionState::Established(theirs, routes.into());

        match self.defaults {
            _ if !connection.reads_defaults => {}
            Some(defaults) => connection.defaults = defaults,
            None => {
                for family in connection.families(&theirs).selected() {
                    packet::encode_route_refresh(family, &mut connection.outbox);
                }
            }
        }
        Ok(connection)
    }
}

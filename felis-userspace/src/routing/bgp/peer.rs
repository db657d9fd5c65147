//! Drives one session: moves its bytes, and runs its timers.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use socket2::SockRef;
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::TcpStream,
    sync::{Notify, watch},
    task::JoinSet,
};

use super::{
    Action, Failure, LocalAddresses, NeighborStatus, Rib, Session, Side, network, path::Path,
};
use crate::{
    clock,
    config::{Neighbor, Router},
    host::{SharedNetwork, socket},
};

type Dial<'a> = Pin<Box<dyn Future<Output = io::Result<TcpStream>> + 'a>>;

/// Hears that a session came up or, with a failure, went down.
pub type OnChange = Box<dyn Fn(&Neighbor, Option<&Failure>) + Send>;

/// What all the sessions' tasks share.
pub struct SpeakerState {
    pub router: Router,
    pub rib: RefCell<Arc<Rib>>,
    /// Notified when a session has written something.
    pub progress: Notify,
    pub defaults_changed: Arc<Notify>,
    pub network: SharedNetwork,
    pub on_change: OnChange,
    /// Notified when a session comes up or goes down.
    pub sessions_changed: Notify,
    pub stopping: Cell<bool>,
}

impl SpeakerState {
    fn addresses(&self, local: SocketAddr, neighbor: &Neighbor) -> LocalAddresses {
        self.network
            .read(|network| network::addresses(local, &self.router, neighbor, network))
    }
}

/// What the speaker shares with one session's task.
pub struct Peer {
    pub neighbor: Neighbor,
    pub session: RefCell<Session>,
    pub status: watch::Sender<NeighborStatus>,
    pub accepted: Cell<Option<TcpStream>>,
    /// The sockets by side: a predecessor's until the driver starts, and then the driver's own.
    pub inherited: Cell<[Option<std::net::TcpStream>; 2]>,
    pub streams: RefCell<[Weak<TcpStream>; 2]>,
    pub network_changed: Cell<bool>,
    pub wake: Notify,
}

pub struct Driver<'a> {
    peer: &'a Peer,
    speaker: &'a SpeakerState,
    streams: [Option<Arc<TcpStream>>; 2],
    dial: Option<Dial<'a>>,
    closing: JoinSet<()>,
    path: Path,
    /// When the path came back, while the router has yet to acknowledge anything since.
    resumed_at: Option<Instant>,
}

/// How long a router may take to acknowledge something after the path is back. It allows for one
/// lost ARP request.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_millis(1500);
const CONFIRMATION_POLL: Duration = Duration::from_millis(20);

impl<'a> Driver<'a> {
    /// Drives the session. Returns when it has been stopped, and has sent its NOTIFICATION.
    pub async fn run(peer: &'a Peer, speaker: &'a SpeakerState) {
        let mut driver = Self {
            peer,
            speaker,
            streams: [None, None],
            dial: None,
            closing: JoinSet::new(),
            path: Path::default(),
            resumed_at: None,
        };
        driver.adopt_inherited();
        loop {
            let wants_to_write = driver.step();
            if speaker.stopping.get() {
                driver.closing.join_all().await;
                return;
            }
            let next_look = driver
                .resumed_at
                .map(|_| Instant::now() + CONFIRMATION_POLL);
            let deadline = peer
                .session
                .borrow()
                .poll_timeout()
                .into_iter()
                .chain(next_look)
                .min();
            let [outgoing, incoming] = Side::BOTH.map(|side| {
                ready(
                    driver.streams[side as usize].as_deref(),
                    wants_to_write[side as usize],
                )
            });
            tokio::select! {
                () = peer.wake.notified() => {}
                () = clock::sleep_until(deadline) => {}
                // A socket that is always ready must not keep the thread from the others, or from
                // BFD.
                () = outgoing => tokio::task::yield_now().await,
                () = incoming => tokio::task::yield_now().await,
                result = outcome_of(&mut driver.dial) => driver.dialed(result),
            }
        }
    }

    /// Does a bounded amount of everything that can be done now. Returns which sides have more to
    /// write.
    fn step(&mut self) -> [bool; 2] {
        let now = Instant::now();
        self.act();
        if let Some(stream) = self.peer.accepted.take() {
            self.adopt(Side::Incoming, stream);
        }

        // Reading comes before the timers: after a stall of ours, the neighbor's KEEPALIVE may be
        // waiting.
        self.read(now);
        self.await_confirmation(now);
        if self.peer.network_changed.take() {
            self.follow_network(now);
        }
        self.peer.session.borrow_mut().handle_timeout(now);
        let wants_to_write = Side::BOTH.map(|side| self.write(side, now));

        let status = self.peer.session.borrow().status();
        let had_defaults = self.peer.status.borrow().defaults;
        self.peer
            .status
            .send_if_modified(|known| std::mem::replace(known, status.clone()) != status);
        if status.defaults != had_defaults {
            self.speaker.defaults_changed.notify_one();
        }
        self.speaker.progress.notify_one();
        self.act();
        wants_to_write
    }

    fn open_streams(&self) -> impl Iterator<Item = (Side, &TcpStream)> {
        Side::BOTH
            .into_iter()
            .filter_map(|side| Some((side, self.streams[side as usize].as_deref()?)))
    }

    fn established_stream(&self) -> Option<(Side, &TcpStream)> {
        let side = self.peer.session.borrow().established_side()?;
        Some((side, self.streams[side as usize].as_deref()?))
    }

    fn read(&self, now: Instant) {
        let mut session = self.peer.session.borrow_mut();
        for (side, stream) in self.open_streams() {
            let mut buffer = [0; 16 << 10];
            match stream.try_read(&mut buffer) {
                Ok(0) => session.fail(side, Failure::Lost(None), now),
                Ok(count) => session.receive(side, &buffer[..count], now),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => session.fail(side, Failure::Lost(Some(error.kind())), now),
            }
        }
    }

    /// Writes what the socket takes, and returns whether there is more to write.
    fn write(&self, side: Side, now: Instant) -> bool {
        let Some(stream) = &self.streams[side as usize] else {
            return false;
        };
        let rib = self.speaker.rib.borrow();
        let mut session = self.peer.session.borrow_mut();
        let bytes = session.transmit(side, &rib, now);
        if !bytes.is_empty() {
            match stream.try_write(bytes) {
                Ok(count) => session.written(side, count, now),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => session.fail(side, Failure::Lost(Some(error.kind())), now),
            }
        }
        session.has_more(side, &rib)
    }

    fn follow_network(&mut self, now: Instant) {
        let neighbor = &self.peer.neighbor;
        let path = self.current_path();
        let side = self.established_stream().map(|(side, _)| side);

        let mut session = self.peer.session.borrow_mut();
        for (side, stream) in self.open_streams() {
            if let Ok(local) = stream.local_addr() {
                session.set_addresses(side, self.speaker.addresses(local, neighbor));
            }
        }
        if path == self.path {
            return;
        }

        self.resumed_at = None;
        if self.path.router.is_some() && path.router.is_some() && path.router != self.path.router {
            session.start_over(now);
        }
        match (path.obstacle.clone(), side.and(session.established_side())) {
            (Some(obstacle), Some(side)) if path.has_other_source => {
                session.resume(now);
                session.fail(side, obstacle, now);
            }
            (Some(obstacle), _) => session.obstruct(obstacle, now),
            (None, side) => {
                // Its SYN may be in a long backoff.
                self.dial = None;
                session.resume(now);
                self.resumed_at = side.map(|_| now);
            }
        }
        self.path = path;
    }

    /// Ends the session unless the router acknowledges something in time. A router that has dropped
    /// the session usually says so with a reset, but that may be filtered.
    fn await_confirmation(&mut self, now: Instant) {
        let Some(resumed_at) = self.resumed_at.take() else {
            return;
        };
        let Some((side, stream)) = self.established_stream() else {
            return;
        };

        let waited = now - resumed_at;
        let mut session = self.peer.session.borrow_mut();
        if socket::time_since_last_ack(&SockRef::from(stream))
            .is_ok_and(|silence| silence <= waited + CONFIRMATION_POLL)
        {
            session.confirm(now);
        } else if waited >= CONFIRMATION_TIMEOUT {
            session.fail(side, Failure::Lost(Some(io::ErrorKind::TimedOut)), now);
        } else {
            self.resumed_at = Some(resumed_at);
        }
    }

    fn act(&mut self) {
        let peer = self.peer;
        let speaker = self.speaker;
        while self.closing.try_join_next().is_some() {}
        while let Some(action) = { peer.session.borrow_mut().poll_action() } {
            match action {
                Action::Dial => {
                    self.dial = Some(Box::pin(network::dial(&peer.neighbor, &speaker.network)));
                }
                Action::Close(side, bytes) => {
                    if let Some(stream) =
                        self.streams[side as usize].take().and_then(Arc::into_inner)
                    {
                        self.closing.spawn_local(close_gracefully(stream, bytes));
                    }
                }
                Action::Up { side, send_hold } => {
                    if let Some(stream) = &self.streams[side as usize] {
                        network::limit_stalls(stream, send_hold);
                    }
                    (speaker.on_change)(&peer.neighbor, None);
                    speaker.sessions_changed.notify_one();
                }
                Action::Down(failure) => {
                    (speaker.on_change)(&peer.neighbor, Some(&failure));
                    speaker.sessions_changed.notify_one();
                }
                Action::Malformed(reason) => {
                    tracing::warn!(
                        neighbor = &*peer.neighbor.name,
                        reason,
                        "treated an UPDATE's routes as withdrawn"
                    );
                }
                Action::Failed(error) => {
                    let hint = peer.session.borrow().status().hint;
                    tracing::warn!(
                        neighbor = &*peer.neighbor.name,
                        hint,
                        "no BGP session: {error}"
                    );
                }
            }
        }
    }

    fn dialed(&mut self, result: io::Result<TcpStream>) {
        self.dial = None;
        match result {
            Ok(stream) => self.adopt(Side::Outgoing, stream),
            Err(error) => self.unreachable(&error),
        }
    }

    fn unreachable(&self, error: &io::Error) {
        let address = &self.peer.neighbor.address;
        let on_link = self.speaker.network.read(|network| {
            network
                .locate(address)
                .is_none_or(|router| router.interface.is_some() || network.is_on_link(router.ip))
        });
        self.peer.session.borrow_mut().dial_failed(
            Failure::Unreachable {
                cause: error.kind(),
                on_link,
            },
            Instant::now(),
        );
    }

    fn adopt(&mut self, side: Side, stream: TcpStream) {
        let neighbor = &self.peer.neighbor;
        let tuned = stream
            .peer_addr()
            .and_then(|remote| network::tune(&SockRef::from(&stream), neighbor, remote.ip()));
        let local = match tuned.and_then(|()| stream.local_addr()) {
            Ok(local) => local,
            Err(error) if side == Side::Outgoing => return self.unreachable(&error),
            Err(_) => return,
        };

        let addresses = self.speaker.addresses(local, neighbor);
        let mut session = self.peer.session.borrow_mut();
        if session.connected(side, addresses, Instant::now()) {
            self.keep(side, stream);
        }
    }

    fn keep(&mut self, side: Side, stream: TcpStream) {
        let stream = Arc::new(stream);
        self.peer.streams.borrow_mut()[side as usize] = Arc::downgrade(&stream);
        self.streams[side as usize] = Some(stream);
    }

    fn adopt_inherited(&mut self) {
        let peer = self.peer;
        for (side, stream) in Side::BOTH.into_iter().zip(peer.inherited.take()) {
            match stream.map(TcpStream::from_std) {
                Some(Ok(stream)) => self.keep(side, stream),
                // This does nothing if the session has no such connection either.
                _ => peer
                    .session
                    .borrow_mut()
                    .fail(side, Failure::Lost(None), Instant::now()),
            }
        }

        // A path that has been up all along needs no confirmation.
        if peer.session.borrow().is_established() {
            self.path = self.current_path();
            self.path.obstacle = None;
        }
    }

    fn current_path(&self) -> Path {
        let local = self
            .established_stream()
            .and_then(|(_, stream)| stream.local_addr().ok());
        let neighbor = &self.peer.neighbor;
        self.speaker
            .network
            .read(|network| Path::to(neighbor, local.map(|local| local.ip()), network))
    }
}

async fn outcome_of(dial: &mut Option<Dial<'_>>) -> io::Result<TcpStream> {
    match dial {
        Some(dial) => dial.await,
        None => pending().await,
    }
}

async fn ready(stream: Option<&TcpStream>, wants_to_write: bool) {
    let Some(stream) = stream else {
        return pending().await;
    };
    let interest = if wants_to_write {
        Interest::READABLE | Interest::WRITABLE
    } else {
        Interest::READABLE
    };
    stream.ready(interest).await.ok();
}

/// Writes the last bytes and waits for the neighbor to close: closing over unread bytes sends a
/// reset, which could overtake the NOTIFICATION.
pub async fn close_gracefully(mut stream: TcpStream, bytes: Vec<u8>) {
    let politely = async {
        stream.write_all(&bytes).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    if tokio::time::timeout(Duration::from_millis(500), politely)
        .await
        .is_err()
    {
        // A neighbor that does not read would never get to a FIN, and would keep our routes.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO)).ok();
    }
}

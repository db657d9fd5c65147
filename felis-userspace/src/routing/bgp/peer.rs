//! Drives one session: moves its bytes, and runs its timers.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    io,
    net::SocketAddr,
    pin::Pin,
    time::{Duration, Instant},
};

use socket2::SockRef;
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::TcpStream,
    sync::{Notify, watch},
    task::JoinSet,
};

use super::{Action, Failure, LocalAddresses, NeighborStatus, Rib, Session, Side, network};
use crate::{
    clock,
    config::{Neighbor, Router},
    host::SharedNetwork,
};

type Dial<'a> = Pin<Box<dyn Future<Output = io::Result<TcpStream>> + 'a>>;

/// Hears that a session came up or, with a failure, went down.
pub type OnChange = Box<dyn Fn(&Neighbor, Option<&Failure>) + Send>;

/// What all the sessions' tasks share.
pub struct SpeakerState {
    pub router: Router,
    pub rib: RefCell<Rib>,
    pub network: SharedNetwork,
    pub on_change: OnChange,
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
    pub addresses_changed: Cell<bool>,
    pub wake: Notify,
}

pub struct Driver<'a> {
    peer: &'a Peer,
    speaker: &'a SpeakerState,
    streams: [Option<TcpStream>; 2],
    dial: Option<Dial<'a>>,
    farewells: JoinSet<()>,
}

impl<'a> Driver<'a> {
    /// Returns when the session has been stopped and has said so.
    pub async fn run(peer: &'a Peer, speaker: &'a SpeakerState) {
        let mut driver = Self {
            peer,
            speaker,
            streams: [None, None],
            dial: None,
            farewells: JoinSet::new(),
        };
        loop {
            let wants_to_write = driver.step();
            if speaker.stopping.get() {
                driver.farewells.join_all().await;
                return;
            }
            let deadline = peer.session.borrow().poll_timeout();
            let [outgoing, incoming] = Side::BOTH.map(|side| {
                ready(
                    driver.streams[side as usize].as_ref(),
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
        let rib = self.speaker.rib.borrow();
        self.act();
        if let Some(stream) = self.peer.accepted.take() {
            self.adopt(Side::Incoming, stream);
        }

        let mut session = self.peer.session.borrow_mut();
        let addresses_changed = self.peer.addresses_changed.take();
        let open = || {
            Side::BOTH
                .into_iter()
                .filter_map(|side| Some((side, self.streams[side as usize].as_ref()?)))
        };

        // Reading comes before the timers: after a stall of ours, the neighbor's KEEPALIVE may be
        // waiting.
        for (side, stream) in open() {
            if addresses_changed && let Ok(local) = stream.local_addr() {
                session.set_addresses(
                    side,
                    self.speaker.addresses(local, &self.peer.neighbor),
                    &rib,
                );
            }
            let mut buffer = [0; 16 << 10];
            match stream.try_read(&mut buffer) {
                Ok(0) => session.fail(side, Failure::Lost(None), now),
                Ok(count) => session.receive(side, &buffer[..count], &rib, now),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => session.fail(side, Failure::Lost(Some(error.kind())), now),
            }
        }

        session.handle_timeout(now);
        let mut wants_to_write = [false; 2];
        for (side, stream) in open() {
            let bytes = session.transmit(side, &rib, now);
            let written = if bytes.is_empty() {
                Ok(0)
            } else {
                stream.try_write(bytes)
            };
            match written {
                Ok(count) => session.written(side, count),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => session.fail(side, Failure::Lost(Some(error.kind())), now),
            }
            wants_to_write[side as usize] = !session.transmit(side, &rib, now).is_empty();
        }

        let status = session.status();
        drop(session);
        self.peer
            .status
            .send_if_modified(|known| std::mem::replace(known, status.clone()) != status);
        self.act();
        wants_to_write
    }

    fn act(&mut self) {
        let peer = self.peer;
        let speaker = self.speaker;
        while self.farewells.try_join_next().is_some() {}
        while let Some(action) = { peer.session.borrow_mut().poll_action() } {
            match action {
                Action::Dial => {
                    self.dial = Some(Box::pin(network::dial(&peer.neighbor, &speaker.network)));
                }
                Action::Close(side, bytes) => {
                    if let Some(stream) = self.streams[side as usize].take() {
                        self.farewells.spawn_local(say_farewell(stream, bytes));
                    }
                }
                Action::Up { side, send_hold } => {
                    if let Some(stream) = &self.streams[side as usize] {
                        network::limit_stalls(stream, send_hold);
                    }
                    (speaker.on_change)(&peer.neighbor, None);
                }
                Action::Down(failure) => (speaker.on_change)(&peer.neighbor, Some(&failure)),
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
        let on_link = self
            .speaker
            .network
            .read(|network| network.is_on_link(self.peer.neighbor.address.ip));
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
        let tuned = network::tune(&SockRef::from(&stream), neighbor);
        let local = match tuned.and_then(|()| stream.local_addr()) {
            Ok(local) => local,
            Err(error) if side == Side::Outgoing => return self.unreachable(&error),
            Err(_) => return,
        };

        let addresses = self.speaker.addresses(local, neighbor);
        let mut session = self.peer.session.borrow_mut();
        if session.connected(side, addresses, Instant::now()) {
            self.streams[side as usize] = Some(stream);
        }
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
async fn say_farewell(mut stream: TcpStream, bytes: Vec<u8>) {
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

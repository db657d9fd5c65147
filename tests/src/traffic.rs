//! Real packets: UDP from one host, counted where they arrive.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use fastrand::Rng;
use socket2::{Domain, Socket, Type};

use crate::{Host, frame, wait_for};

const PORT: u16 = 9;

/// Does some work over and over on a thread, and adds up what it returns.
pub(crate) struct Worker {
    stop: Arc<AtomicBool>,
    total: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn start(mut work: impl FnMut() -> u64 + Send + 'static) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let total = Arc::<AtomicU64>::default();
        let thread = std::thread::spawn({
            let stop = stop.clone();
            let total = total.clone();
            move || {
                while !stop.load(Relaxed) {
                    total.fetch_add(work(), Relaxed);
                }
            }
        });
        Self {
            stop,
            total,
            thread: Some(thread),
        }
    }

    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.join().ok();
        }
    }
}

/// A steady stream of datagrams from 64 source ports, so that ECMP spreads it.
pub struct Flow(Worker);

impl Flow {
    /// Starts a flow. `pause` is between packets; zero is a flood.
    pub fn start(from: &Host, to: &str, pause: Duration) -> Self {
        Self::to_port(from, to, PORT, pause)
    }

    pub fn to_port(from: &Host, to: &str, port: u16, pause: Duration) -> Self {
        let sockets: Vec<_> = (0..64).map(|_| socket(from, to)).collect();
        let to: IpAddr = to.parse().expect("an address");
        let mut turn = 0;
        Self(Worker::start(move || {
            std::thread::sleep(pause);
            turn += 1;
            sockets[turn % sockets.len()]
                .send_to(&[0; 22], (to, port))
                .is_ok()
                .into()
        }))
    }

    /// A flood of attempts to connect, none of which is waited for.
    pub fn of_syns(from: &Host, to: &str, port: u16) -> Self {
        let to = SocketAddr::new(to.parse().expect("an address"), port);
        let attempt = move || {
            let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
            socket.set_linger(Some(Duration::ZERO))?;
            socket.connect(&to.into()).ok();
            std::io::Result::Ok(())
        };
        from.enter(|| Self(Worker::start(move || attempt().is_ok().into())))
    }

    /// About `rate` TCP segments a second of connections that never were, from random ports of `source`.
    pub fn of_strays(from: &Host, source: Ipv4Addr, to: Ipv4Addr, rate: u32) -> Self {
        Self::forged(from, to.into(), rate, move |random| {
            let numbers = [random.u32(..), random.u32(..)];
            let header = frame::tcp_header_at(random.u16(1024..), 80, frame::ACK, numbers);
            let stray = frame::frame(&[], to.into(), frame::TCP, &header, 0);
            frame::with_tcp_checksum(frame::with_source(stray, 0, source.into()), 0)
        })
    }

    /// About `rate` packets a second, each from an untagged frame that `make` has made.
    pub fn forged(
        from: &Host,
        to: IpAddr,
        rate: u32,
        mut make: impl FnMut(&mut Rng) -> Vec<u8> + Send + 'static,
    ) -> Self {
        const BURST: u32 = 50;
        let socket = RawSocket::open(from, to);
        let mut random = Rng::with_seed(1);
        let mut next = Instant::now();
        Self(Worker::start(move || {
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            next += Duration::from_secs(1) * BURST / rate;
            (0..BURST)
                .map(|_| u64::from(socket.send(&make(&mut random))))
                .sum()
        }))
    }

    /// Sends this many datagrams of `size` bytes, and no more.
    pub fn burst(from: &Host, to: &str, count: usize, size: usize) {
        let socket = socket(from, to);
        for _ in 0..count {
            socket
                .send_to(&vec![0; size], (to, PORT))
                .expect("a route to the target");
        }
    }

    pub fn sent(&self) -> u64 {
        self.0.total()
    }

    /// Stops, and returns how many packets were sent.
    pub fn stop(self) -> u64 {
        let total = self.0.total.clone();
        drop(self);
        total.load(Relaxed)
    }
}

/// Sends packets from any source to one address.
pub struct RawSocket {
    socket: Socket,
    to: SocketAddr,
}

impl RawSocket {
    pub fn open(from: &Host, to: IpAddr) -> Self {
        let to = SocketAddr::new(to, 0);
        let raw = Some(libc::IPPROTO_RAW.into());
        let socket = from.enter(|| Socket::new(Domain::for_address(to), Type::RAW, raw));
        let socket = socket.expect("a raw socket");
        Self { socket, to }
    }

    /// Sends the IP packet in an untagged frame. Returns whether the kernel has taken it.
    pub fn send(&self, frame: &[u8]) -> bool {
        self.socket.send_to(&frame[14..], &self.to.into()).is_ok()
    }
}

fn socket(host: &Host, to: &str) -> UdpSocket {
    host.enter(|| {
        UdpSocket::bind(if to.contains(':') {
            "[::]:0"
        } else {
            "0.0.0.0:0"
        })
    })
    .expect("a socket")
}

/// Counts the datagrams that reach a socket on one address.
pub struct Sink(Worker);

impl Sink {
    pub fn open(host: &Host, address: &str) -> Self {
        // A new IPv6 address is tentative for a moment, even without duplicate address detection.
        let socket = wait_for("the address to be the host's", || {
            host.enter(|| UdpSocket::bind((address, PORT))).ok()
        });
        socket
            .set_read_timeout(Some(Duration::from_millis(20)))
            .expect("a timeout");
        // Past the system's limit, so that a reader which is kept waiting loses nothing.
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 32 << 20)
            .expect("root may");
        Self(Worker::start(move || socket.recv(&mut [0]).is_ok().into()))
    }

    pub fn received(&self) -> u64 {
        self.0.total()
    }
}

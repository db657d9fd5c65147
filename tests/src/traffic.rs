//! Real packets: UDP from one host, counted where they arrive.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use socket2::{Domain, Socket, Type};

use crate::Host;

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
        let socket = host
            .enter(|| UdpSocket::bind((address, PORT)))
            .expect("the address is the host's");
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

//! Long HTTP connections that upload and download full-size segments without rest.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::{Arc, Mutex},
};

use crate::{Host, TIMEOUT, traffic::Worker, wait_until};

/// The size of a request's body.
pub const UPLOAD: usize = 6000;

pub struct Connection<S> {
    stream: BufReader<S>,
    /// The name of the node that answers on it.
    pub holder: String,
}

impl Connection<TcpStream> {
    pub fn plain(from: &Host, address: &str) -> Self {
        Self::open(from, address, |stream| stream)
    }
}

impl<S: Read + Write> Connection<S> {
    /// Opens a connection. `wrap` may add TLS.
    pub fn open(from: &Host, address: &str, wrap: impl FnOnce(TcpStream) -> S) -> Self {
        let stream = from
            .enter(|| TcpStream::connect(address))
            .expect("a connection");
        Self::over(stream, wrap)
    }

    /// Makes the first exchange on a stream that is connected.
    pub fn over(stream: TcpStream, wrap: impl FnOnce(TcpStream) -> S) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).expect("a timeout");
        stream.set_nodelay(true).expect("a socket option");
        // A test that wants the probes shortens their two hours in the client's namespace.
        socket2::SockRef::from(&stream)
            .set_keepalive(true)
            .expect("a socket option");
        let mut connection = Self {
            stream: BufReader::new(wrap(stream)),
            holder: String::new(),
        };
        connection.holder = connection.exchange().expect("a first reply");
        connection
    }

    /// Returns the name that the reply starts with.
    pub fn exchange(&mut self) -> io::Result<String> {
        self.send()?;
        self.receive()
    }

    fn send(&mut self) -> io::Result<()> {
        let head = format!("POST / HTTP/1.1\r\nHost: lab\r\nContent-Length: {UPLOAD}\r\n\r\n");
        let stream = self.stream.get_mut();
        stream.write_all((head + &"u".repeat(UPLOAD)).as_bytes())?;
        stream.flush()
    }

    /// The reply's body is a name and a line of padding.
    fn receive(&mut self) -> io::Result<String> {
        let mut lines = self.stream.by_ref().lines();
        let mut next = || {
            lines
                .next()
                .unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
        };
        while !next()?.is_empty() {}
        let name = next()?;
        next()?;
        Ok(name)
    }
}

/// A thread that has each connection make an exchange, round after round.
pub struct Connections {
    worker: Worker,
    broken: Arc<Mutex<Vec<String>>>,
}

impl Connections {
    pub fn keep_busy<S: Read + Write + Send + 'static>(mut open: Vec<Connection<S>>) -> Self {
        Self::in_rounds(move || {
            let mut broken = Vec::new();
            for step in [Connection::send, |connection: &mut Connection<S>| {
                connection.receive().map(drop)
            }] {
                open.retain_mut(|connection| {
                    let Err(error) = step(connection) else {
                        return true;
                    };
                    assert_ne!(
                        error.kind(),
                        io::ErrorKind::WouldBlock,
                        "a connection hangs"
                    );
                    broken.push(connection.holder.clone());
                    false
                });
            }
            broken
        })
    }

    /// For connections of any kind. `round` returns the holders of those that have just broken.
    pub fn in_rounds(mut round: impl FnMut() -> Vec<String> + Send + 'static) -> Self {
        let broken = Arc::<Mutex<Vec<String>>>::default();
        let shared = broken.clone();
        let worker = Worker::start(move || {
            let broken = round();
            shared.lock().expect("not poisoned").extend(broken);
            1
        });
        Self { worker, broken }
    }

    /// Waits for a whole round from now. Returns the holder of each connection that has broken.
    #[track_caller]
    pub fn broken(&self) -> Vec<String> {
        for _ in 0..2 {
            let rounds = self.worker.total();
            wait_until("a round of exchanges", || self.worker.total() > rounds);
        }
        self.broken.lock().expect("not poisoned").clone()
    }
}

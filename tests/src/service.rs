//! Small servers that run in the lab's own process, so that a test can make them misbehave.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    time::Instant,
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::Host;

/// A TCP server on every address of a host, until it is dropped.
pub struct Service {
    listener: TcpListener,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The paths that fail, each with the time of its first failing reply.
    broken: HashMap<String, Option<Instant>>,
    requests: Vec<(Instant, String)>,
    connections: usize,
    open: usize,
}

impl Service {
    /// Gives each connection to `serve` on a thread of its own.
    pub fn custom(
        host: &Host,
        port: u16,
        serve: impl Fn(TcpStream) + Send + Sync + 'static,
    ) -> Self {
        Self::start(host, port, move |stream, _| serve(stream))
    }

    /// Answers HTTP with 200 and the host's name, or with 503 on a path that is broken.
    pub fn http(host: &Host, port: u16) -> Self {
        let name = host.name.clone();
        Self::start(host, port, move |mut stream, state| {
            let Ok(reader) = stream.try_clone() else {
                return;
            };
            let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
            while let Some(request) = lines.next() {
                let closes = lines
                    .by_ref()
                    .take_while(|line| !line.is_empty())
                    .filter(|line| line == "Connection: close")
                    .count()
                    > 0;
                let path = request.split(' ').nth(1).unwrap_or("/");
                let mut state = state.lock().expect("not poisoned");
                if state.requests.len() < 100_000 {
                    state.requests.push((Instant::now(), path.to_owned()));
                }
                let status = state.broken.get_mut(path).map_or("200 OK", |first| {
                    first.get_or_insert_with(Instant::now);
                    "503 Service Unavailable"
                });
                drop(state);
                let reply = format!(
                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{name}",
                    name.len()
                );
                if stream.write_all(reply.as_bytes()).is_err() || closes {
                    return;
                }
            }
        })
    }

    fn start(
        host: &Host,
        port: u16,
        serve: impl Fn(TcpStream, &Mutex<State>) + Send + Sync + 'static,
    ) -> Self {
        let listener = listen(host, port);
        let state = Arc::<Mutex<State>>::default();
        let serve = Arc::new(serve);
        let incoming = listener.try_clone().expect("a second handle");
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in incoming.incoming().map_while(Result::ok) {
                let state = shared.clone();
                let serve = serve.clone();
                std::thread::spawn(move || {
                    let count =
                        |change: fn(&mut State)| change(&mut state.lock().expect("not poisoned"));
                    count(|state| {
                        state.connections += 1;
                        state.open += 1;
                    });
                    serve(stream, &state);
                    count(|state| state.open -= 1);
                });
            }
        });
        Self { listener, state }
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }

    pub fn fail(&self, path: &str) {
        self.state().broken.insert(path.into(), None);
    }

    pub fn mend(&self, path: &str) {
        self.state().broken.remove(path);
    }

    /// When a broken path first answered.
    pub fn failed_at(&self, path: &str) -> Option<Instant> {
        *self.state().broken.get(path)?
    }

    /// When each request came whose path starts with `prefix`.
    pub fn requests(&self, prefix: &str) -> Vec<Instant> {
        self.state()
            .requests
            .iter()
            .filter(|(_, path)| path.starts_with(prefix))
            .map(|(at, _)| *at)
            .collect()
    }

    /// How many connections it has had, and how many are open.
    pub fn connections(&self) -> (usize, usize) {
        let state = self.state();
        (state.connections, state.open)
    }
}

/// A listener on every address of both families.
pub fn listen(host: &Host, port: u16) -> TcpListener {
    let socket = host
        .enter(|| Socket::new(Domain::IPV6, Type::STREAM, None))
        .expect("a socket");
    socket.set_reuse_address(true).expect("a socket option");
    socket
        .bind(&SocketAddr::from(([0; 16], port)).into())
        .and_then(|()| socket.listen(4096))
        .expect("a free port");
    socket.into()
}

impl Drop for Service {
    fn drop(&mut self) {
        SockRef::from(&self.listener).shutdown(Shutdown::Both).ok();
    }
}

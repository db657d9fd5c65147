//! Hundreds of routers that only count the IPv4 host routes that they are sent.

use std::{
    fmt::Write as _,
    io::{self, BufReader, Read, Write},
    net::{Ipv4Addr, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use crate::{Host, Service, Site};

pub struct Crowd {
    pub host: Host,
    routers: u8,
    tally: Arc<Mutex<Tally>>,
    _listener: Service,
}

/// Sums over all the routers.
#[derive(Default)]
pub struct Tally {
    pub announced: u64,
    pub withdrawn: u64,
    /// When each heard that the watched address was withdrawn.
    pub watched_withdrawals: Vec<Instant>,
    sessions: Vec<TcpStream>,
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    let length = u16::try_from(19 + body.len()).expect("a short message");
    [&[0xff; 16][..], &length.to_be_bytes(), &[kind], body].concat()
}

impl Crowd {
    /// Starts the routers on a host of their own, behind the edge's `crowd`.
    pub fn start(site: &Site, routers: u8, watched: Ipv4Addr) -> Self {
        let host = site.lab.host("crowd");
        site.lab.cable(
            (&site.edge, "crowd", "198.19.129.2/22"),
            (&host, "eth0", "198.19.129.1/22"),
        );
        host.run("ip route add local 198.19.130.0/24 dev lo");

        let tally = Arc::<Mutex<Tally>>::default();
        let shared = tally.clone();
        let listener = Service::custom(&host, 179, move |stream| {
            follow(stream, watched, &shared).ok();
        });
        Self {
            host,
            routers,
            tally,
            _listener: listener,
        }
    }

    /// The routers' tables for the edge's file.
    pub fn neighbors(&self) -> String {
        let mut tables = String::new();
        for number in 0..self.routers {
            let address = Ipv4Addr::new(198, 19, 130, number);
            writeln!(
                tables,
                "[[bgp.neighbors]]\nname = 'z{number}'\naddress = '{address}'\npeer_asn = 65000"
            )
            .ok();
        }
        tables
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("not poisoned")
    }

    /// Has every router ask for its routes again.
    pub fn refresh(&self) {
        for session in &mut self.tally().sessions {
            session
                .write_all(&message(5, &[0, 1, 0, 1]))
                .expect("a session");
        }
    }
}

fn follow(mut stream: TcpStream, watched: Ipv4Addr, tally: &Mutex<Tally>) -> io::Result<()> {
    // AS 65000, no hold time, and route refresh.
    let open = message(1, &[4, 0xfd, 0xe8, 0, 0, 198, 19, 129, 1, 4, 2, 2, 2, 0]);
    stream.write_all(&[open, message(4, &[])].concat())?;
    tally
        .lock()
        .expect("not poisoned")
        .sessions
        .push(stream.try_clone()?);

    let length = |bytes: &[u8]| usize::from(u16::from_be_bytes([bytes[0], bytes[1]]));
    let mut stream = BufReader::with_capacity(64 << 10, stream);
    let mut buffer = [0; 4096];
    loop {
        stream.read_exact(&mut buffer[..19])?;
        let is_update = buffer[18] == 2;
        let body_length = length(&buffer[16..]) - 19;
        let body = &mut buffer[..body_length];
        stream.read_exact(body)?;
        if !is_update {
            continue;
        }

        let now = Instant::now();
        let (withdrawn, rest) = body[2..].split_at(length(body));
        let announced = &rest[2 + length(rest)..];
        // Only the short ones are searched, or the routers would be slower than felis.
        let has_watched = withdrawn.len() <= 50
            && withdrawn
                .chunks(5)
                .any(|host| host[1..] == watched.octets());
        let mut tally = tally.lock().expect("not poisoned");
        tally.withdrawn += withdrawn.len() as u64 / 5;
        tally.announced += announced.len() as u64 / 5;
        if has_watched {
            tally.watched_withdrawals.push(now);
        }
    }
}

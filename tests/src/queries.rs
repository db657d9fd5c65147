//! A steady stream of DNS queries, and which of them went unanswered.

use std::{
    collections::BTreeMap,
    net::UdpSocket,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{Host, traffic::Worker, wait_until};

const QUESTION: &[u8] = b"\x01\0\0\x01\0\0\0\0\0\0\x07example\x03com\0\0\x01\0\x01";

pub struct Queries {
    log: Arc<Mutex<Log>>,
    _worker: Worker,
}

#[derive(Default)]
struct Log {
    sent: u64,
    /// When each was sent, by its number.
    unanswered: BTreeMap<u64, Instant>,
}

impl Queries {
    /// Sends about 500 a second, from 64 ports so that ECMP spreads them.
    pub fn start(from: &Host, server: &str) -> Self {
        let open = |_| {
            let socket = from
                .enter(|| UdpSocket::bind("0.0.0.0:0"))
                .expect("a socket");
            socket
                .connect((server, 53))
                .and(socket.set_nonblocking(true))
                .expect("a route");
            socket
        };
        let sockets: Vec<_> = (0..64).map(open).collect();
        let log = Arc::<Mutex<Log>>::default();
        let shared = log.clone();
        let worker = Worker::start(move || {
            std::thread::sleep(Duration::from_millis(2));
            let mut log = shared.lock().expect("not poisoned");
            let number = log.sent;
            let [.., high, low] = number.to_be_bytes();
            sockets[usize::from(low) % sockets.len()]
                .send(&[&[high, low], QUESTION].concat())
                .ok();
            log.sent += 1;
            log.unanswered.insert(number, Instant::now());

            let mut id = [0; 2];
            for socket in &sockets {
                while socket.recv(&mut id).is_ok() {
                    let age = u16::from_be_bytes([high, low]).wrapping_sub(u16::from_be_bytes(id));
                    log.unanswered.remove(&(number - u64::from(age)));
                }
            }
            1
        });
        Self {
            log,
            _worker: worker,
        }
    }

    pub fn sent(&self) -> u64 {
        self.log.lock().expect("not poisoned").sent
    }

    /// Waits until 256 queries in a row have been answered, which is four on every path. Returns
    /// when each one before them was sent that was lost, and forgets those.
    #[track_caller]
    pub fn wait_until_all_are_answered(&self) -> Vec<Instant> {
        const IN_FLIGHT: u64 = 100;
        const IN_A_ROW: u64 = 256;
        let log = || self.log.lock().expect("not poisoned");
        let earliest = log().sent;
        wait_until("every query to be answered", || {
            let log = log();
            let start = log
                .sent
                .checked_sub(IN_FLIGHT + IN_A_ROW)
                .filter(|start| *start >= earliest);
            start.is_some_and(|start| {
                log.unanswered
                    .range(start..start + IN_A_ROW)
                    .next()
                    .is_none()
            })
        });

        let mut log = log();
        let recent = log.sent - IN_FLIGHT;
        log.unanswered
            .extract_if(..recent, |_, _| true)
            .map(|(_, at)| at)
            .collect()
    }
}

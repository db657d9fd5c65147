//! The signals that the daemon acts on.

use std::{io, task::Poll};

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Stop,
    Reload,
}

pub struct Signals([(Request, Signal); 3]);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([
            (Request::Stop, signal(SignalKind::terminate())?),
            (Request::Stop, signal(SignalKind::interrupt())?),
            (Request::Reload, signal(SignalKind::hangup())?),
        ]))
    }

    pub async fn next(&mut self) -> Request {
        std::future::poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let ready = signals.find_map(|(request, signal)| {
                signal.poll_recv(context).is_ready().then_some(*request)
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

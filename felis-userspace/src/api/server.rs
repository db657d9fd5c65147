//! Accepting connections, so that slow or idle clients can never keep another out.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::Router;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
    task::JoinHandle,
};

use super::{
    Listener, Order, Scope,
    access::Caller,
    connection::{Phase, Progress, converse},
    routes,
};
use crate::{
    config::{Api, Timeouts},
    status::StatusStore,
};

/// For each listener. When all are taken, a newcomer gets the place of the least deserving.
const CONNECTIONS: usize = 64;

/// Serves for ever.
pub async fn serve(
    listener: Listener,
    scope: Scope,
    store: Arc<StatusStore>,
    api: Api,
    orders: mpsc::Sender<Order>,
) -> io::Result<()> {
    let mut clients = Clients {
        timeouts: api.timeouts,
        router: routes::router(scope, store, api, orders),
        open: Vec::new(),
    };
    match listener {
        Listener::Tcp(listener) => {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            loop {
                let accepted = listener
                    .accept()
                    .await
                    .inspect(|(stream, _)| drop(stream.set_nodelay(true)));
                clients
                    .admit(
                        accepted
                            .map(|(stream, from)| (stream, Caller::Tcp(from.ip().to_canonical()))),
                    )
                    .await;
            }
        }
        Listener::Unix(listener) => {
            let listener = tokio::net::UnixListener::from_std(listener)?;
            loop {
                clients
                    .admit(
                        listener
                            .accept()
                            .await
                            .map(|(stream, _)| (stream, Caller::Socket)),
                    )
                    .await;
            }
        }
    }
}

struct Clients {
    router: Router,
    timeouts: Timeouts,
    open: Vec<(Progress, JoinHandle<()>)>,
}

impl Clients {
    async fn admit(
        &mut self,
        accepted: io::Result<(impl AsyncRead + AsyncWrite + Send + Unpin + 'static, Caller)>,
    ) {
        self.open.retain(|(_, task)| !task.is_finished());
        if self.open.len() >= CONNECTIONS || accepted.is_err() {
            // The one that has waited longest; but one that is being answered only if it has had a second for that.
            let rank = |(phase, since): (Phase, Instant)| {
                since + Duration::from_secs((phase >= Phase::Streaming).into())
            };
            let least = (0..self.open.len()).min_by_key(|at| rank(*self.open[*at].0.borrow()));
            if let Some(at) = least {
                self.open.swap_remove(at).1.abort();
            }
        }
        let Ok((stream, caller)) = accepted else {
            // Most likely out of descriptors, which trying again at once would not cure.
            return tokio::time::sleep(Duration::from_millis(50)).await;
        };
        let progress = Progress::new((Phase::Head, Instant::now()));
        let task = tokio::spawn(converse(
            stream,
            progress.clone(),
            caller,
            self.router.clone(),
            self.timeouts,
        ));
        self.open.push((progress, task));
        // A flood of newcomers must leave time to read the requests of those before them.
        tokio::task::yield_now().await;
    }
}

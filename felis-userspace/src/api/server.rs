//! Accepting connections, so that slow or idle clients can never keep another out.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::Router;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{mpsc, watch},
    task::JoinHandle,
};

use super::{
    access::Caller,
    command::ApiCommand,
    connection::{self, ConnectionState, StateTracker},
    listener::Listener,
    routes::{self, Scope},
};
use crate::{
    config::{Api, Timeouts},
    lifecycle::Phase,
    status::StatusStore,
};

/// The most connections of one listener. When all are taken, the one that has waited longest makes
/// room for a newcomer.
const CONNECTIONS: usize = 64;

/// Returns when the daemon has been replaced, and has answered those that it had accepted.
pub async fn serve(
    listener: Listener,
    scope: Scope,
    store: Arc<StatusStore>,
    api: Api,
    commands: mpsc::Sender<ApiCommand>,
) {
    let mut daemon_phase = store.inputs.lifecycle.subscribe();
    let mut clients = Clients {
        timeouts: api.timeouts,
        daemon_phase: daemon_phase.clone(),
        router: routes::router(scope, store, api, commands),
        open: Vec::new(),
    };

    while *daemon_phase.borrow_and_update() != Phase::Replaced {
        let is_serving = *daemon_phase.borrow() != Phase::HandingOver;
        tokio::select! {
            biased;
            _ = daemon_phase.changed() => {}
            () = listener.admit_one(&mut clients), if is_serving => {}
        }
    }

    drop(listener);
    for connection in clients.open {
        connection.task.await.ok();
    }
}

impl Listener {
    async fn admit_one(&self, clients: &mut Clients) {
        match self {
            Self::Tcp(listener) => match listener.accept().await {
                Ok((stream, from)) => {
                    stream.set_nodelay(true).ok();
                    // Nothing else would end a stream to a host that has vanished.
                    SockRef::from(&stream)
                        .set_tcp_user_timeout(clients.timeouts.write)
                        .ok();
                    clients
                        .admit(stream, Caller::Tcp(from.ip().to_canonical()))
                        .await;
                }
                Err(_) => clients.recover().await,
            },
            Self::Unix(listener) => match listener.accept().await {
                Ok((stream, _)) => clients.admit(stream, Caller::Socket).await,
                Err(_) => clients.recover().await,
            },
        }
    }
}

struct Clients {
    router: Router,
    daemon_phase: watch::Receiver<Phase>,
    timeouts: Timeouts,
    open: Vec<OpenConnection>,
}

struct OpenConnection {
    tracker: StateTracker,
    task: JoinHandle<()>,
}

impl OpenConnection {
    /// Since when the connection has made no progress. One that is being answered gets a second's
    /// grace.
    fn waiting_since(&self) -> Instant {
        let progress = self.tracker.get();
        match progress.state {
            ConnectionState::Idle | ConnectionState::Head | ConnectionState::Body => progress.since,
            ConnectionState::Streaming | ConnectionState::Replying | ConnectionState::Flushing => {
                progress.since + Duration::from_secs(1)
            }
        }
    }
}

impl Clients {
    async fn admit(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        caller: Caller,
    ) {
        self.forget_finished();
        if self.open.len() >= CONNECTIONS {
            self.evict_one();
        }

        let tracker = StateTracker::default();
        let task = tokio::spawn(connection::serve(
            stream,
            tracker.clone(),
            caller,
            self.router.clone(),
            self.timeouts,
            self.daemon_phase.clone(),
        ));
        self.open.push(OpenConnection { tracker, task });
        // A flood of newcomers must leave time to read the requests of those before them.
        tokio::task::yield_now().await;
    }

    /// Makes room after `accept` has failed. That is most likely for want of descriptors, which
    /// trying again at once would not cure.
    async fn recover(&mut self) {
        self.forget_finished();
        self.evict_one();
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    fn forget_finished(&mut self) {
        self.open
            .retain(|connection| !connection.task.is_finished());
    }

    fn evict_one(&mut self) {
        if let Some(position) = (0..self.open.len()).min_by_key(|at| self.open[*at].waiting_since())
        {
            self.open.swap_remove(position).task.abort();
        }
    }
}

//! One HTTP connection, under the `api` timeouts.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use axum::{Router, body::Body};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::watch,
};
use tower_service::Service;

use super::access::Caller;
use crate::{clock, config::Timeouts, lifecycle::Phase};

/// What a connection is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionState {
    Idle,
    Head,
    Body,
    /// An event stream, which lasts as long as the client likes.
    Streaming,
    Replying,
    /// The whole reply is in hyper's buffer.
    Flushing,
}

#[derive(Clone, Copy)]
pub struct Progress {
    pub state: ConnectionState,
    /// When the state's timeout began to run.
    pub since: Instant,
}

#[derive(Clone)]
pub struct StateTracker(watch::Sender<Progress>);

impl Default for StateTracker {
    fn default() -> Self {
        Self(watch::Sender::new(Progress {
            state: ConnectionState::Head,
            since: Instant::now(),
        }))
    }
}

impl StateTracker {
    pub fn get(&self) -> Progress {
        *self.0.borrow()
    }

    fn enter(&self, state: ConnectionState) {
        self.0.send_modify(|progress| {
            // One timeout covers a whole request, and another a whole reply.
            let carries_on = matches!(
                (progress.state, state),
                (ConnectionState::Head, ConnectionState::Body) | (ConnectionState::Replying, _)
            );
            if !carries_on {
                progress.since = Instant::now();
            }
            progress.state = state;
        });
    }

    fn advance(&self, from: ConnectionState, to: ConnectionState) {
        if self.get().state == from {
            self.enter(to);
        }
    }

    /// The same body, which enters `next` when it is dropped.
    fn after<B>(&self, body: B, next: ConnectionState) -> Body
    where
        B: BodyExt<Data = bytes::Bytes, Error: Into<axum::BoxError>> + Send + 'static,
    {
        let guard = EnterOnDrop {
            tracker: self.clone(),
            next,
        };
        Body::new(body.map_err(move |error| {
            let _held = &guard;
            error
        }))
    }

    /// Returns when the daemon has been replaced, and owes this client no reply.
    async fn at_rest_after_take_over(&self, daemon_phase: &mut watch::Receiver<Phase>) {
        daemon_phase
            .wait_for(|phase| *phase == Phase::Replaced)
            .await
            .ok();
        let is_at_rest = |progress: &Progress| {
            matches!(
                progress.state,
                ConnectionState::Idle | ConnectionState::Streaming
            )
        };
        self.0.subscribe().wait_for(is_at_rest).await.ok();
    }

    /// Returns when a state has lasted longer than its timeout.
    async fn overdue(&self, timeouts: Timeouts) {
        let mut changes = self.0.subscribe();
        loop {
            let Progress { state, since } = *changes.borrow_and_update();
            let limit = match state {
                ConnectionState::Idle => timeouts.idle,
                ConnectionState::Head => {
                    timeouts.read_header.into_iter().chain(timeouts.read).min()
                }
                ConnectionState::Body => timeouts.read,
                ConnectionState::Replying | ConnectionState::Flushing => timeouts.write,
                ConnectionState::Streaming => None,
            };
            tokio::select! {
                biased;
                Ok(()) = changes.changed() => {}
                () = clock::sleep_until(limit.map(|limit| since + limit)) => return,
            }
        }
    }
}

struct EnterOnDrop {
    tracker: StateTracker,
    next: ConnectionState,
}

impl Drop for EnterOnDrop {
    fn drop(&mut self) {
        self.tracker.enter(self.next);
    }
}

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    tracker: StateTracker,
    caller: Caller,
    router: Router,
    timeouts: Timeouts,
    mut daemon_phase: watch::Receiver<Phase>,
) {
    let stream = ActivityStream {
        stream,
        tracker: tracker.clone(),
    };
    let service = service_fn(|request| respond(request, caller, router.clone(), tracker.clone()));
    let connection = http1::Builder::new()
        .max_buf_size(32 << 10)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = connection => {}
        () = tracker.overdue(timeouts) => {}
        () = tracker.at_rest_after_take_over(&mut daemon_phase) => {}
    }
}

async fn respond(
    mut request: http::Request<Incoming>,
    caller: Caller,
    mut router: Router,
    tracker: StateTracker,
) -> Result<http::Response<Body>, Infallible> {
    tracker.enter(ConnectionState::Body);
    request.extensions_mut().insert(caller);
    let request = request.map(|body| tracker.after(body, ConnectionState::Replying));
    let response = router.call(request).await?;

    let content_type = response.headers().get(http::header::CONTENT_TYPE);
    if content_type.is_some_and(|kind| kind == "text/event-stream") {
        tracker.enter(ConnectionState::Streaming);
    }
    Ok(response.map(|body| tracker.after(body, ConnectionState::Flushing)))
}

/// A stream that notes the first byte of a request, and the last of a reply.
struct ActivityStream<S> {
    stream: S,
    tracker: StateTracker,
}

impl<S: AsyncRead + Unpin> AsyncRead for ActivityStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.tracker
            .advance(ConnectionState::Idle, ConnectionState::Head);
        Poll::Ready(result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ActivityStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    /// With this, hyper writes a large reply from where it is rather than from a copy.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.stream).poll_flush(context));
        self.tracker
            .advance(ConnectionState::Flushing, ConnectionState::Idle);
        Poll::Ready(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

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
use crate::{clock, config::Timeouts};

/// What a connection is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Idle,
    Head,
    Body,
    /// An event stream, which lasts as long as the client likes.
    Streaming,
    Replying,
    /// The whole reply is in hyper's buffer.
    Flushing,
}

/// A phase, and since when its timeout runs.
pub type Progress = watch::Sender<(Phase, Instant)>;

pub async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    progress: Progress,
    caller: Caller,
    router: Router,
    timeouts: Timeouts,
) {
    let stream = Watched {
        stream,
        progress: progress.clone(),
    };
    let service = service_fn(|request| respond(request, caller, router.clone(), progress.clone()));
    let connection = http1::Builder::new()
        .max_buf_size(32 << 10)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = connection => {}
        () = overdue(progress.subscribe(), timeouts) => {}
    }
}

async fn respond(
    mut request: http::Request<Incoming>,
    caller: Caller,
    mut router: Router,
    progress: Progress,
) -> Result<http::Response<Body>, Infallible> {
    /// Moves the connection on when the body that owns it is dropped.
    struct OnDrop(Progress, Phase);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            let since = |(phase, since)| {
                if phase == Phase::Replying {
                    since
                } else {
                    Instant::now()
                }
            };
            self.0
                .send_modify(|progress| *progress = (self.1, since(*progress)));
        }
    }
    fn watched<B: BodyExt<Data = bytes::Bytes, Error: Into<axum::BoxError>> + Send + 'static>(
        body: B,
        guard: OnDrop,
    ) -> Body {
        Body::new(body.map_err(move |error| {
            let _held = &guard;
            error
        }))
    }

    request.extensions_mut().insert(caller);
    progress.send_modify(|(phase, since)| {
        if *phase != Phase::Head {
            *since = Instant::now();
        }
        *phase = Phase::Body;
    });
    let response = router
        .call(request.map(|body| watched(body, OnDrop(progress.clone(), Phase::Replying))))
        .await?;
    if response
        .headers()
        .get(http::header::CONTENT_TYPE)
        .is_some_and(|kind| kind == "text/event-stream")
    {
        progress.send_modify(|(phase, _)| *phase = Phase::Streaming);
    }
    Ok(response.map(|body| watched(body, OnDrop(progress, Phase::Flushing))))
}

/// Returns when a phase has lasted longer than its timeout.
async fn overdue(mut progress: watch::Receiver<(Phase, Instant)>, timeouts: Timeouts) {
    loop {
        let (phase, since) = *progress.borrow_and_update();
        let limit = match phase {
            Phase::Idle => timeouts.idle,
            Phase::Head => timeouts.read_header.into_iter().chain(timeouts.read).min(),
            Phase::Body => timeouts.read,
            Phase::Replying | Phase::Flushing => timeouts.write,
            Phase::Streaming => None,
        };
        tokio::select! {
            biased;
            Ok(()) = progress.changed() => {}
            () = clock::sleep_until(limit.map(|limit| since + limit)) => return,
        }
    }
}

/// A stream that notes the first byte of a request, and the last of a reply.
struct Watched<S> {
    stream: S,
    progress: Progress,
}

impl<S> Watched<S> {
    fn advance(&self, from: Phase, to: Phase) {
        if self.progress.borrow().0 == from {
            self.progress.send_replace((to, Instant::now()));
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.advance(Phase::Idle, Phase::Head);
        Poll::Ready(result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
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
        self.advance(Phase::Flushing, Phase::Idle);
        Poll::Ready(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

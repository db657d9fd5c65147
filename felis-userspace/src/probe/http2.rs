//! An HTTP/2 connection that the probe itself drives, so that hyper's tasks end with it and its
//! stopwatch sees their work.

use std::task::Poll;

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hyper::{body::Body, client::conn::http2, rt::Executor};
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use super::{error::ProbeError, tls::Stream};
use crate::host::tls_error::root_cause;

/// Moves a connection's bytes, and never ends. It is polled only during a probe, so a timeout
/// leaves nothing running.
pub struct Driver(BoxFuture<'static, ()>);

impl Driver {
    /// Wraps `connection`, whose errors reach whoever waits for a response.
    pub fn new(connection: impl Future + Send + 'static) -> Self {
        Self(Box::pin(async {
            connection.await;
            std::future::pending::<()>().await;
        }))
    }

    pub async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|context| {
            let _never: Poll<()> = self.0.as_mut().poll(context);
            work.as_mut().poll(context)
        })
        .await
    }
}

pub async fn handshake<B>(
    stream: impl Stream + 'static,
) -> Result<(http2::SendRequest<B>, Driver), ProbeError>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
        + Send
        + Unpin
        + 'static,
{
    let (executor, mut spawned) = mpsc::unbounded_channel();
    let executor = Scoped(executor);
    let mut driver = Driver::new(async move {
        let mut tasks = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(task) = spawned.recv() => tasks.push(task),
                Some(()) = tasks.next() => {}
                else => return,
            }
        }
    });

    let handshake = driver
        .drive(http2::handshake(executor.clone(), TokioIo::new(stream)))
        .await;
    let (sender, connection) = handshake
        .map_err(|error| ProbeError::Failed(format!("no HTTP/2: {}", root_cause(&error))))?;
    executor.execute(connection);
    Ok((sender, driver))
}

#[derive(Clone)]
struct Scoped(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Scoped {
    fn execute(&self, task: F) {
        self.0.send(task.map(drop).boxed()).ok();
    }
}

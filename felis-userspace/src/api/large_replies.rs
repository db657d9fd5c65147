//! Replies that grow with the number of VIPs.
//!
//! They are made on another thread, so that the API's stays free for `/healthz`. Only a few are in
//! memory at a time, and a client that has stopped reading loses its place to one that is waiting.

use std::{
    io,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes},
    response::{IntoResponse, Response},
};
use http::header;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{host, sync::lock};

pub struct LargeReplies {
    content_type: &'static str,
    /// Making a reply takes several times its size, so they are made one at a time.
    making: Arc<Semaphore>,
    places: Arc<Semaphore>,
    being_sent: Mutex<Vec<Weak<ReplyCell>>>,
}

/// A reply that is being sent. Emptying the cell evicts it.
type ReplyCell = Mutex<Option<HeldReply>>;

struct HeldReply {
    bytes: Vec<u8>,
    last_read: Instant,
    _place: OwnedSemaphorePermit,
}

impl LargeReplies {
    const PLACES: usize = 8;
    const CHUNK_BYTES: usize = 64 << 10;
    /// A client that has taken nothing for this long has stalled.
    const STALL: Duration = Duration::from_secs(1);

    pub fn new(content_type: &'static str) -> Self {
        Self {
            content_type,
            making: Arc::new(Semaphore::new(1)),
            places: Arc::new(Semaphore::new(Self::PLACES)),
            being_sent: Mutex::default(),
        }
    }

    /// Makes a reply on another thread, once there is room for it. `None` if the daemon is
    /// stopping.
    pub async fn reply(&self, make: impl FnOnce() -> Vec<u8> + Send + 'static) -> Option<Response> {
        let place = self.take_place().await?;
        let turn = self.making.clone().acquire_owned().await.ok()?;
        let making = host::threads::blocking(move || {
            let bytes = make();
            if bytes.len() > 1 << 20 {
                host::memory::release_unused();
            }
            drop(turn);
            bytes
        });
        let bytes = making.await.ok()?;

        let length = bytes.len();
        let cell = Arc::new(Mutex::new(Some(HeldReply {
            bytes,
            last_read: Instant::now(),
            _place: place,
        })));
        let mut being_sent = lock(&self.being_sent);
        being_sent.retain(|cell| cell.strong_count() > 0);
        being_sent.push(Arc::downgrade(&cell));

        let chunks = (0..length)
            .step_by(Self::CHUNK_BYTES)
            .map(move |start| Self::read_chunk(&cell, start));
        let headers = [
            (header::CONTENT_TYPE, self.content_type.to_owned()),
            (header::CONTENT_LENGTH, length.to_string()),
        ];
        Some(
            (
                headers,
                Body::from_stream(futures_util::stream::iter(chunks)),
            )
                .into_response(),
        )
    }

    /// Copies one chunk, so that what a stalled connection has buffered does not keep the whole
    /// reply in memory.
    fn read_chunk(cell: &ReplyCell, start: usize) -> io::Result<Bytes> {
        let mut cell = lock(cell);
        let reply = cell.as_mut().ok_or(io::ErrorKind::TimedOut)?;
        reply.last_read = Instant::now();
        let end = reply.bytes.len().min(start + Self::CHUNK_BYTES);
        Ok(Bytes::copy_from_slice(&reply.bytes[start..end]))
    }

    async fn take_place(&self) -> Option<OwnedSemaphorePermit> {
        let mut place = pin!(self.places.clone().acquire_owned());
        loop {
            match tokio::time::timeout(Self::STALL / 10, &mut place).await {
                Ok(place) => return place.ok(),
                Err(_) => self.evict_one_stalled(),
            }
        }
    }

    fn evict_one_stalled(&self) {
        for cell in lock(&self.being_sent).iter().filter_map(Weak::upgrade) {
            let evicted = lock(&cell).take_if(|reply| reply.last_read.elapsed() >= Self::STALL);
            if evicted.is_some() {
                return;
            }
        }
    }
}

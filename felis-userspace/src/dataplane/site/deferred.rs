//! The work that the filter leaves to the daemon, as it arrives in the rings.

use std::{future::pending, io, os::fd::AsRawFd, time::Duration};

use felis_ebpf::search::Search;
use tokio::{
    io::unix::AsyncFd,
    time::{Instant, sleep_until},
};

use crate::dataplane::xdp::{OversizeRing, Rings, SearchRing};

// These bound the work that can delay a greeting, and the searches to 200,000 a second.
const MAX_SEARCHES: usize = 2048;
const SEARCH_PAUSE: Duration = Duration::from_millis(10);
const MAX_PACKETS: usize = 64;

pub enum DeferredWork {
    Searches(Vec<Search>),
    /// Packets that need fragments, each with its holder's number.
    Oversize(Vec<(u64, Vec<u8>)>),
}

pub struct DeferredRings {
    searches: AsyncFd<SearchRing>,
    oversize: AsyncFd<OversizeRing>,
    /// Until when searches gather, so that they fill a lookup.
    pause_ends: Instant,
}

impl DeferredRings {
    pub fn new(rings: Rings) -> io::Result<Self> {
        let (searches, oversize) = rings.register()?;
        Ok(Self {
            searches,
            oversize,
            pause_ends: Instant::now(),
        })
    }

    /// Waits for work. No work is lost if this is cancelled.
    pub async fn next(&mut self) -> DeferredWork {
        let searches = async {
            sleep_until(self.pause_ends).await;
            take(&mut self.searches, MAX_SEARCHES).await
        };
        tokio::select! {
            searches = searches => {
                self.pause_ends = Instant::now() + SEARCH_PAUSE;
                DeferredWork::Searches(searches)
            }
            packets = take(&mut self.oversize, MAX_PACKETS) => DeferredWork::Oversize(packets),
        }
    }
}

async fn take<R: Iterator + AsRawFd>(ring: &mut AsyncFd<R>, limit: usize) -> Vec<R::Item> {
    let Ok(mut ready) = ring.readable_mut().await else {
        return pending().await;
    };
    let items: Vec<_> = ready.get_inner_mut().by_ref().take(limit).collect();
    if items.len() < limit {
        ready.clear_ready();
    }
    items
}

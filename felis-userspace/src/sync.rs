//! Sharing state between threads.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::Notify;

/// Hands the latest value for each key from one thread to another. Unlike a queue, it holds one
/// value a key however far the reader falls behind, and the writer never waits for it.
pub struct Mailbox<K, V> {
    latest: Mutex<BTreeMap<K, V>>,
    posted: Notify,
}

impl<K, V> Default for Mailbox<K, V> {
    fn default() -> Self {
        Self {
            latest: Mutex::default(),
            posted: Notify::new(),
        }
    }
}

impl<K: Ord, V> Mailbox<K, V> {
    /// Posts values. The reader sees all of `items` at once, or none yet.
    pub fn post(&self, items: Vec<(K, V)>) {
        if !items.is_empty() {
            lock(&self.latest).extend(items);
            self.posted.notify_one();
        }
    }

    pub fn post_one(&self, key: K, value: V) {
        self.post(vec![(key, value)]);
    }

    pub fn take(&self) -> BTreeMap<K, V> {
        std::mem::take(&mut lock(&self.latest))
    }

    /// Returns when there may be something to take.
    pub async fn posted(&self) {
        self.posted.notified().await;
    }
}

/// Locks a mutex. A panic ends the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A queue whose writers never wait for its reader: what has no room is dropped, and counted.
pub struct BoundedQueue<T> {
    room: usize,
    contents: Mutex<Taken<T>>,
}

/// What a `BoundedQueue` has gathered since it was last emptied.
pub struct Taken<T> {
    pub items: Vec<T>,
    pub dropped: u64,
    weight: usize,
}

impl<T> Taken<T> {
    const NOTHING: Self = Self {
        items: Vec::new(),
        dropped: 0,
        weight: 0,
    };
}

impl<T> BoundedQueue<T> {
    pub const fn new(room: usize) -> Self {
        Self {
            room,
            contents: Mutex::new(Taken::NOTHING),
        }
    }

    pub fn push(&self, item: T, weight: usize) {
        let mut contents = lock(&self.contents);
        if contents.weight + weight > self.room {
            contents.dropped += 1;
        } else {
            contents.weight += weight;
            contents.items.push(item);
        }
    }

    pub fn count_dropped(&self, count: u64) {
        lock(&self.contents).dropped += count;
    }

    pub fn take(&self) -> Taken<T> {
        std::mem::replace(&mut lock(&self.contents), Taken::NOTHING)
    }
}

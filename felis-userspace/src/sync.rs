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
    /// The reader sees all of `items` at once, or none yet.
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

/// A panic ends the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

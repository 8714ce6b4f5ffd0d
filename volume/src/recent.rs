//! What one request leaves for a later one. While the table is empty, a look at it takes no lock.

use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::lock_times::timed;
use crate::lru::{LruCache, bounded};

const MAX_ENTRIES: usize = 1024;

pub struct Recent<K, V> {
    life: Duration,
    has_entries: AtomicBool,
    entries: Mutex<LruCache<K, (Instant, V)>>,
}

impl<K: Hash + Eq, V> Recent<K, V> {
    pub fn new(life: Duration) -> Self {
        Recent { life, has_entries: false.into(), entries: Mutex::new(bounded(MAX_ENTRIES)) }
    }

    pub fn put(&self, key: K, value: V) {
        let mut entries = self.entries.lock();
        entries.put(key, (Instant::now(), value));
        self.has_entries.store(true, SeqCst);
    }

    pub fn with<T>(&self, key: &K, look: impl FnOnce(&mut V) -> T) -> Option<T> {
        self.unexpired(|entries| entries.peek_mut(key).map(|(_, value)| look(value)))
    }

    pub fn take(&self, key: &K) -> Option<V> {
        self.unexpired(|entries| entries.pop(key).map(|(_, value)| value))
    }

    fn unexpired<T>(&self, work: impl FnOnce(&mut LruCache<K, (Instant, V)>) -> Option<T>) -> Option<T> {
        let mut entries = self.has_entries.load(SeqCst).then(|| timed("recent", self.entries.lock()))?;
        while entries.peek_lru().is_some_and(|(_, (at, _))| at.elapsed() > self.life) {
            entries.pop_lru();
        }
        let result = work(&mut entries);
        self.has_entries.store(!entries.is_empty(), SeqCst);
        result
    }
}

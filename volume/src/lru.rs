//! Small tables that forget what was used longest ago.

use std::hash::Hash;
use std::num::NonZeroUsize;

pub use ::lru::LruCache;

pub fn bounded<K: Hash + Eq, V>(capacity: usize) -> LruCache<K, V> {
    LruCache::sparse(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN))
}

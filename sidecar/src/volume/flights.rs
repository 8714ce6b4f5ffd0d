//! Lets one thread do a piece of work while others who need it wait for its result.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

type Outcome<V> = Arc<OnceLock<Option<V>>>;
type Table<K, V> = Arc<Mutex<HashMap<K, Outcome<V>>>>;

/// It holds one entry for each thread at work, so the pools bound it.
pub struct Flights<K, V>(Table<K, V>);

/// The duty to do the work. Dropping it wakes those who wait, with no result unless `finish` gave one.
pub struct Lead<K: Hash + Eq, V> {
    table: Table<K, V>,
    key: K,
    outcome: Outcome<V>,
}

pub struct Follower<V>(Outcome<V>);

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Flights(Arc::default())
    }
}

impl<K: Hash + Eq + Copy, V> Flights<K, V> {
    pub fn begin(&self, key: K) -> Result<Lead<K, V>, Follower<V>> {
        match self.0.lock().entry(key) {
            Entry::Occupied(flight) => Err(Follower(flight.get().clone())),
            Entry::Vacant(place) => {
                Ok(Lead { table: self.0.clone(), key, outcome: place.insert(Arc::default()).clone() })
            }
        }
    }

    /// Waits for every earlier flight of this key.
    pub fn take_turn(&self, key: K) -> Lead<K, V> {
        loop {
            match self.begin(key) {
                Ok(lead) => return lead,
                Err(follower) => _ = follower.0.wait(),
            }
        }
    }

    pub fn contains(&self, key: K) -> bool {
        self.0.lock().contains_key(&key)
    }
}

impl<K: Hash + Eq, V> Lead<K, V> {
    pub fn finish(self, value: V) {
        let _ = self.outcome.set(Some(value));
    }
}

impl<K: Hash + Eq, V> Drop for Lead<K, V> {
    fn drop(&mut self) {
        self.table.lock().remove(&self.key);
        let _ = self.outcome.set(None);
    }
}

impl<V: Clone> Follower<V> {
    pub fn wait(self) -> Option<V> {
        self.0.wait().clone()
    }
}

//! Lets one thread do a piece of work while others who need it wait for its result.

use std::hash::Hash;
use std::sync::{Arc, OnceLock};

use dashmap::{DashMap, Entry};

/// It holds one entry for each thread at work, so the pools bound it.
pub struct SingleFlight<K, V>(DashMap<K, Follower<V>>);

/// The duty to do the work. Dropping it wakes those who wait, with no result unless `finish` gave one.
pub struct Leader<'a, K: Hash + Eq, V> {
    flights: &'a SingleFlight<K, V>,
    key: K,
    outcome: Arc<OnceLock<Option<V>>>,
}

pub struct Follower<V>(Arc<OnceLock<Option<V>>>);

impl<K: Hash + Eq, V> Default for SingleFlight<K, V> {
    fn default() -> Self {
        SingleFlight(DashMap::new())
    }
}

impl<K: Hash + Eq + Copy, V> SingleFlight<K, V> {
    pub fn begin(&self, key: K) -> Result<Leader<'_, K, V>, Follower<V>> {
        match self.0.entry(key) {
            Entry::Occupied(flight) => Err(Follower(flight.get().0.clone())),
            Entry::Vacant(place) => {
                Ok(Leader { flights: self, key, outcome: place.insert(Follower(Arc::default())).0.clone() })
            }
        }
    }

    /// Waits for every earlier flight of this key.
    pub fn take_turn(&self, key: K) -> Leader<'_, K, V> {
        loop {
            match self.begin(key) {
                Ok(leader) => return leader,
                Err(follower) => _ = follower.0.wait(),
            }
        }
    }

    pub fn contains(&self, key: K) -> bool {
        self.0.contains_key(&key)
    }

    /// Stops waiting for the work now in flight, as it may never end.
    pub fn abandon(&self) {
        self.0.retain(|_, flight| {
            let _ = flight.0.set(None);
            false
        });
    }
}

impl<K: Hash + Eq, V> Leader<'_, K, V> {
    pub fn finish(self, value: V) {
        let _ = self.outcome.set(Some(value));
    }
}

impl<K: Hash + Eq, V> Drop for Leader<'_, K, V> {
    fn drop(&mut self) {
        self.flights.0.remove_if(&self.key, |_, flight| Arc::ptr_eq(&flight.0, &self.outcome));
        let _ = self.outcome.set(None);
    }
}

impl<V: Clone> Follower<V> {
    pub fn wait(self) -> Option<V> {
        self.0.wait().clone()
    }
}

//! Lets one thread do a piece of work while others who need it wait for its end.

use std::hash::Hash;
use std::sync::{Arc, OnceLock};

use dashmap::{DashMap, Entry};

/// It holds one entry for each thread at work, so the pools bound it.
pub struct SingleFlight<K>(DashMap<K, Arc<OnceLock<()>>>);

/// The duty to do the work. Dropping it wakes those who wait.
pub struct Turn<'a, K: Hash + Eq> {
    flights: &'a SingleFlight<K>,
    key: K,
    ended: Arc<OnceLock<()>>,
}

impl<K: Hash + Eq> Default for SingleFlight<K> {
    fn default() -> Self {
        SingleFlight(DashMap::new())
    }
}

impl<K: Hash + Eq + Copy> SingleFlight<K> {
    /// `None` if another thread has the turn.
    pub fn try_turn(&self, key: K) -> Option<Turn<'_, K>> {
        let Entry::Vacant(place) = self.0.entry(key) else { return None };
        let ended = place.insert(Arc::default()).clone();
        Some(Turn { flights: self, key, ended })
    }

    /// Waits for every earlier turn of this key.
    pub fn take_turn(&self, key: K) -> Turn<'_, K> {
        loop {
            match self.try_turn(key) {
                Some(turn) => return turn,
                None => self.await_turn(key),
            }
        }
    }

    /// Waits until the present turn, if any, is over.
    pub fn await_turn(&self, key: K) {
        let ended = self.0.get(&key).map(|ended| ended.clone());
        if let Some(ended) = ended {
            ended.wait();
        }
    }

    pub fn contains(&self, key: K) -> bool {
        self.0.contains_key(&key)
    }

    /// Stops waiting for the work now in flight, as it may never end.
    pub fn abandon(&self) {
        self.0.retain(|_, ended| {
            let _ = ended.set(());
            false
        });
    }
}

impl<K: Hash + Eq> Drop for Turn<'_, K> {
    fn drop(&mut self) {
        self.flights.0.remove_if(&self.key, |_, ended| Arc::ptr_eq(ended, &self.ended));
        let _ = self.ended.set(());
    }
}

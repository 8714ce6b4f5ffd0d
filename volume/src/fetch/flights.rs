//! The ranges that are being fetched, so that whoever needs one of them waits for it and fetches nothing twice.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use dashmap::DashMap;

/// By the content's key. Each is one thread's, so the pools bound them.
#[derive(Default)]
pub struct Flights(DashMap<u64, Vec<Arc<Flight>>>);

pub struct Flight {
    range: Range<u64>,
    /// `None` if the fetch failed.
    bytes: OnceLock<Option<Bytes>>,
}

/// The duty to fetch a range. Dropping it wakes those who wait.
pub struct Fetching<'a> {
    flights: &'a Flights,
    key: u64,
    flight: Arc<Flight>,
}

impl Flights {
    /// Begins a fetch of as much of `extent` around `offset` as nobody is fetching, or gives the flight with `offset`.
    pub fn begin(&self, key: u64, offset: u64, mut extent: Range<u64>) -> Result<Fetching<'_>, Arc<Flight>> {
        let mut flights = self.0.entry(key).or_default();
        for other in flights.iter() {
            if other.range.contains(&offset) {
                return Err(other.clone());
            } else if other.range.end <= offset {
                extent.start = extent.start.max(other.range.end);
            } else {
                extent.end = extent.end.min(other.range.start);
            }
        }
        let flight = Arc::new(Flight { range: extent, bytes: OnceLock::new() });
        flights.push(flight.clone());
        Ok(Fetching { flights: self, key, flight })
    }

    pub fn any_of(&self, key: u64) -> bool {
        self.0.contains_key(&key)
    }

    /// Stops waiting for the fetches now in flight, as they may never end.
    pub fn abandon(&self) {
        self.0.retain(|_, flights| {
            flights.iter().for_each(|flight| _ = flight.bytes.set(None));
            false
        });
    }
}

impl Flight {
    /// Waits for it, and returns what it has of the start of `wanted`.
    pub fn await_bytes(&self, wanted: &Range<u64>) -> Option<Bytes> {
        Some(self.cut(self.bytes.wait().as_ref()?, wanted))
    }

    fn cut(&self, bytes: &Bytes, wanted: &Range<u64>) -> Bytes {
        let Range { start, end } = self.range;
        bytes.slice((wanted.start - start) as usize..(wanted.end.min(end) - start) as usize)
    }
}

impl Fetching<'_> {
    pub fn range(&self) -> Range<u64> {
        self.flight.range.clone()
    }

    /// Takes all the bytes of its range, and returns what they have of the start of `wanted`.
    pub fn finish(self, bytes: &Bytes, wanted: &Range<u64>) -> Bytes {
        let _ = self.flight.bytes.set(Some(bytes.clone()));
        self.flight.cut(bytes, wanted)
    }
}

impl Drop for Fetching<'_> {
    fn drop(&mut self) {
        self.flights.0.remove_if_mut(&self.key, |_, flights| {
            flights.retain(|flight| !Arc::ptr_eq(flight, &self.flight));
            flights.is_empty()
        });
        let _ = self.flight.bytes.set(None);
    }
}

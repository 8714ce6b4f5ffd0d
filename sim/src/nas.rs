//! The NAS: each request takes a round trip, all bytes share one link, and only so many files are served at once.

use std::collections::BTreeMap;
use std::time::Duration;

use foreread_predictor::Served;
use foreread_proto::units::{format_duration, format_rate};

use crate::recording::{Fetched, Recording};
use crate::{Micros, quantile};

/// A cold small file on NFS: a lookup, an open and a read.
pub const TRIPS_FOR_A_FILE: u64 = 3;
/// A file up to this size comes in one read.
pub const SMALL_FILE: u64 = 1 << 20;
/// A source that answers faster than this was a local disk, which says nothing of a NAS.
const LOCAL_TRIP: Micros = 150;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nas {
    pub round_trip: Duration,
    /// Bytes a second, over all nodes.
    pub bandwidth: u64,
    /// Files or listings in progress at once, over all nodes. `None`: 256 for each node.
    pub concurrency: Option<u32>,
}

impl Default for Nas {
    /// A busy filer on 10-gigabit Ethernet.
    fn default() -> Self {
        Nas { round_trip: Duration::from_millis(5), bandwidth: 1_250_000_000, concurrency: None }
    }
}

/// What a trace shows of its NAS.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Observed {
    pub round_trip: Option<Duration>,
    /// Known only if the link was full.
    pub bandwidth: Option<u64>,
    /// The most bytes in one second.
    pub peak: u64,
}

impl Fetched {
    fn time_as_a_file(&self) -> Micros {
        if self.is_range { self.took * TRIPS_FOR_A_FILE } else { self.took }
    }
}

impl Observed {
    pub fn in_recording(recording: &Recording) -> Observed {
        let ahead = recording.fetches.iter().filter(|fetch| !fetch.demand && fetch.bytes <= SMALL_FILE);
        let missed = recording.opens.iter().filter(|open| {
            open.served == Served::Miss
                && recording.tree.size(open.file).is_none_or(|size| size <= SMALL_FILE)
        });
        let mut missed: Vec<Micros> = missed.map(|open| open.waited.into()).collect();
        let mut ahead: Vec<Micros> = ahead.map(Fetched::time_as_a_file).collect();
        let unloaded = quantile(&mut [&missed[..], &ahead].concat(), 0.002);
        let (peak, full) = busiest_second(recording, unloaded);
        // For a while after a job's first listing, the NAS's client answers lookups itself.
        let mut later = [missed.split_off(missed.len() / 2), ahead.split_off(ahead.len() / 2)].concat();
        let usual = if full { unloaded } else { quantile(&mut later, 0.25) };
        let trip = usual.map(|time| time / TRIPS_FOR_A_FILE).filter(|&trip| trip >= LOCAL_TRIP);
        Observed { round_trip: trip.map(Duration::from_micros), bandwidth: full.then_some(peak), peak }
    }

    pub fn or_default(&self) -> Nas {
        let default = Nas::default();
        Nas {
            round_trip: self.round_trip.unwrap_or(default.round_trip),
            bandwidth: self.bandwidth.unwrap_or(default.bandwidth.max(self.peak)),
            concurrency: None,
        }
    }
}

/// The most bytes that came in one second, and whether that was the link's limit: the rate held for a while,
/// and meanwhile fetches queued and readers waited.
fn busiest_second(recording: &Recording, unloaded: Option<Micros>) -> (u64, bool) {
    const SECOND: Micros = 1_000_000;
    let Recording { fetches, opens, .. } = recording;
    let mut seconds: BTreeMap<u64, f64> = BTreeMap::new();
    for fetch in fetches {
        // A small file spends its time in queues, and its bytes come at the end.
        let transfer = if fetch.bytes <= SMALL_FILE { 1 } else { fetch.took.max(1) };
        let (start, end) = (fetch.ended.saturating_sub(transfer), fetch.ended);
        for second in start / SECOND..=end / SECOND {
            let overlap = end.min((second + 1) * SECOND) - start.max(second * SECOND);
            *seconds.entry(second).or_default() +=
                fetch.bytes as f64 * overlap as f64 / (end - start).max(1) as f64;
        }
    }
    let peak = seconds.values().copied().fold(0.0, f64::max);
    seconds.retain(|_, bytes| *bytes >= peak * 0.85);
    let busy = fetches.iter().filter(|fetch| seconds.contains_key(&(fetch.ended / SECOND)));
    let took = quantile(&mut busy.map(Fetched::time_as_a_file).collect::<Vec<_>>(), 0.5);
    let queued = took.zip(unloaded).is_some_and(|(took, unloaded)| took > 3 * unloaded);
    let mut waits: BTreeMap<u64, Micros> = seconds.keys().map(|&second| (second, 0)).collect();
    for open in opens.iter().filter(|open| open.waited > 0) {
        waits.entry(open.at / SECOND).and_modify(|sum| *sum += Micros::from(open.waited));
    }
    for miss in &recording.misses {
        waits.entry(miss.ended / SECOND).and_modify(|sum| *sum += Micros::from(miss.waited));
    }
    let starved = quantile(&mut waits.into_values().collect::<Vec<_>>(), 0.4) >= Some(SECOND / 2);
    (peak as u64, peak >= 1.0 && queued && starved && seconds.len() >= 3)
}

impl std::fmt::Display for Nas {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} a round trip, {}", format_duration(self.round_trip), format_rate(self.bandwidth))?;
        self.concurrency.map_or(Ok(()), |limit| write!(f, ", {limit} files at once"))
    }
}

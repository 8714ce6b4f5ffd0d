//! Shares a full link.
//!
//! A NAS serves reads in the order that they come, so a job's share is its share of the reads in flight, and a
//! hundred prefetches leave four readers next to nothing. While one job starves, each job that runs flat out
//! and gets more is given a window of reads in flight, which narrows for as long as the link stays full.
//! Only throughput is trusted: latency varies too much with file sizes and with the source's own cache.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Party;
use super::line::{Lane, Line, is_turn, wake};

/// A period lasts this long and this many reads, so that its throughput means something.
const PERIOD: Duration = Duration::from_millis(500);
const READS_IN_A_PERIOD: u32 = 32;
const LONGEST_PERIOD: Duration = Duration::from_secs(2);
/// The link counts as full down to this share of what it carries with no window.
const FULL: f64 = 0.93;
/// Two jobs' bytes count as equal within this factor.
const EQUAL: f64 = 1.15;
/// With fewer reads in flight on average, it is not the link that a job waits for.
const STARVING_READS: f64 = 0.25;
/// Each period, a window that proved too narrow is taken for this much narrower.
const FORGETTING: f64 = 0.93;
/// Once in this many periods the windows widen, in case the link has become faster.
const PROBE_EVERY: u32 = 24;

#[derive(Default)]
pub struct Windows(Mutex<Link>);

#[derive(Default)]
struct Link {
    flows: BTreeMap<Party, Flow>,
    period_start: Option<Instant>,
    reads: u32,
    periods: u32,
    /// In bytes a second.
    capacity: f64,
}

#[derive(Default)]
struct Flow {
    in_flight: u32,
    line: Line,
    window: Option<u32>,
    /// A window that left the link idle.
    too_narrow: f64,
    tallied: Option<Instant>,
    tally: Tally,
}

/// What a job did in this period.
#[derive(Default)]
struct Tally {
    bytes: f64,
    /// In seconds, summed over its reads.
    time_in_flight: f64,
    has_waiting_reader: bool,
    has_paused: bool,
    was_held: bool,
}

/// One read in flight.
pub struct Place<'a> {
    windows: &'a Windows,
    party: Party,
    bytes: u64,
}

impl Windows {
    pub(super) fn enter(&self, party: Party, lane: Lane, has_waiting_reader: bool, bytes: u64) -> Place<'_> {
        let mut link = self.0.lock();
        let bell = link.flow(party).line.join(lane);
        loop {
            let now = Instant::now();
            link.review(now);
            let flow = link.flow(party);
            let is_first = is_turn(flow.line.first(), &bell);
            if is_first && flow.has_room() {
                flow.line.leave(lane);
                flow.begin(now, has_waiting_reader);
                flow.wake_next();
                return Place { windows: self, party, bytes };
            }
            flow.tally.was_held = true;
            // Reads that hang end no period, so the first in line does, and the window widens.
            if is_first { _ = bell.wait_for(&mut link, PERIOD) } else { bell.wait(&mut link) }
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.windows.0.lock().end(self.party, Instant::now(), self.bytes);
    }
}

impl Flow {
    fn has_room(&self) -> bool {
        self.window.is_none_or(|window| self.in_flight < window)
    }

    fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.line.is_empty()
    }

    fn wake_next(&self) {
        wake(self.line.first().filter(|_| self.has_room()));
    }

    fn tally_until(&mut self, now: Instant) {
        let since = self.tallied.replace(now).unwrap_or(now);
        self.tally.time_in_flight += f64::from(self.in_flight) * (now - since).as_secs_f64();
    }

    fn begin(&mut self, now: Instant, has_waiting_reader: bool) {
        self.tally_until(now);
        self.in_flight += 1;
        self.tally.has_waiting_reader |= has_waiting_reader;
    }

    /// Goes at most halfway to a window that was too narrow.
    fn narrow(&mut self, in_flight: f64, factor: f64) {
        let present = self.window.map_or(in_flight, |window| in_flight.min(window.into()));
        let wanted = (present * factor).floor().max(((present + self.too_narrow) / 2.0).round());
        self.window = Some(wanted.max(1.0) as u32);
    }

    fn widen(&mut self, factor: f64) {
        let wider = |window: u32| (f64::from(window) * factor).ceil() as u32;
        self.window = self.window.map(wider);
    }
}

impl Link {
    fn flow(&mut self, party: Party) -> &mut Flow {
        self.flows.entry(party).or_default()
    }

    fn end(&mut self, party: Party, now: Instant, bytes: u64) {
        self.reads += 1;
        let flow = self.flow(party);
        flow.tally_until(now);
        flow.in_flight -= 1;
        flow.tally.bytes += bytes as f64;
        flow.tally.has_paused |= flow.is_idle();
        flow.wake_next();
    }

    fn review(&mut self, now: Instant) {
        let elapsed = now - *self.period_start.get_or_insert(now);
        if elapsed < if self.reads < READS_IN_A_PERIOD { LONGEST_PERIOD } else { PERIOD } {
            return;
        }
        self.flows.values_mut().for_each(|flow| flow.tally_until(now));
        self.adjust(elapsed.as_secs_f64());
        self.flows.retain(|_, flow| !flow.is_idle() || flow.tally.bytes > 0.0);
        for flow in self.flows.values_mut() {
            // The reader that waited for a read still in flight is waiting still.
            let has_waiting_reader = flow.tally.has_waiting_reader && !flow.tally.has_paused;
            flow.tally = Tally { has_waiting_reader, has_paused: flow.is_idle(), ..Tally::default() };
            flow.wake_next();
        }
        (self.period_start, self.reads, self.periods) = (Some(now), 0, self.periods.wrapping_add(1));
    }

    fn adjust(&mut self, seconds: f64) {
        let tallies = || self.flows.values().map(|flow| &flow.tally);
        let rate = tallies().map(|tally| tally.bytes).sum::<f64>() / seconds;
        self.capacity = match tallies().any(|tally| tally.was_held) {
            true => self.capacity.max((self.capacity + rate) / 2.0),
            false => rate,
        };
        let is_full = rate >= FULL * self.capacity;
        let is_starving =
            |tally: &Tally| tally.has_waiting_reader && tally.time_in_flight > STARVING_READS * seconds;
        let starving: Vec<(Party, f64)> = self
            .flows
            .iter()
            .filter(|(_, flow)| is_starving(&flow.tally))
            .map(|(&party, flow)| (party, flow.tally.bytes))
            .collect();
        let is_probe = self.periods.is_multiple_of(PROBE_EVERY);

        for (party, flow) in &mut self.flows {
            let others = starving.iter().filter(|(other, _)| other != party);
            let poorest = others.map(|&(_, bytes)| bytes).reduce(f64::min);
            let Tally { bytes, time_in_flight, has_paused, was_held, .. } = flow.tally;
            flow.too_narrow *= FORGETTING;
            match poorest {
                None if was_held => flow.widen(2.0),
                None => flow.window = None,
                Some(_) if was_held && !is_full => {
                    flow.too_narrow = flow.window.unwrap_or_default().into();
                    flow.widen(1.5);
                }
                Some(poorest) if was_held && (is_probe || bytes * EQUAL < poorest) => flow.widen(1.2),
                Some(poorest) if is_full && !has_paused && bytes > poorest * EQUAL => {
                    flow.narrow(time_in_flight / seconds, poorest / bytes);
                }
                Some(_) => {}
            }
            tracing::trace!(
                "{party:?} had {:.1} reads in flight for {:.0} of {rate:.0} B/s (capacity {:.0}); its window is {:?}",
                time_in_flight / seconds,
                bytes / seconds,
                self.capacity,
                flow.window,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const STEP: Duration = Duration::from_millis(1);
    const JOBS: [Party; 2] = [Party::Stream(1), Party::Stream(2)];

    /// Two jobs that always want this many reads in flight, on a link that starts `per_step` reads in each
    /// step and delivers each `round_trip` steps later. Returns each one's reads a step, once settled.
    fn rates(wanted: [u32; 2], per_step: usize, round_trip: u32) -> [f64; 2] {
        let (mut link, start, mut done) = (Link::default(), Instant::now(), [0.0; 2]);
        let (mut queued, mut travelling) = (VecDeque::new(), VecDeque::<(u32, usize)>::new());
        for step in 0..60_000 {
            let now = start + STEP * step;
            while let Some((_, job)) = travelling.pop_front_if(|(due, _)| *due <= step) {
                // A job's next read is in line before its last one ends.
                link.flow(JOBS[job]).line.join(Lane::Ahead);
                link.end(JOBS[job], now, 1000);
                done[job] += f64::from(step >= 10_000) / 50_000.0;
            }
            for (job, party) in JOBS.into_iter().enumerate() {
                let flow = link.flow(party);
                (0..if step == 0 { wanted[job] } else { 0 }).for_each(|_| drop(flow.line.join(Lane::Ahead)));
                while !flow.line.is_empty() && flow.has_room() {
                    flow.line.leave(Lane::Ahead);
                    flow.begin(now, true);
                    queued.push_back(job);
                }
                flow.tally.was_held |= !flow.line.is_empty();
            }
            link.review(now);
            travelling.extend(queued.drain(..per_step.min(queued.len())).map(|job| (step + round_trip, job)));
        }
        done
    }

    #[test]
    fn four_readers_get_half_of_a_full_link() {
        let [prefetching, reading] = rates([128, 4], 1, 2);
        assert!(prefetching > 0.45 && reading > 0.45, "{prefetching}, {reading}");
    }

    #[test]
    fn a_job_that_wants_less_than_half_gets_it_and_leaves_the_rest() {
        let [prefetching, reading] = rates([128, 4], 1, 20);
        assert!(prefetching > 0.9 * 0.8 && reading > 0.9 * 0.2, "{prefetching}, {reading}");
    }

    #[test]
    fn on_a_link_with_room_a_slow_job_does_not_hold_up_a_fast_one() {
        let [prefetching, reading] = rates([128, 4], 100, 8);
        assert!(prefetching > 0.9 * 16.0 && reading > 0.49, "{prefetching}, {reading}");
    }
}

//! Shares a full link.
//!
//! A NAS serves reads in the order that they come, so a job's share is its share of the reads in flight, and a
//! hundred prefetches leave four readers next to nothing. While one job starves, each job that runs flat out
//! and gets more is given a cap on its reads in flight, which falls for as long as the link stays full.
//! Only throughput is trusted: latency varies too much with file sizes and with the source's own cache.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Tenant;
use super::wait_queue::{Lane, WaitQueue, is_first};

/// A period lasts this long and this many reads, so that its throughput means something.
const PERIOD: Duration = Duration::from_millis(500);
const READS_IN_A_PERIOD: u32 = 32;
const LONGEST_PERIOD: Duration = Duration::from_secs(2);
/// The link counts as full down to this share of what it carries with no cap.
const FULL: f64 = 0.93;
/// Two jobs' bytes count as equal within this factor.
const EQUAL: f64 = 1.15;
/// With fewer reads in flight on average, it is not the link that a job waits for.
const STARVING_READS: f64 = 0.25;
/// Each period, a cap that proved too low is taken for this much lower.
const FORGETTING: f64 = 0.93;
/// Once in this many periods the caps rise, in case the link has become faster.
const PROBE_EVERY: u32 = 24;

#[derive(Default)]
pub struct FairLink {
    /// The tenant that had the link to itself in the last period, or 0. Its reads take no lock and are not counted.
    only_tenant: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    flows: BTreeMap<Tenant, Flow>,
    period_start: Option<Instant>,
    reads: u32,
    periods: u32,
    /// In bytes a second.
    capacity: f64,
}

#[derive(Default)]
struct Flow {
    in_flight: u32,
    waiters: WaitQueue,
    cap: Option<u32>,
    /// A cap that left the link idle.
    too_low: f64,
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
pub struct ReadPermit<'a> {
    link: &'a FairLink,
    tenant: Tenant,
    bytes: u64,
    is_counted: bool,
}

impl FairLink {
    pub(super) fn acquire(
        &self,
        tenant: Tenant,
        lane: Lane,
        has_waiting_reader: bool,
        bytes: u64,
    ) -> ReadPermit<'_> {
        let is_counted = self.only_tenant.load(Relaxed) != tenant.0;
        if is_counted {
            let mut state = self.state.lock();
            let waker = state.flow(tenant).waiters.push(lane);
            self.only_tenant.store(0, Relaxed);
            loop {
                let now = Instant::now();
                if state.review(now) && state.flows.len() == 1 && state.flow(tenant).cap.is_none() {
                    self.only_tenant.store(tenant.0, Relaxed);
                }
                let flow = state.flow(tenant);
                let is_next = is_first(flow.waiters.first(), &waker);
                if is_next && flow.has_room() {
                    flow.begin(now, has_waiting_reader);
                    break;
                }
                flow.tally.was_held = true;
                // Reads that hang end no period, so the first waiter does, and the cap rises.
                if is_next { _ = waker.wait_for(&mut state, PERIOD) } else { waker.wait(&mut state) }
            }
        }
        ReadPermit { link: self, tenant, bytes, is_counted }
    }
}

impl Drop for ReadPermit<'_> {
    fn drop(&mut self) {
        // Once another tenant has come, the bytes of every read count towards what the link carries.
        if self.is_counted || self.link.only_tenant.load(Relaxed) != self.tenant.0 {
            self.link.state.lock().end(self.tenant, Instant::now(), self.bytes, self.is_counted);
        }
    }
}

impl Flow {
    fn has_room(&self) -> bool {
        self.cap.is_none_or(|cap| self.in_flight < cap)
    }

    fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.waiters.is_empty()
    }

    fn wake_next(&self) {
        self.waiters.first().filter(|_| self.has_room()).inspect(|next| _ = next.notify_one());
    }

    fn tally_until(&mut self, now: Instant) {
        let since = self.tallied.replace(now).unwrap_or(now);
        self.tally.time_in_flight += f64::from(self.in_flight) * (now - since).as_secs_f64();
    }

    /// Starts the first waiter's read.
    fn begin(&mut self, now: Instant, has_waiting_reader: bool) {
        self.waiters.pop();
        self.tally_until(now);
        self.in_flight += 1;
        self.tally.has_waiting_reader |= has_waiting_reader;
        self.wake_next();
    }

    /// Goes at most halfway to a cap that was too low.
    fn lower_cap(&mut self, in_flight: f64, factor: f64) {
        let present = self.cap.map_or(in_flight, |cap| in_flight.min(cap.into()));
        let wanted = (present * factor).floor().max(((present + self.too_low) / 2.0).round());
        self.cap = Some(wanted.max(1.0) as u32);
    }

    fn raise_cap(&mut self, factor: f64) {
        let raised = |cap: u32| (f64::from(cap) * factor).ceil() as u32;
        self.cap = self.cap.map(raised);
    }
}

impl State {
    fn flow(&mut self, tenant: Tenant) -> &mut Flow {
        self.flows.entry(tenant).or_default()
    }

    fn end(&mut self, tenant: Tenant, now: Instant, bytes: u64, is_counted: bool) {
        self.reads += 1;
        let flow = self.flow(tenant);
        flow.tally_until(now);
        flow.in_flight -= u32::from(is_counted);
        flow.tally.bytes += bytes as f64;
        flow.tally.has_paused |= flow.is_idle();
        flow.wake_next();
    }

    /// Ends the period if it is over, and returns whether it was.
    fn review(&mut self, now: Instant) -> bool {
        let elapsed = now - *self.period_start.get_or_insert(now);
        if elapsed < if self.reads < READS_IN_A_PERIOD { LONGEST_PERIOD } else { PERIOD } {
            return false;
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
        true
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
        let starving: Vec<(Tenant, f64)> = self
            .flows
            .iter()
            .filter(|(_, flow)| is_starving(&flow.tally))
            .map(|(&tenant, flow)| (tenant, flow.tally.bytes))
            .collect();
        let is_probe = self.periods.is_multiple_of(PROBE_EVERY);

        for (tenant, flow) in &mut self.flows {
            let others = starving.iter().filter(|(other, _)| other != tenant);
            let poorest = others.map(|&(_, bytes)| bytes).reduce(f64::min);
            let Tally { bytes, time_in_flight, has_paused, was_held, .. } = flow.tally;
            flow.too_low *= FORGETTING;
            match poorest {
                None if was_held => flow.raise_cap(2.0),
                None => flow.cap = None,
                Some(_) if was_held && !is_full => {
                    flow.too_low = flow.cap.unwrap_or_default().into();
                    flow.raise_cap(1.5);
                }
                Some(poorest) if was_held && (is_probe || bytes * EQUAL < poorest) => flow.raise_cap(1.2),
                Some(poorest) if is_full && !has_paused && bytes > poorest * EQUAL => {
                    flow.lower_cap(time_in_flight / seconds, poorest / bytes);
                }
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const STEP: Duration = Duration::from_millis(1);
    const JOBS: [Tenant; 2] = [Tenant(1), Tenant(2)];

    /// Two jobs that always want this many reads in flight, on a link that starts `per_step` reads in each
    /// step and delivers each `round_trip` steps later. Returns each one's reads a step, once settled.
    fn rates(wanted: [u32; 2], per_step: usize, round_trip: u32) -> [f64; 2] {
        let (mut state, start, mut done) = (State::default(), Instant::now(), [0.0; 2]);
        let (mut queued, mut travelling) = (VecDeque::new(), VecDeque::<(u32, usize)>::new());
        for step in 0..60_000 {
            let now = start + STEP * step;
            while let Some((_, job)) = travelling.pop_front_if(|(due, _)| *due <= step) {
                // A job's next read is in line before its last one ends.
                state.flow(JOBS[job]).waiters.push(Lane::Ahead);
                state.end(JOBS[job], now, 1000, true);
                done[job] += f64::from(step >= 10_000) / 50_000.0;
            }
            for (job, tenant) in JOBS.into_iter().enumerate() {
                let flow = state.flow(tenant);
                (0..if step == 0 { wanted[job] } else { 0 })
                    .for_each(|_| drop(flow.waiters.push(Lane::Ahead)));
                while !flow.waiters.is_empty() && flow.has_room() {
                    flow.begin(now, true);
                    queued.push_back(job);
                }
                flow.tally.was_held |= !flow.waiters.is_empty();
            }
            state.review(now);
            travelling.extend(queued.drain(..per_step.min(queued.len())).map(|job| (step + round_trip, job)));
        }
        done
    }

    #[test]
    fn a_lone_tenant_is_not_counted_until_another_reads() {
        let link = FairLink::default();
        link.state.lock().period_start = Some(Instant::now() - LONGEST_PERIOD);
        let permits = [0, 0, 1, 0].map(|job| link.acquire(JOBS[job], Lane::Ahead, false, 10));
        assert_eq!(permits.map(|permit| permit.is_counted), [true, false, true, true]);
        let mut state = link.state.lock();
        assert_eq!((state.flow(JOBS[0]).in_flight, state.flow(JOBS[0]).tally.bytes), (0, 30.0));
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

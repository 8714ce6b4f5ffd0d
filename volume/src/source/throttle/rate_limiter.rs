//! Lets bytes or operations through at a rate, shared among the tenants that wait by start-time fair queueing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Tenant;
use super::wait_queue::{Lane, WaitQueue, Waker, is_first};

/// Time left unused is saved up to this much, which covers the lateness of a sleeping thread.
const BURST: Duration = Duration::from_millis(50);
/// Past this many tenants, those that are not waiting are forgotten.
const MAX_FLOWS: usize = 256;

/// The limit has been replaced.
#[derive(Debug, PartialEq, Eq)]
pub struct Closed;

pub struct FairRateLimiter(Mutex<Schedule>);

/// Whose turn it is, and when. It reads no clock, so tests can run it in virtual time.
#[derive(Default)]
pub struct Schedule {
    per_second: u64,
    pub free_at: Option<Instant>,
    /// The `granted` of the tenant that went last. One that was idle joins from here, with no credit.
    virtual_time: u64,
    flows: BTreeMap<Tenant, Flow>,
    is_closed: bool,
}

#[derive(Default)]
struct Flow {
    granted: u64,
    waiters: WaitQueue,
}

impl Schedule {
    pub fn new(per_second: u64) -> Schedule {
        Schedule { per_second: per_second.max(1), ..Schedule::default() }
    }

    pub(super) fn push(&mut self, tenant: Tenant, lane: Lane) -> Waker {
        let flow = self.flows.entry(tenant).or_default();
        flow.granted = flow.granted.max(self.virtual_time);
        flow.waiters.push(lane)
    }

    pub fn first(&self) -> Option<&Waker> {
        let firsts = self.flows.values().filter_map(|flow| Some((flow.granted, flow.waiters.first()?)));
        firsts.min_by_key(|&(granted, _)| granted).map(|(_, waker)| waker)
    }

    /// Lets the first waiter through, which is `tenant`'s. The next must wait until its cost is paid off.
    pub(super) fn grant(&mut self, tenant: Tenant, cost: u64, now: Instant) {
        let earliest = now.checked_sub(BURST).unwrap_or(now);
        let start = self.free_at.map_or(earliest, |free_at| free_at.max(earliest));
        self.free_at = Some(start + Duration::from_secs_f64(cost as f64 / self.per_second as f64));
        let flow = self.flows.entry(tenant).or_default();
        flow.waiters.pop();
        self.virtual_time = flow.granted;
        flow.granted += cost;
        let has_room = self.flows.len() <= MAX_FLOWS;
        self.flows
            .retain(|_, flow| !flow.waiters.is_empty() || (has_room && flow.granted > self.virtual_time));
    }
}

impl FairRateLimiter {
    pub fn new(per_second: u64) -> FairRateLimiter {
        FairRateLimiter(Mutex::new(Schedule::new(per_second)))
    }

    pub(super) fn acquire(&self, tenant: Tenant, lane: Lane, cost: u64) -> Result<(), Closed> {
        let mut schedule = self.0.lock();
        let waker = schedule.push(tenant, lane);
        loop {
            match schedule.free_at {
                _ if schedule.is_closed => return Err(Closed),
                _ if !is_first(schedule.first(), &waker) => waker.wait(&mut schedule),
                Some(free_at) if free_at > Instant::now() => _ = waker.wait_until(&mut schedule, free_at),
                _ => break,
            }
        }
        schedule.grant(tenant, cost, Instant::now());
        schedule.first().inspect(|next| _ = next.notify_one());
        Ok(())
    }

    pub fn close(&self) {
        let mut schedule = self.0.lock();
        schedule.is_closed = true;
        schedule.flows.values().for_each(|flow| flow.waiters.wake_all());
    }
}

//! Rates and shares under a limit, in virtual time.

use std::time::{Duration, Instant};

use super::rate_limiter::Schedule;
use super::wait_queue::is_first;
use super::*;

/// Each group is a tenant, a lane, its threads, and what each asks for again and again, of 1,000 a second.
/// Returns each group's rate over 100 s.
fn rates<const N: usize>(groups: [(u64, Lane, usize, u64); N]) -> [u64; N] {
    let (mut schedule, start, mut granted) = (Schedule::new(1000), Instant::now(), [0; N]);
    let threads = (0..N).flat_map(|group| vec![group; groups[group].2]);
    let mut threads: Vec<_> =
        threads.map(|at| (at, schedule.push(Tenant(groups[at].0), groups[at].1))).collect();
    let mut now = start;
    while now < start + Duration::from_secs(100) {
        let (group, waker) = threads.iter_mut().find(|(_, waker)| is_first(schedule.first(), waker)).unwrap();
        let (tenant, lane, _, cost) = groups[*group];
        schedule.grant(Tenant(tenant), cost, now);
        granted[*group] += cost;
        *waker = schedule.push(Tenant(tenant), lane);
        // A thread wakes late, which must not lower the rate.
        now = now.max(schedule.free_at.unwrap() + Duration::from_millis(10));
    }
    granted.map(|total| (total + 50) / 100)
}

#[test]
fn a_limit_is_reached_and_shared_equally_whatever_the_threads_and_sizes() {
    assert_eq!(rates([(1, Lane::Demand, 1, 1)]), [1000]);
    assert_eq!(rates([(1, Lane::Ahead, 128, 40), (2, Lane::Demand, 1, 40)]), [500, 500]);
    assert_eq!(rates([(1, Lane::Ahead, 16, 40), (2, Lane::Ahead, 16, 10)]), [500, 500]);
    assert_eq!(
        rates([(1, Lane::Ahead, 128, 10), (1, Lane::Demand, 1, 10), (2, Lane::Ahead, 4, 10)]),
        [250, 250, 500]
    );
}

//! Runs a job against a cache and the NAS, in virtual time.
//!
//! It is a closed loop, driven by one queue of timers: `loader` plays the workers and the accelerator,
//! `node` and `planner` the sidecars, `link` the NAS, and `shared` the shared cache. Nothing reads a clock,
//! so a replay always gives the same result.

mod clock;
mod link;
mod loader;
mod node;
mod page_set;
mod planner;
mod ranges;
mod shared;
mod tally;

use std::time::Duration;

use foreread_predictor::{Settings, Time};
use foreread_proto::trace::Record;

use self::clock::{Clock, Timer};
use crate::job::Job;
use crate::{Nas, Policy, Run, SharedCache};

/// What a job is replayed against.
#[derive(Clone, Debug)]
pub struct Setup {
    pub nas: Nas,
    /// Only [`Policy::Foreread`] uses it.
    pub shared_cache: SharedCache,
    /// The mounts serve a frozen view, so they list and check nothing. Only for [`Policy::Foreread`].
    pub frozen: bool,
    /// As given to a mount: the sizes are the whole of `--cache-size` and `--memory`.
    pub settings: Settings,
    /// As when the user sets the TTL. Otherwise each open of a file that the plan has not vouched for asks the NAS.
    pub ttl_covers_all_files: bool,
    /// Idle cores on each node, for seed searches.
    pub search_cores: u32,
    /// Ignore the files and the learned orders that the recorded mount started with.
    pub cold: bool,
    /// How often to note each stream's sentence, besides once an epoch.
    pub explain_every: Option<Duration>,
}

impl Setup {
    pub fn with_cache(&self, disk_bytes: u64) -> Setup {
        Setup { settings: Settings { disk_bytes, ..self.settings.clone() }, ..self.clone() }
    }
}

/// Hears what the first node would have written in a trace.
pub type Tap<'a> = &'a mut dyn FnMut(Time, &Record);

struct Replay<'a> {
    job: &'a Job,
    policy: Policy,
    setup: &'a Setup,
    clock: Clock,
    loader: loader::Loader,
    nodes: Vec<node::Node<'a>>,
    link: link::Link,
    shared: Option<shared::Content>,
    is_frozen: bool,
    tally: tally::Tally,
    tap: Option<Tap<'a>>,
}

pub fn replay<'a>(job: &'a Job, policy: Policy, setup: &'a Setup, tap: Option<Tap<'a>>) -> Run {
    replay_with_progress(job, policy, setup, tap, |_| {})
}

/// `progress` is told now and then what share of the batches is done.
pub(crate) fn replay_with_progress<'a>(
    job: &'a Job,
    policy: Policy,
    setup: &'a Setup,
    tap: Option<Tap<'a>>,
    mut progress: impl FnMut(f64),
) -> Run {
    let batches = job.phases.last().map_or(1, |phase| phase.batches.end.max(1));
    let (is_mount, cache) = (policy == Policy::Foreread, &setup.shared_cache);
    let mut replay = Replay {
        job,
        policy,
        setup,
        clock: Clock::default(),
        loader: loader::Loader::default(),
        nodes: (0..job.nodes).map(|node| node::Node::new(job, policy.start(job, node, setup))).collect(),
        link: link::Link::new(setup, job),
        shared: (is_mount && cache.bytes > 0).then(|| shared::Content::new(cache, job)),
        is_frozen: is_mount && setup.frozen,
        tally: tally::Tally::new(job),
        tap,
    };
    replay.enter_phase();
    while replay.loader.phase < job.phases.len()
        && let Some(timer) = replay.clock.advance()
    {
        if matches!(timer, Timer::StepDone | Timer::OwnStepDone { .. } | Timer::Searched { .. }) {
            progress(replay.loader.next as f64 / batches as f64);
        }
        match timer {
            Timer::BeforePhase => replay.before_phase(),
            Timer::Scripted { event } => replay.scripted_is_due(event),
            Timer::FileUsed { worker } => replay.file_used(worker),
            Timer::OwnStepDone { worker } => replay.batch_ready(worker),
            Timer::StepDone => replay.step_done(),
            Timer::Opened { request } => replay.request_opened(request),
            Timer::ChunkSent { request } => replay.link.send_chunk(&mut replay.clock, request),
            Timer::Received { request } => replay.request_done(request),
            Timer::Searched { node, task } => replay.searched(node, task),
            Timer::Rested { node } => replay.rested(node),
            Timer::Wake { node } => replay.wake(node),
        }
    }
    replay.into_run()
}

/// The job on a source that costs nothing.
pub fn unhindered(job: &Job) -> Run {
    let nas = Nas { round_trip: Duration::ZERO, bandwidth: u64::MAX, concurrency: Some(u32::MAX) };
    let settings =
        Settings { disk_bytes: 0, memory_bytes: 0, metadata_ttl: None, tuning: Default::default() };
    replay(
        job,
        Policy::None,
        &Setup {
            nas,
            shared_cache: SharedCache::default(),
            frozen: false,
            settings,
            ttl_covers_all_files: false,
            search_cores: 0,
            cold: true,
            explain_every: None,
        },
        None,
    )
}

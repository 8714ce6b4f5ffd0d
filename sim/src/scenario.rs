//! A job together with what it runs against, which defaults to what its trace shows.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use foreread_predictor::{Settings, Tuning};
use foreread_proto::text::printable;
use foreread_proto::units::{format_size, parse_size};

use crate::nas::Observed;
use crate::recording::Recording;
use crate::{Description, Job, Policy, Run, Setup, SharedCache, Timing, counted, replay, shown};

/// The defaults of `foreread mount`.
const MEMORY: u64 = 256 << 20;
const METADATA_TTL: Duration = Duration::from_secs(60);
/// A training node's loaders keep most of its cores busy.
const SEARCH_CORES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheSize {
    Bytes(u64),
    /// Of the dataset, from 0 up.
    Share(f64),
}

impl CacheSize {
    pub fn bytes(self, job: &Job) -> u64 {
        match self {
            CacheSize::Bytes(bytes) => bytes,
            CacheSize::Share(share) => (job.dataset_bytes as f64 * share).round() as u64,
        }
    }
}

impl FromStr for CacheSize {
    type Err = String;

    fn from_str(text: &str) -> Result<CacheSize, String> {
        let size = match text.trim().strip_suffix('%') {
            Some(percent) => {
                let share = percent.trim().parse().ok().filter(|percent| (0.0..=1e6).contains(percent));
                share.map(|percent: f64| CacheSize::Share(percent / 100.0))
            }
            // A bare "0.1", or the "1" of "1,5G", was not meant as bytes.
            None => parse_size(text)
                .ok()
                .filter(|&bytes| bytes >= 4096 || text.trim() == "0")
                .map(CacheSize::Bytes),
        };
        size.ok_or_else(|| {
            format!("\"{}\" is not a cache size; write it like 200GiB or 10%", printable(text.as_bytes()))
        })
    }
}

pub struct Scenario {
    pub job: Job,
    pub setup: Setup,
    /// What the trace showed of the NAS. The rest of `setup.nas` is assumed.
    pub(crate) observed: Observed,
}

impl Scenario {
    pub fn load(trace: &Path, timing: &Timing) -> anyhow::Result<Scenario> {
        Scenario::from_recording(Recording::load(trace)?, timing).with_context(|| shown(trace))
    }

    pub(crate) fn from_recording(recording: Recording, timing: &Timing) -> anyhow::Result<Scenario> {
        let observed = Observed::in_recording(&recording);
        let mount = (!recording.imported).then(|| recording.header.clone());
        let mut scenario = Scenario::new(Job::from_recording(recording, timing)?, observed);
        if let Some(mount) = mount {
            let settings = &mut scenario.setup.settings;
            (settings.disk_bytes, settings.memory_bytes) = (mount.cache_bytes, mount.memory_bytes);
            settings.metadata_ttl = mount.metadata_ttl;
            scenario.setup.ttl_covers_all_files = mount.ttl_covers_all_files;
        }
        Ok(scenario)
    }

    pub fn generate(description: &Description, timing: &Timing) -> anyhow::Result<Scenario> {
        Ok(Scenario::new(description.generate(timing)?, Observed::default()))
    }

    fn new(job: Job, observed: Observed) -> Scenario {
        let settings = Settings {
            disk_bytes: CacheSize::Share(0.1).bytes(&job),
            memory_bytes: MEMORY,
            metadata_ttl: Some(METADATA_TTL),
            tuning: Tuning::default(),
        };
        let setup = Setup {
            nas: observed.or_default(),
            shared_cache: SharedCache::default(),
            frozen: false,
            settings,
            ttl_covers_all_files: false,
            search_cores: SEARCH_CORES,
            cold: false,
            explain_every: None,
        };
        Scenario { job, setup, observed }
    }

    pub fn run(&self, policy: Policy) -> Run {
        replay(&self.job, policy, &self.setup, None)
    }

    /// A few labelled lines that say what is simulated.
    pub(crate) fn describe(&self) -> Vec<(&'static str, String)> {
        let Scenario { job, setup, observed } = self;
        let (assumed, nas) = (observed.or_default(), &setup.nas);
        let assumptions = [
            (observed.round_trip.is_none() && nas.round_trip == assumed.round_trip, "--nas-round-trip"),
            (observed.bandwidth.is_none() && nas.bandwidth == assumed.bandwidth, "--nas-bandwidth"),
        ];
        let flags: Vec<&str> =
            assumptions.iter().filter(|(is_assumed, _)| *is_assumed).map(|&(_, flag)| flag).collect();
        let remark =
            if flags.is_empty() { String::new() } else { format!(" (assumed: {})", flags.join(", ")) };
        let mut facts = vec![
            (
                "Dataset",
                format!("{}, {}", counted(job.dataset_files, "file"), format_size(job.dataset_bytes)),
            ),
            ("Job", format!("{}; {}", counted(job.epochs.into(), "epoch"), job.summary)),
            ("NAS", format!("{nas}{remark}")),
            (
                "Sidecar",
                format!(
                    "{} of RAM, {} for searches{}",
                    format_size(setup.settings.memory_bytes),
                    counted(setup.search_cores.into(), "core"),
                    if setup.frozen { "; the dataset is frozen" } else { "" }
                ),
            ),
        ];
        if setup.shared_cache.bytes > 0 {
            let whole = format_size(SharedCache::size_for(job));
            facts.push(("Shared", format!("{}; {whole} holds the dataset", setup.shared_cache)));
        }
        facts
    }
}

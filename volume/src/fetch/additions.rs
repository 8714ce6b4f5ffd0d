//! Names in a frozen directory that the view lacks. They are never listed, but are found by name, as a job may have
//! made them. This module knows when there is no such name, so that a loader's probes stay cheap.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foreread_fuse_shim::{Call, Errno, Result};
use foreread_predictor::FileId;
use rustix::fs::OFlags;
use xxhash_rust::xxh3::xxh3_64;

use super::Resolver;
use super::dirs::{CONFIRMATION_LIFE, QUIET_DIRECTORY, misses_worth_a_listing};
use crate::clock::Tick;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Freshness, FrozenName, Source, VERSION_LOST};
use crate::version::Version;

/// In all directories, each of which counts as `DIR_WEIGHT` names.
const MAX_NAMES: usize = 1 << 21;
const DIR_WEIGHT: usize = 32;

/// What is known of a directory while it has one version on the source.
struct Survey {
    /// `None` if it has gone.
    version: Option<Version>,
    /// Hashes of the added names, once they are known.
    added: Option<HashSet<u64>>,
    misses: AtomicUsize,
}

pub struct Additions {
    resolver: &'static Resolver,
    /// By the directory's number in the view, with when the server last confirmed each.
    surveys: moka::sync::Cache<u32, (Tick, Arc<Survey>)>,
    confirmations: SingleFlight<u32, ()>,
}

/// The source may ignore case.
fn hash(name: &[u8]) -> u64 {
    xxh3_64(&name.to_ascii_lowercase())
}

impl Additions {
    pub fn new(resolver: &'static Resolver) -> Additions {
        let weight = |_: &u32, (_, survey): &(Tick, Arc<Survey>)| {
            (DIR_WEIGHT + survey.added.as_ref().map_or(0, HashSet::len)) as u32
        };
        let surveys = moka::sync::Cache::builder().max_capacity(MAX_NAMES as u64).weigher(weight).build();
        Additions { resolver, surveys, confirmations: SingleFlight::default() }
    }

    pub fn abandon_flights(&self) {
        self.confirmations.abandon();
    }

    /// Whether the source is known to lack a name that the view lacks. While a loader `is_probing`, the server's word
    /// on a quiet directory holds longer.
    pub fn lacks(
        &'static self,
        call: &Call,
        actor: &Actor,
        (dir, frozen): (FileId, FrozenName<'static>),
        name: &[u8],
        is_probing: bool,
    ) -> Result<bool> {
        let (resolver, number) = (self.resolver, frozen.entry.number);
        let holds = |(confirmed, survey): &(Tick, Arc<Survey>)| {
            let is_quiet = survey.version.is_some_and(|version| version.age() > QUIET_DIRECTORY);
            let life = if is_probing && is_quiet { QUIET_DIRECTORY } else { CONFIRMATION_LIFE };
            let life = life.min(resolver.clock.ttl.unwrap_or(Duration::MAX));
            resolver.clock.since(*confirmed) < life || resolver.client.health.hang().is_some()
        };
        let known = || self.surveys.get(&number).filter(holds).map(|(_, survey)| survey);
        let survey = match known() {
            Some(survey) => Some(survey),
            None => {
                call.may_wait()?;
                let _turn = self.confirmations.begin(number).map_err(|flight| flight.wait());
                known().or_else(|| self.confirm(actor, dir, frozen).ok())
            }
        };
        let Some(survey) = survey else { return Ok(false) };
        if let Some(added) = &survey.added {
            return Ok(!added.contains(&hash(name)));
        }
        call.may_wait()?;
        if survey.misses.fetch_add(1, Relaxed) == misses_worth_a_listing(frozen.entry.child_numbers().len()) {
            let actor = actor.ahead();
            resolver.background.spawn(move || _ = self.list(&actor, dir, frozen));
        }
        Ok(false)
    }

    /// Asks the server whether the directory has changed.
    fn confirm(&self, actor: &Actor, dir: FileId, frozen: FrozenName) -> Result<Arc<Survey>> {
        let (resolver, number) = (self.resolver, frozen.entry.number);
        let (now, stamp) = resolver
            .on_path(actor, (dir, None), |source, path| source.stat_path(path, Freshness::FromServer))?;
        let version = match now {
            Err(VERSION_LOST) => None,
            now => Some(Version::of(&now?)),
        };
        let known = self.surveys.get(&number).map(|(_, survey)| survey);
        let survey = known.filter(|known| known.version == version).unwrap_or_else(|| {
            let has_none =
                version.is_none_or(|version| frozen.entry.is_complete && frozen.has_version(version));
            Arc::new(Survey { version, added: has_none.then(HashSet::new), misses: 0.into() })
        });
        self.surveys.insert(number, (stamp.tick, survey.clone()));
        Ok(survey)
    }

    fn list(&self, actor: &Actor, dir: FileId, frozen: FrozenName) -> Result<()> {
        let list = |source: &dyn Source, path: &[u8]| {
            let fd = source.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
            let version = Version::of(&source.stat(&fd, Freshness::FromServer)?);
            // Until then, a further name could come and leave the stamps as they are.
            std::thread::sleep(version.time_to_settle());
            let mut added = HashSet::new();
            source.list(&fd, &mut |name, _| {
                added.extend(frozen.child(name).is_none().then(|| hash(name)));
                if added.len() > MAX_NAMES / 2 { Err(Errno::NOMEM) } else { Ok(()) }
            })?;
            Ok(Survey { version: Some(version), added: Some(added), misses: 0.into() })
        };
        let (survey, stamp) = self.resolver.on_node(actor, dir, list)?;
        self.surveys.insert(frozen.entry.number, (stamp.tick, Arc::new(survey)));
        Ok(())
    }
}

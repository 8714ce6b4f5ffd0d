//! Answers a loader that probes for an absent companion beside each sample, such as `a.npy` beside `a.jpg`.
//!
//! A directory at rest is surveyed once for the names with that extension. The survey then holds as a planned file's
//! check does, and is renewed while the probes go on.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foreread_fuse_shim::{Errno, Pool, Result};
use foreread_predictor::FileId;
use parking_lot::RwLock;
use rustix::fs::OFlags;
use xxhash_rust::xxh3::xxh3_64;

use crate::clock::Clock;
use crate::locator::Locator;
use crate::namespace::{Namespace, RequestStamp, is_apt_to_change};
use crate::source::{Actor, Freshness, Source, descriptor_share};
use crate::version::Version;

const MISSES_WORTH_A_SURVEY: u32 = 4;
const MAX_SAMPLE_EXTENSIONS: usize = 4;
/// In all surveys, each of which counts as `SURVEY_WEIGHT` names.
const MAX_NAMES: usize = 1 << 21;
const SURVEY_WEIGHT: usize = 32;
const MAX_SURVEYORS: usize = 32;

/// A directory, and the hash of an extension.
type Key = (FileId, u64);

struct Survey {
    version: Version,
    /// Hashes of the names that have the extension.
    present: Arc<HashSet<u64>>,
    stamp: RequestStamp,
    is_being_renewed: AtomicBool,
}

pub struct Absences {
    names: Arc<Namespace>,
    locator: Arc<Locator>,
    clock: Clock,
    /// Those of the files that were opened lately, the latest first.
    sample_extensions: RwLock<Vec<Box<[u8]>>>,
    misses: moka::sync::Cache<Key, u32>,
    surveys: moka::sync::Cache<Key, Arc<Survey>>,
    surveyors: Pool,
}

/// A name's stem, and its extension with the dot.
fn split(name: &[u8]) -> (&[u8], &[u8]) {
    name.split_at(name.iter().rposition(|&byte| byte == b'.').unwrap_or(name.len()))
}

/// The source may ignore case.
fn hash(name: &[u8]) -> u64 {
    xxh3_64(&name.to_ascii_lowercase())
}

impl Absences {
    pub fn new(names: Arc<Namespace>, locator: Arc<Locator>, clock: Clock) -> Absences {
        let weight = |_: &Key, survey: &Arc<Survey>| (SURVEY_WEIGHT + survey.present.len()) as u32;
        Absences {
            names,
            locator,
            clock,
            sample_extensions: RwLock::default(),
            misses: moka::sync::Cache::new((MAX_NAMES / SURVEY_WEIGHT) as u64),
            surveys: moka::sync::Cache::builder().max_capacity(MAX_NAMES as u64).weigher(weight).build(),
            surveyors: Pool::new("survey", MAX_SURVEYORS.min(descriptor_share() / 4)),
        }
    }

    pub fn note_opened(&self, path: &[u8]) {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        let (_, extension) = split(name);
        if !self.sample_extensions.read().iter().any(|known| **known == *extension) {
            let mut extensions = self.sample_extensions.write();
            extensions.insert(0, extension.into());
            extensions.truncate(MAX_SAMPLE_EXTENSIONS);
        }
    }

    /// Whether a name with the same stem `is_sample`.
    pub fn is_companion(&self, name: &[u8], is_sample: impl Fn(&[u8]) -> bool) -> bool {
        let (stem, own) = split(name);
        let extensions = self.sample_extensions.read();
        // A name beyond ASCII may match another spelling of itself.
        name.is_ascii()
            && !is_apt_to_change(name, std::iter::empty())
            && extensions.iter().any(|other| **other != *own && is_sample(&[stem, other].concat()))
    }

    /// Whether the directory is known to lack this companion.
    pub fn lacks(self: &Arc<Self>, actor: &Actor, dir: FileId, name: &[u8]) -> bool {
        let key = (dir, hash(split(name).1));
        let Some(survey) = self.surveys.get(&key) else { return false };
        let names = self.names.read();
        let is_same =
            names.is_fixed(dir) || names.attr(dir).is_some_and(|attr| Version::of(&attr) == survey.version);
        let holds =
            is_same && names.remaining(survey.stamp.tick).is_some() && names.still_holds(dir, &survey.stamp);
        let is_known = names.child(dir, name).is_some();
        drop(names);
        if holds && self.clock.is_ageing(survey.stamp.tick) && !survey.is_being_renewed.swap(true, Relaxed) {
            self.survey_soon(actor, key, |_| false);
        }
        holds && !is_known && !survey.present.contains(&hash(name))
    }

    /// The source lacked this companion. `adds_nothing` says of a version of the directory that it needs no listing,
    /// as it has no name that the caller would ask about.
    pub fn note_miss(
        self: &Arc<Self>,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
        adds_nothing: impl Fn(Version) -> bool + Send + 'static,
    ) {
        let key = (dir, hash(split(name).1));
        let count = self
            .misses
            .entry(key)
            .and_upsert_with(|before| before.map_or(1, |count| count.value().saturating_add(1)));
        if count.into_value() == MISSES_WORTH_A_SURVEY {
            self.survey_soon(actor, key, adds_nothing);
        }
    }

    fn survey_soon(
        self: &Arc<Self>,
        actor: &Actor,
        key: Key,
        adds_nothing: impl Fn(Version) -> bool + Send + 'static,
    ) {
        let (absences, actor) = (self.clone(), actor.ahead());
        self.surveyors.spawn(move || {
            match absences.survey(&actor, key, adds_nothing) {
                Ok(Some(survey)) => absences.surveys.insert(key, Arc::new(survey)),
                _ => absences.surveys.invalidate(&key),
            }
            absences.misses.invalidate(&key);
        });
    }

    /// `None` if the directory is not at rest.
    fn survey(
        &self,
        actor: &Actor,
        key @ (dir, extension): Key,
        adds_nothing: impl Fn(Version) -> bool,
    ) -> Result<Option<Survey>> {
        let earlier = self.surveys.get(&key);
        let look = |source: &dyn Source, path: &[u8]| {
            let opened = source.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
            let attr = source.stat(&opened, Freshness::FromServer)?;
            let version = Version::of(&attr);
            if !self.names.read().is_at_rest(dir, version) {
                return Ok(None);
            }
            if let Some(earlier) = earlier.as_ref().filter(|earlier| earlier.version == version) {
                return Ok(Some((attr, earlier.present.clone())));
            }
            let mut present = HashSet::new();
            if !adds_nothing(version) {
                source.list(&opened, &mut |name, _| {
                    if hash(split(name).1) == extension {
                        present.insert(hash(name));
                    }
                    if present.len() > MAX_NAMES / 2 { Err(Errno::NOMEM) } else { Ok(()) }
                })?;
            }
            Ok(Some((attr, Arc::new(present))))
        };
        let (Some((attr, present)), stamp) = self.locator.on_node(actor, dir, look)? else { return Ok(None) };
        self.names.write(|names| names.record(dir, &attr, &stamp))?;
        Ok(Some(Survey { version: Version::of(&attr), present, stamp, is_being_renewed: false.into() }))
    }
}

//! Which rows may answer in the source's place. By default only those of planned files at rest may, and the names of
//! the directories that lead to them.

use std::time::Duration;

use foreread_fuse_shim::{Attr, Nanos, Result};
use foreread_predictor::FileId;

use super::table::{FIXED, PLANNED};
use super::{RequestStamp, Table};
use crate::clock::{Tick, wall_time};
use crate::version::Version;

/// A file that has been left alone this long is at rest, whenever the job began.
const REST: Duration = Duration::from_secs(600);
/// A dataset that was made after the mount began must have been left alone this long.
const SHORT_REST: Duration = Duration::from_secs(2);
const MAX_LOCK_FILE: u64 = 4096;
const MAX_LOCK_AGE: Duration = Duration::from_secs(3600);

pub struct Trust {
    covers_all_files: bool,
    began: Nanos,
    /// No check from this time or before holds.
    voided: Tick,
    /// The same, for the plan's checks alone.
    plan_voided: Tick,
}

/// What holds for the files of one directory.
#[derive(Default)]
pub struct DirTrust {
    /// When the plan took the directory up. It stands for the start of the job.
    began: Option<Nanos>,
    /// The plan's checks from this time or before do not hold.
    voided: Tick,
    /// When a planned file here was last found changed.
    betrayed: Tick,
    /// When every user was found to have the right to search it.
    public: Tick,
}

impl Trust {
    pub fn new(covers_all_files: bool) -> Trust {
        Trust { covers_all_files, began: wall_time(), voided: Tick::NEVER, plan_voided: Tick::NEVER }
    }

    pub fn void_all_checks(&mut self, now: Tick) {
        self.voided = now;
    }
}

impl Table {
    pub fn trusts_all_files(&self) -> bool {
        self.trust.covers_all_files
    }

    /// Attributes that may be used without asking the source, and for how much longer.
    pub fn trusted_attr(&self, id: FileId) -> Option<(Attr, Duration)> {
        let (checked, attr) = (self.checked(id), self.attr(id)?);
        if self.is_fixed(id) {
            return Some((attr, self.clock.remaining(self.clock.tick()).unwrap_or_default()));
        }
        let is_covered = self.trust.covers_all_files || self.is_planned(id);
        if !is_covered || self.changes.under_another_name(&attr, id, checked) {
            return None;
        }
        Some((attr, self.remaining(checked)?))
    }

    /// Whether the row is trusted only because the plan has checked it.
    pub fn rests_on_plan(&self, id: FileId) -> bool {
        !self.trust.covers_all_files && !self.is_fixed(id)
    }

    fn is_planned(&self, id: FileId) -> bool {
        let dir = self.parent(id).filter(|_| !self.is_dir(id)).and_then(|dir| self.dir(dir));
        let voided = dir.map_or(Tick::NEVER, |dir| dir.trust.voided).max(self.trust.plan_voided);
        self.has_flag(id, PLANNED) && self.checked(id) > voided
    }

    pub fn is_fixed(&self, id: FileId) -> bool {
        self.has_flag(id, FIXED)
    }

    /// How much longer a check made at `checked` holds.
    pub fn remaining(&self, checked: Tick) -> Option<Duration> {
        self.clock.remaining(checked).filter(|_| checked > self.trust.voided)
    }

    /// Whether the row should be checked again, ahead of need.
    pub fn is_ageing(&self, id: FileId) -> bool {
        !self.is_fixed(id) && (self.trusted_attr(id).is_none() || self.clock.is_ageing(self.checked(id)))
    }

    /// Whether a file in `dir`, or `dir` itself, has been left alone since before the job began, or for a long time.
    pub fn is_at_rest(&self, dir: FileId, version: Version) -> bool {
        let began = self.dir(dir).and_then(|dir| dir.trust.began);
        let precedes_job = began.is_some_and(|began| version.ctime < began) && version.age() > SHORT_REST;
        version.is_settled() && (version.ctime < self.trust.began || precedes_job || version.age() > REST)
    }

    /// Whether machines may be using the name as a lock, by making and removing it.
    pub fn may_be_a_lock(&self, id: FileId) -> bool {
        let Some((attr, dir)) = self.attr(id).zip(self.parent(id)) else { return false };
        let version = Version::of(&attr);
        let is_empty = if self.is_dir(id) { self.dir(id).is_none() } else { attr.size == 0 };
        self.is_young_and_small(id) && (is_empty || (self.is_idle(id) && !self.is_at_rest(dir, version)))
    }

    pub fn is_young_and_small(&self, id: FileId) -> bool {
        let is_small = |attr: &Attr| self.is_dir(id) || attr.size <= MAX_LOCK_FILE;
        self.attr(id).is_some_and(|attr| is_small(&attr) && Version::of(&attr).age() < MAX_LOCK_AGE)
            && !self.is_fixed(id)
    }

    /// The plan vouches for a file, a link or a directory that was recorded by the request with this stamp.
    pub fn mark_planned(&mut self, id: FileId, stamp: &RequestStamp) {
        let Some(attr) = self.attr(id).filter(|_| self.rests_on_plan(id) && self.still_holds(id, stamp))
        else {
            return;
        };
        if let Some(dir) = self.parent(id).filter(|_| !self.is_dir(id)) {
            let trust = &mut self.note_use(dir).trust;
            trust.began.get_or_insert_with(wall_time);
            let betrayed = trust.betrayed;
            if self.clock.since(betrayed) < REST || !self.is_at_rest(dir, Version::of(&attr)) {
                return;
            }
        }
        self.set_checked(id, stamp.tick, PLANNED);
    }

    /// Takes attributes that will never change.
    pub fn record_fixed(&mut self, id: FileId, attr: &Attr) -> Result<()> {
        let stamp = self.stamp();
        self.record(id, attr, &stamp)?;
        if self.attr(id).as_ref() == Some(attr) {
            self.set_checked(id, stamp.tick, FIXED);
        }
        Ok(())
    }

    /// Something in the directory has been written, so the plan must check its files again.
    pub fn end_trust_in(&mut self, dir: FileId) {
        let now = self.clock.tick();
        if let Some(dir) = self.dirs.get_mut(&dir) {
            dir.trust.voided = now;
            dir.trust.began = None;
        }
    }

    /// Someone else has changed or removed `id`.
    pub(super) fn note_change_seen(&mut self, id: FileId) {
        if self.is_dir(id) {
            self.end_trust_in(id);
            self.dirs.get_mut(&id).into_iter().for_each(|dir| dir.trust.public = Tick::NEVER);
        } else if let Some(dir) = self.parent(id) {
            self.end_trust_in(dir);
            // The dataset is not at rest after all, and its other directories may not be either.
            if self.has_flag(id, PLANNED) {
                let now = self.clock.tick();
                self.note_use(dir).trust.betrayed = now;
                self.trust.plan_voided = now;
            }
        }
    }

    /// For how much longer every user may search `dir`, as far as that is known.
    pub fn public_for(&self, dir: FileId) -> Option<Duration> {
        let (_, trusted_for) = self.trusted_attr(dir)?;
        Some(self.remaining(self.dir(dir)?.trust.public)?.min(trusted_for))
    }

    /// It holds for one TTL, or until the directory's ctime moves from that of `attr`.
    pub fn set_public(&mut self, dir: FileId, attr: &Attr, checked: Tick) {
        if self.attr(dir).is_some_and(|known| known.ctime == attr.ctime) {
            self.note_use(dir).trust.public = checked;
        }
    }
}

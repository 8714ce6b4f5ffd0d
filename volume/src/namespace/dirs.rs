//! Listings, and what else is kept for each directory.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Errno, Error, Result};
use foreread_predictor::{Event, FileId, ListedEntry};

use super::trust::DirTrust;
use super::{NAMES_IN_A_SLICE, Namespace, RequestStamp, Subject, Table};
use crate::clock::Tick;
use crate::version::Version;

#[derive(Default)]
pub(super) struct Dir {
    pub used: Tick,
    pub trust: DirTrust,
    /// Each reader in the middle of a listing holds one.
    pub readers: Arc<()>,
    ids: Option<Arc<[FileId]>>,
    /// When the source gave `ids`. `NEVER` if the directory may have changed since.
    listed: Tick,
}

/// A directory's names in the source's order. Some may have been removed since, but no trim drops them.
#[derive(Clone)]
pub struct Listing {
    pub ids: Arc<[FileId]>,
    _reader: Arc<()>,
}

impl Table {
    pub(super) fn dir(&self, dir: FileId) -> Option<&Dir> {
        self.dirs.get(&dir)
    }

    pub(super) fn note_use(&mut self, dir: FileId) -> &mut Dir {
        let used = self.clock.tick();
        let dir = self.dirs.entry(dir).or_default();
        dir.used = used;
        dir
    }

    /// Whether no use of the directory has been noted for a second.
    pub fn is_idle(&self, dir: FileId) -> bool {
        self.dir(dir).is_none_or(|dir| self.clock.since(dir.used) > Duration::from_secs(1))
    }

    pub fn latest_listing(&self, dir: FileId) -> Option<Listing> {
        let dir = self.dir(dir)?;
        Some(Listing { ids: dir.ids.clone()?, _reader: dir.readers.clone() })
    }

    /// The listing and its age, if it is within the TTL and the directory is not known to have changed.
    pub fn unchanged_listing(&self, dir: FileId) -> Option<(Listing, Duration)> {
        let listed = self.dir(dir)?.listed;
        self.remaining(listed)?;
        Some((self.latest_listing(dir)?, self.clock.since(listed)))
    }

    pub fn invalidate_listing(&mut self, dir: FileId) {
        self.dirs.get_mut(&dir).into_iter().for_each(|dir| dir.listed = Tick::NEVER);
    }

    /// Gives a listed entry its id, unless the mount has removed it since the listing was asked for.
    fn merge_entry(&mut self, dir: FileId, entry: &mut ListedEntry, stamp: &RequestStamp) -> Result<()> {
        let is_raced = self.has_changed(Subject::name(dir, &entry.name), stamp);
        entry.id = match self.child(dir, &entry.name) {
            Some(id) if is_raced || self.kind(id) == Some(entry.kind) => id,
            None if is_raced => return Ok(()),
            _ if !self.is_dir(dir) => return Err(Error::because(Errno::STALE, "the directory has gone")),
            other_kind => {
                other_kind.into_iter().for_each(|id| self.remove_external(id));
                self.insert(dir, &entry.name, entry.kind)?
            }
        };
        Ok(())
    }
}

impl Namespace {
    /// Takes the `entries` that the source gave for a directory with the attributes `attr`.
    pub fn merge_listing(
        &self,
        dir: FileId,
        attr: &Attr,
        stamp: &RequestStamp,
        mut entries: Vec<ListedEntry>,
    ) -> Result<Listing> {
        let (reader, before) = self.write(|table| {
            table.record(dir, attr, stamp)?;
            let state = table.note_use(dir);
            Result::Ok((state.readers.clone(), state.ids.clone()))
        })?;
        for slice in entries.chunks_mut(NAMES_IN_A_SLICE) {
            self.write(|table| slice.iter_mut().try_for_each(|entry| table.merge_entry(dir, entry, stamp)))?;
        }
        entries.retain(|entry| entry.id != FileId::ROOT);
        let ids: Arc<[FileId]> = entries.iter().map(|entry| entry.id).collect();
        let is_news = before.as_ref() != Some(&ids);
        if let Some(before) = before.filter(|_| is_news) {
            self.remove_unlisted(dir, &before, &ids, stamp);
        }
        self.write(|table| {
            let version = Version::of(attr);
            let is_same = table.attr(dir).is_some_and(|known| Version::of(&known) == version);
            let is_current = is_same && table.still_holds(dir, stamp);
            if is_news {
                if !is_current {
                    entries.retain(|entry| table.child(dir, &entry.name) == Some(entry.id));
                }
                table.tell(Event::Listing { dir, entries });
            }
            let was_settled = version.was_settled(table.clock.since(stamp.tick));
            let state = table.note_use(dir);
            state.ids = Some(ids.clone());
            state.listed = if is_current && was_settled { stamp.tick } else { Tick::NEVER };
        });
        Ok(Listing { ids, _reader: reader })
    }

    /// Removes the names that an earlier listing had and the latest lacks, unless the mount has just made them.
    fn remove_unlisted(&self, dir: FileId, before: &[FileId], now: &[FileId], stamp: &RequestStamp) {
        let kept: HashSet<FileId> = now.iter().copied().collect();
        let gone: Vec<FileId> = before.iter().copied().filter(|id| !kept.contains(id)).collect();
        for slice in gone.chunks(NAMES_IN_A_SLICE) {
            self.write(|table| {
                for &id in slice {
                    if table.parent(id) == Some(dir) && !table.has_changed(table.subject_of_name(id), stamp) {
                        table.remove_external(id);
                    }
                }
            });
        }
    }
}

//! Listings, and what they say of the names that they lack.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Errno, Result};
use foreread_predictor::{Event, FileId, ListedEntry};

use super::{Effects, NAMES_IN_A_SLICE, Namespace, RequestStamp, Subject, Table};
use crate::clock::Tick;
use crate::version::Version;

/// NAS boxes and file systems leave these out of listings, but let them be opened.
const HIDDEN_NAMES: [&[u8]; 6] =
    [b"~snapshot", b"#snapshot", b"#recycle", b"@recently-snapshot", b"@gmt-", b"@eadir"];
/// How many listed names are searched for one with a letter, to probe for case with.
const CASE_CANDIDATES: usize = 64;

#[derive(Default)]
pub struct Dir {
    pub used: Tick,
    /// `None` until a probe has told.
    pub ignores_case: Option<bool>,
    /// Lookups that asked the source for a missing name since the last listing.
    pub misses: usize,
    /// A loader looks for absent names here.
    pub is_probed: bool,
    ids: Option<Arc<[FileId]>>,
    listed: Tick,
    /// False if the directory could have changed since the listing and kept its stamps.
    is_settled: bool,
    /// When the server itself last gave the directory's attributes.
    confirmed: Tick,
    pub(super) readers: Arc<()>,
}

/// A directory's names in the source's order. Some may have been removed since, but no trim drops them.
#[derive(Clone)]
pub struct Listing {
    pub ids: Arc<[FileId]>,
    _reader: Arc<()>,
}

pub enum Absence {
    Certain,
    /// Certain, unless the source ignores case. It does if it has this name, which its listing lacks.
    UnlessFound(Vec<u8>),
    Unknown,
}

/// `.snapshot`, `.zfs`, `.snap`, `.ckpt`, `.lustre` and their like are too many to list, so every dot name
/// counts. A name beyond ASCII may match another spelling of itself.
pub fn may_be_unlisted(name: &[u8]) -> bool {
    let starts_with =
        |hidden: &&[u8]| name.get(..hidden.len()).is_some_and(|n| n.eq_ignore_ascii_case(hidden));
    let is_apple_double = name.starts_with(b"._");
    (name.starts_with(b".") && !is_apple_double) || !name.is_ascii() || HIDDEN_NAMES.iter().any(starts_with)
}

impl Table {
    pub fn dir(&self, dir: FileId) -> Option<&Dir> {
        self.dirs.get(&dir)
    }

    pub fn dir_mut(&mut self, dir: FileId) -> &mut Dir {
        let used = self.clock.tick();
        let dir = self.dirs.entry(dir).or_default();
        dir.used = used;
        dir
    }

    /// Whether a trim would take the directory for idle, though it is in use now.
    pub fn is_use_unnoted(&self, dir: FileId) -> bool {
        self.dir(dir).is_none_or(|dir| self.clock.since(dir.used) > Duration::from_secs(1))
    }

    pub fn latest_listing(&self, dir: FileId) -> Option<Listing> {
        let dir = self.dir(dir)?;
        Some(Listing { ids: dir.ids.clone()?, _reader: dir.readers.clone() })
    }

    /// The listing, if it is within its TTL and the directory is not known to have changed.
    pub fn fresh_listing(&self, dir: FileId) -> Option<Listing> {
        self.remaining(self.dir(dir)?.listed).and_then(|_| self.latest_listing(dir))
    }

    pub fn is_listing_ageing(&self, dir: FileId) -> bool {
        self.dir(dir)
            .is_none_or(|dir| self.remaining(dir.listed).is_none() || self.clock.is_ageing(dir.listed))
    }

    /// How long ago the server confirmed what the table knows of the directory.
    pub fn confirmed_ago(&self, dir: FileId) -> Duration {
        let confirmed = self.dir(dir).filter(|_| self.fresh_attr(dir).is_some()).map(|dir| dir.confirmed);
        self.clock.since(confirmed.unwrap_or(Tick::NEVER))
    }

    /// Takes the directory's attributes as its server gave them.
    pub fn confirm_dir(&mut self, dir: FileId, attr: &Attr, stamp: &RequestStamp) -> Result<()> {
        self.record(dir, attr, stamp)?;
        let dir = self.dir_mut(dir);
        dir.confirmed = stamp.tick;
        if !dir.is_settled {
            dir.listed = Tick::NEVER;
        }
        Ok(())
    }

    pub fn invalidate_listing(&mut self, dir: FileId) {
        self.dirs.get_mut(&dir).into_iter().for_each(|dir| dir.listed = Tick::NEVER);
    }

    /// What the listing says of a name that the table lacks.
    pub fn absence(&self, dir: FileId, name: &[u8]) -> Absence {
        let Some(listing) = self.fresh_listing(dir).filter(|_| !may_be_unlisted(name)) else {
            return Absence::Unknown;
        };
        match self.dir(dir).and_then(|dir| dir.ignores_case) {
            Some(true) => Absence::Unknown,
            Some(false) => Absence::Certain,
            None => {
                let swap = |&byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { byte };
                let listed =
                    listing.ids.iter().take(CASE_CANDIDATES).filter(|&&id| self.parent(id) == Some(dir));
                let mut swapped = listed.map(|&id| self.name(id).iter().map(swap).collect::<Vec<u8>>());
                match swapped.find(|name| self.child(dir, name).is_none()) {
                    Some(probe) => Absence::UnlessFound(probe),
                    None if listing.ids.len() <= CASE_CANDIDATES => Absence::Certain,
                    None => Absence::Unknown,
                }
            }
        }
    }

    /// Gives a listed entry its id, unless the mount has removed it since the listing was asked for.
    fn merge_entry(&mut self, dir: FileId, entry: &mut ListedEntry, stamp: &RequestStamp) -> Result<()> {
        let is_raced = self.has_changed(Subject::name(dir, &entry.name), stamp);
        entry.id = match self.child(dir, &entry.name) {
            Some(id) if is_raced || self.kind(id) == Some(entry.kind) => id,
            None if is_raced => return Ok(()),
            _ if !self.is_dir(dir) => return Err(Errno::STALE.into()),
            other_kind => {
                other_kind.into_iter().for_each(|id| self.vanish(id));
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
        (dir, attr, stamp): (FileId, &Attr, &RequestStamp),
        mut entries: Vec<ListedEntry>,
        apply: impl Fn(Effects),
    ) -> Result<Listing> {
        let write = |change: &mut dyn FnMut(&mut Table) -> Result<()>| {
            let (result, effects) = self.write(change);
            apply(effects);
            result
        };
        let (mut reader, mut before) = (Arc::default(), None);
        write(&mut |table| {
            table.confirm_dir(dir, attr, stamp)?;
            (reader, before) = (table.dir_mut(dir).readers.clone(), table.dir_mut(dir).ids.clone());
            Ok(())
        })?;
        for slice in entries.chunks_mut(NAMES_IN_A_SLICE) {
            write(&mut |table| slice.iter_mut().try_for_each(|entry| table.merge_entry(dir, entry, stamp)))?;
        }
        entries.retain(|entry| entry.id != FileId::ROOT);
        let ids: Arc<[FileId]> = entries.iter().map(|entry| entry.id).collect();
        let is_news = before.as_ref() != Some(&ids);
        if let Some(before) = before.filter(|_| is_news) {
            let kept: HashSet<FileId> = ids.iter().copied().collect();
            let gone: Vec<FileId> = before.iter().copied().filter(|id| !kept.contains(id)).collect();
            for slice in gone.chunks(NAMES_IN_A_SLICE) {
                write(&mut |table| {
                    for &id in slice {
                        if table.parent(id) == Some(dir)
                            && !table.has_changed(table.subject_of_name(id), stamp)
                        {
                            table.vanish(id);
                        }
                    }
                    Ok(())
                })?;
            }
        }
        let mut news = is_news.then_some(entries);
        write(&mut |table| {
            let is_same = |known: Attr| Version::of(&known) == Version::of(attr);
            let is_current = table.still_holds(dir, stamp) && table.attr(dir).is_some_and(is_same);
            if let Some(mut entries) = news.take() {
                if !is_current {
                    entries.retain(|entry| table.child(dir, &entry.name) == Some(entry.id));
                }
                table.tell(Event::Listing { dir, entries });
            }
            let is_settled =
                Version::of(attr).age() > Version::of(attr).stamp_step() + table.clock.since(stamp.tick);
            let state = table.dir_mut(dir);
            (state.ids, state.is_settled, state.misses) = (Some(ids.clone()), is_settled, 0);
            state.listed = if is_current { stamp.tick } else { Tick::NEVER };
            Ok(())
        })?;
        Ok(Listing { ids, _reader: reader })
    }
}

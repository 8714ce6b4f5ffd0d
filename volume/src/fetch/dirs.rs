//! Finds names and lists directories.
//!
//! A name that the table lacks is asked of the source, as another machine may just have made it. A loader that
//! probes for an absent `.npy` beside each sample would pay a round trip each time. So once many names with one
//! extension were missing, memory answers for those, as long as the server says that their directory is unchanged.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foreread_fuse_shim::{Attr, Call, Errno, Error, FileType, Pool, Result};
use foreread_predictor::{FileId, Kind, ListedEntry};
use rustix::fs::OFlags;
use xxhash_rust::xxh3::xxh3_64;

use super::additions::Additions;
use super::{Resolver, Watcher, is_gone};
use crate::handles::{SourceFile, descriptor_share};
use crate::namespace::{Absence, Listing, Subject, kind_of, may_be_unlisted};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Freshness, FrozenName, Source, Traffic, is_failure};
use crate::version::Version;

/// How long the server's word on a directory holds for a loader or a walker.
pub const CONFIRMATION_LIFE: Duration = Duration::from_secs(1);
/// An NFS client trusts a directory that has been unchanged for a while this long (`acdirmax`).
pub const QUIET_DIRECTORY: Duration = Duration::from_secs(60);
/// After this many different missing names, probes for their extension are routine.
const MISSES_OF_A_ROUTINE: u32 = 12;
/// A directory is listed after this many misses, and one more for each round trip that its last listing took.
const MISSES_WORTH_A_LISTING: usize = 16;
const ENTRIES_PER_ROUND_TRIP: usize = 200;
const MAX_MISSING: u64 = 1 << 17;
const MAX_EXTENSIONS: u64 = 1 << 10;

pub struct Dirs {
    resolver: &'static Resolver,
    watcher: &'static Watcher,
    additions: Additions,
    listings: SingleFlight<FileId, ()>,
    confirmations: SingleFlight<FileId, ()>,
    confirmers: Pool,
    /// Names that the source lacked, with the version that their directory had.
    missing: moka::sync::Cache<Subject, Option<Version>>,
    misses_by_extension: moka::sync::Cache<u64, u32>,
    /// When the latest routine probe came, in milliseconds of the clock.
    probed: AtomicU64,
}

fn extension_key(name: &[u8]) -> u64 {
    xxh3_64(name.iter().rposition(|&byte| byte == b'.').map_or(b"", |dot| &name[dot..]))
}

pub fn misses_worth_a_listing(entries: usize) -> usize {
    MISSES_WORTH_A_LISTING + entries / ENTRIES_PER_ROUND_TRIP
}

impl Dirs {
    pub fn new(resolver: &'static Resolver, watcher: &'static Watcher) -> Dirs {
        let (listings, confirmations, probed) = Default::default();
        let (missing, misses_by_extension) =
            (moka::sync::Cache::new(MAX_MISSING), moka::sync::Cache::new(MAX_EXTENSIONS));
        let confirmers = Pool::new("confirm", descriptor_share());
        Dirs {
            resolver,
            watcher,
            additions: Additions::new(resolver),
            listings,
            confirmations,
            confirmers,
            missing,
            misses_by_extension,
            probed,
        }
    }

    pub fn abandon_flights(&self) {
        self.additions.abandon_flights();
        self.listings.abandon();
        self.confirmations.abandon();
    }

    /// `None` if there is no such name.
    pub fn find(
        &'static self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
    ) -> Result<Option<(FileId, Attr)>> {
        let names = self.resolver.names.read();
        let known = names.child(dir, name).map(|id| (id, names.fresh_attr(id)));
        drop(names);
        if let Some((id, Some((attr, _)))) = known {
            return Ok(Some((id, attr)));
        }
        let frozen_dir = self.resolver.frozen(dir);
        if let Some(frozen) = frozen_dir.and_then(|dir| dir.child(name)) {
            return self.add_frozen(dir, name, frozen).map(Some);
        }
        let is_absent = known.is_none()
            && match frozen_dir {
                Some(frozen) => self.was_not_added(call, actor, (dir, frozen), name)?,
                None => self.is_known_absent(call, actor, dir, name)?,
            };
        if is_absent {
            return Ok(None);
        }
        call.may_wait()?;
        match self.find_on_source(actor, dir, name) {
            Err(Error::Os(errno))
                if is_failure(errno)
                    && errno != Errno::STALE
                    && known.is_none()
                    && self.is_remembered_absent(dir, name) =>
            {
                Ok(None)
            }
            found => found,
        }
    }

    fn add_frozen(&self, dir: FileId, name: &[u8], frozen: FrozenName) -> Result<(FileId, Attr)> {
        let resolver = self.resolver;
        loop {
            let id = resolver.write(|names| names.add(dir, name, kind_of(frozen.entry.file_type())))?;
            // It fails only if a trim has dropped the name in between.
            if let Ok(attr) = resolver.record_frozen(id, frozen) {
                resolver.trim_if_due();
                return Ok((id, attr));
            }
        }
    }

    /// As `is_known_absent`, in a frozen directory, whose listing says nothing of what the source holds now.
    fn was_not_added(
        &'static self,
        call: &Call,
        actor: &Actor,
        dir: (FileId, FrozenName<'static>),
        name: &[u8],
    ) -> Result<bool> {
        if self.resolver.client.health.hang().is_some() && self.is_remembered_absent(dir.0, name) {
            return Ok(true);
        }
        let is_probe = self.is_routine(name)
            && !may_be_unlisted(name)
            && self.resolver.clock.ttl != Some(Duration::ZERO);
        Ok(is_probe && self.additions.lacks(call, actor, dir, name, self.note_probe())?)
    }

    fn is_routine(&self, name: &[u8]) -> bool {
        self.misses_by_extension.get(&extension_key(name)) >= Some(MISSES_OF_A_ROUTINE)
    }

    /// Whether this routine probe follows closely on another.
    fn note_probe(&self) -> bool {
        let now = self.resolver.clock.now().as_millis() as u64;
        now.saturating_sub(self.probed.swap(now, Relaxed)) < CONFIRMATION_LIFE.as_millis() as u64
    }

    /// As `find`, but it trusts a name that the table has, however old: each use of it asks the source.
    pub fn child(&'static self, call: &Call, actor: &Actor, dir: FileId, name: &[u8]) -> Result<FileId> {
        let known = self.resolver.names.read().child(dir, name);
        known.map_or_else(|| Ok(self.find(call, actor, dir, name)?.ok_or(Errno::NOENT)?.0), Ok)
    }

    fn is_remembered_absent(&self, dir: FileId, name: &[u8]) -> bool {
        let names = self.resolver.names.read();
        let (absence, attr) = (names.absence(dir, name), names.fresh_attr(dir));
        drop(names);
        matches!(absence, Absence::Certain)
            || attr.is_some_and(|(attr, _)| {
                self.missing.get(&Subject::name(dir, name)) == Some(Some(Version::of(&attr)))
            })
    }

    fn is_known_absent(&'static self, call: &Call, actor: &Actor, dir: FileId, name: &[u8]) -> Result<bool> {
        let resolver = self.resolver;
        let needs_no_source = resolver.clock.ttl.is_none() || resolver.client.health.hang().is_some();
        if !self.is_routine(name) && !needs_no_source {
            return Ok(false);
        }
        let absence = resolver.names.read().absence(dir, name);
        if let Absence::UnlessFound(probe) = absence
            && resolver.client.health.hang().is_none()
        {
            call.may_wait()?;
            self.probe_case(actor, dir, &probe)?;
        }
        if !self.is_remembered_absent(dir, name) {
            return Ok(false);
        }
        if !needs_no_source && !self.is_confirmed_for_probes(actor, dir) {
            call.may_wait()?;
            let _ = self.confirm(actor, dir);
            resolver.write(|names| names.dir_mut(dir).is_probed = true);
        }
        self.list_if_misses_add_up(actor, dir);
        Ok(self.is_remembered_absent(dir, name))
    }

    /// It also has the directory confirmed ahead of the next probe.
    fn is_confirmed_for_probes(&'static self, actor: &Actor, dir: FileId) -> bool {
        let is_probing = self.note_probe();
        let names = self.resolver.names.read();
        let is_quiet = names.attr(dir).is_some_and(|attr| Version::of(&attr).age() > QUIET_DIRECTORY);
        // A dataset of a thousand directories gets to each of them only now and then.
        let is_patient = is_probing && is_quiet && names.dir(dir).is_some_and(|dir| dir.is_probed);
        let (ago, life) =
            (names.confirmed_ago(dir), if is_patient { QUIET_DIRECTORY } else { CONFIRMATION_LIFE });
        drop(names);
        if (life / 2..life).contains(&ago)
            && let Ok(turn) = self.confirmations.begin(dir)
        {
            let actor = actor.ahead();
            self.confirmers.spawn(move || drop((self.confirm(&actor, dir), turn)));
        }
        ago < life
    }

    /// Asks the server itself whether the directory has changed.
    pub fn confirm(&self, actor: &Actor, dir: FileId) -> Result<()> {
        if let Some(renewed) = self.resolver.renew_frozen(dir) {
            return renewed.map(drop);
        }
        let (attr, stamp) = self
            .resolver
            .on_node(actor, dir, |source, path| source.stat_path(path, Freshness::FromServer))?;
        self.resolver.write(|names| names.confirm_dir(dir, &attr, &stamp))
    }

    /// Learns whether the directory ignores case, from a name that differs only so from one in its listing.
    fn probe_case(&self, actor: &Actor, dir: FileId, probe: &[u8]) -> Result<()> {
        let (found, _) = self
            .resolver
            .on_path(actor, (dir, Some(probe)), |source, path| source.open(path, OFlags::PATH))?;
        if matches!(found, Ok(_) | Err(Errno::NOENT)) {
            self.resolver.write(|names| names.dir_mut(dir).ignores_case = Some(found.is_ok()));
        }
        Ok(())
    }

    fn find_on_source(
        &'static self,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
    ) -> Result<Option<(FileId, Attr)>> {
        let (resolver, subject) = (self.resolver, Subject::name(dir, name));
        self.watcher.watch(actor, dir);
        let dir_version =
            resolver.names.read().attr(dir).map(|attr| Version::of(&attr)).filter(Version::is_settled);
        loop {
            let (answer, stamp) = resolver.on_path(actor, (dir, Some(name)), |source, path| {
                source.stat_path(path, Freshness::AsShown)
            })?;
            // A frozen directory stays, even where the source has something else in its place.
            let is_frozen = resolver.frozen(dir).is_some();
            let answer =
                answer.map_err(|errno| if is_frozen && is_gone(errno) { Errno::NOENT } else { errno });
            // The outer `None` means that the mount has changed the name since.
            let found = resolver.write(|names| match answer {
                _ if names.has_changed(subject, &stamp) => Ok(None),
                Ok(attr) => names
                    .add(dir, name, kind_of(FileType::from_raw_mode(attr.mode)))
                    .map(|id| Some(Some((id, attr)))),
                Err(Errno::NOENT) => {
                    names.child(dir, name).into_iter().for_each(|id| names.vanish(id));
                    Ok(Some(None))
                }
                Err(errno) if is_gone(errno) => {
                    names.invalidate_ancestry(dir);
                    Err(Errno::STALE.into())
                }
                Err(errno) => Err(errno.into()),
            })?;
            resolver.trim_if_due();
            match found {
                Some(Some((id, attr))) if resolver.record(id, &attr, &stamp).is_ok() => {
                    return Ok(Some((id, attr)));
                }
                Some(None) => break,
                _ => {}
            }
        }
        if !self.missing.contains_key(&subject) {
            let count = |misses: Option<moka::Entry<u64, u32>>| {
                misses.map_or(1, |misses| misses.value().saturating_add(1))
            };
            self.misses_by_extension.entry(extension_key(name)).and_upsert_with(count);
        }
        self.missing.insert(subject, dir_version);
        if resolver.frozen(dir).is_none() {
            self.list_if_misses_add_up(actor, dir);
        }
        Ok(None)
    }

    /// One listing answers for all the names that a directory lacks.
    fn list_if_misses_add_up(&'static self, actor: &Actor, dir: FileId) {
        let resolver = self.resolver;
        if resolver.clock.ttl == Some(Duration::ZERO) || !resolver.names.read().is_listing_ageing(dir) {
            return;
        }
        let is_due = resolver.write(|names| {
            let entries = names.latest_listing(dir).map_or(0, |listing| listing.ids.len());
            let misses = &mut names.dir_mut(dir).misses;
            *misses = (*misses + 1) % misses_worth_a_listing(entries);
            *misses == 0
        });
        if is_due && !self.listings.contains(dir) {
            let actor = actor.ahead();
            resolver.background.spawn(move || drop(self.list(&actor, dir)));
        }
    }

    /// The directory's names, as they were within the TTL.
    pub fn listing(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<Listing> {
        let fresh = self.resolver.names.read().fresh_listing(dir);
        fresh.map_or_else(|| call.may_wait().and_then(|()| self.list(actor, dir)), Ok)
    }

    /// As `listing`, once the server has confirmed it within `life`. A server that hangs is not waited for.
    pub fn confirmed_listing(
        &'static self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        life: Duration,
    ) -> Result<Listing> {
        let names = self.resolver.names.read();
        let is_due = names.fresh_listing(dir).is_some() && names.confirmed_ago(dir) >= life;
        drop(names);
        let is_due = is_due && self.resolver.frozen(dir).is_none();
        if is_due && self.resolver.clock.ttl.is_some() && self.resolver.client.health.hang().is_none() {
            call.may_wait()?;
            let ((confirming, confirmed), actor) = (std::sync::mpsc::sync_channel::<()>(0), actor.clone());
            self.confirmers.spawn(move || drop((self.confirm(&actor, dir), confirming)));
            let _ = confirmed.recv_timeout(CONFIRMATION_LIFE);
        }
        self.listing(call, actor, dir)
    }

    /// Asks the source, unless a listing in flight gives the answer.
    pub fn list(&self, actor: &Actor, dir: FileId) -> Result<Listing> {
        let (resolver, _turn) = (self.resolver, self.listings.take_turn(dir));
        let names = resolver.names.read();
        if let Some(listing) = names.fresh_listing(dir).filter(|_| !names.is_listing_ageing(dir)) {
            return Ok(listing);
        }
        drop(names);
        if let Some(frozen) = resolver.frozen(dir) {
            return self.list_frozen(dir, frozen);
        }
        self.watcher.watch(actor, dir);
        let open = |source: &dyn Source, path: &[u8]| {
            let fd = source.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
            Ok((source.stat(&fd, Freshness::FromServer)?, SourceFile::untracked(fd, path)))
        };
        let ((attr, opened), stamp) = resolver.on_node(actor, dir, open)?;
        let mut entries = Vec::new();
        let mut take = |name: &[u8], file_type| {
            entries.push(ListedEntry { id: FileId::ROOT, name: name.into(), kind: kind_of(file_type) });
            if entries.len() > resolver.names.limit { Err(Errno::NOMEM) } else { Ok(()) }
        };
        resolver.on_file(actor, &opened, Traffic::Operation, |source, fd| source.list(fd, &mut take))?;
        let listing =
            resolver.names.merge_listing((dir, &attr, &stamp), entries, |effects| resolver.apply(effects))?;
        resolver.trim_if_due();
        // The table does not tell a FIFO from a socket, but a reader must be told.
        let untyped = resolver.names.filter(&listing.ids, |names, id| {
            names.kind(id) == Some(Kind::Other) && names.attr(id).is_none()
        });
        untyped.into_iter().for_each(|id| _ = resolver.stat(actor, id));
        Ok(listing)
    }

    fn list_frozen(&self, dir: FileId, frozen: FrozenName) -> Result<Listing> {
        let resolver = self.resolver;
        if frozen.entry.child_numbers().len() > resolver.names.limit {
            return Err(Errno::NOMEM.into());
        }
        let (attr, names) = (resolver.record_frozen(dir, frozen)?, resolver.names.read());
        // The listing dates from the directory's row, which only `record_frozen` may renew.
        let stamp = names.stamp().at(names.checked(dir));
        drop(names);
        let listed = |child: FrozenName| ListedEntry {
            id: FileId::ROOT,
            name: child.entry.name.into(),
            kind: kind_of(child.entry.file_type()),
        };
        let entries = frozen.children().map(listed).collect();
        let listing =
            resolver.names.merge_listing((dir, &attr, &stamp), entries, |effects| resolver.apply(effects))?;
        // With their attributes in the listing, a `stat` of each name need not even reach the server.
        for (&id, child) in listing.ids.iter().zip(frozen.children()) {
            if resolver.names.read().name(id) == child.entry.name {
                resolver.record_frozen(id, child)?;
            }
        }
        resolver.trim_if_due();
        Ok(listing)
    }
}

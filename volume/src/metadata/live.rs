//! The source as it is now.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Errno, Error, FileType, Result};
use foreread_predictor::{FileId, Kind, ListedEntry};
use rustix::fs::{Access, OFlags};

use super::absences::Absences;
use super::rights::Rights;
use super::{Admission, CopyAtHand, Metadata, Recency, Watcher};
use crate::clock::Clock;
use crate::locator::Locator;
use crate::namespace::{Listing, Namespace, Subject, kind_of};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Client, Freshness, Source, is_failure, is_gone};
use crate::version::Version;

/// How long a listing that was made ahead of a walk waits for it.
const WALK_LISTING_LIFE: Duration = Duration::from_secs(2);
const MAX_LINK_TARGETS: u64 = 1 << 17;

pub struct Live {
    pub(super) names: Arc<Namespace>,
    pub(super) client: Arc<Client>,
    pub(super) locator: Arc<Locator>,
    pub(super) rights: Rights,
    pub(super) absences: Arc<Absences>,
    pub(super) clock: Clock,
    watcher: Arc<Watcher>,
    listings: SingleFlight<FileId>,
    link_targets: moka::sync::Cache<FileId, (Version, Bytes)>,
}

impl Live {
    pub fn new(
        names: Arc<Namespace>,
        client: Arc<Client>,
        locator: Arc<Locator>,
        watcher: Arc<Watcher>,
        clock: Clock,
    ) -> Live {
        Live {
            rights: Rights::new(names.clone(), client.clone(), locator.clone()),
            absences: Arc::new(Absences::new(names.clone(), locator.clone(), clock)),
            names,
            client,
            locator,
            clock,
            watcher,
            listings: SingleFlight::default(),
            link_targets: moka::sync::Cache::new(MAX_LINK_TARGETS),
        }
    }

    pub(super) fn trusted_child(&self, dir: FileId, name: &[u8]) -> Option<(FileId, Attr)> {
        let names = self.names.read();
        let id = names.child(dir, name)?;
        Some((id, names.trusted_attr(id)?.0))
    }

    /// What one user learned of a directory is not for another who may not search it.
    fn check_search(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<()> {
        match self.client.users().acts_as_callers() {
            true => self.rights.check(call, actor, dir, Access::EXEC_OK),
            false => Ok(()),
        }
    }

    pub(super) fn find_on_source(
        &self,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
        freshness: Freshness,
    ) -> Result<Option<(FileId, Attr)>> {
        self.watcher.watch(actor, dir);
        loop {
            let stat = |source: &dyn Source, path: &[u8]| source.stat_path(path, freshness);
            let (answer, stamp) = self.locator.on_path(actor, (dir, Some(name)), stat)?;
            let found = self.names.write(|names| {
                // The mount has changed the name since, so it is asked again.
                if names.has_changed(Subject::name(dir, name), &stamp) {
                    return None;
                }
                Some(match answer {
                    Ok(attr) => {
                        names.add(dir, name, kind_of(FileType::from_raw_mode(attr.mode))).and_then(|id| {
                            names.record(id, &attr, &stamp)?;
                            Ok(Some((id, attr)))
                        })
                    }
                    Err(Errno::NOENT) => {
                        names.child(dir, name).into_iter().for_each(|id| names.remove_external(id));
                        Ok(None)
                    }
                    Err(errno) if is_gone(errno) => {
                        names.invalidate_ancestry(dir);
                        Err(Error::because(Errno::STALE, "a directory on the way has been replaced"))
                    }
                    Err(errno) => Err(errno.into()),
                })
            });
            if let Some(found) = found {
                return found;
            }
        }
    }

    /// The listing in memory, if it will do. The source may be asked whether the directory has changed.
    fn remembered_listing(
        &self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        recency: Recency,
    ) -> Result<Option<Listing>> {
        let names = self.names.read();
        let Some((listing, age)) = names.unchanged_listing(dir) else { return Ok(None) };
        let is_at_rest = names.attr(dir).is_some_and(|attr| names.is_at_rest(dir, Version::of(&attr)));
        let is_trusted = names.trusts_all_files();
        drop(names);
        let is_unquestioned =
            is_trusted && (self.clock.ttl().is_none() || self.client.health().hang().is_some());
        let freshness = match recency {
            _ if is_unquestioned => return Ok(Some(listing)),
            Recency::Known => return Ok(Some(listing)),
            Recency::Walk if is_at_rest && age < WALK_LISTING_LIFE => Freshness::AsShown,
            _ if is_trusted => Freshness::FromServer,
            _ => return Ok(None),
        };
        call.may_wait()?;
        match self.locator.stat(actor, dir, freshness) {
            Err(Error::Os(errno)) if is_trusted && is_failure(errno) && errno != Errno::STALE => {
                Ok(Some(listing))
            }
            Err(error) => Err(error),
            Ok(_) => Ok(self.names.read().unchanged_listing(dir).map(|(listing, _)| listing)),
        }
    }

    fn list_on_source(&self, actor: &Actor, dir: FileId) -> Result<Listing> {
        self.watcher.watch(actor, dir);
        // The open makes NFS check the directory. Other clients need asking, before a listing can be used again.
        let freshness =
            if self.names.read().trusts_all_files() { Freshness::FromServer } else { Freshness::AsShown };
        let ((opened, attr), stamp) = self.locator.on_node(actor, dir, |source, path| {
            let opened = source.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
            let attr = source.stat(&opened, freshness)?;
            Ok((opened, attr))
        })?;
        let mut entries = Vec::new();
        let mut take = |name: &[u8], file_type| {
            if entries.len() >= self.names.limit() {
                tracing::warn!("a directory has more names than the mount may hold; raise --max-files");
                return Err(Errno::NOMEM);
            }
            entries.push(ListedEntry { id: FileId::ROOT, name: name.into(), kind: kind_of(file_type) });
            Ok(())
        };
        self.client.ask(actor, &opened, |source| source.list(&opened, &mut take))?;
        let listing = self.names.merge_listing(dir, &attr, &stamp, entries)?;
        // The table does not tell a FIFO from a socket, but a reader must be told.
        let untyped = self.names.filter(&listing.ids, |names, id| {
            names.kind(id) == Some(Kind::Other) && names.attr(id).is_none()
        });
        for id in untyped {
            let _ = self.locator.stat(actor, id, Freshness::AsShown);
        }
        Ok(listing)
    }
}

impl Metadata for Live {
    fn find(
        &self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
        freshness: Freshness,
    ) -> Result<Option<(FileId, Attr)>> {
        if let Some(found) = self.trusted_child(dir, name).filter(|_| freshness == Freshness::AsShown) {
            self.check_search(call, actor, dir)?;
            return Ok(Some(found));
        }
        let is_companion =
            self.absences.is_companion(name, |sample| self.trusted_child(dir, sample).is_some());
        if is_companion && self.absences.lacks(actor, dir, name) {
            self.check_search(call, actor, dir)?;
            return Ok(None);
        }
        call.may_wait()?;
        let found = self.find_on_source(actor, dir, name, freshness)?;
        if is_companion && found.is_none() {
            self.absences.note_miss(actor, dir, name, |_| false);
        }
        Ok(found)
    }

    fn stat(&self, call: &Call, actor: &Actor, id: FileId) -> Result<Attr> {
        call.may_wait()?;
        self.locator.stat(actor, id, Freshness::AsShown)
    }

    fn list(&self, call: &Call, actor: &Actor, dir: FileId, recency: Recency) -> Result<Listing> {
        if let Some(listing) = self.remembered_listing(call, actor, dir, recency)? {
            return Ok(listing);
        }
        call.may_wait()?;
        // One that is in flight may be the answer.
        if recency != Recency::Now && self.listings.contains(dir) {
            self.listings.await_turn(dir);
            if let Some(listing) = self.remembered_listing(call, actor, dir, recency)? {
                return Ok(listing);
            }
        }
        // Listings are merged in the order in which they were made.
        let _turn = self.listings.take_turn(dir);
        self.list_on_source(actor, dir)
    }

    fn link_target(&self, call: &Call, actor: &Actor, link: FileId) -> Result<Bytes> {
        let trusted = self.names.read().trusted_attr(link).map(|(attr, _)| Version::of(&attr));
        if let Some((version, target)) = trusted.and_then(|_| self.link_targets.get(&link))
            && Some(version) == trusted
        {
            return Ok(target);
        }
        call.may_wait()?;
        let (attr, target) =
            self.locator.inspect(actor, link, |link| rustix::fs::readlinkat(&link.fd, "", Vec::new()))?;
        let target = Bytes::from(target?.into_bytes());
        if Version::of(&attr).is_settled() {
            self.link_targets.insert(link, (Version::of(&attr), target.clone()));
        }
        Ok(target)
    }

    fn check_access(&self, call: &Call, actor: &Actor, id: FileId, wanted: Access) -> Result<()> {
        self.rights.check(call, actor, id, wanted)
    }

    fn check_listable(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<()> {
        // This saves a walker a round trip. If the source forbids it after all, the first read says so.
        let is_readable = self
            .names
            .read()
            .attr(dir)
            .is_some_and(|attr| actor.user.credentials.mode_allows(&attr, Access::READ_OK));
        if is_readable && !self.client.users().acts_as_callers() {
            return Ok(());
        }
        self.rights.check(call, actor, dir, Access::READ_OK)
    }

    fn admit_reader(&self, actor: &Actor, file: FileId, _: CopyAtHand) -> Result<Admission> {
        let opened = self.locator.open(actor, file, OFlags::RDONLY)?;
        self.absences.note_opened(&opened.file.path);
        Ok(Admission { attr: opened.attr, stamp: opened.stamp, source: Some(opened.file) })
    }

    fn check_mutable(&self, _: FileId, _: Option<&[u8]>) -> Result<()> {
        Ok(())
    }

    fn shows_xattr(&self, _: FileId, _: Option<&[u8]>) -> bool {
        true
    }

    fn source_version(&self, _: FileId, version: Version) -> Version {
        version
    }

    fn recognises(&self, _: FileId, stored: Version, attr: &Attr) -> bool {
        self.client.lasting_version(Version::of(attr)) == Some(stored)
    }

    fn abandon_flights(&self) {
        self.listings.abandon();
    }
}

//! A frozen view over the source. It answers for the names that it has, and leaves the rest to [`Live`].

mod leases;
mod source;
mod view;

use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Errno, Error, Result};
use foreread_predictor::{FileId, ListedEntry};
use rustix::fs::{Access, OFlags};

pub use source::FrozenSource;
pub use view::FrozenView;

use super::{Admission, CopyAtHand, Live, Metadata, Recency};
use crate::namespace::{Listing, kind_of};
use crate::source::{Actor, Freshness};
use crate::version::Version;
use leases::{Claim, Leases};
use view::FrozenName;

pub struct Frozen {
    view: Arc<FrozenView>,
    live: Live,
    leases: Leases,
}

impl Frozen {
    pub fn new(view: Arc<FrozenView>, live: Live) -> Frozen {
        let leases = Leases::new(live.names.clone(), live.client.users().acts_as_callers());
        Frozen { view, live, leases }
    }

    fn name_of(&self, id: FileId) -> Option<FrozenName<'_>> {
        let path = self.live.names.read().path(id)?;
        self.view.at(&path)
    }

    fn record(&self, id: FileId, name: FrozenName) -> Result<Attr> {
        if !self.live.names.read().is_fixed(id) {
            self.live.names.write(|names| names.record_fixed(id, &name.attr()))?;
        }
        Ok(name.attr())
    }

    fn add(&self, dir: FileId, name: &[u8], frozen: FrozenName) -> Result<(FileId, Attr)> {
        self.live.names.write(|names| {
            let id = names.add(dir, name, kind_of(frozen.entry.file_type()))?;
            names.record_fixed(id, &frozen.attr())?;
            Ok((id, frozen.attr()))
        })
    }

    /// A name that the view lacks is never listed, but is found by name, as a job may have made it.
    fn find_added(
        &self,
        call: &Call,
        actor: &Actor,
        (dir, frozen): (FileId, FrozenName),
        name: &[u8],
        freshness: Freshness,
    ) -> Result<Option<(FileId, Attr)>> {
        let absences = &self.live.absences;
        if let Some(found) = self.live.trusted_child(dir, name).filter(|_| freshness == Freshness::AsShown) {
            return Ok(Some(found));
        }
        let is_companion = absences.is_companion(name, |sample| frozen.child(sample).is_some());
        if is_companion && absences.lacks(actor, dir, name) {
            return Ok(None);
        }
        call.may_wait()?;
        let found = self.live.find_on_source(actor, dir, name, freshness)?;
        if is_companion && found.is_none() {
            let (view, path) = (self.view.clone(), self.live.names.read().path(dir).unwrap_or_default());
            let is_as_frozen = move |version| {
                view.at(&path).is_some_and(|dir| dir.entry.is_complete && dir.has_version(version))
            };
            absences.note_miss(actor, dir, name, is_as_frozen);
        }
        Ok(found)
    }

    /// Asks the source for a right to a name that it may have changed since the freeze.
    fn ask(&self, Claim { actor, id, name, wanted, .. }: Claim) -> Result<()> {
        let Live { locator, client, rights, clock, .. } = &self.live;
        let (asked, file) = (clock.tick(), locator.locate(actor, id)?);
        if name.entry.is_file() {
            // The source's refusal holds even for a file that has changed. An open then tells whether it has.
            rights.ask(actor, &file, wanted)?;
            return if wanted.contains(Access::READ_OK) {
                locator.open(actor, id, OFlags::RDONLY).map(drop)
            } else {
                Ok(())
            };
        }
        let (frozen, now) = (name.attr(), client.stat(actor, &file, Freshness::AsShown)?);
        name.verify(&file.path, &now)?;
        rights.ask(actor, &file, wanted)?;
        // A directory that was opened up after the freeze may have held other names before.
        let is_as_frozen = (now.mode, now.uid, now.gid) == (frozen.mode, frozen.uid, frozen.gid);
        let user = &actor.user.credentials;
        if !is_as_frozen && user.uid != 0 && !user.mode_allows(&frozen, wanted) {
            return Err(Error::because(Errno::ACCESS, "the directory's frozen mode denies it"));
        }
        if wanted == Access::EXEC_OK && is_as_frozen {
            rights.note_if_public(actor, id, &frozen, asked);
        }
        Ok(())
    }

    fn check_among_users(&self, call: &Call, actor: &Actor, dir: FileId, wanted: Access) -> Result<()> {
        match self.live.client.users().acts_as_callers() {
            true => self.check_access(call, actor, dir, wanted),
            // The mount's owner can read the view's own file.
            false => Ok(()),
        }
    }
}

impl Metadata for Frozen {
    fn find(
        &self,
        call: &Call,
        actor: &Actor,
        dir: FileId,
        name: &[u8],
        freshness: Freshness,
    ) -> Result<Option<(FileId, Attr)>> {
        let Some(frozen) = self.name_of(dir) else {
            return self.live.find(call, actor, dir, name, freshness);
        };
        self.check_among_users(call, actor, dir, Access::EXEC_OK)?;
        match frozen.child(name) {
            Some(child) => self.add(dir, name, child).map(Some),
            None => self.find_added(call, actor, (dir, frozen), name, freshness),
        }
    }

    fn stat(&self, call: &Call, actor: &Actor, id: FileId) -> Result<Attr> {
        match self.name_of(id) {
            Some(name) => self.record(id, name),
            None => self.live.stat(call, actor, id),
        }
    }

    fn list(&self, call: &Call, actor: &Actor, dir: FileId, recency: Recency) -> Result<Listing> {
        let Some(frozen) = self.name_of(dir) else { return self.live.list(call, actor, dir, recency) };
        let names = &self.live.names;
        let known = names.read().latest_listing(dir);
        if let Some(listing) = known {
            return Ok(listing);
        }
        if frozen.entry.child_numbers().len() > names.limit() {
            return Err(Error::because(Errno::NOMEM, "the directory has more names than --max-files"));
        }
        // A large directory takes too long for a thread that reads requests.
        call.may_wait()?;
        let attr = self.record(dir, frozen)?;
        let stamp = names.read().stamp();
        let listed = |child: FrozenName| ListedEntry {
            id: FileId::ROOT,
            name: child.entry.name.into(),
            kind: kind_of(child.entry.file_type()),
        };
        let listing = names.merge_listing(dir, &attr, &stamp, frozen.children().map(listed).collect())?;
        // With their attributes in the listing, a `stat` of each name need not even reach the server.
        for (&id, child) in listing.ids.iter().zip(frozen.children()) {
            if names.read().name(id) == child.entry.name {
                self.record(id, child)?;
            }
        }
        Ok(listing)
    }

    fn link_target(&self, call: &Call, actor: &Actor, link: FileId) -> Result<Bytes> {
        match self.name_of(link) {
            Some(name) => Ok(Bytes::copy_from_slice(name.entry.target)),
            None => self.live.link_target(call, actor, link),
        }
    }

    fn check_access(&self, call: &Call, actor: &Actor, id: FileId, wanted: Access) -> Result<()> {
        let Some(name) = self.name_of(id) else { return self.live.check_access(call, actor, id, wanted) };
        if wanted.contains(Access::WRITE_OK) && !name.entry.is_dir() {
            return self.check_mutable(id, None);
        }
        let claim = Claim { actor, id, name, wanted, was_read: false };
        if wanted.is_empty() || self.leases.held_since(claim).is_some() {
            return Ok(());
        }
        call.may_wait()?;
        if wanted.contains(Access::WRITE_OK) {
            return self.live.rights.ask(actor, &self.live.locator.locate(actor, id)?, wanted);
        }
        self.record(id, name)?;
        self.leases.obtain(claim, || self.ask(claim)).map(drop)
    }

    fn check_listable(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<()> {
        match self.name_of(dir) {
            Some(_) => self.check_among_users(call, actor, dir, Access::READ_OK),
            None => self.live.check_listable(call, actor, dir),
        }
    }

    fn admit_reader(&self, actor: &Actor, file: FileId, copy: CopyAtHand) -> Result<Admission> {
        let Some(name) = self.name_of(file) else { return self.live.admit_reader(actor, file, copy) };
        std::thread::sleep(name.source_version().time_to_settle());
        let attr = self.record(file, name)?;
        self.live.absences.note_opened(name.entry.name);
        let open = || self.live.locator.open(actor, file, OFlags::RDONLY).map(|opened| opened.file);
        let claim = Claim { actor, id: file, name, wanted: Access::READ_OK, was_read: copy.was_read };
        let (granted, mut source) = self.leases.obtain(claim, open)?;
        if source.is_none() && !copy.may_be_whole && attr.size > 0 {
            source = Some(open()?);
        }
        let stamp = self.live.names.read().stamp().at(granted);
        Ok(Admission { attr, stamp, source })
    }

    fn check_mutable(&self, id: FileId, child: Option<&[u8]>) -> Result<()> {
        let frozen = self.name_of(id);
        match child.map_or(frozen, |child| frozen?.child(child)) {
            Some(_) => Err(Error::because(Errno::ROFS, "the name is frozen")),
            None => Ok(()),
        }
    }

    /// `ls -l` asks for the system's attributes of every file, and the view does not hold them.
    fn shows_xattr(&self, id: FileId, key: Option<&[u8]>) -> bool {
        key.is_some_and(|key| key.starts_with(b"user.")) || self.name_of(id).is_none()
    }

    fn source_version(&self, file: FileId, version: Version) -> Version {
        let name = self.name_of(file).filter(|name| Version::of(&name.attr()) == version);
        name.map_or(version, FrozenName::source_version)
    }

    fn recognises(&self, file: FileId, stored: Version, attr: &Attr) -> bool {
        match self.name_of(file) {
            Some(name) => name.has_version(stored),
            None => self.live.recognises(file, stored, attr),
        }
    }

    fn abandon_flights(&self) {
        self.leases.abandon_flights();
        self.live.abandon_flights();
    }
}

//! Finds names, and decides what the kernel is told of each inode and for how long.

use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Entry, Errno, Error, FileType, Ino, Name, Result};
use foreread_predictor::FileId;
use foreread_proto::trace::Record;

use super::recent::Recent;
use super::retries::Retries;
use crate::events::Message;
use crate::fetch::{Fetcher, Step, is_stale};
use crate::handles::Inode;
use crate::namespace::{id_of, is_linked};
use crate::source::{Actor, Freshness, Traffic};
use crate::version::Version;

const NAME_MAX: usize = 255;
const MAX_LINK_TARGETS: u64 = 1 << 17;
const MAX_HELD_NAMES: u64 = 1 << 14;
/// The kernel counts a TTL in its own ticks.
const EXPIRY_SLACK: Duration = Duration::from_millis(20);
const MAX_LOCK_FILE: u64 = 4096;
const MAX_LOCK_AGE: Duration = Duration::from_secs(3600);
/// A system call's requests come within this time of each other.
const ONE_CALL: Duration = Duration::from_secs(2);

pub struct Lookups {
    fetch: Fetcher,
    pub retries: Retries,
    /// How long a lookup waited, for the open that follows it.
    pub waits: Recent<FileId, Duration>,
    /// The last attributes of files that the mount has removed, for a `stat` that had found one already.
    pub removed: Recent<Ino, Attr>,
    /// Until when the kernel keeps the name of an inode that may serve as a lock.
    held_until: moka::sync::Cache<Ino, Instant>,
    link_targets: moka::sync::Cache<FileId, (Version, Bytes)>,
}

/// An entry that the kernel must ask for again at its next use.
pub fn expired(ino: Ino, attr: Attr) -> Entry {
    Entry { attr: Attr { ino, ..attr }, attr_ttl: Duration::ZERO, name_ttl: Duration::ZERO }
}

impl Lookups {
    pub fn new(fetch: Fetcher) -> Lookups {
        let (waits, removed, link_targets) =
            (Recent::new(ONE_CALL), Recent::new(ONE_CALL), moka::sync::Cache::new(MAX_LINK_TARGETS));
        Lookups {
            fetch,
            retries: Retries::default(),
            waits,
            removed,
            held_until: moka::sync::Cache::new(MAX_HELD_NAMES),
            link_targets,
        }
    }

    pub fn look_up(&self, call: &Call, Name { dir, name }: &Name) -> Result<Entry> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let (fetch, start) = (self.fetch, Instant::now());
        let (actor, names) = (fetch.actor(call)?, fetch.names.read());
        let dir = names.resolve(*dir)?;
        let known = names.child(dir, name).map(|id| names.ino(id));
        drop(names);
        let held = known.filter(|ino| self.held_until.get(ino) > Some(start + EXPIRY_SLACK)).map(id_of);
        fetch.rights.check_search(call, &actor, dir)?;
        if let Some(id) =
            held.filter(|&id| fetch.client.health.hang().is_none() && fetch.frozen(id).is_none())
        {
            call.may_wait().map(|()| self.confirm(&actor, id))?;
        }
        loop {
            let Some((id, attr)) = fetch.dirs.find(call, &actor, dir, name)? else {
                fetch.events.send(Message::Record(Record::Missing { thread: call.thread }));
                self.retries.end(call, 0);
                return Err(Errno::NOENT.into());
            };
            if FileType::from_raw_mode(attr.mode).is_file() {
                self.prepare_repeat(call, id)?;
                fetch.stat_ahead.note_step(call, &actor, Step::Stat, id);
                call.can_wait.then(|| self.waits.put(id, start.elapsed()));
            }
            match self.entry(id, attr, Some((dir, name))) {
                Some(entry) => return Ok(entry),
                // The mount has changed the name since.
                None => call.may_wait()?,
            }
        }
    }

    /// The kernel looks up a name that it holds only before `mkdir`, `O_EXCL` and their like, which it then refuses
    /// by itself if the name exists. Machines that share a lock file need the server's word on that.
    fn confirm(&self, actor: &Actor, id: FileId) {
        match self.fetch.on_node(actor, id, |source, path| source.stat_path(path, Freshness::FromServer)) {
            Ok((attr, stamp)) => _ = self.fetch.record(id, &attr, &stamp),
            Err(error) if is_stale(&error) => self.fetch.write(|names| names.invalidate_attr(id)),
            Err(_) => {}
        }
    }

    fn prepare_repeat(&self, call: &Call, file: FileId) -> Result<()> {
        let (fetch, Some(writes)) = (self.fetch, self.retries.pending(call, file)) else { return Ok(()) };
        call.may_wait()?;
        self.retries.hold(call, file, None);
        self.retries.hold(call, file, fetch.handles.descriptors.gates.reserve(file));
        let ino = fetch.names.read().ino(file);
        if writes && fetch.handles.inode(ino).is_some_and(|inode| inode.backing.is_some()) {
            fetch.write(|names| names.new_epoch(ino));
        }
        Ok(())
    }

    /// What the kernel is given for a name whose attributes were `found` just now. `None` if it is no longer
    /// that `name`.
    pub fn entry(&self, id: FileId, found: Attr, name: Option<(FileId, &[u8])>) -> Option<Entry> {
        let (fetch, mut epochs) = (self.fetch, 0..u8::MAX);
        loop {
            let names = fetch.names.read();
            if names.kind(id).is_none()
                || name.is_some_and(|(dir, name)| names.parent(id) != Some(dir) || names.name(id) != name)
            {
                return None;
            }
            let (ino, (attr, ttl)) = (names.ino(id), names.fresh_attr(id).unwrap_or((found, Duration::ZERO)));
            // With several users, the kernel may keep a name only where each of them may look it up.
            let public_for = || names.parent(id).and_then(|dir| names.public_for(dir)).unwrap_or_default();
            let name_ttl = if fetch.client.users.acts_as_callers { ttl.min(public_for()) } else { ttl };
            let needs_showing =
                !names.is_shown(id) || names.parent(id).is_some_and(|dir| names.is_use_unnoted(dir));
            drop(names);
            let open = fetch.handles.inode(ino);
            if open.as_ref().is_some_and(|inode| !inode.can_show(&attr))
                && epochs.next().is_some()
                && fetch.write(|names| names.new_epoch(ino))
            {
                continue;
            }
            needs_showing.then(|| fetch.write(|names| names.show(id)));
            // The kernel also drops names to free memory, which must not cost a dataset's files a round trip.
            let may_be_a_lock = FileType::from_raw_mode(attr.mode).is_dir()
                || (attr.size <= MAX_LOCK_FILE && Version::of(&attr).age() < MAX_LOCK_AGE);
            if may_be_a_lock && !name_ttl.is_zero() && fetch.clock.ttl.is_some() {
                self.held_until.insert(ino, Instant::now() + name_ttl);
            }
            // A lookup's answer has no room for another number than the inode's own.
            let is_own_number = fetch.names.shown_number(ino, &attr) == ino;
            let attr_ttl =
                if is_own_number { self.attr_ttl(open.as_deref(), &attr, ttl) } else { Duration::ZERO };
            return Some(Entry { attr: Attr { ino, ..attr }, attr_ttl, name_ttl });
        }
    }

    /// The kernel keeps no attributes that could change through another inode, or that a reader follows.
    fn attr_ttl(&self, open: Option<&Inode>, attr: &Attr, ttl: Duration) -> Duration {
        let is_uncached = open.is_some_and(|inode| inode.reading().is_none());
        if let Some(inode) = open.filter(|inode| !is_uncached && inode.can_show(attr)) {
            inode.state.lock().attr = *attr;
        }
        if is_uncached || is_linked(attr) || self.fetch.handles.has_writer(attr.ino) {
            Duration::ZERO
        } else {
            ttl
        }
    }

    pub fn shown(&self, ino: Ino, attr: Attr, attr_ttl: Duration) -> Entry {
        Entry { attr_ttl, ..expired(self.fetch.names.shown_number(ino, &attr), attr) }
    }

    pub fn attributes(&self, call: &Call, ino: Ino) -> Result<Entry> {
        let (fetch, open) = (self.fetch, self.fetch.handles.inode(ino));
        if let Some(inode) = open.as_ref().filter(|inode| inode.reading().is_none()) {
            call.may_wait()?;
            // Without a descriptor, the file has just been closed or has gone.
            if let Ok(source) = fetch.open_files.inode_source(inode) {
                let actor = fetch.actor(call)?;
                let attr = fetch.stat_file(&actor, &source, Freshness::AsShown)?;
                inode.state.lock().attr = attr;
                fetch.open_files.mirror_if_outdated(&actor, inode, &attr);
                return Ok(self.shown(ino, attr, Duration::ZERO));
            }
        }
        let (named, open) = (self.named_attributes(call, ino), open.or_else(|| fetch.handles.inode(ino)));
        let attr = match (named, &open) {
            (Ok((attr, ttl)), open) if open.as_ref().is_none_or(|inode| inode.can_show(&attr)) => {
                return Ok(self.shown(ino, attr, self.attr_ttl(open.as_deref(), &attr, ttl)));
            }
            (Err(Error::WouldWait), _) => return Err(Error::WouldWait),
            (Ok((attr, _)), Some(inode)) => self.follow(call, inode, &attr)?,
            // An open file outlives its name.
            (_, Some(inode)) => inode.state.lock().attr,
            (named, None) => named
                .map(|(attr, _)| attr)
                .or_else(|error| self.removed.with(&ino, |attr| *attr).ok_or(error))?,
        };
        Ok(self.shown(ino, attr, Duration::ZERO))
    }

    fn named_attributes(&self, call: &Call, ino: Ino) -> Result<(Attr, Duration)> {
        let fresh = || {
            let names = self.fetch.names.read();
            names.resolve(ino).map(|id| names.fresh_attr(id))
        };
        if let Some(fresh) = fresh()? {
            return Ok(fresh);
        }
        call.may_wait()?;
        let attr = self.fetch.stat(&self.fetch.actor(call)?, id_of(ino))?;
        Ok(fresh()?.unwrap_or((attr, Duration::ZERO)))
    }

    /// The file has changed elsewhere to `attr`. Its readers follow an append, and otherwise keep their version.
    fn follow(&self, call: &Call, inode: &Inode, attr: &Attr) -> Result<Attr> {
        let saved = inode.state.lock().attr;
        if attr.ino == saved.ino && attr.size > saved.size {
            call.may_wait()?;
            let reader = inode.handles().first().map(|handle| handle.actor());
            if let Some(grown) = reader.and_then(|reader| self.fetch.reads.follow_appends(&reader, inode)) {
                return Ok(grown);
            }
        }
        self.fetch.write(|names| names.new_epoch(inode.ino));
        Ok(saved)
    }

    pub fn link_target(&self, call: &Call, ino: Ino) -> Result<Bytes> {
        let (fetch, names) = (self.fetch.resolver(), self.fetch.names.read());
        let (id, fresh) =
            (names.resolve(ino)?, names.fresh_attr(id_of(ino)).map(|(attr, _)| Version::of(&attr)));
        drop(names);
        if let Some(link) = fetch.frozen(id) {
            return Ok(Bytes::from_static(link.entry.target));
        }
        if let Some((_, target)) = self.link_targets.get(&id).filter(|(of, _)| Some(*of) == fresh) {
            return Ok(target);
        }
        call.may_wait()?;
        let actor = fetch.actor(call)?;
        let (link, stamp) = fetch.locate(&actor, id)?;
        let (attr, target) = fetch.on_file(&actor, &link, Traffic::Operation, |source, fd| {
            Ok((source.stat(fd, Freshness::AsShown)?, rustix::fs::readlinkat(fd, "", Vec::new())))
        })?;
        fetch.record(id, &attr, &stamp)?;
        let target = Bytes::from(target?.into_bytes());
        if Version::of(&attr).is_settled() {
            self.link_targets.insert(id, (Version::of(&attr), target.clone()));
        }
        Ok(target)
    }
}

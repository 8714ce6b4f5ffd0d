//! Finds names, and the attributes of inodes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Call, Entry, Errno, Error, FileType, Ino, Name, Result, is_linux_before};
use foreread_host::mount_table::MountTable;
use foreread_predictor::FileId;
use foreread_proto::trace::Record;
use rustix::fs::Access;

use super::entries::Entries;
use super::retries::Retries;
use crate::coherence::Coherence;
use crate::events::{Events, Message};
use crate::handles::Handles;
use crate::metadata::{Metadata, StatAhead, Step};
use crate::namespace::{Namespace, alias_of};
use crate::parts::Parts;
use crate::recent::Recent;
use crate::source::{Actor, Client, Freshness, is_failure};
use crate::start_up::StartUp;

const NAME_MAX: usize = 255;
/// A system call's requests come within this time of each other.
const ONE_CALL: Duration = Duration::from_secs(2);

pub struct Lookups {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    handles: Arc<Handles>,
    coherence: Arc<Coherence>,
    events: Arc<Events>,
    entries: Arc<Entries>,
    retries: Arc<Retries>,
    stat_ahead: Arc<StatAhead>,
    start_up: Arc<StartUp>,
    mountpoint: PathBuf,
    /// How long a lookup waited, for the open that follows it.
    waits: Recent<FileId, Duration>,
    /// The last attributes of files that the mount has removed, for a `stat` that had found one already.
    removed: Recent<Ino, Attr>,
}

impl Lookups {
    pub fn new(
        parts: &Parts,
        entries: Arc<Entries>,
        retries: Arc<Retries>,
        stat_ahead: Arc<StatAhead>,
        mountpoint: PathBuf,
    ) -> Lookups {
        Lookups {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            client: parts.client.clone(),
            handles: parts.handles.clone(),
            coherence: parts.coherence.clone(),
            events: parts.events.clone(),
            entries,
            retries,
            stat_ahead,
            start_up: parts.start_up.clone(),
            mountpoint,
            waits: Recent::new(ONE_CALL),
            removed: Recent::new(ONE_CALL),
        }
    }

    pub fn take_wait(&self, file: FileId) -> Duration {
        self.waits.take(&file).unwrap_or_default()
    }

    pub fn note_removal(&self, ino: Ino, attr: Attr) {
        self.removed.put(ino, Attr { nlink: 0, ..attr });
    }

    pub fn look_up(&self, call: &Call, Name { dir, name }: &Name) -> Result<Entry> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let (actor, start) = (self.client.actor(call)?, Instant::now());
        let dir = self.names.read().resolve(*dir)?;
        if self.retries.found_absent(call, dir, name) {
            self.retries.end(call, 0);
            return Err(Errno::NOENT.into());
        }
        loop {
            let Some((id, attr)) = self.find(call, &actor, dir, name)? else {
                self.events.send(Message::Record(Record::Missing { thread: call.thread }));
                self.retries.end(call, 0);
                return Err(Errno::NOENT.into());
            };
            if FileType::from_raw_mode(attr.mode).is_file() {
                self.retries.prepare_repeat(call, id)?;
                if call.can_wait {
                    self.stat_ahead.note_step(call.thread, &actor, Step::Stat, id, start.elapsed());
                    self.waits.put(id, start.elapsed());
                }
            }
            let is_forbidden = self.is_forbidden_channel(call, &actor, id, &attr)?;
            match self.entries.named(id, attr, Some((dir, name))) {
                Some(entry) if is_forbidden => {
                    return Ok(self.entries.expired(alias_of(entry.attr.ino), attr));
                }
                Some(entry) => {
                    let attr_ttl = entry.attr_ttl.max(self.ttl_for_caller(call, entry.attr.ino));
                    return Ok(Entry { attr_ttl, ..entry });
                }
                // The mount has changed the name since.
                None => call.may_wait()?,
            }
        }
    }

    fn find(&self, call: &Call, actor: &Actor, dir: FileId, name: &[u8]) -> Result<Option<(FileId, Attr)>> {
        let found_ahead = self.start_up.child(call, dir, name).filter(|(_, attr)| self.may_reuse(attr));
        let found = match found_ahead {
            Some(found) => Ok(Some(found)),
            None if self.start_up.lacks(call, actor, dir, name) => Ok(None),
            None => self.metadata.find(call, actor, dir, name, self.freshness_for(dir, name)),
        };
        let found = found.or_else(|error| self.spare_directory(dir, name, error).map(Some))?;
        self.start_up.note_lookup(call, actor, (dir, name), found.map(|(id, _)| id));
        Ok(found)
    }

    /// Whether attributes from earlier in a start will do. With several users, they may be those that another one got.
    fn may_reuse(&self, attr: &Attr) -> bool {
        !self.client.users().acts_as_callers() && !self.handles.has_writer(attr.ino)
    }

    /// The kernel refuses `mkdir`, `O_EXCL` and their like by itself if the lookup before them finds the name. Machines
    /// that share a lock file need the server's word on that, and not its client's memory.
    fn freshness_for(&self, dir: FileId, name: &[u8]) -> Freshness {
        let names = self.names.read();
        let is_lock = names.child(dir, name).is_some_and(|id| match names.trusted_attr(id) {
            Some(_) => {
                (names.trusts_all_files() || names.is_dir(id)) && self.entries.is_held_lock(names.ino(id))
            }
            None => names.may_be_a_lock(id),
        });
        if is_lock && self.client.health().hang().is_none() {
            Freshness::FromServer
        } else {
            Freshness::AsShown
        }
    }

    /// The kernel takes a failed lookup of a name that it knows for the name's end. It then unmounts whatever is mounted
    /// there, for everyone, and a process that works there loses its path.
    fn spare_directory(&self, dir: FileId, name: &[u8], error: Error) -> Result<(FileId, Attr)> {
        let names = self.names.read();
        let known = names.child(dir, name).filter(|&id| names.is_dir(id) && names.is_kernel_known(id));
        let (Error::Os(errno), Some((id, attr))) = (error, known.and_then(|id| Some((id, names.attr(id)?))))
        else {
            return Err(error);
        };
        drop(names);
        let has_failed = is_failure(errno) && errno != Errno::STALE;
        if has_failed && !self.client.users().acts_as_callers() {
            return Ok((id, attr));
        }
        let path = self.mountpoint.join(self.names.path_of(id));
        let has_mounts = || {
            MountTable::read().is_ok_and(|mounts| mounts.at(&path).is_some() || mounts.has_mount_below(&path))
        };
        if (has_failed || errno == Errno::ACCESS) && is_linux_before([7, 3]) && has_mounts() {
            return Err(Error::because(
                Errno::NOMEM,
                "the lookup is refused, and any other error would unmount what is there",
            ));
        }
        Err(error)
    }

    /// The kernel opens FIFOs and sockets by itself, and asks nobody. So a user who may not gets an inode apart.
    fn is_forbidden_channel(&self, call: &Call, actor: &Actor, id: FileId, attr: &Attr) -> Result<bool> {
        let rights: &[Access] = match FileType::from_raw_mode(attr.mode) {
            _ if !self.client.users().acts_as_callers() || [0, attr.uid].contains(&call.uid) => {
                return Ok(false);
            }
            FileType::Fifo => &[Access::READ_OK, Access::WRITE_OK],
            FileType::Socket => &[Access::WRITE_OK],
            _ => return Ok(false),
        };
        call.may_wait()?;
        Ok(rights.iter().all(|&right| self.metadata.check_access(call, actor, id, right).is_err()))
    }

    pub fn attributes(&self, call: &Call, ino: Ino) -> Result<Entry> {
        if let Some(entry) = self.entries.trusted(ino) {
            return Ok(entry);
        }
        let actor = self.client.actor(call)?;
        if let Some(inode) = self.handles.inode(ino) {
            if let Some(attr) = self.found_ahead(call, inode.file).filter(|attr| inode.reads_version_of(attr))
            {
                return Ok(self.entries.shown(ino, attr, Duration::ZERO));
            }
            call.may_wait()?;
            inode.end_kernel_attr();
            return Ok(self.entries.shown(
                ino,
                self.coherence.revalidate(&actor, &inode, Freshness::AsShown),
                Duration::ZERO,
            ));
        }
        let attr = match self.stat_named(call, &actor, ino) {
            Err(error @ Error::Os(_)) => self.removed.with(&ino, |attr| *attr).ok_or(error),
            answer => answer,
        }?;
        let ttl = self.ttl_for_caller(call, ino);
        Ok(self.entries.trusted(ino).unwrap_or_else(|| self.entries.shown(ino, attr, ttl)))
    }

    fn ttl_for_caller(&self, call: &Call, ino: Ino) -> Duration {
        match self.start_up.is_repeating(call.thread) {
            true => self.entries.ttl_during_a_start(ino),
            false => Duration::ZERO,
        }
    }

    fn found_ahead(&self, call: &Call, id: FileId) -> Option<Attr> {
        self.start_up.attr(call, id).filter(|attr| self.may_reuse(attr))
    }

    fn stat_named(&self, call: &Call, actor: &Actor, ino: Ino) -> Result<Attr> {
        let id = self.names.read().resolve(ino)?;
        let attr = self.found_ahead(call, id).map_or_else(|| self.metadata.stat(call, actor, id), Ok)?;
        // Another file may have taken the name.
        self.names.read().resolve(ino).map(|_| attr)
    }

    pub fn check_access(&self, call: &Call, ino: Ino, wanted: Access) -> Result<()> {
        let id = self.names.read().resolve(ino)?;
        let (actor, names) = (self.client.actor(call)?, self.names.read());
        // The plan's check of a directory only shortens the way to its files.
        let is_planned_dir = names.is_dir(id) && names.rests_on_plan(id) && names.trusted_attr(id).is_some();
        drop(names);
        if is_planned_dir {
            self.metadata.stat(call, &actor, id)?;
        }
        self.metadata.check_access(call, &actor, id, wanted)
    }

    pub fn link_target(&self, call: &Call, ino: Ino) -> Result<Bytes> {
        let link = self.names.read().resolve(ino)?;
        let actor = self.client.actor(call)?;
        let read_ahead = self.start_up.link_target(call, &actor, link);
        read_ahead.map_or_else(|| self.metadata.link_target(call, &actor, link), Ok)
    }
}

//! Asks the source about a name in the table, and tells the cache and the kernel what the answer outdates.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use foreread_fuse_shim::{Attr, Call, Errno, Error, FileType, Ino, Kernel, Pool, Result};
use foreread_predictor::FileId;
use rustix::fs::OFlags;

use crate::cache::{Cache, Object};
use crate::clock::Clock;
use crate::counters::Counters;
use crate::events::Events;
use crate::handles::{Handles, SourceFile, descriptor_share};
use crate::namespace::{Effects, Namespace, RequestStamp, Table};
use crate::source::{Actor, Client, Freshness, FrozenName, Source, Traffic, join, open_regular};
use crate::version::Version;

const MAX_BACKGROUND_THREADS: usize = 64;
/// A notice waits for any operation in its directory, and that may hang on the source.
const NOTICE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Resolver {
    pub names: Namespace,
    pub handles: Handles,
    pub cache: Cache,
    pub client: Client,
    pub kernel: Arc<Kernel>,
    pub events: Arc<Events>,
    pub counters: Arc<Counters>,
    pub clock: Clock,
    pub background: Pool,
    notices: Pool,
    is_trimming: AtomicBool,
}

/// What the source says where a path no longer leads to what it did.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

pub fn is_stale(error: &Error) -> bool {
    *error == Error::Os(Errno::STALE)
}

impl Resolver {
    pub fn new(
        names: Namespace,
        handles: Handles,
        cache: Cache,
        client: Client,
        kernel: Arc<Kernel>,
        events: Arc<Events>,
        clock: Clock,
    ) -> Resolver {
        Resolver {
            counters: cache.store.counters.clone(),
            names,
            handles,
            cache,
            client,
            kernel,
            events,
            clock,
            background: Pool::new("background", MAX_BACKGROUND_THREADS.min(descriptor_share() / 2)),
            notices: Pool::new("notice", 1),
            is_trimming: false.into(),
        }
    }

    pub fn actor(&self, call: &Call) -> Result<Actor> {
        self.client.users.of(call).map(Actor::waiting)
    }

    pub fn write<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let (result, effects) = self.names.write(change);
        self.apply(effects);
        result
    }

    pub fn apply(&self, effects: Effects) {
        effects.removed.into_iter().for_each(|id| self.cache.forget(id));
        effects.stale_attrs.into_iter().for_each(|ino| self.forget_attrs(ino));
        if !effects.stale_names.is_empty() {
            let (kernel, names) = (self.kernel.clone(), effects.stale_names);
            self.notices.spawn(move || names.iter().for_each(|(dir, name)| kernel.forget_name(*dir, name)));
        }
    }

    /// A notice makes the kernel ignore the answer to a GETATTR in flight, and `SEEK_END` then finds the old end. So
    /// an uncached inode, whose attributes the kernel does not keep anyway, gets only one.
    pub fn forget_attrs(&self, ino: Ino) {
        let was_told = self.handles.inode(ino).is_some_and(|inode| {
            let mut state = inode.state.lock();
            state.reading.is_none() && std::mem::replace(&mut state.has_expired, true)
        });
        if !was_told {
            self.kernel.forget_attrs(ino);
        }
    }

    /// Waits until the kernel knows of every stale name. No operation may call it.
    pub fn await_notices(&self) {
        let (sent, all_sent) = std::sync::mpsc::sync_channel::<()>(0);
        self.notices.spawn(move || drop(sent));
        let _ = all_sent.recv_timeout(NOTICE_PATIENCE);
    }

    /// Call it after names were added or removed.
    pub fn trim_if_due(&'static self) {
        if self.names.is_trim_due() && !self.is_trimming.swap(true, SeqCst) {
            self.background.spawn(move || {
                let is_in_use = |id| self.cache.get(id).is_some() || self.handles.may_be_open(id);
                self.names.trim(is_in_use, |effects| self.apply(effects));
                self.is_trimming.store(false, SeqCst);
                self.trim_if_due();
            });
        }
    }

    /// What the frozen view has under this name, if there is a view.
    pub fn frozen(&self, id: FileId) -> Option<FrozenName<'_>> {
        let frozen = self.client.frozen.as_ref()?;
        let path = self.names.read().path(id)?;
        frozen.at(&path)
    }

    pub fn refuse_if_frozen(&self, id: FileId) -> Result<()> {
        self.frozen(id).map_or(Ok(()), |_| Err(Errno::ROFS.into()))
    }

    /// As `record_frozen`. `None` if the name is not frozen.
    pub fn renew_frozen(&self, id: FileId) -> Option<Result<Attr>> {
        self.frozen(id).map(|name| self.record_frozen(id, name))
    }

    /// Takes a name's attributes from the view. They never change, but the rights that the source has granted end
    /// with each renewal of the row. So a row that is still young is left alone.
    pub fn record_frozen(&self, id: FileId, name: FrozenName) -> Result<Attr> {
        let (attr, names) = (name.attr(), self.names.read());
        if names.fresh_attr(id).is_some() && !names.is_ageing(id) {
            return Ok(attr);
        }
        drop(names);
        match self.cache.get(id) {
            Some(copy) if copy.is_settled && name.has_version(copy.version()) => copy.renumber(attr.ino),
            Some(copy) => self.cache.discard(id, &copy),
            None => {}
        }
        self.write(|names| {
            names.clear_public(id);
            names.record(id, &attr, &names.stamp()).map(|()| attr)
        })
    }

    /// Runs `request` on the path of `id`, or of `child` in it. It runs again if the mount changed that path
    /// meanwhile, so it must change nothing itself.
    pub fn on_path<T>(
        &self,
        actor: &Actor,
        (id, child): (FileId, Option<&[u8]>),
        mut request: impl FnMut(&dyn Source, &[u8]) -> rustix::io::Result<T>,
    ) -> Result<(rustix::io::Result<T>, RequestStamp)> {
        loop {
            let names = self.names.read();
            let (path, stamp) = (names.path(id).ok_or(Errno::STALE)?, names.stamp());
            drop(names);
            let path = child.map(|child| join(&path, child)).unwrap_or(path);
            let result = self.client.run(actor, &path, Traffic::Operation, |source| request(source, &path));
            if !self.names.await_path_change(id, child, &stamp) {
                return Ok((result, stamp));
            }
        }
    }

    /// As `on_path`. If the path is gone, so is `id`, and ESTALE makes the kernel walk the path again.
    pub fn on_node<T>(
        &self,
        actor: &Actor,
        id: FileId,
        mut request: impl FnMut(&dyn Source, &[u8]) -> rustix::io::Result<T>,
    ) -> Result<(T, RequestStamp)> {
        loop {
            let (errno, stamp) = match self.on_path(actor, (id, None), &mut request)? {
                (Err(errno), stamp) if is_gone(errno) && id != FileId::ROOT => (errno, stamp),
                (answer, stamp) => return Ok((answer?, stamp)),
            };
            self.write(|names| {
                if names.has_changed(names.subject_of_name(id), &stamp) {
                    return Ok(());
                }
                if errno != Errno::NOENT {
                    names.parent(id).into_iter().for_each(|dir| names.invalidate_listing(dir));
                    names.invalidate_ancestry(id);
                }
                names.vanish(id);
                Err(Errno::STALE)
            })?;
        }
    }

    /// A descriptor that names `id` and has not opened it.
    pub fn locate(&self, actor: &Actor, id: FileId) -> Result<(SourceFile, RequestStamp)> {
        self.on_node(actor, id, |source, path| {
            Ok(SourceFile::untracked(source.open(path, OFlags::PATH)?, path))
        })
    }

    pub fn on_file<T>(
        &self,
        actor: &Actor,
        file: &SourceFile,
        traffic: Traffic,
        mut request: impl FnMut(&dyn Source, &OwnedFd) -> rustix::io::Result<T>,
    ) -> Result<T> {
        Ok(self.client.run(actor, &file.path, traffic, |source| request(source, &file.fd))?)
    }

    pub fn stat_file(&self, actor: &Actor, file: &SourceFile, freshness: Freshness) -> Result<Attr> {
        self.on_file(actor, file, Traffic::Operation, |source, fd| source.stat(fd, freshness))
    }

    /// Asks for the attributes, and records them.
    pub fn stat(&self, actor: &Actor, id: FileId) -> Result<Attr> {
        if let Some(attr) = self.renew_frozen(id) {
            return attr;
        }
        let (attr, stamp) =
            self.on_node(actor, id, |source, path| source.stat_path(path, Freshness::AsShown))?;
        self.record(id, &attr, &stamp).map(|()| attr)
    }

    /// Takes the attributes that the source gave, and lets go of a copy that they cannot vouch for.
    pub fn record(&self, id: FileId, attr: &Attr, stamp: &RequestStamp) -> Result<()> {
        if let Some(renewed) = self.renew_frozen(id) {
            return renewed.map(drop);
        }
        let is_outdated = |copy: &Arc<Object>| !copy.is_settled || copy.version() != Version::of(attr);
        if let Some(copy) = self.cache.get(id).filter(is_outdated)
            && self.names.read().still_holds(id, stamp)
        {
            let carried_over = Version::of(attr).for_next_mount(self.client.source.stand_in_ino());
            match copy.is_settled && copy.version() == carried_over {
                true => copy.renumber(attr.ino),
                false => self.cache.discard(id, &copy),
            }
        }
        self.write(|names| names.record(id, attr, stamp))
    }

    /// Lets whole copies outlive the source's mount, as those in the index do. `stand_in_ino` is that mount's.
    pub fn carry_over_copies(&self, stand_in_ino: u64) {
        for (_, copy) in self.cache.select(Object::is_whole_on_disk) {
            copy.renumber(copy.version().for_next_mount(Some(stand_in_ino)).ino);
        }
    }

    /// Opens a regular file, and records its attributes.
    pub fn open_source(
        &self,
        actor: &Actor,
        file: FileId,
        flags: OFlags,
    ) -> Result<(Arc<SourceFile>, Attr, RequestStamp)> {
        let ((opened, attr), stamp) = self.on_node(actor, file, |source, path| {
            // Whatever has taken the file's place gives the error that a symlink would.
            let opened = self.handles.descriptors.open(file, path, || {
                match open_regular(|flags| source.open(path, flags), flags) {
                    Err(Errno::ISDIR | Errno::NXIO) => Err(Errno::LOOP),
                    opened => opened,
                }
            })?;
            let attr = source.stat(&opened.fd, Freshness::AsShown)?;
            if FileType::from_raw_mode(attr.mode).is_file() { Ok((opened, attr)) } else { Err(Errno::LOOP) }
        })?;
        self.record(file, &attr, &stamp).map(|()| (opened, attr, stamp))
    }
}

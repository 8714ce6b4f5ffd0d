//! Makes, removes and moves names, on the source first and then in the table.
//!
//! A request that was resent may have been carried out by the server that died, so the error that a second
//! attempt would meet counts as success.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Call, Entry, Errno, Error, FileType, Name, NewMode, NewNode, Result};
use foreread_predictor::{FileId, Kind};
use rustix::fs::{Mode, OFlags, RenameFlags};

use super::lookup::{Lookups, expired};
use super::write::Writes;
use crate::fetch::{Fetcher, Restamp, is_gone, is_stale, source_flags};
use crate::handles::{Handle, Pass, SourceFile};
use crate::namespace::{Table, kind_of};
use crate::source::{Actor, Change, Freshness, Source, Traffic, create, join};

/// NFS and FUSE keep a file that was open at its removal under such a name, until a moment after its close.
const HIDDEN_PREFIXES: [&[u8]; 2] = [b".nfs", b".fuse_hidden"];
const RMDIR_BACKOFF_MILLIS: [u64; 4] = [10, 40, 160, 640];

pub struct Names {
    pub fetch: Fetcher,
    pub lookups: &'static Lookups,
    pub writes: Writes,
}

/// A name in a directory that has been found on the source.
struct Place<'a> {
    dir: FileId,
    name: &'a [u8],
    located: SourceFile,
    /// What has the name, if the table knows.
    child: Option<FileId>,
}

fn unless_done(result: rustix::io::Result<usize>, call: &Call, sign: Errno) -> rustix::io::Result<()> {
    result.map(drop).or_else(|errno| if call.resent && errno == sign { Ok(()) } else { Err(errno) })
}

impl Names {
    fn place<'a>(&self, actor: &Actor, name: &'a Name) -> Result<Place<'a>> {
        let names = self.fetch.names.read();
        let dir = names.resolve(name.dir)?;
        let child = names.child(dir, &name.name);
        drop(names);
        if self.fetch.frozen(dir).is_some_and(|dir| dir.child(&name.name).is_some()) {
            return Err(Errno::ROFS.into());
        }
        Ok(Place { dir, name: &name.name, located: self.fetch.locate(actor, dir)?.0, child })
    }

    /// The gates of these files, taken in one order by all.
    fn gates<const N: usize>(&self, mut files: [Option<FileId>; N]) -> Vec<Pass> {
        files.sort_unstable();
        let mut files: Vec<FileId> = files.into_iter().flatten().collect();
        files.dedup();
        files.into_iter().filter_map(|file| self.fetch.handles.descriptors.gates.change(file)).collect()
    }

    /// Runs `request` on the first place's directory. If it succeeds, `update` shows the same change in the table
    /// before any request that waits for these names goes on.
    fn change<T, U>(
        &self,
        actor: &Actor,
        places: &[&Place],
        request: impl FnMut(&dyn Source, &OwnedFd) -> rustix::io::Result<T>,
        update: impl FnOnce(&mut Table, T) -> Result<U>,
    ) -> Result<U> {
        let fetch = self.fetch;
        fetch.write(|names| places.iter().for_each(|place| names.begin_change(place.dir, place.name)));
        let result = fetch.on_file(actor, &places[0].located, Traffic::Operation, request);
        let updated = fetch.write(|names| {
            places.iter().for_each(|place| names.end_change(place.dir, place.name));
            if matches!(result, Err(Error::Os(errno)) if is_gone(errno)) {
                places.iter().for_each(|place| names.invalidate_ancestry(place.dir));
            }
            update(names, result?)
        });
        fetch.resolver().trim_if_due();
        updated
    }

    /// `make` makes the name, and returns its attributes.
    fn add<T>(
        &self,
        actor: &Actor,
        place: &Place,
        make: impl FnMut(&dyn Source, &OwnedFd) -> rustix::io::Result<(Attr, T)>,
    ) -> Result<(FileId, Attr, T)> {
        let asked = self.fetch.clock.tick();
        self.change(actor, &[place], make, |names, (attr, made)| {
            let id = names.add(place.dir, place.name, kind_of(FileType::from_raw_mode(attr.mode)))?;
            names.record(id, &attr, &names.stamp().at(asked)).map(|()| (id, attr, made))
        })
    }

    fn entry(&self, id: FileId, attr: Attr) -> Result<Entry> {
        Ok(self.lookups.entry(id, attr, None).ok_or(Errno::STALE)?)
    }

    pub fn create(&self, call: &Call, name: &Name, flags: OFlags, mode: NewMode) -> Result<Entry> {
        let (fetch, actor) = (self.fetch, self.fetch.actor(call)?);
        let place = self.place(&actor, name)?;
        let wanted = source_flags(flags) | if call.resent { OFlags::empty() } else { flags & OFlags::EXCL };
        let created = self.add(&actor, &place, |source, dir| {
            let fd = create(dir, place.name, wanted, mode)?;
            Ok((source.stat(&fd, Freshness::AsShown)?, fd))
        });
        // If something else has taken the name since it was looked up, the kernel must see what.
        let (file, attr, fd) = match created {
            Err(Error::Os(Errno::LOOP | Errno::NXIO)) => Err(Errno::STALE.into()),
            Ok((_, attr, _)) if !FileType::from_raw_mode(attr.mode).is_file() => Err(Errno::STALE.into()),
            created => created,
        }?;
        let source = fetch.handles.descriptors.track(file, fd, join(&place.located.path, place.name));
        let handle = Arc::new(Handle::new(call.id, actor.user.clone(), flags | OFlags::CREATE));
        // Only a file that was made elsewhere just now can be open already.
        let attach = || {
            self.entry(file, attr).and_then(|entry| {
                self.writes.attach(entry.attr.ino, &handle, source.clone(), attr).map(|()| entry)
            })
        };
        let entry = attach().or_else(|error| {
            is_stale(&error).then(|| fetch.write(|names| names.new_epoch(names.ino(file)))).ok_or(error)?;
            attach()
        })?;
        let size = if flags.contains(OFlags::TRUNC) { 0 } else { attr.size };
        Ok(Entry { name_ttl: entry.name_ttl, ..expired(entry.attr.ino, Attr { size, ..attr }) })
    }

    pub fn make(&self, call: &Call, name: &Name, node: &NewNode) -> Result<Entry> {
        let (fetch, actor) = (self.fetch, self.fetch.actor(call)?);
        let linked =
            if let NewNode::Link(ino) = *node { Some((ino, fetch.names.read().resolve(ino)?)) } else { None };
        // A new link would move its ctime.
        linked.map_or(Ok(()), |(_, id)| fetch.refuse_if_frozen(id))?;
        let (place, _gates) = (self.place(&actor, name)?, self.gates([linked.map(|(_, id)| id)]));
        let target =
            linked.map(|(_, id)| fetch.locate(&actor, id).map(|(target, _)| Arc::new(target))).transpose()?;
        let before =
            target.as_ref().map(|target| fetch.stat_file(&actor, target, Freshness::AsShown)).transpose()?;
        if let Some(((ino, _), before)) = linked.zip(before) {
            fetch.names.note_link(before.ino, fetch.names.shown_number(ino, &before));
        }
        let restamp = linked
            .zip(target.clone())
            .and_then(|((_, id), target)| fetch.open_files.before_restamp(&actor, id, target));
        let (id, attr, ()) = self.add(&actor, &place, |source, dir| {
            let target = target.as_ref().map(|target| &target.fd);
            unless_done(
                source.change(dir, Change::Make { name: place.name, node, target }),
                call,
                Errno::EXIST,
            )?;
            let made = rustix::fs::openat(
                dir,
                place.name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            Ok((source.stat(&made, Freshness::AsShown)?, ()))
        })?;
        if let Some((_, linked)) = linked {
            fetch.write(|names| {
                names.note_changed(linked, Some(attr.ino));
                names.invalidate(linked);
            });
            self.restamp(&actor, linked, restamp);
        }
        self.entry(id, attr)
    }

    fn restamp(&self, actor: &Actor, file: FileId, restamp: Option<Restamp>) {
        restamp
            .and_then(|restamp| self.fetch.open_files.restamp(actor, restamp))
            .inspect(|copy| self.fetch.write_behind.save_row(file, copy));
    }

    /// Makes ready for the file that has this name to lose it.
    fn let_go(&self, actor: &Actor, place: &Place) -> Option<Restamp> {
        let (file, names) = (place.child?, self.fetch.names.read());
        let (ino, attr, kind) = (names.ino(file), names.attr(file), names.kind(file));
        drop(names);
        attr.inspect(|attr| self.lookups.removed.put(ino, Attr { nlink: 0, ..*attr }));
        (kind == Some(Kind::File)).then(|| self.fetch.open_files.let_go(actor, file))?
    }

    fn note_unlinked(&self, actor: &Actor, file: Option<FileId>, restamp: Option<Restamp>) {
        let Some(file) = file else { return };
        for inode in self.fetch.handles.inodes_of(file) {
            let links = &mut inode.state.lock().attr.nlink;
            *links = links.saturating_sub(1);
        }
        self.restamp(actor, file, restamp);
    }

    pub fn remove(&self, call: &Call, name: &Name, is_dir: bool) -> Result<()> {
        let actor = self.fetch.actor(call)?;
        let place = self.place(&actor, name)?;
        let (_gates, restamp) = (self.gates([place.child]), self.let_go(&actor, &place));
        let request = |source: &dyn Source, dir: &_| {
            unless_done(source.change(dir, Change::Remove { name: place.name, is_dir }), call, Errno::NOENT)
        };
        let unlink =
            |names: &mut Table, ()| Ok(names.child(place.dir, place.name).inspect(|&id| names.unlink(id)));
        let mut removed = self.change(&actor, &[&place], request, unlink);
        for millis in RMDIR_BACKOFF_MILLIS {
            if removed == Err(Errno::NOTEMPTY.into()) && self.holds_only_hidden_files(&actor, &place) {
                // Nothing tells when the source's client has removed them.
                std::thread::sleep(Duration::from_millis(millis));
                removed = self.change(&actor, &[&place], request, unlink);
            }
        }
        removed.map(|file| self.note_unlinked(&actor, file, restamp))
    }

    fn holds_only_hidden_files(&self, actor: &Actor, place: &Place) -> bool {
        let mut is_hidden = |name: &[u8], _| {
            if HIDDEN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                Ok(())
            } else {
                Err(Errno::NOTEMPTY)
            }
        };
        let list = |source: &dyn Source, path: &[u8]| {
            source.list(&source.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?, &mut is_hidden)
        };
        matches!(self.fetch.on_path(actor, (place.dir, Some(place.name)), list), Ok((Ok(()), _)))
    }

    pub fn rename(&self, call: &Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let (fetch, actor, exchanges) =
            (self.fetch, self.fetch.actor(call)?, flags.contains(RenameFlags::EXCHANGE));
        if call.resent && exchanges {
            return Err(Errno::IO.into());
        }
        let (from, to) = (self.place(&actor, from)?, self.place(&actor, to)?);
        let _gates = self.gates([from.child, to.child]);
        let moved = [from.child, to.child.filter(|_| exchanges)].map(|file| {
            let (located, _) =
                fetch.locate(&actor, file.filter(|&file| fetch.open_files.has_copies(file))?).ok()?;
            Some((file?, fetch.open_files.before_restamp(&actor, file?, Arc::new(located))))
        });
        let replaced = if exchanges { None } else { self.let_go(&actor, &to) };
        let change = Change::Rename { name: from.name, to: (&to.located.fd, to.name), flags };
        let request =
            |source: &dyn Source, dir: &_| unless_done(source.change(dir, change), call, Errno::NOENT);
        let unlinked = self.change(&actor, &[&from, &to], request, |names, ()| {
            let is_dir =
                |place: &Place| names.child(place.dir, place.name).is_some_and(|id| names.is_dir(id));
            if is_dir(&from) || is_dir(&to) {
                let [from, to] =
                    [&from, &to].map(|place| join(&names.path(place.dir).unwrap_or_default(), place.name));
                fetch.cache.store.index.rename_dir(&from, &to, exchanges);
            }
            Ok(names.move_name((from.dir, from.name), (to.dir, to.name), exchanges, call.resent))
        })?;
        moved.into_iter().flatten().for_each(|(file, restamp)| self.restamp(&actor, file, restamp));
        self.note_unlinked(&actor, unlinked, replaced);
        Ok(())
    }
}

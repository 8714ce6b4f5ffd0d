//! Makes, removes and moves names, on the source first and then in the table.
//!
//! A request that was resent may have been carried out by the server that died, so the error that a second
//! attempt would meet counts as success.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{
    Attr, Call, Entry, Errno, Error, FileType, Ino, Name, NewMode, NewNode, Opened, Result,
};
use foreread_predictor::{FileId, Kind};
use rustix::fs::{Mode, OFlags, RenameFlags};

use super::attributes::Attributes;
use super::entries::Entries;
use super::lookup::Lookups;
use super::routes::Routes;
use super::writers::Writers;
use crate::coherence::{Renames, Restamp};
use crate::gates::{Gates, Pass};
use crate::handles::{Descriptors, Handles, Opener, source_flags};
use crate::locator::{Locator, is_stale};
use crate::metadata::Metadata;
use crate::namespace::{Namespace, Table, id_of, kind_of};
use crate::source::{Actor, Change, Client, Freshness, Source, SourceFile, create, is_gone, join};
use crate::store::Directory;

/// NFS and FUSE keep a file that was open at its removal under such a name, until a moment after its close.
const HIDDEN_PREFIXES: [&[u8]; 2] = [b".nfs", b".fuse_hidden"];
const RMDIR_BACKOFF_MILLIS: [u64; 4] = [10, 40, 160, 640];

pub struct Names {
    pub names: Arc<Namespace>,
    pub metadata: Arc<dyn Metadata>,
    pub locator: Arc<Locator>,
    pub client: Arc<Client>,
    pub gates: Arc<Gates>,
    pub directory: Arc<Directory>,
    pub handles: Arc<Handles>,
    pub descriptors: Arc<Descriptors>,
    pub renames: Arc<Renames>,
    pub entries: Arc<Entries>,
    pub lookups: Arc<Lookups>,
    pub attributes: Arc<Attributes>,
    pub routes: Arc<Routes>,
    pub writers: Arc<Writers>,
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
        let names = self.names.read();
        let dir = names.resolve(name.dir)?;
        let child = names.child(dir, &name.name);
        drop(names);
        self.metadata.check_mutable(dir, Some(&name.name))?;
        Ok(Place { dir, name: &name.name, located: self.locator.locate(actor, dir)?, child })
    }

    /// The gates of these files, taken in one order by all.
    fn gates<const N: usize>(&self, mut files: [Option<FileId>; N]) -> Vec<Pass> {
        files.sort_unstable();
        let mut files: Vec<FileId> = files.into_iter().flatten().collect();
        files.dedup();
        files.into_iter().filter_map(|file| self.gates.change(file)).collect()
    }

    /// Runs `request` on the source. If it succeeds, `update` shows the same change in the table before any request that
    /// waits for these names goes on.
    fn change<T, U>(
        &self,
        actor: &Actor,
        places: &[&Place],
        request: impl FnMut(&dyn Source) -> rustix::io::Result<T>,
        update: impl FnOnce(&mut Table, T) -> Result<U>,
    ) -> Result<U> {
        self.names.write(|names| places.iter().for_each(|place| names.begin_change(place.dir, place.name)));
        let result = self.client.ask(actor, &places[0].located, request);
        self.names.write(|names| {
            places.iter().for_each(|place| names.end_change(place.dir, place.name));
            if matches!(result, Err(Error::Os(errno)) if is_gone(errno)) {
                places.iter().for_each(|place| names.invalidate_ancestry(place.dir));
            }
            update(names, result?)
        })
    }

    /// `make` makes the name, and returns a descriptor of what it made.
    fn add(
        &self,
        actor: &Actor,
        place: &Place,
        mut make: impl FnMut(&dyn Source) -> rustix::io::Result<OwnedFd>,
    ) -> Result<(FileId, Attr, SourceFile)> {
        let (asked, path) = (self.names.read().stamp().tick, join(&place.located.path, place.name));
        let request = |source: &dyn Source| {
            let made = SourceFile::new(make(source)?, &path);
            Ok((source.stat(&made, Freshness::AsShown)?, made))
        };
        self.change(actor, &[place], request, |names, (attr, made)| {
            let id = names.add(place.dir, place.name, kind_of(FileType::from_raw_mode(attr.mode)))?;
            names.record(id, &attr, &names.stamp().at(asked))?;
            Ok((id, attr, made))
        })
    }

    fn entry(&self, id: FileId, attr: Attr) -> Result<Entry> {
        self.entries
            .named(id, attr, None)
            .ok_or_else(|| Error::because(Errno::STALE, "the new name has gone already"))
    }

    pub fn create(&self, call: &Call, name: &Name, flags: OFlags, mode: NewMode) -> Result<(Entry, Opened)> {
        let actor = self.client.actor(call)?;
        let place = self.place(&actor, name)?;
        let wanted = source_flags(flags) | if call.resent { OFlags::empty() } else { flags & OFlags::EXCL };
        let (file, attr, made) = match self
            .add(&actor, &place, |_| create(&place.located, Some(place.name), wanted, mode))
        {
            Ok(created @ (_, attr, _)) if FileType::from_raw_mode(attr.mode).is_file() => created,
            Ok(_) | Err(Error::Os(Errno::LOOP | Errno::NXIO)) => {
                return Err(Error::because(Errno::STALE, "something other than a file has taken the name"));
            }
            Err(error) => return Err(error),
        };
        let source = made.holding(self.gates.descriptor(file));
        let opener = Opener { id: call.id, user: actor.user, flags: flags | OFlags::CREATE, reader: None };
        let attach = || {
            let entry = self.entry(file, attr)?;
            Result::Ok((entry, self.writers.attach(entry.attr.ino, opener.clone(), source.clone(), attr)?))
        };
        // Only a file that was made elsewhere just now can be open already.
        let (entry, handle) = match attach() {
            Err(error) if is_stale(&error) => {
                self.names.write(|names| names.new_incarnation(names.ino(file)));
                attach()
            }
            attached => attached,
        }?;
        let size = if flags.contains(OFlags::TRUNC) { 0 } else { attr.size };
        let entry =
            Entry { name_ttl: entry.name_ttl, ..self.entries.expired(entry.attr.ino, Attr { size, ..attr }) };
        Ok((entry, self.routes.opened(&handle)))
    }

    pub fn create_unnamed(
        &self,
        call: &Call,
        dir: Ino,
        flags: OFlags,
        mode: NewMode,
    ) -> Result<(Entry, Opened)> {
        let actor = self.client.actor(call)?;
        let dir = self.names.read().resolve(dir)?;
        let dir = self.locator.locate(&actor, dir)?;
        let fd = self
            .client
            .ask(&actor, &dir, |_| create(&dir, None, source_flags(flags) | flags & OFlags::EXCL, mode))?;
        let ino = self.names.write(Table::unnamed_ino);
        let source = self.descriptors.track(id_of(ino), fd, &join(&dir.path, b"/"));
        let attr = self.client.stat(&actor, &source, Freshness::AsShown)?;
        let opener = Opener { id: call.id, user: actor.user, flags: flags - OFlags::TRUNC, reader: None };
        let handle = self.writers.attach(ino, opener, source, Attr { nlink: 0, ..attr })?;
        Ok((self.entries.expired(ino, attr), self.routes.opened(&handle)))
    }

    pub fn make(&self, call: &Call, name: &Name, node: &NewNode) -> Result<Entry> {
        let actor = self.client.actor(call)?;
        let place = self.place(&actor, name)?;
        let (id, attr) = match *node {
            NewNode::Link(ino) => self.link(call, &actor, &place, ino)?,
            _ => self.make_node(call, &actor, &place, node, None)?,
        };
        self.entry(id, attr)
    }

    fn make_node(
        &self,
        call: &Call,
        actor: &Actor,
        place: &Place,
        node: &NewNode,
        target: Option<&SourceFile>,
    ) -> Result<(FileId, Attr)> {
        let (id, attr, _) = self.add(actor, place, |source| {
            unless_done(
                source.change(&place.located, Change::Make { name: place.name, node, target }),
                call,
                Errno::EXIST,
            )?;
            rustix::fs::openat(
                &place.located.fd,
                place.name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        })?;
        Ok((id, attr))
    }

    fn link(&self, call: &Call, actor: &Actor, place: &Place, ino: Ino) -> Result<(FileId, Attr)> {
        let linked = id_of(ino);
        // A new link would move a frozen file's ctime.
        self.metadata.check_mutable(linked, None)?;
        let _gate = self.gates.change(linked);
        let target = self.attributes.source(actor, ino)?;
        let before = self.client.stat(actor, &target, Freshness::AsShown)?;
        self.names.note_link(before.ino, self.names.shown_number(ino, &before));
        let restamp = self.renames.before_restamp(actor, linked, target.clone());
        let (id, attr) = self.make_node(call, actor, place, &NewNode::Link(ino), Some(&target))?;
        self.names.write(|names| {
            names.note_changed(linked, Some(attr.ino));
            names.invalidate(linked);
        });
        self.renames.restamp(actor, restamp);
        Ok((id, attr))
    }

    /// Makes ready for the file that has this name to lose it.
    fn prepare_unlink(&self, actor: &Actor, place: &Place) -> Option<Restamp> {
        let (file, names) = (place.child?, self.names.read());
        let (ino, attr, kind) = (names.ino(file), names.attr(file), names.kind(file));
        drop(names);
        if let Some(attr) = attr {
            self.lookups.note_removal(ino, attr);
        }
        (kind == Some(Kind::File)).then(|| self.renames.prepare_unlink(actor, file))?
    }

    fn note_unlinked(&self, actor: &Actor, file: Option<FileId>, restamp: Option<Restamp>) {
        for inode in file.into_iter().flat_map(|file| self.handles.inodes_of(file)) {
            inode.update_attr(|attr| attr.nlink = attr.nlink.saturating_sub(1));
        }
        self.renames.restamp(actor, restamp);
    }

    pub fn remove(&self, call: &Call, name: &Name, is_dir: bool) -> Result<()> {
        let actor = self.client.actor(call)?;
        let place = self.place(&actor, name)?;
        let _gates = self.gates([place.child]);
        let restamp = self.prepare_unlink(&actor, &place);
        let request = |source: &dyn Source| {
            unless_done(
                source.change(&place.located, Change::Remove { name: place.name, is_dir }),
                call,
                Errno::NOENT,
            )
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
        let mut is_hidden =
            |name: &[u8], _| match HIDDEN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                true => Ok(()),
                false => Err(Errno::NOTEMPTY),
            };
        let list = |source: &dyn Source, path: &[u8]| {
            source.list(&source.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?, &mut is_hidden)
        };
        matches!(self.locator.on_path(actor, (place.dir, Some(place.name)), list), Ok((Ok(()), _)))
    }

    fn before_move(&self, actor: &Actor, file: Option<FileId>) -> Option<Restamp> {
        let file = file.filter(|&file| self.renames.has_copies(file))?;
        self.renames.before_restamp(actor, file, Arc::new(self.locator.locate(actor, file).ok()?))
    }

    pub fn rename(&self, call: &Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let (actor, exchanges) = (self.client.actor(call)?, flags.contains(RenameFlags::EXCHANGE));
        if call.resent && exchanges {
            return Err(Error::because(Errno::IO, "a server that died may have exchanged the names already"));
        }
        let (from, to) = (self.place(&actor, from)?, self.place(&actor, to)?);
        let _gates = self.gates([from.child, to.child]);
        let moved = [from.child, to.child.filter(|_| exchanges)].map(|file| self.before_move(&actor, file));
        let replaced = if exchanges { None } else { self.prepare_unlink(&actor, &to) };
        let change = Change::Rename { name: from.name, to: (&to.located, to.name), flags };
        let request =
            |source: &dyn Source| unless_done(source.change(&from.located, change), call, Errno::NOENT);
        let unlinked = self.change(&actor, &[&from, &to], request, |names, ()| {
            let is_dir =
                |place: &Place| names.child(place.dir, place.name).is_some_and(|id| names.is_dir(id));
            if is_dir(&from) || is_dir(&to) {
                let [from, to] =
                    [&from, &to].map(|place| join(&names.path(place.dir).unwrap_or_default(), place.name));
                self.directory.index().rename_dir(&from, &to, exchanges);
            }
            Ok(names.move_name((from.dir, from.name), (to.dir, to.name), exchanges, call.resent))
        })?;
        moved.into_iter().for_each(|restamp| self.renames.restamp(&actor, restamp));
        self.note_unlinked(&actor, unlinked, replaced);
        Ok(())
    }
}

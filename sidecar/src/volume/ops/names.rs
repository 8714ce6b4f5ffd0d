//! Makes, removes and moves names, on the source first and then in the table.
//!
//! A request that was resent may have been carried out by the server that died, so the error that a second
//! attempt would meet counts as success.

use std::os::fd::OwnedFd;

use foreread_fuse_shim::{Attr, Call, Entry, Errno, FileType, Name, NewNode, Result};
use foreread_predictor::FileId;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};

use crate::volume::Volume;
use crate::volume::data::Moving;
use crate::volume::namespace::Subject;
use crate::volume::requests::{Asked, apart, is_gone};
use crate::volume::source::{Actor, Traffic, creation_mode, path_to};
use crate::volume::state::State;

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

fn unless_done(result: rustix::io::Result<()>, call: &Call, sign: Errno) -> rustix::io::Result<()> {
    result.or_else(|errno| if call.resent && errno == sign { Ok(()) } else { Err(errno) })
}

impl State {
    fn begin_change(&mut self, name: &Name) -> Result<FileId> {
        let dir = self.names.resolve(name.dir)?;
        self.names.changes.begin(Subject::name(dir, &name.name));
        Ok(dir)
    }

    /// After a failure, the table cannot tell what the source has under the name.
    fn end_change(&mut self, dir: FileId, name: &[u8], succeeded: bool) {
        self.names.changes.end(Subject::name(dir, name));
        self.names.doubt_attr(dir);
        self.names.note_entry_changed(dir);
        if let Some(id) = self.names.child(dir, name) {
            self.note_changed(id, None);
        }
        if !succeeded {
            self.names.doubt_names(dir, Some(name));
        }
    }

    /// The name was removed through the mount.
    fn unlinked(&mut self, id: FileId) {
        if let Some(inode) = self.handles.inode_mut(self.names.ino(id)) {
            inode.attr.nlink = inode.attr.nlink.saturating_sub(1);
        }
        self.names.note_unlinked(id);
        self.forget(id);
    }
}

impl Volume {
    /// Runs `request` on a directory and its path, to change a name in it.
    fn in_dir<T>(
        &self,
        actor: &Actor,
        dir: FileId,
        mut request: impl FnMut(&OwnedFd, &[u8]) -> rustix::io::Result<T>,
    ) -> Result<(T, Asked)> {
        let open = |path: &[u8]| self.source.tree.open(path, DIRECTORY, Mode::empty());
        let (answer, asked) = self.on_node(actor, dir, |path| apart(request(&open(path)?, path)))?;
        Ok((answer?, asked))
    }

    /// `make` makes the name, and returns its attributes.
    pub(super) fn add_name<T>(
        &self,
        actor: &Actor,
        name: &Name,
        make: impl FnMut(&OwnedFd, &[u8]) -> rustix::io::Result<(Attr, T)>,
    ) -> Result<(FileId, Attr, T)> {
        let dir = self.state().begin_change(name)?;
        let made = self.in_dir(actor, dir, make);
        let mut state = self.state();
        state.end_change(dir, &name.name, made.is_ok());
        let ((attr, made), asked) = made?;
        let asked = Asked { moment: state.names.changes.now(), ..asked };
        let id = state.found(dir, &name.name, &attr, &asked)?;
        self.trim_if_crowded(&mut state);
        Ok((id, attr, made))
    }

    pub(super) fn make_name(&self, call: &Call, name: &Name, node: &NewNode) -> Result<Entry> {
        let (actor, new) = (self.actor(call)?, &*name.name);
        let linked =
            if let NewNode::Link(ino) = node { Some(self.state().names.resolve(*ino)?) } else { None };
        let _moving = linked.map(|id| self.keep_readable(&actor, id));
        let target =
            linked.map(|id| self.on_node(&actor, id, |path| self.source.tree.locate(path))).transpose()?;
        let made = self.add_name(&actor, name, |dir, _| {
            let made = match (node, &target) {
                (NewNode::Dir(mode), _) => rustix::fs::mkdirat(dir, new, creation_mode(*mode)),
                (NewNode::Symlink(target), _) => rustix::fs::symlinkat(&**target, dir, new),
                (NewNode::Special { mode, rdev }, _) => {
                    let (major, minor) = ((rdev >> 8) & 0xfff, (rdev & 0xff) | ((rdev >> 12) & 0xf_ff00));
                    let (kind, device) =
                        (FileType::from_raw_mode(mode.mode), rustix::fs::makedev(major, minor));
                    rustix::fs::mknodat(dir, new, kind, creation_mode(*mode), device)
                }
                (NewNode::Link(_), Some((fd, _))) => {
                    rustix::fs::linkat(CWD, path_to(fd), dir, new, AtFlags::SYMLINK_FOLLOW)
                }
                (NewNode::Link(_), None) => Err(Errno::INVAL),
            };
            unless_done(made, call, Errno::EXIST)?;
            let fd = rustix::fs::openat(
                dir,
                new,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            Ok((self.source.tree.stat(fd)?, ()))
        });
        let (id, attr, ()) = made?;
        let mut state = self.state();
        if let Some(linked) = linked {
            let ino = state.names.ino(linked);
            state.memos.link_inos.get_or_insert(attr.ino, || ino);
            state.note_changed(linked, Some(attr.ino));
            state.doubt(linked);
            state.expire_name(linked);
        }
        Ok(state.latest_entry(id, attr))
    }

    /// Makes ready for the name to go. NFS keeps a file that is still open under a hidden name, which would
    /// block the removal of its directory.
    fn let_go(&self, actor: &Actor, name: &Name) -> Option<Moving<'_>> {
        let state = self.state();
        let id = state.names.resolve(name.dir).ok().and_then(|dir| state.names.child(dir, &name.name));
        let named = id.map(|id| (id, state.names.ino(id)));
        drop(state);
        let moving = named.map(|(id, ino)| {
            self.await_release(ino);
            self.keep_readable(actor, id)
        });
        self.transfers.descriptors.await_closes();
        moving
    }

    pub(super) fn remove_name(&self, call: &Call, name: &Name, is_dir: bool) -> Result<()> {
        let actor = self.actor(call)?;
        let _moving = self.let_go(&actor, name);
        let dir = self.state().begin_change(name)?;
        let flags = if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let removed = self.in_dir(&actor, dir, |dir, _| {
            unless_done(rustix::fs::unlinkat(dir, &*name.name, flags), call, Errno::NOENT)
        });
        let mut state = self.state();
        state.end_change(dir, &name.name, removed.is_ok());
        if let Some(id) = state.names.child(dir, &name.name).filter(|_| removed.is_ok()) {
            state.unlinked(id);
            self.trim_if_crowded(&mut state);
        }
        removed.map(drop)
    }

    pub(super) fn move_name(&self, call: &Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        if call.resent && exchanges {
            return Err(Errno::IO.into());
        }
        let actor = self.actor(call)?;
        let _moving = [from, to].map(|name| self.let_go(&actor, name));
        self.source.admit(&actor, &[], Traffic::Operation);
        let state = self.state();
        let (from_dir, to_dir) = (state.names.resolve(from.dir)?, state.names.resolve(to.dir)?);
        let is_dir =
            |dir, name: &Name| state.names.child(dir, &name.name).is_some_and(|id| state.names.is_dir(id));
        let moves_paths = is_dir(from_dir, from) || is_dir(to_dir, to);
        drop(state);
        let _paths = if moves_paths { Ok(self.renames.write()) } else { Err(self.renames.read()) };

        let mut state = self.state();
        let from_path = state.names.path(from_dir).ok_or(Errno::STALE)?;
        let to_path = state.names.path(to_dir).ok_or(Errno::STALE)?;
        state.begin_change(from).and_then(|_| state.begin_change(to))?;
        drop(state);
        let moved = self.source.run(&actor, Traffic::Operation, || {
            let open = |path| self.source.tree.open(path, DIRECTORY, Mode::empty());
            let moved =
                rustix::fs::renameat_with(open(&from_path)?, &*from.name, open(&to_path)?, &*to.name, flags);
            unless_done(moved, call, Errno::NOENT)
        });

        let mut state = self.state();
        state.end_change(from_dir, &from.name, moved.is_ok());
        state.end_change(to_dir, &to.name, moved.is_ok());
        if moved.is_err_and(is_gone) {
            [from_dir, to_dir].into_iter().for_each(|dir| state.names.doubt_ancestry(dir));
        }
        moved?;
        let (source, target) = (state.names.child(from_dir, &from.name), state.names.child(to_dir, &to.name));
        match (source, target) {
            (Some(source), Some(target)) if exchanges => {
                // No file can have this name, so it is free for the moment in between.
                state.names.rename(target, to_dir, b"/");
                state.names.rename(source, to_dir, &to.name);
                state.names.rename(target, from_dir, &from.name);
            }
            (Some(source), _) if !exchanges => {
                // Renaming a link onto another link of the same file leaves both.
                if state.names.attr(source).is_some_and(|attr| attr.nlink > 1) && target.is_some() {
                    state.names.doubt_names(from_dir, Some(&from.name));
                }
                target
                    .filter(|&target| target != source)
                    .into_iter()
                    .for_each(|target| state.unlinked(target));
                state.names.rename(source, to_dir, &to.name);
            }
            (None, Some(_)) if call.resent => {}
            _ => {
                source.into_iter().chain(target).for_each(|id| state.forget(id));
                state.names.doubt_names(from_dir, Some(&from.name));
                state.names.doubt_names(to_dir, Some(&to.name));
            }
        }
        Ok(())
    }
}

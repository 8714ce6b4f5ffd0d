//! Asks the source about a name in the table, by its path, and records the answer.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Errno, Error, FileType, Result};
use foreread_predictor::FileId;
use rustix::fs::OFlags;

use crate::gates::Gates;
use crate::namespace::{Namespace, RequestStamp};
use crate::recent::Recent;
use crate::source::{Actor, Client, Freshness, Source, SourceFile, Traffic, is_gone, join, open_regular};

pub struct Locator {
    names: Arc<Namespace>,
    client: Arc<Client>,
    gates: Arc<Gates>,
    /// The directories and names of those that were found absent just now.
    vanished: Recent<FileId, (FileId, Box<[u8]>)>,
}

/// A regular file that has just been opened on the source.
pub struct SourceOpen {
    pub file: Arc<SourceFile>,
    pub attr: Attr,
    pub stamp: RequestStamp,
}

pub fn is_stale(error: &Error) -> bool {
    *error == Error::Os(Errno::STALE)
}

impl Locator {
    pub fn new(names: Arc<Namespace>, client: Arc<Client>, gates: Arc<Gates>) -> Locator {
        Locator { names, client, gates, vanished: Recent::new(Duration::from_secs(1)) }
    }

    /// The directory and the name that `id` had, if a request for it has just found nothing there.
    pub fn take_vanished(&self, id: FileId) -> Option<(FileId, Box<[u8]>)> {
        self.vanished.take(&id)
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
            let path = names.path(id).ok_or_else(|| Error::because(Errno::STALE, "the name has gone"))?;
            let stamp = names.stamp();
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
            self.names.write(|names| {
                if names.has_changed(names.subject_of_name(id), &stamp) {
                    return Ok(());
                }
                if errno != Errno::NOENT {
                    names.parent(id).into_iter().for_each(|dir| names.invalidate_listing(dir));
                    names.invalidate_ancestry(id);
                } else if let Some(dir) = names.parent(id) {
                    self.vanished.put(id, (dir, names.name(id).into()));
                }
                names.remove_external(id);
                Err(Error::because(Errno::STALE, "the name has gone from the source"))
            })?;
        }
    }

    /// A descriptor that names `id` and has not opened it.
    pub fn locate(&self, actor: &Actor, id: FileId) -> Result<SourceFile> {
        let (file, _) = self.on_node(actor, id, |source, path| source.open(path, OFlags::PATH))?;
        Ok(file)
    }

    /// Runs `request` on such a descriptor, and records the file's attributes too.
    pub fn inspect<T>(
        &self,
        actor: &Actor,
        id: FileId,
        mut request: impl FnMut(&SourceFile) -> T,
    ) -> Result<(Attr, T)> {
        let ((attr, answer), stamp) = self.on_node(actor, id, |source, path| {
            let file = source.open(path, OFlags::PATH)?;
            Ok((source.stat(&file, Freshness::AsShown)?, request(&file)))
        })?;
        self.names.write(|names| names.record(id, &attr, &stamp))?;
        Ok((attr, answer))
    }

    pub fn stat(&self, actor: &Actor, id: FileId, freshness: Freshness) -> Result<Attr> {
        let (attr, stamp) = self.on_node(actor, id, |source, path| source.stat_path(path, freshness))?;
        self.names.write(|names| names.record(id, &attr, &stamp))?;
        Ok(attr)
    }

    /// Opens a regular file. That gives its version, the actor's right to it, and close-to-open consistency at once.
    pub fn open(&self, actor: &Actor, id: FileId, flags: OFlags) -> Result<SourceOpen> {
        let ((file, attr), stamp) = self.on_node(actor, id, |source, path| {
            let pass = self.gates.descriptor(id);
            // Whatever has taken the file's place gives the error that a symlink would.
            let file = match open_regular(|flags| source.open(path, flags), flags) {
                Err(Errno::ISDIR | Errno::NXIO) => Err(Errno::LOOP),
                opened => opened,
            }?;
            let attr = source.stat(&file, Freshness::AsShown)?;
            if !FileType::from_raw_mode(attr.mode).is_file() {
                return Err(Errno::LOOP);
            }
            Ok((file.holding(pass), attr))
        })?;
        self.names.write(|names| names.record(id, &attr, &stamp))?;
        Ok(SourceOpen { file, attr, stamp })
    }
}

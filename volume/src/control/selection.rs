//! Finds the files that an operation acts on.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use foreread_host::paths::normalize;
use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;

use super::batch::Batch;
use super::paths::id_at;
use crate::fetch::{BACKGROUND, CONFIRMATION_LIFE, Fetcher};
use crate::source::{Actor, Source, Traffic};
use crate::steer::FileOperation;

/// As in the kernel.
const MAX_LINK_HOPS: usize = 40;

pub struct Selection<'a> {
    pub fetch: Fetcher,
    pub actor: &'a Actor,
    pub batch: &'a Batch,
    pub mountpoint: &'a Path,
}

impl Selection<'_> {
    /// The files at and below `paths`, each once, with those that links among them lead to.
    pub fn select(&self, operation: FileOperation, paths: &[&Path]) -> Vec<FileId> {
        let named = self.flat_map(paths, |path| {
            if operation == FileOperation::Refresh {
                self.invalidate_path(path);
            }
            id_at(self.fetch, self.actor, path, paths.len())
                .inspect_err(|&error| self.batch.fail(path, error))
                .ok()
        });
        // A share may hold millions of files that no job has touched, and these have nothing to do there.
        let mut found = match operation {
            FileOperation::Unpin | FileOperation::Evict | FileOperation::Refresh => self.known_below(named),
            FileOperation::Warm | FileOperation::Check | FileOperation::Pin => self.listed_below(named),
        };
        if operation == FileOperation::Refresh {
            self.batch.in_parallel(&self.of_kind(&found, Kind::Dir), |&dir| self.refresh_dir(dir));
            return self.fetch.names.filter(&found, |names, id| !names.is_dir(id));
        }
        found.extend(self.flat_map(&self.of_kind(&found, Kind::Symlink), |&link| self.follow(link)));
        let (mut files, mut seen) = (self.of_kind(&found, Kind::File), HashSet::new());
        files.retain(|&file| seen.insert(file));
        files
    }

    fn flat_map<T: Sync, I>(&self, items: &[T], each: impl Fn(&T) -> I + Sync) -> Vec<FileId>
    where
        I: IntoIterator<Item = FileId>,
    {
        let all = Mutex::new(Vec::new());
        self.batch.in_parallel(items, |item| {
            let ids = each(item);
            all.lock().extend(ids);
        });
        all.into_inner()
    }

    fn of_kind(&self, ids: &[FileId], kind: Kind) -> Vec<FileId> {
        self.fetch.names.filter(ids, |names, id| names.kind(id) == Some(kind))
    }

    fn listed_below(&self, mut level: Vec<FileId>) -> Vec<FileId> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        while !level.is_empty() {
            level.retain(|&id| seen.insert(id));
            found.extend_from_slice(&level);
            self.batch.progress.lock().files_total += self.of_kind(&level, Kind::File).len() as u64;
            level = self.flat_map(&self.of_kind(&level, Kind::Dir), |&dir| self.content_of(dir));
        }
        found
    }

    fn known_below(&self, named: Vec<FileId>) -> Vec<FileId> {
        let dirs: HashSet<FileId> = self.of_kind(&named, Kind::Dir).into_iter().collect();
        let mut found: HashSet<FileId> = named.into_iter().collect();
        if !dirs.is_empty() {
            found.extend(
                self.fetch.names.select(|names, id| names.ancestry(id).any(|above| dirs.contains(&above))),
            );
        }
        found.into_iter().collect()
    }

    fn content_of(&self, dir: FileId) -> Vec<FileId> {
        let listed = self.fetch.dirs.confirmed_listing(&BACKGROUND, self.actor, dir, CONFIRMATION_LIFE);
        listed
            .inspect_err(|&error| self.batch.fail(&self.fetch.names.path_of(dir), error))
            .map_or(Vec::new(), |listing| listing.ids.to_vec())
    }

    /// What a link leads to, if that is in the mount. A job that reads any other target bypasses the mount.
    fn follow(&self, link: FileId) -> Option<FileId> {
        let (fetch, mountpoint) = (self.fetch, self.mountpoint);
        let step = |&link: &FileId| {
            let target = match fetch.frozen(link) {
                Some(link) => link.entry.target.to_vec(),
                None => {
                    let (located, _) = fetch.locate(self.actor, link).ok()?;
                    let read = |_: &dyn Source, fd: &_| rustix::fs::readlinkat(fd, "", Vec::new());
                    fetch.on_file(self.actor, &located, Traffic::Operation, read).ok()?.into_bytes()
                }
            };
            let place = mountpoint.join(fetch.names.path_of(link));
            let target = normalize(&place.with_file_name(OsStr::from_bytes(&target)));
            id_at(fetch, self.actor, target.strip_prefix(mountpoint).ok()?, 1).ok()
        };
        let is_link = |id: &FileId| fetch.names.read().kind(*id) == Some(Kind::Symlink);
        let hops = std::iter::successors(Some(link), |id| Some(id).filter(|id| is_link(id)).and_then(step));
        hops.take(MAX_LINK_HOPS).find(|id| !is_link(id))
    }

    /// The path may have been made since the table found it missing.
    fn invalidate_path(&self, path: &Path) {
        self.fetch.write(|names| {
            path.iter().try_fold(FileId::ROOT, |dir, name| {
                let child = names.child(dir, name.as_encoded_bytes());
                child.is_none().then(|| (names.invalidate(dir), names.invalidate_listing(dir)));
                child
            })
        });
    }

    fn refresh_dir(&self, dir: FileId) {
        let fetch = self.fetch;
        let was_listed = fetch.write(|names| {
            names.invalidate(dir);
            names.invalidate_listing(dir);
            names.latest_listing(dir).is_some()
        });
        let asked = if was_listed {
            fetch.dirs.list(self.actor, dir).map(drop)
        } else {
            fetch.dirs.confirm(self.actor, dir)
        };
        if let Err(error) = asked
            && fetch.names.read().path(dir).is_some()
        {
            self.batch.fail(&fetch.names.path_of(dir), error);
        }
    }
}

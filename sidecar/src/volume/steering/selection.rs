//! Finds the files that an operation acts on.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;

use super::files::Batch;
use crate::paths::normalize;
use crate::steer::FileOperation;
use crate::volume::OWN_CALL;

/// A scan of the table lets go of it after this many names, so that opens do not wait.
const NAMES_IN_A_SLICE: usize = 4096;
/// As in the kernel.
const MAX_LINK_HOPS: usize = 40;

impl Batch<'_> {
    /// The files at and below `paths`, each once, with those that links among them lead to.
    pub(super) fn select(&self, paths: &[&Path]) -> Vec<FileId> {
        let named = self.flat_map(paths, |path| {
            if self.operation == FileOperation::Refresh {
                self.doubt_path(path);
            }
            self.volume
                .id_at(&self.actor, path, paths.len())
                .inspect_err(|&error| self.fail(path, error))
                .ok()
        });
        // A share may hold millions of files that no job has touched, and these have nothing to do there.
        let mut found = match self.operation {
            FileOperation::Unpin | FileOperation::Evict | FileOperation::Refresh => self.known_below(named),
            FileOperation::Warm | FileOperation::Check | FileOperation::Pin => self.listed_below(named),
        };
        if self.operation == FileOperation::Refresh {
            self.in_parallel(&self.of_kind(&found, Kind::Dir), |&dir| self.refresh_dir(dir));
            return found.into_iter().filter(|&id| !self.volume.state().names.is_dir(id)).collect();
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
        self.in_parallel(items, |item| {
            let ids = each(item);
            all.lock().extend(ids);
        });
        all.into_inner()
    }

    fn of_kind(&self, ids: &[FileId], kind: Kind) -> Vec<FileId> {
        let mut chosen = Vec::new();
        for slice in ids.chunks(NAMES_IN_A_SLICE) {
            let state = self.volume.state();
            chosen.extend(slice.iter().filter(|&&id| state.names.kind(id) == Some(kind)));
        }
        chosen
    }

    fn listed_below(&self, mut level: Vec<FileId>) -> Vec<FileId> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        while !level.is_empty() {
            level.retain(|&id| seen.insert(id));
            found.extend_from_slice(&level);
            self.progress.lock().files_total += self.of_kind(&level, Kind::File).len() as u64;
            level = self.flat_map(&self.of_kind(&level, Kind::Dir), |&dir| self.content_of(dir));
        }
        found
    }

    fn known_below(&self, named: Vec<FileId>) -> Vec<FileId> {
        let dirs: HashSet<FileId> = self.of_kind(&named, Kind::Dir).into_iter().collect();
        let mut found: HashSet<FileId> = named.into_iter().collect();
        let all: Vec<FileId> =
            if dirs.is_empty() { Vec::new() } else { self.volume.state().names.ids().collect() };
        for slice in all.chunks(NAMES_IN_A_SLICE) {
            let state = self.volume.state();
            found.extend(
                slice.iter().filter(|&&id| state.names.ancestry(id).any(|above| dirs.contains(&above))),
            );
        }
        found.into_iter().collect()
    }

    fn content_of(&self, dir: FileId) -> Vec<FileId> {
        let path = self.volume.state().path_of(dir);
        let listed = self.volume.listing(&OWN_CALL, &self.actor, dir);
        listed.inspect_err(|&error| self.fail(&path, error)).map_or(Vec::new(), |ids| ids.to_vec())
    }

    /// What a link leads to, if that is in the mount. A job that reads any other target bypasses the mount.
    fn follow(&self, link: FileId) -> Option<FileId> {
        let (volume, mountpoint) = (self.volume, &self.volume.config.mountpoint);
        let step = |&link: &FileId| {
            let read = |fd: &_| rustix::fs::readlinkat(fd, "", Vec::new());
            let (target, _) = volume.on_located(&self.actor, link, read).ok()?;
            let place = mountpoint.join(volume.state().path_of(link));
            let target = normalize(&place.with_file_name(OsStr::from_bytes(target.as_bytes())));
            volume.id_at(&self.actor, target.strip_prefix(mountpoint).ok()?, 1).ok()
        };
        let is_link = |id: &FileId| volume.state().names.kind(*id) == Some(Kind::Symlink);
        let hops = std::iter::successors(Some(link), |id| Some(id).filter(|id| is_link(id)).and_then(step));
        hops.take(MAX_LINK_HOPS).find(|id| !is_link(id))
    }

    /// The path may have been made since the table found it missing.
    fn doubt_path(&self, path: &Path) {
        let mut state = self.volume.state();
        path.iter().try_fold(FileId::ROOT, |dir, name| {
            let child = state.names.child(dir, name.as_encoded_bytes());
            child.or_else(|| {
                state.names.doubt_names(dir, Some(name.as_encoded_bytes()));
                None
            })
        });
    }

    fn refresh_dir(&self, dir: FileId) {
        let mut state = self.volume.state();
        let (path, was_listed) = (state.path_of(dir), state.names.latest_listing(dir).is_some());
        state.names.doubt_names(dir, None);
        state.doubt(dir);
        drop(state);
        let asked = match was_listed {
            true => self.volume.listing(&OWN_CALL, &self.actor, dir).map(drop),
            false => self.volume.stat(&self.actor, dir).map(drop),
        };
        let is_left = || self.volume.state().names.path(dir).is_some();
        asked.err().filter(|_| is_left()).into_iter().for_each(|error| self.fail(&path, error));
    }
}

//! Finds the files that an operation acts on.

use std::collections::HashSet;
use std::path::Path;

use foreread_predictor::{FileId, Kind};
use parking_lot::Mutex;

use super::batch::Batch;
use super::paths::Paths;
use crate::metadata::{BACKGROUND, Metadata, Recency};
use crate::namespace::Namespace;
use crate::source::Actor;
use crate::steer::FileOperation;

pub struct Selection<'a> {
    pub names: &'a Namespace,
    pub metadata: &'a dyn Metadata,
    pub paths: &'a Paths,
    pub actor: &'a Actor,
    pub batch: &'a Batch,
}

impl Selection<'_> {
    /// The files at and below `paths`, each once, with those that links among them lead to.
    pub fn select(&self, operation: FileOperation, paths: &[&Path]) -> Vec<FileId> {
        let named = self.flat_map(paths, |path| {
            if operation == FileOperation::Refresh {
                self.invalidate_path(path);
            }
            self.paths
                .id_at(self.actor, path, paths.len())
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
            return self.names.filter(&found, |names, id| !names.is_dir(id));
        }
        found.extend(
            self.flat_map(&self.of_kind(&found, Kind::Symlink), |&link| self.paths.follow(self.actor, link)),
        );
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
        self.names.filter(ids, |names, id| names.kind(id) == Some(kind))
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
            found
                .extend(self.names.select(|names, id| names.ancestry(id).any(|above| dirs.contains(&above))));
        }
        found.into_iter().collect()
    }

    fn content_of(&self, dir: FileId) -> Vec<FileId> {
        let listed = self.metadata.list(&BACKGROUND, self.actor, dir, Recency::Now);
        listed
            .inspect_err(|&error| self.batch.fail(&self.names.path_of(dir), error))
            .map_or(Vec::new(), |listing| listing.ids.to_vec())
    }

    /// The path may have been made since the table found it missing.
    fn invalidate_path(&self, path: &Path) {
        self.names.write(|names| {
            path.iter().try_fold(FileId::ROOT, |dir, name| {
                let child = names.child(dir, name.as_encoded_bytes());
                if child.is_none() {
                    names.invalidate(dir);
                    names.invalidate_listing(dir);
                }
                child
            })
        });
    }

    fn refresh_dir(&self, dir: FileId) {
        let was_listed = self.names.write(|names| {
            names.invalidate(dir);
            names.invalidate_listing(dir);
            names.latest_listing(dir).is_some()
        });
        let asked = if was_listed {
            self.metadata.list(&BACKGROUND, self.actor, dir, Recency::Now).map(drop)
        } else {
            self.metadata.stat(&BACKGROUND, self.actor, dir).map(drop)
        };
        if let Err(error) = asked
            && self.names.read().path(dir).is_some()
        {
            self.batch.fail(&self.names.path_of(dir), error);
        }
    }
}

//! Turns the paths that a user names into ids.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use foreread_fuse_shim::{Errno, Result};
use foreread_host::paths::normalize;
use foreread_predictor::{FileId, Kind};

use crate::metadata::{BACKGROUND, Metadata, Recency};
use crate::namespace::Namespace;
use crate::source::{Actor, Freshness};

/// With more paths than this, listing their directories is cheaper than asking for each.
const FEW_PATHS: usize = 32;
/// As in the kernel.
const MAX_LINK_HOPS: usize = 40;

pub struct Paths {
    pub names: Arc<Namespace>,
    pub metadata: Arc<dyn Metadata>,
    pub mountpoint: PathBuf,
}

impl Paths {
    /// Follows no symlink. The path is one `among` so many.
    pub fn id_at(&self, actor: &Actor, path: &Path, among: usize) -> Result<FileId> {
        path.components().try_fold(FileId::ROOT, |dir, component| match component {
            Component::Normal(name) => self.child(actor, dir, name.as_bytes(), among > FEW_PATHS),
            Component::CurDir => Ok(dir),
            _ => Err(Errno::INVAL.into()),
        })
    }

    fn child(&self, actor: &Actor, dir: FileId, name: &[u8], is_one_of_many: bool) -> Result<FileId> {
        if !self.names.read().is_dir(dir) {
            return Err(Errno::NOTDIR.into());
        }
        if is_one_of_many {
            if self.names.read().child(dir, name).is_none() {
                let _ = self.metadata.list(&BACKGROUND, actor, dir, Recency::Known);
            }
            // What is then done with the file asks the source as this user.
            if let Some(id) = self.names.read().child(dir, name) {
                return Ok(id);
            }
        }
        let found = self.metadata.find(&BACKGROUND, actor, dir, name, Freshness::AsShown)?;
        Ok(found.ok_or(Errno::NOENT)?.0)
    }

    /// What a link leads to, if that is in the mount. A job that reads any other target bypasses the mount.
    pub fn follow(&self, actor: &Actor, mut id: FileId) -> Option<FileId> {
        for _ in 0..MAX_LINK_HOPS {
            if self.names.read().kind(id) != Some(Kind::Symlink) {
                return Some(id);
            }
            let target = self.metadata.link_target(&BACKGROUND, actor, id).ok()?;
            let place = self.mountpoint.join(self.names.path_of(id));
            let target = normalize(&place.with_file_name(OsStr::from_bytes(&target)));
            id = self.id_at(actor, target.strip_prefix(&self.mountpoint).ok()?, 1).ok()?;
        }
        None
    }
}

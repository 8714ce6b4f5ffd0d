//! Turns the paths that a user names into ids.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use foreread_fuse_shim::{Errno, Result};
use foreread_predictor::FileId;

use crate::fetch::{BACKGROUND, Fetcher};
use crate::source::Actor;

/// With more paths than this, listing their directories is cheaper than asking for each.
const FEW_PATHS: usize = 32;

/// Follows no symlink. The path is one `among` so many.
pub fn id_at(fetch: Fetcher, actor: &Actor, path: &Path, among: usize) -> Result<FileId> {
    path.components().try_fold(FileId::ROOT, |dir, component| {
        let name = match component {
            Component::Normal(name) => name.as_bytes(),
            Component::CurDir => return Ok(dir),
            _ => return Err(Errno::INVAL.into()),
        };
        if !fetch.names.read().is_dir(dir) {
            return Err(Errno::NOTDIR.into());
        }
        if among > FEW_PATHS && fetch.names.read().child(dir, name).is_none() {
            let _ = fetch.dirs.listing(&BACKGROUND, actor, dir);
        }
        fetch.dirs.child(&BACKGROUND, actor, dir, name)
    })
}

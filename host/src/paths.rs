//! Paths as users give them, and as they are shown.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use foreread_proto::text::printable;

/// The path as text that is safe for a terminal.
pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

/// Makes a typed `path` absolute, and resolves links in as much of it as can be reached. The rest need not exist,
/// and may lie in a dead mount.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path: PathBuf = std::path::absolute(expand_home(path))?.components().collect();
    let resolved = path
        .ancestors()
        .find_map(|head| Some(fs::canonicalize(head).ok()?.join(path.strip_prefix(head).ok()?)));
    Ok(normalize(&resolved.unwrap_or(path)))
}

/// A shell leaves the `~` in `--cache-dir=~/x` as it is, and nothing expands one in a file.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

/// Removes `.` and `..` from an absolute path, without asking the file system.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(normal.pop()),
            name => normal.push(name),
        }
    }
    normal
}

/// Whether `path` only leads downwards from wherever it starts.
pub fn stays_below(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// `Path::exists` asks for the birth time too, which some builds of libfuse 3.18 never answer.
pub fn exists(path: &Path) -> bool {
    rustix::fs::stat(path).is_ok()
}

/// The directory that holds `path`, or would: its nearest ancestor that exists.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| exists(ancestor)).unwrap_or(path)
}

/// The size of the file system that holds `path`, or would.
pub fn disk_size(path: &Path) -> Option<u64> {
    rustix::fs::statvfs(nearest_existing(path)).ok().map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize))
}

/// For `#[serde(with)]`: serde's own form for paths refuses those that are not UTF-8.
pub mod as_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(PathBuf::from)
    }

    pub mod optional {
        use super::*;

        pub fn serialize<S: Serializer>(path: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
            path.as_deref().map(Path::as_os_str).serialize(to)
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
            Ok(Option::<OsString>::deserialize(from)?.map(PathBuf::from))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_resolved_as_far_as_the_path_exists() {
        let scratch = tempfile::tempdir().unwrap();
        let real = scratch.path().canonicalize().unwrap().join("real");
        fs::create_dir(&real).unwrap();
        std::os::unix::fs::symlink(&real, scratch.path().join("link")).unwrap();
        assert_eq!(resolve(&scratch.path().join("link/")).unwrap(), real);
        assert_eq!(resolve(&scratch.path().join("link/new/../newer")).unwrap(), real.join("newer"));
    }
}

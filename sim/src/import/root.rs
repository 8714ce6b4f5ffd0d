//! The dataset's directory, as `--root` gives it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use foreread_predictor::Kind;
use foreread_predictor::index::{Manifest, PassedOver};
use rustix::fs::FileType;

use crate::shown;

pub struct Root {
    pub directory: PathBuf,
    /// Absolute: as given, and with links resolved.
    spellings: [Vec<u8>; 2],
}

pub struct Entry {
    pub name: Vec<u8>,
    /// A link has the kind of its target, since the trace's paths lead through it.
    pub kind: Kind,
    pub is_link: bool,
}

/// Without `.`, `..` or doubled slashes. A `..` that leads out of a relative path stays.
pub fn normal(path: &[u8]) -> Vec<u8> {
    let is_absolute = path.starts_with(b"/");
    let mut parts: Vec<&[u8]> = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." if is_absolute || parts.last().is_some_and(|last| last != b"..") => _ = parts.pop(),
            name => parts.push(name),
        }
    }
    [if is_absolute { &b"/"[..] } else { b"" }, &parts.join(&b'/')].concat()
}

fn absolute(path: &Path) -> io::Result<Vec<u8>> {
    Ok(normal(std::path::absolute(path)?.as_os_str().as_bytes()))
}

/// The kind and size of what the path leads to. `fs::metadata` would ask for the birth time too, which some
/// FUSE servers never answer.
fn target(path: &Path) -> Option<(Kind, u64)> {
    let stat = rustix::fs::stat(path).ok()?;
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Kind::Dir,
        FileType::RegularFile => Kind::File,
        _ => Kind::Other,
    };
    Some((kind, stat.st_size.try_into().ok()?))
}

impl Root {
    pub fn open(path: &Path) -> anyhow::Result<Root> {
        let open = || {
            let directory = fs::canonicalize(path)?;
            fs::read_dir(&directory)?;
            io::Result::Ok(Root {
                spellings: [absolute(path)?, directory.as_os_str().as_bytes().to_vec()],
                directory,
            })
        };
        open().with_context(|| format!("cannot list --root {}", shown(path)))
    }

    fn join(&self, relative: &[u8]) -> PathBuf {
        self.directory.join(OsStr::from_bytes(relative))
    }

    /// The part of an absolute path that lies below the root.
    pub fn strip(&self, path: &[u8]) -> Option<Vec<u8>> {
        let path = normal(path);
        let below =
            |root: &Vec<u8>| Path::new(OsStr::from_bytes(&path)).strip_prefix(OsStr::from_bytes(root)).ok();
        self.spellings.iter().find_map(below).map(|relative| relative.as_os_str().as_bytes().to_vec())
    }

    /// A file that a user names: by an absolute path, from the root, or from the working directory.
    pub fn locate(&self, path: &[u8]) -> Option<Vec<u8>> {
        let path = Path::new(OsStr::from_bytes(path));
        let exists = |relative: &Vec<u8>| self.size(relative).is_some();
        [self.directory.join(path), path.into()]
            .iter()
            .find_map(|path| self.strip(&absolute(path).ok()?).filter(exists))
    }

    /// `None` unless it is a file.
    pub fn size(&self, relative: &[u8]) -> Option<u64> {
        target(&self.join(relative)).filter(|&(kind, _)| kind == Kind::File).map(|(_, size)| size)
    }

    /// In the file system's order.
    pub fn list(&self, relative: &[u8]) -> io::Result<Vec<Entry>> {
        let entry = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let own = entry.file_type()?;
            let kind = match own {
                _ if own.is_dir() => Kind::Dir,
                _ if own.is_file() => Kind::File,
                _ => target(&entry.path()).map_or(Kind::Symlink, |(kind, _)| kind),
            };
            Ok(Entry { name: entry.file_name().into_vec(), kind, is_link: own.is_symlink() })
        };
        fs::read_dir(self.join(relative))?.map(entry).collect()
    }

    pub fn manifest(&self, relative: &[u8], name: &[u8]) -> Option<Result<Manifest, PassedOver>> {
        Some(Manifest::parse(name, self.size(relative)?, File::open(self.join(relative)).ok()?))
    }
}

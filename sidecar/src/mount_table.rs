//! The mounts of this process's namespace. A foreread mount's source field is its cache directory, so a
//! client finds the control socket from any path in the mount without a request to the mount itself.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use crate::paths::{resolve, shown};

#[derive(Clone, Debug, PartialEq)]
pub struct MountEntry {
    pub point: PathBuf,
    /// What shows at `point`, relative to the file system's root. It is empty, except in a bind mount.
    pub subtree: PathBuf,
    pub fs_type: String,
    pub source: PathBuf,
}

impl MountEntry {
    pub fn is_foreread(&self) -> bool {
        self.fs_type == "fuse.foreread"
    }

    pub fn cache_dir(&self) -> &Path {
        &self.source
    }

    /// A resolved path below the mount point, as the file system itself names it.
    pub fn inner_path(&self, path: &Path) -> Option<PathBuf> {
        Some(self.subtree.join(path.strip_prefix(&self.point).ok()?))
    }

    /// Whether the file system's bytes come over a network, as far as its type tells.
    pub fn is_remote(&self) -> bool {
        const REMOTE: [&str; 10] =
            ["nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "9p", "fuse."];
        REMOTE.iter().any(|prefix| self.fs_type.starts_with(prefix))
    }
}

pub struct MountTable(Vec<MountEntry>);

impl MountTable {
    pub fn read() -> anyhow::Result<MountTable> {
        let text = fs::read("/proc/self/mountinfo").context("cannot list mounts; mount /proc")?;
        Ok(MountTable::parse(&text))
    }

    fn parse(text: &[u8]) -> MountTable {
        MountTable(text.split(|&byte| byte == b'\n').filter_map(parse_line).collect())
    }

    /// The mount that shows at a resolved path. Of mounts stacked on one point, that is the last.
    pub fn holding(&self, path: &Path) -> Option<&MountEntry> {
        let around = self.0.iter().filter(|entry| path.starts_with(&entry.point));
        around.max_by_key(|entry| entry.point.as_os_str().len())
    }

    pub fn at(&self, point: &Path) -> Option<&MountEntry> {
        self.holding(point).filter(|entry| entry.point == point)
    }

    pub fn foreread_mounts(&self) -> impl Iterator<Item = &MountEntry> {
        self.0.iter().filter(|entry| entry.is_foreread())
    }

    /// The foreread mount that holds a path as the user typed it, and that path resolved.
    pub fn find(&self, path: &Path) -> anyhow::Result<(MountEntry, PathBuf)> {
        let resolved = resolve(path).with_context(|| format!("cannot resolve '{}'", shown(path)))?;
        if let Some(entry) = self.holding(&resolved).filter(|entry| entry.is_foreread()) {
            return Ok((entry.clone(), resolved));
        }
        let points: Vec<_> = self.foreread_mounts().take(5).map(|entry| shown(&entry.point)).collect();
        let remedy = match points.is_empty() {
            true => "start one with `foreread mount SOURCE MOUNTPOINT`".to_owned(),
            false => format!("name a path in {}", points.join(" or ")),
        };
        anyhow::bail!("{} is not in a foreread mount; {remedy}", shown(&resolved))
    }
}

fn parse_line(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|&byte| byte == b' ').skip(3);
    let subtree = unescape(fields.next()?.strip_prefix(b"/")?);
    let point = unescape(fields.next()?);
    let mut fields = fields.skip_while(|field| *field != b"-").skip(1);
    let fs_type = String::from_utf8_lossy(fields.next()?).into_owned();
    let mut entry = MountEntry { point, subtree, fs_type, source: unescape(fields.next()?) };
    if entry.is_foreread() {
        entry.source =
            OsString::from_vec(percent_decode(entry.source.as_os_str().as_bytes()).collect()).into();
    }
    Some(entry)
}

/// The source field for a mount with this cache directory. A mount option is text, and a path is bytes.
pub fn device_name(cache_dir: &Path) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(cache_dir.as_os_str().as_bytes(), ESCAPED).to_string()
}

/// The kernel writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_and_latest_mount_holds_a_path() {
        let table = MountTable::parse(
            b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
              2 1 0:4 / /my\\040data rw shared:1 master:2 - nfs4 nas:/x rw\n\
              3 2 0:5 /train /my\\040data rw - fuse.foreread /var/a\\134b\\012 rw\n",
        );
        let found = table.holding(Path::new("/my data/cat.jpg")).unwrap();
        assert!(found.is_foreread());
        assert_eq!(found.cache_dir(), Path::new("/var/a\\b\n"));
        assert_eq!(found.subtree, Path::new("train"));
        assert_eq!(table.holding(Path::new("/my database")).unwrap().fs_type, "ext4");
        assert_eq!(table.at(Path::new("/my data/cat.jpg")), None);
    }
}

//! The mounts of this process's namespace. A foreread mount's source field is its cache directory, so a
//! client finds the control socket from any path in the mount without a request to the mount itself.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use crate::paths::{exists, resolve, shown};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MountEntry {
    pub id: u64,
    /// The mount that this one lies on.
    pub parent: u64,
    pub point: PathBuf,
    /// What shows at `point`, relative to the file system's root. It is empty, except in a bind mount.
    pub subtree: PathBuf,
    pub fs_type: String,
    pub source: PathBuf,
    /// The file system's own, separated by commas.
    pub options: String,
    /// This mount's own, such as `ro` and `noexec`, separated by commas.
    pub flags: String,
}

impl MountEntry {
    pub fn is_foreread(&self) -> bool {
        self.fs_type == "fuse.foreread"
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(',').any(|held| held == flag)
    }

    pub fn is_nfs_4_0(&self) -> bool {
        self.fs_type.starts_with("nfs") && self.options.split(',').any(|option| option == "vers=4.0")
    }

    /// Whether its client hands out inode numbers as it meets files, so that they differ at each mount.
    pub fn invents_inode_numbers(&self) -> bool {
        match self.fs_type.as_str() {
            "cifs" | "smb3" => !self.options.split(',').any(|option| option == "serverino"),
            other => ["fuse.gcsfuse", "fuse.s3fs"].contains(&other),
        }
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
            ["nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "9p", "fuse"];
        const LOCAL: [&str; 11] = [
            "nfsd",
            "fuseblk",
            "fusectl",
            "fuse.portal",
            "fuse.gvfsd-fuse",
            "fuse.lxcfs",
            "fuse.snapfuse",
            "fuse.squashfuse",
            "fuse.squashfuse_ll",
            "fuse.fuse-overlayfs",
            "fuse.vmware-vmblock",
        ];
        REMOTE.iter().any(|prefix| self.fs_type.starts_with(prefix)) && !LOCAL.contains(&&*self.fs_type)
    }
}

pub struct MountTable(Vec<MountEntry>);

impl MountTable {
    pub fn read() -> anyhow::Result<MountTable> {
        let text = fs::read("/proc/self/mountinfo").context("cannot list mounts; mount /proc")?;
        Ok(MountTable::parse(&text))
    }

    /// The table of each other namespace that this user may look into, with one of its processes.
    pub fn of_other_namespaces() -> impl Iterator<Item = (u32, MountTable)> {
        let mut seen: HashSet<PathBuf> = fs::read_link("/proc/self/ns/mnt").into_iter().collect();
        crate::processes::all().filter_map(move |pid| {
            let is_new = seen.insert(fs::read_link(format!("/proc/{pid}/ns/mnt")).ok()?);
            let text = is_new.then(|| fs::read(format!("/proc/{pid}/mountinfo")))?.ok()?;
            Some((pid, MountTable::parse(&text)))
        })
    }

    pub(crate) fn parse(text: &[u8]) -> MountTable {
        MountTable(text.split(|&byte| byte == b'\n').filter_map(parse_line).collect())
    }

    /// The mount that shows at a resolved path. As the kernel does, it walks down from the root and enters the
    /// first mount that it meets, which hides any other further down.
    pub fn holding(&self, path: &Path) -> Option<&MountEntry> {
        let around: Vec<_> = self.0.iter().filter(|entry| path.starts_with(&entry.point)).collect();
        let parent_of = |entry: &MountEntry| {
            Some(entry.parent).filter(|&id| id != entry.id && around.iter().any(|other| other.id == id))
        };
        let first_on = |parent: Option<u64>| {
            let on_it = around.iter().rev().copied().filter(|entry| parent_of(entry) == parent);
            on_it.min_by_key(|entry| entry.point.as_os_str().len())
        };
        std::iter::successors(first_on(None), |entry| first_on(Some(entry.id))).take(around.len()).last()
    }

    pub fn at(&self, point: &Path) -> Option<&MountEntry> {
        self.holding(point).filter(|entry| entry.point == point)
    }

    /// Whether another file system than foreread is mounted somewhere in the directory.
    pub fn has_mount_below(&self, dir: &Path) -> bool {
        self.0.iter().any(|entry| entry.point != dir && entry.point.starts_with(dir) && !entry.is_foreread())
    }

    pub fn foreread_mounts(&self) -> impl Iterator<Item = &MountEntry> {
        self.0.iter().filter(|entry| entry.is_foreread())
    }

    pub fn with_cache(&self, cache_dir: &Path) -> Option<&MountEntry> {
        self.foreread_mounts().find(|entry| entry.cache_dir() == cache_dir)
    }

    /// The mounts that no later mount hides.
    pub fn visible(&self) -> impl Iterator<Item = &MountEntry> {
        self.0.iter().filter(|&entry| self.at(&entry.point).is_some_and(|top| std::ptr::eq(top, entry)))
    }

    pub fn remote_mounts(&self) -> impl Iterator<Item = &MountEntry> {
        self.visible().filter(|entry| entry.is_remote())
    }

    /// The foreread mount that shows at a resolved path, or whose cache directory that is.
    fn named_by(&self, path: &Path) -> Option<(MountEntry, PathBuf)> {
        let holder = self.holding(path).filter(|entry| entry.is_foreread());
        let by_cache = || self.with_cache(path).map(|entry| (entry.clone(), entry.point.clone()));
        holder.map(|entry| (entry.clone(), path.to_owned())).or_else(by_cache)
    }

    /// The foreread mount that holds a path as the user typed it, and that path resolved. It may be one that
    /// only a job of `foreread run` sees.
    pub fn find(&self, path: &Path) -> anyhow::Result<(MountEntry, PathBuf)> {
        let resolved = resolve(path).with_context(|| format!("cannot resolve '{}'", shown(path)))?;
        if let Some(found) = self.named_by(&resolved) {
            return Ok(found);
        }
        let mut of_jobs: Vec<_> = MountTable::of_other_namespaces()
            .filter_map(|(_, table)| table.named_by(&resolved))
            // A container's cache directory may be out of reach.
            .filter(|(entry, _)| exists(entry.cache_dir()))
            .collect();
        of_jobs.sort_by(|(a, _), (b, _)| a.cache_dir().cmp(b.cache_dir()));
        of_jobs.dedup_by(|(a, _), (b, _)| a.cache_dir() == b.cache_dir());
        if of_jobs.len() > 1 {
            let caches: Vec<_> = of_jobs.iter().map(|(entry, _)| shown(entry.cache_dir())).collect();
            anyhow::bail!(
                "{} runs each have a mount of their own at {}; name one by its cache directory, {}",
                caches.len(),
                shown(&resolved),
                caches.join(" or ")
            );
        }
        if let Some(found) = of_jobs.pop() {
            return Ok(found);
        }
        let points: Vec<_> = self.foreread_mounts().take(5).map(|entry| shown(&entry.point)).collect();
        let remedy = match points.is_empty() {
            true => "start one with `foreread run` or `foreread mount`".to_owned(),
            false => format!("name a path in {}", points.join(" or ")),
        };
        anyhow::bail!("{} is not in a foreread mount; {remedy}", shown(&resolved))
    }
}

/// The procfs crate takes the table for UTF-8, so one oddly named mount would hide all the others.
fn parse_line(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|&byte| byte == b' ');
    let mut number = || str::from_utf8(fields.next()?).ok()?.parse().ok();
    let (id, parent) = (number()?, number()?);
    let subtree = unescape(fields.nth(1)?.strip_prefix(b"/")?);
    let point = unescape(fields.next()?);
    let flags = String::from_utf8_lossy(fields.next()?).into_owned();
    let mut fields = fields.skip_while(|field| *field != b"-").skip(1);
    let fs_type = String::from_utf8_lossy(fields.next()?).into_owned();
    let source = unescape(fields.next()?);
    let options = String::from_utf8_lossy(fields.next().unwrap_or_default()).into_owned();
    let mut entry = MountEntry { id, parent, point, subtree, fs_type, source, options, flags };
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
    fn nfs_4_0_is_told_from_other_versions() {
        let versions = [("nfs", "3"), ("nfs4", "4.0"), ("nfs4", "4.1"), ("nfs4", "4.2")];
        let found = versions.map(|(kind, version)| {
            let line =
                format!("2 1 0:4 / /nas rw,relatime - {kind} nas:/x rw,vers={version},rsize=1048576,hard");
            parse_line(line.as_bytes()).unwrap().is_nfs_4_0()
        });
        assert_eq!(found, [false, true, false, false]);
    }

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

    #[test]
    fn a_mount_hides_those_below_its_point_in_any_order() {
        let table = MountTable::parse(
            b"2 1 0:4 / /mnt/old rw - nfs4 nas:/x rw\n\
              1 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
              3 1 0:5 / /mnt rw - fuse.foreread /cache rw\n\
              4 1 0:6 / /mnt/new rw - nfs4 nas:/y rw\n\
              5 3 0:7 / /mnt/above rw - tmpfs none rw\n",
        );
        let types = ["/mnt/old/a", "/mnt/new/a", "/mnt/above/a"]
            .map(|path| &*table.holding(Path::new(path)).unwrap().fs_type);
        assert_eq!(types, ["fuse.foreread", "fuse.foreread", "tmpfs"]);
    }
}

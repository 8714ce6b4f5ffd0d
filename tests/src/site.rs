//! The directories of one test: a source, a mount point and a cache.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use foreread_slowfs::{Behaviour, Nas, detach};
use tempfile::TempDir;

use crate::mount::{Mount, mounts};
use crate::{bytes, foreread};

/// How long the NFS client of `tests/guest` may show old attributes: its `actimeo`, and a margin.
const NFS_LAG: Duration = Duration::from_millis(1200);
/// How old a file's times must be before the mount passes it through, and a margin.
const AT_REST: Duration = Duration::from_millis(2200);
const OTHER_MOUNT: &str = "TEST_NFS_OTHER_MOUNT";
/// How long the kernel may still take a name for a directory after that was removed elsewhere.
pub const DIRECTORY_NAME: Duration = Duration::from_millis(100);

pub struct Site {
    /// The files as the NAS's own host sees them. A change here is one made behind the mount.
    pub backing: PathBuf,
    /// What foreread mounts.
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub cache: PathBuf,
    pub passthrough: bool,
    /// A mount that lives longer is killed, which fails whatever waits on it.
    pub time_limit: Duration,
    nas: Option<Nas>,
    export: Option<TempDir>,
    root: TempDir,
}

/// A fresh site with kernel passthrough allowed, and then one without.
pub fn both_ways(make: impl Fn() -> Site) -> impl Iterator<Item = Site> {
    [true, false].into_iter().map(move |passthrough| {
        println!("passthrough allowed: {passthrough}");
        let mut site = make();
        site.passthrough = passthrough;
        site
    })
}

impl Site {
    /// The source is a plain directory.
    pub fn local() -> Site {
        let root = open_directory(&env::temp_dir().canonicalize().unwrap());
        let [backing, mountpoint, cache] = ["backing", "mount", "cache"].map(|name| root.path().join(name));
        fs::create_dir(&backing).unwrap();
        fs::create_dir(&mountpoint).unwrap();
        let (source, time_limit) = (backing.clone(), Duration::from_secs(300));
        Site {
            backing,
            source,
            mountpoint,
            cache,
            passthrough: true,
            time_limit,
            nas: None,
            export: None,
            root,
        }
    }

    /// The source is the slow file system, to be steered through [`Site::nas`].
    pub fn slow(behaviour: Behaviour) -> Site {
        Site::local().with_own_client(behaviour)
    }

    /// Makes the source a new mount of the slow file system, which has an attribute cache and locks of its own.
    pub fn with_own_client(mut self, behaviour: Behaviour) -> Site {
        self.source = self.scratch("nas");
        fs::create_dir(&self.source).unwrap();
        let nas = Nas::mount(&self.backing, &self.source, behaviour);
        self.nas = Some(nas.expect("cannot mount: the tests need /dev/fuse, and root or fusermount3"));
        self
    }

    /// The source sends no notice of changes. It is the slow file system at no cost, or real NFS where
    /// `$TEST_NFS_EXPORT` is mounted at `$TEST_NFS_MOUNT`.
    pub fn remote() -> Site {
        Site::nfs().unwrap_or_else(|| Site::slow(Behaviour::default()))
    }

    /// For races between names, in which the slow file system gives an ESTALE of its own.
    pub fn nfs_or_local() -> Site {
        Site::nfs().unwrap_or_else(Site::local)
    }

    /// Like [`Site::remote`], with a slow link, and a `.nfs` name for a file that is unlinked while open.
    pub fn with_silly_renames() -> Site {
        Site::nfs().unwrap_or_else(|| {
            let (round_trip, bytes_per_second) = (Duration::from_millis(5), Some(50_000_000));
            let site = Site::slow(Behaviour { round_trip, bytes_per_second, ..Behaviour::default() });
            site.nas().use_silly_renames();
            site
        })
    }

    /// The source takes root for nobody. It is real NFS where `$TEST_NFS_ROOT_SQUASH` says that the export does so.
    pub fn with_root_squash() -> Site {
        env::var_os("TEST_NFS_ROOT_SQUASH").and_then(|_| Site::nfs()).unwrap_or_else(|| {
            Site::slow(Behaviour {
                root_squash: true,
                round_trip: Duration::from_millis(2),
                ..Behaviour::default()
            })
        })
    }

    fn nfs() -> Option<Site> {
        let (export, mount) = (env::var_os("TEST_NFS_EXPORT")?, env::var_os("TEST_NFS_MOUNT")?);
        let (mut site, export) = (Site::local(), open_directory(export.as_ref()));
        site.backing = export.path().to_owned();
        site.source = Path::new(&mount).join(export.path().file_name().unwrap());
        site.export = Some(export);
        Some(site)
    }

    /// One of two nodes, each with its own client of one NAS. They are real NFS clients where
    /// `$TEST_NFS_OTHER_MOUNT` is a second mount of the export, and otherwise slow file systems that behave as `client`.
    pub fn first_node(client: &Behaviour) -> Site {
        let on_nfs = env::var_os(OTHER_MOUNT).and_then(|_| Site::nfs());
        on_nfs.unwrap_or_else(|| Site::slow(client.clone()))
    }

    /// The other node of a [`Site::first_node`].
    pub fn second_node(&self, client: &Behaviour) -> Site {
        let mut other = self.neighbour();
        let Some(mount) = env::var_os(OTHER_MOUNT).filter(|_| self.export.is_some()) else {
            return other.with_own_client(client.clone());
        };
        other.source = Path::new(&mount).join(self.backing.file_name().unwrap());
        other
    }

    /// Another node: the same source, with a mount point and a cache of its own.
    pub fn neighbour(&self) -> Site {
        let mut site = Site::local();
        (site.backing, site.source) = (self.backing.clone(), self.source.clone());
        site.passthrough = self.passthrough;
        site
    }

    pub fn nas(&self) -> &Nas {
        self.nas.as_ref().expect("only a Site::slow has a NAS to steer")
    }

    /// A path for the test's own use, outside the source, the mount and the cache.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// A path behind the mount.
    pub fn behind(&self, name: impl AsRef<Path>) -> PathBuf {
        self.backing.join(name)
    }

    /// Writes a file behind the mount, in place if it exists, and makes its directories.
    pub fn put(&self, name: impl AsRef<Path>, contents: &[u8]) {
        let path = self.behind(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Makes files whose names sort by number. File `i` holds `bytes(i, size)`.
    pub fn dataset(&self, directory: &str, files: usize, size: usize) -> Vec<PathBuf> {
        let names: Vec<_> = (0..files).map(|i| Path::new(directory).join(format!("{i:06}.jpg"))).collect();
        for (i, name) in names.iter().enumerate() {
            self.put(name, &bytes(i as u64, size));
        }
        names
    }

    /// The cached copies, with their metadata.
    pub fn objects(&self) -> Vec<(PathBuf, fs::Metadata)> {
        let (mut files, mut directories) = (Vec::new(), vec![self.cache.join("objects")]);
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(metadata) if metadata.is_dir() => directories.push(entry.path()),
                    Ok(metadata) => files.push((entry.path(), metadata)),
                    Err(_evicted_meanwhile) => {}
                }
            }
        }
        files
    }

    /// Sleeps until a change made behind a mount with this TTL must show.
    pub fn outwait(&self, ttl: Duration) {
        let lag = if self.export.is_some() { NFS_LAG } else { Duration::ZERO };
        // The kernel rounds its own timeouts up to a clock tick.
        thread::sleep(lag + ttl + Duration::from_millis(30));
    }

    /// Sleeps until all that was written so far counts as at rest.
    pub fn rest(&self) {
        thread::sleep(AT_REST);
    }

    /// Mounts, and caches every file. Where passthrough is allowed, they are old enough for it.
    #[track_caller]
    pub fn mount_warm(&self, flags: &[&str]) -> Mount<'_> {
        if self.passthrough {
            self.rest()
        } else {
            self.outwait(Duration::ZERO)
        }
        let mount = self.mount(flags);
        mount.command("warm", "");
        mount
    }

    /// `foreread mount` for this site, not yet started.
    pub fn mount_command(&self, flags: &[&str]) -> Command {
        let mut command = foreread();
        command.arg("mount").args([&self.source, &self.mountpoint]).arg("--cache-dir").arg(&self.cache);
        command.args((!self.passthrough).then_some("--no-passthrough")).args(flags);
        command
    }

    #[track_caller]
    pub fn mount(&self, flags: &[&str]) -> Mount<'_> {
        Mount::start(self, self.mount_command(flags))
    }

    /// Clears the faults of the slow file system, if that is the source.
    pub fn heal(&self) {
        if let Some(nas) = &self.nas {
            nas.heal();
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.nas = None;
        for left in mounts().iter().rev().filter(|path| path.starts_with(self.root.path())) {
            detach(left);
        }
    }
}

/// Other users can enter it, for the tests of access.
fn open_directory(parent: &Path) -> TempDir {
    let directory = tempfile::Builder::new().prefix("foreread-").tempdir_in(parent).unwrap();
    fs::set_permissions(directory.path(), Permissions::from_mode(0o755)).unwrap();
    directory
}

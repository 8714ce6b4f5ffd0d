//! Seeded random operations, applied to the mount and to a plain directory, must have the same results.
//!
//! `TEST_SEEDS=100..200` runs other seeds. A failure prints its seed and its last operations.

mod concurrent;

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use foreread_tests::{
    Behaviour, DIRECTORY_NAME, MIB, Mapping, Mount, Random, Site, both_ways, bytes, names, read_all,
};

/// Few names, so that operations collide.
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const SIZES: [usize; 10] = [0, 1, 1, 100, 100, 4096, 5000, 70_000, MIB, MIB + 70_000];
const SLOTS: usize = 3;

#[derive(Debug)]
enum Operation {
    Read(PathBuf),
    Map(PathBuf),
    Stat(PathBuf),
    List(PathBuf),
    Create(PathBuf, u64, usize),
    Patch(PathBuf, u64, usize, u64),
    Append(PathBuf, u64, usize),
    Truncate(PathBuf, u64),
    Chmod(PathBuf, u32),
    Mkdir(PathBuf),
    Rmdir(PathBuf),
    Unlink(PathBuf),
    Rename(PathBuf, PathBuf),
    Link(PathBuf, PathBuf),
    Symlink(PathBuf, &'static str),
    Hold(usize, PathBuf),
    WriteHeld(usize, u64, usize, u64),
    ReadHeld(usize),
    Release(usize),
}

impl Operation {
    /// Most paths exist in `reference`, or lie just below something that does.
    fn random(random: &mut Random, reference: &Path, with_handles: bool) -> Operation {
        let mut path = || {
            let mut path = PathBuf::from(random.pick(&NAMES));
            while path.iter().count() < 3
                && random.below(20) < if reference.join(&path).is_dir() { 15 } else { 1 }
            {
                path.push(random.pick(&NAMES));
            }
            path
        };
        let (path, other) = (path(), path());
        let (seed, size, offset) =
            (random.number() % 1000, *random.pick(&SIZES), *random.pick(&SIZES) as u64);
        let slot = random.below(SLOTS);
        match random.below(if with_handles { 32 } else { 26 }) {
            0..=4 => Operation::Read(path),
            5 => Operation::Map(path),
            6..=7 => Operation::Stat(path),
            8 => Operation::List(path.parent().unwrap().to_owned()),
            9..=11 => Operation::Create(path, seed, size),
            12 => Operation::Patch(path, seed, size, offset),
            13 => Operation::Append(path, seed, size),
            14 => Operation::Truncate(path, offset),
            15 => Operation::Chmod(path, *random.pick(&[0o700, 0o750, 0o755])),
            16..=17 => Operation::Mkdir(path),
            18 => Operation::Rmdir(path),
            19..=20 => Operation::Unlink(path),
            21..=23 => Operation::Rename(path, other),
            24 => Operation::Link(path, other),
            25 => Operation::Symlink(path, NAMES[random.below(NAMES.len())]),
            26..=27 => Operation::Hold(slot, path),
            28..=29 => Operation::WriteHeld(slot, seed, size, offset),
            30 => Operation::ReadHeld(slot),
            _ => Operation::Release(slot),
        }
    }
}

/// A directory, with the files that the test holds open in it.
struct Tree {
    root: PathBuf,
    held: [Option<File>; SLOTS],
}

impl Tree {
    fn new(root: &Path) -> Tree {
        Tree { root: root.to_owned(), held: Default::default() }
    }

    /// What the operation returned, or its errno.
    fn apply(&mut self, operation: &Operation) -> Result<String, i32> {
        self.try_apply(operation).map_err(|error| error.raw_os_error().unwrap_or(0))
    }

    fn try_apply(&mut self, operation: &Operation) -> io::Result<String> {
        let at = |path: &Path| self.root.join(path);
        let writable = |path| File::options().read(true).write(true).open(at(path));
        let held = |slot: &usize| self.held[*slot].as_ref().ok_or(io::Error::from_raw_os_error(libc::EBADF));
        match operation {
            Operation::Read(path) => return Ok(digest(&fs::read(at(path))?)),
            Operation::Map(path) => {
                let file = File::open(at(path))?;
                if file.metadata()?.is_file() {
                    return Ok(digest(&Mapping::new(&file, false)?.read()?));
                }
            }
            Operation::Stat(path) => return describe(&at(path)),
            Operation::List(path) => {
                let mut listed = fs::read_dir(at(path))?
                    .map(|entry| Ok(entry?.file_name()))
                    .collect::<io::Result<Vec<_>>>()?;
                listed.retain(|name| is_ours(name));
                listed.sort();
                return Ok(format!("{listed:?}"));
            }
            Operation::ReadHeld(slot) => return Ok(digest(&read_all(held(slot)?)?)),
            Operation::Create(path, seed, size) => fs::write(at(path), bytes(*seed, *size))?,
            Operation::Patch(path, seed, size, offset) => {
                writable(path)?.write_all_at(&bytes(*seed, *size), *offset)?
            }
            Operation::Append(path, seed, size) => {
                File::options().append(true).open(at(path))?.write_all(&bytes(*seed, *size))?
            }
            Operation::Truncate(path, size) => writable(path)?.set_len(*size)?,
            Operation::Chmod(path, mode) => fs::set_permissions(at(path), Permissions::from_mode(*mode))?,
            Operation::Mkdir(path) => fs::create_dir(at(path))?,
            Operation::Rmdir(path) => fs::remove_dir(at(path))?,
            Operation::Unlink(path) => fs::remove_file(at(path))?,
            Operation::Rename(from, to) => fs::rename(at(from), at(to))?,
            Operation::Link(from, to) => fs::hard_link(at(from), at(to))?,
            Operation::Symlink(path, target) => symlink(target, at(path))?,
            Operation::WriteHeld(slot, seed, size, offset) => {
                held(slot)?.write_all_at(&bytes(*seed, *size), *offset)?
            }
            Operation::Hold(slot, path) => self.held[*slot] = Some(writable(path)?),
            Operation::Release(slot) => self.held[*slot] = None,
        }
        Ok(String::new())
    }
}

/// NFS keeps a file that was unlinked while open under a name of its own.
fn is_ours(name: &std::ffi::OsStr) -> bool {
    !name.as_encoded_bytes().starts_with(b".nfs")
}

fn digest(contents: &[u8]) -> String {
    format!("{} bytes, hash {:x}", contents.len(), xxhash_rust::xxh3::xxh3_64(contents))
}

fn describe(path: &Path) -> io::Result<String> {
    let metadata = fs::symlink_metadata(path)?;
    Ok(match metadata.file_type() {
        kind if kind.is_symlink() => format!("link to {:?}", fs::read_link(path)?),
        kind if kind.is_dir() => format!("directory {:o}", metadata.mode()),
        _ => format!("file {:o} of {} bytes", metadata.mode(), metadata.len()),
    })
}

fn survey(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut found, mut directories) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(directory) = directories.pop() {
        for name in names(root.join(&directory)).into_iter().filter(|name| is_ours(name)) {
            let (name, path) = (directory.join(&name), root.join(&directory).join(&name));
            let mut description = describe(&path).unwrap_or_else(|error| format!("listed, but {error}"));
            if description.starts_with("directory") {
                directories.push(name.clone());
            } else if description.starts_with("file") {
                description += &fs::read(&path).map_or_else(|error| error.to_string(), |read| digest(&read));
            }
            found.insert(name, description);
        }
    }
    found
}

struct Model<'a> {
    site: &'a Site,
    mount: Mount<'a>,
    random: Random,
    reference: Tree,
    mounted: Tree,
    with_handles: bool,
    history: Vec<String>,
}

impl<'a> Model<'a> {
    fn new(site: &'a Site, seed: u64, flags: &[&str]) -> Model<'a> {
        println!("seed {seed}");
        fs::create_dir(site.scratch("reference")).unwrap();
        Model {
            site,
            mount: site.mount(&[flags, &["--cache-size", "4MiB", "--memory", "2MiB"]].concat()),
            random: Random(seed),
            reference: Tree::new(&site.scratch("reference")),
            mounted: Tree::new(&site.mountpoint),
            // On NFS, a directory with an unlinked open file cannot be removed.
            with_handles: std::env::var_os("TEST_NFS_MOUNT").is_none(),
            history: Vec::new(),
        }
    }

    fn operate(&mut self) {
        let operation = Operation::random(&mut self.random, &self.reference.root, self.with_handles);
        let expected = self.reference.apply(&operation);
        self.history.push(format!("{operation:?} -> {expected:?}"));
        assert_eq!(self.mounted.apply(&operation), expected, "{operation:?}");
    }

    fn release_all(&mut self) {
        (self.reference.held, self.mounted.held) = Default::default();
    }

    fn compare(&mut self) {
        let expected = survey(&self.reference.root);
        assert_eq!(survey(&self.site.mountpoint), expected, "the mount differs");
        assert_eq!(survey(&self.site.backing), expected, "the source differs");
    }

    fn change_behind(&mut self, ttl: Duration) {
        self.release_all();
        let mut behind = Tree::new(&self.site.backing);
        // A file system with a coarse clock could give a change the time of the one before.
        std::thread::sleep(Duration::from_millis(20));
        for _ in 0..15 {
            let operation = Operation::random(&mut self.random, &self.reference.root, false);
            let expected = self.reference.apply(&operation);
            self.history.push(format!("behind: {operation:?} -> {expected:?}"));
            assert_eq!(behind.apply(&operation), expected);
        }
        self.site.outwait(ttl);
    }

    /// While the source fails, a read gives the right bytes or an error.
    fn read_through_a_fault(&mut self, fault: fn(&mut Behaviour)) {
        self.history.push("fault".into());
        self.site.nas().set(fault);
        for name in survey(&self.reference.root).into_keys() {
            let operation = Operation::Read(name);
            let (got, expected) = (self.mounted.apply(&operation), self.reference.apply(&operation));
            assert!(
                got == expected || matches!(got, Err(libc::EIO | libc::ESTALE)),
                "{operation:?}: {got:?}"
            );
        }
        self.site.nas().heal();
    }

    fn disturb(&mut self, ttl: Duration) {
        match self.random.below(8) {
            0..=2 => self.change_behind(ttl),
            3 => self.read_through_a_fault(|nas| nas.fail_all = Some(libc::EIO)),
            4 => self.read_through_a_fault(|nas| nas.fail_reads = Some(libc::ESTALE)),
            5 => {
                self.history.push("evict".into());
                self.mount.command("evict", "");
            }
            6 => {
                self.history.push("remove the cached copies".into());
                self.mount.objects().iter().for_each(|(path, _)| drop(fs::remove_file(path)));
            }
            _ => {
                self.release_all();
                self.restart();
            }
        }
    }

    /// The later servers know only what the one before has passed on.
    fn restart(&mut self) {
        for _ in 0..=self.random.below(3) {
            self.history.push("kill the server".into());
            self.mount.await_restart(self.mount.kill_server());
        }
    }
}

impl Drop for Model<'_> {
    fn drop(&mut self) {
        self.site.heal();
        self.release_all();
        if std::thread::panicking() {
            println!("{}", self.history[self.history.len().saturating_sub(60)..].join("\n"));
        }
    }
}

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(range) = std::env::var("TEST_SEEDS") else { return default };
    let (start, end) = range.split_once("..").expect("TEST_SEEDS must look like 100..200");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn random_operations_match_a_plain_directory() {
    for seed in seeds(0..4) {
        let flags: &[&str] = if seed % 2 == 0 { &[] } else { &["--metadata-ttl", "indefinite"] };
        for site in both_ways(Site::remote) {
            let mut model = Model::new(&site, seed, flags);
            for _ in 0..3 {
                (0..150).for_each(|_| model.operate());
                model.compare();
            }
        }
    }
}

#[test]
fn they_still_match_with_files_held_open_through_repeated_restarts() {
    for seed in seeds(6..7) {
        for site in both_ways(Site::remote) {
            let mut model = Model::new(&site, seed, &[]);
            for _ in 0..6 {
                (0..60).for_each(|_| model.operate());
                model.restart();
            }
            model.compare();
        }
    }
}

#[test]
fn they_still_match_with_changes_elsewhere_evictions_faults_and_kills() {
    for seed in seeds(4..6) {
        let (flags, ttl): (&[&str], _) = match seed % 2 {
            0 => (&[], DIRECTORY_NAME),
            _ => (&["--metadata-ttl", "300ms"], Duration::from_millis(300)),
        };
        for site in both_ways(|| Site::slow(Behaviour::default())) {
            let mut model = Model::new(&site, seed, flags);
            for _ in 0..16 {
                (0..40).for_each(|_| model.operate());
                model.disturb(ttl);
            }
            model.compare();
        }
    }
}

//! Threads work on one mount at once, while files change elsewhere and copies are evicted.
//!
//! A seed fixes what each thread does, but not how the threads interleave. So the shared files are held to
//! invariants, and only each thread's own directory is compared with a plain one step by step.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use foreread_tests::{Behaviour, MIB, Mount, Random, SMALL, Site, assert_same, both_ways, bytes, read_all};

use super::{Operation, Tree, seeds, survey};

const THREADS: usize = 5;
const STEPS: usize = 150;
/// Of the dataset's files, and of those that are replaced or overwritten.
const SIZES: [usize; 3] = [5000, SMALL, MIB + SMALL];
const LOG_LINE: usize = 16;

/// Contents that begin with their own version, so that any reader can check them.
fn versioned(version: u64, size: usize) -> Vec<u8> {
    [&version.to_le_bytes(), &bytes(version, size - 8)[..]].concat()
}

/// A replacement has another size than the version before it.
fn replacement(version: u64) -> Vec<u8> {
    versioned(version, SIZES[version as usize % SIZES.len()])
}

#[track_caller]
fn version_of(contents: &[u8]) -> u64 {
    u64::from_le_bytes(*contents.first_chunk().expect("the file is too short"))
}

fn unless<T>(allowed: i32, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(allowed) => Ok(None),
        other => other.map(Some),
    }
}

/// What the threads share. A count moves once its change has returned, so every later open must show it.
struct Job<'a> {
    site: &'a Site,
    mount: Mount<'a>,
    /// The slow file system can itself give ESTALE for a name that is being replaced.
    source_gives_estale: bool,
    checkpoints: [AtomicU64; THREADS],
    log_lines: [AtomicU64; THREADS],
    increments: AtomicU64,
    /// The version of each file that is overwritten elsewhere. A read during an overwrite is mixed on the source too.
    overwritten: RwLock<[u64; SIZES.len()]>,
}

impl<'a> Job<'a> {
    fn new(site: &'a Site) -> Job<'a> {
        for (i, size) in SIZES.into_iter().enumerate() {
            site.put(format!("dataset/{i}"), &bytes(i as u64, size));
            site.put(format!("overwritten/{i}"), &versioned(0, size));
        }
        for thread in 0..THREADS {
            site.put(format!("checkpoints/{thread}"), &replacement(0));
            fs::create_dir_all(site.behind(format!("own/{thread}"))).unwrap();
            fs::create_dir(site.scratch(&format!("reference{thread}"))).unwrap();
        }
        site.put("published/latest", &replacement(0));
        site.put("moving0/file", &bytes(9, MIB + SMALL));
        site.put("log", b"");
        site.put("counter", &0u64.to_le_bytes());
        if site.passthrough {
            site.rest();
        }
        Job {
            site,
            mount: site.mount(&["--cache-size", "8MiB", "--memory", "4MiB"]),
            source_gives_estale: site.source != site.backing,
            checkpoints: Default::default(),
            log_lines: Default::default(),
            increments: 0.into(),
            overwritten: RwLock::default(),
        }
    }

    fn work(&self, thread: usize, mut random: Random) {
        let mut reference = Tree::new(&self.site.scratch(&format!("reference{thread}")));
        let mut own = Tree::new(&self.mount.path(format!("own/{thread}")));
        for step in 0..STEPS {
            let (file, other) = (random.below(SIZES.len()), random.below(THREADS));
            let (what, outcome) = match random.below(16) {
                0..=1 => ("read the dataset", self.read_dataset(file)),
                2 => ("chmod and link the dataset", self.change_dataset_metadata(thread, file, step)),
                3 => ("save a checkpoint", self.save_checkpoint(thread)),
                4..=5 => ("load a checkpoint", self.load_checkpoint(other)),
                6 => ("append to the log", self.append_to_log(thread)),
                7 => ("read the log", self.read_log()),
                8 => ("increment the counter", self.increment(self.mount.path("counter"))),
                9 => ("read what is replaced elsewhere", self.read_published()),
                10 => ("read what is overwritten elsewhere", self.read_overwritten(file)),
                11 => ("read across a directory rename", self.read_moving(thread, step)),
                _ => {
                    let operation = Operation::random(&mut random, &reference.root, true);
                    assert_eq!(own.apply(&operation), reference.apply(&operation), "{operation:?}");
                    continue;
                }
            };
            outcome.unwrap_or_else(|error| panic!("thread {thread}, step {step}: cannot {what}: {error}"));
        }
    }

    fn read_dataset(&self, file: usize) -> io::Result<()> {
        let read = fs::read(self.mount.path(format!("dataset/{file}")))?;
        assert_same(&read, &bytes(file as u64, SIZES[file]), "the dataset");
        Ok(())
    }

    fn change_dataset_metadata(&self, thread: usize, file: usize, step: usize) -> io::Result<()> {
        let [path, link] =
            [format!("dataset/{file}"), format!("link{thread}")].map(|name| self.mount.path(name));
        fs::set_permissions(&path, Permissions::from_mode(0o600 | (step as u32 % 0o100)))?;
        fs::hard_link(&path, &link)?;
        fs::remove_file(&link)
    }

    fn save_checkpoint(&self, thread: usize) -> io::Result<()> {
        let path = self.mount.path(format!("checkpoints/{thread}"));
        fs::write(path.with_extension("tmp"), replacement(self.checkpoints[thread].load(SeqCst) + 1))?;
        fs::rename(path.with_extension("tmp"), &path)?;
        self.checkpoints[thread].fetch_add(1, SeqCst);
        Ok(())
    }

    fn load_checkpoint(&self, thread: usize) -> io::Result<()> {
        let saved = self.checkpoints[thread].load(SeqCst);
        let opened = File::open(self.mount.path(format!("checkpoints/{thread}")));
        let opened = if self.source_gives_estale { unless(libc::ESTALE, opened)? } else { Some(opened?) };
        if let Some(file) = opened {
            let read = read_all(&file)?;
            assert_same(&read, &replacement(version_of(&read)), "a checkpoint");
            assert!(version_of(&read) >= saved, "checkpoint {} was read after {saved}", version_of(&read));
        }
        Ok(())
    }

    fn append_to_log(&self, thread: usize) -> io::Result<()> {
        let line = format!("{thread:07} {:07}\n", self.log_lines[thread].load(SeqCst));
        File::options().append(true).open(self.mount.path("log"))?.write_all(line.as_bytes())?;
        self.log_lines[thread].fetch_add(1, SeqCst);
        Ok(())
    }

    /// Each thread's lines must be whole and in order, and none that was appended may be missing.
    fn read_log(&self) -> io::Result<()> {
        let appended = self.log_lines.each_ref().map(|lines| lines.load(SeqCst));
        let mut found = [0; THREADS];
        for line in fs::read(self.mount.path("log"))?.chunks(LOG_LINE) {
            let is_next = |&thread: &usize| line == format!("{thread:07} {:07}\n", found[thread]).as_bytes();
            let thread = (0..THREADS).find(is_next);
            found[thread
                .unwrap_or_else(|| panic!("the log has \"{}\" after {found:?}", line.escape_ascii()))] += 1;
        }
        assert!(found.iter().zip(appended).all(|(&n, least)| n >= least), "lines: {found:?} of {appended:?}");
        Ok(())
    }

    fn increment(&self, counter: PathBuf) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(counter)?;
        file.lock()?;
        let count = version_of(&read_all(&file)?);
        file.write_all_at(&(count + 1).to_le_bytes(), 0)?;
        let expected = self.increments.fetch_add(1, SeqCst);
        file.unlock()?;
        assert_eq!(count, expected, "the counter, under its lock");
        Ok(())
    }

    fn read_published(&self) -> io::Result<()> {
        if let Some(read) = unless(libc::ESTALE, fs::read(self.mount.path("published/latest")))? {
            assert_same(&read, &replacement(version_of(&read)), "a file that is replaced elsewhere");
        }
        Ok(())
    }

    fn read_overwritten(&self, file: usize) -> io::Result<()> {
        let versions = self.overwritten.read().unwrap();
        let handle = File::open(self.mount.path(format!("overwritten/{file}")))?;
        let expected = versioned(versions[file], SIZES[file]);
        assert_same(&read_all(&handle)?, &expected, "a file that is overwritten elsewhere");
        drop(versions);
        assert_eq!(read_all(&handle)?.len(), SIZES[file], "a file that may be overwritten meanwhile");
        Ok(())
    }

    /// The directory has one of two names, and every other thread swaps them once its file is open.
    fn read_moving(&self, thread: usize, step: usize) -> io::Result<()> {
        let [from, to] = [step % 2, 1 - step % 2].map(|side| self.mount.path(format!("moving{side}")));
        let Some(file) = unless(libc::ENOENT, File::open(from.join("file")))? else { return Ok(()) };
        if thread.is_multiple_of(2) {
            unless(libc::ENOENT, fs::rename(from, to))?;
        }
        assert_same(&read_all(&file)?, &bytes(9, MIB + SMALL), "a file whose directory is renamed");
        Ok(())
    }

    fn disturb(&self, version: u64, random: &mut Random) -> io::Result<()> {
        let file = random.below(SIZES.len());
        match random.below(8) {
            0..=1 => {
                self.site.put("published/next", &replacement(version));
                fs::rename(self.site.behind("published/next"), self.site.behind("published/latest"))
            }
            2..=4 => {
                let contents = versioned(version, SIZES[file]);
                let mut versions = self.overwritten.write().unwrap();
                versions[file] = version;
                let path = self.site.behind(format!("overwritten/{file}"));
                File::options().write(true).open(path)?.write_all(&contents)
            }
            5..=6 => self.increment(self.site.source.join("counter")),
            _ => {
                self.mount.command("evict", "dataset");
                Ok(())
            }
        }
    }

    fn check_the_end(&self) {
        self.site.outwait(Duration::ZERO);
        self.read_log().unwrap();
        let lines: u64 = self.log_lines.iter().map(|lines| lines.load(SeqCst)).sum();
        assert_eq!(self.mount.read("log").len(), lines as usize * LOG_LINE);
        assert_eq!(version_of(&self.mount.read("counter")), self.increments.load(SeqCst));
        for thread in 0..THREADS {
            assert_eq!(
                version_of(&self.mount.read(format!("checkpoints/{thread}"))),
                self.checkpoints[thread].load(SeqCst)
            );
            let reference = survey(&self.site.scratch(&format!("reference{thread}")));
            assert_eq!(survey(&self.site.behind(format!("own/{thread}"))), reference, "thread {thread}");
        }
        assert_eq!(
            survey(&self.mount.path("")),
            survey(&self.site.backing),
            "the mount differs from the source"
        );
    }
}

fn run(site: &Site, seed: u64) {
    println!("seed {seed}");
    let (job, mut random) = (&Job::new(site), Random(seed));
    thread::scope(|scope| {
        let start = |thread| {
            let random = Random(random.number());
            scope.spawn(move || job.work(thread, random))
        };
        let workers: Vec<_> = (0..THREADS).map(start).collect();
        for version in (1..).take_while(|_| !workers.iter().all(|worker| worker.is_finished())) {
            job.disturb(version, &mut random).unwrap();
            // A file system with a coarse clock could give a change the time of the one before.
            thread::sleep(Duration::from_millis(25));
        }
    });
    job.check_the_end();
}

#[test]
fn threads_keep_the_invariants_on_a_local_source() {
    for seed in seeds(0..1) {
        both_ways(Site::local).for_each(|site| run(&site, seed));
    }
}

#[test]
fn threads_keep_the_invariants_on_a_nas() {
    for seed in seeds(1..2) {
        both_ways(|| Site::slow(Behaviour::default())).for_each(|site| run(&site, seed));
    }
}

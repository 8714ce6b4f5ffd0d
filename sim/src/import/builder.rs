//! Collects a job's accesses, and writes them as the trace that a mount would have recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use foreread_predictor::index::Manifest;
use foreread_predictor::tree::{MAX_IDS, Names};
use foreread_predictor::{Event, FileId, Kind, ListedEntry, Reader, Served, UserId};
use foreread_proto::text::printable;
use foreread_proto::trace::{Header, Record, Writer};
use foreread_proto::units::format_count;
use hashbrown::HashMap;

use super::root::{Root, normal};
use super::{Format, Imported, quoted};
use crate::counted;
use crate::recording::MAX_OPENS;

/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;
/// Label files look like manifests by name. A job reads its real ones first.
const MAX_MANIFESTS: usize = 64;
/// More opened files of one type than this are samples.
const RARE_FILES: usize = 8;
const MAX_WARNINGS: usize = 10;
/// With no root to go by, these keep the interpreter and its libraries out of the dataset.
const SYSTEM_DIRECTORIES: [&str; 8] =
    ["/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/lib64/", "/run/"];
const SYSTEM_PARTS: [&str; 3] = ["/lib/", "/__pycache__/", "/site-packages"];

#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub at: Option<Duration>,
    pub thread: u32,
    pub waited: Duration,
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happened {
    Open,
    List,
    /// The name does not exist.
    Miss,
}

struct Step {
    /// Orders steps that have the same time, or none.
    line: u64,
    happened: Happened,
    id: FileId,
    access: Access,
}

pub struct Builder {
    root: Option<Root>,
    names: Names,
    steps: Vec<Step>,
    /// Paths as the input spells them, so that each is looked for under the root only once.
    located: HashMap<Vec<u8>, FileId>,
    warnings: Vec<String>,
}

/// A path that was typed on Windows has only backslashes.
fn with_slashes(path: &[u8]) -> Vec<u8> {
    let is_unix = path.contains(&b'/');
    path.iter().map(|&byte| if byte == b'\\' && !is_unix { b'/' } else { byte }).collect()
}

impl Builder {
    pub fn new(root: Option<&Path>) -> anyhow::Result<Builder> {
        let root = root.map(Root::open).transpose()?;
        Ok(Builder {
            root,
            names: Names::default(),
            steps: Vec::new(),
            located: HashMap::new(),
            warnings: Vec::new(),
        })
    }

    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(warning);
        }
    }

    /// `None` where there is no root to look in.
    pub fn exists(&self, path: &[u8]) -> Option<bool> {
        Some(self.root.as_ref()?.locate(&with_slashes(path)).is_some())
    }

    /// Whether an absolute path may belong to the dataset.
    pub fn is_wanted(&self, path: &[u8]) -> bool {
        self.below_root(path).is_some()
    }

    fn below_root(&self, path: &[u8]) -> Option<Vec<u8>> {
        if let Some(root) = &self.root {
            return root.strip(path);
        }
        let path = normal(path);
        let is_system = SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory.as_bytes()))
            || SYSTEM_PARTS.iter().any(|part| memchr::memmem::find(&path, part.as_bytes()).is_some());
        (!is_system).then_some(path)
    }

    fn child(&mut self, parent: FileId, name: &[u8], kind: Kind) -> anyhow::Result<FileId> {
        let known = self.names.child(parent, name);
        let id = known.unwrap_or(FileId(self.names.id_limit()));
        if known.is_none() || kind == Kind::Dir {
            ensure!(
                self.names.insert(id, parent, name, kind),
                "there are more names than the limit of {}",
                format_count(MAX_IDS.into())
            );
        }
        Ok(id)
    }

    fn id(&mut self, path: &[u8], kind: Kind) -> anyhow::Result<FileId> {
        ensure!(
            path.len() <= MAX_PATH_BYTES,
            "{} is longer than the limit of {MAX_PATH_BYTES} bytes for a path",
            quoted(path)
        );
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).peekable();
        let mut id = FileId::ROOT;
        while let Some(name) = names.next() {
            id = self.child(id, name, if names.peek().is_some() { Kind::Dir } else { kind })?;
        }
        Ok(id)
    }

    fn push(&mut self, step: Step) -> anyhow::Result<usize> {
        ensure!(
            self.steps.len() < MAX_OPENS,
            "there are more opens than the limit of {}",
            format_count(MAX_OPENS as u64)
        );
        self.steps.push(step);
        Ok(self.steps.len() - 1)
    }

    /// Adds an open that a user listed, which must be of a file under the root.
    pub fn add_listed_open(&mut self, path: &[u8], access: Access) -> anyhow::Result<()> {
        let id = match (self.located.get(path), &self.root) {
            (Some(&id), _) => id,
            (None, None) => self.id(&normal(&with_slashes(path)), Kind::File)?,
            (None, Some(root)) => {
                let relative = root.locate(&with_slashes(path));
                let missing =
                    || format!("{} is not a file under --root; correct the path, or the root", quoted(path));
                let id = self.id(&relative.with_context(missing)?, Kind::File)?;
                *self.located.entry_ref(path).or_insert(id)
            }
        };
        self.push(Step { line: self.steps.len() as u64, happened: Happened::Open, id, access }).map(drop)
    }

    /// Adds what a job did with an absolute path, unless that lies outside the dataset. Returns the key
    /// for [`Builder::access`].
    pub fn add_traced(
        &mut self,
        line: u64,
        path: &[u8],
        happened: Happened,
        access: Access,
    ) -> anyhow::Result<Option<usize>> {
        let Some(relative) = self.below_root(path) else { return Ok(None) };
        let id = match happened {
            Happened::Open => self.id(&relative, Kind::File)?,
            Happened::List => self.id(&relative, Kind::Dir)?,
            Happened::Miss => FileId::ROOT,
        };
        self.push(Step { line, happened, id, access }).map(Some)
    }

    pub fn access(&mut self, key: usize) -> &mut Access {
        &mut self.steps[key].access
    }

    fn ids(&self) -> impl Iterator<Item = FileId> + use<> {
        (0..self.names.id_limit()).map(FileId)
    }

    fn path(&self, id: FileId) -> Vec<u8> {
        self.names.path(id).unwrap_or_default()
    }

    /// The deepest directory that holds every opened file.
    fn common_directory(&self) -> FileId {
        let parents: BTreeSet<FileId> = self.opens().filter_map(|step| self.names.parent(step.id)).collect();
        let holds_all = |&dir: &FileId| {
            parents.iter().all(|&parent| self.names.ancestry(parent).any(|above| above == dir))
        };
        parents.first().and_then(|&first| self.names.ancestry(first).find(holds_all)).unwrap_or(FileId::ROOT)
    }

    fn opens(&self) -> impl Iterator<Item = &Step> {
        self.steps
            .iter()
            .filter(|step| step.happened == Happened::Open && self.names.kind(step.id) != Some(Kind::Dir))
    }

    /// Each directory's entries, a parent's before its children's: those that the job touched, and all below
    /// `walk`. Without the root, a directory is taken to hold just the names that the job used.
    fn listings(&mut self, walk: Option<FileId>) -> anyhow::Result<BTreeMap<FileId, Vec<FileId>>> {
        let mut listings: BTreeMap<FileId, Vec<FileId>> = BTreeMap::new();
        let Some(root) = self.root.take() else {
            for id in self.ids() {
                self.names
                    .parent(id)
                    .into_iter()
                    .for_each(|parent| listings.entry(parent).or_default().push(id));
            }
            listings.values_mut().for_each(|entries| entries.sort_by_key(|&id| self.names.name(id)));
            return Ok(listings);
        };
        let mut wanted: BTreeSet<FileId> =
            self.ids().filter(|&id| self.names.kind(id) == Some(Kind::Dir)).collect();
        while let Some(dir) = wanted.pop_first() {
            let entries = match root.list(&self.path(dir)) {
                Ok(entries) => entries,
                Err(error) => {
                    self.warn(format!(
                        "cannot list \"{}\" under --root: {error}",
                        printable(&self.path(dir))
                    ));
                    continue;
                }
            };
            let is_walked = self.names.ancestry(dir).any(|above| Some(above) == walk);
            let listing = listings.entry(dir).or_default();
            for entry in entries {
                let id = self.child(dir, &entry.name, entry.kind)?;
                listing.push(id);
                if is_walked && entry.kind == Kind::Dir && !entry.is_link {
                    wanted.insert(id);
                }
            }
        }
        self.root = Some(root);
        Ok(listings)
    }

    /// Names, listings, sizes and manifests: all that comes before the job's first step.
    fn write_files(
        &self,
        listings: &BTreeMap<FileId, Vec<FileId>>,
        tell: &mut dyn FnMut(Event) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        let names = &self.names;
        let kind = |id| names.kind(id).unwrap_or(Kind::Other);
        let mut is_listed = vec![false; names.id_limit() as usize];
        for id in self.ids() {
            if let Some(parent) = names.parent(id).filter(|_| !is_listed[id.index()]) {
                tell(Event::Named { id, parent, name: names.name(id).into(), kind: kind(id) })?;
            }
            if let Some(ids) = listings.get(&id) {
                ids.iter().for_each(|id| is_listed[id.index()] = true);
                let entries =
                    ids.iter().map(|&id| ListedEntry { id, name: names.name(id).into(), kind: kind(id) });
                tell(Event::Listing { dir: id, entries: entries.collect() })?;
            }
        }
        let mut sizes: BTreeMap<FileId, Option<u64>> = BTreeMap::new();
        for step in self.opens() {
            let size = sizes.entry(step.id).or_default();
            *size = step.access.bytes.max(*size);
        }
        let extension = |file: FileId| Path::new(OsStr::from_bytes(names.name(file))).extension();
        let mut of_type: HashMap<Option<&OsStr>, usize> = HashMap::new();
        sizes.keys().for_each(|&file| *of_type.entry(extension(file)).or_default() += 1);
        let mut manifests = 0;
        for (file, size) in sizes {
            let (root, name) = (self.root.as_ref(), names.name(file));
            if let Some(bytes) = root.and_then(|root| root.size(&self.path(file))).or(size) {
                tell(Event::Size { file, bytes })?;
            }
            let is_rare = of_type[&extension(file)] <= RARE_FILES && of_type.len() > 1;
            if manifests < MAX_MANIFESTS
                && (Manifest::is_likely_name(name) || (is_rare && Manifest::is_possible_name(name)))
                && let Some(content) = root.and_then(|root| root.manifest(&self.path(file), name))
            {
                manifests += 1;
                tell(Event::Manifest { file, content })?;
            }
        }
        Ok(())
    }

    pub fn write(mut self, format: Format, out: impl Write) -> anyhow::Result<Imported> {
        // Only strace shows which directories the job listed.
        let walk = (format != Format::Strace).then(|| self.common_directory());
        let listings = self.listings(walk)?;
        let opens = self.opens().count() as u64;
        ensure!(
            opens > 0,
            "{}",
            match format {
                Format::Strace =>
                    "the job opens no file of the dataset; check --root, and trace with -f -y -e trace=%file,%process",
                _ => "it lists no files",
            }
        );
        if self.root.is_none() {
            let files =
                counted(self.opens().map(|step| step.id).collect::<BTreeSet<_>>().len() as u64, "file");
            self.warnings.push(format!("with no --root, the dataset is taken to be just the {files} opened; unless that is all of it, no seed can be found"));
        }
        let timed = self.steps.iter().all(|step| step.access.at.is_some());
        self.steps.sort_by_key(|step| (step.access.at.filter(|_| timed), step.line));
        let start = self.steps[0].access.at.filter(|_| timed).unwrap_or_default();
        let source = self.root.as_ref().map(|root| root.directory.clone()).unwrap_or_default();
        let mut writer = Writer::new(out, &Header { source, ..Header::default() })?;
        writer.write(Duration::ZERO, &Record::Imported { timed })?;
        let mut tell = |event| writer.write(Duration::ZERO, &Record::Event(event));
        self.write_files(&listings, &mut tell)?;
        // Thread 0 stands for hidden pids, so among others it takes a new number.
        let shift = u32::from(
            self.steps.iter().any(|step| step.access.thread == 0)
                && self.steps.iter().any(|step| step.access.thread > 0),
        );
        let reader =
            |step: &Step| Reader { thread: step.access.thread.saturating_add(shift), user: UserId(0) };
        for &dir in listings.keys().filter(|&&dir| self.names.ancestry(dir).any(|above| Some(above) == walk))
        {
            tell(Event::Listed { dir, reader: reader(&self.steps[0]) })?;
        }
        for step in &self.steps {
            let at = step.access.at.filter(|_| timed).unwrap_or(start) - start;
            let (file, reader, waited) = (step.id, reader(step), step.access.waited);
            match step.happened {
                Happened::Miss => writer.write(at, &Record::Missing { thread: reader.thread })?,
                Happened::List if listings.contains_key(&file) => {
                    writer.write(at, &Record::Event(Event::Listed { dir: file, reader }))?
                }
                Happened::Open if self.names.kind(file) != Some(Kind::Dir) => {
                    writer.write(
                        at,
                        &Record::Event(Event::Open {
                            file,
                            reader,
                            served: Served::Miss,
                            waited: Duration::ZERO,
                        }),
                    )?;
                    writer
                        .write(at, &Record::Event(Event::Close { file, reader, waited, bytes_read: None }))?;
                }
                _ => {}
            }
        }
        writer.finish()?;
        Ok(Imported { format, opens, warnings: self.warnings })
    }
}

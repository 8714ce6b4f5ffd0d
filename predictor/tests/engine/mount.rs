//! A mount in miniature: it carries out the engine's plan in virtual time, and checks the engine's promises.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use foreread_predictor::index::Manifest;
use foreread_predictor::*;

pub const SIZE: u64 = 100_000;
const FETCH_TIME: Duration = Duration::from_millis(10);

/// What happened since it was last taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub opens: u64,
    pub misses: u64,
    /// Opens of a held file whose check had run out.
    pub stale: u64,
    /// Opens of a held file whose last check did not vouch for it.
    pub unvouched: u64,
    pub fetches: u64,
    pub checks: u64,
    pub disk_writes: u64,
    pub searched: Duration,
}

impl Counts {
    pub fn missed(&self) -> f64 {
        self.misses as f64 / self.opens as f64
    }
}

pub struct Mount {
    pub engine: Engine,
    pub settings: Settings,
    pub now: Time,
    /// The time from one open to the next.
    pub pace: Duration,
    /// For each [`Mount::read`]. It keeps the tests short.
    pub max_search: Duration,
    pub is_failing: bool,
    /// Every file that the plan asked for.
    pub prefetched: HashSet<FileId>,
    /// The files whose last fetch or check vouched for them.
    pub vouched: HashSet<FileId>,
    pub held: HashMap<FileId, (Tier, Time)>,
    /// Each id's parent, name and kind. The root is not used.
    names: Vec<(FileId, String, Kind)>,
    ids: HashMap<(FileId, String), FileId>,
    texts: HashMap<FileId, String>,
    in_flight: VecDeque<(Time, Action)>,
    search_busy_until: Time,
    counts: Counts,
}

impl Mount {
    /// With room for so many files on disk and in RAM.
    pub fn new(on_disk: u64, in_memory: u64) -> Mount {
        Mount::with(Settings {
            disk_bytes: on_disk * disk_cost(SIZE),
            memory_bytes: in_memory * SIZE,
            metadata_ttl: None,
            tuning: Tuning::default(),
        })
    }

    pub fn with(settings: Settings) -> Mount {
        Mount {
            engine: Engine::new(settings.clone()),
            settings,
            now: Time::ZERO,
            pace: Duration::from_millis(1),
            is_failing: false,
            prefetched: HashSet::new(),
            vouched: HashSet::new(),
            held: HashMap::new(),
            names: vec![(FileId::ROOT, String::new(), Kind::Dir)],
            ids: HashMap::new(),
            texts: HashMap::new(),
            in_flight: VecDeque::new(),
            search_busy_until: Time::ZERO,
            max_search: Duration::from_millis(500),
            counts: Counts::default(),
        }
    }

    pub fn with_ttl(self, ttl: Duration) -> Mount {
        Mount::with(Settings { metadata_ttl: Some(ttl), ..self.settings })
    }

    /// Makes a file on the source, with its directories. The engine is not told.
    pub fn create(&mut self, path: &str) -> FileId {
        let depth = path.split('/').count();
        path.split('/').enumerate().fold(FileId::ROOT, |parent, (level, name)| {
            *self.ids.entry((parent, name.into())).or_insert_with(|| {
                self.names.push((
                    parent,
                    name.into(),
                    if level + 1 == depth { Kind::File } else { Kind::Dir },
                ));
                FileId(self.names.len() as u32 - 1)
            })
        })
    }

    pub fn write(&mut self, path: &str, text: String) -> FileId {
        let file = self.create(path);
        self.texts.insert(file, text);
        file
    }

    /// Makes class directories as `ImageFolder` wants them, walks them, and returns its list.
    pub fn image_folder(&mut self, root: &str, n: u32, classes: u32) -> Vec<FileId> {
        let scrambled = |i: u32| i.wrapping_mul(0x9E37_79B1);
        let path = |i: u32| format!("{root}/c{:03}/{:08x}.jpg", i % classes, scrambled(i + 1));
        let mut files: Vec<(String, FileId)> = (0..n).map(|i| (path(i), self.create(&path(i)))).collect();
        files.sort();
        self.walk(root);
        files.into_iter().map(|(_, file)| file).collect()
    }

    pub fn walk(&mut self, path: &str) {
        let mut dirs = vec![self.create(path)];
        while let Some(dir) = dirs.pop() {
            let entries = self.list(dir);
            self.tell(Event::Listed { dir, reader: Reader { thread: 1, user: UserId(0) } });
            dirs.extend(entries.iter().filter(|entry| entry.kind == Kind::Dir).map(|entry| entry.id));
        }
    }

    fn list(&mut self, dir: FileId) -> Vec<ListedEntry> {
        self.look_up(dir);
        let children = (0..).zip(&self.names).skip(1).filter(|(_, (parent, ..))| *parent == dir);
        let entries: Vec<_> = children
            .map(|(id, (_, name, kind))| ListedEntry {
                id: FileId(id),
                name: name.as_bytes().into(),
                kind: *kind,
            })
            .collect();
        self.engine.observe(self.now, &Event::Listing { dir, entries: entries.clone() });
        entries
    }

    pub fn look_up(&mut self, id: FileId) {
        if self.engine.tree().kind(id).is_none() {
            let (parent, name, kind) = self.names[id.index()].clone();
            self.look_up(parent);
            self.engine.observe(self.now, &Event::Named { id, parent, name: name.as_bytes().into(), kind });
        }
    }

    pub fn tell(&mut self, event: Event) {
        self.engine.observe(self.now, &event);
        self.drain();
    }

    pub fn hint(&mut self, hint: Hint) {
        self.tell(Event::Hint { user: UserId(0), hint });
    }

    pub fn open(&mut self, thread: u32, file: FileId) -> Served {
        self.open_as(Reader { thread, user: UserId(0) }, file)
    }

    pub fn open_as(&mut self, reader: Reader, file: FileId) -> Served {
        self.look_up(file);
        let is_fetch =
            |&(_, action): &(Time, Action)| matches!(action, Action::Fetch { file: f, .. } if f == file);
        let served = match self.held.get(&file) {
            Some(&(_, checked)) => {
                self.counts.stale +=
                    u64::from(self.settings.metadata_ttl.is_some_and(|ttl| checked + ttl < self.now));
                self.counts.unvouched += u64::from(!self.vouched.contains(&file));
                Served::Hit
            }
            None if self.in_flight.iter().any(is_fetch) => Served::Late,
            None => Served::Miss,
        };
        self.counts.opens += 1;
        self.tell(Event::Open { file, reader, served, waited: Duration::ZERO });
        if served == Served::Miss {
            self.counts.misses += 1;
            self.vouched.remove(&file);
            self.fetch(file);
        }
        self.wait(self.pace);
        self.tell(Event::Close { file, reader, waited: Duration::ZERO, bytes_read: None });
        served
    }

    pub fn read(&mut self, opens: &[(u32, FileId)]) -> Counts {
        opens.iter().for_each(|&(thread, file)| _ = self.open(thread, file));
        self.take_counts()
    }

    pub fn take_counts(&mut self) -> Counts {
        std::mem::take(&mut self.counts)
    }

    fn fetch(&mut self, file: FileId) {
        self.counts.fetches += 1;
        self.engine.observe(self.now, &Event::Size { file, bytes: SIZE });
        let placement = self.engine.place(self.now, file, SIZE);
        self.evict(placement.evict);
        self.held.remove(&file);
        self.held.extend(placement.tier.map(|tier| (file, (tier, self.now))));
        self.counts.disk_writes += u64::from(placement.tier == Some(Tier::Disk));
    }

    fn evict(&mut self, files: impl IntoIterator<Item = FileId>) {
        for file in files {
            assert!(self.held.remove(&file).is_some(), "{file:?} was evicted but not held");
        }
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            let due = self.in_flight.front().map(|&(at, _)| at);
            let searched = Some(self.search_busy_until).filter(|&at| at > self.now);
            let next = [due, searched, self.engine.next_wake()].into_iter().flatten().min();
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = next;
            if due == Some(next) {
                let (_, action) = self.in_flight.pop_front().unwrap();
                let outcome = if self.is_failing { Outcome::Failed } else { self.carry_out(action) };
                self.engine.finished(self.now, action, outcome);
            }
            self.drain();
        }
        self.now = end;
    }

    fn carry_out(&mut self, action: Action) -> Outcome {
        match action {
            Action::Fetch { file, .. } if self.held.contains_key(&file) => return Outcome::Skipped,
            Action::Fetch { file, .. } => self.fetch(file),
            Action::Revalidate { file, .. } => {
                self.counts.checks += 1;
                self.held.entry(file).and_modify(|(_, checked)| *checked = self.now);
            }
            Action::FetchRange { .. } => panic!("{action:?} for a job that reads whole files"),
            Action::List { dir, .. } => _ = self.list(dir),
            Action::ReadManifest { file, .. } => {
                let text = self.texts.get(&file).map_or(&[][..], |text| text.as_bytes());
                let content = Manifest::parse(self.names[file.index()].1.as_bytes(), text.len() as u64, text);
                self.engine.observe(self.now, &Event::Manifest { file, content });
            }
        }
        match action {
            Action::Fetch { file, vouched: true, .. } | Action::Revalidate { file, vouched: true, .. } => {
                self.vouched.insert(file);
            }
            Action::Fetch { file, .. } | Action::Revalidate { file, .. } => _ = self.vouched.remove(&file),
            _ => {}
        }
        Outcome::Done { bytes: SIZE, took: FETCH_TIME }
    }

    pub fn drain(&mut self) {
        // Searches run on four cores.
        while self.search_busy_until <= self.now
            && self.counts.searched < self.max_search
            && let Some(task) = self.engine.next_task(self.now)
        {
            self.search_busy_until = self.now + task.cost() / 4;
            self.counts.searched += task.cost();
            self.engine.answer(self.now, task.run());
        }
        while let Some(action) = self.engine.next_action(self.now) {
            assert!(self.in_flight.iter().all(|&(_, other)| other != action), "{action:?} twice at once");
            if let Action::Fetch { file, .. } = action {
                self.prefetched.insert(file);
            }
            self.in_flight.push_back((self.now + FETCH_TIME, action));
        }
        assert!(self.in_flight.len() <= self.settings.tuning.max_fetches as usize);
        let evictions = self.engine.take_evictions();
        self.evict(evictions);
    }

    /// Leaves every search undone, as on a node with no idle core.
    pub fn without_searches(mut self) -> Mount {
        self.search_busy_until = Time::MAX;
        self
    }

    pub fn report(&self) -> PlanReport {
        let report = self.engine.report(self.now);
        let count = |tier| self.held.values().filter(|(its, _)| *its == tier).count() as u64;
        assert_eq!(report.disk_bytes, count(Tier::Disk) * disk_cost(SIZE));
        assert_eq!(report.memory_bytes, count(Tier::Memory) * SIZE);
        assert!(
            report.disk_bytes <= self.settings.disk_bytes
                && report.memory_bytes <= self.settings.memory_bytes
        );
        report
    }

    pub fn sentences(&self) -> String {
        self.report().streams.iter().map(|stream| stream.sentence.clone() + "\n").collect()
    }
}

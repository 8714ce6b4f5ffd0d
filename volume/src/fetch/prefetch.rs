//! Fetches files, and ranges of them, before any reader asks: for the plan, for `warm` and `pin`, and after a write.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Errno, Error, Pool, Result};
use foreread_predictor::{FileId, Tier};

use super::kept_open::KeptOpen;
use super::read_ahead::slots_for;
use super::{Checked, Destination, Files, Planned, Ranges, Span, Transfer};
use crate::events::Purpose;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, ReadMode, SourceFile, descriptor_share};
use crate::store::{CHUNK, Content, Place, Store, chunk_range};
use crate::version::Version;

/// A larger file that was written is more likely a checkpoint than a sample.
const MAX_READ_BACK: u64 = 64 << 20;
/// Lets the writer rename or remove its file first.
const READ_BACK_DELAY: Duration = Duration::from_millis(100);
const READ_BACK_THREADS: usize = 16;

pub struct Prefetch {
    store: Arc<Store>,
    files: Arc<Files>,
    ranges: Arc<Ranges>,
    planned: Arc<Planned>,
    kept_open: Arc<KeptOpen>,
    checks: SingleFlight<FileId>,
    /// Large files that are being fetched whole.
    fills: SingleFlight<FileId>,
    /// Files share these in the order that they ask, so the one that is needed first comes first.
    fillers: Pool,
    read_backs: Pool,
    are_cores_saturated: AtomicBool,
}

/// A large file on its way, which several threads fetch chunk by chunk.
struct Fill<F> {
    actor: Actor,
    content: Arc<Content>,
    next_chunk: AtomicU64,
    fetched: AtomicU64,
    goes_on: F,
}

impl Prefetch {
    pub fn new(
        store: Arc<Store>,
        files: Arc<Files>,
        ranges: Arc<Ranges>,
        planned: Arc<Planned>,
        kept_open: Arc<KeptOpen>,
    ) -> Prefetch {
        Prefetch {
            fillers: Pool::new("fill", slots_for(&store)),
            store,
            files,
            ranges,
            planned,
            kept_open,
            checks: SingleFlight::default(),
            fills: SingleFlight::default(),
            read_backs: Pool::new("read-back", READ_BACK_THREADS.min(descriptor_share() / 4)),
            are_cores_saturated: false.into(),
        }
    }

    pub fn set_cores_saturated(&self, saturated: bool) {
        self.are_cores_saturated.store(saturated, Relaxed);
    }

    pub fn abandon_flights(&self) {
        self.checks.abandon();
        self.fills.abandon();
        self.ranges.abandon_flights();
        self.kept_open.close_all();
    }

    pub fn is_in_flight(&self, file: FileId) -> bool {
        self.checks.contains(file)
            || self.fills.contains(file)
            || self.store.get(file).is_some_and(|content| self.ranges.is_fetching(&content))
    }

    /// A check that is in flight may spare a reader its own.
    pub fn await_check(&self, file: FileId) {
        self.checks.await_turn(file);
    }

    /// Asks the source about the file. One that is `vouched` for then counts as planned.
    fn check(&self, actor: &Actor, file: FileId, purpose: Option<Purpose>, vouched: bool) -> Result<Checked> {
        let turn = self.checks.try_turn(file);
        let mut checked = self.files.check(actor, file, purpose)?;
        let unsettled_for = Version::of(&checked.attr).time_to_settle();
        if purpose.is_some() && checked.content.is_none() && !unsettled_for.is_zero() {
            std::thread::sleep(unsettled_for);
            checked = self.files.check(actor, file, purpose)?;
        }
        let is_by_command = matches!(purpose, Some(Purpose::Keep { .. }));
        if vouched && (!is_by_command || self.planned.looks_like_sample(file)) {
            self.planned.vouch_for(file, &checked.stamp);
        }
        drop(turn);
        Ok(checked)
    }

    /// Checks a file again ahead of its reader, and returns its content if the store has that version.
    pub fn revalidate(&self, actor: &Actor, file: FileId, vouched: bool) -> Result<Option<Arc<Content>>> {
        if let Some(checked) = self.files.recently_checked(actor, file) {
            return Ok(checked.content);
        }
        let mut checked = self.check(actor, file, None, vouched)?;
        // A file that is read in ranges needs content for the check to be kept in, and a descriptor for its readers.
        if checked.attr.size > CHUNK && checked.content.as_ref().is_none_or(|content| !content.is_whole()) {
            checked = self.files.begin_content(actor, file, checked, Purpose::Read);
            self.kept_open.keep(actor, &checked);
        }
        self.planned.check_ancestors(actor, file);
        Ok(checked.content)
    }

    /// Fetches all of a file, for as long as it `goes_on`. Returns the bytes, or `None` if nothing could be kept.
    pub fn whole(
        self: &Arc<Self>,
        actor: &Actor,
        file: FileId,
        purpose: Purpose,
        vouched: bool,
        goes_on: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Option<u64>> {
        let is_in_place = |content: &Arc<Content>| match content.place() {
            Place::Whole(tier) => content.is_whole() && (tier == Tier::Disk || purpose == Purpose::Prefetch),
            _ => false,
        };
        if self
            .files
            .recently_checked(actor, file)
            .and_then(|checked| checked.content)
            .is_some_and(|content| is_in_place(&content))
        {
            return Ok(None);
        }
        let checked = self.check(actor, file, Some(purpose), vouched)?;
        let Some(content) = checked.content.clone() else { return Ok(None) };
        // The answer to a small file's request for room comes while it is read.
        let must_know_place = !content.is_small() || purpose != Purpose::Prefetch;
        if must_know_place && content.await_place() == Place::Nowhere {
            return Ok(None);
        }
        let fetched = match content.is_small() {
            true => self.fill_small(actor, &content, &checked),
            false => self.fill_large(actor, content.clone(), &checked, goes_on),
        };
        if fetched.is_err() && content.disk.bytes() == 0 {
            self.store.discard(&content);
        }
        drop(checked);
        if vouched || self.files.trusted(actor, file).is_some() {
            self.planned.check_ancestors(actor, file);
        }
        fetched.map(Some)
    }

    fn fill_small(&self, actor: &Actor, content: &Arc<Content>, checked: &Checked) -> Result<u64> {
        // The source's pages of a file that only passes through RAM may yet save the next epoch a transfer, but
        // filling them is a fifth of a fetch's CPU time.
        let is_for_disk = match content.place() {
            Place::Pending => self.store.directory().has_room_for(content.size),
            place => place == Place::Whole(Tier::Disk),
        };
        let is_direct = (is_for_disk || self.are_cores_saturated.load(Relaxed)) && content.held_bytes() == 0;
        let source = || checked.source.clone().map_or_else(|| self.files.open_source(actor, content), Ok);
        let mode = if is_direct { ReadMode::Direct } else { ReadMode::Exact };
        let transfer = Transfer {
            actor,
            content,
            source: &source,
            mode,
            span: Span::Chunk,
            destination: Destination::AsPlaced,
        };
        self.ranges.fill(transfer, 0..content.size)
    }

    fn fill_large(
        self: &Arc<Self>,
        actor: &Actor,
        content: Arc<Content>,
        checked: &Checked,
        goes_on: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<u64> {
        let file = content.file;
        let _turn = self.fills.take_turn(file);
        if content.place() == Place::Whole(Tier::Disk) {
            // What it got while it had no place of its own is not on its way to the disk.
            content.release(0..content.size);
        }
        if content.is_whole() {
            return Ok(0);
        }
        self.kept_open.keep(actor, checked);
        let workers = slots_for(&self.store).min(content.size.div_ceil(CHUNK) as usize);
        let fill = Arc::new(Fill {
            actor: actor.clone(),
            content,
            next_chunk: 0.into(),
            fetched: 0.into(),
            goes_on,
        });
        let (ended, endings) = std::sync::mpsc::sync_channel(workers);
        for _ in 0..workers {
            let (prefetch, fill, ended) = (self.clone(), fill.clone(), ended.clone());
            self.fillers.spawn(move || _ = ended.send(prefetch.fill_chunks(&fill)));
        }
        drop(ended);
        let result = endings.iter().fold(Ok(()), Result::and);
        self.kept_open.close(file);
        result.map(|()| fill.fetched.load(Relaxed))
    }

    fn fill_chunks(&self, fill: &Fill<impl Fn() -> bool>) -> Result<()> {
        let Fill { actor, content, .. } = fill;
        let source = || self.source_of(actor, content);
        let transfer = Transfer {
            actor,
            content,
            source: &source,
            mode: ReadMode::Transient,
            span: Span::Pages,
            destination: Destination::AsPlaced,
        };
        loop {
            let chunk = chunk_range(content.size, fill.next_chunk.fetch_add(1, Relaxed));
            if chunk.is_empty() || !(fill.goes_on)() || !self.store.holds(content) {
                return Ok(());
            }
            // One failure ends the other threads' work too.
            let fetched = self
                .ranges
                .fill(transfer, chunk)
                .inspect_err(|_| fill.next_chunk.store(u64::MAX / 2, Relaxed))?;
            fill.fetched.fetch_add(fetched, Relaxed);
        }
    }

    /// The descriptor that is kept for the content, or a new one.
    fn source_of(&self, actor: &Actor, content: &Arc<Content>) -> Result<Arc<SourceFile>> {
        self.kept_open.get_or_open(actor, content, || self.files.open_source(actor, content))
    }

    /// The content of a file that is read in ranges.
    pub fn content_of(&self, actor: &Actor, file: FileId) -> Result<Arc<Content>> {
        let known = || self.store.get(file).filter(|content| content.admitted(actor.user.id).is_some());
        if let Some(content) = known() {
            return Ok(content);
        }
        let _turn = self.checks.take_turn(file);
        if let Some(content) = known() {
            return Ok(content);
        }
        let checked = self.files.check(actor, file, Some(Purpose::Read))?;
        self.kept_open.keep(actor, &checked);
        checked.content.ok_or_else(|| Error::because(Errno::BUSY, "the file is being written"))
    }

    /// How to fetch ranges of that content. The result is only borrowed, as it holds a way to the descriptor.
    pub fn with_transfer<T>(
        &self,
        actor: &Actor,
        content: &Arc<Content>,
        destination: Destination,
        work: impl FnOnce(Transfer) -> T,
    ) -> T {
        let source = || self.source_of(actor, content);
        work(Transfer {
            actor,
            content,
            source: &source,
            mode: ReadMode::Exact,
            span: Span::Pages,
            destination,
        })
    }

    /// Caches a file that was just written, where that evicts nothing. It is read back rather than kept from the
    /// writes, as only the source knows what became of those.
    pub fn read_back(self: &Arc<Self>, actor: Actor, file: FileId, size: u64) {
        if !(1..=MAX_READ_BACK).contains(&size) || !self.store.directory().has_room_for(size) {
            return;
        }
        let (prefetch, due) = (self.clone(), Instant::now() + READ_BACK_DELAY);
        self.read_backs.spawn(move || {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if prefetch.store.directory().has_room_for(size) {
                let _ = prefetch.whole(&actor, file, Purpose::Keep { pin: false }, false, || true);
            }
        });
    }
}

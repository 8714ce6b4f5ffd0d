//! The orders that scouts feed a stream, one for each loader, and how far they are believed.
//!
//! While they explain the opens, nothing is inferred and no seed is searched for. When they stop doing so,
//! inference takes over, and they plan no files until they are right again. A hit in a range cannot be seen, so ranges
//! are planned for as long as the job moves through them.

use std::time::Duration;

use super::Ended;
use super::records::Records;
use crate::store::{Owner, Store};
use crate::stream::Open;
use crate::stream::journal::{Journal, Tick};
use crate::track::{Feed, Passed};
use crate::words::{counted, files};
use crate::world::World;
use crate::{Arrival, Ending, Extent, FileId, Forecast, Read, Time};

/// An explained open earns this much trust, and any other costs 1.
const TRUST_EARNED: u32 = 3;
const MAX_TRUST: u32 = 96;
/// Workers that claim to be further apart would make any open look explained.
const MAX_SPREAD: u32 = 1 << 14;
/// A feed that has had no news and no open for this long has lost its job, or the job is busy elsewhere.
const SILENT_AFTER: Duration = Duration::from_secs(30);
/// The id of the order that a hint of ranges gives. The next such hint replaces it.
const HINTED: u64 = u64::MAX;

struct Loader {
    id: u64,
    feed: Feed,
    /// The thread that last sent a part.
    sender: u32,
    /// In samples.
    length: u32,
    is_complete: bool,
    /// It has yet to begin an epoch of the stream.
    is_new: bool,
    last_active: Time,
    /// The tick from which on unexplained opens may be of files that it has yet to name.
    unexplained_from: Tick,
}

impl Loader {
    fn is_spent(&self) -> bool {
        self.is_complete && self.feed.remaining() == 0
    }

    fn is_silent(&self, now: Time) -> bool {
        now >= self.last_active + SILENT_AFTER
    }

    fn is_running(&self, now: Time) -> bool {
        !self.is_spent() && !self.is_silent(now)
    }

    fn files_in_an_epoch(&self) -> u32 {
        self.length.saturating_mul(self.feed.files_in_a_sample())
    }
}

#[derive(Default)]
pub struct Scouted {
    /// The oldest first.
    loaders: Vec<Loader>,
    trust: u32,
    pub is_believed: bool,
    /// The files or records in an epoch, over the loaders that last ran together.
    pub length: u32,
    /// Why inference has taken over.
    pub trouble: Option<&'static str>,
    /// How many parts of orders it has taken.
    pub forecasts: u64,
    pub records: Records,
    /// Its latest samples were ranges, and not files.
    pub reads_records: bool,
    /// An epoch opens its files several times each.
    pub repeats_files: bool,
    /// Whether that order came from a hint.
    is_hinted: bool,
    /// Epochs of records that have yet to be logged.
    pub ended: Vec<Ended>,
}

/// What a scout makes of an open that it named.
pub struct Explained {
    pub claimed: bool,
    pub begins_epoch: bool,
    /// The files in the epoch.
    pub length: u32,
}

impl Scouted {
    /// Each feed's id, and when it was last of use.
    pub fn activity(&self) -> impl Iterator<Item = (u64, Time)> {
        self.loaders.iter().map(|loader| (loader.id, loader.last_active))
    }

    pub fn has(&self, id: u64) -> bool {
        self.loaders.iter().any(|loader| loader.id == id)
    }

    pub fn expects(&self, file: FileId) -> bool {
        self.loaders.iter().any(|loader| loader.feed.contains(file))
    }

    /// Whether an order that is still in force names ranges in the file. One without reports may wait for its job,
    /// or be all hits, for any time.
    pub fn expects_ranges_of(&self, file: FileId, now: Time) -> bool {
        let is_in_force = |loader: &Loader| !loader.is_silent(now) || !loader.feed.has_reports();
        self.loaders.iter().any(|loader| loader.feed.has_ranges_of(file) && is_in_force(loader))
    }

    /// The job has opened a file in which an order names ranges.
    pub fn opened_for_ranges(&mut self, file: FileId, now: Time) {
        for loader in &mut self.loaders {
            if loader.feed.has_ranges_of(file) && !loader.feed.has_reports() {
                loader.last_active = now;
            }
        }
    }

    pub fn has_ranges(&self) -> bool {
        self.loaders.iter().any(|loader| loader.feed.has_ranges())
    }

    pub fn has_files(&self) -> bool {
        self.loaders.iter().any(|loader| loader.feed.has_files())
    }

    /// The feeds whose ranges are to be planned.
    pub fn range_feeds(&mut self, now: Time) -> Vec<&mut Feed> {
        let is_planning = |loader: &&mut Loader| {
            loader.feed.has_ranges() && !loader.feed.is_empty() && !loader.is_silent(now)
        };
        self.loaders.iter_mut().filter(is_planning).map(|loader| &mut loader.feed).collect()
    }

    pub fn arrival(&self, id: u64, store: &Store) -> Option<Arrival> {
        let feed = &self.loaders.iter().find(|loader| loader.id == id)?.feed;
        Some(if feed.is_empty() { Arrival::Arrived } else { feed.arrival(store) })
    }

    pub fn range_claims(&self) -> u32 {
        self.loaders.iter().map(|loader| loader.feed.range_claims).sum()
    }

    /// Of whole files.
    pub fn claims(&self) -> u32 {
        self.loaders.iter().map(|loader| loader.feed.claims).sum()
    }

    pub fn release_all(&mut self, store: &mut Store) {
        self.loaders.iter_mut().for_each(|loader| loader.feed.release_all(store));
    }

    pub fn release_files(&mut self, store: &mut Store) {
        self.loaders.iter_mut().for_each(|loader| loader.feed.release_files(store));
    }

    pub fn remove(&mut self, id: u64, store: &mut Store) {
        for mut loader in self.loaders.extract_if(.., |loader| loader.id == id) {
            loader.feed.release_all(store);
        }
    }

    pub fn tidy(&mut self, world: &mut World) {
        self.loaders.retain_mut(|loader| {
            let is_silent = loader.is_silent(world.now);
            if is_silent {
                loader.feed.release_all(&mut world.store);
            }
            loader.feed.refill(&world.tree);
            loader.feed.forget_arrived(&world.store);
            !(loader.is_complete && loader.feed.is_empty() || is_silent && loader.is_spent())
        });
    }

    fn give_up(&mut self, trouble: &'static str, store: &mut Store) {
        (self.is_believed, self.trust, self.trouble) = (false, 0, Some(trouble));
        self.release_files(store);
    }

    /// Takes an open that nothing explains.
    pub fn doubt(&mut self, store: &mut Store) {
        // A scout has to open a file before it can name ranges in it.
        if self.has_ranges() {
            return;
        }
        self.trust = self.trust.saturating_sub(1);
        if self.trust == 0 && self.is_believed {
            let has_named_more = self.loaders.iter().any(|loader| loader.feed.remaining() > 0);
            let trouble = Ending::Wrong.trouble().filter(|_| has_named_more);
            self.give_up(trouble.unwrap_or("the scout did not name these files"), store);
        }
    }

    /// Gives an open to the loader that is nearest to it. Returns that, and whether the file was claimed.
    fn accept(&mut self, open: &Open, now: Time, store: &mut Store) -> Option<(usize, bool)> {
        let distances = self.loaders.iter().enumerate().rev();
        let distances =
            distances.filter_map(|(i, loader)| Some((i, loader.feed.distance(open.file, open.thread)?)));
        let (i, _) = distances.min_by_key(|&(_, distance)| distance)?;
        self.loaders[i].last_active = now;
        self.trust = (self.trust + TRUST_EARNED).min(MAX_TRUST);
        if self.trust == MAX_TRUST {
            (self.is_believed, self.trouble) = (true, None);
        }
        Some((i, self.loaders[i].feed.accept(open.file, open.thread, store)))
    }

    /// Those that may plan, and each one's part of `total` files ahead.
    fn planning(&mut self, now: Time, total: u32) -> (Vec<&mut Feed>, u32) {
        let is_believed = self.is_believed;
        let is_planning = |loader: &&mut Loader| is_believed && !loader.is_silent(now);
        let feeds: Vec<_> = self.loaders.iter_mut().filter(is_planning).map(|l| &mut l.feed).collect();
        let sharers = feeds.iter().filter(|feed| feed.has_files() && feed.remaining() > 0).count().max(1);
        (feeds, total.div_ceil(sharers as u32))
    }

    /// The feed with the fewest claims goes first. As an epoch begins, its workers take their whole spread.
    pub fn claim_next(&mut self, world: &mut World, owner: Owner, usual: u32, most: u32) -> Option<FileId> {
        let most = self.planning(world.now, most).1;
        let (mut feeds, usual) = self.planning(world.now, usual);
        feeds.sort_by_key(|feed| feed.claims);
        feeds.into_iter().find_map(|feed| {
            let burst = u64::from(feed.spread).saturating_sub(feed.frontier()) as u32;
            let burst = burst.saturating_mul(feed.files_in_a_sample());
            feed.claim_next(usual.max(burst.min(most)), owner, &mut world.store)
        })
    }

    /// A held file that would be stale by the time it is opened.
    pub fn next_check(&mut self, world: &World, horizon: u32) -> Option<FileId> {
        let (feeds, horizon) = self.planning(world.now, horizon);
        let mut due = feeds.into_iter().flat_map(|feed| std::iter::from_fn(move || feed.next_due(horizon)));
        due.find(|&file| world.needs_check(file, 0.5, true))
    }

    pub fn describe(&self) -> String {
        let order = if self.is_hinted { "hinted order" } else { "order from the scout" };
        match self.length {
            0 => order.into(),
            length if self.reads_records => format!("{} an epoch; {order}", counted(length, "record")),
            length if self.repeats_files => format!("{} an epoch; {order}", counted(length, "open")),
            length => format!("{} an epoch; {order}", files(length)),
        }
    }

    /// Takes a part of an order from a scout that set out at `since`. Returns the first tick that it may explain.
    pub fn take(&mut self, world: &mut World, forecast: &Forecast, journal: &Journal, since: Time) -> Tick {
        self.forecasts += 1;
        let tick = journal.tick();
        if !self.has(forecast.id) {
            let before = journal.recent.iter().rev().take_while(|seen| seen.at >= since).count();
            self.loaders.push(Loader {
                id: forecast.id,
                feed: Feed::default(),
                sender: 0,
                length: 0,
                is_complete: false,
                is_new: !forecast.is_resumed,
                last_active: world.now,
                unexplained_from: tick - before as Tick,
            });
            // After a scout that failed, this one has to be right first.
            if self.trouble.is_none() {
                (self.is_believed, self.trust) = (true, MAX_TRUST);
            }
        }
        let Some(i) = self.loaders.iter().position(|loader| loader.id == forecast.id) else { return tick };
        let loader = &mut self.loaders[i];
        let has_files = forecast.reads.iter().any(Read::is_whole);
        let unexplained_from = if has_files { loader.unexplained_from } else { tick };
        loader.feed.extend(&forecast.reads, &world.tree);
        self.records.named(&forecast.reads);
        if !forecast.reads.is_empty() {
            (loader.feed.spread, loader.length) = (forecast.spread.min(MAX_SPREAD), forecast.length);
            (loader.sender, self.is_hinted) = (forecast.sender, forecast.id == HINTED);
            self.reads_records = loader.feed.has_ranges();
        }
        loader.last_active = world.now;
        loader.is_complete |= forecast.end == Some(Ending::Complete);
        if let Some(done) = forecast.done {
            let passed = loader.feed.report(done, &mut world.store);
            self.count_records(i, passed, world.now);
        }
        if let Some(end) = forecast.end.filter(|&end| end != Ending::Complete) {
            self.remove(forecast.id, &mut world.store);
            // Other ranks' scouts may be well.
            if let Some(trouble) = end.trouble().filter(|_| self.loaders.iter().all(Loader::is_spent)) {
                self.give_up(trouble, &mut world.store);
            }
        }
        unexplained_from
    }

    /// Takes a whole order of ranges, in place of the last.
    pub fn hint(&mut self, world: &mut World, ranges: &[Extent], journal: &Journal) {
        self.remove(HINTED, &mut world.store);
        let forecast = Forecast { end: Some(Ending::Complete), ..Forecast::new(HINTED) };
        self.take(world, &forecast, journal, world.now);
        if let Some(loader) = self.loaders.last_mut() {
            loader.feed.set_backlog(ranges, &world.tree);
            loader.length = u32::try_from(ranges.len()).unwrap_or(u32::MAX);
            (self.is_hinted, self.reads_records) = (true, loader.feed.has_ranges());
        }
    }

    /// Whether the thread is a scout's.
    pub fn is_sender(&self, thread: u32) -> bool {
        thread != 0 && self.loaders.iter().any(|loader| loader.sender == thread)
    }

    /// Takes a miss in a file of which an order names ranges. False if no order accounts for it.
    pub fn missed(&mut self, world: &mut World, extent: Extent) -> bool {
        let mut is_explained = false;
        for i in 0..self.loaders.len() {
            let loader = &mut self.loaders[i];
            if !loader.feed.has_ranges_of(extent.file) {
                continue;
            }
            if loader.feed.has_reports() {
                is_explained = true;
            } else if let Some(passed) = loader.feed.missed(extent, &mut world.store) {
                (loader.last_active, is_explained) = (world.now, true);
                self.count_records(i, passed, world.now);
            }
        }
        is_explained
    }

    fn count_records(&mut self, i: usize, passed: Passed, now: Time) {
        if passed.samples == 0 || !self.loaders[i].feed.has_ranges() {
            return;
        }
        let loader = &mut self.loaders[i];
        loader.last_active = now;
        let (length, is_new) = (loader.length, std::mem::take(&mut loader.is_new));
        let is_endless = !loader.is_complete;
        let length = self.sum_of_running(now, |loader| loader.length).max(length);
        let is_overdue = is_endless && length > 0 && self.records.epoch().opens >= length.into();
        if (is_overdue || (is_new && self.is_first_rank(i, now)))
            && let Some(report) = self.records.begin_epoch()
        {
            self.ended.push(Ended { report, order: Some(self.describe()) });
        }
        self.length = if is_new { length } else { length.max(self.length) };
        (self.is_believed, self.trust, self.trouble) = (true, MAX_TRUST, None);
        self.records.passed(now, passed, self.loaders[i].feed.spread);
    }

    fn sum_of_running(&self, now: Time, count: impl Fn(&Loader) -> u32) -> u32 {
        self.loaders.iter().filter(|loader| loader.is_running(now)).map(count).fold(0, u32::saturating_add)
    }

    /// Ranks begin an epoch together, and the first of them begins the stream's.
    fn is_first_rank(&self, i: usize, now: Time) -> bool {
        let has_begun = |loader: &Loader| (1..u64::from(loader.length / 2)).contains(&loader.feed.frontier());
        let mut others = self.loaders.iter().filter(|loader| loader.id != self.loaders[i].id);
        !others.any(|loader| loader.is_running(now) && has_begun(loader))
    }

    /// Offers the loaders the open at `tick`, in an epoch that has had `opens` so far.
    pub fn explain(&mut self, world: &mut World, open: &Open, tick: Tick, opens: u64) -> Option<Explained> {
        let (i, claimed) = self.accept(open, world.now, &mut world.store)?;
        let loader = &mut self.loaders[i];
        loader.unexplained_from = loader.unexplained_from.max(tick + 1);
        if loader.feed.has_ranges() {
            // Its epochs are counted in records.
            return Some(Explained { claimed, begins_epoch: false, length: self.length });
        }
        let (is_new, is_endless) = (std::mem::take(&mut loader.is_new), !loader.is_complete);
        let length = self.sum_of_running(world.now, Loader::files_in_an_epoch);
        let is_overdue = is_endless && length > 0 && opens >= length.into();
        Some(Explained {
            claimed,
            begins_epoch: is_overdue || (is_new && self.is_first_rank(i, world.now)),
            length: if is_new { length } else { length.max(self.length) },
        })
    }
}

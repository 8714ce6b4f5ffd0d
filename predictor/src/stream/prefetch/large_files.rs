//! What is done for large files that are read in parts, with no order to go by.
//!
//! It is the ski-rental problem. Each miss pays rent, and a file is *bought*, that is, fetched whole, once its rent
//! nears the time that this takes. A purchase needs room, and stops being made while earlier ones go unread.
//! While they are read, as the shards of a shuffle are, a file is bought at its next miss.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;

use crate::store::Owner;
use crate::world::World;
use crate::{Action, Extent, FileId, Outcome, PIECE, Tier, Time, UserId};

const MAX_FILES: usize = 4096;
const MAX_THREADS: usize = 4096;
/// A file is bought when its rent is this share of its price: the job need not wait for the purchase.
const RENT_SHARE: f64 = 0.5;
/// Fewer steps from one miss to the next do not show how a file is read.
const STEPS_TO_BUY: u32 = 12;
/// The same for a whole stream, whose files are then taken for a dataset's.
const STEPS_TO_VOUCH: usize = 32;
/// A reader may draw from a few shards in turn, so a step within a file is sought among so many of its misses.
const RECENT_MISSES: usize = 4;
/// Bytes a second, until a purchase has been timed.
const ASSUMED_BANDWIDTH: f64 = 200e6;
const MAX_PIECES_IN_FLIGHT: u32 = 16;
/// A purchase is given up when its file has been closed for this long.
const LEFT_AFTER: Duration = Duration::from_secs(2);
/// Purchases stop while they exceed twice what was read of them by this many files.
const FILES_ON_CREDIT: f64 = 4.0;
/// After so many purchases in a row have paid, no rent is waited for.
const PAID_TO_TRUST: u32 = 3;
/// A purchase counts as paid at once if its misses took this share of the time since the first. That is because a
/// mapping shows what it has read only when it is closed, which may be several files later.
const BURST_SHARE: f64 = 0.25;
/// A file that was bought on trust counts as a shard after so many more opens. It may be a model, which a load opens
/// only once or twice.
const OPENS_TO_VOUCH: u32 = 3;
/// The shares of a stream's disk that the files in use may take. A file that has paid its rent comes first.
const ROOM_FOR_RENT: f64 = 0.75;
const ROOM_ON_TRUST: f64 = 0.5;
/// An open after a longer pause begins another visit to the file.
const VISIT_PAUSE: Duration = Duration::from_millis(200);
/// The weight of each earlier visit in the share that is read.
const VISIT_FADING: f64 = 0.75;
const VISITS_TO_JUDGE: u32 = 4;

/// Steps from one of a thread's misses in a file to its next.
#[derive(Clone, Copy, Default)]
struct Steps {
    all: u32,
    /// Those that lead back by over an eighth of the file: 38% of a shuffle's, and hardly any of a reader that goes
    /// through the file, however it skips.
    leaps_back: u32,
}

impl Steps {
    fn add(&mut self, is_leap_back: bool) {
        self.all = self.all.saturating_add(1);
        self.leaps_back = self.leaps_back.saturating_add(is_leap_back.into());
    }
}

/// The misses of a file since it was last considered for a purchase.
#[derive(Default)]
struct Rent {
    since: Time,
    waited: Duration,
    steps: Steps,
}

#[derive(Default)]
struct LargeFile {
    size: u64,
    last_active: Time,
    rent: Option<Rent>,
    missed_bytes: u64,
    /// Before the purchase.
    opens: u64,
    is_bought: bool,
    /// Its own misses were scattered, and have paid its rent.
    has_paid_rent: bool,
    /// Its purchase is among those that have paid in a row.
    is_counted: bool,
    opens_since_purchase: u32,
    /// A purchase without rent is tried once for a file, at its first miss after earlier purchases have earned trust.
    was_tried_on_trust: bool,
    /// Since the purchase.
    used_bytes: u64,
    /// It has had an open, and no close has yet shown what this visit reads.
    is_newly_visited: bool,
}

impl LargeFile {
    /// How far the purchase falls short of paying for itself, in bytes.
    fn debt(&self) -> f64 {
        if self.is_bought { self.size as f64 - 2.0 * self.used_bytes.min(self.size) as f64 } else { 0.0 }
    }

    /// Its purchase has paid, and its visit is over.
    fn is_done_with(&self, now: Time) -> bool {
        self.is_bought && self.debt() <= 0.0 && now > self.last_active + VISIT_PAUSE
    }
}

#[derive(Default)]
pub struct LargeFiles {
    files: HashMap<FileId, LargeFile>,
    /// Each thread's recent misses, the latest first.
    last_misses: HashMap<u32, VecDeque<Extent>>,
    /// It moves a little towards each miss's wait, and so settles at their median.
    usual_wait: Option<Duration>,
    /// For each of the latest steps within a file, whether it was a leap back.
    leaps: VecDeque<bool>,
    /// Readers leap about in the files as only a shuffle does.
    pub is_shuffled: bool,
    /// Of the files that are no longer in the table, less what misses have paid off.
    old_debt: f64,
    paid_in_a_row: u32,
    /// What the latest handle read, of those whose reads were seen.
    handle_bytes: Option<u64>,
    /// What is left to fetch of each purchase.
    purchases: VecDeque<Extent>,
    pieces_in_flight: u32,
    bandwidth: Option<f64>,
    /// Fading sums over the latest visits: the bytes that were read, and the sizes of the files.
    read_bytes: f64,
    visited_bytes: f64,
    visits: u32,
}

impl LargeFiles {
    /// Whether a file's readers want so little of it that fetching it for them would waste the most.
    pub fn are_read_in_part(&self) -> bool {
        self.visits >= VISITS_TO_JUDGE && 2.0 * self.read_bytes < self.visited_bytes
    }

    /// Whether the file was bought, and has itself been read as only a dataset's shard is.
    pub fn is_shard(&self, file: FileId) -> bool {
        let is_read_so =
            |known: &LargeFile| known.has_paid_rent || known.opens_since_purchase >= OPENS_TO_VOUCH;
        self.is_shuffled && self.files.get(&file).is_some_and(is_read_so)
    }

    fn count_as_paid(&mut self, file: FileId) {
        if self.files.get_mut(&file).is_some_and(|known| !std::mem::replace(&mut known.is_counted, true)) {
            self.paid_in_a_row = self.paid_in_a_row.saturating_add(1);
        }
    }

    fn touch(&mut self, world: &World, file: FileId) -> Option<&mut LargeFile> {
        let size = world.tree.size(file).filter(|&size| size > PIECE)?;
        if self.files.len() >= MAX_FILES && !self.files.contains_key(&file) {
            self.forget_idlest();
        }
        let is_lost = |known: &LargeFile| known.is_bought && (known.size != size || !world.store.holds(file));
        if self.files.get(&file).is_some_and(is_lost) {
            self.forget(file);
        }
        let known =
            self.files.entry(file).or_insert(LargeFile { is_newly_visited: true, ..LargeFile::default() });
        known.size = size;
        Some(known)
    }

    fn forget_idlest(&mut self) {
        let mut by_age: Vec<_> = self.files.iter().map(|(&file, known)| (known.last_active, file)).collect();
        by_age.sort_unstable();
        for &(_, file) in &by_age[..MAX_FILES / 4] {
            self.forget(file);
        }
    }

    fn forget(&mut self, file: FileId) {
        let debt = self.files.remove(&file).map_or(0.0, |known| known.debt());
        self.old_debt += debt;
        if debt > 0.0 {
            self.paid_in_a_row = 0;
        }
    }

    pub fn opened(&mut self, world: &World, file: FileId) {
        let Some(known) = self.touch(world, file) else { return };
        known.is_newly_visited |= world.now > known.last_active + VISIT_PAUSE && !world.store.is_open(file);
        known.opens += u64::from(!known.is_bought);
        known.opens_since_purchase = known.opens_since_purchase.saturating_add(known.is_bought.into());
        known.last_active = world.now;
    }

    pub fn closed(&mut self, world: &World, file: FileId, bytes_read: Option<u64>) {
        self.note_use(world, file, bytes_read);
        // With no bytes, the kernel's own pages may have served the reader.
        let Some(bytes) = bytes_read.filter(|&bytes| bytes > 0) else { return };
        let Some(known) = self.touch(world, file) else { return };
        let (size, is_new_visit) = (known.size, std::mem::take(&mut known.is_newly_visited));
        self.handle_bytes = Some(bytes);
        if is_new_visit {
            self.read_bytes *= VISIT_FADING;
            self.visited_bytes = self.visited_bytes * VISIT_FADING + size as f64;
            self.visits = self.visits.saturating_add(1);
        }
        self.read_bytes += bytes.min(size) as f64;
    }

    fn note_use(&mut self, world: &World, file: FileId, bytes_read: Option<u64>) {
        let handle_bytes = self.handle_bytes;
        let Some(known) = self.touch(world, file) else { return };
        known.last_active = world.now;
        if !known.is_bought {
            return;
        }
        // Unseen, a handle is taken to read what earlier ones did.
        let usual = match known.opens {
            0 | 1 => handle_bytes.unwrap_or(known.size),
            opens => known.missed_bytes / opens,
        };
        let was_owing = known.debt() > 0.0;
        known.used_bytes = known.used_bytes.saturating_add(bytes_read.unwrap_or(usual));
        if was_owing && known.debt() <= 0.0 {
            self.count_as_paid(file);
        }
    }

    pub fn missed(&mut self, world: &mut World, owner: Owner, extent: Extent, thread: u32, waited: Duration) {
        let file = extent.file;
        let Some(size) = self.touch(world, file).map(|known| known.size) else { return };
        let is_leap_back = self.take_step(thread, extent, size);
        let paid = self.rent_for(waited);
        self.old_debt = (self.old_debt - 2.0 * extent.len as f64).max(-FILES_ON_CREDIT * size as f64);
        let is_on_its_way =
            world.fetches.is_fetching(file) || self.purchases.iter().any(|rest| rest.file == file);
        let price = size as f64 / self.bandwidth.unwrap_or(ASSUMED_BANDWIDTH);

        let Some(known) = self.files.get_mut(&file) else { return };
        known.last_active = world.now;
        known.missed_bytes = known.missed_bytes.saturating_add(extent.len);
        if is_on_its_way {
            return;
        }
        let whole = Extent { file, offset: 0, len: size };
        let is_trusted = self.is_shuffled && self.paid_in_a_row >= PAID_TO_TRUST;
        if is_trusted && !std::mem::replace(&mut known.was_tried_on_trust, true) {
            let since = world.now.saturating_sub(LEFT_AFTER);
            if self.buy(world, owner, whole, since, ROOM_ON_TRUST) {
                return;
            }
        }

        let Some(known) = self.files.get_mut(&file) else { return };
        let rent = known.rent.get_or_insert(Rent { since: world.now, ..Rent::default() });
        rent.waited = rent.waited.saturating_add(paid);
        if let Some(is_leap_back) = is_leap_back {
            rent.steps.add(is_leap_back);
        }
        let is_due = |rent: &mut Rent| {
            rent.steps.all >= STEPS_TO_BUY && rent.waited.as_secs_f64() >= RENT_SHARE * price
        };
        let Some(Rent { since, waited, steps }) = known.rent.take_if(is_due) else { return };

        // A reader that goes through the file is served by reading ahead of it.
        let is_scattered = steps.leaps_back >= steps.all.div_ceil(8);
        let is_burst = waited >= world.now.saturating_sub(since).mul_f64(BURST_SHARE);
        if is_scattered && self.buy(world, owner, whole, since, ROOM_FOR_RENT) {
            self.files.entry(file).and_modify(|known| known.has_paid_rent = true);
            if is_burst {
                self.count_as_paid(file);
            }
        }
    }

    /// False if there is no credit or no room for it.
    fn buy(&mut self, world: &mut World, owner: Owner, whole: Extent, since: Time, share: f64) -> bool {
        let can_buy = self.has_credit(world, whole.len) && self.make_room(world, owner, whole, since, share);
        if can_buy {
            self.purchases.push_back(whole);
            self.files.entry(whole.file).and_modify(|known| known.is_bought = true);
        }
        can_buy
    }

    /// Whether the thread has leapt back since its last miss, if it had one. That may have been in another file: a
    /// reader that goes through each file then leaps back once in it.
    fn take_step(&mut self, thread: u32, extent: Extent, size: u64) -> Option<bool> {
        if self.last_misses.len() >= MAX_THREADS {
            self.last_misses.clear();
        }
        let is_leap_back = |from: &Extent| from.offset.saturating_sub(extent.offset) > size / 8;
        let misses = self.last_misses.entry(thread).or_default();
        let from_last = misses.front().map(is_leap_back);
        let within_file = misses.iter().find(|miss| miss.file == extent.file).map(is_leap_back);
        misses.push_front(extent);
        misses.truncate(RECENT_MISSES);
        if let Some(is_leap_back) = within_file {
            self.judge_stream(is_leap_back);
        }
        from_last
    }

    /// What a miss pays. A wait far past the usual was for a core, which a purchase would not have saved.
    fn rent_for(&mut self, waited: Duration) -> Duration {
        let usual =
            self.usual_wait.unwrap_or(waited).clamp(Duration::from_micros(1), Duration::from_secs(10));
        self.usual_wait = Some(if waited > usual { usual * 5 / 4 } else { usual * 4 / 5 });
        waited.min(2 * usual)
    }

    fn judge_stream(&mut self, is_leap_back: bool) {
        self.leaps.push_front(is_leap_back);
        self.leaps.truncate(STEPS_TO_VOUCH);
        let leaps_back = self.leaps.iter().filter(|&&is_leap_back| is_leap_back).count();
        self.is_shuffled |= self.leaps.len() == STEPS_TO_VOUCH && leaps_back >= STEPS_TO_VOUCH / 4;
    }

    /// A file that is open may yet be read to its end.
    fn has_credit(&self, world: &World, size: u64) -> bool {
        let closed = self.files.iter().filter(|&(&file, _)| !world.store.is_open(file));
        let debt: f64 = closed.map(|(_, known)| known.debt()).sum();
        self.old_debt + debt <= FILES_ON_CREDIT * size as f64
    }

    /// Gives the whole file room on disk. It replaces files that have been idle `since` then, but only if those in use
    /// meanwhile fit in `share` of the disk. Otherwise each purchase would undo another.
    fn make_room(&mut self, world: &mut World, owner: Owner, whole: Extent, since: Time, share: f64) -> bool {
        let store = &mut world.store;
        let needed = whole.len.saturating_sub(store.room_of(whole.file));
        let mut lacking = needed.saturating_sub(store.room_for_segments(owner, needed));
        if lacking > 0 {
            let now = world.now;
            // Hits are not seen, so an open file that was bought may be in use. Any other would be missing.
            let is_in_use = |file: FileId, known: &LargeFile| {
                (known.last_active >= since && !known.is_done_with(now))
                    || (known.is_bought && store.is_open(file))
            };
            let in_use = self.files.iter().filter(|&(&file, known)| is_in_use(file, known));
            let working_set = in_use.map(|(_, known)| known.size).fold(0, u64::saturating_add);
            let is_spare =
                |file| store.owner(file) == owner && store.is_evictable(file) && !store.is_open(file);
            let idle = self.files.iter().filter(|&(&file, known)| !is_in_use(file, known) && is_spare(file));
            let mut idle: Vec<_> = idle.map(|(&file, known)| (known.last_active, file)).collect();
            idle.sort_unstable_by(|a, b| b.cmp(a));
            let spare: u64 = idle.iter().map(|&(_, file)| store.room_of(file)).sum();
            if working_set as f64 > share * store.disk_share(owner) as f64 || spare < lacking {
                return false;
            }
            while lacking > 0
                && let Some((_, victim)) = idle.pop()
            {
                lacking = lacking.saturating_sub(store.room_of(victim));
                store.evict(victim);
                self.forget(victim);
            }
        }
        store.plan_range(whole, Some(whole.len)) == Tier::Disk
    }

    /// Purchases take turns, piece by piece. One whose file is being checked waits, and then shares that open.
    pub fn next_action(&mut self, world: &World, user: UserId) -> Option<Action> {
        while self.pieces_in_flight < MAX_PIECES_IN_FLIGHT {
            let next = self.purchases.iter().position(|rest| !world.fetches.is_fetching(rest.file))?;
            let rest = self.purchases.remove(next)?;
            let Some(extent) = rest.pieces().next() else { continue };
            let Some(known) = self.files.get_mut(&rest.file).filter(|known| known.is_bought) else {
                continue;
            };
            let is_left = !world.store.is_open(rest.file) && world.now > known.last_active + LEFT_AFTER;
            if is_left || !world.store.has_room_for(extent) {
                // A later miss may buy the rest.
                self.forget(rest.file);
                continue;
            }
            self.purchases.push_back(Extent::new(rest.file, rest.offset + PIECE..rest.end()));
            let action = Action::FetchRange { extent, user, tier: Tier::Disk, ahead: false };
            if !world.fetches.is_in_flight(action) {
                self.pieces_in_flight += 1;
                return Some(action);
            }
        }
        None
    }

    /// A piece of a purchase has ended.
    pub fn finished(&mut self, file: FileId, outcome: Outcome) {
        match outcome {
            Outcome::Done { bytes: PIECE.., took } => {
                let rate = PIECE as f64 * f64::from(self.pieces_in_flight) / took.as_secs_f64().max(1e-6);
                self.bandwidth = Some(self.bandwidth.map_or(rate, |mean| mean + (rate - mean) / 32.0));
            }
            Outcome::Failed | Outcome::Refused => self.forget(file),
            _ => {}
        }
        self.pieces_in_flight = self.pieces_in_flight.saturating_sub(1);
    }
}

//! The ledger of held files: who has which room, and what goes when room is needed.
//!
//! A file that the plan expects soon is *claimed*, and is not evicted. Every other file waits in a queue: the
//! RAM window has one, and each stream has one on disk. A stream that reads in epochs gives up the file that
//! it read last, whose next use is the furthest off, so its set on disk stays put and the rest of its dataset
//! passes through the window. Streams take room from one another only until they hold the same amount.

mod pages;
mod queue;
mod ranges;

use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use self::pages::Pages;
use self::queue::{End, Entry, NIL, Queue, memory_cost};
use crate::preload::preload;
use crate::tree::MAX_IDS;
use crate::{FileId, Placement, Settings, Tier, Time, Victims, disk_cost};

/// A stream's account.
pub type Owner = u8;
/// Holds the files of no active stream. They are the first to go, least recently used first.
pub const NOBODY: Owner = 0;

/// Larger files are read in chunks from a sparse file, which the window cannot hold.
pub const MAX_WINDOW_FILE: u64 = 4 << 20;
/// Some loaders open a file twice, so the latest few are passed over as victims.
const GRACE_FILES: u32 = 16;
/// How many open files are passed over before one of them is evicted after all.
const MAX_OPEN_SKIPS: usize = 64;

/// How a stream's files compete for its room on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Nothing is known: the least recently used file goes.
    #[default]
    Recency,
    /// Each file is read once an epoch, in an unknown order: claimed files replace those that were read.
    Rotate,
    /// The order is known: claimed files go through the window, and to disk only when that is full.
    Stable,
}

#[derive(Clone, Copy)]
struct FileState {
    slot: u32,
    claims: u16,
    handles: u8,
    owner: Owner,
}

const UNKNOWN: FileState = FileState { slot: NIL, claims: 0, handles: 0, owner: NOBODY };

#[derive(Clone, Copy, Default)]
struct Account {
    policy: Policy,
    /// On disk, pins aside.
    used: u64,
    unclaimed: Queue,
    placed_files: u64,
    placed_bytes: u64,
}

#[derive(Default)]
pub struct Store {
    files: Vec<FileState>,
    slab: Vec<Entry>,
    free_slots: Vec<u32>,
    accounts: Vec<Account>,
    window: Queue,
    /// They share the RAM with the window's files.
    pages: Pages,
    /// What each sparse copy has room for.
    segments: HashMap<FileId, HashSet<u64>>,
    disk_budget: u64,
    memory_budget: u64,
    evictions: Vec<FileId>,
    pub disk_bytes: u64,
    window_bytes: u64,
    pub pinned_bytes: u64,
    pub wasted: u64,
}

/// Time in steps of 32 ms, counted from 1. It lasts four years.
fn stamp(time: Time) -> u32 {
    u32::try_from(time.as_millis() / 32 + 1).unwrap_or(u32::MAX)
}

impl Store {
    pub fn new(settings: &Settings) -> Store {
        let mut store = Store { accounts: vec![Account::default()], ..Store::default() };
        store.configure(settings);
        store
    }

    pub fn configure(&mut self, settings: &Settings) {
        (self.disk_budget, self.memory_budget) = (settings.disk_bytes, settings.memory_bytes);
        self.shrink();
    }

    fn state(&self, file: FileId) -> FileState {
        self.files.get(file.index()).copied().unwrap_or(UNKNOWN)
    }

    pub fn memory_bytes(&self) -> u64 {
        self.window_bytes + self.pages.bytes()
    }

    pub fn preload(&self, file: FileId) {
        preload(&self.files, file.index());
    }

    fn entry(&self, file: FileId) -> Option<&Entry> {
        self.slab.get(self.state(file).slot as usize)
    }

    /// Who opened or claimed the file last.
    pub fn owner(&self, file: FileId) -> Owner {
        self.state(file).owner
    }

    pub fn holds(&self, file: FileId) -> bool {
        self.state(file).slot != NIL
    }

    /// Whether the file is held, and was last checked against the source over `age` ago, or never.
    pub fn is_older(&self, file: FileId, now: Time, age: Option<Duration>) -> bool {
        let is_old = |checked: u32| age.is_some_and(|age| checked.saturating_add(stamp(age)) <= stamp(now));
        self.entry(file).is_some_and(|entry| entry.checked == 0 || is_old(entry.checked))
    }

    pub fn is_open(&self, file: FileId) -> bool {
        self.state(file).handles > 0
    }

    /// Whether it is held, and neither claimed nor pinned.
    pub fn is_evictable(&self, file: FileId) -> bool {
        self.entry(file).is_some_and(|entry| entry.queued)
    }

    pub fn is_vouched(&self, file: FileId) -> bool {
        self.entry(file).is_some_and(|entry| entry.vouched)
    }

    pub fn mark_checked(&mut self, file: FileId, now: Time, vouched: bool) {
        let slot = self.state(file).slot;
        if let Some(entry) = self.slab.get_mut(slot as usize) {
            (entry.checked, entry.vouched) = (stamp(now), vouched);
        }
    }

    pub fn open_account(&mut self, owner: Owner) {
        if self.accounts.len() <= owner.into() {
            self.accounts.resize(usize::from(owner) + 1, Account::default());
        }
        let account = &mut self.accounts[usize::from(owner)];
        (account.policy, account.placed_files, account.placed_bytes) = (Policy::Recency, 0, 0);
    }

    pub fn set_policy(&mut self, owner: Owner, policy: Policy) {
        self.accounts[usize::from(owner)].policy = policy;
    }

    pub fn has_placed(&self, owner: Owner) -> bool {
        self.accounts[usize::from(owner)].placed_files > 0
    }

    /// The mean size of the files that were placed for `owner`.
    pub fn mean_size(&self, owner: Owner) -> Option<u64> {
        let account = &self.accounts[usize::from(owner)];
        account.placed_bytes.checked_div(account.placed_files)
    }

    /// The room on disk that `owner` can have: what the others leave, or else an equal share.
    pub fn disk_share(&self, owner: Owner) -> u64 {
        let others = self.accounts.iter().enumerate().skip(1).filter(|&(i, _)| i != usize::from(owner));
        let mut used: Vec<u64> = others.map(|(_, account)| account.used).collect();
        used.sort_unstable_by(|a, b| b.cmp(a));
        let mut left = self.disk_budget.saturating_sub(self.pinned_bytes);
        while let Some(least) = used.pop() {
            let level = left / (used.len() as u64 + 2);
            if least > level {
                return level;
            }
            left -= least;
        }
        left
    }

    pub fn disk_used(&self, owner: Owner) -> u64 {
        self.accounts[usize::from(owner)].used
    }

    /// The files on disk that `owner` has not claimed.
    pub fn unclaimed(&self, owner: Owner) -> Vec<FileId> {
        let slots = self.accounts[usize::from(owner)].unclaimed.iter(&self.slab, End::Oldest);
        slots.map(|slot| self.slab[slot as usize].file).collect()
    }

    /// Changes a file's state, and moves it to `end` of the queue where it then belongs.
    fn update(&mut self, file: FileId, end: End, change: impl FnOnce(&mut FileState, Option<&mut Entry>)) {
        if file.0 >= MAX_IDS {
            return;
        }
        if self.files.len() <= file.index() {
            self.files.resize(file.index() + 1, UNKNOWN);
        }
        self.debit(file);
        let state = &mut self.files[file.index()];
        let entry = self.slab.get_mut(state.slot as usize);
        change(state, entry);
        self.credit(file, end);
    }

    fn debit(&mut self, file: FileId) {
        let state = self.state(file);
        let Some(&entry) = self.entry(file) else { return };
        let account = &mut self.accounts[usize::from(state.owner)];
        let queue = if entry.tier == Tier::Memory {
            self.window_bytes -= entry.cost();
            &mut self.window
        } else {
            self.disk_bytes -= entry.cost();
            *if entry.pinned { &mut self.pinned_bytes } else { &mut account.used } -= entry.cost();
            &mut account.unclaimed
        };
        if entry.queued {
            queue.remove(&mut self.slab, state.slot);
        }
    }

    fn credit(&mut self, file: FileId, end: End) {
        let state = self.state(file);
        let Some(&entry) = self.entry(file) else { return };
        let account = &mut self.accounts[usize::from(state.owner)];
        let queue = if entry.tier == Tier::Memory {
            self.window_bytes += entry.cost();
            &mut self.window
        } else {
            self.disk_bytes += entry.cost();
            *if entry.pinned { &mut self.pinned_bytes } else { &mut account.used } += entry.cost();
            &mut account.unclaimed
        };
        if state.claims == 0 && !entry.pinned {
            queue.push(&mut self.slab, state.slot, end);
        }
    }

    pub fn opened(&mut self, file: FileId, owner: Owner) {
        self.update(file, End::Newest, |state, entry| {
            (state.owner, state.handles) = (owner, state.handles.saturating_add(1));
            if let Some(entry) = entry {
                entry.unread = false;
            }
        });
    }

    pub fn closed(&mut self, file: FileId) {
        if let Some(state) = self.files.get_mut(file.index()) {
            state.handles = state.handles.saturating_sub(1);
        }
    }

    /// Shields the file, now or once it is held, until the same number of [`Store::release`] calls.
    pub fn claim(&mut self, file: FileId, owner: Owner) {
        self.update(file, End::Newest, |state, _| {
            (state.owner, state.claims) = (owner, state.claims.saturating_add(1));
        });
    }

    pub fn release(&mut self, file: FileId) {
        self.update(file, End::Oldest, |state, _| state.claims = state.claims.saturating_sub(1));
    }

    /// Gives `owner` a file that is held for nobody, such as one from an earlier run.
    pub fn adopt(&mut self, file: FileId, owner: Owner) {
        if self.holds(file) && self.state(file).owner == NOBODY {
            self.update(file, End::Oldest, |state, _| state.owner = owner);
        }
    }

    /// Charges the file's room, now or once it has any, to `owner`.
    pub fn assign(&mut self, file: FileId, owner: Owner) {
        if self.owner(file) != owner {
            self.update(file, End::Newest, |state, _| state.owner = owner);
        }
    }

    /// Gives up the unclaimed files of `owner`, which so become the first to go.
    pub fn disown(&mut self, owner: Owner) {
        for file in self.unclaimed(owner) {
            self.update(file, End::Newest, |state, _| state.owner = NOBODY);
        }
    }

    pub fn set_pinned(&mut self, file: FileId, pinned: bool) {
        self.update(file, End::Newest, |_, entry| {
            if let Some(entry) = entry.filter(|entry| entry.tier == Tier::Disk) {
                entry.pinned = pinned;
            }
        });
        self.shrink();
    }

    /// Gives up the file's room.
    pub fn forget(&mut self, file: FileId) {
        let slot = self.state(file).slot;
        if slot != NIL {
            self.debit(file);
            self.files[file.index()].slot = NIL;
            self.free_slots.push(slot);
            self.segments.remove(&file);
        }
    }

    fn insert(&mut self, entry: Entry) {
        let slot = self.free_slots.pop().unwrap_or(self.slab.len() as u32);
        match self.slab.get_mut(slot as usize) {
            Some(free) => *free = entry,
            None => self.slab.push(entry),
        }
        self.update(entry.file, End::Newest, |state, _| state.slot = slot);
    }

    /// Forgets the file's room, and any eviction that the caller has yet to hear of. True if it was pinned.
    fn vacate(&mut self, file: FileId) -> bool {
        let pinned = self.entry(file).is_some_and(|entry| entry.pinned);
        self.forget(file);
        self.evictions.retain(|&evicted| evicted != file);
        pinned
    }

    pub fn restore(&mut self, file: FileId, bytes: u64, pinned: bool) {
        self.forget(file);
        if file.0 >= MAX_IDS || self.disk_bytes.checked_add(disk_cost(bytes)).is_none() {
            return self.evictions.push(file);
        }
        let mut entry = Entry::new(file, bytes, Tier::Disk, 0);
        entry.pinned = pinned;
        self.insert(entry);
        self.shrink();
    }

    pub fn place(&mut self, now: Time, file: FileId, bytes: u64, prefetched: bool) -> Placement {
        if self.entry(file).is_some_and(|entry| entry.pinned) || file.0 >= MAX_IDS {
            return self.place_on_disk(now, file, bytes, true);
        }
        self.vacate(file);
        let FileState { owner, claims, handles, .. } = self.state(file);
        let account = &mut self.accounts[usize::from(owner)];
        account.placed_files += 1;
        account.placed_bytes = account.placed_bytes.saturating_add(bytes);
        let disk_first = match account.policy {
            Policy::Recency => true,
            Policy::Rotate => claims > 0,
            Policy::Stable => false,
        };
        let small = bytes <= MAX_WINDOW_FILE;
        let (cost, mut evict) = (disk_cost(bytes), Victims::new());
        let tier = if self.free_disk(owner, cost, disk_first || !small, &mut evict) {
            Tier::Disk
        } else if small && self.free_window(memory_cost(bytes), &mut evict) {
            Tier::Memory
        } else if claims > 0 && self.free_disk(owner, cost, true, &mut evict) {
            Tier::Disk
        } else {
            return Placement::default();
        };
        let mut entry = Entry::new(file, bytes, tier, stamp(now));
        entry.unread = prefetched && handles == 0;
        self.insert(entry);
        Placement { tier: Some(tier), evict }
    }

    /// A user's wish goes before every stream's share, though not before a claim.
    pub fn place_on_disk(&mut self, now: Time, file: FileId, bytes: u64, pin: bool) -> Placement {
        let pinned = self.vacate(file) || pin;
        let (cost, mut evict) = (disk_cost(bytes), Victims::new());
        let spare: u64 = self.accounts.iter().map(|account| account.unclaimed.cost).sum();
        if file.0 >= MAX_IDS || cost > self.disk_budget.saturating_sub(self.disk_bytes - spare) {
            return Placement::default();
        }
        while self.disk_bytes + cost > self.disk_budget
            && let Some(giver) = self.richest(|_, _| true)
        {
            evict.extend(self.evict_from(Some(giver)));
        }
        let mut entry = Entry::new(file, bytes, Tier::Disk, stamp(now));
        entry.pinned = pinned;
        self.insert(entry);
        Placement { tier: Some(Tier::Disk), evict }
    }

    /// Nobody's account while it has files to give, and then the fullest of those that `may_give`.
    fn richest(&self, may_give: impl Fn(Owner, &Account) -> bool) -> Option<Owner> {
        let accounts = self.accounts.iter().enumerate().map(|(i, account)| (i as Owner, account));
        let givers = accounts.filter(|&(i, a)| a.unclaimed.len > 0 && (i == NOBODY || may_give(i, a)));
        givers.max_by_key(|&(i, account)| (i == NOBODY, account.used)).map(|(i, _)| i)
    }

    /// The room on disk that is free, or that `owner` may take in order to place `cost` more.
    fn spare_disk(&self, owner: Owner, cost: u64, own_too: bool) -> u64 {
        let level = self.level(owner, cost);
        let givable = |(i, account): (usize, &Account)| match i as Owner {
            NOBODY => account.unclaimed.cost,
            i if i == owner => account.unclaimed.cost * u64::from(own_too),
            _ => account.unclaimed.cost.min(account.used.saturating_sub(level)),
        };
        let spare: u64 = self.accounts.iter().enumerate().map(givable).sum();
        self.disk_budget.saturating_sub(self.disk_bytes - spare)
    }

    /// Other streams give `owner` room only while they hold more than this.
    fn level(&self, owner: Owner, cost: u64) -> u64 {
        self.disk_used(owner).saturating_add(cost.saturating_mul(2))
    }

    /// Makes `cost` free on disk, or evicts nothing.
    fn free_disk(&mut self, owner: Owner, cost: u64, own_too: bool, evict: &mut Victims) -> bool {
        if cost > self.spare_disk(owner, cost, own_too) {
            return false;
        }
        let level = self.level(owner, cost);
        while self.disk_bytes + cost > self.disk_budget {
            let giver = self.richest(|i, account| i != owner && account.used > level).unwrap_or(owner);
            let Some(victim) = self.evict_from(Some(giver)) else { break };
            evict.push(victim);
        }
        true
    }

    /// The RAM that nothing claims.
    fn spare_memory(&self) -> u64 {
        self.memory_budget.saturating_sub(self.memory_bytes() - self.window.cost - self.pages.idle_bytes())
    }

    /// Makes `cost` free in RAM, or evicts nothing. Of files and pages, those that have more to spare give way.
    fn free_window(&mut self, cost: u64, evict: &mut Victims) -> bool {
        if cost > self.spare_memory() {
            return false;
        }
        while self.memory_bytes() + cost > self.memory_budget {
            if self.pages.idle_bytes() > self.window.cost && self.pages.evict() {
                continue;
            }
            let Some(victim) = self.evict_from(None) else { break };
            evict.push(victim);
        }
        true
    }

    /// Evicts one file from an account on disk, or from the window.
    fn evict_from(&mut self, owner: Option<Owner>) -> Option<FileId> {
        let (queue, from, grace) = match owner.map(|owner| &self.accounts[usize::from(owner)]) {
            None => (self.window, End::Oldest, 0),
            Some(account) if account.policy == Policy::Recency => (account.unclaimed, End::Oldest, 0),
            Some(account) => (account.unclaimed, End::Newest, GRACE_FILES.min(account.unclaimed.len / 16)),
        };
        let entries = || queue.iter(&self.slab, from).map(|slot| &self.slab[slot as usize]);
        entries().nth(grace as usize + 1).inspect(|next| self.preload(next.file));
        let closed = |entry: &&Entry| self.state(entry.file).handles == 0;
        let victim = entries().skip(grace as usize).take(MAX_OPEN_SKIPS).find(closed);
        let &Entry { file, unread, .. } = victim.or_else(|| entries().next())?;
        self.wasted += u64::from(unread);
        self.forget(file);
        Some(file)
    }

    fn shrink_window(&mut self) {
        let mut evict = Victims::new();
        self.free_window(0, &mut evict);
        self.evictions.extend(evict);
    }

    /// Evicts what no longer fits, claimed files last.
    fn shrink(&mut self) {
        while self.disk_bytes > self.disk_budget
            && let Some(victim) = self.richest(|_, _| true).and_then(|giver| self.evict_from(Some(giver)))
        {
            self.evictions.push(victim);
        }
        self.shrink_window();
        for slot in 0..self.slab.len() {
            let disk_over = self.disk_bytes > self.disk_budget.max(self.pinned_bytes);
            let memory_over = self.memory_bytes() > self.memory_budget;
            if !disk_over && !memory_over {
                break;
            }
            let Entry { file, tier, pinned, .. } = self.slab[slot];
            let over = if tier == Tier::Disk { disk_over } else { memory_over };
            if over && !pinned && self.state(file).slot as usize == slot {
                self.forget(file);
                self.evictions.push(file);
            }
        }
    }

    pub fn take_evictions(&mut self) -> Vec<FileId> {
        std::mem::take(&mut self.evictions)
    }
}

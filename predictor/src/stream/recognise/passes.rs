//! The passes that a stream follows: one for each job on the dataset, and the next epoch of each.

use std::ops::Range;
use std::sync::Arc;

use super::list::List;
use crate::FileId;
use crate::store::Store;
use crate::stream::Open;
use crate::stream::journal::Tick;
use crate::track::{Pass, Sequence, Sighting, Source, State};
use crate::words::files;

/// A hint from each rank of a large node, for this epoch and the next.
const MAX_PASSES: usize = 32;
const MAX_DORMANT: usize = 3;
/// A pass that has explained none of this many opens has lost its readers.
const SILENT_AFTER: Tick = 1024;
/// So has one that was awaited for this many, with no epoch running before it.
const AWAITED_FOR: Tick = 8192;
/// And one that another seems to have replaced.
const REPLACED_AFTER: Tick = 64;
/// A pass that stops sooner has only just begun.
const CUT_AT_LEAST: u64 = 32;
/// A short epoch's successor is made before this many opens have shown the job's deal and spread.
const SHOWS_ITS_SHAPE: u64 = 1024;
/// Strays among explained opens say nothing against an epoch that is yet to begin.
const STRAY_RUN: Tick = 8;
const PRELOAD_OPENS: u32 = 2;

pub struct Followed {
    pub id: u64,
    pub pass: Pass,
    /// The list that the pass is an order of.
    pub list: Option<List>,
    /// The pass whose next epoch this is.
    pub after: Option<u64>,
    pub has_successor: bool,
    is_replaced: bool,
    pub explained: u64,
    /// The ticks at which it went live, and of the last open that it explained.
    pub since: Tick,
    pub last_tick: Tick,
}

impl Followed {
    pub fn describe(&self) -> String {
        let pass = &self.pass;
        let list = match &self.list {
            Some(list) => list.describe(),
            None => files(pass.len()),
        };
        let order = match &pass.source {
            Source::Scan => "read in that order".into(),
            Source::Shuffle(order) => order.describe(),
            Source::Replay => "an order seen before".into(),
            Source::Hint => "hinted order".into(),
        };
        [Some(list), Some(order), pass.describe_deal()].into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    pub fn explains(&mut self, opens: u64, tick: Tick) {
        if self.explained == 0 {
            self.since = tick;
        }
        (self.explained, self.last_tick, self.is_replaced) = (self.explained + opens, tick, false);
    }
}

#[derive(Default)]
pub struct Verdict {
    pub owned: bool,
    pub foreseen: bool,
    /// The pass that this open brought to life.
    pub woke: Option<u64>,
    /// A file that is about to be opened.
    pub soon: Option<FileId>,
}

#[derive(Default)]
pub struct Passes {
    /// The oldest first.
    pub all: Vec<Followed>,
    last_id: u64,
    last_explained: Tick,
}

impl Passes {
    pub fn get(&self, id: u64) -> Option<&Followed> {
        self.all.iter().find(|followed| followed.id == id)
    }

    pub fn live(&self) -> impl Iterator<Item = &Followed> {
        self.all.iter().filter(|followed| followed.pass.state == State::Live)
    }

    /// Whether the latest opens are explained, but for strays.
    pub fn is_on_track(&self, tick: Tick) -> bool {
        self.last_explained > 0 && tick < self.last_explained + STRAY_RUN
    }

    pub fn claims(&self) -> u32 {
        self.all.iter().map(|followed| followed.pass.claims).sum()
    }

    pub fn is_planning(&self) -> bool {
        self.all.iter().any(|followed| followed.pass.state != State::Dormant)
    }

    /// The pass that speaks for the stream.
    pub fn lead(&self) -> Option<&Followed> {
        self.live().min_by_key(|followed| followed.pass.is_at_end().then_some(!followed.last_tick))
    }

    /// The pass that explained the most of an epoch.
    pub fn main_one(&self, epoch: Range<Tick>) -> Option<&Followed> {
        let of_epoch = |f: &&Followed| f.explained > 0 && f.last_tick > epoch.start && f.since < epoch.end;
        self.all.iter().filter(of_epoch).max_by_key(|followed| followed.explained)
    }

    /// Changes whenever a pass is added, goes live or stops being so.
    pub fn revision(&self) -> (u64, u64) {
        (self.last_id, self.live().map(|followed| followed.id).sum())
    }

    pub fn release_all(&mut self, store: &mut Store) {
        self.all.iter_mut().for_each(|followed| followed.pass.release_all(store));
    }

    pub fn expects(&self, file: FileId) -> bool {
        self.all.iter().any(|f| f.pass.state != State::Dormant && f.pass.sequence.contains(file))
    }

    pub fn add(&mut self, pass: Pass, list: Option<List>, tick: Tick, store: &mut Store) -> &mut Followed {
        if self.all.len() >= MAX_PASSES {
            let least =
                self.all.iter().min_by_key(|f| (f.pass.state == State::Live, f.last_tick)).map(|f| f.id);
            self.remove(store, |followed| Some(followed.id) == least);
        }
        self.last_id += 1;
        let (id, last) = (self.last_id, self.all.len());
        self.all.push(Followed {
            id,
            pass,
            list,
            after: None,
            has_successor: false,
            is_replaced: false,
            explained: 0,
            since: tick,
            last_tick: tick,
        });
        &mut self.all[last]
    }

    pub fn remove(&mut self, store: &mut Store, unwanted: impl Fn(&Followed) -> bool) {
        for mut followed in self.all.extract_if(.., |followed| unwanted(followed)) {
            followed.pass.release_all(store);
        }
    }

    pub fn open(&mut self, open: &Open, tick: Tick, store: &mut Store) -> Verdict {
        let mut best: Option<(usize, Sighting)> = None;
        for (i, followed) in self.all.iter_mut().enumerate() {
            if let Some(sighting) = followed.pass.consider(open.file, open.thread, tick as u32)
                && best.as_ref().is_none_or(|(_, older)| sighting.merit() > older.merit())
            {
                best = Some((i, sighting));
            }
        }
        let mut verdict = Verdict::default();
        if let Some((i, sighting)) = best {
            let followed = &mut self.all[i];
            let was_live = followed.pass.state == State::Live;
            followed.pass.accept(&sighting, store);
            verdict.owned = sighting.explained || (was_live && sighting.is_plausible());
            verdict.foreseen = sighting.foreseen;
            if sighting.explained {
                verdict.soon = followed.pass.later(sighting.position, PRELOAD_OPENS);
                verdict.soon.inspect(|&file| followed.pass.sequence.preload(file));
                followed.explains(1, tick);
                self.last_explained = tick;
                verdict.woke = (!was_live).then_some(followed.id);
                return verdict;
            }
        }
        let is_adrift = !self.is_on_track(tick);
        for followed in self.all.iter_mut().filter(|f| f.pass.state == State::Live || is_adrift) {
            followed.pass.doubt(store);
        }
        verdict
    }

    /// A pass began an epoch at `start`. What it seems to replace, an epoch that was cut short or a wrong guess at
    /// the next, may yet be another job's: so that is only given less time to show that it has readers.
    pub fn take_over(&mut self, id: u64, start: Tick) {
        let after = self.get(id).and_then(|followed| followed.after);
        let is_before = |f: &&Followed| match after {
            Some(after) => f.id == after,
            None => f.id != id && f.explained > CUT_AT_LEAST && f.last_tick <= start,
        };
        let Some(before) = self.all.iter().filter(is_before).max_by_key(|f| f.last_tick) else { return };
        let (before, cut) = (before.id, (!before.pass.is_at_end()).then(|| before.pass.frontier()));
        for followed in &mut self.all {
            if followed.id == id {
                followed.pass.cut = cut;
            } else if followed.after == Some(before) || (followed.id == before && cut.is_some()) {
                followed.is_replaced = true;
            }
        }
    }

    /// Suspends the passes that have lost their readers, and drops those that cannot come back.
    pub fn tidy(&mut self, tick: Tick, store: &mut Store) {
        for i in 0..self.all.len() {
            if let [older @ .., this] = &mut self.all[..=i]
                && this.pass.state == State::Awaited
                && let Some(before) = older.iter().find(|f| Some(f.id) == this.after)
                && before.explained < SHOWS_ITS_SHAPE
            {
                this.pass.take_after(&before.pass, store);
            }
            let patience = match self.all[i].pass.state {
                _ if self.all[i].is_replaced => REPLACED_AFTER,
                State::Live => SILENT_AFTER.min(self.all[i].pass.len().into()),
                State::Awaited if self.running_before(i).is_none() => AWAITED_FOR,
                _ => continue,
            };
            if self.all[i].last_tick + patience < tick {
                self.all[i].pass.suspend(store);
            }
        }
        let is_dormant = |followed: &Followed| followed.pass.state == State::Dormant;
        self.remove(store, |followed| is_dormant(followed) && followed.pass.is_at_end());
        while self.all.iter().filter(|f| is_dormant(f)).count() > MAX_DORMANT {
            let oldest = self.all.iter().find(|f| is_dormant(f)).map(|followed| followed.id);
            self.remove(store, |followed| Some(followed.id) == oldest);
        }
    }

    /// Adds the next epoch of each pass that is within `horizon` files of its end.
    pub fn add_successors(
        &mut self,
        horizon: u32,
        next_replay: impl Fn(&Arc<Sequence>) -> Arc<Sequence>,
        store: &mut Store,
    ) {
        let is_due = |f: &&mut Followed| {
            f.pass.state == State::Live
                && !f.has_successor
                && f.pass.remaining() <= horizon.max(f.pass.burst())
        };
        while let Some(followed) = self.all.iter_mut().find(is_due) {
            followed.has_successor = true;
            let Followed { id, pass, list, last_tick, .. } = &*followed;
            let again = |sequence| Some(Pass::new(sequence, pass.source.clone(), State::Awaited));
            let next = match (&pass.source, list) {
                (Source::Scan, _) => again(Arc::clone(&pass.sequence)),
                (Source::Replay, _) => again(next_replay(&pass.sequence)),
                (Source::Shuffle(order), Some(list)) => {
                    let next = order.successors(list.len()).into_iter().next();
                    next.map(|order| list.shuffled(order, State::Awaited))
                }
                _ => None,
            };
            if let Some(mut next) = next {
                next.take_after(pass, store);
                let (list, id, tick) = (list.clone(), *id, *last_tick);
                self.add(next, list, tick, store).after = Some(id);
            }
        }
    }

    fn running_before(&self, i: usize) -> Option<&Pass> {
        Some(&self.get(self.all[i].after?)?.pass).filter(|pass| pass.state == State::Live)
    }

    /// How far past its readers the `i`th pass may plan: `usual` files, and up to `most` as an epoch begins.
    pub fn reach_of(&self, i: usize, usual: u32, most: u32) -> u32 {
        let pass = &self.all[i].pass;
        match pass.state {
            State::Dormant => 0,
            State::Live => usual,
            State::Awaited => {
                let left_before = self.running_before(i).map_or(0, Pass::remaining);
                pass.burst().min(most).max(usual).saturating_sub(left_before)
            }
        }
    }
}

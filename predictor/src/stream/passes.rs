//! The passes that a stream follows: one for each job on the dataset, and the next epoch of each.

use std::sync::Arc;

use super::Open;
use super::dataset::List;
use super::journal::Tick;
use crate::FileId;
use crate::store::Store;
use crate::track::{Pass, Sequence, Sighting, Source, State};

/// A hint from each rank of a large node, for this epoch and the next.
const MAX_PASSES: usize = 32;
const MAX_DORMANT: usize = 3;
/// A pass that has explained none of this many opens has lost its readers.
const SILENT_AFTER: Tick = 1024;
/// Strays among explained opens say nothing against an epoch that is yet to begin.
const STRAY_RUN: Tick = 8;

pub struct Followed {
    pub id: u64,
    pub pass: Pass,
    /// The list that the pass is an order of.
    pub list: Option<List>,
    /// The pass whose next epoch this is.
    pub after: Option<u64>,
    pub has_successor: bool,
    pub explained: u64,
    /// The ticks at which it went live, and of the last open that it explained.
    pub since: Tick,
    pub last_tick: Tick,
}

#[derive(Default)]
pub struct Verdict {
    pub owned: bool,
    pub foreseen: bool,
    /// The pass that this open brought to life.
    pub woke: Option<u64>,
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

    pub fn is_planning(&self) -> bool {
        self.all.iter().any(|followed| followed.pass.state != State::Dormant)
    }

    /// The pass that speaks for the stream.
    pub fn lead(&self) -> Option<&Followed> {
        self.live().min_by_key(|followed| followed.pass.is_at_end().then_some(!followed.last_tick))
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
        let consider = |followed: &mut Followed| followed.pass.consider(open.file, open.thread, tick as u32);
        let sightings = self.all.iter_mut().map(consider).enumerate();
        let best: Option<(usize, Sighting)> = sightings
            .filter_map(|(i, sighting)| Some((i, sighting?)))
            .max_by_key(|&(i, sighting)| (sighting.merit(), std::cmp::Reverse(i)));
        let mut verdict = Verdict::default();
        if let Some((i, sighting)) = best {
            let followed = &mut self.all[i];
            let was_live = followed.pass.state == State::Live;
            followed.pass.accept(&sighting, store);
            verdict.owned = sighting.explained || (was_live && sighting.is_plausible());
            verdict.foreseen = sighting.foreseen;
            if sighting.explained {
                (followed.last_tick, self.last_explained) = (tick, tick);
                followed.explained += 1;
                if followed.explained == 1 {
                    followed.since = tick;
                }
                verdict.woke = (!was_live).then_some(followed.id);
                return verdict;
            }
        }
        let is_adrift = tick >= self.last_explained + STRAY_RUN;
        for followed in self.all.iter_mut().filter(|f| f.pass.state == State::Live || is_adrift) {
            followed.pass.doubt(store);
        }
        verdict
    }

    /// Suspends the passes that have lost their readers, and drops those that cannot come back.
    pub fn tidy(&mut self, tick: Tick, store: &mut Store) {
        let is_silent = |followed: &Followed| {
            let patience = SILENT_AFTER.min(followed.pass.sequence.len().into());
            followed.pass.state == State::Live && followed.last_tick + patience < tick
        };
        self.all.iter_mut().filter(|f| is_silent(f)).for_each(|followed| followed.pass.suspend(store));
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
            f.pass.state == State::Live && !f.has_successor && f.pass.remaining() <= horizon
        };
        while let Some(followed) = self.all.iter_mut().find(is_due) {
            followed.has_successor = true;
            let Followed { id, pass, list, last_tick, .. } = &*followed;
            let next = match (&pass.source, list) {
                (Source::Scan, _) => Some((Arc::clone(&pass.sequence), Source::Scan)),
                (Source::Replay, _) => Some((next_replay(&pass.sequence), Source::Replay)),
                (Source::Shuffle(order), Some(List { files, .. })) => {
                    let next = order.successors(files.len()).into_iter().next();
                    next.map(|order| {
                        (Arc::new(files.pick(&order.indices(files.len()))), Source::Shuffle(order))
                    })
                }
                _ => None,
            };
            if let Some((sequence, source)) = next {
                let (pass, list, id, tick) =
                    (pass.successor(sequence, source, store), list.clone(), *id, *last_tick);
                self.add(pass, list, tick, store).after = Some(id);
            }
        }
    }

    /// How far into its sequence the `i`th pass may plan, where a job may plan `reach` files ahead.
    pub fn reach_of(&self, i: usize, reach: u32) -> u32 {
        let followed = &self.all[i];
        match followed.pass.state {
            State::Dormant => 0,
            State::Live => reach,
            State::Awaited => {
                let before =
                    followed.after.and_then(|id| self.get(id)).filter(|f| f.pass.state == State::Live);
                reach.saturating_sub(before.map_or(0, |before| before.pass.remaining()))
            }
        }
    }
}

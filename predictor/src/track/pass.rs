//! One job's way through one epoch: where its readers are, and which files come next.
//!
//! Each share of the deal has a *lane* with its own frontier, since ranks drift apart. Files are claimed from the
//! slowest reader to a lookahead past the fastest, and released when they are opened or left far behind.

use std::collections::VecDeque;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use smallvec::smallvec;

use super::Sequence;
use super::chains::{Chain, Chains};
use super::deal::{Deal, Sample};
use super::partial::{Partial, Sublist};
use crate::FileId;
use crate::order::Order;
use crate::store::{Owner, Store};

/// A chain this long is believed wherever it lies.
const SURE_CHAIN: u8 = 5;
/// The workers of one rank are no further apart than this. A chain beyond it is another job, or a resumed one.
const MAX_SPREAD: u32 = 32_768;
/// Enough for a few periods of 64 ranks' batches of 256.
const MAX_SAMPLES: usize = 16_384;
/// After a miss, this many of the same reader's next files go first.
const URGENT_STEPS: u32 = 8;
const MAX_URGENT: usize = 512;
/// Until it has explained this many opens, a pass may be failing only because its deal is wrong.
const SETTLED_READS: u32 = 64;
/// An explained open earns this much trust, and one that nothing explains costs 1.
const TRUST_EARNED: u32 = 4;
const MAX_TRUST: u32 = 48;

/// Past the files of one top-up of the plan.
const PRELOAD_CLAIMS: u32 = 20;

/// An open to try a sequence on: its file, its thread and its tick.
pub type Trial = (FileId, u32, u64);

/// Where a sequence came from.
#[derive(Clone)]
pub enum Source {
    Scan,
    Shuffle(Order),
    Replay,
    Hint,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It is expected to begin: the next epoch, or a hint.
    Awaited,
    Live,
    /// It does not predict the opens, and plans nothing until it does.
    Dormant,
}

/// An open, placed in the sequence.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub position: u32,
    thread: u32,
    chain: Chain,
    near: bool,
    pub explained: bool,
    /// The plan had claimed it.
    pub foreseen: bool,
}

impl Sighting {
    /// Of several passes, the open belongs to the one where this is greatest.
    pub fn merit(&self) -> (bool, bool, u8) {
        (self.explained, self.near, self.chain.length.min(SURE_CHAIN))
    }

    /// It lies where a reader could be, as the first open of a batch does.
    pub fn is_plausible(&self) -> bool {
        self.near
    }
}

/// Counted in the steps of a share.
#[derive(Clone, Copy, Default)]
struct Lane {
    len: u32,
    /// One past the furthest open. 0 until the lane's first.
    frontier: u32,
    planned: u32,
    checked: u32,
    released: u32,
}

pub struct Pass {
    /// The epoch's files in order, or else those that `partial` takes its own from.
    pub sequence: Arc<Sequence>,
    partial: Option<Box<Partial>>,
    /// Claimed, and not handed out yet.
    to_fetch: VecDeque<FileId>,
    pub source: Source,
    pub state: State,
    /// How far apart the readers of one lane have lately been.
    pub spread: u32,
    pub claims: u32,
    /// The step at which the epoch before was cut short.
    pub cut: Option<u32>,
    deal: Deal,
    lanes: Vec<Lane>,
    chains: Chains,
    read: FixedBitSet,
    claimed: FixedBitSet,
    urgent: VecDeque<u32>,
    samples: Vec<Sample>,
    next_inference: usize,
    reads: u32,
    /// Opens that lay near the readers while the pass was not live.
    opens_near: u32,
    trust: u32,
}

fn max_trust(len: u32) -> u32 {
    (len / 4).clamp(4, MAX_TRUST)
}

impl Pass {
    pub fn new(sequence: Arc<Sequence>, source: Source, state: State) -> Pass {
        Pass::with(sequence, None, source, state)
    }

    /// `indices` is a shuffle of the sublist's.
    pub fn over(sublist: Sublist, indices: Vec<u32>, source: Source, state: State) -> Pass {
        Pass::with(Arc::clone(sublist.rows()), Some(Box::new(Partial::new(sublist, indices))), source, state)
    }

    fn with(sequence: Arc<Sequence>, partial: Option<Box<Partial>>, source: Source, state: State) -> Pass {
        let len = partial.as_ref().map_or(sequence.len(), |partial| partial.len());
        Pass {
            partial,
            to_fetch: VecDeque::new(),
            chains: Chains::new(len, matches!(source, Source::Replay)),
            sequence,
            source,
            state,
            spread: 0,
            claims: 0,
            cut: None,
            deal: Deal::default(),
            lanes: vec![Lane { len, ..Lane::default() }],
            read: FixedBitSet::with_capacity(len as usize),
            claimed: FixedBitSet::with_capacity(len as usize),
            urgent: VecDeque::new(),
            samples: Vec::new(),
            next_inference: 4,
            reads: 0,
            opens_near: 0,
            trust: max_trust(len),
        }
    }

    pub fn len(&self) -> u32 {
        self.read.len() as u32
    }

    pub fn is_partial(&self) -> bool {
        self.partial.is_some()
    }

    /// Takes what the epoch before has shown of the job so far.
    pub fn take_after(&mut self, before: &Pass, store: &mut Store) {
        self.set_deal(before.deal.clone(), store);
        self.spread = before.spread;
        // Until then, the inherited deal rests on more than a new one would.
        self.next_inference = before.next_inference.min(MAX_SAMPLES);
    }

    /// Tries the sequence on a stream's latest opens, and joins it where they end.
    /// The pass is live if they follow it. A search has `vouched` for its order, which then needs less.
    /// Returns the ticks of the opens that follow it.
    pub fn catch_up(&mut self, opens: &[Trial], vouched: bool, store: &mut Store) -> Vec<u64> {
        let placed = opens.iter().filter_map(|&(file, thread, _)| {
            let position = match &self.partial {
                Some(partial) => partial.tied_position(file),
                None => self.sequence.position(file),
            };
            position.map(|position| Sample { thread, position })
        });
        if self.state != State::Live || self.samples.is_empty() {
            self.samples.extend(placed);
        }
        if self.samples.len() >= self.next_inference {
            self.infer_deal(store);
        }
        let consider = |&(file, thread, tick)| Some((tick, self.consider(file, thread, tick as u32)?));
        let sightings: Vec<(u64, Sighting)> = opens.iter().filter_map(consider).collect();
        let latest = &sightings[sightings.len() - sightings.len().div_ceil(4)..];
        if !vouched && !latest.iter().any(|(_, sighting)| sighting.chain.length >= SURE_CHAIN) {
            return Vec::new();
        }
        (self.state, self.trust) = (State::Live, max_trust(self.len()));
        let longest = sightings.iter().map(|(_, sighting)| sighting.chain.length).max().unwrap_or(0);
        for (_, sighting) in
            sightings.iter().filter(|(_, sighting)| sighting.chain.length >= longest.clamp(1, 2))
        {
            self.advance(sighting, store);
        }
        sightings.iter().filter(|(_, s)| self.read[s.position as usize]).map(|&(tick, _)| tick).collect()
    }

    /// Places an open. Every pass sees every open of its stream.
    pub fn consider(&mut self, file: FileId, thread: u32, tick: u32) -> Option<Sighting> {
        let stride = self.deal.stride();
        let position = self.place(file, thread, tick)?;
        let chain = self.chains.find(position, thread, tick, stride);
        self.chains.record(position, thread, tick, stride, chain);

        let share = self.deal.share_of(position);
        let lane = self.lanes[share.unwrap_or(0)];
        let distance = self.deal.step(share.unwrap_or(0), position).abs_diff(lane.frontier);
        let near = share.is_some() && distance <= self.slack() && !self.read[position as usize];
        let needed = match self.state {
            State::Live if near => 1,
            State::Awaited if near => 2,
            State::Dormant if near => SURE_CHAIN - 1,
            State::Live if share.is_none() && distance <= self.slack() => 2,
            _ => SURE_CHAIN,
        };
        let within_reach = near || (distance <= MAX_SPREAD && self.state == State::Live);
        let explained = chain.length >= needed && within_reach && !self.read[position as usize];
        let foreseen = match &self.partial {
            Some(partial) => partial.has_claimed(position, file),
            None => self.claimed[position as usize],
        };
        Some(Sighting { position, thread, chain, near, explained, foreseen })
    }

    fn place(&mut self, file: FileId, thread: u32, tick: u32) -> Option<u32> {
        let (stride, slack, len) = (self.deal.stride(), self.slack(), self.len());
        if let Some(partial) = &mut self.partial {
            let start = |position: u32| {
                let share = self.deal.share_of(position);
                let lane = share.unwrap_or(0);
                match self.deal.step(lane, position).abs_diff(self.lanes[lane].frontier) {
                    distance if distance > MAX_SPREAD || self.read[position as usize] => 0.0,
                    distance if distance <= slack && share.is_some() => 0.5 / f64::from(slack),
                    _ => 0.2 / f64::from(len),
                }
            };
            return partial.place(file, thread, stride, start);
        }
        match self.sequence.positions(file) {
            &[only] => Some(only),
            several => self.ahead_of_readers(several).iter().rev().copied().max_by_key(|&position| {
                (!self.read[position as usize], self.chains.find(position, thread, tick, stride).length)
            }),
        }
    }

    /// Of the positions of a file that repeats, the first few that the readers have not left behind.
    fn ahead_of_readers<'a>(&self, positions: &'a [u32]) -> &'a [u32] {
        let behind = |i: usize| self.deal.position(i, self.lanes[i].released);
        let from = (0..self.lanes.len()).map(behind).min().unwrap_or(0);
        let first = positions.partition_point(|&p| p < from).min(positions.len().saturating_sub(1));
        &positions[first..positions.len().min(first + 64)]
    }

    /// Takes an open that no other pass has a better claim to.
    pub fn accept(&mut self, sighting: &Sighting, store: &mut Store) {
        self.opens_near = self.opens_near.saturating_add((sighting.near && self.state != State::Live).into());
        if sighting.explained {
            self.state = State::Live;
            self.trust = (self.trust + TRUST_EARNED).min(max_trust(self.len()));
            self.advance(sighting, store);
        } else if sighting.near {
            self.release(sighting.position, store);
        }
        if self.state == State::Live {
            self.samples.push(Sample { thread: sighting.thread, position: sighting.position });
            if self.samples.len() >= self.next_inference && (sighting.explained || self.reads < SETTLED_READS)
            {
                self.infer_deal(store);
            } else if self.samples.len() >= 2 * MAX_SAMPLES {
                self.samples.clear();
            }
        }
    }

    /// Takes an open that nothing explains.
    pub fn doubt(&mut self, store: &mut Store) {
        self.trust = self.trust.saturating_sub(1);
        if self.trust == 0 {
            self.suspend(store);
        }
    }

    pub fn suspend(&mut self, store: &mut Store) {
        self.state = State::Dormant;
        self.release_all(store);
    }

    fn infer_deal(&mut self, store: &mut Store) {
        // A recording holds this node's opens and no others.
        if !matches!(self.source, Source::Replay) {
            let deal = Deal::infer(&self.samples);
            // Finding no pattern says nothing against one that still holds.
            if deal != Deal::default() || self.deal.stride() > 1 || !self.deal.holds(&self.samples) {
                self.set_deal(deal, store);
            }
        }
        if self.samples.len() >= MAX_SAMPLES {
            self.samples.clear();
        }
        self.next_inference = match self.samples.len() {
            0 => MAX_SAMPLES,
            count => count + count.div_ceil(2).max(2),
        };
    }

    fn set_deal(&mut self, deal: Deal, store: &mut Store) {
        if deal == self.deal {
            return;
        }
        self.release_all(store);
        let reached =
            |i: usize| self.lanes[i].frontier.checked_sub(1).map(|step| self.deal.position(i, step));
        let furthest = (0..self.lanes.len()).filter_map(reached).max();
        let lanes = (0..deal.shares.len()).map(|i| {
            let same = self.deal.shares.iter().position(|share| *share == deal.shares[i]);
            let position = match same.filter(|_| deal.period == self.deal.period) {
                Some(old) => reached(old),
                // A rank that starts late starts at the beginning.
                None if deal.period == self.deal.period => None,
                None => furthest,
            };
            let frontier = position.map_or(0, |position| deal.step(i, position + 1));
            Lane { len: deal.step(i, self.len()), frontier, ..Lane::default() }
        });
        self.lanes = lanes.collect();
        let steps = |deal: &Deal| f64::from(deal.shares[0].width) / f64::from(deal.period);
        self.spread = ((f64::from(self.spread) * steps(&deal) / steps(&self.deal)) as u32).min(MAX_SPREAD);
        self.deal = deal;
        self.release_all(store);
    }

    /// How far behind the frontier a file may still be opened.
    fn slack(&self) -> u32 {
        2 * self.spread + (self.len() / 16).clamp(2, 128)
    }

    fn advance(&mut self, sighting: &Sighting, store: &mut Store) {
        let position = sighting.position;
        if self.deal.share_of(position).is_none() {
            self.set_deal(self.deal.including(position), store);
        }
        let Some(share) = self.deal.share_of(position) else { return };
        // A batch's first open has no link, so it is only now seen to belong.
        for position in sighting.chain.previous.into_iter().chain([position]) {
            if let Some(partial) = &mut self.partial {
                partial.confirm(position);
            }
            self.reads += u32::from(!self.read.put(position as usize));
            self.release(position, store);
        }
        let step = self.deal.step(share, position);
        let lane = &mut self.lanes[share];
        if lane.frontier > 0 {
            self.spread = self.spread.max(step.abs_diff(lane.frontier).min(MAX_SPREAD));
        } else if lane.planned == 0 {
            (lane.planned, lane.checked, lane.released) = (step, step, step);
        }
        if self.reads.is_multiple_of(512) {
            self.spread -= self.spread / 8;
        }
        lane.frontier = lane.frontier.max(step + 1);
        if step < lane.released {
            (lane.planned, lane.checked, lane.released) = (step, step, step);
        }
        if !sighting.foreseen && self.urgent.len() < MAX_URGENT {
            let steps = step + 1..lane.len.min(step + 1 + URGENT_STEPS);
            self.urgent.extend(steps.map(|step| self.deal.position(share, step)));
        }
        let Lane { released, frontier, .. } = self.lanes[share];
        let passed = frontier.saturating_sub(self.slack()).max(released);
        for step in released..passed {
            self.release(self.deal.position(share, step), store);
        }
        let lane = &mut self.lanes[share];
        (lane.released, lane.planned, lane.checked) =
            (passed, lane.planned.max(passed), lane.checked.max(passed));
    }

    fn release(&mut self, position: u32, store: &mut Store) {
        if self.claimed[position as usize] {
            self.claimed.remove(position as usize);
            let files = match &mut self.partial {
                Some(partial) => partial.release(position),
                None => smallvec![self.sequence.files()[position as usize]],
            };
            self.claims -= files.len() as u32;
            files.into_iter().for_each(|file| store.release(file));
        }
    }

    /// Gives up every claim. Planning starts again from the readers.
    pub fn release_all(&mut self, store: &mut Store) {
        for position in self.claimed.ones().collect::<Vec<_>>() {
            self.release(position as u32, store);
        }
        self.to_fetch.clear();
        self.urgent.clear();
        for lane in &mut self.lanes {
            let from = lane.frontier.saturating_sub(self.spread);
            (lane.planned, lane.checked, lane.released) = (from, from, from);
        }
    }

    /// Claims the most urgent file, up to `lookahead` files past the frontiers of all lanes together. Where a
    /// position's file is in doubt, each is taken that has the chance `least`. Also returns a file that is due soon.
    pub fn claim_next(
        &mut self,
        lookahead: u32,
        least: f64,
        owner: Owner,
        store: &mut Store,
    ) -> Option<(FileId, Option<FileId>)> {
        let reach = lookahead.div_ceil(self.lanes.len() as u32);
        // More would push out files that this epoch has yet to read.
        self.urgent.truncate(lookahead as usize);
        let mut soon = None;
        while self.to_fetch.is_empty() {
            let position = match self.urgent.pop_front() {
                Some(position) => position,
                None => self.next_position(reach, |lane| &mut lane.planned)?,
            };
            if !self.read[position as usize] && !self.claimed.put(position as usize) {
                let files = match &mut self.partial {
                    Some(partial) => partial.claim(position, least),
                    None => std::slice::from_ref(&self.sequence.files()[position as usize]),
                };
                self.claims += files.len() as u32;
                files.iter().for_each(|&file| store.claim(file, owner));
                self.to_fetch.extend(files);
                soon = self.later(position, PRELOAD_CLAIMS);
            }
        }
        Some((self.to_fetch.pop_front()?, soon))
    }

    /// The file that the readers' rank takes `steps` after `position`, or one near it.
    pub fn later(&self, position: u32, steps: u32) -> Option<FileId> {
        let files = if self.partial.is_some() { &[] } else { self.sequence.files() };
        files.get(position as usize + (steps * self.deal.stride()) as usize).copied()
    }

    /// Yields each unread file once, as it comes within `horizon` files of the readers.
    pub fn next_due(&mut self, horizon: u32) -> Option<FileId> {
        let reach = horizon.div_ceil(self.lanes.len() as u32);
        loop {
            let position = self.next_position(reach, |lane| &mut lane.checked)? as usize;
            if !self.read[position] {
                let file = match &self.partial {
                    Some(partial) => partial.likely(position as u32, 0.5).first().copied(),
                    None => Some(self.sequence.files()[position]),
                };
                if file.is_some() {
                    return file;
                }
            }
        }
    }

    /// Moves one of a lane's cursors on, in the lane where it has the least lead.
    fn next_position(&mut self, reach: u32, cursor: fn(&mut Lane) -> &mut u32) -> Option<u32> {
        let leads = self.lanes.iter_mut().enumerate().filter_map(|(i, lane)| {
            let (step, end) = (*cursor(lane), lane.len.min(lane.frontier.saturating_add(reach)));
            (step < end).then_some((i64::from(step) - i64::from(lane.frontier), i, step))
        });
        let (_, share, step) = leads.min()?;
        *cursor(&mut self.lanes[share]) += 1;
        Some(self.deal.position(share, step))
    }

    /// Whether both go through the same files in the same order.
    pub fn is_like(&self, other: &Pass) -> bool {
        let are_partials_alike = match (&self.partial, &other.partial) {
            (Some(own), Some(other)) => own.is_like(other),
            (own, other) => own.is_none() && other.is_none(),
        };
        are_partials_alike
            && (Arc::ptr_eq(&self.sequence, &other.sequence)
                || self.sequence.files() == other.sequence.files())
    }

    /// Whether an open of `file` could be by one of this pass's readers.
    pub fn can_reach(&self, file: FileId) -> bool {
        if self.partial.is_some() {
            return !self.is_at_end();
        }
        self.sequence.positions(file).iter().any(|&position| {
            let share = self.deal.share_of(position).unwrap_or(0);
            let distance = self.deal.step(share, position).abs_diff(self.lanes[share].frontier);
            !self.read[position as usize] && distance <= MAX_SPREAD
        })
    }

    /// What the readers take at once as an epoch begins: two batches for each worker.
    pub fn burst(&self) -> u32 {
        (3 * self.spread).saturating_mul(self.lane_count())
    }

    pub fn opens_near(&self) -> u32 {
        self.opens_near
    }

    /// Whether the readers can have come this far from the start in `opens` opens.
    pub fn is_near_start(&self, opens: u64) -> bool {
        u64::from(self.frontier()) <= 2 * opens + u64::from(self.slack())
    }

    fn lane_count(&self) -> u32 {
        self.lanes.len() as u32
    }

    /// The furthest step of any lane.
    pub fn frontier(&self) -> u32 {
        self.lanes.iter().map(|lane| lane.frontier).max().unwrap_or(0)
    }

    /// Files left until the fastest lane ends, or is cut short as it was the last time, counted over all lanes.
    pub fn remaining(&self) -> u32 {
        let cut = self.cut.filter(|&cut| self.frontier() <= cut + self.slack()).unwrap_or(u32::MAX);
        let left = self.lanes.iter().map(|lane| lane.len.min(cut).saturating_sub(lane.frontier)).min();
        left.unwrap_or(0).saturating_mul(self.lane_count())
    }

    /// Whether the readers are as near the end as `drop_last` may leave them.
    pub fn is_at_end(&self) -> bool {
        self.lanes.iter().any(|lane| lane.frontier > lane.len / 2 && lane.len - lane.frontier <= self.slack())
    }

    pub fn progress(&self) -> f64 {
        let sum = |field: fn(&Lane) -> u32| self.lanes.iter().map(|lane| f64::from(field(lane))).sum::<f64>();
        sum(|lane| lane.frontier) / sum(|lane| lane.len).max(1.0)
    }

    pub fn batch_size(&self) -> Option<u32> {
        self.chains.batch_size
    }

    pub fn describe_deal(&self) -> Option<String> {
        self.deal.describe()
    }
}

//! The kinds of search. Each is a row of equal units, so that it can be priced and cut into slices.

use std::ops::Range;

use super::clues::Clues;
use super::deal::Open;
use super::lanes::{Block, FirstOutputs, MAX_DEPTH, Pairs};
use super::samplers::Samplers;
use super::seeds::{FAVOURITES, Seeds};
use super::sieve::{ANCHORED_DEPTH, Sieve};
use super::sublists::{self, Shapes};
use super::{Inferred, Scope, SliceResult, learning, score, seeds, splits};
use crate::order::classic::{Classic, Library};
use crate::order::mt::{LAG, Mt, untemper};
use crate::order::torch::{DRAW, Origin, Torch};
use crate::order::{Order, Shards, Shuffle, Simd};

/// What things take on a typical core: a 2.4 GHz Zen 3 with AVX2.
const SECONDS_PER_SEED: f64 = 22e-9;
const SECONDS_PER_OUTPUT: f64 = 2.5e-9;
const SECONDS_PER_SKIP: f64 = 0.3e-9;
const SECONDS_PER_SWAP: f64 = 8e-9;
const SECONDS_PER_SCORED_OPEN: f64 = 200e-9;
const SECONDS_PER_SEEDING: f64 = 2e-6;
const SECONDS_PER_LENGTH: f64 = 12e-9;

/// Seeds handed to a kernel at a time: a multiple of every lane count, and small enough for the L2 cache.
const CHUNK: u64 = 768 * 32;
/// The outputs that a `generator=` gives to the workers' seed before its first shuffle.
const SKIPS: [usize; 2] = [0, DRAW as usize];
/// Far enough into a shuffle to meet the opens of one rank among thousands.
const LONG_PREFIX: usize = 16_384;
/// The share of jobs that split their dataset with a favourite seed.
const SPLIT_CHANCE: f64 = 0.25;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Strategy {
    /// An earlier order, and those that may follow it.
    Recall(Box<Order>),
    /// Torch seeds, by their first outputs.
    Seeds { seeds: Seeds, origin: Origin, reach: Reach },
    /// The outputs `from..to` of a global generator: as an epoch's seed, and as the start of its shuffle.
    Global { seed: u32, from: u64, to: u64, reach: Reach },
    /// The shuffles that a generator makes after `from`, with any usual number of draws between them.
    Later { from: Torch, shuffles: u64 },
    /// Seeds that are each shuffled with.
    Shuffles { seeds: Seeds, family: Family },
    /// All torch seeds that put these opens at positions 0 and 227.
    Pair { first: Open, lagged: Open },
    /// Finds no order, but the splits worth searching beneath, with the favourite seeds `from..to`.
    Splits { from: u64, to: u64 },
    /// Shuffles of some of the list's rows.
    Sublists { samplers: Samplers, shapes: Shapes },
    /// Shuffles that follow that of a recorded epoch, which left `from..to` of the list's files unread.
    Learn { samplers: Samplers, from: u32, to: u32 },
}

/// Where in the shuffle the earliest opens are looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    /// At its very start, which needs the first rank on this node.
    Anchored,
    /// Among this many positions.
    Within(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// Wherever the opens lie, as after a resume in mid-epoch.
    Torch,
    /// Only the first positions, which is enough for any world size.
    TorchPrefix,
    Classic(Library),
    /// With every usual worker count and buffer, as these give orders that partly agree.
    Shards,
}

impl Reach {
    pub const WIDE: Reach = Reach::Within(MAX_DEPTH - DRAW as usize);

    fn depth(self) -> usize {
        match self {
            Reach::Anchored => ANCHORED_DEPTH,
            Reach::Within(depth) => depth,
        }
    }

    fn seconds_per_seed(self) -> f64 {
        match self {
            Reach::Anchored => SECONDS_PER_SEED,
            Reach::Within(depth) => SECONDS_PER_SEED + (SKIPS.len() * depth) as f64 * SECONDS_PER_OUTPUT,
        }
    }
}

pub fn seconds_to_verify(n: u32, opens: usize) -> f64 {
    SECONDS_PER_SEEDING + f64::from(n) * SECONDS_PER_SWAP + opens as f64 * SECONDS_PER_SCORED_OPEN
}

/// How many outputs leave any one remainder by `n`, at most.
fn outputs_per_remainder(n: u32) -> u64 {
    (1_u64 << 32).div_ceil(n.max(1).into())
}

impl Strategy {
    pub fn units(&self, n: u32) -> u64 {
        match *self {
            Strategy::Recall(_) => 1,
            Strategy::Seeds { seeds, .. } | Strategy::Shuffles { seeds, .. } => seeds.count(),
            Strategy::Global { from, to, .. } => to.saturating_sub(from),
            Strategy::Later { shuffles, .. } => shuffles,
            Strategy::Pair { .. } => outputs_per_remainder(n),
            Strategy::Splits { from, to } => to - from,
            Strategy::Sublists { samplers, .. } => samplers.count(),
            Strategy::Learn { samplers, from, to } => samplers.count() * u64::from(to - from),
        }
    }

    /// How many orders one unit stands for, at most.
    pub fn orders_per_unit(&self, clues: &Clues, n: u32) -> f64 {
        match self {
            Strategy::Recall(_) | Strategy::Later { .. } => 9.0,
            Strategy::Seeds { .. } | Strategy::Global { .. } => 4.0,
            Strategy::Shuffles { family: Family::Torch | Family::TorchPrefix, .. } => SKIPS.len() as f64,
            Strategy::Shuffles { family: Family::Shards, .. } => {
                (7 * Shards::usual_buffers(n, 1).len()) as f64
            }
            Strategy::Shuffles { .. } | Strategy::Splits { .. } => 1.0,
            // Each with any batch size.
            Strategy::Sublists { shapes, .. } => (shapes.count(n) * sublists::OPENS as f64).max(1.0),
            Strategy::Learn { .. } => match &clues.scope {
                Scope::Recording(recording) => 5.0 * recording.deals() as f64,
                _ => 1.0,
            },
            // Its seeds are fitted to the opens, and so are picked from all there are.
            Strategy::Pair { .. } => n.into(),
        }
    }

    /// `n` differs from that of `clues` beneath a split.
    pub fn unit_seconds(&self, clues: &Clues, n: u32) -> f64 {
        let (verify, orders) = (seconds_to_verify(n, clues.opens()), self.orders_per_unit(clues, n));
        let survivors = |depth| orders * verify * Sieve::passing(clues, n, depth, verify);
        let prefixes = |depth: usize| {
            orders * (SECONDS_PER_SEEDING + depth as f64 * SECONDS_PER_OUTPUT) + survivors(depth)
        };
        match self {
            Strategy::Seeds { reach, .. } | Strategy::Global { reach, .. } => {
                reach.seconds_per_seed() + survivors(reach.depth())
            }
            Strategy::Later { .. } => f64::from(n) * SECONDS_PER_SKIP + prefixes(MAX_DEPTH),
            Strategy::Shuffles { family: Family::TorchPrefix, .. } => {
                prefixes(LONG_PREFIX.min(n as usize / 8))
            }
            // These draw again where an output is out of range, which doubles the time.
            Strategy::Shuffles { family: Family::Classic(_) | Family::Shards, .. } => 2.0 * orders * verify,
            Strategy::Recall(_) | Strategy::Shuffles { .. } => orders * verify,
            Strategy::Splits { .. } | Strategy::Learn { .. } => 7.0 * verify,
            Strategy::Sublists { shapes, .. } => {
                2.0 * SECONDS_PER_SEEDING + shapes.count(n) * SECONDS_PER_LENGTH
            }
            Strategy::Pair { .. } => outputs_per_remainder(n) as f64 * SECONDS_PER_SEED,
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Strategy::Recall(_) => "trying earlier orders".into(),
            Strategy::Seeds { seeds: Seeds::ALL, .. } => "sweeping all torch seeds".into(),
            Strategy::Global { seed, .. } => format!("searching the stream of global seed {seed}"),
            Strategy::Pair { .. } => "solving for a torch seed from a pair of opens".into(),
            Strategy::Splits { .. } => "looking for a split".into(),
            Strategy::Sublists { .. } => "trying likely seeds on parts of the list".into(),
            Strategy::Learn { .. } => "learning the list from an earlier epoch".into(),
            Strategy::Seeds { .. } | Strategy::Later { .. } | Strategy::Shuffles { .. } => {
                "trying likely seeds".into()
            }
        }
    }
}

/// Runs one slice, and keeps its best order.
pub struct Runner<'a> {
    clues: &'a Clues,
    simd: Simd,
    /// The score to beat.
    bits: f64,
    result: SliceResult,
}

impl<'a> Runner<'a> {
    pub fn new(clues: &'a Clues, bits: f64, simd: Simd) -> Runner<'a> {
        Runner { clues, simd, bits, result: SliceResult::default() }
    }

    /// `stream` is a global generator, wherever an earlier slice left it.
    pub fn run(
        mut self,
        strategy: &Strategy,
        units: Range<u64>,
        stream: Option<Box<(u32, Mt)>>,
    ) -> SliceResult {
        match *strategy {
            _ if self.clues.readers.is_empty() => {}
            Strategy::Recall(ref order) => {
                for order in [(**order).clone()].into_iter().chain(order.successors(self.clues.n)) {
                    self.judge(&order.indices(self.clues.n), order);
                }
            }
            Strategy::Seeds { seeds, origin, reach } => {
                let sieve = self.sieve(reach.depth());
                for chunk in chunks(units) {
                    self.sift(&seeds.list(chunk), &SKIPS, &sieve, reach, |_| origin);
                }
            }
            Strategy::Global { seed, from, reach, .. } => {
                let outputs = from + units.start..from + units.end;
                let stream = stream.map(|stream| stream.1).filter(|mt| mt.outputs() <= outputs.start);
                let mt = self.global(seed, stream.unwrap_or_else(|| Mt::new(seed)), outputs, reach);
                self.result.stream = Some(Box::new((seed, mt)));
            }
            Strategy::Later { from, .. } => self.later(from, units),
            Strategy::Shuffles { seeds, family } => self.shuffles(seeds.list(units), family),
            Strategy::Pair { first, lagged } => self.pair(first, lagged, units),
            Strategy::Sublists { samplers, shapes } => {
                samplers.list(units).for_each(|sampler| self.sublists(sampler, shapes))
            }
            Strategy::Learn { samplers, from, to } => {
                let each = u64::from(to - from);
                for unit in units {
                    let len = self.clues.n + from + (unit % each) as u32;
                    samplers.list(unit / each..unit / each + 1).for_each(|sampler| self.learn(sampler, len));
                }
            }
            Strategy::Splits { from, .. } => {
                for rank in units.map(|i| (from + i) as usize) {
                    let chance = SPLIT_CHANCE * seeds::share_of_favourite(rank);
                    self.result.splits.extend(splits::weigh(self.clues, FAVOURITES[rank], chance));
                }
            }
        }
        self.result
    }

    /// `origin` is told a seed's place in `seeds`.
    fn sift(
        &mut self,
        seeds: &[u32],
        skips: &[usize],
        sieve: &Sieve,
        reach: Reach,
        origin: impl Fn(usize) -> Origin,
    ) {
        let places = match reach {
            Reach::Anchored => sieve.anchored(seeds, self.simd),
            Reach::Within(_) => (0..seeds.len()).collect(),
        };
        let seeds: Vec<u32> = places.iter().map(|&place| seeds[place]).collect();
        let mut survivors = Vec::new();
        let mut sifted = 0;
        let visit = |block: &Block| {
            for &skip in skips {
                let mut test = |lane: usize, replacement| {
                    if sieve.passes(replacement, |i| block.row(skip + i)[lane]) {
                        let origin = origin(places[sifted + lane]);
                        survivors.push(Torch {
                            seed: block.seeds[lane],
                            skip: skip as u64,
                            origin,
                            replacement,
                        });
                    }
                };
                let firsts = block.row(skip).iter().enumerate();
                for (lane, _) in firsts.filter(|&(_, &output)| sieve.anchors(output)) {
                    test(lane, true);
                    if reach == Reach::Anchored {
                        test(lane, false);
                    }
                }
                if reach != Reach::Anchored {
                    (0..block.seeds.len()).for_each(|lane| test(lane, false));
                }
            }
            sifted += block.seeds.len();
        };
        let depth = sieve.depth() + skips.last().unwrap_or(&0);
        self.simd.run(FirstOutputs { seeds: &seeds, depth, visit });
        for torch in survivors {
            self.judge_shuffle(Shuffle::Torch(torch));
        }
    }

    fn global(&mut self, seed: u32, mut mt: Mt, outputs: Range<u64>, reach: Reach) -> Mt {
        let sieve = self.sieve(reach.depth());
        mt.skip(outputs.start - mt.outputs());
        for chunk in chunks(outputs) {
            let count = (chunk.end - chunk.start) as usize;
            let drawn = mt.clone().take(count + sieve.depth());
            let origin = |i| Origin::Global { seed, at: chunk.start + i as u64 };
            self.sift(&drawn[..count], &[0], &sieve, reach, origin);
            // `SubsetRandomSampler` and a bare `randperm` shuffle with the global generator itself.
            for start in
                (0..count).filter(|&i| sieve.anchors(drawn[i]) && sieve.passes(false, |j| drawn[i + j]))
            {
                self.judge_torch(Torch::chosen(seed, chunk.start + start as u64), &mt);
            }
            mt.skip(count as u64);
        }
        mt
    }

    fn later(&mut self, from: Torch, shuffles: Range<u64>) {
        let sieve = self.sieve(MAX_DEPTH);
        let shuffle = u64::from(self.clues.n - u32::from(!from.replacement));
        let mut mt = Mt::at(from.seed, from.skip + shuffles.start * shuffle);
        for made in shuffles {
            // A new iterator once or twice, for each epoch, or for each epoch cut short; and maybe a peek.
            let mut draws = [0, 1, 2, 3, made / 2, made / 2 + 1, made / 2 + 2, made, made + 1].to_vec();
            draws.sort_unstable();
            draws.dedup();
            let outputs = mt.clone().take(((made + 3) * DRAW) as usize + sieve.depth());
            for skip in draws.into_iter().map(|draws| draws * DRAW) {
                if sieve.passes(from.replacement, |i| outputs[skip as usize + i]) {
                    self.judge_torch(Torch { skip: mt.outputs() + skip, ..from }, &mt);
                }
            }
            mt.skip(shuffle);
        }
    }

    fn shuffles(&mut self, seeds: Vec<u32>, family: Family) {
        let sieve = (family == Family::TorchPrefix).then(|| self.sieve(LONG_PREFIX));
        for seed in seeds {
            match family {
                Family::Classic(library) => {
                    self.judge_shuffle(Shuffle::Classic(Classic::first(library, seed.into())))
                }
                Family::Shards => self.shards(seed),
                Family::Torch | Family::TorchPrefix => {
                    let mt = Mt::new(seed);
                    let outputs = mt.clone().take(sieve.as_ref().map_or(0, Sieve::depth) + DRAW as usize);
                    for skip in SKIPS {
                        if sieve.as_ref().is_none_or(|sieve| sieve.passes(false, |i| outputs[skip + i])) {
                            self.judge_torch(Torch::chosen(seed, skip as u64), &mt);
                        }
                    }
                }
            }
        }
    }

    fn shards(&mut self, seed: u32) {
        let (clues, readers) = (self.clues, self.clues.readers.len() as u32);
        let bits = |shards: Shards| score::bits(clues, &shards.indices(clues.n));
        for workers in [readers, 2 * readers, 4 * readers, 1, 2, 4, 8] {
            for &buffer in Shards::usual_buffers(clues.n, workers) {
                let shards = Shards { seed: seed.into(), workers, buffer };
                let own = bits(shards);
                if own > self.bits {
                    // A shard stays near its place, so a scan or another seed would score too. Only the excess counts.
                    let rivals = [Shards { buffer: 1, ..shards }, Shards { seed: !shards.seed, ..shards }];
                    self.keep_if_best(
                        own - rivals.map(bits).into_iter().fold(0.0, f64::max),
                        Order::new(Shuffle::Shards(shards), None),
                    );
                }
            }
        }
    }

    fn pair(&mut self, first: Open, lagged: Open, units: Range<u64>) {
        let (n, lag) = (self.clues.n, LAG as u32);
        let (Some(first), Some(lagged)) = (first.index(self.clues), lagged.index(self.clues)) else { return };
        let Some(lagged) = lagged.checked_sub(lag) else { return };
        let untempered = |remainder: u32, modulus: u32, quotients: Range<u64>| -> Vec<u32> {
            let outputs = quotients.map(|quotient| quotient * u64::from(modulus) + u64::from(remainder));
            outputs.filter_map(|output| output.try_into().ok()).map(untemper).collect()
        };
        let firsts = untempered(first, n, units);
        let lagged = untempered(lagged, n - lag, 0..outputs_per_remainder(n - lag));
        for seed in self.simd.run(Pairs { firsts: &firsts, lagged: &lagged }) {
            self.judge_shuffle(Shuffle::Torch(Torch { origin: Origin::Recovered, ..Torch::chosen(seed, 0) }));
        }
    }

    fn sublists(&mut self, sampler: Shuffle, shapes: Shapes) {
        if let Shuffle::Torch(torch) = sampler
            && let Some(sublists::Sublist { bits, len, ties }) =
                sublists::find(self.clues, torch, shapes, self.bits)
        {
            self.keep_if_best(bits, Order::new(sampler, None));
            self.result.list = Some(Inferred::Sublist { shuffle: None, len, ties });
        }
    }

    fn learn(&mut self, sampler: Shuffle, len: u32) {
        if let Scope::Recording(recording) = &self.clues.scope
            && let Some(learned) = learning::find(self.clues, recording, sampler, len, self.bits)
        {
            self.keep_if_best(learned.bits, learned.order);
            self.result.list = Some(Inferred::Learned(learned.files));
        }
    }

    fn sieve(&self, depth: usize) -> Sieve {
        Sieve::new(self.clues, depth, seconds_to_verify(self.clues.n, self.clues.opens()))
    }

    /// `earlier` is the shuffle's generator at some point before it.
    fn judge_torch(&mut self, torch: Torch, earlier: &Mt) {
        let mut mt = earlier.clone();
        mt.skip(torch.skip - mt.outputs());
        self.judge(&torch.indices_from(mt, self.clues.n), Order::new(Shuffle::Torch(torch), None));
    }

    fn judge_shuffle(&mut self, shuffle: Shuffle) {
        self.judge(&shuffle.indices(self.clues.n), Order::new(shuffle, None));
    }

    fn judge(&mut self, indices: &[u32], order: Order) {
        self.keep_if_best(score::bits(self.clues, indices), order);
    }

    fn keep_if_best(&mut self, bits: f64, order: Order) {
        if bits > self.bits {
            self.bits = bits;
            self.result.found = Some(order);
        }
    }
}

fn chunks(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(CHUNK as usize).map(move |start| start..range.end.min(start + CHUNK))
}

//! Learns an unknown list from an epoch that read it whole.
//!
//! That epoch was the list under some shuffle, and this one is the list under the next. So for the right sampler,
//! each of this epoch's first files was read in the earlier one at a step that the two shuffles foretell.

use super::clues::Clues;
use crate::order::{Order, Shuffle};

/// Each reader's opens that are used.
pub const OPENS: usize = 8;
const MAX_BATCH: u32 = 1024;
const MAX_WORKERS: usize = 128;
/// The chance that an open is not at the position that it should be.
const STRAY: f64 = 0.05;

/// The earlier epoch. Its files are numbered worker by worker, each in the order in which it read them.
#[derive(Debug)]
pub struct Recording {
    /// Each worker's first number, and then the number of files.
    starts: Vec<u32>,
    /// Those that would give the workers as many files as they read.
    deals: Vec<Deal>,
}

/// Ranks take samples in turn, and a rank's workers take its batches in turn. All of them are on this node.
#[derive(Clone, Copy, Debug)]
struct Deal {
    world: u32,
    workers: u32,
    batch: u32,
}

impl Deal {
    /// A seat is one worker of one rank.
    fn position(self, seat: u32, step: u32) -> usize {
        let batch = (step / self.batch) as usize * self.workers as usize + (seat % self.workers) as usize;
        (batch * self.batch as usize + (step % self.batch) as usize) * self.world as usize
            + (seat / self.workers) as usize
    }

    fn seat_and_step(self, position: u32) -> (u32, u32) {
        let (rank, own) = (position % self.world, position / self.world);
        let batch = own / self.batch;
        (rank * self.workers + batch % self.workers, batch / self.workers * self.batch + own % self.batch)
    }

    /// How many of `n` samples each seat reads, the fewest first.
    fn counts(self, n: u32) -> impl Iterator<Item = u32> {
        let (own, round) = (n.div_ceil(self.world), self.batch * self.workers);
        let count = move |i: u32| {
            own / round * self.batch + (own % round).saturating_sub(i * self.batch).min(self.batch)
        };
        (0..self.workers).rev().flat_map(move |i| std::iter::repeat_n(count(i), self.world as usize))
    }
}

impl Recording {
    /// Takes how many files each worker read, in the order of their pids. `None` if no loader deals like that.
    pub fn new(counts: &[u32]) -> Option<Recording> {
        let (seats, n) = (counts.len() as u32, counts.iter().sum());
        let mut sorted = counts.to_vec();
        sorted.sort_unstable();
        let worlds = (1..=seats).filter(|&world| counts.len() <= MAX_WORKERS && seats.is_multiple_of(world));
        // One worker reads its rank's samples in order, whatever the batch.
        let batches = |workers| if workers == 1 { 1..=1 } else { 1..=MAX_BATCH };
        let deals = worlds.flat_map(|world| {
            let workers = seats / world;
            batches(workers).map(move |batch| Deal { world, workers, batch })
        });
        // Ranks are padded with a file that was read before, and so was not counted.
        let fits = |deal: &Deal| deal.counts(n).zip(&sorted).all(|(count, &read)| count.abs_diff(read) <= 1);
        let deals: Vec<Deal> = deals.filter(fits).collect();
        let ends = counts.iter().scan(0, |sum, count| Some(*sum + count).inspect(|end| *sum = *end));
        (!deals.is_empty()).then(|| Recording { starts: [0].into_iter().chain(ends).collect(), deals })
    }

    fn seats(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    fn len(&self) -> u32 {
        self.starts[self.starts.len() - 1]
    }

    pub fn deals(&self) -> usize {
        self.deals.iter().map(|deal| deal.world as usize).sum()
    }

    /// How many files `drop_last` may have left out.
    pub fn most_dropped(&self) -> u32 {
        let dropped = |deal: &Deal| {
            let batches = if deal.workers == 1 { 1..=256 } else { deal.batch..=deal.batch };
            batches.map(|batch| batch * deal.world).rfind(|&round| self.len().is_multiple_of(round))
        };
        self.deals.iter().filter_map(dropped).max().map_or(0, |round| round - 1).min(2 * MAX_BATCH)
    }

    fn worker_and_step(&self, file: u32) -> (usize, u32) {
        let worker = self.starts.partition_point(|&start| start <= file) - 1;
        (worker, file - self.starts[worker])
    }
}

pub struct Learned {
    pub bits: f64,
    /// This epoch's.
    pub order: Order,
    /// For each index of the list, a file of the recording, or `u32::MAX` for one that it left out.
    pub files: Vec<u32>,
}

/// Two shuffles in a row, and a deal.
struct Guess<'a> {
    recording: &'a Recording,
    deal: Deal,
    /// Where each index came in the earlier epoch.
    came: &'a [u32],
    now: &'a [u32],
}

impl Guess<'_> {
    /// For each of a reader's first opens that is as foretold: the worker that had read it, and that one's seat.
    fn matches(&self, opens: &[u32], seat: u32) -> impl Iterator<Item = Option<(usize, u32)>> {
        (0..).zip(opens).take(OPENS).map(move |(step, &file)| {
            let &index = self.now.get(self.deal.position(seat, step))?;
            let (seat, foretold) = self.deal.seat_and_step(self.came[index as usize]);
            let (worker, step) = self.recording.worker_and_step(file);
            (step == foretold).then_some((worker, seat))
        })
    }

    /// The score over all readers, and the seat of each of the recording's workers that they show.
    fn score(&self, clues: &Clues) -> (f64, Vec<Option<u32>>) {
        let count = self.recording.seats();
        let for_match = ((1.0 - STRAY) * f64::from(self.recording.len() / count)).log2();
        let (mut bits, mut seats) = (0.0, vec![None; count as usize]);
        for reader in &clues.readers {
            let found = |seat| self.matches(&reader.indices, seat).flatten().collect::<Vec<_>>();
            let best = (0..count).map(found).max_by_key(Vec::len).unwrap_or_default();
            let missed = reader.indices.len().min(OPENS) - best.len();
            let own =
                best.len() as f64 * for_match + missed as f64 * STRAY.log2() - f64::from(2 * count).log2();
            if own > 0.0 && best.len() > 1 {
                bits += own;
                best.into_iter().for_each(|(worker, seat)| seats[worker] = Some(seat));
            }
        }
        (bits, seats)
    }

    /// `None` while too few workers have shown their seats.
    fn files(&self, earlier: &[u32], seats: &[Option<u32>]) -> Option<Vec<u32>> {
        // One rank starts its workers in turn, so the rest are in the order of their pids.
        if self.deal.world > 1 && seats.iter().filter(|seat| seat.is_none()).count() > 1 {
            return None;
        }
        let mut free = (0..self.recording.seats()).filter(|&seat| !seats.contains(&Some(seat)));
        let mut files = vec![u32::MAX; earlier.len()];
        for (seat, own) in seats.iter().zip(self.recording.starts.windows(2)) {
            let seat = seat.or_else(|| free.next())?;
            for (step, file) in (0..).zip(own[0]..own[1]) {
                if let Some(&index) = earlier.get(self.deal.position(seat, step)) {
                    files[index as usize] = file;
                }
            }
        }
        Some(files)
    }
}

/// The list of `len` files that best explains the opens after the shuffle `first`, if it scores over `bits`.
pub fn find(
    clues: &Clues,
    recording: &Recording,
    first: Shuffle,
    len: u32,
    mut bits: f64,
) -> Option<Learned> {
    let opens = &clues.readers.first()?.indices;
    let earlier = first.indices(len);
    let mut came = vec![0; earlier.len()];
    (0..).zip(&earlier).for_each(|(position, &index)| came[index as usize] = position);
    let mut best = None;
    // An order that repeats is replayed, and tells nothing of the list.
    for order in Order::new(first, None).successors(len).into_iter().filter(|order| order.shuffle != first) {
        let now = order.indices(len);
        for &deal in &recording.deals {
            let guess = Guess { recording, deal, came: &came, now: &now };
            let mut first_seats = (0..deal.world).map(|rank| rank * deal.workers);
            if !first_seats.any(|seat| guess.matches(opens, seat).take(2).flatten().next().is_some()) {
                continue;
            }
            let (own, seats) = guess.score(clues);
            if own > bits
                && let Some(files) = guess.files(&earlier, &seats)
            {
                bits = own;
                best = Some(Learned { bits, order: order.clone(), files });
            }
        }
    }
    best
}

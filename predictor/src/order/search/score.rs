//! How well an order explains the opens, in bits, whatever the batch size, workers and ranks.
//!
//! Under a wrong order, the opens lie at random positions. Under the right one, an open mostly lies one stride
//! (the world size) past a recent open. The score is the logarithm of the ratio of these two likelihoods, so a
//! wrong order scores b bits with a probability of about 2^-b at most. Every choice that is made after seeing
//! the opens (the stride, which readers count, and from which open on) is paid for in bits.

use hashbrown::HashMap;

use super::clues::Clues;

/// How many interleaved runs one list of opens may hold.
const MAX_RUNS: usize = 64;
/// How many opens back the stride is looked for: interleaved readers part a run's neighbours.
const STRIDE_REACH: usize = 8;

/// The chances of what an open may be. They add up to 1.
struct Habits {
    /// One stride past the last open.
    next: f64,
    /// One stride past some recent open.
    resumed: f64,
    /// The same jump as last time, over the other workers' batches.
    jump: f64,
    /// Near the last open: every order of magnitude is as likely.
    near: f64,
    stray: f64,
}

const FIRST_OPEN: Habits = Habits { next: 0.0, resumed: 0.0, jump: 0.0, near: 0.8, stray: 0.2 };
const ONE_READER: Habits = Habits { next: 0.4, resumed: 0.25, jump: 0.1, near: 0.15, stray: 0.1 };
const MIXED_READERS: Habits = Habits { next: 0.0, resumed: 0.65, jump: 0.0, near: 0.25, stray: 0.1 };

pub fn bits(clues: &Clues, order: &[u32]) -> f64 {
    let positions = clues.positions_in(order);
    let at_stride_one = bits_at_stride(clues, &positions, 1);
    match commonest_stride(&positions, clues.n) {
        Some(stride) if stride > 1 => {
            at_stride_one.max(bits_at_stride(clues, &positions, stride) - 2.0 * (stride as f64).log2())
        }
        _ => at_stride_one,
    }
}

fn commonest_stride(positions: &[Option<u32>], n: u32) -> Option<i64> {
    let positions: Vec<i64> = positions.iter().flatten().map(|&position| position.into()).collect();
    let mut votes: HashMap<i64, u32> = HashMap::new();
    for (i, position) in positions.iter().enumerate() {
        let strides = positions[i.saturating_sub(STRIDE_REACH)..i].iter().map(|earlier| position - earlier);
        for stride in strides.filter(|stride| (1..=i64::from(n / 8)).contains(stride)) {
            *votes.entry(stride).or_default() += 1;
        }
    }
    votes.into_iter().max_by_key(|&(stride, votes)| (votes, -stride)).map(|(stride, _)| stride)
}

fn bits_at_stride(clues: &Clues, positions: &[Option<u32>], stride: i64) -> f64 {
    let counting_a_reader = 1.0 + (clues.readers.len() as f64).log2();
    let (mut total, mut seen) = (0.0, 0);
    for reader in &clues.readers {
        let habits = if reader.thread == 0 { &MIXED_READERS } else { &ONE_READER };
        let mut walk = Walk { n: clues.n, stride, last: -1, jump: 0, run_ends: Vec::new() };
        // The best stretch of opens counts: others may belong to a scan or a peek.
        let (mut stretch, mut best) = (0.0_f64, 0.0_f64);
        for (i, position) in positions[seen..][..reader.indices.len()].iter().enumerate() {
            let habits = if i == 0 { &FIRST_OPEN } else { habits };
            let unseen = f64::from(clues.n) - (seen + i) as f64;
            let foreseen = position.map_or(0.0, |position| walk.step(position.into(), habits));
            let starting_here = 2.0 * (i as f64 + 1.0).log2();
            stretch = stretch.max(-starting_here) + (foreseen * unseen + habits.stray).log2();
            best = best.max(stretch);
        }
        total += (best - counting_a_reader).max(0.0);
        seen += reader.indices.len();
    }
    total
}

/// One list of opens, followed through an order.
struct Walk {
    n: u32,
    stride: i64,
    last: i64,
    jump: i64,
    /// The positions that nothing has followed yet, the latest first.
    run_ends: Vec<i64>,
}

impl Walk {
    /// Moves to `position`, and returns the chance that it had, as a stray aside.
    fn step(&mut self, position: i64, habits: &Habits) -> f64 {
        let moved = position - self.last;
        let distances = 2.0 * (f64::from(self.n).ln() + 1.0);
        let mut chance = habits.near / (moved.abs().max(1) as f64 * distances);
        if moved == self.stride {
            chance += habits.next;
        } else if moved == std::mem::replace(&mut self.jump, moved) {
            chance += habits.jump;
        }
        if let Some(age) = self.run_ends.iter().position(|end| end + self.stride == position) {
            chance += habits.resumed / ((age + 1) * (age + 2)) as f64;
            self.run_ends.remove(age);
        }
        self.run_ends.insert(0, position);
        self.run_ends.truncate(MAX_RUNS);
        self.last = position;
        chance
    }
}

//! The hot loops: MT19937's seeding recurrence, run over many candidates at once.
//!
//! An output below 227 needs only three words of the seeded state, the last of them 397 steps on. So a
//! candidate costs about 400 multiplications, and no state is ever stored whole.

use std::hint::black_box;

use crate::order::mt::{FAR, LAG, SEED_MULTIPLIER, TOP_BIT, TWIST_MATRIX, seed_word, temper, twist};
use crate::order::simd::Kernel;

/// The most outputs that [`FirstOutputs`] can make.
pub const MAX_DEPTH: usize = LAG;
const SEED_DIVISOR: u32 = 0x9638_806d;
const _: () = assert!(SEED_DIVISOR.wrapping_mul(SEED_MULTIPLIER) == 1);

/// Each word's number. A load fills a vector with it for free, where a counter would take two vector operations.
static WORD_NUMBERS: [u32; FAR + 1] = {
    let (mut numbers, mut i) = ([0; FAR + 1], 0);
    while i <= FAR {
        numbers[i] = i as u32;
        i += 1;
    }
    numbers
};

/// The first outputs of a block of seeds.
pub struct Block<'a> {
    pub seeds: &'a [u32],
    outputs: &'a [u32],
    lanes: usize,
}

impl Block<'_> {
    /// Output `i` of each seed.
    #[inline(always)]
    pub fn row(&self, i: usize) -> &[u32] {
        &self.outputs[i * self.lanes..][..self.seeds.len()]
    }
}

/// Shows `visit` the first `depth` outputs of every seed.
pub struct FirstOutputs<'a, F> {
    pub seeds: &'a [u32],
    pub depth: usize,
    pub visit: F,
}

impl<F: FnMut(&Block)> Kernel for FirstOutputs<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<const LANES: usize>(mut self) {
        let mut rows = vec![[0; LANES]; self.depth.min(MAX_DEPTH)];
        for seeds in self.seeds.chunks(LANES) {
            first_outputs(padded(seeds), &mut rows, drop);
            (self.visit)(&Block { seeds, outputs: rows.as_flattened(), lanes: LANES });
        }
    }
}

/// Marks for remainders, by their low bits: small enough for the L1 cache.
pub type Marks = [u8; 1 << 14];

/// The places of the seeds whose output 0 or 2 leaves a marked remainder by `n`. Nearly all of a sweep is this.
pub struct Anchored<'a> {
    pub seeds: &'a [u32],
    pub n: u32,
    /// 0 or 1.
    pub marks: &'a Marks,
}

impl Kernel for Anchored<'_> {
    type Output = Vec<usize>;

    #[inline(always)]
    fn run<const LANES: usize>(self) -> Vec<usize> {
        let Anchored { seeds, n, marks } = self;
        let reciprocal = (u64::MAX / u64::from(n)).wrapping_add(1);
        let mark = |output: u32| marks[remainder(output, n, reciprocal) as usize % marks.len()];
        let (mut is_marked, mut places) = ([0; LANES], Vec::new());
        let (mut rows, mut before) = ([[0; LANES]; 3], [[0; LANES]; 3]);
        // The scalar units look up one block's marks while the vector units work on the next.
        for (block, chunk) in seeds.chunks(LANES).chain([&[][..]]).enumerate() {
            let look_up = |lane: usize| is_marked[lane] = mark(before[0][lane]) | mark(before[2][lane]);
            first_outputs(padded(chunk), &mut rows, look_up);
            before = rows;
            let Some(first) = (block * LANES).checked_sub(LANES) else { continue };
            for (i, eight) in is_marked.as_chunks::<8>().0.iter().enumerate() {
                let mut bits = u64::from_le_bytes(*eight);
                while bits != 0 {
                    places.push(first + 8 * i + bits.trailing_zeros() as usize / 8);
                    bits &= bits - 1;
                }
            }
        }
        places.retain(|&place| place < seeds.len());
        places
    }
}

/// `value % n` without dividing (Lemire, Kaser and Kurz), where `reciprocal` is 2^64 / n rounded up.
#[inline(always)]
pub fn remainder(value: u32, n: u32, reciprocal: u64) -> u32 {
    ((u128::from(reciprocal.wrapping_mul(value.into())) * u128::from(n)) >> 64) as u32
}

/// Tells `meanwhile` one lane's number at each step between the rows' first and last words.
#[inline(always)]
fn first_outputs<const LANES: usize>(
    mut words: [u32; LANES],
    rows: &mut [[u32; LANES]],
    mut meanwhile: impl FnMut(usize),
) {
    for (i, row) in rows.iter_mut().enumerate() {
        for lane in 0..LANES {
            let next = seed_word(words[lane], i as u32 + 1);
            row[lane] = twist(words[lane], next);
            words[lane] = next;
        }
    }
    for (step, &i) in black_box(&WORD_NUMBERS)[rows.len() + 1..FAR].iter().enumerate() {
        for word in &mut words {
            *word = seed_word(*word, i);
        }
        if step < LANES {
            meanwhile(step);
        }
    }
    for (i, row) in rows.iter_mut().enumerate() {
        for lane in 0..LANES {
            words[lane] = seed_word(words[lane], (FAR + i) as u32);
            row[lane] = temper(row[lane] ^ words[lane]);
        }
    }
}

/// The seeds whose untempered output 0 is one of `firsts`, and output 227 one of `lagged`.
///
/// The two outputs differ by the twist of state words 227 and 228. Undoing it gives word 228, from which the
/// recurrence runs back to the seed, and on to word 397 to check output 0.
pub struct Pairs<'a> {
    pub firsts: &'a [u32],
    pub lagged: &'a [u32],
}

impl Kernel for Pairs<'_> {
    type Output = Vec<u32>;

    #[inline(always)]
    fn run<const LANES: usize>(self) -> Vec<u32> {
        let mut seeds = Vec::new();
        for lagged in self.lagged.chunks(LANES) {
            let outputs = padded::<LANES>(lagged);
            for &first in self.firsts {
                let mut words = outputs;
                for word in &mut words {
                    *word = word_228(*word ^ first);
                }
                // Each goes through memory, since the loops need every register.
                let far = black_box(forward(black_box(words), LAG + 1, FAR));
                let second = black_box(backward(black_box(words), LAG + 1, 1));
                let fits =
                    |lane: usize| far[lane] ^ twist(word_before(second[lane], 1), second[lane]) == first;
                // Without an early exit, the common case of no match is vectorised.
                if (0..LANES).fold(false, |any, lane| any | fits(lane)) {
                    let lanes = (0..lagged.len()).filter(|&lane| fits(lane));
                    seeds.extend(lanes.map(|lane| word_before(second[lane], 1)));
                }
            }
        }
        seeds
    }
}

/// The twist keeps word 228's low bits and word 227's top bit, and only one top bit of word 228 agrees with that.
#[inline(always)]
fn word_228(twisted: u32) -> u32 {
    let odd = twisted >> 31;
    let joined = (twisted ^ (odd.wrapping_neg() & TWIST_MATRIX)) << 1 | odd;
    let low = joined & !TOP_BIT;
    low | ((word_before(low, LAG as u32 + 1) ^ joined) & TOP_BIT)
}

/// Word `i - 1` of a freshly seeded state, from word `i`.
#[inline(always)]
fn word_before(word: u32, i: u32) -> u32 {
    let mixed = word.wrapping_sub(i).wrapping_mul(SEED_DIVISOR);
    mixed ^ (mixed >> 30)
}

#[inline(always)]
fn forward<const LANES: usize>(mut words: [u32; LANES], from: usize, to: usize) -> [u32; LANES] {
    for &i in &black_box(&WORD_NUMBERS)[from + 1..to + 1] {
        for word in &mut words {
            *word = seed_word(*word, i);
        }
    }
    words
}

#[inline(always)]
fn backward<const LANES: usize>(mut words: [u32; LANES], from: usize, to: usize) -> [u32; LANES] {
    for &i in black_box(&WORD_NUMBERS)[to + 1..from + 1].iter().rev() {
        for word in &mut words {
            *word = word_before(*word, i);
        }
    }
    words
}

#[inline(always)]
fn padded<const LANES: usize>(words: &[u32]) -> [u32; LANES] {
    let mut lanes = [0; LANES];
    lanes[..words.len()].copy_from_slice(words);
    lanes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::Simd;
    use crate::order::mt::{Mt, untemper};

    #[test]
    fn every_instruction_set_makes_the_generators_outputs() {
        let seeds = Mt::new(1).take(500);
        for (simd, depth) in Simd::available().flat_map(|simd| [(simd, 1), (simd, 10), (simd, MAX_DEPTH)]) {
            let mut made = Vec::new();
            let visit = |block: &Block| {
                let outputs = |lane| (0..depth).map(|i| block.row(i)[lane]).collect::<Vec<_>>();
                made.extend((0..block.seeds.len()).map(outputs));
            };
            simd.run(FirstOutputs { seeds: &seeds, depth, visit });
            let expected: Vec<_> = seeds.iter().map(|&seed| Mt::new(seed).take(depth)).collect();
            assert!(made == expected, "{} at depth {depth}", simd.name());
        }
    }

    #[test]
    fn every_instruction_set_keeps_the_same_anchored_seeds() {
        let seeds = Mt::new(3).take(3000);
        let marks: Marks = std::array::from_fn(|remainder| remainder.is_multiple_of(7).into());
        for n in [1, 2, 150, 65_536, 1_281_167, u32::MAX] {
            let is_marked = |output: u32| marks[(output % n) as usize % marks.len()] == 1;
            let is_anchored =
                |&place: &usize| Mt::new(seeds[place]).take(3).into_iter().step_by(2).any(is_marked);
            let expected: Vec<usize> = (0..seeds.len()).filter(is_anchored).collect();
            for simd in Simd::available() {
                assert!(
                    simd.run(Anchored { seeds: &seeds, n, marks: &marks }) == expected,
                    "{}, n = {n}",
                    simd.name()
                );
            }
        }
    }

    #[test]
    fn every_instruction_set_recovers_seeds_from_two_outputs() {
        let mut seeds = Mt::new(2).take(250);
        seeds.sort_unstable();
        let output = |i| seeds.iter().map(|&seed| untemper(Mt::at(seed, i).next_u32())).collect::<Vec<_>>();
        for simd in Simd::available() {
            let mut found = simd.run(Pairs { firsts: &output(0), lagged: &output(LAG as u64) });
            found.sort_unstable();
            assert_eq!(found, seeds, "{}", simd.name());
        }
    }
}

//! MT19937, the generator of torch, Python and numpy's `RandomState`.
//!
//! Its steps are exposed one by one, because the searches run them over many seeds at once.

use super::simd::{Kernel, Simd};

pub const WORDS: usize = 624;
/// Output `i` is made of the state's words `i`, `i + 1` and `i + FAR`.
pub const FAR: usize = 397;
/// The first output whose far word is itself an output.
pub const LAG: usize = WORDS - FAR;
pub const SEED_MULTIPLIER: u32 = 1_812_433_253;
pub const TWIST_MATRIX: u32 = 0x9908_b0df;
pub const TOP_BIT: u32 = 1 << 31;

/// Word `i` of a freshly seeded state, from word `i - 1`.
#[inline(always)]
pub fn seed_word(previous: u32, i: u32) -> u32 {
    (previous ^ (previous >> 30)).wrapping_mul(SEED_MULTIPLIER).wrapping_add(i)
}

#[inline(always)]
pub fn twist(word: u32, next: u32) -> u32 {
    let joined = (word & TOP_BIT) | (next & !TOP_BIT);
    (joined >> 1) ^ ((joined & 1).wrapping_neg() & TWIST_MATRIX)
}

#[inline(always)]
pub fn temper(mut y: u32) -> u32 {
    y ^= y >> 11;
    y ^= (y << 7) & 0x9d2c_5680;
    y ^= (y << 15) & 0xefc6_0000;
    y ^ (y >> 18)
}

pub fn untemper(mut y: u32) -> u32 {
    y ^= y >> 18;
    y ^= (y << 15) & 0xefc6_0000;
    // Each round settles seven more bits.
    y = (0..4).fold(y, |x, _| y ^ ((x << 7) & 0x9d2c_5680));
    y ^ (y >> 11) ^ (y >> 22)
}

#[derive(Clone, Debug)]
pub struct Mt {
    state: [u32; WORDS],
    /// The next word to hand out; `WORDS` when the state is used up.
    next: usize,
    outputs: u64,
}

impl Mt {
    /// Seeded as torch and numpy do it.
    pub fn new(seed: u32) -> Mt {
        let mut state = [seed; WORDS];
        for i in 1..WORDS {
            state[i] = seed_word(state[i - 1], i as u32);
        }
        Mt { state, next: WORDS, outputs: 0 }
    }

    pub fn at(seed: u32, skip: u64) -> Mt {
        let mut mt = Mt::new(seed);
        mt.skip(skip);
        mt
    }

    /// Seeded as `random.seed` does it, from an array of the seed's 32-bit words.
    pub fn python(seed: u64) -> Mt {
        let key = [seed as u32, (seed >> 32) as u32];
        let key_words = if key[1] == 0 { 1 } else { 2 };
        let mut mt = Mt::new(19_650_218);
        let state = &mut mt.state;
        let mut i = 1;
        for round in 0..2 * WORDS - 1 {
            let mixed = state[i - 1] ^ (state[i - 1] >> 30);
            state[i] = if round < WORDS {
                let k = round % key_words;
                (state[i] ^ mixed.wrapping_mul(1_664_525)).wrapping_add(key[k]).wrapping_add(k as u32)
            } else {
                (state[i] ^ mixed.wrapping_mul(1_566_083_941)).wrapping_sub(i as u32)
            };
            i += 1;
            if i == WORDS {
                (state[0], i) = (state[WORDS - 1], 1);
            }
        }
        state[0] = TOP_BIT;
        mt
    }

    /// How many outputs it has made or skipped.
    pub fn outputs(&self) -> u64 {
        self.outputs
    }

    #[inline]
    pub fn next_u32(&mut self) -> u32 {
        temper(self.next_words(1)[0])
    }

    pub fn take(&mut self, count: usize) -> Vec<u32> {
        let mut outputs = Vec::with_capacity(count);
        while outputs.len() < count {
            outputs.extend(self.next_words(count - outputs.len()).iter().map(|&word| temper(word)));
        }
        outputs
    }

    /// Between 1 and `most` untempered outputs.
    #[inline(always)]
    fn next_words(&mut self, most: usize) -> &[u32] {
        if self.next >= WORDS {
            Simd::best().run(Refill { state: &mut self.state, times: 1 });
            self.next = 0;
        }
        let words = &self.state[self.next..WORDS.min(self.next + most)];
        self.next += words.len();
        self.outputs = self.outputs.wrapping_add(words.len() as u64);
        words
    }

    pub fn skip(&mut self, count: u64) {
        let end = count.saturating_add(self.next as u64);
        Simd::best().run(Refill { state: &mut self.state, times: end / WORDS as u64 });
        self.next = (end % WORDS as u64) as usize;
        self.outputs = self.outputs.wrapping_add(count);
    }

    /// Python's `_randbelow`. `bound` is at least 1.
    #[inline]
    pub fn python_below(&mut self, bound: u32) -> u32 {
        loop {
            let draw = self.next_u32() >> bound.leading_zeros();
            if draw < bound {
                return draw;
            }
        }
    }
}

struct Refill<'a> {
    state: &'a mut [u32; WORDS],
    times: u64,
}

impl Kernel for Refill<'_> {
    type Output = ();

    #[inline(always)]
    fn run<const LANES: usize>(self) {
        let state = self.state;
        for _ in 0..self.times {
            for i in 0..LAG {
                state[i] = state[i + FAR] ^ twist(state[i], state[i + 1]);
            }
            for i in LAG..WORDS - 1 {
                state[i] = state[i - LAG] ^ twist(state[i], state[i + 1]);
            }
            state[WORDS - 1] = state[FAR - 1] ^ twist(state[WORDS - 1], state[0]);
        }
    }
}

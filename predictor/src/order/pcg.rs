//! numpy's `default_rng(seed)`: a `SeedSequence` that seeds PCG64 with XSL-RR output.

const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;

pub struct Pcg {
    state: u128,
    increment: u128,
    /// The high half of the last output, which the next 32-bit draw takes.
    spare: Option<u32>,
}

impl Pcg {
    pub fn new(seed: u64) -> Pcg {
        let words = seed_sequence(seed);
        let join = |w: &[u32]| [w[2], w[3], w[0], w[1]].iter().rev().fold(0, |v, &w| v << 32 | u128::from(w));
        let increment = join(&words[4..]) << 1 | 1;
        let state =
            increment.wrapping_add(join(&words[..4])).wrapping_mul(MULTIPLIER).wrapping_add(increment);
        Pcg { state, increment, spare: None }
    }

    #[inline]
    pub fn next_u32(&mut self) -> u32 {
        self.spare.take().unwrap_or_else(|| {
            self.state = self.state.wrapping_mul(MULTIPLIER).wrapping_add(self.increment);
            let output =
                ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32);
            self.spare = Some((output >> 32) as u32);
            output as u32
        })
    }
}

fn seed_sequence(seed: u64) -> [u32; 8] {
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed as u32, (seed >> 32) as u32, 0, 0].map(&mut hash);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|&to| to != from) {
            let mixed =
                pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(hash(pool[from]).wrapping_mul(0x4973_f715));
            pool[to] = mixed ^ (mixed >> 16);
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|i| hash(pool[i % pool.len()]))
}

/// A hash whose key moves on with each use.
fn hasher(mut key: u32, multiplier: u32) -> impl FnMut(u32) -> u32 {
    move |word| {
        let keyed = word ^ key;
        key = key.wrapping_mul(multiplier);
        let mixed = keyed.wrapping_mul(key);
        mixed ^ (mixed >> 16)
    }
}

//! Deal: which positions of an epoch fall to this node.
//!
//! Ranks take turns, by sample or by batch, so a node's positions repeat with some period. The workers of a rank
//! cover its positions between them and stay within a few batches of one another, so neither their number nor
//! their pids matter to the plan.

/// The largest world size that is looked for.
const MAX_STRIDE: u32 = 4096;
/// The stride is read from this many of the latest opens.
const STRIDE_SAMPLES: usize = 384;
/// Without pids, a reader's previous open is looked for this far back.
const HIDDEN_LOOKBACK: usize = 96;
/// More runs than this in a period are taken for noise.
const MAX_RUNS: usize = 16;

#[derive(Clone, Copy)]
pub struct Sample {
    pub thread: u32,
    pub position: u32,
}

/// `width` neighbouring positions in each period. Its *steps* number them through the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub offset: u32,
    pub width: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deal {
    pub period: u32,
    /// By offset.
    pub shares: Vec<Share>,
}

impl Default for Deal {
    /// Every position.
    fn default() -> Deal {
        Deal { period: 1, shares: vec![Share { offset: 0, width: 1 }] }
    }
}

impl Deal {
    /// The distance between two opens in a row of one reader.
    pub fn stride(&self) -> u32 {
        if self.shares.iter().all(|share| share.width == 1) { self.period } else { 1 }
    }

    pub fn share_of(&self, position: u32) -> Option<usize> {
        let offset = position % self.period;
        let i = self.shares.partition_point(|share| share.offset <= offset).checked_sub(1)?;
        (offset < self.shares[i].offset + self.shares[i].width).then_some(i)
    }

    pub fn position(&self, share: usize, step: u32) -> u32 {
        let Share { offset, width } = self.shares[share];
        (step / width).saturating_mul(self.period).saturating_add(offset + step % width)
    }

    /// How many of the share's positions come before `position`.
    pub fn step(&self, share: usize, position: u32) -> u32 {
        let Share { offset, width } = self.shares[share];
        position / self.period * width + (position % self.period).saturating_sub(offset).min(width)
    }

    /// This deal, widened to hold `position`.
    pub fn including(&self, position: u32) -> Deal {
        if self.stride() == 1 {
            return Deal::default();
        }
        let mut deal = self.clone();
        deal.shares.push(Share { offset: position % self.period, width: 1 });
        deal.shares.sort_by_key(|share| share.offset);
        deal
    }

    /// `samples` are in order of arrival, and may hold strays.
    pub fn infer(samples: &[Sample]) -> Deal {
        let latest = &samples[samples.len().saturating_sub(STRIDE_SAMPLES)..];
        match stride(latest) {
            1 => by_batch(samples).unwrap_or_default(),
            period => by_sample(latest, period),
        }
    }

    /// Whether the deal has a place for the samples, strays aside.
    pub fn holds(&self, samples: &[Sample]) -> bool {
        samples.iter().filter(|sample| self.share_of(sample.position).is_none()).count() * 4 < samples.len()
    }

    /// "ranks 2, 3 of 4". `None` where this node reads everything.
    pub fn describe(&self) -> Option<String> {
        if self.shares.iter().map(|share| share.width).sum::<u32>() == self.period {
            return None;
        }
        let unit = self.shares.iter().fold(self.period, |unit, s| gcd(gcd(unit, s.offset), s.width));
        let ranks = self.shares.iter().flat_map(|s| s.offset / unit..(s.offset + s.width) / unit);
        let ranks: Vec<String> = ranks.map(|rank| rank.to_string()).collect();
        let world = self.period / unit;
        Some(match ranks.len() {
            _ if unit > 1 => format!("{} of every {} samples", ranks.len() as u32 * unit, self.period),
            1 => format!("rank {} of {world}", ranks[0]),
            2..=8 => format!("ranks {} of {world}", ranks.join(", ")),
            count => format!("{count} ranks of {world}"),
        })
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The smallest distance at which most opens follow an earlier one by the same reader.
fn stride(samples: &[Sample]) -> u32 {
    let mut distances = Vec::new();
    let mut followers = 0;
    for (i, sample) in samples.iter().enumerate() {
        let lookback = if sample.thread == 0 { HIDDEN_LOOKBACK } else { 2 };
        let earlier = samples[..i].iter().rev().filter(|s| s.thread == sample.thread).take(lookback);
        let before = distances.len();
        let all = earlier.map(|s| sample.position.wrapping_sub(s.position));
        distances.extend(all.filter(|distance| (1..=MAX_STRIDE).contains(distance)));
        followers += usize::from(distances.len() > before);
    }
    distances.sort_unstable();
    let counts = || distances.chunk_by(|a, b| a == b).map(|run| (run[0], run.len()));
    let best = counts().map(|(_, count)| count).max().unwrap_or(0);
    if best < 2 || best * 2 < followers {
        return 1;
    }
    counts().find(|&(_, count)| count * 5 >= best * 4).map_or(1, |(distance, _)| distance)
}

/// The positions that lie `distance` from another, in ascending order. That leaves the strays out.
fn with_neighbours(samples: &[Sample], distance: u32) -> Vec<u32> {
    let mut all: Vec<u32> = samples.iter().map(|sample| sample.position).collect();
    all.sort_unstable();
    all.dedup();
    let has_neighbour = |&i: &usize| {
        let near = &all[i.saturating_sub(distance as usize)..all.len().min(i + distance as usize + 1)];
        let has = |position: u32| near.binary_search(&position).is_ok();
        has(all[i].wrapping_add(distance)) || has(all[i].wrapping_sub(distance))
    };
    (0..all.len()).filter(has_neighbour).map(|i| all[i]).collect()
}

fn offsets(positions: &[u32], period: u32) -> Vec<u32> {
    let mut offsets: Vec<u32> = positions.iter().map(|position| position % period).collect();
    offsets.sort_unstable();
    offsets.dedup();
    offsets
}

fn by_sample(samples: &[Sample], period: u32) -> Deal {
    let offsets = offsets(&with_neighbours(samples, period), period);
    Deal { period, shares: offsets.into_iter().map(|offset| Share { offset, width: 1 }).collect() }
}

fn runs(sorted: &[u32]) -> impl Iterator<Item = Share> {
    sorted.chunk_by(|a, b| a + 1 == *b).map(|run| Share { offset: run[0], width: run.len() as u32 })
}

/// Looks for holes that recur. Workers in mid-batch leave holes too, but those fill: so the pattern is taken from
/// the earlier opens, and must hold for the later ones.
fn by_batch(samples: &[Sample]) -> Option<Deal> {
    let (earlier, later) = samples.split_at(samples.len() * 2 / 3);
    let (earlier, later) = (with_neighbours(earlier, 1), with_neighbours(later, 1));
    let starts: Vec<u32> = runs(&earlier).filter(|run| run.width > 1).map(|run| run.offset).collect();
    // The first few batches may have begun before the order was known.
    let starts = &starts[starts.len() / 3..];
    let span = later.last()?.max(earlier.last()?) - earlier.first()?;
    let mut periods: Vec<u32> = starts.iter().skip(2).take(MAX_RUNS).map(|start| start - starts[1]).collect();
    periods.extend(starts.get(1).map(|second| second - starts[0]));
    periods.sort_unstable();
    periods.into_iter().filter(|&period| period <= span / 2).find_map(|period| {
        let offsets = offsets(&earlier, period);
        let deal = Deal { period, shares: runs(&offsets).collect() };
        let has_holes = offsets.len() * 16 <= period as usize * 15;
        let recurs = earlier.len() * 2 >= offsets.len() * 3;
        let holds = later.len() >= 8 && later.iter().all(|&position| deal.share_of(position).is_some());
        (has_holes && recurs && holds && deal.shares.len() <= MAX_RUNS).then_some(deal)
    })
}

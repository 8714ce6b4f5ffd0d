//! The opens that a DataLoader makes, given its epoch's order.

use foreread_predictor::FileId;
use foreread_predictor::order::Order;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = xxh3_64_with_seed(b"next", self.0);
        (self.0 % limit as u64) as usize
    }

    /// In an order that no known loader makes.
    pub fn shuffled<T: Clone>(&mut self, items: &[T]) -> Vec<T> {
        let mut items = items.to_vec();
        (1..items.len()).for_each(|i| items.swap(i, self.below(i + 1)));
        items
    }
}

pub fn torch(files: &[FileId], seed: u64) -> Vec<FileId> {
    in_order(files, &Order::torch(seed, 0))
}

pub fn in_order(files: &[FileId], order: &Order) -> Vec<FileId> {
    order.indices(files.len() as u32).iter().map(|&i| files[i as usize]).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pids {
    NewEachEpoch,
    Persistent,
    Hidden,
}

#[derive(Clone, Debug)]
pub struct Loader {
    pub batch_size: usize,
    pub workers: usize,
    pub world: usize,
    /// Those that run on this node.
    pub ranks: Vec<usize>,
    /// Ranks take whole batches in turn, as with accelerate.
    pub by_batch: bool,
    pub pids: Pids,
    pub first_pid: u32,
    /// A worker makes up to this many opens before another has a turn.
    pub burst: usize,
    pub seed: u64,
}

impl Default for Loader {
    fn default() -> Loader {
        let (ranks, pids) = (vec![0], Pids::NewEachEpoch);
        Loader {
            batch_size: 16,
            workers: 4,
            world: 1,
            ranks,
            by_batch: false,
            pids,
            first_pid: 100,
            burst: 3,
            seed: 1,
        }
    }
}

impl Loader {
    fn batches(&self, order: &[FileId], rank: usize) -> Vec<Vec<FileId>> {
        if self.by_batch {
            return order.chunks(self.batch_size).skip(rank).step_by(self.world).map(Vec::from).collect();
        }
        let padded = order.iter().cycle().take(order.len().next_multiple_of(self.world));
        let share: Vec<FileId> = padded.skip(rank).step_by(self.world).copied().collect();
        share.chunks(self.batch_size).map(Vec::from).collect()
    }

    /// Each open with its thread. Workers run at random, up to two batches each ahead of the slowest.
    pub fn epoch(&mut self, order: &[FileId]) -> Vec<(u32, FileId)> {
        let batches: Vec<_> = self.ranks.iter().map(|&rank| self.batches(order, rank)).collect();
        let count = self.ranks.len() * self.workers;
        // The thread, the rank, the batch and the place in it.
        let start = |i: usize| (self.first_pid + i as u32, i / self.workers, i % self.workers, 0);
        let mut workers: Vec<(u32, usize, usize, usize)> = (0..count).map(start).collect();
        let (mut opens, mut random) = (Vec::new(), Random(self.seed));
        loop {
            workers.retain(|&(_, rank, batch, _)| batch < batches[rank].len());
            let Some(slowest) = workers.iter().map(|&(_, _, batch, _)| batch).min() else { break };
            let chosen = random.below(workers.len());
            let (thread, rank, batch, place) = &mut workers[chosen];
            if *batch < slowest + 2 * self.workers {
                let rest = &batches[*rank][*batch][*place..];
                let taken = rest.len().min(1 + random.below(self.burst));
                let thread = if self.pids == Pids::Hidden { 0 } else { *thread };
                opens.extend(rest[..taken].iter().map(|&file| (thread, file)));
                (*batch, *place) =
                    if taken == rest.len() { (*batch + self.workers, 0) } else { (*batch, *place + taken) };
            }
        }
        self.seed = random.0;
        if self.pids == Pids::NewEachEpoch {
            self.first_pid += count as u32;
        }
        opens
    }
}

/// The opens of two jobs that run side by side.
pub fn together<T: Copy>(a: &[T], b: &[T]) -> Vec<T> {
    let (mut a, mut b) = (a.chunks(5), b.chunks(5));
    let turns = std::iter::from_fn(|| match (a.next(), b.next()) {
        (None, None) => None,
        (a, b) => Some([a.unwrap_or_default(), b.unwrap_or_default()].concat()),
    });
    turns.flatten().collect()
}

//! Tells opens that follow a sequence from opens that merely lie in it.
//!
//! An open is *linked* if the position just before it was opened a moment ago, or was its thread's last. The
//! windows are sized so that this happens by chance to at most a few opens in a hundred; a chain of several links
//! therefore does not happen by chance.

use hashbrown::HashMap;

/// Threads that one pass remembers. Workers come and go, so the table is emptied when it is full.
const MAX_THREADS: usize = 4096;
const RECENT_BITS: u32 = 10;

#[derive(Clone, Copy)]
struct Link {
    position: u32,
    tick: u32,
    length: u8,
}

const NO_LINK: Link = Link { position: u32::MAX, tick: 0, length: 0 };

#[derive(Clone, Copy)]
struct Thread {
    /// Two, so that a stray does not break the chain.
    last: [Link; 2],
    /// Opens in a row, each one stride from the last.
    run: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Chain {
    pub length: u8,
    pub previous: Option<u32>,
}

pub struct Chains {
    recent: Vec<Link>,
    threads: HashMap<u32, Thread>,
    /// How many strides a link may span, between two opens of one thread and between any two.
    own_reach: u32,
    any_reach: u32,
    /// For how many opens an open counts as recent.
    memory: u32,
    last_run: u32,
    pub batch_size: Option<u32>,
}

fn bucket(position: u32) -> usize {
    (position.wrapping_mul(0x9E37_79B1) >> (32 - RECENT_BITS)) as usize
}

impl Chains {
    /// A `recorded` sequence has its workers' opens interleaved, so one worker's opens lie further apart in it.
    pub fn new(len: u32, recorded: bool) -> Chains {
        let (own_reach, any_reach) = match (recorded, len) {
            (true, _) => ((len / 64).clamp(2, 128), (len / 1024).clamp(1, 32)),
            (false, ..512) => (1, 1),
            (false, _) => (3, 2),
        };
        Chains {
            recent: vec![NO_LINK; 1 << RECENT_BITS],
            threads: HashMap::new(),
            own_reach,
            any_reach,
            memory: (len / 64 / any_reach).min(256),
            last_run: 0,
            batch_size: None,
        }
    }

    /// The longest chain that an open of `position` would extend.
    pub fn find(&self, position: u32, thread: u32, tick: u32, stride: u32) -> Chain {
        let mut best = None;
        for link in self.threads.get(&thread).map_or(&[][..], |thread| &thread.last) {
            let distance = position.wrapping_sub(link.position);
            if link.position < position && distance <= self.own_reach * stride && distance % stride == 0 {
                best = best.max(Some((link.length, link.position)));
            }
        }
        let memory = if thread == 0 { self.memory.max(2) } else { self.memory };
        for steps in 1..self.any_reach + 1 {
            let Some(before) = position.checked_sub(steps * stride) else { break };
            let link = &self.recent[bucket(before)];
            if link.position == before && tick.wrapping_sub(link.tick) <= memory {
                best = best.max(Some((link.length, before)));
            }
        }
        match best {
            Some((length, before)) => Chain { length: length.saturating_add(1), previous: Some(before) },
            None => Chain::default(),
        }
    }

    pub fn record(&mut self, position: u32, thread: u32, tick: u32, stride: u32, chain: Chain) {
        let link = Link { position, tick, length: chain.length };
        self.recent[bucket(position)] = link;
        if thread == 0 {
            return;
        }
        if self.threads.len() >= MAX_THREADS {
            self.threads.clear();
        }
        let thread = self.threads.entry(thread).or_insert(Thread { last: [NO_LINK; 2], run: 0 });
        if position.wrapping_sub(thread.last[0].position) != stride {
            // A worker reads a batch, then skips those of the others.
            if thread.run > 1 && std::mem::replace(&mut self.last_run, thread.run) == thread.run {
                self.batch_size = Some(thread.run);
            }
            thread.run = 0;
        }
        *thread = Thread { last: [link, thread.last[0]], run: thread.run + 1 };
    }
}

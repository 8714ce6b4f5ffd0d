//! A stream's seed searches: one for each of its lists, all on the same opens.

use std::time::Duration;

use super::dataset::{Dataset, List};
use super::journal::Tick;
use super::onsets::Onsets;
use crate::order::{Evidence, Order, Search, Slice, SliceResult};

/// No shuffle can be told from chance by fewer opens.
const MIN_OPENS: usize = 3;
/// Past this many, more opens teach a search nothing.
const MAX_OPENS: usize = 2048;
/// Of the orders that the dataset had, the latest few are kept, and the first: that is where a rerun begins.
const MAX_EARLIER: usize = 6;
/// Once a list is confirmed, the others' stages count as this much dearer.
const UNCONFIRMED_PENALTY: u32 = 32;

struct Running {
    id: u64,
    list: List,
    search: Search,
    /// Core time handed out.
    spent: Duration,
    weight: u32,
}

#[derive(Default)]
pub struct Hunt {
    running: Vec<Running>,
    last_id: u64,
    /// The evidence that the searches have, as in [`Onsets::extent`].
    extent: (Tick, usize),
    /// The latest first.
    pub earlier: Vec<Order>,
    pub batch_size: Option<u32>,
}

impl Hunt {
    pub fn cancel(&mut self) {
        self.running.clear();
        self.outdate();
    }

    /// The lists or the hints have changed.
    pub fn outdate(&mut self) {
        self.extent = (0, 0);
    }

    pub fn remember(&mut self, order: &Order) {
        self.earlier.retain(|other| other != order);
        self.earlier.insert(0, order.clone());
        if self.earlier.len() > MAX_EARLIER {
            self.earlier.remove(MAX_EARLIER - 2);
        }
    }

    /// Gives the searches the latest evidence, if it has grown enough to matter.
    pub fn refresh(&mut self, onsets: &Onsets, tick: Tick, dataset: &Dataset, seeds: impl Fn() -> Vec<u64>) {
        let Some((first, opens)) = onsets.extent(tick).filter(|&(_, opens)| opens >= MIN_OPENS) else {
            return self.cancel();
        };
        let (known_first, known) = self.extent;
        if first == known_first && (known >= MAX_OPENS || opens <= known + known / 5) {
            return;
        }
        self.extent = (first, opens);
        let mut old = std::mem::take(&mut self.running);
        for (rank, list) in (0..).zip(&dataset.lists) {
            let evidence = Evidence {
                n: list.files.len(),
                readers: onsets.evidence(&list.files),
                batch_size: self.batch_size,
                earlier: self.earlier.clone(),
                hinted_seeds: seeds(),
            };
            let weight = if rank > 0 && dataset.is_confirmed { UNCONFIRMED_PENALTY } else { 1 + 3 * rank };
            self.running.push(match old.iter().position(|running| running.list.is(list)) {
                Some(i) => {
                    let mut running = old.swap_remove(i);
                    running.search.update(evidence);
                    Running { weight, ..running }
                }
                None => {
                    self.last_id += 1;
                    let (id, search) = (self.last_id, Search::new(evidence));
                    Running { id, list: list.clone(), search, spent: Duration::ZERO, weight }
                }
            });
        }
    }

    /// Lists share the cores by their weights, and no stage that costs more than `limit` is run.
    fn next(&self, limit: Duration) -> Option<(Duration, usize)> {
        let priced = self.running.iter().enumerate().filter_map(|(i, running)| {
            let cost = running.search.next_stage_cost().filter(|&cost| cost <= limit)?;
            Some((running.spent.saturating_add(cost / 8).saturating_mul(running.weight), i))
        });
        priced.min()
    }

    pub fn next_price(&self, limit: Duration) -> Option<Duration> {
        self.next(limit).map(|(price, _)| price)
    }

    pub fn next_slice(&mut self, limit: Duration) -> Option<(u64, Slice)> {
        let (_, i) = self.next(limit)?;
        let running = &mut self.running[i];
        let slice = running.search.next_slice()?;
        running.spent = running.spent.saturating_add(slice.cost());
        Some((running.id, slice))
    }

    pub fn finish(&mut self, id: u64, result: SliceResult) -> Option<(List, Order)> {
        let running = self.running.iter_mut().find(|running| running.id == id)?;
        Some((running.list.clone(), running.search.finish(result)?))
    }

    /// What is being tried, if anything is.
    pub fn describe(&self, limit: Duration) -> Option<String> {
        self.next(limit).map(|(_, i)| self.running[i].search.describe())
    }
}

//! A stream's seed searches: one for each of its lists, all on the same opens.

use std::time::Duration;

use super::dataset::Dataset;
use super::first_opens::FirstOpens;
use super::list::List;
use crate::order::{Evidence, Inferred, Order, Search, Slice, SliceResult};
use crate::stream::journal::Tick;

/// No shuffle can be told from chance by fewer opens.
const MIN_OPENS: usize = 3;
/// Past this many, more opens teach a search nothing.
const MAX_OPENS: usize = 2048;
/// Of the orders that the dataset had, the latest few are kept, and the first: that is where a rerun begins.
const MAX_EARLIER: usize = 6;
/// Once a list is confirmed, the others' stages count as this much dearer.
const UNCONFIRMED_PENALTY: f64 = 32.0;
/// The chance that an open is of a file that the job's list lacks.
const STRAY: f64 = 0.05;
/// A list that suits the opens less than another is made this much dearer at most.
const MAX_UNLIKELINESS: f64 = 64.0;

struct Running {
    id: u64,
    list: List,
    search: Search,
    /// What its prices are multiplied by: the less likely the list, the more.
    weight: f64,
}

#[derive(Default)]
pub struct SeedSearch {
    running: Vec<Running>,
    last_id: u64,
    /// The evidence that the searches have, as in [`FirstOpens::extent`].
    extent: (Tick, usize),
    /// The latest first.
    pub earlier: Vec<Order>,
    pub batch_size: Option<u32>,
    /// Core time handed out since an epoch began or an order was found.
    pub spent: Duration,
}

impl SeedSearch {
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
    pub fn refresh(
        &mut self,
        first_opens: &FirstOpens,
        tick: Tick,
        dataset: &Dataset,
        from_history: &[List],
        seeds: impl Fn() -> Vec<u64>,
    ) {
        let Some((first, opens)) = first_opens.extent(tick).filter(|&(_, opens)| opens >= MIN_OPENS) else {
            return self.cancel();
        };
        let (known_first, known) = self.extent;
        if first == known_first && (known >= MAX_OPENS || opens <= known + known / 5) {
            return;
        }
        self.extent = (first, opens);
        let mut old = std::mem::take(&mut self.running);
        let mut fits = Vec::new();
        for (rank, list) in (0..).zip(from_history).chain((0..).zip(&dataset.lists)) {
            let evidence = Evidence {
                n: list.files.len(),
                readers: first_opens.evidence(&list.files),
                batch_size: self.batch_size,
                earlier: self.earlier.clone(),
                hinted_seeds: seeds(),
            };
            // The logarithm of the chance of these opens. A list loses by each file that is never opened.
            let held: usize = evidence.readers.iter().map(|reader| reader.indices.len()).sum();
            fits.push((opens - held) as f64 * STRAY.ln() - opens as f64 * f64::from(evidence.n.max(1)).ln());
            let weight =
                if rank > 0 && dataset.is_confirmed { UNCONFIRMED_PENALTY } else { f64::from(1 + 7 * rank) };
            self.running.push(match old.iter().position(|running| running.list.is(list)) {
                Some(i) => {
                    let mut running = old.swap_remove(i);
                    running.search.update(evidence);
                    Running { weight, ..running }
                }
                None => {
                    self.last_id += 1;
                    let (id, search) = (self.last_id, Search::within(evidence, list.scope()));
                    Running { id, list: list.clone(), search, weight }
                }
            });
        }
        let best = fits.iter().copied().fold(f64::MIN, f64::max);
        for (running, fit) in self.running.iter_mut().zip(fits) {
            running.weight *= (best - fit).exp().min(MAX_UNLIKELINESS);
        }
    }

    /// The likeliest success for its cost goes first, and no stage that costs more than `limit` is run.
    fn next(&self, limit: Duration) -> Option<(Duration, usize)> {
        let priced = self.running.iter().enumerate().filter_map(|(i, running)| {
            running.search.next_stage_cost().filter(|&cost| cost <= limit)?;
            let price = Duration::try_from_secs_f64(running.search.next_price()? * running.weight);
            Some((price.unwrap_or(Duration::MAX), i))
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
        self.spent = self.spent.saturating_add(slice.cost());
        Some((running.id, slice))
    }

    pub fn finish(&mut self, id: u64, result: SliceResult) -> Option<(List, Order, Option<Inferred>)> {
        let running = self.running.iter_mut().find(|running| running.id == id)?;
        let (order, inferred) = running.search.finish_with_list(result)?;
        Some((running.list.clone(), order, inferred))
    }

    /// What is being tried, if anything is.
    pub fn describe(&self, limit: Duration) -> Option<String> {
        self.next(limit).map(|(_, i)| self.running[i].search.describe())
    }
}

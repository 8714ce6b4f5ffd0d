//! The orders that scouts feed a stream, one for each loader, and how far they are believed.
//!
//! While they explain the opens, nothing is inferred and no seed is searched for. When they stop doing so,
//! inference takes over, and they plan nothing until they are right again.

use std::time::Duration;

use crate::store::{Owner, Store};
use crate::stream::journal::{Journal, Tick};
use crate::track::Feed;
use crate::words::files;
use crate::world::World;
use crate::{Ending, FileId, Forecast, Time};

/// An explained open earns this much trust, and any other costs 1.
const TRUST_EARNED: u32 = 3;
const MAX_TRUST: u32 = 96;
/// Workers that claim to be further apart would make any open look explained.
const MAX_SPREAD: u32 = 1 << 14;
/// A feed that has had no news and no open for this long has lost its job, or the job is busy elsewhere.
const SILENT_AFTER: Duration = Duration::from_secs(30);

struct Loader {
    id: u64,
    feed: Feed,
    length: u32,
    is_complete: bool,
    /// It has yet to begin an epoch of the stream.
    is_new: bool,
    last_active: Time,
    /// The tick from which on unexplained opens may be of files that it has yet to name.
    unexplained_from: Tick,
}

impl Loader {
    fn is_spent(&self) -> bool {
        self.is_complete && self.feed.remaining() == 0
    }
}

#[derive(Default)]
pub struct Scouted {
    /// The oldest first.
    loaders: Vec<Loader>,
    trust: u32,
    pub is_believed: bool,
    /// The files in an epoch, over the loaders that last ran together.
    pub length: u32,
    /// Why inference has taken over.
    pub trouble: Option<&'static str>,
    /// How many parts of orders it has taken.
    pub forecasts: u64,
}

/// What a scout makes of an open that it named.
pub struct Explained {
    pub claimed: bool,
    pub begins_epoch: bool,
    /// The files in the epoch.
    pub length: u32,
}

impl Scouted {
    /// Each feed's id, and when it was last of use.
    pub fn activity(&self) -> impl Iterator<Item = (u64, Time)> {
        self.loaders.iter().map(|loader| (loader.id, loader.last_active))
    }

    pub fn has(&self, id: u64) -> bool {
        self.loaders.iter().any(|loader| loader.id == id)
    }

    pub fn expects(&self, file: FileId) -> bool {
        self.loaders.iter().any(|loader| loader.feed.contains(file))
    }

    pub fn claims(&self) -> u32 {
        self.loaders.iter().map(|loader| loader.feed.claims).sum()
    }

    pub fn release_all(&mut self, store: &mut Store) {
        self.loaders.iter_mut().for_each(|loader| loader.feed.release_all(store));
    }

    pub fn remove(&mut self, id: u64, store: &mut Store) {
        for mut loader in self.loaders.extract_if(.., |loader| loader.id == id) {
            loader.feed.release_all(store);
        }
    }

    pub fn tidy(&mut self, now: Time, store: &mut Store) {
        self.loaders.retain_mut(|loader| {
            let is_silent = now >= loader.last_active + SILENT_AFTER;
            if is_silent {
                loader.feed.release_all(store);
            }
            !(loader.is_complete && loader.feed.is_empty() || is_silent && loader.is_spent())
        });
    }

    fn give_up(&mut self, trouble: &'static str, store: &mut Store) {
        (self.is_believed, self.trust, self.trouble) = (false, 0, Some(trouble));
        self.release_all(store);
    }

    /// Takes an open that nothing explains.
    pub fn doubt(&mut self, store: &mut Store) {
        self.trust = self.trust.saturating_sub(1);
        if self.trust == 0 && self.is_believed {
            let has_named_more = self.loaders.iter().any(|loader| loader.feed.remaining() > 0);
            let trouble = Ending::Wrong.trouble().filter(|_| has_named_more);
            self.give_up(trouble.unwrap_or("the scout did not name these files"), store);
        }
    }

    /// Gives an open to the loader that is nearest to it. Returns that, and whether the file was claimed.
    fn accept(&mut self, file: FileId, now: Time, store: &mut Store) -> Option<(usize, bool)> {
        let distances = self.loaders.iter().enumerate().rev();
        let distances = distances.filter_map(|(i, loader)| Some((i, loader.feed.distance(file)?)));
        let (i, _) = distances.min_by_key(|&(_, distance)| distance)?;
        self.loaders[i].last_active = now;
        self.trust = (self.trust + TRUST_EARNED).min(MAX_TRUST);
        if self.trust == MAX_TRUST {
            (self.is_believed, self.trouble) = (true, None);
        }
        Some((i, self.loaders[i].feed.accept(file, store)))
    }

    /// Those that may plan, and each one's part of `total` files ahead.
    fn planning(&mut self, now: Time, total: u32) -> (Vec<&mut Feed>, u32) {
        let is_believed = self.is_believed;
        let is_planning = |loader: &&mut Loader| is_believed && now < loader.last_active + SILENT_AFTER;
        let feeds: Vec<_> = self.loaders.iter_mut().filter(is_planning).map(|l| &mut l.feed).collect();
        let sharers = feeds.iter().filter(|feed| feed.remaining() > 0).count().max(1);
        (feeds, total.div_ceil(sharers as u32))
    }

    /// The feed with the fewest claims goes first. As an epoch begins, its workers take their whole spread.
    pub fn claim_next(&mut self, world: &mut World, owner: Owner, usual: u32, most: u32) -> Option<FileId> {
        let most = self.planning(world.now, most).1;
        let (mut feeds, usual) = self.planning(world.now, usual);
        feeds.sort_by_key(|feed| feed.claims);
        feeds.into_iter().find_map(|feed| {
            let burst = u64::from(feed.spread).saturating_sub(feed.frontier()) as u32;
            feed.claim_next(usual.max(burst.min(most)), owner, &mut world.store)
        })
    }

    /// A held file that would be stale by the time it is opened.
    pub fn next_check(&mut self, world: &World, horizon: u32) -> Option<FileId> {
        let (feeds, horizon) = self.planning(world.now, horizon);
        let mut due = feeds.into_iter().flat_map(|feed| std::iter::from_fn(move || feed.next_due(horizon)));
        due.find(|&file| world.needs_check(file, 0.5, true))
    }

    pub fn describe(&self) -> String {
        match self.length {
            0 => "order from the scout".into(),
            length => format!("{} an epoch; order from the scout", files(length)),
        }
    }

    /// Takes a part of an order from a scout that set out at `since`. Returns the first tick that it may explain.
    pub fn take(&mut self, world: &mut World, forecast: &Forecast, journal: &Journal, since: Time) -> Tick {
        self.forecasts += 1;
        let tick = journal.tick();
        if !self.has(forecast.id) {
            let before = journal.recent.iter().rev().take_while(|seen| seen.at >= since).count();
            self.loaders.push(Loader {
                id: forecast.id,
                feed: Feed::default(),
                length: 0,
                is_complete: false,
                is_new: !forecast.is_resumed,
                last_active: world.now,
                unexplained_from: tick - before as Tick,
            });
            // After a scout that failed, this one has to be right first.
            if self.trouble.is_none() {
                (self.is_believed, self.trust) = (true, MAX_TRUST);
            }
        }
        let Some(loader) = self.loaders.iter_mut().find(|loader| loader.id == forecast.id) else {
            return tick;
        };
        let mut unexplained_from = tick;
        if !forecast.files.is_empty() {
            loader.feed.extend(&forecast.files);
            (loader.feed.spread, loader.length) = (forecast.spread.min(MAX_SPREAD), forecast.length);
            unexplained_from = loader.unexplained_from;
        }
        (loader.last_active, loader.is_complete) = (world.now, forecast.end == Some(Ending::Complete));
        if let Some(end) = forecast.end.filter(|&end| end != Ending::Complete) {
            self.remove(forecast.id, &mut world.store);
            // Other ranks' scouts may be well.
            if let Some(trouble) = end.trouble().filter(|_| self.loaders.iter().all(Loader::is_spent)) {
                self.give_up(trouble, &mut world.store);
            }
        }
        unexplained_from
    }

    /// Offers the loaders the open at `tick`, in an epoch that has had `opens` so far.
    pub fn explain(&mut self, world: &mut World, file: FileId, tick: Tick, opens: u64) -> Option<Explained> {
        let (i, claimed) = self.accept(file, world.now, &mut world.store)?;
        let loaders = &mut self.loaders;
        let loader = &mut loaders[i];
        loader.unexplained_from = loader.unexplained_from.max(tick + 1);
        let (is_new, is_endless) = (std::mem::take(&mut loader.is_new), !loader.is_complete);
        let running = || loaders.iter().filter(|l| !l.is_spent() && world.now < l.last_active + SILENT_AFTER);
        let length = running().fold(0, |sum: u32, loader| sum.saturating_add(loader.length));
        // Ranks begin an epoch together, and the first of them begins the stream's.
        let has_begun = |loader: &Loader| {
            loader.id != loaders[i].id && (1..u64::from(loader.length / 2)).contains(&loader.feed.frontier())
        };
        let is_overdue = is_endless && length > 0 && opens >= length.into();
        Some(Explained {
            claimed,
            begins_epoch: is_overdue || (is_new && !running().any(has_begun)),
            length: if is_new { length } else { length.max(self.length) },
        })
    }
}

//! What a stream says about itself in `status`.

use super::Stream;
use super::journal::Tick;
use super::passes::Followed;
use crate::track::{Source, State};
use crate::world::World;
use crate::{Bottleneck, EpochReport, StreamReport};

/// Fewer opens are not a job.
const SAMPLES_TO_REPORT: u64 = 4;
/// A job that waits for fewer of its opens has no bottleneck worth naming.
const NOTABLE_STALLS: f64 = 0.05;
/// Until then, it is too early to say that nothing fits.
const SAMPLES_TO_GIVE_UP: u64 = 16;

/// "1,281,167 files".
fn files(count: u32) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{} file{}", groups.join(","), if count == 1 { "" } else { "s" })
}

fn describe_pass(followed: &Followed) -> String {
    let pass = &followed.pass;
    let list = match &followed.list {
        Some(list) => format!("{}, {}", list.label, files(list.files.len())),
        None => files(pass.sequence.len()),
    };
    let order = match &pass.source {
        Source::Scan => "read in that order".into(),
        Source::Shuffle(order) => order.describe(),
        Source::Replay => "an order seen before".into(),
        Source::Hint => "hinted order".into(),
    };
    [Some(list), Some(order), pass.describe_deal()].into_iter().flatten().collect::<Vec<_>>().join("; ")
}

impl Stream {
    /// What was known of the epoch that ends at `end`.
    pub(super) fn describe_order(&self, world: &World, end: Tick) -> String {
        let of_epoch =
            |f: &&Followed| f.explained > 0 && f.last_tick > self.journal.epoch.start && f.since < end;
        let longest = self.passes.all.iter().filter(of_epoch).max_by_key(|followed| followed.explained);
        longest.map_or_else(|| self.describe_unknown(world), describe_pass)
    }

    fn describe_unknown(&self, world: &World) -> String {
        let is_early = self.samples() < SAMPLES_TO_GIVE_UP;
        let Some(list) = self.dataset.lists.first() else {
            return if is_early {
                "waiting for more opens".into()
            } else {
                "no listing or manifest fits the opens, so only an order that repeats can be read ahead; \
                 give the list or the order with `foreread hint`"
                    .into()
            };
        };
        let state = match self.hunt.describe(self.search_limit(world)) {
            _ if self.warm.is_some() && self.fits() => {
                "order unknown, but the dataset fits and is cached whole".into()
            }
            Some(search) => format!("searching for the order: {search}"),
            None if is_early || self.journal.epoch.opens() < SAMPLES_TO_GIVE_UP => {
                "waiting for more opens".into()
            }
            None => {
                let fallback = match self.warm {
                    Some(_) => "files not yet read this epoch are cached",
                    None => "files are cached as they are read",
                };
                format!(
                    "no known order fits, so {fallback}; give the order with `foreread hint`, or a larger cache"
                )
            }
        };
        format!("{}, {}; {state}", list.label, files(list.files.len()))
    }

    pub fn report(&self, world: &World) -> Option<StreamReport> {
        let is_hint = |f: &&Followed| f.pass.state == State::Awaited && matches!(f.pass.source, Source::Hint);
        let lead = self.passes.lead().or_else(|| self.passes.all.iter().find(is_hint));
        if self.samples() < SAMPLES_TO_REPORT && lead.is_none() {
            return None;
        }
        let last_open = self.journal.recent.back().map_or(world.now, |seen| seen.at);
        let epoch =
            EpochReport { number: self.journal.epochs_ended + 1, ..self.journal.epoch.report(last_open) };
        let len = lead.map(|lead| lead.list.as_ref().map_or(&lead.pass.sequence, |list| &list.files).len());
        let len = len.or(self.dataset.len());
        let share_read = len.map(|len| (epoch.opens as f64 / f64::from(len.max(1))).min(1.0));
        let progress = lead.map(|lead| lead.pass.progress()).or(share_read);

        let mut sentence = lead.map_or_else(|| self.describe_unknown(world), describe_pass);
        sentence += &format!("; epoch {}", epoch.number);
        if let Some(progress) = progress {
            sentence += &format!(", {:.0}%", 100.0 * progress);
        }
        if lead.is_some() && epoch.opens > 0 {
            sentence += &format!("; {:.1}% predicted", 100.0 * epoch.predicted as f64 / epoch.opens as f64);
        }
        match self.passes.live().filter(|followed| !followed.pass.is_at_end()).count() {
            0 | 1 => {}
            orders => sentence += &format!("; one of {orders} orders in use"),
        }
        let bottleneck = match lead {
            _ if self.parked || self.pace.stalls < NOTABLE_STALLS => None,
            None => Some(Bottleneck::OrderUnknown),
            Some(_) if self.room.is_cramped => Some(Bottleneck::CacheTooSmall),
            Some(_) => (self.pace.late > NOTABLE_STALLS).then_some(Bottleneck::Bandwidth),
        };
        let locked = self.locked.filter(|_| lead.is_some());
        Some(StreamReport {
            id: self.id,
            user: self.user,
            root: self.root(),
            sentence,
            locked_at: locked.map(|lock| lock.at),
            locked_after_opens: locked.map(|lock| lock.opens),
            files: len.map_or(self.journal.epoch.files.len() as u64, u64::from),
            epoch,
            progress,
            lookahead: self.claims(),
            bottleneck,
        })
    }
}

//! What a stream says about itself in `status`.

use super::Stream;
use super::prefetch::Prefetcher;
use super::recognise::{Ended, Followed, Recogniser};
use crate::track::{Source, State};
use crate::world::World;
use crate::{Bottleneck, EpochReport, StreamReport, StreamUsage};

/// Fewer opens are not a job.
const SAMPLES_TO_REPORT: u64 = 4;
/// A job that waits for fewer of its opens has no bottleneck worth naming.
const NOTABLE_STALLS: f64 = 0.05;
/// Until then, it is too early to say that nothing fits.
const SAMPLES_TO_GIVE_UP: u64 = 16;

pub struct Status<'a> {
    stream: &'a Stream,
    known: &'a Recogniser,
    plan: &'a Prefetcher,
    world: &'a World,
}

impl<'a> Status<'a> {
    pub fn new(stream: &'a Stream, world: &'a World) -> Status<'a> {
        Status { stream, known: &stream.recogniser, plan: &stream.prefetcher, world }
    }

    /// `None` if it was an epoch only to the plan.
    pub fn describe_ended(&self, ended: &Ended) -> Option<String> {
        let unknown = || self.opens_show_epochs().then(|| self.describe_unknown(ended.report.opens));
        ended.order.clone().or_else(unknown)
    }

    /// With no order, an epoch shows only if each file is one sample, and comes once.
    fn opens_show_epochs(&self) -> bool {
        !self.known.journal.repeats_files() && !self.plan.large_files.are_read_in_part()
    }

    /// Of an epoch that has had `opens`.
    fn describe_unknown(&self, opens: u64) -> String {
        let is_early = self.stream.samples() < SAMPLES_TO_GIVE_UP;
        let Some(list) = self.known.dataset.lists.first() else {
            return if is_early {
                "waiting for more opens".into()
            } else {
                "no listing or manifest fits the opens, so the first epoch cannot be read ahead; \
                 give the list or the order with `foreread hint`"
                    .into()
            };
        };
        let state = match self.known.search.describe(self.plan.search_limit(self.world, self.known)) {
            _ if self.plan.is_warming() && self.plan.fits(self.known) => {
                "order unknown, but the dataset fits and is cached whole".into()
            }
            Some(search) => format!("searching for the order: {search}"),
            None if is_early || opens < SAMPLES_TO_GIVE_UP => "waiting for more opens".into(),
            None if self.plan.fits(self.known) => "order unknown, but the dataset fits".into(),
            None => {
                let fallback = match self.plan.is_warming() {
                    true => "files not yet read this epoch are cached",
                    false => "files are cached as they are read",
                };
                format!(
                    "no known order fits, so {fallback}; give the order with `foreread hint`, or a larger cache"
                )
            }
        };
        format!("{}; {state}", list.describe())
    }

    /// The inferred or hinted order that speaks for the stream.
    fn reported_pass(&self) -> Option<&Followed> {
        let is_hint = |f: &&Followed| f.pass.state == State::Awaited && matches!(f.pass.source, Source::Hint);
        let lead = self.known.passes.lead().or_else(|| self.known.passes.all.iter().find(is_hint));
        lead.filter(|_| !self.known.scouted.is_believed)
    }

    fn reads_records(&self) -> bool {
        self.known.scouted.reads_records && self.known.scouted.is_believed
    }

    fn has_order(&self) -> bool {
        self.known.scouted.is_believed || self.reported_pass().is_some()
    }

    /// A dataset that fits is cached whole, in whatever order it is read.
    pub fn needs_an_order(&self) -> bool {
        !self.has_order() && !self.plan.fits(self.known)
    }

    pub fn bottleneck(&self) -> Option<Bottleneck> {
        if self.reads_records() && !self.stream.parked {
            let records = &self.known.scouted.records;
            let (epoch, misses) = (records.epoch(), records.avoidable_misses());
            let is_notable = misses as f64 > NOTABLE_STALLS * epoch.opens as f64;
            // The plan had no room for these, or heard of them too late. Other misses it had claimed.
            let unplanned = epoch.opens.saturating_sub(epoch.predicted);
            let cause =
                if misses >= 2 * unplanned { Bottleneck::Bandwidth } else { Bottleneck::OrderUnknown };
            return is_notable.then_some(cause);
        }
        match self.has_order() {
            _ if self.stream.parked || self.plan.pace.stalls < NOTABLE_STALLS => None,
            false => Some(Bottleneck::OrderUnknown),
            true if self.plan.room.is_cramped => Some(Bottleneck::CacheTooSmall),
            true => (self.plan.pace.late > NOTABLE_STALLS).then_some(Bottleneck::Bandwidth),
        }
    }

    pub fn usage(&self) -> StreamUsage {
        let usage = if self.reads_records() {
            self.known.scouted.records.usage()
        } else {
            self.known.journal.usage()
        };
        StreamUsage { id: self.stream.id, ..usage }
    }

    pub fn report(&self) -> Option<StreamReport> {
        let (lead, is_scouted, has_order) =
            (self.reported_pass(), self.known.scouted.is_believed, self.has_order());
        // One file that each worker opens, such as a model's weights, is no job either.
        let first = self.known.journal.recent.front().map(|seen| seen.open.file);
        let is_one_file = self.known.journal.recent.iter().all(|seen| Some(seen.open.file) == first);
        if (self.stream.samples() < SAMPLES_TO_REPORT || is_one_file) && !has_order {
            return None;
        }
        let last_open = self.known.journal.recent.back().map_or(self.world.now, |seen| seen.at);
        let knows_epoch = has_order || self.opens_show_epochs();
        let epoch = if self.reads_records() {
            self.known.scouted.records.epoch()
        } else {
            let number = if knows_epoch { self.known.journal.epochs_ended + 1 } else { 0 };
            EpochReport { number, ..self.known.journal.epoch.report(last_open) }
        };
        let len = lead.map(|lead| lead.list.as_ref().map_or(lead.pass.len(), |list| list.len()));
        let len = len
            .or(Some(self.known.scouted.length).filter(|&len| is_scouted && len > 0))
            .or(self.known.dataset.len());
        let share_read = len.map(|len| (epoch.opens as f64 / f64::from(len.max(1))).min(1.0));
        let progress = lead.map(|lead| lead.pass.progress()).or(share_read).filter(|_| knows_epoch);

        let mut sentence = match lead {
            Some(lead) => lead.describe(),
            None if is_scouted => self.known.scouted.describe(),
            None if knows_epoch => self.describe_unknown(epoch.opens),
            None => self.describe_unknown(self.stream.samples()),
        };
        let trouble = self
            .known
            .scouted
            .trouble
            .or_else(|| self.world.scouts.trouble(self.stream.user, self.stream.began));
        if let Some(trouble) = trouble.filter(|_| !is_scouted) {
            sentence = format!("{trouble}, so the opens are the guide: {sentence}");
        }
        if knows_epoch {
            sentence += &format!("; epoch {}", epoch.number);
        }
        if let Some(progress) = progress {
            sentence += &format!(", {:.0}%", 100.0 * progress);
        }
        if has_order && epoch.opens > 0 {
            sentence += &format!("; {:.1}% predicted", 100.0 * epoch.predicted as f64 / epoch.opens as f64);
            // A validation pass in a known order must not speak for the training before it.
            let all = self.usage();
            if all.opens > epoch.opens {
                sentence +=
                    &format!(", {:.1}% over all epochs", 100.0 * all.predicted as f64 / all.opens as f64);
            }
        }
        match self.known.passes.live().filter(|followed| !followed.pass.is_at_end()).count() {
            0 | 1 => {}
            orders => sentence += &format!("; one of {orders} orders in use"),
        }
        // A scout counts a file each time that it is opened, as a video is for each clip.
        let is_len_of_opens = is_scouted && !self.reads_records() && self.known.journal.repeats_files();
        let files = if is_len_of_opens { self.known.dataset.len() } else { len };
        let locked = self.known.locked.filter(|_| has_order);
        Some(StreamReport {
            id: self.stream.id,
            user: self.stream.user,
            root: self.stream.root(),
            sentence,
            locked_at: locked.map(|lock| lock.at),
            locked_after_opens: locked.map(|lock| lock.opens),
            reads_records: self.reads_records(),
            files: files.map_or(self.known.journal.epoch.files.len() as u64, u64::from),
            epoch,
            progress,
            lookahead: self.plan.claims(self.known) + self.known.scouted.range_claims(),
            bottleneck: self.bottleneck(),
        })
    }
}

//! What to try, each with a guess at its chance. The chances set the order of work and nothing else.

use std::time::Duration;

use super::clues::Clues;
use super::samplers::Samplers;
use super::seeds::{FAVOURITES, Seeds, share_of_favourite};
use super::strategy::{Family, Reach, Strategy, seconds_to_verify};
use super::sublists::{self, Shapes};
use super::{Evidence, Recording, Scope, deal, learning, splits};
use crate::order::classic::{Classic, Library};

use crate::order::torch::{Origin, SMALL_SEEDS, Torch, ULTRALYTICS_BASE};
use crate::order::{Order, Shuffle, Subset};

/// All stages together accept a wrong order about once in 2 to this power, at most.
const MARGIN_BITS: f64 = 20.0;
/// A stage dearer than this for its chance would come long after the sweep, which leaves it little to find.
const MAX_SECONDS_PER_SUCCESS: f64 = 500.0;
/// Of the earlier orders and of the hinted seeds.
const MAX_LEADS: usize = 8;
/// The chances that a job leaves its epochs' seeds to a seeded global generator, or to an unseeded one.
const GLOBAL_SEED: f64 = 0.35;
const NO_SEED: f64 = 0.3;
/// How far into its global stream a job may be, with the chance of each stretch. Most jobs build their model
/// first, at one or two outputs for each weight: 1.2 million for PyTorch's MNIST example, 23 million for
/// ResNet-18, and twice that for ResNet-50.
const STREAM_DEPTHS: [(u64, f64); 7] = [
    (1 << 15, 0.2),
    (1 << 18, 0.09),
    (1 << 20, 0.07),
    (1 << 22, 0.18),
    (1 << 25, 0.33),
    (1 << 26, 0.06),
    (1 << 28, 0.07),
];
/// The chance that a job takes only some rows of its list, and that it has shuffled them first though no
/// split was spotted.
const SUBLIST: f64 = 0.12;
const SHUFFLED_FIRST: f64 = 0.05;
/// How many of the favourites are tried as the seed of a split.
const SPLIT_SEEDS: usize = 12;
/// Fewer opens keep within some split by chance.
const OPENS_FOR_SPLITS: usize = 8;
/// The numbers of ranks under which a sublist is looked for, each with its chance.
const WORLDS: [(u32, f64); 5] = [(1, 0.7), (2, 0.1), (4, 0.09), (8, 0.09), (3, 0.02)];
/// Global seeds below this are tried beside the favourites.
const SMALL_GLOBAL_SEEDS: u32 = 100;
/// Enough for the longest usual training.
const MAX_EPOCHS: u32 = 300;

#[derive(Clone, Debug)]
pub struct Stage {
    pub strategy: Strategy,
    pub subset: Option<Subset>,
    pub chance: f64,
    /// The score at which a candidate is accepted.
    pub bits: f64,
    pub units: u64,
    pub unit_seconds: f64,
    /// What each slice spends on finding the opens in the subset.
    setup_seconds: f64,
}

impl Stage {
    /// `weight` is the chance that the sampler draws from `subset`.
    pub fn new(strategy: Strategy, chance: f64, subset: Option<Subset>, weight: f64, clues: &Clues) -> Stage {
        let n = subset.map_or(clues.n, |subset| subset.len_within(clues.n));
        let (units, chance) = (strategy.units(n), chance * weight);
        Stage {
            subset,
            chance,
            bits: MARGIN_BITS + (units as f64 * strategy.orders_per_unit(clues, n) / chance).log2(),
            units,
            unit_seconds: strategy.unit_seconds(clues, n),
            setup_seconds: subset.map_or(0.0, |_| seconds_to_verify(clues.n, 0)),
            strategy,
        }
    }

    pub fn key(&self) -> (Strategy, Option<Subset>) {
        (self.strategy.clone(), self.subset)
    }

    pub fn cost(&self) -> Duration {
        self.cost_of(self.units)
    }

    pub fn cost_of(&self, units: u64) -> Duration {
        Duration::try_from_secs_f64(self.setup_seconds + units as f64 * self.unit_seconds)
            .unwrap_or(Duration::MAX)
    }

    pub fn seconds_per_success(&self) -> f64 {
        self.cost().as_secs_f64() / self.chance
    }
}

/// Every stage worth running on this evidence, each once.
pub fn plan(evidence: &Evidence, clues: &Clues, splits: &[(Subset, f64)]) -> Vec<Stage> {
    let mut stages = match &clues.scope {
        Scope::List => over_list(evidence, clues, splits),
        Scope::Sublists => {
            [over_list(evidence, clues, splits), over_sublists(evidence, clues, splits)].concat()
        }
        Scope::Recording(recording) => over_recording(evidence, clues, recording),
    };
    stages.sort_by(|a, b| b.chance.total_cmp(&a.chance));
    let mut planned = hashbrown::HashSet::new();
    let is_split_shards = |stage: &Stage| {
        stage.subset.is_some() && matches!(stage.strategy, Strategy::Shuffles { family: Family::Shards, .. })
    };
    stages.retain(|stage| stage.units > 0 && !is_split_shards(stage) && planned.insert(stage.key()));
    stages
}

fn over_list(evidence: &Evidence, clues: &Clues, splits: &[(Subset, f64)]) -> Vec<Stage> {
    let spot = |(from, to, chance)| Stage::new(Strategy::Splits { from, to }, chance, None, 1.0, clues);
    let mut stages = [(0, 2, 0.15), (2, SPLIT_SEEDS as u64, 0.05)].map(spot).to_vec();
    stages.retain(|_| clues.opens() >= OPENS_FOR_SPLITS);
    for (age, order) in evidence.earlier.iter().take(MAX_LEADS).enumerate() {
        let weight = 1.0 / (age as f64 + 1.0);
        stages.push(Stage::new(Strategy::Recall(Box::new(order.clone())), 0.5, None, weight, clues));
        let neighbours = neighbours(order).into_iter();
        stages.extend(
            neighbours.map(|(strategy, chance)| Stage::new(strategy, chance, order.subset, weight, clues)),
        );
    }
    let mut strategies = dictionary(clues);
    strategies
        .extend(evidence.hinted_seeds.iter().take(MAX_LEADS).flat_map(|&seed| hinted(seed as u32, clues)));
    strategies.extend(beyond_dictionary(evidence, clues));
    for (subset, weight) in subsets(evidence, clues.n, splits) {
        let beneath = strategies
            .iter()
            .map(|(strategy, chance)| Stage::new(strategy.clone(), *chance, subset, weight, clues));
        // A likely subset is searched as deeply as the list itself would be.
        let depth = if weight > 0.25 { weight } else { 10.0 };
        stages.extend(beneath.filter(|stage| stage.seconds_per_success() * depth <= MAX_SECONDS_PER_SUCCESS));
    }
    stages
}

fn over_sublists(evidence: &Evidence, clues: &Clues, splits: &[(Subset, f64)]) -> Vec<Stage> {
    if clues.first_run() < sublists::OPENS {
        return Vec::new();
    }
    let usual = samplers(evidence);
    let mut stages = Vec::new();
    let mut add = |samplers: &[(Samplers, f64)], shuffle: Option<Shuffle>, repeats_rows, weight: f64| {
        let subset = shuffle.map(|shuffle| Subset::front(shuffle, clues.n));
        for (&(samplers, chance), (world, share)) in
            samplers.iter().flat_map(|s| WORLDS.map(|world| (s, world)))
        {
            let strategy = Strategy::Sublists { samplers, shapes: Shapes { world, repeats_rows } };
            let stage = Stage::new(strategy, SUBLIST * chance * share, subset, weight, clues);
            stages.extend((stage.seconds_per_success() <= MAX_SECONDS_PER_SUCCESS).then_some(stage));
        }
    };
    add(&usual, None, false, 1.0);
    add(&usual, None, true, 0.1);
    let favourites = (0..SPLIT_SEEDS).map(|rank| (FAVOURITES[rank], share_of_favourite(rank)));
    let hinted = evidence.hinted_seeds.iter().take(MAX_LEADS).map(|&seed| (seed as u32, 0.5));
    for (seed, chance) in hinted.chain(favourites) {
        // A script tends to have one seed for everything.
        let samplers = [&usual[..], &with_seed(seed, 0.3)].concat();
        for (shuffle, [front, back]) in splits::shuffles(seed) {
            // Opens that keep within a usual split speak for its shuffle, whatever the real size.
            let odds: f64 =
                splits.iter().filter(|(split, _)| split.shuffle == shuffle).map(|(_, odds)| odds).sum();
            add(&samplers, Some(shuffle), false, (SHUFFLED_FIRST * chance * (front + back) + odds).min(3.0));
        }
    }
    stages
}

fn over_recording(evidence: &Evidence, clues: &Clues, recording: &Recording) -> Vec<Stage> {
    if clues.first_run() < learning::OPENS {
        return Vec::new();
    }
    let classic = [(Seeds::Favourites(2), 0.05), (Seeds::Favourites(FAVOURITES.len()), 0.03)];
    let samplers = samplers(evidence)
        .into_iter()
        .chain(classic.map(|(seeds, chance)| (Samplers::Classic(seeds), chance)));
    let unread = [(0, 1, 0.7), (1, recording.most_dropped() + 1, 0.7)];
    let stages = samplers.flat_map(|(samplers, chance)| {
        unread.map(|(from, to, share)| {
            Stage::new(Strategy::Learn { samplers, from, to }, chance, None, share, clues)
        })
    });
    stages.filter(|stage| stage.seconds_per_success() <= MAX_SECONDS_PER_SUCCESS).collect()
}

/// The samplers that are tried where the list is unknown too.
fn samplers(evidence: &Evidence) -> Vec<(Samplers, f64)> {
    let (commonest, favourites) = (Seeds::Favourites(2), Seeds::Favourites(FAVOURITES.len()));
    let global = |seeds, from, to| Samplers::Global { seeds, from, to };
    let mut samplers = vec![
        (Samplers::Own(commonest), 0.35),
        (Samplers::Own(favourites), 0.15),
        (Samplers::Own(Seeds::BuiltIn), 0.03),
        (Samplers::Own(Seeds::Range { start: 0, count: 160 }), 0.05),
        (Samplers::Own(Seeds::Range { start: 160, count: 10_000 }), 0.02),
        (global(commonest, 0, 8), 0.08),
        (global(favourites, 0, 8), 0.05),
        (global(commonest, 8, 1 << 12), 0.02),
    ];
    samplers
        .extend(evidence.hinted_seeds.iter().take(MAX_LEADS).flat_map(|&seed| with_seed(seed as u32, 1.0)));
    for order in evidence.earlier.iter().take(MAX_LEADS) {
        let Shuffle::Torch(torch) = order.shuffle else { continue };
        samplers.push(match torch.origin {
            Origin::Global { seed, at } => {
                (global(Seeds::Range { start: seed, count: 1 }, at, at.saturating_add(32)), 0.3)
            }
            _ => (Samplers::Own(Seeds::Range { start: torch.seed, count: 3 }), 0.3),
        });
    }
    samplers
}

fn with_seed(seed: u32, chance: f64) -> [(Samplers, f64); 2] {
    let seeds = Seeds::Range { start: seed, count: 1 };
    [(Samplers::Own(seeds), chance), (Samplers::Global { seeds, from: 0, to: 8 }, chance / 2.0)]
}

/// What the sampler may draw from, each with its probability.
fn subsets(evidence: &Evidence, n: u32, splits: &[(Subset, f64)]) -> Vec<(Option<Subset>, f64)> {
    let mut odds = vec![(None, 1.0)];
    odds.extend(splits.iter().map(|&(subset, odds)| (Some(subset), odds.min(1e30))));
    odds.extend(evidence.earlier.first().and_then(|order| order.subset).map(|subset| (Some(subset), 3.0)));
    // A list that was shuffled once holds every file, so no open speaks for it.
    let hinted = evidence.hinted_seeds.iter().take(MAX_LEADS).map(|&seed| (seed, 0.05));
    for (seed, chance) in [(42, 0.02), (0, 0.005)].into_iter().chain(hinted) {
        let whole = |library| Subset::front(Shuffle::Classic(Classic::first(library, seed)), n);
        odds.extend(Library::ALL.map(|library| (Some(whole(library)), chance)));
    }
    let total: f64 = odds.iter().map(|(_, odds)| odds).sum();
    // The list itself is never ruled out: an unsplit shuffle's first opens also keep to its own front.
    odds.into_iter()
        .map(|(subset, odds)| (subset, (odds / total).max(if subset.is_none() { 0.1 } else { 0.0 })))
        .collect()
}

fn dictionary(clues: &Clues) -> Vec<(Strategy, f64)> {
    let torch = |seeds, reach| Strategy::Seeds { seeds, origin: Origin::Chosen, reach };
    let range = |start, count: u32| Seeds::Range { start, count: count.into() };
    let favourites = Seeds::Favourites(FAVOURITES.len());
    let mut strategies = vec![
        (torch(favourites, Reach::WIDE), 0.2),
        (torch(Seeds::BuiltIn, Reach::WIDE), 0.1),
        (torch(Seeds::Resumed(MAX_EPOCHS), Reach::WIDE), 0.05),
        (torch(range(0, SMALL_SEEDS), Reach::Anchored), 0.02),
        (torch(range(0, SMALL_SEEDS), Reach::WIDE), 0.005),
        (torch(range(ULTRALYTICS_BASE, SMALL_SEEDS), Reach::Anchored), 0.005),
        (torch(Seeds::Dates, Reach::Anchored), 0.002),
        (torch(Seeds::Dates, Reach::WIDE), 0.001),
        (torch(range(SMALL_SEEDS, 100 * SMALL_SEEDS), Reach::Anchored), 0.003),
    ];
    for (family, chance) in families(clues) {
        let tiers = [
            (Seeds::Favourites(2), 0.6),
            (favourites, 0.2),
            (range(0, 160), 0.15),
            (range(160, 10_000), 0.05),
        ];
        strategies.extend(tiers.map(|(seeds, share)| (Strategy::Shuffles { seeds, family }, chance * share)));
    }
    strategies.extend(later(Torch::chosen(ULTRALYTICS_BASE, 0), 0.02));
    for (rank, &seed) in FAVOURITES.iter().enumerate() {
        strategies.extend(later(Torch::chosen(seed, 0), 0.02 * share_of_favourite(rank)));
    }
    strategies
}

/// The families that cost a whole shuffle for each seed.
fn families(clues: &Clues) -> Vec<(Family, f64)> {
    let mut families = vec![(Family::Torch, 0.03), (Family::TorchPrefix, 0.02)];
    families.extend(Library::ALL.map(|library| (Family::Classic(library), 0.02)));
    // Lists of shards are short.
    families.push((Family::Shards, 0.02 * (2_000.0 / f64::from(clues.n.max(1))).min(1.0)));
    families
}

/// The searches for a plain `shuffle=True`.
fn beyond_dictionary(evidence: &Evidence, clues: &Clues) -> Vec<(Strategy, f64)> {
    let was_unseeded = matches!(
        evidence.earlier.first(),
        Some(Order { shuffle: Shuffle::Torch(Torch { origin: Origin::Recovered, .. }), .. })
    );
    let (seeded, unseeded) = if was_unseeded { (GLOBAL_SEED / 10.0, 0.9) } else { (GLOBAL_SEED, NO_SEED) };
    let mut strategies = vec![(
        Strategy::Seeds { seeds: Seeds::ALL, origin: Origin::Recovered, reach: Reach::Anchored },
        unseeded,
    )];
    for (rank, &seed) in FAVOURITES.iter().enumerate() {
        strategies.extend(global(seed, 0, seeded * share_of_favourite(rank)));
    }
    for seed in (0..SMALL_GLOBAL_SEEDS).filter(|seed| !FAVOURITES.contains(seed)) {
        strategies.extend(global(seed, 0, seeded * share_of_favourite(2 * FAVOURITES.len())));
    }
    let pairs = deal::guesses(clues, evidence.batch_size).into_iter();
    strategies
        .extend(pairs.map(|(first, lagged, chance)| (Strategy::Pair { first, lagged }, unseeded * chance)));
    strategies
}

/// A hint does not say whose seed it is.
fn hinted(seed: u32, clues: &Clues) -> Vec<(Strategy, f64)> {
    let from = |start, count| Seeds::Range { start, count };
    let torch = |seeds| (Strategy::Seeds { seeds, origin: Origin::Chosen, reach: Reach::WIDE }, 0.5);
    let mut strategies =
        vec![torch(from(seed, MAX_EPOCHS.into())), torch(from(ULTRALYTICS_BASE.wrapping_add(seed), 1))];
    for (family, chance) in families(clues) {
        strategies.push((Strategy::Shuffles { seeds: from(seed, 1), family }, 5.0 * chance));
        strategies.push((Strategy::Shuffles { seeds: from(seed, MAX_EPOCHS.into()), family }, chance));
    }
    strategies.extend(later(Torch::chosen(seed, 0), 0.1));
    strategies.extend(global(seed, 0, 1.0));
    strategies
}

/// Where the same job may be some epochs on, and where a rerun of it begins.
fn neighbours(order: &Order) -> Vec<(Strategy, f64)> {
    let around =
        |seed: u32| Seeds::Range { start: seed.saturating_sub(MAX_EPOCHS), count: 2 * u64::from(MAX_EPOCHS) };
    let shuffles = |seed: u64, family| vec![(Strategy::Shuffles { seeds: around(seed as u32), family }, 0.3)];
    let torch = match order.shuffle {
        Shuffle::Torch(torch) => torch,
        Shuffle::Classic(classic) => return shuffles(classic.seed, Family::Classic(classic.library)),
        Shuffle::Shards(shards) => return shuffles(shards.seed, Family::Shards),
    };
    let mut strategies = later(torch, 0.3).to_vec();
    if let Origin::Global { seed, at } = torch.origin {
        strategies.extend(global(seed, at.saturating_sub(8 * u64::from(MAX_EPOCHS)), 1.0));
        strategies.push((Strategy::Global { seed, from: 0, to: at, reach: Reach::Anchored }, 0.2));
    } else {
        strategies.push((
            Strategy::Seeds { seeds: around(torch.seed), origin: torch.origin, reach: Reach::WIDE },
            0.3,
        ));
    }
    strategies
}

fn later(from: Torch, chance: f64) -> [(Strategy, f64); 2] {
    // An epoch makes two shuffles.
    [(8, 0.7), (2 * MAX_EPOCHS, 0.3)]
        .map(|(shuffles, share)| (Strategy::Later { from, shuffles: shuffles.into() }, chance * share))
}

/// The stream of `seed` from output `start` on, the shallowest stretch first.
fn global(seed: u32, start: u64, chance: f64) -> Vec<(Strategy, f64)> {
    let stretch = |from: u64, to: u64, reach| Strategy::Global {
        seed,
        from: start.saturating_add(from),
        to: start.saturating_add(to),
        reach,
    };
    // For a node without the first rank.
    let mut strategies = vec![(stretch(0, 1 << 12, Reach::WIDE), chance * 0.01)];
    let mut from = 0;
    for (to, share) in STREAM_DEPTHS {
        strategies.push((stretch(from, to, Reach::Anchored), chance * share));
        from = to;
    }
    strategies
}

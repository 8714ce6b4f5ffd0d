//! Traces of the real loaders, replayed through the predictor with a cold cache a tenth the size of the data.
//!
//! `record` makes the traces from the jobs in `jobs/`. With `--nocapture` each test prints the figures of its
//! loader.

use std::path::Path;
use std::time::Duration;

use foreread_predictor::Event;
use foreread_proto::trace::Record;
use foreread_sim::{CacheSize, Nas, Policy, Run, Scenario, Stream, Timing, replay};

/// Far above what such a cache serves without the order.
const PREDICTED: [f64; 2] = [0.95, 0.95];

const STEP: Duration = Duration::from_millis(32);

/// The pace is given, so that the load on the recording machine does not count.
fn scenario(name: &str, step: Duration) -> Scenario {
    let trace = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/loaders/traces/{name}.trace"));
    let timing =
        Timing { batch_size: Some(8), step: Some(step), sample_time: Some(step / 32), ..Timing::default() };
    let mut scenario = Scenario::load(&trace, &timing).unwrap();
    scenario.setup.nas = Nas::default();
    scenario.setup.settings.disk_bytes = CacheSize::Share(0.1).bytes(&scenario.job);
    scenario.setup.explain_every = Some(Duration::ZERO);
    scenario
}

/// The share of opens that hit, in the first epoch and in the rest.
fn hit_rates(run: &Run) -> [f64; 2] {
    [&run.epochs[..1], &run.epochs[1..]].map(|epochs| {
        let hits: f64 = epochs.iter().map(|epoch| epoch.hit_rate * epoch.opens as f64).sum();
        hits / epochs.iter().map(|epoch| epoch.opens as f64).sum::<f64>()
    })
}

fn first_said(stream: &Stream, words: &str) -> Option<f64> {
    stream.history.iter().find(|(_, sentence)| sentence.contains(words)).map(|&(at, _)| at)
}

fn assert_predicted(name: &str, step: Duration, words: &str, most_opens: usize, least_hits: [f64; 2]) {
    let Scenario { job, setup, .. } = scenario(name, step);
    let mut opened = Vec::new();
    let mut note_open = |at: Duration, record: &Record| {
        opened.extend(matches!(record, Record::Event(Event::Open { .. })).then_some(at.as_secs_f64()));
    };
    let run = replay(&job, Policy::Foreread, &setup, Some(&mut note_open));
    let sentences: Vec<&str> = run.streams.iter().map(|stream| stream.sentence.as_str()).collect();
    let said = run.streams.iter().find_map(|stream| Some((stream, first_said(stream, words)?)));
    let (stream, said_at) = said.unwrap_or_else(|| panic!("never said {words:?}, but {sentences:?}"));

    // A scan of the labels locks on before training does.
    let start = run.epochs[0].start_seconds;
    let locked_at = stream.locked_at_seconds.filter(|&at| at >= start).unwrap_or(said_at);
    opened.retain(|at| (start..=locked_at).contains(at));
    let hits = hit_rates(&run);
    println!(
        "{name}: locked on after {} opens and {:.2} s; hits {:.1}%, then {:.1}%",
        opened.len(),
        locked_at - opened.first().unwrap_or(&locked_at),
        100.0 * hits[0],
        100.0 * hits[1],
    );
    assert!(opened.len() <= most_opens, "locked on late: {sentences:?}");
    assert!(hits[0] >= least_hits[0] && hits[1] >= least_hits[1], "too few hits: {sentences:?}");
}

/// Nothing locks on, and the fallback still beats LRU.
fn assert_falls_back(name: &str) {
    // Searches really run for as long as the job lasts, so it is made short.
    let mut scenario = scenario(name, Duration::from_millis(8));
    (scenario.setup.nas.round_trip, scenario.setup.search_cores) = (Duration::from_micros(500), 1);
    let run = scenario.run(Policy::Foreread);
    let (hits, lru) = (hit_rates(&run), hit_rates(&scenario.run(Policy::Lru)));
    println!(
        "{name}: hits {:.1}%, then {:.1}%; LRU {:.1}%",
        100.0 * hits[0],
        100.0 * hits[1],
        100.0 * lru[1]
    );
    assert!(!run.streams.is_empty() && run.streams.iter().all(|stream| stream.locked_at_seconds.is_none()));
    assert!(hits[1] >= lru[1]);
}

/// Each job, what `status` must say of it, the most opens before it does, and the least hit rates.
macro_rules! predicted {
    ($($name:ident: $words:literal, $most_opens:literal, $least_hits:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_predicted(stringify!($name), STEP, $words, $most_opens, $least_hits);
        }
    )*};
}

predicted! {
    torch_shuffle: "1,201 files; torch shuffle, global seed 42", 32, PREDICTED;
    torch_after_resnet: "torch shuffle, global seed 42", 320, [0.75, 0.95];
    torch_no_workers: "torch shuffle, global seed 1234", 32, PREDICTED;
    torch_generator: "torch shuffle, generator seed 2718", 32, PREDICTED;
    torch_peek_and_cut: "torch shuffle, global seed 0", 32, [0.7, 0.95];
    torch_distributed: "torch shuffle, seed 0 + epoch; ranks 2, 3 of 4", 32, PREDICTED;
    torch_hidden_pids: "torch shuffle, seed 0 + epoch; ranks 2, 3 of 4", 32, PREDICTED;
    torch_resumed: "torch shuffle, seed 3464 + epoch", 32, PREDICTED;
    torch_random_split: "global seed 42, over a random_split of 961 with seed 42", 64, [0.95, 0.9];
    torch_replacement: "torch sampling with replacement, global seed 7", 48, PREDICTED;
    torch_subset_sampler: "torch shuffle, generator seed 1", 32, PREDICTED;
    torch_opencv_and_masks: "listing order, 1,200 files; torch shuffle, global seed 123", 96, PREDICTED;
    torch_coco: "instances.json images by id, 1,200 files; torch shuffle, global seed 0", 32, PREDICTED;
    torch_two_jobs: "one of 2 orders in use", 64, PREDICTED;
    ultralytics_train: "1,000 files; Ultralytics shuffle, seed 0", 96, PREDICTED;
    // One open in eight is mixup's.
    ultralytics_mixup: "1,000 files; Ultralytics shuffle, seed 0", 64, [0.85, 0.85];
    ultralytics_bad_labels: "997 files; Ultralytics shuffle, seed 0", 64, PREDICTED;
    ultralytics_ddp: "1,000 files; torch shuffle, seed 0", 64, PREDICTED;
    transformers_trainer: "torch shuffle, seed 42 + epoch", 32, PREDICTED;
    transformers_resumed: "torch shuffle, seed 43 + epoch", 32, PREDICTED;
    accelerate: "torch shuffle, global seed 42", 32, PREDICTED;
    accelerate_two_ranks: "torch shuffle, global seed 42", 32, PREDICTED;
    datasets_shuffle: "numpy default_rng or datasets shuffle, seed 42", 32, PREDICTED;
    lightning: "1,201 files; torch shuffle, global seed 1337", 32, PREDICTED;
    lightning_ddp: "1,201 files; torch shuffle, seed 1337 + epoch", 32, PREDICTED;
    mmengine: "torch shuffle, seed 2024 + epoch", 32, PREDICTED;
    mmengine_infinite: "torch shuffle, generator seed 2024", 32, PREDICTED;
    timm: "natural order, 1,201 files; torch shuffle, global seed 42", 32, PREDICTED;
    python_threads: "Python shuffle, seed 42", 32, PREDICTED;
    numpy_random_state: "listing order, 1,200 files; numpy or pandas shuffle, seed 0", 32, PREDICTED;
    numpy_default_rng: "numpy default_rng or datasets shuffle, seed 100 + epoch", 32, PREDICTED;
    pandas_sample: "train.csv row order, 1,200 files; numpy or pandas shuffle, seed 42", 32, PREDICTED;
}

/// Each of its files holds many samples, so they are opened at a slower pace.
#[test]
fn webdataset() {
    assert_predicted("webdataset", 10 * STEP, "200 files; WebDataset shard shuffle, seed 42", 16, PREDICTED);
}

#[test]
fn torch_weighted() {
    assert_falls_back("torch_weighted");
}

/// Its epochs end long before a sweep does.
#[test]
fn torch_unseeded() {
    assert_falls_back("torch_unseeded");
}

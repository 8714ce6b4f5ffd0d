//! Jobs whose own list the mount never saw: filtered, split, private, or read in an earlier run.

use std::time::Duration;

use foreread_predictor::order::Order;
use foreread_predictor::{FileId, Learned};

use crate::loader::{Loader, Pids, Random, in_order, torch};
use crate::mount::{Counts, Mount};
use crate::{assert_misses, assert_says};

const ROWS: usize = 6000;
const SEARCH: Duration = Duration::from_secs(1);

fn name(row: usize) -> String {
    format!("images/{:05}.jpg", row * 7 % ROWS)
}

/// A mount with a cache of a tenth, and the files in the order of a manifest that it has yet to see.
fn site(learned: &[Learned]) -> (Mount, Vec<FileId>) {
    let mut mount = Mount::new(600, 600);
    mount.max_search = SEARCH;
    learned.iter().for_each(|record| mount.engine.restore_learned(record));
    let files = (0..ROWS).map(|row| mount.create(&format!("set/{}", name(row)))).collect();
    (mount, files)
}

fn read_manifest(mount: &mut Mount, rows: impl Iterator<Item = usize>) {
    let text: String = rows.map(|row| name(row) + "\n").collect();
    let file = mount.write("set/train.csv", format!("path\n{text}"));
    mount.open(1, file);
    mount.take_counts();
}

fn with_manifest() -> (Mount, Vec<FileId>) {
    let (mut mount, files) = site(&[]);
    read_manifest(&mut mount, 0..ROWS);
    (mount, files)
}

fn kept(files: &[FileId], percent: usize) -> Vec<FileId> {
    let mut random = Random(7);
    files.iter().copied().filter(|_| random.below(100) < percent).collect()
}

/// Runs an epoch for each limit on the share of misses, with `seed` + epoch.
#[track_caller]
fn train(mount: &mut Mount, mut loader: Loader, list: &[FileId], seed: u64, limits: &[f64]) -> Vec<Counts> {
    let run = |(seed, &limit)| {
        // Searches that cannot succeed would only make the test longer.
        mount.max_search = if limit < 1.0 { SEARCH } else { Duration::ZERO };
        mount.read(&loader.epoch(&torch(list, seed)))
    };
    let epochs: Vec<Counts> = (seed..).zip(limits).map(run).collect();
    let figures =
        |counts: &Counts| (counts.missed(), counts.fetches as f64 / counts.opens as f64, counts.searched);
    let figures: Vec<_> = epochs.iter().map(figures).collect();
    println!("{} files; missed, fetched, searched: {figures:.3?}", list.len());
    let is_within = epochs.iter().zip(limits).all(|(counts, &limit)| counts.missed() <= limit);
    assert!(is_within, "{figures:.3?}\n{}", mount.sentences());
    epochs
}

#[test]
fn a_filtered_list_is_learned_as_it_is_read() {
    for (percent, missed) in [(99, [0.04, 0.01]), (95, [0.12, 0.01]), (70, [0.45, 0.02]), (20, [0.99, 0.1])] {
        let (mut mount, files) = with_manifest();
        let epochs = train(&mut mount, Loader::default(), &kept(&files, percent), 42, &missed);
        assert_says(&mount, "taken from train.csv row order");
        assert!(epochs[1].fetches <= epochs[1].opens, "{epochs:?}");
    }
}

#[test]
fn a_slice_and_repeated_rows_are_known_at_once() {
    let (mut mount, files) = with_manifest();
    train(&mut mount, Loader { batch_size: 4, ..Loader::default() }, &files[700..4321], 0, &[0.04, 0.01]);
    let (mut mount, files) = with_manifest();
    let repeated: Vec<FileId> = files.iter().flat_map(|&file| [file; 2]).collect();
    train(&mut mount, Loader::default(), &repeated, 0, &[0.04]);
}

#[test]
fn a_filtered_list_is_followed_by_ranks_and_without_pids() {
    let (mut mount, files) = with_manifest();
    let loader = Loader { world: 4, ranks: vec![2, 3], workers: 2, ..Loader::default() };
    train(&mut mount, loader, &kept(&files, 95), 1234, &[0.35, 0.15]);
    let (mut mount, files) = with_manifest();
    train(&mut mount, Loader { pids: Pids::Hidden, ..Loader::default() }, &kept(&files, 70), 0, &[1.0, 0.04]);
    assert_says(&mount, "unread");
}

#[test]
fn a_filtered_list_is_followed_when_the_next_shuffle_is_not_the_one_foreseen() {
    let (mut mount, files) = with_manifest();
    let (list, mut loader) = (kept(&files, 90), Loader { pids: Pids::Persistent, ..Loader::default() });
    for epoch in 0..3 {
        let order = Order::torch(42, 2 + epoch * 2 * (list.len() as u64 - 1));
        let counts = mount.read(&loader.epoch(&in_order(&list, &order)));
        assert_misses(&mount, counts, [1800, 150, 60][epoch as usize]);
    }
}

#[test]
fn a_split_may_have_any_size_and_be_filtered() {
    for (part, pids) in
        [(0..4321, Pids::Persistent), (1234..ROWS, Pids::Persistent), (1200..ROWS, Pids::Hidden)]
    {
        let (mut mount, files) = with_manifest();
        train(&mut mount, Loader { pids, ..Loader::default() }, &torch(&files, 42)[part], 0, &[0.05, 0.01]);
        assert_says(&mount, "random_split");
    }
    let (mut mount, files) = with_manifest();
    train(&mut mount, Loader::default(), &kept(&torch(&files, 42)[..4800], 95), 0, &[0.3, 0.02]);
}

#[test]
fn a_private_list_is_learned_from_its_first_epoch() {
    let loaders = [
        Loader::default(),
        Loader { pids: Pids::Persistent, batch_size: 24, workers: 3, ..Loader::default() },
        Loader { world: 2, ranks: vec![0, 1], workers: 2, ..Loader::default() },
    ];
    for loader in loaders {
        let (mut mount, files) = site(&[]);
        train(&mut mount, loader, &Random(3).shuffled(&files)[..4001], 42, &[1.0, 0.04, 0.01]);
        assert_says(&mount, "a list learned from an epoch, 4,001 files");
    }
}

#[test]
fn a_private_list_is_learned_despite_validation_and_a_dropped_batch() {
    let (mut mount, files) = site(&[]);
    let (files, mut loader) = (Random(3).shuffled(&files), Loader::default());
    let (training, held_out) = files.split_at(4010);
    for epoch in 0..3 {
        mount.max_search = if epoch == 0 { Duration::ZERO } else { SEARCH };
        let counts = mount.read(&loader.epoch(&torch(training, epoch)[..4000]));
        assert_misses(&mount, counts, [4000, 250, 80][epoch as usize]);
        mount.max_search = Duration::ZERO;
        mount.read(&loader.epoch(&held_out[..800]));
    }
}

#[test]
fn a_list_is_remembered_for_a_run_that_does_not_read_it() {
    let (mut first, files) = with_manifest();
    train(&mut first, Loader::default(), &files, 42, &[0.03]);
    let learned = first.engine.take_learned(true);
    let (mut mount, files) = site(&learned);
    train(&mut mount, Loader::default(), &files, 42, &[0.03]);
    assert_says(&mount, "train.csv row order as in an earlier run");

    // A new manifest goes before the memory of the old, and takes its place.
    let (mut mount, files) = site(&learned);
    read_manifest(&mut mount, (0..ROWS).rev());
    let reversed: Vec<FileId> = files.into_iter().rev().collect();
    train(&mut mount, Loader::default(), &reversed, 42, &[0.03]);
    let (mut mount, _) = site(&[learned.clone(), mount.engine.take_learned(true)].concat());
    train(&mut mount, Loader::default(), &reversed, 42, &[0.03]);

    let mut mount = Mount::new(600, 600);
    learned.iter().for_each(|record| mount.engine.restore_learned(record));
    let fewer: Vec<FileId> = (1..ROWS).map(|row| mount.create(&format!("set/{}", name(row)))).collect();
    mount.read(&Loader::default().epoch(&torch(&fewer, 42)[..200]));
    assert!(!mount.sentences().contains("earlier run"), "{}", mount.sentences());
}

#[test]
fn a_list_that_was_learned_is_remembered() {
    let (mut mount, files) = with_manifest();
    let list = kept(&files, 70);
    train(&mut mount, Loader::default(), &list, 0, &[0.6]);
    let (mut mount, _) = site(&mount.engine.take_learned(true));
    read_manifest(&mut mount, 0..ROWS);
    train(&mut mount, Loader::default(), &list, 0, &[0.04]);
}

#[test]
fn a_stored_list_of_format_1_is_still_read() {
    let mut mount = Mount::new(10, 10);
    let files: Vec<FileId> = [3, 1, 4, 0, 5, 9, 2, 6].map(|i| mount.create(&format!("d/{i}.png"))).into();
    let manifest = mount.write("l.txt", [3, 1, 4, 0, 5, 9, 2, 6].map(|i| format!("d/{i}.png\n")).concat());
    mount.pace = Duration::from_millis(50);
    mount.open(1, manifest);
    files.iter().for_each(|&file| _ = mount.open(1, file));
    let prints = [
        223, 54, 7, 86, 97, 218, 4, 7, 143, 171, 144, 241, 183, 96, 130, 166, 122, 184, 93, 221, 169, 116,
        46, 51, 79, 128, 191, 141, 93, 77, 34, 33,
    ];
    let mut value = b"\x01\x0fl.txt row order\x01\x01d\x08".to_vec();
    prints.chunks(4).for_each(|print| value.extend([&[1], print].concat()));
    let stored = [Learned { key: b"l\0d".into(), value }];
    assert_eq!(mount.engine.take_learned(true), stored);

    let mut mount = Mount::new(10, 10);
    mount.engine.restore_learned(&stored[0]);
    mount.pace = Duration::from_millis(50);
    let files = [3, 1, 4, 0, 5, 9, 2, 6].map(|i| mount.create(&format!("d/{i}.png")));
    files.iter().for_each(|&file| _ = mount.open(1, file));
    assert_says(&mount, "as in an earlier run, 8 files; read in that order");
}

#[test]
fn the_fallback_keeps_to_the_files_that_the_job_reads() {
    for has_manifest in [true, false] {
        let (mount, files) = if has_manifest { with_manifest() } else { site(&[]) };
        let (mut mount, mut loader) = (mount.without_searches(), Loader::default());
        let list = kept(&files, 70);
        mount.read(&loader.epoch(&Random(0).shuffled(&list)));
        for epoch in 1..3 {
            let counts = mount.read(&loader.epoch(&Random(epoch).shuffled(&list)));
            // In theory 58% miss.
            assert!(counts.missed() < 0.66 && counts.fetches < counts.opens, "{counts:?}");
        }
    }
}

#[test]
fn searches_that_fail_are_given_less_time_in_each_epoch() {
    let (mut mount, files) = with_manifest();
    let mut loader = Loader::default();
    mount.max_search = Duration::MAX;
    let searched = [0, 1, 2].map(|epoch| mount.read(&loader.epoch(&Random(epoch).shuffled(&files))).searched);
    let is_within =
        searched.iter().zip([4200, 1300, 500]).all(|(searched, most)| searched.as_millis() < most);
    assert!(is_within, "{searched:?}");
    assert_says(&mount, "no known order fits");
}

#[test]
fn a_small_model_and_a_nas_s_litter_leave_a_common_seed_quick_to_find() {
    let mut mount = Mount::new(600, 600);
    mount.max_search = 3 * SEARCH;
    for i in 0..1000 {
        mount.create(&format!("train/c{:03}/@eaDir/{i}.jpg/SYNOFILE_THUMB_M.jpg", i % 10));
        mount.create(&format!("train/c{:03}/._{i}.jpg", i % 10));
    }
    let files = mount.image_folder("train", 6000, 10);
    // Output 200,002 of the global generator after `torch.manual_seed(3407)`.
    let order = torch(&files, 501_895_452);
    mount.pace = Duration::from_millis(4);
    let counts = mount.read(&Loader { pids: Pids::Persistent, ..Loader::default() }.epoch(&order));
    assert_says(&mount, "global seed 3407");
    // One second on two cores.
    assert!(counts.searched < Duration::from_secs(2), "{counts:?}");
}

#[test]
fn small_models_are_tried_under_several_seeds_before_large_ones() {
    let mut mount = Mount::new(1200, 1200);
    mount.max_search = 5 * SEARCH;
    let files = mount.image_folder("train", 12_000, 10);
    // Output 1,199,885 after `torch.manual_seed(3407)`, which follows the model of PyTorch's MNIST example.
    let order = torch(&files, 3_853_403_452);
    mount.pace = Duration::from_millis(4);
    let counts = mount.read(&Loader::default().epoch(&order));
    assert_says(&mount, "global seed 3407");
    assert!(counts.searched < 4 * SEARCH, "{counts:?}");
}

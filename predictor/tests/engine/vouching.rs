//! Which files the plan vouches for as a dataset's, so that their opens need not ask the source.

use std::time::Duration;

use foreread_predictor::{FileId, Hint};

use crate::loader::{Loader, Random, torch};
use crate::mount::Mount;

const FILES: usize = 2000;

fn site(extension: &str, on_disk: u64) -> (Mount, Vec<FileId>) {
    let mut mount = Mount::new(on_disk, 400).with_ttl(Duration::from_secs(60));
    let files = (0..FILES).map(|i| mount.create(&format!("set/{i:05}{extension}"))).collect();
    mount.walk("set");
    (mount, files)
}

#[test]
fn a_checkpoint_is_fetched_but_never_vouched_for() {
    for (extension, on_disk) in [(".distcp", 4000), (".pt", 200), ("", 4000), (".json", 200)] {
        let (mut mount, shards) = site(extension, on_disk);
        let by_one_thread: Vec<_> = shards.iter().map(|&shard| (7, shard)).collect();
        let by_a_pool = Loader { batch_size: 1, workers: 8, ..Loader::default() }.epoch(&shards);
        let by_ranks = Loader { batch_size: FILES / 4, first_pid: 200, ..Loader::default() }.epoch(&shards);
        for opens in [&by_one_thread, &by_a_pool, &by_ranks, &by_one_thread] {
            mount.read(opens);
            assert_eq!(mount.vouched.len(), 0, "{extension}: {}", mount.sentences());
        }
        assert!(mount.prefetched.len() > FILES / 2);
    }
}

#[test]
fn pictures_are_vouched_for_in_any_order() {
    for is_scan in [true, false] {
        let (mount, files) = site(".png", 4000);
        let (mut mount, mut loader) = (mount.without_searches(), Loader::default());
        let mut epoch =
            |seed| loader.epoch(&if is_scan { files.clone() } else { Random(seed).shuffled(&files) });
        assert_eq!(mount.read(&epoch(0)).unvouched, 0);
        // This includes the files that readers fetched for themselves.
        assert_eq!(mount.read(&epoch(1)).unvouched, 0);
    }
}

#[test]
fn pictures_are_vouched_for_in_a_scan_that_follows_one_of_their_captions() {
    let (mut mount, captions) = site(".txt", 8000);
    let pictures: Vec<_> = (0..FILES).map(|i| mount.create(&format!("set/{i:05}.jpg"))).collect();
    mount.walk("set");
    let scan = |files: &[FileId]| files.iter().map(|&file| (7, file)).collect::<Vec<_>>();
    mount.read(&scan(&captions));
    assert_eq!(mount.vouched.len(), 0);
    let counts = mount.read(&scan(&pictures));
    assert!(counts.unvouched <= 20, "{counts:?} {}", mount.sentences());
}

#[test]
fn arrays_are_vouched_for_once_a_seed_explains_their_order() {
    for on_disk in [200, 4000] {
        let (mut mount, files) = site(".npy", on_disk);
        let counts = mount.read(&Loader::default().epoch(&torch(&files, 0)));
        assert!(counts.unvouched <= 150 && counts.misses <= 50, "{counts:?}");
    }
}

#[test]
fn arrays_are_vouched_for_once_they_come_in_a_new_order() {
    let (mount, files) = site(".pt", 4000);
    let (mut mount, mut loader) = (mount.without_searches(), Loader::default());
    mount.read(&loader.epoch(&Random(0).shuffled(&files)));
    assert_eq!(mount.vouched.len(), 0);
    mount.read(&loader.epoch(&Random(1).shuffled(&files)));
    let counts = mount.read(&loader.epoch(&Random(2).shuffled(&files)));
    assert!(counts.unvouched <= 20, "{counts:?}");
}

#[test]
fn a_hint_vouches_for_its_own_files_alone() {
    for hint in [Hint::Order as fn(_) -> _, Hint::List] {
        let (mut mount, files) = site(".pt", 4000);
        let (hinted, others) = files.split_at(FILES / 2);
        mount.hint(hint(hinted.to_vec()));
        mount.wait(Duration::from_secs(1));
        assert_eq!(mount.read(&Loader::default().epoch(hinted)).unvouched, 0);
        mount.read(&Loader::default().epoch(others));
        assert!(others.iter().all(|file| !mount.vouched.contains(file)));
    }
}

#[test]
fn a_label_is_vouched_for_with_its_picture() {
    let (mut mount, pictures) = site(".jpg", 1000);
    let labels: Vec<_> = (0..FILES).map(|i| mount.create(&format!("labels/{i:05}.txt"))).collect();
    let opens: Vec<_> = pictures.iter().zip(&labels).flat_map(|(&a, &b)| [(7, a), (7, b)]).collect();
    mount.read(&opens[..2000]);
    let counts = mount.read(&opens[2000..]);
    assert!(counts.unvouched == 0 && counts.misses == 0, "{counts:?}");
}

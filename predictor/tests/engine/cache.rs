//! What is kept, what is checked, and how jobs share the room.

use std::time::Duration;

use foreread_predictor::{Reader, Served, Settings, Tier, UserId};

use crate::assert_misses;
use crate::loader::{Loader, Pids, Random, together, torch};
use crate::mount::Mount;

#[test]
fn a_known_order_keeps_one_set_on_disk_and_passes_the_rest_through_ram() {
    let mut mount = Mount::new(1000, 400);
    let (files, mut loader) = (mount.image_folder("train", 10_000, 10), Loader::default());
    mount.read(&loader.epoch(&torch(&files, 0)));
    for epoch in 1..3 {
        let counts = mount.read(&loader.epoch(&torch(&files, epoch)));
        assert!(counts.fetches <= 9100 && counts.disk_writes <= 100, "{counts:?}");
        assert!(counts.searched < Duration::from_millis(50), "{counts:?}");
    }
}

#[test]
fn imports_set_off_no_search_and_no_fetch_of_other_modules() {
    let mut mount = Mount::new(10_000, 400);
    let modules: Vec<_> = (0..3000).map(|i| mount.create(&format!("lib/p{}/m{i}.pyc", i % 30))).collect();
    let imports: Vec<_> = Random(0).shuffled(&modules).into_iter().take(500).map(|file| (1, file)).collect();
    let counts = mount.read(&imports);
    assert!(counts.fetches <= 500 && counts.searched.is_zero(), "{counts:?}");
}

#[test]
fn with_no_ram_the_lookahead_goes_to_disk() {
    let mut mount = Mount::new(1000, 0);
    let (files, mut loader) = (mount.image_folder("train", 10_000, 10), Loader::default());
    mount.read(&loader.epoch(&torch(&files, 0)));
    let counts = mount.read(&loader.epoch(&torch(&files, 1)));
    assert!(counts.fetches <= 9300 && counts.misses <= 50, "{counts:?}");
}

#[test]
fn an_unknown_order_holds_what_the_epoch_has_yet_to_read() {
    for pids in [Pids::NewEachEpoch, Pids::Persistent, Pids::Hidden] {
        let mut mount = Mount::new(2000, 50).without_searches();
        let (files, mut loader) =
            (mount.image_folder("train", 8000, 10), Loader { pids, ..Loader::default() });
        mount.read(&loader.epoch(&Random(0).shuffled(&files)));
        for epoch in 1..3 {
            let counts = mount.read(&loader.epoch(&Random(epoch).shuffled(&files)));
            // In theory 40% miss, and 6,000 are fetched.
            assert!(counts.missed() < 0.44 && counts.fetches < 6200, "{counts:?}");
        }
    }
}

#[test]
fn a_weighted_sampler_keeps_its_likeliest_files() {
    let mut mount = Mount::new(1000, 10).without_searches();
    let (files, mut loader, mut random) =
        (mount.image_folder("train", 5000, 10), Loader::default(), Random(1));
    let mut epoch = || -> Vec<_> {
        let mut draw = |i: usize| random.below(if i.is_multiple_of(2) { 200 } else { 5000 });
        (0..5000).map(|i| files[4999 - draw(i)]).collect()
    };
    mount.read(&loader.epoch(&epoch()));
    let counts = mount.read(&loader.epoch(&epoch()));
    assert!(counts.missed() < 0.47 && counts.fetches < 2500, "{counts:?}");
}

#[test]
fn held_files_are_checked_before_they_are_opened() {
    for is_known in [true, false] {
        let mut mount = Mount::new(5000, 400).with_ttl(Duration::from_secs(20));
        if !is_known {
            mount = mount.without_searches();
        }
        let (files, mut loader) = (mount.image_folder("train", 3000, 10), Loader::default());
        mount.pace = Duration::from_millis(10);
        mount.read(&loader.epoch(&torch(&files, 0)));
        let counts = mount.read(&loader.epoch(&torch(&files, 1)));
        assert!(counts.stale == 0 && counts.fetches == 0, "{counts:?}");
        assert!(counts.checks <= if is_known { 3100 } else { 7000 }, "{counts:?}");
        mount.wait(Duration::from_secs(1));
        mount.take_counts();
        mount.wait(Duration::from_secs(1000));
        assert_eq!(mount.take_counts().checks, 0);
    }
}

#[test]
fn a_large_job_leaves_another_its_half_of_the_disk() {
    let mut mount = Mount::new(2000, 400).without_searches();
    let (small, large) = (mount.image_folder("small", 900, 3), mount.image_folder("large", 12_000, 10));
    let by = |user: u32, files: &[_]| -> Vec<_> {
        files.iter().map(|&file| (Reader { thread: 10 + user, user: UserId(user) }, file)).collect()
    };
    by(0, &large[..3000]).into_iter().for_each(|(reader, file)| _ = mount.open_as(reader, file));
    for epoch in 0..4 {
        let rest = &large[3000 + 2000 * epoch..][..2000];
        let opens = together(&by(0, rest), &by(1, &Random(epoch as u64).shuffled(&small)));
        let served: Vec<_> =
            opens.into_iter().map(|(reader, file)| (reader, mount.open_as(reader, file))).collect();
        let missed =
            served.iter().filter(|(reader, served)| reader.user.0 == 1 && *served != Served::Hit).count();
        assert!(epoch == 0 || missed == 0, "{missed} in epoch {epoch}");
    }
}

#[test]
fn a_job_that_has_ended_gives_up_its_room() {
    let mut mount = Mount::new(2000, 400);
    let (old, new) = (mount.image_folder("old", 3000, 3), mount.image_folder("new", 1800, 3));
    let mut loader = Loader::default();
    mount.read(&loader.epoch(&torch(&old, 0)));
    mount.wait(Duration::from_secs(60));
    mount.read(&loader.epoch(&torch(&new, 0)));
    assert_eq!(mount.read(&loader.epoch(&torch(&new, 1))).fetches, 0);
}

#[test]
fn a_pinned_file_outlasts_a_job_and_a_smaller_budget() {
    let mut mount = Mount::new(500, 400);
    let (files, weights) = (mount.image_folder("train", 3000, 3), mount.create("weights.pt"));
    assert_eq!(
        mount.engine.place_on_disk(mount.now, weights, crate::mount::SIZE, true).tier,
        Some(Tier::Disk)
    );
    mount.held.insert(weights, (Tier::Disk, mount.now));
    mount.read(&Loader::default().epoch(&torch(&files, 0)));
    let (disk_bytes, memory_bytes) = (mount.settings.disk_bytes / 100, 0);
    mount.settings = Settings { disk_bytes, memory_bytes, ..mount.settings };
    mount.engine.configure(mount.settings.clone());
    mount.drain();
    assert!(mount.report().pinned_bytes > 0 && mount.held.contains_key(&weights));
}

#[test]
fn prefetch_backs_off_while_the_source_fails() {
    let mut mount = Mount::new(400, 400);
    let files = mount.image_folder("train", 9000, 3);
    let opens = Loader::default().epoch(&torch(&files, 0));
    mount.read(&opens[..1000]);
    mount.is_failing = true;
    mount.read(&opens[1000..1050]);
    let before = mount.prefetched.len();
    mount.read(&opens[1050..3000]);
    assert!(mount.prefetched.len() - before < 10);
    mount.is_failing = false;
    mount.read(&opens[3000..6000]);
    let counts = mount.read(&opens[6000..]);
    assert_misses(&mount, counts, 0);
}

#[test]
fn misses_do_not_flush_a_cache_of_a_few_files() {
    let mut mount = Mount::new(8, 0);
    let files = mount.image_folder("train", 40, 1);
    let mut loader = Loader { workers: 1, batch_size: 1, ..Loader::default() };
    // The third seed is not the one foreseen, so that epoch begins with misses.
    let epochs = [0, 1, 42].map(|seed| mount.read(&loader.epoch(&torch(&files, seed))));
    assert!(epochs[2].fetches + epochs[2].misses <= 38, "{epochs:?}");
}

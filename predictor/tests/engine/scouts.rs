//! Jobs whose scouts say what they will open.

use std::collections::BTreeMap;
use std::time::Duration;

use foreread_predictor::{Ending, Event, FileId, Forecast, Read, UserId};

use crate::loader::{Loader, Random, torch};
use crate::mount::Mount;
use crate::{assert_misses, assert_says};

fn site() -> (Mount, Vec<FileId>) {
    let mut mount = Mount::new(400, 400);
    let files = mount.image_folder("data/train", 5000, 10);
    (mount, files)
}

fn tell(mount: &mut Mount, user: u32, id: u64, files: &[FileId], end: Option<Ending>) {
    let reads = files.iter().copied().map(Read::whole).collect();
    let forecast = Box::new(Forecast { reads, spread: 128, end, ..Forecast::new(id) });
    mount.tell(Event::Forecast { user: UserId(user), forecast });
}

#[test]
fn a_scouted_job_starts_no_seed_search() {
    let (mut mount, files) = site();
    let mut loader = Loader::default();
    for epoch in 0..2 {
        let order = torch(&files, 0xDEAD_BEEF + epoch);
        let opens = loader.epoch(&order);
        // The workers are under way before the scout has named a file.
        tell(&mut mount, 0, epoch, &[], None);
        assert_eq!(mount.read(&opens[..200]).searched, Duration::ZERO);
        tell(&mut mount, 0, epoch, &order, Some(Ending::Complete));
        let counts = mount.read(&opens[200..]);
        assert_misses(&mount, counts, 20);
        assert_eq!(counts.searched, Duration::ZERO);
    }
    assert_says(&mount, "order from the scout; epoch 2,");
}

#[test]
fn a_sample_may_have_several_files() {
    let (mut mount, files) = site();
    let order = Random(1).shuffled(&files);
    let read = |(i, &file): (u64, _)| Read { sample: Some(i / 4), ..Read::whole(file) };
    let reads = (0..).zip(&order).map(read).collect();
    let forecast = Box::new(Forecast { reads, spread: 32, length: 1250, ..Forecast::new(1) });
    mount.tell(Event::Forecast { user: UserId(0), forecast });
    let counts = mount.read(&Loader::default().epoch(&order));
    assert!(counts.misses <= 10 && counts.unvouched == 0, "{counts:?}");
    assert_says(&mount, "5,000 files an epoch; order from the scout; epoch 1, 100%");
}

#[test]
fn samples_that_were_planned_before_their_companion_was_known_get_it_too() {
    let mut mount = Mount::new(400, 400);
    let images: Vec<_> = (0..2000).map(|i| mount.create(&format!("set/img/{i:05}.jpg"))).collect();
    let masks: Vec<_> = (0..2000).map(|i| mount.create(&format!("set/ann/{i:05}_mask.png"))).collect();
    mount.walk("set/img");
    let order = Random(1).shuffled(&images);
    tell(&mut mount, 0, 1, &order, Some(Ending::Complete));
    let mask = |image: FileId| masks[images.binary_search(&image).unwrap()];
    let opens: Vec<_> = order.iter().flat_map(|&image| [(7, image), (7, mask(image))]).collect();
    let counts = mount.read(&opens);
    assert_misses(&mount, counts, 20);
}

/// As when a dataset keeps most of its samples in RAM.
#[test]
fn most_samples_may_open_no_file() {
    let (mut mount, files) = site();
    let order = Random(1).shuffled(&files);
    let read = |(i, &file): (u64, _)| Read { sample: Some(20 * i), ..Read::whole(file) };
    let reads = (0..).zip(&order).map(read).collect();
    let forecast = Box::new(Forecast { reads, spread: 128, ..Forecast::new(1) });
    mount.tell(Event::Forecast { user: UserId(0), forecast });
    mount.pace = Duration::from_millis(20);
    let opens: Vec<_> = order[..500].iter().map(|&file| (7, file)).collect();
    let counts = mount.read(&opens);
    assert_misses(&mount, counts, 10);
    assert_says(&mount, "order from the scout");
}

/// As in a mosaic, whose shadows name the drawn files of each worker.
#[test]
fn files_that_workers_draw_are_not_taken_for_later_samples() {
    const DRAWS: usize = 3;
    for (batch_size, workers, hides_pids) in [(16, 2, false), (64, 2, false), (32, 6, false), (32, 4, true)] {
        let mut mount = Mount::new(400, 2000);
        let files = mount.image_folder("data/train", 10_000, 10);
        let (order, mut random) = (Random(1).shuffled(&files)[..3000].to_vec(), Random(2));
        let (mut opens, mut drawn) = (Vec::new(), BTreeMap::<u32, Vec<FileId>>::new());
        for (thread, file) in (Loader { batch_size, workers, ..Loader::default() }).epoch(&order) {
            let draws = [(); DRAWS].map(|()| files[random.below(files.len())]);
            let shown = if hides_pids { 0 } else { thread };
            opens.extend([file].into_iter().chain(draws).map(|file| (shown, file)));
            drawn.entry(thread).or_default().extend(draws);
        }
        let mut name = |id: u32, files: &[FileId], spread: usize| {
            let reads = files.iter().copied().map(Read::whole).collect();
            let forecast = Box::new(Forecast { reads, spread: spread as u32, ..Forecast::new(id.into()) });
            mount.tell(Event::Forecast { user: UserId(0), forecast });
        };
        name(1, &order, 2 * workers * batch_size);
        drawn.iter().for_each(|(&thread, files)| name(thread, files, DRAWS * batch_size));
        let counts = mount.read(&opens);
        assert_misses(&mount, counts, 240);
    }
}

#[test]
fn files_that_are_opened_again_and_again_count_once() {
    let (mut mount, files) = site();
    let order: Vec<_> = (0..15).flat_map(|round| Random(round).shuffled(&files[..200])).collect();
    let reads = order.iter().copied().map(Read::whole).collect();
    let forecast = Box::new(Forecast { reads, spread: 128, length: 3000, ..Forecast::new(1) });
    mount.tell(Event::Forecast { user: UserId(0), forecast });
    mount.read(&Loader::default().epoch(&order));
    assert_says(&mount, "3,000 opens an epoch; order from the scout; epoch 1,");
    assert_eq!(mount.engine.report(mount.now).streams[0].files, 200);
}

#[test]
fn the_search_takes_over_from_a_scout_that_is_wrong() {
    let (mut mount, files) = site();
    tell(&mut mount, 0, 1, &Random(1).shuffled(&files), None);
    let counts = mount.read(&Loader::default().epoch(&torch(&files, 0)));
    assert_misses(&mount, counts, 500);
    assert_says(&mount, "the scout was wrong");
    assert_says(&mount, "torch shuffle, seed 0");
}

#[test]
fn another_users_flood_of_orders_displaces_none() {
    let (mut mount, files) = site();
    let others = mount.image_folder("other", 200, 2);
    let order = Random(1).shuffled(&files);
    tell(&mut mount, 0, 1, &order, Some(Ending::Complete));
    (0..1000).for_each(|id| tell(&mut mount, 1, id, &others, None));
    tell(&mut mount, 1, 1, &[], Some(Ending::Crashed));
    let counts = mount.read(&Loader::default().epoch(&order));
    assert_misses(&mount, counts, 100);
    assert_says(&mount, "order from the scout");
}

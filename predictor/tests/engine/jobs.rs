//! What jobs do between and within their epochs.

use std::time::Duration;

use foreread_predictor::order::Order;
use foreread_predictor::{FileId, Hint, Learned};

use crate::loader::{Loader, Pids, Random, in_order, together, torch};
use crate::mount::Mount;
use crate::{assert_misses, assert_says};

const ALL_PIDS: [Pids; 3] = [Pids::NewEachEpoch, Pids::Persistent, Pids::Hidden];

fn site() -> (Mount, Vec<FileId>) {
    let mut mount = Mount::new(400, 400);
    let files = mount.image_folder("data/train", 5000, 10);
    (mount, files)
}

#[test]
fn status_explains_a_stream_and_each_epoch_is_logged() {
    let (mut mount, files) = site();
    let mut loader = Loader { world: 8, ranks: vec![2], ..Loader::default() };
    mount.read(&loader.epoch(&torch(&files, 0)));
    mount.read(&loader.epoch(&torch(&files, 1)));
    mount.read(&loader.epoch(&torch(&files, 2))[..250]);
    let order = "ImageFolder order, 5,000 files; torch shuffle, seed 0 + epoch; rank 2 of 8";
    assert_says(&mount, &format!("{order}; epoch 3, 4"));
    let epochs = mount.engine.take_finished_epochs();
    let summary: Vec<_> =
        epochs.iter().map(|(sentence, epoch)| (&**sentence, epoch.number, epoch.opens)).collect();
    assert_eq!(summary, [(order, 1, 625), (order, 2, 625)]);
}

#[test]
fn each_epoch_may_take_a_seed_that_cannot_be_foreseen() {
    for pids in ALL_PIDS {
        let (mut mount, files) = site();
        let mut loader = Loader { pids, ..Loader::default() };
        for seed in [977, 31, 5120] {
            let counts = mount.read(&loader.epoch(&torch(&files, seed)));
            assert_misses(&mount, counts, 200);
        }
        assert_says(&mount, "epoch 3,");
    }
}

#[test]
fn an_epoch_is_searched_afresh_after_one_that_nothing_explained() {
    for pids in ALL_PIDS {
        let (mount, files) = site();
        let (mut mount, mut loader) = (mount, Loader { pids, ..Loader::default() });
        mount.pace = Duration::from_micros(50);
        mount.read(&loader.epoch(&Random(1).shuffled(&files)));
        mount.pace = Duration::from_millis(1);
        let counts = mount.read(&loader.epoch(&torch(&files, 42)));
        assert_misses(&mount, counts, 200);
    }
}

#[test]
fn epochs_may_be_cut_short() {
    for pids in ALL_PIDS {
        let (mut mount, files) = site();
        let mut loader = Loader { pids, ..Loader::default() };
        for epoch in 0..4 {
            let counts = mount.read(&loader.epoch(&torch(&files[..], epoch)[..1600]));
            assert_misses(&mount, counts, if epoch < 2 { 150 } else { 5 });
            mount.wait(Duration::from_millis(200));
        }
        assert_says(&mount, "epoch 4,");
    }
}

#[test]
fn a_job_may_resume_in_the_middle_of_a_later_epoch() {
    let (mut mount, files) = site();
    mount.max_search = Duration::from_millis(1500);
    let mut loader = Loader::default();
    let counts = mount.read(&loader.epoch(&torch(&files, 42 + 3)[2400..]));
    assert_misses(&mount, counts, 400);
    let counts = mount.read(&loader.epoch(&torch(&files, 42 + 4)));
    assert_misses(&mount, counts, 5);
}

#[test]
fn a_job_may_peek_at_a_batch_first() {
    for pids in [Pids::NewEachEpoch, Pids::Hidden] {
        for peeked_seed in [7, 1234] {
            let (mut mount, files) = site();
            let mut loader = Loader { pids, ..Loader::default() };
            mount.open(if pids == Pids::Hidden { 0 } else { 1 }, files[0]);
            mount.read(&loader.epoch(&torch(&files, peeked_seed)[..144]));
            let counts = mount.read(&loader.epoch(&torch(&files, 7)));
            assert_misses(&mount, counts, 200);
        }
    }
}

#[test]
fn validation_runs_between_epochs() {
    for pids in ALL_PIDS {
        let (mut mount, files) = site();
        let held_out = mount.image_folder("data/val", 1500, 10);
        let (mut train, mut val) =
            (Loader { pids, ..Loader::default() }, Loader { pids, first_pid: 900, ..Loader::default() });
        for epoch in 0..3 {
            let counts = mount.read(&train.epoch(&torch(&files, epoch)));
            assert_misses(&mount, counts, if epoch == 0 { 150 } else { 20 });
            let counts = mount.read(&val.epoch(&held_out));
            assert_misses(&mount, counts, if epoch == 0 { 150 } else { 20 });
        }
        assert_eq!(mount.report().streams.len(), 2, "{}", mount.sentences());
    }
}

#[test]
fn validation_may_be_a_split_of_the_same_folder() {
    let (mut mount, files) = site();
    let split = torch(&files, 42);
    let (training, held_out) = split.split_at(4000);
    let mut loader = Loader::default();
    for epoch in 0..3 {
        let counts = mount.read(&loader.epoch(&torch(training, epoch)));
        assert_misses(&mount, counts, if epoch == 0 { 400 } else { 40 });
        let counts = mount.read(&loader.epoch(held_out));
        assert_misses(&mount, counts, if epoch == 0 { 1000 } else { 60 });
    }
}

#[test]
fn strays_gaps_and_second_opens_are_tolerated() {
    let (mut mount, files) = site();
    let (mut loader, mut random) = (Loader::default(), Random(3));
    for epoch in 0..3 {
        let mut missed = 0;
        for (thread, file) in loader.epoch(&torch(&files, epoch)) {
            if random.below(25) > 0 {
                missed += mount.read(&[(thread, file), (thread, file)]).misses;
            }
            if random.below(3) == 0 {
                mount.read(&[(thread, files[random.below(files.len())])]);
            }
        }
        assert!(
            missed <= if epoch == 0 { 200 } else { 50 },
            "{missed} in epoch {epoch}: {}",
            mount.sentences()
        );
    }
    assert_says(&mount, "epoch 3,");
}

#[test]
fn a_pool_of_threads_may_take_one_sample_each() {
    let (mut mount, files) = site();
    let mut random = Random(5);
    for order in [files.clone(), torch(&files, 0), torch(&files, 1)] {
        let arrivals: Vec<FileId> = order.chunks(4).flat_map(|near| random.shuffled(near)).collect();
        let opens: Vec<_> = arrivals.iter().map(|&file| (10 + random.below(8) as u32, file)).collect();
        let counts = mount.read(&opens);
        assert_misses(&mount, counts, 250);
    }
}

#[test]
fn two_jobs_may_shuffle_one_dataset_each_in_its_own_way() {
    let (mut mount, files) = site();
    let (mut one, mut other) = (Loader::default(), Loader { first_pid: 900, ..Loader::default() });
    for epoch in 0..3 {
        let opens = together(&one.epoch(&torch(&files, epoch)), &other.epoch(&torch(&files, 42 + epoch)));
        let counts = mount.read(&opens);
        assert_misses(&mount, counts, if epoch == 0 { 400 } else { 40 });
    }
}

#[test]
fn a_generator_that_runs_on_is_followed_across_a_long_pause() {
    let (mut mount, files) = site();
    let mut loader = Loader::default();
    for epoch in 0..3 {
        let counts = mount.read(&loader.epoch(&in_order(&files, &Order::torch(123, 2 + 2 * 5000 * epoch))));
        assert_misses(&mount, counts, if epoch == 0 { 150 } else { 10 });
        mount.wait(Duration::from_secs(300));
        assert_eq!(mount.engine.next_wake(), None);
    }
}

#[test]
fn a_hinted_order_may_repeat_files() {
    let (mount, files) = site();
    let (mut mount, mut loader, mut random) = (mount.without_searches(), Loader::default(), Random(9));
    for _ in 0..3 {
        let order: Vec<FileId> =
            (0..5000).map(|_| files[random.below(5000).min(random.below(5000))]).collect();
        mount.hint(Hint::Order(order.clone()));
        let counts = mount.read(&loader.epoch(&order));
        assert_misses(&mount, counts, 10);
    }
    assert_says(&mount, "hinted order; epoch 3,");
}

#[test]
fn each_rank_may_hint_its_indices_with_or_without_the_list() {
    for has_list in [true, false] {
        let (mount, files) = site();
        let (mut mount, mut random) = (mount.without_searches(), Random(9));
        let list = if has_list { random.shuffled(&files) } else { files };
        let mut loaders = [100, 900].map(|first_pid| Loader { first_pid, ..Loader::default() });
        for epoch in 0..3 {
            let opens = loaders.each_mut().map(|loader| {
                let indices: Vec<u32> = (0..2500).map(|_| random.below(5000) as u32).collect();
                let order: Vec<FileId> = indices.iter().map(|&i| list[i as usize]).collect();
                if has_list {
                    mount.hint(Hint::List(list.clone()));
                }
                mount.hint(Hint::Indices { len: Some(5000), indices });
                loader.epoch(&order)
            });
            let counts = mount.read(&together(&opens[0], &opens[1]));
            assert_misses(&mount, counts, if epoch == 0 && !has_list { 100 } else { 30 });
        }
    }
}

#[test]
fn a_hinted_seed_is_tried_first_and_a_wrong_hint_costs_little() {
    let (mut mount, files) = site();
    mount.hint(Hint::Order(Random(1).shuffled(&files)));
    mount.hint(Hint::Seed(1));
    mount.hint(Hint::Seed(3_141_592_653));
    let counts = mount.read(&Loader::default().epoch(&torch(&files, 3_141_592_653)));
    assert_misses(&mount, counts, 100);
    assert!(counts.fetches < 5600, "{counts:?}");
}

fn rerun(learned: &[Learned]) -> (Mount, Vec<FileId>) {
    let mut mount = Mount::new(400, 400);
    learned.iter().for_each(|record| mount.engine.restore_learned(record));
    // The ids are not those of the first run.
    mount.image_folder("other", 77, 2);
    let files = mount.image_folder("data/train", 5000, 10);
    (mount, files)
}

#[test]
fn a_rerun_is_predicted_from_its_first_opens() {
    let (mount, files) = site();
    let (mut mount, mut loader) = (mount.without_searches(), Loader::default());
    for epoch in 0..2 {
        mount.read(&loader.epoch(&Random(epoch).shuffled(&files)));
    }
    let (mount, files) = rerun(&mount.engine.take_learned(true));
    let mut mount = mount.without_searches();
    for epoch in 0..2 {
        let counts = mount.read(&loader.epoch(&Random(epoch).shuffled(&files)));
        assert_misses(&mount, counts, if epoch == 0 { 60 } else { 10 });
    }
}

#[test]
fn a_stored_seed_of_format_1_is_still_read() {
    const SEED: u64 = 3_141_592_653;
    let (mut mount, files) = site();
    mount.hint(Hint::Seed(SEED));
    mount.read(&Loader::default().epoch(&torch(&files, SEED)));
    let value = vec![1, 1, 0, 205, 204, 131, 218, 11, 0, 0, 0, 0, 0];
    let stored = [Learned { key: b"s\0data/train".into(), value }];
    assert_eq!(mount.engine.take_learned(true), stored);

    let (mut mount, files) = rerun(&stored);
    let counts = mount.read(&Loader::default().epoch(&torch(&files, SEED)));
    assert_misses(&mount, counts, 30);
}

#[test]
fn a_damaged_record_is_ignored() {
    let values = [vec![], vec![1], vec![1, 255, 255, 255, 255, 15], vec![9, 0]];
    let keys = [&b"s\0data/train"[..], b"e\0data/train", b"e\x01data/train", b"s\0data"];
    let records: Vec<_> =
        keys.into_iter().zip(values).map(|(key, value)| Learned { key: key.into(), value }).collect();
    let (mut mount, files) = rerun(&records);
    let counts = mount.read(&Loader::default().epoch(&torch(&files, 0)));
    assert_misses(&mount, counts, 100);
}

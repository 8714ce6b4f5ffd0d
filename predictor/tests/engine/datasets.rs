//! How a stream finds its dataset, and keeps to it.

use std::collections::HashSet;
use std::time::Duration;

use foreread_predictor::{Event, FileId, Kind, ListedEntry};

use crate::loader::{Loader, Pids, Random, together, torch};
use crate::mount::Mount;
use crate::{assert_misses, assert_says};

/// Files in one directory, in an order that only the manifest gives.
fn with_manifest(mount: &mut Mount, manifest: &str, numbers: std::ops::Range<u32>) -> Vec<FileId> {
    let names: Vec<String> = numbers.map(|i| format!("img_{i}.png")).collect();
    names.iter().for_each(|name| _ = mount.create(&format!("set/images/{name}")));
    let names = Random(2).shuffled(&names);
    let rows: String =
        names.iter().map(|name| format!("{name},\"a photo, no. {}\"\n", &name[4..name.len() - 4])).collect();
    let file = mount.write(&format!("set/{manifest}"), format!("file,prompt\n{rows}"));
    mount.open(1, file);
    names.iter().map(|name| mount.create(&format!("set/images/{name}"))).collect()
}

#[test]
fn two_manifests_may_share_a_directory() {
    let mut mount = Mount::new(300, 400);
    let (train, val) =
        (with_manifest(&mut mount, "train.csv", 0..4000), with_manifest(&mut mount, "val.csv", 4000..5500));
    let mut loader = Loader::default();
    for epoch in 0..2 {
        for order in [torch(&train, epoch), val.clone()] {
            let counts = mount.read(&loader.epoch(&order));
            assert_misses(&mount, counts, if epoch == 0 { 120 } else { 10 });
        }
    }
    assert_says(&mount, "train.csv row order, 4,000 files; torch shuffle");
    assert_says(&mount, "val.csv row order, 1,500 files; read in that order");
}

#[test]
fn a_manifest_may_have_any_name() {
    for name in ["train.txt.cleaned", "TRAIN"] {
        let mut mount = Mount::new(300, 400);
        let files = with_manifest(&mut mount, name, 0..4000);
        let counts = mount.read(&Loader::default().epoch(&torch(&files, 0)));
        assert_misses(&mount, counts, 120);
        assert_says(&mount, &format!("{name} row order"));
    }
}

#[test]
fn status_names_each_file_that_was_passed_over_but_no_sample_or_code() {
    let mut mount = Mount::new(30, 30).without_searches();
    with_manifest(&mut mount, "other.csv", 0..20);
    for (name, content) in [("set/index.pkl", "\0".repeat(9)), ("set/train.py", "import torch".into())] {
        let file = mount.write(name, content);
        mount.open(1, file);
    }
    let files: Vec<FileId> = (0..100).map(|i| mount.create(&format!("set/data/x{i}y.dat"))).collect();
    mount.read(&Loader::default().epoch(&Random(1).shuffled(&files)));
    assert_eq!(
        mount.report().notes,
        [
            "index.pkl was not used as a manifest: it is not text",
            "other.csv was not used as a manifest: none of its columns names the files that the job has opened"
        ]
    );
}

#[test]
fn a_manifest_that_fits_is_warmed_from_the_first_open_and_nothing_beside_it() {
    let mut mount = Mount::new(1000, 100).without_searches();
    (0..300).for_each(|i| _ = mount.create(&format!("set/images/unused_{i}.png")));
    let files = with_manifest(&mut mount, "metadata.csv", 0..150);
    mount.pace = Duration::from_millis(50);
    mount.take_counts();
    let counts = mount.read(&Loader { workers: 1, ..Loader::default() }.epoch(&Random(4).shuffled(&files)));
    assert_misses(&mount, counts, 1);
    assert!(mount.prefetched.is_subset(&files.into_iter().collect()));
}

#[test]
fn warming_keeps_to_the_dataset() {
    let mut mount = Mount::new(20_000, 100).without_searches();
    let files = mount.image_folder("share/train", 3000, 10);
    mount.image_folder("share/val", 1000, 10);
    mount.walk("share");
    let counts = mount.read(&Loader::default().epoch(&Random(4).shuffled(&files)));
    assert_misses(&mount, counts, 300);
    assert!(mount.prefetched.is_subset(&files.into_iter().collect()));
    assert_says(&mount, "the dataset fits");
}

#[test]
fn a_look_at_a_few_files_fetches_no_others() {
    let mut mount = Mount::new(20_000, 100).without_searches();
    let files = mount.image_folder("train", 3000, 1);
    Random(1).shuffled(&files)[..5].iter().for_each(|&file| _ = mount.open(7, file));
    mount.wait(Duration::from_secs(100));
    assert_eq!(mount.prefetched, HashSet::new());
}

#[test]
fn companions_are_fetched_with_their_samples_while_they_are_read() {
    for pids in [Pids::NewEachEpoch, Pids::Hidden] {
        for companion in ["set/labels/#.txt", "set/masks/#.jpg", "set/images/#.caption"] {
            let mut mount = Mount::new(400, 800);
            let stems = || (0..4000).map(|i| format!("{i:05}"));
            let files: Vec<FileId> =
                stems().map(|stem| mount.create(&format!("set/images/{stem}.jpg"))).collect();
            let labels: Vec<FileId> =
                stems().map(|stem| mount.create(&companion.replace('#', &stem))).collect();
            mount.walk("set/images");
            let mut loader = Loader { pids, ..Loader::default() };
            for epoch in 0..2 {
                let label = |file: FileId| labels[files.binary_search(&file).unwrap()];
                let opens = loader.epoch(&torch(&files, epoch)).into_iter();
                let opens: Vec<_> =
                    opens.flat_map(|(thread, file)| [(thread, file), (thread, label(file))]).collect();
                let counts = mount.read(&opens);
                assert_misses(&mount, counts, if epoch == 0 { 300 } else { 20 });
            }
            let counts = mount.read(&loader.epoch(&torch(&files, 2)));
            assert!(counts.fetches < 4400, "{counts:?}");
            assert_eq!(mount.report().streams.len(), 1, "{}", mount.sentences());
        }
    }
}

#[test]
fn each_sample_may_have_a_directory_of_its_own() {
    let mut mount = Mount::new(200, 400);
    let files: Vec<FileId> =
        (0..2000).map(|i| mount.create(&format!("scans/case{i:04}/image.nii"))).collect();
    mount.walk("scans");
    let counts = mount.read(&Loader::default().epoch(&torch(&files, 0)));
    assert_misses(&mount, counts, 100);
}

#[test]
fn jobs_on_neighbouring_datasets_are_told_apart() {
    let mut mount = Mount::new(400, 800);
    let (cats, dogs) = (mount.image_folder("pets/cats", 4000, 8), mount.image_folder("pets/dogs", 3000, 3));
    let other = Loader { first_pid: 900, ..Loader::default() }.epoch(&torch(&dogs, 1));
    let counts = mount.read(&together(&Loader::default().epoch(&torch(&cats, 0)), &other));
    assert_misses(&mount, counts, 200);
    assert_eq!(mount.report().streams.len(), 2);
}

#[test]
fn a_dataset_may_grow_between_two_jobs() {
    let mut mount = Mount::new(300, 400);
    let mut loader = Loader::default();
    for n in [3000, 3010, 4000] {
        let files = mount.image_folder("train", n, 10);
        let counts = mount.read(&loader.epoch(&torch(&files, 0)));
        assert_misses(&mount, counts, 150);
        mount.wait(Duration::from_secs(60));
    }
}

#[test]
fn status_says_why_nothing_fits() {
    let mut mount = Mount::new(30, 30).without_searches();
    let files: Vec<FileId> =
        (0..500).map(|i| mount.create(&format!("deep/{}/{}/{i}.bin", i % 7, i % 11))).collect();
    let notes = mount.write("notes.json", "not JSON".into());
    mount.open(1, notes);
    mount.read(&Loader::default().epoch(&Random(1).shuffled(&files)));
    assert_says(&mount, "no listing or manifest fits the opens");
    assert_says(&mount, "`foreread hint`");
    assert_eq!(
        mount.report().notes,
        ["notes.json was not used as a manifest: it does not start as JSON does"]
    );
}

#[test]
fn listings_that_repeat_a_directory_or_lead_in_a_circle_are_walked_once() {
    let mut mount = Mount::new(10, 10);
    let files: Vec<FileId> =
        (1..=30).map(|depth| mount.create(&format!("{}{depth:02}.jpg", "d/".repeat(depth)))).collect();
    mount.walk("d");
    let dirs: Vec<FileId> = files.iter().map(|&file| mount.engine.tree().parent(file).unwrap()).collect();
    let entry = |id, name: &str, kind| ListedEntry { id, name: name.as_bytes().into(), kind };
    for ((pair, &file), depth) in dirs.windows(2).zip(&files).zip(1..) {
        let (below, top) = (entry(pair[1], "d", Kind::Dir), entry(dirs[0], "up", Kind::Dir));
        let entries = vec![entry(file, &format!("{depth:02}.jpg"), Kind::File), below.clone(), below, top];
        mount.tell(Event::Listing { dir: pair[0], entries });
    }
    mount.read(&files.iter().map(|&file| (7, file)).collect::<Vec<_>>());
    assert_says(&mount, "30 files");
}

//! Only a planned file at rest answers from an earlier check, and only until there is a sign that it may not be at rest.

use std::fs::{self, File};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use foreread_tests::{Behaviour, KIB, Mount, Site, both_ways, bytes, errno, eventually};

const FILES: usize = 30;
const SIZE: usize = 8 * KIB;
/// Longer than any gap between the opens of a running job.
const PAUSE: Duration = Duration::from_millis(1200);

fn slow() -> Site {
    Site::slow(Behaviour::default())
}

/// Warms all of the site, and reads `samples` until the source is no longer asked about them.
fn mount_with_plan<'a>(site: &'a Site, samples: &[PathBuf]) -> Mount<'a> {
    site.outwait(Duration::ZERO);
    let mount = site.mount(&[]);
    mount.command("warm", "");
    await_trust(site, &mount, samples);
    mount
}

fn await_trust(site: &Site, mount: &Mount, samples: &[PathBuf]) {
    eventually("an epoch opens nothing on the source", || opens_of_an_epoch(site, mount, samples) == 0);
}

fn opens_of_an_epoch(site: &Site, mount: &Mount, samples: &[PathBuf]) -> usize {
    let before = site.nas().counters().opens;
    mount.check_dataset(samples, SIZE);
    (site.nas().counters().opens - before) as usize
}

/// Changes each sample elsewhere, and expects the very next open to show it.
#[track_caller]
fn assert_untrusted(site: &Site, mount: &Mount, samples: &[PathBuf]) {
    for name in samples {
        site.put(name, &bytes(99, SIZE));
        mount.check(name, 99, SIZE);
    }
}

#[test]
fn cached_files_that_no_plan_has_checked_are_each_opened_on_the_source() {
    let site = slow();
    let names: Vec<PathBuf> = (0..FILES).map(|i| format!("results/{i}.json").into()).collect();
    names.iter().zip(0..).for_each(|(name, seed)| site.put(name, &bytes(seed, SIZE)));
    site.outwait(Duration::ZERO);
    let mount = site.mount(&[]);
    (0..3).for_each(|_| assert!(opens_of_an_epoch(&site, &mount, &names) >= FILES));
    assert_untrusted(&site, &mount, &names);
}

#[test]
fn a_changed_sample_shows_after_a_pause_and_ends_the_trust_in_the_whole_dataset() {
    for site in both_ways(slow) {
        let [train, validation] = ["train", "val"].map(|directory| site.dataset(directory, FILES, SIZE));
        let mount = mount_with_plan(&site, &train);
        await_trust(&site, &mount, &validation);
        site.put(&train[7], &bytes(98, SIZE));
        thread::sleep(PAUSE);
        mount.check(&train[7], 98, SIZE);
        assert_untrusted(&site, &mount, &validation);
        // Nor does a new plan bring it back, for the samples that have not changed.
        mount.command("warm", "train");
        assert_untrusted(&site, &mount, &train);
    }
}

#[test]
fn a_dataset_that_was_replaced_during_a_pause_is_read_anew() {
    for site in both_ways(slow) {
        let samples = site.dataset("train", FILES, SIZE);
        let mount = mount_with_plan(&site, &samples);
        fs::rename(site.behind("train"), site.behind("old")).unwrap();
        samples[1..].iter().for_each(|name| site.put(name, &bytes(99, SIZE + 1)));
        thread::sleep(PAUSE);
        samples[1..].iter().for_each(|name| mount.check(name, 99, SIZE + 1));
        assert_eq!(errno(File::open(mount.path(&samples[0]))), libc::ENOENT);
    }
}

#[test]
fn a_write_through_the_mount_shows_at_once_and_ends_the_trust_in_its_directory() {
    for site in both_ways(slow) {
        let samples = site.dataset("train", FILES, SIZE);
        let mount = mount_with_plan(&site, &samples);
        fs::write(mount.path(&samples[3]), bytes(98, SIZE + 1)).unwrap();
        mount.check(&samples[3], 98, SIZE + 1);
        assert_untrusted(&site, &mount, &samples);
    }
}

#[test]
fn checkpoints_locks_logs_and_configs_are_not_trusted_even_if_they_are_warmed() {
    let site = slow();
    let samples = site.dataset("train", FILES, SIZE);
    // Each has a directory of its own, so that the change of one is no warning for the next.
    let others = [
        "a/last.pt",
        "b/__0_0.distcp",
        "checkpoint-500/model.bin",
        "c/data.yaml",
        "d/job.lock",
        "e/train.log",
    ];
    others.iter().for_each(|name| site.put(name, &bytes(1, SIZE)));
    let mount = mount_with_plan(&site, &samples);
    for name in others {
        mount.check(name, 1, SIZE);
        assert_untrusted(&site, &mount, &[name.into()]);
        await_trust(&site, &mount, &samples);
    }
}

#[test]
fn a_lock_on_a_planned_sample_shows_its_change_at_once() {
    for site in both_ways(slow) {
        let samples = site.dataset("train", FILES, SIZE);
        let mount = mount_with_plan(&site, &samples);
        let file = File::open(mount.path(&samples[0])).unwrap();
        site.put(&samples[0], &bytes(99, SIZE + 1));
        file.lock_shared().unwrap();
        assert!(foreread_tests::read_all(&file).unwrap() == bytes(99, SIZE + 1));
    }
}

//! Trouble in the cache costs speed only, and the cache heals.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{iter, thread};

use foreread_tests::{
    Behaviour, LARGE, MIB, Mount, SMALL, Site, Tmpfs, both_ways, bytes, eventually, foreread, run,
};

const FILES: [(&str, u64, usize); 3] = [("a/tiny", 1, 10), ("a/small", 2, SMALL), ("large", 3, LARGE)];

fn site() -> Site {
    let site = Site::slow(Behaviour::default());
    FILES.iter().for_each(|&(name, seed, size)| site.put(name, &bytes(seed, size)));
    site
}

fn check(mount: &Mount) {
    FILES.iter().for_each(|&(name, seed, size)| mount.check(name, seed, size));
}

fn assert_heals(site: &Site, mount: &Mount) {
    check(mount);
    eventually("the files are on the cache disk again", || {
        run(foreread().arg("warm").arg(&site.mountpoint));
        let before = site.nas().counters().bytes_read;
        check(mount);
        let stored: u64 = mount.objects().iter().map(|(_, metadata)| metadata.len()).sum();
        site.nas().counters().bytes_read == before && stored >= (SMALL + LARGE) as u64
    });
}

fn flip_a_byte(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (at, mut byte) = (file.metadata().unwrap().len() * 3 / 4, [0]);
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[!byte[0]], at).unwrap();
    file.set_modified(mtime).unwrap();
}

fn truncate(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
}

fn extend(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(b"more", file.metadata().unwrap().len()).unwrap();
}

fn remove(path: &Path) {
    fs::remove_file(path).unwrap();
}

#[test]
fn copies_damaged_between_mounts_are_fetched_again() {
    for damage in [flip_a_byte, truncate, extend, remove] {
        for site in both_ways(site) {
            let mount = site.mount(&[]);
            mount.command("warm", "");
            let objects = mount.objects();
            assert_eq!(objects.len(), FILES.len());
            mount.unmount();
            objects.iter().for_each(|(path, _)| damage(path));
            assert_heals(&site, &site.mount(&[]));
        }
    }
}

#[test]
fn copies_cut_short_or_removed_under_a_running_mount_are_fetched_again() {
    for damage in [truncate, remove] {
        for site in both_ways(site) {
            let mount = site.mount(&[]);
            mount.command("warm", "");
            mount.objects().iter().for_each(|(path, _)| damage(path));
            assert_heals(&site, &mount);
        }
    }
}

#[test]
fn a_copy_cut_while_it_is_being_written_is_not_served_with_a_hole() {
    const SIZE: usize = 24 * MIB;
    for round in 0..4 {
        let site = Site::slow(Behaviour { pause_reads_at: Some(16 * MIB as u64), ..Behaviour::default() });
        site.put("large", &bytes(round, SIZE));
        let mount = site.mount(&[]);
        thread::scope(|scope| {
            scope.spawn(|| run(foreread().arg("warm").arg(&site.mountpoint)));
            // Only a loop with no pause sees the file grow during the write itself.
            let deadline = Instant::now() + Duration::from_secs(60);
            let is_filling = |(_, copy): &(_, fs::Metadata)| copy.blocks() * 512 > (2 + round) * MIB as u64;
            let mut looks = iter::repeat_with(|| mount.objects()).take_while(|_| Instant::now() < deadline);
            let cut = looks
                .find_map(|copies| copies.into_iter().find(is_filling))
                .map(|(path, _)| File::create(path));
            site.heal();
            cut.expect("no copy was filled").unwrap();
        });
        mount.check("large", round, SIZE);
    }
}

#[test]
fn a_cache_emptied_by_hand_fills_again() {
    for site in both_ways(site) {
        let mount = site.mount(&[]);
        mount.command("warm", "");
        check(&mount);
        for entry in fs::read_dir(&site.cache).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
        }
        assert_heals(&site, &mount);
        mount.unmount();
        assert_heals(&site, &site.mount(&[]));
    }
}

#[test]
fn a_damaged_index_is_started_afresh() {
    fn overwrite(path: &Path) {
        fs::write(path, bytes(9, 20_000)).unwrap();
    }
    fn scramble_all_but_the_first_page(path: &Path) {
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(&bytes(9, file.metadata().unwrap().len() as usize - 4096), 4096).unwrap();
    }
    for damage in [overwrite, scramble_all_but_the_first_page, truncate, remove] {
        let site = site();
        let mount = site.mount(&[]);
        mount.command("warm", "");
        mount.unmount();
        damage(&site.cache.join("state.sqlite"));
        let mount = site.mount(&[]);
        assert_heals(&site, &mount);
        eventually("the copies that the index lost are gone", || mount.objects().len() == FILES.len());
        mount.unmount();
        let fetched = site.nas().counters().bytes_read;
        check(&site.mount(&[]));
        assert_eq!(site.nas().counters().bytes_read, fetched, "the new index does not work");
    }
}

#[test]
fn a_crash_in_mid_fill_leaves_nothing_wrong() {
    for site in both_ways(site) {
        let mount = site.mount(&[]);
        site.nas().set(|nas| nas.pause_reads_at = Some(2 * MIB as u64));
        let path = mount.path("large");
        let reader = thread::spawn(|| fs::read(path));
        eventually("the fill is half done", || site.nas().counters().held > 0 && !mount.objects().is_empty());
        mount.crash();
        let _ = reader.join().unwrap();
        assert_heals(&site, &site.mount(&[]));
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_cache_disk_costs_only_speed() {
    for (tight, filler) in [("size=32m", 32 * MIB), ("size=64m,nr_inodes=400", 0)] {
        for mut site in both_ways(site) {
            let disk = Tmpfs::mount(&site.scratch("disk"), tight);
            site.cache = site.scratch("disk/cache");
            let mount = site.mount(&["--cache-size", "16MiB", "--min-free", "0"]);
            let fill = |i: u32| fs::write(site.scratch(&format!("disk/filler{i}")), vec![1; filler]).is_ok();
            assert!(!(0..1000).all(fill));
            check(&mount);
            check(&mount);
            run(foreread().arg("warm").arg(&site.mountpoint));
            eventually("status names the trouble", || !mount.problems().is_empty());
            disk.change("size=256m,nr_inodes=10000");
            assert_heals(&site, &mount);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_cache_leaves_its_floor_of_free_space() {
    let mut site = site();
    let files = site.dataset("data", 300, SMALL);
    let disk = Tmpfs::mount(&site.scratch("disk"), "size=32m");
    site.cache = site.scratch("disk/cache");
    let mount = site.mount(&["--cache-size", "30MiB", "--min-free", "16MiB"]);
    mount.check_dataset(&files, SMALL);
    assert!(!mount.objects().is_empty());
    eventually("the floor is free", || disk.used() <= 16 * MIB);
    fs::write(site.scratch("disk/someone-elses"), vec![1; 8 * MIB]).unwrap();
    eventually("the cache has made room", || {
        mount.check_dataset(&files[..50], SMALL);
        disk.used() <= 16 * MIB
    });
}

#[test]
fn a_cache_disk_that_refuses_new_files_costs_only_speed() {
    for site in both_ways(site) {
        let mount = site.mount(&[]);
        mount.command("warm", "a");
        let objects = site.cache.join("objects");
        fs::remove_dir_all(&objects).unwrap();
        fs::write(&objects, b"").unwrap();
        check(&mount);
        check(&mount);
        fs::remove_file(&objects).unwrap();
        assert_heals(&site, &mount);
    }
}

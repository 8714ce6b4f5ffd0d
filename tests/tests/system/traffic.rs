//! Speculation pays for itself: a reader who takes a part of a large file draws little more than that from the source.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, MIB, Mapping, Random, Site, both_ways, bytes, eventually, read_all, read_range,
};

/// The plan fetches a file whole once its misses have taken long enough, but only one that the cache can hold.
const SMALL_CACHE: &[&str] = &["--cache-size", "48MiB"];

fn slow() -> Site {
    Site::slow(Behaviour { attribute_cache: Duration::from_secs(3), ..Behaviour::default() })
}

/// Makes files that are all hole, and waits until they may be cached.
fn put_sparse(site: &Site, names: &[String], size: usize) {
    for name in names {
        site.put(name, b"");
        File::create(site.behind(name)).unwrap().set_len(size as u64).unwrap();
    }
    site.outwait(Duration::from_millis(520));
}

/// The bytes that cross the link for `work`, with what is still being fetched when it ends.
fn traffic_of(site: &Site, work: impl FnOnce()) -> usize {
    let before = site.nas().counters().bytes_read;
    work();
    eventually("the source is quiet", || {
        let operations = site.nas().counters().operations;
        std::thread::sleep(Duration::from_millis(50));
        site.nas().counters().operations == operations
    });
    (site.nas().counters().bytes_read - before) as usize
}

/// Adjacent reads set off the source's own read-ahead, with the mount as without it.
#[test]
fn records_at_random_places_draw_at_most_twice_what_they_do_on_the_source() {
    const SIZE: usize = 1024 * MIB;
    const RECORDS: usize = 100;
    // Each record is this many adjacent reads of this length.
    let shapes = [(1, 8 * KIB), (1, 110_000), (3, 20_000)];
    for site in both_ways(slow) {
        let names: Vec<_> = (0..shapes.len()).map(|i| format!("set{i}/records.bin")).collect();
        put_sparse(&site, &names, SIZE);
        let mount = site.mount(SMALL_CACHE);
        for (name, (reads, length)) in names.iter().zip(shapes) {
            let [bare, mounted] = [site.source.join(name), mount.path(name)].map(|path| {
                let (file, mut random) = (File::open(path).unwrap(), Random(1));
                traffic_of(&site, || {
                    for start in (0..RECORDS).map(|_| random.below(SIZE - MIB)) {
                        (0..reads).for_each(|i| drop(read_range(&file, start + i * length, length).unwrap()));
                    }
                })
            });
            assert!(mounted <= 2 * bare, "{reads} of {length}: {mounted} bytes, and {bare} on the source");
            assert!(reads > 1 || mounted <= 2 * RECORDS * length, "{mounted} bytes for records of {length}");
        }
    }
}

#[test]
fn faults_at_random_places_of_a_mapping_draw_at_most_twice_what_they_do_on_the_source() {
    const SIZE: usize = 1024 * MIB;
    for site in both_ways(slow) {
        put_sparse(&site, &["bare.mdb".into(), "data.mdb".into()], SIZE);
        let mount = site.mount(SMALL_CACHE);
        let [bare, mounted] = [site.source.join("bare.mdb"), mount.path("data.mdb")].map(|path| {
            let (mapping, mut random) = (Mapping::new(&File::open(path).unwrap(), false).unwrap(), Random(2));
            let fault = |_| drop(mapping.read_range(random.below(SIZE - MIB), 3000).unwrap());
            traffic_of(&site, || (0..80).for_each(fault))
        });
        assert!(mounted <= 2 * bare, "{mounted} bytes, and {bare} on the source");
    }
}

/// As a loader does that decodes the first frames of each video.
#[test]
fn reading_ahead_backs_off_where_readers_stop_early() {
    const TAKEN: usize = 384 * KIB;
    let site = slow();
    let mut names: Vec<_> = (0..40).map(|i| format!("clips/{i}.dat")).collect();
    put_sparse(&site, &names, 64 * MIB);
    Random(3).shuffle(&mut names);
    let mount = site.mount(SMALL_CACHE);
    let read_starts = |names: &[String]| {
        for file in names.iter().map(|name| File::open(mount.path(name)).unwrap()) {
            (0..TAKEN).step_by(32 * KIB).for_each(|at| drop(read_range(&file, at, 32 * KIB).unwrap()));
        }
    };
    let (first, later) = names.split_at(10);
    traffic_of(&site, || read_starts(first));
    let traffic = traffic_of(&site, || read_starts(later));
    assert!(traffic <= 2 * later.len() * TAKEN, "{traffic} bytes for {}", later.len() * TAKEN);
}

#[test]
fn a_reader_in_order_is_read_ahead_of_and_finds_it_all_cached_the_next_time() {
    const SIZE: usize = 24 * MIB;
    let site = slow();
    site.put("shard.tar", &bytes(1, SIZE));
    site.outwait(Duration::from_millis(150));
    let mount = site.mount(&[]);
    let file = File::open(mount.path("shard.tar")).unwrap();
    (0..16).for_each(|i| drop(read_range(&file, i * 128 * KIB, 128 * KIB).unwrap()));
    eventually("more is fetched than was read", || site.nas().counters().bytes_read >= 6 * MIB as u64);
    traffic_of(&site, || assert!(read_all(&file).unwrap() == bytes(1, SIZE)));
    assert_eq!(site.nas().counters().bytes_read, SIZE as u64);
    assert_eq!(traffic_of(&site, || mount.check("shard.tar", 1, SIZE)), 0);
}

#[test]
fn a_miss_is_one_read_of_the_source_and_its_record_a_hit_from_then_on() {
    let site = slow();
    put_sparse(&site, &["records.bin".into()], 1024 * MIB);
    let mount = site.mount(&[]);
    let file = File::open(mount.path("records.bin")).unwrap();
    let read_records = || {
        let before = site.nas().counters().reads;
        for record in [700, 13, 402, 955, 77] {
            file.read_exact_at(&mut [0; 16 * KIB], record * MIB as u64).unwrap();
        }
        site.nas().counters().reads - before
    };
    assert_eq!([read_records(), read_records()], [5, 0]);
}

/// A miss is answered before its version is checked, and so before it is on disk.
#[test]
fn a_record_is_kept_though_its_file_is_closed_at_once() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(50), ..Behaviour::default() });
    put_sparse(&site, &["records.bin".into()], 1024 * MIB);
    let mount = site.mount(&[]);
    let read_record = || {
        let file = File::open(mount.path("records.bin")).unwrap();
        read_range(&file, 700 * MIB, 16 * KIB).unwrap();
    };
    read_record();
    eventually("it is on disk", || site.objects().iter().any(|(_, copy)| copy.blocks() > 0));
    let reads = site.nas().counters().reads;
    read_record();
    assert_eq!(site.nas().counters().reads, reads);
}

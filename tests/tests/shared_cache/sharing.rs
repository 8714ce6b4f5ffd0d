//! What one node has fetched, the others do not fetch again, unless it has changed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, MIB, Mount, Site, Valkey, assert_same, bytes, foreread, read_range, succeed,
};

use crate::{FILES, SIZE, count, filled, join, on_new_node, site_with_dataset};

#[test]
fn a_second_node_reads_nothing_from_the_nas_and_says_so() {
    let (site, files) = site_with_dataset();
    let valkey = filled(&site, &files, &[]);
    let from_nas = on_new_node(&site, &valkey.url(), &[], |mount| {
        mount.check_dataset(&files, SIZE);
        assert_eq!(
            [count(mount, "hits"), count(mount, "bytes_read")],
            [FILES, FILES * SIZE].map(|n| n as u64)
        );
        assert_eq!([count(mount, "bytes_written"), mount.total("source_bytes_read")], [0, 0]);
        let status = mount.command("status", "");
        assert!(status.contains("Shared   100% hits, 800 KiB read"), "{status}");
    });
    assert_eq!(from_nas, 0);
}

#[test]
fn a_cluster_is_found_from_any_one_server() {
    let ((site, files), servers) = (site_with_dataset(), Valkey::cluster(&["--maxmemory", "100mb"]));
    on_new_node(&site, &servers[0].url(), &[], |mount| mount.check_dataset(&files, SIZE));
    let counts = servers.each_ref().map(Valkey::key_count);
    assert!(counts.iter().sum::<usize>() == FILES && !counts.contains(&0), "{counts:?}");
    let from_nas = on_new_node(&site, &servers[2].url(), &[], |mount| {
        mount.check_dataset(&files, SIZE);
        assert_eq!(count(mount, "max_bytes"), 300 << 20);
    });
    assert_eq!(from_nas, 0);
}

#[test]
fn nodes_may_mount_the_nas_at_different_paths_and_depths() {
    let (site, files) = site_with_dataset();
    let (valkey, mut node) = (filled(&site, &files, &[]), site.neighbour());
    node.source = node.scratch("elsewhere");
    fs::create_dir(&node.source).unwrap();
    let nas = foreread_tests::Nas::mount(&site.backing, &node.source, Behaviour::default()).unwrap();
    node.source.push("train");
    let mount = join(&node, &valkey.url(), &[]);
    let names: Vec<_> = files.iter().map(|path| path.file_name().unwrap().into()).collect();
    mount.check_dataset(&names, SIZE);
    assert_eq!(nas.counters().bytes_read, 0);
}

#[test]
fn a_name_stands_in_for_the_share() {
    let (site, files) = site_with_dataset();
    let valkey = filled(&site, &files, &["--shared-cache-name", "coco"]);
    let read_as = |name| {
        on_new_node(&site, &valkey.url(), &["--shared-cache-name", name], |mount| {
            mount.check_dataset(&files, SIZE)
        })
    };
    assert_eq!([read_as("coco"), read_as("voc")], [0, FILES * SIZE]);
}

#[test]
fn a_large_file_is_shared_by_chunk_even_where_no_local_cache_holds_it() {
    let (site, valkey, size) = (Site::slow(Behaviour::default()), Valkey::start(&[]), 5 * MIB + 7);
    site.put("shard", &bytes(1, size));
    site.outwait(Duration::ZERO);
    let read = |flags| on_new_node(&site, &valkey.url(), flags, |mount| mount.check("shard", 1, size));
    read(&[]);
    let used: usize = valkey.ask(&["EVAL", "local sum = 0 for _, key in ipairs(redis.call('KEYS', '*')) do sum = sum + redis.call('MEMORY', 'USAGE', key) end return sum", "0"]).parse().unwrap();
    assert!((size..size + size / 50).contains(&used), "{used}");
    assert_eq!(read(&[]), 0);
    assert_eq!(read(&["--cache-size", "1MiB"]), 0);
    valkey.ask(&["DEL", &valkey.ask(&["RANDOMKEY"])]);
    assert!((1..=MIB + 4 * KIB).contains(&read(&[])));
}

#[test]
fn a_changed_file_is_never_served_from_its_old_version() {
    for size in [SIZE, 3 * MIB] {
        let (site, valkey) = (Site::slow(Behaviour::default()), Valkey::start(&[]));
        let overwrite_and_hide_it = |seed| {
            let file = File::options().write(true).open(site.behind("a/file")).unwrap();
            let mtime = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&bytes(seed, size), 0).unwrap();
            file.set_modified(mtime).unwrap();
        };
        let swap_directories = |_| {
            fs::rename(site.behind("a"), site.behind("old")).unwrap();
            fs::rename(site.behind("b"), site.behind("a")).unwrap();
        };
        let create = |_| {
            [("a/file", 0), ("b/file", 2)]
                .into_iter()
                .for_each(|(name, seed)| site.put(name, &bytes(seed, size)))
        };
        let changes: [&dyn Fn(u64); 3] = [&create, &overwrite_and_hide_it, &swap_directories];
        for (seed, change) in (0..).zip(changes) {
            change(seed);
            site.outwait(Duration::ZERO);
            let read = || on_new_node(&site, &valkey.url(), &[], |mount| mount.check("a/file", seed, size));
            assert!(read() >= size);
            assert_eq!(read(), 0);
        }
    }
}

#[test]
fn bytes_that_a_reader_fetched_after_a_change_are_not_shared_as_the_old_version() {
    let (site, valkey, size) = (Site::slow(Behaviour::default()), Valkey::start(&[]), 80 * MIB);
    site.put("shard", &bytes(1, size));
    site.outwait(Duration::from_millis(500));
    let start = |mount: &Mount| {
        let file = File::open(mount.path("shard")).unwrap();
        assert_eq!(read_range(&file, 0, 128 * KIB).unwrap(), bytes(1, 128 * KIB));
        file
    };
    on_new_node(&site, &valkey.url(), &[], |mount| drop(start(mount)));
    let shared_before = valkey.key_count();
    on_new_node(&site, &valkey.url(), &[], |mount| {
        let file = start(mount);
        assert!(count(mount, "hits") > 0);
        let (writer, tail) =
            (File::options().write(true).open(site.behind("shard")).unwrap(), size - 4 * MIB);
        writer.write_all_at(&bytes(2, 4 * MIB), tail as u64).unwrap();
        assert_same(&read_range(&file, tail, 4 * MIB).unwrap(), &bytes(2, 4 * MIB), "the new end");
    });
    assert_eq!(valkey.key_count(), shared_before);
}

#[test]
fn warming_leaves_no_holes() {
    let (site, valkey) = (Site::slow(Behaviour::default()), Valkey::start(&[]));
    site.dataset("shards", 6, 24 * MIB);
    site.outwait(Duration::ZERO);
    let mount = join(&site, &valkey.url(), &[]);
    mount.command("warm", "");
    mount.await_offers();
    assert_eq!([count(&mount, "bytes_written"), count(&mount, "dropped")], [6 * 24 * MIB as u64, 0]);
}

#[test]
fn run_hands_over_its_last_offers_before_it_ends() {
    let ((site, _), valkey) = (site_with_dataset(), Valkey::start(&[]));
    let mut run = foreread();
    run.arg("run").args([&site.source, &site.mountpoint]).arg("--cache-dir").arg(&site.cache);
    run.env("FOREREAD_SHARED_CACHE", valkey.url()).env("FOREREAD_SHARED_CACHE_NO_KEY", "1");
    run.args(["--", "sh", "-c", "cat \"$0\"/train/* | cksum"]);
    succeed(run.arg(&site.mountpoint));
    assert_eq!(valkey.key_count(), FILES);
}

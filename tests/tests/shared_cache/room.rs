//! Nodes keep within Valkey's memory, and take none of it from other programs.

use std::thread;
use std::time::Duration;

use foreread_tests::{Behaviour, KIB, MIB, Random, Site, Valkey};

use crate::{FILES, NO_KEY, SIZE, await_state, join, on_new_node, site_with_dataset};

const LARGER_THAN_VALKEY: (usize, usize) = (400, 60 * KIB);

fn small_valkey() -> Valkey {
    Valkey::start(&["--maxmemory", "14mb", "--maxmemory-policy", "allkeys-lru"])
}

#[test]
fn a_small_valkey_keeps_a_stable_share_of_a_shuffled_dataset() {
    let (site, valkey, (count, size)) =
        (Site::slow(Behaviour::default()), small_valkey(), LARGER_THAN_VALKEY);
    let mut files: Vec<_> = site.dataset("train", count, size).into_iter().zip(0..).collect();
    site.outwait(Duration::ZERO);
    let mut random = Random(7);
    let mut epoch = || {
        random.shuffle(&mut files);
        on_new_node(&site, &valkey.url(), &[], |mount| {
            files.iter().for_each(|(name, seed)| mount.check(name, *seed, size))
        }) / size
    };
    epoch();
    // Each of these files has two entries.
    let held = valkey.key_count() / 2;
    assert!((count / 3..count * 2 / 3).contains(&held), "{held}");
    // Under LRU, five files in six would come from the NAS.
    for fetched in [epoch(), epoch()] {
        assert!(
            fetched <= count - held * 9 / 10,
            "{fetched} files fetched, with {held} held\n{}",
            valkey.ask(&["INFO", "stats"])
        );
    }
}

/// Stores `count` keys of 60 kB.
fn put_idle_keys(valkey: &Valkey, prefix: &str, count: usize, idle_seconds: u32) {
    let script = "redis.call('SET', 'model', string.rep('x', 60000)) local dump = redis.call('DUMP', 'model') \
        redis.call('DEL', 'model') \
        for i = 1, ARGV[2] do redis.call('RESTORE', ARGV[1] .. i, 0, dump, 'REPLACE', 'IDLETIME', ARGV[3]) end";
    valkey.ask(&["EVAL", script, "0", prefix, &count.to_string(), &idle_seconds.to_string()]);
}

fn count_keys(valkey: &Valkey, pattern: &str) -> usize {
    valkey.ask(&["KEYS", pattern]).lines().count()
}

#[test]
fn entries_that_nobody_reads_any_longer_give_way_and_no_others() {
    for policy in ["allkeys-lru", "noeviction"] {
        let (site, files) = site_with_dataset();
        let valkey = Valkey::start(&["--maxmemory", "16mb", "--maxmemory-policy", policy]);
        let read =
            || on_new_node(&site, &valkey.url(), &[], |mount| mount.check_dataset(&files, SIZE)) / SIZE;
        put_idle_keys(&valkey, "theirs:", 60, 7200);
        put_idle_keys(&valkey, "foreread:1:old", 155, 60);
        await_state(&site.mount(&[NO_KEY, "--shared-cache", &valkey.url()]), "full");
        read();
        assert!(read() > FILES / 2);
        put_idle_keys(&valkey, "foreread:1:old", 155, 3600);
        read();
        assert!(read() < FILES / 4);
        assert_eq!(count_keys(&valkey, "theirs:*"), 60);
    }
}

#[test]
fn nodes_that_fill_valkey_side_by_side_push_out_nothing() {
    let site = Site::slow(Behaviour::default());
    let valkey = Valkey::start(&["--maxmemory", "48mb", "--maxmemory-policy", "allkeys-lru"]);
    put_idle_keys(&valkey, "theirs:", 200, 3600);
    let directories = ["a", "b", "c", "d"];
    for directory in directories {
        site.dataset(directory, 24, MIB);
    }
    site.outwait(Duration::ZERO);
    let nodes = directories.map(|_| site.neighbour());
    let mounts = nodes.each_ref().map(|node| join(node, &valkey.url(), &[]));
    thread::scope(|scope| {
        for (mount, directory) in mounts.iter().zip(directories) {
            scope.spawn(move || mount.command("warm", directory));
        }
    });
    mounts.into_iter().for_each(|mount| mount.unmount());
    let stats = valkey.ask(&["INFO", "stats"]);
    assert!(stats.contains("evicted_keys:0"), "{stats}");
    assert_eq!(count_keys(&valkey, "theirs:*"), 200);
    assert!(count_keys(&valkey, "foreread:*") > 2 * 12);
}

#[test]
fn a_valkey_without_a_limit_is_used_and_pointed_out() {
    let ((site, files), valkey) = (site_with_dataset(), Valkey::start(&["--maxmemory", "0"]));
    on_new_node(&site, &valkey.url(), &[], |mount| {
        mount.check_dataset(&files, SIZE);
        assert!(mount.problems().concat().contains("set maxmemory"), "{:?}", mount.problems());
    });
    assert_eq!(valkey.key_count(), FILES);
}

#[test]
fn a_valkey_without_info_is_filled_unless_it_holds_other_keys() {
    for (other_keys, stored) in [(0, FILES), (5, 0)] {
        let ((site, files), valkey) = (site_with_dataset(), Valkey::start(&["--rename-command", "INFO", ""]));
        put_idle_keys(&valkey, "theirs:", other_keys, 0);
        on_new_node(&site, &valkey.url(), &[], |mount| {
            mount.check_dataset(&files, SIZE);
            assert!(mount.problems().concat().contains("allow INFO"), "{:?}", mount.problems());
        });
        assert_eq!(count_keys(&valkey, "foreread:*"), stored);
    }
}

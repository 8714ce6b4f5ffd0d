//! A user's default caches share one budget, and `foreread cache` lists and clears them.

use std::fs;
use std::process::Command;

use foreread_tests::{MIB, Site, Tmpfs, binary, eventually, run, succeed};
use serde_json::Value;

use crate::job::{Job, in_site};

/// Four datasets of `mebibytes` each.
fn site_of(mebibytes: usize) -> Site {
    let site = Site::remote();
    ["a", "b", "c", "d"].into_iter().for_each(|name| drop(site.dataset(name, mebibytes, MIB)));
    site.rest();
    site
}

fn run_on_dataset(site: &Site, name: &str) -> Command {
    let mut command = in_site(site);
    command.arg("run").arg(site.source.join(name)).env("DATA", site.source.join(name));
    command
}

fn fetch(site: &Site, verb: &str, name: &str) {
    succeed(run_on_dataset(site, name).arg("--").arg(binary()).arg(verb).arg(site.source.join(name)));
}

/// The datasets that have a cache, the most recently used first.
fn listed(site: &Site) -> String {
    let (listing, prefix) = (succeed(in_site(site).arg("cache")), format!("{}/", site.source.display()));
    listing.lines().filter_map(|line| line.split_once(&prefix)?.1.chars().next()).collect()
}

#[test]
#[ignore = "needs root"]
fn idle_caches_give_way_the_least_recently_used_first() {
    let site = site_of(20);
    let disk = Tmpfs::mount(&site.scratch("xdg"), "size=100m");
    for (name, left) in [("a", "a"), ("b", "ba"), ("a", "ab"), ("c", "ca"), ("d", "dc")] {
        fetch(&site, "warm", name);
        // A cache that is growing fast may have made room for more than it came to need.
        let listed = listed(&site);
        assert!(listed == left || listed == name && !["a", "b"].contains(&name), "{listed} after {name}");
        assert!(disk.used() <= 50 * MIB);
    }
}

#[test]
#[ignore = "needs root"]
fn caches_in_use_share_the_budget() {
    let site = site_of(40);
    let disk = Tmpfs::mount(&site.scratch("xdg"), "size=100m");
    let size = |name| {
        let status = succeed(in_site(&site).arg("status").arg(site.source.join(name)).arg("--json"));
        serde_json::from_str::<Value>(&status).unwrap()["cache_size"].as_u64().unwrap() as usize
    };
    let first = Job::start(&mut run_on_dataset(&site, "a"));
    assert_eq!(first.ask(r#""$FOREREAD" warm "$DATA" >/dev/null; echo $?"#), "0");
    let second = Job::start(&mut run_on_dataset(&site, "b"));
    second.ask(r#""$FOREREAD" warm "$DATA" >/dev/null 2>&1"#);
    eventually("both fit the budget", || disk.used() <= 52 * MIB && size("a") < 32 * MIB);
    assert!(size("b") >= 23 * MIB);
    [first, second].into_iter().for_each(|job| drop(job.finish()));
}

#[test]
fn clearing_spares_what_is_in_use_and_what_is_not_a_default_cache() {
    let site = site_of(1);
    ["a", "b", "c"].into_iter().for_each(|name| fetch(&site, "warm", name));
    let named = site.scratch("xdg/foreread/nas");
    succeed(run_on_dataset(&site, "d").arg("--cache-dir").arg(&named).args(["--", "true"]));
    assert_eq!(listed(&site), "cba");
    let clear = |name| run(in_site(&site).args(["cache", "clear"]).arg(site.source.join(name)));
    assert!(clear("b").status.success());
    assert!(String::from_utf8(clear("d").stderr).unwrap().contains("there is no default cache of"));

    let job = Job::start(&mut run_on_dataset(&site, "a"));
    assert!(succeed(in_site(&site).arg("cache")).contains("/a  (in use)"));
    assert!(String::from_utf8(clear("a").stderr).unwrap().contains("a mount is using"));
    job.finish();
    assert_eq!(listed(&site), "ac");
    assert!(named.exists());
}

#[test]
fn a_cache_with_no_record_of_its_size_is_measured_and_can_be_cleared() {
    let site = site_of(3);
    fetch(&site, "warm", "a");
    let cache = fs::read_dir(site.scratch("xdg/foreread")).unwrap().next().unwrap().unwrap().path();
    fs::write(cache.join("usage.json"), "{").unwrap();
    let listing = succeed(in_site(&site).arg("cache"));
    let line = listing.lines().find(|line| line.contains(cache.to_str().unwrap())).unwrap();
    assert!(line.trim().starts_with('3') && line.contains("MiB"), "{listing}");
    succeed(in_site(&site).args(["cache", "clear"]).arg(site.source.join("a")));
    assert!(!cache.exists());
}

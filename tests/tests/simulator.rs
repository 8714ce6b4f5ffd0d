//! `sim`, `tune` and `trace`, as a user runs them.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use foreread_predictor::order::Order;
use foreread_tests::{Site, foreread, run, succeed};
use serde_json::Value;

const FILES: u32 = 2000;
/// A directory's name that is markup, a formula and a terminal's command at once.
const AWKWARD: &str = "=1+1<img src=x onerror=alert(1)>\x1b[2J";

/// The words, split at spaces, as a command that runs in the site's scratch directory.
fn command(site: &Site, words: &str) -> Command {
    let mut command = foreread();
    command.args(words.split(' ')).current_dir(site.scratch(""));
    command
}

fn json(site: &Site, words: &str) -> Value {
    serde_json::from_str(&succeed(&mut command(site, words))).unwrap()
}

/// A site with `job.trace`, imported from a list of two epochs of `DistributedSampler`.
fn imported() -> Site {
    let site = Site::local();
    let path = |i: u32| format!("{AWKWARD}/class{}/{i:04}.jpg\n", i / 500);
    let list: String = (0..2).flat_map(|epoch| Order::torch(epoch, 0).indices(FILES)).map(path).collect();
    fs::write(site.scratch("job"), list).unwrap();
    succeed(&mut command(&site, "trace import job"));
    site
}

#[test]
fn json_has_a_run_for_each_policy_and_size_and_never_varies() {
    let site = Site::local();
    let words = "sim --files 2000 --epochs 2 --cache-size 10%,50MiB --memory 8MiB --json";
    let document = json(&site, words);
    assert_eq!(document, json(&site, words));
    let runs = document["runs"].as_array().unwrap();
    let policies: Vec<&str> = runs.iter().map(|run| run["policy"].as_str().unwrap()).collect();
    assert_eq!(policies, ["foreread", "none", "lru", "never-replace", "belady", "oracle"].repeat(2));
    let tenth = document["dataset"]["bytes"].as_f64().unwrap() / 10.0;
    assert_eq!(
        (&runs[0]["cache_bytes"], &runs[6]["cache_bytes"]),
        (&(tenth.round() as u64).into(), &(50 << 20).into())
    );
    let second_epoch = |run: usize, field: &str| runs[run]["epochs"][1][field].as_f64().unwrap();
    assert!((0.9..=1.0).contains(&second_epoch(0, "hit_rate")));
    assert!(second_epoch(0, "seconds") * 3.0 < second_epoch(1, "seconds"));
    assert!(second_epoch(0, "nas_bytes") < second_epoch(1, "nas_bytes"));
}

#[test]
fn each_count_of_nodes_is_run_without_and_with_the_shared_cache() {
    let site = Site::local();
    let words = "sim --files 4000 --epochs 2 --nodes 2,8 --simulated-nodes 1 --memory 8MiB --policy foreread,none \
                 --shared-cache-size 1GiB --frozen";
    let document = json(&site, &format!("{words} --json"));
    let runs = document["runs"].as_array().unwrap();
    let sizes: Vec<_> = runs.iter().map(|run| &run["shared_cache_bytes"]).collect();
    assert_eq!(sizes, [0, 1 << 30, 0].repeat(2));
    let calls = |run: usize| runs[run]["epochs"][1]["nas_calls"].as_u64().unwrap();
    assert!(calls(4) * 50 < calls(3) && calls(5) == 1500, "{document}");
    let needed = document["shared_cache"]["bytes_for_dataset"].as_f64().unwrap();
    assert!((1.0..1.3).contains(&(needed / (4000.0 * 110e3))), "{needed}");

    let table = succeed(&mut command(&site, &format!("{words} --report page.html")));
    let page = fs::read_to_string(site.scratch("page.html")).unwrap();
    for column in ["shared read", "NAS total", "NAS calls"] {
        assert!(table.contains(column), "{table}");
        assert!(page.contains(&format!("<th>{column}</th>")) && page.contains(&format!("<dt>{column}</dt>")));
    }
}

#[test]
fn names_stay_text_in_the_report_the_terminal_and_exports() {
    let site = imported();
    let table = succeed(&mut command(&site, "sim job.trace --report page.html"));
    assert!(table.contains("locked on") && table.contains("onerror") && !table.contains('\x1b'), "{table}");

    let page = fs::read_to_string(site.scratch("page.html")).unwrap();
    assert!(page.contains("&lt;img src=x") && page.contains("locked on"));
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(["<img", "<script", "<link", "url("].iter().all(|outside| !page.contains(outside)));

    let csv = succeed(&mut command(&site, "trace show job.trace --format csv"));
    assert_eq!(csv.lines().filter(|row| row.contains(",\"./=1+1")).count(), 2 * FILES as usize);
    let lines = succeed(&mut command(&site, "trace show job.trace --format jsonl"));
    let records = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(records.filter(|record| record["record"] == "open").count(), 2 * FILES as usize);
}

#[test]
fn the_report_explains_its_words_and_keeps_its_axis_near_the_dataset() {
    let site = imported();
    succeed(&mut command(&site, "sim job.trace --cache-size 100GiB --report page.html"));
    let page = fs::read_to_string(site.scratch("page.html")).unwrap();
    for word in ["belady", "oracle", "busy", "late"] {
        assert!(page.contains(&format!("<dt>{word}</dt><dd>")), "{word}");
    }
    let chart = page.split("<svg").nth(1).unwrap();
    let mut ticks = chart.lines().filter_map(|line| line.replace(',', "").parse::<f64>().ok());
    assert_eq!(ticks.next_back(), Some(120.0));
}

#[test]
fn tune_writes_a_config_that_reaches_its_target_and_mounts() {
    let site = imported();
    let advice = succeed(&mut command(&site, "tune job.trace --target 80% --memory 4MiB -o tuned.toml"));
    assert!(advice.contains("The smallest cache tried that reaches 80.0%"), "{advice}");
    let seconds = |flags: &str| -> f64 {
        let document = json(&site, &format!("sim job.trace --policy foreread --json {flags}"));
        document["runs"][0]["epochs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|epoch| epoch["seconds"].as_f64().unwrap())
            .sum()
    };
    assert!(seconds("--nas-round-trip 0") / seconds("--config tuned.toml") >= 0.8);
    site.put("file", b"data");
    assert_eq!(site.mount(&["--config", site.scratch("tuned.toml").to_str().unwrap()]).read("file"), b"data");
}

#[test]
fn tune_says_when_bandwidth_is_the_limit() {
    let advice = succeed(&mut command(&imported(), "tune job.trace --nas-bandwidth 20MB/s"));
    assert!(advice.contains("95.0% is unreachable: the NAS's bandwidth is the limit"), "{advice}");
}

#[test]
fn a_mounts_trace_replays_without_the_data() {
    let site = Site::remote();
    let files = site.dataset("train", 200, 1000);
    let mount = site.mount(&["--trace", site.scratch("live.trace").to_str().unwrap()]);
    (0..2).for_each(|_| mount.check_dataset(&files, 1000));
    mount.unmount();
    fs::remove_dir_all(site.behind("train")).unwrap();
    let document = json(&site, "sim live.trace --policy none --json");
    assert_eq!(document["dataset"]["files"], 200);
    let epochs = document["runs"][0]["epochs"].as_array().unwrap();
    assert_eq!(epochs.iter().map(|epoch| &epoch["nas_bytes"]).collect::<Vec<_>>(), [200_000, 200_000]);
}

#[test]
fn a_reader_that_looks_at_each_files_end_first_pays_a_round_trip_more_without_a_cache() {
    let seconds = |first_read: u64| {
        let site = Site::remote();
        let files = site.dataset("train", 50, 10_000);
        let mount =
            site.mount(&["--no-passthrough", "--trace", site.scratch("live.trace").to_str().unwrap()]);
        for name in &files {
            let file = fs::File::open(mount.path(name)).unwrap();
            file.read_exact_at(&mut [0; 100], first_read).unwrap();
            file.read_exact_at(&mut [0; 10_000], 0).unwrap();
        }
        mount.unmount();
        let document = json(&site, "sim live.trace --policy none --nas-round-trip 10s --json");
        document["runs"][0]["epochs"][0]["seconds"].as_f64().unwrap()
    };
    assert_eq!([0, 9_900].map(|offset| (seconds(offset) / 500.0).round()), [3.0, 4.0]);
}

#[test]
fn mistakes_are_refused_and_overwrite_nothing() {
    let site = imported();
    fs::write(site.scratch("bad.csv"), "time,path\n1,a.jpg\nsoon,b.jpg\n").unwrap();
    fs::write(site.scratch("bad.toml"), "\u{feff}memory = \"1GiB\"\r\n[tuning]\r\nfetches = 3\r\n").unwrap();
    fs::write(site.scratch("size.toml"), "memory = 1024\ncache-size = \"lots\"\n").unwrap();
    let mut newer = fs::read(site.scratch("job.trace")).unwrap();
    newer[22] = 7;
    fs::write(site.scratch("newer.trace"), newer).unwrap();
    let contents = || ["job", "job.trace"].map(|name| fs::read(site.scratch(name)).unwrap());
    let before = contents();
    for (words, cause) in [
        ("sim job", "job: this is not a foreread trace"),
        ("sim newer.trace", "format version 7"),
        ("sim job.trace --cache-size 0.1", "write it like 200GiB or 10%"),
        ("sim job.trace --config bad.toml", "bad.toml: line 3"),
        ("sim job.trace --config size.toml", "size.toml: line 2"),
        ("sim job.trace --report job.trace", "is not a report"),
        ("sim --files 4G", "past the limit"),
        ("sim --shared-cache-size half", "write it like 200GiB or 10%"),
        ("sim --shared-cache-bandwidth 1GB/s", "--shared-cache-size"),
        ("sim --shared-cache-size 50% --policy lru", "add it to --policy"),
        ("tune job.trace -o job", "is not a file that tune wrote"),
        ("trace import job -o job", "is not an imported trace"),
        ("trace import bad.csv -o job.trace", "bad.csv: line 3: \"soon\" is not a time"),
    ] {
        let output = run(&mut command(&site, words));
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && complaint.contains(cause),
            "{words}: {complaint}"
        );
    }
    assert!(contents() == before);
}

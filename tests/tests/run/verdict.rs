//! The verdict's figures are those that the NAS and the job would count, and its advice helps when it is followed.

use std::time::Duration;

use foreread_tests::{Behaviour, KIB, MIB, Random, Site, run};

use crate::job::{Job, both_forms, line, run_on};

fn site_at(round_trip_ms: u64, bytes_per_second: Option<u64>) -> Site {
    Site::slow(Behaviour {
        round_trip: Duration::from_millis(round_trip_ms),
        bytes_per_second,
        ..Behaviour::default()
    })
}

fn verdict_of(site: &Site, flags: &[&str], script: &str) -> String {
    let output = run(run_on(site).args(flags).current_dir(&site.source).args(["--", "sh", "-ec", script]));
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    said
}

#[test]
fn runs_that_share_a_mount_each_get_their_own_figures() {
    let site = Site::remote();
    site.dataset("a", 30, KIB);
    site.dataset("b", 5, 2 * KIB);
    for run in both_forms(&site) {
        let jobs = [(); 3].map(|()| Job::start(run().arg("--no-passthrough")));
        assert_eq!(jobs[0].ask(r#"for file in "$DATA"/a/*; do cat "$file"; done | wc -c"#), "30720");
        assert_eq!(jobs[1].ask(r#"cat "$DATA"/b/* | wc -c"#), "10240");
        let [many, few, none] = jobs.map(Job::finish);
        for (said, opens, bytes) in
            [(many, "30 ", "30 KiB read"), (few, "5 ", "10 KiB read"), (none, "0 ", "0 B read")]
        {
            assert!(line(&said, "reads:").starts_with(opens), "{said}");
            assert_eq!(line(&said, "bytes:"), bytes);
        }
    }
}

#[test]
fn the_bytes_fetched_stand_beside_the_bytes_read() {
    let site = site_at(0, None);
    site.put("shard", &vec![0; 2 * MIB]);
    let said = verdict_of(&site, &["--no-passthrough"], "cat shard >/dev/null");
    assert_eq!(site.nas().counters().bytes_read, 2 * MIB as u64);
    assert_eq!(line(&said, "bytes:"), "2 MiB fetched from the source; 2 MiB read");
}

#[test]
fn the_bytes_fetched_include_what_the_source_reads_ahead() {
    let site = site_at(0, None);
    site.put("shard", &vec![0; 64 * MIB]);
    let said = verdict_of(&site, &["--cache-size=1MiB"], "head -c 100 shard >/dev/null");
    let sent = site.nas().counters().bytes_read as usize;
    assert!(sent > 4 * KIB, "the source read nothing ahead");
    assert!(line(&said, "bytes:").starts_with(&format!("{} KiB fetched", sent / KIB)), "{sent}: {said}");
}

#[test]
fn the_file_that_cost_the_waiting_is_named_and_draws_no_advice() {
    let site = site_at(0, Some(2_000_000));
    site.put("train.bin", &vec![0; 6 * MIB]);
    site.put("config", b"small");
    let said = verdict_of(&site, &["--cache-size=1MiB"], "cat config train.bin >/dev/null");
    assert!(line(&said, "slowest:").starts_with("train.bin ("), "{said}");
    assert!(!said.contains("advice"), "{said}");
}

#[test]
fn the_cache_size_that_is_advised_ends_the_second_fetches() {
    const FILES: usize = 60;
    let site = site_at(20, None);
    let (mut files, mut random) = (site.dataset("train", FILES, 100 * KIB), Random(1));
    site.rest();
    let mut epoch = || {
        random.shuffle(&mut files);
        String::from_iter(files.iter().map(|file| format!(" {}", file.display())))
    };
    let script = format!("cat {} {} {} >/dev/null", epoch(), epoch(), epoch());
    let said = verdict_of(&site, &["--memory=1MiB", "--cache-size=1MiB"], &script);
    let size =
        line(&said, "advice:").split_whitespace().skip_while(|word| *word != "--cache-size").nth(1).unwrap();

    let before = site.nas().counters().bytes_read;
    let said = verdict_of(&site, &["--memory=1MiB", "--cache-size", size], &script);
    assert!(site.nas().counters().bytes_read - before <= (FILES * 100 * KIB) as u64, "{said}");
    assert!(!said.contains("advice"), "{said}");
}

#[test]
fn a_limit_is_blamed_only_while_it_is_there() {
    let site = site_at(0, None);
    site.put("shard", &vec![0; 6 * MIB]);
    let advice = |flags: &[&str]| {
        verdict_of(&site, flags, "cat shard >/dev/null").contains("advice: raise max-bandwidth")
    };
    assert!(advice(&["--cache-size=0", "--max-bandwidth=2MB/s"]));
    assert!(!advice(&["--cache-size=0"]));
}

#[test]
fn warm_counts_a_path_that_is_missing() {
    let site = site_at(0, None);
    site.dataset("train", 3, KIB);
    let script = r#"(ls train/*; echo train/gone.jpg) | "$FOREREAD" warm . --from-file - >&2 || true"#;
    let said = verdict_of(&site, &[], script);
    assert!(said.contains("cached: 3 of 4 files (75.0%)"), "{said}");
}

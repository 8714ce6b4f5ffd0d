//! What `run` says of a job, and that `status` says the same. Times are checked only against lower bounds that
//! the slow file system guarantees.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use foreread_slowfs::{Behaviour, Nas};
use foreread_tests::{Site, binary, eventually, foreread, run, succeed};

fn site_at(round_trip_ms: u64) -> Site {
    Site::slow(Behaviour { round_trip: Duration::from_millis(round_trip_ms), ..Behaviour::default() })
}

/// `foreread run PLACES FLAGS`, with a script that has the first place as `$1`, and foreread as `$2`.
fn job(site: &Site, places: &[&Path], flags: &[&str], script: &str) -> Command {
    let mut command = foreread();
    command.arg("run").args(places).arg("--cache-dir").arg(&site.cache).args(flags);
    command.args(["--", "sh", "-ec", script, "sh"]).arg(places[0]).arg(binary());
    command
}

/// The job's output, and foreread's.
fn outputs(command: &mut Command) -> (String, String) {
    let output = run(command);
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{out}{err}");
    (out, err)
}

#[track_caller]
fn line<'a>(text: &'a str, label: &str) -> &'a str {
    let found =
        text.lines().find_map(|line| line.trim_start_matches("foreread: ").trim().strip_prefix(label));
    found.unwrap_or_else(|| panic!("no {label} in\n{text}")).trim()
}

/// The figure before `words`, in seconds.
#[track_caller]
fn seconds_before(text: &str, words: &str) -> f64 {
    let before = text.split_once(words).unwrap_or_else(|| panic!("no {words} in\n{text}")).0;
    let mut figure = before.split_whitespace().rev();
    let scale = if figure.next() == Some("ms") { 0.001 } else { 1.0 };
    scale * figure.next().unwrap().parse::<f64>().unwrap()
}

/// Shell words for a dataset's files, in an order that no loader is known to make.
fn scrambled(files: usize) -> String {
    let mut order: Vec<_> = (0..files).collect();
    order.sort_by_key(|&i| foreread_tests::bytes(i as u64, 8));
    order.iter().map(|i| format!("{i:06}.jpg ")).collect()
}

#[test]
fn a_job_that_reads_past_the_mount_is_warned_while_it_runs() {
    let site = Site::remote();
    site.put("train/file", b"data");
    let script = r#"exec 3<"$1/train/file"
                    for i in $(seq 300); do "$2" status "$MOUNT" | grep ^Problem && exit; sleep 0.1; done; false"#;
    let mut command = job(&site, &[&site.source, &site.mountpoint], &[], script);
    let (status, said) = outputs(command.env("MOUNT", &site.mountpoint));
    let problem = line(&status, "Problem");
    assert!(problem.contains("train/file past the mount") && problem.contains("in place"), "{problem}");
    assert_eq!(line(&said, "problem:"), problem);
    assert_eq!(
        said.lines().filter(|line| line.contains("WARN") && line.contains(problem)).count(),
        1,
        "{said}"
    );
}

#[test]
fn a_dataset_on_another_nas_is_pointed_out() {
    let (site, other) = (site_at(0), site_at(0));
    other.dataset("train", 50, 10);
    let script = r#"for i in $(seq 20); do
                        for file in "$OTHER"/train/*; do exec 3<"$file"; sleep 0.02; done
                        "$2" status "$1" | grep ^Problem && exit
                    done; false"#;
    let (_, said) = outputs(job(&site, &[&site.source], &[], script).env("OTHER", &other.source));
    assert!(line(&said, "problem:").contains("a source that holds it"), "{said}");
}

#[test]
fn a_nas_that_is_mounted_inside_the_source_is_not_taken_for_another() {
    let (site, inner) = (Site::local(), Site::local());
    inner.dataset("train", 30, 10);
    fs::create_dir(site.behind("nas")).unwrap();
    let _nas = Nas::mount(&inner.backing, &site.behind("nas"), Behaviour::default()).unwrap();
    let script = r#"for file in "$1"/nas/train/*; do exec 3<"$file"; sleep 0.04; done; "$2" status "$1/nas""#;
    let (status, said) = outputs(&mut job(&site, &[&site.source], &[], script));
    assert!(line(&status, "Reads").starts_with("30 opens") && !said.contains("past the mount"), "{said}");
}

#[test]
fn a_job_that_reads_nothing_is_told_so() {
    let site = site_at(0);
    let (_, said) = outputs(&mut job(&site, &[&site.source], &[], "true"));
    assert!(said.contains("read no file"), "{said}");

    site.put("file", b"data");
    let (_, said) = outputs(&mut job(&site, &[&site.source], &[], r#""$2" warm "$1""#));
    assert!(line(&said, "bytes:").starts_with("4 B fetched") && !said.contains("read no file"), "{said}");
}

#[test]
fn time_in_writes_is_reported_and_gets_the_advice() {
    let site = site_at(50);
    let script = r#"exec 3>"$1/events"; for step in $(seq 40); do echo loss >&3; done; "$2" status "$1""#;
    let (status, said) = outputs(&mut job(&site, &[&site.source], &[], script));
    for text in [&status, &said] {
        assert!(seconds_before(text, "for writes") >= 2.0, "{text}");
    }
    assert!(line(&said, "advice:").contains("local disk"), "{said}");
    assert_eq!(line(&status, "Advice"), line(&said, "advice:"));
}

#[test]
fn time_in_metadata_is_reported() {
    let site = site_at(50);
    (0..20).for_each(|i| site.put(format!("class{i}/file"), b"data"));
    let (_, said) = outputs(&mut job(&site, &[&site.source], &[], r#"find "$1" >/dev/null"#));
    assert!(seconds_before(&said, "for metadata") >= 0.5, "{said}");
}

#[test]
fn time_in_calls_that_need_no_source_is_reported() {
    let site = site_at(0);
    site.put("file", &[0; 10_000]);
    site.outwait(Duration::ZERO);
    let script = r#"dd if="$1/file" of=/dev/null bs=1; "$2" status "$1""#;
    let has_figure = |text: &String| {
        text.contains("in the mount itself") && seconds_before(text, "in the mount itself") > 0.0
    };
    // On full cores, the job may be preempted in every request, and never sleep.
    eventually("both give the figure", || {
        let (status, said) = outputs(&mut job(&site, &[&site.source], &["--no-passthrough"], script));
        [status, said].iter().all(has_figure)
    });
}

#[test]
fn opening_each_file_twice_earns_no_hits() {
    let site = site_at(0);
    // Files in directories of their own, which nothing lists, cannot be fetched ahead.
    (0..10).for_each(|i| site.put(format!("{i}/a/b/c/image.kind{i}"), b"data"));
    let script = r#"cat $(for i in $(seq 0 9); do echo "$1/$i/a/b/c/image.kind$i" "$1/$i/a/b/c/image.kind$i"; done) >/dev/null
                    "$2" status "$1""#;
    let (status, said) = outputs(&mut job(&site, &[&site.source], &[], script));
    assert_eq!(line(&said, "reads:"), "20 opens for 10 reads, 0.0% hits, 0.0% late");
    assert_eq!(line(&status, "Reads"), line(&said, "reads:"));
}

#[test]
fn a_good_validation_pass_does_not_speak_for_the_training_before_it() {
    let site = site_at(10);
    site.dataset("images", 150, 20_000);
    let script = format!(
        r#"cd "$1/images"; ls >/dev/null; cat {} >/dev/null; cat * >/dev/null; "$2" status ."#,
        scrambled(150)
    );
    let flags = ["--cache-size", "200KB", "--memory", "1MB"];
    let (status, said) = outputs(&mut job(&site, &[&site.source], &flags, &script));
    assert!(seconds_before(&said, "for reads") >= 1.0, "{said}");
    assert!(line(&said, "waits:").contains("the order is unknown"), "{said}");
    assert_eq!(line(&status, "Advice"), line(&said, "advice:"));
    let whole_run = line(&status, "all epochs:").split(", stalled").next().unwrap();
    let predicted: f64 = whole_run.split([' ', '%']).nth(3).unwrap().parse().unwrap();
    assert!(predicted <= 50.0, "{whole_run}");
}

#[test]
fn captions_and_weights_draw_no_remarks_and_an_empty_cache_is_not_blamed() {
    let site = site_at(5);
    site.put("base.safetensors", b"weights");
    for image in site.dataset("train/10_cat", 40, 1000) {
        site.put(image.with_extension("txt"), b"a photo of a cat");
    }
    // As sd-scripts does: the weights a few times, every caption, and then the images in buckets.
    let script = format!(
        r#"for i in 1 2 3 4 5 6; do cat "$1/base.safetensors"; done >/dev/null
           cd "$1/train/10_cat"; for caption in *.txt; do cat "$caption"; done >/dev/null
           cat {} >/dev/null; "$2" status ."#,
        scrambled(40)
    );
    let (status, said) = outputs(&mut job(&site, &[&site.source], &["--cache-size", "1G"], &script));
    for remark in ["manifest:", "(1 file)", "grow the cache", "larger cache", "--cache-size"] {
        assert!(!status.contains(remark) && !said.contains(remark), "{remark} in\n{status}{said}");
    }
    assert!(line(&status, "Job").starts_with("train/10_cat"), "{status}");
}

#[test]
fn on_a_mount_that_was_there_the_verdict_leaves_out_what_came_before() {
    let site = site_at(0);
    let files = site.dataset("train", 3, 10);
    let mount = site.mount(&[]);
    mount.check_dataset(&files, 10);
    let (_, said) =
        outputs(&mut job(&site, &[&site.mountpoint], &[], r#"cat "$1/train/000000.jpg" >/dev/null"#));
    assert!(line(&said, "reads:").starts_with("1 open, 100% hits"), "{said}");
    assert!(line(&said, "all jobs: bytes:").starts_with("0 B fetched"), "{said}");
}

#[test]
fn the_scout_is_on_the_path_unless_it_is_turned_off() {
    let site = site_at(0);
    let script =
        r#"test -e "${PYTHONPATH%%:*}/sitecustomize.py" && echo "$FOREREAD_SCOUT" || echo "$PYTHONPATH""#;
    let said = |flags: &[&str], variable: &str| {
        succeed(
            job(&site, &[&site.source], flags, script)
                .env("PYTHONPATH", "/own")
                .env("FOREREAD_NO_SCOUT", variable),
        )
    };
    assert_eq!(said(&[], "").trim_end(), site.source.to_str().unwrap());
    assert_eq!([said(&["--no-scout"], ""), said(&[], "1")], ["/own\n"; 2]);
}

#[test]
fn status_says_how_the_scout_fares() {
    let site = site_at(0);
    site.dataset("train", 2, 10);
    let mount = site.mount(&[]);
    // A message of version 1, as docs/internals/hint-message.md lays it out.
    let send = |ending: u8, paths: &[u8]| {
        let mut message = [&[1, ending][..], &[0; 18], paths].concat();
        message.resize(16_000, 0);
        let root = File::open(&site.mountpoint).unwrap();
        // SAFETY: the request reads 16,000 bytes, which the message has.
        assert!(unsafe { libc::ioctl(root.as_raw_fd(), 0x7e80_4672, message.as_ptr()) } >= 0);
    };
    assert!(!mount.command("status", "").contains("Scout"));
    send(0, b"train/000001.jpg\0train/000000.jpg\0");
    assert_eq!(line(&mount.command("status", ""), "Scout"), "named 2 reads ahead of the job");
    send(4, b"");
    assert!(line(&mount.command("status", ""), "Scout").contains("the scout crashed"));
    assert_eq!(mount.status()["usage"]["scout_failures"], 1);
}

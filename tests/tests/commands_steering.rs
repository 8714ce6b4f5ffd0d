//! Seeing and steering a live mount.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use foreread_tests::{Behaviour, KIB, MIB, Mount, Random, Site, User, eventually, foreread, run, succeed};

fn is_cached(mount: &Mount, name: impl AsRef<Path>) -> bool {
    run(foreread().args(["warm", "--check"]).arg(mount.path(name))).status.success()
}

fn write_list(site: &Site, names: &[PathBuf]) -> PathBuf {
    let lines: Vec<_> = names.iter().map(|name| name.as_os_str().as_bytes()).collect();
    fs::write(site.scratch("list"), lines.join(&b'\n')).unwrap();
    site.scratch("list")
}

#[test]
fn warm_fetches_a_tree_once_and_evict_drops_it() {
    let site = Site::slow(Behaviour::default());
    let names = site.dataset("train/cats", 40, 10 * KIB);
    site.dataset("val", 5, KIB);
    let mount = site.mount(&[]);
    assert!(!is_cached(&mount, "train"));
    assert_eq!(site.nas().counters().bytes_read, 0);

    assert_eq!(mount.command("warm", "train"), "cached: 40 of 40 files (100%), 400 KiB\n");
    assert!(is_cached(&mount, "train") && !is_cached(&mount, "val"));
    assert_eq!(site.nas().counters().bytes_read, 400 * KIB as u64);
    mount.read(&names[7]);
    assert_eq!(mount.total("hits"), 1);

    assert_eq!(mount.command("evict", "train"), "evicted: 40 files\n");
    assert!(!is_cached(&mount, &names[30]));
    assert!(names.iter().all(|name| site.behind(name).exists()));
}

#[test]
fn dropping_and_refreshing_do_not_walk_the_share() {
    let site = Site::slow(Behaviour::default());
    site.put("read/file", b"data");
    (0..200).for_each(|i| site.put(format!("untouched/{i}/file"), b"data"));
    let mount = site.mount(&[]);
    mount.command("pin", "read");
    let before = site.nas().counters().operations;
    assert_eq!(mount.command("refresh", ""), "refreshed: 1 file\n");
    assert_eq!(mount.command("unpin", ""), "unpinned: 1 file\n");
    assert_eq!(mount.command("evict", ""), "evicted: 1 file\n");
    assert!(site.nas().counters().operations - before < 100);
}

#[test]
fn warm_follows_links_to_files_in_the_mount_only() {
    let site = Site::remote();
    site.dataset("blobs", 3, KIB);
    fs::create_dir(site.behind("split")).unwrap();
    fs::write(site.scratch("outside"), b"data").unwrap();
    for (name, target) in [
        ("relative", "../blobs/000000.jpg".into()),
        ("absolute", site.mountpoint.join("blobs/000001.jpg")),
        ("chained", "relative".into()),
        ("loop", "loop".into()),
        ("directory", "..".into()),
        ("outside", site.scratch("outside")),
    ] {
        symlink::<PathBuf, _>(target, site.behind("split").join(name)).unwrap();
    }
    let mount = site.mount(&[]);
    assert_eq!(mount.command("warm", "split"), "cached: 2 of 2 files (100%), 2 KiB\n");
    assert!(is_cached(&mount, "blobs/000001.jpg") && !is_cached(&mount, "blobs/000002.jpg"));
}

#[test]
fn warm_says_what_it_could_not_do() {
    let site = Site::remote();
    site.dataset("train", 30, 100 * KIB);
    let mount = site.mount(&["--cache-size", "1MiB"]);
    for (name, complaint) in [("train", "not all of it fits"), ("no\x1bne", r"no\u{1b}ne: No such file")] {
        let output = run(foreread().arg("warm").arg(mount.path(name)));
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
    }
}

#[test]
fn warm_does_not_count_files_that_its_later_ones_evicted() {
    let site = Site::local();
    site.dataset("train", 1000, 8 * KIB);
    let mount = site.mount(&["--cache-size", "5MiB"]);
    let output = run(foreread().arg("warm").arg(mount.path("train")));
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let said = String::from_utf8(output.stdout).unwrap();
    let cached: usize = said.split(' ').nth(1).unwrap().parse().unwrap();
    assert!((1..=5 * KIB / 8).contains(&cached), "{said}");
}

#[test]
fn a_list_warms_only_its_files_however_it_names_them() {
    let site = Site::remote();
    let names = site.dataset("train", 8, KIB);
    let odd = Path::new("train").join(OsStr::from_bytes(b"caf\xe9 1.jpg"));
    site.put(&odd, b"odd");
    symlink(&site.mountpoint, site.scratch("link")).unwrap();
    let mount = site.mount(&[]);
    let listed = [
        mount.path(&names[0]),
        site.source.join(&names[1]),
        site.scratch("link").join(&names[2]),
        odd.clone(),
    ];
    let list = write_list(&site, &listed);
    succeed(foreread().arg("warm").arg(&site.mountpoint).arg("--from-file").arg(&list));
    assert!([&names[0], &names[1], &names[2], &odd].iter().all(|name| is_cached(&mount, name)));
    assert_eq!(mount.status()["cached_files"], 4);

    let list = File::open(write_list(&site, &["000005.jpg".into()])).unwrap();
    succeed(foreread().args(["warm", "--from-file", "-"]).stdin(list).current_dir(mount.path("train")));
    assert!(is_cached(&mount, &names[5]));
}

#[test]
fn a_list_longer_than_one_message_arrives_whole() {
    let site = Site::remote();
    let name = Path::new(&"d".repeat(250)).join("f".repeat(250));
    site.put(&name, b"data");
    site.put("last", b"data");
    let mount = site.mount(&[]);
    let mut names = vec![name; 5 * MIB / 500];
    names.extend(["last".into(), "missing".into()]);
    let list = write_list(&site, &names);
    let output = run(foreread().arg("hint").arg(&site.mountpoint).arg("--order").arg(&list));
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && complaint.contains(&format!("1 path of {}", names.len())),
        "{complaint}"
    );
    let first_missing = format!("line {}: 'missing'", names.len());
    assert!(complaint.contains(&first_missing), "{complaint}");
    let output = run(foreread().arg("warm").arg(&site.mountpoint).arg("--from-file").arg(&list));
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(&first_missing));
    assert!(is_cached(&mount, "last"));
}

#[test]
fn pinned_files_outlast_pressure_and_a_remount() {
    let site = Site::remote();
    site.dataset("keep", 5, 100 * KIB);
    site.dataset("other", 40, 100 * KIB);
    let flags = ["--cache-size", "2MiB"];
    site.mount(&flags).command("pin", "keep");
    let mount = site.mount(&flags);
    run(foreread().arg("warm").arg(mount.path("other")));
    assert!(is_cached(&mount, "keep"));
    assert!(mount.status()["plan"]["pinned_bytes"].as_u64().unwrap() >= 500 * KIB as u64);
    mount.command("unpin", "keep");
    assert_eq!(mount.status()["plan"]["pinned_bytes"], 0);
}

#[test]
fn refresh_shows_a_change_before_the_ttl() {
    let site = Site::slow(Behaviour::default());
    site.put("a/file", b"old");
    let mount = site.mount(&["--metadata-ttl", "indefinite"]);
    mount.command("warm", "a");
    assert_eq!(mount.read("a/file"), b"old");
    assert!(!mount.path("a/added").exists());
    site.put("a/file", b"newer");
    site.put("a/added", b"added");
    assert_eq!(mount.read("a/file"), b"old");
    mount.command("refresh", "");
    assert_eq!((mount.read("a/file"), mount.read("a/added")), (b"newer".to_vec(), b"added".to_vec()));
}

#[test]
fn an_interrupted_warm_stops_fetching() {
    let site = Site::slow(Behaviour::default());
    site.dataset("train", 2000, 10 * KIB);
    let mount = site.mount(&["--max-bandwidth", "1MB/s"]);
    let mut warm = foreread().arg("warm").arg(mount.path("train")).stdout(Stdio::null()).spawn().unwrap();
    eventually("it fetches", || site.nas().counters().bytes_read > 0);
    warm.kill().unwrap();
    warm.wait().unwrap();
    eventually("fetching stops", || {
        let before = site.nas().counters().bytes_read;
        std::thread::sleep(Duration::from_secs(1));
        site.nas().counters().bytes_read == before
    });
    assert!(!is_cached(&mount, "train"));
}

#[test]
fn a_hinted_order_is_recognised_and_shown() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    let mut names = site.dataset("train", 400, 10 * KIB);
    Random(1).shuffle(&mut names);
    let mount = site.mount(&["--cache-size", "400KiB", "--memory", "1MiB"]);
    succeed(foreread().arg("hint").arg(&site.mountpoint).arg("--order").arg(write_list(&site, &names)));
    names[..200].iter().for_each(|name| drop(mount.read(name)));
    let status = mount.status();
    let stream = &status["streams"][0];
    assert!(
        stream["locked_at_seconds"].is_number() && stream["epoch"]["predicted"].as_u64() > Some(150),
        "{status}"
    );
    assert_eq!(stream["root"], "train");
    assert!(mount.command("status", "train").contains(stream["sentence"].as_str().unwrap()));
}

#[test]
#[ignore = "needs root"]
fn an_operators_hint_reaches_another_users_job() {
    let site = Site::slow(Behaviour::default());
    let mut names = site.dataset("train", 200, 10 * KIB);
    Random(1).shuffle(&mut names);
    let mount = site.mount(&["--allow-other", "--cache-size", "400KiB"]);
    let read = |names: &[PathBuf]| {
        User { id: 60_001, groups: &[] }.act(|| names.iter().for_each(|name| drop(mount.read(name))))
    };
    read(&names[..20]);
    succeed(foreread().arg("hint").arg(&site.mountpoint).arg("--order").arg(write_list(&site, &names[20..])));
    read(&names[20..120]);
    let status = mount.status();
    let streams = status["streams"].as_array().unwrap();
    assert!(streams.len() == 1 && streams[0]["epoch"]["predicted"].as_u64() > Some(80), "{status}");
}

#[test]
fn metrics_agree_with_status_and_outlive_a_restart() {
    let site = Site::remote();
    site.put("file", b"data");
    // No other test binds this address, so the port stays free.
    let address = TcpListener::bind("127.0.0.95:0").unwrap().local_addr().unwrap();
    let mount = site.mount(&["--metrics-addr", &address.to_string()]);
    let assert_scraped = |line: &str| {
        let (mut connection, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        connection.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        connection.read_to_string(&mut reply).unwrap();
        assert!(
            reply.starts_with("HTTP/1.1 200") && reply.lines().any(|l| l == line),
            "no {line} in {reply}"
        );
    };
    mount.read("file");
    mount.read("file");
    assert_scraped("foreread_opens_total 2");
    assert_scraped(&format!("foreread_hits_total {}", mount.total("hits")));
    mount.await_restart(mount.kill_server());
    assert_scraped("foreread_restarts_total 1");
}

#[test]
fn settings_reload_but_a_bad_file_changes_nothing() {
    let site = Site::remote();
    site.dataset("train", 30, 100 * KIB);
    let config = site.scratch("foreread.toml");
    fs::write(&config, "cache-size = \"64MiB\"").unwrap();
    let mount = site.mount(&["--config", config.to_str().unwrap()]);
    mount.command("warm", "train");

    fs::write(&config, "cache-size = \"1MiB\"").unwrap();
    let on_disk = || mount.objects().iter().map(|(_, metadata)| metadata.len()).sum::<u64>();
    eventually("the cache shrinks", || on_disk() <= MIB as u64 && mount.status()["cache_size"] == MIB);

    let replace = |text: &str| {
        fs::write(site.scratch("new"), text).unwrap();
        fs::rename(site.scratch("new"), &config).unwrap();
    };
    replace("cache-size = \"2MiB\"\nmax-bandwidth = \"fast\"");
    eventually("status names the line", || mount.problems().concat().contains("line 2 (`max-bandwidth"));
    assert_eq!(mount.status()["cache_size"], MIB);

    replace("cache-size = \"3MiB\"\nread-only = true");
    eventually("status asks for a remount", || mount.problems().concat().contains("remount"));
    mount.await_restart(mount.kill_server());
    assert_eq!(mount.status()["cache_size"], 3 * MIB);
    fs::write(mount.path("still-writable"), b"").unwrap();

    replace("cache-size = \"3MiB\"");
    eventually("the problem is gone", || mount.problems().is_empty());
}

#[test]
fn a_config_map_swap_is_followed() {
    let site = Site::remote();
    let volume = site.scratch("volume");
    // As the kubelet does it: a new directory, a link to it renamed over `..data`, and the old one removed.
    let publish = |megabytes: usize| {
        let version = format!("..{megabytes}");
        fs::create_dir_all(volume.join(&version)).unwrap();
        fs::write(volume.join(&version).join("foreread.toml"), format!("cache-size = \"{megabytes}MiB\""))
            .unwrap();
        symlink(&version, volume.join("..data_tmp")).unwrap();
        fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
        let _ = fs::remove_dir_all(volume.join(format!("..{}", megabytes - 1)));
    };
    publish(1);
    symlink("..data/foreread.toml", volume.join("foreread.toml")).unwrap();
    let mount = site.mount(&["--config", volume.join("foreread.toml").to_str().unwrap()]);
    for megabytes in 2..=4 {
        publish(megabytes);
        eventually("the new size is in force", || mount.status()["cache_size"] == megabytes * MIB);
    }
}

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let site = Site::remote();
    let config = site.scratch("foreread.toml");
    fs::write(&config, "cache-size = \"1MiB\"\nmemory = \"1MiB\"\nread-only = true").unwrap();
    let mut command = site.mount_command(&["--memory", "3 MiB"]);
    command.env("FOREREAD_CONFIG", &config).env("FOREREAD_FLAGS", "not a setting");
    command.env("FOREREAD_CACHE_SIZE", "2MiB").env("FOREREAD_MEMORY", "2MiB");
    let mount = Mount::start(&site, command);
    assert_eq!(fs::write(mount.path("new"), b"").unwrap_err().raw_os_error(), Some(libc::EROFS));

    fs::write(&config, "cache-size = \"9MiB\"\nmax-operations = 900\nread-only = true").unwrap();
    eventually("the file is reloaded", || mount.log().contains("reloaded"));
    let status = mount.status();
    assert!(status["cache_size"] == 2 * MIB && status["memory"] == 3 * MIB, "{status}");
}

//! Bad input gets one line with its cause and remedy. Nothing is deleted, and nothing is left mounted.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use foreread_tests::{Site, foreread, is_mounted, names, run};

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let output = run(command);
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {}, {complaint}", output.status);
    assert_eq!(complaint.lines().count(), 1, "{complaint}");
    let (told, remedy) = complaint.rsplit_once("; ").unwrap_or_else(|| panic!("no remedy in {complaint}"));
    assert!(told.contains(cause) && remedy.len() > 5, "no '{cause}' in {complaint}");
    assert!(!complaint.trim_end().contains(char::is_control), "{complaint:?}");
}

fn mount(source: &Path, point: &Path, cache: &Path) -> Command {
    let mut command = foreread();
    command.arg("mount").args([source, point]).arg("--cache-dir").arg(cache);
    command
}

#[test]
fn directories_that_cannot_serve_are_refused_untouched() {
    let site = Site::local();
    site.put("file", b"data");
    let (source, point, cache) = (&site.source, &site.mountpoint, &site.cache);
    let foreign = site.scratch("foreign");
    fs::create_dir(&foreign).unwrap();
    fs::set_permissions(&foreign, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(foreign.join("thesis.tex"), b"years").unwrap();
    std::os::unix::fs::symlink(source, site.scratch("link")).unwrap();

    for (mut command, cause) in [
        (mount(&site.scratch("no\x1b[2J\nsuch"), point, cache), "does not exist"),
        (mount(&source.join("file"), point, cache), "is not a directory"),
        (mount(source, source, cache), "is also the source"),
        (mount(source, &site.scratch("link/below"), cache), "is inside the source"),
        (mount(source, &foreign, cache), "is not empty"),
        (mount(source, &foreign.join("thesis.tex"), cache), "cannot use the mount point"),
        (mount(source, point, &point.join("cache")), "is inside the mount point"),
        (mount(source, point, &source.join("cache")), "is inside the source"),
        (mount(source, point, &foreign), "such as thesis.tex"),
        (mount(source, point, &foreign.join("thesis.tex")), "is a file"),
        (mount(source, point, &foreign.join("thesis.tex/cache")), "cannot write to the cache directory"),
        (site.mount_command(&["--trace", foreign.join("thesis.tex").to_str().unwrap()]), "is not a trace"),
    ] {
        assert_refused(&mut command, cause);
        assert!(!is_mounted(point) && !cache.exists());
    }
    assert_eq!(names(source), ["file"]);
    assert_eq!(names(&foreign), ["thesis.tex"]);
    assert_eq!(fs::read(foreign.join("thesis.tex")).unwrap(), b"years");
    assert_eq!(fs::metadata(&foreign).unwrap().permissions().mode() & 0o777, 0o755);
}

#[test]
fn settings_that_cannot_serve_are_refused() {
    let site = Site::local();
    let config = site.scratch("foreread.toml");
    fs::write(&config, "memory = \"1G\"\ncache-size = \"lots\"\n").unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (flags, cause) in [
        (["--cache-size", "lots"], "--cache-size: \"lots\""),
        (["--memory", "-1G"], "--memory"),
        (["--metadata-ttl", "soon"], "--metadata-ttl"),
        (["--max-bandwidth", "fast"], "--max-bandwidth"),
        (["--config", config.to_str().unwrap()], "line 2 (`cache-size"),
        (["--config", site.scratch("none.toml").to_str().unwrap()], "cannot read the config file"),
        (["--trace", site.scratch("none/trace").to_str().unwrap()], "cannot write the trace"),
        (["--metrics-addr", &taken.local_addr().unwrap().to_string()], "cannot serve metrics"),
    ] {
        assert_refused(&mut site.mount_command(&flags), cause);
    }
    assert_refused(site.mount_command(&[]).env("FOREREAD_MIN_FREE", "some"), "FOREREAD_MIN_FREE");
    assert!(!is_mounted(&site.mountpoint) && !site.cache.exists());
}

/// Runs `foreread mount` in a mount namespace of its own, after `setup` has changed that.
fn mount_after(setup: &str, site: &Site) -> Command {
    let inner = site.mount_command(&[]);
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &format!("{setup} && exec \"$@\""), "sh"]);
    command.arg(inner.get_program()).args(inner.get_args()).env("CACHE", &site.cache);
    command
}

#[test]
fn a_machine_without_fuse_or_a_writable_cache_is_told_so() {
    let site = Site::local();
    fs::create_dir(&site.cache).unwrap();
    assert_refused(&mut mount_after("mount -t tmpfs none /dev", &site), "/dev/fuse");
    assert_refused(&mut mount_after("mount -t tmpfs -o ro none \"$CACHE\"", &site), "Read-only");
}

#[test]
fn what_a_live_mount_holds_is_refused_to_a_second() {
    let site = Site::remote();
    site.put("file", b"data");
    let live = site.mount(&[]);
    let (other_point, other_cache) = (site.scratch("other-mount"), site.scratch("other-cache"));
    assert_refused(&mut mount(&site.source, &site.mountpoint, &other_cache), "is busy");
    assert_refused(&mut mount(&site.source, &other_point, &site.cache), "is in use by the mount at");
    assert!(!other_point.exists() && !other_cache.exists());
    assert_eq!(live.read("file"), b"data");
    assert_eq!(live.total("opens"), 1);
}

#[test]
fn commands_refuse_what_is_not_a_foreread_mount() {
    let site = Site::slow(Default::default());
    for verb in ["status", "top", "unmount", "warm", "evict"] {
        assert_refused(foreread().arg(verb).arg(&site.source), "is not in a foreread mount");
    }
    assert_refused(&mut mount(&site.backing, &site.source, &site.cache), "is busy");
    assert!(site.nas().is_mounted());
}

#[test]
fn bad_lists_and_hints_are_refused() {
    let site = Site::remote();
    site.put("a/file", b"data");
    let mount = site.mount(&[]);
    let list = site.scratch("list");
    for (text, flags, cause) in [
        ("", &["--order"][..], "is empty"),
        ("a/file\n../outside\n", &["--order"], "line 2"),
        ("nothing\nthere\n", &["--list"], "none of the paths"),
        ("1\ntwo\n", &["--indices"], "line 2"),
        ("1\n5\n", &["--len", "5", "--indices"], "index 5 is outside"),
    ] {
        fs::write(&list, text).unwrap();
        assert_refused(foreread().arg("hint").arg(&site.mountpoint).args(flags).arg(&list), cause);
    }
    assert_refused(foreread().arg("unmount").arg(mount.path("a")), "is inside a mount");
    assert_refused(foreread().arg("top").arg(&site.mountpoint), "needs a terminal");
    assert_eq!(mount.read("a/file"), b"data");
}

#[test]
fn a_command_without_its_separator_is_pointed_out() {
    let site = Site::local();
    for words in [
        &["python", "train.py"][..],
        &["mnt", "python", "train.py", "--lr", "1"],
        &["python", "-m", "x"],
        &[],
    ] {
        assert_refused(foreread().arg("run").arg(&site.source).args(words), "found no command");
    }
    assert!(run(foreread().args(["run", "--help"])).status.success());
}

/// What `foreread run SOURCE FLAGS -- true` logs, in the site's scratch directory, with a home inside that.
fn log_of_run(site: &Site, flags: &[&str]) -> String {
    let mut command = foreread();
    command.arg("run").args([&site.source, &site.mountpoint]).args(flags).args(["--", "true"]);
    let output = run(command.current_dir(site.scratch("")).env("HOME", site.scratch("home")));
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn sizes_that_are_unlikely_to_be_meant_draw_a_warning() {
    let site = Site::local();
    let log = |flag| log_of_run(&site, &["--cache-dir=cache", flag]);
    assert!(log("--cache-size=20").contains("only 20 bytes; if you meant more, add a unit"));
    assert!(log("--memory=512").contains("--memory is only 512 bytes"));
    assert!(log("--cache-size=900PB").contains("holds only"));
    assert!(!log("--cache-size=20M").contains("WARN") && !log("--cache-size=0").contains("WARN"));
}

#[test]
fn a_tilde_that_the_shell_left_is_the_home_directory() {
    let site = Site::local();
    fs::create_dir(site.scratch("home")).unwrap();
    fs::write(site.scratch("home/settings"), "").unwrap();
    log_of_run(&site, &["--cache-dir=~/cache", "--trace=~/trace", "--config=~/settings"]);
    assert!(site.scratch("home/cache").is_dir() && site.scratch("home/trace").is_file());
    assert!(!site.scratch("~").exists());
}

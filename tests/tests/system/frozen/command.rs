//! `foreread freeze`, and the files that `--frozen` refuses.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Output;

use foreread_tests::{Behaviour, Site, foreread, is_mounted, names, run, succeed};

use super::{freeze, overwrite_keeping_mtime};

fn check(site: &Site, view: &Path) -> (Option<i32>, String) {
    let output = run(foreread().args(["freeze", "--check"]).arg(view).arg(&site.source));
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn assert_refused(output: Output, cause: &str) {
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && complaint.contains(cause), "{complaint}");
    assert_eq!(complaint.lines().count(), 1, "{complaint}");
}

#[test]
fn check_lists_what_differs() {
    let site = Site::remote();
    ["same", "grown", "overwritten", "chmod", "old/file"].iter().for_each(|name| site.put(name, b"one"));
    symlink("same", site.behind("link")).unwrap();
    let view = freeze(&site);
    site.put("labels.cache", b"left out");
    assert_eq!(check(&site, &view), (Some(0), String::new()));

    site.put("grown", b"three");
    overwrite_keeping_mtime(&site.behind("overwritten"), b"two");
    fs::set_permissions(site.behind("chmod"), Permissions::from_mode(0o755)).unwrap();
    fs::remove_dir_all(site.behind("old")).unwrap();
    fs::remove_file(site.behind("link")).and_then(|()| symlink("grown", site.behind("link"))).unwrap();
    site.put(OsStr::from_bytes(b"new/\x1b[2J\n\xff"), b"");
    site.outwait(std::time::Duration::ZERO);
    let expected = "changed\tchmod\tmode\nchanged\tgrown\tsize\nchanged\tlink\ttarget\nadded\tnew/\n\
        added\tnew/\\u{1b}[2J\\n\\xff\nremoved\told/\nremoved\told/file\nchanged\toverwritten\tctime\n";
    assert_eq!(check(&site, &view), (Some(1), expected.into()));
}

#[test]
fn freeze_and_check_ask_the_server_and_not_its_client() {
    let attribute_cache = std::time::Duration::from_secs(600);
    let site = Site::slow(Behaviour { attribute_cache, ..Behaviour::default() });
    site.put("file", b"one");
    let view = freeze(&site);
    site.put("file", b"three");
    assert_eq!(check(&site, &view), (Some(1), "changed\tfile\tsize\n".into()));
    site.put("file", b"eleven");
    let view = freeze(&site);
    assert_eq!(fs::read(site.source.join("file")).unwrap(), b"eleven");
    assert_eq!(check(&site, &view), (Some(0), String::new()));
}

#[test]
fn a_view_may_lie_in_its_own_dataset() {
    let site = Site::local();
    site.put("file", b"bytes");
    let view = site.source.join("view");
    for _first_and_again in 0..2 {
        succeed(foreread().arg("freeze").arg(&site.source).arg("--output").arg(&view));
        assert_eq!(check(&site, &view), (Some(0), String::new()));
    }
    site.put("later", b"bytes");
    let mut job = foreread();
    job.arg("run").arg(&site.source).arg("--cache-dir").arg(&site.cache).arg("--frozen").arg(&view);
    assert_eq!(succeed(job.args(["--no-scout", "--", "ls"]).arg(&site.source)), "file\n");
}

#[test]
fn a_running_mount_is_neither_frozen_nor_given_a_view() {
    let site = Site::local();
    site.put("file", b"bytes");
    let (view, mount) = (freeze(&site), site.mount(&[]));
    let frozen = run(foreread().arg("freeze").arg(&site.mountpoint).arg("--output").arg(&view));
    assert_refused(frozen, "is in a foreread mount");
    let config = site.scratch("config.toml");
    fs::write(&config, format!("frozen = {view:?}")).unwrap();
    let jobs = || {
        let job = || {
            let mut job = foreread();
            job.env("FOREREAD_LOG", "warn").arg("run").arg(&site.mountpoint);
            job
        };
        let mut jobs = [job(), job(), job()];
        jobs[0].arg("--frozen").arg(&view);
        jobs[1].env("FOREREAD_FROZEN", &view);
        jobs[2].arg("--config").arg(&config);
        jobs.map(|mut job| run(job.args(["--", "true"])))
    };
    jobs().into_iter().for_each(|job| assert_refused(job, "--frozen would have no effect"));
    mount.unmount();
    let mount = site.mount(&["--frozen", view.to_str().unwrap()]);
    assert_eq!(mount.status()["frozen"], view.to_str().unwrap());
    assert!(jobs().iter().all(|job| job.status.success()));
}

#[test]
fn a_failed_freeze_leaves_the_output_as_it_was() {
    let site = Site::slow(Behaviour::default());
    site.put("file", b"bytes");
    let freeze_to =
        |output: &Path| run(foreread().arg("freeze").arg(&site.source).arg("--output").arg(output));
    assert_refused(freeze_to(&site.behind("file")), "is not a frozen view");
    assert_refused(freeze_to(&site.scratch("missing/view")), "cannot write");
    assert_eq!(fs::read(site.behind("file")).unwrap(), b"bytes");

    let view = freeze(&site);
    let before = (fs::read(&view).unwrap(), names(site.scratch("")));
    site.nas().set(|nas| nas.fail_all = Some(libc::EIO));
    assert_refused(freeze_to(&view), "Input/output error");
    assert_eq!((fs::read(&view).unwrap(), names(site.scratch(""))), before);
}

#[test]
fn a_bad_view_is_refused_before_anything_is_mounted() {
    let (site, other) = (Site::local(), Site::local());
    site.dataset("train", 10, 1);
    other.put("another", b"dataset");
    let good = fs::read(freeze(&site)).unwrap();
    let with = |at: usize, byte: u8| [&good[..at], &[byte], &good[at + 1..]].concat();
    let view = site.scratch("bad");
    let mount = |view: &Path| run(site.mount_command(&["--frozen"]).arg(view));
    for (contents, cause) in [
        (with(200, !good[200]), "is damaged"),
        ([&good[..], b"\n"].concat(), "is damaged"),
        (good[..good.len() - 1].to_vec(), "is cut short"),
        (with(16, 2), "newer foreread"),
        (b"train/000000.jpg\n".to_vec(), "is not a frozen view"),
        (Vec::new(), "is not a frozen view"),
    ] {
        fs::write(&view, contents).unwrap();
        assert_refused(mount(&view), cause);
        assert_eq!(check(&site, &view), (Some(2), String::new()));
    }
    assert_refused(mount(&site.scratch("missing")), "cannot read the frozen view");
    assert_refused(mount(&site.backing), "is not a frozen view");
    assert_refused(mount(&freeze(&other)), "holds none of its names");
    assert!(!is_mounted(&site.mountpoint) && !site.cache.exists());
}

//! Older kernels, stricter containers, and sources that are not like NFS.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, LARGE, MIB, Mount, SMALL, Site, User, bytes, errno, fail_newer_calls, foreread, names, succeed,
};
use rustix::fs::{Access, access};

const OWNER: User = User { id: 60_001, groups: &[] };
const STRANGER: User = User { id: 60_002, groups: &[] };
/// What an old kernel answers, and what an old seccomp profile does.
const REFUSALS: [i32; 2] = [libc::ENOSYS, libc::EPERM];

#[test]
#[ignore = "needs root"]
fn users_keep_their_own_rights_without_the_calls_after_linux_4_18() {
    for refusal in REFUSALS {
        let site = Site::remote();
        let files = [("a/open", LARGE, 0o644), ("a/private", SMALL, 0o600), ("closed/open", SMALL, 0o644)];
        files.iter().for_each(|(name, size, _)| site.put(name, &bytes(1, *size)));
        for (name, _, mode) in files.into_iter().chain([("closed", 0, 0o700)]) {
            chown(site.behind(name), Some(OWNER.id), Some(OWNER.id)).unwrap();
            fs::set_permissions(site.behind(name), Permissions::from_mode(mode)).unwrap();
        }
        let mut command = site.mount_command(&["--allow-other"]);
        fail_newer_calls(&mut command, refusal);
        let mount = Mount::start(&site, command);
        for _before_and_after_a_restart in 0..2 {
            OWNER.act(|| {
                files.iter().for_each(|(name, size, _)| mount.check(name, 1, *size));
                access(mount.path("a/private"), Access::READ_OK | Access::WRITE_OK).unwrap();
                fs::write(mount.path("closed/new"), b"bytes").unwrap();
                assert_eq!(names(mount.path("closed")).len(), 2);
            });
            STRANGER.act(|| {
                mount.check("a/open", 1, LARGE);
                assert!(access(mount.path("a/open"), Access::WRITE_OK).is_err());
                assert!(access(mount.path("a/private"), Access::READ_OK).is_err());
                assert_eq!(errno(File::open(mount.path("a/private"))), libc::EACCES);
                assert_eq!(errno(fs::metadata(mount.path("closed/open"))), libc::EACCES);
            });
            mount.await_restart(mount.kill_server());
        }
        mount.unmount();
    }
}

#[test]
#[ignore = "needs root"]
fn run_and_doctor_work_without_the_calls_after_linux_4_18() {
    for refusal in REFUSALS {
        let site = Site::remote();
        site.put("a/file", b"bytes");
        let [mut run, mut doctor] = [foreread(), foreread()];
        run.arg("run").arg(&site.source).arg("--cache-dir").arg(&site.cache);
        run.args(["--", "cat"]).arg(site.source.join("a/file"));
        doctor.arg("doctor").arg("--cache-dir").arg(&site.cache);
        [&mut run, &mut doctor].into_iter().for_each(|command| fail_newer_calls(command, refusal));
        assert_eq!(succeed(&mut run), "bytes");
        assert!(succeed(&mut doctor).contains("ok    FUSE"));
    }
}

/// A mount without passthrough stands for that source.
#[test]
#[ignore = "needs root"]
fn a_source_that_bypasses_the_page_cache_is_read_once() {
    const SIZE: usize = 8 * MIB;
    let (mut inner, mut outer) = (Site::slow(Behaviour::default()), Site::local());
    inner.put("file", &bytes(1, SIZE));
    inner.passthrough = false;
    let source = inner.mount_warm(&["--allow-other"]);
    outer.source = inner.mountpoint.clone();
    let mount = outer.mount(&["--allow-other"]);
    let sent = || {
        let io = fs::read_to_string(format!("/proc/{}/io", source.server_pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<usize>().ok()).unwrap()
    };
    let before = sent();
    mount.check("file", 1, SIZE);
    // Pages that were asked for in vain may still be on their way.
    thread::sleep(Duration::from_millis(300));
    let sent = sent() - before;
    assert!((SIZE..SIZE + SIZE / 10).contains(&sent), "{sent} bytes were sent for {SIZE}");
}

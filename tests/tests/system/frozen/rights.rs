//! The source, and not the view, says who may read.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::time::Duration;

use foreread_tests::{Behaviour, Site, User, errno, names, run};

use super::{freeze, mount_frozen};

const OWNER: User = User { id: 60_001, groups: &[] };
const READER: User = User { id: 60_002, groups: &[] };
const STRANGER: User = User { id: 60_003, groups: &[] };
const TTL: Duration = Duration::from_secs(1);
const SHARED: &[&str] = &["--allow-other", "--metadata-ttl", "1s"];

fn own(site: &Site, name: &str, mode: u32) {
    chown(site.behind(name), Some(OWNER.id), Some(OWNER.id)).unwrap();
    fs::set_permissions(site.behind(name), Permissions::from_mode(mode)).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_shared_mount_follows_the_sources_present_word() {
    let site = Site::remote();
    let files = ["private", "tightened", "closed/file", "closing/file", "opening/file"];
    files.iter().for_each(|name| site.put(name, b"bytes"));
    [("private", 0o600), ("tightened", 0o644), ("closed", 0o700), ("closing", 0o755), ("opening", 0o700)]
        .into_iter()
        .for_each(|(name, mode)| own(&site, name, mode));
    let mount = mount_frozen(&site, &freeze(&site), SHARED);
    let is_shut_out = |dir: &str| {
        assert_eq!(errno(fs::read_dir(mount.path(dir))), libc::EACCES, "{dir}");
        assert_eq!(errno(fs::metadata(mount.path(dir).join("file"))), libc::EACCES, "{dir}");
        assert_eq!(errno(fs::metadata(mount.path(dir).join("absent"))), libc::EACCES, "{dir}");
    };
    OWNER.act(|| files.iter().for_each(|name| assert_eq!(mount.read(name), b"bytes")));
    READER.act(|| {
        assert_eq!(errno(File::open(mount.path("private"))), libc::EACCES);
        is_shut_out("closed");
        assert_eq!(names(mount.path("closing")), ["file"]);
        ["tightened", "closing/file"].iter().for_each(|name| assert_eq!(mount.read(name), b"bytes"));
    });

    [("tightened", 0o600), ("closing", 0o700), ("opening", 0o755)]
        .into_iter()
        .for_each(|(name, mode)| own(&site, name, mode));
    site.outwait(TTL);
    OWNER.act(|| files.iter().for_each(|name| assert_eq!(mount.read(name), b"bytes")));
    READER.act(|| {
        assert_eq!(errno(File::open(mount.path("tightened"))), libc::EACCES);
        is_shut_out("closing");
        is_shut_out("opening");
    });
}

#[test]
#[ignore = "needs root"]
fn a_copy_of_a_file_that_has_gone_is_for_its_owner_and_its_earlier_readers() {
    let site = Site::remote();
    let files = ["file", "dir/file"];
    files.iter().for_each(|name| site.put(name, b"bytes"));
    [("file", 0o644), ("dir/file", 0o644), ("dir", 0o755)]
        .into_iter()
        .for_each(|(name, mode)| own(&site, name, mode));
    let mount = mount_frozen(&site, &freeze(&site), SHARED);
    let read_all = || files.iter().for_each(|name| assert_eq!(mount.read(name), b"bytes"));
    READER.act(read_all);
    fs::remove_file(site.behind("file")).and_then(|()| fs::remove_dir_all(site.behind("dir"))).unwrap();
    site.outwait(TTL);
    READER.act(read_all);
    OWNER.act(read_all);
    STRANGER.act(|| {
        files
            .iter()
            .for_each(|name| assert_eq!(errno(File::open(mount.path(name))), libc::ENODATA, "{name}"));
        assert_eq!(errno(fs::read_dir(mount.path("dir"))), libc::ENODATA);
    });
}

#[test]
#[ignore = "needs root"]
fn a_private_mount_loses_its_copies_when_the_source_shuts_it_out() {
    let site = Site::slow(Behaviour { root_squash: true, ..Behaviour::default() });
    site.put("dir/file", b"bytes");
    let mount = mount_frozen(&site, &freeze(&site), &SHARED[1..]);
    assert_eq!(mount.read("dir/file"), b"bytes");
    own(&site, "dir", 0o700);
    site.outwait(TTL);
    assert_eq!(errno(File::open(mount.path("dir/file"))), libc::EACCES);
}

#[test]
#[ignore = "needs root"]
fn an_unreadable_directory_fails_the_freeze_unless_it_is_excluded() {
    let site = Site::slow(Behaviour { root_squash: true, ..Behaviour::default() });
    site.put("open/file", b"bytes");
    site.put("shut/file", b"bytes");
    let view = site.scratch("view");
    let freeze = |flags: &[&str]| {
        run(foreread_tests::foreread().arg("freeze").arg(&site.source).arg("--output").arg(&view).args(flags))
    };
    for mode in [0o700, 0o744] {
        own(&site, "shut", mode);
        let refused = freeze(&[]);
        let complaint = String::from_utf8_lossy(&refused.stderr);
        assert!(!refused.status.success() && complaint.contains("shut") && complaint.contains("--exclude"));
        assert!(!view.exists());
    }
    assert!(freeze(&["--exclude", "sh?t"]).status.success());
    assert_eq!(names(mount_frozen(&site, &view, &[]).path("")), ["open"]);
}

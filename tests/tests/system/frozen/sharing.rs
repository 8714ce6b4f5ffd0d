//! With a frozen view, the shared cache alone can serve a node.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use foreread_tests::{
    Behaviour, LARGE, MIB, SMALL, Site, User, Valkey, assert_same, bytes, errno, read_range,
};

use super::{doomed_files, freeze, mount_frozen};

#[test]
fn files_in_the_shared_cache_cost_the_source_one_open_for_each_directory_and_class() {
    let (site, valkey) = (Site::slow(Behaviour::default()), Valkey::start(&[]));
    let (small, large) = (site.dataset("small", 200, 1000), site.dataset("large", 5, LARGE));
    fs::set_permissions(site.behind(&small[7]), Permissions::from_mode(0o600)).unwrap();
    site.put("small/empty", b"");
    let (view, url) = (freeze(&site), valkey.url());
    let flags = ["--shared-cache-no-key", "--shared-cache", &url, "--metadata-ttl", "1h"];
    // A mount without the view fills it, to show that both name the entries alike.
    let first = site.mount(&flags);
    first.command("warm", "");
    first.await_offers();

    let neighbour = site.neighbour();
    let second = mount_frozen(&neighbour, &view, &flags);
    let before = site.nas().counters();
    for name in &small {
        rustix::fs::access(second.path(name), rustix::fs::Access::READ_OK).unwrap();
    }
    second.check_dataset(&small, 1000);
    second.check_dataset(&large, LARGE);
    assert_eq!(second.read("small/empty"), b"");
    let after = site.nas().counters();
    assert_eq!(after.bytes_read, before.bytes_read);
    assert!(after.opens - before.opens <= 3, "{before:?} {after:?}");
    assert!(after.operations - before.operations < 30, "{before:?} {after:?}");
}

#[test]
fn a_lost_version_is_served_from_the_shared_cache_until_that_loses_it_too() {
    let (site, valkey) = (Site::remote(), Valkey::start(&[]));
    let (files, lose) = doomed_files(&site);
    let (view, url) = (freeze(&site), valkey.url());
    let flags = ["--shared-cache-no-key", "--shared-cache", &url];
    let first = mount_frozen(&site, &view, &flags);
    first.command("warm", "");
    first.await_offers();
    lose();

    let neighbour = site.neighbour();
    let second = mount_frozen(&neighbour, &view, &flags);
    let (file, at) = (File::open(second.path(&files[1].0)).unwrap(), 2 * MIB + 12_288);
    assert_same(&read_range(&file, at, 100).unwrap(), &bytes(1, LARGE)[at..at + 100], "a small read");
    drop(file);
    files.iter().for_each(|(name, size)| second.check(name, 1, *size));

    valkey.ask(&["FLUSHALL"]);
    second.command("evict", "");
    for (name, _) in &files {
        assert_eq!(errno(fs::read(second.path(name))), libc::ENODATA, "{name}");
    }
    assert_eq!(valkey.key_count(), 0, "no new bytes are offered under the old version");
}

#[test]
#[ignore = "needs root"]
fn a_mount_for_several_users_asks_the_source_about_each_file() {
    let (site, valkey) = (Site::slow(Behaviour::default()), Valkey::start(&[]));
    let (owner, other) = (User { id: 60_001, groups: &[] }, User { id: 60_002, groups: &[] });
    for name in ["open", "tightened", "gone"] {
        site.put(name, &bytes(1, SMALL));
        chown(site.behind(name), Some(owner.id), None).unwrap();
    }
    let (view, url) = (freeze(&site), valkey.url());
    let flags = ["--shared-cache-no-key", "--shared-cache", &url, "--allow-other"];
    let first = mount_frozen(&site, &view, &flags);
    first.command("warm", "");
    first.await_offers();
    fs::set_permissions(site.behind("tightened"), Permissions::from_mode(0o600)).unwrap();
    fs::remove_file(site.behind("gone")).unwrap();

    let neighbour = site.neighbour();
    let second = mount_frozen(&neighbour, &view, &flags);
    let before = site.nas().counters().bytes_read;
    for _before_and_after_its_owner in 0..2 {
        other.act(|| {
            second.check("open", 1, SMALL);
            assert_eq!(errno(File::open(second.path("tightened"))), libc::EACCES);
            assert_eq!(errno(File::open(second.path("gone"))), libc::ENODATA);
        });
        owner.act(|| ["tightened", "gone"].iter().for_each(|name| second.check(name, 1, SMALL)));
    }
    assert_eq!(site.nas().counters().bytes_read, before);
}

#[test]
#[ignore = "needs root"]
fn a_file_that_the_source_has_refused_does_not_get_in_with_its_class() {
    let (site, valkey) = (Site::slow(Behaviour::default()), Valkey::start(&[]));
    let files = site.dataset("train", 2, 1000);
    let (view, url) = (freeze(&site), valkey.url());
    let flags = ["--shared-cache-no-key", "--shared-cache", &url, "--metadata-ttl", "1h"];
    let first = mount_frozen(&site, &view, &flags);
    first.command("warm", "");
    first.await_offers();
    fs::set_permissions(site.behind(&files[1]), Permissions::from_mode(0o600)).unwrap();
    site.nas().set(|nas| nas.root_squash = true);

    let neighbour = site.neighbour();
    let second = mount_frozen(&neighbour, &view, &flags);
    for _ in 0..2 {
        assert_eq!(errno(File::open(second.path(&files[1]))), libc::EACCES);
        second.check(&files[0], 0, 1000);
    }
}

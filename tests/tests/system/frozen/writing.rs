//! Frozen names are read-only, and a job still writes beside them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::SystemTime;

use foreread_tests::{Behaviour, Mount, SMALL, Site, both_ways, bytes, errno, eventually, names};
use rustix::fs::{Access, XattrFlags};

use super::{freeze, inventory, mount_frozen};

#[test]
fn frozen_names_refuse_every_change() {
    let site = Site::remote();
    site.put("dir/file", b"frozen");
    fs::create_dir(site.behind("empty")).unwrap();
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    let [file, dir, own, free] = ["dir/file", "empty", "own", "free"].map(|name| mount.path(name));
    fs::write(&own, b"own").unwrap();
    let before = inventory(&site.backing);
    let path = std::ffi::CString::new(file.to_str().unwrap()).unwrap();
    // SAFETY: the call only reads the C string.
    let truncated = unsafe { libc::truncate(path.as_ptr(), 0) };
    assert_eq!((truncated, std::io::Error::last_os_error().raw_os_error()), (-1, Some(libc::EROFS)));
    let attempts = [
        fs::write(&file, b"new"),
        File::options().append(true).open(&file).map(drop),
        File::open(&file).unwrap().set_modified(SystemTime::now()),
        fs::set_permissions(&file, Permissions::from_mode(0o600)),
        fs::set_permissions(&dir, Permissions::from_mode(0o700)),
        rustix::fs::setxattr(&file, "user.key", b"value", XattrFlags::empty()).map_err(Into::into),
        rustix::fs::access(&file, Access::WRITE_OK).map_err(Into::into),
        fs::remove_file(&file),
        fs::remove_dir(&dir),
        fs::rename(&file, &free),
        fs::rename(&dir, &free),
        fs::rename(&own, &file),
        fs::hard_link(&file, &free),
    ];
    for (number, attempt) in attempts.into_iter().enumerate() {
        assert_eq!(errno(attempt), libc::EROFS, "attempt {number}");
    }
    assert_eq!(inventory(&site.backing), before);
    assert_eq!(mount.read("dir/file"), b"frozen");
}

/// As Ultralytics does.
fn save_label_cache(mount: &Mount, contents: &[u8]) {
    rustix::fs::access(mount.path("labels"), Access::WRITE_OK).unwrap();
    fs::remove_file(mount.path("labels/train.cache")).unwrap();
    fs::write(mount.path("labels/train.cache.npy"), contents).unwrap();
    fs::rename(mount.path("labels/train.cache.npy"), mount.path("labels/train.cache")).unwrap();
}

#[test]
fn a_label_cache_is_replaced_and_read_by_other_ranks_and_runs_which_all_list_the_same() {
    let site = Site::remote();
    site.put("labels/train/0.txt", b"0");
    site.put("labels/train.cache", b"from before the freeze");
    let (view, neighbour) = (freeze(&site), site.neighbour());
    let (first, second) = (mount_frozen(&site, &view, &[]), mount_frozen(&neighbour, &view, &[]));
    let frozen = inventory(&first.path(""));
    assert_eq!(names(first.path("labels")), ["train"]);
    assert_eq!(first.read("labels/train.cache"), b"from before the freeze");
    save_label_cache(&first, b"first run");
    assert_eq!(second.read("labels/train.cache"), b"first run");
    assert_eq!([&first, &second].map(|mount| inventory(&mount.path(""))), [frozen.clone(), frozen.clone()]);
    first.unmount();

    let again = mount_frozen(&site, &view, &[]);
    assert_eq!(again.read("labels/train.cache"), b"first run");
    save_label_cache(&again, b"second run");
    assert_eq!(inventory(&again.path("")), frozen);
    assert_eq!(again.read("labels/train.cache"), b"second run");
}

#[test]
fn a_new_directory_is_an_ordinary_one() {
    let site = Site::remote();
    site.put("image", b"image");
    let mount = mount_frozen(&site, &freeze(&site), &[]);
    fs::create_dir_all(mount.path("runs/exp")).unwrap();
    fs::write(mount.path("runs/exp/last.tmp"), bytes(1, SMALL)).unwrap();
    fs::rename(mount.path("runs/exp/last.tmp"), mount.path("runs/exp/last.pt")).unwrap();
    assert_eq!(names(mount.path("runs/exp")), ["last.pt"]);
    assert_eq!(names(mount.path("")), ["image"]);
    mount.check("runs/exp/last.pt", 1, SMALL);
    fs::remove_dir_all(mount.path("runs")).unwrap();
    assert_eq!(names(&site.backing), ["image"]);
}

#[test]
fn a_write_to_the_same_inode_under_a_new_name_does_not_reach_a_frozen_reader() {
    for site in both_ways(Site::local) {
        site.put("file", &bytes(1, SMALL));
        site.rest();
        let mount = mount_frozen(&site, &freeze(&site), &[]);
        mount.command("warm", "");
        let reader = File::open(mount.path("file")).unwrap();
        fs::rename(site.behind("file"), site.behind("moved")).unwrap();
        let mut writer = File::options().write(true).open(mount.path("moved")).unwrap();
        std::io::Write::write_all(&mut writer, &bytes(2, SMALL)).unwrap();
        assert_ne!(reader.metadata().unwrap().ino(), writer.metadata().unwrap().ino());
        assert!(foreread_tests::read_all(&reader).unwrap() == bytes(1, SMALL));
        mount.check("file", 1, SMALL);
    }
}

#[test]
fn probes_for_absent_companions_stay_cheap_and_still_find_what_was_added() {
    const FILES: usize = 200;
    let site = Site::slow(Behaviour::default());
    let dirs = ["unchanged", "added-to"];
    dirs.iter().for_each(|dir| drop(site.dataset(dir, FILES, 1)));
    site.rest();
    let view = freeze(&site);
    site.put("added-to/000000.npy", b"early");
    let mount = mount_frozen(&site, &view, &["--metadata-ttl", "3s"]);
    for dir in dirs {
        mount.check(format!("{dir}/000000.jpg"), 0, 1);
        eventually("the probes cost few calls", || {
            let before = site.nas().counters().lookups;
            for number in 1..FILES {
                assert_eq!(errno(fs::metadata(mount.path(format!("{dir}/{number:06}.npy")))), libc::ENOENT);
            }
            site.nas().counters().lookups - before < 25
        });
    }
    assert_eq!(mount.read("added-to/000000.npy"), b"early");
    for dir in dirs {
        site.put(format!("{dir}/labels.npy"), b"late");
        assert_eq!(mount.read(format!("{dir}/labels.npy")), b"late");
        site.put(format!("{dir}/000001.npy"), b"late");
        eventually("a new companion is found", || mount.path(format!("{dir}/000001.npy")).exists());
        assert_eq!(names(mount.path(dir)).len(), FILES);
    }
}

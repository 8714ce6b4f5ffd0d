//! Names, listings and attributes are the source's.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use foreread_tests::{Behaviour, Site, errno, foreread, names, succeed};
use rustix::fs::{Dir, XattrFlags, getxattr, listxattr, removexattr, setxattr, statvfs};

#[test]
fn listings_and_attributes_match_the_source() {
    let site = Site::remote();
    site.dataset("many", 700, 3);
    site.put("file", b"bytes");
    File::open(site.behind("file"))
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::new(86_400, 999_999_999))
        .unwrap();
    symlink("../nowhere", site.behind("dangling")).unwrap();
    let mount = site.mount(&[]);
    for _cold_then_warm in 0..2 {
        for directory in ["", "many"] {
            assert_eq!(names(mount.path(directory)), names(site.source.join(directory)));
        }
        for name in ["", "many", "many/000699.jpg", "file", "dangling"] {
            let facts = |root: &Path| {
                let m = fs::symlink_metadata(root.join(name)).unwrap();
                (
                    m.mode(),
                    m.len(),
                    m.nlink(),
                    m.uid(),
                    m.gid(),
                    m.modified().unwrap(),
                    m.ctime(),
                    m.ctime_nsec(),
                )
            };
            assert_eq!(facts(&site.mountpoint), facts(&site.source), "{name}");
        }
    }
    assert_eq!(fs::read_link(mount.path("dangling")).unwrap(), Path::new("../nowhere"));
    let capacity = |path| statvfs(path).map(|disk| disk.f_blocks * disk.f_frsize).unwrap();
    assert_eq!(capacity(&site.mountpoint), capacity(&site.source));
}

#[test]
fn while_the_source_fails_a_ttl_answers_for_known_names_and_no_other_is_called_absent() {
    let site = Site::slow(Behaviour::default());
    site.put("labels/known", b"bytes");
    site.outwait(Duration::ZERO);
    let mount = site.mount(&["--metadata-ttl", "1h"]);
    mount.command("warm", "");
    let look = |errno_of_missing| {
        assert_eq!(names(mount.path("labels")), ["known"]);
        assert_eq!(mount.read("labels/known"), b"bytes");
        assert_eq!(errno(fs::metadata(mount.path("labels/missing"))), errno_of_missing);
    };
    (0..20).for_each(|_| look(libc::ENOENT));
    site.nas().set(|nas| nas.fail_all = Some(libc::EIO));
    (0..20).for_each(|_| look(libc::EIO));
}

#[test]
fn rewinddir_shows_what_was_added() {
    let site = Site::remote();
    site.put("old", b"");
    let mount = site.mount(&[]);
    let mut directory = Dir::new(File::open(mount.path("")).unwrap()).unwrap();
    let mut list = || {
        directory.rewind();
        let entries = directory.by_ref().map(|entry| entry.unwrap().file_name().to_str().unwrap().to_owned());
        let mut entries: Vec<_> = entries.collect();
        entries.sort();
        entries
    };
    assert_eq!(list(), [".", "..", "old"]);
    fs::write(mount.path("new"), b"").unwrap();
    assert_eq!(list(), [".", "..", "new", "old"]);
}

#[test]
fn removing_files_while_listing_skips_none() {
    let site = Site::remote();
    site.dataset("many", 1500, 0);
    site.dataset("other", 1500, 0);
    let mount = site.mount(&["--max-files", "2000"]);
    for (i, entry) in fs::read_dir(mount.path("many")).unwrap().enumerate() {
        fs::remove_file(entry.unwrap().path()).unwrap();
        if i == 100 {
            // This crowds the table of names.
            assert_eq!(names(mount.path("other")).len(), 1500);
        }
    }
    fs::remove_dir(mount.path("many")).unwrap();
}

#[test]
fn extended_attributes_are_the_sources() {
    let site = Site::local();
    site.put("file", b"");
    setxattr(site.behind("file"), "user.origin", b"camera", XattrFlags::empty()).unwrap();
    let mount = site.mount(&[]);
    let get = |path: &Path, name: &str| {
        let mut value = [0; 64];
        getxattr(path, name, &mut value[..]).map(|length| value[..length].to_vec())
    };
    let file = mount.path("file");
    assert_eq!(get(&file, "user.origin").unwrap(), b"camera");
    assert_eq!(get(&file, "user.label"), Err(rustix::io::Errno::NODATA));
    setxattr(&file, "user.label", b"cat", XattrFlags::CREATE).unwrap();
    assert_eq!(get(&site.behind("file"), "user.label").unwrap(), b"cat");
    assert_eq!(get(&file, "user.label").unwrap(), b"cat");
    removexattr(&file, "user.origin").unwrap();
    let mut list = [0; 256];
    let length = listxattr(&file, &mut list[..]).unwrap();
    let ours: Vec<_> =
        list[..length].split(|&byte| byte == 0).filter(|name| name.starts_with(b"user.")).collect();
    assert_eq!(ours, [b"user.label"]);
}

#[test]
fn hidden_snapshots_can_be_browsed_and_read() {
    let site = Site::slow(Behaviour { hide_snapshots: true, ..Behaviour::default() });
    let files = site.dataset("data/.snapshot/daily", 30, 1000);
    site.put("data/000000.jpg", b"today's");
    let mount = site.mount(&[]);
    assert_eq!(names(mount.path("data")), ["000000.jpg"]);
    assert_eq!(names(mount.path("data/.snapshot")), ["daily"]);
    assert_eq!(names(mount.path("data/.snapshot/daily")).len(), 30);
    mount.check_dataset(&files, 1000);
    assert_eq!(mount.read("data/000000.jpg"), b"today's");
    assert_eq!(names(mount.path("data")), ["000000.jpg"]);
}

#[test]
fn a_source_that_ignores_case_still_does() {
    let site = Site::slow(Behaviour { ignore_case: true, ..Behaviour::default() });
    site.put("Images/Cat.JPG", b"old");
    let mount = site.mount(&[]);
    assert_eq!(names(mount.path("")), ["Images"]);
    assert_eq!(names(mount.path("Images")), ["Cat.JPG"]);
    assert_eq!(mount.read("Images/Cat.JPG"), b"old");
    assert_eq!(mount.read("images/cat.jpg"), b"old");
    fs::write(mount.path("Images/CAT.jpg"), b"newer").unwrap();
    assert_eq!(mount.read("Images/Cat.JPG"), b"newer");
    assert_eq!(mount.read("images/cat.jpg"), b"newer");
    assert_eq!(names(mount.path("Images")), ["Cat.JPG"]);
}

#[test]
fn any_bytes_can_be_a_name() {
    let odd: [&[u8]; 6] =
        [b"latin-\xe9\xff", b"new\nline", b"\x1b[2Jescape", b"\"quoted\", \\", b"-", &[b'n'; 255]];
    let odd = odd.map(OsStr::from_bytes);
    let site = Site::remote();
    let directory = Path::new(OsStr::from_bytes(b"\xfe\x1b[31m\n"));
    odd.iter().for_each(|name| site.put(directory.join(name), name.as_bytes()));
    let trace = site.scratch("trace");
    for first_mount in [true, false] {
        let mount = site.mount(&["--trace", trace.to_str().unwrap()]);
        assert_eq!(names(mount.path(directory)), names(site.source.join(directory)));
        let mut printed = if first_mount { mount.command("warm", directory) } else { String::new() };
        odd.iter().for_each(|name| assert_eq!(mount.read(directory.join(name)), name.as_bytes()));
        assert_eq!(mount.total("hits"), odd.len() as u64);
        let too_long = OsString::from_vec(vec![b'n'; 256]);
        assert_eq!(errno(File::create(mount.path(&too_long))), libc::ENAMETOOLONG);
        printed += &(mount.command("status", "") + &mount.log());
        mount.unmount();
        printed += &succeed(foreread().args(["trace", "show"]).arg(&trace));
        assert!(!printed.contains('\x1b'), "a name's escape reached the terminal: {printed:?}");
        fs::remove_file(&trace).unwrap();
    }
}

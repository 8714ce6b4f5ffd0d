//! Nobody reads through the mount or the cache what the source denies them.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use foreread_tests::{Behaviour, LARGE, SMALL, Site, Tmpfs, User, both_ways, bytes, errno, names};
use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};

const TEAM: u32 = 70_000;
const OWNER: User = User { id: 60_001, groups: &[] };
const TEAMMATE: User = User { id: 60_002, groups: &[1234, TEAM] };
const STRANGER: User = User { id: 60_003, groups: &[] };
const SHARED: &[&str] = &["--allow-other"];

fn own(path: impl AsRef<Path>, group: u32, mode: u32) {
    chown(&path, Some(OWNER.id), Some(group)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
#[ignore = "needs root"]
fn owners_groups_and_modes_hold_for_cached_files() {
    for site in both_ways(Site::remote) {
        for (name, size, mode) in
            [("private", SMALL, 0o600), ("team", LARGE, 0o640), ("closed/open", SMALL, 0o644)]
        {
            site.put(name, &bytes(1, size));
            own(site.behind(name), TEAM, mode);
        }
        own(site.behind("closed"), TEAM, 0o700);
        let mount = site.mount(SHARED);
        for _cold_then_warm in 0..2 {
            OWNER.act(|| {
                assert_eq!(names(mount.path("closed")), ["open"]);
                mount.check("private", 1, SMALL);
                mount.check("team", 1, LARGE);
                mount.check("closed/open", 1, SMALL);
            });
            TEAMMATE.act(|| {
                mount.check("team", 1, LARGE);
                assert_eq!(errno(File::open(mount.path("private"))), libc::EACCES);
                assert_eq!(errno(File::options().write(true).open(mount.path("team"))), libc::EACCES);
            });
            for user in [STRANGER, User { groups: &[], ..TEAMMATE }] {
                user.act(|| {
                    for name in ["private", "team", "closed/open"] {
                        assert_eq!(errno(File::open(mount.path(name))), libc::EACCES, "{name}");
                    }
                    assert_eq!(errno(fs::read_dir(mount.path("closed"))), libc::EACCES);
                    assert_eq!(errno(fs::metadata(mount.path("closed/open"))), libc::EACCES);
                    assert_eq!(errno(fs::remove_file(mount.path("team"))), libc::EACCES);
                    assert!(rustix::fs::access(mount.path("private"), rustix::fs::Access::READ_OK).is_err());
                });
            }
        }
    }
}

/// A POSIX ACL that gives the owner read and write, one named user `named`, and everyone else `others`.
fn set_acl(path: &Path, user: User, named: u16, others: u16) {
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in
        [(1u16, 6, !0), (2, named, user.id), (4, others, !0), (0x10, 4, !0), (0x20, others, !0)]
    {
        acl.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        acl.extend(id.to_le_bytes());
    }
    setxattr(path, "system.posix_acl_access", &acl, XattrFlags::empty()).unwrap();
}

#[test]
#[ignore = "needs root"]
fn acls_that_only_the_server_knows_hold() {
    for site in both_ways(Site::remote) {
        site.put("granted", b"bytes");
        site.put("denied", b"bytes");
        set_acl(&site.behind("granted"), TEAMMATE, 4, 0);
        set_acl(&site.behind("denied"), TEAMMATE, 0, 4);
        let mount = site.mount(SHARED);
        for _cold_then_warm in 0..2 {
            for (user, allowed, refused) in [(TEAMMATE, "granted", "denied"), (STRANGER, "denied", "granted")]
            {
                user.act(|| {
                    assert_eq!(mount.read(allowed), b"bytes");
                    assert_eq!(errno(File::open(mount.path(refused))), libc::EACCES);
                });
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_right_taken_away_is_gone() {
    for site in both_ways(Site::remote) {
        let files = ["here", "elsewhere", "directory/file"];
        files.iter().for_each(|name| site.put(name, b"bytes"));
        let mount = site.mount(&["--allow-other", "--metadata-ttl", "1s"]);
        STRANGER.act(|| files.map(|name| mount.read(name)));
        own(mount.path("here"), TEAM, 0o600);
        own(mount.path("directory"), TEAM, 0o700);
        for name in ["here", "directory/file"] {
            assert_eq!(STRANGER.act(|| errno(File::open(mount.path(name)))), libc::EACCES, "{name}");
        }
        own(site.behind("elsewhere"), TEAM, 0o600);
        site.outwait(Duration::from_secs(1));
        assert_eq!(OWNER.act(|| mount.read("elsewhere")), b"bytes");
        assert_eq!(STRANGER.act(|| errno(File::open(mount.path("elsewhere")))), libc::EACCES);
    }
}

#[test]
#[ignore = "needs root"]
fn new_files_belong_to_their_creator() {
    let site = Site::remote();
    own(&site.backing, TEAM, 0o770);
    let mount = site.mount(SHARED);
    TEAMMATE.act(|| {
        fs::write(mount.path("file"), b"mine").unwrap();
        fs::create_dir(mount.path("directory")).unwrap();
        symlink("file", mount.path("link")).unwrap();
    });
    for name in ["file", "directory", "link"] {
        let metadata = fs::symlink_metadata(site.behind(name)).unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), (TEAMMATE.id, TEAMMATE.id), "{name}");
    }
    assert_eq!(STRANGER.act(|| errno(fs::write(mount.path("theirs"), b""))), libc::EACCES);
}

#[test]
#[ignore = "needs root"]
fn a_private_dataset_is_read_ahead_under_root_squash() {
    for site in both_ways(Site::with_root_squash) {
        let files = site.dataset("private", 300, 1000);
        files.iter().for_each(|name| own(site.behind(name), TEAM, 0o600));
        own(site.behind("private"), TEAM, 0o700);
        assert_eq!(errno(fs::read(site.source.join(&files[0]))), libc::EACCES);
        let mount = site.mount(SHARED);
        OWNER.act(|| {
            assert_eq!(names(mount.path("private")).len(), 300);
            mount.check_dataset(&files, 1000);
            fs::write(mount.path("private/checkpoint"), b"bytes").unwrap();
        });
        assert!(mount.status()["plan"]["prefetched"].as_u64().unwrap() > 100, "{}", mount.status());
        assert_eq!(errno(fs::read(mount.path(&files[0]))), libc::EACCES);
    }
}

#[test]
#[ignore = "needs root"]
fn without_allow_other_the_mount_is_private() {
    let site = Site::remote();
    site.put("file", b"bytes");
    let mount = site.mount(&[]);
    assert_eq!(STRANGER.act(|| errno(File::open(mount.path("file")))), libc::EACCES);
}

#[test]
fn the_cache_is_private_to_its_owner() {
    let site = Site::remote();
    fs::create_dir(&site.cache).unwrap();
    fs::set_permissions(&site.cache, Permissions::from_mode(0o755)).unwrap();
    let _mount = site.mount(&[]);
    for path in [site.cache.clone(), site.cache.join("control.sock")] {
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn a_swapped_in_symlink_does_not_lead_the_daemon_outside() {
    for site in both_ways(Site::remote) {
        let outside = site.scratch("outside");
        fs::create_dir(&outside).unwrap();
        for name in ["known", "unknown"] {
            fs::write(outside.join(name), b"secret").unwrap();
        }
        site.put("directory/known", b"public");
        site.put("file", b"public");
        let mount = site.mount(&["--metadata-ttl", "1h"]);
        // Held without following links, so that only the daemon can be the one who follows.
        let directory = File::open(mount.path("directory")).unwrap();
        let open = |at: &File, name: &str, flags| {
            rustix::fs::openat(at, name, flags | rustix::fs::OFlags::NOFOLLOW, rustix::fs::Mode::RWXU)
                .map(File::from)
        };
        let root = File::open(mount.path("")).unwrap();
        assert!(mount.path("directory/known").exists() && mount.path("file").exists());

        fs::remove_dir_all(site.behind("directory")).unwrap();
        symlink(&outside, site.behind("directory")).unwrap();
        fs::remove_file(site.behind("file")).unwrap();
        symlink(outside.join("known"), site.behind("file")).unwrap();
        site.outwait(Duration::ZERO);

        for (at, name) in [(&directory, "known"), (&directory, "unknown"), (&root, "file")] {
            if let Ok(file) = open(at, name, rustix::fs::OFlags::RDONLY) {
                assert_ne!(foreread_tests::read_all(&file).unwrap_or_default(), b"secret", "{name}");
            }
            let _ = open(at, name, rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::TRUNC);
        }
        let _ = open(&directory, "planted", rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::CREATE);
        assert_eq!(names(&outside).len(), 2);
        assert_eq!(fs::read(outside.join("known")).unwrap(), b"secret");
    }
}

#[test]
fn a_manifest_does_not_lead_the_daemon_outside() {
    // The source is a directory of the NAS, so that a read beside it shows in the counters.
    const SECRET: usize = 900_000;
    let mut site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    site.put("secret.jpg", &bytes(1, SECRET));
    let secret = site.source.join("secret.jpg");
    (site.backing, site.source) = (site.backing.join("share"), site.source.join("share"));
    let files = site.dataset("images", 200, 100);
    symlink("../..", site.behind("images/up")).unwrap();
    symlink(&secret, site.behind("images/link.jpg")).unwrap();
    let mut lines: Vec<_> = files.iter().map(|name| name.display().to_string()).collect();
    for escape in ["../secret.jpg", "images/up/secret.jpg", "images/link.jpg", secret.to_str().unwrap()] {
        lines.insert(150, escape.to_owned());
    }
    site.put("train.txt", lines.join("\n").as_bytes());
    let mount = site.mount(&[]);
    mount.read("train.txt");
    mount.check_dataset(&files, 100);
    assert!(
        mount.status()["plan"]["prefetched"].as_u64().unwrap() > 0,
        "the manifest was not followed at all"
    );
    assert!(site.nas().counters().bytes_read < SECRET as u64);
}

#[test]
#[ignore = "needs root"]
fn a_public_file_does_not_lead_to_the_private_one_that_it_replaced() {
    let site = Site::remote();
    site.put("gone", b"");
    site.put("file", b"private");
    own(site.behind("file"), TEAM, 0o600);
    let mount = site.mount(&["--allow-other", "--metadata-ttl", "1h"]);
    let _held = OWNER.act(|| File::open(mount.path("file")).unwrap());
    assert!(mount.path("gone").exists());
    site.put("new", b"public");
    fs::rename(site.behind("new"), site.behind("file")).unwrap();
    fs::remove_file(site.behind("gone")).unwrap();
    site.outwait(Duration::ZERO);
    STRANGER.act(|| {
        assert_eq!(errno(File::open(mount.path("gone"))), libc::ENOENT);
        assert_eq!(mount.read("file"), b"public");
    });
}

#[test]
#[ignore = "needs root"]
fn the_maker_of_a_read_only_file_writes_on_after_a_restart() {
    let site = Site::local();
    own(site.behind(""), TEAM, 0o777);
    let mount = site.mount(SHARED);
    let object = OWNER
        .act(|| File::options().write(true).create_new(true).mode(0o444).open(mount.path("object")).unwrap());
    mount.await_restart(mount.kill_server());
    OWNER.act(|| (&object).write_all(b"bytes").unwrap());
    assert_eq!(mount.read("object"), b"bytes");
}

#[test]
fn a_right_that_the_server_withdraws_in_silence_does_not_outlive_the_mount() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        let files = [("scan.jpg", SMALL), ("scans.tar", LARGE)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        site.outwait(Duration::from_millis(20));
        let mount = site.mount(&[]);
        mount.command("pin", "");
        files.iter().for_each(|(name, size)| mount.check(name, 1, *size));
        mount.unmount();
        site.nas().set(|nas| nas.denied = files.map(|(name, _)| name.into()).into());
        for flags in [&[][..], &["--metadata-ttl", "1h"]] {
            let mount = site.mount(flags);
            for (name, size) in files {
                assert_eq!(fs::metadata(mount.path(name)).unwrap().len(), size as u64);
                assert_eq!(errno(File::open(mount.path(name))), libc::EACCES, "{name}");
            }
            mount.unmount();
        }
    }
}

/// The kernel opens both by itself, and does not ask the mount.
#[test]
#[ignore = "needs root"]
fn a_private_fifo_or_socket_is_out_of_a_strangers_reach() {
    let site = Site::nfs_or_local();
    own(&site.backing, TEAM, 0o755);
    let mount = site.mount(SHARED);
    let (fifo, socket) = (mount.path("commands"), mount.path("control"));
    let open_fifo = || File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo);
    let (mut commands, listener) = OWNER.act(|| {
        mknodat(CWD, &fifo, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        let listener = UnixListener::bind(&socket).unwrap();
        fs::set_permissions(&socket, Permissions::from_mode(0o600)).unwrap();
        (open_fifo().unwrap(), listener)
    });
    listener.set_nonblocking(true).unwrap();
    for _ in 0..3 {
        OWNER.act(|| open_fifo().unwrap().write_all(b"owner").unwrap());
        STRANGER.act(|| {
            if let Ok(mut pipe) = open_fifo() {
                assert_eq!(errno(pipe.read(&mut [0; 16])), libc::EAGAIN, "a stranger read the owner's FIFO");
                pipe.write_all(b"stranger").unwrap();
            }
            assert!(UnixStream::connect(&socket).is_err());
        });
        let mut received = [0; 16];
        let length = commands.read(&mut received).unwrap();
        assert_eq!(&received[..length], b"owner");
        assert_eq!(errno(listener.accept()), libc::EAGAIN);
        OWNER.act(|| UnixStream::connect(&socket).unwrap());
        listener.accept().unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_strangers_refused_lookup_leaves_a_mount_on_that_name() {
    let site = Site::remote();
    site.put("home/runs/scratch/.keep", b"");
    own(site.behind("home"), TEAM, 0o700);
    let mount = site.mount(SHARED);
    let _scratch = Tmpfs::mount(&mount.path("home/runs/scratch"), "size=1m");
    fs::write(mount.path("home/runs/scratch/result"), b"result").unwrap();
    for name in ["home/runs", "home/runs/scratch", "home/runs/scratch/result"] {
        // Where EACCES would make the kernel unmount, the refusal is ENOMEM.
        let refusal = STRANGER.act(|| errno(fs::metadata(mount.path(name))));
        assert!([libc::EACCES, libc::ENOMEM].contains(&refusal), "{name}: {refusal}");
        assert_eq!(mount.read("home/runs/scratch/result"), b"result");
    }
}

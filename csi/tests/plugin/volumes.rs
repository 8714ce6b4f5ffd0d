//! Volumes on real mounts.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use foreread_csi::api::NodePublishVolumeRequest;
use foreread_tests::{
    Behaviour, Site, Tmpfs, User, errno, eventually, fail_newer_calls, is_mounted, names, read_all,
};
use rustix::fs::{CWD, RenameFlags, StatVfsMountFlags, renameat_with, statvfs};
use rustix::mount::{MountPropagationFlags, mount_change};
use tonic::Code;

use crate::kubelet::{Plugin, command, target, volume};

const SHARED: &[&str] = &["--allow-other"];

#[test]
#[ignore = "needs root"]
fn pods_share_a_cache_and_outlive_the_plugin() {
    let site = Site::remote();
    site.put("coco/train/a", b"first");
    site.put("coco/train/b", b"second");
    site.rest();
    let (mount, plugin) = (site.mount(SHARED), Plugin::start(&site));
    let (one, other) = (target(&site, "one"), target(&site, "other"));
    plugin.publish(volume("/nas/data/coco/train", &one)).unwrap();
    plugin.publish(volume("/nas/data", &other)).unwrap();
    assert_eq!(fs::read(one.join("a")).unwrap(), b"first");
    assert_eq!(fs::read(other.join("coco/train/a")).unwrap(), b"first");
    assert_eq!(mount.total("source_bytes_read"), 5);

    let open = File::open(one.join("a")).unwrap();
    drop(plugin);
    assert_eq!(read_all(&open).unwrap(), b"first");
    assert_eq!(fs::read(one.join("b")).unwrap(), b"second");
    mount.await_restart(mount.kill_server());
    assert_eq!(names(&one), names(site.behind("coco/train")));

    let plugin = Plugin::start(&site);
    plugin.unpublish(&one).unwrap();
    assert!(!one.exists());
    assert_eq!(fs::read(other.join("coco/train/b")).unwrap(), b"second");
    assert_eq!(names(site.scratch("tmp")), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn calls_may_be_repeated_on_an_old_kernel_too() {
    let site = Site::remote();
    site.put("coco/a", b"a");
    let (_mount, mut old, target) = (site.mount(SHARED), command(&site), target(&site, "pod"));
    fail_newer_calls(&mut old, libc::ENOSYS);
    let (plugin, coco) = (Plugin::start_with(&site, old), volume("/nas/data/coco", &target));
    for _ in 0..2 {
        plugin.publish(coco.clone()).unwrap();
    }
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert_eq!(table.matches(target.to_str().unwrap()).count(), 1);
    for different in [volume("/nas/data", &target), NodePublishVolumeRequest { readonly: true, ..coco }] {
        assert_eq!(plugin.publish(different).unwrap_err().code(), Code::AlreadyExists);
    }
    for _ in 0..2 {
        plugin.unpublish(&target).unwrap();
        assert!(!target.exists());
    }
    assert_eq!(plugin.unpublish(&site.behind("coco")).unwrap_err().code(), Code::Internal);
    assert_eq!(fs::read(site.behind("coco/a")).unwrap(), b"a");
}

#[test]
#[ignore = "needs root"]
fn a_volume_reaches_the_kubelets_namespace_with_its_flags() {
    let site = Site::remote();
    let (_mount, inner) = (site.mount(SHARED), command(&site));
    let _pods = Tmpfs::mount(&site.scratch("pods"), "size=1m");
    mount_change(site.scratch("pods"), MountPropagationFlags::SHARED).unwrap();
    let mut contained = Command::new("unshare");
    contained.args(["--mount", "--propagation=unchanged"]).arg(inner.get_program()).args(inner.get_args());
    contained.env("FOREREAD_LOG", "error");
    let plugin = Plugin::start_with(&site, contained);
    let (reader, writer) = (target(&site, "reader"), target(&site, "writer"));
    plugin.publish(NodePublishVolumeRequest { readonly: true, ..volume("/nas/data", &reader) }).unwrap();
    plugin.publish(volume("/nas/data", &writer)).unwrap();
    drop(plugin);

    assert_eq!(errno(fs::write(reader.join("new"), "")), libc::EROFS);
    fs::write(writer.join("new"), "written").unwrap();
    assert_eq!(fs::read(site.behind("new")).unwrap(), b"written");
    for target in [reader, writer] {
        assert!(
            statvfs(target).unwrap().f_flag.contains(StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV)
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_read_only_source_gives_only_read_only_volumes() {
    let site = Site::remote();
    let (_mount, plugin) = (site.mount(&["--allow-other", "--read-only"]), Plugin::start(&site));
    let target = target(&site, "pod");
    for _ in 0..2 {
        plugin.publish(volume("/nas/data", &target)).unwrap();
    }
    assert_eq!(errno(fs::write(target.join("new"), "")), libc::EROFS);
}

#[test]
#[ignore = "needs root"]
fn no_symlink_is_followed_even_if_it_is_swapped_in() {
    let site = Site::local();
    site.put("real/inside", b"");
    let outside = site.scratch("outside");
    fs::create_dir_all(outside.join("below")).unwrap();
    symlink(&outside, site.behind("absolute")).unwrap();
    symlink("../outside", site.behind("relative")).unwrap();
    let (_mount, plugin) = (site.mount(&["--allow-other", "--metadata-ttl", "0"]), Plugin::start(&site));
    let target = target(&site, "pod");
    let publish = |name: &str| plugin.publish(volume(&format!("/nas/data/{name}"), &target));
    for name in ["absolute", "relative", "absolute/below", "relative/.", "real/inside"] {
        assert_eq!(publish(name).unwrap_err().code(), Code::InvalidArgument, "{name}");
    }
    assert_eq!(publish("missing").unwrap_err().code(), Code::NotFound);

    let (device, is_done) = (|path| rustix::fs::stat(path).map(|stat| stat.st_dev), AtomicBool::new(false));
    let (mut published, mut refused, mut escaped) = (0, 0, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            let start = std::time::Instant::now();
            while !is_done.load(Relaxed) && start.elapsed() < foreread_tests::PATIENCE {
                renameat_with(CWD, site.behind("real"), CWD, site.behind("absolute"), RenameFlags::EXCHANGE)
                    .unwrap();
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        eventually("the race has gone both ways many times", || {
            for _ in 0..20 {
                *if publish("real").is_ok() { &mut published } else { &mut refused } += 1;
                escaped += usize::from(is_mounted(&target) && device(&target) == device(&outside));
                plugin.unpublish(&target).unwrap();
            }
            published.min(refused) >= 20
        });
        is_done.store(true, Relaxed);
    });
    assert_eq!(escaped, 0);
}

#[test]
#[ignore = "needs root"]
fn a_pod_has_only_its_users_rights() {
    let (owner, stranger) = (User { id: 1000, groups: &[] }, User { id: 1001, groups: &[] });
    let site = Site::remote();
    site.put("home/open/file", b"private");
    chown(site.behind("home"), Some(owner.id), None).unwrap();
    fs::set_permissions(site.behind("home"), Permissions::from_mode(0o700)).unwrap();
    let (_mount, plugin, target) = (site.mount(SHARED), Plugin::start(&site), target(&site, "pod"));
    // The volume starts below the directory that keeps the stranger out.
    plugin.publish(volume("/nas/data/home/open", &target)).unwrap();
    assert_eq!(owner.act(|| fs::read(target.join("file"))).unwrap(), b"private");
    assert_eq!(errno(stranger.act(|| fs::read(target.join("file")))), libc::EACCES);
    let list = || fs::read_dir(&target)?.collect::<Result<Vec<_>, _>>();
    assert_eq!(errno(stranger.act(list)), libc::EACCES);
    assert_eq!(errno(stranger.act(|| fs::write(target.join("new"), ""))), libc::EACCES);
}

#[test]
#[ignore = "needs root"]
fn a_volume_of_a_dead_mount_is_removed_or_replaced() {
    let site = Site::remote();
    site.put("coco/a", b"a");
    let (mount, plugin) = (site.mount(SHARED), Plugin::start(&site));
    let (removed, replaced) = (target(&site, "removed"), target(&site, "replaced"));
    for target in [&removed, &replaced] {
        plugin.publish(volume("/nas/data/coco", target)).unwrap();
    }
    mount.crash();
    assert_eq!(plugin.publish(volume("/nas/data/coco", &replaced)).unwrap_err().code(), Code::Unavailable);
    plugin.unpublish(&removed).unwrap();
    assert!(!is_mounted(&removed) && !removed.exists());
    let _mount = site.mount(SHARED);
    plugin.publish(volume("/nas/data/coco", &replaced)).unwrap();
    assert_eq!(fs::read(replaced.join("a")).unwrap(), b"a");
}

#[test]
#[ignore = "needs root"]
fn a_hung_nas_holds_up_only_the_call_that_needs_it() {
    let site = Site::slow(Behaviour::default());
    site.put("coco/a", b"a");
    let (_mount, plugin) = (site.mount(SHARED), Plugin::start(&site));
    let (leaving, coming) = (target(&site, "leaving"), target(&site, "coming"));
    plugin.publish(volume("/nas/data", &leaving)).unwrap();
    site.nas().set(|nas| nas.hang = true);
    thread::scope(|scope| {
        let first = scope.spawn(|| plugin.publish(volume("/nas/data/coco", &coming)));
        eventually("the call waits for the NAS", || site.nas().counters().held > 0);
        assert_eq!(plugin.publish(volume("/nas/data/coco", &coming)).unwrap_err().code(), Code::Aborted);
        plugin.unpublish(&leaving).unwrap();
        site.heal();
        first.join().unwrap().unwrap();
    });
    assert_eq!(fs::read(coming.join("a")).unwrap(), b"a");
}

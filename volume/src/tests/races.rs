//! Each test forces one order of events that a real mount meets only now and then.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::thread::scope;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{
    DirPosition, Errno, FileSystem, Lock, LockOwner, LockRequest, NewMode, NewNode, RangeLock,
};
use rustix::fs::OFlags;

use super::{Bench, ROOT, call, settle};
use crate::namespace::id_of;
use crate::source::fake::Op;

const MIB: u64 = 1 << 20;
const ROOMY: u64 = 64 * MIB;
/// Too small for the large file, so each of its reads goes to the source.
const TINY: u64 = MIB;

fn large() -> Vec<u8> {
    vec![1; 8 * MIB as usize]
}

fn overwrite_keeping_mtime(file: &File, bytes: &[u8]) {
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.set_modified(mtime)).unwrap();
}

fn writable(bench: &Bench, path: &str) -> File {
    File::options().write(true).open(bench.elsewhere(path)).unwrap()
}

fn listing(bench: &Bench, dir: u64) -> Vec<String> {
    let entries = bench.volume.fs.read_dir(
        &call(),
        dir,
        DirPosition { handle: call().id, offset: 2, most: 100 },
        false,
    );
    entries.unwrap().iter().map(|entry| String::from_utf8_lossy(&entry.name).into()).collect()
}

#[test]
fn bytes_that_an_overwrite_overtakes_are_never_kept_and_their_handle_goes_on_with_the_source() {
    for (op, size) in [(Op::Read, 4), (Op::Read, 8 * MIB as usize), (Op::Stat, 8 * MIB as usize)] {
        let bench = Bench::new(ROOMY, &[("file", &vec![1; size])]);
        let ((ino, handle), theirs) = (bench.open("file", OFlags::RDONLY).unwrap(), writable(&bench, "file"));
        bench.source.before_next(op, move || overwrite_keeping_mtime(&theirs, &vec![2; size]));
        bench.read(handle, 0, 4).unwrap();
        bench.volume.parts.keeper.flush();
        assert!(bench.volume.parts.store.get(id_of(ino)).is_none());
        assert_eq!(bench.read(handle, 0, 4).unwrap(), [2; 4]);
    }
}

#[test]
fn a_miss_is_one_read_of_the_source_and_waits_for_no_check() {
    let bench = Bench::new(ROOMY, &[("file", &large())]);
    let (_, handle) = bench.open("file", OFlags::RDONLY).unwrap();
    let check = bench.source.stall_next(Op::Stat);
    assert_eq!(bench.read(handle, 3 * MIB, 4).unwrap(), [1; 4]);
    check.await_call();
    assert_eq!(
        (bench.source.calls(Op::Read), bench.volume.parts.counters.source_bytes_read.get()),
        (1, 4096)
    );
}

#[test]
fn an_empty_copy_that_is_closed_while_bytes_arrive_goes_after_them_unless_the_plan_takes_it() {
    for is_planned in [false, true] {
        let bench = Bench::new(ROOMY, &[("file", &large())]);
        let ((ino, handle), parts) = (bench.open("file", OFlags::RDONLY).unwrap(), &bench.volume.parts);
        let content = parts.store.get(id_of(ino)).unwrap();
        content.stage(0, &vec![1; 4096].into());
        bench.close(handle);
        assert!(parts.store.holds(&content));
        if is_planned {
            let actor = parts.client.actor(&call()).unwrap();
            parts.kept_open.keep(&actor, &parts.files.check(&actor, id_of(ino), None).unwrap());
        }
        parts.store.end_arrival(&content);
        assert_eq!(parts.store.holds(&content), is_planned);
    }
}

#[test]
fn only_a_planned_file_is_opened_without_the_source() {
    let bench = Bench::new(ROOMY, &[("sample.jpg", b"1"), ("other.jpg", b"2"), ("last.ckpt", b"3")]);
    for name in ["sample.jpg", "last.ckpt"] {
        bench.prefetch(bench.look_up(&call(), name).unwrap()).unwrap();
    }
    for (name, opens) in [("sample.jpg", 0), ("other.jpg", 1), ("last.ckpt", 1)] {
        bench.content(name).unwrap();
        let before = bench.source.calls(Op::Open);
        bench.content(name).unwrap();
        assert_eq!(bench.source.calls(Op::Open) - before, opens, "{name}");
    }
}

#[test]
fn a_chmod_touch_or_link_just_before_a_read_does_not_disturb_it() {
    let changes: [fn(&std::path::Path) -> std::io::Result<()>; 3] = [
        |path| fs::set_permissions(path, Permissions::from_mode(0o600)),
        |path| File::open(path)?.set_modified(std::time::SystemTime::now()),
        |path| fs::hard_link(path, path.with_extension("link")),
    ];
    let bench = Bench::new(TINY, &[("file", &large())]);
    let (_, handle) = bench.open("file", OFlags::RDONLY).unwrap();
    assert_eq!(bench.read(handle, 7 * MIB, 4).unwrap(), [1; 4]);
    for (change, offset) in changes.into_iter().zip([5, 3, 1]) {
        let path = bench.elsewhere("file");
        bench.source.before_next(Op::Read, move || change(&path).unwrap());
        assert_eq!(bench.read(handle, offset * MIB, 4).unwrap(), [1; 4]);
    }
}

#[test]
fn a_small_file_rewritten_between_its_open_and_its_read_is_read_as_it_is_now() {
    let bench = Bench::new(ROOMY, &[("file", b"old")]);
    let path = bench.elsewhere("file");
    bench.source.before_next(Op::Read, move || fs::write(path, b"longer").unwrap());
    assert_eq!(bench.content("file").unwrap(), b"longer");
}

#[test]
fn a_prefetch_that_a_write_overtakes_leaves_no_old_copy() {
    let bench = Bench::new(ROOMY, &[("file", b"old")]);
    let ino = bench.look_up(&call(), "file").unwrap();
    scope(|scope| {
        let stall = bench.source.stall_next(Op::Read);
        scope.spawn(|| bench.prefetch(ino));
        stall.await_call();
        bench.write("file", OFlags::empty(), b"new");
    });
    assert_eq!(bench.content("file").unwrap(), b"new");
}

#[test]
fn a_reader_whose_open_a_writer_overtakes_sees_all_that_it_writes() {
    let bench = Bench::new(ROOMY, &[("log", b"1")]);
    let (ino, reader) = scope(|scope| {
        bench.look_up(&call(), "log").unwrap();
        let stall = bench.source.stall_next(Op::Open);
        let opening = scope.spawn(|| bench.open("log", OFlags::RDONLY).unwrap());
        stall.await_call();
        bench.write("log", OFlags::APPEND, b"2");
        drop(stall);
        opening.join().unwrap()
    });
    bench.write("log", OFlags::APPEND, b"3");
    assert_eq!((bench.read(reader, 0, 9).unwrap(), bench.stat(ino).size), (b"123".to_vec(), 3));
}

#[test]
fn the_repeat_of_an_open_gets_its_file_though_another_replace_is_waiting() {
    let bench = Bench::new(ROOMY, &[("file", b"1"), ("second", b"2"), ("third", b"3")]);
    let (fs, opener) = (&bench.volume.fs, call());
    let replaced = bench.look_up(&opener, "file").unwrap();
    ["second", "third"].iter().for_each(|name| _ = bench.look_up(&call(), name));
    bench.rename("second", "file");
    assert_eq!(fs.open(&opener, replaced, 0), Err(Errno::STALE.into()));
    let (ino, looked_up) = (bench.look_up(&opener, "file").unwrap(), Instant::now());
    scope(|scope| {
        scope.spawn(|| bench.rename("third", "file"));
        settle();
        // The rename is held back only for so long, which busy cores can outlast.
        let is_in_time = fs.open(&opener, ino, 0).is_ok();
        assert!(is_in_time || looked_up.elapsed() > Duration::from_millis(250));
        is_in_time.then(|| assert_eq!(bench.read(opener.id, 0, 9).unwrap(), b"2"));
    });
    assert_eq!(bench.content("file").unwrap(), b"3");
}

#[test]
fn an_unlink_waits_for_a_prefetch_to_let_go_of_its_file() {
    let bench = Bench::new(ROOMY, &[("file", b"bytes")]);
    let ino = bench.look_up(&call(), "file").unwrap();
    scope(|scope| {
        let stall = bench.source.stall_next(Op::Read);
        scope.spawn(|| bench.prefetch(ino));
        stall.await_call();
        scope.spawn(|| bench.volume.fs.remove(&call(), &bench.name("file"), false).unwrap());
        settle();
        assert_eq!(bench.source.calls(Op::Change), 0);
    });
    assert!(!bench.elsewhere("file").exists());
}

#[test]
fn a_stalled_listing_holds_up_neither_a_directory_rename_nor_a_miss() {
    let bench = Bench::new(ROOMY, &[("big/a", b"a"), ("tmp/b", b"b")]);
    let big = bench.look_up(&call(), "big").unwrap();
    scope(|scope| {
        let stall = bench.source.stall_next(Op::List);
        let lister = scope.spawn(|| listing(&bench, big));
        stall.await_call();
        bench.look_up(&call(), "tmp").unwrap();
        bench.rename("tmp", "checkpoint");
        assert_eq!(bench.content("checkpoint/b").unwrap(), b"b");
        drop(stall);
        assert_eq!(lister.join().unwrap(), ["a"]);
    });
}

#[test]
fn a_fetch_whose_directory_is_renamed_under_it_finds_the_file() {
    let bench = Bench::new(ROOMY, &[("old/file", b"bytes")]);
    let ino = bench.look_up(&call(), "old/file").unwrap();
    scope(|scope| {
        let stall = bench.source.stall_next(Op::Open);
        let fetching = scope.spawn(|| bench.prefetch(ino).unwrap());
        stall.await_call();
        bench.rename("old", "new");
        drop(stall);
        assert_eq!(fetching.join().unwrap(), Some(5));
    });
}

#[test]
fn a_name_made_elsewhere_after_a_listing_and_a_miss_is_found_at_once() {
    let bench = Bench::new(ROOMY, &[("data", b"")]);
    assert_eq!(listing(&bench, ROOT), ["data"]);
    assert_eq!(bench.content("index.npy"), Err(Errno::NOENT.into()));
    fs::write(bench.elsewhere("index.npy"), b"index").unwrap();
    assert_eq!(bench.content("index.npy").unwrap(), b"index");
}

#[test]
fn a_lock_is_held_on_the_source_and_goes_to_its_waiter_at_the_release() {
    let bench = Bench::new(ROOMY, &[("lock", b"")]);
    let [holder, next] = [(); 2].map(|()| bench.open("lock", OFlags::RDWR).unwrap().1);
    let range = RangeLock { lock: Lock::Exclusive, start: 0, end: i64::MAX as u64, pid: 1 };
    let lock = |handle, waits| {
        bench
            .volume
            .fs
            .set_lock(&call(), &LockRequest { handle, owner: LockOwner::Flock(handle), range, waits })
    };
    lock(holder, false).unwrap();
    assert_eq!(lock(next, false), Err(Errno::WOULDBLOCK.into()));
    assert!(writable(&bench, "lock").try_lock().is_err());
    scope(|scope| {
        let waiter = scope.spawn(|| lock(next, true));
        settle();
        assert!(!waiter.is_finished());
        bench.close(holder);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn a_link_keeps_the_number_and_the_copy_of_its_file() {
    let bench = Bench::new(ROOMY, &[("file", b"bytes")]);
    let (ino, reads) = (
        bench.look_up(&call(), "file").unwrap(),
        bench.content("file").map(|_| bench.source.calls(Op::Read)).unwrap(),
    );
    bench.volume.parts.keeper.flush();
    let link = bench.volume.fs.make(&call(), &bench.name("link"), &NewNode::Link(ino)).unwrap().attr.ino;
    assert_eq!([bench.stat(ino).ino, bench.stat(link).ino], [ino; 2]);
    assert_eq!((bench.content("file").unwrap(), bench.source.calls(Op::Read)), (b"bytes".to_vec(), reads));
}

#[test]
fn a_write_that_the_source_refuses_is_never_served() {
    let bench = Bench::new(ROOMY, &[]);
    let (fs, creator) = (&bench.volume.fs, call());
    fs.create(&creator, &bench.name("file"), OFlags::WRONLY.bits(), NewMode { mode: 0o644, umask: 0 })
        .unwrap();
    fs.write(&call(), creator.id, 0, b"kept", false).unwrap();
    bench.source.fail_next(Op::Change, Errno::DQUOT);
    assert_eq!(fs.write(&call(), creator.id, 0, b"lost", false), Err(Errno::DQUOT.into()));
    bench.close(creator.id);
    assert_eq!(bench.content("file").unwrap(), b"kept");
}

#[test]
fn readers_that_find_no_descriptor_share_one_open() {
    let bench = &Bench::new(TINY, &[("file", &large())]);
    let (_, handle) = bench.open("file", OFlags::RDONLY).unwrap();
    bench.volume.parts.descriptors.close(&bench.volume.parts.handles.get(handle).unwrap());
    let (stall, opens) = (bench.source.stall_next(Op::Open), bench.source.calls(Op::Open));
    scope(|scope| {
        for chunk in [1, 3, 6] {
            scope.spawn(move || assert_eq!(bench.read(handle, chunk * MIB, 4).unwrap(), [1; 4]));
        }
        stall.await_call();
        // Time for the others to send opens of their own.
        std::thread::sleep(Duration::from_millis(100));
        drop(stall);
    });
    assert_eq!(bench.source.calls(Op::Open), opens + 1);
}

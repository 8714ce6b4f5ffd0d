//! `flock` and `fcntl` locks hold on the mount as they do on the source, and between the two.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, Family, LARGE, Locker, Site, assert_same, both_ways, bytes, errno, eventually, read_all,
};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;

fn site() -> Site {
    let site = Site::remote();
    site.put("lock", b"");
    site
}

/// Checks each family of lock, with each of the two as its holder.
#[track_caller]
fn assert_exclude_each_other(one: &Locker, other: &Locker) {
    for family in Family::ALL {
        for (holder, rival) in [(one, other), (other, one)] {
            holder.lock(family.exclusive());
            assert!(!rival.try_lock(family.exclusive()), "{family:?}: both have the exclusive lock");
            assert!(!rival.try_lock(family.shared()), "{family:?}: a shared lock beside an exclusive one");
            holder.lock(family.shared());
            assert!(!rival.try_lock(family.exclusive()), "{family:?}: an exclusive lock beside a shared one");
            rival.lock(family.shared());
            holder.unlock(family.shared());
            rival.unlock(family.shared());
        }
    }
}

#[test]
fn they_exclude_processes_on_one_mount() {
    let site = site();
    let mount = site.mount(&[]);
    assert_exclude_each_other(&Locker::open(mount.path("lock")), &Locker::open(mount.path("lock")));
}

#[test]
fn they_exclude_users_of_the_bare_source() {
    for site in [site(), Site::local()] {
        site.put("lock", b"");
        let mount = site.mount(&[]);
        assert_exclude_each_other(&Locker::open(mount.path("lock")), &Locker::open(site.source.join("lock")));
    }
}

#[test]
fn they_exclude_users_of_a_second_mount() {
    let site = site();
    let neighbour = site.neighbour();
    let (here, there) = (site.mount(&[]), neighbour.mount(&[]));
    assert_exclude_each_other(&Locker::open(here.path("lock")), &Locker::open(there.path("lock")));
}

#[test]
fn a_record_lock_reaches_the_server() {
    // Neither the slow file system nor NFS with `nolock` sends locks to its server.
    let site = if std::env::var_os("TEST_NFS_LOCKS").is_some() { Site::remote() } else { Site::local() };
    site.put("lock", b"");
    let mount = site.mount(&[]);
    let (ours, theirs) = (Locker::open(mount.path("lock")), Locker::open(site.behind("lock")));
    let lock = Family::Posix.exclusive().range(10, 10);
    for (holder, rival) in [(&ours, &theirs), (&theirs, &ours)] {
        holder.lock(lock);
        assert!(!rival.try_lock(lock), "both have the lock");
        holder.unlock(lock);
    }
}

#[test]
fn all_names_of_a_file_share_them() {
    let site = site();
    fs::hard_link(site.behind("lock"), site.behind("old link")).unwrap();
    let mount = site.mount(&[]);
    let first = Locker::open(mount.path("lock"));
    assert_exclude_each_other(&first, &Locker::open(mount.path("old link")));
    fs::hard_link(mount.path("lock"), mount.path("new link")).unwrap();
    assert_exclude_each_other(&first, &Locker::open(mount.path("new link")));
    fs::rename(mount.path("lock"), mount.path("renamed")).unwrap();
    assert_exclude_each_other(&first, &Locker::open(mount.path("renamed")));
}

#[test]
fn a_new_file_at_the_name_does_not_inherit_them() {
    let site = site();
    let mount = site.mount(&[]);
    for family in Family::ALL {
        let holder = Locker::open(mount.path("lock"));
        holder.lock(family.exclusive());
        fs::remove_file(mount.path("lock")).unwrap();
        fs::write(mount.path("lock"), b"").unwrap();
        let next = Locker::open(mount.path("lock"));
        next.lock(family.exclusive());
        next.unlock(family.exclusive());
    }
}

#[test]
fn a_reader_of_a_cached_file_excludes_writers_even_after_a_change_elsewhere() {
    for site in both_ways(Site::remote) {
        Family::ALL.iter().for_each(|family| site.put(format!("{family:?}"), &bytes(1, LARGE)));
        let mount = site.mount_warm(&["--metadata-ttl", "100ms"]);
        for family in Family::ALL {
            let name = format!("{family:?}");
            let reader = Locker::open_read_only(mount.path(&name));
            reader.lock(family.shared());
            site.put(&name, b"changed");
            site.outwait(Duration::from_millis(100));
            for path in [mount.path(&name), site.source.join(&name)] {
                assert!(!Locker::open(&path).try_lock(family.exclusive()), "{path:?} was locked");
            }
        }
    }
}

/// As flock(1) does. NFS refuses it, so the source is the slow file system.
#[test]
fn flock_needs_no_right_to_write_and_takes_directories() {
    let site = Site::slow(Behaviour::default());
    site.put("directory/lock", b"");
    let mount = site.mount(&[]);
    let lock = Family::Flock.exclusive();
    for name in ["directory", "directory/lock"] {
        let holder = Locker::open_read_only(mount.path(name));
        holder.lock(lock);
        assert!(!Locker::open_read_only(mount.path(name)).try_lock(lock), "{name}");
    }
}

#[test]
fn ranges_are_locked_split_and_reported() {
    let site = site();
    let mount = site.mount(&[]);
    for family in Family::RECORDS {
        for rivals_path in [mount.path("lock"), site.source.join("lock")] {
            println!("{family:?} against {rivals_path:?}");
            let (holder, rival) = (Locker::open(mount.path("lock")), Locker::open(rivals_path));
            let (exclusive, shared) = (family.exclusive(), family.shared());
            holder.lock(exclusive.range(100, 100));
            assert_eq!(rival.obstacle(shared), Some(exclusive.range(100, 100)));
            assert_eq!(holder.obstacle(exclusive), None, "its own lock is in its way");
            assert!(!rival.try_lock(exclusive.range(199, 1)));
            rival.lock(shared.range(200, 0));
            assert_eq!(holder.obstacle(exclusive), Some(shared.range(200, 0)));
            assert_eq!(holder.obstacle(shared), None);

            holder.unlock(exclusive.range(140, 20));
            rival.lock(exclusive.range(140, 20));
            assert!(!rival.try_lock(exclusive.range(139, 1)) && !rival.try_lock(exclusive.range(160, 1)));
            holder.unlock(exclusive);
            assert_eq!(rival.obstacle(exclusive), None);
            rival.unlock(exclusive);
        }
    }
}

#[test]
fn two_descriptors_of_one_process_share_its_posix_locks() {
    use rustix::fs::{FlockOperation, fcntl_lock};

    let site = site();
    let mount = site.mount(&[]);
    let reader = File::open(mount.path("lock")).unwrap();
    let writer = File::options().write(true).open(mount.path("lock")).unwrap();
    let rival = Locker::open(mount.path("lock"));
    fcntl_lock(&reader, FlockOperation::NonBlockingLockShared).unwrap();
    fcntl_lock(&writer, FlockOperation::NonBlockingLockExclusive).unwrap();
    assert!(!rival.try_lock(Family::Posix.shared()));
    fcntl_lock(&reader, FlockOperation::NonBlockingUnlock).unwrap();
    rival.lock(Family::Posix.exclusive());
}

#[test]
fn closing_another_descriptor_releases_only_posix_locks() {
    let site = site();
    let mount = site.mount(&[]);
    let (holder, rival) = (Locker::open(mount.path("lock")), Locker::open(mount.path("lock")));
    for family in Family::ALL {
        holder.lock(family.exclusive());
        holder.open_and_close_another_descriptor();
        assert_eq!(rival.try_lock(family.exclusive()), family == Family::Posix, "{family:?}");
        holder.unlock(family.exclusive());
        rival.unlock(family.exclusive());
    }
}

/// The kernel does not wait for the mount to hear of a last close, so the next call can overtake it.
#[test]
fn they_are_free_as_soon_as_close_returns() {
    let site = site();
    let mount = site.mount(&[]);
    let (holder, next) = (Locker::open(mount.path("lock")), Locker::open(mount.path("lock")));
    for family in Family::ALL {
        for _ in 0..50 {
            holder.lock(family.exclusive());
            holder.close();
            next.lock(family.exclusive());
            next.unlock(family.exclusive());
            holder.reopen();
        }
    }
}

#[test]
fn a_killed_holder_frees_them_on_the_source() {
    let site = site();
    let mount = site.mount(&[]);
    let rival = Locker::open(site.source.join("lock"));
    for family in Family::ALL {
        let holder = Locker::open(mount.path("lock"));
        holder.lock(family.exclusive());
        assert!(!rival.try_lock(family.exclusive()), "{family:?}: both have the lock");
        drop(holder);
        eventually("the lock is free", || rival.try_lock(family.exclusive()));
        rival.unlock(family.exclusive());
    }
}

#[test]
fn a_waiter_gets_the_lock_when_it_is_freed_here_or_on_the_source() {
    let site = site();
    let mount = site.mount(&[]);
    let waiter = Locker::open(mount.path("lock"));
    for holder in [mount.path("lock"), site.source.join("lock")].map(Locker::open) {
        for lock in Family::ALL.map(Family::exclusive) {
            holder.lock(lock);
            waiter.queue_for(lock);
            assert_eq!(mount.read("lock"), b"");
            assert!(!waiter.has_outcome(), "{lock:?} did not wait");
            holder.unlock(lock);
            waiter.outcome().unwrap();
            assert!(!holder.try_lock(lock), "both have {lock:?}");
            waiter.unlock(lock);
        }
    }
}

#[test]
fn an_interrupted_or_killed_waiter_does_not_get_the_lock() {
    let site = site();
    let mount = site.mount(&[]);
    let [interrupted, next] = [(); 2].map(|()| Locker::open(mount.path("lock")));
    for holder in [mount.path("lock"), site.source.join("lock")].map(Locker::open) {
        for lock in Family::ALL.map(Family::exclusive).repeat(3) {
            let killed = Locker::open(mount.path("lock"));
            holder.lock(lock);
            killed.queue_for(lock);
            drop(killed);
            interrupted.queue_for(lock);
            interrupted.interrupt();
            assert_eq!(errno(interrupted.outcome()), libc::EINTR);
            holder.unlock(lock);
            // Long enough for a wait that was not called off to take the lock.
            thread::sleep(Duration::from_millis(60));
            next.lock(lock);
            next.unlock(lock);
        }
    }
}

/// How often the threads of a process have gone to sleep.
fn sleeps(pid: u32) -> u64 {
    let count = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse::<u64>().ok())
    };
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(count).sum()
}

#[test]
fn many_waiters_sleep_and_each_gets_its_turn() {
    const WAITERS: usize = 64;
    let site = site();
    let mount = site.mount(&[]);
    let (server, lock) = (mount.server_pid(), Family::Flock.exclusive());
    let sleeps_in_a_second = || {
        let before = sleeps(server);
        thread::sleep(Duration::from_secs(1));
        sleeps(server).saturating_sub(before)
    };
    let holder = Locker::open(mount.path("lock"));
    holder.lock(lock);
    let idle = sleeps_in_a_second();
    let mut waiters: Vec<_> = (0..WAITERS).map(|_| Locker::open(mount.path("lock"))).collect();
    waiters.iter().for_each(|waiter| waiter.queue_for(lock));
    let is_quiet = (0..5).any(|_| sleeps_in_a_second() < idle + WAITERS as u64);
    assert!(is_quiet, "the server wakes {} times a second, against {idle} when idle", sleeps_in_a_second());

    holder.unlock(lock);
    while !waiters.is_empty() {
        eventually("a waiter has the lock", || waiters.iter().any(Locker::has_outcome));
        let granted: Vec<_> = waiters.extract_if(.., |waiter| waiter.has_outcome()).collect();
        assert_eq!(granted.len(), 1);
        granted[0].outcome().unwrap();
    }
}

#[test]
fn they_outlive_a_killed_server() {
    let site = site();
    let mount = site.mount(&[]);
    let holder = Locker::open(mount.path("lock"));
    let rivals = [mount.path("lock"), site.source.join("lock")].map(Locker::open);
    for lock in Family::ALL.map(Family::exclusive) {
        holder.lock(lock);
        let killed = mount.kill_server();
        assert!(!rivals[1].try_lock(lock), "{lock:?} is free on the source while the server is down");
        mount.await_restart(killed);
        assert!(!rivals.iter().any(|rival| rival.try_lock(lock)), "{lock:?} was lost");
        holder.close();
        eventually("the close frees the lock", || rivals[1].try_lock(lock));
        rivals[1].unlock(lock);
        holder.reopen();
    }
}

#[test]
fn whoever_takes_one_reads_what_the_last_holder_wrote() {
    for site in both_ways(Site::remote) {
        site.put("state", &bytes(0, LARGE));
        let neighbour = site.neighbour();
        let (here, there) =
            (site.mount_warm(&["--metadata-ttl", "1h"]), neighbour.mount(&["--metadata-ttl", "1h"]));
        let open = |path| File::options().read(true).write(true).open(path).unwrap();
        let handles = [here.path("state"), there.path("state"), site.source.join("state")].map(open);
        // The size stays the same in every other turn.
        let contents = |turn: usize| bytes(turn as u64, LARGE + turn / 2);
        for (turn, handle) in handles.iter().cycle().take(7).enumerate() {
            handle.lock().unwrap();
            assert_eq!(handle.metadata().unwrap().len(), contents(turn).len() as u64, "turn {turn}");
            assert_same(&read_all(handle).unwrap(), &contents(turn), turn);
            handle.write_all_at(&contents(turn + 1), 0).unwrap();
            handle.unlock().unwrap();
        }
    }
}

#[test]
fn a_reader_that_takes_one_sees_past_its_cached_copy() {
    for site in both_ways(Site::remote) {
        site.put("state", &bytes(1, LARGE));
        let mount = site.mount_warm(&["--metadata-ttl", "1h"]);
        let reader = File::open(mount.path("state")).unwrap();
        assert_same(&read_all(&reader).unwrap(), &bytes(1, LARGE), "before");
        fs::write(site.source.join("state"), bytes(2, LARGE + 1)).unwrap();
        reader.lock_shared().unwrap();
        assert_same(&read_all(&reader).unwrap(), &bytes(2, LARGE + 1), "under the lock");
    }
}

#[test]
fn a_holder_sees_each_overwrite_whatever_it_has_asked_in_between() {
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(0, 5000));
        let mount = site.mount_warm(&[]);
        let reader = File::open(mount.path("file")).unwrap();
        for (version, size) in [(1, 5000), (2, 5000), (3, 8000)] {
            let theirs = File::options().write(true).open(site.source.join("file")).unwrap();
            theirs.write_all_at(&bytes(version, size), 0).unwrap();
            drop(theirs);
            site.outwait(Duration::ZERO);
            reader.metadata().unwrap();
            reader.lock_shared().unwrap();
            assert_same(&read_all(&reader).unwrap(), &bytes(version, size), version);
            reader.unlock().unwrap();
        }
    }
}

#[test]
fn a_wait_survives_a_close_by_another_thread_of_its_process() {
    let site = site();
    let mount = site.mount(&[]);
    let (lock, rival) = (Family::Posix.exclusive(), Locker::open(mount.path("lock")));
    let open = || File::options().write(true).open(mount.path("lock")).unwrap();
    let ours = open();
    rival.lock(lock);
    thread::scope(|scope| {
        scope.spawn(|| rustix::fs::fcntl_lock(&ours, rustix::fs::FlockOperation::LockExclusive).unwrap());
        thread::sleep(Duration::from_millis(200));
        drop(open());
        rival.unlock(lock);
    });
    assert!(!rival.try_lock(lock), "both have the lock");
}

/// A lock that only this machine knew of would be held by two nodes at once.
#[test]
fn a_source_that_cannot_lock_says_so_to_the_caller() {
    for code in [libc::ENOLCK, libc::ENOSYS, libc::EOPNOTSUPP] {
        let site = Site::slow(Behaviour { fail_locks: Some(code), ..Behaviour::default() });
        site.put("lock", b"cached");
        site.outwait(Duration::ZERO);
        let mount = site.mount(&[]);
        mount.command("warm", "lock");
        for writes in [false, true] {
            let file = File::options().read(true).write(writes).open(mount.path("lock")).unwrap();
            let operations = match writes {
                true => [FlockOperation::LockExclusive, FlockOperation::NonBlockingLockExclusive],
                false => [FlockOperation::LockShared, FlockOperation::NonBlockingLockShared],
            };
            for operation in operations {
                let refusals = [flock(&file, operation), fcntl_lock(&file, operation)];
                assert_eq!(refusals, [Err(Errno::from_raw_os_error(code)); 2], "{operation:?}");
            }
            assert_eq!(read_all(&file).unwrap(), b"cached");
        }
    }
}

#[test]
fn hundreds_are_freed_by_closing_their_files_and_leave_no_descriptors() {
    let site = Site::local();
    let names = site.dataset("locks", 300, 1);
    let mount = site.mount(&[]);
    let is_held_by_server = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", mount.server_pid())).unwrap().flatten();
        let mut files = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
        files.any(|file| file.parent() == Some(&site.behind("locks")))
    };
    let is_free = |name| File::open(site.behind(name)).unwrap().try_lock().is_ok();
    let files: Vec<_> = names.iter().map(|name| File::open(mount.path(name)).unwrap()).collect();
    files.iter().for_each(|file| file.lock_shared().unwrap());
    assert!(is_held_by_server() && !names.iter().any(is_free));
    files.into_iter().rev().for_each(drop);
    eventually("all are free", || names.iter().all(is_free));
    eventually("the server has closed them", || !is_held_by_server());
}

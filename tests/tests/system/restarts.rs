//! The server is killed, and its readers see only a pause.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use foreread_tests::{
    Behaviour, LARGE, MIB, Mapping, Mount, SMALL, Site, assert_same, both_ways, bytes, eventually, names,
    read_all, read_range,
};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};

fn restart(mount: &Mount) {
    mount.await_restart(mount.kill_server());
}

#[test]
fn open_files_mappings_and_directories_survive() {
    for site in both_ways(Site::remote) {
        let files =
            [("a/b/small", SMALL), ("a/b/large", LARGE), ("cold/small", SMALL), ("cold/large", LARGE)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        let many = site.dataset("many", 1500, 0);
        let mount = site.mount(&[]);
        mount.command("warm", "a");
        let handles = files.map(|(name, _)| File::open(mount.path(name)).unwrap());
        let mappings =
            files.map(|(name, _)| Mapping::new(&File::open(mount.path(name)).unwrap(), false).unwrap());
        let inodes = files.map(|(name, _)| fs::metadata(mount.path(name)).unwrap().ino());
        let directory = File::open(mount.path("a/b")).unwrap();
        let mut listing = fs::read_dir(mount.path("many")).unwrap().map(|entry| entry.unwrap().file_name());
        let mut listed: Vec<_> = listing.by_ref().take(10).collect();

        restart(&mount);
        restart(&mount);

        assert_eq!(mount.status()["restarts"], 2);
        for (i, (name, size)) in files.into_iter().enumerate() {
            mount.check(name, 1, size);
            assert_same(&read_all(&handles[i]).unwrap(), &bytes(1, size), name);
            assert_same(&mappings[i].read().unwrap(), &bytes(1, size), name);
            assert_eq!(fs::metadata(mount.path(name)).unwrap().ino(), inodes[i]);
        }
        rustix::fs::mkdirat(&directory, "made", rustix::fs::Mode::RWXU).unwrap();
        assert!(site.behind("a/b/made").is_dir());
        listed.extend(listing);
        assert_eq!(listed.len(), many.len());
        assert_eq!(listed, names(site.source.join("many")));
    }
}

#[test]
fn a_writer_goes_on_after_a_restart() {
    for site in both_ways(Site::remote) {
        let mount = site.mount(&[]);
        fs::create_dir(mount.path("run")).unwrap();
        let file = File::create_new(mount.path("run/checkpoint.tmp")).unwrap();
        file.write_all_at(b"before ", 0).unwrap();
        fs::rename(mount.path("run/checkpoint.tmp"), mount.path("run/checkpoint")).unwrap();
        restart(&mount);
        file.write_all_at(b"after", 7).unwrap();
        file.sync_all().unwrap();
        drop(file);
        assert_eq!(fs::read(site.behind("run/checkpoint")).unwrap(), b"before after");
        assert_eq!(mount.read("run/checkpoint"), b"before after");
    }
}

#[test]
fn a_write_just_before_the_kill_is_not_undone_by_the_cache() {
    for site in both_ways(Site::remote) {
        site.put("file", &bytes(1, SMALL));
        let mount = site.mount(&["--metadata-ttl", "indefinite"]);
        mount.command("warm", "file");
        mount.unmount();
        let mount = site.mount(&["--metadata-ttl", "indefinite"]);
        mount.check("file", 1, SMALL);
        fs::write(mount.path("file"), bytes(2, SMALL)).unwrap();
        restart(&mount);
        mount.check("file", 2, SMALL);
    }
}

#[test]
fn open_files_that_lost_their_names_survive() {
    for site in both_ways(Site::remote) {
        let files = [("dir/small", SMALL), ("dir/large", 8 * MIB)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        let mount = site.mount(&["--cache-size", "4MiB", "--memory", "4MiB"]);
        let readers = files.map(|(name, _)| File::open(mount.path(name)).unwrap());
        let temporary = File::create_new(mount.path("dir/temporary")).unwrap();
        for name in ["dir/small", "dir/large", "dir/temporary"] {
            fs::write(mount.path("new"), b"another file").unwrap();
            fs::rename(mount.path("new"), mount.path(name)).unwrap();
        }
        restart(&mount);
        restart(&mount);
        temporary.write_all_at(b"still here", 0).unwrap();
        assert_eq!(read_all(&temporary).unwrap(), b"still here");
        assert_eq!(mount.read("dir/temporary"), b"another file");
        for (reader, (name, size)) in readers.iter().zip(files) {
            assert_same(&read_all(reader).unwrap(), &bytes(1, size), name);
        }
        // NFS shows a file that is still open under a hidden name.
        drop((readers, temporary));
        eventually("they are closed on the source", || names(site.behind("dir")).len() == 3);
    }
}

#[test]
fn a_file_that_lost_its_name_before_a_restart_still_shows_a_later_change() {
    const SIZE: usize = 24 * MIB;
    let site = Site::slow(Behaviour::default());
    site.put("file", &bytes(1, SIZE));
    fs::hard_link(site.behind("file"), site.behind("twin")).unwrap();
    let mount = site.mount(&["--cache-size", "4MiB", "--memory", "4MiB"]);
    let (handle, mut page) = (File::open(mount.path("file")).unwrap(), [0; 4096]);
    fs::remove_file(mount.path("file")).unwrap();
    restart(&mount);
    handle.read_exact_at(&mut page, 10 * MIB as u64).unwrap();

    let twin = File::options().write(true).open(site.source.join("twin")).unwrap();
    let modified = twin.metadata().unwrap().modified().unwrap();
    twin.write_all_at(&bytes(2, SIZE), 0).unwrap();
    twin.set_modified(modified).unwrap();
    handle.metadata().unwrap();
    assert_same(&read_all(&handle).unwrap(), &bytes(2, SIZE), "file");
}

#[test]
fn a_version_first_seen_after_a_restart_shows_its_own_size() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        site.put("file", &bytes(1, 100));
        let mount = site.mount(&[]);
        assert_eq!(fs::metadata(mount.path("file")).unwrap().len(), 100);
        restart(&mount);
        site.put("file", &bytes(2, 200));
        let handle = File::open(mount.path("file")).unwrap();
        assert_same(&Mapping::new(&handle, false).unwrap().read().unwrap(), &bytes(2, 200), "file");
    }
}

#[test]
fn a_handle_follows_a_change_that_was_made_before_a_restart() {
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        let files = [("cached/small", SMALL), ("cached/large", LARGE), ("begun", LARGE)];
        files.iter().for_each(|(name, size)| site.put(name, &bytes(1, *size)));
        site.outwait(Duration::from_millis(20));
        let mount = site.mount(&[]);
        mount.command("warm", "cached");
        let handles = files.map(|(name, _)| File::open(mount.path(name)).unwrap());
        for (handle, (name, size)) in handles.iter().zip(files) {
            assert_eq!(read_range(handle, 0, 100).unwrap(), bytes(1, 100));
            site.put(name, &bytes(2, size + 1));
        }
        restart(&mount);
        for (handle, (name, size)) in handles.iter().zip(files) {
            // The kernel may still have the attributes that it was given for a planned file.
            eventually(&format!("{name} follows"), || read_all(handle).unwrap() == bytes(2, size + 1));
            mount.check(name, 2, size + 1);
        }
    }
}

/// The kernel knows a file only by its number, so one that came round again would lead it to another file.
#[test]
fn no_number_passes_to_another_file_however_often_the_server_restarts() {
    let site = Site::remote();
    let mount = site.mount(&[]);
    let (mut held, mut numbers) = (Vec::new(), HashMap::new());
    for round in 0..4 {
        for directory in ["runs", "release"].map(|kind| format!("{kind}{round}")) {
            let name = format!("{directory}/last.pt");
            site.put(&name, name.as_bytes());
            // Such a descriptor holds the kernel's inode as a working directory does, unknown to the server.
            for name in [directory, name] {
                let inode =
                    rustix::fs::open(mount.path(&name), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
                let inode = File::from(inode.unwrap());
                assert_eq!(numbers.insert(inode.metadata().unwrap().ino(), name.clone()), None, "{name}");
                held.push((name, inode));
            }
        }
        for temporary in (0..7 * round).map(|i| mount.path(format!("{i}.tmp"))) {
            fs::write(&temporary, b"x").unwrap();
            fs::remove_file(&temporary).unwrap();
        }
        (0..2).for_each(|_| restart(&mount));
    }
    site.dataset("later", 30, 1).iter().for_each(|name| drop(mount.read(name)));
    for (name, inode) in &held {
        assert_eq!(&numbers[&inode.metadata().unwrap().ino()], name);
        let path = PathBuf::from(format!("/proc/self/fd/{}", inode.as_raw_fd()));
        if name.ends_with(".pt") {
            assert_eq!(fs::read(path).unwrap(), name.as_bytes());
        } else {
            fs::write(path.join("written"), name).unwrap();
            assert_eq!(fs::read(site.behind(name).join("written")).unwrap(), name.as_bytes());
        }
    }
}

#[test]
fn a_read_in_flight_is_answered_by_the_next_server() {
    for size in [SMALL, LARGE] {
        for site in both_ways(|| Site::slow(Behaviour { pause_reads_at: Some(0), ..Behaviour::default() })) {
            site.put("file", &bytes(1, size));
            let mount = site.mount(&[]);
            let path = mount.path("file");
            let reader = thread::spawn(|| fs::read(path));
            eventually("the read is in flight", || site.nas().counters().held > 0);
            mount.kill_server();
            site.nas().heal();
            eventually("the reader has an answer", || reader.is_finished());
            assert_same(&reader.join().unwrap().unwrap(), &bytes(1, size), "file");
            mount.check("file", 1, size);
        }
    }
}

#[test]
fn an_append_in_flight_lands_once() {
    use std::io::Write;
    for site in both_ways(|| Site::slow(Behaviour::default())) {
        site.put("log", b"first ");
        let mount = site.mount(&[]);
        let mut log = File::options().append(true).open(mount.path("log")).unwrap();
        log.write_all(b"second ").unwrap();
        site.nas().set(|nas| nas.hang = true);
        let writer = thread::spawn(move || log.write_all(b"third"));
        eventually("the write is in flight", || site.nas().counters().held > 0);
        mount.kill_server();
        site.nas().heal();
        eventually("the writer has an answer", || writer.is_finished());
        writer.join().unwrap().unwrap();
        assert_eq!(fs::read_to_string(site.behind("log")).unwrap(), "first second third");
    }
}

#[test]
fn a_write_lands_though_the_server_is_killed_as_it_arrives() {
    let site = Site::local();
    let mount = site.mount(&["--no-passthrough"]);
    let file = File::create(mount.path("weights")).unwrap();
    for round in 0..8 {
        // Each of the new server's threads gets a small request first.
        for _ in 0..100 {
            rustix::fs::statfs(mount.path("")).unwrap();
        }
        let (server, written) = (mount.server_pid(), bytes(round, MIB));
        thread::scope(|scope| {
            scope.spawn(|| file.write_all_at(&written, 0).unwrap());
            thread::sleep(Duration::from_micros(60 * round));
            kill_process(Pid::from_raw(server as i32).unwrap(), Signal::KILL).unwrap();
        });
        mount.await_restart(server);
        assert_same(&fs::read(site.behind("weights")).unwrap(), &written, "weights");
    }
}

#[test]
fn readers_in_mid_epoch_see_no_error() {
    for site in both_ways(Site::remote) {
        let files = site.dataset("data", 200, 20_000);
        let mount = site.mount(&["--cache-size", "1MiB", "--memory", "1MiB"]);
        assert_eq!(names(mount.path("data")).len(), 200);
        thread::scope(|scope| {
            let killer = scope.spawn(|| (0..3).for_each(|_| restart(&mount)));
            while !killer.is_finished() {
                let epoch = |worker| {
                    for (seed, name) in files.iter().enumerate().skip(worker).step_by(4) {
                        mount.check(name, seed as u64, 20_000);
                    }
                };
                thread::scope(|scope| (0..4).for_each(|worker| drop(scope.spawn(move || epoch(worker)))));
            }
        });
        mount.check_dataset(&files, 20_000);
    }
}

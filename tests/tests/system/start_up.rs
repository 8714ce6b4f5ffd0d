//! A start that repeats an earlier one has its opens made ahead, and still misses no edit.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileExt, symlink};
use std::path::PathBuf;
use std::time::Duration;

use foreread_tests::{Behaviour, LARGE, Mount, Site, eventually, names};

const PACKAGES: usize = 8;
const MODULES: usize = 6;

fn module(package: usize, module: usize) -> PathBuf {
    format!("env/package{package}/module{module}.py").into()
}

fn import(mount: &Mount) -> Vec<Vec<u8>> {
    import_first(PACKAGES, mount)
}

/// As an interpreter imports: on a new thread, which lists each package and reads its modules.
fn import_first(packages: usize, mount: &Mount) -> Vec<Vec<u8>> {
    let read_package = |package| {
        assert_eq!(names(mount.path(format!("env/package{package}"))).len(), MODULES);
        (0..MODULES).map(move |number| mount.read(module(package, number)))
    };
    std::thread::scope(|scope| scope.spawn(|| (0..packages).flat_map(read_package).collect()).join().unwrap())
}

#[test]
fn an_edit_between_two_starts_shows_in_the_same_mount_and_in_the_next() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    let modules: Vec<PathBuf> =
        (0..PACKAGES).flat_map(|package| (0..MODULES).map(move |number| module(package, number))).collect();
    modules.iter().for_each(|path| site.put(path, b"old"));
    site.outwait(Duration::from_millis(50));
    for edited in [[20, 45], [33, 9]] {
        let mount = site.mount(&[]);
        import(&mount);
        for index in edited {
            fs::write(site.behind(&modules[index]), b"new").unwrap();
            let on_source: Vec<_> = modules.iter().map(|path| fs::read(site.behind(path)).unwrap()).collect();
            assert_eq!(import(&mount), on_source);
        }
        mount.unmount();
    }
}

#[test]
fn a_new_mount_opens_ahead_of_a_start_that_an_earlier_mount_saw() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    for package in 0..PACKAGES {
        (0..MODULES).for_each(|number| site.put(module(package, number), b"source"));
    }
    site.outwait(Duration::from_millis(50));
    let mount = site.mount(&[]);
    import(&mount);
    let copies = || mount.objects().iter().filter(|(_, copy)| copy.len() > 0).count();
    eventually("all are on disk", || copies() == PACKAGES * MODULES);
    mount.unmount();

    let mount = site.mount(&[]);
    let before = site.nas().counters().opens;
    import_first(PACKAGES / 2, &mount);
    let opens = || (site.nas().counters().opens - before) as usize;
    eventually("the other half is opened too", || opens() >= PACKAGES * MODULES);
    mount.unmount();
}

/// As an interpreter looks for a compiled module before it reads each package. Returns those that it found.
fn probe(mount: &Mount, between: impl Fn(usize) + Sync) -> Vec<usize> {
    let is_compiled = |&package: &usize| {
        between(package);
        assert!(!names(mount.path(format!("env/package{package}"))).is_empty());
        mount.path(format!("env/package{package}/__init__.so")).exists()
    };
    std::thread::scope(|scope| scope.spawn(|| (0..PACKAGES).filter(is_compiled).collect()).join().unwrap())
}

#[test]
fn a_module_that_earlier_starts_lacked_is_found_once_it_is_made() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    (0..PACKAGES).for_each(|package| site.put(module(package, 0), b"source"));
    site.outwait(Duration::from_millis(50));
    let mount = site.mount(&[]);
    for _ in 0..2 {
        assert!(probe(&mount, |_| ()).is_empty());
    }
    site.put("env/package5/__init__.so", b"made elsewhere before the start");
    let build = |package| {
        if package == 7 {
            fs::write(mount.path("env/package7/__init__.so"), b"made by the job").unwrap();
        }
    };
    assert_eq!(probe(&mount, build), [5, 7]);
    mount.unmount();
}

#[test]
fn a_flag_that_another_machine_sets_in_the_middle_of_a_repeated_start_is_seen() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    (0..PACKAGES).for_each(|package| site.put(module(package, 0), b"source"));
    site.put("run/args", b"");
    site.outwait(Duration::from_millis(50));
    let mount = site.mount(&[]);
    for is_set in [false, false, true] {
        probe(&mount, |package| {
            if package == PACKAGES - 1 {
                if is_set {
                    site.put("run/ready", b"");
                }
                assert_eq!(mount.path("run/ready").exists(), is_set);
            }
        });
    }
    mount.unmount();
}

/// As an interpreter checks each module's source against its bytecode. Returns their sizes.
fn check_sources(mount: &Mount, between: impl Fn(usize) + Sync) -> Vec<u64> {
    let size = |package| {
        // Longer than a tick of the mount's clock, so that the answers from earlier in this start count.
        std::thread::sleep(Duration::from_millis(30));
        between(package);
        assert!(!names(mount.path(format!("env/package{package}"))).is_empty());
        fs::metadata(mount.path(module(package, 0))).unwrap().len()
    };
    let packages = (0..PACKAGES).chain([PACKAGES - 1]);
    std::thread::scope(|scope| scope.spawn(|| packages.map(size).collect()).join().unwrap())
}

#[test]
fn a_stat_in_a_repeated_start_shows_earlier_edits_and_the_job_s_own() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    (0..PACKAGES).for_each(|package| site.put(module(package, 0), b"1"));
    site.outwait(Duration::from_millis(50));
    let mount = site.mount(&[]);
    for _ in 0..2 {
        assert_eq!(check_sources(&mount, |_| ()), [1; PACKAGES + 1]);
    }
    fs::write(site.behind(module(6, 0)), b"22").unwrap();
    site.outwait(Duration::from_millis(50));
    let edit = |package| {
        if package == 7 {
            let mut last = fs::File::options().append(true).open(mount.path(module(7, 0))).unwrap();
            last.write_all(b"more").unwrap();
        }
    };
    assert_eq!(check_sources(&mount, edit), [1, 1, 1, 1, 1, 1, 2, 5, 9]);
    mount.unmount();
}

/// As the dynamic linker loads each package's library: through a link, and only in part. Returns what it read.
fn load(mount: &Mount) -> Vec<u8> {
    let first_byte = |package| {
        assert!(!names(mount.path(format!("env/package{package}"))).is_empty());
        let (library, mut byte) = (mount.path(format!("env/package{package}/native.so")), [0]);
        fs::File::open(library).unwrap().read_exact_at(&mut byte, 1).unwrap();
        byte[0]
    };
    std::thread::scope(|scope| scope.spawn(|| (0..PACKAGES).map(first_byte).collect()).join().unwrap())
}

#[test]
fn a_library_that_is_rebuilt_or_linked_anew_between_two_starts_is_the_one_that_loads() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(2), ..Behaviour::default() });
    let link = |package: usize| site.behind(format!("env/package{package}/native.so"));
    for package in 0..PACKAGES {
        site.put(format!("env/package{package}/native.1.so"), &vec![1; LARGE]);
        symlink("native.1.so", link(package)).unwrap();
    }
    site.put("env/package6/native.2.so", &vec![2; LARGE]);
    site.outwait(Duration::from_millis(50));
    let mount = site.mount(&[]);
    for _ in 0..2 {
        assert_eq!(load(&mount), [1; PACKAGES]);
    }
    fs::remove_file(link(6)).unwrap();
    symlink("native.2.so", link(6)).unwrap();
    site.put("env/package7/native.1.so", &vec![3; LARGE]);
    site.outwait(Duration::from_millis(50));
    assert_eq!(load(&mount), [1, 1, 1, 1, 1, 1, 2, 3]);
    mount.unmount();
}

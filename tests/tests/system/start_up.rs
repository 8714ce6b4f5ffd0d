//! A start that repeats an earlier one has its opens made ahead, and still misses no edit.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use foreread_tests::{Behaviour, Mount, Site, names};

const PACKAGES: usize = 8;
const MODULES: usize = 6;

fn module(package: usize, module: usize) -> PathBuf {
    format!("env/package{package}/module{module}.py").into()
}

/// As an interpreter imports: on a new thread, which lists each package and reads its modules.
fn import(mount: &Mount) -> Vec<Vec<u8>> {
    let read_package = |package| {
        assert_eq!(names(mount.path(format!("env/package{package}"))).len(), MODULES);
        (0..MODULES).map(move |number| mount.read(module(package, number)))
    };
    std::thread::scope(|scope| scope.spawn(|| (0..PACKAGES).flat_map(read_package).collect()).join().unwrap())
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

//! The mount keeps no file open on the source that its user has closed, so a directory can be removed at once.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use foreread_tests::{MIB, SMALL, Site, bytes, eventually, names, read_range, with_own_descriptors};

/// Calls `use_file` on a large file in each of some directories, and removes the directory straight after.
fn remove_after(use_file: impl Fn(&Path, usize) + Sync) {
    const ROUNDS: usize = 6;
    let site = Site::with_silly_renames();
    for round in 0..ROUNDS {
        site.put(format!("step{round}/model.pt"), b"");
        File::create(site.behind(format!("step{round}/model.pt"))).unwrap().set_len(64 * MIB as u64).unwrap();
    }
    let mount = site.mount(&[]);
    let remove = |round: usize| {
        let directory = mount.path(format!("step{round}"));
        use_file(&directory.join("model.pt"), round);
        fs::remove_dir_all(directory).err().map(|error| format!("step{round}: {error}"))
    };
    let failures: Vec<_> = with_own_descriptors(|| (0..ROUNDS).filter_map(remove).collect());
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(names(&site.backing).is_empty());
}

fn read_some(path: &Path, round: usize) {
    let length = [1, 2 * MIB, 4 * MIB][round % 3];
    assert_eq!(read_range(&File::open(path).unwrap(), 0, length).unwrap().len(), length);
}

#[test]
fn a_directory_goes_straight_after_its_file_was_read() {
    remove_after(read_some);
}

#[test]
fn a_directory_goes_straight_after_its_file_was_read_and_renamed() {
    remove_after(|path, round| {
        read_some(path, round);
        fs::rename(path, path.with_extension("old")).unwrap();
    });
}

#[test]
fn a_directory_goes_straight_after_its_file_was_read_and_replaced() {
    remove_after(|path, round| {
        fs::write(path.with_extension("tmp"), b"new").unwrap();
        read_some(path, round);
        fs::rename(path.with_extension("tmp"), path).unwrap();
    });
}

#[test]
fn a_directory_goes_straight_after_its_file_was_written_or_locked() {
    remove_after(|path, round| {
        let mut file = File::create(path).unwrap();
        if round % 2 == 1 {
            file.lock().unwrap();
        }
        file.write_all(&bytes(1, SMALL)).unwrap();
    });
}

#[test]
fn a_dataset_goes_while_it_is_being_prefetched() {
    let site = Site::with_silly_renames();
    let files = site.dataset("data", 120, SMALL);
    let mount = site.mount(&[]);
    with_own_descriptors(|| {
        assert_eq!(names(mount.path("data")).len(), files.len());
        mount.check_dataset(&files[..20], SMALL);
        fs::remove_dir_all(mount.path("data")).unwrap();
    });
    assert!(names(&site.backing).is_empty());
}

#[test]
fn a_file_unlinked_while_open_leaves_the_source_at_its_close() {
    let site = Site::with_silly_renames();
    site.put("step/model.pt", &bytes(1, 4 * MIB));
    let mount = site.mount(&[]);
    with_own_descriptors(|| {
        let file = File::open(mount.path("step/model.pt")).unwrap();
        fs::remove_file(mount.path("step/model.pt")).unwrap();
        assert!(read_range(&file, 0, 4 * MIB).unwrap() == bytes(1, 4 * MIB));
    });
    eventually("the source has let the file go", || names(site.behind("step")).is_empty());
    fs::remove_dir(mount.path("step")).unwrap();
}

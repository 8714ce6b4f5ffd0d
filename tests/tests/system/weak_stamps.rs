//! A copy belongs to one source, and stamps that cannot tell versions apart do not outlast a mount.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use foreread_tests::{Behaviour, Site, Tmpfs, eventually, succeed};

/// Mounts, reads the label, and leaves it in the cache.
fn label_of_next_job(site: &Site) -> String {
    let mount = site.mount(&[]);
    let label = mount.read("label");
    mount.command("warm", "label");
    assert_eq!(mount.status()["cached_files"], 1);
    mount.unmount();
    String::from_utf8(label).unwrap()
}

fn stamps(path: impl AsRef<Path>) -> [i64; 6] {
    let file = fs::metadata(path).unwrap();
    [file.ino() as i64, file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
}

/// As on Samba or rclone, after an archive with fixed times was unpacked over its last release.
#[test]
fn a_source_without_a_ctime_is_read_anew_by_each_mount() {
    let site = Site::slow(Behaviour { no_ctime: true, ..Behaviour::default() });
    for label in ["release 1", "release 2"] {
        site.put("label", label.as_bytes());
        let packed = UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        File::open(site.behind("label")).unwrap().set_modified(packed).unwrap();
        assert_eq!(label_of_next_job(&site), label);
    }
}

#[test]
#[ignore = "needs root"]
fn a_directory_that_looks_like_the_last_one_is_not_served_its_copies() {
    let mut site = Site::local();
    let sources = ["A", "B"].map(|label| (label, site.scratch(label)));
    // Files that are made within one tick of the clock get the same times.
    let mut disks = Vec::new();
    eventually("the files look alike", || {
        disks.clear();
        disks.extend(sources.iter().map(|(_, path)| Tmpfs::mount(path, "size=1m")));
        sources.iter().for_each(|(label, path)| fs::write(path.join("label"), label).unwrap());
        stamps(sources[0].1.join("label")) == stamps(sources[1].1.join("label"))
    });
    site.outwait(Duration::ZERO);
    for (label, path) in sources.iter().cycle().take(3) {
        site.source = path.clone();
        assert_eq!(label_of_next_job(&site), *label);
    }
}

#[test]
#[ignore = "needs root"]
fn the_next_release_of_an_image_at_the_same_path_is_not_served_the_last_ones_copies() {
    let (site, labels) = (Site::local(), ["the first release", "the other release"]);
    let (tree, image) = (site.scratch("tree"), site.scratch("image"));
    fs::create_dir(&tree).unwrap();
    fs::write(tree.join("label"), labels[0]).unwrap();
    succeed(
        Command::new("mkfs.ext4").args(["-q", "-O", "^has_journal", "-d"]).args([&tree, &image]).arg("2M"),
    );
    let mut packed = fs::read(&image).unwrap();
    let at = packed.windows(labels[0].len()).position(|bytes| bytes == labels[0].as_bytes()).unwrap();
    site.rest();
    let seen = labels.map(|label| {
        packed[at..at + label.len()].copy_from_slice(label.as_bytes());
        fs::remove_file(&image).unwrap();
        fs::write(&image, &packed).unwrap();
        succeed(Command::new("mount").args(["-o", "loop,ro"]).args([&image, &site.source]));
        assert_eq!(label_of_next_job(&site), label);
        let seen = stamps(site.source.join("label"));
        succeed(Command::new("umount").arg("--lazy").arg(&site.source));
        seen
    });
    assert_eq!(seen[0], seen[1]);
}

//! An entry belongs to one source, however alike another's files look.

use std::fs::{self, File};
use std::time::{Duration, UNIX_EPOCH};

use foreread_tests::{Behaviour, Site, Tmpfs, Valkey};

use crate::join;

const NAMED: [&str; 2] = ["--shared-cache-name", "set"];

fn label_on_new_node(site: &Site, valkey: &Valkey, flags: &[&str]) -> Vec<u8> {
    let node = site.neighbour();
    let mount = join(&node, &valkey.url(), flags);
    let label = mount.read("label");
    mount.unmount();
    label
}

/// As in two SquashFS images that were packed reproducibly, the size, the times and the inode number all agree.
#[test]
fn stamps_that_two_releases_have_in_common_share_nothing() {
    let site = Site::slow(Behaviour { no_ctime: true, ..Behaviour::default() });
    let valkey = Valkey::start(&[]);
    for flags in [&[][..], &NAMED] {
        for label in [b"0", b"1"] {
            site.put("label", label);
            let file = File::open(site.behind("label")).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(1_000_000_000)).unwrap();
            assert_eq!(label_on_new_node(&site, &valkey, flags), label);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn two_of_tmpfs_share_nothing_even_under_one_name() {
    let (mut site, valkey) = (Site::local(), Valkey::start(&[]));
    let sources = ["A", "B"].map(|label| (label, site.scratch(label)));
    let _mounted = sources.each_ref().map(|(_, path)| Tmpfs::mount(path, "size=1m"));
    let times = |(_, path): &(&str, std::path::PathBuf)| {
        fs::metadata(path.join("label")).unwrap().modified().unwrap()
    };
    // Files that are made within one tick of the clock get the same times.
    foreread_tests::eventually("the files look alike", || {
        for (label, path) in &sources {
            let _ = fs::remove_file(path.join("label"));
            fs::write(path.join("label"), label).unwrap();
        }
        times(&sources[0]) == times(&sources[1])
    });
    site.outwait(Duration::ZERO);
    for (label, path) in &sources {
        site.source = path.clone();
        assert_eq!(label_on_new_node(&site, &valkey, &NAMED), label.as_bytes());
    }
}

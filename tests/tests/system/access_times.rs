//! Scratch file systems delete what nobody has read for some weeks, so the use of a cached file shows on the source.

use std::fs::{self, File, FileTimes};
use std::time::{Duration, SystemTime};

use foreread_tests::{Behaviour, KIB, LARGE, SMALL, Site, Tmpfs, both_ways, bytes, eventually};
use rustix::mount::{MountFlags, mount_remount};

const DAY: Duration = Duration::from_secs(86_400);

#[test]
#[ignore = "needs root"]
fn a_hit_moves_an_old_access_time_for_the_cost_of_a_page_and_leaves_a_recent_one() {
    for site in both_ways(Site::local) {
        let _disk = Tmpfs::mount(&site.backing, "size=16m");
        let site = site.with_own_client(Behaviour::default());
        let start = SystemTime::now();
        let files =
            [("small.jpg", SMALL, 30 * DAY), ("large.tar", LARGE, DAY), ("recent.jpg", SMALL, DAY / 24)];
        for (name, size, unread_for) in files.into_iter().chain([("unused.jpg", SMALL, 30 * DAY)]) {
            site.put(name, &bytes(1, size));
            let times = FileTimes::new().set_accessed(start - unread_for);
            File::open(site.behind(name)).unwrap().set_times(times).unwrap();
        }
        // The cache is filled as if that had been long ago.
        mount_remount(&site.backing, MountFlags::NOATIME, "").unwrap();
        site.outwait(Duration::from_millis(20));
        let mount = site.mount(&[]);
        mount.command("warm", "");
        mount.unmount();
        mount_remount(&site.backing, MountFlags::STRICTATIME, "").unwrap();

        let (mount, fetched) = (site.mount(&[]), site.nas().counters().bytes_read);
        let was_read = |name| fs::metadata(site.behind(name)).unwrap().accessed().unwrap() >= start;
        for _ in 0..5 {
            files.iter().for_each(|(name, size, _)| mount.check(name, 1, *size));
        }
        eventually("the use shows", || was_read("small.jpg") && was_read("large.tar"));
        mount.unmount();
        assert!(!was_read("recent.jpg") && !was_read("unused.jpg"));
        assert!(site.nas().counters().bytes_read - fetched <= 2 * 4 * KIB as u64);
    }
}

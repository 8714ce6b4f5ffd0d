//! The server dies while the kernel holds up one of its notices, behind a request that it had not answered.

use std::fs::{self, File};
use std::thread;

use foreread_tests::{Behaviour, Site, eventually, names};
use rustix::mount::{UnmountFlags, unmount};

/// No signal ends the waits of a test that fails here, but a forced unmount does.
struct AbortOnFailure<'a>(&'a Site);

impl Drop for AbortOnFailure<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.heal();
            let _ = unmount(&self.0.mountpoint, UnmountFlags::FORCE);
        }
    }
}

/// Newer kernels take no lock on the directory, so this has teeth only in the guests.
#[test]
fn a_server_is_replaced_while_a_notice_waits_for_a_directory() {
    let site = Site::slow(Behaviour::default());
    let files = site.dataset("big", 300, 10);
    let mount = site.mount(&[]);
    let _abort = AbortOnFailure(&site);
    // A refresh sends a notice for a file that is open.
    let _open = File::open(mount.path(&files[0])).unwrap();
    site.nas().pause_listings();
    let dir = mount.path("big");
    let lister = thread::spawn(|| fs::read_dir(dir).map(|entries| entries.take(300).count()));
    eventually("the listing waits", || site.nas().counters().held > 0);
    mount.command("refresh", &files[0]);

    let killed = mount.kill_server();
    site.heal();
    eventually("the listing has ended", || lister.is_finished());
    mount.await_restart(killed);
    assert_eq!(names(mount.path("big")).len(), 300);
}

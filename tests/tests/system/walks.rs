//! A program that walks a tree has its next directories listed ahead, in its own order.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::thread::sleep;
use std::time::Duration;

use foreread_tests::{Mount, Site, eventually, names};
use rustix::fs::inotify;

/// Enough that a guess at the wrong order lists few of the right ones.
const DIRECTORIES: usize = 400;
/// After this, the mount guesses the order anew and lists again.
const PAUSE: Duration = Duration::from_secs(3);
const EXPECTED_LEAD: usize = 6;

/// `arrange` turns the listing into the order of the walk.
fn assert_listed_ahead(arrange: impl Fn(&mut Vec<OsString>)) {
    let site = Site::remote();
    // Made out of order, for file systems that list by age.
    (0..DIRECTORIES).for_each(|at| site.put(format!("tree/{:03}/file", at * 157 % DIRECTORIES), b""));
    // A listing that begins as the alphabet does would leave a walk's first step ambiguous.
    let mut listing = names(site.behind("tree"));
    while let Some(least) = listing.iter().min().filter(|least| listing[..20].contains(least)) {
        fs::remove_dir_all(site.behind("tree").join(least)).unwrap();
        listing = names(site.behind("tree"));
    }
    site.rest();
    let mount = site.mount(&[]);
    let mut order = names(mount.path("tree"));
    arrange(&mut order);

    assert_step_leads(&site, &mount, &order);
    sleep(PAUSE);
    assert_step_leads(&site, &mount, &order[1..]);
}

/// Lists the first directory of `order`, and awaits the source's opens of those that follow.
fn assert_step_leads(site: &Site, mount: &Mount, order: &[OsString]) {
    let watch = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&watch, site.behind("tree"), inotify::WatchFlags::OPEN).unwrap();
    names(mount.path("tree").join(&order[0]));

    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut opens = inotify::Reader::new(&watch, &mut buffer);
    let mut awaited: HashSet<_> = order[1..][..EXPECTED_LEAD].iter().map(OsString::as_os_str).collect();
    eventually("the next directories are listed", || {
        while let Ok(open) = opens.next() {
            awaited.remove(OsStr::from_bytes(open.file_name().unwrap_or_default().to_bytes()));
        }
        awaited.is_empty()
    });
}

#[test]
fn a_walk_by_name_is_listed_ahead() {
    assert_listed_ahead(|order| order.sort());
}

#[test]
fn a_walk_in_the_listing_s_order_is_listed_ahead_though_its_first_step_ascends() {
    assert_listed_ahead(|order| {
        let first_ascent = order.windows(2).position(|pair| pair[0] < pair[1]).unwrap();
        order.drain(..first_ascent);
    });
}

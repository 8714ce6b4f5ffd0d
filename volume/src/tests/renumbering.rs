//! A source that is mounted anew, and has other inode numbers then.

use std::fs;

use foreread_fuse_shim::Nanos;

use super::{Bench, settle};
use crate::namespace::Table;
use crate::source::fake::Op;
use crate::version::Version;

const BUCKET: u64 = 77;

/// The bytes of a cached file after a new mount with this stand-in, and whether they were fetched again.
fn after_a_new_mount(stand_in: Option<u64>, meanwhile: impl Fn(&Bench)) -> (Vec<u8>, bool) {
    let bench = Bench::new(64 << 20, &[("file", b"old")]);
    let fetch = bench.volume.fetch;
    bench.source.renumber(0, Some(BUCKET));
    bench.content("file").unwrap();
    while fetch.cache.select(|copy| copy.is_whole_on_disk()).is_empty() {
        settle();
    }
    fetch.carry_over_copies(BUCKET);
    meanwhile(&bench);
    bench.source.renumber(1000, stand_in);
    fetch.write(Table::invalidate_all);
    (bench.content("file").unwrap(), bench.source.calls(Op::Read) > 1)
}

#[test]
fn a_copy_outlives_the_numbers_of_its_own_source_only() {
    assert_eq!(after_a_new_mount(Some(BUCKET), |_| ()), (b"old".into(), false));
    assert_eq!(after_a_new_mount(Some(BUCKET + 1), |_| ()), (b"old".into(), true));
    assert_eq!(after_a_new_mount(None, |_| ()), (b"old".into(), true));
}

#[test]
fn a_change_between_two_mounts_shows() {
    let overwrite = |bench: &Bench| fs::write(bench.elsewhere("file"), b"new").unwrap();
    assert_eq!(after_a_new_mount(Some(BUCKET), overwrite), (b"new".into(), true));
}

#[test]
fn whole_seconds_do_not_vouch_for_a_copy() {
    let at = |ctime: Nanos| Version { size: 1, mtime: ctime, ctime, ino: 5 }.for_next_mount(Some(BUCKET)).ino;
    assert_eq!([at(1_700_000_000_000_000_000), at(1_700_000_000_000_001_000)], [5, BUCKET]);
}

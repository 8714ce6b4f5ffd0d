//! A source that is mounted anew, and has other inode numbers then.

use std::fs;

use super::{Bench, settle};
use crate::namespace::Table;
use crate::source::fake::Op;

const BUCKET: u64 = 77;

/// The bytes of a cached file after a new mount with this stand-in, and whether they were fetched again.
fn after_a_new_mount(stand_in: Option<u64>, meanwhile: impl Fn(&Bench)) -> (Vec<u8>, bool) {
    let bench = Bench::new(64 << 20, &[("file", b"old")]);
    let parts = &bench.volume.parts;
    bench.source.renumber(0, Some(BUCKET));
    bench.content("file").unwrap();
    while parts.store.select(|content| content.disk.is_whole()).is_empty() {
        settle();
    }
    parts.rows.follow_source(&parts.posix.identity(), &parts.posix.identity());
    meanwhile(&bench);
    bench.source.renumber(1000, stand_in);
    parts.names.write(Table::invalidate_all);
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

use bytes::Bytes;
use foreread_fuse_shim::Attr;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::format::{Header, Node, PREAMBLE_BYTES, Refusal, encode};
use super::{Difference, Numbering, View, compare, load};

const VERSION_1: &[u8] = include_bytes!("version-1.frozen");
const TIME: i64 = 1_700_000_000_123_456_789;

fn node(name: &[u8], ino: u64, mode: u32) -> Node {
    let (atime, mtime, ctime) = (TIME - 5, TIME, TIME + 7);
    let attr =
        Attr { ino, size: 9, blocks: 8, atime, mtime, ctime, mode, nlink: 1, uid: 1000, gid: 100, rdev: 0 };
    Node { name: name.into(), attr, is_on_root_device: true, ..Node::default() }
}

fn sample() -> Vec<Node> {
    vec![
        Node { children: 1..3, is_complete: true, ..node(b"", 2, 0o040_755) },
        Node { children: 3..5, ignores_case: true, ..node(b"train", 3, 0o040_750) },
        Node { target: b"train/a.jpg"[..].into(), ..node(b"link", 4, 0o120_777) },
        node(b"z\xff.jpg", 5, 0o100_644),
        node(b"a.jpg", 6, 0o100_600),
    ]
}

fn view_of(nodes: &[Node]) -> Result<View, Refusal> {
    let (numbered_by, excluded) = (Some("nfs4".into()), vec![b"*.cache".into()]);
    let header = Header { source: b"/mnt/nas/data".into(), numbered_by, excluded, entries: 0 };
    View::checked(encode(header, nodes).unwrap().into())
}

#[test]
fn version_1_is_still_read() {
    let view = View::checked(Bytes::from_static(VERSION_1)).unwrap();
    assert_eq!(view.entries().count(), 5);
    for (entry, node) in view.entries().zip(sample()) {
        assert_eq!((entry.name, entry.attr(), entry.target), (&*node.name, node.attr, &*node.target));
        assert_eq!((entry.child_numbers(), entry.is_complete), (node.children, node.is_complete));
    }
    assert_eq!(view.at(b"train/z\xff.jpg").unwrap().attr().ino, 5);
    assert_eq!(view.at(b"train/A.jpg").unwrap().attr().ino, 6);
    assert!(
        view.at(b"Train").is_none() && view.at(b"train/b.jpg").is_none() && view.at(b"link/a.jpg").is_none()
    );
    assert_eq!(view.header.excluded, [b"*.cache"]);
    assert_eq!(view_of(&sample()).unwrap().bytes(), VERSION_1, "a new layout needs a new version");
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    for at in 0..VERSION_1.len() {
        let expected = if at < 16 { Refusal::Foreign } else { Refusal::Truncated };
        assert_eq!(View::checked(Bytes::from_static(&VERSION_1[..at])).err(), Some(expected));
        for bit in 0..8 {
            let mut bytes = VERSION_1.to_vec();
            bytes[at] ^= 1 << bit;
            assert!(View::checked(bytes.into()).is_err(), "bit {bit} of byte {at}");
        }
    }
}

#[test]
fn a_sound_checksum_does_not_pass_an_unsound_tree() {
    let faults: [fn(&mut Vec<Node>); 10] = [
        |nodes| nodes[3].name = vec![b'z'; 5000].into(),
        |nodes| nodes[3].name = b".."[..].into(),
        |nodes| nodes[3].name = b"a/b"[..].into(),
        |nodes| nodes[3].name = Box::default(),
        |nodes| nodes[3].name = b"a.jpg"[..].into(),
        |nodes| nodes[1].children = 1..5,
        |nodes| nodes[1].children = 3..u32::MAX,
        |nodes| nodes[1].children = 3..4,
        |nodes| nodes[1].attr.mode = 0o100_644,
        |nodes| nodes.clear(),
    ];
    for (number, fault) in faults.iter().enumerate() {
        let mut nodes = sample();
        fault(&mut nodes);
        assert_eq!(view_of(&nodes).err(), Some(Refusal::Damaged), "fault {number}");
    }
}

#[test]
fn another_inode_number_is_a_change_unless_numbers_may_differ_and_times_are_fine() {
    let differences = |ctime, numbering| {
        let [frozen, now] = [6, 60].map(|ino| {
            let mut nodes = sample();
            nodes[4].attr = Attr { ino, ctime, ..nodes[4].attr };
            view_of(&nodes).unwrap()
        });
        let mut found = Vec::new();
        compare(&frozen, &now, numbering, |path, difference| found.push((path.to_vec(), difference)));
        found
    };
    let changed = [(b"train/a.jpg".to_vec(), Difference::Changed("inode"))];
    assert_eq!(differences(TIME, Numbering::Same), changed);
    assert_eq!(differences(TIME, Numbering::MayDiffer), []);
    assert_eq!(differences(1_000_000_000, Numbering::MayDiffer), changed);
}

#[test]
fn a_tree_deeper_than_any_path_is_refused() {
    let chain = |depth: u32| {
        let dir =
            |at: u32| Node { children: at + 1..(at + 2).min(depth), ..node(b"d", at.into(), 0o040_755) };
        view_of(&Vec::from_iter((0..depth).map(dir))).err()
    };
    assert_eq!([chain(2000), chain(2100)], [None, Some(Refusal::Damaged)]);
}

/// The sample's preamble, with this length and checksum of the body.
fn preamble(body_bytes: u64, checksum: u64) -> Vec<u8> {
    [&VERSION_1[..PREAMBLE_BYTES - 16], &body_bytes.to_le_bytes(), &checksum.to_le_bytes()].concat()
}

#[test]
fn a_false_length_is_refused_before_the_file_is_read() {
    const SIZE: u64 = 256 << 20;
    let bytes_read = || -> u64 {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let true_length = SIZE - PREAMBLE_BYTES as u64;
    for (claimed, cause) in [(u64::MAX, "cut short"), (true_length - 1, "damaged"), (true_length, "damaged")]
    {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, preamble(claimed, 0)).unwrap();
        file.as_file().set_len(SIZE).unwrap();
        let before = bytes_read();
        let refusal = load(file.path()).err().unwrap().to_string();
        assert!(refusal.contains(cause) && bytes_read() - before < 4096, "{refusal}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_body_with_a_sound_checksum_is_refused_or_is_a_whole_tree(
        edits in prop::collection::vec((any::<Index>(), 0..3usize, prop::collection::vec(any::<u8>(), 0..3)), 1..4),
    ) {
        let mut body = VERSION_1[PREAMBLE_BYTES..].to_vec();
        for (at, removed, inserted) in edits {
            let start = at.index(body.len() - removed);
            body.splice(start..start + removed, inserted);
        }
        let bytes = [preamble(body.len() as u64, xxhash_rust::xxh3::xxh3_64(&body)), body].concat();
        if let Ok(view) = View::checked(bytes.into()) {
            let mut added = 0;
            let empty = view_of(&[node(b"", 2, 0o040_755)]).unwrap();
            compare(&empty, &view, Numbering::Same, |path, difference| {
                added += u32::from(difference == Difference::Added);
                assert!(path == b"./" || view.at(path).is_some());
            });
            prop_assert_eq!(added + 1, view.header.entries);
        }
    }
}

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foreread_host::mount_table::MountEntry;
use foreread_host::paths::{shown, stays_below};
use foreread_proto::control::MAX_ITEMS;
use foreread_text::MAX_ROW_BYTES;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::list::{List, TRIAL_BYTES};
use super::*;

/// A directory that stands in for a mount, with these files in `train`.
struct Fake {
    _dir: tempfile::TempDir,
    mount: MountEntry,
}

impl Fake {
    fn new(files: &[&str]) -> Fake {
        let dir = tempfile::tempdir().unwrap();
        let point = dir.path().canonicalize().unwrap().join("mount");
        fs::create_dir_all(point.join("train")).unwrap();
        for path in files.iter().map(|file| point.join("train").join(file)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let mount = MountEntry {
            id: 1,
            point,
            fs_type: "fuse.foreread".into(),
            source: "/no/cache".into(),
            ..MountEntry::default()
        };
        Fake { _dir: dir, mount }
    }

    fn file(&self, text: &[u8]) -> PathBuf {
        let file = self.mount.point.with_file_name("list");
        fs::write(&file, text).unwrap();
        file
    }

    fn list(&self, text: &[u8]) -> anyhow::Result<PathList> {
        PathList::new(List::read(&self.file(text))?, Some(&self.mount.point.join("train")))
    }

    fn paths(&self, text: &[u8]) -> anyhow::Result<Vec<PathBuf>> {
        self.list(text)?.paths(&self.mount, Path::new("/no/nas"))
    }

    fn first_missing(&self, text: &[u8]) -> String {
        self.list(text).unwrap().first_missing(&self.mount, Path::new("/no/nas")).unwrap_or_default()
    }

    #[track_caller]
    fn reads_as(&self, text: &[u8], files: &[&str]) {
        let expected: Vec<PathBuf> = files.iter().map(|file| Path::new("train").join(file)).collect();
        assert_eq!(self.paths(text).unwrap(), expected, "{}", text.escape_ascii());
    }
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let files = ["a b", "#c"];
    let fake = Fake::new(&files);
    let utf16: Vec<u8> = "\u{feff}a b\r\n#c\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let absolute = format!("{}/train/a b\n/no/nas/val/../train/#c\n", fake.mount.point.display());
    for text in [
        &b"a b\n#c"[..],
        b"\xef\xbb\xbfa b\r\n\r\n#c\r\n",
        b"a b\r#c\r",
        b"# My files\n#not this one\n  \"a b\" \n./#c\t\n",
        b"a b\0#c\0",
        absolute.as_bytes(),
        &utf16,
    ] {
        fake.reads_as(text, &files);
    }
}

#[test]
fn a_manifest_is_a_list() {
    let files = ["cat/é 1.jpg", "dog/b.jpg", "cat/c, d.jpg"];
    let fake = Fake::new(&files);
    for text in [
        "cat/é 1.jpg 0\n#dog/x.jpg 1\ndog/b.jpg 1\ncat/c, d.jpg 0\n",
        "0 cat/é 1.jpg\n1 dog/b.jpg\n0 cat/c, d.jpg\n",
        "My files, 2024\npath\ncat/é 1.jpg\ndog/b.jpg\npath\ncat/c, d.jpg\n",
        "kind,file,text\ncat,cat/é 1.jpg,\"one\ntwo\"\ndog,dog/b.jpg,\0\ncat,\"cat/c, d.jpg\",\n",
        "sep=;\nfile;score\ncat\\é 1.jpg;0,5\ndog\\b.jpg;1\ncat\\c, d.jpg;2\nTotal;3,5\n",
        "cat/é 1.jpg#0\ta cat\ndog/b.jpg#0\ta dog\ncat/c, d.jpg#1\ta cat\n",
        r#"[{"kind":"cat","f":"cat/é 1.jpg"},{"kind":"dog","f":"dog/b.jpg"},{"f":"cat/c, d.jpg"}]"#,
    ] {
        fake.reads_as(text.as_bytes(), &files);
    }
    fake.reads_as(b"cat/\xe9 1.jpg\ndog/b.jpg\ncat/c, d.jpg\n", &files);
    fake.reads_as(b"Path\ncat\ndog\n", &["cat", "dog"]);
    fake.reads_as(b"cat 120 3\ndog 80 4\n", &["cat", "dog"]);
}

#[test]
fn the_paths_of_ranges_are_found_as_those_of_any_list() {
    let fake = Fake::new(&["d/é.bin", "#b.bin"]);
    let file = fake.file(b"d\\\xe9.bin,0,5\n#b.bin,5,5\nd\\\xe9.bin,9,5\ngone.bin,0,5\n");
    let RangeList { paths: list, ranges } = RangeList::read(&file, &fake.mount.point.join("train")).unwrap();
    let paths = list.paths(&fake.mount, Path::new("/no/nas")).unwrap();
    let named: Vec<_> = ranges.iter().map(|range| paths[range.path as usize].to_str().unwrap()).collect();
    assert_eq!(named, ["train/d/é.bin", "train/#b.bin", "train/d/é.bin", "train/gone.bin"]);
    assert!(list.first_missing(&fake.mount, Path::new("/no/nas")).unwrap().contains("line 4: 'gone.bin'"));
}

#[test]
fn nul_separated_names_are_literal() {
    assert_eq!(
        Fake::new(&[]).paths(b" a\n\xff\0").unwrap(),
        [Path::new(OsStr::from_bytes(b"train/ a\n\xff"))]
    );
}

#[test]
fn a_bad_item_names_its_line() {
    let fake = Fake::new(&["a.jpg", "b.jpg"]);
    let refusal = |text: &[u8]| fake.paths(text).unwrap_err().to_string();
    assert!(refusal(b"a.jpg\n\n../../b\n").contains("line 3: '../../b' is not in"));
    assert!(refusal(b"[\"a.jpg\",\n?").contains("its JSON is broken at line 2"));
    assert!(refusal(b"#only\n").contains("is empty"));

    let long = format!("{}gone.jpg\n", "a.jpg\n".repeat(1000));
    for (text, expected) in [
        ("gone.jpg\na.jpg\nb.jpg\n", "line 1: 'gone.jpg' is the first"),
        ("file,n\na.jpg,1\n\nx.jpg,2\ny.jpg,3\n", "line 4: 'x.jpg' is the first"),
        (r#"["a.jpg","x.jpg"]"#, "row 2: 'x.jpg' is the first"),
        (&long, "line 1001: 'gone.jpg' is the first"),
    ] {
        let message = fake.first_missing(text.as_bytes());
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_list_with_no_end_is_refused() {
    let (reader, mut writer) = io::pipe().unwrap();
    let endless = std::thread::spawn(move || {
        let lines = b"a\n".repeat(1 << 15);
        std::iter::repeat_with(|| writer.write_all(&lines)).take_while(Result::is_ok).count() << 15
    });
    let refusal = read_indices(Path::new(&format!("/proc/self/fd/{}", reader.as_raw_fd()))).unwrap_err();
    assert!(refusal.to_string().contains("33,554,432 lines; split it"), "{refusal}");
    drop(reader);
    assert!(endless.join().unwrap() < MAX_ITEMS + (1 << 20), "it read on past the limit");
}

#[test]
fn a_line_with_no_end_is_refused_early() {
    let (reader, mut writer) = io::pipe().unwrap();
    let endless = std::thread::spawn(move || {
        let commas = [b','; 1 << 16];
        std::iter::repeat_with(|| writer.write_all(&commas)).take_while(Result::is_ok).count() << 16
    });
    let refusal = List::read(Path::new(&format!("/proc/self/fd/{}", reader.as_raw_fd()))).err().unwrap();
    assert!(refusal.to_string().contains("line 1: it is longer than the limit of 16 MiB"), "{refusal}");
    drop(reader);
    assert!(endless.join().unwrap() < MAX_ROW_BYTES + (1 << 20), "it read on past the limit");
}

#[test]
fn a_column_is_found_below_any_number_of_comments() {
    let fake = Fake::new(&["a.jpg", "b.jpg"]);
    let text = "#comment\r\n".repeat(TRIAL_BYTES / 8) + "0,a.jpg\n1,b.jpg\n2,gone.jpg\n";
    let expected = format!("line {}: 'gone.jpg' is the first", TRIAL_BYTES / 8 + 3);
    assert!(fake.first_missing(text.as_bytes()).contains(&expected));
}

/// What lists are made of, so that random ones get past the first check.
const PIECES: [&[u8]; 26] = [
    b"a.jpg",
    b"d/b c.jpg",
    b"d",
    b"..",
    b"/",
    b"\\",
    b",",
    b";",
    b"\t",
    b"|",
    b" ",
    b"\"",
    b"'",
    b"#",
    b"\n",
    b"\r",
    b"\0",
    b"[",
    b"]",
    b"{",
    b"}",
    b":",
    b"1.0",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"PAR1",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_is_refused_by_name_or_gives_paths_in_the_mount(
        pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..16),
    ) {
        let (fake, text) = (Fake::new(&["a.jpg", "d/b c.jpg"]), pieces.concat());
        let file = shown(&fake.file(&text));
        match fake.paths(&text) {
            Ok(paths) => prop_assert!(!paths.is_empty() && paths.iter().all(|path| stays_below(path))),
            Err(error) => prop_assert!(error.to_string().contains(&file), "{error}"),
        }
        match read_indices(&fake.file(&text)) {
            Ok(indices) => prop_assert!(!indices.is_empty()),
            Err(error) => prop_assert!(error.to_string().contains(&file), "{error}"),
        }
    }
}

#[test]
fn indices_as_people_save_them() {
    let fake = Fake::new(&[]);
    let indices = |text: &[u8]| read_indices(&fake.file(text));
    assert_eq!(indices(b"3\r\n 1\r\n").unwrap(), [3, 1]);
    assert_eq!(indices(b"#epoch 1\nindex\n3.0\n1.0\n").unwrap(), [3, 1]);
    assert!(indices(b"3\n-1\n").unwrap_err().to_string().contains("line 2: '-1'"));
    assert!(indices(b"-1\n3\n").unwrap_err().to_string().contains("line 1: '-1'"));
}

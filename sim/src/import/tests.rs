use std::fs;
use std::os::unix::ffi::OsStrExt;

use foreread_predictor::Event;
use foreread_proto::text::printable;
use foreread_proto::trace::Reader;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::recording::Recording;
use crate::{Policy, Scenario, Timing, export};

const CSV: &str =
    "time,thread,path,bytes\n0.5,7,cat/a.jpg,1200\n0.75,8,dog/b c.jpg,3400\n1.5,7,cat/é.jpg,56\n";
const LIST: &str = "cat/a.jpg\ndog/b c.jpg\ncat/é.jpg\n";
const STRACE: &str = r#"7 10.000000 chdir("/data") = 0 <0.000010>
7 10.000100 openat(AT_FDCWD, "/usr/lib/libc.so.6", O_RDONLY|O_CLOEXEC) = 3 <0.000010>
7 10.000200 openat(AT_FDCWD, "cat", O_RDONLY|O_DIRECTORY) = 4 <0.000010>
8 10.100000 openat(AT_FDCWD, "cat/a.jpg", O_RDONLY <unfinished ...>
9 10.200000 openat(4, "\303\251 \"x\", \x29.jpg", O_RDONLY) = 5 <0.002000>
8 10.210000 <... openat resumed>) = 5 <0.110000>
8 10.220000 newfstatat(5, "", {st_mode=S_IFREG|0644, st_size=1200, ...}, AT_EMPTY_PATH) = 0 <0.000001>
8 10.230000 read(5,  <unfinished ...>
9 10.240000 read(5, ""..., 4096) = 56 <0.003000>
8 10.250000 <... read resumed>""..., 4096) = 1200 <0.020000>
9 10.260000 close(5) = 0 <0.000001>
9 10.270000 --- SIGCHLD {si_signo=SIGCHLD, si_code=CLD_EXITED} ---
9 10.300000 openat(AT_FDCWD, "cat/log.txt", O_WRONLY|O_CREAT, 0666) = 5 <0.000010>
9 10.400000 openat(AT_FDCWD, "dog/b.npy", O_RDONLY) = -1 ENOENT (No such file or directory) <0.000010>
9 10.500000 openat(AT_FDCWD</data/cat>, "../dog/b.jpg", O_RDONLY) = 5</data/dog/b.jpg> <0.000010>
9 10.600000 +++ exited with 0 +++
"#;

fn recording(input: &[u8], root: Option<&Path>) -> anyhow::Result<Recording> {
    let mut trace = Vec::new();
    import(input, None, root, &mut trace)?;
    Recording::read(Reader::new(&trace[..])?)
}

/// Each open as "microseconds thread path bytes waited".
fn opens_of(recording: &Recording) -> Vec<String> {
    let describe = |open: &crate::recording::Opened| {
        let path = printable(&recording.tree.path(open.file).unwrap());
        let bytes = recording.tree.size(open.file).map_or("-".into(), |bytes| bytes.to_string());
        format!("{} {} {path} {bytes} {}", open.at, open.reader.thread, open.waited)
    };
    recording.opens.iter().map(describe).collect()
}

#[track_caller]
fn opens(input: impl AsRef<[u8]>) -> Vec<String> {
    opens_of(&recording(input.as_ref(), None).unwrap())
}

#[track_caller]
fn refusal(input: impl AsRef<[u8]>, root: Option<&Path>) -> String {
    format!("{:#}", recording(input.as_ref(), root).err().expect("it was accepted"))
}

fn as_people_save(clean: &str) -> Vec<Vec<u8>> {
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "\n\n"),
        clean.replace('\n', " \n"),
        clean.replacen('\n', "\n;;\n", 1).replace(',', ";"),
        clean.trim_end().into(),
        format!("Opens of last night's run\n\n{clean}"),
        clean.replace('/', "\\"),
    ];
    texts.into_iter().map(String::into_bytes).chain([utf16]).collect()
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = opens(CSV);
    assert_eq!(clean, ["0 7 cat/a.jpg 1200 0", "250000 8 dog/b c.jpg 3400 0", "1000000 7 cat/é.jpg 56 0"]);
    let others = [
        CSV.replace(',', "\t"),
        CSV.replace(',', ", "),
        CSV.replace(',', ";").replace(".5", ",5").replace("1200", "1.200"),
        CSV.replace("time,thread,path,bytes", "Time (s),PID,File Path,SIZE"),
        "path,bytes,time_ms,tid\ncat/a.jpg,1.2kB,500,7\n\"dog/b c.jpg\",\"3,400\",750,8\ncat/é.jpg,56,1500,7"
            .into(),
        CSV.replace("\n0.", "\n2026-01-31 08:00:00.").replace("\n1.", "\n2026-01-31T08:00:01."),
        CSV.replace("\n0.", "\n2026/01/31 08:00:00.").replace("\n1.", "\n2026/01/31 08:00:01."),
        format!("{CSV}Total,,,4656\n"),
    ];
    for saved in as_people_save(CSV).into_iter().chain(others.map(String::into_bytes)) {
        assert_eq!(opens(&saved), clean, "{}", printable(&saved));
    }
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let clean = opens(LIST);
    assert_eq!(clean, ["0 0 cat/a.jpg - 0", "0 0 dog/b c.jpg - 0", "0 0 cat/é.jpg - 0"]);
    let others = [format!("Path\n{LIST}"), LIST.replace('\n', ";\n"), LIST.replace("cat/", "./cat//")];
    for saved in as_people_save(LIST).into_iter().chain(others.map(String::into_bytes)) {
        assert_eq!(opens(&saved), clean, "{}", printable(&saved));
    }
}

#[test]
fn bad_input_gets_its_line_and_its_cause() {
    let long_line = format!("{LIST}{}", "x".repeat(lines::MAX_LINE_BYTES + 1));
    for (input, expected) in [
        (CSV.replace("0.75", "soon"), "line 3: \"soon\" is not a time"),
        (CSV.replace("3400", "-1"), "line 3: \"-1\" is not a size"),
        (CSV.replace("dog/b c.jpg", ""), "line 3: its \"path\" cell is empty"),
        (CSV.replace("b c", "b,c"), "line 3: it has 5 cells"),
        (CSV.replace("dog/", "\"dog/"), "line 3: a quote is never closed"),
        (CSV.replace("path", "what"), "line 1: no header names a path column"),
        (STRACE.replace("9 10.260000 close(5)", "Epoch 1: \x1b[2J"), "line 11: \"Epoch 1: \\u{1b}[2J"),
        (format!("{LIST}{}\n", "d/".repeat(2100)), "longer than the limit of 4096 bytes"),
        (long_line, "line 4: it is longer than the limit of 1 MiB"),
        ("PK\x03\x04\0\0".into(), "line 1: this is not text"),
        ("\n\n".into(), "it lists no files"),
    ] {
        let refusal = refusal(input, None);
        assert!(refusal.contains(expected), "no {expected:?} in {refusal:?}");
    }
}

#[test]
fn strace_is_followed_through_split_lines_relative_paths_and_escapes() {
    let recording = recording(STRACE.as_bytes(), None).unwrap();
    let expected = [
        "99800 8 data/cat/a.jpg 1200 130000",
        "199800 9 data/cat/é \"x\", ).jpg 56 5000",
        "499800 9 data/dog/b.jpg - 10",
    ];
    assert_eq!(opens_of(&recording), expected);
    assert_eq!(recording.probes.get(&recording.opens[2].file), Some(&1));
}

#[test]
fn strace_may_have_any_prefix_and_be_cut_off() {
    let open = |name: &str| format!("openat(AT_FDCWD, \"/d/{name}\", O_RDONLY) = 3");
    let (a, b) = (open("a"), open("b"));
    assert_eq!(opens(format!("{a}\n[pid    12] {b}\n")), ["0 1 d/a - 0", "0 13 d/b - 0"]);
    assert_eq!(opens(format!("5 23:59:59.5 {a}\n5 00:00:00.5 {b}\n")), ["0 5 d/a - 0", "1000000 5 d/b - 0"]);
    assert_eq!(opens(format!("5<python> {a}\n5<python> {}", &b[..20])), ["0 5 d/a - 0"]);
}

#[test]
fn each_process_has_its_own_working_directory() {
    let trace = |lines: &str| {
        let lines = format!("1 chdir(\"/data\") = 0\n{}\n", lines.replace("; ", "\n"));
        let lines = lines.replace("OPEN", "openat(AT_FDCWD, \"a.jpg\", O_RDONLY) = 3");
        opens(lines.replace("LEAVE", "chdir(\"/other\") = 0")).concat()
    };
    for (lines, expected) in [
        // With no calls that start children.
        ("2 LEAVE; 2 +++ exited with 0 +++; 3 OPEN", "data"),
        ("2 LEAVE; 1 OPEN", "data"),
        ("2 LEAVE; 3 OPEN", "other"),
        ("3 close(9) = 0; 1 LEAVE; 3 OPEN", "other"),
        // With them.
        ("1 vfork() = 2; 1 fork() = 3; 2 LEAVE; 3 OPEN", "data"),
        ("1 fork() = 2; 1 vfork( <unfinished ...>; 2 LEAVE; 3 OPEN; 1 <... vfork resumed>) = 3", "data"),
        ("1 vfork( <unfinished ...>; 2 LEAVE; 1 <... vfork resumed>) = 2; 2 OPEN", "other"),
        ("1 clone(child_stack=NULL, flags=SIGCHLD) = 2; 1 LEAVE; 2 OPEN", "data"),
        ("1 clone3({flags=CLONE_VM|CLONE_FS} => {parent_tid=[2]}, 88) = 2; 2 LEAVE; 1 OPEN", "other"),
    ] {
        assert!(trace(lines).contains(&format!(" {expected}/a.jpg ")), "{lines}: {}", trace(lines));
    }
}

#[test]
fn strace_may_write_to_standard_error() {
    let trace = r#"chdir("/other") = 0
        clone(child_stack=NULL, flags=SIGCHLDstrace: Process 8 attached
        , child_tidptr=0x7f9b00106a10) = 8
        [pid 8] chdir("/usr") = 0
        [pid 7] chdir("/data") = 0
        [pid 8] +++ exited with 0 +++
        openat(AT_FDCWD, "a.jpg", O_RDONLY) = 3
        vfork(strace: Process 9 attached
         <unfinished ...>
        [pid 9] execve("/bin/python", ["python"], 0x55f1 /* 45 vars */) = 0
        [pid 7] <... vfork resumed>) = 9
        [pid 9] chdir("val") = 0
        [pid 7] +++ exited with 0 +++
        openat(AT_FDCWD, "b.jpg", O_RDONLY) = 3
"#;
    assert_eq!(opens(trace), ["0 1 data/a.jpg - 0", "0 10 data/val/b.jpg - 0"]);
}

#[test]
fn a_spreadsheets_dates_are_never_taken_as_seconds_in_silence() {
    let table = |header: &str, last: &str| format!("{header},path\n46053.25,a.jpg\n{last},b.jpg\n");
    let refusal = refusal(table("time", "46053.5"), None);
    assert!(
        refusal.starts_with("line 2: times such as 46053.25") && refusal.contains("time_days"),
        "{refusal}"
    );
    assert_eq!(opens(table("time_days", "46053.5"))[1], "21600000000 0 b.jpg - 0");
    assert_eq!(opens(table("time_s", "46053.5"))[1], "250000 0 b.jpg - 0");
    let imported = import(table("time", "46060").as_bytes(), None, None, Vec::new()).unwrap();
    assert!(imported.warnings[0].contains("taken as seconds"), "{imported:?}");
}

#[test]
fn the_root_supplies_listings_sizes_and_manifests() {
    let root = tempfile::tempdir().unwrap();
    let manifest = (0..20).map(|i| format!("cat/{i:02}.jpg\n")).collect::<String>();
    let files: [(&[u8], &str); 4] =
        [(b"cat/a.jpg", "123"), (b"cat/\xff.jpg", "1"), (b"dog/b.jpg", ""), (b"train.txt", &manifest)];
    for (name, content) in files {
        let path = root.path().join(std::ffi::OsStr::from_bytes(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let list = [b"train.txt\ncat/\xff.jpg\n", root.path().join("cat/a.jpg").as_os_str().as_bytes()].concat();
    let recording = recording(&list, Some(root.path())).unwrap();
    assert_eq!(opens_of(&recording), ["0 0 train.txt 220 0", "0 0 cat/\\xff.jpg 1 0", "0 0 cat/a.jpg 3 0"]);
    assert_eq!(recording.tree.count(), 6, "a file that was never opened is listed too");
    assert!(recording.script.iter().any(|told| matches!(told.event, Event::Manifest { content: Ok(_), .. })));
    assert!(
        refusal("cat/a.jpg\ncat/z.jpg\n", Some(root.path())).starts_with("line 2: \"cat/z.jpg\" is not a")
    );
}

#[test]
fn an_exported_table_imports_as_it_was_and_holds_no_formula() {
    let input = "time,thread,path,bytes,waited\n0,7,=cmd|'/C calc'!A0,5,0.25\n1,8,\"-1,\"\"2\"\"\",6,0\n";
    let first = recording(input.as_bytes(), None).unwrap();
    let mut exported = Vec::new();
    export::write_csv(&mut exported, &first).unwrap();
    assert_eq!(opens(&exported), opens_of(&first));
    for row in csv::Reader::from_reader(&exported[..]).records() {
        assert!(row.unwrap().iter().all(|cell| !cell.starts_with(['=', '+', '-', '@'])));
    }
}

/// One of the samples, with a few stretches replaced by bytes that mean something to a parser.
fn mutated() -> impl Strategy<Value = Vec<u8>> {
    let words = r#"" \ \x \777 , ; ( ) { < > / .. = - . 0 99999999999999999999 4294967295 1e300 nan : path"#;
    let words: Vec<&str> =
        words.split(' ').chain(["", " ", "\n", "<unfinished ...>\n", "<... a resumed>"]).collect();
    let patch = prop_oneof![
        4 => prop::sample::select(words).prop_map(|word| word.as_bytes().to_vec()),
        1 => prop::collection::vec(any::<u8>(), 1..4),
    ];
    let edits = prop::collection::vec((any::<prop::sample::Index>(), 0..12usize, patch), 1..5);
    (prop::sample::select(&[CSV, LIST, STRACE][..]), edits).prop_map(|(sample, edits)| {
        let mut bytes = sample.as_bytes().to_vec();
        for (at, length, patch) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + length), patch);
        }
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fuzzed_input_is_refused_in_one_line_or_replays(input in mutated()) {
        match recording(&input, None).and_then(|recording| Scenario::from_recording(recording, &Timing::default())) {
            Err(error) => {
                let message = format!("{error:#}");
                prop_assert!(!message.contains(char::is_control), "{:?}", message);
            }
            Ok(scenario) => {
                let run = scenario.run(Policy::Foreread);
                let opens: u64 = run.setup.iter().chain(&run.epochs).map(|epoch| epoch.opens).sum();
                prop_assert_eq!(opens, scenario.job.opens.len() as u64);
            }
        }
    }
}

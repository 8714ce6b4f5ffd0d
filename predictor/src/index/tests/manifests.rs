use std::io::Read;

use proptest::prelude::*;

use super::{Source, paths};
use crate::index::{Manifest, PassedOver, from_manifest};

fn parse(name: &str, content: &[u8]) -> Result<Manifest, PassedOver> {
    Manifest::parse(name.as_bytes(), content.len() as u64, content)
}

/// The lists for a job that read this manifest, listed nothing, and opened `opened`.
fn lists(name: &str, content: &[u8], tree: &[String], opened: &[String]) -> Vec<Vec<String>> {
    let manifest = parse(name, content).unwrap_or_else(|why| panic!("{}: {why:?}", content.escape_ascii()));
    let mut source = Source::unlisted(&[tree, &[name.into()]].concat());
    let file = source.open(name);
    let opened = source.open_all(opened);
    source.settle(|tree| from_manifest(tree, file, &manifest, &opened))
}

/// Checks that the likeliest list is `expected`, in a tree that has those files and one more.
fn reads_as(name: &str, content: impl AsRef<[u8]>, expected: &[String]) {
    let content = content.as_ref();
    let mut tree = [expected, &[expected[0].replace('.', "9.")]].concat();
    tree.sort();
    let lists = lists(name, content, &tree, &expected[1..3]);
    assert_eq!(lists.first().map(Vec::as_slice), Some(expected), "{}", content.escape_ascii());
}

#[test]
fn tables_and_lists_as_people_save_them() {
    let expected = paths("d/img/c.jpg d/img/a.jpg d/img/b.jpg");
    for (name, content) in [
        ("m.csv", "file,text\nc.jpg,x\na.jpg,y\0\nb.jpg,z\n"),
        ("m.csv", "\u{feff}c.jpg,x\r\na.jpg,y\r\n\r\n,\r\nb.jpg,z"),
        ("m.csv", "file\rc.jpg\ra.jpg\rb.jpg\r"),
        (
            "m.csv",
            "sep=;\nMy photos, 2024;;\n\nn;file;score\n1;c.jpg;0,5\n2;a.jpg;0,7\n3;b.jpg;1,5\nTotal;;2,7\n",
        ),
        ("m.csv", "text,file\n\"one,\nb.jpg\",c.jpg\n\"say \"\"hi\"\"\",a.jpg\n,b.jpg\n"),
        ("m.csv", "n, file\n0, \"c.jpg\"\n1, \"a.jpg\"\n2, \"b.jpg\"\n"),
        ("m.csv", "C:\\Users\\me\\img\\c.jpg,1\nC:\\Users\\me\\img\\a.jpg,1\nC:\\Users\\me\\img\\b.jpg,1\n"),
        ("m.csv", "id,label\nc,0\na,1\nb,0\n"),
        ("m.csv", "c|\"Well, he said|x\na|and, so|y\nb|no\" more|z\n"),
        ("m.csv", "img/c.jpg 1\nimg/a.jpg 2\nimg/b.jpg 3\n"),
        ("m.csv", "c.wav,1\na.wav,1\nb.wav,1\n"),
        ("m.tsv", "path\tsentence\nc.jpg\t\"a, b\na.jpg\tc, d\nb.jpg\te, f\n"),
        ("m.txt", "./img/c.jpg\n./img/a.jpg\n\n./img/b.jpg\n"),
        ("m.txt", "# train\n/mnt/data/d/img/c.jpg 3\n/mnt/data/d/img/a.jpg 1\n/mnt/data/d/img/b.jpg 3\n"),
        ("m.txt", "../img/c.jpg 1,2,3,4,0\n../img/a.jpg 1,2,3,4,0\n../x/../img/b.jpg 1,2,3,4,0\n"),
        ("m.txt", "c -1\na  1\nb -1\n"),
        ("m.txt", "7 img/c.jpg\n8 img/a.jpg\n9 img/b.jpg\n"),
        ("m.lst", "0\t1.0\timg/c.jpg\n1\t0.0\timg/a.jpg\n2\t1.0\timg/b.jpg\n"),
        (
            "m.jsonl",
            "{\"f\":\"c.jpg\",\"w\":NaN}\r\n\n{\"w\":-Infinity,\"f\":\"a.jpg\"}\n{\"f\":\"\\u0062.jpg\"}",
        ),
        ("m.json", r#"{"a":{"path":"c.jpg"}} {"a":{"path":"a.jpg"}} {"a":{"path":"b.jpg"}}"#),
        ("m.jsonl", r#"{"images":["c.jpg"]} {"images":["a.jpg"]} {"images":["b.jpg"]}"#),
        ("m.jsonl", "[\"c.jpg\",0]\n[\"a.jpg\",1]\n[\"b.jpg\",0]\n"),
        ("m.txt", "c.jpg#0\ta dog\na.jpg#0\ta cat\nb.jpg#0\ta cow\n"),
        ("m.token", "c.jpg#0 a dog\na.jpg#0 a cat\nb.jpg#0 a cow\n"),
        ("m.txt.cleaned", "LINK/c.jpg|\"wan, tu\nLINK/a.jpg|tri\nLINK/b.jpg|for; faiv\n"),
        (
            "m.jsonl",
            r#"{"messages":[{"content":[{"type":"image","image":"c.jpg"},{"text":"?"}]},{"content":"no"}]}
               {"messages":[{"content":"be brief"},{"content":[{"text":"?"},{"image":{"url":"a.jpg"}}]}]}
               {"messages":[{"content":[{"image":"b.jpg"}]}]}"#,
        ),
        ("m.json", r#"[{"a":[{"b":["c.jpg"]}]},{"a":[{},{"b":["a.jpg"]}]},{"a":[{"b":["b.jpg"]}]}]"#),
        ("m.json", r#"["c.jpg","a.jpg","b.jpg"]"#),
        (
            "m.json",
            r#"[{"id":1,"image":"img/c.jpg"},{"id":2,"image":"img/a.jpg"},{"id":3,"image":"img/b.jpg"}]"#,
        ),
        ("m.json", r#"{"val":[["x.jpg",0],["y.jpg",1]],"train":[["c.jpg",0],["a.jpg",1],["b.jpg",0]]}"#),
        ("m.json", r#"{"c":{"caption":"x"},"a":{"caption":"y"},"b":{"caption":"z"}}"#),
    ] {
        reads_as(name, content, &expected);
    }
}

#[test]
fn names_with_spaces_and_accents() {
    let expected = ["my café.jpg", "a b c d e.jpg", "b.jpg"].map(String::from);
    let text = "my café.jpg 1\r\na b c d e.jpg 2\r\nb.jpg 3\r\n";
    reads_as("m.txt", text, &expected);
    reads_as("m.txt", b"my caf\xe9.jpg\na b c d e.jpg\nb.jpg\n", &expected);
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    reads_as("m.txt", utf16, &expected);
}

#[test]
fn names_with_commas_need_no_quotes() {
    let expected =
        ["f/Group 1, take 3.jpg", "f/Group 2, take 1.jpg", "f/a,b,c.jpg", "f/d.jpg"].map(String::from);
    for name in ["m.txt", "m.csv"] {
        for ending in ["\n", " 7\n", ",7\n"] {
            reads_as(name, expected.join(ending) + ending, &expected);
        }
    }
}

#[test]
fn a_gzipped_manifest_reads_as_the_plain_one() {
    assert!(Manifest::is_likely_name(b"m.csv.gz") && !Manifest::is_likely_name(b"scan.nii.gz"));
    let packed = include_bytes!("train.csv.gz");
    reads_as("m.csv.gz", packed, &paths("c.jpg a.jpg b.jpg"));
    assert!(parse("m.csv.gz", &packed[..packed.len() - 12]).is_err());
}

/// Written by pyarrow, in row groups of 250: 600 rows of a struct with a null in every tenth, a list, a float
/// and a split. Each column has another compression.
const PARQUET: &[u8] = include_bytes!("train.parquet");

#[test]
fn parquet_columns_of_each_kind() {
    let numbers = || (0..600).map(|row| row * 7 % 600);
    let named = |pattern: &str| numbers().map(|n| pattern.replace('N', &n.to_string())).collect::<Vec<_>>();
    let images: Vec<String> = numbers().filter(|n| n % 10 != 9).map(|n| format!("img/a{n}.jpg")).collect();
    let manifest = parse("m.parquet", PARQUET).unwrap();
    assert!(manifest.columns.iter().all(|column| column.rows().count() == 600));
    reads_as("m.parquet", PARQUET, &images);
    reads_as("m.parquet", PARQUET, &named("clips/bN.wav"));
    reads_as("m.parquet", PARQUET, &named("scan_N.dcm"));
    assert_eq!(
        parse("m.parquet", &PARQUET[..PARQUET.len() - 1]),
        Err(PassedOver("it is a damaged or encrypted Parquet file".into()))
    );
}

#[test]
fn a_row_of_empty_cells_is_passed_over() {
    assert_eq!(parse("m.csv", &vec![b','; 1 << 20]), Err(PassedOver("it lists no files".into())));
}

#[test]
fn scripts_that_build_the_path() {
    reads_as("m.csv", "n,id\n0,30\n1,4\n2,100\n", &paths("im_0030.png im_0004.png im_0100.png"));
    reads_as("m.csv", "id,w\n30.0,0.5\n4.0,0.25\n,1.5\n100.0,2.5\n", &paths("30.png 4.png 100.png"));
    reads_as("m.csv", "id\nc\na\nb\n", &paths("c.png a.jpg b.jpg"));
    reads_as("m.csv", "id\nc\na\nb\n", &paths("c.nii.gz a.nii.gz b.nii.gz"));
    reads_as(
        "m.csv",
        "f,kind\n1.jpg,cat\n1.jpg,dog\n2.jpg,cat\n",
        &paths("t/cat/1.jpg t/dog/1.jpg t/cat/2.jpg"),
    );
    reads_as("m.csv", "id\ncd\nab\nbc\n", &paths("t/c/cd.jpg t/a/ab.jpg t/b/bc.jpg"));
}

#[test]
fn rows_that_a_script_drops_or_reorders() {
    let content = b"f,split\n5.jpg,a\n4.jpg,a\n4.jpg,a\n9.jpg,b\ngone.jpg,a\n2.jpg,a\n1.jpg,a\n";
    let lists =
        lists("m.csv", content, &paths("1.jpg 2.jpg 4.jpg 5.jpg 9.jpg"), &paths("1.jpg 5.jpg 2.jpg 4.jpg"));
    let stems: Vec<String> = lists.iter().map(|list| list.concat().replace(".jpg", "")).collect();
    assert_eq!(stems, ["54421", "544921", "54921", "12459", "5449221"]);
}

#[test]
fn coco_by_id_in_order_and_annotated() {
    let content = br#"{"info":{"year":2017},"licenses":[{"id":1,"url":"x"}],
        "annotations":[{"segmentation":[[1.5,2,3,4,5,6]],"image_id":10,"id":1},{"image_id":9,"id":2},{"image_id":30,"id":3}],
        "images":[{"file_name":"a.jpg","id":30.0},{"file_name":"b.jpg","id":9},{"id":2,"file_name":"c.jpg"},
                  {"file_name":"d.jpg","id":10}]}"#;
    let tree = paths("t/a.jpg t/b.jpg t/c.jpg t/d.jpg");
    let lists = lists("annotations/train.json", content, &tree, &tree[..2]);
    let stems: Vec<String> =
        lists.iter().map(|list| list.concat().replace(".jpg", "").replace("t/", "")).collect();
    assert_eq!(stems, ["cbda", "abcd", "bda", "abd"]);
}

#[test]
fn ultralytics_label_cache() {
    let expected = paths("images/train/0.jpg images/train/1.jpg images/train/3.jpg");
    reads_as("labels/train.cache", include_bytes!("train.cache"), &expected);
}

#[test]
fn a_manifest_of_other_files_gives_nothing() {
    let tree = paths("a.jpg b.jpg x.jpg y.jpg");
    assert!(lists("val.txt", b"x.jpg\ny.jpg\n", &tree, &tree[..2]).is_empty());
}

/// Counts what is read of an endless repetition.
struct Endless<'a>(&'a [u8], usize);

impl Read for Endless<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        for byte in buffer.iter_mut() {
            *byte = self.0[self.1 % self.0.len()];
            self.1 += 1;
        }
        Ok(buffer.len())
    }
}

#[test]
fn other_files_are_passed_over_early() {
    for (start, pattern, bytes, why, most_read) in [
        ("", "a.jpg\n", Manifest::MAX_BYTES + 1, "it is larger than 512 MiB", 0),
        ("", "\0\x01", 1 << 28, "it is not text", 1 << 17),
        ("", "0.25,0.5\n", 1 << 28, "it lists no files", 1 << 17),
        ("", "{\"text\":\"it was a dark night\"}\n", 1 << 28, "it lists no files", 1 << 17),
        ("a.jpg,1\nb.jpg,\"", "xxxxxxxx", 1 << 28, "it has a row longer than 16 MiB", 17 << 20),
        ("[\"", "xxxxxxxx", 1 << 28, "it has a row longer than 16 MiB", 17 << 20),
        ("[\"a.jpg\",\n", "?", 1 << 28, "its JSON is broken at line 2, column 1", 1 << 17),
    ] {
        let mut rest = Endless(pattern.as_bytes(), 0);
        assert_eq!(
            Manifest::parse(b"m.csv", bytes, start.as_bytes().chain(&mut rest)),
            Err(PassedOver(why.into()))
        );
        assert!(rest.1 <= most_read, "{pattern}: read {} bytes", rest.1);
    }
}

fn table(rows: &[(String, String)], delimiter: u8, crlf: bool, quote_all: bool, name_first: bool) -> Vec<u8> {
    let mut writer = csv::WriterBuilder::new()
        .delimiter(delimiter)
        .terminator(if crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') })
        .quote_style(if quote_all { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary })
        .from_writer(Vec::new());
    for (name, caption) in [("file".into(), "caption".into())].iter().chain(rows) {
        writer.write_record(if name_first { [name, caption] } else { [caption, name] }).unwrap();
    }
    writer.into_inner().unwrap()
}

fn rows() -> impl Strategy<Value = Vec<(String, String)>> {
    prop::collection::btree_map("[a-cé][a-c0-9 ,;_]{0,6}\\.(jpg|PNG)", "[a-c ,;|\t\n\"]{0,20}", 3..260)
        .prop_map(Vec::from_iter)
        .prop_shuffle()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(200) })]

    #[test]
    fn any_written_table_reads_back(
        rows in rows(), delimiter in prop::sample::select(&b",;\t|"[..]), style: [bool; 3],
    ) {
        let names: Vec<String> = rows.iter().map(|(name, _)| name.clone()).collect();
        reads_as("m.csv", table(&rows, delimiter, style[0], style[1], style[2]), &names);
    }

    #[test]
    fn any_written_json_reads_back(rows in rows(), as_lines: bool) {
        let values: Vec<String> =
            rows.iter().map(|(name, text)| serde_json::json!({"text": text, "file": name}).to_string()).collect();
        let content = if as_lines { values.join("\n") } else { format!("[{}]", values.join(",")) };
        reads_as("m.json", content, &rows.into_iter().map(|(name, _)| name).collect::<Vec<_>>());
    }

    #[test]
    fn damage_never_panics(
        start in prop::sample::select(vec![
            &b"a.jpg,x\nd/b.jpg,\"y\"\n../7,z\n"[..],
            br#"{"images":[{"id":1,"file_name":"a.jpg"},{"id":7,"file_name":"d/b.jpg"}],"a":[[1]]}"#,
            include_bytes!("train.cache"),
            include_bytes!("train.csv.gz"),
            PARQUET,
        ]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..6),
    ) {
        let mut content = start.to_vec();
        for (at, byte) in edits {
            *at.get_mut(&mut content) = byte;
        }
        if parse("m.json", &content).is_ok() {
            let tree = paths("a.jpg d/b.jpg d/7.jpg");
            prop_assert!(lists("m.json", &content, &tree, &tree[..1]).iter().all(|list| list.len() > 1));
        }
    }
}

#[test]
fn a_column_with_one_value_is_no_split() {
    let content = b"file,kind\nc.jpg,x\na.jpg,x\nd.jpg,x\nb.jpg,x\ne.jpg,x\n";
    let mut source = Source::listed(&paths("a.jpg b.jpg c.jpg d.jpg e.jpg m.csv"));
    let (file, opened) = (source.open("m.csv"), source.open_all(&paths("e.jpg a.jpg c.jpg d.jpg")));
    let found = from_manifest(&source.tree, file, &parse("m.csv", content).unwrap(), &opened);
    assert_eq!(found.lists[0].files.len(), 5);
    assert!(found.lists.iter().all(|list| !list.label.contains("split")), "{:?}", found.lists);
}

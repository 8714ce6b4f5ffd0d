use proptest::prelude::*;

use super::{Source, paths};
use crate::index::{FileList, from_listings};
use crate::{Event, FileId};

const UNTIDY: &str = "a/im10.jpg a/im2.jpg a/Z.JPG a/.hid.jpg a/._im2.jpg a/b/x.jpg a/b-1/x.jpg a/b/c/x.jpg
    a/q.gif a/z.jpg a-b/x.jpg a/@eaDir/im2.jpg/THUMB.jpg B/x.jpg .ck/x.jpg top.jpg a/__x/y.jpg a/é.jpg
    a/Thumbs.db .DS_Store";

/// The lists for a job that walked each directory for which `walked` holds.
fn lists(tree: &[String], walked: fn(&str) -> bool, opened: &[String]) -> Vec<Vec<String>> {
    let mut source = Source::listed(tree);
    let opened = source.open_all(opened);
    source.settle(|tree| {
        from_listings(tree, &|dir| walked(str::from_utf8(&tree.path(dir).unwrap()).unwrap()), &opened)
    })
}

fn offers(tree: &str, opened: &str, expected: &str) {
    let lists = lists(&paths(tree), |_| true, &paths(opened));
    assert!(lists.contains(&paths(expected)), "{expected} is not among {lists:#?}");
}

/// Each order is what the real library gave for this tree.
#[test]
fn libraries_on_an_untidy_tree() {
    let image_folder = ".ck/x.jpg B/x.jpg a/._im2.jpg a/.hid.jpg a/Z.JPG a/im10.jpg a/im2.jpg a/z.jpg a/é.jpg
        a/@eaDir/im2.jpg/THUMB.jpg a/__x/y.jpg a/b/x.jpg a/b-1/x.jpg a/b/c/x.jpg a-b/x.jpg";
    let datasets = "B/x.jpg a-b/x.jpg a/@eaDir/im2.jpg/THUMB.jpg a/Z.JPG a/b-1/x.jpg a/b/c/x.jpg a/b/x.jpg
        a/im10.jpg a/im2.jpg a/q.gif a/z.jpg a/é.jpg top.jpg";
    let timm = ".ck/x.jpg a-b/x.jpg a/._im2.jpg a/.hid.jpg a/@eaDir/im2.jpg/THUMB.jpg a/__x/y.jpg a/b-1/x.jpg
        a/b/c/x.jpg a/b/x.jpg a/im2.jpg a/im10.jpg a/Z.JPG a/z.jpg a/é.jpg B/x.jpg top.jpg";
    let ultralytics =
        "B/x.jpg a-b/x.jpg a/@eaDir/im2.jpg/THUMB.jpg a/Z.JPG a/__x/y.jpg a/b-1/x.jpg a/b/c/x.jpg
        a/b/x.jpg a/im10.jpg a/im2.jpg a/z.jpg a/é.jpg top.jpg";
    for expected in [image_folder, datasets, timm, ultralytics] {
        offers(UNTIDY, "a/z.jpg B/x.jpg a/im2.jpg a-b/x.jpg", expected);
    }
}

#[test]
fn scripts_on_a_flat_directory() {
    let tree = "d/b10.png d/b9.jpg d/._b9.jpg d/a.JPG d/c.jpg d/a1.png d/notes.txt";
    for expected in [
        "d/b10.png d/b9.jpg d/a.JPG d/c.jpg d/a1.png",
        "d/b9.jpg d/c.jpg",
        "d/._b9.jpg d/a.JPG d/a1.png d/b10.png d/b9.jpg d/c.jpg",
        "d/a1.png d/a.JPG d/b9.jpg d/b10.png d/c.jpg",
        "d/b9.jpg d/a.JPG d/c.jpg d/b10.png d/a1.png",
    ] {
        offers(tree, "d/c.jpg d/b9.jpg", expected);
    }
}

#[test]
fn files_that_are_not_images() {
    offers("s/2.tar s/1.tar s/3.tar s/index.json", "s/3.tar s/1.tar", "s/1.tar s/2.tar s/3.tar");
    offers("s/2 s/10 s/1", "s/10 s/1", "s/1 s/2 s/10");
}

#[test]
fn a_tidy_tree_has_one_list() {
    let tree = paths("t/a/1.jpg t/a/2.jpg t/b/3.jpg t/b/4.jpg v/a/5.jpg");
    let mut source = Source::listed(&tree);
    let opened = source.open_all(&["t/b/3.jpg", "t/a/1.jpg"]);
    let found = from_listings(&source.tree, &|dir| dir != FileId::ROOT, &opened);
    let files = source.open_all(&tree[..4]);
    assert_eq!(found.lists, [FileList { label: "ImageFolder order".into(), root: source.ids["t"], files }]);
}

#[test]
fn directories_that_the_job_did_not_list_are_left_out() {
    let tree = paths("d/1.jpg d/2.jpg d/@eaDir/1.jpg/T.jpg");
    assert_eq!(lists(&tree, |dir| dir == "d", &tree[..2]), [&tree[..2]]);
}

#[test]
fn a_scan_that_starts_in_one_class_gets_the_whole_dataset_first() {
    let tree: Vec<String> = (0..40).map(|i| format!("t/c{}/{i:02}.jpg", i / 20)).collect();
    assert_eq!(lists(&tree, |dir| !dir.is_empty(), &tree[..6])[0], tree);
}

#[test]
fn several_training_directories_without_the_validation_one() {
    let tree: Vec<String> =
        (0..30).map(|i| format!("images/{}/{i:02}.jpg", ["a", "b", "val"][i / 10])).collect();
    let opened: Vec<String> = tree[..20].iter().step_by(3).cloned().collect();
    assert_eq!(lists(&tree, |dir| dir.contains('/'), &opened)[0], tree[..20]);
}

#[test]
fn strays_and_companions_do_not_hide_the_list() {
    let images: Vec<String> = (0..12).map(|i| format!("images/{i:02}.png")).collect();
    let mut opened = paths("config.yaml");
    opened.extend(images.iter().flat_map(|image| [image.clone(), image.replace("images", "masks")]));
    assert_eq!(lists(&opened, |dir| !dir.is_empty(), &opened)[0], images);
}

#[test]
fn a_job_that_listed_nothing_gets_a_guess() {
    let tree: Vec<String> = (0..40).map(|i| format!("t/c{}/{i:02}.jpg", i / 10)).collect();
    let mut source = Source::unlisted(&tree);
    let opened = source.open_all(&tree[..30].iter().step_by(3).collect::<Vec<_>>());
    assert!(from_listings(&source.tree, &|_| false, &opened[..3]).unlisted.is_empty());
    assert_eq!(source.settle(|tree| from_listings(tree, &|_| false, &opened))[0], tree);
}

#[test]
fn ultralytics_drops_an_empty_image_and_leaves_its_cache() {
    let tree = paths("images/train/1.jpg images/train/2.jpg images/train/3.jpg labels/train.cache");
    let mut source = Source::listed(&tree);
    let [first, empty, last, cache] = source.open_all(&tree)[..] else { unreachable!() };
    source.tree.apply(&Event::Size { file: empty, bytes: 0 });
    let found = from_listings(&source.tree, &|dir| dir == source.ids["images/train"], &[last, first]);
    assert_eq!(found.lists[0].files, [first, last]);
    assert_eq!(found.unread, [cache]);
}

#[test]
fn a_list_loses_its_unread_files() {
    let list = FileList { label: "list".into(), root: FileId::ROOT, files: (0..100).map(FileId).collect() };
    assert_eq!(list.only_read(|file| file.0 > 1).unwrap().files, list.files[2..]);
    assert_eq!(list.only_read(|file| file.0 == u32::MAX), None);
    assert_eq!(list.only_read(|_| true), None);
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Piece {
    Text(String),
    Number(u128),
}

/// Python's `[int(s) if s.isdigit() else s for s in re.split(r"(\d+)", path.lower())]`.
fn timm_key(path: &str) -> Vec<Piece> {
    let letters: Vec<char> = path.to_lowercase().chars().collect();
    let runs = letters.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(String::from_iter);
    let lead = letters[0].is_ascii_digit().then(|| Piece::Text(String::new()));
    lead.into_iter().chain(runs.map(|run| run.parse().map_or(Piece::Text(run), Piece::Number))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(128) })]

    #[test]
    fn orders_match_a_sort_of_whole_paths(
        tree in prop::collection::btree_set("([ab12é][ab12 -]{0,2}/){1,3}[aB019_-]{1,12}\\.jpg", 2..40)
            .prop_map(Vec::from_iter).prop_shuffle()
    ) {
        let mut tree = tree;
        tree.extend(paths("y/1.jpg z/2.jpg"));
        let lists = lists(&tree, |_| true, &tree[tree.len() - 2..]);
        let mut expected = tree.clone();
        expected.sort_by_cached_key(|path| timm_key(path));
        prop_assert!(lists.contains(&expected), "natural");
        expected.sort();
        prop_assert!(lists.contains(&expected), "sorted");
        expected.sort_by_key(|path| (path.split('/').next().unwrap().to_owned(), path.rsplit_once('/').unwrap().0.to_owned()));
        prop_assert_eq!(&lists[0], &expected);
    }
}

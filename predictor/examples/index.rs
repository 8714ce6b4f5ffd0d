//! Times the index on a tree of ImageNet's shape, or prints the list that it makes of a manifest.
//!
//! `cargo run --release -p foreread-predictor --example index [MANIFEST DIR]`. With arguments, the files in
//! `DIR` stand for the dataset, and all count as opened.

use std::error::Error;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use foreread_predictor::index::{Manifest, from_listings, from_manifest};
use foreread_predictor::tree::Tree;
use foreread_predictor::{Event, FileId, Kind, ListedEntry};

const FILES: u32 = 1_281_167;
const CLASSES: u32 = 1000;

fn list(tree: &mut Tree, dir: FileId, kind: Kind, names: impl Iterator<Item = Vec<u8>>) -> Vec<FileId> {
    let entry = |(id, name): (u32, Vec<u8>)| ListedEntry { id: FileId(id), name: name.into(), kind };
    let entries: Vec<ListedEntry> = (tree.id_limit()..).zip(names).map(entry).collect();
    let ids = entries.iter().map(|entry| entry.id).collect();
    tree.apply(&Event::Listing { dir, entries });
    ids
}

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    println!("{what}: {:.2?}", start.elapsed());
    result
}

fn benchmark() -> Result<(), Box<dyn Error>> {
    let mut tree = Tree::default();
    let classes = list(
        &mut tree,
        FileId::ROOT,
        Kind::Dir,
        (0..CLASSES).map(|c| format!("n{:08}", c * 7919 % 10007).into()),
    );
    let mut files = Vec::new();
    for (class, dir) in (0..).zip(classes) {
        let prefix = String::from_utf8_lossy(tree.name(dir)).into_owned();
        let names = (class..FILES)
            .step_by(CLASSES as usize)
            .map(|i| format!("{prefix}_{}.JPEG", i / CLASSES * 7919 % 50021).into());
        files.extend(list(&mut tree, dir, Kind::File, names));
    }
    let opened: Vec<FileId> = files.iter().copied().step_by(40_009).collect();
    let found = timed("lists from listings", || from_listings(&tree, &|_| true, &opened));
    println!("  {} lists of {FILES} files", found.lists.len());

    let rows =
        files.iter().filter_map(|&file| Some([tree.path(file)?, b",a photo of a thing\n".into()].concat()));
    let text: Vec<u8> = rows.flatten().collect();
    let manifest = timed("parse a CSV file", || Manifest::parse(b"m.csv", text.len() as u64, &text[..]));
    let manifest = manifest.map_err(|why| why.0)?;
    let found = timed("lists from it", || from_manifest(&tree, FileId::ROOT, &manifest, &opened));
    println!("  {} lists from {} MB", found.lists.len(), text.len() / 1_000_000);
    Ok(())
}

fn show(manifest: &Path, dir: &Path) -> Result<(), Box<dyn Error>> {
    let file = std::fs::File::open(manifest)?;
    let manifest = Manifest::parse(manifest.as_os_str().as_bytes(), file.metadata()?.len(), file)
        .map_err(|why| why.0)?;
    let mut tree = Tree::default();
    let entries = std::fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()?;
    let opened =
        list(&mut tree, FileId::ROOT, Kind::File, entries.iter().map(|e| e.file_name().as_bytes().into()));
    let found = from_manifest(&tree, FileId::ROOT, &manifest, &opened);
    for &file in &found.lists.first().ok_or("no column names these files")?.files {
        println!("{}", tree.name(file).escape_ascii());
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => benchmark(),
        [manifest, dir] => show(manifest.as_ref(), dir.as_ref()),
        _ => Err("usage: index [MANIFEST DIR]".into()),
    }
}

mod companions;
mod listings;
mod manifests;

use std::collections::BTreeMap;

use super::Candidates;
use crate::tree::Tree;
use crate::{Event, FileId, Kind, ListedEntry};

/// A source with these files, listed in the order given, and the part of it that the predictor knows.
struct Source {
    tree: Tree,
    ids: BTreeMap<String, FileId>,
    listings: BTreeMap<FileId, Vec<ListedEntry>>,
}

impl Source {
    fn unlisted<S: AsRef<str>>(paths: &[S]) -> Source {
        let mut ids = BTreeMap::from([(String::new(), FileId::ROOT)]);
        let mut listings: BTreeMap<FileId, Vec<ListedEntry>> = BTreeMap::new();
        for path in paths.iter().map(S::as_ref) {
            for end in path.match_indices('/').map(|(at, _)| at).chain([path.len()]) {
                if !ids.contains_key(&path[..end]) {
                    let (parent, name) = path[..end].rsplit_once('/').unwrap_or(("", &path[..end]));
                    let (id, kind) =
                        (FileId(ids.len() as u32), if end < path.len() { Kind::Dir } else { Kind::File });
                    listings.entry(ids[parent]).or_default().push(ListedEntry {
                        id,
                        name: name.as_bytes().into(),
                        kind,
                    });
                    ids.insert(path[..end].into(), id);
                }
            }
        }
        Source { tree: Tree::default(), ids, listings }
    }

    fn listed<S: AsRef<str>>(paths: &[S]) -> Source {
        let mut source = Source::unlisted(paths);
        let dirs: Vec<FileId> = source.listings.keys().copied().collect();
        source.list(&dirs);
        source
    }

    fn list(&mut self, dirs: &[FileId]) {
        for &dir in dirs {
            self.tree.apply(&Event::Listing { dir, entries: self.listings[&dir].clone() });
        }
    }

    /// Looks the path up, as an open does.
    fn open(&mut self, path: &str) -> FileId {
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
        let parent = if dir.is_empty() { FileId::ROOT } else { self.open(dir) };
        let id = self.ids[path];
        let kind = if self.listings.contains_key(&id) { Kind::Dir } else { Kind::File };
        self.tree.apply(&Event::Named { id, parent, name: name.as_bytes().into(), kind });
        id
    }

    fn open_all<S: AsRef<str>>(&mut self, paths: &[S]) -> Vec<FileId> {
        paths.iter().map(|path| self.open(path.as_ref())).collect()
    }

    fn path(&self, id: FileId) -> String {
        String::from_utf8(self.tree.path(id).unwrap()).unwrap()
    }

    /// Asks until no more listings are wanted, and spells out the lists.
    fn settle(&mut self, ask: impl Fn(&Tree) -> Candidates) -> Vec<Vec<String>> {
        loop {
            let found = ask(&self.tree);
            if found.unlisted.is_empty() {
                return found
                    .lists
                    .iter()
                    .map(|list| list.files.iter().map(|&f| self.path(f)).collect())
                    .collect();
            }
            assert!(found.unlisted.iter().all(|&dir| self.tree.listing(dir).is_none()));
            self.list(&found.unlisted);
        }
    }
}

fn paths(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

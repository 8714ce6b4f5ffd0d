//! What differs between a frozen view and a view of the source as it is now.

use super::{Entry, Numbering, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Added,
    Removed,
    /// With the first attribute that shows it.
    Changed(&'static str),
}

/// Tells `found` each path that differs. A directory's path ends in a slash.
pub fn compare(frozen: &View, now: &View, numbering: Numbering, mut found: impl FnMut(&[u8], Difference)) {
    let mut pending = vec![(Vec::new(), frozen.at(b""), now.at(b""))];
    while let Some((mut path, before, after)) = pending.pop() {
        let difference = match (before, after) {
            (Some(before), Some(after)) => what_changed(&before, &after, numbering).map(Difference::Changed),
            (Some(_), None) => Some(Difference::Removed),
            (None, _) => Some(Difference::Added),
        };
        if !path.is_empty() && before.iter().chain(&after).any(Entry::is_dir) {
            path.push(b'/');
        }
        difference.inspect(|&difference| found(if path.is_empty() { b"./" } else { &path }, difference));
        let mut names: Vec<&[u8]> =
            before.iter().chain(&after).flat_map(Entry::children).map(|child| child.name).collect();
        names.sort_unstable();
        names.dedup();
        for name in names.into_iter().rev() {
            let [before, after] = [before, after].map(|dir| dir?.child(name));
            pending.push(([&path, name].concat(), before, after));
        }
    }
}

fn what_changed(before: &Entry, after: &Entry, numbering: Numbering) -> Option<&'static str> {
    let (old, new) = (before.attr(), after.attr());
    // A directory's stamps only repeat what its names show.
    let is_file = before.is_file();
    let signs = [
        ("type", before.file_type() != after.file_type()),
        ("target", before.target != after.target),
        ("size", is_file && old.size != new.size),
        ("mtime", is_file && old.mtime != new.mtime),
        ("mode", old.mode != new.mode),
        ("owner", (old.uid, old.gid) != (new.uid, new.gid)),
        ("ctime", is_file && old.ctime != new.ctime),
        ("inode", is_file && !numbering.is_unchanged(before, &new)),
    ];
    signs.into_iter().find_map(|(sign, differs)| differs.then_some(sign))
}

//! Listings, and the names that are known to be missing.

use std::collections::HashSet;
use std::sync::Arc;

use foreread_fuse_shim::Result;
use foreread_predictor::{Event, FileId, Kind, ListedEntry};

use super::{Namespace, Subject};
use crate::volume::clock::Tick;

/// NAS boxes and file systems leave these out of listings, but let them be opened.
const HIDDEN_NAMES: [&[u8]; 6] =
    [b"~snapshot", b"#snapshot", b"#recycle", b"@recently-snapshot", b"@gmt-", b"@eadir"];

#[derive(Default)]
pub struct Dir {
    pub used: Tick,
    pub(super) listing: Option<Listing>,
    /// `None` until a probe has told.
    pub ignores_case: Option<bool>,
    /// Lookups of missing names since the listing began to age.
    pub misses: usize,
}

pub(super) struct Listing {
    ids: Arc<[FileId]>,
    checked: Tick,
    /// False after a change through the mount. The names are still all known, but not the source's order.
    is_in_order: bool,
}

pub enum Absence {
    Certain,
    /// Certain, unless the source ignores case. It does if it has this name, which its listing lacks.
    UnlessFound(Vec<u8>),
    Unknown,
}

/// `.snapshot`, `.zfs`, `.snap`, `.ckpt`, `.lustre` and their like are too many to list, so every dot name
/// counts. A name beyond ASCII may match another spelling of itself.
fn may_be_unlisted(name: &[u8]) -> bool {
    let starts_with =
        |hidden: &&[u8]| name.get(..hidden.len()).is_some_and(|n| n.eq_ignore_ascii_case(hidden));
    let is_apple_double = name.starts_with(b"._");
    (name.starts_with(b".") && !is_apple_double) || !name.is_ascii() || HIDDEN_NAMES.iter().any(starts_with)
}

impl Namespace {
    pub fn dir_mut(&mut self, dir: FileId) -> &mut Dir {
        self.dirs.entry(dir).or_default()
    }

    fn fresh(&self, dir: FileId) -> Option<&Listing> {
        self.dirs
            .get(&dir)?
            .listing
            .as_ref()
            .filter(|listing| self.clock.remaining(listing.checked).is_some())
    }

    /// What a reader may be given now. Some of its ids may have been removed since.
    pub fn fresh_listing(&self, dir: FileId) -> Option<Arc<[FileId]>> {
        self.fresh(dir).filter(|listing| listing.is_in_order).map(|listing| listing.ids.clone())
    }

    pub fn is_listing_ageing(&self, dir: FileId) -> bool {
        self.fresh(dir).is_none_or(|listing| self.clock.is_ageing(listing.checked))
    }

    pub fn latest_listing(&self, dir: FileId) -> Option<Arc<[FileId]>> {
        Some(self.dirs.get(&dir)?.listing.as_ref()?.ids.clone())
    }

    /// What is known of a name that the table lacks.
    pub fn absence(&self, dir: FileId, name: &[u8]) -> Absence {
        let noted = self.missing.peek(&(dir, name.into()));
        if noted.is_some_and(|&checked| self.clock.remaining(checked).is_some()) {
            return Absence::Certain;
        }
        let Some(listing) = self.fresh(dir).filter(|_| !may_be_unlisted(name)) else {
            return Absence::Unknown;
        };
        match self.dirs.get(&dir).and_then(|dir| dir.ignores_case) {
            Some(true) => Absence::Unknown,
            Some(false) => Absence::Certain,
            None => {
                let swap = |&byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { byte };
                let listed = listing.ids.iter().filter(|&&id| self.parent(id) == Some(dir));
                let mut swapped = listed.map(|&id| self.name(id).iter().map(swap).collect::<Vec<u8>>());
                match swapped.find(|name| self.child(dir, name).is_none()) {
                    Some(probe) => Absence::UnlessFound(probe),
                    None if listing.is_in_order => Absence::Certain,
                    None => Absence::Unknown,
                }
            }
        }
    }

    pub fn note_missing(&mut self, dir: FileId, name: &[u8], checked: Tick) {
        self.missing.put((dir, name.into()), checked);
    }

    /// A name in `dir` was made, removed or renamed through the mount, and the table knows how.
    pub fn note_entry_changed(&mut self, dir: FileId) {
        let state = self.dir_mut(dir);
        state.listing.iter_mut().for_each(|listing| listing.is_in_order = false);
        // The name may have been noted as missing in another spelling.
        if state.ignores_case != Some(false) && !self.missing.is_empty() {
            self.missing.clear();
        }
    }

    /// The table may lack names of `dir`, or only `name`.
    pub fn doubt_names(&mut self, dir: FileId, name: Option<&[u8]>) {
        if let Some(listing) = self.dirs.get_mut(&dir).and_then(|dir| dir.listing.as_mut()) {
            listing.checked = Tick::NEVER;
        }
        match name {
            Some(name) => drop(self.missing.pop(&(dir, name.into()))),
            None => self.missing.clear(),
        }
    }

    /// Names in the table that a new listing shows to be gone, or to be of another kind.
    pub fn outdated_by(&self, dir: FileId, entries: &mut [ListedEntry]) -> Vec<FileId> {
        let mut outdated = Vec::new();
        for entry in entries.iter_mut() {
            match self.child(dir, &entry.name) {
                Some(id) if self.kind(id) == Some(entry.kind) => entry.id = id,
                other_kind => outdated.extend(other_kind),
            }
        }
        if let Some(before) = self.latest_listing(dir)
            && !before.iter().eq(entries.iter().map(|entry| &entry.id))
        {
            let kept: HashSet<FileId> = entries.iter().map(|entry| entry.id).collect();
            outdated.extend(before.iter().filter(|&&id| !kept.contains(&id) && self.parent(id) == Some(dir)));
        }
        outdated
    }

    /// Takes a listing that `outdated_by` has seen. With `Tick::NEVER` it serves only its own reader.
    pub fn set_listing(
        &mut self,
        dir: FileId,
        mut entries: Vec<ListedEntry>,
        checked: Tick,
    ) -> Result<Arc<[FileId]>> {
        for entry in entries.iter_mut().filter(|entry| entry.id == FileId::ROOT) {
            entry.id = match self.child(dir, &entry.name) {
                Some(id) => id,
                None => self.insert(dir, &entry.name, entry.kind)?,
            };
        }
        let ids: Arc<[FileId]> = entries.iter().map(|entry| entry.id).collect();
        if self.latest_listing(dir).is_none_or(|before| before != ids) {
            self.mailbox.tell(Event::Listing { dir, entries });
        }
        let used = self.clock.tick();
        let state = self.dir_mut(dir);
        (state.used, state.listing) = (used, Some(Listing { ids: ids.clone(), checked, is_in_order: true }));
        Ok(ids)
    }

    pub fn subject_of_name(&self, id: FileId) -> Subject {
        Subject::name(self.parent(id).unwrap_or(id), self.name(id))
    }

    pub fn is_dir(&self, id: FileId) -> bool {
        self.kind(id) == Some(Kind::Dir)
    }
}

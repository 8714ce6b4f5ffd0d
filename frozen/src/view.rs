//! Finds names in an encoded view.

use std::ops::Range;

use bytes::Bytes;
use foreread_fuse_shim::FileType;

use super::format::{Header, PREAMBLE_BYTES, Preamble, Record, Refusal, order_of_names};

/// The walk lists a directory by its path, so none has a longer one, and no name is as long.
const PATH_MAX: usize = libc::PATH_MAX as usize;

pub struct View {
    pub header: Header,
    bytes: Bytes,
    offsets: Bytes,
    by_name: Bytes,
    records: Bytes,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub number: u32,
    record: Record<'a>,
    view: &'a View,
}

fn is_name(name: &[u8]) -> bool {
    name.len() < PATH_MAX
        && !matches!(name, b"" | b"." | b"..")
        && !name.contains(&b'/')
        && !name.contains(&0)
}

impl View {
    /// For bytes that `checked` has accepted before, or that were encoded just now.
    pub fn new(bytes: Bytes) -> Result<View, Refusal> {
        let body = bytes.get(PREAMBLE_BYTES..).ok_or(Refusal::Truncated)?;
        let (header, rest) = postcard::take_from_bytes::<Header>(body).map_err(|_| Refusal::Damaged)?;
        let (offsets, rest) = rest.split_at_checked(header.entries as usize * 8).ok_or(Refusal::Damaged)?;
        let (by_name, records) =
            rest.split_at_checked(header.entries as usize * 4).ok_or(Refusal::Damaged)?;
        let [offsets, by_name, records] = [offsets, by_name, records].map(|part| bytes.slice_ref(part));
        Ok(View { header, bytes, offsets, by_name, records })
    }

    pub fn checked(bytes: Bytes) -> Result<View, Refusal> {
        Preamble::parse(&bytes)?.check(&bytes[PREAMBLE_BYTES..])?;
        Some(View::new(bytes)?)
            .filter(|view| view.is_tree() && view.has_short_paths())
            .ok_or(Refusal::Damaged)
    }

    /// A checksum does not stop a file that was made to hold a cycle, or a name such as `..`.
    fn is_tree(&self) -> bool {
        let mut next_child = 1;
        let mut is_sound = |entry: Entry| {
            let is_reached = entry.number < next_child;
            let children = entry.child_numbers();
            if children.is_empty() {
                return is_reached;
            }
            let is_in_place = entry.is_dir() && children.start == next_child;
            next_child = children.end;
            is_reached && is_in_place && self.is_indexed(children, entry.ignores_case)
        };
        let are_sound = (0..self.header.entries).all(|number| self.entry(number).is_some_and(&mut is_sound));
        are_sound && next_child == self.header.entries && self.at(b"").is_some_and(|root| root.is_dir())
    }

    /// In a tree of any depth, the paths would take time and memory by the square of its size.
    fn has_short_paths(&self) -> bool {
        let mut pending = Vec::from_iter(self.entry(0).map(|root| (root.number, 0)));
        while let Some((number, path_bytes)) = pending.pop() {
            if path_bytes >= PATH_MAX {
                return false;
            }
            let dirs = self.entry(number).into_iter().flat_map(|dir| dir.children()).filter(Entry::is_dir);
            pending.extend(dirs.map(|dir| (dir.number, path_bytes + dir.name.len() + 1)));
        }
        true
    }

    /// Whether the index holds each of these children once, in the order of their names.
    fn is_indexed(&self, children: Range<u32>, ignores_case: bool) -> bool {
        let mut last: &[u8] = b"";
        children.clone().all(|place| {
            self.indexed(place).is_some_and(|(number, name)| {
                let order = order_of_names(std::mem::replace(&mut last, name), name, ignores_case);
                children.contains(&number) && is_name(name) && order.is_lt()
            })
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn record_bytes(&self, number: u32) -> Option<&[u8]> {
        let offset = u64::from_le_bytes(*self.offsets.as_chunks().0.get(number as usize)?);
        self.records.get(usize::try_from(offset).ok()?..)
    }

    /// The number and the name at a place in the name index.
    fn indexed(&self, place: u32) -> Option<(u32, &[u8])> {
        let number = u32::from_le_bytes(*self.by_name.as_chunks().0.get(place as usize)?);
        Some((number, postcard::from_bytes(self.record_bytes(number)?).ok()?))
    }

    fn entry(&self, number: u32) -> Option<Entry<'_>> {
        Some(Entry { number, record: postcard::from_bytes(self.record_bytes(number)?).ok()?, view: self })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (0..self.header.entries).filter_map(|number| self.entry(number))
    }

    /// The root is the empty path.
    pub fn at(&self, path: &[u8]) -> Option<Entry<'_>> {
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(self.entry(0)?, |dir, name| dir.child(name))
    }
}

impl<'a> std::ops::Deref for Entry<'a> {
    type Target = Record<'a>;

    fn deref(&self) -> &Record<'a> {
        &self.record
    }
}

impl<'a> Entry<'a> {
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.attr().mode)
    }

    pub fn is_dir(&self) -> bool {
        self.file_type().is_dir()
    }

    pub fn is_file(&self) -> bool {
        self.file_type().is_file()
    }

    pub fn child_numbers(&self) -> Range<u32> {
        self.record.children.0..self.record.children.1
    }

    /// In the source's listing order.
    pub fn children(&self) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let view = self.view;
        self.child_numbers().filter_map(move |number| view.entry(number))
    }

    pub fn child(&self, name: &[u8]) -> Option<Entry<'a>> {
        let mut places = self.child_numbers();
        while !places.is_empty() {
            let middle = places.start.midpoint(places.end);
            let (number, found) = self.view.indexed(middle)?;
            match order_of_names(found, name, self.ignores_case) {
                std::cmp::Ordering::Less => places.start = middle + 1,
                std::cmp::Ordering::Greater => places.end = middle,
                std::cmp::Ordering::Equal => return self.view.entry(number),
            }
        }
        None
    }
}

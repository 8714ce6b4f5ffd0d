//! The bytes of a frozen view, which is used where it lies and never unpacked.
//!
//! | Part | Content |
//! |---|---|
//! | Preamble | `MAGIC`, the version (u32), the body's length (u64) and its XXH3 (u64) |
//! | Header | A [`Header`], in postcard |
//! | Offsets | For each entry, where its record starts among the records (u64) |
//! | Name index | In the place of each directory's children, their numbers in the order of their names (u32) |
//! | Records | A [`Record`] for each entry, in postcard |
//!
//! Fixed-size numbers are little-endian. Entries are numbered breadth first from the root, so a directory's
//! children are consecutive, in the source's listing order.

use std::cmp::Ordering;
use std::ops::Range;

use foreread_fuse_shim::{Attr, Nanos};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const MAGIC: &[u8; 16] = b"foreread frozen\n";
const VERSION: u32 = 1;
pub const PREAMBLE_BYTES: usize = 36;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("is not a frozen view; name a file that `foreread freeze` made")]
    Foreign,
    #[error("has format {0}, from a newer foreread; upgrade, or freeze the dataset with this version")]
    TooNew(u32),
    #[error("is cut short; copy it again, or freeze the dataset again")]
    Truncated,
    #[error("is damaged; copy it again, or freeze the dataset again")]
    Damaged,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Header {
    /// Where the dataset was, on the machine that froze it.
    pub source: Vec<u8>,
    /// The type of its file system, if that keeps inode numbers from one mount to the next.
    pub numbered_by: Option<String>,
    /// Patterns of the names that were left out.
    pub excluded: Vec<Vec<u8>>,
    pub entries: u32,
}

/// An entry before it is encoded.
#[derive(Default)]
pub struct Node {
    pub name: Box<[u8]>,
    pub attr: Attr,
    pub is_on_root_device: bool,
    pub is_complete: bool,
    pub ignores_case: bool,
    pub children: Range<u32>,
    pub target: Box<[u8]>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Record<'a> {
    /// It comes first, so that a search need not decode the rest.
    pub name: &'a [u8],
    ino: u64,
    size: u64,
    blocks: u64,
    mtime: Nanos,
    /// Differences from the mtime take fewer bytes.
    ctime_after: Nanos,
    atime_after: Nanos,
    mode: u32,
    nlink: u32,
    uid: u32,
    gid: u32,
    rdev: u32,
    /// On any other device, the inode number depends on the machine.
    pub is_on_root_device: bool,
    /// For as long as this directory keeps its stamps, it holds no names but its children.
    pub is_complete: bool,
    /// This directory finds its names in any ASCII case.
    pub ignores_case: bool,
    pub children: (u32, u32),
    /// Of a symlink.
    pub target: &'a [u8],
}

impl<'a> Record<'a> {
    fn of(node: &'a Node) -> Record<'a> {
        let Attr { ino, size, blocks, atime, mtime, ctime, mode, nlink, uid, gid, rdev } = node.attr;
        Record {
            name: &node.name,
            ino,
            size,
            blocks,
            mtime,
            ctime_after: ctime.wrapping_sub(mtime),
            atime_after: atime.wrapping_sub(mtime),
            mode,
            nlink,
            uid,
            gid,
            rdev,
            is_on_root_device: node.is_on_root_device,
            is_complete: node.is_complete,
            ignores_case: node.ignores_case,
            children: (node.children.start, node.children.end),
            target: &node.target,
        }
    }

    pub fn attr(&self) -> Attr {
        let Record { ino, size, blocks, mtime, mode, nlink, uid, gid, rdev, .. } = *self;
        let (ctime, atime) = (mtime.wrapping_add(self.ctime_after), mtime.wrapping_add(self.atime_after));
        Attr { ino, size, blocks, atime, mtime, ctime, mode, nlink, uid, gid, rdev }
    }
}

/// The order of the name index.
pub fn order_of_names(a: &[u8], b: &[u8], ignores_case: bool) -> Ordering {
    let folded = u8::to_ascii_lowercase;
    if ignores_case { a.iter().map(folded).cmp(b.iter().map(folded)) } else { a.cmp(b) }
}

pub struct Preamble {
    pub body_bytes: u64,
    checksum: u64,
}

impl Preamble {
    /// `bytes` are the start of a file.
    pub fn parse(bytes: &[u8]) -> Result<Preamble, Refusal> {
        let rest = bytes.strip_prefix(MAGIC).ok_or(Refusal::Foreign)?;
        let (version, rest) = rest.split_first_chunk().ok_or(Refusal::Truncated)?;
        match u32::from_le_bytes(*version) {
            VERSION => {}
            0 => return Err(Refusal::Damaged),
            newer => return Err(Refusal::TooNew(newer)),
        }
        let ([length, checksum, ..], _) = rest.as_chunks() else { return Err(Refusal::Truncated) };
        Ok(Preamble { body_bytes: u64::from_le_bytes(*length), checksum: u64::from_le_bytes(*checksum) })
    }

    pub fn check(&self, body: &[u8]) -> Result<(), Refusal> {
        match body.len() as u64 {
            length if length < self.body_bytes => Err(Refusal::Truncated),
            length if length > self.body_bytes || xxh3_64(body) != self.checksum => Err(Refusal::Damaged),
            _ => Ok(()),
        }
    }
}

pub fn encode(header: Header, nodes: &[Node]) -> postcard::Result<Vec<u8>> {
    let header = Header { entries: nodes.len() as u32, ..header };
    let mut bytes = postcard::to_extend(&header, vec![0; PREAMBLE_BYTES])?;
    let (mut records, mut by_name) = (Vec::new(), Vec::from_iter(0..header.entries));
    for node in nodes {
        bytes.extend((records.len() as u64).to_le_bytes());
        records = postcard::to_extend(&Record::of(node), records)?;
        if let Some(children) = by_name.get_mut(node.children.start as usize..node.children.end as usize) {
            let name = |child: &u32| &nodes[*child as usize].name;
            children.sort_unstable_by(|a, b| order_of_names(name(a), name(b), node.ignores_case));
        }
    }
    bytes.extend(by_name.into_iter().flat_map(u32::to_le_bytes));
    bytes.append(&mut records);
    let (preamble, body) = bytes.split_at_mut(PREAMBLE_BYTES);
    let [length, checksum] = [body.len() as u64, xxh3_64(body)].map(u64::to_le_bytes);
    preamble.copy_from_slice(&[&MAGIC[..], &VERSION.to_le_bytes(), &length, &checksum].concat());
    Ok(bytes)
}

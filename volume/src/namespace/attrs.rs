//! Attributes, packed: what most files share is kept once.

use std::collections::HashMap;

use foreread_fuse_shim::{Attr, FileType};

use crate::clock::Tick;

/// Past this many mixes of mode, owner and link count, a new one is asked of the source each time.
const MAX_CLASSES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    mode: u32,
    nlink: u32,
    uid: u32,
    gid: u32,
    rdev: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Node {
    /// The high half of the inode number. A new one makes the kernel see a new inode.
    pub generation: u32,
    pub checked: Tick,
    /// One more than its index, so that 0 is unknown.
    class: u32,
    blocks: u32,
    source_ino: u64,
    size: u64,
    atime: i64,
    mtime: i64,
    ctime: i64,
}

#[derive(Default)]
pub struct Classes {
    all: Vec<Class>,
    numbers: HashMap<Class, u32>,
}

pub fn is_linked(attr: &Attr) -> bool {
    attr.nlink > 1 && !FileType::from_raw_mode(attr.mode).is_dir()
}

impl Node {
    pub fn new(generation: u32) -> Node {
        Node { generation, ..Node::default() }
    }

    pub fn attr(&self, classes: &Classes) -> Option<Attr> {
        let Class { mode, nlink, uid, gid, rdev } = *classes.all.get(self.class.checked_sub(1)? as usize)?;
        let Node { source_ino: ino, size, atime, mtime, ctime, .. } = *self;
        let blocks = if self.blocks == u32::MAX { size.div_ceil(512) } else { self.blocks.into() };
        Some(Attr { ino, size, blocks, atime, mtime, ctime, mode, nlink, uid, gid, rdev })
    }

    pub fn set_attr(&mut self, classes: &mut Classes, attr: &Attr, checked: Tick) {
        let Attr { ino: source_ino, size, blocks, atime, mtime, ctime, mode, nlink, uid, gid, rdev } = *attr;
        let class = classes.number(Class { mode, nlink, uid, gid, rdev });
        let (generation, blocks) = (self.generation, u32::try_from(blocks).unwrap_or(u32::MAX));
        *self = Node { generation, checked, class, blocks, source_ino, size, atime, mtime, ctime };
    }
}

impl Classes {
    fn number(&mut self, class: Class) -> u32 {
        if self.all.len() < MAX_CLASSES && !self.numbers.contains_key(&class) {
            self.all.push(class);
            self.numbers.insert(class, self.all.len() as u32);
        }
        self.numbers.get(&class).copied().unwrap_or(0)
    }
}

//! All that the predictor is told about a job. A trace is a list of these.

use std::time::Duration;

use crate::index::{Manifest, PassedOver};
use crate::{Extent, Forecast};

/// Time since the mount, or the replay, began. It never goes back.
pub type Time = Duration;

/// A name in the mount: a file, a directory or a link. Ids are dense, so tables are vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(pub u32);

impl FileId {
    pub const ROOT: FileId = FileId(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A set of credentials. Only the caller knows what it stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UserId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reader {
    /// The kernel's thread id, or 0 where the reader's pid namespace hides it.
    pub thread: u32,
    pub user: UserId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Dir,
    Symlink,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedEntry {
    pub id: FileId,
    pub name: Box<[u8]>,
    pub kind: Kind,
}

/// Where an open found the file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    Hit,
    /// It joined a fetch in flight.
    Late,
    Miss,
}

/// What a user says about an order that cannot be inferred. It is trusted only while it predicts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    /// A sampler's seed, or a global one.
    Seed(u64),
    /// The dataset's files, by index.
    List(Vec<FileId>),
    /// The files that are about to be opened, in order. They may repeat.
    Order(Vec<FileId>),
    /// The ranges that are about to be read, in order. A length of 0 stands for a whole file.
    Ranges(Vec<Extent>),
    /// A sampler's next epoch, as indices into a list of `len` files that the opens must identify.
    Indices { len: Option<u32>, indices: Vec<u32> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A name was found outside a listing, or `id` was renamed. Its parent was told before.
    Named {
        id: FileId,
        parent: FileId,
        name: Box<[u8]>,
        kind: Kind,
    },
    /// A directory's whole content, in the source's order. It says nothing of who wanted it.
    Listing {
        dir: FileId,
        entries: Vec<ListedEntry>,
    },
    /// The name is gone, and its id may be used again.
    Removed {
        id: FileId,
    },
    /// A file's size became known, or changed.
    Size {
        file: FileId,
        bytes: u64,
    },
    /// A reader listed the directory, whose `Listing` was told before.
    Listed {
        dir: FileId,
        reader: Reader,
    },
    /// A read-only open arrived. `waited` is how long its lookup had waited for the source just before.
    Open {
        file: FileId,
        reader: Reader,
        served: Served,
        waited: Duration,
    },
    /// That handle was closed. `waited` is how long its open and its reads waited for the source.
    /// `bytes_read` is unknown where the kernel served the reads by itself.
    Close {
        file: FileId,
        reader: Reader,
        waited: Duration,
        bytes_read: Option<u64>,
    },
    /// A read of a large file waited for the source.
    Missed {
        extent: Extent,
        reader: Reader,
        waited: Duration,
    },
    /// The answer to [`crate::Action::ReadManifest`].
    Manifest {
        file: FileId,
        content: Result<Manifest, PassedOver>,
    },
    Hint {
        user: UserId,
        hint: Hint,
    },
    Forecast {
        user: UserId,
        forecast: Box<Forecast>,
    },
}

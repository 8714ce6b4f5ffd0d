//! What a scout inside a job says of the reads to come. It is trusted only while it predicts.

use crate::{Extent, FileId};

/// The next part of one loader's order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Forecast {
    /// The same for each part of one order.
    pub id: u64,
    /// The thread that sent it, whose own reads are not the job's. 0 if that is unknown.
    pub sender: u32,
    /// They may repeat, and those of one sample may come in several parts.
    pub reads: Vec<Read>,
    /// How many samples the loader's workers have in hand at once, and so may read out of order.
    pub spread: u32,
    /// About how many samples an epoch has. 0 if that is unknown.
    pub length: u32,
    /// The job has read every sample below this number. A read that the kernel serves from its own pages never
    /// reaches the mount, so only the job can tell.
    pub done: Option<u64>,
    /// The order begins in the middle of an epoch.
    pub is_resumed: bool,
    pub end: Option<Ending>,
}

impl Forecast {
    /// With no reads, it says that a scout has set out.
    pub fn new(id: u64) -> Forecast {
        Forecast { id, ..Forecast::default() }
    }

    /// The file of each read.
    pub fn files(&self) -> impl Iterator<Item = FileId> {
        self.reads.iter().map(|read| read.extent.file)
    }
}

/// One thing that a sample reads: a range of a file, or all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    /// Counted from 0 in each order. `None`: a sample of its own, after all that were named before.
    pub sample: Option<u64>,
    /// With a length of 0, the whole file.
    pub extent: Extent,
    /// The scout needs this range itself, to find out what the sample reads next.
    pub is_urgent: bool,
}

impl Read {
    pub fn whole(file: FileId) -> Read {
        Read { sample: None, extent: Extent { file, offset: 0, len: 0 }, is_urgent: false }
    }

    pub fn is_whole(&self) -> bool {
        self.extent.len == 0
    }
}

/// What has become of an order's urgent ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Pending,
    /// Each has arrived, or failed.
    Arrived,
    /// Some must wait until the job has read further.
    NoRoom,
}

/// Why an order has no more parts. Messages and traces hold these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Every read has been named.
    Complete = 1,
    /// The job will not read the rest.
    Abandoned = 2,
    /// The job's indices keep departing from the scout's.
    Wrong = 3,
    Crashed = 4,
    Hung = 5,
    /// The host does not let the scout confine itself.
    Unsupported = 6,
    /// Memory has no room for a copy of the job.
    NoRoom = 7,
    /// A fork could corrupt the job's RDMA transfers.
    Unsafe = 8,
    /// The dataset raised an error in the scout.
    Failed = 9,
}

impl Ending {
    const ALL: [Ending; 9] = [
        Ending::Complete,
        Ending::Abandoned,
        Ending::Wrong,
        Ending::Crashed,
        Ending::Hung,
        Ending::Unsupported,
        Ending::NoRoom,
        Ending::Unsafe,
        Ending::Failed,
    ];

    pub fn from_code(code: u8) -> Option<Ending> {
        Ending::ALL.into_iter().find(|ending| ending.code() == code)
    }

    pub fn code(self) -> u8 {
        self as u8
    }

    /// For `status`. `None` if all is well.
    pub(crate) fn trouble(self) -> Option<&'static str> {
        match self {
            Ending::Complete | Ending::Abandoned => None,
            Ending::Wrong => Some("the scout was wrong"),
            Ending::Crashed => Some("the scout crashed"),
            Ending::Hung => Some("the scout hung"),
            Ending::Unsupported => Some("the scout cannot confine itself on this host"),
            Ending::NoRoom => Some("memory has no room for the scout"),
            Ending::Unsafe => Some("the scout cannot fork beside RDMA before Linux 5.13"),
            Ending::Failed => Some("the dataset failed in the scout"),
        }
    }
}

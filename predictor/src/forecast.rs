//! What a scout inside a job says of the opens to come. It is trusted only while it predicts.

use crate::FileId;

/// The next part of one loader's order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forecast {
    /// The same for each part of one order.
    pub id: u64,
    /// In order. They may repeat.
    pub files: Vec<FileId>,
    /// How many files the loader's workers have in hand at once, and so may open out of order.
    pub spread: u32,
    /// About how many files an epoch has. 0 if that is unknown.
    pub length: u32,
    /// The order begins in the middle of an epoch.
    pub is_resumed: bool,
    pub end: Option<Ending>,
}

impl Forecast {
    /// With no files, it says that a scout has set out.
    pub fn new(id: u64) -> Forecast {
        Forecast { id, ..Forecast::default() }
    }
}

/// Why an order has no more parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Every file has been named.
    Complete,
    /// The job will not open the rest.
    Abandoned,
    /// The job's indices keep departing from the scout's.
    Wrong,
    Crashed,
    Hung,
    /// The host does not let the scout confine itself.
    Unsupported,
    /// Memory has no room for a copy of the job.
    NoRoom,
    /// A fork could corrupt the job's RDMA transfers.
    Unsafe,
}

impl Ending {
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
        }
    }
}

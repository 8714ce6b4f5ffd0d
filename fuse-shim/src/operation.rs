//! The kinds of request, as logs and metrics name them.

use strum::{EnumCount, IntoStaticStr, VariantArray};

use crate::interrupts::Wait;

#[derive(Clone, Copy, PartialEq, Eq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    Lookup,
    GetAttr,
    SetAttr,
    Access,
    ReadLink,
    StatFs,
    Make,
    Remove,
    Rename,
    Open,
    /// Also an open that empties its file.
    Create,
    Read,
    Seek,
    Write,
    Copy,
    Allocate,
    Flush,
    Sync,
    Lock,
    AwaitLock,
    Release,
    OpenDir,
    ReadDir,
    GetXattr,
    SetXattr,
    Hint,
}

impl Operation {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_lock(self) -> bool {
        matches!(self, Operation::Lock | Operation::AwaitLock)
    }

    /// Nobody waits for a release, and hints come from beside the job.
    pub(crate) fn is_awaited_by_job(self) -> bool {
        !matches!(self, Operation::Release | Operation::Hint)
    }

    pub(crate) fn wait(self) -> Wait {
        use Operation::*;
        match self {
            SetAttr | Make | Remove | Rename | Create | Write | Copy | Allocate | SetXattr => Wait::Change,
            AwaitLock => Wait::Lock,
            _ => Wait::Answer,
        }
    }
}

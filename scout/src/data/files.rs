//! The files behind virtual descriptors and paged mappings. Each is opened only once it is read.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use crate::recent::Recent;
use crate::spin::Spin;
use crate::sys::{self, Errno, Fd, Kind, O_NONBLOCK, O_RDONLY, Result, numbers};

/// More than a process can have mapped.
const KNOWN_FILES: usize = 1 << 16;
const OPEN_FILES: usize = 128;

/// No number is used twice.
pub type FileId = u32;

pub struct OpenFile {
    pub id: FileId,
    pub fd: Fd,
    pub size: u64,
    /// It is in a mount, so its touches are noted.
    pub is_watched: bool,
}

struct Files {
    count: FileId,
    ids: Recent<CString, FileId>,
    /// Each one's path, and whether it is watched.
    known: Recent<FileId, (CString, bool)>,
    open: Recent<FileId, Arc<OpenFile>>,
}

static FILES: Spin<Files> = Spin::new(Files {
    count: 0,
    ids: Recent::new(KNOWN_FILES),
    known: Recent::new(KNOWN_FILES),
    open: Recent::new(OPEN_FILES),
});

/// `path` is absolute.
pub fn identify(path: &CStr, is_watched: bool) -> FileId {
    let path = path.to_owned();
    FILES.with(|files| {
        let id = files.ids.get(&path).copied().unwrap_or_else(|| {
            files.count += 1;
            files.count
        });
        files.ids.insert(path.clone(), id);
        files.known.insert(id, (path, is_watched));
        id
    })
}

pub fn path_of(id: FileId) -> Option<CString> {
    FILES.with(|files| Some(files.known.get(&id)?.0.clone()))
}

pub fn open(id: FileId) -> Result<Arc<OpenFile>> {
    const POSIX_FADV_RANDOM: usize = 1;
    if let Some(file) = FILES.with(|files| files.open.get(&id).cloned()) {
        return Ok(file);
    }
    let (path, is_watched) = FILES.with(|files| files.known.get(&id).cloned()).ok_or(Errno::IO)?;
    // The path may have come to name a pipe.
    let fd = Fd::open(&path, O_RDONLY | O_NONBLOCK)?;
    let stat = fd.raw().stat()?;
    if stat.kind() == Kind::Other {
        return Err(Errno::ACCES);
    }
    if is_watched {
        // The kernel's read-ahead would fetch bytes that no sample needs.
        // SAFETY: it takes no pointer.
        let _ = unsafe { sys::call(numbers::FADVISE64, &[fd.raw().argument(), 0, 0, POSIX_FADV_RANDOM]) };
    }
    let file = Arc::new(OpenFile { id, fd, size: stat.size(), is_watched });
    FILES.with(|files| files.open.insert(id, file.clone()));
    Ok(file)
}

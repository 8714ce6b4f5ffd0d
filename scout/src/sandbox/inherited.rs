//! Gives up the job's descriptors and mappings, so that the scout holds none of its files, locks or shared
//! memory. Each is replaced by one that reaches the same bytes if the dataset ever asks for them.

use std::collections::BTreeSet;
use std::ffi::CString;

use crate::data::descriptors;
use crate::data::files::{self, FileId};
use crate::data::pager::{self, Backing, Region};
use crate::job::Inheritance;
use crate::job::bulk::Bulk;
use crate::mappings::{self, Mapping};
use crate::sys::memory::{self, PROT_NONE, PROT_READ, PROT_WRITE};
use crate::sys::{self, Errno, Fd, Kind, RawFd, Result};
use crate::sys::{O_ACCMODE, O_DIRECTORY, O_PATH, O_RDONLY, O_RDWR, O_WRONLY, SEEK_CUR, SEEK_SET};

const DELETED: &[u8] = b" (deleted)";

pub fn fill_holes(bulk: &[Bulk]) -> Result<()> {
    bulk.iter().try_for_each(|bulk| {
        let protection = if bulk.is_free { PROT_READ | PROT_WRITE } else { PROT_NONE };
        // SAFETY: the fork left nothing there.
        unsafe { memory::replace(&bulk.span, protection) }
    })
}

pub fn give_up(inheritance: Inheritance, mounts: &[u8], shared_address: usize) -> Result<()> {
    let Inheritance { job, bulk, job_memory, release } = inheritance;
    let mounts = Mounts(mounts);
    let own = [Some(release.raw()), job_memory.as_ref().map(Fd::raw)];
    let inherited = sys::open_descriptors()?;
    let null = Fd::open(c"/dev/null", O_RDWR)?;
    let mut directories = Vec::new();
    for &number in inherited.iter().filter(|&&number| !own.contains(&Some(number))) {
        if number.kind() == Ok(Kind::Directory) {
            directories.push(number);
            continue;
        }
        let stand_in = virtual_descriptor(number, job, &mounts).ok();
        stand_in.as_ref().unwrap_or(&null).raw().duplicate_to(number)?;
    }
    replace_mappings(&mounts, shared_address)?;
    for bulk in bulk.into_iter().filter(|bulk| !bulk.is_free) {
        pager::add(bulk.span.start, Region { end: bulk.span.end, backing: Backing::Job });
    }
    pager::set_job_memory(job_memory);
    for number in directories {
        // A directory opened anew has neither the job's lock nor its place in a listing.
        let reopened = Fd::open(&number.link(), O_RDONLY | O_DIRECTORY).ok();
        reopened.as_ref().unwrap_or(&null).raw().duplicate_to(number)?;
    }
    super::paths::set_null(null);
    release.raw().write(b"\n").map(drop)
}

struct Mounts<'a>(&'a [u8]);

impl Mounts<'_> {
    fn hold(&self, path: &[u8]) -> bool {
        let mut mounts = self.0.split(|&byte| byte == b'\n');
        mounts.any(|mount| path.strip_prefix(mount).is_some_and(|rest| rest.starts_with(b"/")))
    }

    fn file(&self, path: &[u8]) -> Result<FileId> {
        Ok(files::identify(&CString::new(path).map_err(|_| Errno::INVAL)?, self.hold(path)))
    }
}

/// It fails for all but a regular file that is open for reading.
fn virtual_descriptor(number: RawFd, job: u32, mounts: &Mounts) -> Result<Fd> {
    let flags = number.flags()?;
    if flags & O_ACCMODE == O_WRONLY || flags & O_PATH != 0 || number.kind()? != Kind::File {
        return Err(Errno::INVAL);
    }
    let mut path = number.path()?;
    if path.ends_with(DELETED) {
        path = format!("/proc/{job}/fd/{}", number.0).into_bytes();
    }
    let stand_in = descriptors::open(mounts.file(&path)?)?;
    stand_in.raw().seek(number.seek(0, SEEK_CUR)?, SEEK_SET)?;
    Ok(stand_in)
}

fn replace_mappings(mounts: &Mounts, shared_address: usize) -> Result<()> {
    let table = sys::read_file(c"/proc/self/maps")?;
    let mappings = mappings::parse(&table);
    let executable = mappings.iter().filter(|mapping| mapping.is_executable);
    let code: BTreeSet<&[u8]> = executable.map(|mapping| mapping.name).collect();
    for mapping in mappings.iter().filter(|mapping| mapping.span.start != shared_address) {
        let is_kept = if mapping.is_shared {
            mapping.is_executable && !mapping.is_writable
        } else {
            !mapping.name.starts_with(b"/") || code.contains(mapping.name) || is_private_memory(mapping.name)
        };
        if is_kept {
            continue;
        }
        let backing = backing_of(mapping, mounts)?;
        // SAFETY: Rust values live in private anonymous memory, and in this library's own file.
        unsafe { memory::replace(&mapping.span, PROT_NONE) }?;
        if let Some(backing) = backing {
            pager::add(mapping.span.start, Region { end: mapping.span.end, backing });
        }
    }
    Ok(())
}

/// An allocator may keep its heap in these.
fn is_private_memory(name: &[u8]) -> bool {
    name.starts_with(b"/dev/zero") || name.starts_with(b"/anon_hugepage")
}

/// `None` for a device's memory, which stays out of reach.
fn backing_of(mapping: &Mapping, mounts: &Mounts) -> Result<Option<Backing>> {
    let name = mapping.name;
    let is_memory = name.starts_with(b"/dev/shm/") || name.starts_with(b"/dev/zero");
    if !is_memory && (name.starts_with(b"/dev/") || name.starts_with(b"anon_inode:")) {
        return Ok(None);
    }
    let is_named_file = name.starts_with(b"/") && !name.ends_with(DELETED) && !is_memory;
    let may_differ_from_file = mapping.is_writable && !mapping.is_shared;
    if is_named_file && (mounts.hold(name) || !may_differ_from_file) {
        return Ok(Some(Backing::File { file: mounts.file(name)?, offset: mapping.offset }));
    }
    Ok(Some(Backing::Job))
}

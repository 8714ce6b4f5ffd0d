//! Saves a view, and loads one into sealed memory, where nothing that happens to its file can reach it.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use foreread_host::paths::shown;
use rustix::fs::{FileType, MemfdFlags, Mode, OFlags, SealFlags, SeekFrom};
use tempfile::NamedTempFile;

use super::View;
use super::format::{PREAMBLE_BYTES, Preamble, Refusal};

const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW);

/// The open file and its preamble, which is empty if it is no regular file.
fn open(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let (file, mut preamble) = (File::from(rustix::fs::open(path, flags, Mode::empty())?), Vec::new());
    if FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).is_file() {
        (&file).take(PREAMBLE_BYTES as u64).read_to_end(&mut preamble)?;
    }
    Ok((file, preamble))
}

/// Also returns the sealed memory, for [`map`] in another process.
pub fn load(path: &Path) -> anyhow::Result<(View, File)> {
    let name = shown(path);
    let unreadable = |error: io::Error| {
        anyhow!("cannot read the frozen view {name}: {error}; name a file that `foreread freeze` made")
    };
    let refused = |refusal: Refusal| anyhow!("{name} {refusal}");
    let (file, preamble) = open(path).map_err(unreadable)?;
    let body_bytes = Preamble::parse(&preamble).map_err(refused)?.body_bytes;
    check_extent(&file, body_bytes).map_err(unreadable)?.map_err(refused)?;
    // One byte more shows a file that has grown meanwhile.
    let memory =
        seal(preamble.as_slice().chain(file.take(body_bytes.saturating_add(1)))).map_err(unreadable)?;
    let view = View::checked(mapped(&memory).map_err(unreadable)?).map_err(refused)?;
    Ok((view, memory))
}

/// Refuses a file whose length is false, before its bytes take any memory.
fn check_extent(file: &File, body_bytes: u64) -> io::Result<Result<(), Refusal>> {
    let size = rustix::fs::fstat(file)?.st_size as u64;
    if size.saturating_sub(PREAMBLE_BYTES as u64) < body_bytes {
        return Ok(Err(Refusal::Truncated));
    }
    // No view has a whole block of zeros, so a hole is length without content.
    let first_hole = rustix::fs::seek(file, SeekFrom::Hole(0)).unwrap_or(size);
    rustix::fs::seek(file, SeekFrom::Start(PREAMBLE_BYTES as u64))?;
    let is_sound = size.checked_sub(body_bytes) == Some(PREAMBLE_BYTES as u64) && first_hole >= size;
    Ok(if is_sound { Ok(()) } else { Err(Refusal::Damaged) })
}

/// The view in memory that [`load`] returned.
pub fn map(memory: &File) -> anyhow::Result<View> {
    let bytes =
        mapped(memory).map_err(|error| anyhow!("cannot map the frozen view: {error}; free some memory"))?;
    View::new(bytes).map_err(|refusal| anyhow!("the frozen view {refusal}"))
}

fn seal(mut content: impl Read) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut memory = File::from(rustix::fs::memfd_create("frozen", flags)?);
    io::copy(&mut content, &mut memory)?;
    rustix::fs::fcntl_add_seals(&memory, SEALS)?;
    Ok(memory)
}

fn mapped(memory: &File) -> io::Result<Bytes> {
    if !rustix::fs::fcntl_get_seals(memory)?.contains(SEALS) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: the seals keep every process from changing the bytes or their length.
    unsafe { memmap2::MmapOptions::new().map_copy_read_only(memory) }.map(Bytes::from_owner)
}

fn unwritable(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {error}; give --output a path in a writable directory with room", shown(path))
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".foreread-").permissions(Permissions::from_mode(0o666));
    builder.tempfile_in(path.parent().unwrap_or(path))
}

/// Fails now if [`save`] would after a long walk, or would replace something other than a view.
pub fn check_output(path: &Path) -> anyhow::Result<()> {
    if let Ok(stat) = rustix::fs::stat(path) {
        let is_empty = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_size == 0;
        let is_view = |(_, start): (File, Vec<u8>)| Preamble::parse(&start).err() != Some(Refusal::Foreign);
        ensure!(
            is_empty || open(path).is_ok_and(is_view),
            "{} exists and is not a frozen view; give --output the name of a new file",
            shown(path)
        );
    }
    temporary_beside(path).map(drop).map_err(|error| unwritable(path, error))
}

/// Readers find the old file or the new one, whole, even after a crash.
pub fn save(view: &View, path: &Path) -> anyhow::Result<()> {
    let write = || {
        let mut file = temporary_beside(path)?;
        file.write_all(view.bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|refused| refused.error)
    };
    write().map_err(|error| unwritable(path, error))
}

//! Descriptors.

use std::ffi::{CStr, CString};

use super::{Errno, Result, address, call, numbers};

pub const AT_FDCWD: i32 = -100;
pub const O_RDONLY: usize = 0;
pub const O_WRONLY: usize = 1;
pub const O_RDWR: usize = 2;
pub const O_ACCMODE: usize = 3;
pub const O_CREAT: usize = 0o100;
pub const O_EXCL: usize = 0o200;
pub const O_TRUNC: usize = 0o1000;
pub const O_NONBLOCK: usize = 0o4000;
pub const O_DIRECTORY: usize = if cfg!(target_arch = "x86_64") { 0o200000 } else { 0o40000 };
pub const O_CLOEXEC: usize = 0o2000000;
pub const O_PATH: usize = 0o10000000;
pub const SEEK_SET: usize = 0;
pub const SEEK_CUR: usize = 1;
pub const SEEK_END: usize = 2;
pub const PATH_MAX: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Other,
}

/// `struct stat`, in words.
pub struct Stat([u64; 18]);

impl Stat {
    pub fn kind(&self) -> Kind {
        Kind::of(self.0[if cfg!(target_arch = "x86_64") { 3 } else { 2 }])
    }

    pub fn size(&self) -> u64 {
        self.0[6]
    }

    /// Seconds and nanoseconds.
    pub fn access_time(&self) -> [u64; 2] {
        [self.0[9], self.0[10]]
    }
}

impl Kind {
    pub fn of(mode: u64) -> Kind {
        match mode & 0o170000 {
            0o100000 => Kind::File,
            0o040000 => Kind::Directory,
            _ => Kind::Other,
        }
    }
}

/// A descriptor that another owns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RawFd(pub i32);

impl RawFd {
    pub fn argument(self) -> usize {
        self.0 as usize
    }

    /// The link in `/proc` that leads to what it has open.
    pub fn link(self) -> CString {
        CString::new(format!("/proc/self/fd/{}", self.0)).unwrap_or_default()
    }

    pub fn path(self) -> Result<Vec<u8>> {
        let link = self.link();
        let mut path = vec![0; PATH_MAX];
        let arguments = [AT_FDCWD as usize, address(link.as_ptr()), address(path.as_mut_ptr()), path.len()];
        // SAFETY: the buffer has the length that is given.
        let len = unsafe { call(numbers::READLINKAT, &arguments) }?;
        path.truncate(len);
        Ok(path)
    }

    pub fn stat(self) -> Result<Stat> {
        let mut stat = Stat([0; 18]);
        // SAFETY: no `struct stat` is larger.
        unsafe { call(numbers::FSTAT, &[self.argument(), address(&raw mut stat)]) }?;
        Ok(stat)
    }

    /// Unlike `stat`, it asks no server, and writes back no dirty page.
    pub fn kind(self) -> Result<Kind> {
        const EMPTY_PATH_AND_DONT_SYNC: usize = 0x1000 | 0x4000;
        const STATX_TYPE: usize = 1;
        const MODE_AT: usize = 14;
        let mut statx = [0u16; 128];
        let buffer = address(&raw mut statx);
        let arguments = [self.argument(), address(c""), EMPTY_PATH_AND_DONT_SYNC, STATX_TYPE, buffer];
        // SAFETY: the buffer has the size of `struct statx`.
        match unsafe { call(numbers::STATX, &arguments) } {
            Ok(_) => Ok(Kind::of(statx[MODE_AT].into())),
            Err(_) => Ok(self.stat()?.kind()),
        }
    }

    pub fn flags(self) -> Result<usize> {
        const F_GETFL: usize = 3;
        // SAFETY: it takes no pointer.
        unsafe { call(numbers::FCNTL, &[self.argument(), F_GETFL]) }
    }

    pub fn seek(self, offset: u64, whence: usize) -> Result<u64> {
        // SAFETY: it takes no pointer.
        unsafe { call(numbers::LSEEK, &[self.argument(), offset as usize, whence]) }.map(|at| at as u64)
    }

    pub fn read(self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: the buffer has the length that is given.
        unsafe { call(numbers::READ, &[self.argument(), address(buffer.as_mut_ptr()), buffer.len()]) }
    }

    pub fn write(self, bytes: &[u8]) -> Result<usize> {
        // SAFETY: the kernel only reads them.
        unsafe { call(numbers::WRITE, &[self.argument(), address(bytes), bytes.len()]) }
    }

    /// # Safety
    /// The `len` bytes at `to` may be overwritten.
    pub unsafe fn read_at(self, to: usize, len: usize, offset: u64) -> Result<usize> {
        // SAFETY: the caller vouches for it.
        unsafe { call(numbers::PREAD64, &[self.argument(), to, len, offset as usize]) }
    }

    /// Makes `number` another descriptor of this file, and closes what it was.
    pub fn duplicate_to(self, number: RawFd) -> Result<()> {
        // SAFETY: it takes no pointer.
        unsafe { call(numbers::DUP3, &[self.argument(), number.argument(), 0]) }.map(drop)
    }
}

pub struct Fd(RawFd);

impl Fd {
    pub fn open(path: &CStr, flags: usize) -> Result<Fd> {
        Fd::open_at(RawFd(AT_FDCWD), path, flags)
    }

    pub fn open_at(directory: RawFd, path: &CStr, flags: usize) -> Result<Fd> {
        // SAFETY: the path ends with a zero byte.
        let opened =
            unsafe { call(numbers::OPENAT, &[directory.argument(), address(path), flags | O_CLOEXEC]) };
        opened.map(Fd::own)
    }

    pub fn memory_file() -> Result<Fd> {
        // SAFETY: the name ends with a zero byte.
        unsafe { call(numbers::MEMFD_CREATE, &[address(c"foreread-scout"), 0]) }.map(Fd::own)
    }

    /// The end to read and the end to write. Neither blocks.
    pub fn pipe() -> Result<(Fd, Fd)> {
        let mut ends = [0i32; 2];
        // SAFETY: it stores two descriptors.
        unsafe { call(numbers::PIPE2, &[address(&raw mut ends), O_CLOEXEC | O_NONBLOCK]) }?;
        Ok((Fd(RawFd(ends[0])), Fd(RawFd(ends[1]))))
    }

    fn own(number: usize) -> Fd {
        Fd(RawFd(number as i32))
    }

    pub fn raw(&self) -> RawFd {
        self.0
    }

    pub fn into_raw(self) -> i32 {
        std::mem::ManuallyDrop::new(self).0.0
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: it takes no pointer.
        let _ = unsafe { call(numbers::CLOSE, &[self.0.argument()]) };
    }
}

pub fn read_file(path: &CStr) -> Result<Vec<u8>> {
    let file = Fd::open(path, O_RDONLY)?;
    let mut content = Vec::new();
    let mut block = vec![0; 1 << 16];
    loop {
        match file.raw().read(&mut block) {
            Ok(0) => return Ok(content),
            Ok(len) => content.extend_from_slice(&block[..len]),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
}

pub fn open_descriptors() -> Result<Vec<RawFd>> {
    // Offsets in `struct linux_dirent64`.
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 19;
    let directory = Fd::open(c"/proc/self/fd", O_RDONLY | O_DIRECTORY)?;
    let mut block = vec![0u8; 1 << 15];
    let mut found = Vec::new();
    loop {
        let arguments = [directory.raw().argument(), address(block.as_mut_ptr()), block.len()];
        // SAFETY: the buffer has the length that is given.
        let len = unsafe { call(numbers::GETDENTS64, &arguments) }?;
        if len == 0 {
            return Ok(found);
        }
        let mut entries = &block[..len];
        while entries.len() > NAME_AT {
            let name = CStr::from_bytes_until_nul(&entries[NAME_AT..]).map_err(|_| Errno::IO)?;
            let number = name.to_str().ok().and_then(|name| name.parse().ok()).map(RawFd);
            found.extend(number.filter(|&number| number != directory.raw()));
            let entry_len = u16::from_ne_bytes([entries[LENGTH_AT], entries[LENGTH_AT + 1]]);
            entries = &entries[entry_len.into()..];
        }
    }
}

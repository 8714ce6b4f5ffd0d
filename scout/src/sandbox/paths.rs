//! Answers the system calls that name a path, as the judge in Python decides.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use crate::data::{descriptors, files};
use crate::sys::numbers::*;
use crate::sys::{self, AT_FDCWD, Errno, Fd, Kind, RawFd, Result, address};
use crate::sys::{O_ACCMODE, O_CREAT, O_DIRECTORY, O_EXCL, O_PATH, O_RDWR, O_TRUNC, O_WRONLY};

const AT_SYMLINK_NOFOLLOW: usize = 0x100;
const HARMLESS_DEVICES: [&[u8]; 4] = [b"/dev/null", b"/dev/zero", b"/dev/random", b"/dev/urandom"];

/// What the judge is shown.
#[repr(C)]
pub struct Request {
    path: *const c_char,
    /// Where a relative path starts.
    directory: i32,
    is_open: bool,
    follows_links: bool,
    /// The judge may set this to a path to use instead.
    substitute: *const c_char,
}

// The judge's verdicts. Any other number fails the call.
const PROCEED: i32 = 1;
/// The file is opened so that its reads and page faults are noted.
const WATCH: i32 = 2;

pub type Judge = extern "C" fn(&mut Request) -> i32;

static JUDGE: OnceLock<Judge> = OnceLock::new();
static NULL: OnceLock<Fd> = OnceLock::new();

pub fn set_judge(judge: Judge) {
    JUDGE.get_or_init(|| judge);
}

/// `/dev/null`, which cannot be opened for writing once the filter is there.
pub fn set_null(null: Fd) {
    NULL.get_or_init(|| null);
}

/// # Safety
/// The call is sound to make with these arguments.
pub unsafe fn answer(number: u32, mut arguments: [usize; 6]) -> Result<usize> {
    let has_directory = ![OPEN, STAT, LSTAT, ACCESS, READLINK].contains(&number);
    let path_at = usize::from(has_directory);
    let directory = RawFd(if has_directory { arguments[0] as i32 } else { AT_FDCWD });
    let given: *const c_char = std::ptr::with_exposed_provenance(arguments[path_at]);
    // SAFETY: the caller gives a C string, if any.
    let mut path = if given.is_null() { c"" } else { unsafe { CStr::from_ptr(given) } };
    if path.is_empty() {
        // This is how `fstat` is made.
        let real = if has_directory { descriptors::real(directory)? } else { None };
        arguments[0] = real.as_ref().map_or(arguments[0], |real| real.fd.raw().argument());
        // SAFETY: the caller vouches for it.
        return unsafe { sys::call(number, &arguments) };
    }

    let open_flags = [OPEN, OPENAT].contains(&number).then_some(arguments[path_at + 1]);
    if let Some(sink) = open_flags.and_then(open_sink) {
        return sink;
    }
    let mut request = Request {
        path: path.as_ptr(),
        directory: directory.0,
        is_open: open_flags.is_some(),
        follows_links: follows_links(number, &arguments),
        substitute: std::ptr::null(),
    };
    let opens_no_file = open_flags.is_some_and(|flags| flags & (O_DIRECTORY | O_PATH) != 0);
    // `malloc` reads these, and the judge must not run inside it.
    let is_kernels = [&b"/proc/"[..], b"/sys/"].iter().any(|root| path.to_bytes().starts_with(root));
    let verdict =
        JUDGE.get().filter(|_| !opens_no_file && !is_kernels).map_or(PROCEED, |judge| judge(&mut request));
    if !request.substitute.is_null() {
        // SAFETY: the judge gives a C string, and keeps it until this thread's next call.
        path = unsafe { CStr::from_ptr(request.substitute) };
    }
    match (verdict, open_flags) {
        (WATCH, Some(_)) => {
            let file = files::identify(path, true);
            files::open(file)?;
            Ok(descriptors::open(file)?.into_raw() as usize)
        }
        (PROCEED, Some(flags)) => Ok(open(directory, path, flags)?.into_raw() as usize),
        (PROCEED, None) => {
            arguments[path_at] = address(path);
            // SAFETY: the caller vouches for it.
            unsafe { sys::call(number, &arguments) }
        }
        _ => Err(Errno::IO),
    }
}

fn follows_links(number: u32, arguments: &[usize; 6]) -> bool {
    match number {
        NEWFSTATAT => arguments[3] & AT_SYMLINK_NOFOLLOW == 0,
        STATX => arguments[2] & AT_SYMLINK_NOFOLLOW == 0,
        _ => ![LSTAT, READLINK, READLINKAT].contains(&number),
    }
}

/// An open that would read nothing of the file succeeds, and what is written goes nowhere.
fn open_sink(flags: usize) -> Option<Result<usize>> {
    if flags & O_ACCMODE == O_WRONLY {
        // SAFETY: it takes no pointer.
        return Some(unsafe { sys::call(DUP, &[NULL.get()?.raw().argument()]) });
    }
    let is_temporary = flags & O_ACCMODE == O_RDWR && flags & O_DIRECTORY != 0;
    let is_new = flags & O_TRUNC != 0 || flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL || is_temporary;
    is_new.then(|| Ok(Fd::memory_file()?.into_raw() as usize))
}

fn open(directory: RawFd, path: &CStr, flags: usize) -> Result<Fd> {
    let read_only = flags & !(O_ACCMODE | O_CREAT);
    if flags & (O_DIRECTORY | O_PATH) != 0 {
        return Fd::open_at(directory, path, read_only);
    }
    let located = match Fd::open_at(directory, path, O_PATH) {
        Err(Errno::NOENT) if flags & O_CREAT != 0 => return Fd::memory_file(),
        located => located?,
    };
    match located.raw().kind()? {
        // A device may be a GPU, and what the scout read from a named pipe would be lost to the job.
        Kind::Other if !HARMLESS_DEVICES.contains(&path.to_bytes()) => Err(Errno::ACCES),
        Kind::File if flags & O_ACCMODE == O_RDWR => descriptors::open_copy_on_write(located),
        _ => Fd::open_at(directory, path, read_only),
    }
}

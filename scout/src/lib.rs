//! The native part of the scout. The `foreread` binary carries it as a shared library, and
//! `python/foreread/_scout/native.py` calls it. `docs/scout.md` says what the scout does.
//!
//! `job` runs in the training process, and forks. `sandbox` cuts the copy off and traps its system calls.
//! `data` serves the copy's reads and page faults, and notes what they touch.

#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod allocator;
mod data;
mod job;
mod mappings;
mod recent;
mod sandbox;
mod spin;
mod sys;

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicU32;

use data::files::FileId;
use data::touches::{Listener, Touch};

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator::new();

#[repr(C)]
pub struct Launch {
    /// The mount points, one to a line.
    mounts: *const c_char,
    /// The start of the one mapping that the scout goes on sharing with the job.
    shared_address: usize,
    /// The most memory that the two may come to hold twice.
    room_bytes: u64,
    /// Runs in the scout once it is confined.
    after_fork: extern "C" fn(),
    /// Set to the memory that the two may come to hold twice.
    inherited_bytes: u64,
    /// Set in the job, so that an exception which is raised as the call returns cannot lose it.
    pid: i32,
}

/// Returns the scout's pid in the job and 0 in the scout. `-ENOMEM` says that memory has no room, and
/// `-EBUSY` that a fork could corrupt RDMA transfers.
///
/// # Safety
/// `launch.mounts` is a C string. No other thread calls this library or forks meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scout_fork(launch: &mut Launch) -> i32 {
    // SAFETY: the caller vouches for it.
    let mounts = unsafe { CStr::from_ptr(launch.mounts) }.to_bytes();
    let forked = job::Survey::take().and_then(|survey| {
        launch.inherited_bytes = survey.inherited_bytes;
        job::fork(survey, launch.room_bytes)
    });
    match forked {
        Ok(job::Side::Job { scout }) => launch.pid = scout,
        Ok(job::Side::Scout(inheritance)) => {
            sandbox::enter(inheritance, mounts, launch.shared_address);
            (launch.after_fork)();
            launch.pid = 0;
        }
        Err(error) => return -error.0,
    }
    launch.pid
}

/// From now on `judge` decides each system call that names a path.
#[unsafe(no_mangle)]
pub extern "C" fn scout_set_judge(judge: sandbox::paths::Judge) {
    sandbox::paths::set_judge(judge);
}

/// Begins a call of the dataset. It waits for cold bytes in the first `patience` places that it reads.
#[unsafe(no_mangle)]
pub extern "C" fn scout_begin_call(patience: u32) {
    data::touches::begin_call(patience);
}

/// Ends the call, and returns how many of its touches were stored in `touches`.
///
/// # Safety
/// `touches` has room for `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scout_end_call(touches: *mut Touch, capacity: usize) -> usize {
    data::pager::end_call();
    // SAFETY: the caller vouches for it.
    data::touches::end_call(unsafe { std::slice::from_raw_parts_mut(touches, capacity) })
}

/// From now on `interrupt` is called at each cold read. The word at `cold_place` is kept set to the number of the
/// place in which the call first went without bytes, or to 0, so that it outlasts a crash.
///
/// # Safety
/// A signal handler may call `interrupt`, and the word stays valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scout_report_cold_reads(interrupt: extern "C" fn(), cold_place: *mut u32) {
    // SAFETY: the caller vouches for it.
    let cold_place = unsafe { AtomicU32::from_ptr(cold_place) };
    data::touches::set_listener(Listener { interrupt, cold_place });
}

/// The rest of the call gets no cold bytes, and is not noted: it goes on from bytes that were not the file's.
#[unsafe(no_mangle)]
pub extern "C" fn scout_cut_call() {
    data::touches::cut_call();
}

/// Lets later calls read these bytes.
#[unsafe(no_mangle)]
pub extern "C" fn scout_mark_arrived(file: FileId, offset: u64, len: u64) {
    data::touches::mark_arrived(file, offset..offset.saturating_add(len));
}

/// Stores the path of `file`, and returns its length. That is 0 if the file is forgotten.
///
/// # Safety
/// `buffer` has room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scout_path_of(file: FileId, buffer: *mut u8, capacity: usize) -> usize {
    let Some(path) = data::files::path_of(file) else { return 0 };
    let len = path.as_bytes().len().min(capacity);
    // SAFETY: `len` is within both.
    unsafe { std::ptr::copy_nonoverlapping(path.as_ptr().cast(), buffer, len) };
    len
}

/// An empty file in memory. Some builds of Python, such as conda's, lack `os.memfd_create`.
#[unsafe(no_mangle)]
pub extern "C" fn scout_memory_file() -> i32 {
    sys::Fd::memory_file().map_or_else(|error| -error.0, sys::Fd::into_raw)
}

//! Takes over a mount, and says to the kernel what is no answer to a request.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use fuser::{InitFlags, Session, SessionACL};

use crate::dispatch::Dispatch;
use crate::drain::Drain;
use crate::ledger::{Ledger, Lost};
use crate::notices::Notices;
use crate::round_trips::RoundTrips;
use crate::runner::Runner;
use crate::spare::SpareThread;
use crate::{Connection, Errno, FileSystem, Ino, replay};

// From linux/fuse.h.
const INIT: u32 = 26;
const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_INVAL_ENTRY: i32 = 3;
const NOTIFY_STORE: i32 = 4;
const NOTIFY_RESEND: i32 = 7;
const EXPIRE_ONLY: u32 = 1;
/// An offset and a length of 0.
const ALL_PAGES: [u8; 16] = [0; 16];
/// An older Linux leaves its own old memory in the rest of a page that is stored in part, where a mapping can read it.
const CLEARS_STORED_PAGES: [u32; 2] = [6, 11];
/// In a request's id, it names that request's interrupt. An answer to that leaves the request as it is.
pub(crate) const INTERRUPT: u64 = 1;
/// From this Linux on, such an answer tells whether the request is unanswered, and whether it was interrupted.
const TELLS_OF_REQUESTS: [u32; 2] = [5, 1];
const PROTOCOL: (u32, u32) = (7, 36);
const BACKING_CLOSE: rustix::ioctl::Opcode = rustix::ioctl::opcode::write::<u32>(229, 2);
/// How many ids back a kernel that cannot resend is searched for unanswered requests.
const LOST_REQUEST_REACH: usize = 1 << 19;

/// A file that the kernel reads by itself. It outlives the server, until it is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackingId(pub u32);

pub struct Kernel {
    device: OwnedFd,
    /// `None` where a thread may not have a descriptor table of its own.
    notices: Option<Notices>,
    pub(crate) features: InitFlags,
    pub(crate) drain: Drain,
    pub(crate) round_trips: RoundTrips,
    stores_last_pages: bool,
}

fn header(code: i32, request: u64, body: &[&[u8]]) -> Vec<u8> {
    let len = 16 + body.iter().map(|part| part.len() as u32).sum::<u32>();
    [&len.to_ne_bytes()[..], &code.to_ne_bytes(), &request.to_ne_bytes()].concat()
}

fn store_header(ino: Ino, offset: u64, bytes: &[u8]) -> Vec<u8> {
    let len = bytes.len() as u32;
    [&ino.to_ne_bytes()[..], &offset.to_ne_bytes(), &len.to_ne_bytes(), &[0; 4]].concat()
}

/// A request for fuser that does not come from the kernel.
pub(crate) fn own_request(code: u32, body: &[u32]) -> Vec<u8> {
    // The third word is the request's id.
    let mut header = [0u32; 10];
    let length = size_of_val(&header) + size_of_val(body);
    header[..3].copy_from_slice(&[length as u32, code, 2]);
    header.iter().chain(body).flat_map(|word| word.to_ne_bytes()).collect()
}

/// Whether the running kernel is older than this major and minor version.
pub fn is_linux_before(version: [u32; 2]) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).lt(version)
}

/// Makes the descriptor `slot` refer to what `target` does.
pub(crate) fn redirect(slot: BorrowedFd, target: BorrowedFd) -> io::Result<()> {
    // SAFETY: both descriptors are open, and `slot` stays open and owned by its owner.
    match unsafe { libc::dup3(target.as_raw_fd(), slot.as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

impl Kernel {
    /// Call it before the process opens files whose close could wait.
    pub fn new(Connection { device, features }: Connection) -> Kernel {
        let notices = Notices::start(&device).ok();
        Kernel {
            device,
            notices,
            features: InitFlags::from_bits_retain(features),
            drain: Drain::default(),
            round_trips: RoundTrips::default(),
            stores_last_pages: !is_linux_before(CLEARS_STORED_PAGES),
        }
    }

    /// How many requests may use a local disk without [`crate::Call::may_wait`], and leave a thread for the rest.
    pub fn readers() -> usize {
        std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 16)
    }

    /// One more is the spare thread, and another answers while the rest wait for a stuck cache disk.
    fn threads() -> usize {
        Kernel::readers() + 2
    }

    /// How long callers have slept in requests, apart from waits for the source. It is scaled from samples, if any.
    pub fn call_wait(&self) -> Option<Duration> {
        self.round_trips.total()
    }

    /// Stops taking requests for good, and returns whether those that were taken have all been answered. Another
    /// process must make requests meanwhile.
    pub fn drain(&self, limit: Duration) -> bool {
        self.drain.run(Kernel::threads(), limit)
    }

    /// Serves until the mount is gone. With `resumed`, it first recovers what a dead server had read. Every server of
    /// a mount must get the same `ledger`, a file in memory that is empty at first.
    pub fn serve<F: FileSystem>(self: &Arc<Self>, fs: Arc<F>, ledger: File, resumed: bool) -> io::Result<()> {
        let can_resend = self.features.contains(InitFlags::FUSE_HAS_RESEND);
        let (ledger, lost) = if can_resend { None } else { self.open_ledger(ledger) }.unzip();
        let lost = lost.unwrap_or_default();
        let recovered = (resumed && !can_resend).then(|| lost.keys().copied().collect());
        let (spare, signs) = SpareThread::new();
        let runner = Arc::new(Runner::new(fs, self.clone(), spare.clone(), ledger, recovered));

        let (session, _) = self.session(Dispatch::new(runner.clone()), Kernel::threads())?;
        redirect(session.as_fd(), self.device.as_fd())?;
        if resumed && can_resend {
            self.send(NOTIFY_RESEND, 0, &[])?;
        }
        for (id, request) in lost {
            let (kernel, runner) = (self.clone(), runner.clone());
            let answer = move || replay::answer(&kernel, runner, id, request).map_err(|_| kernel.fail(id));
            if std::thread::Builder::new().name("replay".into()).spawn(answer).is_err() {
                self.fail(id);
            }
        }
        let ending = spare.clone();
        std::thread::Builder::new().spawn(move || ending.session_ended(session.run()))?;
        spare.await_end(signs, self.device.as_fd())
    }

    fn open_ledger(&self, file: File) -> Option<(Arc<Ledger>, Lost)> {
        if is_linux_before(TELLS_OF_REQUESTS) {
            return None;
        }
        let is_unanswered = |request| self.send(0, request | INTERRUPT, &[]).is_ok();
        let warn =
            |error: &io::Error| tracing::warn!("calls in flight will fail if the server is killed: {error}");
        Ledger::open(file, is_unanswered).inspect_err(warn).ok()
    }

    /// Whether the caller of an unanswered request has got a signal.
    pub(crate) fn is_interrupted(&self, request: u64) -> bool {
        self.send(-Errno::AGAIN.raw_os_error(), request | INTERRUPT, &[]).is_ok()
    }

    /// The kernel has had its handshake, but fuser insists on one. So a session begins on a socket. Also returns that
    /// socket's other end, which holds the answer to the handshake.
    pub(crate) fn session<F: FileSystem>(
        &self,
        dispatch: Dispatch<F>,
        threads: usize,
    ) -> io::Result<(Session<Dispatch<F>>, UnixStream)> {
        let mut config = fuser::Config::default();
        config.n_threads = Some(threads);
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(&self.init_request())?;
        Ok((Session::from_fd(dispatch, theirs.into(), SessionACL::All, config)?, ours))
    }

    fn init_request(&self) -> Vec<u8> {
        let flags = (self.features | InitFlags::FUSE_INIT_EXT).bits();
        let mut body = [0u32; 16];
        body[..5].copy_from_slice(&[PROTOCOL.0, PROTOCOL.1, 128 << 10, flags as u32, (flags >> 32) as u32]);
        own_request(INIT, &body)
    }

    fn send(&self, code: i32, request: u64, body: &[&[u8]]) -> rustix::io::Result<()> {
        let header = header(code, request, body);
        let parts: Vec<IoSlice> = [&[&header[..]], body].concat().into_iter().map(IoSlice::new).collect();
        rustix::io::writev(&self.device, &parts).map(drop)
    }

    pub(crate) fn write(&self, message: &[u8]) -> rustix::io::Result<()> {
        rustix::io::write(&self.device, message).map(drop)
    }

    /// Sends a notice that needs a lock which an unanswered request may hold.
    fn send_blocking(&self, code: i32, body: &[&[u8]]) {
        match &self.notices {
            Some(notices) => notices.send([&[&header(code, 0, body)[..]], body].concat().concat()),
            None => _ = self.send(code, 0, body),
        }
    }

    /// Before Linux 6.9, a request that a dead server had read and the ledger lacks would hang for ever. Its id lies
    /// below that of the first new request.
    pub(crate) fn fail_requests_before(&self, first: u64, recovered: &HashSet<u64>) {
        // From Linux 4.20 an odd id is an interrupt's, and the kernel ignores this answer to it.
        let requests = (1..first).rev().take(LOST_REQUEST_REACH);
        requests.filter(|request| !recovered.contains(request)).for_each(|request| self.fail(request));
    }

    /// ESTALE makes the kernel repeat a call that names a path.
    fn fail(&self, request: u64) {
        let _ = self.send(-Errno::STALE.raw_os_error(), request, &[]);
    }

    pub fn offers_passthrough(&self) -> bool {
        self.features.contains(InitFlags::FUSE_PASSTHROUGH)
    }

    /// Whether a handle with [`crate::Route::Direct`] can be mapped shared, as from Linux 6.6.
    pub fn maps_direct_handles(&self) -> bool {
        self.features.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP)
    }

    pub fn open_backing(&self, file: impl AsFd) -> io::Result<BackingId> {
        fuser::BackingId::create_raw(&self.device, file).map(BackingId)
    }

    pub fn close_backing(&self, id: BackingId) {
        // SAFETY: this ioctl reads one `u32`, as its opcode says.
        let _ = unsafe {
            rustix::ioctl::ioctl(&self.device, rustix::ioctl::Setter::<BACKING_CLOSE, u32>::new(id.0))
        };
    }

    /// Makes the kernel ask for the attributes again. It is safe within an operation.
    pub fn forget_attrs(&self, ino: Ino) {
        let no_pages = [(-1i64).to_ne_bytes(), 0i64.to_ne_bytes()].concat();
        let _ = self.send(NOTIFY_INVAL_INODE, 0, &[&ino.to_ne_bytes(), &no_pages]);
    }

    /// Also drops the inode's pages. It first writes those that are dirty, and waits for reads in flight.
    pub fn forget_pages(&self, ino: Ino) {
        self.send_blocking(NOTIFY_INVAL_INODE, &[&ino.to_ne_bytes(), &ALL_PAGES]);
    }

    /// Puts bytes in the inode's page cache, from the start of a page. It waits for reads of those pages that are in flight.
    pub fn store_pages(&self, ino: Ino, offset: u64, bytes: &[u8]) {
        let part_of_a_page =
            if self.stores_last_pages { 0 } else { bytes.len() % rustix::param::page_size() };
        let bytes = &bytes[..bytes.len() - part_of_a_page];
        self.send_blocking(NOTIFY_STORE, &[&store_header(ino, offset, bytes), bytes]);
    }

    pub fn offers_preloading(&self) -> bool {
        self.stores_last_pages
    }

    /// Puts a whole file in its page cache, and returns whether that worked. It is quicker than `store_pages`, but no
    /// read of the inode may be in flight.
    pub fn preload(&self, ino: Ino, bytes: &[u8]) -> bool {
        self.offers_preloading() && self.send(NOTIFY_STORE, 0, &[&store_header(ino, 0, bytes), bytes]).is_ok()
    }

    /// As `forget_pages`, on the same terms as `preload`.
    pub fn unload(&self, ino: Ino) {
        let _ = self.send(NOTIFY_INVAL_INODE, 0, &[&ino.to_ne_bytes(), &ALL_PAGES]);
    }

    /// Makes the kernel look the name up again. It takes the directory's lock, so an operation must never
    /// wait for it.
    pub fn forget_name(&self, dir: Ino, name: &[u8]) {
        let flags = if self.features.contains(InitFlags::FUSE_HAS_EXPIRE_ONLY) { EXPIRE_ONLY } else { 0 };
        let len = name.len() as u32;
        let body = [&dir.to_ne_bytes()[..], &len.to_ne_bytes(), &flags.to_ne_bytes(), name, &[0]];
        self.send_blocking(NOTIFY_INVAL_ENTRY, &body);
    }
}

//! Runs an operation at once where that needs no wait, and otherwise on the pool.

use std::sync::{Arc, Once};

use fuser::{Request, RequestId};
use parking_lot::Mutex;

use crate::interrupts::Interrupts;
use crate::{Call, Errno, Error, FileSystem, Kernel, Pool, Result};

/// One for each caller that waits for the source. Further callers queue.
const MAX_WAITING_THREADS: usize = 1024;
/// Marks the id of a request that the kernel sends a second time.
const RESENT: u64 = 1 << 63;

pub(crate) trait Answer: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! answers {
    ($($reply:ident)*) => {$(
        impl Answer for fuser::$reply {
            fn fail(self, errno: Errno) {
                // ENOSYS would turn the operation off for the whole mount.
                let errno = if errno == Errno::NOSYS { Errno::NOTSUP } else { errno };
                self.error(fuser::Errno::from_i32(errno.raw_os_error()));
            }
        }
    )*};
}
answers!(ReplyAttr ReplyCreate ReplyData ReplyDirectory ReplyDirectoryPlus ReplyEmpty);
answers!(ReplyEntry ReplyIoctl ReplyOpen ReplyStatfs ReplyWrite ReplyXattr);

pub(crate) struct Runner<F> {
    fs: Arc<F>,
    kernel: Arc<Kernel>,
    pool: Pool,
    interrupts: Arc<Interrupts>,
    lost_requests_failed: Once,
}

impl<F: FileSystem> Runner<F> {
    pub fn new(fs: Arc<F>, kernel: Arc<Kernel>, has_lost_requests: bool) -> Self {
        let lost_requests_failed = Once::new();
        if !has_lost_requests {
            lost_requests_failed.call_once(|| ());
        }
        let pool = Pool::new("demand", MAX_WAITING_THREADS);
        Runner { fs, kernel, pool, interrupts: Arc::default(), lost_requests_failed }
    }

    pub fn interrupt(&self, request: RequestId) -> bool {
        self.interrupts.interrupt(request.0 & !RESENT)
    }

    pub fn run<R: Answer, T>(
        &self,
        req: &Request,
        reply: R,
        work: impl Fn(&F, &Call) -> Result<T> + Send + 'static,
        send: impl FnOnce(R, &Call, T) + Send + 'static,
    ) {
        self.start(req, reply, false, work, send);
    }

    /// As `run`, for a wait that any signal may end.
    pub fn run_interruptibly<R: Answer, T>(
        &self,
        req: &Request,
        reply: R,
        work: impl Fn(&F, &Call) -> Result<T> + Send + 'static,
        send: impl FnOnce(R, &Call, T) + Send + 'static,
    ) {
        self.start(req, reply, true, work, send);
    }

    fn start<R: Answer, T>(
        &self,
        req: &Request,
        reply: R,
        any_signal_ends_it: bool,
        work: impl Fn(&F, &Call) -> Result<T> + Send + 'static,
        send: impl FnOnce(R, &Call, T) + Send + 'static,
    ) {
        let mut call = Call {
            id: req.request_id().0 & !RESENT,
            uid: req.uid().unwrap_or(u32::MAX),
            gid: req.gid().unwrap_or(u32::MAX),
            thread: req.pid(),
            resent: req.request_id().0 & RESENT != 0,
            can_wait: false,
        };
        self.lost_requests_failed.call_once(|| self.kernel.fail_requests_before(call.id));
        match work(&self.fs, &call) {
            Ok(value) => return send(reply, &call, value),
            Err(Error::Os(errno)) => return reply.fail(errno),
            Err(Error::WouldWait) => call.can_wait = true,
        }

        let reply = Arc::new(Mutex::new(Some(reply)));
        let aborted = reply.clone();
        let abort = move || aborted.lock().take().into_iter().for_each(|reply| reply.fail(Errno::INTR));
        self.interrupts.begin(call.id, call.thread, any_signal_ends_it, Box::new(abort));
        let (fs, interrupts) = (self.fs.clone(), self.interrupts.clone());
        let queued = self.pool.spawn(move || {
            let mut result = Err(Error::WouldWait);
            while matches!(result, Err(Error::WouldWait)) && interrupts.is_waiting(call.id) {
                result = work(&fs, &call);
            }
            interrupts.end(call.id);
            let reply = reply.lock().take();
            match (reply, result) {
                (Some(reply), Ok(value)) => send(reply, &call, value),
                (Some(reply), Err(Error::Os(errno))) => reply.fail(errno),
                (Some(reply), Err(Error::WouldWait)) => reply.fail(Errno::INTR),
                // If this was an open, the kernel will never release it.
                (None, _) => drop(fs.release(&call, call.id)),
            }
        });
        if !queued {
            // The reply is dropped with it, which answers EIO.
            self.interrupts.end(call.id);
        }
    }
}

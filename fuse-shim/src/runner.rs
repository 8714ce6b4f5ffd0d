//! Runs an operation at once where that needs no wait, and otherwise where a wait holds up no hit.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use fuser::{Request, RequestId};
use parking_lot::Mutex;
use tracing::{Span, debug_span};

use crate::interrupts::{Interrupts, Wait};
use crate::ledger::Ledger;
use crate::operation::Operation;
use crate::read_buffer::ReadBuffer;
use crate::replies::Answer;
use crate::spare::SpareThread;
use crate::{Call, Errno, Error, FileSystem, Kernel, Pool, Result, latency};

/// One for each caller that waits for the source. Further callers queue.
pub(crate) const MAX_WAITING_THREADS: usize = 1024;
/// Time enough for each thread that has read a request to say which.
const FIRST_REQUESTS_TIME: Duration = Duration::from_millis(100);
/// Marks the id of a request that the kernel sends a second time.
pub(crate) const RESENT: u64 = 1 << 63;

thread_local! {
    static IS_NEW_THREAD: Cell<bool> = const { Cell::new(true) };
}

pub(crate) struct Runner<F> {
    fs: Arc<F>,
    kernel: Arc<Kernel>,
    pool: Pool,
    /// Apart, so that a lock's holder never queues behind those who wait for it.
    lock_pool: Pool,
    spare_thread: Arc<SpareThread>,
    interrupts: Arc<Interrupts>,
    /// Absent where the kernel can send a request again.
    ledger: Option<Arc<Ledger>>,
    /// The dead server's requests that were in the ledger. Absent if no others can be lost.
    recovered: Option<HashSet<u64>>,
    lost_requests_failed: Once,
    first_request: AtomicU64,
}

impl<F: FileSystem> Runner<F> {
    pub fn new(
        fs: Arc<F>,
        kernel: Arc<Kernel>,
        spare_thread: Arc<SpareThread>,
        ledger: Option<Arc<Ledger>>,
        recovered: Option<HashSet<u64>>,
    ) -> Self {
        Runner {
            fs,
            kernel,
            pool: Pool::new("demand", MAX_WAITING_THREADS),
            lock_pool: Pool::new("lock", MAX_WAITING_THREADS),
            spare_thread,
            interrupts: Arc::default(),
            ledger,
            recovered,
            lost_requests_failed: Once::new(),
            first_request: u64::MAX.into(),
        }
    }

    /// The requests that a dead server had read lie before the first that any of our threads has.
    fn fail_lost_requests(&self, request: u64) {
        if let Some(recovered) = &self.recovered
            && !self.lost_requests_failed.is_completed()
        {
            self.first_request.fetch_min(request, SeqCst);
            self.lost_requests_failed.call_once(|| {
                std::thread::sleep(FIRST_REQUESTS_TIME);
                self.kernel.fail_requests_before(self.first_request.load(SeqCst), recovered);
            });
        }
    }

    pub fn interrupt(&self, request: RequestId) -> bool {
        self.interrupts.interrupt(request.0 & !RESENT)
    }

    /// Answers a request that the file system need not hear of.
    pub fn refuse(&self, req: &Request, reply: impl Answer, errno: Errno) {
        self.kernel.round_trips.note_request(req.pid());
        reply.fail(errno);
    }

    pub fn run<R: Answer, T>(
        &self,
        operation: Operation,
        req: &Request,
        reply: R,
        work: impl Fn(&F, &Call) -> Result<T> + Send + 'static,
        send: impl FnOnce(R, &Call, T) + Send + 'static,
    ) {
        let _reading = self.kernel.drain.reading();
        let task = self.begin(operation, req);
        let result = task.span.in_scope(|| work(&self.fs, &task.call));
        if !matches!(result, Err(Error::WouldWait)) {
            return task.finish(reply, result, send);
        }
        let id = task.call.id;
        let ledger = self.ledger.as_ref().filter(|_| !task.call.resent);
        let kept = ledger.and_then(|ledger| ledger.keep(req));
        let pending = self.make_pending(task, reply);
        let complete = move || {
            pending.complete(work, send);
            drop(kept);
        };
        let pool = if operation.wait() == Wait::Lock { &self.lock_pool } else { &self.pool };
        if !pool.spawn(complete) {
            // The reply is dropped with it, which answers EIO.
            tracing::warn!("a request failed, as too many wait for the source; check the NAS");
            self.interrupts.end(id);
        }
    }

    /// As `run`, for a change that takes the request's data. One at a time runs on the thread that read it,
    /// which spares a copy of the data. There is a thread to spare for that.
    pub fn run_on_data<R: Answer, T>(
        &self,
        operation: Operation,
        req: &Request,
        reply: R,
        data: &[u8],
        work: impl Fn(&F, &Call, &[u8]) -> Result<T> + Send + 'static,
        send: impl FnOnce(R, &Call, T) + Send + 'static,
    ) {
        let _reading = self.kernel.drain.reading();
        if let Some(_turn) = self.spare_thread.try_take() {
            let pending = self.make_pending(self.begin(operation, req), reply);
            return pending.complete(|fs, call| work(fs, call, data), send);
        }
        let data = data.to_vec();
        self.run(operation, req, reply, move |fs, call| work(fs, call, &data), send);
    }

    fn begin(&self, operation: Operation, req: &Request) -> Task {
        let call = Call {
            id: req.request_id().0 & !RESENT,
            uid: req.uid().unwrap_or(u32::MAX),
            gid: req.gid().unwrap_or(u32::MAX),
            thread: req.pid(),
            resent: req.request_id().0 & RESENT != 0,
            can_wait: false,
        };
        if !call.resent && IS_NEW_THREAD.replace(false) {
            self.ledger.iter().for_each(|ledger| ledger.follow_thread(req));
            ReadBuffer::of(req).iter().for_each(ReadBuffer::populate);
            self.fail_lost_requests(call.id);
        }
        if operation.is_awaited_by_job() {
            self.kernel.round_trips.note_request(call.thread);
        }
        let span = debug_span!("request", operation = operation.name(), call.id, call.thread, call.uid);
        Task { operation, call, span, began: Instant::now() }
    }

    fn make_pending<R: Answer>(&self, mut task: Task, reply: R) -> Pending<F, R> {
        let reply = Arc::new(Mutex::new(Some(reply)));
        let (aborted, wait) = (reply.clone(), task.operation.wait());
        let abort =
            move || aborted.lock().take().into_iter().for_each(|reply| reply.fail(wait.early_answer()));
        self.interrupts.begin(task.call.id, task.call.thread, wait, Box::new(abort));
        task.call.can_wait = true;
        Pending {
            fs: self.fs.clone(),
            kernel: self.kernel.clone(),
            interrupts: self.interrupts.clone(),
            task,
            reply,
            // A lock may be held for hours, and the next server takes the wait over.
            _unanswered: (wait != Wait::Lock).then(|| self.kernel.drain.unanswered()),
        }
    }
}

/// A request, from its arrival to its reply.
struct Task {
    operation: Operation,
    call: Call,
    span: Span,
    began: Instant,
}

impl Task {
    fn finish<R: Answer, T>(self, reply: R, result: Result<T>, send: impl FnOnce(R, &Call, T)) {
        let error = result.as_ref().err().copied();
        match result {
            Ok(value) => send(reply, &self.call, value),
            // To the kernel, ENOSYS turns an operation off for the whole mount. Only for locks is it just an error.
            Err(Error::Os(Errno::NOSYS)) if !self.operation.is_lock() => reply.fail(Errno::NOTSUP),
            Err(Error::Os(errno)) => reply.fail(errno),
            Err(Error::WouldWait) => reply.fail(Errno::INTR),
        }
        let took = self.began.elapsed();
        latency::record(self.operation, took);
        tracing::trace!(parent: &self.span, ?error, ?took, waited = self.call.can_wait, "answered");
    }
}

/// A call that waits, and whose reply an interrupt may take.
struct Pending<F, R> {
    fs: Arc<F>,
    kernel: Arc<Kernel>,
    interrupts: Arc<Interrupts>,
    task: Task,
    reply: Arc<Mutex<Option<R>>>,
    _unanswered: Option<Arc<()>>,
}

impl<F: FileSystem, R: Answer> Pending<F, R> {
    fn complete<T>(self, work: impl Fn(&F, &Call) -> Result<T>, send: impl FnOnce(R, &Call, T)) {
        let Pending { fs, kernel, interrupts, task, reply, _unanswered } = self;
        let mut result = Err(Error::WouldWait);
        while matches!(result, Err(Error::WouldWait)) && interrupts.goes_on(task.call.id) {
            result = task.span.in_scope(|| work(&fs, &task.call));
        }
        interrupts.end(task.call.id);
        kernel.round_trips.leave_out_wait(task.call.thread);
        let reply = reply.lock().take();
        match reply {
            Some(reply) => task.finish(reply, result, send),
            // If this was an open, the kernel will never release it.
            None => drop(fs.release(&task.call, task.call.id)),
        }
    }
}

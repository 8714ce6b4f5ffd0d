//! Looks after the open files that are read without a request: those that are passed through, and those that are mapped.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreread_fuse_shim::Pool;

use super::{Coherence, Mirrors};
use crate::fetch::AccessTimes;
use crate::handles::{Handles, Inode};
use crate::source::Freshness;

/// As long as NFS keeps a file's attributes at the least.
const INTERVAL: Duration = Duration::from_secs(3);

pub struct Sweep {
    coherence: Arc<Coherence>,
    handles: Arc<Handles>,
    mirrors: Arc<Mirrors>,
    access_times: Arc<AccessTimes>,
    is_running: AtomicBool,
    thread: Pool,
}

impl Sweep {
    pub fn new(
        coherence: Arc<Coherence>,
        handles: Arc<Handles>,
        mirrors: Arc<Mirrors>,
        access_times: Arc<AccessTimes>,
    ) -> Sweep {
        Sweep {
            coherence,
            handles,
            mirrors,
            access_times,
            is_running: false.into(),
            thread: Pool::new("sweep", 1),
        }
    }

    /// Call it after each open. The sweeps go on until no file is open.
    pub fn start(self: &Arc<Self>) {
        if !self.is_running.load(SeqCst) && !self.is_running.swap(true, SeqCst) {
            let sweep = Arc::downgrade(self);
            self.thread.spawn(move || Sweep::run(&sweep));
        }
    }

    fn run(sweep: &Weak<Sweep>) {
        std::thread::sleep(INTERVAL);
        let Some(sweep) = sweep.upgrade() else { return };
        for inode in sweep.handles.all_inodes().iter().map(Arc::downgrade).collect::<Vec<_>>() {
            inode.upgrade().inspect(|inode| sweep.visit(inode));
        }
        sweep.mirrors.prune(None);
        sweep.is_running.store(false, SeqCst);
        if sweep.handles.count() > 0 || !sweep.mirrors.is_empty() {
            sweep.start();
        }
    }

    fn visit(&self, inode: &Arc<Inode>) {
        let Some(actor) = inode.handles().first().map(|handle| handle.actor().ahead()) else { return };
        let is_read_unseen = inode.passed_copy().is_some() || inode.has_pages();
        if is_read_unseen && !inode.has_writer() && !self.coherence.is_trusted(inode) {
            self.coherence.revalidate(&actor, inode, Freshness::AsShown);
        }
        if let Some(content) = inode.content() {
            self.access_times.note_use(&actor, &content, &inode.attr());
        }
    }
}

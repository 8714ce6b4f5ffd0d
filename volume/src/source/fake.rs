//! A source for tests. It is a real directory, and a script says what happens just before a call: another
//! machine's change, a stall, or an error.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use bytes::Bytes;
use foreread_fuse_shim::{Attr, FileType};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::{Change, Freshness, Posix, ReadMode, Source, SourceFile};
use crate::version::Version;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// An open that is more than a lookup.
    Open,
    Stat,
    Read,
    List,
    Change,
}

/// The call that it waits for, what happens first, and whether the call then goes ahead.
type Scene = (Op, Box<dyn FnOnce() + Send>, Result<()>);

pub struct Fake {
    real: Arc<Posix>,
    script: Mutex<Vec<Scene>>,
    calls: [AtomicUsize; 5],
    /// What is added to each inode number, and what stands in for them in a later mount.
    numbering: Mutex<(u64, Option<u64>)>,
}

/// A call that is held up until this is dropped.
pub struct Stall {
    reached: Receiver<()>,
    _resume: SyncSender<()>,
}

impl Stall {
    pub fn await_call(&self) {
        self.reached.recv_timeout(Duration::from_secs(60)).expect("the call never came");
    }
}

impl Fake {
    pub fn new(real: Arc<Posix>) -> Fake {
        Fake { real, script: Mutex::default(), calls: Default::default(), numbering: Mutex::default() }
    }

    pub fn renumber(&self, offset: u64, stand_in: Option<u64>) {
        *self.numbering.lock() = (offset, stand_in);
    }

    pub fn before_next(&self, op: Op, scene: impl FnOnce() + Send + 'static) {
        self.script.lock().push((op, Box::new(scene), Ok(())));
    }

    pub fn fail_next(&self, op: Op, errno: Errno) {
        self.script.lock().push((op, Box::new(|| ()), Err(errno)));
    }

    pub fn stall_next(&self, op: Op) -> Stall {
        let ((reach, reached), (_resume, resumed)) = (sync_channel(1), sync_channel::<()>(0));
        self.before_next(op, move || _ = (reach.send(()), resumed.recv()));
        Stall { reached, _resume }
    }

    pub fn calls(&self, op: Op) -> usize {
        self.calls[op as usize].load(SeqCst)
    }

    fn play(&self, op: Op) -> Result<()> {
        self.calls[op as usize].fetch_add(1, SeqCst);
        let next = self.script.lock().extract_if(.., |(of, ..)| *of == op).next();
        next.map_or(Ok(()), |(_, scene, outcome)| {
            scene();
            outcome
        })
    }
}

impl Source for Fake {
    fn open(&self, path: &[u8], flags: OFlags) -> Result<SourceFile> {
        if !flags.contains(OFlags::PATH) {
            self.play(Op::Open)?;
        }
        self.real.open(path, flags)
    }

    fn stat(&self, fd: &SourceFile, freshness: Freshness) -> Result<Attr> {
        let attr = self.play(Op::Stat).and_then(|()| self.real.stat(fd, freshness))?;
        Ok(Attr { ino: attr.ino.wrapping_add(self.numbering.lock().0), ..attr })
    }

    fn read(&self, fd: &SourceFile, range: Range<u64>, mode: ReadMode) -> Result<Bytes> {
        self.play(Op::Read).and_then(|()| self.real.read(fd, range, mode))
    }

    fn list(&self, dir: &SourceFile, found: &mut dyn FnMut(&[u8], FileType) -> Result<()>) -> Result<()> {
        self.play(Op::List).and_then(|()| self.real.list(dir, found))
    }

    fn change(&self, fd: &SourceFile, change: Change) -> Result<usize> {
        self.play(Op::Change).and_then(|()| self.real.change(fd, change))
    }

    fn lasting_version(&self, version: Version) -> Option<Version> {
        Some(Version { ino: self.numbering.lock().1.unwrap_or(version.ino), ..version })
    }
}

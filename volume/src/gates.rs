//! Keeps a file's opens apart from the changes that the mount makes to its name or its stamps, so that an open
//! finds the file that it was sent for, and a change finds every handle. Each file has its own gate.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_predictor::FileId;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

const SHARDS: usize = 64;
/// The kernel follows a lookup with its open at once. This allows for busy cores.
const RESERVATION: Duration = Duration::from_millis(250);
/// A read in flight ends sooner than this, unless the source hangs.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(2);

/// A file has an entry only while someone holds a pass.
pub struct Gates([Arc<Shard>; SHARDS]);

#[derive(Default)]
struct Shard {
    gates: Mutex<HashMap<FileId, Gate>>,
    passed: Condvar,
}

#[derive(Default)]
struct Gate {
    passes: [u32; 5],
    reserved_until: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Role {
    Open,
    /// An open that the kernel is about to send.
    Reserved,
    /// A change that waits. Later opens queue behind it.
    Queued,
    Change,
    /// A descriptor on the source. It holds nothing up, but an unlink may wait for it.
    Descriptor,
}

#[must_use]
pub struct Pass(Arc<Shard>, FileId, Role);

impl Gate {
    fn has(&self, role: Role) -> bool {
        self.passes[role as usize] > 0
    }
}

impl Default for Gates {
    fn default() -> Self {
        Gates(std::array::from_fn(|_| Arc::default()))
    }
}

impl Gates {
    /// Waits, if it `may_wait`, until the gate `is_clear`.
    fn enter(
        &self,
        file: FileId,
        role: Role,
        may_wait: bool,
        is_clear: impl Fn(&mut Gate) -> bool,
    ) -> Option<Pass> {
        let shard = &self.0[file.index() % SHARDS];
        let mut gates = shard.gates.lock();
        loop {
            let gate = gates.entry(file).or_default();
            if is_clear(gate) {
                gate.passes[role as usize] += 1;
                return Some(Pass(shard.clone(), file, role));
            }
            match gate.reserved_until.filter(|&until| until > Instant::now()) {
                _ if !may_wait => return None,
                Some(until) => _ = shard.passed.wait_until(&mut gates, until),
                None => shard.passed.wait(&mut gates),
            }
        }
    }

    /// `None` if the open would have to wait and may not. A thread must not hold two such passes.
    pub fn open(&self, file: FileId, is_reserved: bool, may_wait: bool) -> Option<Pass> {
        self.enter(file, Role::Open, may_wait, |gate| {
            !gate.has(Role::Change) && (is_reserved || !gate.has(Role::Queued))
        })
    }

    /// Holds changes back for a moment, until an open that is known to be coming has come.
    pub fn reserve(&self, file: FileId) -> Option<Pass> {
        self.enter(file, Role::Reserved, true, |gate| {
            gate.reserved_until = Some(Instant::now() + RESERVATION);
            !gate.has(Role::Change)
        })
    }

    pub fn change(&self, file: FileId) -> Option<Pass> {
        let _queued = self.enter(file, Role::Queued, false, |_| true);
        self.enter(file, Role::Change, true, |gate| {
            let is_reserved = gate.has(Role::Reserved) && gate.reserved_until > Some(Instant::now());
            !gate.has(Role::Change) && !gate.has(Role::Open) && !is_reserved
        })
    }

    pub fn descriptor(&self, file: FileId) -> Pass {
        let shard = &self.0[file.index() % SHARDS];
        shard.gates.lock().entry(file).or_default().passes[Role::Descriptor as usize] += 1;
        Pass(shard.clone(), file, Role::Descriptor)
    }

    /// Waits until the mount no longer has the file open on the source.
    pub fn await_descriptors(&self, file: FileId) {
        let shard = &self.0[file.index() % SHARDS];
        let is_open =
            |gates: &mut HashMap<FileId, Gate>| gates.get(&file).is_some_and(|g| g.has(Role::Descriptor));
        shard.passed.wait_while_for(&mut shard.gates.lock(), is_open, DESCRIPTOR_PATIENCE);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut gates = self.0.gates.lock();
        if let Some(gate) = gates.get_mut(&self.1) {
            gate.passes[self.2 as usize] -= 1;
            if gate.passes == [0; 5] {
                gates.remove(&self.1);
            }
        }
        self.0.passed.notify_all();
    }
}

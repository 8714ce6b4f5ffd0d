//! Tells the kernel which of its names and attributes no longer hold.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Ino, Kernel, Pool};

use crate::handles::Handles;

/// A notice waits for any operation in its directory, and that may hang on the source.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Notices {
    kernel: Arc<Kernel>,
    handles: Arc<Handles>,
    sender: Pool,
}

impl Notices {
    pub fn new(kernel: Arc<Kernel>, handles: Arc<Handles>) -> Notices {
        Notices { kernel, handles, sender: Pool::new("notice", 1) }
    }

    /// A notice makes the kernel ignore the answer to a GETATTR in flight, and `SEEK_END` then finds the old end. So
    /// an open inode gets only one, and from then on no attributes to keep.
    pub fn forget_attrs(&self, ino: Ino) {
        if self.handles.inode(ino).is_none_or(|inode| inode.end_kernel_attr()) {
            self.kernel.forget_attrs(ino);
        }
    }

    pub fn forget_names_soon(&self, names: Vec<(Ino, Box<[u8]>)>) {
        if !names.is_empty() {
            let kernel = self.kernel.clone();
            self.sender.spawn(move || names.iter().for_each(|(dir, name)| kernel.forget_name(*dir, name)));
        }
    }

    /// Waits until the kernel knows of every stale name. No operation may call it.
    pub fn await_names(&self) {
        let (sent, all_sent) = std::sync::mpsc::sync_channel::<()>(0);
        self.sender.spawn(move || drop(sent));
        let _ = all_sent.recv_timeout(PATIENCE);
    }
}

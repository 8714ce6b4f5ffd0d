//! One of the threads that read requests may wait for the source. A session ends only once all its threads
//! have, so while that one waits, the end of the mount is looked for in another way.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) enum Sign {
    Taken,
    SessionEnded(io::Result<()>),
}

pub(crate) struct SpareThread {
    turn: Mutex<()>,
    signs: SyncSender<Sign>,
}

impl SpareThread {
    pub fn new() -> (Arc<SpareThread>, Receiver<Sign>) {
        let (signs, heard) = sync_channel(1);
        (Arc::new(SpareThread { turn: Mutex::new(()), signs }), heard)
    }

    pub fn try_take(&self) -> Option<MutexGuard<'_, ()>> {
        self.turn.try_lock().inspect(|_| _ = self.signs.try_send(Sign::Taken))
    }

    pub fn session_ended(&self, result: io::Result<()>) {
        let _ = self.signs.send(Sign::SessionEnded(result));
    }

    pub fn await_end(&self, signs: Receiver<Sign>, device: BorrowedFd) -> io::Result<()> {
        for sign in signs {
            if let Sign::SessionEnded(result) = sign {
                return result;
            }
            while self.turn.is_locked() {
                std::thread::sleep(WATCH_INTERVAL);
                // A poll that waited would be woken by every request.
                if poll(&mut [PollFd::new(&device, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

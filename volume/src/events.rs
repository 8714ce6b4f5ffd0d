//! The queue that carries news to the predictor, so that no request waits for its thinking.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use foreread_fuse_shim::{Call, Result};
use foreread_predictor::{
    Action, Answer, Arrival, Event, Extent, FileId, Outcome, PLAN_INTERVAL, Time, UserId,
};
use foreread_proto::trace::Record;
use parking_lot::{Condvar, Mutex};

use crate::clock::Clock;
use crate::lock_times::timed;
use crate::runs::Lineage;

/// Nothing may be dropped, so past this many messages their senders are held back.
const MAX_MESSAGES: usize = 1 << 16;
/// With room for this many, a sender seldom allocates under the lock.
const USUAL_BATCH: usize = 64;
/// A scout goes on after this long, whatever has become of its ranges.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(2);
const PLANNER_PATIENCE: Duration = Duration::from_secs(1);

/// A scout that waits for the urgent ranges of its order.
pub struct Waiter {
    pub user: UserId,
    pub order: u64,
    pub until: Time,
    pub answer: SyncSender<Arrival>,
}

/// Why a file is fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A reader has opened it, and a large file is kept only as far as it is read.
    Read,
    Prefetch,
    /// A user wants it on disk.
    Keep {
        pin: bool,
    },
}

pub enum Message {
    /// For the trace, and if it is an event for the predictor too.
    Record(Record),
    /// The store has new content, with this key, which waits to be given room.
    Admit(FileId, u64, Purpose),
    /// A reader's miss has brought this range of a large file. The answer says whether it has room on disk.
    AdmitRange(Extent, SyncSender<bool>),
    Dropped(FileId),
    Finished(Action, Outcome),
    /// The end of a slice of a search.
    Answer(Box<Answer>),
    Awaited(Waiter),
    /// The budgets may have changed.
    Wake,
}

pub struct Events {
    pub lineage: Lineage,
    clock: Clock,
    is_traced: bool,
    is_overfull: AtomicBool,
    queue: Mutex<Queue>,
    arrived: Condvar,
    answered: Condvar,
    drained: Condvar,
}

#[derive(Default)]
struct Queue {
    messages: Vec<(Time, Message)>,
    /// Something has come since the plan was last drawn up, whoever has read it.
    has_news: bool,
    /// A searcher is idle until the plan is drawn up again.
    has_answer: bool,
}

impl Events {
    pub fn new(clock: Clock, is_traced: bool) -> Events {
        let (is_overfull, queue, arrived, answered, drained) = Default::default();
        Events {
            lineage: Lineage::default(),
            clock,
            is_traced,
            is_overfull,
            queue,
            arrived,
            answered,
            drained,
        }
    }

    pub fn send(&self, message: Message) {
        let is_answer = matches!(message, Message::Answer(_));
        self.push(message);
        self.wake_planner();
        if is_answer {
            self.answered.notify_one();
        }
    }

    /// For a sender that holds a lock, and calls `wake_planner` once it has let go: a wake is a system call.
    pub fn push(&self, message: Message) {
        let (now, is_answer) = (self.clock.now(), matches!(message, Message::Answer(_)));
        let mut queue = timed("events", self.queue.lock());
        queue.messages.push((now, message));
        self.is_overfull.store(queue.messages.len() > MAX_MESSAGES, Relaxed);
        (queue.has_news, queue.has_answer) = (true, queue.has_answer | is_answer);
    }

    /// It costs nothing while the planner is awake.
    pub fn wake_planner(&self) {
        self.arrived.notify_one();
    }

    pub fn tell(&self, event: Event) {
        if let Event::Open { reader, .. } = event {
            self.lineage.note(reader.thread);
        }
        self.send(Message::Record(Record::Event(event)));
    }

    /// Sends a record that only the trace wants.
    pub fn trace(&self, record: Record) {
        if self.is_traced {
            self.send(Message::Record(record));
        }
    }

    pub fn await_arrival(&self, user: UserId, order: u64) -> Arrival {
        let (answer, answered) = sync_channel(1);
        self.send(Message::Awaited(Waiter {
            user,
            order,
            until: self.clock.now() + ARRIVAL_PATIENCE,
            answer,
        }));
        answered.recv_timeout(ARRIVAL_PATIENCE).unwrap_or(Arrival::Pending)
    }

    pub fn ask_room(&self, extent: Extent) -> bool {
        let (answer, answered) = sync_channel(1);
        self.send(Message::AdmitRange(extent, answer));
        answered.recv_timeout(PLANNER_PATIENCE).unwrap_or(false)
    }

    /// Holds back a request while the predictor is far behind.
    pub fn await_room(&self, call: &Call) -> Result<()> {
        if self.is_overfull.load(Relaxed) {
            call.may_wait()?;
            self.drained.wait_while(&mut self.queue.lock(), |queue| queue.messages.len() > MAX_MESSAGES);
        }
        Ok(())
    }

    pub fn take(&self) -> Vec<(Time, Message)> {
        let mut messages = Vec::with_capacity(USUAL_BATCH);
        std::mem::swap(&mut timed("events", self.queue.lock()).messages, &mut messages);
        self.is_overfull.store(false, Relaxed);
        self.drained.notify_all();
        messages
    }

    /// Lets news gather, unless a search waits for its next slice.
    pub fn gather(&self) {
        let mut queue = self.queue.lock();
        self.answered.wait_while_for(&mut queue, |queue| !queue.has_answer, PLAN_INTERVAL);
        queue.has_answer = false;
    }

    /// Waits for news, or until `deadline`. False if none came.
    pub fn await_news(&self, deadline: Option<Time>) -> bool {
        let mut queue = self.queue.lock();
        match deadline {
            _ if queue.has_news => {}
            Some(deadline) => {
                _ = self.arrived.wait_for(&mut queue, deadline.saturating_sub(self.clock.now()))
            }
            None => self.arrived.wait(&mut queue),
        }
        std::mem::take(&mut queue.has_news)
    }
}

//! Carries news to the predictor, so that no request waits for its thinking.

use foreread_predictor::{Action, Answer, Event, FileId, Outcome, Time};
use foreread_proto::trace::Record;
use parking_lot::{Condvar, Mutex};

use crate::volume::clock::Clock;

/// Nothing may be dropped, so past this many messages their senders are held back.
const MAX_MESSAGES: usize = 1 << 16;

pub enum Message {
    /// For the trace, and if it is an event for the predictor too.
    Record(Record),
    Dropped(FileId),
    Finished(Action, Outcome),
    /// The end of a slice of a search.
    Answer(Box<Answer>),
    /// The budgets may have changed.
    Wake,
}

pub struct Mailbox {
    clock: Clock,
    inbox: Mutex<Inbox>,
    bell: Condvar,
}

#[derive(Default)]
struct Inbox {
    messages: Vec<(Time, Message)>,
    /// Something has come since the plan was last drawn up, whoever has read it.
    has_news: bool,
}

impl Mailbox {
    pub fn new(clock: Clock) -> Mailbox {
        Mailbox { clock, inbox: Mutex::default(), bell: Condvar::new() }
    }

    pub fn send(&self, message: Message) {
        let mut inbox = self.inbox.lock();
        inbox.messages.push((self.clock.now(), message));
        if !std::mem::replace(&mut inbox.has_news, true) {
            drop(inbox);
            self.bell.notify_one();
        }
    }

    pub fn tell(&self, event: Event) {
        self.send(Message::Record(Record::Event(event)));
    }

    pub fn is_overfull(&self) -> bool {
        self.inbox.lock().messages.len() > MAX_MESSAGES
    }

    pub(super) fn take(&self) -> Vec<(Time, Message)> {
        std::mem::take(&mut self.inbox.lock().messages)
    }

    /// Waits for news, or until `deadline`. False if none came.
    pub(super) fn await_news(&self, deadline: Option<Time>) -> bool {
        let mut inbox = self.inbox.lock();
        match deadline {
            _ if inbox.has_news => {}
            Some(deadline) => _ = self.bell.wait_for(&mut inbox, deadline.saturating_sub(self.clock.now())),
            None => self.bell.wait(&mut inbox),
        }
        std::mem::take(&mut inbox.has_news)
    }
}

//! Carries news to the predictor, so that no request waits for its thinking.

use foreread_predictor::{Action, Answer, Event, FileId, Outcome, PLAN_INTERVAL, Time};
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
    end_of_rest: Condvar,
}

#[derive(Default)]
struct Inbox {
    messages: Vec<(Time, Message)>,
    /// Something has come since the plan was last drawn up, whoever has read it.
    has_news: bool,
    /// A searcher is idle until the plan is drawn up again.
    has_answer: bool,
}

impl Mailbox {
    pub fn new(clock: Clock) -> Mailbox {
        Mailbox { clock, inbox: Mutex::default(), bell: Condvar::new(), end_of_rest: Condvar::new() }
    }

    pub fn send(&self, message: Message) {
        let mut inbox = self.inbox.lock();
        let is_answer = matches!(message, Message::Answer(_));
        inbox.messages.push((self.clock.now(), message));
        inbox.has_answer |= is_answer;
        let is_first = !std::mem::replace(&mut inbox.has_news, true);
        drop(inbox);
        if is_first {
            self.bell.notify_one();
        }
        if is_answer {
            self.end_of_rest.notify_one();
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

    /// Lets news gather, unless a search waits for its next slice.
    pub(super) fn rest(&self) {
        let mut inbox = self.inbox.lock();
        self.end_of_rest.wait_while_for(&mut inbox, |inbox| !inbox.has_answer, PLAN_INTERVAL);
        inbox.has_answer = false;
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

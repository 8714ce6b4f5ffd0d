//! A sidecar's planner: it carries out the steps of the predictor's driver, in virtual time.

use std::thread::JoinHandle;

use foreread_predictor::{Action, Answer, PLAN_INTERVAL, Step, Task, Time};
use slab::Slab;

use super::node::Node;
use super::{Replay, Timer};
use crate::{Micros, micros};

/// A timer that is already due is put off this long, so that time always moves on.
const SOONEST_WAKE: Micros = 100;

#[derive(Default)]
pub struct Planner {
    /// Searches run on real threads, but each is answered at its virtual time.
    searches: Slab<JoinHandle<Answer>>,
    /// A timer is set for the end of the plan's rest.
    has_news: bool,
    rests_until: Micros,
    wake_at: Option<Micros>,
}

impl Replay<'_> {
    /// Has the plan drawn up: at once, or as the daemon does, once it has rested since the last time.
    pub(super) fn note_news(&mut self, node: u32) {
        let Planner { has_news, rests_until, .. } = &mut self.nodes[node as usize].planner;
        match rests_until.saturating_sub(self.clock.now) {
            _ if *has_news => {}
            0 => self.plan(node),
            rest => {
                *has_news = true;
                self.clock.after(rest, Timer::Rested { node });
            }
        }
    }

    pub(super) fn rested(&mut self, node: u32) {
        self.nodes[node as usize].planner.has_news = false;
        self.plan(node);
    }

    /// Carries out whatever the cache wants now.
    fn plan(&mut self, node: u32) {
        let now = self.clock.time();
        let mut has_news = true;
        while std::mem::take(&mut has_news) {
            let Step { evictions, released, actions, tasks, wake_at, .. } =
                self.nodes[node as usize].cache.step(now);
            for action in &actions {
                if let Action::Fetch { file, .. } = *action {
                    self.preload(node, file);
                }
            }
            self.evict(node, evictions);
            released.into_iter().for_each(|extent| self.nodes[node as usize].ranges.release(extent));
            for action in actions {
                if let Err(outcome) = self.start(node, action) {
                    self.nodes[node as usize].cache.finished(now, action, outcome);
                    has_news = true;
                }
            }
            tasks.into_iter().for_each(|task| self.search(node, task));
            self.wake_at(node, wake_at);
        }
        let Node { cache, planner, .. } = &mut self.nodes[node as usize];
        if cache.driver().is_some() {
            planner.rests_until = self.clock.now.saturating_add(micros(PLAN_INTERVAL));
        }
    }

    fn search(&mut self, node: u32, task: Task) {
        let cost = micros(task.cost()).max(1);
        self.tally.now().searched += cost as f64;
        let task =
            self.nodes[node as usize].planner.searches.insert(std::thread::spawn(|| task.run())) as u32;
        self.clock.after(cost, Timer::Searched { node, task });
    }

    fn wake_at(&mut self, node: u32, due: Option<Time>) {
        let wake_at = &mut self.nodes[node as usize].planner.wake_at;
        if let Some(due) = due.map(|due| micros(due).max(self.clock.now.saturating_add(SOONEST_WAKE)))
            && wake_at.is_none_or(|set| due < set)
        {
            *wake_at = Some(due);
            self.clock.after(due - self.clock.now, Timer::Wake { node });
        }
    }

    pub(super) fn searched(&mut self, node: u32, task: u32) {
        let Node { cache, planner: Planner { searches, .. }, .. } = &mut self.nodes[node as usize];
        let answer =
            searches.remove(task as usize).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Some(driver) = cache.driver() {
            driver.answer(self.clock.time(), answer);
        }
        self.plan(node);
    }

    pub(super) fn wake(&mut self, node: u32) {
        // A timer that an earlier one replaced is ignored.
        if self.nodes[node as usize].planner.wake_at.take_if(|due| *due <= self.clock.now).is_some() {
            self.note_news(node);
        }
    }
}

//! The loop around the [`Engine`], without its I/O. The mount and the simulator both run this.
//!
//! The caller reports what happens, and calls [`Driver::step`] within [`crate::PLAN_INTERVAL`] of any news, at
//! once after an answer, and at [`Step::wake_at`]. It then carries out the step, with no need to hold the driver.

use crate::budget::{self, Available};
use crate::{Action, Answer, Engine, EpochReport, Extent, FileId, Learned, Settings, Task, Time};

pub struct Driver {
    engine: Engine,
    /// The engine's, after the budgets are taken out.
    settings: Settings,
    idle_searchers: usize,
}

/// What the caller is to do now.
#[derive(Debug, Default)]
pub struct Step {
    /// These come first, as the actions may need their room.
    pub evictions: Vec<FileId>,
    /// Ranges to drop from RAM. What the disk has of them stays.
    pub released: Vec<Extent>,
    /// The most urgent first. Each is answered by one [`Engine::finished`].
    pub actions: Vec<Action>,
    /// One for each idle searcher at most. Each is answered by one [`Driver::answer`].
    pub tasks: Vec<Task>,
    /// To be saved for a later mount.
    pub learned: Vec<Learned>,
    /// Each with its stream's sentence.
    pub finished_epochs: Vec<(String, EpochReport)>,
    /// When to step again if there is no news. `None` once every job is idle.
    pub wake_at: Option<Time>,
}

impl Driver {
    /// `configured` has the whole of `--cache-size` and `--memory`. `searchers` is how many tasks may run at once.
    pub fn new(configured: &Settings, searchers: usize) -> Driver {
        let settings = budget::for_plan(configured, Available::UNLIMITED);
        Driver { engine: Engine::new(settings.clone()), settings, idle_searchers: searchers }
    }

    /// Follows a reloaded config file, or the cache disk's free space. What no longer fits goes at the next step.
    pub fn configure(&mut self, configured: &Settings, available: Available) {
        let settings = budget::for_plan(configured, available);
        if settings != self.settings {
            self.engine.configure(settings.clone());
            self.settings = settings;
        }
    }

    /// For reports.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// For events, finished actions, placing files, and restoring an earlier mount's state.
    pub fn engine_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// Takes a task's result, which frees its searcher.
    pub fn answer(&mut self, now: Time, answer: Answer) {
        self.idle_searchers += 1;
        self.engine.answer(now, answer);
    }

    pub fn step(&mut self, now: Time) -> Step {
        let engine = &mut self.engine;
        let actions = std::iter::from_fn(|| engine.next_action(now)).collect();
        let tasks: Vec<Task> = (0..self.idle_searchers).map_while(|_| engine.next_task(now)).collect();
        self.idle_searchers -= tasks.len();
        Step {
            actions,
            tasks,
            evictions: engine.take_evictions(),
            released: engine.take_released(),
            learned: engine.take_learned(false),
            finished_epochs: engine.take_finished_epochs(),
            wake_at: engine.next_wake(),
        }
    }

    /// The last step, at unmount. It asks for no work, and saves the epochs that are still under way.
    pub fn close(&mut self) -> Step {
        let learned = self.engine.take_learned(true);
        Step { learned, finished_epochs: self.engine.take_finished_epochs(), ..Step::default() }
    }
}

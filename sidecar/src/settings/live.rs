//! The settings of a running mount, which both the config file and the user's budget may change.

use std::sync::Arc;

use foreread_volume::config::Config;
use foreread_volume::steer::Steer;
use parking_lot::Mutex;

pub struct Live {
    steer: Arc<dyn Steer>,
    /// The settings that were asked for, and the most that the budget allows the cache.
    state: Mutex<(Config, u64)>,
}

impl Live {
    pub fn new(config: Config, steer: Arc<dyn Steer>) -> Live {
        Live { steer, state: Mutex::new((config, u64::MAX)) }
    }

    pub fn set_config(&self, config: Config) {
        self.change(|state| state.0 = config);
    }

    pub fn set_allowance(&self, bytes: u64) {
        self.change(|state| state.1 = bytes);
    }

    fn change(&self, edit: impl FnOnce(&mut (Config, u64))) {
        let mut state = self.state.lock();
        edit(&mut state);
        let (config, allowance) = &*state;
        self.steer.reconfigure(&Config { cache_size: config.cache_size.min(*allowance), ..config.clone() });
    }
}

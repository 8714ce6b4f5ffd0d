//! Scouts that have named no file yet, and so belong to no stream.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Time, UserId};

/// Inference waits this long for a scout's first files.
const SETTING_OUT: Duration = Duration::from_secs(3);
const MAX_OF_A_USER: usize = 64;
const MAX_SCOUTS: usize = 1024;

struct Scout {
    user: UserId,
    id: u64,
    since: Time,
    trouble: Option<&'static str>,
}

/// The oldest first.
#[derive(Default)]
pub struct Scouts(VecDeque<Scout>);

impl Scouts {
    pub fn add(&mut self, user: UserId, id: u64, since: Time, trouble: Option<&'static str>) {
        let is_greedy = self.0.iter().filter(|scout| scout.user == user).count() >= MAX_OF_A_USER;
        if is_greedy || self.0.len() >= MAX_SCOUTS {
            self.0.remove(self.0.iter().position(|scout| scout.user == user).unwrap_or(0));
        }
        self.0.push_back(Scout { user, id, since, trouble });
    }

    /// Returns when the scout set out.
    pub fn remove(&mut self, user: UserId, id: u64) -> Option<Time> {
        let i = self.0.iter().position(|scout| (scout.user, scout.id) == (user, id))?;
        self.0.remove(i).map(|scout| scout.since)
    }

    pub fn is_setting_out(&self, user: UserId, now: Time) -> bool {
        let latest = self.0.iter().rev().take_while(|scout| now < scout.since + SETTING_OUT);
        latest.into_iter().any(|scout| scout.user == user && scout.trouble.is_none())
    }

    /// What became of the user's last scout that failed, if that was after `since`.
    pub fn trouble(&self, user: UserId, since: Time) -> Option<&'static str> {
        let own =
            self.0.iter().rev().filter(|scout| scout.user == user && scout.since + SETTING_OUT >= since);
        own.into_iter().find_map(|scout| scout.trouble)
    }
}

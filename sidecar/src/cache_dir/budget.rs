//! Keeps a user's default caches within one budget.
//!
//! No process is in charge. Each server records its own size, reads the others', and acts on the same rule.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use foreread_host::paths::shown;
use foreread_proto::units::format_size;
use foreread_volume::steer::Steer;
use parking_lot::Mutex;

use super::inventory::{Cache, Inventory, Record};

/// The pause between looks, while the cache grows and otherwise.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(1));
/// The planner gets a new size only if that differs by more than one part in this many.
const STEP: u64 = 32;

#[derive(Debug, PartialEq)]
struct Decision<'a> {
    allowance: u64,
    giving_way: Vec<&'a Path>,
}

/// `others` has the least recently used first. `wanted` is what this cache is about to hold.
fn decide<'a>(budget: u64, wanted: u64, others: &[&'a Cache]) -> Decision<'a> {
    let size = |caches: &[&Cache]| caches.iter().map(|cache| cache.record.bytes).fold(0, u64::saturating_add);
    // A pin is a promise to keep the file.
    let (staying, idle): (Vec<&Cache>, Vec<&Cache>) =
        others.iter().partition(|cache| cache.is_in_use || cache.record.pinned_bytes > 0);
    // Each cache in use may take what the others leave, and can always take an equal share back.
    let allowance = budget.saturating_sub(size(&staying)).max(budget / (staying.len() as u64 + 1));
    let mut excess = size(others).saturating_add(wanted.min(allowance)).saturating_sub(budget);
    let mut giving_way = Vec::new();
    for cache in idle {
        if excess > 0 {
            giving_way.push(&*cache.dir);
            excess = excess.saturating_sub(cache.record.bytes);
        }
    }
    Decision { allowance, giving_way }
}

/// One server's part in the budget.
pub struct Account {
    dir: PathBuf,
    source: PathBuf,
    steer: Arc<dyn Steer>,
    /// What was recorded last. Holding it is the turn to settle.
    recorded: Mutex<Option<Record>>,
}

impl Account {
    pub fn new(dir: &Path, source: &Path, steer: Arc<dyn Steer>) -> Arc<Account> {
        Arc::new(Account {
            dir: dir.to_owned(),
            source: source.to_owned(),
            steer,
            recorded: Mutex::new(None),
        })
    }

    /// Settles again and again on a thread, and calls `resize` when the allowance has moved.
    pub fn follow(self: Arc<Self>, resize: impl Fn(u64) + Send + 'static) -> io::Result<()> {
        let follow = move || {
            let mut in_force = u64::MAX;
            loop {
                let (allowance, has_grown) = self.settle();
                if allowance.abs_diff(in_force) > in_force / STEP {
                    resize(allowance);
                    in_force = allowance;
                }
                thread::sleep(if has_grown { PAUSES.0 } else { PAUSES.1 });
            }
        };
        thread::Builder::new().name("budget".into()).spawn(follow).map(drop)
    }

    /// For the end of the mount, which is the cache's last use.
    pub fn close(&self) {
        self.recorded.lock().take();
        self.settle();
    }

    /// Records this cache's size, and removes the idle ones that must give way. Returns the allowance, and whether
    /// the cache has grown.
    fn settle(&self) -> (u64, bool) {
        let mut recorded = self.recorded.lock();
        let plan = self.steer.snapshot().plan;
        let now = Record::of_now(&self.dir, &self.source, plan.disk_bytes, plan.pinned_bytes);
        let growth = recorded.as_ref().map_or(0, |last| now.bytes.saturating_sub(last.bytes));
        let sizes = |record: &Record| (record.bytes, record.pinned_bytes);
        if recorded.as_ref().map(sizes) != Some(sizes(&now)) && now.write(&self.dir).is_ok() {
            *recorded = Some(now.clone());
        }

        let inventory = Inventory::of(self.dir.parent().unwrap_or(&self.dir));
        let others: Vec<_> = inventory.caches.iter().filter(|cache| cache.dir != self.dir).collect();
        let decision = decide(inventory.budget(), now.bytes.saturating_add(growth), &others);
        inventory.empty_trash();
        for cache in others.iter().filter(|cache| decision.giving_way.contains(&&*cache.dir)) {
            if cache.remove().unwrap_or(false) {
                let (source, size) = (cache.record.source.as_ref().unwrap_or(&cache.dir), cache.record.bytes);
                tracing::info!(
                    "removed the idle cache of {} to make room ({})",
                    shown(source),
                    format_size(size)
                );
            }
        }
        (decision.allowance, growth > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(name: &str, bytes: u64, is_in_use: bool) -> Cache {
        let mut cache = Cache { dir: name.into(), is_in_use, ..Cache::default() };
        cache.record.bytes = bytes;
        cache
    }

    #[test]
    fn idle_caches_give_way_oldest_first_and_only_as_far_as_needed() {
        let (old, new) = (cache("old", 40, false), cache("new", 40, false));
        let removed = |wanted| decide(100, wanted, &[&old, &new]).giving_way;
        assert!(removed(20).is_empty());
        assert_eq!(removed(21), [Path::new("old")]);
        assert_eq!(removed(61), [Path::new("old"), Path::new("new")]);
        assert_eq!(decide(100, 0, &[&old, &new]).allowance, 100);
    }

    #[test]
    fn caches_in_use_take_what_is_left_or_an_equal_share() {
        let allowance = |other| decide(100, 0, &[&cache("other", other, true)]).allowance;
        assert_eq!([10, 50, 100].map(allowance), [90, 50, 50]);
    }

    #[test]
    fn a_cache_with_pinned_files_stays() {
        let mut pinned = cache("pinned", 40, false);
        pinned.record.pinned_bytes = 1;
        assert_eq!(decide(100, 100, &[&pinned]), Decision { allowance: 60, giving_way: vec![] });
    }
}

//! Runs one call at a time for each target. The kubelet repeats a call that a hung NAS holds up, and the
//! repeats must neither race it nor take more threads.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tonic::Status;

/// Fewer than tokio has threads for blocking, so that no call waits for another's thread.
const MAX_CALLS: usize = 500;

#[derive(Clone, Default)]
pub struct Busy(Arc<Mutex<HashSet<PathBuf>>>);

struct Turn(Busy, PathBuf);

impl Busy {
    /// The target stays busy until `work` ends, even if the caller gives up.
    pub async fn run(
        &self,
        target: PathBuf,
        work: impl FnOnce() -> Result<(), Status> + Send + 'static,
    ) -> Result<(), Status> {
        let turn = self.take(target)?;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        done.await.map_err(|error| Status::internal(error.to_string()))?
    }

    fn take(&self, target: PathBuf) -> Result<Turn, Status> {
        let mut targets = self.0.lock();
        if targets.len() >= MAX_CALLS || !targets.insert(target.clone()) {
            return Err(Status::aborted("an earlier call has not ended; check that the NAS answers"));
        }
        Ok(Turn(self.clone(), target))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_has_one_turn_at_a_time_and_turns_are_bounded() {
        let busy = Busy::default();
        let turn = busy.take("/a".into()).unwrap();
        assert!(busy.take("/a".into()).is_err());
        let others: Vec<_> =
            (0..2 * MAX_CALLS).filter_map(|n| busy.take(n.to_string().into()).ok()).collect();
        assert_eq!(others.len(), MAX_CALLS - 1);
        drop(turn);
        assert!(busy.take("/a".into()).is_ok());
    }
}

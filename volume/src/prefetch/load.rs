//! Whether the machine's cores have time to spare.

/// With less of their time idle than this, the cores are what limits a job.
const MIN_IDLE_SHARE: f64 = 0.15;

/// The cores' idle and total ticks at the last look.
#[derive(Default)]
pub struct Load(u64, u64);

impl Load {
    /// Whether they were saturated since the last call.
    pub fn is_saturated(&mut self) -> bool {
        let (idle, total) = foreread_host::processes::idle_and_total_ticks().unwrap_or_default();
        let before = std::mem::replace(self, Load(idle, total));
        (self.0.saturating_sub(before.0) as f64) < MIN_IDLE_SHARE * self.1.saturating_sub(before.1) as f64
    }
}

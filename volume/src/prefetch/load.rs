//! Whether the machine's cores have time to spare.

/// With less of their time idle than this, the cores are what limits a job.
const MIN_IDLE_SHARE: f64 = 0.15;

/// The cores' idle and total ticks at the last look.
#[derive(Default)]
pub struct Load(u64, u64);

impl Load {
    /// Whether they were saturated since the last call.
    pub fn is_saturated(&mut self) -> bool {
        let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
        // The fourth and fifth figures are idle time, without and with I/O pending.
        let ticks: Vec<u64> = stat.split_whitespace().skip(1).take(8).flat_map(str::parse).collect();
        let before = std::mem::replace(self, Load(ticks.iter().skip(3).take(2).sum(), ticks.iter().sum()));
        (self.0.saturating_sub(before.0) as f64) < MIN_IDLE_SHARE * self.1.saturating_sub(before.1) as f64
    }
}

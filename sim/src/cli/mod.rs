//! The `sim`, `trace` and `tune` commands.

mod model;
mod output;
mod sim;
mod trace;
mod tune;

pub use sim::SimArgs;
pub use trace::TraceArgs;
pub use tune::TuneArgs;

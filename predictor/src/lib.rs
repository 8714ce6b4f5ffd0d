//! Events in, a plan out: who is reading which list in what order, and so what to fetch and what to drop.
//!
//! The crate does no I/O, reads no clock and starts no thread, so the daemon and the simulator run the
//! very same code. A prediction can only cost time: it never decides which bytes a read returns.

mod archive;
pub mod budget;
mod catalog;
mod depth;
mod driver;
mod engine;
mod event;
mod extent;
mod fetches;
mod forecast;
pub mod index;
pub mod order;
mod plan;
mod preload;
mod report;
mod scouts;
mod settings;
mod store;
mod stream;
mod streams;
mod task;
mod track;
pub mod tree;
mod usage;
mod words;
mod world;

pub use driver::{Driver, Step};
pub use engine::Engine;
pub use event::{Event, FileId, Hint, Kind, ListedEntry, Reader, Served, Time, UserId};
pub use extent::{Extent, PAGE, PIECE};
pub use forecast::{Arrival, Ending, Forecast, Read};
pub use index::names::is_code_name;
pub use plan::{Action, Outcome, PLAN_INTERVAL, Placement, Tier, Victims, disk_cost};
pub use preload::preload;
pub use report::{Bottleneck, EpochReport, Learned, PlanReport, StreamReport};
pub use settings::{Settings, Tuning};
pub use task::{Answer, Task};
pub use usage::{Meter, StreamUsage, Usage};

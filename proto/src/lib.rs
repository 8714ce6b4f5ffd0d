//! What crosses a process boundary: the control API and the trace format.

pub mod control;
pub mod text;
pub mod trace;
pub mod units;
pub mod valkey_sizing;

//! Replays a trace against a model of the NAS, in virtual time.

pub mod cli;

//! The `foreread` command.

mod cache_dir;
mod children;
mod commands;
mod control;
mod demo;
mod job;
mod mount;
mod scout;
mod settings;
mod shared_mount;
mod signals;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

fn main() -> ExitCode {
    start_logging();
    commands::main().unwrap_or_else(|error| {
        // Whoever read the output has seen enough, as in `foreread status | head -1`.
        let closed = |cause: &io::Error| cause.kind() == ErrorKind::BrokenPipe;
        if error.chain().filter_map(|cause| cause.downcast_ref()).any(closed) {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(io::stderr(), "foreread: {error:#}");
        ExitCode::FAILURE
    })
}

fn start_logging() {
    let asked = std::env::var("FOREREAD_LOG").ok().filter(|level| !level.is_empty());
    let level = asked.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    // Libraries warn of things that are routine here, such as a request that the mount does not support.
    let libraries = if level > LevelFilter::INFO { LevelFilter::WARN } else { level.min(LevelFilter::ERROR) };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false)
        // Its report of a failed write would panic on a closed stderr.
        .log_internal_errors(false);
    // So is an answer that the kernel no longer waits for, as at each unmount.
    let replies = if level > LevelFilter::INFO { libraries } else { LevelFilter::OFF };
    let filter = Targets::new().with_target("foreread", level).with_target("fuser::reply", replies);
    let filter = filter.with_default(libraries);
    tracing_subscriber::registry().with(lines).with(filter).init();
}

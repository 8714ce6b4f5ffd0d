//! The `slowfs` command: a slow NAS for benchmarks and for trying things by hand.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use clap::{Args, Parser, ValueEnum};
use foreread_slowfs::{Behaviour, Counters, Nas};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Serves a directory with the costs and faults of a NAS, until it is signalled or unmounted.
///
/// A line of options on standard input replaces the present ones. Each line, even an empty one, is answered
/// with the counters as JSON.
#[derive(Parser)]
#[command(name = "slowfs")]
struct Arguments {
    backing: PathBuf,
    mountpoint: PathBuf,
    #[command(flatten)]
    options: Options,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Line {
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
struct Options {
    #[arg(long, default_value = "5ms", value_parser = humantime::parse_duration)]
    round_trip: Duration,
    /// Bytes a second, such as 400MB [default: no limit]
    #[arg(long, value_parser = |text: &str| parse_size::parse_size(text))]
    bandwidth: Option<u64>,
    /// How long the kernel keeps names and attributes
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    attribute_cache: Duration,
    #[arg(long)]
    fault: Option<Fault>,
    /// Hold reads that reach past this offset
    #[arg(long)]
    pause_reads_at: Option<u64>,
    /// Leave .snapshot out of listings
    #[arg(long)]
    hide_snapshots: bool,
    #[arg(long)]
    ignore_case: bool,
    #[arg(long)]
    root_squash: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    Hang,
    Eio,
    Estale,
    Enospc,
    Edquot,
}

impl Options {
    fn behaviour(&self) -> Behaviour {
        let mut behaviour = Behaviour {
            round_trip: self.round_trip,
            bytes_per_second: self.bandwidth,
            attribute_cache: self.attribute_cache,
            pause_reads_at: self.pause_reads_at,
            hide_snapshots: self.hide_snapshots,
            ignore_case: self.ignore_case,
            root_squash: self.root_squash,
            ..Behaviour::default()
        };
        match self.fault {
            None => {}
            Some(Fault::Hang) => behaviour.hang = true,
            Some(Fault::Eio) => behaviour.fail_all = Some(libc::EIO),
            Some(Fault::Estale) => behaviour.fail_all = Some(libc::ESTALE),
            Some(Fault::Enospc) => behaviour.fail_writes = Some(libc::ENOSPC),
            Some(Fault::Edquot) => behaviour.fail_writes = Some(libc::EDQUOT),
        }
        behaviour
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    match serve(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("slowfs: cannot serve {:?} at {:?}: {error}", arguments.backing, arguments.mountpoint);
            ExitCode::FAILURE
        }
    }
}

fn serve(arguments: &Arguments) -> io::Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let nas = Nas::mount(&arguments.backing, &arguments.mountpoint, arguments.options.behaviour())?;
    let (send, lines) = std::sync::mpsc::sync_channel(1);
    let reader = send.clone();
    thread::spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|line| reader.send(line)));
    while nas.is_mounted() && !stop.load(Ordering::Relaxed) {
        if let Ok(line) = lines.recv_timeout(Duration::from_millis(100)) {
            obey(&nas, &line);
        }
    }
    Ok(())
}

fn obey(nas: &Nas, line: &str) {
    if !line.trim().is_empty() {
        match Line::try_parse_from(line.split_whitespace()) {
            Ok(line) => nas.set(|behaviour| *behaviour = line.options.behaviour()),
            Err(error) => eprintln!("{error}"),
        }
    }
    let Counters { operations, lookups, opens, reads, bytes_read, bytes_written, bytes_copied, held } =
        nas.counters();
    println!(
        "{{\"operations\":{operations},\"lookups\":{lookups},\"opens\":{opens},\"reads\":{reads},\
         \"bytes_read\":{bytes_read},\"bytes_written\":{bytes_written},\"bytes_copied\":{bytes_copied},\
         \"held\":{held}}}"
    );
}

//! `foreread demo`: one shuffled job, timed on a local disk, on an emulated NAS, and through a real mount.
//!
//! The mount is this binary's own `mount` command, in another process. It learns the order from the opens
//! alone, as it would from any job.

mod job;
mod mounted;

use std::fs;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;
use foreread_proto::units::{format_rate, format_size};
use foreread_slowfs::{Behaviour, Nas};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use job::{BATCH, FILE_BYTES, FILES, Job, STEP, WORKERS};
use mounted::Mounted;

const ROUND_TRIP: Duration = Duration::from_millis(5);
const BYTES_PER_SECOND: u64 = 400_000_000;
/// NFS's shortest, by default.
const ATTRIBUTE_CACHE: Duration = Duration::from_secs(3);
const DATASET_BYTES: u64 = (FILES * FILE_BYTES) as u64;
/// The disk cache and the window in RAM together hold a tenth of the dataset.
const BUDGET: u64 = DATASET_BYTES / 20;
const EPOCHS: u64 = 3;

pub fn run() -> anyhow::Result<()> {
    // A signal only stops the job, so that everything is unmounted and removed on the way out.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let no_room = || {
        format!(
            "cannot write the demo's dataset; set TMPDIR to a directory with {} free",
            format_size(2 * DATASET_BYTES)
        )
    };
    let scratch = tempfile::Builder::new().prefix("foreread-demo-").tempdir().with_context(no_room)?;
    let [disk, share, mountpoint] = ["disk", "nas", "mount"].map(|name| scratch.path().join(name));
    [&disk, &share, &mountpoint].into_iter().try_for_each(fs::create_dir).with_context(no_room)?;

    let behaviour = Behaviour {
        round_trip: ROUND_TRIP,
        bytes_per_second: Some(BYTES_PER_SECOND),
        attribute_cache: ATTRIBUTE_CACHE,
        ..Behaviour::default()
    };
    let _nas = Nas::mount(&disk, &share, behaviour).context(
        "cannot mount the emulated NAS; install fuse3, and in a container add /dev/fuse and SYS_ADMIN",
    )?;
    job::write_dataset(&disk).with_context(no_room)?;
    introduce()?;

    let local = Job::list(&disk, &interrupted)?.epoch(0, "local disk")?;
    writeln!(io::stdout(), "{:<26}{:>8}{:>18}{:>14}", "", "epoch", "of local speed", "cache hits")?;
    print_row("local disk", local, local, "")?;
    let bare = Job::list(&share, &interrupted)?.epoch(0, "NAS")?;
    print_row("NAS", bare, local, "")?;

    let mount = Mounted::start(&share, &mountpoint, scratch.path(), BUDGET)?;
    let job = Job::list(&mountpoint, &interrupted)?;
    let (mut times, mut status) = (Vec::new(), mount.status()?);
    for epoch in 0..EPOCHS {
        let label = format!("foreread, epoch {}{}", epoch + 1, if epoch == 0 { " (cold)" } else { "" });
        let (took, hits_before) = (job.epoch(epoch, &label)?, status.totals.hits);
        status = mount.status()?;
        let hits = 100.0 * status.totals.hits.saturating_sub(hits_before) as f64 / FILES as f64;
        print_row(&label, took, local, &format!("{hits:.1}%"))?;
        times.push(took);
    }

    let mut out = io::stdout();
    writeln!(out, "\nWhat foreread made of the opens:")?;
    status.streams.iter().try_for_each(|stream| writeln!(out, "  {}", stream.sentence))?;
    writeln!(
        out,
        "\nThe cold epoch ran {:.1} times as fast as on the NAS.",
        bare.div_duration_f64(times[0])
    )?;
    Ok(writeln!(out, "On your own data: foreread run /mnt/nas -- python train.py")?)
}

fn introduce() -> io::Result<()> {
    let (dataset, budget) = (format_size(DATASET_BYTES), format_size(BUDGET));
    let (step, round_trip, rate) = (STEP.as_millis(), ROUND_TRIP.as_millis(), format_rate(BYTES_PER_SECOND));
    writeln!(
        io::stdout(),
        "Dataset  {FILES} files, {dataset}\n\
         Job      torch's DistributedSampler order, {WORKERS} workers, batches of {BATCH}; checks every byte\n\
         GPU      emulated: {step} ms a batch\n\
         NAS      emulated: {round_trip} ms a round trip, {rate}\n\
         Cache    empty; {budget} of disk and {budget} of RAM, together a tenth of the dataset\n"
    )
}

fn print_row(label: &str, took: Duration, local: Duration, hits: &str) -> io::Result<()> {
    let (seconds, speed) = (took.as_secs_f64(), 100.0 * local.div_duration_f64(took));
    writeln!(io::stdout(), "{}", format!("{label:<26}{seconds:>6.2} s{speed:>17.0}%{hits:>14}").trim_end())
}

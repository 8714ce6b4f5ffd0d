//! The command line. Results go to stdout, and logs and errors to stderr. Nothing here uses `println!`,
//! which panics on a closed pipe.

mod advice;
mod background;
mod bypass;
mod cache;
mod csi;
mod doctor;
mod files;
mod freeze;
mod hint;
mod job_monitor;
mod lists;
mod mount;
mod run;
mod status;
mod suggest;
mod top;
mod unmapped_groups;
mod unmount;
mod verdict;
mod wording;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand};
use foreread_proto::control::Operation;
use foreread_sim::cli::{SimArgs, TraceArgs, TuneArgs};

use crate::job::shepherd::ShepherdArgs;
use crate::settings::first_line;

/// The exit status for a command line that does not parse, as in other tools.
const USAGE: u8 = 2;

/// Reads a training job's files from a slow NAS ahead of it, into a local cache
#[derive(Parser)]
#[command(name = "foreread", bin_name = "foreread", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time a shuffled job on an emulated NAS, with and without foreread
    Demo,
    /// Mount SOURCE in place or at MOUNTPOINT, until SIGTERM or SIGINT
    Mount(mount::MountArgs),
    /// Run a command with SOURCE cached at its own path, and say how it went
    Run(run::RunArgs),
    /// Unmount, and wait until the cache directory is free
    Unmount(unmount::UnmountArgs),
    /// Show what a mount is doing, and why a job still waits
    Status(status::StatusArgs),
    /// Watch a mount live
    Top(top::TopArgs),
    /// Fetch files into the cache now
    Warm(files::WarmArgs),
    /// Fetch files, and keep them until they are unpinned
    Pin(files::Selection),
    /// Let pinned files be evicted again
    Unpin(files::Selection),
    /// Drop files from the cache. The source is not touched
    Evict(files::Selection),
    /// Check files against the source now, without waiting for --metadata-ttl
    Refresh(files::Selection),
    /// List or clear the caches in the default directory
    Cache(cache::CacheArgs),
    /// Tell a mount an order that it cannot infer
    Hint(hint::HintArgs),
    /// Record a dataset's names and attributes for --frozen, or list what has changed since
    Freeze(freeze::FreezeArgs),
    /// Serve Kubernetes as a CSI node plugin
    Csi(csi::CsiArgs),
    /// Check this machine, the cache disk and a source
    Doctor(doctor::DoctorArgs),
    /// Replay a trace against a model of the NAS
    Sim(SimArgs),
    /// Find the settings that suit some traces
    Tune(TuneArgs),
    /// Import or show a trace
    Trace(TraceArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write a page for each command into this directory instead
        #[arg(long, value_name = "DIR")]
        dir: Option<PathBuf>,
    },
    /// The supervisor that `mount --daemon` starts
    #[command(hide = true)]
    Supervise(Label),
    /// The supervisor that `run` starts
    #[command(hide = true)]
    Attend(Label),
    /// The server that a supervisor starts
    #[command(hide = true)]
    Serve(Label),
    /// The parent of a run's job
    #[command(hide = true)]
    Shepherd(ShepherdArgs),
}

#[derive(Args)]
struct Label {
    /// Only tells processes apart in `ps`
    mountpoint: PathBuf,
}

pub fn main() -> anyhow::Result<ExitCode> {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.kind() == ErrorKind::ValueValidation => {
            let _ = writeln!(io::stderr(), "foreread: {}", first_line(&error));
            return Ok(USAGE.into());
        }
        Err(error) if error.use_stderr() && run::lacks_separator(std::env::args_os()) => {
            let _ = writeln!(io::stderr(), "foreread: {}", run::NO_SEPARATOR);
            return Ok(USAGE.into());
        }
        Err(error) => error.exit(),
    };
    match cli.command {
        Command::Run(args) => return args.run(),
        Command::Shepherd(args) => return args.run(),
        Command::Doctor(args) => return args.run(),
        Command::Freeze(args) => return args.run(),
        Command::Warm(args) => return args.run(),
        Command::Pin(selection) => return selection.apply(Operation::Pin),
        Command::Unpin(selection) => return selection.apply(Operation::Unpin),
        Command::Evict(selection) => return selection.apply(Operation::Evict),
        Command::Refresh(selection) => return selection.apply(Operation::Refresh),
        Command::Demo => crate::demo::run(),
        Command::Mount(args) => args.run(),
        Command::Unmount(args) => args.run(),
        Command::Status(args) => args.run(),
        Command::Top(args) => args.run(),
        Command::Cache(args) => args.run(),
        Command::Hint(args) => args.run(),
        Command::Csi(args) => args.run(),
        Command::Sim(args) => args.run(),
        Command::Tune(args) => args.run(),
        Command::Trace(args) => args.run(),
        Command::Completions { shell } => print_completions(shell),
        Command::Man { dir } => write_manual(dir),
        Command::Supervise(_) => background::supervise(),
        Command::Attend(_) => background::attend(),
        Command::Serve(_) => mount::serve(),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// The commands that users are meant to see. Completion scripts would offer the hidden ones too.
fn public_commands() -> clap::Command {
    let all = Cli::command();
    let about = all.get_about().cloned().unwrap_or_default();
    let public = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new("foreread").version(env!("CARGO_PKG_VERSION")).about(about).subcommands(public)
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "foreread", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn write_manual(dir: Option<PathBuf>) -> anyhow::Result<()> {
    let Some(dir) = dir else {
        return Ok(clap_mangen::Man::new(public_commands()).render(&mut io::stdout())?);
    };
    std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(public_commands(), &dir)).map_err(
        |error| {
            anyhow::anyhow!(
                "cannot write to {}: {error}; choose another --dir",
                foreread_host::paths::shown(&dir)
            )
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_command_and_mount_flag() {
        Cli::command().debug_assert();
        let commands = public_commands();
        for command in commands.get_subcommands() {
            let name = format!("`{}", command.get_name());
            assert!(include_str!("../../../docs/commands.md").contains(&name), "{name}");
        }
        for flag in commands.find_subcommand("run").unwrap().get_arguments().filter_map(clap::Arg::get_long) {
            assert!(include_str!("../../../docs/configuration.md").contains(&format!("`{flag}`")), "{flag}");
        }
    }
}

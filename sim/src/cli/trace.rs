//! `foreread trace import` and `foreread trace show`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::ValueEnum;

use super::output::{Output, print, warn};
use crate::import::{Format, import};
use crate::recording::{CUT_OFF, Recording, open_trace};
use crate::{counted, export, shown};

/// Import or inspect a trace
#[derive(Debug, clap::Args)]
pub struct TraceArgs {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Make a trace from strace's output, a CSV of opens, or a list of paths
    #[command(after_help = "To trace a job that runs without foreread:\n  \
        strace -f -ttt -T -y -s 0 --seccomp-bpf -e trace=%file,%process,read,pread64,close -o job.strace python train.py")]
    Import(ImportArgs),
    /// Summarise a trace, or export it
    Show(ShowArgs),
}

#[derive(Debug, clap::Args)]
struct ImportArgs {
    /// The file to read, or - for standard input
    input: PathBuf,
    /// The trace to write [default: INPUT.trace]
    #[arg(short, long, value_name = "FILE", required_if_eq("input", "-"))]
    output: Option<PathBuf>,
    /// The dataset's directory, for listings, sizes and manifests
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// What INPUT holds [default: told from its content]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
}

#[derive(Debug, clap::Args)]
struct ShowArgs {
    /// From `mount --trace` or `trace import`
    trace: PathBuf,
    /// What to print
    #[arg(long, default_value = "summary", ignore_case = true)]
    format: Shown,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Shown {
    /// Totals, and each epoch as it was recorded
    Summary,
    /// One row for each open
    Csv,
    /// One JSON object for each record
    Jsonl,
}

impl TraceArgs {
    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Import(args) => args.run(),
            Command::Show(args) => args.run(),
        }
    }
}

impl ImportArgs {
    fn run(self) -> anyhow::Result<()> {
        let input: Box<dyn Read> = if self.input == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(&self.input).with_context(|| format!("cannot open {}", shown(&self.input)))?)
        };
        let path = self.output.unwrap_or_else(|| self.input.with_added_extension("trace"));
        let mut output = Output::create(&path, "an imported trace", Recording::is_imported)?;
        let imported = import(input, self.format, self.root.as_deref(), output.file())
            .with_context(|| shown(&self.input))?;
        output.keep()?;
        warn(&self.input, &imported.warnings);
        let format =
            imported.format.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        print(|out| {
            writeln!(out, "Wrote {} from {format} input to {}", counted(imported.opens, "open"), shown(&path))
        })
    }
}

impl ShowArgs {
    fn run(self) -> anyhow::Result<()> {
        let write = match self.format {
            Shown::Summary => export::write_summary,
            Shown::Csv => export::write_csv,
            Shown::Jsonl => {
                let mut reader = open_trace(&self.trace)?;
                print(|out| export::write_json_lines(out, &mut reader))
                    .with_context(|| shown(&self.trace))?;
                warn(&self.trace, reader.cut_off().then(|| CUT_OFF.to_owned()).as_slice());
                return Ok(());
            }
        };
        let recording = Recording::load(&self.trace)?;
        warn(&self.trace, &recording.warnings());
        print(|out| write(out, &recording))
    }
}

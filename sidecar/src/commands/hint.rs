//! `foreread hint`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::{ArgGroup, Args};

use super::lists::List;
use super::wording::counted;
use crate::control::client::Client;
use crate::mount_table::MountTable;
use crate::paths::shown;
use crate::steer::PathHint;

#[derive(Args)]
#[command(
    group = ArgGroup::new("hint").required(true),
    after_help = "A FILE has one item to a line, and - is stdin. A wrong hint costs only speed."
)]
pub struct HintArgs {
    /// Any path in the mount. Relative paths in a list start from it
    path: PathBuf,
    /// The sampler's seed, or the job's global one
    #[arg(long, group = "hint", value_name = "N", allow_negative_numbers = true, value_parser = parse_seed)]
    seed: Option<u64>,
    /// The dataset's files, in the order of their indices
    #[arg(long, group = "hint", value_name = "FILE")]
    list: Option<PathBuf>,
    /// The files that are about to be opened, in order
    #[arg(long, group = "hint", value_name = "FILE")]
    order: Option<PathBuf>,
    /// The indices that the sampler is about to yield
    #[arg(long, group = "hint", value_name = "FILE")]
    indices: Option<PathBuf>,
    /// The length of the dataset that the indices refer to
    #[arg(long, value_name = "N", conflicts_with_all = ["seed", "list", "order"])]
    len: Option<u32>,
}

impl HintArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let (mount, path) = MountTable::read()?.find(&self.path)?;
        let mut client = Client::connect(&mount)?;
        let mut read_paths = |file: &Path| {
            let source = client.status()?.source;
            List::read(file)?.paths(&mount, Path::new(&source), Some(&path))
        };
        let hint = match (&self.list, &self.order, &self.indices) {
            (Some(file), ..) => PathHint::List(read_paths(file)?),
            (_, Some(file), _) => PathHint::Order(read_paths(file)?),
            (.., Some(file)) => PathHint::Indices { len: self.len, indices: List::read(file)?.indices()? },
            _ => PathHint::Seed(self.seed.unwrap_or_default()),
        };
        let (listed, first) = match &hint {
            PathHint::List(paths) | PathHint::Order(paths) => (paths.len() as u64, paths.first().cloned()),
            _ => (0, None),
        };
        let missing = client.hint(hint)?;
        if let Some(first) = first.filter(|_| missing > 0) {
            ensure!(
                missing < listed,
                "none of the paths is in the mount, where the first would be {}; check where the list starts from",
                shown(&first)
            );
            let _ = writeln!(
                io::stderr(),
                "foreread: {} of {listed} not found in the mount",
                counted(missing, "path")
            );
        }
        Ok(())
    }
}

/// torch takes a negative seed as its two's complement.
fn parse_seed(text: &str) -> Result<u64, &'static str> {
    let seed = text.parse().or_else(|_| text.parse().map(i64::cast_unsigned));
    seed.map_err(|_| "write a whole number that fits 64 bits, such as 42")
}

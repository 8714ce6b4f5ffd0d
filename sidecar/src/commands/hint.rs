//! `foreread hint`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use clap::{ArgGroup, Args};
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_volume::steer::PathHint;

use super::lists::{PathList, RangeList, read_indices};
use super::wording::counted;
use crate::control::client::Client;

#[derive(Args)]
#[command(
    group = ArgGroup::new("hint").required(true),
    after_help = "A FILE has one item to a line or is a manifest, and - is stdin. A wrong hint costs only speed."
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
    /// The byte ranges that are about to be read, in order: a path, an offset and a length to a line
    #[arg(long, group = "hint", value_name = "FILE")]
    ranges: Option<PathBuf>,
    /// The indices that the sampler is about to yield
    #[arg(long, group = "hint", value_name = "FILE")]
    indices: Option<PathBuf>,
    /// The length of the dataset that the indices refer to
    #[arg(long, value_name = "N", conflicts_with_all = ["seed", "list", "order", "ranges"])]
    len: Option<u32>,
}

impl HintArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let (mount, path) = MountTable::read()?.find(&self.path)?;
        let mut client = Client::connect(&mount)?;
        let directory = path.parent().filter(|_| path.is_file()).unwrap_or(&path);
        if let Some(file) = &self.ranges {
            let RangeList { paths: list, ranges } = RangeList::read(file, directory)?;
            return send_paths(&mut client, &mount, &list, |paths| PathHint::Ranges { paths, ranges });
        }
        if let Some(file) = self.list.as_ref().or(self.order.as_ref()) {
            let kind = if self.list.is_some() { PathHint::List } else { PathHint::Order };
            return send_paths(&mut client, &mount, &PathList::read(file, Some(directory))?, kind);
        }
        let hint = match &self.indices {
            Some(file) => PathHint::Indices { len: self.len, indices: read_indices(file)? },
            None => PathHint::Seed(self.seed.unwrap_or_default()),
        };
        client.hint(hint).map(drop)
    }
}

fn send_paths(
    client: &mut Client,
    mount: &MountEntry,
    list: &PathList,
    hint: impl FnOnce(Vec<PathBuf>) -> PathHint,
) -> anyhow::Result<()> {
    let source = PathBuf::from(client.status()?.source);
    let paths = list.paths(mount, &source)?;
    let listed = paths.len() as u64;
    let hint = hint(paths);
    let has_ranges = matches!(hint, PathHint::Ranges { .. });
    let missing = match client.hint(hint)? {
        0 => return Ok(()),
        // The mount counts a path once for each message that has ranges in it.
        _ if has_ranges => list.count_missing(mount, &source).max(1),
        missing => missing,
    };
    let first = list.first_missing(mount, &source).map(|first| format!("; {first}")).unwrap_or_default();
    ensure!(
        missing < listed,
        "none of the paths is a file in the mount{first}; check where the list starts from"
    );
    let _ = writeln!(
        io::stderr(),
        "foreread: {} of {listed} not found in the mount{first}",
        counted(missing, "path")
    );
    Ok(())
}

/// torch takes a negative seed as its two's complement.
fn parse_seed(text: &str) -> Result<u64, &'static str> {
    let seed = text.parse().or_else(|_| text.parse().map(i64::cast_unsigned));
    seed.map_err(|_| "write a whole number that fits 64 bits, such as 42")
}

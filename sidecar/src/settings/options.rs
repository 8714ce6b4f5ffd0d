//! One layer of settings. The flags, the `FOREREAD_*` variables and the config file each fill the same
//! structure, so a setting is declared once and has one name.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::anyhow;
use clap::builder::BoolishValueParser;
use clap::error::ContextKind;
use clap::{Arg, Args, Command, FromArgMatches};
use foreread_predictor::Tuning;
use foreread_proto::text::printable;
use foreread_shared_cache::Url;
use serde::{Deserialize, Serialize};

use super::file_keys::{Rule, Version};
use super::values::{Address, Bandwidth, Count, Frequency, Size, Ttl, Typed};

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(about = None, long_about = None, mut_args = bare_switch)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// A directory on a local disk, for this mount alone [default: under ~/.cache/foreread, or
    /// /var/cache/foreread for root]
    #[arg(long, value_name = "DIR")]
    #[serde(skip_serializing)]
    pub cache_dir: Option<PathBuf>,

    /// The most that the cache holds on disk [default: 200GiB, or half of a smaller disk]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub cache_size: Option<Typed<Size>>,

    /// RAM for files that pass through without being kept [default: 256MiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub memory: Option<Typed<Size>>,

    /// The cache shrinks to leave this much of its disk free [default: 1GiB, or 5% of a smaller disk]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub min_free: Option<Typed<Size>>,

    /// How long a change made elsewhere may go unseen, or `indefinite` [default: 60s]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    pub metadata_ttl: Option<Typed<Ttl>>,

    /// Past this many known names, idle directories are forgotten [default: 20000000]
    #[arg(long, value_name = "N")]
    pub max_files: Option<Typed<Count>>,

    /// The most cores that search for a job's seed [default: half of those that the cgroup allows, but two if it can]
    #[arg(long, value_name = "N")]
    pub search_cores: Option<Typed<Count>>,

    /// Serve the names and attributes that `foreread freeze` recorded in this file
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing)]
    pub frozen: Option<PathBuf>,

    /// Share fetched files with other nodes through this Valkey, as in redis://HOST:PORT [default: off]
    #[arg(long, value_name = "URL")]
    pub shared_cache: Option<Typed<Url>>,

    /// A secret, the same on every node, that encrypts and authenticates what is shared. --shared-cache needs it
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing)]
    pub shared_cache_key: Option<PathBuf>,

    /// Share without a key, so that whoever can reach Valkey can read and forge the files
    #[arg(long, value_name = "BOOL")]
    pub shared_cache_no_key: Option<bool>,

    /// The certificates, in PEM, that a rediss:// server is checked against [default: the system's]
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing)]
    pub shared_cache_ca: Option<PathBuf>,

    /// What every node calls SOURCE in the shared cache [default: its share and path, as in nas:/export/coco]
    #[arg(long, value_name = "NAME")]
    #[serde(skip_serializing)]
    pub shared_cache_name: Option<String>,

    /// Refuse every write
    #[arg(long, value_name = "BOOL")]
    pub read_only: Option<bool>,

    /// Let other users in, with the rights that the source gives them [default: only for `mount` in place]
    #[arg(long, value_name = "BOOL")]
    pub allow_other: Option<bool>,

    /// Serve every read from the daemon, even where the kernel could read the cached copy itself
    #[arg(long, value_name = "BOOL")]
    pub no_passthrough: Option<bool>,

    /// Limit the traffic to the source, as in 500MB/s [default: unlimited]
    #[arg(long, value_name = "RATE", allow_hyphen_values = true)]
    pub max_bandwidth: Option<Typed<Bandwidth>>,

    /// Limit the operations on the source in each second [default: unlimited]
    #[arg(long, value_name = "N")]
    pub max_operations: Option<Typed<Frequency>>,

    /// Record the job's opens, for `foreread sim` and `foreread tune`
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing)]
    pub trace: Option<PathBuf>,

    /// Serve Prometheus metrics, as in 127.0.0.1:9567 [default: off]
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_addr: Option<Typed<Address>>,

    /// A TOML file of settings. Its limits, cache size and tuning are reloaded when it changes
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,

    // Only the file has the rest.
    #[arg(skip)]
    #[serde(skip_serializing, rename = "version")]
    _version: Version,
    #[arg(skip)]
    #[serde(skip_serializing)]
    pub tuning: Tuning,
    #[arg(skip)]
    #[serde(skip_serializing)]
    pub limit: Vec<toml::Spanned<Rule>>,
}

/// `--read-only` needs no value, and `--read-only=false` overrides a lower layer.
fn bare_switch(arg: Arg) -> Arg {
    if arg.get_value_names().is_none_or(|names| names != ["BOOL"]) {
        return arg;
    }
    arg.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

/// Clap's complaint about a value, without the usage that follows it.
pub fn first_line(error: &clap::Error) -> String {
    let parts =
        (error.get(ContextKind::InvalidArg).map(ToString::to_string), std::error::Error::source(error));
    let line = match parts {
        (Some(flag), Some(cause)) => {
            let flag = flag.split([' ', '[']).next().unwrap_or_default();
            format!("{flag}: {cause}")
        }
        _ => error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned(),
    };
    printable(line.as_bytes())
}

impl Options {
    pub fn with_cache_dir(cache_dir: Option<PathBuf>) -> Options {
        Options { cache_dir, ..Options::default() }
    }

    /// The settings that name a file or a directory, but for the config file itself.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let Options { cache_dir, trace, frozen, shared_cache_key, shared_cache_ca, .. } = self;
        [cache_dir, trace, frozen, shared_cache_key, shared_cache_ca].into_iter().flatten()
    }

    /// Reads `FOREREAD_CACHE_SIZE` as `--cache-size`, and so on. An empty variable counts as unset.
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> anyhow::Result<Options> {
        let flags = Options::augment_args(Command::new("foreread").no_binary_name(true));
        let mut options = Options::default();
        for flag in flags.get_arguments().filter_map(Arg::get_long) {
            let name = format!("FOREREAD_{}", flag.to_uppercase().replace('-', "_"));
            let Some(value) = variable(&name).filter(|value| !value.is_empty()) else { continue };
            let mut argument = OsString::from(format!("--{flag}="));
            argument.push(value);
            let parsed = flags
                .clone()
                .try_get_matches_from([argument])
                .and_then(|matches| Options::from_arg_matches(&matches))
                .map_err(|error| anyhow!("{name}: {}", first_line(&error)))?;
            options = options.over(parsed);
        }
        Ok(options)
    }

    /// Fills what this layer leaves unset from the one below. The file is always the lowest.
    pub fn over(self, lower: Options) -> Options {
        Options {
            cache_dir: self.cache_dir.or(lower.cache_dir),
            cache_size: self.cache_size.or(lower.cache_size),
            memory: self.memory.or(lower.memory),
            min_free: self.min_free.or(lower.min_free),
            metadata_ttl: self.metadata_ttl.or(lower.metadata_ttl),
            max_files: self.max_files.or(lower.max_files),
            search_cores: self.search_cores.or(lower.search_cores),
            frozen: self.frozen.or(lower.frozen),
            shared_cache: self.shared_cache.or(lower.shared_cache),
            shared_cache_key: self.shared_cache_key.or(lower.shared_cache_key),
            shared_cache_no_key: self.shared_cache_no_key.or(lower.shared_cache_no_key),
            shared_cache_ca: self.shared_cache_ca.or(lower.shared_cache_ca),
            shared_cache_name: self.shared_cache_name.or(lower.shared_cache_name),
            read_only: self.read_only.or(lower.read_only),
            allow_other: self.allow_other.or(lower.allow_other),
            no_passthrough: self.no_passthrough.or(lower.no_passthrough),
            max_bandwidth: self.max_bandwidth.or(lower.max_bandwidth),
            max_operations: self.max_operations.or(lower.max_operations),
            trace: self.trace.or(lower.trace),
            metrics_addr: self.metrics_addr.or(lower.metrics_addr),
            config: self.config.or(lower.config),
            ..lower
        }
    }
}

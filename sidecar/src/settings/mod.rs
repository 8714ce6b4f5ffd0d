//! Where a mount's settings come from: flags, then `FOREREAD_*` variables, then the config file, then
//! defaults.
//!
//! They are resolved once, into a [`Launch`] that is handed to each server process. Only limits, the cache
//! size and the tuning are read again later.

mod file;
mod file_keys;
pub mod live;
mod options;
pub mod reload;
mod sharing;
pub mod sizes;
#[cfg(test)]
mod tests;
mod values;

use std::env;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};

pub use self::options::{Options, first_line};
use crate::cache_dir::inventory::Inventory;
use crate::cache_dir::{SOURCES_NAME, defaults};
use crate::children::this_program;
use foreread_host::mount_table::MountTable;
use foreread_host::paths::{as_bytes, disk_size, expand_home, resolve, shown};
use foreread_shared_cache as shared_cache;
use foreread_volume::config::{Config, Limits};

const DEFAULT_CACHE_SIZE: u64 = 200 << 30;
const DEFAULT_MEMORY: u64 = 256 << 20;
const DEFAULT_MIN_FREE: u64 = 1 << 30;
/// As long as an NFS client keeps attributes.
const DEFAULT_TTL: Duration = Duration::from_secs(60);
/// ImageNet-21k fits, in about 4 GB of tables.
const DEFAULT_MAX_FILES: u32 = 20_000_000;

/// Carries a [`Launch`] to the processes that `mount` starts. It is not a setting.
const LAUNCH_VARIABLE: &str = "_FOREREAD_LAUNCH";

/// Where a mount shows.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    /// At a mount point of its own.
    At(&'a Path),
    /// At the source's own path.
    OverSource(Scope),
}

/// Who sees a mount that lies over its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Machine,
    /// The jobs of one user's runs.
    Job,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub config: Config,
    /// Set where the mount point is the source's own path.
    pub in_place: Option<Scope>,
    pub metrics_addr: Option<SocketAddr>,
    /// A mount for runs has none, as each prints its own verdict.
    pub logs_summary: bool,
    pub has_default_cache: bool,
    pub has_default_size: bool,
    /// How many sources share the sizes that were asked for.
    parts: u64,
    /// Absolute, with links left in: a ConfigMap is updated by replacing one.
    #[serde(with = "as_bytes::optional")]
    config_file: Option<PathBuf>,
    /// The flags and variables, which also win over a reloaded file.
    overrides: Options,
}

impl Launch {
    pub fn resolve(source: &Path, place: Place, flags: Options) -> anyhow::Result<Launch> {
        let overrides = flags.over(Options::from_variables(|name| env::var_os(name))?);
        Launch::from_overrides(source, place, overrides)
    }

    /// As [`Launch::resolve`], ignoring the variables.
    pub fn from_overrides(source: &Path, place: Place, overrides: Options) -> anyhow::Result<Launch> {
        let absolute = |path: &Path| resolve(path).with_context(|| format!("cannot find '{}'", shown(path)));
        let config_file =
            overrides.config.as_deref().map(expand_home).map(std::path::absolute).transpose()?;
        let from_file = config_file.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let mut options = overrides.clone().over(from_file);
        let source = absolute(source)?;
        for path in options.paths() {
            *path = absolute(path)?;
        }
        let cache_dir = match &options.cache_dir {
            Some(dir) => dir.clone(),
            None => defaults::parent_for(&source, &MountTable::read()?)?.join(defaults::name_for(&source, 1)),
        };
        let shared_cache = shared_cache_settings(&options, &overrides)?;
        let (has_default_cache, has_default_size) =
            (options.cache_dir.is_none(), options.cache_size.is_none());
        let metrics_addr = options.metrics_addr.as_ref().map(|address| address.value.0);
        let (mountpoint, in_place) = match place {
            Place::At(point) => (absolute(point)?, None),
            Place::OverSource(scope) => (source.clone(), Some(scope)),
        };
        let config = with_defaults(options, in_place, source, mountpoint, cache_dir, shared_cache);
        Ok(Launch {
            config,
            in_place,
            metrics_addr,
            logs_summary: true,
            has_default_cache,
            has_default_size,
            parts: 1,
            config_file,
            overrides,
        })
    }

    /// Makes these the settings for one of a run's `count` sources. Those that name something in a source, or that
    /// only one mount can have, stay with the first.
    pub fn make_part(&mut self, index: usize, count: usize) {
        (self.logs_summary, self.parts) = (false, count as u64);
        self.config = self.divided(self.config.clone());
        if index == 0 {
            return;
        }
        let config = &mut self.config;
        (config.trace, config.frozen, self.metrics_addr, self.config_file) = (None, None, None, None);
        config.limits.rules.retain(|rule| rule.directory.is_none());
        if let Some(shared) = &mut config.shared_cache {
            shared.name = None;
        }
        if !self.has_default_cache {
            config.cache_dir =
                config.cache_dir.join(SOURCES_NAME).join(defaults::name_for(&config.source, 1));
        }
    }

    /// Whether the cache's size follows the budget of the user's default caches.
    pub fn is_sized_by_budget(&self) -> bool {
        self.has_default_cache && self.has_default_size
    }

    /// The most that the cache may hold now.
    fn present_size(&self) -> u64 {
        let parent = self.config.cache_dir.parent().filter(|_| self.is_sized_by_budget());
        parent.map_or(u64::MAX, |parent| Inventory::of(parent).budget()).min(self.config.cache_size)
    }

    fn divided(&self, config: Config) -> Config {
        let cache_size = config.cache_size / if self.is_sized_by_budget() { 1 } else { self.parts };
        Config { cache_size, memory: config.memory / self.parts, ..config }
    }

    /// One of the hidden commands, which gets these settings.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = this_program("foreread", subcommand);
        // Nothing in it can fail to serialize, and the child would refuse an empty text.
        command.env(LAUNCH_VARIABLE, serde_json::to_string(self).unwrap_or_default());
        command.arg(&self.config.mountpoint);
        command
    }

    /// The first step of a process that [`Launch::command`] started.
    pub fn inherited() -> anyhow::Result<Launch> {
        // It would show as "exe" otherwise.
        let _ = rustix::thread::set_name(c"foreread");
        let text = env::var(LAUNCH_VARIABLE).context("this command is internal; run `foreread mount`")?;
        serde_json::from_str(&text).context("cannot read the settings handed over by `foreread mount`")
    }

    /// The settings that a mount would get from the config file as it is now, in the same directories.
    fn reread(&self, path: &Path) -> anyhow::Result<Config> {
        let Config { source, mountpoint, cache_dir, trace, frozen, shared_cache, .. } = self.config.clone();
        let mut options = self.overrides.clone().over(file::read(path)?);
        (options.trace, options.frozen) = (trace, frozen);
        let shared_cache = options
            .shared_cache
            .clone()
            .map(|url| shared_cache::Settings { url: url.value, ..shared_cache.unwrap_or_default() });
        Ok(self.divided(with_defaults(options, self.in_place, source, mountpoint, cache_dir, shared_cache)))
    }
}

/// The view that the flags, the variables or the config file name.
pub fn frozen_view(flags: Options) -> anyhow::Result<Option<PathBuf>> {
    let overrides = flags.over(Options::from_variables(|name| env::var_os(name))?);
    let from_file = overrides.config.as_deref().map(|path| file::read(&expand_home(path))).transpose()?;
    Ok(overrides.over(from_file.unwrap_or_default()).frozen.as_deref().map(resolve).transpose()?)
}

/// The other settings of the shared cache are idle without it, so one config file can serve with and without.
///
/// A config file that names a Valkey and no key still mounts, as nobody may be there to mend it. That Valkey is not
/// used, and `status` says why.
fn shared_cache_settings(
    options: &Options,
    overrides: &Options,
) -> anyhow::Result<Option<shared_cache::Settings>> {
    let Some(url) = &options.shared_cache else { return Ok(None) };
    let secret = match &options.shared_cache_key {
        Some(file) => Some(shared_cache::Secret::read(file)?),
        None if options.shared_cache_no_key == Some(true) => Some(shared_cache::Secret::KNOWN_TO_ALL),
        None => None,
    };
    let (authority, name) = (options.shared_cache_ca.clone(), options.shared_cache_name.clone());
    let settings = shared_cache::Settings::new(url.value.clone(), secret, authority, name)?;
    if settings.secret.is_none() && overrides.shared_cache.is_some() {
        anyhow::bail!("--shared-cache needs a key; {}", shared_cache::KEY_REMEDY);
    }
    Ok(Some(settings))
}

fn with_defaults(
    options: Options,
    in_place: Option<Scope>,
    source: PathBuf,
    mountpoint: PathBuf,
    cache_dir: PathBuf,
    shared_cache: Option<shared_cache::Settings>,
) -> Config {
    let disk = disk_size(&cache_dir).unwrap_or(u64::MAX);
    Config {
        source,
        mountpoint,
        cache_dir,
        shared_cache,
        trace: options.trace,
        frozen: options.frozen,
        cache_size: options.cache_size.map_or(DEFAULT_CACHE_SIZE.min(disk / 2), |size| size.value.0),
        memory: options.memory.map_or(DEFAULT_MEMORY, |size| size.value.0),
        min_free: options.min_free.map_or(DEFAULT_MIN_FREE.min(disk / 20), |size| size.value.0),
        ttl_covers_all_files: options.metadata_ttl.is_some(),
        metadata_ttl: options.metadata_ttl.map_or(Some(DEFAULT_TTL), |ttl| ttl.value.0),
        max_files: options.max_files.map_or(DEFAULT_MAX_FILES, |count| count.value.0),
        search_cores: options.search_cores.map(|count| count.value.0),
        read_only: options.read_only.unwrap_or(false),
        // Otherwise the machine's other users would lose the source.
        allow_other: options.allow_other.unwrap_or(in_place == Some(Scope::Machine)),
        passthrough: !options.no_passthrough.unwrap_or(false),
        limits: Limits {
            source_bytes: options.max_bandwidth.and_then(|rate| rate.value.0),
            source_operations: options.max_operations.and_then(|rate| rate.value.0),
            rules: options.limit.into_iter().map(|rule| rule.into_inner().into()).collect(),
        },
        tuning: options.tuning,
    }
}

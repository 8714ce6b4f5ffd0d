//! `foreread cache`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use foreread_host::paths::{resolve, shown};
use foreread_proto::units::format_size;

use super::wording::seconds;
use crate::cache_dir::defaults;
use crate::cache_dir::inventory::{Cache, Inventory};

#[derive(Args)]
pub struct CacheArgs {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Show each cache, and the budget that they share. This is the default
    List,
    /// Delete the caches that no mount is using, with their pins
    Clear {
        /// Only the caches of these sources, or in these directories
        #[arg(value_name = "SOURCE")]
        sources: Vec<PathBuf>,
    },
}

impl CacheArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let inventories = defaults::parents().map(|parent| (Inventory::of(&parent), parent));
        let inventories: Vec<_> = inventories.collect();
        match self.action {
            None | Some(Action::List) => Ok(list(&inventories)?),
            Some(Action::Clear { sources }) => {
                inventories.iter().for_each(|(inventory, _)| inventory.empty_trash());
                let caches: Vec<_> =
                    inventories.iter().flat_map(|(inventory, _)| &inventory.caches).collect();
                clear(&caches, &sources)
            }
        }
    }
}

fn list(inventories: &[(Inventory, PathBuf)]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let used: Vec<_> = inventories.iter().filter(|(inventory, _)| !inventory.caches.is_empty()).collect();
    if used.is_empty() {
        return writeln!(out, "there is no default cache");
    }
    for (inventory, parent) in used {
        let total = inventory.caches.iter().map(|cache| cache.record.bytes).fold(0, u64::saturating_add);
        writeln!(
            out,
            "{}: {} of a budget of {}",
            shown(parent),
            format_size(total),
            format_size(inventory.budget())
        )?;
        for cache in inventory.caches.iter().rev() {
            writeln!(out, "{:>11}  {}  ({})", format_size(cache.record.bytes), name(cache), state(cache))?;
        }
    }
    Ok(())
}

fn name(cache: &Cache) -> String {
    shown(cache.record.source.as_ref().unwrap_or(&cache.dir))
}

fn state(cache: &Cache) -> String {
    let last_used = UNIX_EPOCH.checked_add(Duration::from_millis(cache.record.last_used));
    let idle = last_used.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    let state =
        if cache.is_in_use { "in use".into() } else { format!("idle for {}", seconds(idle.as_secs_f64())) };
    match cache.record.pinned_bytes {
        0 => state,
        pinned => format!("{state}, {} pinned", format_size(pinned)),
    }
}

fn is_named(cache: &Cache, path: &Path) -> bool {
    cache.dir == path
        || cache.record.source.as_deref() == Some(path)
        || cache.dir.ends_with(defaults::name_for(path, 1))
}

fn clear(caches: &[&Cache], sources: &[PathBuf]) -> anyhow::Result<()> {
    let sources: Vec<_> = sources.iter().map(|source| resolve(source)).collect::<io::Result<_>>()?;
    for source in &sources {
        let is_known = caches.iter().any(|cache| is_named(cache, source));
        ensure!(is_known, "there is no default cache of {}; `foreread cache` lists them", shown(source));
    }
    let is_chosen =
        |cache: &&&Cache| sources.is_empty() || sources.iter().any(|source| is_named(cache, source));
    let mut in_use = Vec::new();
    for cache in caches.iter().filter(is_chosen) {
        match cache.remove().with_context(|| format!("cannot delete {}", shown(&cache.dir)))? {
            true => {
                _ = writeln!(io::stdout(), "cleared {} ({})", name(cache), format_size(cache.record.bytes))
            }
            false => in_use.push(name(cache)),
        }
    }
    ensure!(
        in_use.is_empty(),
        "a mount is using the cache of {}; end it first, or empty the cache with `foreread evict`",
        in_use.join(" and ")
    );
    Ok(())
}

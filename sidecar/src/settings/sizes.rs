//! Warnings about sizes that are valid, but probably not what the user meant.

use foreread_host::paths::{disk_size, shown};
use foreread_proto::units::format_size;
use foreread_volume::config::Config;

/// Nobody means fewer bytes than this, other than none. `--cache-size 4096` is more likely megabytes.
const SMALLEST_MEANT: u64 = 64 << 10;

pub fn warn_of_unlikely(config: &Config) {
    for (flag, bytes) in [("--cache-size", config.cache_size), ("--memory", config.memory)] {
        if (1..SMALLEST_MEANT).contains(&bytes) {
            tracing::warn!(
                "{flag} is only {bytes} bytes; if you meant more, add a unit, as in 20GiB or 500MiB"
            );
        }
    }
    if let Some(disk) = disk_size(&config.cache_dir).filter(|&disk| disk < config.cache_size) {
        tracing::warn!(
            "--cache-size is {}, but the disk of {} holds only {}; choose a --cache-dir on a larger disk, or the \
             cache will stop growing when this one is nearly full",
            format_size(config.cache_size),
            shown(&config.cache_dir),
            format_size(disk)
        );
    }
}

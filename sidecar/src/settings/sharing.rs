//! Whose settings hold when runs share a mount.

use anyhow::{bail, ensure};
use foreread_host::paths::shown;
use foreread_proto::units::format_size;

use super::Launch;

impl Launch {
    /// Whether a job that asked for `wanted` would get the same results from this mount. An error says why not.
    pub fn check_serves(&self, wanted: &Launch) -> anyhow::Result<()> {
        let (ours, theirs) = (&self.config, &wanted.config);
        let is_in_place = self.in_place.is_some() && wanted.in_place.is_some();
        let is_at_same_point = (&ours.source, &ours.mountpoint) == (&theirs.source, &theirs.mountpoint);
        ensure!(is_in_place || is_at_same_point, "it is mounted at {}", shown(&ours.mountpoint));
        let differences = [
            ("--read-only", ours.read_only != theirs.read_only),
            ("--frozen", ours.frozen != theirs.frozen),
            ("--allow-other", ours.allow_other != theirs.allow_other),
            (
                "--metadata-ttl",
                (ours.metadata_ttl, ours.ttl_covers_all_files)
                    != (theirs.metadata_ttl, theirs.ttl_covers_all_files),
            ),
        ];
        if let Some((flag, _)) = differences.iter().find(|(_, differs)| *differs) {
            bail!("its {flag} differs");
        }
        let changes_files = ours.read_only || ours.frozen.is_some();
        ensure!(ours.source == theirs.source || !changes_files, "it is read-only or frozen");
        Ok(())
    }

    /// Logs that the mount was made.
    pub fn announce(&self) {
        tracing::info!("mounted {}", self.description());
    }

    /// Logs that a run which asked for `wanted` has joined this mount.
    pub fn announce_to(&self, wanted: &Launch) {
        tracing::info!(
            "another run has mounted {}; this run shares it, and its settings",
            self.description()
        );
        let ignored = self.overrules(wanted);
        if !ignored.is_empty() {
            tracing::warn!(
                "an earlier run's settings hold for the mount, so this run's {} had no effect",
                ignored.join(", ")
            );
        }
    }

    fn description(&self) -> String {
        let config = &self.config;
        let place = match self.in_place {
            Some(_) => "in place".to_owned(),
            None => format!("at {}", shown(&config.mountpoint)),
        };
        let (source, size) = (shown(&config.source), format_size(self.present_size()));
        format!("{source} {place}, with up to {size} of cache in {}", shown(&config.cache_dir))
    }

    /// The settings in which `wanted` differs, without those that it left to their default.
    fn overrules(&self, wanted: &Launch) -> Vec<&'static str> {
        let (ours, theirs) = (&self.config, &wanted.config);
        let differences = [
            ("--cache-dir", !wanted.has_default_cache && !ours.cache_dir.starts_with(&theirs.cache_dir)),
            ("--cache-size", !wanted.has_default_size && ours.cache_size != theirs.cache_size),
            ("--memory", wanted.overrides.memory.is_some() && ours.memory != theirs.memory),
            ("--trace", theirs.trace.is_some() && ours.trace != theirs.trace),
            ("--shared-cache", theirs.shared_cache.is_some() && ours.shared_cache != theirs.shared_cache),
            ("--metrics-addr", wanted.metrics_addr.is_some() && self.metrics_addr != wanted.metrics_addr),
            ("--no-passthrough", !theirs.passthrough && ours.passthrough),
            ("limits", theirs.limits != Default::default() && ours.limits != theirs.limits),
        ];
        differences.into_iter().filter(|(_, differs)| *differs).map(|(flag, _)| flag).collect()
    }
}

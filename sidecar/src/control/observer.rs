//! Takes the reports of a running mount.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_host::paths::shown;
use foreread_proto::control as api;
use foreread_volume::config::Config;
use foreread_volume::steer::Steer;
use parking_lot::Mutex;
use tokio::task::JoinError;

use super::report::Report;
use crate::settings::reload::Complaint;

/// `run` repeats its note of a bypass more often than this, so the problem goes away with the job.
pub const BYPASS_SHOWN_FOR: Duration = Duration::from_secs(15);

pub struct Observer {
    pub config: Config,
    pub steer: Arc<dyn Steer>,
    pub complaint: Complaint,
    /// A file that a job reads past the mount, and when `run` last said so.
    pub bypass: Mutex<Option<(PathBuf, Instant)>>,
}

impl Observer {
    pub async fn status(self: Arc<Self>) -> Result<api::Status, JoinError> {
        Ok(self.report().await?.status)
    }

    pub async fn report(self: Arc<Self>) -> Result<Report, JoinError> {
        // A snapshot takes the mount's locks, which must not hold up a health check.
        tokio::task::spawn_blocking(move || {
            let Config { source, mountpoint, .. } = &self.config;
            let mut report = Report::new(&self.config, &self.steer.snapshot());
            let bypass = self.bypass.lock().clone().filter(|(_, noted)| noted.elapsed() < BYPASS_SHOWN_FOR);
            report.status.problems.extend(self.complaint.lock().clone());
            report.status.problems.extend(bypass.map(|(file, _)| bypass_problem(&file, source, mountpoint)));
            report
        })
        .await
    }
}

pub fn bypass_problem(file: &Path, source: &Path, mountpoint: &Path) -> String {
    let remedy = match file.starts_with(source) {
        true => format!("use {} in its paths, or give no mount point, to mount in place", shown(mountpoint)),
        false => "give `foreread run` a source that holds it, with --also".to_owned(),
    };
    format!("a job reads {} past the mount, straight from the NAS; {remedy}", shown(file))
}

//! The commands' end of the control socket. Its calls block.

use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use foreread_host::mount_table::MountEntry;
use foreread_host::paths::shown;
use foreread_proto::control::control_client::ControlClient;
use foreread_proto::control::hint_request::Hint;
use foreread_proto::control::reports_client::ReportsClient;
use foreread_proto::control::{self as api, MAX_MESSAGE_BYTES, Operation};
use foreread_volume::steer::{PathHint, PathRange};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::{Channel, Endpoint};

use super::report::Report;
use super::socket;
use super::status::terminal_safe;
use crate::cache_dir;

/// How long a server may take to start or restart, or to tell its status.
const PATIENCE: Duration = Duration::from_secs(10);

/// Even the longest paths fit a message.
const PATHS_IN_A_MESSAGE: usize = MAX_MESSAGE_BYTES / (2 * libc::PATH_MAX as usize);
const INDICES_IN_A_MESSAGE: usize = 1 << 16;

pub struct Client {
    control: ControlClient<Channel>,
    reports: ReportsClient<Channel>,
    runtime: Runtime,
}

impl Client {
    pub fn connect(mount: &MountEntry) -> anyhow::Result<Client> {
        let runtime = super::runtime()?;
        let cache_dir = mount.cache_dir().to_owned();
        let connector = tower::service_fn(move |_| {
            let cache_dir = cache_dir.clone();
            async move { connect_patiently(&cache_dir).await.map(TokioIo::new) }
        });
        // The connector ignores the address.
        let endpoint = Endpoint::from_static("http://localhost");
        let channel = runtime
            .block_on(endpoint.connect_with_connector(connector))
            .map_err(|error| unreachable_mount(mount, &error.into()))?;
        Ok(Client {
            control: ControlClient::new(channel.clone()),
            reports: ReportsClient::new(channel),
            runtime,
        })
    }

    pub fn status(&mut self) -> anyhow::Result<api::Status> {
        answer(&self.runtime, self.control.get_status(api::StatusRequest {}))?.map_err(refusal)
    }

    pub fn report(&mut self) -> anyhow::Result<Report> {
        let report =
            answer(&self.runtime, self.reports.get_report(api::StatusRequest {}))?.map_err(refusal)?;
        Ok(Report { status: report.status.unwrap_or_default(), usage: report.usage.unwrap_or_default() })
    }

    pub fn end_run(&mut self) -> anyhow::Result<api::Usage> {
        answer(&self.runtime, self.reports.end_run(api::StatusRequest {}))?.map_err(refusal)
    }

    pub fn note_bypass(&mut self, file: &Path) -> anyhow::Result<()> {
        let bypass = api::Bypass { path: file.to_owned().into_os_string().into_vec() };
        answer(&self.runtime, self.reports.note_bypass(bypass))?.map(drop).map_err(refusal)
    }

    pub fn apply(
        &mut self,
        operation: Operation,
        paths: Vec<PathBuf>,
        mut report: impl FnMut(&api::Progress),
    ) -> anyhow::Result<api::Progress> {
        let messages =
            path_batches(paths).map(move |paths| api::ApplyRequest { operation: operation.into(), paths });
        let call = async {
            let mut replies = self.control.apply(tokio_stream::iter(messages)).await?.into_inner();
            let mut last = None;
            while let Some(progress) = replies.message().await? {
                report(last.insert(progress));
            }
            Ok(last)
        };
        self.runtime
            .block_on(call)
            .map_err(refusal)?
            .context("the mount's server gave no result; see its log")
    }

    /// Returns how many of the hint's paths were not found.
    pub fn hint(&mut self, hint: PathHint) -> anyhow::Result<u64> {
        let of_paths = |paths, kind: fn(api::Paths) -> Hint| {
            path_batches(paths).map(|paths| kind(api::Paths { paths })).collect()
        };
        let parts: Vec<Hint> = match hint {
            PathHint::Seed(seed) => vec![Hint::Seed(seed)],
            PathHint::List(paths) => of_paths(paths, Hint::List),
            PathHint::Order(paths) => of_paths(paths, Hint::Order),
            PathHint::Ranges { paths, ranges } => ranges
                .chunks(PATHS_IN_A_MESSAGE)
                .map(|part| Hint::Ranges(ranges_message(&paths, part)))
                .collect(),
            PathHint::Indices { len, indices } => indices
                .chunks(INDICES_IN_A_MESSAGE)
                .map(|part| Hint::Indices(api::Indices { len, indices: part.to_vec() }))
                .collect(),
        };
        let messages = parts.into_iter().map(|part| api::HintRequest { hint: Some(part) });
        let reply = self.runtime.block_on(self.control.hint(tokio_stream::iter(messages)));
        Ok(reply.map_err(refusal)?.into_inner().not_found)
    }
}

/// For a call that never waits for the source.
fn answer<T>(
    runtime: &Runtime,
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
) -> anyhow::Result<tonic::Result<T>> {
    let reply = runtime.block_on(async { timeout(PATIENCE, call).await });
    Ok(reply
        .map_err(|_| anyhow!("the mount's server does not answer; see its log"))?
        .map(tonic::Response::into_inner))
}

/// Holds only the paths that these ranges need.
fn ranges_message(paths: &[PathBuf], ranges: &[PathRange]) -> api::Ranges {
    let mut message = api::Ranges::default();
    let mut indices = std::collections::HashMap::new();
    for &PathRange { path, offset, length } in ranges {
        let path = *indices.entry(path).or_insert_with(|| {
            message.paths.push(paths[path as usize].clone().into_os_string().into_vec());
            message.paths.len() as u32 - 1
        });
        message.ranges.push(api::Range { path, offset, length });
    }
    message
}

fn path_batches(paths: Vec<PathBuf>) -> impl Iterator<Item = Vec<Vec<u8>>> {
    let mut paths = paths.into_iter().map(|path| path.into_os_string().into_vec());
    std::iter::from_fn(move || {
        let batch: Vec<_> = paths.by_ref().take(PATHS_IN_A_MESSAGE).collect();
        (!batch.is_empty()).then_some(batch)
    })
}

/// While the supervisor holds the lock, a missing server is about to be started.
async fn connect_patiently(cache_dir: &Path) -> io::Result<UnixStream> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match socket::connect(cache_dir).await {
            Err(_) if Instant::now() < deadline && cache_dir::is_locked(cache_dir) => {
                sleep(Duration::from_millis(20)).await;
            }
            outcome => return outcome,
        }
    }
}

fn unreachable_mount(mount: &MountEntry, error: &anyhow::Error) -> anyhow::Error {
    let kind = error.chain().find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    let (point, dir) = (shown(&mount.point), shown(mount.cache_dir()));
    match kind {
        Some(ErrorKind::PermissionDenied) => {
            anyhow!("only the user who mounted {point} may see or steer it; run this as that user")
        }
        Some(ErrorKind::NotFound) => anyhow!(
            "the control socket of {point} is not in {dir}; ask in the container that runs the mount, or share that directory if the mount is yours alone"
        ),
        Some(ErrorKind::ConnectionRefused) => {
            anyhow!("the mount at {point} has no server; mount it again, or run `foreread unmount` on it")
        }
        _ => anyhow!("cannot reach the server of {point}: {}; see its log", error.root_cause()),
    }
}

fn refusal(status: tonic::Status) -> anyhow::Error {
    // A status that the server sent has no cause; one that the transport made has.
    match std::error::Error::source(&status) {
        Some(_) => {
            anyhow!("lost the connection to the mount's server; check that it is mounted, and try again")
        }
        None => anyhow!("{}", terminal_safe(status.message())),
    }
}

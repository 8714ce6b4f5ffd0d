//! The gRPC services. Each gathers and checks a request, then calls [`Steer`] on a thread that may wait.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use foreread_host::paths::{shown, stays_below};
use foreread_proto::control::control_server::Control;
use foreread_proto::control::hint_request::Hint;
use foreread_proto::control::reports_server::Reports;
use foreread_proto::control::{self as api, MAX_ITEMS, MAX_PATH_BYTES, Operation};
use foreread_volume::steer::{FileOperation, PathHint, PathRange, Peer, Progress, Steer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status, Streaming};

use super::observer::Observer;
use super::report::{Report, usage};
use super::status::terminal_safe;

/// Each call holds a thread and its paths. Eight ranks that hint at once still fit; more wait their turn.
const CALLS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Service {
    observer: Arc<Observer>,
    steer: Arc<dyn Steer>,
    /// Apart, so that long warm-ups never keep a job's hint waiting.
    operations: Arc<Semaphore>,
    hints: Arc<Semaphore>,
}

impl Service {
    pub fn new(observer: Arc<Observer>, steer: Arc<dyn Steer>) -> Service {
        let turns = || Arc::new(Semaphore::new(CALLS_AT_ONCE));
        Service { observer, steer, operations: turns(), hints: turns() }
    }
}

#[tonic::async_trait]
impl Control for Service {
    type ApplyStream = ReceiverStream<Result<api::Progress, Status>>;

    async fn get_status(&self, _: Request<api::StatusRequest>) -> Result<Response<api::Status>, Status> {
        self.observer.clone().status().await.map(Response::new).map_err(internal)
    }

    async fn apply(
        &self,
        request: Request<Streaming<api::ApplyRequest>>,
    ) -> Result<Response<Self::ApplyStream>, Status> {
        let peer = peer(&request)?;
        let turn = take_turn(&self.operations).await?;
        let (operation, paths) = gather_operation(request.into_inner()).await?;
        let (sender, replies) = mpsc::channel(1);
        let steer = self.steer.clone();
        spawn_blocking(move || {
            let paths: Vec<&Path> = paths.iter().map(PathBuf::as_path).collect();
            // A slow caller misses reports rather than slows the work.
            let result = apply_and_count(&*steer, peer, operation, &paths, &mut |so_far| {
                if let Ok(slot) = sender.try_reserve() {
                    slot.send(Ok(progress(so_far)));
                }
                !sender.is_closed()
            });
            drop(turn);
            let _ = sender.blocking_send(Ok(progress(&result)));
        });
        Ok(Response::new(ReceiverStream::new(replies)))
    }

    async fn hint(
        &self,
        request: Request<Streaming<api::HintRequest>>,
    ) -> Result<Response<api::HintReply>, Status> {
        let peer = peer(&request)?;
        let turn = take_turn(&self.hints).await?;
        let hint = gather_hint(request.into_inner()).await?;
        let steer = self.steer.clone();
        let outcome = spawn_blocking(move || {
            let _turn = turn;
            steer.hint(peer, hint)
        });
        Ok(Response::new(api::HintReply { not_found: outcome.await.map_err(internal)?? }))
    }
}

#[tonic::async_trait]
impl Reports for Service {
    async fn get_report(&self, _: Request<api::StatusRequest>) -> Result<Response<api::Report>, Status> {
        let Report { status, usage } = self.observer.clone().report().await.map_err(internal)?;
        Ok(Response::new(api::Report { status: Some(status), usage: Some(usage) }))
    }

    async fn end_run(&self, request: Request<api::StatusRequest>) -> Result<Response<api::Usage>, Status> {
        let (run, steer) = (peer(&request)?.pid, self.steer.clone());
        let own = spawn_blocking(move || steer.end_run(run)).await.map_err(internal)?;
        Ok(Response::new(usage(&own)))
    }

    async fn note_bypass(&self, request: Request<api::Bypass>) -> Result<Response<api::BypassReply>, Status> {
        let path = request.into_inner().path;
        if path.len() >= libc::PATH_MAX as usize || !path.starts_with(b"/") {
            return Err(Status::invalid_argument("give an absolute path, shorter than PATH_MAX"));
        }
        *self.observer.bypass.lock() = Some((OsString::from_vec(path).into(), Instant::now()));
        Ok(Response::new(api::BypassReply {}))
    }
}

/// A file counts as cached when its turn ends, but the later files of a warm-up may evict it.
fn apply_and_count(
    steer: &dyn Steer,
    peer: Peer,
    operation: FileOperation,
    paths: &[&Path],
    report: &mut dyn FnMut(&Progress) -> bool,
) -> Progress {
    let evictions = || (operation == FileOperation::Warm).then(|| steer.snapshot().totals.evictions);
    let before = evictions();
    let mut result = steer.apply(peer, operation, paths, report);
    if evictions() != before && report(&result) {
        let left = steer.apply(peer, FileOperation::Check, paths, &mut |_| report(&result));
        (result.files_cached, result.bytes_cached) = (left.files_cached, left.bytes_cached);
    }
    result
}

async fn take_turn(turns: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Status> {
    turns.clone().acquire_owned().await.map_err(internal)
}

fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

fn peer<T>(request: &Request<T>) -> Result<Peer, Status> {
    let credentials = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
    let credentials = credentials.ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
    let pid = credentials.pid().and_then(|pid| pid.try_into().ok()).unwrap_or(0);
    Ok(Peer { uid: credentials.uid(), gid: credentials.gid(), pid })
}

async fn gather_operation(
    mut messages: Streaming<api::ApplyRequest>,
) -> Result<(FileOperation, Vec<PathBuf>), Status> {
    let first = messages.message().await?.unwrap_or_default();
    let operation = match first.operation() {
        Operation::Unspecified => return Err(Status::invalid_argument("name an operation")),
        Operation::Warm => FileOperation::Warm,
        Operation::Check => FileOperation::Check,
        Operation::Pin => FileOperation::Pin,
        Operation::Unpin => FileOperation::Unpin,
        Operation::Evict => FileOperation::Evict,
        Operation::Refresh => FileOperation::Refresh,
    };
    let (mut paths, mut bytes) = (Vec::new(), 0);
    add_paths(&mut paths, &mut bytes, first.paths)?;
    while let Some(message) = messages.message().await? {
        add_paths(&mut paths, &mut bytes, message.paths)?;
    }
    Ok((operation, paths))
}

async fn gather_hint(mut messages: Streaming<api::HintRequest>) -> Result<PathHint, Status> {
    let malformed =
        || Status::invalid_argument("send one seed, or the parts of one list, order, ranges or indices");
    let mut next = messages.message().await?;
    let mut hint = match next.as_ref().and_then(|first| first.hint.as_ref()).ok_or_else(malformed)? {
        Hint::Seed(seed) => PathHint::Seed(*seed),
        Hint::List(_) => PathHint::List(Vec::new()),
        Hint::Order(_) => PathHint::Order(Vec::new()),
        Hint::Ranges(_) => PathHint::Ranges { paths: Vec::new(), ranges: Vec::new() },
        Hint::Indices(part) => PathHint::Indices { len: part.len, indices: Vec::new() },
    };
    let mut bytes = 0;
    while let Some(message) = next {
        match (&mut hint, message.hint.ok_or_else(malformed)?) {
            (PathHint::Seed(seed), Hint::Seed(again)) if *seed == again => {}
            (PathHint::List(paths), Hint::List(part)) | (PathHint::Order(paths), Hint::Order(part)) => {
                add_paths(paths, &mut bytes, part.paths)?;
            }
            (PathHint::Ranges { paths, ranges }, Hint::Ranges(part)) => {
                add_ranges(ranges, paths.len(), &part)?;
                add_paths(paths, &mut bytes, part.paths)?;
            }
            (PathHint::Indices { len, indices }, Hint::Indices(part)) => {
                add_indices(indices, *len, part.indices)?
            }
            _ => return Err(malformed()),
        }
        next = messages.message().await?;
    }
    Ok(hint)
}

fn add_paths(paths: &mut Vec<PathBuf>, bytes: &mut usize, more: Vec<Vec<u8>>) -> Result<(), Status> {
    for path in more {
        *bytes += path.len();
        if paths.len() == MAX_ITEMS || *bytes > MAX_PATH_BYTES {
            return Err(too_long());
        }
        if path.len() >= libc::PATH_MAX as usize || path.contains(&0) {
            return Err(Status::invalid_argument("a path is too long, or holds a NUL byte"));
        }
        let path = PathBuf::from(OsString::from_vec(path));
        if !stays_below(&path) {
            let text = format!("{}: a path is relative to the mount point, without `..`", shown(&path));
            return Err(Status::invalid_argument(text));
        }
        paths.push(path.iter().filter(|&name| name != ".").collect());
    }
    Ok(())
}

/// The part's paths are to follow `earlier_paths` others.
fn add_ranges(ranges: &mut Vec<PathRange>, earlier_paths: usize, part: &api::Ranges) -> Result<(), Status> {
    if ranges.len() + part.ranges.len() > MAX_ITEMS {
        return Err(too_long());
    }
    for &api::Range { path, offset, length } in &part.ranges {
        if path as usize >= part.paths.len() {
            let text = format!("a range has path {path}, but its message has {} paths", part.paths.len());
            return Err(Status::invalid_argument(text));
        }
        ranges.push(PathRange { path: earlier_paths as u32 + path, offset, length });
    }
    Ok(())
}

fn add_indices(indices: &mut Vec<u32>, len: Option<u32>, more: Vec<u32>) -> Result<(), Status> {
    if indices.len() + more.len() > MAX_ITEMS {
        return Err(too_long());
    }
    if let Some((len, index)) = len.zip(more.iter().max()).filter(|&(len, &index)| index >= len) {
        let text = format!("index {index} is outside a dataset of {len}; check the length");
        return Err(Status::invalid_argument(text));
    }
    indices.extend(more);
    Ok(())
}

fn too_long() -> Status {
    Status::resource_exhausted(format!(
        "a request holds at most {MAX_ITEMS} items and 1 GiB of paths; split it"
    ))
}

fn progress(progress: &Progress) -> api::Progress {
    let failure =
        |(path, cause): &(PathBuf, String)| api::Failure { path: shown(path), cause: terminal_safe(cause) };
    api::Progress {
        files_total: progress.files_total,
        files_done: progress.files_done,
        files_cached: progress.files_cached,
        bytes_done: progress.bytes_done,
        bytes_cached: progress.bytes_cached,
        failures: progress.failures,
        errors: progress.errors.iter().map(failure).collect(),
    }
}

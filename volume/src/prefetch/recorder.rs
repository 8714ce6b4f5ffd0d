//! Writes the trace on a thread of its own. What it cannot keep up with is counted, and never waited for.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use foreread_host::paths::shown;
use foreread_predictor::Time;
use foreread_proto::trace::{Header, Record, Writer};

use crate::config::Config;
use crate::counters::Counters;

const MAX_QUEUED: usize = 1 << 17;
/// A crash loses this much of the trace.
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// A disk that hangs must not hold up an unmount.
const FINISH_PATIENCE: Duration = Duration::from_secs(5);

pub struct Recorder {
    records: SyncSender<(Time, Record)>,
    /// Disconnects when the writer ends.
    ended: Receiver<()>,
    dropped: u64,
    counters: Arc<Counters>,
}

impl Recorder {
    /// Each server has a trace of its own: `FILE`, then `FILE.1` and so on.
    pub fn start(
        path: &Path,
        config: &Config,
        restarts: u32,
        counters: Arc<Counters>,
    ) -> anyhow::Result<Recorder> {
        let path = if restarts == 0 { path.into() } else { path.with_added_extension(restarts.to_string()) };
        let header = Header {
            started_unix_ns: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |now| now.as_nanos() as u64),
            source: config.source.clone(),
            cache_bytes: config.cache_size,
            memory_bytes: config.memory,
            metadata_ttl: config.metadata_ttl,
            ttl_covers_all_files: config.ttl_covers_all_files,
        };
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        let file =
            file.with_context(|| format!("cannot write the trace {}; choose another --trace", shown(&path)))?;
        let ((records, queue), (ending, ended)) = (sync_channel(MAX_QUEUED), sync_channel(0));
        std::thread::Builder::new().name("trace".into()).spawn(move || {
            if let Err(error) = Writer::new(file, &header).and_then(|writer| write_all(writer, &queue)) {
                tracing::warn!(
                    "cannot write the trace {}: {error}; it ends here, and the mount goes on",
                    shown(&path)
                );
            }
            drop(ending);
        })?;
        Ok(Recorder { records, ended, dropped: 0, counters })
    }

    pub fn record(&mut self, at: Time, record: Record) {
        if self.dropped > 0 && self.records.try_send((at, Record::Dropped(self.dropped))).is_ok() {
            self.dropped = 0;
        }
        if self.dropped > 0 || self.records.try_send((at, record)).is_err() {
            self.dropped += 1;
            self.counters.trace_events_dropped.add(1);
        }
    }

    pub fn finish(self) {
        if self.dropped > 0 {
            let _ = self.records.try_send((Time::ZERO, Record::Dropped(self.dropped)));
        }
        drop(self.records);
        let _ = self.ended.recv_timeout(FINISH_PATIENCE);
    }
}

fn write_all(mut writer: Writer<File>, queue: &Receiver<(Time, Record)>) -> io::Result<()> {
    while let Ok((at, record)) = queue.recv() {
        writer.write(at, &record)?;
        let due = Instant::now() + FLUSH_INTERVAL;
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            match queue.recv_timeout(left) {
                Ok((at, record)) => writer.write(at, &record)?,
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => break,
            }
        }
        writer.flush()?;
    }
    writer.finish().map(drop)
}

//! Does what the predictor asks of the source.

use std::io::{self, Read};
use std::time::Instant;

use bytes::{Buf, Bytes};
use foreread_fuse_shim::{Error, Result};
use foreread_predictor::index::Manifest;
use foreread_predictor::{Action, Event, FileId, Kind, Outcome};

use crate::cache::chunk_count;
use crate::events::Purpose;
use crate::fetch::{BACKGROUND, Fetcher};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Lane, is_failure};

pub struct Actions {
    fetch: Fetcher,
    /// Directories whose attributes are being refreshed ahead of need.
    refreshes: SingleFlight<FileId, ()>,
}

/// A file's chunks, one after another.
struct Chunks<I> {
    rest: I,
    present: Bytes,
}

impl<I: Iterator<Item = Result<Bytes>>> Read for Chunks<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.present.is_empty() {
            self.present = self.rest.next().transpose()?.unwrap_or_default();
        }
        (&mut self.present).reader().read(buffer)
    }
}

impl Actions {
    pub fn new(fetch: Fetcher) -> Actions {
        Actions { fetch, refreshes: SingleFlight::default() }
    }

    pub fn carry_out(&self, action: Action) -> Outcome {
        let (id, user) = action.target();
        let (fetch, kind) =
            (self.fetch, if matches!(action, Action::List { .. }) { Kind::Dir } else { Kind::File });
        let names = fetch.names.read();
        let ageing: Vec<FileId> = names.ancestry(id).skip(1).filter(|&dir| names.is_ageing(dir)).collect();
        let is_known = names.kind(id) == Some(kind);
        drop(names);
        let Some(user) = fetch.client.users.by_id(user).filter(|_| is_known) else { return Outcome::Refused };
        let (actor, start) = (Actor { user, lane: Lane::Ahead }, Instant::now());
        let fetched = match action {
            Action::Fetch { .. } => self.prefetch(&actor, id),
            Action::Revalidate { .. } => self.revalidate(&actor, id),
            // This cache keeps no ranges, so their readers fetch them.
            Action::FetchRange { .. } => Ok(None),
            Action::List { .. } => fetch.dirs.list(&actor, id).map(|_| Some(0)),
            Action::ReadManifest { .. } => self.read_manifest(&actor, id),
        };
        let took = start.elapsed();
        self.refresh_ancestors(&actor, ageing);
        match fetched {
            Ok(Some(bytes)) => Outcome::Done { bytes, took },
            Ok(None) => Outcome::Skipped,
            // A name that is gone gives ESTALE too.
            Err(Error::Os(errno)) if is_failure(errno) && fetch.names.read().kind(id).is_some() => {
                Outcome::Failed
            }
            Err(_) => Outcome::Refused,
        }
    }

    /// Each of these returns the bytes that came from the source, or `None` if it was not asked.
    fn prefetch(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        self.fetch.files.fetch_whole(actor, file, Purpose::Prefetch, || true)
    }

    fn revalidate(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        let held = || {
            self.fetch
                .cache
                .get(file)
                .filter(|copy| copy.allows(&actor.user, copy.version()) && copy.is_whole())
        };
        let mut asked = None;
        if held().is_some() && self.fetch.names.read().is_ageing(file) {
            asked = self.fetch.stat(actor, file).map(|_| Some(0))?;
        }
        let Some(object) = held() else { return self.prefetch(actor, file) };
        // A copy from an earlier run is read now, so that its open need not.
        object.disk_copy().filter(|copy| !copy.is_checked()).inspect(|copy| copy.check());
        Ok(asked)
    }

    fn read_manifest(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        let fetch = self.fetch;
        let Some(reading) = fetch.files.reading(file, fetch.files.fetch(actor, file, Purpose::Open)?) else {
            return Ok(None);
        };
        let (name, size) = (fetch.names.read().name(file).to_vec(), reading.object.size);
        let rest = (0..chunk_count(size)).map(|index| fetch.chunks.chunk(actor, &reading, index));
        let content = Manifest::parse(&name, size, Chunks { rest, present: Bytes::new() });
        fetch.events.tell(Event::Manifest { file, content });
        Ok(None)
    }

    /// The kernel checks each directory on the way to a file, so those must be fresh as well.
    fn refresh_ancestors(&self, actor: &Actor, ageing: Vec<FileId>) {
        for dir in ageing {
            if let Ok(_turn) = self.refreshes.begin(dir)
                && self.fetch.names.read().is_ageing(dir)
                && self.fetch.stat(actor, dir).is_ok()
            {
                let _ = self.fetch.rights.check_search(&BACKGROUND, actor, dir);
            }
        }
    }
}

//! Does what the predictor asks of the source.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes};
use foreread_fuse_shim::{Error, Result};
use foreread_predictor::index::Manifest;
use foreread_predictor::{Action, Event, Extent, FileId, Kind, Outcome, Tier};

use crate::coherence::Pages;
use crate::events::{Events, Purpose};
use crate::fetch::{Destination, Prefetch, Ranges};
use crate::metadata::{BACKGROUND, Metadata, Recency};
use crate::namespace::Namespace;
use crate::parts::Parts;
use crate::source::{Actor, Client, Lane, is_failure};
use crate::store::{CHUNK, Place, chunk_range};

pub struct Actions {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    prefetch: Arc<Prefetch>,
    ranges: Arc<Ranges>,
    pages: Arc<Pages>,
    events: Arc<Events>,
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
    pub fn new(parts: &Parts) -> Actions {
        Actions {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            client: parts.client.clone(),
            prefetch: parts.prefetch.clone(),
            ranges: parts.ranges.clone(),
            pages: parts.pages.clone(),
            events: parts.events.clone(),
        }
    }

    pub fn carry_out(&self, action: Action) -> Outcome {
        let (id, user) = action.target();
        let kind = if matches!(action, Action::List { .. }) { Kind::Dir } else { Kind::File };
        let is_known = self.names.read().kind(id) == Some(kind);
        let Some(user) = self.client.users().by_id(user).filter(|_| is_known) else {
            return Outcome::Refused;
        };
        let (actor, start) = (Actor { user, lane: Lane::Ahead }, Instant::now());
        let fetched = match action {
            Action::Fetch { vouched, .. } => {
                self.prefetch.whole(&actor, id, Purpose::Prefetch, vouched, || true)
            }
            Action::FetchRange { extent, tier, ahead, .. } => self.fetch_range(&actor, extent, tier, ahead),
            Action::Revalidate { vouched, .. } => self.revalidate(&actor, id, vouched),
            Action::List { .. } => self.metadata.list(&BACKGROUND, &actor, id, Recency::Now).map(|_| Some(0)),
            Action::ReadManifest { .. } => self.read_manifest(&actor, id),
        };
        match fetched {
            Ok(Some(bytes)) => Outcome::Done { bytes, took: start.elapsed() },
            Ok(None) => Outcome::Skipped,
            // A name that is gone gives ESTALE too.
            Err(Error::Os(errno)) if is_failure(errno) && self.names.read().kind(id).is_some() => {
                Outcome::Failed
            }
            Err(_) => Outcome::Refused,
        }
    }

    /// Each of these returns the bytes that came from the source, or `None` if it was not asked.
    fn fetch_range(&self, actor: &Actor, extent: Extent, tier: Tier, ahead: bool) -> Result<Option<u64>> {
        let content = self.prefetch.content_of(actor, extent.file)?;
        let range = extent.offset..content.size.min(extent.offset.saturating_add(extent.len));
        if range.is_empty() {
            return Ok(None);
        }
        let destination = Destination::Planned { on_disk: tier == Tier::Disk };
        self.prefetch.with_transfer(actor, &content, destination, |transfer| {
            let fetched = self.ranges.fill(transfer, range.clone())?;
            if ahead
                && content.is_mapped()
                && let Some(bytes) = self.ranges.read_held(&content, range.clone())
            {
                self.pages.store(&content, range.start, &bytes);
            }
            Ok(Some(fetched).filter(|&bytes| bytes > 0))
        })
    }

    fn revalidate(&self, actor: &Actor, file: FileId, vouched: bool) -> Result<Option<u64>> {
        let content = self.prefetch.revalidate(actor, file, vouched)?;
        // A whole copy from an earlier run is read now, so that its open need not.
        if let Some(content) =
            content.filter(|content| content.place() != Place::ByRange && !content.disk.is_checked())
        {
            content.disk.check();
        }
        Ok(Some(0))
    }

    fn read_manifest(&self, actor: &Actor, file: FileId) -> Result<Option<u64>> {
        let content = self.prefetch.content_of(actor, file)?;
        let (name, size) = (self.names.read().name(file).to_vec(), content.size);
        let manifest = self.prefetch.with_transfer(actor, &content, Destination::AsPlaced, |transfer| {
            let rest =
                (0..size.div_ceil(CHUNK)).map(|index| self.ranges.read(transfer, chunk_range(size, index)));
            Manifest::parse(&name, size, Chunks { rest, present: Bytes::new() })
        });
        self.events.tell(Event::Manifest { file, content: manifest });
        Ok(None)
    }
}

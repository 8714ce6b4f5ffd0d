//! Gets the present version of a file: opens it on the source, finds it room, and reads it if it is small.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foreread_fuse_shim::Result;
use foreread_predictor::{FileId, Tier};
use foreread_proto::trace::Record;
use rustix::fs::OFlags;

use crate::volume::Volume;
use crate::volume::cache::{Body, CHUNK, DiskCopy, Object};
use crate::volume::plan::Message;
use crate::volume::requests::Asked;
use crate::volume::source::{
    Actor, Freshness, Lane, ONE_REQUEST, SourceFile, Traffic, ask_for, read_at, read_past_pages,
};
use crate::volume::version::Version;

/// A file that changes under this many fetches in a row is not cached.
const ATTEMPTS: u32 = 3;
/// The requests of a small file go out together, so a writer elsewhere can come between them only if some
/// are held up. After a read this slow, or this long after the open, the server is asked whether one did.
const SLOW_READ: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A reader waits, so the file is served even where it cannot be kept.
    Open,
    Prefetch,
    /// A user wants it on disk.
    Keep {
        pin: bool,
    },
}

pub struct Fetched {
    pub object: Arc<Object>,
    /// Of a large file, which is yet to be read.
    pub source: Option<Arc<SourceFile>>,
    /// What came from the source. `None` if it was not even asked.
    pub bytes: Option<u64>,
}

impl Purpose {
    fn is_met_by(self, object: &Object) -> bool {
        object.is_readable() && (object.disk_copy().is_some() || !matches!(self, Purpose::Keep { .. }))
    }
}

impl Volume {
    /// `None` if the file keeps changing, or if no reader waits and there is no room for it.
    pub(in crate::volume) fn fetch(
        &self,
        actor: &Actor,
        file: FileId,
        purpose: Purpose,
    ) -> Result<Option<Fetched>> {
        let (lead, shared) = match self.transfers.fetches.begin(file) {
            Ok(lead) => (Some(lead), None),
            Err(flight) => {
                let shared = flight.wait();
                (self.transfers.fetches.begin(file).ok(), shared)
            }
        };
        let state = self.state();
        let mut held = state.copies.get(&file).into_iter().chain(&shared);
        let held = held
            .find(|object| state.is_current(file, object, &actor.user) && purpose.is_met_by(object))
            .cloned();
        drop(state);
        let fetched = match held {
            Some(object) => Some(Fetched { object, source: None, bytes: None }),
            None => self.fetch_from_source(actor, file, purpose)?,
        };
        if let (Some(lead), Some(fetched)) = (lead, &fetched) {
            lead.finish(fetched.object.clone());
        }
        let Some(mut fetched) = fetched else { return Ok(None) };
        if let Some(source) =
            fetched.source.take_if(|_| fetched.object.is_whole() || fetched.object.is_small())
            && actor.lane == Lane::Demand
        {
            self.transfers.descriptors.close(source);
        }
        Ok(Some(fetched))
    }

    fn fetch_from_source(&self, actor: &Actor, file: FileId, purpose: Purpose) -> Result<Option<Fetched>> {
        for _ in 0..ATTEMPTS {
            let (source, attr, asked) = self.open_source(actor, file, OFlags::RDONLY)?;
            let (version, opened) = (Version::of(&attr), Instant::now());
            let mut state = self.state();
            state.record(file, &attr, &asked)?;
            let is_same =
                |copy: &&Arc<Object>| copy.version == version && copy.is_settled && purpose.is_met_by(copy);
            let copy = state.copies.get(&file).filter(is_same).cloned();
            drop(state);
            if let Some(object) = copy {
                object.allow(&actor.user);
                return Ok(Some(Fetched { object, source: Some(source), bytes: Some(0) }));
            }

            let Some(object) = self.place(actor, file, version, &asked, purpose) else { return Ok(None) };
            if !object.is_small() {
                return Ok(Some(Fetched { object, source: Some(source), bytes: Some(0) }));
            }
            // The pages of a file that only passes through RAM may yet save the next epoch a transfer. Some
            // sources take a direct read one piece at a time, which a waiting reader would feel.
            let is_direct =
                object.disk_copy().is_some() && actor.lane == Lane::Ahead && !self.source.tree.is_local();
            match self.read_whole(actor, &source, version, opened, is_direct) {
                Ok(Some((bytes, took))) => {
                    self.note_fetched(actor, file, version.size, asked.took + took);
                    self.keep_chunk(file, &object, 0, &bytes);
                    return Ok(Some(Fetched { object, source: Some(source), bytes: Some(version.size) }));
                }
                torn_or_failed => {
                    self.state().discard_object(file, &object);
                    torn_or_failed?;
                    self.state().names.doubt_attr(file);
                }
            }
        }
        Ok(None)
    }

    /// `None` if the file changed meanwhile.
    fn read_whole(
        &self,
        actor: &Actor,
        source: &SourceFile,
        version: Version,
        opened: Instant,
        is_direct: bool,
    ) -> Result<Option<(Bytes, Duration)>> {
        Ok(self.source.on_file(actor, source, Traffic::Read(version.size), |fd| {
            let (start, is_one_request) = (Instant::now(), version.size <= ONE_REQUEST);
            let bytes = match is_direct.then(|| read_past_pages(fd, version.size as usize)).flatten() {
                Some(bytes) => bytes,
                None => {
                    if !is_one_request {
                        ask_for(fd, 0, version.size);
                    }
                    read_at(fd, 0, version.size as usize)?.into()
                }
            };
            let (took, is_resized) = (start.elapsed(), bytes.len() as u64 != version.size);
            let is_suspect =
                is_resized || start - opened > SLOW_READ || (!is_one_request && took > SLOW_READ);
            let after = self
                .source
                .tree
                .stat_after_read(fd, if is_suspect { Freshness::FromServer } else { Freshness::AsShown })?;
            Ok((!is_resized && Version::of(&after) == version).then_some((bytes, took)))
        })?)
    }

    /// Makes an empty object where the predictor has room for it.
    fn place(
        &self,
        actor: &Actor,
        file: FileId,
        version: Version,
        asked: &Asked,
        purpose: Purpose,
    ) -> Option<Arc<Object>> {
        let mut planner = self.planner();
        let mut state = self.state();
        let is_latest = state.still_holds(file, asked)
            && state.names.attr(file).is_some_and(|attr| Version::of(&attr) == version);
        let mut tier = None;
        if is_latest {
            let pin = state.names.is_pinned(file) || purpose == Purpose::Keep { pin: true };
            let now = planner.now();
            let placement = match pin || matches!(purpose, Purpose::Keep { .. }) {
                true => planner.engine.place_on_disk(now, file, version.size, pin),
                false => planner.engine.place(now, file, version.size),
            };
            self.evict_all(&mut state, placement.evict);
            state.evict(file);
            state.names.set_pinned(file, pin && placement.tier.is_some());
            tier = placement.tier;
        }
        let key = self.store.new_key();
        let body = match tier {
            Some(Tier::Disk) => Some(Body::Disk(DiskCopy::new(self.store.clone(), key, version.size))),
            Some(Tier::Memory) => Some(Body::in_memory(version.size)),
            None if purpose != Purpose::Open => None,
            None if version.size <= CHUNK => Some(Body::in_memory(version.size)),
            None => Some(Body::Passing),
        };
        let object = body.map(|body| {
            Arc::new(Object::new(key, version, version.is_settled(), actor.user.fingerprint, body))
        });
        if let (Some(object), Some(_)) = (&object, tier) {
            state.copies.insert(file, object.clone());
        }
        // The evicted files are unlinked as the state is let go, and the planner must not wait for that.
        drop(planner);
        object
    }

    pub(super) fn note_fetched(&self, actor: &Actor, file: FileId, bytes: u64, took: Duration) {
        if self.config.trace.is_some() {
            let demand = actor.lane == Lane::Demand;
            self.mailbox.send(Message::Record(Record::Fetched { file, bytes, took, demand }));
        }
    }

    pub(super) fn keep_chunk(&self, file: FileId, object: &Arc<Object>, index: usize, bytes: &Bytes) {
        if !object.put(&self.memory, index, bytes) {
            self.state().discard_object(file, object);
        } else if object.disk_copy().is_some_and(DiskCopy::is_whole) {
            self.save_row(file, object);
        }
    }

    /// Tells the index of a copy on disk, for the next mount.
    pub(in crate::volume) fn save_row(&self, file: FileId, object: &Arc<Object>) {
        self.row_of(file, object).into_iter().for_each(|row| self.store.index.put(row));
    }

    pub(in crate::volume) fn row_of(
        &self,
        file: FileId,
        object: &Arc<Object>,
    ) -> Option<crate::volume::cache::Row> {
        let state = self.state();
        let (path, pinned) =
            (state.names.path(file).filter(|_| state.holds(file, object))?, state.names.is_pinned(file));
        drop(state);
        object.row(path, pinned)
    }
}

//! Lets the source see that a cached file is in use. Scratch file systems delete what nobody has read for some weeks.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Pool};
use rustix::fs::OFlags;

use crate::clock::{Clock, Tick, wall_time};
use crate::locator::Locator;
use crate::namespace::Namespace;
use crate::source::{Actor, Client, ReadMode, descriptor_share};
use crate::store::Content;

/// Half of the day within which a use is to show.
const INTERVAL: Duration = Duration::from_secs(12 * 3600);
const MAX_READERS: usize = 32;

pub struct AccessTimes {
    names: Arc<Namespace>,
    locator: Arc<Locator>,
    client: Arc<Client>,
    clock: Clock,
    readers: Pool,
}

impl AccessTimes {
    pub fn new(
        names: Arc<Namespace>,
        locator: Arc<Locator>,
        client: Arc<Client>,
        clock: Clock,
    ) -> AccessTimes {
        let readers = Pool::new("access-time", MAX_READERS.min(descriptor_share() / 4));
        AccessTimes { names, locator, client, clock, readers }
    }

    /// Reads one page of the file on the source, in the background, if its access time has grown old. A frozen
    /// view spares the source all calls, and has no present access times.
    pub fn note_use(&self, actor: &Actor, content: &Content, attr: &Attr) {
        let is_due = wall_time().saturating_sub(attr.atime) > INTERVAL.as_nanos() as i64
            && self.clock.since(content.read_on_source()) > INTERVAL
            && content.held_bytes() > 0
            && !self.names.read().is_fixed(content.file);
        if !is_due {
            return;
        }
        let (locator, client, actor, file) =
            (self.locator.clone(), self.client.clone(), actor.ahead(), content.file);
        let is_queued = self.readers.spawn(move || {
            if let Ok(opened) = locator.open(&actor, file, OFlags::RDONLY) {
                // A read from the client's page cache would not reach the server.
                let _ = client.read(&actor, &opened.file, 0..1, ReadMode::Direct);
            }
        });
        content.note_read_on_source(if is_queued { self.clock.tick() } else { Tick::NEVER });
    }
}

//! Hints that come through the mount itself. `crate::scout` reads them, and this is its view of the volume.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use foreread_fuse_shim::{Call, Errno, Ino, Result};
use foreread_predictor::{Arrival, Event, FileId, Forecast, Kind};

use super::lookup::Lookups;
use crate::fetch::Fetcher;
use crate::scout;
use crate::source::Actor;

pub struct Hints {
    pub fetch: Fetcher,
    pub lookups: &'static Lookups,
    pub mountpoint: PathBuf,
}

struct Sender<'a> {
    hints: &'a Hints,
    call: Call,
    actor: Actor,
}

impl Hints {
    pub fn take(&self, call: &Call, dir: Ino, request: u32, data: &[u8]) -> Result<()> {
        if request != scout::REQUEST {
            return Err(Errno::NOTTY.into());
        }
        // Without root, the source cannot be asked as another user, and the kernel checks no path inside a hint.
        let is_owner = [0, rustix::process::geteuid().as_raw()].contains(&call.uid);
        if !is_owner && !self.fetch.client.users.acts_as_callers {
            return Err(Errno::PERM.into());
        }
        call.may_wait()?;
        self.fetch.events.await_room(call)?;
        let dir = self.fetch.names.read().resolve(dir)?;
        scout::receive(
            &Sender { hints: self, call: *call, actor: self.fetch.actor(call)?.ahead() },
            call.uid,
            call.thread,
            dir,
            data,
        )
    }
}

impl scout::Mount for Sender<'_> {
    fn mountpoint(&self) -> &Path {
        &self.hints.mountpoint
    }

    fn child(&self, dir: FileId, name: &[u8], can_wait: bool) -> Result<(FileId, Kind)> {
        let (fetch, call) = (self.hints.fetch, Call { can_wait, ..self.call });
        fetch.names.read().is_dir(dir).then_some(()).ok_or(Errno::NOTDIR)?;
        fetch.rights.check_search(&call, &self.actor, dir)?;
        let id = fetch.dirs.child(&call, &self.actor, dir, name)?;
        Ok((id, fetch.names.read().kind(id).ok_or(Errno::STALE)?))
    }

    fn link_target(&self, link: FileId, can_wait: bool) -> Result<Bytes> {
        let ino = self.hints.fetch.names.read().ino(link);
        self.hints.lookups.link_target(&Call { can_wait, ..self.call }, ino)
    }

    fn tell(&self, forecast: &Forecast) {
        self.hints
            .fetch
            .events
            .tell(Event::Forecast { user: self.actor.user.id, forecast: Box::new(forecast.clone()) });
    }

    fn await_arrival(&self, order: u64) -> Arrival {
        self.hints.fetch.events.await_arrival(self.actor.user.id, order)
    }
}

//! Hints that come through the mount itself. `crate::scout` reads them, and this is its view of the volume.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreread_fuse_shim::{Call, Errno, Error, Ino, Result};
use foreread_predictor::{Arrival, Event, FileId, Forecast, Kind};

use crate::events::Events;
use crate::fetch::Planned;
use crate::metadata::Metadata;
use crate::namespace::Namespace;
use crate::parts::Parts;
use crate::scout;
use crate::source::{Actor, Client, Freshness};

pub struct Hints {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    planned: Arc<Planned>,
    events: Arc<Events>,
    mountpoint: PathBuf,
}

struct Sender<'a> {
    hints: &'a Hints,
    call: Call,
    actor: Actor,
}

impl Hints {
    pub fn new(parts: &Parts, mountpoint: PathBuf) -> Hints {
        Hints {
            names: parts.names.clone(),
            metadata: parts.metadata.clone(),
            client: parts.client.clone(),
            planned: parts.planned.clone(),
            events: parts.events.clone(),
            mountpoint,
        }
    }

    pub fn take(&self, call: &Call, dir: Ino, request: u32, data: &[u8]) -> Result<()> {
        if request != scout::REQUEST {
            return Err(Errno::NOTTY.into());
        }
        let is_owner = [0, rustix::process::geteuid().as_raw()].contains(&call.uid);
        if !is_owner && !self.client.users().acts_as_callers() {
            return Err(Error::because(
                Errno::PERM,
                "without root, the paths in another user's hint cannot be checked",
            ));
        }
        call.may_wait()?;
        self.events.await_room(call)?;
        let dir = self.names.read().resolve(dir)?;
        let sender = Sender { hints: self, call: *call, actor: self.client.actor(call)?.ahead() };
        scout::receive(&sender, call.uid, call.thread, dir, data)
    }
}

impl scout::Mount for Sender<'_> {
    fn mountpoint(&self) -> &Path {
        &self.hints.mountpoint
    }

    /// A name in the table will do, however old: the fetch asks the source as the sender, and the sender learns nothing.
    fn child(&self, dir: FileId, name: &[u8], can_wait: bool) -> Result<(FileId, Kind)> {
        let names = self.hints.names.read();
        let (is_dir, known) = (names.is_dir(dir), names.child(dir, name));
        drop(names);
        let find = || {
            self.hints.metadata.find(
                &Call { can_wait, ..self.call },
                &self.actor,
                dir,
                name,
                Freshness::AsShown,
            )
        };
        let id = match known {
            _ if !is_dir => return Err(Errno::NOTDIR.into()),
            Some(id) => id,
            None => find()?.ok_or(Errno::NOENT)?.0,
        };
        Ok((id, self.hints.names.read().kind(id).ok_or(Errno::STALE)?))
    }

    fn link_target(&self, link: FileId, can_wait: bool) -> Result<Bytes> {
        let call = Call { can_wait, ..self.call };
        if self.hints.names.read().is_ageing(link) {
            call.may_wait()?;
            self.hints.planned.check_link(&self.actor, link)?;
        }
        self.hints.metadata.link_target(&call, &self.actor, link)
    }

    fn tell(&self, forecast: &Forecast) {
        self.hints
            .events
            .tell(Event::Forecast { user: self.actor.user.id, forecast: Box::new(forecast.clone()) });
    }

    fn await_arrival(&self, order: u64) -> Arrival {
        self.hints.events.await_arrival(self.actor.user.id, order)
    }
}

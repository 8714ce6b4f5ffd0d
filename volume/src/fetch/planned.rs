//! Makes a file *planned*: the check that was just made of it then answers for the source, for up to one TTL.

use std::sync::Arc;

use foreread_fuse_shim::Result;
use foreread_predictor::FileId;
use rustix::fs::Access;

use crate::metadata::{BACKGROUND, Metadata};
use crate::namespace::{Namespace, RequestStamp, may_be_output};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Client};

/// Samples come in numbers. A run's directory has fewer names.
const MIN_SAMPLES: usize = 64;

pub struct Planned {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    /// Directories that are being checked ahead of need.
    refreshes: SingleFlight<FileId>,
}

impl Planned {
    pub fn new(names: Arc<Namespace>, metadata: Arc<dyn Metadata>, client: Arc<Client>) -> Planned {
        Planned { names, metadata, client, refreshes: SingleFlight::default() }
    }

    /// The plan or a hint vouches for `id`, which the request with this stamp has checked.
    pub fn vouch_for(&self, id: FileId, stamp: &RequestStamp) {
        self.names.write(|names| {
            if !names.is_apt_to_change(id) {
                names.mark_planned(id, stamp);
            }
        });
    }

    /// Whether a file that a command has found in a tree may be vouched for. The tree may hold a job's output too.
    pub fn looks_like_sample(&self, file: FileId) -> bool {
        let names = self.names.read();
        let listing = names.parent(file).and_then(|dir| names.latest_listing(dir));
        !may_be_output(names.name(file)) || listing.is_some_and(|listing| listing.ids.len() >= MIN_SAMPLES)
    }

    /// Checks a link that leads to a sample, and vouches for it.
    pub fn check_link(&self, actor: &Actor, link: FileId) -> Result<()> {
        let stamp = self.names.read().stamp();
        self.metadata.stat(&BACKGROUND, actor, link)?;
        self.vouch_for(link, &stamp);
        self.check_ancestors(actor, link);
        Ok(())
    }

    /// The kernel looks up each directory on the way to a file, so those are checked ahead as well.
    pub fn check_ancestors(&self, actor: &Actor, id: FileId) {
        let names = self.names.read();
        let ageing: Vec<FileId> = names.ancestry(id).skip(1).filter(|&dir| names.is_ageing(dir)).collect();
        drop(names);
        for dir in ageing {
            let Some(_turn) = self.refreshes.try_turn(dir) else { continue };
            let stamp = self.names.read().stamp();
            if !self.names.read().is_ageing(dir) || self.metadata.stat(&BACKGROUND, actor, dir).is_err() {
                continue;
            }
            self.names.write(|names| names.mark_planned(dir, &stamp));
            if self.client.users().acts_as_callers() {
                let _ = self.metadata.check_access(&BACKGROUND, actor, dir, Access::EXEC_OK);
            }
        }
    }
}

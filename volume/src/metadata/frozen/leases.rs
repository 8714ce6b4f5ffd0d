//! Rights to frozen names. No ctime of theirs ever moves to end a right, so the source's yes is a lease for one TTL.

use std::sync::Arc;

use foreread_fuse_shim::{Errno, Error, Result};
use foreread_predictor::{FileId, UserId};
use rustix::fs::Access;

use super::view::FrozenName;
use crate::clock::Tick;
use crate::namespace::Namespace;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, VERSION_LOST};

const MAX_LEASES: u64 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scope {
    /// By its number in the view.
    Name(u32),
    /// The files of one directory that have this owner, group and mode.
    Class(FileId, [u32; 3]),
}

type Key = (Scope, UserId, Access);

/// What a user wants to do with a frozen name.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub actor: &'a Actor,
    pub id: FileId,
    pub name: FrozenName<'a>,
    pub wanted: Access,
    /// The source has let this user read the file's copy, however long ago.
    pub was_read: bool,
}

pub struct Leases {
    names: Arc<Namespace>,
    has_many_users: bool,
    /// With the time at which each was granted.
    granted: moka::sync::Cache<Key, Tick>,
    /// Classes in which the source has refused a file. Their files do not all have the same rights after all.
    mixed: moka::sync::Cache<Key, ()>,
    asking: SingleFlight<Key>,
}

impl Leases {
    pub fn new(names: Arc<Namespace>, has_many_users: bool) -> Leases {
        Leases {
            names,
            has_many_users,
            granted: moka::sync::Cache::new(MAX_LEASES),
            mixed: moka::sync::Cache::new(MAX_LEASES),
            asking: SingleFlight::default(),
        }
    }

    pub fn abandon_flights(&self) {
        self.asking.abandon();
    }

    fn key(&self, Claim { actor, id, name, wanted, .. }: Claim) -> Key {
        let attr = name.attr();
        // Whoever has a mount to themselves can read its cache and its shared tier anyway.
        let goes_by_class = name.entry.is_file() && !self.has_many_users;
        let dir = self.names.read().parent(id).filter(|_| goes_by_class);
        let by_class =
            dir.map(|dir| (Scope::Class(dir, [attr.uid, attr.gid, attr.mode]), actor.user.id, wanted));
        let by_name = (Scope::Name(name.entry.number), actor.user.id, wanted);
        by_class.filter(|key| !self.mixed.contains_key(key)).unwrap_or(by_name)
    }

    /// When the lease was granted, if it still holds.
    pub fn held_since(&self, claim: Claim) -> Option<Tick> {
        let granted = self.granted.get(&self.key(claim))?;
        self.names.read().remaining(granted).map(|_| granted)
    }

    /// Lets the claim through, or fails. Returns when the source said yes, and what `ask` got if it was called.
    pub fn obtain<T>(&self, claim: Claim, ask: impl FnOnce() -> Result<T>) -> Result<(Tick, Option<T>)> {
        let key = self.key(claim);
        let turn = self.asking.try_turn(key);
        if turn.is_none() {
            self.asking.await_turn(key);
        }
        if let Some(granted) = self.held_since(claim) {
            return Ok((granted, None));
        }
        let now = self.names.read().stamp().tick;
        let answer = match ask() {
            Ok(answer) => Some(answer),
            Err(Error::Os(VERSION_LOST)) if self.outlasts_loss(claim, &key) => None,
            Err(error) => {
                if error == Error::Os(Errno::ACCESS) {
                    self.revoke(key);
                }
                return Err(error);
            }
        };
        // A file that has gone says nothing of its neighbours.
        if answer.is_some() || matches!(key.0, Scope::Name(_)) {
            self.granted.insert(key, now);
        }
        Ok((now, answer))
    }

    fn revoke(&self, key: Key) {
        self.granted.invalidate(&key);
        if matches!(key.0, Scope::Class(..)) {
            self.mixed.insert(key, ());
        }
    }

    /// The source cannot judge a version that it has lost, and the frozen mode does not show what an ACL denied. So
    /// among several users, only the owner and those whom the source let in before may go on.
    fn outlasts_loss(&self, Claim { actor, name, wanted, was_read, .. }: Claim, key: &Key) -> bool {
        let (user, attr) = (&actor.user.credentials, name.attr());
        let is_owner = user.uid == attr.uid && user.mode_allows(&attr, wanted);
        let is_sole_reader = !self.has_many_users && wanted == Access::READ_OK;
        is_owner || is_sole_reader || was_read || self.granted.contains_key(key)
    }
}

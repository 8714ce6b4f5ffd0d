//! Rights to frozen names. No ctime of theirs ever moves to end a right, so the source's yes is a lease, which
//! lasts until the name's row in the table is next renewed: one TTL at most.

use foreread_fuse_shim::{Errno, Error, Result};
use foreread_predictor::{FileId, UserId};
use rustix::fs::Access;

use super::Resolver;
use crate::clock::Tick;
use crate::single_flight::SingleFlight;
use crate::source::{Actor, FrozenName, VERSION_LOST};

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
}

pub struct Leases {
    resolver: &'static Resolver,
    /// With the time of the row that each was granted under.
    granted: moka::sync::Cache<Key, Tick>,
    /// Classes in which the source has refused a file. Their files do not all have the same rights after all.
    mixed: moka::sync::Cache<Key, ()>,
    asking: SingleFlight<Key, ()>,
}

impl Leases {
    pub fn new(resolver: &'static Resolver) -> Leases {
        Leases {
            resolver,
            granted: moka::sync::Cache::new(MAX_LEASES),
            mixed: moka::sync::Cache::new(MAX_LEASES),
            asking: SingleFlight::default(),
        }
    }

    pub fn abandon_flights(&self) {
        self.asking.abandon();
    }

    /// The claim's key, and the time of the row that a lease must date from. `None` if the TTL allows no lease.
    fn terms(&self, Claim { actor, id, name, wanted }: Claim) -> (Key, Option<Tick>) {
        let resolver = self.resolver;
        // Whoever has a mount to themselves can read its cache and its shared tier anyway.
        let goes_by_class = name.entry.is_file() && !resolver.client.users.acts_as_callers;
        let (attr, dir) = (name.attr(), resolver.names.read().parent(id).filter(|_| goes_by_class));
        let class = |dir| Scope::Class(dir, [attr.uid, attr.gid, attr.mode]);
        let dir = dir.filter(|&dir| !self.mixed.contains_key(&(class(dir), actor.user.id, wanted)));
        let (scope, row) = (dir.map_or(Scope::Name(name.entry.number), class), dir.unwrap_or(id));
        let since = || {
            let names = resolver.names.read();
            names.fresh_attr(row).map(|_| names.checked(row))
        };
        let since = since().or_else(|| resolver.renew_frozen(row).and_then(|_| since()));
        ((scope, actor.user.id, wanted), since)
    }

    pub fn holds(&self, claim: Claim) -> bool {
        let (key, since) = self.terms(claim);
        since.is_some() && self.granted.get(&key) == since
    }

    /// Lets the claim through, or fails. Returns what `ask` got from the source, if it was asked and said yes.
    pub fn obtain<T>(&self, claim: Claim, ask: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let (key, since) = self.terms(claim);
        let is_held = || since.is_some() && self.granted.get(&key) == since;
        if is_held() {
            return Ok(None);
        }
        let turn = since.map(|_| self.asking.begin(key).map_err(|flight| flight.wait()));
        if is_held() {
            return Ok(None);
        }
        let answer = match ask() {
            Ok(answer) => Some(answer),
            Err(Error::Os(VERSION_LOST)) if self.outlasts_loss(claim, &key) => None,
            Err(error) => {
                if error == Error::Os(Errno::ACCESS) {
                    self.granted.invalidate(&key);
                    matches!(key.0, Scope::Class(..)).then(|| self.mixed.insert(key, ()));
                }
                return Err(error);
            }
        };
        // A file that has gone says nothing of its neighbours.
        if let Some(since) = since.filter(|_| answer.is_some() || matches!(key.0, Scope::Name(_))) {
            self.granted.insert(key, since);
        }
        drop(turn);
        Ok(answer)
    }

    /// The source cannot judge a version that it has lost, and the frozen mode does not show what an ACL denied. So
    /// among several users, only the owner and those whom the source let in before may go on.
    fn outlasts_loss(&self, Claim { actor, id, name, wanted }: Claim, key: &Key) -> bool {
        let (user, attr) = (&actor.user, name.attr());
        let has_read = || self.resolver.cache.get(id).is_some_and(|copy| copy.once_allowed(user));
        (!self.resolver.client.users.acts_as_callers && wanted == Access::READ_OK)
            || (user.credentials.uid == attr.uid && user.credentials.mode_allows(&attr, wanted))
            || self.granted.contains_key(key)
            || (wanted == Access::READ_OK && has_read())
    }
}

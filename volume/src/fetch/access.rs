//! What a user may do. The source decides, and a yes holds until the file's ctime moves.

use std::collections::HashSet;

use foreread_fuse_shim::{Attr, Call, Errno, Result};
use foreread_predictor::{FileId, UserId};
use parking_lot::Mutex;
use rustix::fs::Access;
use smallvec::SmallVec;

use super::Resolver;
use super::leases::{Claim, Leases};
use crate::handles::SourceFile;
use crate::source::{Actor, Freshness, Source, Traffic, check_access, path_to};
use crate::version::Version;

const MAX_DECISIONS: u64 = 1 << 16;

pub struct Rights {
    resolver: &'static Resolver,
    pub leases: Leases,
    granted: moka::sync::Cache<(FileId, UserId, Access), Version>,
    /// Directories that may no longer be open to all, and whose names the kernel has yet to forget.
    restricted: Mutex<HashSet<FileId>>,
}

impl Rights {
    pub fn new(resolver: &'static Resolver) -> Rights {
        Rights {
            resolver,
            leases: Leases::new(resolver),
            granted: moka::sync::Cache::new(MAX_DECISIONS),
            restricted: Mutex::default(),
        }
    }

    pub fn check(&self, call: &Call, actor: &Actor, id: FileId, wanted: Access) -> Result<()> {
        let (resolver, key) = (self.resolver, (id, actor.user.id, wanted));
        let fresh = resolver.names.read().fresh_attr(id);
        // Ultralytics asks this of every image, and a copy proves that the source let this user read it.
        let was_read = |version| resolver.cache.get(id).is_some_and(|copy| copy.allows(&actor.user, version));
        let is_granted = |version| {
            (wanted == Access::READ_OK && was_read(version)) || self.granted.get(&key) == Some(version)
        };
        if fresh.is_some_and(|(attr, _)| wanted.is_empty() || is_granted(Version::of(&attr))) {
            return Ok(());
        }
        if let Some(name) = resolver.frozen(id) {
            return self.check_frozen(call, Claim { actor, id, name, wanted });
        }
        call.may_wait()?;
        let (file, stamp) = resolver.locate(actor, id)?;
        let attr = resolver.stat_file(actor, &file, Freshness::AsShown)?;
        resolver.record(id, &attr, &stamp)?;
        if Version::of(&attr).is_settled() && self.granted.get(&key) == Some(Version::of(&attr)) {
            return Ok(());
        }
        self.ask(actor, &file, wanted)?;
        // A write may be refused for reasons that no ctime shows, such as a full quota.
        if Version::of(&attr).is_settled() && !wanted.contains(Access::WRITE_OK) {
            self.granted.insert(key, Version::of(&attr));
            if wanted == Access::EXEC_OK && self.is_open_to_all(actor, &file, &attr) {
                resolver.write(|names| names.set_public(id, &attr));
            }
        }
        Ok(())
    }

    fn check_frozen(&self, call: &Call, claim: Claim) -> Result<()> {
        let (resolver, Claim { actor, id, name, wanted }) = (self.resolver, claim);
        if wanted.contains(Access::WRITE_OK) && !name.entry.is_dir() {
            return Err(Errno::ROFS.into());
        }
        if wanted.is_empty() || self.leases.holds(claim) {
            return Ok(());
        }
        call.may_wait()?;
        if wanted.contains(Access::WRITE_OK) {
            return self.ask(actor, &resolver.locate(actor, id)?.0, wanted);
        }
        let ask = || {
            let ((file, _), frozen) = (resolver.locate(actor, id)?, name.attr());
            let now = resolver.on_file(actor, &file, Traffic::Operation, |_, fd| {
                let now = resolver.client.source.stat(fd, Freshness::AsShown)?;
                if name.entry.is_file() {
                    // Its refusal holds even for a file that has changed.
                    check_access(fd, wanted, &actor.user.credentials)?;
                }
                name.verify(&file.path, &now).map(|()| now)
            })?;
            if !name.entry.is_file() {
                self.ask(actor, &file, wanted)?;
            }
            // A directory that was opened up after the freeze may have held other names before.
            let is_as_frozen = (now.mode, now.uid, now.gid) == (frozen.mode, frozen.uid, frozen.gid);
            let user = &actor.user.credentials;
            if !is_as_frozen && user.uid != 0 && !user.mode_allows(&frozen, wanted) {
                return Err(Errno::ACCESS.into());
            }
            if wanted == Access::EXEC_OK && is_as_frozen && self.is_open_to_all(actor, &file, &now) {
                resolver.write(|names| names.set_public(id, &frozen));
            }
            Ok(())
        };
        self.leases.obtain(claim, ask).map(drop)
    }

    fn ask(&self, actor: &Actor, file: &SourceFile, wanted: Access) -> Result<()> {
        let check = |_: &dyn Source, fd: &_| check_access(fd, wanted, &actor.user.credentials);
        self.resolver.on_file(actor, file, Traffic::Operation, check)
    }

    /// Whether every user may search the directory, so that the kernel may keep the names in it.
    fn is_open_to_all(&self, actor: &Actor, dir: &SourceFile, attr: &Attr) -> bool {
        let users = &self.resolver.client.users;
        let acl = |_: &dyn Source, fd: &_| {
            rustix::fs::getxattr(path_to(fd), "system.posix_acl_access", &mut [0u8; 0])
        };
        users.acts_as_callers
            && attr.mode & (libc::S_IFMT | 0o111) == libc::S_IFDIR | 0o111
            && self.resolver.on_file(actor, dir, Traffic::Operation, acl).is_err()
            && users
                .stranger()
                .and_then(|user| self.ask(&Actor { user, lane: actor.lane }, dir, Access::EXEC_OK))
                .is_ok()
    }

    /// What one user learned of a directory is not for another who may not search it.
    pub fn check_search(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<()> {
        match self.resolver.client.users.acts_as_callers {
            true => self.check(call, actor, dir, Access::EXEC_OK),
            false => Ok(()),
        }
    }

    /// The kernel may have walked to `id` through names that it kept from another user's walk.
    pub fn check_path(&self, call: &Call, actor: &Actor, id: FileId) -> Result<()> {
        if !self.resolver.client.users.acts_as_callers {
            return Ok(());
        }
        let dirs: SmallVec<[FileId; 8]> = self.resolver.names.read().ancestry(id).skip(1).collect();
        dirs.into_iter().rev().try_for_each(|dir| self.check(call, actor, dir, Access::EXEC_OK))
    }

    /// The directory's mode or ACL was changed through the mount. One pass serves all of a `chmod -R`.
    pub fn expire_names_in(&'static self, dir: FileId) {
        let mut restricted = self.restricted.lock();
        if restricted.insert(dir) && restricted.len() == 1 {
            self.resolver.background.spawn(move || {
                let dirs = std::mem::take(&mut *self.restricted.lock());
                let names = &self.resolver.names;
                let shown = names.select(|names, id| {
                    names.is_shown(id) && names.parent(id).is_some_and(|dir| dirs.contains(&dir))
                });
                shown.into_iter().for_each(|id| self.resolver.write(|names| names.expire_name(id)));
            });
        }
    }
}

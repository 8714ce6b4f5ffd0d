//! What a user may do. The source decides. Its yes is remembered only for a trusted row, and only as long.

use std::sync::Arc;

use foreread_fuse_shim::{Attr, Call, Result};
use foreread_predictor::{FileId, UserId};
use rustix::fs::Access;

use crate::clock::Tick;
use crate::locator::Locator;
use crate::namespace::Namespace;
use crate::source::{Actor, Client, SourceFile, check_access};
use crate::version::Version;

const MAX_DECISIONS: u64 = 1 << 16;

pub struct Rights {
    names: Arc<Namespace>,
    client: Arc<Client>,
    locator: Arc<Locator>,
    /// With the version and the time of the row that each was granted under.
    granted: moka::sync::Cache<(FileId, UserId, Access), (Version, Tick)>,
}

impl Rights {
    pub fn new(names: Arc<Namespace>, client: Arc<Client>, locator: Arc<Locator>) -> Rights {
        Rights { names, client, locator, granted: moka::sync::Cache::new(MAX_DECISIONS) }
    }

    fn trusted_row(&self, id: FileId) -> Option<(Attr, Tick)> {
        let names = self.names.read();
        Some((names.trusted_attr(id)?.0, names.checked(id)))
    }

    pub fn check(&self, call: &Call, actor: &Actor, id: FileId, wanted: Access) -> Result<()> {
        let key = (id, actor.user.id, wanted);
        if let Some((attr, checked)) = self.trusted_row(id)
            && (wanted.is_empty() || self.granted.get(&key) == Some((Version::of(&attr), checked)))
        {
            return Ok(());
        }
        call.may_wait()?;
        self.ask_by_name(actor, id, wanted)?;
        // A write may be refused for reasons that no ctime shows, such as a full quota.
        let Some((attr, checked)) = self.trusted_row(id).filter(|_| !wanted.contains(Access::WRITE_OK))
        else {
            return Ok(());
        };
        if Version::of(&attr).is_settled() {
            self.granted.insert(key, (Version::of(&attr), checked));
            if wanted == Access::EXEC_OK {
                self.note_if_public(actor, id, &attr, checked);
            }
        }
        Ok(())
    }

    pub fn ask_by_name(&self, actor: &Actor, id: FileId, wanted: Access) -> Result<()> {
        let (_, answer) =
            self.locator.inspect(actor, id, |file| check_access(file, wanted, &actor.user.credentials))?;
        Ok(answer?)
    }

    pub fn ask(&self, actor: &Actor, file: &SourceFile, wanted: Access) -> Result<()> {
        self.client.ask(actor, file, |_| check_access(file, wanted, &actor.user.credentials))
    }

    /// If every user may search the directory, the kernel may keep the names in it.
    pub fn note_if_public(&self, actor: &Actor, dir: FileId, attr: &Attr, checked: Tick) {
        let users = self.client.users();
        if !users.acts_as_callers() || attr.mode & (libc::S_IFMT | 0o111) != libc::S_IFDIR | 0o111 {
            return;
        }
        let (Ok(file), Ok(stranger)) = (self.locator.locate(actor, dir), users.stranger()) else { return };
        let acl = self.client.ask(actor, &file, |_| {
            rustix::fs::getxattr(file.proc_path(), "system.posix_acl_access", &mut [0u8; 0])
        });
        if acl.is_err()
            && self.ask(&Actor { user: stranger, lane: actor.lane }, &file, Access::EXEC_OK).is_ok()
        {
            self.names.write(|names| names.set_public(dir, attr, checked));
        }
    }
}

//! What a user may do. The source decides, and a yes holds until the file's ctime moves.

use foreread_fuse_shim::{Call, Result};
use foreread_predictor::FileId;
use rustix::fs::{Access, AtFlags, CWD};

use crate::volume::Volume;
use crate::volume::source::{Actor, path_to};
use crate::volume::version::Version;

impl Volume {
    pub(in crate::volume) fn check_access(
        &self,
        call: &Call,
        actor: &Actor,
        id: FileId,
        wanted: Access,
    ) -> Result<()> {
        let key = (id, actor.user.id, wanted);
        let mut state = self.state();
        let (fresh, granted) = (state.names.fresh_attr(id), state.memos.rights.get(&key).copied());
        // Ultralytics asks this of every image, and a copy proves that the source let this user read it.
        let was_read = state.copies.get(&id).is_some_and(|copy| state.is_current(id, copy, &actor.user));
        if fresh.is_some_and(|(attr, _)| wanted.is_empty() || granted == Some(attr.ctime))
            || (was_read && wanted == Access::READ_OK)
        {
            return Ok(());
        }
        drop(state);
        call.may_wait()?;
        let (attr, asked) = self.on_located(actor, id, |fd| {
            let attr = self.source.tree.stat(fd)?;
            rustix::fs::accessat(CWD, path_to(fd), wanted, AtFlags::EACCESS).map(|()| attr)
        })?;
        let mut state = self.state();
        state.record(id, &attr, &asked)?;
        // A write may be refused for reasons that no ctime shows, such as a full quota.
        if Version::of(&attr).is_settled() && !wanted.contains(Access::WRITE_OK) {
            state.memos.rights.put(key, attr.ctime);
        }
        Ok(())
    }

    /// What one user learned of a directory is not for another who may not search it.
    pub(in crate::volume) fn check_search(&self, call: &Call, actor: &Actor, dir: FileId) -> Result<()> {
        match self.source.users.acts_as_callers {
            true => self.check_access(call, actor, dir, Access::EXEC_OK),
            false => Ok(()),
        }
    }
}

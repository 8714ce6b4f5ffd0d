//! Acts on the backing directory as the user who asked, so that its modes and ACLs decide.

use std::{fs, io};

use fuser::Request;
use rustix::process::{Gid, Uid, geteuid, getgid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::NOBODY;

/// `None` stands for the serving process itself.
pub struct Caller(Option<(Uid, Gid, Vec<Gid>)>);

impl Caller {
    pub fn of(request: &Request, root_squash: bool) -> Caller {
        Caller(match (request.uid().unwrap_or(0), request.gid().unwrap_or(0)) {
            (0, _) if root_squash => Some((Uid::from_raw(NOBODY), Gid::from_raw(NOBODY), Vec::new())),
            (0, _) => None,
            (uid, gid) => Some((Uid::from_raw(uid), Gid::from_raw(gid), groups_of(request.pid()))),
        })
    }

    pub fn act<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some((uid, gid, groups)) = self.0.as_ref().filter(|_| geteuid().is_root()) else {
            return action();
        };
        set_thread_groups(groups)?;
        set_thread_res_gid(None, *gid, None)?;
        set_thread_res_uid(None, *uid, None)?;
        let result = action();
        set_thread_res_uid(None, Uid::ROOT, None)?;
        set_thread_res_gid(None, getgid(), None)?;
        result
    }
}

fn groups_of(thread: u32) -> Vec<Gid> {
    let status = fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let groups = status.lines().find_map(|line| line.strip_prefix("Groups:")).unwrap_or_default();
    groups.split_whitespace().filter_map(|group| group.parse().ok()).map(Gid::from_raw).collect()
}

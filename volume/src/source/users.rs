//! Who is calling, and how a thread becomes that user. The source alone judges what a user may do: only it
//! knows its ACLs, and under `root_squash` root may do least of all.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Attr, Call, Errno, Error, Result};
use foreread_predictor::UserId;
use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::Access;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::lock_times::timed;
use crate::lru::bounded;

const NOBODY: u32 = 65534;
const MAX_USERS: usize = 1 << 16;
const MAX_THREADS: usize = 4096;
/// A thread's groups are read again for every operation on the source, and this often for hits.
const THREAD_GROUPS_LIFE: Duration = Duration::from_secs(1);
/// The user database may be a directory server, which is slow.
const DATABASE_GROUPS_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
}

pub struct User {
    pub id: UserId,
    pub credentials: Credentials,
}

pub struct Users {
    own: Arc<User>,
    acts_as_callers: bool,
    known: Mutex<Known>,
}

struct Known {
    by_id: Vec<Arc<User>>,
    by_credentials: HashMap<Credentials, Arc<User>>,
    by_thread: LruCache<(u32, u32, u32), (Instant, Arc<User>)>,
}

impl Credentials {
    /// It knows nothing of ACLs, or of what root may do.
    pub fn mode_allows(&self, attr: &Attr, wanted: Access) -> bool {
        let is_member = attr.gid == self.gid || self.groups.contains(&attr.gid);
        let shift = if attr.uid == self.uid { 6 } else { 3 * u32::from(is_member) };
        (attr.mode >> shift) & wanted.bits() == wanted.bits()
    }
}

impl Users {
    pub fn new(acts_as_callers: bool) -> Users {
        let groups = rustix::process::getgroups().unwrap_or_default().iter().map(|g| g.as_raw()).collect();
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let own = Arc::new(User { id: UserId(0), credentials: Credentials { uid, gid, groups } });
        let by_credentials = HashMap::from([(own.credentials.clone(), own.clone())]);
        let known = Known { by_id: vec![own.clone()], by_credentials, by_thread: bounded(MAX_THREADS) };
        Users { own, acts_as_callers, known: Mutex::new(known) }
    }

    /// False where every caller is served as the mount's owner.
    pub fn acts_as_callers(&self) -> bool {
        self.acts_as_callers
    }

    pub fn is_own(&self, user: &User) -> bool {
        user.id == self.own.id
    }

    /// A user who owns nothing and is in no group.
    pub fn stranger(&self) -> Result<Arc<User>> {
        self.intern(Credentials { uid: NOBODY, gid: NOBODY, groups: Vec::new() })
    }

    pub fn by_id(&self, id: UserId) -> Option<Arc<User>> {
        self.known.lock().by_id.get(id.0 as usize).cloned()
    }

    pub fn intern(&self, credentials: Credentials) -> Result<Arc<User>> {
        let mut known = self.known.lock();
        if let Some(user) = known.by_credentials.get(&credentials) {
            return Ok(user.clone());
        }
        if known.by_id.len() >= MAX_USERS {
            return Err(Error::because(Errno::USERS, "the mount has met too many different users"));
        }
        let user = Arc::new(User { id: UserId(known.by_id.len() as u32), credentials: credentials.clone() });
        known.by_id.push(user.clone());
        known.by_credentials.insert(credentials, user.clone());
        Ok(user)
    }

    pub fn of(&self, call: &Call) -> Result<Arc<User>> {
        if !self.acts_as_callers {
            return Ok(self.own.clone());
        }
        let key = (call.thread, call.uid, call.gid);
        if let Some((expiry, user)) = timed("users", self.known.lock()).by_thread.get(&key)
            && Instant::now() < *expiry
            && (call.thread == 0 || !call.can_wait)
        {
            return Ok(user.clone());
        }
        let (groups, life) = match thread_groups(call) {
            Some(groups) => (groups, THREAD_GROUPS_LIFE),
            None => call.may_wait().map(|()| (database_groups(call), DATABASE_GROUPS_LIFE))?,
        };
        let user = self.intern(Credentials { uid: call.uid, gid: call.gid, groups })?;
        self.known.lock().by_thread.put(key, (Instant::now() + life, user.clone()));
        Ok(user)
    }

    /// Runs `work` with this thread's credentials set to `user`'s.
    pub fn acting_as<T>(
        &self,
        user: &User,
        work: impl FnOnce() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        if self.is_own(user) {
            return work();
        }
        let (theirs, own) = (&user.credentials, &self.own.credentials);
        let became = set_groups(theirs).and_then(|()| set_uid(theirs));
        let result = became.map_err(|_| Errno::ACCESS).and_then(|()| work());
        if set_uid(own).and_then(|()| set_groups(own)).is_err() && became.is_ok() {
            tracing::error!("a thread could not get its own credentials back, so the server restarts");
            std::process::abort();
        }
        result
    }
}

fn set_groups(credentials: &Credentials) -> rustix::io::Result<()> {
    let groups: Vec<Gid> = credentials.groups.iter().map(|&gid| Gid::from_raw_unchecked(gid)).collect();
    set_thread_groups(&groups)?;
    set_thread_res_gid(None, Some(credentials.gid).filter(|&gid| gid != u32::MAX).map(Gid::from_raw), None)
}

fn set_uid(credentials: &Credentials) -> rustix::io::Result<()> {
    // The kernel reads an id of -1 as "stay root".
    let uid = Some(credentials.uid).filter(|&uid| uid != u32::MAX).ok_or(Errno::ACCESS)?;
    set_thread_res_uid(None, Uid::from_raw(uid), None)
}

/// The groups that the calling thread holds. `None` if it is hidden, or if /proc numbers threads otherwise.
fn thread_groups(call: &Call) -> Option<Vec<u32>> {
    let status = std::fs::read(format!("/proc/{}/status", call.thread)).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = |label: &str| -> Option<Vec<u32>> {
        let line = status.lines().find_map(|line| line.strip_prefix(label))?;
        line.split_whitespace().map(|word| word.parse().ok()).collect()
    };
    (numbers("Uid:")?.contains(&call.uid) && numbers("Gid:")?.contains(&call.gid))
        .then(|| numbers("Groups:"))?
}

fn database_groups(call: &Call) -> Vec<u32> {
    let lookup = || {
        let name = CString::new(nix::unistd::User::from_uid(call.uid.into()).ok()??.name).ok()?;
        nix::unistd::getgrouplist(&name, call.gid.into()).ok()
    };
    lookup().unwrap_or_default().into_iter().map(u32::from).collect()
}

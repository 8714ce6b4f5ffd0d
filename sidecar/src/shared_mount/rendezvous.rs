//! How a run finds the mount of another, or earns the right to make one.
//!
//! The members of a mount share one listening socket, whose abstract name comes from the user and the source.
//! Only one run can bind that name, so runs that start together agree on who mounts. The others wait in the
//! socket's queue, and try again if it closes.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::shown;
use rustix::process::{Resource, getegid, geteuid, getgroups, getrlimit};

use super::anchor::{can_copy_mounts, can_enter_namespaces};
use super::reply;
use super::roster::Role;
use super::share::Share;
use super::suspension;
use crate::children::await_input;
use crate::settings::Launch;

/// How many mounts of one source, with settings that do not agree, can be found.
const SLOTS: u32 = 16;
/// Each round is lost to another run that got further.
const MAX_ROUNDS: u32 = 1000;
/// How long another run may take to mount or to unmount.
const MOUNT_PATIENCE: Duration = Duration::from_secs(60);
/// How often a run that waits for an answer looks whether the other is suspended.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const JOINER_PATIENCE: Duration = Duration::from_secs(10);

pub enum Outcome {
    Joined(Box<Share>),
    /// There is no mount to join. With a listener, later runs will wait for this one's.
    First(Option<UnixListener>),
}

pub fn meet(wanted: &Launch) -> anyhow::Result<Outcome> {
    let (source, mounts) = (&wanted.config.source, MountTable::read()?);
    let can_share = wanted.in_place.is_none() || can_enter_namespaces();
    let Some(holder) = mounts.holding(source).filter(|_| can_share) else { return Ok(Outcome::First(None)) };
    let candidates = source.ancestors().take_while(|dir| dir.starts_with(&holder.point));
    let mut addresses = Vec::new();
    for dir in candidates {
        let Ok(name) = name_for(dir, &holder.flags) else { continue };
        for slot in 0..SLOTS {
            addresses.push((dir, SocketAddr::from_abstract_name(format!("{name}/{slot}"))?));
        }
    }
    for _ in 0..MAX_ROUNDS {
        if let Some(outcome) = try_each(&addresses, wanted) {
            return Ok(outcome);
        }
    }
    Ok(Outcome::First(None))
}

/// Returns `None` if another run was quicker.
fn try_each(addresses: &[(&Path, SocketAddr)], wanted: &Launch) -> Option<Outcome> {
    let (mut vacant, mut obstacle) = (None, None);
    for (dir, address) in addresses {
        let Ok(socket) = UnixStream::connect_addr(address) else {
            vacant = vacant.or(Some(address).filter(|_| *dir == wanted.config.source));
            continue;
        };
        match join(&socket, wanted) {
            Ok(share) => return Some(Outcome::Joined(Box::new(share?))),
            Err(cause) => obstacle = Some((dir.to_path_buf(), cause)),
        }
    }
    let listener = match vacant.map(listen).transpose() {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            // Its owner may be between `bind` and `listen`.
            std::thread::sleep(Duration::from_millis(5));
            return None;
        }
        bound => bound.ok().flatten(),
    };
    let inner =
        || Some((mount_inside(&wanted.config.source)?, anyhow!("that is only a part of this source")));
    if let Some((dir, cause)) = obstacle.or_else(inner) {
        tracing::warn!(
            "another run has a mount of {}, but {cause:#}; this run gets its own, so the two must not share a \
             mapped file, such as an LMDB or an SQLite database in WAL mode",
            shown(&dir)
        );
    }
    Some(Outcome::First(listener))
}

/// Where another run has a mount in place, below `source`.
fn mount_inside(source: &Path) -> Option<PathBuf> {
    MountTable::of_other_namespaces().find_map(|(_, mounts)| {
        let mut points = mounts.foreread_mounts().map(|entry| &entry.point);
        points.find(|point| *point != source && point.starts_with(source)).cloned()
    })
}

fn listen(address: &SocketAddr) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(address)?;
    // Every member wakes for a connection, and only one gets it.
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Makes this process the peer that later runs see. So they know whom to wake if no member answers.
pub fn sign(listener: &UnixListener) {
    let _ = rustix::net::listen(listener, -1);
}

/// Runs get the same name only if one's server can stand in for the other's.
fn name_for(source: &Path, flags: &str) -> io::Result<String> {
    let directory = rustix::fs::stat(source)?;
    // The descriptors that members hand on have no stable format.
    let program = (env!("CARGO_PKG_VERSION"), std::fs::metadata("/proc/self/exe")?.len());
    let mut groups: Vec<_> = getgroups()?.into_iter().chain([getegid()]).map(|gid| gid.as_raw()).collect();
    groups.sort_unstable();
    groups.dedup();
    let mounts = (!can_copy_mounts()).then(|| namespace("self", "mnt")).transpose()?;
    let namespaces = (namespace("self", "user")?, namespace("self", "pid")?, mounts);
    // The server writes every run's files, under the limit that it inherits.
    let rights = (getegid(), groups, getrlimit(Resource::Fsize).current);
    let all = (source, directory.st_dev, directory.st_ino, flags, program, rights, namespaces);
    let hash = xxhash_rust::xxh3::xxh3_128(format!("{all:?}").as_bytes());
    Ok(format!("foreread/{}/{hash:032x}", geteuid().as_raw()))
}

fn namespace(process: &str, kind: &str) -> io::Result<u64> {
    Ok(std::fs::metadata(format!("/proc/{process}/ns/{kind}"))?.ino())
}

/// The pid is 0 for a peer outside this pid namespace, which rustix cannot express.
fn peer_of(socket: &UnixStream) -> io::Result<libc::ucred> {
    let (mut peer, mut size) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes no more than `size` bytes.
    match unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut size,
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(peer),
    }
}

/// Anyone on the network namespace can bind or reach an abstract name, even the root of a container.
fn check_peer(socket: &UnixStream) -> anyhow::Result<()> {
    let peer = peer_of(socket)?;
    let pid = peer.pid.to_string();
    let is_shared =
        |kind| namespace(&pid, kind).ok().is_some_and(|its| namespace("self", kind).ok() == Some(its));
    ensure!(
        peer.uid == geteuid().as_raw() && is_shared("user") && is_shared("pid"),
        "it is another user's or container's"
    );
    Ok(())
}

/// Returns `None` if the mount has ended.
fn join(socket: &UnixStream, wanted: &Launch) -> anyhow::Result<Option<Share>> {
    let peer = peer_of(socket)?;
    ensure!(peer.uid == geteuid().as_raw(), "it is another user's");
    await_answer(socket, peer.pid)?;
    socket.set_read_timeout(Some(MOUNT_PATIENCE))?;
    let Some(mut answer) = reply::receive(socket)? else { return Ok(None) };
    let member = UnixStream::from(answer.pop().context("its answer is cut short")?);
    member.set_read_timeout(Some(MOUNT_PATIENCE))?;
    check_peer(&member)?;
    let Some(share) = Share::receive(&member)? else { return Ok(None) };
    share.roster.assume(Role::Member)?;
    if share.handover.is_unmounted() {
        return Ok(None);
    }
    share.check_suits(wanted)?;
    share.roster.mark_shared()?;
    Ok(Some(share))
}

fn await_answer(socket: &UnixStream, member: i32) -> anyhow::Result<()> {
    let began = Instant::now();
    while await_input([Some(socket.as_fd())], Some(LOOK_INTERVAL)) == [false] {
        ensure!(!suspension::is_frozen(member), "it is suspended");
        // A member that is busy with the mount would have signed since.
        let patience =
            if namespace(&member.to_string(), "pid").is_ok() { MOUNT_PATIENCE } else { JOINER_PATIENCE };
        ensure!(began.elapsed() < patience, "it does not answer, as if it were suspended");
        suspension::wake(member);
    }
    Ok(())
}

/// Gives a share to a run that waits for one. It returns once that run is a member too, so the mount cannot end
/// in between.
pub fn admit(share: &Share) {
    let Some(Ok((socket, _))) = share.listener.as_ref().map(UnixListener::accept) else { return };
    let hand_over = || {
        check_peer(&socket)?;
        // The peer of a connection is whoever last signed the listener, which may have ended. That of a pair is this
        // process.
        let (mut ours, theirs) = UnixStream::pair()?;
        reply::grant(&socket, &[theirs.as_fd()])?;
        drop(theirs);
        share.send(&ours)?;
        ours.set_read_timeout(Some(JOINER_PATIENCE))?;
        let _ = ours.read(&mut [0]);
        Ok(())
    };
    if let Err(error) = hand_over() {
        reply::refuse(&socket, &error);
    }
}

//! The control socket. It lives in the cache directory, which only its owner may enter.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;

use crate::cache_dir::{self, SOCKET_NAME};

/// After a failed accept, as when descriptors run out, trying again at once would spin.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Lets an `rm -r` of the cache directory finish before the socket is put back.
const REBIND_PAUSE: Duration = Duration::from_millis(300);

pub async fn connect(cache_dir: &Path) -> io::Result<UnixStream> {
    let dir = File::open(cache_dir)?;
    UnixStream::connect(short_path(&dir)).await
}

/// The connections to a socket that is put back whenever the cache directory is emptied by hand.
pub fn listen(cache_dir: &Path) -> io::Result<ReceiverStream<io::Result<UnixStream>>> {
    let cache_dir = cache_dir.to_owned();
    let mut listener = bind(&cache_dir)?;
    let mut deletions = watch_deletions(&cache_dir).ok();
    let (sender, connections) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(sender.send(Ok(stream)).await),
                    Err(_) => sleep(ACCEPT_PAUSE).await,
                },
                Some(()) = socket_deleted(deletions.as_ref(), &cache_dir) => {
                    sleep(REBIND_PAUSE).await;
                    match cache_dir::mark(&cache_dir).and_then(|()| bind(&cache_dir)) {
                        Ok(fresh) => listener = fresh,
                        Err(error) => tracing::warn!("lost the control socket: {error}; remount to restore it"),
                    }
                    deletions = watch_deletions(&cache_dir).ok();
                }
            }
        }
    });
    Ok(ReceiverStream::new(connections))
}

fn bind(cache_dir: &Path) -> io::Result<UnixListener> {
    let dir = File::open(cache_dir)?;
    let path = short_path(&dir);
    // The cache directory is locked, so a socket found there is a dead server's.
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// A socket's address holds 107 bytes, and a cache directory's path may be longer.
fn short_path(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET_NAME}", dir.as_raw_fd()).into()
}

fn watch_deletions(dir: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&watcher, dir, WatchFlags::DELETE)?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register(watcher) }?)
}

/// Returns `None` if there is no way to tell.
async fn socket_deleted(deletions: Option<&AsyncFd<OwnedFd>>, cache_dir: &Path) -> Option<()> {
    let deletions = deletions?;
    loop {
        let mut ready = deletions.readable().await.ok()?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(deletions.get_ref(), &mut buffer);
        while events.next().is_ok() {}
        ready.clear_ready();
        if !cache_dir.join(SOCKET_NAME).exists() {
            return Some(());
        }
    }
}

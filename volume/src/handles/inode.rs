//! An inode that is open in the kernel. Its handles share the kernel's page cache and its passthrough file, so they share
//! one mode.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use foreread_fuse_shim::{Attr, BackingId, Ino, Kernel};
use foreread_predictor::FileId;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;

use super::{Handle, Opener};
use crate::namespace::id_of;
use crate::store::Content;
use crate::version::{Version, has_same_bytes};

enum Mode {
    /// Each read and write is one of the source.
    Source,
    /// Reads come from this content, and from the source where it has gaps. Only readers have the file open.
    Cached(Arc<Content>),
    /// The kernel reads this content's copy by itself. If the file changes, the copy is made to follow it.
    PassedToCopy(Arc<Content>, Backing),
    /// The kernel reads and writes the source's own file by itself. Its growth has been counted up to this size.
    PassedToSource(Backing, u64),
}

/// A file that the kernel may use by itself, until this is dropped.
pub struct Backing {
    id: BackingId,
    kernel: Arc<Kernel>,
}

/// What an open has found, for the inode to read from. With neither part, that is the source.
#[derive(Default)]
pub struct Offer {
    pub content: Option<Arc<Content>>,
    /// Of the content's copy, or with no content of the source's file. Only an inode's first handle can use it.
    pub backing: Option<Backing>,
}

pub struct Inode {
    pub ino: Ino,
    pub file: FileId,
    pub source_ino: u64,
    /// It is never held during I/O.
    state: Mutex<State>,
    /// The kernel may have pages of it.
    has_pages: AtomicBool,
    /// The kernel has read pages of it, as it does for a mapping.
    is_mapped: AtomicBool,
    /// The version at which the kernel's pages were last dropped. It is held while they are dropped or added to.
    pages: RwLock<Option<Version>>,
    /// The key of the content that the kernel was given whole, at its first open.
    preloaded: OnceLock<u64>,
    /// No further open is answered while it is held.
    sole_use: Mutex<()>,
}

struct State {
    mode: Mode,
    /// The latest that the source has shown.
    attr: Attr,
    shown_at: Option<Instant>,
    /// Once this is false, the kernel asks for the attributes at each use.
    kernel_keeps_attr: bool,
    handles: SmallVec<[Weak<Handle>; 1]>,
}

impl Backing {
    pub fn open(kernel: &Arc<Kernel>, file: impl AsFd) -> Option<Backing> {
        let id =
            kernel.open_backing(file).inspect_err(|error| tracing::debug!(%error, "no passthrough")).ok()?;
        Some(Backing::inherit(kernel, id))
    }

    pub fn inherit(kernel: &Arc<Kernel>, id: BackingId) -> Backing {
        Backing { id, kernel: kernel.clone() }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.kernel.close_backing(self.id);
    }
}

impl Inode {
    pub(super) fn new(ino: Ino, attr: Attr, offer: Offer) -> Inode {
        let mode = match (offer.content, offer.backing) {
            (None, None) => Mode::Source,
            (Some(content), None) => Mode::Cached(content),
            (Some(content), Some(backing)) => Mode::PassedToCopy(content, backing),
            (None, Some(backing)) => Mode::PassedToSource(backing, attr.size),
        };
        let state = State {
            mode,
            attr,
            shown_at: Some(Instant::now()),
            kernel_keeps_attr: true,
            handles: SmallVec::new(),
        };
        Inode {
            ino,
            file: id_of(ino),
            source_ino: attr.ino,
            state: Mutex::new(state),
            has_pages: false.into(),
            is_mapped: false.into(),
            pages: RwLock::default(),
            preloaded: OnceLock::new(),
            sole_use: Mutex::default(),
        }
    }

    /// Whether a further handle, which has found `content`, can share the mode.
    pub(super) fn admits(&self, opener: &Opener, content: Option<&Content>, is_last_try: bool) -> bool {
        let Mode::PassedToCopy(passed, _) = &self.state.lock().mode else { return true };
        let is_same =
            content.is_some_and(|content| content.version() == passed.version()) && !passed.disk.is_lost();
        // A writer's shared mapping would store to the copy alone, and nothing would reach the source.
        !opener.writes() && (is_same || is_last_try)
    }

    pub(super) fn add_handle(&self, handle: &Arc<Handle>) {
        self.state.lock().handles.push(Arc::downgrade(handle));
    }

    /// Returns whether that was the last.
    pub(super) fn remove_handle(&self, handle: &Handle) -> bool {
        let handles = &mut self.state.lock().handles;
        handles.retain(|other| !std::ptr::eq(other.as_ptr(), handle));
        handles.is_empty()
    }

    pub fn handles(&self) -> SmallVec<[Arc<Handle>; 1]> {
        self.state.lock().handles.iter().filter_map(Weak::upgrade).collect()
    }

    /// Does the work only if the inode has one handle. No other can begin to read until it is done.
    pub fn with_one_handle(&self, work: impl FnOnce()) {
        let _sole_use = self.sole_use.lock();
        let is_alone = self.state.lock().handles.len() == 1;
        if is_alone {
            work();
        }
    }

    /// Call it before an open is answered.
    pub fn await_end_of_sole_use(&self) {
        drop(self.sole_use.lock());
    }

    pub fn has_writer(&self) -> bool {
        self.handles().iter().any(|handle| handle.writes())
    }

    /// What its reads come from, unless that is the source alone.
    pub fn content(&self) -> Option<Arc<Content>> {
        match &self.state.lock().mode {
            Mode::Cached(content) | Mode::PassedToCopy(content, _) if !content.is_outdated() => {
                Some(content.clone())
            }
            _ => None,
        }
    }

    /// The content whose copy the kernel reads, outdated or not.
    pub fn passed_copy(&self) -> Option<Arc<Content>> {
        let Mode::PassedToCopy(content, _) = &self.state.lock().mode else { return None };
        Some(content.clone())
    }

    pub fn is_passed_to_source(&self) -> bool {
        matches!(self.state.lock().mode, Mode::PassedToSource(..))
    }

    pub fn backing_id(&self) -> Option<BackingId> {
        match &self.state.lock().mode {
            Mode::PassedToCopy(_, backing) | Mode::PassedToSource(backing, _) => Some(backing.id),
            Mode::Source | Mode::Cached(_) => None,
        }
    }

    /// Makes its reads come from `content`, or with none from the source. The kernel's own reads stay as they are.
    pub(super) fn set_content(&self, content: Option<Arc<Content>>) {
        let mut state = self.state.lock();
        if matches!(state.mode, Mode::Source | Mode::Cached(_)) {
            state.mode = content.map_or(Mode::Source, Mode::Cached);
        }
    }

    pub fn attr(&self) -> Attr {
        self.state.lock().attr
    }

    /// For what the mount itself has done to the file.
    pub fn update_attr(&self, change: impl FnOnce(&mut Attr)) {
        change(&mut self.state.lock().attr);
    }

    /// Takes what the source shows now. Returns whether the bytes may have changed since it last did.
    pub fn take_attr(&self, attr: &Attr) -> bool {
        let mut state = self.state.lock();
        state.shown_at = Some(Instant::now());
        !has_same_bytes(&std::mem::replace(&mut state.attr, *attr), attr)
    }

    /// How much the kernel has made the source's file grow by itself since the last call, as far as that has shown.
    pub fn take_unseen_growth(&self) -> u64 {
        let state = &mut *self.state.lock();
        let Mode::PassedToSource(_, counted_size) = &mut state.mode else { return 0 };
        state.attr.size.saturating_sub(std::mem::replace(counted_size, state.attr.size))
    }

    /// How long ago the source last showed its attributes.
    pub fn shown_ago(&self) -> Duration {
        self.state.lock().shown_at.map_or(Duration::MAX, |shown_at| shown_at.elapsed())
    }

    /// Its attributes are an earlier server's, so the source is asked before they are used.
    pub fn mark_unshown(&self) {
        self.state.lock().shown_at = None;
    }

    /// Whether its reads come from content that these attributes describe.
    pub fn reads_version_of(&self, attr: &Attr) -> bool {
        self.content().is_some_and(|content| content.version() == Version::of(attr))
    }

    pub fn kernel_keeps_attr(&self) -> bool {
        self.state.lock().kernel_keeps_attr
    }

    /// The kernel is given no more attributes to keep. Returns whether it may still hold some.
    pub fn end_kernel_attr(&self) -> bool {
        std::mem::take(&mut self.state.lock().kernel_keeps_attr)
    }

    pub fn has_pages(&self) -> bool {
        self.has_pages.load(SeqCst)
    }

    pub fn note_pages(&self) {
        self.has_pages.store(true, SeqCst);
    }

    pub fn is_mapped(&self) -> bool {
        self.is_mapped.load(SeqCst)
    }

    pub fn mark_mapped(&self) {
        self.is_mapped.store(true, SeqCst);
        self.note_pages();
    }

    pub fn mark_preloaded(&self, content: &Content) {
        let _ = self.preloaded.set(content.key);
    }

    pub fn was_preloaded(&self) -> bool {
        self.preloaded.get().is_some()
    }

    /// Whether any pages that the kernel has are of the content that it reads now.
    pub fn has_pages_to_keep(&self) -> bool {
        self.content()
            .is_some_and(|content| content.is_mapped() || self.preloaded.get() == Some(&content.key))
    }

    /// Returns whether it may have had pages, which the caller then drops.
    pub fn take_pages(&self) -> bool {
        self.has_pages.swap(false, SeqCst)
    }

    /// Keeps other changes to the kernel's pages out. It holds the version at which they were last dropped.
    pub fn lock_pages(&self) -> RwLockWriteGuard<'_, Option<Version>> {
        self.pages.write()
    }

    /// Keeps drops out, but not other stores. One store may wait a round trip for a page that a reader is faulting in.
    pub fn lock_pages_to_store(&self) -> RwLockReadGuard<'_, Option<Version>> {
        self.pages.read()
    }
}

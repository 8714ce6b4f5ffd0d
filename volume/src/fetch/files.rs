//! Finds the present version of a file, and the content that goes with it.

use std::sync::Arc;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Errno, Error, Result};
use foreread_predictor::{FileId, Tier};
use parking_lot::Mutex;

use super::rows::Rows;
use crate::clock::{Clock, Tick};
use crate::events::Purpose;
use crate::handles::Handles;
use crate::metadata::{Admission, CopyAtHand, Metadata};
use crate::namespace::{Namespace, RequestStamp};
use crate::source::{Actor, Change, Client, SourceFile};
use crate::store::{Content, Place, Store};
use crate::version::Version;

/// Jobs hand files over at barriers, and a barrier is a pause. So after one, opens ask the source until it has answered.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Files {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    store: Arc<Store>,
    rows: Arc<Rows>,
    handles: Arc<Handles>,
    clock: Clock,
    /// When a planned file was last opened.
    last_planned_open: Mutex<Tick>,
}

/// A version of a file that a user may read.
#[derive(Clone)]
pub struct Checked {
    pub attr: Attr,
    pub stamp: RequestStamp,
    /// `None` if the file is being written, or was only just now.
    pub content: Option<Arc<Content>>,
    pub source: Option<Arc<SourceFile>>,
}

impl Files {
    pub fn new(
        names: Arc<Namespace>,
        metadata: Arc<dyn Metadata>,
        client: Arc<Client>,
        store: Arc<Store>,
        rows: Arc<Rows>,
        handles: Arc<Handles>,
        clock: Clock,
    ) -> Files {
        Files { names, metadata, client, store, rows, handles, clock, last_planned_open: Mutex::default() }
    }

    /// The file as an earlier check for this user found it, if that still answers for the source.
    pub fn trusted(&self, actor: &Actor, file: FileId) -> Option<Checked> {
        let content = self.store.get(file)?;
        let admitted = content.admitted(actor.user.id)?;
        let names = self.names.read();
        let (attr, _) = names.trusted_attr(file)?;
        names.remaining(admitted)?;
        let stamp = names.stamp();
        drop(names);
        let is_current = content.version() == Version::of(&attr) && !self.handles.has_writer(attr.ino);
        is_current.then_some(Checked { attr, stamp, content: Some(content), source: None })
    }

    /// As `trusted`, if the check is not yet due to be repeated.
    pub fn recently_checked(&self, actor: &Actor, file: FileId) -> Option<Checked> {
        let checked = self.trusted(actor, file)?;
        let admitted = checked.content.as_ref()?.admitted(actor.user.id)?;
        let is_ageing = self.clock.is_ageing(admitted) || self.names.read().is_ageing(file);
        (!is_ageing).then_some(checked)
    }

    /// As `trusted`, for a reader's open.
    pub fn trusted_for_reader(&self, actor: &Actor, file: FileId) -> Option<Checked> {
        let checked = self.trusted(actor, file)?;
        if self.names.read().rests_on_plan(file) {
            let mut last = self.last_planned_open.lock();
            if self.clock.since(*last) > PAUSE {
                return None;
            }
            *last = self.clock.tick();
        }
        Some(checked)
    }

    /// Asks the source. The content is begun only for a `purpose`.
    pub fn check(&self, actor: &Actor, file: FileId, purpose: Option<Purpose>) -> Result<Checked> {
        let held = self.store.get(file);
        let copy = CopyAtHand {
            may_be_whole: self.store.shared().is_some() || held.as_ref().is_some_and(|held| held.is_whole()),
            was_read: held.is_some_and(|held| held.admitted(actor.user.id).is_some()),
        };
        let Admission { attr, stamp, source } = self.metadata.admit_reader(actor, file, copy)?;
        let content = self.rows.current(file, &attr).filter(|_| !self.handles.has_writer(attr.ino));
        if let Some(content) = &content {
            content.admit(actor.user.id, stamp.tick);
        }
        let checked = Checked { attr, stamp, content, source };
        Ok(match purpose {
            Some(purpose) => self.begin_content(actor, file, checked, purpose),
            None => checked,
        })
    }

    /// Gives a checked file content that is placed as the purpose needs.
    pub fn begin_content(&self, actor: &Actor, file: FileId, checked: Checked, purpose: Purpose) -> Checked {
        let (version, stamp) = (Version::of(&checked.attr), checked.stamp);
        // A file that is being written, or has changed under this very check, has no version to keep.
        if !version.is_settled()
            || self.handles.has_writer(version.ino)
            || !self.names.still_holds(file, &stamp)
        {
            return checked;
        }
        // A store to a page that is dirty already moves no stamp, so the pages are made clean before any is read.
        if let Some(source) = checked.source.as_ref().filter(|_| checked.content.is_none())
            && self.handles.may_have_writable_mapping(version.ino)
            && self.client.change(actor, source, Change::Sync { data_only: true }).is_err()
        {
            return checked;
        }
        if matches!(purpose, Purpose::Keep { .. }) {
            self.store.discard_if(file, |held| held.place() == Place::Whole(Tier::Memory));
        }
        let content = self.store.obtain(file, version, purpose);
        if let Some(content) = &content {
            content.admit(actor.user.id, stamp.tick);
        }
        Checked { content, ..checked }
    }

    /// Opens the file whose content this is. If the name has gone to another version, the content is let go.
    pub fn open_source(&self, actor: &Actor, content: &Content) -> Result<Arc<SourceFile>> {
        let Admission { attr, source, .. } =
            self.metadata.admit_reader(actor, content.file, CopyAtHand::default())?;
        source.filter(|_| Version::of(&attr) == content.version()).ok_or_else(|| {
            self.store.discard(content);
            Error::because(Errno::STALE, "the file has changed since it was checked")
        })
    }

    /// As `check`, for a reader's open. An answer about a planned file ends a pause.
    pub fn check_for_reader(&self, actor: &Actor, file: FileId) -> Result<Checked> {
        let checked = self.check(actor, file, Some(Purpose::Read))?;
        if self.names.read().trusted_attr(file).is_some() {
            *self.last_planned_open.lock() = self.clock.tick();
        }
        Ok(checked)
    }
}

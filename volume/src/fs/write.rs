//! Writes. Each goes straight to the source, and has its answer.

use std::sync::Arc;

use foreread_fuse_shim::{Call, CopyRequest, Errno, Error, HandleId, Ino, Result};
use foreread_predictor::FileId;
use rustix::fs::{FallocateFlags, OFlags};

use crate::coherence::Coherence;
use crate::handles::{Descriptors, Handle, Handles};
use crate::locator::Locator;
use crate::namespace::Namespace;
use crate::parts::Parts;
use crate::source::{Actor, Change, Client, Freshness, ReadMode, open_regular};

/// A longer copy is cut short, so that a signal can end it between two parts.
const MAX_COPY: u64 = 256 << 20;

pub struct Writes {
    names: Arc<Namespace>,
    locator: Arc<Locator>,
    client: Arc<Client>,
    handles: Arc<Handles>,
    descriptors: Arc<Descriptors>,
    coherence: Arc<Coherence>,
}

impl Writes {
    pub fn new(parts: &Parts) -> Writes {
        Writes {
            names: parts.names.clone(),
            locator: parts.locator.clone(),
            client: parts.client.clone(),
            handles: parts.handles.clone(),
            descriptors: parts.descriptors.clone(),
            coherence: parts.coherence.clone(),
        }
    }

    pub fn change(&self, handle: &Handle, change: Change) -> Result<usize> {
        let (inode, source) = (&handle.inode, self.descriptors.of(handle)?);
        let written = self.coherence.change(
            &handle.actor(),
            (inode.file, inode.source_ino),
            Some(inode),
            &source,
            change,
        )?;
        // A listing gives the kernel this size, and must not cut a mapping short with it.
        inode.update_attr(|attr| match change {
            Change::Write { offset, .. } | Change::Copy { offset, .. } => {
                attr.size = attr.size.max(offset + written as u64)
            }
            Change::Allocate { offset, len, mode } if !mode.contains(FallocateFlags::KEEP_SIZE) => {
                attr.size = attr.size.max(offset.saturating_add(len))
            }
            Change::Resize(size) => attr.size = size,
            _ => {}
        });
        Ok(written)
    }

    pub fn change_by_id(&self, id: HandleId, change: Change) -> Result<usize> {
        self.change(&*self.handles.get(id)?, change)
    }

    /// `truncate`, which comes with no handle. Hold the file's gate.
    pub fn resize(&self, actor: &Actor, file: FileId, size: u64) -> Result<()> {
        let opened = self.locator.open(actor, file, OFlags::WRONLY)?;
        self.coherence.prepare_write(actor, &opened.attr);
        self.coherence
            .change(actor, (file, opened.attr.ino), None, &opened.file, Change::Resize(size))
            .map(drop)
    }

    pub fn write(&self, call: &Call, id: HandleId, offset: u64, data: &[u8], append: bool) -> Result<u32> {
        let handle = self.handles.get(id)?;
        handle.inode.note_pages();
        if append
            && call.resent
            && let landed @ 1.. = self.appended_before(&handle, offset, data)?
        {
            return Ok(landed);
        }
        Ok(self.change(&handle, Change::Write { offset, data, append })? as u32)
    }

    /// How much of `data` a server that died has appended, to a file that ended at `offset`.
    fn appended_before(&self, handle: &Handle, offset: u64, data: &[u8]) -> Result<u32> {
        let (actor, source) = (handle.actor(), self.descriptors.of(handle)?);
        let size = self.client.stat(&actor, &source, Freshness::AsShown)?.size;
        let is_ours = |grown: &u64| {
            let Some(expected) = data.get(..*grown as usize) else { return false };
            let reader = self.descriptors.reopen(&actor, &handle.inode, OFlags::RDONLY);
            let tail =
                reader.and_then(|reader| self.client.read(&actor, &reader, offset..size, ReadMode::Natural));
            tail.is_ok_and(|tail| tail == expected)
        };
        let grown = size.checked_sub(offset).filter(|grown| *grown == 0 || is_ours(grown));
        let unknown = || Error::because(Errno::IO, "a server that died may have appended this already");
        grown.map(|grown| grown as u32).ok_or_else(unknown)
    }

    /// On ENOTSUP, the kernel reads and writes the bytes instead.
    pub fn copy(
        &self,
        CopyRequest { from: (from, from_offset), to: (to, offset), len }: CopyRequest,
    ) -> Result<u32> {
        let from = self.handles.get(from)?;
        if self.client.throttle().is_limited() || self.names.read().is_fixed(from.inode.file) {
            return Err(Error::because(
                Errno::NOTSUP,
                "the bytes must be counted against a limit, or held to a frozen view",
            ));
        }
        let source = self
            .descriptors
            .of(&from)
            .map_err(|_| Error::because(Errno::NOTSUP, "only the cache has the file"))?;
        Ok(self
            .change_by_id(to, Change::Copy { from: (&source, from_offset), offset, len: len.min(MAX_COPY) })?
            as u32)
    }

    pub fn flush(&self, call: &Call, id: HandleId) -> Result<()> {
        let Ok(handle) = self.handles.get(id) else { return Ok(()) };
        handle.note_flush();
        if !handle.writes() {
            return Ok(());
        }
        call.may_wait()?;
        self.change(&handle, Change::Flush)?;
        if handle.inode.is_passed_to_source() {
            self.coherence.revalidate(&handle.actor(), &handle.inode, Freshness::AsShown);
        }
        Ok(())
    }

    pub fn sync(&self, call: &Call, ino: Ino, id: HandleId, data_only: bool) -> Result<()> {
        let sync = Change::Sync { data_only };
        if let Some(handle) = self.handles.get(id).ok().filter(|handle| handle.inode.content().is_none()) {
            return self.change(&handle, sync).map(drop);
        }
        // A directory, or a file that was written through a handle that is closed by now.
        let Ok(node) = self.names.read().resolve(ino) else { return Ok(()) };
        let actor = self.client.actor(call)?;
        let (file, _) = self.locator.on_node(&actor, node, |source, path| {
            open_regular(|flags| source.open(path, flags), OFlags::RDONLY)
        })?;
        self.client.change(&actor, &file, sync).map(drop)
    }
}

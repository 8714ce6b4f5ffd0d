//! Fills the scout's mappings as they are touched, with private copies of a file's pages or of the job's.
//!
//! A page is inaccessible until its first fault, then read-only, and the scout's own once it is written. Pages
//! that were only read are dropped again, so a mapping of any size costs the same.

use std::collections::BTreeMap;

use super::files::{self, FileId, OpenFile};
use super::{rereads, touches};
use crate::spin::Spin;
use crate::sys::memory::{self, MAP_FIXED, PROT_NONE, PROT_READ, PROT_WRITE, Span};
use crate::sys::{Errno, Fd, Result};

/// Outside the mounts, a fault brings this much.
const CLUSTER_BYTES: usize = 64 << 10;
/// Such clusters are all dropped when there are this many.
const MAX_CLUSTERS: usize = 1024;
/// Once a call has read this far on in a mount, a fault brings a share of that again.
const LONG_RUN_BYTES: u64 = 64 << 10;
const RUN_SHARE: u64 = 8;

#[derive(Clone, Copy)]
pub enum Backing {
    /// The job's memory at the same address, as it is at the fault.
    Job,
    /// `offset` is that of the region's start.
    File { file: FileId, offset: u64 },
}

#[derive(Clone, Copy)]
pub struct Region {
    pub end: usize,
    pub backing: Backing,
}

/// Spans that do not overlap, as the end of each by its start.
type Spans = BTreeMap<usize, usize>;

struct Pager {
    /// By their starts.
    regions: BTreeMap<usize, Region>,
    /// What has been filled from a mount in this call. The next call must fault on it again, to be seen.
    watched: Spans,
    /// What has been filled from elsewhere.
    clusters: Spans,
    job_memory: Option<Fd>,
}

static PAGER: Spin<Pager> = Spin::new(Pager {
    regions: BTreeMap::new(),
    watched: Spans::new(),
    clusters: Spans::new(),
    job_memory: None,
});

pub fn set_job_memory(job_memory: Option<Fd>) {
    PAGER.with(|pager| pager.job_memory = job_memory);
}

/// The region must be inaccessible.
pub fn add(start: usize, region: Region) {
    PAGER.with(|pager| pager.regions.insert(start, region));
}

pub fn fixed_address(address: usize, mmap_flags: usize) -> Option<usize> {
    (mmap_flags & MAP_FIXED != 0).then_some(address)
}

/// # Safety
/// What is at `fixed` may be replaced.
pub unsafe fn map(file: FileId, offset: u64, len: usize, fixed: Option<usize>) -> Result<usize> {
    let len = len.checked_next_multiple_of(memory::page_size()).ok_or(Errno::NOMEM)?;
    PAGER.with(|pager| {
        let start = match fixed {
            // SAFETY: the caller vouches for it.
            Some(start) => unsafe { memory::replace(&(start..start + len), PROT_NONE) }.map(|()| start),
            None => memory::map(len, PROT_NONE),
        }?;
        pager.forget(&(start..start + len));
        pager.regions.insert(start, Region { end: start + len, backing: Backing::File { file, offset } });
        Ok(start)
    })
}

/// # Safety
/// The memory may be unmapped.
pub unsafe fn unmap(start: usize, len: usize) -> Result<usize> {
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(memory::page_size()));
    let span = start..end.ok_or(Errno::INVAL)?;
    PAGER.with(|pager| {
        // SAFETY: the caller vouches for it.
        unsafe { memory::unmap(&span) }?;
        pager.forget(&span);
        Ok(0)
    })
}

/// An error means that the fault is a crash.
pub fn fault(address: usize) -> Result<()> {
    PAGER.with(|pager| pager.fault(address))
}

/// The kernel does not fault on a buffer that it is given: it fails the call.
pub fn prepare_for_kernel(buffer: Span) -> Result<()> {
    PAGER.with(|pager| {
        while let Some((start, _)) = pager.first_region_in(&buffer) {
            pager.fault(start.max(buffer.start))?;
        }
        Ok(())
    })
}

pub fn end_call() {
    PAGER.with(Pager::drop_watched);
}

impl Pager {
    fn fault(&mut self, address: usize) -> Result<()> {
        let (start, region) =
            self.first_region_in(&(address..address.saturating_add(1))).ok_or(Errno::INVAL)?;
        let page_size = memory::page_size();
        let page = address / page_size * page_size;
        if holds(&self.watched, address) || holds(&self.clusters, address) {
            return self.make_own(page..page + page_size);
        }
        let Backing::File { file: id, offset } = region.backing else {
            let span = self.cluster_at(page, start..region.end);
            return fill(&span, self.job_memory.as_ref().map(Filling::Job));
        };
        let offset_of = |address: usize| offset + (address - start) as u64;
        let file = files::open(id).ok();
        let Some(file) = file.as_ref().filter(|file| file.is_watched) else {
            let span = self.cluster_at(page, start..region.end);
            return fill(&span, file.as_ref().map(|file| Filling::File(file, offset_of(span.start))));
        };
        let run = touches::run_before(id, offset_of(page));
        let ahead =
            if run >= LONG_RUN_BYTES { (run / RUN_SHARE) as usize / page_size * page_size } else { 0 };
        let span = page..next_start(&self.watched, page).min(region.end).min(page + page_size + ahead);
        let range = offset_of(span.start)..offset_of(span.end).min(file.size);
        let is_readable = !range.is_empty() && touches::note(id, range.clone());
        insert(&mut self.watched, &span);
        fill(&span, is_readable.then_some(Filling::File(file, range.start)))
    }

    /// Empties each region that the call has touched. Dropping only its pages would leave their page tables, which
    /// grow by a page for each record of a vast file.
    fn drop_watched(&mut self) {
        let mut emptied = 0;
        for (start, end) in std::mem::take(&mut self.watched) {
            while emptied < end
                && let Some((first, region)) = self.first_region_in(&(start.max(emptied)..end))
            {
                // SAFETY: no Rust value lives in a region.
                let _ = unsafe { memory::replace(&(first..region.end), PROT_NONE) };
                emptied = region.end;
            }
        }
    }

    /// Chooses the span that a fault in `page` fills.
    fn cluster_at(&mut self, page: usize, region: Span) -> Span {
        if self.clusters.len() >= MAX_CLUSTERS {
            drop_pages(&mut self.clusters);
        }
        let size = CLUSTER_BYTES.max(memory::page_size());
        let start = page / size * size;
        let span = start.max(region.start)..(start + size).min(region.end);
        self.clusters.insert(span.start, span.end);
        span
    }

    /// For a write. The page leaves its region, and is ordinary memory from then on.
    fn make_own(&mut self, page: Span) -> Result<()> {
        let cluster = self.clusters.range(..=page.start).next_back().filter(|&(_, &end)| end > page.start);
        let span = cluster.map_or(page, |(&start, &end)| start..end);
        self.forget(&span);
        // SAFETY: no Rust value lives in a region.
        unsafe { memory::protect(&span, PROT_READ | PROT_WRITE) }
    }

    fn first_region_in(&self, span: &Span) -> Option<(usize, Region)> {
        let before =
            self.regions.range(..=span.start).next_back().filter(|(_, region)| region.end > span.start);
        let (&start, &region) = before.or_else(|| self.regions.range(span.clone()).next())?;
        (!span.is_empty()).then_some((start, region))
    }

    fn forget(&mut self, span: &Span) {
        while let Some((start, region)) = self.first_region_in(span) {
            self.regions.remove(&start);
            if start < span.start {
                self.regions.insert(start, Region { end: span.start, ..region });
            }
            if span.end < region.end {
                let mut rest = region;
                if let Backing::File { offset, .. } = &mut rest.backing {
                    *offset += (span.end - start) as u64;
                }
                self.regions.insert(span.end, rest);
            }
        }
        remove(&mut self.watched, span);
        remove(&mut self.clusters, span);
    }
}

enum Filling<'a> {
    /// The job's memory at the same address.
    Job(&'a Fd),
    /// A file, from this offset on.
    File(&'a OpenFile, u64),
}

/// Makes `span` readable. Without a filling it holds zeros.
fn fill(span: &Span, filling: Option<Filling>) -> Result<()> {
    // SAFETY: no Rust value lives in a region.
    unsafe {
        if let Some(filling) = filling {
            memory::protect(span, PROT_READ | PROT_WRITE)?;
            let _ = match filling {
                Filling::Job(memory) => memory.raw().read_at(span.start, span.len(), span.start as u64),
                Filling::File(file, offset) => rereads::read_at(file, span.start, span.len(), offset),
            };
        }
        memory::protect(span, PROT_READ)
    }
}

fn drop_pages(spans: &mut Spans) {
    for (start, end) in std::mem::take(spans) {
        // SAFETY: no Rust value lives in a region.
        let _ = unsafe { memory::replace(&(start..end), PROT_NONE) };
    }
}

fn holds(spans: &Spans, address: usize) -> bool {
    spans.range(..=address).next_back().is_some_and(|(_, &end)| end > address)
}

fn next_start(spans: &Spans, address: usize) -> usize {
    spans.range(address..).next().map_or(usize::MAX, |(&start, _)| start)
}

/// Joins it to the span before, so that one call drops both.
fn insert(spans: &mut Spans, span: &Span) {
    let before = spans.range(..span.start).next_back().filter(|&(_, &end)| end == span.start);
    spans.insert(before.map_or(span.start, |(&start, _)| start), span.end);
}

fn remove(spans: &mut Spans, removed: &Span) {
    while let Some((&start, &end)) =
        spans.range(..removed.end).next_back().filter(|&(_, &end)| end > removed.start)
    {
        spans.remove(&start);
        if start < removed.start {
            spans.insert(start, removed.start);
        }
        if removed.end < end {
            spans.insert(removed.end, end);
        }
    }
}

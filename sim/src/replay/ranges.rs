//! A sidecar's ranges in motion: it serves records from the pages that it holds, and fetches those that are planned.

use std::ops::Range;
use std::time::Duration;

use foreread_predictor::{Action, Driver, Event, Extent, FileId, Outcome, Tier};
use foreread_proto::trace::Record;

use super::Replay;
use super::link::Request;
use super::page_set::PageSet;

#[derive(Default)]
pub struct Ranges {
    in_ram: PageSet,
    on_disk: PageSet,
    /// The plan's fetches, each with its request.
    arriving: Vec<(Extent, u32)>,
}

impl Ranges {
    pub fn evict(&mut self, file: FileId) {
        self.on_disk.remove_file(file);
    }

    pub fn release(&mut self, extent: Extent) {
        self.in_ram.remove(extent);
    }
}

/// Why a reader waits for a range.
pub enum Wait {
    /// It joined a fetch in flight.
    Late,
    Miss,
}

impl Replay<'_> {
    fn lacking(&self, node: u32, extent: Extent) -> u64 {
        let Ranges { in_ram, on_disk, .. } = &self.nodes[node as usize].ranges;
        if self.holds(node, extent.file) { 0 } else { PageSet::lacking(&[in_ram, on_disk], extent) }
    }

    fn request_range(&mut self, node: u32, extent: Extent, action: Option<Action>, bytes: u64) -> u32 {
        let request = self.request(node, extent.file, action, 0, Some(bytes));
        self.link.requests[request as usize].extent = Some(extent);
        request
    }

    /// `None` if the range is at hand. Otherwise `file_arrived` follows.
    pub(super) fn read_range(&mut self, node: u32, worker: u32, extent: Extent) -> Option<Wait> {
        let bytes = Some(self.lacking(node, extent)).filter(|&bytes| bytes > 0)?;
        let arriving = &self.nodes[node as usize].ranges.arriving;
        let (request, wait) = match arriving.iter().rfind(|(fetched, _)| fetched.overlaps(&extent)) {
            Some(&(_, request)) => (request, Wait::Late),
            None => (self.request_range(node, extent, None, bytes), Wait::Miss),
        };
        self.link.requests[request as usize].waiting.push(worker);
        Some(wait)
    }

    pub(super) fn fetch_range(&mut self, node: u32, extent: Extent, action: Action) -> Result<u32, Outcome> {
        let bytes = PageSet::lacking(&[&self.nodes[node as usize].ranges.on_disk], extent);
        if bytes == 0 || self.holds(node, extent.file) {
            self.keep_range(node, extent, action, 0);
            return Err(Outcome::Skipped);
        }
        let request = self.request_range(node, extent, Some(action), bytes);
        self.nodes[node as usize].ranges.arriving.push((extent, request));
        Ok(request)
    }

    fn keep_range(&mut self, node: u32, extent: Extent, action: Action, bytes: u64) {
        if let Action::FetchRange { ahead: true, .. } = action {
            self.nodes[node as usize].ranges.in_ram.insert(extent);
        }
        if let Action::FetchRange { tier: Tier::Disk, .. } = action {
            self.write_range(node, extent, bytes);
        }
    }

    fn write_range(&mut self, node: u32, extent: Extent, bytes: u64) {
        self.nodes[node as usize].ranges.on_disk.insert(extent);
        self.tally.now().ssd_bytes += bytes as f64;
    }

    pub(super) fn range_arrived(&mut self, id: u32, extent: Extent, request: Request) {
        let Request { node, action, bytes, waiting, started, .. } = request;
        let (now, took) = (self.clock.time(), Duration::from_micros(self.clock.now - started));
        if let Some(action) = action {
            self.nodes[node as usize].ranges.arriving.retain(|&(_, other)| other != id);
            self.keep_range(node, extent, action, bytes);
            self.record(node, || Record::FetchedRange { extent, took });
            self.nodes[node as usize].cache.finished(now, action, Outcome::Done { bytes, took });
        } else if let Some(engine) = self.nodes[node as usize].cache.driver().map(Driver::engine_mut) {
            let placement = engine.place_range(now, extent);
            self.evict(node, placement.evict);
            // The kernel keeps what a reader has read.
            self.nodes[node as usize].ranges.in_ram.insert(extent);
            if placement.tier.is_some() {
                self.write_range(node, extent, bytes);
            }
        }
        for worker in waiting {
            let (reader, waited) = self.wait_of(worker);
            self.tell(node, &Event::Missed { extent, reader, waited });
            self.file_arrived(worker);
        }
        self.note_news(node);
    }

    pub(super) fn restore_ranges(&mut self, node: u32, file: FileId, ranges: &[Range<u64>]) {
        let (size, cache_size) = (self.size(node, file), self.setup.settings.disk_bytes);
        let Some(engine) = self.nodes[node as usize].cache.driver().map(Driver::engine_mut) else { return };
        engine.restore_ranges(file, ranges);
        let mut room = cache_size.min(size);
        for range in ranges {
            let extent = Extent::new(file, range.clone()).within(Some(size));
            let Some(left) = room.checked_sub(extent.len) else { return };
            room = left;
            self.nodes[node as usize].ranges.on_disk.insert(extent);
        }
    }
}

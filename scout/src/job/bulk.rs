//! Finds the job's bulk memory: tensors, arrays and buffers, and what `malloc` keeps free for them.
//!
//! A job rewrites most of it in each step, and a dataset reads little of it. Bulk is known by its size, and by
//! holding no addresses. The scout reads what it needs of it from the running job, so a mistake here can cost
//! the scout, but never the job.

use super::peek::{self, Peeker};
use crate::mappings::Mapping;
use crate::sys::Result;
use crate::sys::memory::{self, Span};

/// A smaller block is not worth the two mappings that leaving it out costs for a moment.
const MIN_BLOCK_BYTES: usize = 256 << 10;
/// Those and the job's own stay well below the kernel's usual limit of 65,530.
const MAX_MAPPINGS: usize = 50_000;
/// A heap this small holds little but Python's and PyTorch's own objects, which take long to walk.
const MIN_HEAP_BYTES: u64 = 192 << 20;
/// Where blocks have no headers, bulk is a run of pages this long, less a margin at each end.
const MIN_RUN_BYTES: usize = 4 << 20;
const MARGIN_BYTES: usize = 1 << 20;
/// So much is read of each place that is searched for addresses.
const PROBE_BYTES: usize = 128;
const PROBES_OF_A_BLOCK: usize = 16;
const PAGES_AT_ONCE: usize = peek::MAX_BYTES / PROBE_BYTES;
const MAX_SPARSENESS: usize = 64;

// glibc starts each block with two words. The second is its size, with flags in the low bits.
const HEADER_BYTES: usize = 16;
const PREVIOUS_IS_IN_USE: usize = 1;
const IS_MAPPED: usize = 2;
const FLAGS: usize = 15;
/// A free block keeps its links after its header.
const LINKS_BYTES: usize = 48;

#[derive(Debug)]
pub struct Bulk {
    /// Whole pages.
    pub span: Span,
    /// What it holds is of no use.
    pub is_free: bool,
}

pub struct Finder {
    peeker: Peeker,
    /// What an address may point to, in order.
    mapped: Vec<Span>,
    blocks_left: usize,
}

impl Finder {
    pub fn new(mappings: &[Mapping]) -> Result<Finder> {
        // A program that is not relocated lies so low that its addresses look like ordinary numbers.
        let high = mappings.iter().filter(|mapping| mapping.span.start > u32::MAX as usize);
        let mapped = high.map(|mapping| mapping.span.clone()).collect();
        let blocks_left = MAX_MAPPINGS.saturating_sub(mappings.len()) / 2;
        Ok(Finder { peeker: Peeker::new()?, mapped, blocks_left })
    }

    pub fn find(&mut self, mapping: &Mapping) -> Vec<Bulk> {
        let mut found = Vec::new();
        let is_anonymous = mapping.name.is_empty() || mapping.name.starts_with(b"[anon:");
        if !mapping.is_writable || mapping.is_shared || mapping.anonymous_bytes < MIN_BLOCK_BYTES as u64 {
            return found;
        }
        if mapping.name == b"[heap]" && mapping.anonymous_bytes >= MIN_HEAP_BYTES {
            self.walk_heap(&mapping.span, &mut found);
        } else if is_anonymous {
            self.scan(mapping, &mut found);
        }
        found.truncate(self.blocks_left);
        self.blocks_left -= found.len();
        found
    }

    /// Follows glibc's blocks for as long as their sizes make sense.
    fn walk_heap(&mut self, heap: &Span, found: &mut Vec<Bulk>) {
        let mut window = Window::default();
        let mut block = heap.start;
        while let Some(word) = window.size_word(&mut self.peeker, block, heap.end) {
            let size = word & !FLAGS;
            if size < 2 * HEADER_BYTES || size > heap.end - block {
                return;
            }
            let next = block + size;
            if size >= MIN_BLOCK_BYTES {
                let following = window.size_word(&mut self.peeker, next, heap.end);
                let is_free = following.is_none_or(|word| word & PREVIOUS_IS_IN_USE == 0);
                let span = memory::inner_pages(block + LINKS_BYTES..next);
                if is_free || !self.block_holds_addresses(&span) {
                    found.push(Bulk { span, is_free });
                }
            }
            block = next;
        }
    }

    /// A mapping may be many blocks, from any allocator.
    fn scan(&mut self, mapping: &Mapping, found: &mut Vec<Bulk>) {
        let page = memory::page_size();
        let end = mapping.span.end;
        // A reservation may be vast, and hold next to nothing.
        let mut pages_left = MAX_SPARSENESS * mapping.anonymous_bytes as usize / page;
        let mut run_start = mapping.span.start;
        let mut at = run_start;
        let mut probes = Vec::new().into_iter();
        while at < end && pages_left > 0 {
            let Some(probe) = probes.next() else {
                let count = PAGES_AT_ONCE.min((end - at) / page);
                let Some(more) = self.probe_pages(at, count) else { break };
                probes = more.into_iter();
                continue;
            };
            let mut next = at + page;
            if let Some(size) =
                probe.as_ref().and_then(|probe| probe.mapped_block_size).filter(|&size| size <= end - at)
            {
                next = at + size;
                probes = Vec::new().into_iter();
                let span = at + page..next;
                let block = (!self.block_holds_addresses(&span)).then_some(Bulk { span, is_free: false });
                found.extend(bulk_within(run_start..at).into_iter().chain(block));
                run_start = next;
            } else if probe.is_none_or(|probe| probe.holds_address) {
                found.extend(bulk_within(run_start..at));
                run_start = next;
            }
            at = next;
            pages_left -= 1;
        }
        found.extend(bulk_within(run_start..at));
    }

    /// `None` for a page that is not in memory. Such pages are no bulk: they may be a stack that awaits a thread.
    fn probe_pages(&mut self, start: usize, count: usize) -> Option<Vec<Option<Probe>>> {
        let page = memory::page_size();
        let mut states = [0; PAGES_AT_ONCE];
        let states = &mut states[..count];
        memory::residency(start, states).ok()?;
        let resident = (0..count).filter(|&index| states[index] != 0).map(|index| start + index * page);
        let mut probes = self.probe(resident)?.into_iter();
        Some(states.iter().map(|&state| if state == 0 { None } else { probes.next() }).collect())
    }

    fn block_holds_addresses(&mut self, span: &Span) -> bool {
        let stride = (span.len() / PROBES_OF_A_BLOCK).next_multiple_of(PROBE_BYTES);
        let probes = self.probe(span.clone().step_by(stride.max(PROBE_BYTES)));
        probes.is_none_or(|probes| probes.iter().any(|probe| probe.holds_address))
    }

    fn probe(&mut self, places: impl Iterator<Item = usize>) -> Option<Vec<Probe>> {
        let pieces: Vec<[usize; 2]> = places.map(|place| [place, PROBE_BYTES]).collect();
        if pieces.is_empty() {
            return Some(Vec::new());
        }
        let words = self.peeker.read(&pieces)?;
        let probes =
            words.chunks(PROBE_BYTES / size_of::<usize>()).map(|words| Probe::of(words, &self.mapped));
        Some(probes.collect())
    }
}

struct Probe {
    holds_address: bool,
    /// It begins a block that glibc has mapped by itself.
    mapped_block_size: Option<usize>,
}

impl Probe {
    fn of(words: &[usize], mapped: &[Span]) -> Probe {
        let size = words[1] & !FLAGS;
        let is_header = words[0] == 0 && words[1] & FLAGS == IS_MAPPED;
        let is_block = is_header && size >= MIN_BLOCK_BYTES && size.is_multiple_of(memory::page_size());
        Probe {
            holds_address: words.iter().any(|&word| is_address(word, mapped)),
            mapped_block_size: is_block.then_some(size),
        }
    }
}

fn is_address(word: usize, mapped: &[Span]) -> bool {
    let is_in_reach = mapped.first().is_some_and(|first| word >= first.start) && word >> 56 == 0;
    is_in_reach
        && mapped
            .get(mapped.partition_point(|span| span.end <= word))
            .is_some_and(|span| span.contains(&word))
}

/// The margins keep a library's zeroed variables, which may lie next to an array.
fn bulk_within(run: Span) -> Option<Bulk> {
    (run.len() >= MIN_RUN_BYTES)
        .then(|| Bulk { span: run.start + MARGIN_BYTES..run.end - MARGIN_BYTES, is_free: false })
}

/// A copy of the part of the heap that a walk has reached.
#[derive(Default)]
struct Window {
    start: usize,
    words: Vec<usize>,
}

impl Window {
    fn size_word(&mut self, peeker: &mut Peeker, block: usize, heap_end: usize) -> Option<usize> {
        let is_held =
            block >= self.start && block + HEADER_BYTES <= self.start + size_of_val(&self.words[..]);
        if !is_held {
            let words = peeker.read(&[[block, (heap_end - block).min(peek::MAX_BYTES)]])?;
            self.words.clear();
            self.words.extend_from_slice(words);
            self.start = block;
        }
        self.words.get((block - self.start) / size_of::<usize>() + 1).copied()
    }
}

pub fn resident_bytes(span: &Span) -> usize {
    let page = memory::page_size();
    let mut states = [0; 4096];
    let mut pages = 0;
    for start in span.clone().step_by(states.len() * page) {
        let count = states.len().min((span.end - start) / page);
        if memory::residency(start, &mut states[..count]).is_ok() {
            pages += states[..count].iter().filter(|&&state| state != 0).count();
        }
    }
    pages * page
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mappings;
    use crate::sys::{self, address};

    fn bulk_bytes_of<T>(values: &[T]) -> usize {
        let table = sys::read_file(c"/proc/self/smaps").unwrap();
        let mappings = mappings::parse(&table);
        let mut finder = Finder::new(&mappings).unwrap();
        let start = address(values);
        let end = start + size_of_val(values);
        let mappings = mappings::joined(mappings);
        let found = mappings.iter().flat_map(|mapping| finder.find(mapping));
        found.map(|bulk| bulk.span.end.min(end).saturating_sub(bulk.span.start.max(start))).sum()
    }

    #[test]
    fn numbers_are_bulk_and_addresses_are_not() {
        let weights: Vec<f32> = (0..8 << 20).map(|i| i as f32 / 7.0).collect();
        let references = vec![&weights; 4 << 20];
        assert!(bulk_bytes_of(&weights) >= size_of_val(&weights[..]) - 2 * MARGIN_BYTES);
        assert_eq!(bulk_bytes_of(&references), 0);
    }

    #[test]
    fn pages_that_were_never_used_are_not_bulk() {
        let mut half_used: Vec<u8> = Vec::with_capacity(32 << 20);
        half_used.resize(16 << 20, 7);
        assert_eq!(bulk_bytes_of(&half_used.spare_capacity_mut()[4 << 20..]), 0);
    }
}

//! How much of a Valkey's memory a file takes, and how much of it mounts use. The daemon and the simulator both go
//! by this.

/// A file is stored in chunks of at most this size.
pub const CHUNK_BYTES: u64 = 1 << 20;
/// A value's nonce and tag, and room for the header that Valkey puts before it.
const VALUE_OVERHEAD: u64 = 64;
/// About what an entry's name, its expiry and its places in Valkey's tables take.
const ENTRY_OVERHEAD: u64 = 128;
/// Below this, a second entry saves too little.
const MIN_SPLIT: u64 = 32 << 10;
const MIN_HEADROOM_PERCENT: u64 = 3;
const MAX_HEADROOM_PERCENT: u64 = 25;
/// A chunk on its way in each direction.
const HEADROOM_FOR_A_CLIENT: u64 = 2 * CHUNK_BYTES;

/// The part of `maxmemory` that mounts leave free. Valkey holds what is in transit in the same memory as its
/// entries, and would evict to make room for it.
pub fn headroom(max_bytes: u64, clients: u64) -> u64 {
    let percent = max_bytes / 100;
    let in_transit = clients.saturating_mul(HEADROOM_FOR_A_CLIENT);
    in_transit.clamp(percent * MIN_HEADROOM_PERCENT, percent * MAX_HEADROOM_PERCENT)
}

/// The least `maxmemory` that leaves `bytes` for entries.
pub fn max_bytes_for(bytes: u64, clients: u64) -> u64 {
    let with_percent = |percent: u64| bytes.div_ceil(100 - percent).saturating_mul(100);
    let with_transit = bytes.saturating_add(clients.saturating_mul(HEADROOM_FOR_A_CLIENT));
    with_transit.clamp(with_percent(MIN_HEADROOM_PERCENT), with_percent(MAX_HEADROOM_PERCENT))
}

/// The lengths of a chunk's two entries, of which the second may be 0.
///
/// Valkey's allocator has four sizes in each doubling, so it would round a whole chunk up by a quarter. The first
/// entry fills one of those sizes exactly. Entries are named by their lengths, so this rule is part of their format.
pub fn split(chunk_bytes: u64) -> (u64, u64) {
    let allocated = chunk_bytes + VALUE_OVERHEAD;
    let excess = if allocated < MIN_SPLIT { 0 } else { allocated % allocator_step(allocated) };
    (chunk_bytes - excess, excess)
}

/// The memory that a file, or a chunk of one, takes.
pub fn cost(bytes: u64) -> u64 {
    let whole_chunks = (bytes / CHUNK_BYTES).saturating_mul(chunk_cost(CHUNK_BYTES));
    whole_chunks.saturating_add(chunk_cost(bytes % CHUNK_BYTES))
}

fn chunk_cost(bytes: u64) -> u64 {
    let (first, rest) = split(bytes);
    entry_cost(first) + entry_cost(rest)
}

fn entry_cost(bytes: u64) -> u64 {
    if bytes == 0 {
        return 0;
    }
    let allocated = bytes + VALUE_OVERHEAD;
    allocated.next_multiple_of(allocator_step(allocated)) + ENTRY_OVERHEAD
}

fn allocator_step(bytes: u64) -> u64 {
    1 << (bytes.ilog2() - 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_for_a_dataset_leaves_just_enough_beside_the_headroom() {
        for (bytes, clients) in [(1 << 20, 1), (500 << 20, 1), (500 << 20, 16), (1 << 40, 1024)] {
            let max_bytes = max_bytes_for(bytes, clients);
            let usable = max_bytes - headroom(max_bytes, clients);
            assert!((bytes..bytes + 200).contains(&usable), "{bytes} for {clients}: {usable}");
        }
    }
}

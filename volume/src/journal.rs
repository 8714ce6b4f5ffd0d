//! What a server must know to take over from one that died: a map from keys to records, kept as a log in a
//! memory file that the supervisor holds. The file is mapped, so that a change costs no system call.
//!
//! The file begins with the offsets of the log's start and end. Each entry is a key, a length and a record's
//! postcard encoding; an empty one removes the key. Only the same build ever reads it, so it has no version.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use memmap2::MmapMut;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = 8;
const ENTRY_HEADER: usize = 12;
const USUAL_ENTRY: usize = 128;
const INITIAL_BYTES: u64 = 1 << 16;
/// The log is compacted once this many of its entries, and more than half of them, are outdated.
const MIN_OUTDATED: usize = 2048;

type Records<R> = Vec<(u64, R)>;

pub struct Journal<R> {
    file: File,
    map: MmapMut,
    log: Range<usize>,
    entries: usize,
    outdated: usize,
    records: PhantomData<R>,
}

fn map(file: &File, at_least: u64) -> io::Result<MmapMut> {
    file.set_len(file.metadata()?.len().max(at_least))?;
    // SAFETY: only one server runs at a time, and the supervisor never touches the file.
    unsafe { MmapMut::map_mut(file) }
}

/// A record as it is logged. It can be made before the journal is locked.
pub struct Encoded<R>(Vec<u8>, PhantomData<R>);

fn entry_header(key: u64, len: usize) -> [u8; ENTRY_HEADER] {
    let mut header = [0; ENTRY_HEADER];
    header[..8].copy_from_slice(&key.to_ne_bytes());
    header[8..].copy_from_slice(&(len as u32).to_ne_bytes());
    header
}

impl<R: Serialize> Encoded<R> {
    pub fn new(key: u64, record: &R) -> Encoded<R> {
        let mut entry = Vec::with_capacity(USUAL_ENTRY);
        entry.resize(ENTRY_HEADER, 0);
        let mut entry = postcard::to_extend(record, entry).unwrap_or_else(|_| vec![0; ENTRY_HEADER]);
        let header = entry_header(key, entry.len() - ENTRY_HEADER);
        entry[..ENTRY_HEADER].copy_from_slice(&header);
        Encoded(entry, PhantomData)
    }
}

impl<R: Serialize + DeserializeOwned> Journal<R> {
    /// Also returns the records of earlier servers.
    pub fn open(file: File) -> io::Result<(Journal<R>, Records<R>)> {
        let map = map(&file, INITIAL_BYTES)?;
        let offsets = map.first_chunk().map_or(0, |header| u64::from_ne_bytes(*header));
        let log = (offsets as u32 as usize).max(HEADER)..((offsets >> 32) as usize).max(HEADER);
        let mut journal = Journal { file, map, log, entries: 0, outdated: 0, records: PhantomData };
        journal.compact();
        let decode = |(key, body)| Some((key, postcard::from_bytes(body).ok()?));
        let records = journal.latest().into_iter().filter_map(decode).collect();
        Ok((journal, records))
    }

    /// Call it before the kernel learns what the record says. A failure costs only a later restart.
    /// `is_replacement` must not be true for a key that the journal lacks.
    pub fn put(&mut self, record: &Encoded<R>, is_replacement: bool) {
        self.append(&record.0, is_replacement.into());
    }

    pub fn remove(&mut self, key: u64) {
        self.append(&entry_header(key, 0), 2);
    }

    fn append(&mut self, entry: &[u8], outdates: usize) {
        self.commit(self.log.start, self.log.end, entry);
        (self.entries, self.outdated) = (self.entries + 1, self.outdated + outdates);
        if self.outdated == self.entries {
            // Nothing is left, as after most closes.
            self.commit(HEADER, HEADER, &[]);
            (self.entries, self.outdated) = (0, 0);
        } else if self.outdated > MIN_OUTDATED.max(self.entries / 2) {
            self.compact();
        }
    }

    fn latest(&self) -> BTreeMap<u64, &[u8]> {
        let (mut records, mut rest) = (BTreeMap::new(), self.map.get(self.log.clone()).unwrap_or_default());
        while let Some((key, after_key)) = rest.split_first_chunk()
            && let Some((len, after_len)) = after_key.split_first_chunk()
            && let Some((body, after)) = after_len.split_at_checked(u32::from_ne_bytes(*len) as usize)
        {
            let key = u64::from_ne_bytes(*key);
            _ = if body.is_empty() { records.remove(&key) } else { records.insert(key, body) };
            rest = after;
        }
        records
    }

    /// The new log goes before or after the old one, never over it, so that a crash loses nothing.
    fn compact(&mut self) {
        let entries: Vec<Vec<u8>> = self
            .latest()
            .into_iter()
            .map(|(key, body)| [&entry_header(key, body.len()), body].concat())
            .collect();
        let bytes = entries.concat();
        let start = if HEADER + bytes.len() <= self.log.start { HEADER } else { self.log.end };
        self.commit(start, start, &bytes);
        (self.entries, self.outdated) = (entries.len(), 0);
    }

    /// Writes `bytes` at `at`, and then makes the log reach from `start` to their end, in one store.
    fn commit(&mut self, start: usize, at: usize, bytes: &[u8]) {
        let end = at + bytes.len();
        if end > self.map.len() {
            let grown = u32::try_from(end).ok().and_then(|end| map(&self.file, 2 * u64::from(end)).ok());
            let Some(grown) = grown else { return };
            self.map = grown;
        }
        self.map[at..end].copy_from_slice(bytes);
        compiler_fence(SeqCst);
        self.map[..HEADER].copy_from_slice(&((end as u64) << 32 | start as u64).to_ne_bytes());
        self.log = start..end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_server_finds_the_latest_records_and_the_file_stays_small() {
        let file = tempfile::tempfile().unwrap();
        let reopen = || Journal::<String>::open(file.try_clone().unwrap()).unwrap();
        let mut journal = reopen().0;
        journal.put(&Encoded::new(1, &"old".into()), false);
        journal.put(&Encoded::new(1, &"kept".into()), true);
        for key in 2..100_000 {
            journal.put(&Encoded::new(key, &"brief".into()), false);
            journal.remove(key);
        }
        assert_eq!(reopen().1, [(1, "kept".into())]);
        assert!(file.metadata().unwrap().len() < 1 << 20);
    }
}

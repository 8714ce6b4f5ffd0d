//! What a server must know to take over from one that died: a log in a memory file that the supervisor holds.
//!
//! The file begins with the offset of its first live record. Each record is its length and its postcard
//! encoding. Only the same build ever reads it, so it has no version.

use std::fs::File;
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

const FIRST_RECORD: u64 = 4096;
/// The log is rewritten once it is this much longer than twice its last rewrite.
const SLACK_BYTES: u64 = 1 << 20;

pub struct Journal<R> {
    file: File,
    start: u64,
    end: u64,
    rewritten_len: u64,
    pending: Vec<u8>,
    records: PhantomData<R>,
}

impl<R: Serialize + DeserializeOwned> Journal<R> {
    /// Returns the records of earlier servers too. One that was cut short is dropped.
    pub fn open(file: File) -> std::io::Result<(Journal<R>, Vec<R>)> {
        let mut header = [0; 8];
        file.read_at(&mut header, 0)?;
        let start = u64::from_ne_bytes(header).max(FIRST_RECORD);
        let mut bytes = vec![0; file.metadata()?.len().saturating_sub(start) as usize];
        file.read_exact_at(&mut bytes, start)?;
        let (mut records, mut rest) = (Vec::new(), &bytes[..]);
        while let Some((len, body)) = rest.split_first_chunk()
            && let Some((body, after)) = body.split_at_checked(u32::from_ne_bytes(*len) as usize)
            && let Ok(record) = postcard::from_bytes(body)
        {
            records.push(record);
            rest = after;
        }
        let len = (bytes.len() - rest.len()) as u64;
        file.set_len(start + len)?;
        let end = start + len;
        Ok((
            Journal { file, start, end, rewritten_len: len, pending: Vec::new(), records: PhantomData },
            records,
        ))
    }

    pub fn push(&mut self, record: &R) {
        let at = self.pending.len();
        self.pending.extend_from_slice(&[0; 4]);
        let _ = postcard::to_io(record, &mut self.pending);
        let len = (self.pending.len() - at - 4) as u32;
        self.pending[at..][..4].copy_from_slice(&len.to_ne_bytes());
        if self.pending.len() as u64 > SLACK_BYTES {
            self.flush();
        }
    }

    /// Call it before the kernel learns what the records say. A failure costs only a later restart.
    pub fn flush(&mut self) {
        if !self.pending.is_empty() && self.file.write_all_at(&self.pending, self.end).is_ok() {
            self.end += self.pending.len() as u64;
        }
        self.pending.clear();
    }

    pub fn is_bloated(&self) -> bool {
        self.end - self.start > 2 * self.rewritten_len + SLACK_BYTES
    }

    /// Replaces the log. The new records follow the old until they are whole, so a crash loses nothing.
    pub fn rewrite(&mut self, records: impl Iterator<Item = R>) {
        self.flush();
        let start = self.end;
        records.for_each(|record| self.push(&record));
        self.flush();
        if self.file.write_all_at(&start.to_ne_bytes(), 0).is_ok() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, punch, FIRST_RECORD, start - FIRST_RECORD);
            (self.start, self.rewritten_len) = (start, self.end - start);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewrite_replaces_the_log_and_a_torn_record_is_dropped() {
        let file = tempfile::tempfile().unwrap();
        let reopen = || Journal::<String>::open(file.try_clone().unwrap()).unwrap();
        let (mut journal, records) = reopen();
        assert!(records.is_empty());
        journal.push(&"old".into());
        journal.rewrite(["kept".into()].into_iter());
        journal.push(&"torn".into());
        journal.flush();
        file.set_len(file.metadata().unwrap().len() - 1).unwrap();

        let (mut journal, records) = reopen();
        assert_eq!(records, ["kept"]);
        journal.push(&"new".into());
        journal.flush();
        assert_eq!(reopen().1, ["kept", "new"]);
    }
}

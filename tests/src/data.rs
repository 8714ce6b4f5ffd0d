//! Seeded test data, and ways to read and compare it.

use std::ffi::OsString;
use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// The size of a file that is fetched whole.
pub const SMALL: usize = 100_003;
/// The size of a file that is fetched in chunks, the last of them short.
pub const LARGE: usize = 3 * MIB + 4321;

/// SplitMix64: a seed gives the same test for ever, whatever the versions of our dependencies.
pub struct Random(pub u64);

impl Random {
    pub fn number(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.number() % bound as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

/// A file's contents. The pattern's length is odd, so that a misplaced page or chunk shows.
pub fn bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut random = Random(seed);
    let pattern: Vec<u8> = (0..128).flat_map(|_| random.number().to_le_bytes()).skip(3).collect();
    let mut bytes = pattern.repeat(length.div_ceil(pattern.len()));
    bytes.truncate(length);
    bytes
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8], what: impl Debug) {
    if got != expected {
        let at = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!(
            "{what:?}: got {} bytes, expected {}; they differ from offset {at}",
            got.len(),
            expected.len()
        );
    }
}

/// The errno of a call that must fail.
#[track_caller]
pub fn errno<T>(result: io::Result<T>) -> i32 {
    result.err().expect("the call succeeded").raw_os_error().expect("the error has no errno")
}

/// A directory's names, in its own order.
#[track_caller]
pub fn names(directory: impl AsRef<Path>) -> Vec<OsString> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

/// Reads a handle from its start to its end.
pub fn read_all(file: &File) -> io::Result<Vec<u8>> {
    let (mut all, mut buffer) = (Vec::new(), vec![0; 256 * KIB]);
    loop {
        match file.read_at(&mut buffer, all.len() as u64)? {
            0 => return Ok(all),
            length => all.extend_from_slice(&buffer[..length]),
        }
    }
}

/// Reads `length` bytes of a handle, or fewer at its end.
pub fn read_range(file: &File, offset: usize, length: usize) -> io::Result<Vec<u8>> {
    let (mut buffer, mut filled) = (vec![0; length], 0);
    while filled < length {
        match file.read_at(&mut buffer[filled..], (offset + filled) as u64)? {
            0 => break,
            read => filled += read,
        }
    }
    buffer.truncate(filled);
    Ok(buffer)
}

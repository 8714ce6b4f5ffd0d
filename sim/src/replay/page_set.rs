//! A set of pages of files, which takes memory only where it has any.

use foreread_predictor::{Extent, FileId, PAGE};
use hashbrown::HashMap;

const PAGES_IN_A_WORD: u64 = u64::BITS as u64;

#[derive(Default)]
pub struct PageSet {
    files: HashMap<FileId, HashMap<u64, u64>>,
}

/// The number of each word that the range touches, and the bits that it has there.
fn words(extent: Extent) -> impl Iterator<Item = (u64, u64)> {
    let pages = extent.blocks(PAGE);
    extent.blocks(PAGE * PAGES_IN_A_WORD).map(move |word| {
        let first = word * PAGES_IN_A_WORD;
        let (start, end) = (pages.start.max(first), pages.end.min(first + PAGES_IN_A_WORD));
        (word, u64::MAX >> (PAGES_IN_A_WORD - (end - start)) << (start - first))
    })
}

impl PageSet {
    fn word(&self, file: FileId, word: u64) -> u64 {
        self.files.get(&file).and_then(|words| words.get(&word)).copied().unwrap_or(0)
    }

    pub fn insert(&mut self, extent: Extent) {
        let file = self.files.entry(extent.file).or_default();
        words(extent).for_each(|(word, bits)| *file.entry(word).or_default() |= bits);
    }

    pub fn remove(&mut self, extent: Extent) {
        let Some(file) = self.files.get_mut(&extent.file) else { return };
        for (word, bits) in words(extent) {
            let left = file.remove(&word).unwrap_or(0) & !bits;
            file.extend((left != 0).then_some((word, left)));
        }
    }

    pub fn remove_file(&mut self, file: FileId) {
        if !self.files.is_empty() {
            self.files.remove(&file);
        }
    }

    /// The bytes of the range's pages that are in none of the sets.
    pub fn lacking(sets: &[&PageSet], extent: Extent) -> u64 {
        let lacks = |(word, bits): (u64, u64)| {
            sets.iter().fold(bits, |bits, set| bits & !set.word(extent.file, word))
        };
        words(extent).map(|word| u64::from(lacks(word).count_ones()) * PAGE).sum()
    }
}

//! A list of files that can also be read backwards, from a file to its positions.

use crate::FileId;
use crate::preload::preload;

const ABSENT: u32 = u32::MAX;
/// Keeps the place of a file that is unknown. No table has it, so nothing is fetched for it.
pub const HOLE: FileId = FileId(u32::MAX);

pub struct Sequence {
    files: Vec<FileId>,
    inverse: Inverse,
}

enum Inverse {
    /// By id, from `first` on. A dataset's ids lie close together, since listings hand them out.
    Table { first: u32, positions: Vec<u32> },
    /// Every position, sorted by file: for files that repeat, or whose ids are scattered.
    Sorted(Vec<u32>),
}

impl Sequence {
    pub fn new(mut files: Vec<FileId>) -> Sequence {
        files.shrink_to_fit();
        let inverse = table(&files).unwrap_or_else(|| {
            let mut keys: Vec<u64> = (0..).zip(&files).map(|(i, f)| u64::from(f.0) << 32 | i).collect();
            keys.sort_unstable();
            Inverse::Sorted(keys.iter().map(|&key| key as u32).collect())
        });
        Sequence { files, inverse }
    }

    /// The files at `indices`. An index past the end leaves a hole.
    pub fn pick(&self, indices: &[u32]) -> Sequence {
        Sequence::new(indices.iter().map(|&i| self.files.get(i as usize).copied().unwrap_or(HOLE)).collect())
    }

    pub fn holes(&self) -> u32 {
        self.files.iter().filter(|&&file| file == HOLE).count() as u32
    }

    pub fn files(&self) -> &[FileId] {
        &self.files
    }

    pub fn len(&self) -> u32 {
        self.files.len() as u32
    }

    /// In ascending order.
    pub fn positions(&self, file: FileId) -> &[u32] {
        match &self.inverse {
            Inverse::Table { first, positions } => {
                match positions.get(file.0.wrapping_sub(*first) as usize) {
                    None | Some(&ABSENT) => &[],
                    Some(position) => std::slice::from_ref(position),
                }
            }
            Inverse::Sorted(positions) => {
                let rest = &positions[positions.partition_point(|&p| self.files[p as usize] < file)..];
                &rest[..rest.partition_point(|&p| self.files[p as usize] == file)]
            }
        }
    }

    pub fn preload(&self, file: FileId) {
        if let Inverse::Table { first, positions } = &self.inverse {
            preload(positions, file.0.wrapping_sub(*first) as usize);
        }
    }

    pub fn position(&self, file: FileId) -> Option<u32> {
        self.positions(file).first().copied()
    }

    pub fn contains(&self, file: FileId) -> bool {
        !self.positions(file).is_empty()
    }
}

fn table(files: &[FileId]) -> Option<Inverse> {
    let first = files.iter().min()?.0;
    let span = (files.iter().filter(|&&file| file != HOLE).max()?.0 - first) as usize + 1;
    if span > 4 * files.len() + 65536 {
        return None;
    }
    let mut positions = vec![ABSENT; span];
    for (position, file) in (0..).zip(files).filter(|&(_, &file)| file != HOLE) {
        if std::mem::replace(&mut positions[(file.0 - first) as usize], position) != ABSENT {
            return None;
        }
    }
    Some(Inverse::Table { first, positions })
}

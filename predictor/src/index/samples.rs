//! Picks, from a job's recent opens, those that its list must hold.

use std::collections::{HashMap, HashSet};

use super::CompanionRule;
use crate::FileId;
use crate::tree::Tree;

/// More opens than this tell the lists no further apart.
const MAX_OPENS: usize = 128;
/// How far a companion may trail its sample, where several workers' opens are mixed.
const COMPANION_REACH: usize = 8;

/// The latest distinct opens, without the companions among them.
pub fn pick(tree: &Tree, opened: &[FileId]) -> Vec<FileId> {
    let mut seen = HashSet::new();
    let known = opened.iter().rev().copied().filter(|&file| tree.parent(file).is_some());
    let mut recent: Vec<FileId> = known.filter(|&file| seen.insert(file)).take(MAX_OPENS).collect();
    recent.reverse();

    let mut followers: HashMap<CompanionRule, Vec<FileId>> = HashMap::new();
    for (at, &file) in recent.iter().enumerate() {
        for &earlier in &recent[at.saturating_sub(COMPANION_REACH)..at] {
            if let Some(rule) = CompanionRule::between(tree, earlier, file) {
                followers.entry(rule).or_default().push(file);
            }
        }
    }
    let is_habit = |files: &Vec<FileId>| files.len() >= (recent.len() / 6).max(2);
    let companions: HashSet<FileId> = followers.into_values().filter(is_habit).flatten().collect();
    recent.retain(|file| !companions.contains(file));
    recent
}

/// Whether a list that holds `held` of the samples may be the job's. The rest would be strays.
pub fn is_most(held: usize, samples: usize) -> bool {
    held > 0 && held * 4 >= samples * 3
}

/// The deepest directory that holds every file.
pub fn common_dir(tree: &Tree, files: &[FileId]) -> FileId {
    let mut parents = files.iter().filter_map(|&file| tree.parent(file));
    let Some(mut last) = parents.next() else { return FileId::ROOT };
    let mut chain: Vec<FileId> = tree.ancestry(last).collect();
    for parent in parents {
        if std::mem::replace(&mut last, parent) != parent {
            let shared = tree.ancestry(parent).find_map(|dir| chain.iter().position(|&link| link == dir));
            chain.drain(..shared.unwrap_or(chain.len()));
        }
    }
    chain.first().copied().unwrap_or(FileId::ROOT)
}

/// The directories that hold most of the samples, from the deepest up, each with how many it holds.
pub fn homes(tree: &Tree, samples: &[FileId]) -> Vec<(FileId, usize)> {
    let mut held: HashMap<FileId, usize> = HashMap::new();
    for dir in samples.iter().flat_map(|&file| tree.ancestry(file).skip(1)) {
        *held.entry(dir).or_default() += 1;
    }
    let mut homes: Vec<_> = held.into_iter().filter(|&(_, held)| is_most(held, samples.len())).collect();
    homes.sort_by_cached_key(|&(dir, _)| (std::cmp::Reverse(tree.ancestry(dir).count()), dir));
    homes
}

/// The directories from `root` down to `levels` below it, or else those that must be listed to tell.
pub fn dirs_below(tree: &Tree, root: FileId, levels: usize) -> Result<Vec<FileId>, Vec<FileId>> {
    let mut dirs = vec![root];
    let mut level = 0..1;
    for depth in 0..=levels {
        let unlisted: Vec<FileId> =
            dirs[level.clone()].iter().copied().filter(|&dir| tree.listing(dir).is_none()).collect();
        if !unlisted.is_empty() {
            return Err(unlisted);
        }
        if depth < levels {
            for at in level.clone() {
                let entries = tree.listing(dirs[at]).into_iter().flatten();
                dirs.extend(entries.filter(|&entry| tree.kind(entry) == Some(crate::Kind::Dir)));
            }
            level = level.end..dirs.len();
        }
    }
    Ok(dirs)
}

/// How many directories lie between `root` and `file`.
pub fn depth_below(tree: &Tree, root: FileId, file: FileId) -> Option<usize> {
    tree.ancestry(file).skip(1).position(|dir| dir == root)
}

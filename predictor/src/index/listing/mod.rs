//! Lists made from directory listings.
//!
//! A rule is a root, a filter and an arrangement. A loader cannot take files from a directory that it did
//! not list, so only the directories that it walked count. On a tidy tree most rules agree, and few lists
//! remain.

mod filter;
mod rules;
mod walk;

use std::collections::HashSet;

use self::rules::Rule;
use self::walk::Walk;
use super::{Candidates, samples};
use crate::tree::Tree;
use crate::{FileId, Kind};

/// The first opens of a scan share one directory, so the dataset's root may lie this far above it.
const MAX_CLIMB: usize = 3;
/// A job that listed nothing may still use a sorted list. Guessing costs listings, so it takes this many
/// samples, no deeper than class directories.
const MIN_SAMPLES_TO_GUESS: usize = 8;
const MAX_GUESSED_DEPTH: usize = 1;
/// What each further choice of root adds to a rule's rank.
const ROOT_RANK: usize = 3;

/// The lists that known loaders would make from the directories that a reader listed (`walked`).
pub fn from_listings(tree: &Tree, walked: &dyn Fn(FileId) -> bool, opened: &[FileId]) -> Candidates {
    let mut found = Candidates::default();
    let samples = samples::pick(tree, opened);
    let homes = samples::homes(tree, &samples);
    let Some(&(home, _)) = homes.first() else { return found };

    let in_walked = samples.iter().filter(|&&file| tree.parent(file).is_some_and(walked)).count();
    let walks = if samples::is_most(in_walked, samples.len()) {
        seen_walks(tree, walked, &samples, &homes)
    } else {
        guessed_walk(tree, &samples, home, &mut found).into_iter().collect()
    };

    let mut choices: Vec<(&Walk, Rule)> = Vec::new();
    for (at, walk) in walks.iter().enumerate() {
        let rules = rules::fitting(walk, &samples).into_iter();
        choices.extend(rules.map(|rule| (walk, Rule { rank: rule.rank + at * ROOT_RANK, ..rule })));
    }
    choices.sort_by_key(|(_, rule)| (rule.strays, rule.rank));
    for (walk, rule) in choices {
        if found.has_room_for(rule.len(walk)) {
            found.offer(tree, rule.label.into(), rule.list(walk));
        }
    }
    found.unread.extend(label_cache(tree, samples[samples.len() / 2]));
    found
}

/// The sets of directories that the loader may have walked, the likeliest first.
fn seen_walks<'a>(
    tree: &'a Tree,
    walked: &dyn Fn(FileId) -> bool,
    samples: &[FileId],
    homes: &[(FileId, usize)],
) -> Vec<Walk<'a>> {
    let ids = (0..tree.id_limit()).map(FileId);
    let dirs: Vec<FileId> = ids.filter(|&id| tree.kind(id) == Some(Kind::Dir) && walked(id)).collect();
    let mut walks: Vec<Walk> = Vec::new();
    let mut held_below = 0;
    for &(root, held) in homes.iter().take(MAX_CLIMB + 1) {
        let holds_more = held > std::mem::replace(&mut held_below, held);
        if !walked(root) && !holds_more {
            break;
        }
        let mut choices = vec![dirs.clone()];
        if !walked(root) {
            // The script names its directories itself, and may have walked others for validation.
            let branch = |id| tree.ancestry(id).find(|&dir| tree.parent(dir) == Some(root));
            let sampled: HashSet<_> = samples.iter().filter_map(|&file| branch(file)).collect();
            let is_sampled = |&dir: &FileId| branch(dir).is_some_and(|top| sampled.contains(&top));
            let few_branches = sampled.len() * 3 <= samples.len();
            choices.insert(usize::from(!few_branches), dirs.iter().copied().filter(is_sampled).collect());
        }
        for dirs in choices {
            let walk = Walk::new(tree, root, &dirs);
            if walks.iter().all(|other| other.len() != walk.len()) {
                walks.push(walk);
            }
        }
    }
    if walks.first().is_some_and(|walk| walk.begins_with(samples)) {
        walks.rotate_left(1);
    }
    walks
}

fn guessed_walk<'a>(
    tree: &'a Tree,
    samples: &[FileId],
    home: FileId,
    found: &mut Candidates,
) -> Option<Walk<'a>> {
    let depth = samples.iter().filter_map(|&file| samples::depth_below(tree, home, file)).max()?;
    if samples.len() < MIN_SAMPLES_TO_GUESS || depth > MAX_GUESSED_DEPTH {
        return None;
    }
    let dirs = samples::dirs_below(tree, home, depth).map_err(|unlisted| found.ask_for(unlisted)).ok()?;
    Some(Walk::new(tree, home, &dirs))
}

/// Ultralytics saves the images that passed its checks in `labels/train.cache`, for `images/train`.
fn label_cache(tree: &Tree, sample: FileId) -> Option<FileId> {
    let dirs: Vec<FileId> = tree.ancestry(sample).skip(1).collect();
    let images = dirs.iter().position(|&dir| tree.name(dir) == b"images")?;
    let mut dir = tree.parent(dirs[images])?;
    let mut name: &[u8] = b"labels";
    for &below in dirs[..images].iter().rev() {
        dir = tree.child(dir, name)?;
        name = tree.name(below);
    }
    tree.child(dir, &[name, b".cache"].concat())
}

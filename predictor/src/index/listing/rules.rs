//! The rules by which loaders list files. A new loader is one more row in `LIBRARIES`.

use super::filter::{Filter, Skips, Takes, Traits};
use super::walk::{Arrangement, Sort, Walk};
use crate::FileId;
use crate::index::names::Extensions;
use crate::index::samples::is_most;

const LIBRARIES: [(&str, Filter, Arrangement); 4] = [
    ("ImageFolder order", Filter::ImageFolder, Arrangement::Classes),
    ("sorted paths", Filter::Ultralytics, Arrangement::Paths(Sort::Bytes)),
    ("sorted paths", Filter::HuggingFace, Arrangement::Paths(Sort::Bytes)),
    ("natural order", Filter::Timm, Arrangement::Paths(Sort::Natural)),
];

/// What users' own scripts do, each with its rank: the lower, the more common.
const SCRIPT_ARRANGEMENTS: [(&str, Arrangement, usize); 6] = [
    ("sorted paths", Arrangement::Paths(Sort::Bytes), 1),
    ("listing order", Arrangement::FilesFirst { dirs: Sort::Listed, files: Sort::Listed }, 1),
    ("natural order", Arrangement::Paths(Sort::Natural), 3),
    (
        "listing order in sorted folders",
        Arrangement::FilesFirst { dirs: Sort::Bytes, files: Sort::Listed },
        3,
    ),
    ("sorted names in listed folders", Arrangement::FilesFirst { dirs: Sort::Listed, files: Sort::Bytes }, 4),
    ("sorted names in sorted folders", Arrangement::FilesFirst { dirs: Sort::Bytes, files: Sort::Bytes }, 4),
];
const SCRIPT_TAKES: [(Takes, usize); 4] =
    [(Takes::Family, 0), (Takes::Same, 1), (Takes::SameInAnyCase, 2), (Takes::Everything, 4)];
const SCRIPT_SKIPS: [(Skips, usize); 3] = [(Skips::Hidden, 0), (Skips::Nothing, 1), (Skips::Clutter, 2)];

/// The usual orders of a script that joins one `glob` for each extension.
const GLOB_SEQUENCES: [Extensions; 3] = [
    Extensions("jpg jpeg png bmp webp"),
    Extensions("png jpg jpeg webp bmp"),
    Extensions("jpg png jpeg webp bmp"),
];
const GLOB_SEQUENCE_RANK: usize = 3;

#[derive(Clone, Debug)]
pub struct Rule {
    pub label: &'static str,
    pub rank: usize,
    /// Samples that it leaves out.
    pub strays: usize,
    pub arrangement: Arrangement,
    /// For each of the walk's traits, the pass that takes such files. Most rules make one pass.
    pub passes: Vec<Option<usize>>,
}

impl Rule {
    pub fn len(&self, walk: &Walk) -> usize {
        walk.counts().iter().zip(&self.passes).filter_map(|(count, pass)| pass.and(Some(count))).sum()
    }

    pub fn list(&self, walk: &Walk) -> Vec<FileId> {
        let runs = walk.arrange(self.arrangement);
        let mut list = Vec::with_capacity(self.len(walk));
        for pass in 0..=self.passes.iter().flatten().copied().max().unwrap_or(0) {
            let files = runs.iter().copied().flatten();
            list.extend(files.filter(|file| self.passes[file.traits()] == Some(pass)).map(|file| file.id));
        }
        list
    }
}

/// The distinct rules that take most of the samples.
pub fn fitting(walk: &Walk, samples: &[FileId]) -> Vec<Rule> {
    let held: Vec<usize> = samples.iter().filter_map(|&file| walk.traits_of(file)).collect();
    let typical = typical_traits(walk, &held);
    let select = |filter: Filter| -> Vec<Option<usize>> {
        walk.traits().iter().map(|traits| filter.takes(traits, &typical).then_some(0)).collect()
    };
    let mut rules: Vec<Rule> = Vec::new();
    let mut add = |label, rank, arrangement, passes: Vec<Option<usize>>| {
        let taken = held.iter().filter(|&&traits| passes[traits].is_some()).count();
        match rules.iter_mut().find(|rule| rule.arrangement == arrangement && rule.passes == passes) {
            Some(same) => same.rank = same.rank.min(rank),
            None if is_most(taken, samples.len()) => {
                let expected = held.iter().filter(|&&traits| typical.contains(&walk.traits()[traits]));
                let strays = expected.filter(|&&traits| passes[traits].is_none()).count();
                // A lone sample outside the walk is more likely a stray than proof of a wider root.
                let outside = (samples.len() - held.len()).saturating_sub(1);
                rules.push(Rule { label, rank, strays: strays + outside, arrangement, passes });
            }
            None => {}
        }
    };
    for (at, (label, filter, arrangement)) in LIBRARIES.into_iter().enumerate() {
        add(label, at.saturating_sub(1), arrangement, select(filter));
    }
    for (takes, takes_rank) in SCRIPT_TAKES {
        for (skips, skips_rank) in SCRIPT_SKIPS {
            let passes = select(Filter::Script { takes, skips });
            for (label, arrangement, rank) in SCRIPT_ARRANGEMENTS {
                add(label, rank + takes_rank + skips_rank, arrangement, passes.clone());
            }
        }
    }
    let globbed = select(Filter::Script { takes: Takes::Family, skips: Skips::Hidden });
    for sequence in GLOB_SEQUENCES {
        let pass =
            |(traits, taken): (&Traits, &Option<usize>)| taken.and(sequence.position(traits.extension));
        let passes: Vec<_> = walk.traits().iter().zip(&globbed).map(pass).collect();
        if passes.iter().flatten().min() != passes.iter().flatten().max() {
            let [(_, sorted, _), (_, listed, _), ..] = SCRIPT_ARRANGEMENTS;
            add("listing order, by extension", GLOB_SEQUENCE_RANK, listed, passes.clone());
            add("sorted paths, by extension", GLOB_SEQUENCE_RANK + 1, sorted, passes);
        }
    }
    rules
}

/// The traits of the samples, without those of a stray: an odd file that is not of the others' family.
fn typical_traits<'a>(walk: &Walk<'a>, held: &[usize]) -> Vec<Traits<'a>> {
    let all: Vec<Traits> = held.iter().map(|&traits| walk.traits()[traits]).collect();
    let kin = Filter::Script { takes: Takes::Family, skips: Skips::Nothing };
    let mut typical: Vec<Traits> = Vec::new();
    for traits in &all {
        if !typical.contains(traits)
            && all.iter().filter(|t| kin.takes(t, &[*traits])).count() * 4 > all.len()
        {
            typical.push(*traits);
        }
    }
    typical
}

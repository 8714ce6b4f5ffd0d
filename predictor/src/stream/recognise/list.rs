//! A list of files that a job may be indexing.

use std::sync::Arc;

use crate::order::{Inferred, Order, Recording, Scope};
use crate::track::{Pass, Sequence, Source, State, Sublist};
use crate::words::files;

/// How a list came to be known.
#[derive(Clone)]
pub enum Origin {
    Listings,
    /// The job read it from a manifest, or gave it in a hint.
    Declared,
    /// An earlier run saved it.
    Remembered,
    /// The opens showed it.
    Inferred,
    /// The job takes only some of these files, and the opens are showing which.
    Sublist(Sublist),
    /// These are an earlier epoch's files, worker by worker. The job's list is some order of them.
    Recording(Arc<Recording>),
}

#[derive(Clone)]
pub struct List {
    pub files: Arc<Sequence>,
    pub label: Arc<str>,
    pub origin: Origin,
}

impl List {
    pub fn new(files: Sequence, label: &str, origin: Origin) -> List {
        List { files: Arc::new(files), label: label.into(), origin }
    }

    /// All its files, of which a sublist takes only some.
    pub fn whole(&self) -> List {
        match self.origin {
            Origin::Sublist(_) => List { origin: Origin::Inferred, ..self.clone() },
            _ => self.clone(),
        }
    }

    pub fn is(&self, other: &List) -> bool {
        Arc::ptr_eq(&self.files, &other.files)
    }

    /// How many indices the job has.
    pub fn len(&self) -> u32 {
        match &self.origin {
            Origin::Sublist(sublist) => sublist.len(),
            _ => self.files.len(),
        }
    }

    pub fn describe(&self) -> String {
        match self.origin {
            Origin::Sublist(_) => {
                format!("{} taken from {}, {}", files(self.len()), self.label, files(self.files.len()))
            }
            Origin::Remembered => format!("{} as in an earlier run, {}", self.label, files(self.len())),
            _ => format!("{}, {}", self.label, files(self.len())),
        }
    }

    /// What a search may take the job's list to be.
    pub fn scope(&self) -> Scope {
        match &self.origin {
            Origin::Inferred => Scope::List,
            Origin::Recording(recording) => Scope::Recording(Arc::clone(recording)),
            _ => Scope::Sublists,
        }
    }

    pub fn shuffled(&self, order: Order, state: State) -> Pass {
        let indices = order.indices(self.len());
        match &self.origin {
            Origin::Sublist(sublist) => Pass::over(sublist.clone(), indices, Source::Shuffle(order), state),
            _ => Pass::new(Arc::new(self.files.pick(&indices)), Source::Shuffle(order), state),
        }
    }

    /// The job's own list, as a search on this one has found it. It may be one of the `others` after all.
    pub fn narrowed(self, inferred: Option<Inferred>, others: &[List]) -> List {
        let (shuffle, len, ties) = match inferred {
            None => return self.whole(),
            Some(Inferred::Learned(files)) => {
                return List::new(self.files.pick(&files), &self.label, Origin::Inferred);
            }
            Some(Inferred::Sublist { shuffle, len, ties }) => (shuffle, len, ties),
        };
        let mut list = match shuffle {
            None => self,
            Some(order) => {
                let label = format!("{} after a {}", self.label, order.describe());
                List::new(self.files.pick(&order.indices(self.files.len())), &label, Origin::Inferred)
            }
        };
        let is_it = |other: &&List| {
            let (theirs, rows) = (other.files.files(), list.files.files());
            other.files.len() == len
                && ties.iter().all(|tie| theirs[tie.index as usize] == rows[tie.row as usize])
        };
        if let Some(other) = others.iter().find(is_it) {
            return other.clone();
        }
        let sublist = match list.origin {
            Origin::Sublist(known) if known.len() == len => known,
            _ => Sublist::new(Arc::clone(&list.files), len),
        };
        ties.into_iter().for_each(|tie| sublist.add(tie));
        list.origin = Origin::Sublist(sublist);
        list
    }

    /// A sublist as a list of its own, once nearly all of it is known.
    pub fn settled(&self) -> Option<List> {
        let Origin::Sublist(sublist) = &self.origin else { return None };
        let files = sublist.so_far();
        let is_settled = files.holes() <= files.len() / 16;
        is_settled.then(|| List::new(files, &format!("part of {}", self.label), Origin::Inferred))
    }
}

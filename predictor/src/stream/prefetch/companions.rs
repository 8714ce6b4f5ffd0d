//! The labels, captions and masks that a stream's readers open with each sample.
//!
//! A rule earns credit when it holds, and pays for each sample. So a loader that reads labels only while it
//! scans, as Ultralytics does, soon stops having them fetched.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};

use crate::index::names::split_extension;
use crate::index::{Companion, CompanionRule};
use crate::store::{Owner, Store};
use crate::tree::Tree;
use crate::world::World;
use crate::{Action, FileId, UserId};

const MAX_RULES: usize = 16;
/// How many samples a rule outlasts without holding: at first, and at most.
const FIRST_CREDIT: u32 = 16;
const MAX_CREDIT: u32 = 64;
const CREDIT_EARNED: u32 = 4;
const MAX_LISTED_DIRS: usize = 1 << 16;

struct Habit {
    rule: CompanionRule,
    credit: u32,
    is_trusted: bool,
}

/// A file may be due at the end of one epoch and again at the start of the next.
struct Claim {
    opens_due: u32,
    latest: u64,
    /// As its sample is.
    vouched: bool,
}

#[derive(Default)]
pub struct Companions {
    habits: Vec<Habit>,
    has_new_habit: bool,
    claimed: HashMap<FileId, Claim>,
    claims_made: u64,
    /// The oldest first. It still holds those that were opened since.
    claim_order: VecDeque<(FileId, u64)>,
    to_fetch: VecDeque<FileId>,
    to_list: VecDeque<FileId>,
    listed: HashSet<FileId>,
    /// Samples whose companions lie in a directory that is being listed.
    postponed: VecDeque<FileId>,
}

/// `a.txt` and `masks/a_1.png` go with `a.jpg` on sight. `case2/scan.nii` does not go with `case1/scan.nii`.
fn is_namesake(tree: &Tree, sample: FileId, other: FileId) -> bool {
    let rest = tree.name(other).strip_prefix(split_extension(tree.name(sample)).0);
    let in_numbered_dir = tree.parent(other).is_some_and(|dir| tree.name(dir).iter().any(u8::is_ascii_digit));
    rest.is_some_and(|rest| rest.first().is_some_and(|byte| !byte.is_ascii_alphanumeric()))
        && (tree.name(sample) != tree.name(other) || !in_numbered_dir)
}

impl Companions {
    pub fn count(&self) -> u32 {
        self.habits.iter().filter(|habit| habit.is_trusted).count() as u32
    }

    /// Whether a rule has come to be trusted since the last call. Samples that were claimed before lack its files.
    pub fn take_new_habit(&mut self) -> bool {
        std::mem::take(&mut self.has_new_habit)
    }

    pub fn sample_opened(&mut self) {
        self.habits.retain_mut(|habit| {
            habit.credit -= 1;
            habit.credit > 0
        });
    }

    /// Whether `file` goes with `sample`. A file that `is_listed` as a sample itself needs more than its name.
    pub fn recognise(&mut self, tree: &Tree, sample: FileId, file: FileId, is_listed: bool) -> bool {
        let Some(rule) = CompanionRule::between(tree, sample, file) else { return false };
        if let Some(habit) = self.habits.iter_mut().find(|habit| habit.rule == rule) {
            self.has_new_habit |= !habit.is_trusted;
            habit.is_trusted = true;
            habit.credit = (habit.credit + CREDIT_EARNED).min(MAX_CREDIT);
            return true;
        }
        if self.habits.len() < MAX_RULES {
            self.habits.push(Habit { rule, credit: FIRST_CREDIT, is_trusted: false });
        }
        !is_listed && is_namesake(tree, sample, file)
    }

    pub fn opened(&mut self, file: FileId, store: &mut Store) {
        if let Some(claim) = self.claimed.get_mut(&file) {
            claim.opens_due -= 1;
            if claim.opens_due == 0 {
                self.claimed.remove(&file);
                store.release(file);
            }
        }
    }

    fn release_oldest(&mut self, store: &mut Store) {
        if let Some((file, number)) = self.claim_order.pop_front()
            && self.claimed.get(&file).is_some_and(|claim| claim.latest == number)
        {
            self.claimed.remove(&file);
            store.release(file);
        }
    }

    /// Claims the sample's companions. Those of the last `samples_ahead` samples stay claimed.
    pub fn claim_for(
        &mut self,
        world: &mut World,
        sample: FileId,
        vouched: bool,
        owner: Owner,
        samples_ahead: u32,
    ) {
        let limit = samples_ahead as usize * self.count() as usize;
        for habit in self.habits.iter().filter(|habit| habit.is_trusted) {
            match habit.rule.apply(&world.tree, sample) {
                Companion::File(file) => {
                    self.claims_made += 1;
                    let claim = self.claimed.entry(file).or_insert_with(|| {
                        world.store.claim(file, owner);
                        Claim { opens_due: 0, latest: 0, vouched }
                    });
                    *claim = Claim {
                        opens_due: claim.opens_due.saturating_add(1),
                        latest: self.claims_made,
                        vouched,
                    };
                    self.claim_order.push_back((file, self.claims_made));
                    self.to_fetch.push_back(file);
                }
                Companion::Unlisted(dir) if self.listed.len() < MAX_LISTED_DIRS => {
                    self.to_list.extend(self.listed.insert(dir).then_some(dir));
                    self.postponed.push_front(sample);
                    self.postponed.truncate(limit);
                }
                _ => {}
            }
        }
        while self.claim_order.len() > limit {
            self.release_oldest(&mut world.store);
        }
    }

    pub fn asked_for(&self, dir: FileId) -> bool {
        self.listed.contains(&dir)
    }

    /// The oldest first.
    pub fn take_postponed(&mut self) -> impl Iterator<Item = FileId> + use<> {
        std::mem::take(&mut self.postponed).into_iter().rev()
    }

    pub fn next_action(&mut self, world: &World, user: UserId) -> Option<Action> {
        let mut listings =
            std::iter::from_fn(|| self.to_list.pop_front()).map(|dir| Action::List { dir, user });
        listings.find(|&action| !world.fetches.is_in_flight(action)).or_else(|| {
            std::iter::from_fn(|| self.to_fetch.pop_front()).find_map(|file| {
                let vouched = self.claimed.get(&file)?.vouched;
                if world.needs_fetch(file) {
                    return Some(Action::Fetch { file, user, vouched });
                }
                world.needs_check(file, 0.5, vouched).then_some(Action::Revalidate { file, user, vouched })
            })
        })
    }

    pub fn release_all(&mut self, store: &mut Store) {
        while !self.claim_order.is_empty() {
            self.release_oldest(store);
        }
        self.to_fetch.clear();
    }
}

//! Which files are a dataset's samples, so that a check ahead of an open may stand in for the open's own.
//!
//! A checkpoint's shards look much like a dataset: they may be many, old, named by an index, and read in order more
//! than once. So no count, scan, manifest or repeated order is proof. A checkpoint is never made of pictures, sound
//! or video, though, and nobody shuffles one.

use super::Recogniser;
use super::dataset::{HINTED, is_media};
use crate::FileId;
use crate::track::{Source, State};
use crate::tree::Tree;

impl Recogniser {
    /// Whether a file that the plan foresees is surely a sample.
    pub fn vouches_for(&self, tree: &Tree, file: FileId) -> bool {
        is_media(tree, file)
            || (self.is_shuffled(file) && self.dataset.is_alike(tree, file))
            || self.was_named(file)
    }

    /// Whether the file is in a list that a seed has shuffled, or that two epochs have read in unrelated orders.
    fn is_shuffled(&self, file: FileId) -> bool {
        let by_seed =
            self.dataset.lists.first().filter(|_| self.dataset.is_confirmed).map(|list| &list.files);
        let by_epochs = self.history.members.as_ref().filter(|_| self.history.is_reshuffled);
        by_seed.into_iter().chain(by_epochs).any(|files| files.contains(file))
    }

    /// Whether a scout or a hint has named the file.
    fn was_named(&self, file: FileId) -> bool {
        let passes = self.passes.all.iter().map(|followed| &followed.pass);
        let mut orders =
            passes.filter(|pass| matches!(pass.source, Source::Hint) && pass.state != State::Dormant);
        let mut lists = self.dataset.lists.iter().filter(|list| &*list.label == HINTED);
        self.scouted.expects(file)
            || orders.any(|pass| pass.sequence.contains(file))
            || lists.any(|list| list.files.contains(file))
    }
}

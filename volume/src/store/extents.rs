//! Ranges of a file that do not overlap, each with a value.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Extents<T> {
    /// The end and the value of the extent at offset 0. Most files have no other, and so allocate nothing.
    first: Option<(u64, T)>,
    rest: BTreeMap<u64, (u64, T)>,
    bytes: u64,
}

impl<T> Default for Extents<T> {
    fn default() -> Self {
        Extents { first: None, rest: BTreeMap::new(), bytes: 0 }
    }
}

impl<T> Extents<T> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn count(&self) -> usize {
        self.rest.len() + usize::from(self.first.is_some())
    }

    /// Those that overlap `range`, in order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let from = self.rest.range(..=range.start).next_back().map_or(range.start, |(&start, _)| start);
        let first = self.first.iter().map(|extent| (&0, extent));
        let extents = first.chain(self.rest.range(from..range.end.max(from)));
        let extents = extents.map(|(&start, (end, value))| (start..*end, value));
        extents.filter(move |(extent, _)| extent.start.max(range.start) < extent.end.min(range.end))
    }

    pub fn at(&self, offset: u64) -> Option<(Range<u64>, &T)> {
        self.within(offset..offset.saturating_add(1)).next()
    }

    /// The parts of `range` that no extent covers, in order.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        let mut at = range.start;
        for (extent, _) in self.within(range.clone()) {
            if at < extent.start {
                gaps.push(at..extent.start);
            }
            at = extent.end;
        }
        if at < range.end {
            gaps.push(at..range.end);
        }
        gaps
    }

    /// `range` must lie in a gap, or be an extent already.
    pub fn insert(&mut self, range: Range<u64>, value: T) {
        self.remove(range.start);
        self.bytes += range.end - range.start;
        match range.start {
            0 => self.first = Some((range.end, value)),
            start => _ = self.rest.insert(start, (range.end, value)),
        }
    }

    pub fn remove(&mut self, start: u64) -> Option<T> {
        let (end, value) = if start == 0 { self.first.take() } else { self.rest.remove(&start) }?;
        self.bytes -= end - start;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn they_cover_exactly_what_was_put_and_not_removed(steps in prop::collection::vec((0..60u64, 0..12u64, any::<bool>()), 0..40)) {
            let (mut extents, mut model) = (Extents::default(), [false; 72]);
            for (start, len, removes) in steps {
                let changed = match removes {
                    true => Vec::from_iter(extents.at(start).map(|(extent, ())| extent)),
                    false => extents.gaps(start..start + len),
                };
                for range in changed {
                    model[range.start as usize..range.end as usize].fill(!removes);
                    match removes {
                        true => prop_assert!(extents.remove(range.start).is_some()),
                        false => extents.insert(range, ()),
                    }
                }
                prop_assert!(removes || extents.gaps(start..start + len).is_empty());
                prop_assert!((0..72).all(|at| extents.at(at).is_some() == model[at as usize]));
                prop_assert_eq!(extents.bytes(), model.iter().filter(|&&is_held| is_held).count() as u64);
            }
        }
    }
}

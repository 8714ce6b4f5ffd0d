//! A fixed shuffle beneath the sampler: `random_split`, `train_test_split` or a shuffled data frame.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Shuffle;

/// `len` items in a row of a shuffled list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subset {
    pub shuffle: Shuffle,
    #[serde(default)]
    pub start: u32,
    pub len: u32,
}

impl Subset {
    pub fn front(shuffle: Shuffle, len: u32) -> Subset {
        Subset { shuffle, start: 0, len }
    }

    pub fn members(&self, n: u32) -> Vec<u32> {
        let mut members = self.shuffle.indices(n);
        members.drain(..self.start.min(n) as usize);
        members.truncate(self.len as usize);
        members
    }

    pub fn len_within(&self, n: u32) -> u32 {
        self.len.min(n.saturating_sub(self.start))
    }

    pub fn describe(&self) -> String {
        match &self.shuffle {
            Shuffle::Torch(torch) => format!("a random_split of {} with seed {}", self.len, torch.seed),
            Shuffle::Classic(classic) => format!("{} of a {}", self.len, classic.describe(None)),
            Shuffle::Shards(shards) => format!("a {}", shards.describe(None)),
        }
    }
}

/// An optional subset in a binary format, where a field cannot be left out. The first two variants are laid out as
/// an `Option` is, which is what records hold that were written before a subset could have a start.
#[derive(Serialize, Deserialize)]
enum Stored {
    None,
    Front { shuffle: Shuffle, len: u32 },
    Part { shuffle: Shuffle, start: u32, len: u32 },
}

pub fn serialize<S: Serializer>(subset: &Option<Subset>, serializer: S) -> Result<S::Ok, S::Error> {
    if serializer.is_human_readable() {
        return subset.serialize(serializer);
    }
    let stored = match *subset {
        None => Stored::None,
        Some(Subset { shuffle, start: 0, len }) => Stored::Front { shuffle, len },
        Some(Subset { shuffle, start, len }) => Stored::Part { shuffle, start, len },
    };
    stored.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Subset>, D::Error> {
    if deserializer.is_human_readable() {
        return Option::deserialize(deserializer);
    }
    Ok(match Stored::deserialize(deserializer)? {
        Stored::None => None,
        Stored::Front { shuffle, len } => Some(Subset::front(shuffle, len)),
        Stored::Part { shuffle, start, len } => Some(Subset { shuffle, start, len }),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, to_value};

    use super::super::Order;
    use super::Subset;

    #[test]
    fn json_from_before_a_subset_had_a_start_still_opens() {
        let whole = Order::torch(42, 0);
        assert_eq!(to_value(&whole).unwrap()["subset"], Value::Null);
        let split = Order::new(whole.shuffle, Some(Subset::front(whole.shuffle, 80)));
        let mut json = to_value(&split).unwrap();
        json["subset"].as_object_mut().unwrap().remove("start").unwrap();
        assert_eq!(from_value::<Order>(json).unwrap(), split);
    }
}

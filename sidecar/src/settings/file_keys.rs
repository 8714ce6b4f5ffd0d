//! The keys of the config file that have no flag.

use std::path::PathBuf;

use foreread_host::paths::stays_below;
use foreread_volume::config::LimitRule;
use serde::Deserialize;

use super::values::{Bandwidth, Typed, Uid};

/// The `version` key.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "u32")]
pub struct Version;

impl TryFrom<u32> for Version {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Version, Self::Error> {
        (number == 1).then_some(Version).ok_or("this foreread reads only version 1; upgrade it")
    }
}

/// One `[[limit]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    user: Option<Typed<Uid>>,
    directory: Option<Directory>,
    read: Option<Typed<Bandwidth>>,
    write: Option<Typed<Bandwidth>>,
}

impl Rule {
    pub fn has_rate(&self) -> bool {
        self.read.is_some() || self.write.is_some()
    }
}

impl From<Rule> for LimitRule {
    fn from(rule: Rule) -> LimitRule {
        LimitRule {
            uid: rule.user.map(|user| user.value.0),
            directory: rule.directory.map(|directory| directory.0),
            read_bytes: rule.read.and_then(|rate| rate.value.0),
            write_bytes: rule.write.and_then(|rate| rate.value.0),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
struct Directory(PathBuf);

impl TryFrom<PathBuf> for Directory {
    type Error = &'static str;

    fn try_from(path: PathBuf) -> Result<Directory, Self::Error> {
        if !stays_below(&path) {
            return Err("write the directory relative to the mount point, as in \"datasets/coco\"");
        }
        Ok(Directory(path.iter().filter(|&name| name != ".").collect()))
    }
}

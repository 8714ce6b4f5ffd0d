//! Makes a file *planned*: the check that was just made of it then answers for the source, for up to one TTL.

use std::sync::Arc;

use foreread_fuse_shim::Result;
use foreread_predictor::FileId;
use rustix::fs::Access;

use crate::metadata::{BACKGROUND, Metadata};
use crate::namespace::{Namespace, RequestStamp};
use crate::single_flight::SingleFlight;
use crate::source::{Actor, Client};
use crate::version::Version;

/// Checkpoints, locks, logs and configs are rewritten while jobs read them, so nobody's word makes them samples.
const CHANGING_EXTENSIONS: [&str; 13] =
    ["ckpt", "distcp", "lock", "lck", "pid", "log", "out", "yaml", "yml", "toml", "cfg", "conf", "ini"];
const CHANGING_STEMS: [&str; 4] = ["config", "latest", "last", "best"];
const CHECKPOINT_PREFIXES: [&str; 2] = ["checkpoint", "ckpt"];

pub struct Planned {
    names: Arc<Namespace>,
    metadata: Arc<dyn Metadata>,
    client: Arc<Client>,
    /// Directories that are being checked ahead of need.
    refreshes: SingleFlight<FileId>,
}

/// Whether a file of this name, in a directory of that one, is of a kind that jobs rewrite.
fn is_apt_to_change(dir: &[u8], name: &[u8]) -> bool {
    let is_one_of = |part: Option<&[u8]>, words: &[&str]| {
        part.is_some_and(|part| words.iter().any(|word| part.eq_ignore_ascii_case(word.as_bytes())))
    };
    let is_checkpoint = |name: &[u8]| {
        CHECKPOINT_PREFIXES.iter().any(|&prefix| is_one_of(name.get(..prefix.len()), &[prefix]))
    };
    let mut parts = name.split(|&byte| byte == b'.');
    is_one_of(parts.next(), &CHANGING_STEMS)
        || is_one_of(parts.next_back(), &CHANGING_EXTENSIONS)
        || is_checkpoint(name)
        || is_checkpoint(dir)
}

impl Planned {
    pub fn new(names: Arc<Namespace>, metadata: Arc<dyn Metadata>, client: Arc<Client>) -> Planned {
        Planned { names, metadata, client, refreshes: SingleFlight::default() }
    }

    /// The plan, a hint or a command vouches for `id`, which the request with this stamp has checked.
    pub fn vouch_for(&self, id: FileId, stamp: &RequestStamp) {
        self.names.write(|names| {
            let Some(dir) = names.parent(id) else { return };
            if !is_apt_to_change(names.name(dir), names.name(id)) {
                names.mark_planned(id, stamp);
            }
        });
    }

    /// Whether the file is at rest, and of no kind that jobs rewrite.
    pub fn is_expected_to_stay(&self, file: FileId) -> bool {
        let names = self.names.read();
        let Some((dir, attr)) = names.parent(file).zip(names.attr(file)) else { return false };
        names.is_at_rest(dir, Version::of(&attr)) && !is_apt_to_change(names.name(dir), names.name(file))
    }

    /// Checks a link that leads to a sample, and vouches for it.
    pub fn check_link(&self, actor: &Actor, link: FileId) -> Result<()> {
        let stamp = self.names.read().stamp();
        self.metadata.stat(&BACKGROUND, actor, link)?;
        self.vouch_for(link, &stamp);
        self.check_ancestors(actor, link);
        Ok(())
    }

    /// The kernel looks up each directory on the way to a file, so those are checked ahead as well.
    pub fn check_ancestors(&self, actor: &Actor, id: FileId) {
        let names = self.names.read();
        let ageing: Vec<FileId> = names.ancestry(id).skip(1).filter(|&dir| names.is_ageing(dir)).collect();
        drop(names);
        for dir in ageing {
            let Some(_turn) = self.refreshes.try_turn(dir) else { continue };
            let stamp = self.names.read().stamp();
            if !self.names.read().is_ageing(dir) || self.metadata.stat(&BACKGROUND, actor, dir).is_err() {
                continue;
            }
            self.names.write(|names| names.mark_planned(dir, &stamp));
            if self.client.users().acts_as_callers() {
                let _ = self.metadata.check_access(&BACKGROUND, actor, dir, Access::EXEC_OK);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_jobs_rewrite_is_told_from_samples_by_name() {
        let is_apt = |path: &str| {
            path.split_once('/').is_some_and(|(dir, name)| is_apt_to_change(dir.as_bytes(), name.as_bytes()))
        };
        let changing = [
            "run/last.pt",
            "run/__0_0.distcp",
            "checkpoint-500/model.bin",
            "run/Config.json",
            "data/.lock",
            "run/ckpt_7.pt",
        ];
        let samples =
            ["train/0001.jpg", "latents/7.pt", "train/log", "train/lastminute.png", "labels/yaml.txt"];
        assert!(changing.into_iter().all(is_apt));
        assert!(!samples.into_iter().any(is_apt));
    }
}

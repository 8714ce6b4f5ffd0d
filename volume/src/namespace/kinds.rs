//! Tells checkpoints, locks, logs and configs by their names. Jobs rewrite them, so nobody's word makes them samples.

use foreread_fuse_shim::Attr;
use foreread_predictor::{FileId, is_code_name};

use super::Table;
use crate::clock::Tick;
use crate::version::Version;

const CHANGING_EXTENSIONS: [&str; 15] = [
    "ckpt", "distcp", "lock", "lck", "pid", "done", "tmp", "log", "out", "yaml", "yml", "toml", "cfg",
    "conf", "ini",
];
/// Both samples and a job's output have these.
const SHARED_EXTENSIONS: [&str; 11] =
    ["pt", "pth", "bin", "safetensors", "pkl", "h5", "msgpack", "json", "jsonl", "csv", "txt"];
const CHANGING_STEMS: [&str; 4] = ["config", "latest", "last", "best"];
const OUTPUT_WORDS: [&str; 4] = ["epoch", "optimizer", "optim", "metrics"];
const CHECKPOINT_PREFIXES: [&str; 2] = ["checkpoint", "ckpt"];
/// A run keeps its files at most this deep in its directory of checkpoints.
const CHECKPOINT_DEPTH: usize = 3;
const LIBRARY_DIRECTORIES: [&str; 3] = ["lib", "lib64", "site-packages"];

fn is_one_of(part: &[u8], words: &[&str]) -> bool {
    words.iter().any(|word| part.eq_ignore_ascii_case(word.as_bytes()))
}

fn has_extension(name: &[u8], extensions: &[&str]) -> bool {
    name.iter().rposition(|&byte| byte == b'.').is_some_and(|dot| is_one_of(&name[dot + 1..], extensions))
}

fn is_checkpoint(name: &[u8]) -> bool {
    CHECKPOINT_PREFIXES
        .iter()
        .any(|&prefix| name.get(..prefix.len()).is_some_and(|start| is_one_of(start, &[prefix])))
}

pub fn may_be_output(name: &[u8]) -> bool {
    has_extension(name, &SHARED_EXTENSIONS)
}

/// `dirs` are the names of the directories above it, the nearest first.
pub fn is_apt_to_change<'a>(name: &[u8], dirs: impl Iterator<Item = &'a [u8]>) -> bool {
    let stem = name.split(|&byte| byte == b'.').next().unwrap_or(name);
    let is_output_word = |word: &[u8]| {
        is_one_of(word, &CHANGING_STEMS) || is_one_of(word, &OUTPUT_WORDS) || is_checkpoint(word)
    };
    let depth = if may_be_output(name) { CHECKPOINT_DEPTH } else { 1 };
    is_one_of(stem, &CHANGING_STEMS)
        || has_extension(name, &CHANGING_EXTENSIONS)
        || is_checkpoint(name)
        || (may_be_output(name) && name.split(|byte| !byte.is_ascii_alphabetic()).any(is_output_word))
        || dirs.take(depth).any(is_checkpoint)
}

impl Table {
    pub fn is_apt_to_change(&self, id: FileId) -> bool {
        is_apt_to_change(self.name(id), self.ancestry(id).skip(1).map(|dir| self.name(dir)))
    }

    /// Whether the file is at rest, and of no kind that jobs rewrite.
    pub fn is_expected_to_stay(&self, file: FileId) -> bool {
        let Some(attr) = self.attr(file) else { return false };
        let dir = self.parent(file).unwrap_or(FileId::ROOT);
        self.is_at_rest(dir, Version::of(&attr)) && !self.is_apt_to_change(file)
    }

    /// Whether `name`, which `dir` lacks, would be a part of a program, in a directory at rest. Imports and the dynamic
    /// linker probe for many such names, and no job signals by making one.
    pub fn is_expected_to_lack(&self, dir: FileId, name: &[u8]) -> bool {
        let is_at_rest = self.attr(dir).is_some_and(|attr| self.is_at_rest(dir, Version::of(&attr)));
        is_at_rest && self.is_of_a_program(dir, name)
    }

    /// The attributes of a part of a program that is at rest, if the source gave them after `began`.
    pub fn program_attr_since(&self, id: FileId, began: Tick) -> Option<Attr> {
        let (attr, checked) = (self.attr(id)?, self.checked(id));
        let is_current = checked > began
            && self.remaining(checked).is_some()
            && !self.changes.under_another_name(&attr, id, checked);
        let is_of_a_program = self.is_of_a_program(self.parent(id)?, self.name(id));
        (is_current && is_of_a_program && self.is_expected_to_stay(id)).then_some(attr)
    }

    fn is_of_a_program(&self, dir: FileId, name: &[u8]) -> bool {
        let is_installed =
            || self.ancestry(dir).any(|above| is_one_of(self.name(above), &LIBRARY_DIRECTORIES));
        is_code_name(name)
            || name == b"__pycache__"
            || (is_installed() && !is_apt_to_change(name, std::iter::empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_apt(path: &str) -> bool {
        let mut names = path.rsplit('/').map(str::as_bytes);
        is_apt_to_change(names.next().unwrap(), names)
    }

    #[test]
    fn what_jobs_rewrite_is_told_from_samples_by_name() {
        let changing = [
            "run/last.pt",
            "run/__0_0.distcp",
            "checkpoint-500/model.bin",
            "run/Config.json",
            "data/.lock",
            "run/ckpt_7.pt",
            "checkpoints/step_9/model.pt",
            "run/epoch3.pth",
            "run/last_model.pt",
            "run/metrics.csv",
        ];
        let samples = [
            "train/0001.jpg",
            "latents/7.pt",
            "train/log",
            "train/last_minute.png",
            "labels/yaml.txt",
            "checkpoint/data/1.jpg",
        ];
        assert_eq!(changing.map(is_apt), [true; 10]);
        assert_eq!(samples.map(is_apt), [false; 6]);
    }
}

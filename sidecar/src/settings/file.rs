//! The config file: TOML whose top-level keys are the flags' names.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use foreread_host::paths::{expand_home, shown, stays_below};
use foreread_proto::text::printable;
use foreread_volume::config::LimitRule;
use serde::Deserialize;

use super::Options;
use super::values::{Bandwidth, Typed, Uid};

/// The settings reach the server in one environment variable, which Linux caps at 128 KiB.
const MAX_FILE_BYTES: u64 = 32 << 10;

/// How much of a bad line an error quotes.
const QUOTED_CHARS: usize = 60;

pub fn read(path: &Path) -> anyhow::Result<Options> {
    let name = shown(path);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| foreread_text::decode(file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read the config file {name}: {error}; check --config"))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "the config file {name} is over 32 KiB; check --config");
    let mut options = parse(&bytes).map_err(|error| anyhow!("{name}, {error}"))?;
    for setting in options.paths() {
        *setting = path.parent().unwrap_or(path).join(expand_home(setting));
    }
    Ok(options)
}

fn parse(bytes: &[u8]) -> Result<Options, String> {
    let text = std::str::from_utf8(bytes)
        .map_err(|error| locate(bytes, error.valid_up_to(), "this is not UTF-8; save the file as UTF-8"))?;
    let options: Options = toml::from_str(text)
        .map_err(|error| locate(bytes, error.span().map_or(0, |span| span.start), error.message()))?;
    let has_no_rate = |rule: &Rule| rule.read.is_none() && rule.write.is_none();
    if let Some(rule) = options.limit.iter().find(|rule| has_no_rate(rule.get_ref())) {
        return Err(locate(bytes, rule.span().start, "a limit needs a `read` or a `write` rate"));
    }
    let tuning = &options.tuning;
    for (key, value) in
        [("max-fetches", tuning.max_fetches.into()), ("lookahead-factor", tuning.lookahead_factor)]
    {
        if !(f64::is_finite(value) && value > 0.0) {
            return Err(locate(bytes, text.rfind(key).unwrap_or(0), "write a number above zero"));
        }
    }
    Ok(options)
}

/// Quotes the line, which shows the key whether the fault is in the key, the value or the syntax.
fn locate(text: &[u8], offset: usize, cause: &str) -> String {
    let index = text.iter().take(offset).filter(|&&byte| byte == b'\n').count();
    let line = text.split(|&byte| byte == b'\n').nth(index).unwrap_or_default();
    let mut quoted: String = printable(line.trim_ascii()).chars().take(QUOTED_CHARS).collect();
    // A URL may hold a password.
    if line.contains(&b'@') {
        quoted.truncate(quoted.find([':', '@']).unwrap_or(quoted.len()));
        quoted += "...";
    }
    format!("line {} (`{quoted}`): {}", index + 1, printable(cause.as_bytes()))
}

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

//! The config file: TOML whose top-level keys are the flags' names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, ensure};
use foreread_host::paths::{expand_home, shown};
use foreread_proto::text::printable;

use super::options::Options;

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
    if let Some(rule) = options.limit.iter().find(|rule| !rule.get_ref().has_rate()) {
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

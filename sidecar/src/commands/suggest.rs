//! Variants of the `foreread run` command that the user typed, ready to paste into a shell.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{anyhow, ensure};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::shown;
use foreread_proto::text::printable;

/// The source's place, after `foreread run`.
const SOURCE_POSITION: usize = 2;

/// Prints the command once for each network mount, with that as its source.
pub fn sources() -> anyhow::Result<()> {
    let mounts = MountTable::read()?;
    let commands: Vec<_> =
        mounts.remote_mounts().map(|entry| typed_with(&entry.point, |_| SOURCE_POSITION)).collect();
    ensure!(
        !commands.is_empty(),
        "no source was given, and no network mount was found; name the slow directory, as in \
         `foreread run /mnt/nas -- python train.py`"
    );
    let _ = writeln!(io::stderr(), "foreread: name the network mount that holds the job's data:");
    Ok(commands.iter().try_for_each(|command| writeln!(io::stdout(), "{command}"))?)
}

/// Says why the source cannot be mounted in place, and gives the command with a mount point of its own.
pub fn two_paths(source: &Path, cause: &anyhow::Error) -> anyhow::Error {
    let point = env::temp_dir().join(format!("foreread-{}-data", rustix::process::geteuid().as_raw()));
    let before_command =
        |words: &[OsString]| words.iter().position(|word| word == "--").unwrap_or(words.len());
    anyhow!(
        "cannot mount {source} in place: {cause:#}; use a mount point, and change {source} to {} in the job's \
         paths:\n{}",
        shown(&point),
        typed_with(&point, before_command),
        source = shown(source),
    )
}

/// This process's command line with one more word.
fn typed_with(path: &Path, position: impl Fn(&[OsString]) -> usize) -> String {
    let mut words: Vec<OsString> = env::args_os().collect();
    words.insert(position(&words).min(words.len()), path.into());
    words.iter().map(|word| quoted(word.as_bytes())).collect::<Vec<_>>().join(" ")
}

/// One word for a shell, with nothing in it that a terminal would act on.
fn quoted(word: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=/.,:@%".contains(byte);
    match str::from_utf8(word) {
        Ok(text) if !word.is_empty() && word.iter().all(is_plain) => text.to_owned(),
        Ok(text) if printable(word) == text => format!("'{}'", text.replace('\'', r"'\''")),
        _ => format!("$'{}'", word.escape_ascii()),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_each_word_back() {
        let words: [&[u8]; 7] =
            [b"/mnt/nas", b"", b"it's $HOME *", "données".as_bytes(), b"a\\b", b"\x1b[2J\n'\"", b"\xffab"];
        for word in words {
            let script = format!("printf %s. {}", quoted(word));
            assert!(!script.contains(char::is_control), "{script:?}");
            let output = Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, [word, b"."].concat(), "{script}");
        }
    }
}
